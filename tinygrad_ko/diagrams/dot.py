"""A picture as DOT. The text on a wire is a node of its own, with the wire drawn through it."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from typing import Literal

from tinygrad_ko.diagrams import looks
from tinygrad_ko.diagrams.deadline import seconds_left
from tinygrad_ko.diagrams.palette import MUTED, REPEAT
from tinygrad_ko.diagrams.picture import Box, Group, Groups, Picture, common
from tinygrad_ko.diagrams.rows import break_into_rows, turn_of_u
from tinygrad_ko.diagrams.steps import Kind

Direction = Literal["LR", "TB"]
Placed = tuple[Groups, str]  # a statement, and the outlines that it belongs in

_STRAIGHT = 400  # an edge's weight; it must beat the 128 with which Graphviz squeezes a cluster
_LOOP = f'color="{REPEAT}" style=dashed penwidth=1.4'
# The widest comes first, so that text still fits where an SVG is viewed with another.
_FONT = f'fontname="DejaVu Sans,Helvetica,Arial,sans-serif" fontsize={looks.TEXT}'


def statements(picture: Picture, direction: Direction | None, wrap: bool) -> list[str]:
    """The lines between the braces of a digraph. By default, the graph's form decides its own."""
    lines = [
        f"graph [{_FONT} pad=0.12]",
        f'node [{_FONT} margin="0.1,0.05" width=0.4 height=0.4]',
        f'edge [{_FONT} color="{MUTED}" fontcolor="{MUTED}" arrowsize=0.65 tooltip=" "]',
    ]
    rows = [[box for box in picture.boxes if not box.is_leaf]]
    if wrap and direction != "TB":
        rows = break_into_rows(picture.boxes)
    turn = turn_of_u(rows) if direction is None else None
    is_upright = direction == "TB" or turn is not None
    lines += _Upright(picture, turn).lines() if is_upright else _Rows(picture, rows).lines()
    if heading := looks.heading(picture, with_legend=is_upright):
        lines.append(f"graph {heading}")
    return [f"\t{line}\n" for line in lines]


def _id(box: Box) -> str:
    return f"n{box.number}"


class _Writer:
    """Collects nodes and edges, and puts them into the outlines of their groups."""

    def __init__(self, picture: Picture) -> None:
        self._picture, self._users = picture, picture.users()
        self._group_numbers = {group: n for n, group in enumerate(picture.groups())}
        self._outlines: Counter[Group] = Counter()
        self._nodes: list[Placed] = []
        self._edges: list[Placed] = []

    def _nested(self, lines: list[Placed], depth: int = 0) -> Iterator[str]:
        inner: dict[Group, list[Placed]] = {}
        for groups, line in lines:
            if len(groups) > depth:
                inner.setdefault(groups[depth], []).append((groups, line))
        for group, members in inner.items():
            look = looks.outline(group, depth, group in self._outlines, self._group_numbers[group])
            yield f"subgraph cluster_{self._outlines.total()} {{"
            yield f"graph {look}"
            self._outlines[group] += 1
            yield from self._nested(members, depth + 1)
            yield "}"
        yield from (line for groups, line in lines if len(groups) == depth)


class _Upright(_Writer):
    """From top to bottom; after the box `turn`, if there is one, back up on the right."""

    def __init__(self, picture: Picture, turn: Box | None) -> None:
        super().__init__(picture)
        self._is_u = turn is not None
        self._turn = len(picture.boxes) if turn is None else turn.number

    def lines(self) -> list[str]:
        for box in self._picture.boxes:
            results = [x for x in self._users[box] if x.kind is Kind.RESULT] or [box]
            if self._node_of(box) is box:
                look = looks.card(box, results[0] if len(results) == 1 else None)
                self._nodes.append((box.groups, f"{_id(box)} {look}"))
                for source in box.inputs:
                    self._connect(source, box)
            for source in box.loops:
                edge = f"{_id(self._node_of(source))} -> {_id(box)} [{_LOOP} constraint=false]"
                self._edges.append((common(source.groups, box.groups), edge))
        start = "graph [rankdir=TB ranksep=0.2 nodesep=0.45]"
        return [start, *self._nested(self._nodes + self._edges)]

    def _node_of(self, box: Box) -> Box:
        """The only result of a box has its texts in that box."""
        is_only = box.kind is Kind.RESULT and len(self._users[box.maker]) == 1
        return box.maker if is_only else box

    def _connect(self, source: Box, user: Box) -> None:
        groups, tail, head = common(source.groups, user.groups), self._node_of(source), _id(user)
        look = f"weight={8 if source is _main_input(user) else 1}"
        if letter := user.operand(source):
            look += f" label={looks.letter(letter)}"
        if not tail.is_leaf and tail.number < self._turn < user.number:  # across the U
            self._edges.append((groups, f"{_id(tail)} -> {head} [minlen=0 weight=2]"))
            return
        hops = [_id(tail), head]
        if source in user.shares and not self._is_u:
            hops.insert(1, name := f"{_id(source)}_for_{head}")
            look_of_share = looks.share(user.shares[source], source, user, upright=True)
            self._nodes.append((groups, f"{name} {look_of_share}"))
        for first, second in itertools.pairwise(hops):
            ends = "both" if second == head and user.kind is not Kind.RESULT else "none"
            if user.number > self._turn:
                edge = f"{second} -> {first} [{look} dir={ends} arrowhead=none]"
            else:
                edge = f"{first} -> {second} [{look} dir={ends} arrowtail=none]"
            self._edges.append((groups, edge))


def _main_input(user: Box) -> Box:
    """The wire from the latest op is kept straight, which gives the picture a main line."""
    return max(user.inputs, key=lambda x: (not x.is_leaf, x.kind is Kind.INPUT, x.number))


class _Rows(_Writer):
    """From left to right. A wire that crosses rows ends in a tag, and starts again at its like."""

    def __init__(self, picture: Picture, rows: list[list[Box]]) -> None:
        super().__init__(picture)
        boxes = picture.boxes
        self._row_of = {box: n for n, row in enumerate(rows) for box in row}
        for box, users in self._users.items():
            self._row_of.setdefault(box, self._row_of[users[0]] if box.is_leaf else 0)
        words = {box: box.name or _module_name(box.maker) * (box.maker is not box) for box in boxes}
        counts = Counter(words.values())
        codes = (itertools.product(string.ascii_uppercase, repeat=n) for n in itertools.count(1))
        letters = (x for x in map("".join, itertools.chain.from_iterable(codes)) if x not in counts)
        self._tags = {
            box: words[box] if words[box] and counts[words[box]] == 1 else next(letters)
            for box, users in self._users.items()
            if any(self._row_of[user] != self._row_of[box] for user in users)
        }

    def lines(self) -> list[str]:
        # Rows are laid out one by one and then stacked. `pack` does that before `rankdir` turns the
        # page, so its "top" is the left, and the last row comes first.
        lines = ['graph [rankdir=LR ranksep=0.17 nodesep=0.2 pack=18 packmode="array_cit1"]']
        rows = [self._row(number) for number in range(max(self._row_of.values()) + 1)]
        lines += itertools.chain.from_iterable(reversed(rows))
        legend = looks.legend(self._picture)
        return [*lines, f"legend {legend}"] if legend else lines

    def _row(self, row: int) -> list[str]:
        seconds_left()
        self._nodes, self._edges = [], []
        # What is declared first is drawn on top: the main line, with the weights below it.
        for box in sorted(self._picture.boxes, key=lambda box: box.is_leaf and box.number > 0):
            users = [user for user in self._users[box] if self._row_of[user] == row]
            if self._row_of[box] == row:
                self._add_box(box, users)
            elif users:
                tag = f"{_id(box)}_in{row}"
                groups = reduce(common, (user.groups for user in users))
                self._nodes.append((groups, f"{tag} {looks.tag(self._tags[box], box)}"))
                self._fan_out(tag, groups, box, users)
        start = f'subgraph cluster_row{row} {{ graph [peripheries=0 margin=0 tooltip=" "]'
        return [start, *self._nested(self._nodes[::-1] + self._edges[::-1]), "}"]

    def _add_box(self, box: Box, users: list[Box]) -> None:
        name = _id(box)
        maker = tail = _id(box.maker)
        groups = _place_of_wire(box, [x for x in users if box in x.inputs], box in self._tags)
        if box.is_leaf and (len(groups) <= len(box.groups) or not box.texts):
            self._nodes.append((groups := box.groups, f"{name} {looks.leaf(box, wired=True)}"))
            tail = f"{name}:wire:e" if box.texts else name
        else:
            if box.kind is not Kind.RESULT:
                look = looks.leaf(box, wired=False) if box.is_leaf else looks.op(box)
                self._nodes.append((box.groups, f"{name} {look}"))
            if box.texts:
                self._nodes.append((groups, f"{name}_wire {looks.wire(box)}"))
                look = f"arrowhead=none weight={2 * _STRAIGHT}"
                self._edges.append(
                    (common(box.groups, groups), f"{maker} -> {name}_wire:wire:w [{look}]")
                )
                tail = f"{name}_wire:wire:e"
            else:
                groups = box.groups
        fed = [user for user in users if box in user.inputs and user.kind is not Kind.RESULT]
        self._fan_out(tail, groups, box, fed)
        for user in users:
            if box in user.loops:
                self._add_loop(maker, box, user)
        if box in self._tags and not (box.is_leaf and self._tags[box] == box.name):
            self._nodes.append((groups, f"{name}_out {looks.tag(self._tags[box], box)}"))
            self._edges.append(
                (groups, f"{tail} -> {name}_out [weight={1 if users else _STRAIGHT}]")
            )

    def _add_loop(self, maker: str, box: Box, join: Box) -> None:
        """Written from left to right and through its label, a loop gets a lane of its own."""
        label, groups = f"{_id(box)}_to_{_id(join)}", common(box.groups, join.groups)
        self._nodes.append((groups, f"{label} {looks.loop()}"))
        self._edges.append((groups, f"{_id(join)} -> {label} [{_LOOP} dir=back]"))
        self._edges.append((groups, f"{label} -> {maker} [{_LOOP} dir=none]"))

    def _fan_out(self, tail: str, groups: Groups, source: Box, users: list[Box]) -> None:
        inner = reduce(common, (user.groups for user in users)) if len(users) > 1 else ()
        if len(inner) > len(common(groups, inner)):
            # One wire enters the outline and forks there, or a branch would cross its title.
            fork = f"{tail.partition(':')[0]}_fork"
            self._nodes.append((inner, f'{fork} [shape=point width=0.05 color="{MUTED}"]'))
            edge = f"{tail} -> {fork} [arrowhead=none weight={_STRAIGHT}]"
            self._edges.append((common(groups, inner), edge))
            tail, groups = fork, inner
        for user in users:
            shared = common(groups, user.groups)
            look = self._look(source, user, len(shared)) if source in user.inputs else _LOOP
            start = tail
            if source in user.shares:
                branch = f"{_id(source)}_for_{_id(user)}"
                text = looks.share(user.shares[source], source, user, upright=False)
                self._nodes.append((shared, f"{branch} {text}"))
                weight = 2 * _STRAIGHT if source is _main_input(user) else _STRAIGHT // 2
                edge = f"{tail} -> {branch}:wire:w [arrowhead=none minlen=3 weight={weight}]"
                self._edges.append((shared, edge))
                start = f"{branch}:wire:e"
            self._edges.append((shared, f"{start} -> {_id(user)} [{look}]"))

    def _look(self, source: Box, user: Box, depth: int) -> str:
        main = _main_input(user)
        look = f"weight={_STRAIGHT if source is main else 1}"
        beside = [
            x
            for x in user.inputs + user.loops
            if x.is_leaf or self._row_of[x] != self._row_of[user]
        ]
        if len(user.groups) > depth and any(
            len(x.groups) > depth for x in beside if x is not source
        ):
            look += " minlen=2"  # start to the left of the outline, not above it
        if user.kind is Kind.JOIN:
            look += " arrowhead=none"
        if source is not main and (letter := user.operand(source)):
            look += f" headlabel={looks.letter(letter)} labeldistance=1.7 labelangle=0"
        return look


def _module_name(box: Box) -> str:
    return box.title if box.kind is Kind.MODULE and box.title.isidentifier() else ""


def _place_of_wire(box: Box, users: list[Box], tagged: bool) -> Groups:
    """Between outlines, except that it enters a layer to stand beside that layer's weights."""
    if not users:
        return box.groups
    if len(users) == 1 and not tagged and any(x.is_leaf and x.groups for x in users[0].inputs):
        entered = users[0].groups[len(common(box.groups, users[0].groups)) :]
        if not any(group.repeated for group in entered):
            return users[0].groups
    return max((common(box.groups, user.groups) for user in users), key=len)

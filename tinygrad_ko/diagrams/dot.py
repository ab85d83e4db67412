"""A picture as DOT. The text on a wire is a node of its own, with the wire drawn through it."""

from __future__ import annotations

import itertools
import string
from collections import Counter
from collections.abc import Iterator
from functools import reduce

from tinygrad_ko.diagrams import looks
from tinygrad_ko.diagrams.palette import MUTED, REPEAT
from tinygrad_ko.diagrams.picture import Box, Group, Picture, common
from tinygrad_ko.diagrams.rows import break_into_rows
from tinygrad_ko.diagrams.steps import Kind

Groups = tuple[Group, ...]
Placed = tuple[Groups, str]  # a statement, and the outlines that it belongs in

_STRAIGHT = 400  # an edge's weight; it must beat the 128 with which Graphviz squeezes a cluster
_LOOP = f'color="{REPEAT}" style=dashed penwidth=1.4'
# The widest comes first, so that text still fits where an SVG is viewed with another.
_FONT = f'fontname="DejaVu Sans,Helvetica,Arial,sans-serif" fontsize={looks.TEXT}'


def statements(picture: Picture) -> list[str]:
    """The lines between the braces of a digraph."""
    # Rows are laid out one by one and then stacked. `pack` does that before `rankdir` turns the
    # page, so its "top" is the left, and the last row comes first.
    lines = [
        'graph [rankdir=LR ranksep=0.17 nodesep=0.2 pad=0.12 pack=18 packmode="array_cit1"]',
        f"graph [{_FONT}]",
        f'node [{_FONT} margin="0.1,0.05" width=0.4 height=0.4]',
        f'edge [{_FONT} color="{MUTED}" fontcolor="{MUTED}" arrowsize=0.65 tooltip=" "]',
    ]
    for row in reversed(_Writer(picture.boxes).rows()):
        lines += row
    if legend := looks.legend(picture):
        lines.append(f"legend {legend}")
    if picture.notes:
        lines.append(f"graph {looks.heading(picture)}")
    return [f"\t{line}\n" for line in lines]


class _Writer:
    """A wire that crosses rows ends in a tag, and starts again at a tag with the same name."""

    def __init__(self, boxes: list[Box]) -> None:
        self._numbers = {box: number for number, box in enumerate(boxes)}
        # What is declared first is drawn on top: the main line, with the weights below it.
        self._order = sorted(boxes, key=lambda box: box.is_leaf and box is not boxes[0])
        self._row_of = {box: n for n, row in enumerate(break_into_rows(boxes)) for box in row}
        self._users: dict[Box, list[Box]] = {box: [] for box in boxes}
        for box in boxes:
            for source in dict.fromkeys(box.inputs + box.loops):
                self._users[source].append(box)
                self._row_of.setdefault(source, self._row_of[box])
        names = Counter(box.name for box in boxes)
        words = (itertools.product(string.ascii_uppercase, repeat=n) for n in itertools.count(1))
        letters = (
            tag for tag in map("".join, itertools.chain.from_iterable(words)) if tag not in names
        )
        self._tags = {
            box: box.name if box.name and names[box.name] == 1 else next(letters)
            for box, users in self._users.items()
            if any(self._row_of[user] != self._row_of[box] for user in users)
        }
        self._outlines: Counter[Group] = Counter()
        self._nodes: list[Placed] = []
        self._edges: list[Placed] = []

    def rows(self) -> list[list[str]]:
        rows = []
        for row in range(max(self._row_of.values()) + 1):
            self._nodes, self._edges = [], []
            for box in self._order:
                users = [user for user in self._users[box] if self._row_of[user] == row]
                if self._row_of[box] == row:
                    self._add_box(box, users)
                elif users:
                    twin = f"{self._id(box)}_in{row}"
                    groups = reduce(common, (user.groups for user in users))
                    self._nodes.append((groups, f"{twin} {looks.tag(self._tags[box], box)}"))
                    self._fan_out(twin, groups, box, users)
            start = f'subgraph cluster_row{row} {{ graph [peripheries=0 margin=0 tooltip=" "]'
            rows.append([start, *self._nested(self._nodes[::-1] + self._edges[::-1], 0), "}"])
        return rows

    def _id(self, box: Box) -> str:
        return f"n{self._numbers[box]}"

    def _add_box(self, box: Box, users: list[Box]) -> None:
        name = tail = self._id(box)
        maker = self._id(box.inputs[0]) if box.kind is Kind.RESULT else name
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
        label, groups = f"{self._id(box)}_to_{self._id(join)}", common(box.groups, join.groups)
        self._nodes.append((groups, f"{label} {looks.loop()}"))
        self._edges.append((groups, f"{self._id(join)} -> {label} [{_LOOP} dir=back]"))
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
            self._edges.append((shared, f"{tail} -> {self._id(user)} [{look}]"))

    def _look(self, source: Box, user: Box, depth: int) -> str:
        # The wire from the latest op is kept straight, which gives the picture a main line.
        main = max(
            user.inputs, key=lambda x: (not x.is_leaf, x.kind is Kind.INPUT, self._numbers[x])
        )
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

    def _nested(self, lines: list[Placed], depth: int) -> Iterator[str]:
        inner: dict[Group, list[Placed]] = {}
        for groups, line in lines:
            if len(groups) > depth:
                inner.setdefault(groups[depth], []).append((groups, line))
        for group, members in inner.items():
            yield f"subgraph cluster_{self._outlines.total()} {{"
            yield f"graph {looks.outline(group, depth, continued=group in self._outlines)}"
            self._outlines[group] += 1
            yield from self._nested(members, depth + 1)
            yield "}"
        yield from (line for groups, line in lines if len(groups) == depth)


def _place_of_wire(box: Box, users: list[Box], tagged: bool) -> Groups:
    """Between outlines, except that it enters a layer to stand beside that layer's weights."""
    if not users:
        return box.groups
    if len(users) == 1 and not tagged and any(x.is_leaf and x.groups for x in users[0].inputs):
        entered = users[0].groups[len(common(box.groups, users[0].groups)) :]
        if not any(group.repeated for group in entered):
            return users[0].groups
    return max((common(box.groups, user.groups) for user in users), key=len)

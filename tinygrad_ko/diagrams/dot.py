"""A picture as DOT. Each wire's text is a node of its own, with the wire drawn through it."""

from __future__ import annotations

import html
import itertools
import string
import textwrap
from collections.abc import Iterable, Iterator

from tinygrad_ko.diagrams import palette
from tinygrad_ko.diagrams.palette import INK, MUTED, ink_on
from tinygrad_ko.diagrams.picture import Box, Group, Picture, common
from tinygrad_ko.diagrams.rows import break_into_rows
from tinygrad_ko.diagrams.steps import Kind
from tinygrad_ko.diagrams.wording import width_of

FONT = "Helvetica,Arial,sans-serif"
TEXT, TITLE, SYMBOL = 13, 14, 19  # points
_SHAPES = {
    Kind.INPUT: {"shape": "box", "style": "filled", "color": palette.VALUE},
    Kind.PARAMETER: {"shape": "cylinder", "style": "filled", "color": "#1b7f5c"},
    Kind.CONSTANT: {"shape": "box", "style": "filled", "color": "#cbd2d9"},
    Kind.OP: {"shape": "box", "style": "filled,rounded"},
    Kind.MODULE: {"shape": "box", "style": "filled,rounded", "penwidth": "1.6"},
    Kind.SUMMARY: {"shape": "box", "style": "filled,dashed"},
    Kind.OUTPUT: {"shape": "box", "style": "filled"},
}
_TABLE = '<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="{}">{}</TABLE>'


def statements(picture: Picture) -> list[str]:
    """The lines between the braces of a digraph."""
    writer = _Writer(picture)
    # Rows are laid out one by one and then stacked. `pack` does that before `rankdir` turns the
    # page, so "top" means left, and the rows are numbered from the bottom.
    lines = [
        f'graph [rankdir=LR ranksep=0.14 nodesep=0.2 pad=0.12 pack=14 packmode="array_cut1" '
        f'fontname="{FONT}" fontsize={TEXT} fontcolor="{INK}" tooltip=" " nslimit=20 '
        f"labelloc=b label=<{_caption(picture)}>]",
        f'node [fontname="{FONT}" fontsize={TEXT} color="{INK}" margin="0.1,0.05" width=0.4 height=0.4]',
        f'edge [fontname="{FONT}" fontsize={TEXT} color="{MUTED}" arrowsize=0.65 tooltip=" "]',
        *writer.rows(),
    ]
    return [f"\t{line}\n" for line in lines]


def _escaped(text: str) -> str:
    """Graphviz reads entities, and then its own backslash escapes."""
    return html.escape(text.replace("\\", "\\\\"))


def _font(text: str, colour: str, size: int = TEXT, bold: bool = False) -> str:
    text = _escaped(text) or " "
    return f'<FONT COLOR="{colour}" POINT-SIZE="{size}">{f"<B>{text}</B>" if bold else text}</FONT>'


def _text_rows(texts: Iterable[str], colour: str, size: int = TEXT, bold: bool = False) -> str:
    rows = []
    for line in (line for text in texts for line in text.split("\n")):
        # Hangul and its kin are a full em wide, also where Graphviz has no font to measure them.
        wide = any(width_of(c) == 1 and c > "\u1100" and c != "…" for c in line)
        width = f' WIDTH="{round(width_of(line) * size)}"' if wide else ""
        rows.append(f"<TR><TD{width}>{_font(line, colour, size, bold)}</TD></TR>")
    return "".join(rows)


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace("\n", "&#10;") + '"'


def _attributes(**attributes: object) -> str:
    pairs = (
        f"{k}={v}" if k in ("label", "tooltip") else f'{k}="{v}"' for k, v in attributes.items()
    )
    return f"[{' '.join(pairs)}]"


def _cell(text: str, fill: str) -> str:
    return f'<TD BGCOLOR="{fill}">{_font(text, ink_on(fill))}</TD>'


def _caption(picture: Picture) -> str:
    boxes, gap = picture.boxes, '<TD WIDTH="12"></TD>'
    cells = []
    if any(box.below for box in boxes):
        if not picture.scale:
            cells.append(f"<TD>{_font('value above', palette.VALUE)}</TD>")
        cells += [f"<TD>{_font('gradient below', palette.GRADIENT)}</TD>", gap]
    cells += [_cell(*tick) for tick in picture.scale]
    for kind in () if picture.scale else (Kind.INPUT, Kind.PARAMETER, Kind.CONSTANT):
        if any(box.kind is kind and not box.backward for box in boxes):
            cells += [_cell(kind.value, palette.FILLS[kind]), '<TD WIDTH="4"></TD>']
    notes = [line for note in picture.notes for line in textwrap.wrap(note, 110)]
    blame = any(box.blamed for box in boxes)
    rows = _text_rows(notes, palette.BLAME if blame else INK, TITLE)
    legend = _TABLE.format(3, f"<TR>{''.join(cells) or gap}</TR>")
    return _TABLE.format(2, f'<TR><TD HEIGHT="6"></TD></TR>{rows}<TR><TD>{legend}</TD></TR>')


def _box(box: Box) -> str:
    look = dict(_SHAPES[box.kind])
    ink = ink_on(box.fill)
    symbol = box.kind is Kind.OP and len(box.title) == 1
    rows = _text_rows(
        [box.title],
        ink,
        SYMBOL if symbol else TITLE,
        box.kind in (Kind.MODULE, Kind.OUTPUT) or box.blamed,
    )
    if symbol and not box.details:
        look |= {"shape": "circle", "style": "filled", "fixedsize": "shape", "width": "0.45"}
    if box.stacked:
        look |= {"shape": "box3d"}
    if box.blamed or box.kind is Kind.OUTPUT:
        look |= {"color": box.fill, "penwidth": "3" if box.blamed else "1"}
    label = _TABLE.format(0, rows + _text_rows(box.details, ink))
    return _attributes(
        label=f"<{label}>", fillcolor=box.fill, tooltip=_quoted(box.tooltip or box.title), **look
    )


def _wire(box: Box) -> str:
    line = f'<TR><TD PORT="wire" HEIGHT="1" BGCOLOR="{MUTED}"></TD></TR>'
    pad = '<TR><TD HEIGHT="2"></TD></TR>'
    rows = _text_rows(box.above, palette.VALUE), _text_rows(box.below, palette.GRADIENT)
    label = _TABLE.format(0, f"{rows[0]}{pad}{line}{pad}{rows[1]}")
    return _attributes(label=f"<{label}>", shape="plain", tooltip=_quoted(box.tooltip or " "))


def _outline(group: Group, depth: int, continued: bool) -> str:
    if group.repeated:
        cells = f"<TD>{_font(group.title, palette.REPEAT, SYMBOL, bold=True)}</TD>"
        cells += "".join(f'<TD BGCOLOR="{fill}" WIDTH="14"></TD>' for fill in group.cells)
        look = {"style": "rounded,dashed,filled", "color": palette.REPEAT, "fillcolor": "#f8f6fd"}
    else:
        cells = f"<TD>{_font(group.title, INK, bold=True)}</TD>"
        fill = ("#f3f5f7", "#e6eaee")[depth % 2]
        look = {"style": "rounded,filled", "color": "#9aa5b1", "fillcolor": fill}
    if detail := "continued" if continued else group.detail:
        cells += f'<TD WIDTH="4"></TD><TD>{_font(detail, MUTED)}</TD>'
    label = _TABLE.format(1, f"<TR>{cells}</TR>")
    return "graph " + _attributes(
        label=f"<{label}>", peripheries=1, labelloc="t", labeljust="l", margin=8, **look
    )


Placed = tuple[tuple[Group, ...], str]


class _Writer:
    """Writes row after row. A wire that crosses rows ends in a tag, and starts again at its twin."""

    def __init__(self, picture: Picture) -> None:
        self._ids = {box: f"n{number}" for number, box in enumerate(picture.boxes)}
        self._rows = break_into_rows(picture.boxes)
        self._users: dict[Box, list[Box]] = {box: [] for box in picture.boxes}
        self._row_of = {box: number for number, row in enumerate(self._rows) for box in row}
        for box in picture.boxes:
            for source in box.inputs + box.loops:
                self._users[source].append(box)
                self._row_of.setdefault(source, self._row_of[box])
        letters = (
            "".join(t)
            for n in (1, 2, 3)
            for t in itertools.product(string.ascii_uppercase, repeat=n)
        )
        names = [box.name for box in picture.boxes]
        letters = (tag for tag in letters if tag not in names)
        self._tags = {
            box: box.name if box.name and names.count(box.name) == 1 else next(letters)
            for box, users in self._users.items()
            if any(self._row_of[user] != self._row_of[box] for user in users)
        }
        self._outlined: set[Group] = set()
        self._clusters = itertools.count()

    def rows(self) -> Iterator[str]:
        for number in range(len(self._rows)):
            nodes: list[Placed] = []
            edges: list[str] = []
            for box in self._ids:
                users = [user for user in self._users[box] if self._row_of[user] == number]
                if self._row_of[box] == number:
                    self._add_box(box, users, nodes, edges)
                elif users:
                    twin = f"{self._ids[box]}_in{number}"
                    nodes.append(((), f"{twin} {self._tag(box)}"))
                    edges += [self._edge(twin, box, user) for user in dict.fromkeys(users)]
            yield f"subgraph cluster_row{number} {{"
            yield f'graph [sortv={len(self._rows) - number} peripheries=0 margin=0 label=""]'
            yield from self._nested(nodes, 0)
            yield from edges
            yield "}"

    def _add_box(self, box: Box, users: list[Box], nodes: list[Placed], edges: list[str]) -> None:
        name = tail = self._ids[box]
        if box.kind is not Kind.RESULT:
            nodes.append((box.groups, f"{name} {_box(box)}"))
        if box.above or box.below:
            tagged = box in self._tags and not users
            groups = () if tagged else box.groups
            if all(user.groups[: len(groups)] != groups for user in users):
                groups = max((common(groups, user.groups) for user in users), key=len, default=())
            nodes.append((groups, f"{name}_wire {_wire(box)}"))
            maker = self._ids[box.inputs[0]] if box.kind is Kind.RESULT else name
            edges.append(f"{maker} -> {name}_wire:wire:w [arrowhead=none weight=50]")
            tail = f"{name}_wire:wire:e"
        users = [user for user in dict.fromkeys(users) if user.kind is not Kind.RESULT]
        edges += [self._edge(tail, box, user) for user in users if box in user.inputs]
        for user in users:
            if box in user.loops:
                look = f'color="{palette.REPEAT}" style=dashed constraint=false'
                edges.append(f"{tail} -> {self._ids[user]} [{look}]")
        if box in self._tags and not (box.is_leaf and self._tags[box] == box.name):
            nodes.append(((), f"{name}_out {self._tag(box)}"))
            edges.append(f"{tail} -> {name}_out [weight={1 if users else 8}]")

    def _edge(self, tail: str, source: Box, user: Box) -> str:
        main = max(
            user.inputs,
            key=lambda x: (not x.is_leaf, x.kind is Kind.INPUT, int(self._ids[x][1:])),
            default=None,
        )
        letter = user.operand(source) if source in user.inputs else ""
        label = (
            f' headlabel="{letter}" labeldistance=1.7 labelangle={35 if letter == "a" else -35} fontcolor="{MUTED}"'
            if letter
            else ""
        )
        return f"{tail} -> {self._ids[user]} [weight={8 if source is main else 1}{label}]"

    def _tag(self, box: Box) -> str:
        label = _TABLE.format(0, _text_rows([self._tags[box]], INK))
        return _attributes(
            label=f"<{label}>",
            shape="cds",
            style="filled",
            color=MUTED,
            fillcolor="#fff6d6",
            height=0.45,
            margin="0.12,0.04",
            tooltip=_quoted(box.tooltip or " "),
        )

    def _nested(self, nodes: list[Placed], depth: int) -> Iterator[str]:
        inner: dict[Group, list[Placed]] = {}
        for groups, line in nodes:
            if len(groups) == depth:
                yield line
            else:
                inner.setdefault(groups[depth], []).append((groups, line))
        for group, members in inner.items():
            yield f"subgraph cluster_{next(self._clusters)} {{"
            yield _outline(group, depth, continued=group in self._outlined)
            self._outlined.add(group)
            yield from self._nested(members, depth + 1)
            yield "}"

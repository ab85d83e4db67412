"""How each part of a picture looks, as DOT attributes with HTML-like labels."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Iterable

from tinygrad_ko.diagrams import palette
from tinygrad_ko.diagrams.palette import INK, MUTED, ink_on
from tinygrad_ko.diagrams.picture import Blank, Box, Caption, Group, Picture
from tinygrad_ko.diagrams.steps import Kind
from tinygrad_ko.diagrams.wording import MAX_NOTE, is_wide, printable, width_of

TEXT, TITLE, SYMBOL = 13, 14, 19  # points
_LEAF_BORDERS = {
    Kind.INPUT: f'BORDER="1" COLOR="{palette.VALUE}"',
    Kind.PARAMETER: f'BORDER="1" COLOR="{palette.PARAMETER}" STYLE="ROUNDED"',
    Kind.CONSTANT: 'BORDER="0"',
}
_LEFT = ' ALIGN="LEFT"'
_BARE = {"shape": "plain", "penwidth": "0"}
_STYLES = {Kind.SUMMARY: "filled,dashed", Kind.OUTPUT: "filled"}


def _escaped(text: str) -> str:
    """Graphviz reads entities, and then its own backslash escapes. 2.43 fails on a lone `]`."""
    return html.escape(text.replace("\\", "\\\\")).replace("]", "&#93;")


def _attributes(label: str, tooltip: str = "", **others: object) -> str:
    # A tooltip has its backslashes read twice, and a blank one keeps a browser from showing an id.
    tip = _escaped(tooltip.replace("\\", "\\\\")).replace("\n", "&#10;") or " "
    pairs = "".join(f' {key}="{value}"' for key, value in others.items())
    return f'[label=<{label}> tooltip="{tip}"{pairs}]'


def _table(rows: Iterable[str], padding: int = 0, look: str = 'BORDER="0"') -> str:
    body = "".join(f"<TR>{row}</TR>" for row in rows)
    return f'<TABLE {look} CELLBORDER="0" CELLSPACING="0" CELLPADDING="{padding}">{body}</TABLE>'


def _cell(line: str, colour: str, size: int = TEXT, bold: bool = False, look: str = "") -> str:
    # Room is also left where Graphviz has no font to measure Hangul, and for a later gradient.
    if colour == palette.GRADIENT or any(map(is_wide, line)):
        look += f' WIDTH="{math.ceil(width_of(line) * size)}"'
    text = " " if type(line) is Blank else _escaped(line) or " "
    text = f"<B>{text}</B>" if bold else text
    return f'<TD{look}><FONT COLOR="{colour}" POINT-SIZE="{size}">{text}</FONT></TD>'


def _lines(texts: Iterable[str], colour: str, size: int = TEXT, bold: bool = False) -> list[str]:
    lines = (type(text)(line) for text in texts for line in text.split("\n"))
    return [_cell(line, colour, size, bold) for line in lines]


def _space(width: int = 0, height: int = 0) -> str:
    return f'<TD WIDTH="{width}" HEIGHT="{height}"></TD>'


def _wire_rows(above: list[str], below: list[str]) -> list[str]:
    line = f'<TD PORT="wire" HEIGHT="1" BGCOLOR="{MUTED}"></TD>'
    gap = _space(height=2)
    return [*_lines(above, palette.VALUE), gap, line, gap, *_lines(below, palette.GRADIENT)]


def wire(box: Box) -> str:
    """The texts above and below a wire, and the stretch of the wire between them."""
    return _attributes(
        _table(_wire_rows(box.above, box.below)), box.tooltip, **_BARE, **_of(wire=box)
    )


def share(lines: list[str], source: Box, user: Box, upright: bool) -> str:
    """One branch of a wire, with the part of the gradient that comes back along it."""
    rows = _lines(lines, palette.GRADIENT) if upright else _wire_rows([""], lines)
    tooltip = f"the share of the gradient that comes from {user.title}"
    return _attributes(_table(rows), tooltip, **_BARE, **_of(share=user, branch=source))


def _of(**roles: Box | None) -> dict[str, str]:
    """The classes, such as `box-3`, by which the HTML page finds what belongs to a box."""
    return {"class": " ".join(f"{role}-{box.number}" for role, box in roles.items() if box)}


def leaf(box: Box, wired: bool) -> str:
    """An input, parameter or constant, and its wire. As one node they keep out of others' way."""
    ink = ink_on(box.fill)
    lines = _lines([box.title] if box.title else [], ink, TITLE, bold=True)
    lines += _lines(box.details, ink)
    card = _table(
        [f'<TD WIDTH="34">{_table(lines)}</TD>'],
        5,
        f'{_LEAF_BORDERS[box.kind]} BGCOLOR="{box.fill}"',
    )
    if not (wired and box.texts):
        return _attributes(card, box.tooltip, **_BARE, **_of(box=box))
    # As many lines on each side, so that the wire leaves the middle of the card.
    count = max(len(box.above), len(box.below), (len(lines) + 1) // 2)
    above = [f" {text} " for text in [*[""] * count, *box.above][-count:]]
    below = [type(text)(f" {text} ") for text in [*box.below, *[""] * count][:count]]
    # The shorter of the two is stretched, and that must not be the wire.
    margin = [_space(height=6)] * (len(lines) == 2 * count)
    rows = [*margin, *_wire_rows(above, below), *margin]
    label = _table([f"<TD>{card}</TD><TD>{_table(rows)}</TD>"])
    return _attributes(label, box.tooltip, **_BARE, **_of(box=box, wire=box))


def op(box: Box) -> str:
    """An op, a closed module, a summary or an output."""
    if box.kind is Kind.JOIN:
        return _attributes(" ", box.tooltip, shape="point", width=0.12, height=0.12, color=box.fill)
    look = _outline_of(box)
    ink = ink_on(look["fillcolor"])
    symbol = box.kind is Kind.OP and len(box.title) == 1
    if symbol and not box.details:
        look |= {"shape": "circle", "style": "filled", "fixedsize": "shape", "width": "0.45"}
    bold = box.kind is not Kind.OP or box.blamed
    lines = _lines([box.title], ink, SYMBOL if symbol else TITLE, bold) + _lines(box.details, ink)
    return _attributes(_table(lines), box.tooltip, **look, **_of(box=box))


def _outline_of(box: Box) -> dict[str, str]:
    look = {"shape": "box", "style": _STYLES.get(box.kind, "filled,rounded"), "color": INK}
    look["fillcolor"] = palette.CURRENT if box.is_current else box.fill
    if box.blamed or box.kind is Kind.OUTPUT:
        look["color"] = box.fill
    return look | ({"color": palette.GRADIENT, "penwidth": "2.5"} if box.is_current else {})


def card(box: Box, result: Box | None) -> str:
    """In an upright picture, a box in one line, followed by the texts of `result`."""
    if box.kind in (Kind.JOIN, Kind.OUTPUT):
        return op(box)
    look = _outline_of(box)
    ink, cells = ink_on(look["fillcolor"]), []
    if box.kind is not Kind.RESULT:
        cells = [_cell(box.title.replace("\n", " "), ink, TITLE, box.kind is not Kind.OP)]
    if box.details:
        cells += [_space(6), _cell(", ".join(box.details).replace("\n", " "), ink)]
    if result is not None and result.texts:
        texts = _lines(result.above, palette.VALUE) + _lines(result.below, palette.GRADIENT)
        rows = texts if len(result.below) > 1 or len(texts) > 3 else [_space(6).join(texts)]
        cells += [_space(8), f'<TD BGCOLOR="{palette.WHITE}">{_table(rows, 1)}</TD>']
    if box.kind is Kind.RESULT:
        return _attributes(_table(["".join(cells)]), box.tooltip, **_BARE, **_of(wire=box))
    look |= {"height": "0.3", "margin": "0.1,0.04", **_of(box=box, wire=result)}
    return _attributes(_table(["".join(cells)]), box.tooltip, **look)


def loop() -> str:
    """The label on the way back to the start of a repeat."""
    return _attributes(_table(_lines(["next"], palette.REPEAT), 2), **_BARE)


def letter(text: str) -> str:
    """The mark on a wire that says which operand it is."""
    cell = _cell(text, INK, look=f' BGCOLOR="{palette.WHITE}"')
    return f"<{_table([cell])}>"


def tag(name: str, box: Box) -> str:
    """The end of a wire that goes on in another row, or its start there."""
    look = {"shape": "cds", "style": "filled", "color": MUTED, "fillcolor": palette.WHITE}
    return _attributes(_table(_lines([name], INK)), box.tooltip, margin="0.12,0.08", **look)


def outline(group: Group, depth: int, continued: bool, number: int) -> str:
    """The cluster of an open module or of a repeat."""
    title = group.title.replace("\n", " ")
    if group.repeated:
        cells = _cell(title, palette.REPEAT, SYMBOL, bold=True)
        look = {"style": "rounded,dashed,filled", "color": palette.REPEAT, "fillcolor": "#f8f6fd"}
    else:
        cells = _cell(title, INK, bold=True)
        fill = ("#f3f5f7", "#e6eaee")[depth % 2]
        look = {"style": "rounded,filled", "color": "#9aa5b1", "fillcolor": fill}
    cells += _space(4) + "".join(f'<TD BGCOLOR="{fill}" WIDTH="14"></TD>' for fill in group.cells)
    cells += _cell("continued" if continued else group.detail.replace("\n", " "), MUTED)
    place = {"labelloc": "t", "labeljust": "l", "margin": "10", "peripheries": "1"}
    place["class"] = f"group-{number}"
    return _attributes(_table([cells], 1), "", **place, **look)


def heading(picture: Picture, with_legend: bool) -> str | None:
    """The notes and the caption of a step, above everything."""
    colour = palette.BLAME if any(box.blamed for box in picture.boxes) else INK
    lines = textwrap.wrap(" ".join(printable(note, MAX_NOTE) for note in picture.notes), 100)
    rows = [_cell(line, colour, TITLE, bold=True, look=_LEFT) for line in lines]
    if picture.caption is not None:
        rows += _caption(picture.caption)
    if with_legend and (key := _key(picture, "value,", "gradient")):
        rows.append(
            f'<TD{_LEFT}><TABLE BORDER="0"><TR>{key}<TD WIDTH="200"></TD></TR></TABLE></TD>'
        )
    label = _table([*rows, _space(height=8)])
    return _attributes(label, labelloc="t", labeljust="l") if rows else None


def _caption(caption: Caption) -> list[str]:
    rows = [_cell(caption.heading.replace("\n", " "), INK, TITLE, bold=True, look=_LEFT)]
    if caption.rows:
        titles, *values = caption.rows
        colours = [INK, palette.GRADIENT, INK, palette.VALUE, INK, palette.GRADIENT]
        table = ["".join(_cell(f"  {title}  ", MUTED) for title in titles)]
        table += ["".join(map(_cell, row, colours)) for row in values]
        rows.append(f"<TD>{_table(table, 3)}</TD>")
    return rows + [_cell(remark, INK, look=_LEFT) for remark in caption.remarks]


def legend(picture: Picture) -> str | None:
    """A key to the colours, where the picture needs one."""
    key = _key(picture, "value above the wire,", "gradient below")
    return _attributes(_table([key], 3), **_BARE) if key else None


def _key(picture: Picture, value: str, gradient: str) -> str:
    if not picture.has_legend:
        return ""
    cells = []
    if any(box.below for box in picture.boxes):
        if not picture.scale:
            cells += [_cell(value, palette.VALUE), _space(4)]
        cells += [
            _cell("gradient size" if picture.scale else gradient, palette.GRADIENT),
            _space(12),
        ]
    cells += [_cell(text, ink_on(fill), look=f' BGCOLOR="{fill}"') for text, fill in picture.scale]
    kinds = {box.kind for box in picture.boxes if box.is_leaf and not box.backward}
    for kind in _LEAF_BORDERS if len(kinds) > 1 and not picture.scale else ():
        if kind in kinds:
            cells += [_cell(kind.value, INK, look=f' BGCOLOR="{palette.FILLS[kind]}"'), _space(2)]
    return "".join(cells)

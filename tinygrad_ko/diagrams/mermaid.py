"""A picture as a Mermaid flowchart, which GitHub and many wikis lay out themselves."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tinygrad_ko.diagrams import palette
from tinygrad_ko.diagrams.picture import Blank, Box, Group, Picture
from tinygrad_ko.diagrams.steps import Kind
from tinygrad_ko.diagrams.wording import MAX_NOTE, printable

_BRACKETS = {
    Kind.JOIN: ("((", "))"),
    Kind.PARAMETER: ("[(", ")]"),
    Kind.OP: ("(", ")"),
    Kind.MODULE: ("[[", "]]"),
}


def flowchart(picture: Picture, direction: str) -> str:
    """Mermaid has one label on an edge, so a gradient follows its value, marked with ∇."""
    drawn = [box for box in picture.boxes if box.kind is not Kind.RESULT]
    ids = {box: f"n{number}" for number, box in enumerate(drawn)}
    lines = list(_nested(drawn, ids, "g", 0))
    for box in drawn:
        for arrow, sources in (("-->", box.inputs), ("-.->", box.loops)):
            for source in sources:
                texts = source.above + _gradient(source, box)
                if arrow == "-->" and box.operand(source):
                    texts.append(f"as {box.operand(source)}")
                label = f"|{_quoted(texts)}|" if texts else ""
                lines.append(f"{ids[source.maker]} {arrow}{label} {ids[box]}")
        ink = palette.ink_on(box.fill)
        lines.append(f"style {ids[box]} fill:{box.fill},color:{ink},stroke:{palette.INK}")
    notes = [printable(note, MAX_NOTE) for note in picture.notes]
    if (caption := picture.caption) is not None:
        rows = [f"{first}: {' '.join(rest)}" for first, *rest in caption.rows[1:]]
        notes += [caption.heading, *rows, *caption.remarks]
    if notes:
        lines += [f"notes[{_quoted(notes)}]", "style notes fill:none,stroke:none"]
    return f"flowchart {direction}\n" + "".join(f"    {line}\n" for line in lines)


def _gradient(source: Box, user: Box) -> list[str]:
    """The gradient on a wire; on a branch, its share first."""
    total, share = (
        [line for line in lines if type(line) is not Blank]
        for lines in (source.below, user.shares.get(source, []))
    )
    if share and total:
        return [f"∇ {part} of {whole}" for part, whole in zip(share, total, strict=False)]
    return [f"∇ {line}" for line in share or total]


def _quoted(texts: Iterable[str]) -> str:
    """Anything that Mermaid, Markdown or HTML might read as markup becomes an entity."""
    lines = (line for text in texts for line in text.split("\n"))
    markup = r"[!-'*+\-/:-@\[-`{-~]|(?<=\d)[.)](?= )|^ "
    return (
        '"' + "<br>".join(re.sub(markup, lambda m: f"#{ord(m[0])};", x) or " " for x in lines) + '"'
    )


def _nested(boxes: list[Box], ids: dict[Box, str], prefix: str, depth: int) -> Iterator[str]:
    inner: dict[Group, list[Box]] = {}
    for box in boxes:
        if len(box.groups) > depth:
            inner.setdefault(box.groups[depth], []).append(box)
        else:
            opening, closing = _BRACKETS.get(box.kind, ("[", "]"))
            yield f"{ids[box]}{opening}{_quoted(box.lines)}{closing}"
    for number, (group, members) in enumerate(inner.items()):
        name = f"{prefix}_{number}"
        yield f"subgraph {name}[{_quoted([f'{group.title} {group.detail}'.strip()])}]"
        yield from (f"    {line}" for line in _nested(members, ids, name, depth + 1))
        yield "end"

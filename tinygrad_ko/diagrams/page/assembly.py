"""Makes each view that a reader can reach, and packs them all into one HTML file."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json
import re
from collections import deque
from dataclasses import replace
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from tinygrad_ko.diagrams import dot, palette, rendering, wording
from tinygrad_ko.diagrams.deadline import seconds_left
from tinygrad_ko.diagrams.labelling import plain_fill
from tinygrad_ko.diagrams.page.panels import Panels
from tinygrad_ko.diagrams.picture import Box, Picture
from tinygrad_ko.diagrams.stepping import Stepper
from tinygrad_ko.diagrams.steps import Frame, Kind, Trace, evenly, ops_of
from tinygrad_ko.diagrams.views import Options, common_scope, picture_of
from tinygrad_ko.diagrams.wording import MAX_NOTE, printable

_MAX_PARTS = 32  # of one repeat or summary that can be opened
_PART_SIZE = 12  # boxes
#: Views are made from the outermost inwards, until they have this many boxes in all.
_MAX_BOXES = 4000

Data = dict[str, Any]
Parts = list[tuple[str, range]]


class Start(NamedTuple):
    """The state in which the page opens."""

    title: str
    overlay: str | None
    step: int | None
    values: bool


def make(
    forward: Trace,
    backward: Trace | None,
    options: Options,
    direction: dot.Direction | None,
    wrap: bool,
    start: Start,
) -> str:
    """The page of a computation and, if there is one, of the graph with its backward ops."""
    page = _Page(start.title, direction, wrap)
    options = replace(options, values=True, heat=False, flat=start.overlay == "fusion")
    roots = {"forward": page.add_graph(forward, options)}
    if backward is not None:
        roots["backward"] = page.add_graph(backward, replace(options, flat=True))
    views = page.views
    data: Data = {"views": views, "arrays": page.arrays, "roots": roots, "start": start._asdict()}
    data["scales"] = page.colour_boxes()
    data["layouts"] = list(map(_trimmed, rendering.render_svgs(list(page.sources))))
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    script, style, frame = (
        resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8")
        for suffix in ("js", "css", "html")
    )
    return Template(frame).substitute(
        title=html.escape(views[0]["title"]),
        style=style,
        data=base64.b64encode(packed).decode(),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _trimmed(svg: str) -> str:
    """Without Graphviz's own names and tooltips, and with classes for the two kinds of number."""
    svg = re.sub(r'<!--.*?-->|<title>.*?</title>|</?a\b[^>]*>|(?<=<g) id="[^"]*"', "", svg)
    for role, colour in (("value", palette.VALUE), ("gradient", palette.GRADIENT)):
        svg = re.sub(rf'(<text [^>]*fill="{colour}")', rf'\1 class="{role}"', svg)
    return svg


class _Page:
    """A view is a run of ops, so each is made once, however it is reached."""

    def __init__(self, title: str, direction: dot.Direction | None, wrap: bool) -> None:
        self._title, self._direction, self._wrap = title, direction, wrap
        self.views: list[Data] = []
        self.arrays: list[Data] = []
        self.sources: dict[str, int] = {}  # the number of each distinct layout
        self._sizes: dict[str, list[tuple[Data, float]]] = {"gradients": [], "flops": []}

    def add_graph(self, trace: Trace, options: Options) -> int:
        """Add the views of `trace`, and give the number of the outermost."""
        self._trace, self._panels = trace, Panels(trace, self.arrays)
        #: What waits for a view: the box or group that opens it, its label, its ops and its parent.
        self._waiting: deque[tuple[Data, str, range, int]] = deque()
        inner = Options(True, True, flat=options.flat, max_nodes=max(options.max_nodes, 60))
        whole = range(len(trace.ops))
        numbers = {whole: self._add_view(picture_of(trace, options), whole, self._title, None)}
        room, half_time = _MAX_BOXES, seconds_left() / 2  # Graphviz gets the other half
        while self._waiting:
            opener, label, ops, parent = self._waiting.popleft()
            if ops not in numbers and room > 0 and seconds_left() > half_time:
                picture = picture_of(trace, inner, ops)
                numbers[ops] = self._add_view(picture, ops, label, parent)
                room -= len(picture.boxes) + len(ops) // 100
            if ops not in numbers:
                opener["omitted"] = True
            elif numbers[ops] != parent:
                opener.setdefault("opens", []).append([label, numbers[ops]])
        return numbers[whole]

    def _add_view(self, picture: Picture, ops: range, label: str, parent: int | None) -> int:
        trace, number = self._trace, len(self.views)
        notes, picture.notes, picture.has_legend = picture.notes, [], False
        for box in picture.boxes:
            box.tooltip = ""
        source = "".join(
            ["digraph {\n", *dot.statements(picture, self._direction, self._wrap), "}"]
        )
        scope = common_scope(trace.ops[ops.start : ops.stop]) if ops else None
        whole = Frame([], ops, scope)
        path = printable(trace.path_of(scope))
        above = "" if parent is None else self.views[parent]["path"]
        name = path.removeprefix(f"{above}.") if path != above and parent is not None else ""
        title = printable(label if not name else name if label == path else f"{name} ({label})")
        view: Data = {"title": title, "parent": parent, "path": path}
        self.views.append(view)
        view["notes"] = printable(" ".join(notes), 2 * MAX_NOTE)
        view["layout"] = self.sources.setdefault(source, len(self.sources))
        results = [record for _, record in trace.outputs_of(ops)]
        view["panel"] = self._panels.of_ops(title, ops, results, whole.module) if ops else None
        stepper, users = Stepper(trace, picture), picture.users()
        view["boxes"] = [self._box(box, users[box], stepper, number) for box in picture.boxes]
        view["groups"] = [
            self._opening({"title": x.title, "path": printable(x.frame.path)}, x.frame, number)
            for x in picture.groups()
        ]
        captions = list(map(stepper.forward_caption, range(len(stepper.forward) + 1)))
        if stepper.backward:
            captions += map(stepper.backward_caption, range(len(stepper.backward) + 1))
        view["forward"], view["captions"] = len(stepper.forward), list(map(vars, captions))
        return number

    def _box(self, box: Box, users: list[Box], stepper: Stepper, view: int) -> Data:
        step, frame = box.step, box.step.closed
        data: Data = {"value": stepper.value_known_at(box), "turn": stepper.turn(box)}
        data["gradient"] = stepper.gradient_known_at(box)
        if box.shape:
            data["shape"] = box.shape
        if box.kind is Kind.RESULT:
            return data | {"maker": box.maker.number}
        if box.kind is Kind.JOIN:
            return data
        wires = [box, *(x for x in users if x.kind is Kind.RESULT)]
        results = stepper.results(box)
        data |= {"title": box.title, "words": " ".join([*box.details, *(x.name for x in wires)])}
        if box.is_leaf or box.kind is Kind.OUTPUT:
            data["path"] = printable(results[0].name or "") if results else ""
            if results:
                data["panel"] = self._panels.of_value(box.title, results[0], box.kind)
            if box.kind is Kind.OUTPUT:
                return data
        else:
            data["isOp"] = True
            data["path"] = printable(frame.path) if frame and frame.module is not None else ""
            data["panel"] = self._panels.of_ops(
                box.title, step.ops, results, frame and frame.module
            )
            self._sizes["flops"].append((data, self._panels.flops(step.ops)))
        if grads := [x.grads.magnitude for x in results if x.grads]:
            self._sizes["gradients"].append((data, max(grads)))
        data["colours"] = {"none": _colours(plain_fill(step))}
        if box.fill != plain_fill(step):
            data["colours"]["fusion"] = _colours(box.fill)
        if box.blamed:
            data["blamed"] = True
        return data if frame is None or frame.is_op else self._opening(data, frame, view)

    def _opening(self, data: Data, frame: Frame, view: int) -> Data:
        """`data`, which will be told the views that show `frame` from inside."""
        for label, ops in _parts(frame, data["path"] or data["title"]):
            self._waiting.append((data, label, ops, view))
        return data

    def colour_boxes(self) -> Data:
        """Give the boxes their colours for each overlay, on one scale for the whole page."""
        scales = {}
        for overlay, sizes in self._sizes.items():
            scale = palette.Heat(size for _, size in sizes)
            for box, size in sizes:
                if "blamed" not in box:
                    box["colours"][overlay] = _colours(scale.colour(size))
            if sizes:
                scales[overlay] = [[text, *_colours(fill)] for text, fill in scale.ticks()]
        return scales


def _colours(fill: str) -> list[str]:
    return [fill, palette.ink_on(fill)]


def _parts(frame: Frame, name: str) -> Parts:
    """What can be opened of `frame`: a call, each round of a repeat, or each part of a summary."""
    if frame.scope is not None:
        return [(frame.function or frame.path or name, frame.ops)]
    if frame.rounds:
        rounds = evenly(list(enumerate(frame.rounds, 1)), _MAX_PARTS)
        return [(f"round {n:,} of {len(frame.rounds):,}", ops) for n, ops in rounds]
    items = [item for item in frame.items if item.ops]
    size = max(_PART_SIZE, -(-len(items) // _MAX_PARTS))
    runs = [ops_of(items[start : start + size]) for start in range(0, len(items), size)]
    return [(f"{wording.counted(len(x), 'op')} from op {x.start + 1:,}", x) for x in runs]

"""Nests steps in their modules, then closes modules and summarises until the picture is small."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tinygrad_ko.core.origin import Scope
from tinygrad_ko.diagrams.folding import fold
from tinygrad_ko.diagrams.steps import (
    Frame,
    Kind,
    Step,
    Trace,
    frames_in,
    leaves_of,
    steps_in,
)

#: About as many boxes as a slide holds. Modules are opened for as long as there are no more.
SLIDE_BOXES = 24
_BOXES_WITH_VALUES = 14
_MAX_RESULTS = 3
_MAX_LEAVES = 6  # that one box alone uses


class Closing(NamedTuple):
    """Which modules are drawn as one box. A layer is a module that calls no other."""

    depth: int | None  # those below this level
    layers: bool  # layers with parameters
    plain_layers: bool  # layers without, such as dropout, and library functions

    def applies(self, frame: Frame) -> bool:
        if frame.scope is None:
            return False
        steps = steps_in(frame.items)
        if any(step.blamed for step in steps):
            return False
        if self.depth is not None and len(frame.scope.chain()) > self.depth:
            return True
        if frame.function:
            return self.plain_layers
        if any(inner.scope and not inner.function for inner in frames_in(frame.items)):
            return False
        weighted = any(leaf.kind is Kind.PARAMETER for leaf in leaves_of(steps))
        if len(steps) == 1 and not weighted:  # an outline around one op would add nothing
            return True
        return frame.scope.parent is not None and (self.layers if weighted else self.plain_layers)


def arrange(trace: Trace, closing: Closing | None, fold_above: float, max_nodes: int) -> Frame:
    """The frame that holds what is drawn of `trace`. Without `closing`, modules are ignored."""
    root = _nest(trace.ops) if closing else Frame(list(trace.ops))
    closing = closing or Closing(0, False, False)
    outputs = [step for _, step in trace.outputs]
    if _count(root.items, closing, leaves=False) > fold_above:
        fold(root)
    if closing.depth is None:
        closing = _opened_to_fit(root, closing, max_nodes)
    _close(root, closing, _uses(root, outputs))
    _stack_leaves(steps_in(root.items))
    _summarise(root, outputs, max_nodes)
    return root


def _opened_to_fit(root: Frame, closing: Closing, max_nodes: int) -> Closing:
    """Close the layers, and then level after level, until the picture suits a slide."""
    room = min(max_nodes, SLIDE_BOXES if closing.layers else _BOXES_WITH_VALUES)
    deepest = max((len(f.scope.chain()) for f in frames_in(root.items) if f.scope), default=1)
    choices = [closing, *(Closing(depth, True, True) for depth in range(deepest, 0, -1))]
    return next((c for c in choices if _count(root.items, c, leaves=True) <= room), choices[-1])


def _nest(ops: list[Step]) -> Frame:
    root = Frame([])
    frames: dict[Scope | None, Frame] = {None: root}
    names: dict[int, dict[int, str]] = {}

    def frame_for(scope: Scope | None) -> Frame:
        if scope is not None and scope not in frames:
            name = ""
            if scope.parent is not None:
                parent = scope.parent.module
                if id(parent) not in names:
                    children: list[tuple[str, object]] = getattr(parent, "named_modules", list)()
                    names[id(parent)] = {id(child): key for key, child in children}
                name = names[id(parent)].get(id(scope.module), "")
            frames[scope] = Frame([], scope, [name])
            frame_for(scope.parent).items.append(frames[scope])
        return frames[scope]

    sizes = Counter(step.scope for step in ops)
    for step in ops:
        scope = step.scope
        if scope and type(scope.module) is str and sizes[scope] == 1:
            scope = scope.parent
        frame_for(scope).items.append(step)
    return root


def _count(items: list[Step | Frame], closing: Closing, leaves: bool) -> int:
    """How many boxes there would be."""
    steps = [item for item in items if isinstance(item, Step) and item.kind is not Kind.JOIN]
    frames = [item for item in items if isinstance(item, Frame)]
    inner = (1 if closing.applies(f) else _count(f.items, closing, leaves) for f in frames)
    return len(steps) + sum(inner) + (len(leaves_of(steps)) if leaves else 0)


def _uses(root: Frame, outputs: list[Step]) -> Counter[Step]:
    steps = steps_in(root.items)
    uses = Counter(source for step in steps for source in step.sources())
    uses.update(source.shown for step in steps for source in step.loops)
    uses.update(step.shown for step in outputs)
    return uses


def _is_input(leaf: Step) -> bool:
    return leaf.kind is Kind.INPUT


def _is_named(leaf: Step) -> bool:
    return leaf.kind is not Kind.CONSTANT or bool(leaf.name)


def _close(frame: Frame, closing: Closing, uses: Counter[Step]) -> None:
    items, frame.items = frame.items, []
    for item in items:
        if isinstance(item, Frame) and closing.applies(item):
            frame.items += _hide(item, Kind.MODULE, uses, _is_named if item.function else _is_input)
            continue
        if isinstance(item, Frame):
            _close(item, closing, uses)
        frame.items.append(item)


def _hide(
    frame: Frame, kind: Kind, uses: Counter[Step], stays: Callable[[Step], bool]
) -> list[Step]:
    """One box in the place of `frame` and its leaves, and a wire for each value that comes out."""
    steps, used = steps_in(frame.items), _uses(frame, [])
    inside = {*steps, *(leaf for leaf in leaves_of(steps) if not stays(leaf))}
    inputs = [source for step in steps for source in step.sources() if source not in inside]
    box = Step(
        kind,
        None,
        next((s.node for s in steps if s.node), None),
        steps[0].index,
        inputs,
        closed=frame,
    )
    box.backward = steps[0].backward
    results = [step for step in steps if uses[step] > used[step]] or steps[-1:]
    if len(results) > _MAX_RESULTS:
        results = []
    for step in steps:
        if step in results:
            step.kind, step.inputs, step.loops = Kind.RESULT, [box], ()
        else:
            step.merged = box
    return [box, *results]


def _stack_leaves(steps: list[Step]) -> None:
    for step in steps:
        leaves = leaves_of([step])
        if len(leaves) > _MAX_LEAVES:
            for kind in dict.fromkeys(leaf.kind for leaf in leaves):
                first, *others = (leaf for leaf in leaves if leaf.kind is kind)
                first.absorb(others)


def _summarise(root: Frame, outputs: list[Step], max_nodes: int) -> None:
    """Keep the beginning, the end and the surroundings of a blamed op; hide what is between."""
    steps = steps_in(root.items)
    boxes = [step for step in steps if step.kind not in (Kind.RESULT, Kind.JOIN)]
    ends = len({step.shown for step in outputs})
    if len(boxes) + len(leaves_of(steps)) + ends <= max_nodes:
        return
    anchors = [i for i, step in enumerate(boxes) if step.blamed] + [len(boxes) - 1, 0]
    nearby = (a + side * d for d in range(SLIDE_BOXES) for a in anchors for side in (-1, 1))
    chosen = list(dict.fromkeys(boxes[i] for i in nearby if 0 <= i < len(boxes)))
    while True:
        joins = [x for step in chosen for x in step.sources() if x.kind is Kind.JOIN]
        kept = {*chosen, *joins, *leaves_of(chosen + joins)}
        count = len(kept.difference(joins))
        if len(chosen) <= 1 or count < SLIDE_BOXES:
            kept.update(s for s in steps if s.kind is Kind.RESULT and s.inputs[0] in kept)
            gaps = _count_gaps(root, kept)
            if len(chosen) <= 1 or count + gaps + min(ends, max_nodes // 2) <= max_nodes:
                break
        chosen.pop()
    _hide_gaps(root, kept, _uses(root, outputs))


def _runs(frame: Frame, kept: set[Step]) -> list[tuple[bool, list[Step | Frame]]]:
    """The items of `frame`, in runs that hold something of `kept`, or nothing."""
    runs = itertools.groupby(frame.items, lambda item: not kept.isdisjoint(steps_in([item])))
    return [(shown, list(run)) for shown, run in runs]


def _count_gaps(frame: Frame, kept: set[Step]) -> int:
    return sum(
        sum(_count_gaps(item, kept) for item in run if isinstance(item, Frame)) if shown else 1
        for shown, run in _runs(frame, kept)
    )


def _hide_gaps(frame: Frame, kept: set[Step], uses: Counter[Step]) -> None:
    runs, frame.items = _runs(frame, kept), []
    for shown, run in runs:
        frame.items += run if shown else _hide(Frame(run), Kind.SUMMARY, uses, kept.__contains__)
        for item in run:
            if shown and isinstance(item, Frame):
                _hide_gaps(item, kept, uses)

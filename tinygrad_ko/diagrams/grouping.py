"""Nests steps in their modules, and decides which of those are drawn as one box."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tinygrad_ko.core.origin import Scope
from tinygrad_ko.diagrams.steps import (
    LEAF,
    Call,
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
_MAX_RESULTS = 4
_MAX_LEAVES = 6  # that one box alone uses


class Closing(NamedTuple):
    """Which frames are drawn as one box. A layer is a module that calls no other."""

    depth: int | None  # those below this level
    layers: bool = False  # layers with parameters
    plain_layers: bool = False  # layers without, such as dropout, and library functions
    opened: frozenset[Frame] = frozenset()  # open, whatever the fields above say
    closed: frozenset[Frame] = frozenset()

    def applies(self, frame: Frame) -> bool:
        if frame.is_op or frame in self.closed:
            return True
        if frame.scope is None or frame in self.opened:
            return False
        steps = steps_in(frame.items)
        if any(step.blamed for step in steps):
            return False
        if self.depth is not None and frame.depth > self.depth:
            return True
        if frame.function:
            return self.plain_layers
        if any(inner.module is not None for inner in frames_in(frame.items)):
            return False
        weighted = any(leaf.kind is Kind.PARAMETER for leaf in leaves_of(steps))
        if len(steps) == 1 and not weighted:  # an outline around one op would add nothing
            return True
        return frame.depth > 1 and (self.layers if weighted else self.plain_layers)

    def count(self, items: list[Step | Frame], leaves: bool = True) -> int:
        """How many boxes there would be."""
        steps = [item for item in items if isinstance(item, Step) and item.kind is not Kind.JOIN]
        frames = [item for item in items if isinstance(item, Frame)]
        inner = (1 if self.applies(x) else self.count(x.items, leaves) for x in frames)
        return len(steps) + sum(inner) + (len(leaves_of(steps)) if leaves else 0)


def nest(trace: Trace, steps: list[Step], ops: range, top: Scope | None, flat: bool) -> Frame:
    """The frames of the calls from `top` inwards; if `flat`, only of ops with several results."""
    root = Frame([], ops)
    frames: dict[Scope | None, Frame] = {None: root, top and top.parent: root}

    def frame_for(scope: Scope | None, index: int) -> Frame:
        """Each frame on the way to `scope` now reaches up to the op at `index`."""
        if (frame := frames.get(scope)) is root or scope is None:
            return root
        parent = root if flat else frame_for(scope.parent, index)
        if frame is None:
            frame = frames[scope] = Frame([], range(index, index), scope, parent.depth + 1)
            frame.path, frame.names = trace.path_of(scope), [trace.name_of(scope)]
            parent.items.append(frame)
        frame.ops = range(frame.ops.start, index + 1)
        return frame

    for step in steps:
        scope = step.record.scope if step.record else None
        is_framed = not flat or (type(scope) is Call and scope.is_op)
        frame_for(scope if is_framed else None, step.index).items.append(step)
    return root


def _chains(frame: Frame, above: tuple[Frame, ...] = ()) -> Iterator[tuple[Frame, ...]]:
    """Each frame in `frame`, after those that it is in."""
    for item in frame.items:
        if isinstance(item, Frame):
            yield (*above, item)
            yield from _chains(item, (*above, item))


def frames_to_open(root: Frame, paths: Collection[str]) -> frozenset[Frame]:
    """The modules with these names, those around them, and the functions that they call."""
    chains = [chain for chain in _chains(root) if chain[-1].module is not None]
    # An outermost module has no attribute name, and goes by the name of its class.
    names = [chain[-1].path or type(chain[-1].module).__name__ for chain in chains]
    opened: set[Frame] = set()
    for path in paths:
        found = [chain for chain, name in zip(chains, names, strict=True) if name == path]
        for chain in found:
            opened.update(chain, (x for x in chain[-1].items if type(x) is Frame and x.function))
        # A list of modules is never called itself. To open it is to show its members.
        members = [x for x, name in zip(chains, names, strict=True) if name.startswith(f"{path}.")]
        if not found and not members:
            close = difflib.get_close_matches(path, dict.fromkeys(names), 5, 0)
            advice = f"The nearest names are {', '.join(close)}." if close else "No module ran."
            raise ValueError(f"open: no module that ran is called {path!r}. {advice}")
        for chain in () if found else members:
            opened.update(x for x in chain if not x.path.startswith(f"{path}."))
    return frozenset(opened)


def opened_to_fit(root: Frame, closing: Closing, max_nodes: int) -> Closing:
    """Close the layers, and then level after level, until the picture suits a slide."""
    room = min(max_nodes, SLIDE_BOXES if closing.layers else _BOXES_WITH_VALUES)
    deepest = max((frame.depth for frame in frames_in(root.items)), default=1)
    levels = (Closing(depth, True, True, closing.opened) for depth in range(deepest or 1, 0, -1))
    choices = [closing, *levels]
    repeats = (frame for frame in frames_in(root.items) if frame.rounds)
    cells = frozenset(x for repeat in repeats for x in frames_in(repeat.items) if x.scope)
    choices.append(choices[-1]._replace(closed=cells))  # such as an RNN's cell, in a plain loop
    closing = next((x for x in choices if x.count(root.items) <= room), choices[-1])
    # What room is left goes to one block of each class that has a skip connection.
    shown: set[type] = set()
    for chain in _chains(root):
        if (kind := type(chain[-1].module)) not in shown and _has_skip(chain[-1]):
            shown.add(kind)
            wider = closing._replace(opened=closing.opened.union(chain))
            closing = wider if wider.count(root.items) <= room else closing
    return closing


def _has_skip(frame: Frame) -> bool:
    """Whether it is a module in which two paths through its children meet."""
    if frame.module is None or all(x.module is None for x in frames_in(frame.items)):
        return False
    return any(
        sum(x.index != LEAF or x.kind is Kind.INPUT for x in item.sources()) > 1
        for item in frame.items
        if isinstance(item, Step)
    )


def count_uses(root: Frame, outputs: Collection[Step] = ()) -> Counter[Step]:
    """How many wires leave each drawn step."""
    steps = steps_in(root.items)
    uses = Counter(source for step in steps for source in step.sources())
    uses.update(source.shown for step in steps for source in step.loops)
    uses.update(step.shown for step in outputs)
    return uses


def _is_input(leaf: Step) -> bool:
    return leaf.kind is Kind.INPUT


def _is_named(leaf: Step) -> bool:
    return leaf.kind is not Kind.CONSTANT or bool(leaf.record and leaf.record.name)


def close(frame: Frame, closing: Closing, uses: Counter[Step]) -> None:
    """Put one box in the place of each frame that `closing` applies to."""
    items, frame.items = frame.items, []
    for item in items:
        if isinstance(item, Frame) and closing.applies(item):
            frame.items += hide(item, Kind.MODULE, uses, _is_named if item.function else _is_input)
            continue
        if isinstance(item, Frame):
            close(item, closing, uses)
        frame.items.append(item)


def hide(
    frame: Frame, kind: Kind, uses: Counter[Step], stays: Callable[[Step], bool]
) -> list[Step]:
    """One box in the place of `frame` and its leaves, and a wire for each value that comes out."""
    steps, used = steps_in(frame.items), count_uses(frame)
    inside = {*steps, *(leaf for leaf in leaves_of(steps) if not stays(leaf))}
    inputs = [source for step in steps for source in step.sources() if source not in inside]
    blamed = any(step.blamed for step in steps)
    box = Step(kind, None, steps[0].index, inputs, steps[0].backward, blamed, closed=frame)
    results = [step for step in steps if uses[step] > used[step]] or steps[-1:]
    if len(results) > _MAX_RESULTS or any(step.record is None for step in results):
        results = []
    for step in steps:
        if step in results:
            step.kind, step.inputs, step.loops, step.blamed = Kind.RESULT, [box], (), False
        else:
            step.merged = box
    return [box, *results]


def stack_leaves(steps: list[Step]) -> None:
    """Draw the many leaves of one box as one for each kind."""
    for step in steps:
        leaves = leaves_of([step])
        if len(leaves) > _MAX_LEAVES:
            for kind in dict.fromkeys(leaf.kind for leaf in leaves):
                first, *others = (leaf for leaf in leaves if leaf.kind is kind)
                first.absorb(others)

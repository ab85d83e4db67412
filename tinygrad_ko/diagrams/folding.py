"""Finds consecutive repeats of a sequence of ops or module calls, and keeps the first of each."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence

import numpy as np

from tinygrad_ko.diagrams.deadline import seconds_left
from tinygrad_ko.diagrams.steps import LEAF, Frame, Kind, Step, frames_in, ops_of, steps_in

#: The longest body that is looked for, in ops and module calls. A folded repeat counts as one.
MAX_PERIOD = 256

Items = Sequence[Step | Frame]


def fold(frame: Frame, apart: Container[Frame] = ()) -> None:
    """Replace each repeat in `frame`, at any depth, by one frame that stands for all its rounds.

    A blamed op, and each of the frames `apart`, is like no other.
    """
    while _fold_once(frame, apart):
        pass
    for item in frame.items:
        if isinstance(item, Frame) and not item.is_op:
            fold(item, apart)


def _signature(item: Step | Frame, apart: Container[Frame]) -> Hashable:
    if isinstance(item, Frame):
        kind: object = item if item in apart else item.function or type(item.module)
        return kind, len(item.rounds), *[_signature(x, apart) for x in item.items]
    record = item.record
    if item.blamed or record is None:
        return item if item.blamed else item.kind
    shapes = [x.value.shape for x in record.inputs]
    return record.equation and record.equation.op, item.backward, record.value.shape, *shapes


def _periodic_stretches(items: Items, apart: Container[Frame]) -> list[tuple[int, int, int]]:
    """Each (start, stop, period) in which signatures repeat; those that would save most first."""
    numbers: dict[Hashable, int] = {}
    signatures = (_signature(item, apart) for item in items)
    tokens = np.array([numbers.setdefault(x, len(numbers)) for x in signatures], np.int32)
    stretches = []
    for period in range(1, min(len(items) // 2, MAX_PERIOD) + 1):
        same = tokens[period:] == tokens[:-period]
        starts, stops = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2).T
        long = stops - starts >= period
        pairs = zip(starts[long].tolist(), stops[long].tolist(), strict=True)
        stretches += [(start, stop + period, period) for start, stop in pairs]
    return sorted(stretches, key=lambda s: -((s[1] - s[0]) // s[2] - 1) * s[2])


def _fold_once(frame: Frame, apart: Container[Frame]) -> bool:
    items = frame.items
    taken = bytearray(len(items))
    folds: dict[int, tuple[int, Frame]] = {}
    for start, stop, period in _periodic_stretches(items, apart):
        seconds_left()
        start = taken.find(0, start, stop)
        if start < 0:
            continue
        stop = stop if (end := taken.find(1, start, stop)) < 0 else end
        for first, rounds in _alike_rounds(items, start, stop, period):
            if _worth_folding(rounds):
                end = first + len(rounds) * period
                taken[first:end] = b"\1" * (end - first)
                folds[first] = end, _merged(items[first:end], rounds)
    frame.items, position = [], 0
    for first, (end, repeat) in sorted(folds.items()):
        frame.items += [*items[position:first], repeat]
        position = end
    frame.items += items[position:]
    return bool(folds)


def _wiring(steps: list[Step]) -> list[int]:
    """For each input, how far back in `steps` it was made; -1 if it comes from outside them."""
    first = steps[0].index
    return [s.index - x.shown.index if x.index >= first else -1 for s in steps for x in s.inputs]


def _carried(earlier: list[Step], later: list[Step]) -> set[Step]:
    first, last = earlier[0].index, earlier[-1].index
    return {x for step in later for x in step.inputs if first <= x.shown.index <= last}


def _alike_rounds(
    items: Items, start: int, stop: int, period: int
) -> Iterator[tuple[int, list[list[Step]]]]:
    """Where rounds that are also wired alike begin, and their steps."""
    if stop - start < 2 * period:
        return

    def round_at(first: int) -> list[Step]:
        return steps_in(items[first : first + period])

    # A body may be cut at several places. The natural one has the fewest values crossing it.
    starts = range(start, start + (stop - start) % period + 1)
    start = min(starts, key=lambda s: len(_carried(round_at(s), round_at(s + period))))
    rounds: list[list[Step]] = []
    wiring = None
    for first in range(start, stop - period + 1, period):
        steps = round_at(first)
        previous, wiring = wiring, _wiring(steps)
        if rounds and wiring != previous:
            yield start, rounds
            start, rounds = first, []
        rounds.append(steps)
    yield start, rounds


def _worth_folding(rounds: list[list[Step]]) -> bool:
    """A few branches side by side, such as query, key and value, are clearer left as they are."""
    saved = (len(rounds) - 1) * len(rounds[0])
    if saved and _carried(rounds[0], rounds[1]):
        return saved >= 4
    return len(rounds) >= 5 or (len(rounds) == 4 and saved >= 12)


def _merged(items: Items, rounds: list[list[Step]]) -> Frame:
    period = len(items) // len(rounds)
    repeat = Frame(list(items[:period]), ops_of(items))
    starts = [item.ops.start for item in items[::period]]
    repeat.rounds = list(map(range, starts, [*starts[1:], repeat.ops.stop]))
    kept = list(frames_in(repeat.items))
    for position, later in enumerate(frames_in(items[period:])):
        kept[position % len(kept)].names += later.names
    columns = list(zip(*rounds, strict=True))
    for step, *others in columns:
        step.absorb(others)
    joins: dict[tuple[Step, ...], Step] = {}
    for column in columns:
        _rewire(column, rounds[0][0].index, joins)
    repeat.items[:0] = joins.values()
    return repeat


def _rewire(column: tuple[Step, ...], first: int, joins: dict[tuple[Step, ...], Step]) -> None:
    """Feed the first of `column` with all that feeds any of them from outside their own round."""
    step = column[0]
    inputs = list(step.inputs)
    for slot, source in enumerate(step.inputs):
        if source.index >= first:
            continue
        source, *others = dict.fromkeys(x.inputs[slot].shown for x in column)
        if source.index == LEAF:  # each round's own weights become one stack
            source.absorb([x for x in others if x.kind is source.kind])
        outer = [x for x in others if x.index < first and x.merged is None]
        if loops := [x for x in others if x.index >= first]:
            join = Step(Kind.JOIN, None, first, [source, *outer], step.backward, loops=loops)
            inputs[slot] = joins.setdefault((source, *outer, *loops), join)
        else:
            inputs += outer
    step.inputs = inputs

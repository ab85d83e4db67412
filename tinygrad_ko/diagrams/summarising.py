"""Brings a picture down to its number of boxes, by hiding what tells least."""

from __future__ import annotations

import itertools
from collections import Counter

from tinygrad_ko.diagrams import wording
from tinygrad_ko.diagrams.grouping import SLIDE_BOXES, Closing, count_uses, hide
from tinygrad_ko.diagrams.steps import Frame, Kind, Step, frames_in, leaves_of, ops_of, steps_in

_MAX_RARE = 4


def closed_to_fit(root: Frame, closing: Closing, room: int) -> Closing:
    """Close the calls that show the fewest kinds of op, such as a linear layer, before others."""
    if closing.count(root.items) <= room:
        return closing
    ranks: dict[int, list[Frame]] = {}
    for frame in frames_in(root.items):
        steps = steps_in(frame.items)
        if frame.depth > 1 and frame not in closing.opened and not any(x.blamed for x in steps):
            kinds = {_label(step) for step in steps if step.record} - wording.REARRANGING
            ranks.setdefault(len(kinds), []).append(frame)
    for rank in sorted(ranks):
        closing = closing._replace(closed=closing.closed.union(ranks[rank]))
        if closing.count(root.items) <= room:
            break
    return closing


def _label(step: Step) -> str:
    if step.record is not None:
        return wording.op_name(step.record)
    assert step.closed is not None
    return step.closed.function or type(step.closed.module).__name__


def summarise(root: Frame, outputs: list[Step], max_nodes: int) -> None:
    """Keep a blamed op, both ends, rare ops, and their surroundings; hide what is between."""
    steps = steps_in(root.items)
    boxes = [step for step in steps if step.kind not in (Kind.RESULT, Kind.JOIN)]
    ends = len({step.shown for step in outputs})
    if len(boxes) + len(leaves_of(steps)) + ends <= max_nodes:
        return
    anchors = [i for i, step in enumerate(boxes) if step.blamed] + [len(boxes) - 1, 0]
    anchors += _rare(boxes)
    nearby = (a + side * d for d in range(SLIDE_BOXES) for a in anchors for side in (-1, 1))
    chosen = list(dict.fromkeys(boxes[i] for i in nearby if 0 <= i < len(boxes)))
    repeats = [(x, set(steps_in(x.items))) for x in frames_in(root.items) if x.rounds]
    while True:
        entered = (frame for frame, members in repeats if not members.isdisjoint(chosen))
        joins = [
            x for frame in entered for x in frame.items if type(x) is Step and x.kind is Kind.JOIN
        ]
        kept = {*chosen, *joins, *leaves_of(chosen + joins)}
        count = len(kept.difference(joins))
        if len(chosen) <= 1 or count < SLIDE_BOXES:
            kept.update(s for s in steps if s.kind is Kind.RESULT and s.inputs[0] in kept)
            gaps = _count_gaps(root, kept)
            if len(chosen) <= 1 or count + gaps + min(ends, max_nodes // 2) <= max_nodes:
                break
        chosen.pop()
    _hide_gaps(root, kept, count_uses(root, outputs))


def _rare(boxes: list[Step]) -> list[int]:
    """Where the ops and layers are that occur once or twice: the others are more of the same."""
    labels = list(map(_label, boxes))
    counts = Counter(labels)
    rare = [i for i, x in enumerate(labels) if counts[x] <= 2 and x not in wording.REARRANGING]
    return sorted(rare, key=lambda i: counts[labels[i]])[:_MAX_RARE]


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
        if not shown:
            parts = [item for item in run if item.ops]
            frame.items += hide(Frame(run, ops_of(parts)), Kind.SUMMARY, uses, kept.__contains__)
            continue
        frame.items += run
        for item in run:
            if isinstance(item, Frame):
                _hide_gaps(item, kept, uses)

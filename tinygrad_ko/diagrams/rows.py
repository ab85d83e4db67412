"""Breaks a long graph into rows, as text is broken into lines, so that it fills a slide."""

from __future__ import annotations

from collections import defaultdict

from tinygrad_ko.diagrams.picture import Box, common
from tinygrad_ko.diagrams.steps import Kind
from tinygrad_ko.diagrams.wording import width_of

#: Sizes are in ems of the smallest text. A slide holds this much at 10 points, less the legend.
SLIDE_WIDTH, SLIDE_HEIGHT = 96, 49
_LINE, _GAP, _GROUP = 1.25, 1.2, 3.2
_LARGE_ENOUGH = 1.2  # 12 points: beyond that, fewer rows are better than larger text


def break_into_rows(boxes: list[Box]) -> list[list[Box]]:
    """Rows of the boxes that are not leaves. A leaf goes with the first row that uses it."""
    chain = [box for box in boxes if not box.is_leaf]
    costs = _break_costs(chain)
    widths = [SLIDE_WIDTH * 1.06**step for step in range(-9, 20)]
    layouts = dict.fromkeys(tuple(_breaks(chain, costs, width)) for width in widths)

    def rows_at(breaks: tuple[int, ...]) -> list[list[Box]]:
        return [chain[a:b] for a, b in zip((0, *breaks), (*breaks, None), strict=True)]

    def merit(breaks: tuple[int, ...]) -> float:
        widths, heights = zip(*map(_size, rows_at(breaks)), strict=True)
        scale = min(SLIDE_WIDTH / max(widths), SLIDE_HEIGHT / sum(heights), _LARGE_ENOUGH)
        return float(scale * 0.985 ** sum(costs[position] for position in breaks))

    return rows_at(max(layouts, key=merit))


def _break_costs(chain: list[Box]) -> list[float]:
    """How much a break before each box would hurt: by the wires and the groups that it cuts."""
    last_use = {x: i for i, box in enumerate(chain) for x in box.inputs}
    first_use = {x: i for i, box in reversed(list(enumerate(chain))) for x in box.inputs}
    made = first_use | {box: i for i, box in enumerate(chain)}
    costs = [0.0] * len(chain)
    for source, last in last_use.items():
        for position in range(made[source] + 1, last + 1):
            costs[position] += 0.5 if source.is_leaf else 1
    for position, (before, box) in enumerate(zip(chain, chain[1:], strict=False), 1):
        costs[position] += sum(6 if g.repeated else 1 for g in common(before.groups, box.groups))
        if box.kind in (Kind.RESULT, Kind.OUTPUT):
            costs[position] = float("inf")
        elif box.backward and not before.backward:
            costs[position] = 0
    return costs


def _breaks(chain: list[Box], costs: list[float], width: float) -> list[int]:
    breaks, start, stop = [], 0, 1
    while stop < len(chain):
        if costs[stop] == 0 and chain[stop].backward:
            breaks.append(start := stop)
        elif _size(chain[start : stop + 1])[0] > width:
            places = range(stop, (start + stop) // 2, -1)
            best = min(places, key=lambda place: costs[place] + (stop - place) * 0.6)
            if costs[best] < float("inf"):
                breaks.append(start := best)
                stop = best
        stop += 1
    return breaks


def _size(row: list[Box]) -> tuple[float, float]:
    """About how wide and high Graphviz will make `row`."""
    column: dict[Box, int] = {}
    for box in row:
        after = max((column.get(source, 0) for source in box.inputs), default=0)
        column[box] = after + (box.kind is not Kind.RESULT)
    members = set(row)
    for box in row:
        for source in box.inputs:
            if source not in members:
                column[source] = min(column.get(source, len(row)), column[box] - 1)
    boxes: dict[int, float] = defaultdict(float)
    wires: dict[int, float] = defaultdict(float)
    heights: dict[int, float] = defaultdict(float)
    for box, place in column.items():
        drawn = box in members or box.is_leaf
        lines, texts = (box.lines, box.above + box.below) if drawn else (["A"], [])
        if box.kind is not Kind.RESULT:
            boxes[place] = max(boxes[place], max(map(width_of, lines)) * 1.1 + 1.6 + _GAP, 4)
        wires[place] = max(wires[place], max(map(width_of, texts), default=0) + 0.5 + _GAP)
        heights[place] += max(len(lines) + 0.8, len(texts)) * _LINE + _GAP
    for box in row:  # a wire that passes a column needs a lane in it
        for source in box.inputs:
            for place in range(column[source] + 1, column[box]):
                heights[place] += 1
    groups = {group for box in row for group in box.groups}
    nesting = max(len(box.groups) for box in row)
    width = sum(boxes.values()) + sum(wires.values()) + len(groups) + 3
    return width, max(heights.values()) + nesting * _GROUP + 1.5

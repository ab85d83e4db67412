"""Breaks a long graph into rows, as text is broken into lines, so that it fills a slide."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict

from tinygrad_ko.diagrams.deadline import seconds_left
from tinygrad_ko.diagrams.picture import Box, common
from tinygrad_ko.diagrams.steps import Kind
from tinygrad_ko.diagrams.wording import width_of

#: Sizes are in ems of the smallest text. A slide holds this much at 10 points, less the legend.
SLIDE_WIDTH, SLIDE_HEIGHT = 96, 45
_LINE, _GAP, _GROUP = 1.2, 1.0, 3.2
_LARGE_ENOUGH = 1.1  # 11 points: beyond that, fewer rows are better than larger text
_MAX_ROW = 32  # boxes
_NEVER = 1e6  # the cost of a break before a result or an output

Span = tuple[int, int]


def break_into_rows(boxes: list[Box]) -> list[list[Box]]:
    """Rows of the boxes that are not leaves. A leaf goes with the first row that uses it."""
    chain = [box for box in boxes if not box.is_leaf]
    costs = _break_costs(chain)
    if len(chain) <= _MAX_ROW and 0 not in costs[1:-1]:
        width, height = _size(chain)
        if min(SLIDE_WIDTH / width, SLIDE_HEIGHT / height) >= _LARGE_ENOUGH:
            return [chain]
    sizes: dict[Span, tuple[float, float]] = {}
    for start in range(len(chain)):
        seconds_left()
        for stop in range(start + 1, min(start + _MAX_ROW, len(chain)) + 1):
            if stop - start == 1 or _NEVER not in (costs[start], costs[stop]):
                sizes[start, stop] = _size(chain[start:stop])
            if costs[stop] == 0:
                break

    def merit(spans: list[Span]) -> float:
        widths, heights = zip(*(sizes[span] for span in spans), strict=True)
        scale = min(SLIDE_WIDTH / max(widths), SLIDE_HEIGHT / sum(heights))
        worth = min(scale, _LARGE_ENOUGH) + 0.02 * scale
        return float(worth * 0.985 ** sum(costs[stop] + 1 for _, stop in spans))

    layouts = (_spans(sizes, costs, SLIDE_WIDTH * 1.06**step) for step in range(-9, 20))
    return [chain[start:stop] for start, stop in max(layouts, key=merit)]


def turn_of_u(rows: list[list[Box]]) -> Box | None:
    """If `rows` cut skip connections that lie one inside the other, the box in their middle.

    Such a graph, as a U-Net is, reads best going down on one side and up on the other.
    """
    row_of = {box: n for n, row in enumerate(rows) for box in row}
    chain = [box for box in row_of if box.kind is not Kind.RESULT]
    place = {box: n for n, box in enumerate(chain)}
    wires = [(x.maker, box) for box in chain for x in box.inputs if not x.is_leaf]
    users = Counter(source for source, _ in wires)
    skips = sorted(
        (place[source], place[user])
        for source, user in wires
        if row_of[source] != row_of[user] and place[user] - place[source] > 1 and users[source] <= 2
    )
    along = {user for source, user in wires if place[user] - place[source] == 1}
    nested = all(a + 1 < c and d + 1 < b for (a, b), (c, d) in itertools.pairwise(skips))
    is_one_line = len(along) >= 0.85 * len(chain)
    if len(skips) < 2 or not (nested and is_one_line) or any(box.backward for box in chain):
        return None
    start, stop = skips[-1]
    lengths = [(place[user] - place[source], place[source]) for source, user in wires]
    inner = [(n, first) for n, first in lengths if n > 1 and start <= first <= stop - n]
    length, first = min(inner)
    return chain[first + length // 2]


def _break_costs(chain: list[Box]) -> list[float]:
    """How much a break before each box would hurt: by the wires and the groups that it cuts."""
    last_use = {x: i for i, box in enumerate(chain) for x in box.inputs}
    first_use = {x: i for i, box in reversed(list(enumerate(chain))) for x in box.inputs}
    made = first_use | {box: i for i, box in enumerate(chain)}
    costs = [0.0] * (len(chain) + 1)
    for source, last in last_use.items():
        seconds_left()
        for position in range(made[source] + 1, last + 1):
            costs[position] += 0.5 if source.is_leaf else 1
    for position, (before, box) in enumerate(zip(chain, chain[1:], strict=False), 1):
        costs[position] += 3 * max(costs[position] - 1, 0)  # every break cuts one wire
        costs[position] += 0.1 + sum(
            6 if g.repeated else 1 for g in common(before.groups, box.groups)
        )
        if box.kind in (Kind.RESULT, Kind.OUTPUT):
            costs[position] = _NEVER
        elif box.backward and not before.backward:
            costs[position] = 0  # the backward pass always starts a row
    return costs


def _spans(sizes: dict[Span, tuple[float, float]], costs: list[float], width: float) -> list[Span]:
    """The rows that come closest to `width` at the least cost."""
    seconds_left()
    best = {0: (0.0, 0)}  # for each end of a row, the cost so far and the start of that row
    for (start, stop), (own_width, _) in sizes.items():
        misfit = (own_width / width - 1) ** 2 * (400 if own_width > width else 8)
        cost = best[start][0] + misfit + costs[stop] + 1
        if stop not in best or cost < best[stop][0]:
            best[stop] = cost, start
    stops = [len(costs) - 1]
    while stops[-1]:
        stops.append(best[stops[-1]][1])
    return list(itertools.pairwise(reversed(stops)))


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
    heights: dict[float, float] = defaultdict(float)
    for box, place in column.items():
        drawn = box in members or box.is_leaf
        lines, texts = (box.lines, box.texts) if drawn else (["A"], [])
        body = max(map(width_of, lines)) * 1.05 + 1.1
        wire = max(map(width_of, texts), default=0)
        if box not in members:  # a leaf or a tag stands among the wires
            wire += body
        elif box.kind is not Kind.RESULT:
            boxes[place] = max(boxes[place], max(body, 2.5) + _GAP)
        wires[place] = max(wires[place], wire + _GAP)
        if box in members and box.kind is not Kind.RESULT:
            heights[place] += (len(lines) + 0.6) * _LINE + _GAP
        heights[place + 0.5] += (
            max(len(texts), 0 if box in members else len(lines) + 1.6) * _LINE + _GAP
        )
    for box in row:  # a wire that passes a column needs a lane in it
        for source in box.inputs:
            for place in range(column[source] + 1, column[box]):
                heights[place + 0.5] += 1.5
    groups = {group for box in row for group in box.groups}
    nesting = max(len(box.groups) for box in row)
    width = sum(boxes.values()) + sum(wires.values()) + len(groups) + 3
    width += sum(width_of(x[0]) + _GAP for box in row for x in box.shares.values() if x) / 2
    return width, max(heights.values()) + nesting * _GROUP + 1.5

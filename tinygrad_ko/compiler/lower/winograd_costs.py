"""Finds the convolution in a contraction, and the cheapest way to cut it into Winograd tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from tinygrad_ko.compiler.ir import View
from tinygrad_ko.compiler.kernels import Axis, idleness
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.compiler.lower.contraction_costs import Problem, panel_cycles, widest_panel
from tinygrad_ko.core.types import Shape

#: The most points along an axis, by the size of a float. Up to four lose no accuracy.
_MOST_POINTS = {4: 6, 8: 4}
#: What a transform costs for each point of each vector, and a copy for each vector, in cycles.
_TRANSFORM, _COPY, _TRANSPOSE = 2.5, 2.0, 5.0
#: A smaller gain is within the error of these estimates, or not worth compiling for.
_SHARE_WORTH_SAVING, _CYCLES_WORTH_SAVING = 0.2, 700_000
#: How many rows of a product a task takes, where it must read all of the other operand.
ROWS_PER_TASK = 32

Labels = tuple[str, ...]


class Correlation(NamedTuple):
    """`out[place] = sum over offset of a[place + offset] * b[offset]`, along one or two axes.

    In a convolution the offsets are few. In the gradient of its filter the places are.
    """

    problem: Problem
    places: Labels
    offsets: Labels
    a_only: Labels  # the other axes of the result
    b_only: Labels
    summed: Labels  # and the other inner ones
    is_gradient: bool
    #: With a stride, the filter's axis x is cut into steps, "x", and phases within one, "x%".
    strides: Mapping[str, int]

    def axes(self, labels: Sequence[str], out: View | None = None) -> list[Axis]:
        found = []
        for label in labels:
            length, *steps = self.problem.dim(label[0])
            position, stride = self.problem.out_labels.find(label[0]), self.strides.get(label[0], 1)
            steps.append(out.strides[position] if out and position >= 0 else 0)
            if label.endswith("%"):
                found.append(Axis(stride, *steps))
            else:
                found.append(Axis(length // stride, *(step * stride for step in steps)))
        return found

    def count(self, labels: Sequence[str]) -> int:
        return math.prod(axis.length for axis in self.axes(labels))

    @property
    def taps(self) -> Shape:
        return tuple(
            [x.length for x in self.axes(self.places if self.is_gradient else self.offsets)]
        )

    @property
    def lengths(self) -> Shape:
        return tuple(
            [x.length for x in self.axes(self.offsets if self.is_gradient else self.places)]
        )

    def out_shape(self, lengths: Mapping[str, int]) -> Shape:
        return tuple([lengths.get(x, self.problem.dim(x)[0]) for x in self.problem.out_labels])

    def out_order(self, labels: Sequence[str]) -> list[int]:
        named = [self.problem.out_labels.index(x) for x in labels if not x.endswith("%")]
        return [axis for axis in range(len(self.problem.out_labels)) if axis not in named] + named


class Tiling(NamedTuple):
    cycles: float
    sizes: Shape  # of a tile
    panel: int
    #: A task of the products takes some rows, or else a panel, a block or some points.
    split: Literal["outer", "rows"]
    blocks: int = 1  # of tiles, with a partial sum each
    rows_first: bool = False  # whether tiles are ordered by their row, and then by their example


def cheapest_tiling(
    builder: Builder, problem: Problem, direct_cycles: float
) -> tuple[Correlation, Tiling] | None:
    """None if `problem` is no convolution, or if the direct form is about as good."""
    limit = min((1 - _SHARE_WORTH_SAVING) * direct_cycles, direct_cycles - _CYCLES_WORTH_SAVING)
    if limit <= 0 or problem.a.dtype.kind != "f":
        return None
    found = [
        (correlation, tiling)
        for way in (problem, problem.swapped())
        for correlation in _correlations(way)
        for tiling in _Estimates(builder, correlation).tilings()
        if tiling.cycles < limit
    ]
    return min(found, key=lambda pair: pair[1].cycles, default=None)


def _correlations(problem: Problem) -> Iterator[Correlation]:
    """Windows show in the strides: two axes of `a`, one kept and one summed, move alike."""
    batch, rows, columns, inner = problem.groups()
    most = _MOST_POINTS[problem.a.dtype.itemsize] - 1
    for is_gradient in (False, True) * (not batch and len(columns) == 1):
        shorts, longs = (rows, list(inner)) if is_gradient else (inner, list(rows))
        pairs, strides = list[tuple[str, str]](), {}
        for short in reversed(shorts):
            length, step, _ = problem.dim(short)
            for long in longs if step and len(pairs) < 2 else ():
                stride, rest = divmod(problem.dim(long)[1], step)
                if (
                    not rest
                    and stride > 0
                    and not length % stride
                    and 2 <= length // stride <= most
                ):
                    pairs.insert(0, (short, long) if is_gradient else (long, short))
                    strides[short] = stride
                    longs.remove(long)
                    break
        channels = [x + "%" if x in strides else x for x in shorts if strides.get(x) != 1]
        if pairs and channels and all(problem.dim(label)[1] != 1 for label in longs):
            places, offsets = zip(*pairs, strict=True)
            a_only, summed = (channels, longs) if is_gradient else (longs, channels)
            groups = (places, offsets, tuple(a_only), tuple(columns), tuple(summed))
            yield Correlation(problem, *groups, is_gradient, strides)


class _Estimates:
    """In cycles, summed over threads. Sizes are counted in vectors."""

    def __init__(self, builder: Builder, correlation: Correlation) -> None:
        self.builder, self.target, self.correlation = builder, builder.target, correlation
        c, self.lanes = correlation, builder.target.lanes(correlation.problem.a.dtype.itemsize)
        examples, channels = (c.summed, c.a_only) if c.is_gradient else (c.a_only, c.summed)
        self.examples, self.channels = c.count(examples), c.count(channels)
        self.batch, self.outputs = c.count(examples[:1]), c.count(c.b_only)
        last = c.axes(channels)[-1]
        self.image_is_dense = last.a == 1
        self.image_vectors = self.channels // last.length * math.ceil(last.length / self.lanes)
        self.out_vectors = math.ceil(self.outputs / self.lanes)

    def tilings(self) -> Iterator[Tiling]:
        c, both = self.correlation, self.image_vectors + self.out_vectors
        ways = self._gradients if c.is_gradient else self._convolutions
        for most in range(max(max(c.taps) + 1, 4), _MOST_POINTS[c.problem.a.dtype.itemsize] + 1):
            sizes = tuple([min(most + 1 - k, n) for k, n in zip(c.taps, c.lengths, strict=True)])
            points = math.prod(m + k - 1 for m, k in zip(sizes, c.taps, strict=True))
            counts = [math.ceil(n / m) for n, m in zip(c.lengths, sizes, strict=True)]
            tiles = self.examples * math.prod(counts)
            pixels = tiles * math.prod(sizes)
            copy = _COPY * (pixels > self.examples * math.prod(c.lengths))
            cycles = tiles * points * both * _TRANSFORM
            cycles += pixels * self.image_vectors * (copy if self.image_is_dense else _TRANSPOSE)
            cycles += pixels * self.out_vectors * copy * c.is_gradient
            # Tasks that take rows of all images join no chain of tasks that take whole images.
            unchained = self._moving(pixels * both, pixels * both) * (self.batch > 1)
            for by_rows in (False, True) if self.batch > 1 else (True,):
                for way in ways(tiles, points, counts[0] if by_rows else self.batch):
                    total = way.cycles + cycles + unchained * by_rows
                    yield way._replace(cycles=total, sizes=sizes, rows_first=by_rows)

    def _moving(self, vectors: float, resident: float) -> float:
        """To read or write `vectors`, from the cache that holds `resident` of them."""
        size = self.target.vector_bytes
        return vectors * size * self.target.cycles_per_byte(resident * size, self.builder.threads)

    def _idle(self, units: int) -> float:
        return idleness(units, self.builder.threads)

    def _product(self, height: int, depth: int, across: int, vectors: int) -> float:
        return height * (
            1.1 * depth * panel_cycles([height], across, vectors, self.target) + 2 * across
        )

    def _convolutions(self, tiles: int, points: int, units: int) -> Iterator[Tiling]:
        c = self.correlation
        is_steady = c.problem.b.buffer in c.problem.steady
        image = tiles * points * self.image_vectors
        for vectors in range(min(widest_panel(self.target), self.out_vectors), 0, -1):
            panel, panels = vectors * self.lanes, math.ceil(self.out_vectors / vectors)
            filters = points * self.channels * panels * vectors
            copies = _TRANSPOSE + 4 * _COPY * (panels > 1 and self.outputs % panel > 0)
            preparing = (
                filters * (_TRANSFORM + copies * math.prod(c.taps) / points) * (not is_steady)
            )
            # Steady filters come from memory, since the other layers' push them out of the cache.
            stored = self._moving(filters, math.inf if is_steady else filters)

            share = math.ceil(tiles / self.builder.threads)
            height = min(max(tiles // units, ROWS_PER_TASK), share)
            product = self._product(height, self.channels, self.out_vectors, vectors)
            cycles = points * tiles / height * product
            own = points * (self.image_vectors + self.out_vectors)
            cycles += self._moving(2 * tiles * own, height * own)
            cycles += self._moving(filters * tiles / height, filters) / 2 + stored
            yield Tiling(cycles * self._idle(units) + preparing, (), panel, "rows")

            cycles = points * panels * self._product(tiles, self.channels, vectors, vectors)
            cycles += stored if is_steady else self._moving(2 * filters, filters / panels)
            cycles += self._moving(image * (1 + panels / 2), image)
            cycles += self._moving(2 * tiles * points * panels * vectors, tiles * points * vectors)
            if panels > 1:
                yield Tiling((cycles + preparing) * self._idle(panels), (), panel, "outer")

    def _gradients(self, tiles: int, points: int, units: int) -> Iterator[Tiling]:
        c, across = self.correlation, math.ceil(self.channels / self.lanes)
        widths = range(min(widest_panel(self.target), across), 0, -1)
        vectors = min(widths, key=lambda n: panel_cycles([self.outputs], across, n, self.target))
        panel, filters = vectors * self.lanes, points * self.outputs * across
        both = tiles * points * (self.image_vectors + self.out_vectors)
        fixed = 0.0 if c.axes(c.b_only)[0].b == 1 else both * _TRANSPOSE / 4
        for blocks in (n for n in range(1, units + 1) if units % n == 0):
            terms = tiles // blocks
            if terms * panel * c.problem.a.dtype.itemsize > self.target.l2_bytes // 2:
                continue  # a panel would not stay in the cache, and long sums lose digits
            cycles = fixed + blocks * points * self._product(self.outputs, terms, across, vectors)
            cycles += blocks * filters * _TRANSFORM
            if blocks > 1:
                sums = blocks * filters * math.prod(c.taps) / points
                cycles += self._moving(2 * (both + blocks * filters), both / blocks + filters)
                cycles += self._moving(2 * sums, sums)
                yield Tiling(cycles * self._idle(blocks), (), panel, "outer", blocks)
                continue
            cycles += self._moving(2 * both, both)
            yield Tiling(cycles + self._moving(2 * filters, filters), (), panel, "outer")
            tasks = max(self.outputs / ROWS_PER_TASK, self.builder.threads)
            cycles += self._moving(tasks * tiles * points * across, both / 2) / 2
            yield Tiling(cycles + self._moving(2 * filters, filters / tasks), (), panel, "rows")

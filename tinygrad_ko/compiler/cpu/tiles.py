"""Code for a `Contraction`: a tile of results stays in registers for the whole inner product."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad_ko.compiler.cpu.halves import widened
from tinygrad_ko.compiler.cpu.loops import next_power_of_two
from tinygrad_ko.compiler.cpu.writer import Code, Vector, Writer
from tinygrad_ko.compiler.kernels import Axis, Contraction
from tinygrad_ko.compiler.target import Target

#: Hardware prefetchers lose track of steps this long, so the code asks for its data ahead.
_FAR_BYTES, _STEPS_AHEAD = 512, 12
_STREAM_BYTES = 32 << 10
_A, _B = 0, 1


class Pointers(NamedTuple):
    a: str
    b: str
    out: str


#: The offsets of each row of a tile, in `a` and in the result.
Rows = list[tuple[int, int]]


def emit_contraction(kernel: Contraction, target: Target) -> Code:
    return _TileEmitter(kernel, target).emit()


def tallest_tile(vectors: int, target: Target) -> int:
    """How many rows of sums fit in the registers, beside a row of `b` and an element of `a`."""
    return min((target.registers - vectors - 1) // max(vectors, 1), 14)


def _block_length(length: int, most: int) -> int:
    """The size of even blocks, at most `most`; a divisor of `length` if one is nearly as big."""
    divisors = (n for n in range(min(most, length), most * 2 // 3, -1) if length % n == 0)
    return next(divisors, math.ceil(length / math.ceil(length / most)))


class _TileEmitter:
    def __init__(self, kernel: Contraction, target: Target) -> None:
        self.kernel, self.target, self.dtype = kernel, target, kernel.dtype
        self.dtypes = (*(kernel.stored or (kernel.dtype,) * 2), kernel.dtype)
        self.writer = Writer(4)
        self.lanes = target.lanes(kernel.dtype.itemsize)
        self.tiles_done = self.writer.value("alloca i64")  # of the present panel

    def emit(self) -> Code:
        inside = self._panels if self.kernel.panel else self._dot_products
        self._nest(
            self.kernel.outer, Pointers(*self.writer.pointers[:3]), [], lambda at, _: inside(at)
        )
        return self.writer.finish()

    # Loops

    def _moved(self, at: Pointers, axis: Axis, by: int, index: str | None = "1") -> Pointers:
        steps = zip(at, self.dtypes, axis[1:], strict=True)
        return Pointers(*[self.writer.moved(p, kind, step * by, index) for p, kind, step in steps])

    def _nest(
        self,
        axes: Sequence[Axis],
        at: Pointers,
        sums: list[Vector],
        inner: Callable[[Pointers, list[Vector]], list[Vector] | None],
    ) -> list[Vector]:
        if not axes:
            return inner(at, sums) or []

        def step(index: str | None, sums: list[Vector]) -> list[Vector]:
            return self._nest(axes[1:], self._moved(at, axes[0], 1, index), sums, inner)

        return self.writer.loop(axes[0].length, step, sums)

    def _blocks(
        self,
        axis: Axis,
        size: int,
        at: Pointers,
        inner: Callable[[Pointers, int, list[Vector]], list[Vector] | None],
        sums: Sequence[Vector] = (),
        step: Axis | None = None,
    ) -> list[Vector]:
        """`inner` for each block of `size` along `axis`, and for what is left over."""
        whole, left_over = divmod(axis.length, size)
        step = step or Axis(whole, *(stride * size for stride in axis[1:]))
        sums = self._nest(
            [step._replace(length=whole)], at, list(sums), lambda at, sums: inner(at, size, sums)
        )
        return (inner(self._moved(at, step, whole), left_over, sums) or []) if left_over else sums

    def _row_tiles(self, at: Pointers, most: int, tile: Callable[[Pointers, Rows], None]) -> None:
        """Short row axes, such as those of a 3 by 3 window, go into a tile whole."""
        axes, inside = list(self.kernel.rows), [(0, 0)]

        def spread(axis: Axis, count: int) -> Rows:
            return [(i * axis.a + a, i * axis.out + out) for i in range(count) for a, out in inside]

        while axes and axes[-1].length * len(inside) <= most:
            inside = spread(axes[-1], axes.pop().length)
        if not axes:
            return tile(at, inside)
        axis = axes.pop()
        # Tiles of two neighbouring heights cover the axis: a short last one would run slowly.
        height = _block_length(axis.length, most // len(inside))
        count = math.ceil(axis.length / height)
        tall = axis.length - count * (height - 1)

        def tiles(at: Pointers, count: int, height: int) -> None:
            steps = Axis(count, *(stride * height for stride in axis[1:]))
            self._nest([steps], at, [], lambda at, _: tile(at, spread(axis, height)))

        def blocks(at: Pointers, _: list[Vector]) -> None:
            tiles(at, tall, height)
            tiles(self._moved(at, axis, tall * height), count - tall, height - 1)

        self._nest(axes, at, [], blocks)
        return None

    def _load(
        self, at: Pointers, side: int, offset: int, count: int = 0, stride: int = 1
    ) -> Vector:
        place, dtype = self.writer.moved(at[side], self.dtypes[side], offset), self.dtypes[side]
        return widened(self.writer.load(place, dtype, self.lanes, count, stride))

    def _save(self, at: Pointers, results: list[tuple[Vector, int, int]]) -> None:
        """Store each vector at its offset, as many lanes as are given."""
        writer, probes = self.writer, []
        for vector, offset, count in results:
            place = writer.moved(at.out, self.dtype, offset)
            if self.kernel.adds:
                vector += writer.load(place, self.dtype, vector.lanes, count)
            writer.store(vector, place, count)
            probes.append(vector)
        if self.kernel.reports_nan:
            while len(probes) > 1:  # a NaN survives a sum; a false alarm costs only time
                probes = [*probes[2:], probes[0] + probes[1]]
            writer.raise_alarm(probes[0].is_nan(), writer.pointers[3])

    # Vectors along the columns

    def _panels(self, at: Pointers) -> None:
        kernel = self.kernel
        self.lanes = min(self.lanes, max(next_power_of_two(kernel.column.length), 4))

        def panel(at: Pointers, width: int, _: list[Vector]) -> None:
            counts = [min(self.lanes, width - start) for start in range(0, width, self.lanes)]
            self.writer.lines.append(f"store i64 0, ptr {self.tiles_done}")
            most = tallest_tile(len(counts), self.target)
            self._row_tiles(at, most, lambda at, rows: self._outer_tile(at, rows, counts))

        self._blocks(
            kernel.column,
            kernel.panel,
            at,
            panel,
            step=Axis(0, kernel.column.a * kernel.panel, kernel.panel_stride, kernel.panel),
        )

    def _next_panel(self) -> str | None:
        """How far from `b` to prefetch. The first tiles each fetch a strip of the next panel."""
        kernel, writer = self.kernel, self.writer
        distance = kernel.panel_stride
        if kernel.column.length <= kernel.panel and kernel.split != "columns":
            distance = kernel.outer[-1].b if kernel.outer else 0
        if not (distance and kernel.streams):
            return None
        line = 64 // self.dtype.itemsize
        done = writer.value(f"load i64, ptr {self.tiles_done}")
        following = writer.value(f"add i64 {done}, {line}")
        writer.lines.append(f"store i64 {following}, ptr {self.tiles_done}")
        is_due = writer.value(f"icmp ult i64 {done}, {kernel.panel}")
        place = writer.value(f"add i64 {done}, {distance}")
        return writer.value(f"select i1 {is_due}, i64 {place}, i64 0")

    def _outer_tile(self, at: Pointers, rows: Rows, counts: list[int]) -> None:
        stride, ahead = self.kernel.inner[-1].a, self._next_panel()
        if self.kernel.adds:  # the sums so far are needed only at the end
            for _, out in rows:
                for start in range(0, sum(counts), 64 // self.dtype.itemsize):
                    self.writer.prefetch(self.writer.moved(at.out, self.dtype, out + start))

        def step(at: Pointers, sums: list[Vector]) -> list[Vector]:
            columns = [self._load(at, _B, i * self.lanes, count) for i, count in enumerate(counts)]
            if abs(stride) * self.dtype.itemsize >= _FAR_BYTES:
                self.writer.prefetch(
                    self.writer.moved(at.a, self.dtypes[_A], rows[-1][0] + _STEPS_AHEAD * stride)
                )
            if ahead is not None:
                self.writer.prefetch(self.writer.moved(at.b, self.dtypes[_B], 1, ahead), level=2)
            pending, updated = iter(sums), list[Vector]()
            for offset, _ in rows:
                if self.kernel.column.a:
                    lefts = [
                        self._load(at, _A, offset + i * self.lanes, n) for i, n in enumerate(counts)
                    ]
                else:
                    lefts = [self._load(at, _A, offset, stride=0)] * len(counts)
                updated += map(Vector.multiply_add, lefts, columns, pending)
            return updated

        zeros = [self.writer.splat(0, self.dtype, self.lanes)] * (len(rows) * len(counts))
        sums = iter(self._nest(self.kernel.inner, at, zeros, step))
        places = [
            (out + i * self.lanes, count) for _, out in rows for i, count in enumerate(counts)
        ]
        self._save(at, [(next(sums), offset, count) for offset, count in places])

    # Vectors along the inner axis

    def _dot_products(self, at: Pointers) -> None:
        kernel, side = self.kernel, 5 if self.target.registers > 16 else 3
        tall = min(kernel.height, side)
        width = _block_length(kernel.column.length, side if tall > 2 else 8 // tall + 1)
        most = min((self.target.registers - 2) // (width + 1), 8)

        def row_tile(at: Pointers, rows: Rows) -> None:
            self._blocks(
                kernel.column, width, at, lambda at, count, _: self._dot_tile(at, rows, count)
            )

        self._row_tiles(at, most, row_tile)

    def _dot_tile(self, at: Pointers, rows: Rows, width: int) -> None:
        *outer, last = self.kernel.inner
        # Few rows read `b` only once, in runs that are too short for the hardware's prefetchers.
        size = self.kernel.multiply_adds // self.kernel.height * self.dtypes[_B].itemsize
        ahead = width * self.kernel.column.b * (self.kernel.height <= 8 and size >= _STREAM_BYTES)

        def step(at: Pointers, count: int, sums: list[Vector]) -> list[Vector]:
            lefts, updated = [self._load(at, _A, offset, count) for offset, _ in rows], list(sums)
            if count == 1:  # a lone element is loaded into all lanes
                lefts = [self.writer.first_lanes(1, self.lanes).select(left, 0) for left in lefts]
            for j in range(width):
                right = self._load(at, _B, j * self.kernel.column.b, count)
                if ahead:
                    offset = j * self.kernel.column.b + ahead
                    self.writer.prefetch(self.writer.moved(at.b, self.dtypes[_B], offset))
                if count == 1:
                    right = self.writer.first_lanes(1, self.lanes).select(right, 0)
                for i, left in enumerate(lefts):
                    updated[i * width + j] = left.multiply_add(right, sums[i * width + j])
            return updated

        zeros = [self.writer.splat(0, self.dtype, self.lanes)] * (len(rows) * width)
        sums = self._nest(
            outer, at, zeros, lambda at, sums: self._blocks(last, self.lanes, at, step, sums)
        )
        totals = [_lane_sums(sums[i * width : (i + 1) * width]) for i in range(len(rows))]
        self._save(at, [(total, out, width) for total, (_, out) in zip(totals, rows, strict=True)])


def _lane_sums(vectors: list[Vector]) -> Vector:
    """A vector whose lane `i` is the sum of all lanes of `vectors[i]`."""
    wanted = next_power_of_two(len(vectors))
    vectors = vectors + [vectors[0].like(0)] * (wanted - len(vectors))
    run = vectors[0].lanes  # how many neighbouring lanes still belong to one sum
    while len(vectors) > 1 or run > 1:
        lanes, half = vectors[0].lanes * min(len(vectors), 2), run // 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        if run == 1:
            vectors = [a.shuffled(range(lanes), b) for a, b in pairs]
            continue
        low = [start + i for start in range(0, lanes, run) for i in range(half)]
        high = [i + half for i in low]
        vectors, run = [a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs], half
    return vectors[0]

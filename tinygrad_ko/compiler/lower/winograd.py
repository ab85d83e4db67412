"""Convolutions and their gradients with fewer multiplications, by Winograd's algorithm.

A tile of the image and the filter are both read as polynomials, and evaluated at a few points.
There a convolution is one matrix product for each point, and a third transform interpolates the
results. For 4 by 4 outputs of a 3 by 3 filter, that is 36 multiplications instead of 144.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from tinygrad_ko.compiler.ir import Buffer, View, dense_strides, merged
from tinygrad_ko.compiler.kernels import Axis, Contraction, Matrix, Transform
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.compiler.lower.contraction_costs import is_streamed
from tinygrad_ko.compiler.lower.winograd_costs import Correlation, Tiling
from tinygrad_ko.core.types import Shape

#: Besides infinity. Of the short binary fractions, these lose the fewest digits.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 2), 6: (0, 0.625, -0.625, 1.5, -1.5)}


@functools.cache
def matrices(outputs: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """Those for the image, for the filter and for the result."""
    points = np.array(_POINTS[outputs + taps - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    image = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def powers(count: int) -> Any:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    three = (image, powers(taps) / np.array([*scales, 1])[:, None], powers(outputs).T)
    first, second, third = (tuple(map(tuple, np.array(x).tolist())) for x in three)
    return first, second, third


def lower_winograd(builder: Builder, correlation: Correlation, tiling: Tiling) -> View:
    """The result, whose axes are those of `correlation.problem`."""
    return _Winograd(builder, correlation, tiling).lower()


class _Winograd:
    """`a` is the image. `b` is the filter or, for a filter's gradient, the result's gradient.

    As in the literature, `v` is the transformed image, `u` the transformed filters, and `m` their
    products. `d` is the transformed gradient.
    """

    def __init__(self, builder: Builder, correlation: Correlation, tiling: Tiling) -> None:
        self.builder, self.correlation, self.tiling = builder, correlation, tiling
        self.dtype = correlation.problem.a.dtype
        self.line = 64 // self.dtype.itemsize
        sizes = zip(tiling.sizes, correlation.taps, strict=True)
        pairs = [pair[::-1] if correlation.is_gradient else pair for pair in sizes]
        self.for_a, self.for_b, self.for_out = zip(*[matrices(*x) for x in pairs], strict=True)
        self.points = tuple([len(matrix) for matrix in self.for_a])
        lengths = zip(correlation.lengths, tiling.sizes, strict=True)
        self.tiles = tuple([math.ceil(length / size) for length, size in lengths])
        self.covered = tuple(map(int.__mul__, self.tiles, tiling.sizes))

    def lower(self) -> View:
        return self._filter_gradient() if self.correlation.is_gradient else self._convolution()

    def _convolution(self) -> View:
        c, count = self.correlation, math.prod(self.points)
        width, by_panels = c.count(c.b_only), self.tiling.split == "outer"
        panels = math.ceil(width / self.tiling.panel)
        lengths = dict(zip(c.places, self.covered, strict=True))
        if by_panels:
            width, lengths[c.b_only[0]] = self.tiling.panel, panels * self.tiling.panel
        order = c.out_order(c.a_only + c.places + c.b_only)
        out = self.builder.empty(c.out_shape(lengths), self.dtype, order)

        examples, channels = c.axes(c.a_only, out), c.axes(c.summed)
        places = list(zip(self.tiles, self.tiling.sizes, c.axes(c.places, out), strict=True))
        outer = [(x.length, x.out) for x in examples] + [(n, size * x.out) for n, size, x in places]
        image = self._image_tiles(examples, channels)
        image, outer = image.with_dims(self._ordered(image.dims)), self._ordered(outer)
        rows, depth = image.shape[: len(outer)], c.count(c.summed)
        height = math.prod(rows)
        v = self._skewed((height, count, depth), 0)
        self._transform(
            image, self._spread(v, rows, tuple([x.length for x in channels])), self.for_a
        )
        with self._waiting():
            u = self._filters(panels)

        if by_panels:
            m = self._skewed((panels * height, count, width), 0)
            groups = [Axis(panels, 0, u.strides[0], height * m.strides[0])]
            rows, outer = (panels, *rows), [(panels, width), *outer]
        else:
            m, groups = self._skewed((height, count, width), 0), []
        groups.append(Axis(count, v.strides[1], u.strides[1], m.strides[1]))
        row, inner = (
            Axis(height, v.strides[0], 0, m.strides[0]),
            Axis(depth, 1, u.shape[2] // depth, 0),
        )
        self._multiply(v, u, m, groups, row, width, inner, u.strides[0])
        target = out.with_dims([*outer, (width, 1), *((size, x.out) for _, size, x in places)])
        self._transform(self._spread(m, rows, (width,)), target, self.for_out, is_result=True)
        return out._replace(shape=c.out_shape({}))

    def _filters(self, panels: int) -> View:
        """Transformed and packed: (panel, point, each input channel's row of the panel)."""
        c, extended = self.correlation, self.builder.extended
        channels, taps = ([(x.length, x.b) for x in c.axes(y)] for y in (c.summed, c.offsets))
        ((width, _, stride, _),) = c.axes(c.b_only)
        filters = c.problem.b.with_dims([*channels, *taps, (width, stride)])
        panel = self.tiling.panel if panels > 1 else width
        if panels * panel > width:
            filters = extended(filters, (*filters.shape[:-1], panels * panel), filters.order())
        *dims, (_, stride) = filters.dims
        filters = filters.with_dims([(panels, panel * stride), *dims, (panel, stride)])
        if stride != 1:
            inside = [axis for axis in filters.order() if 0 < axis <= len(dims)]
            filters = extended(filters, filters.shape, [0, *inside, len(dims) + 1])
        dims, first = filters.dims, 1 + len(channels)
        filters = filters.with_dims([*dims[:first], dims[-1], *dims[first:-1]])
        row = (*filters.shape[1:first], panel if panels > 1 else self._whole_lines(panel))
        u = self._skewed((panels, math.prod(self.points), math.prod(row)), 1)
        shape = filters.shape[: first + 1] + self.points
        self._transform(filters, self._spread(u, (panels,), row)._replace(shape=shape), self.for_b)
        return u

    def _filter_gradient(self) -> View:
        """Each block of tiles gives a partial sum, so that it stays in the cache."""
        c, blocks = self.correlation, self.tiling.blocks
        out = self.builder.empty(
            (blocks, *c.out_shape({})),
            self.dtype,
            [0, *(axis + 1 for axis in c.out_order(c.b_only + c.places + c.a_only))],
        )
        one = out.sliced((0,))
        examples, channels = c.axes(c.summed), c.axes(c.a_only, one)
        (outputs,), places = c.axes(c.b_only, one), c.axes(c.offsets)
        terms = math.prod([*(x.length for x in examples), *self.tiles]) // blocks
        width, count = math.prod(x.length for x in channels), math.prod(self.points)

        def evaluated(tiles: View, width: int, matrices: Sequence[Matrix]) -> View:
            (length, stride), *rest = self._ordered(tiles.dims)
            tiles = tiles.with_dims(
                [(blocks, length // blocks * stride), (length // blocks, stride), *rest]
            )
            pitch = self._whole_lines(width)
            pitch += self.line * (pitch % (8 * self.line) == 0)
            whole = self._skewed((blocks, count, terms * pitch), 1)
            first = len(examples) + len(self.tiles) + 1
            along = dense_strides(tiles.shape[1:first])
            strides = [whole.strides[0], *(pitch * step for step in along)]
            strides += dense_strides(tiles.shape[first : -len(self.points)])
            strides += [whole.strides[1] * step for step in dense_strides(self.points)]
            shape = tiles.shape[: -len(self.points)] + self.points
            self._transform(tiles, View(whole.buffer, shape, tuple(strides)), matrices)
            return View(whole.buffer, (blocks, count, terms, width), (*whole.strides[:2], pitch, 1))

        grad = c.problem.b.with_dims([(x.length, x.b) for x in (*examples, *places, outputs)])
        d = evaluated(
            self._tiled(grad, len(examples), (1,) * len(places)), outputs.length, self.for_b
        )
        with self._waiting():
            v = evaluated(self._image_tiles(examples, channels), width, self.for_a)

        m = self._skewed((blocks * outputs.length, count, width), 0)
        groups = [
            Axis(blocks, d.strides[0], v.strides[0], outputs.length * m.strides[0]),
            Axis(count, d.strides[1], v.strides[1], m.strides[1]),
        ]
        row, inner = (
            Axis(outputs.length, 1, 0, m.strides[0]),
            Axis(terms, d.strides[2], v.strides[2], 0),
        )
        self._multiply(d, v, m, groups, row, width, inner, self.tiling.panel)
        dims = [(x.length, x.out) for x in (outputs, *channels, *c.axes(c.places, one))]
        target = out.with_dims([(blocks, out.strides[0]), *dims])
        source = self._spread(m, target.shape[:2], target.shape[2 : -len(self.points)])
        self._transform(source, target, self.for_out, is_result=True)
        return self.builder.reduce("add", out, [0]).sliced((0,))

    # Views

    def _ordered(self, dims: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """`dims` begin with the examples, and then the rows of tiles."""
        c = self.correlation
        first = len(c.summed if c.is_gradient else c.a_only) * self.tiling.rows_first
        return [dims[first], *dims[:first], *dims[first + 1 :]]

    def _image_tiles(self, examples: Sequence[Axis], channels: Sequence[Axis]) -> View:
        c = self.correlation
        reach = zip(c.axes(c.places), c.axes(c.offsets), strict=True)
        dims = [(x.length, x.a) for x in examples]
        dims += [(place.length + offset.length - 1, place.a) for place, offset in reach]
        image = c.problem.a.with_dims(dims + [(x.length, x.a) for x in channels])
        return self._tiled(image, len(examples), c.taps)

    def _tiled(self, image: View, first: int, taps: Shape) -> View:
        """(examples, places, channels) as (examples, tiles, channels, places within a tile)."""
        end = first + len(taps)
        lengths = [n + k - 1 for n, k in zip(self.covered, taps, strict=True)]
        shape = (*image.shape[:first], *lengths, *image.shape[end:])
        if shape != image.shape or image.strides[-1] != 1:
            image = self.builder.extended(image, shape, range(len(shape)))
        dims = image.dims
        axes = list(zip(self.tiles, self.tiling.sizes, taps, image.strides[first:end], strict=True))
        tiles = [(count, size * stride) for count, size, _, stride in axes]
        within = [(size + k - 1, stride) for _, size, k, stride in axes]
        return image.with_dims([*dims[:first], *tiles, *dims[end:], *within])

    def _skewed(self, shape: Shape, axis: int) -> View:
        """Rows start on cache lines. Steps along `axis` are an odd number, so they share no set."""
        room = (*shape[axis + 1 : -1], self._whole_lines(shape[-1]))
        inside, step = dense_strides(room), (math.prod(room) // self.line | 1) * self.line
        outside = [step * n for n in dense_strides(shape[: axis + 1])]
        return View(Buffer(self.dtype, shape[0] * outside[0]), shape, (*outside, *inside))

    def _whole_lines(self, length: int) -> int:
        return math.ceil(length / self.line) * self.line

    def _spread(self, view: View, before: Shape, after: Shape) -> View:
        """(before, points, after) as (*before, *after, *points)."""
        groups = zip((before, after, self.points), (0, 2, 1), strict=True)
        return view.with_dims(
            [
                (n, step * view.strides[axis])
                for shape, axis in groups
                for n, step in zip(shape, dense_strides(shape), strict=True)
            ]
        )

    # Statements

    def _transform(
        self, source: View, target: View, matrices: Sequence[Matrix], is_result: bool = False
    ) -> None:
        rank = len(matrices)
        dims = merged(zip(source.shape[:-rank], source.strides, target.strides, strict=False))
        source = source.with_dims([(n, step) for n, step, _ in dims] + source.dims[-rank:])
        target = target.with_dims([(n, step) for n, _, step in dims] + target.dims[-rank:])
        detail = Transform(tuple(matrices), reports_nan=is_result)
        self.builder.add("transform", "winograd", target, source, detail=detail)

    def _multiply(
        self,
        a: View,
        b: View,
        out: View,
        groups: Sequence[Axis],
        row: Axis,
        width: int,
        inner: Axis,
        panel_stride: int,
    ) -> None:
        split: Literal["outer", "rows"] = self.tiling.split
        kernel = Contraction(
            self.dtype,
            tuple([axis for axis in groups if axis.length > 1]),
            (row,),
            Axis(width, 0, 1, 1),
            (inner,),
            self.tiling.panel,
            panel_stride,
            adds=False,
            split=split,
            reports_nan=False,
            streams=is_streamed(b, self.builder.target),
        )
        self.builder.add("contract", "outer", out, a, b, detail=kernel)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = len(self.builder.statements)
        yield
        for statement in self.builder.statements[start:]:
            statement.waits = True

"""Makes statements: chooses their layouts, drops trivial ones, and never makes one twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.compiler.ir import (
    BOOL,
    Buffer,
    DType,
    Statement,
    View,
    broadcast_shapes,
    dense_strides,
    merged,
)
from tinygrad_ko.compiler.routines import Attention, Jobs, Sorting
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.core.types import Array, Shape

#: Below this many elements, gathering a transposed operand beats copying it first.
_WORTH_TRANSPOSING = 256
#: Longer sums than this, along the lanes of a vector or across vectors, are split into partial
#: sums, which keeps them accurate and lets threads share them.
_LONG_ALONG_LANES, _LONG_ACROSS_VECTORS = 1024, 128
_VECTORS_PER_PARTIAL_SUM, _FEWEST_TERMS = 8, 16


def split_evenly(length: int, wanted: int) -> int:
    """A divisor of `length` near `wanted`; or `wanted` itself, where there is none."""
    nearby = range(max(wanted // 3, 2), 2 * wanted + 1)
    divisors = [n for n in nearby if length % n == 0 and n < length]
    return min(divisors, key=lambda n: abs(math.log(n / wanted)), default=wanted)


class Builder:
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        #: What one call leaves for the next, in the caches of the threads that wrote it.
        self.state: set[Buffer] = set()
        #: Weights that the calls leave as they are, and what follows from those alone.
        self.steady: set[Buffer] = set()
        self._ages: dict[Buffer, int] = {}  # the serial of the buffer whose layout each has taken
        self.statements: list[Statement] = []
        #: The position of the equation that the next statements are made for.
        self.call = 0
        #: Set by a kernel that meets something which only eager mode can deal with.
        self.alarm = Buffer(BOOL, 1)
        #: Earlier results, by a key that says how each was made.
        self.made: dict[Any, Any] = {}

    def add(self, kind: str, op: str, target: View, *sources: View, detail: Any = None) -> None:
        self.statements.append(Statement(kind, op, target, sources, self.call, detail))
        read = [x.buffer for x in sources if x.buffer.constant is None]
        if read and self.steady.issuperset(read):
            self.steady.add(target.buffer)

    def add_jobs(
        self,
        routine: Attention | Sorting,
        count: int,
        views: Sequence[View],
        steps: Sequence[int],
        reads: int,
    ) -> None:
        """`count` runs of `routine`, which `reads` that many of `views` and fills the others."""
        jobs = Jobs(routine, count, tuple(zip([x.dtype for x in views], steps, strict=True)))
        self.add("jobs", type(routine).__name__, views[reads], *views[:reads], detail=jobs)
        self.statements[-1].other_targets = tuple(views[reads + 1 :])

    def constant(self, value: Any, dtype: DType | None = None) -> View:
        with np.errstate(over="ignore"):
            array: Array = np.asarray(value, dtype, order="C")
        flat, data = array.reshape(-1), array.tobytes()
        uniform = flat.size > 0 and data == data[: array.itemsize] * flat.size
        if uniform:
            flat, data = flat[:1].copy(), data[: array.itemsize]
        buffer = self.made.setdefault((array.dtype, data), Buffer(array.dtype, flat.size, flat))
        return View.of(buffer, () if uniform else array.shape).broadcast(array.shape)

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        return View.of(Buffer(dtype, math.prod(shape)), shape, order)

    # Elementwise work

    def map(
        self, op: str, dtype: DType, *operands: View, order: Shape | None = None, detail: Any = None
    ) -> View:
        """`op` of broadcast operands, laid out like the largest and oldest of them."""
        shape = broadcast_shapes(*(x.shape for x in operands))
        views = [x.broadcast(shape) for x in operands]
        model = min(views, key=lambda x: (-x.distinct, self._age(x.buffer)))
        order = model.order() if order is None else order
        varies = [any(x.strides[axis] for x in views) for axis in range(len(shape))]
        own = tuple([n if varied else 1 for n, varied in zip(shape, varies, strict=True)])
        views = [x._replace(shape=own) for x in views]
        if op != "take":
            views = [self._aligned(x, order) for x in views]
        sources = tuple([x.permuted(order).flattened() for x in views])
        key = (op, dtype, sources)
        if key not in self.made:
            buffer = self.made[key] = Buffer(dtype, math.prod(own))
            self.add("map", op, View.of(buffer, (buffer.size,)), *sources, detail=detail)
            if model.distinct == buffer.size:
                self._ages[buffer] = self._age(model.buffer)
        return View.of(self.made[key], own, order).broadcast(shape)

    def _age(self, buffer: Buffer) -> int:
        return self._ages.get(buffer, buffer.serial)

    def _aligned(self, view: View, order: Shape) -> View:
        if not is_transposed(view.permuted(order)):
            return view
        return self.relaid(unbroadcast(view), order).broadcast(view.shape)

    def cast(self, view: View, dtype: DType) -> View:
        if view.dtype == dtype:
            return view
        if view.literal is not None:
            with np.errstate(all="ignore"):
                return self.constant(view.literal.astype(dtype)).broadcast(view.shape)
        return self.map("cast", dtype, view)

    def check(self, holds: View) -> None:
        """Raise the alarm unless `holds` is true everywhere."""
        source = holds.permuted(holds.order()).flattened()
        if ("check", source) not in self.made:
            self.made["check", source] = True
            self.add("check", "check", View.of(self.alarm, ()).broadcast(source.shape), source)

    # Copies

    def write(
        self, target: View, source: View, adding: bool = False, disjoint: bool = False
    ) -> None:
        """`target[...] = source`, or `+=`. Writes that are `disjoint` may run in any order."""
        if target.size:
            order = target.order()
            source = source.broadcast(target.shape)
            source = self._aligned(source, order) if adding else source
            target, source = target.permuted(order).flattened(), source.permuted(order).flattened()
            if adding:
                self.add("map", "add", target, target, source)
            else:
                self.add("map", "copy", target, source, detail="disjoint" if disjoint else None)

    def pad(self, whole: View, place: View, source: View) -> None:
        """Write `source` to its `place`, a box within the dense `whole`, and zeros around it."""
        self.made["padded", whole.buffer] = whole, place, source
        zero, rest = self.constant(0, whole.dtype), whole
        is_small = place.size < max(self.target.l2_bytes // 4, whole.size // 2)
        if is_small and place.size < whole.size:  # one kernel, where the margins take several
            self.write(whole, zero)
        for axis in () if is_small else whole.order():
            dims = rest.dims
            (length, stride), kept = dims[axis], place.shape[axis]
            before = place.offset // stride % length
            after = length - kept - before
            sides = [(1, before, 0), (1, after, length - after)]
            for count, thickness, start in [(2, before, 0)] if before == after else sides:
                dims[axis], apart = (thickness, stride), (length - after) * stride
                self.write(rest.with_dims([*dims, (count, apart)], start * stride), zero)
            dims[axis] = (kept, stride)
            rest = rest.with_dims(dims, before * stride)
        self.write(place, source, disjoint=True)

    def extended(self, view: View, shape: Shape, order: Sequence[int]) -> View:
        """A copy with its axes in `order`, and zeros after it. What is padded is padded anew."""
        copy, start = self.empty(shape, view.dtype, order), 0
        whole, place, source = self.made.get(("padded", view.buffer), (view, view, None))
        axes = {dim: axis for axis, dim in enumerate(whole.dims) if dim[0] > 1}
        if source is not None and sorted(dim for dim in view.dims if dim[0] > 1) == sorted(axes):
            steps = zip(view.dims, copy.strides, strict=True)
            start = sum(place.offset // stride % n * step for (n, stride), step in steps if n > 1)
            view = source.with_dims([source.dims[axes[x]] if x in axes else x for x in view.dims])
        self.pad(copy, copy._replace(shape=view.shape, offset=start), view)
        return copy

    def relaid(self, view: View, order: Sequence[int] | None = None) -> View:
        """A dense copy of `view` with its axes in `order`."""
        order = range(len(view.shape)) if order is None else order
        key = ("relaid", view.permuted(order).flattened())
        if key not in self.made:
            copy = self.empty(view.shape, view.dtype, order)
            self.write(copy, view)
            self.made[key] = copy.buffer
        return View.of(self.made[key], view.shape, order)

    def reshape(self, view: View, shape: Shape) -> View:
        try:
            return view.through(lambda array: array.reshape(shape, copy=False))
        except ValueError:
            return View.of(self.relaid(view).buffer, shape)

    # Reductions

    def reduce(self, op: str, view: View, axes: Sequence[int], is_part: bool = False) -> View:
        """`view` combined by `op` along `axes`, which stay, with length 1."""
        order = view.order()
        shape = tuple([1 if axis in axes else n for axis, n in enumerate(view.shape)])
        if math.prod(shape) == view.size:
            return view
        outer, *inner = [axis for axis in order if view.shape[axis] > 1]
        within = [axis for axis in inner if axis in axes]
        is_large = view.distinct * view.dtype.itemsize > self.target.l2_bytes // 2
        is_long = math.prod(view.shape[axis] for axis in within) >= _FEWEST_TERMS
        if is_large and is_long and outer in axes and inner[-1] not in axes and not is_part:
            # Each example's sum is then a part of the task that computes the example.
            return self.reduce(op, self.reduce(op, view, within), [outer])
        spread = zip(shape, dense_strides(shape, order), strict=True)
        target_strides = [0 if n == 1 else stride for n, stride in spread]
        dims = merged((view.shape[i], view.strides[i], target_strides[i]) for i in order)
        key = (op, view.buffer, view.offset, tuple(dims))
        if key not in self.made:
            self.made[key] = self._reduce_dims(op, view, dims, is_part)
        return View.of(self.made[key], shape, order)

    def _reduce_dims(
        self, op: str, view: View, dims: list[tuple[int, ...]], is_part: bool
    ) -> Buffer:
        reduced = [i for i, dim in enumerate(dims) if not dim[2]]
        terms = math.prod(dims[i][0] for i in reduced)
        along_lanes = _VECTORS_PER_PARTIAL_SUM * self.target.lanes(max(view.dtype.itemsize, 4))
        run = _LONG_ACROSS_VECTORS // 2 if dims[-1][2] else along_lanes
        if terms <= (2 * run if is_part or dims[-1][2] else _LONG_ALONG_LANES):
            buffer = Buffer(view.dtype, view.size // terms)
            target = View.of(buffer, ()).with_dims([(n, stride) for n, _, stride in dims])
            self.add("reduce", op, target, view.with_dims(dims))
            return buffer

        first = reduced[0]
        (length, stride, _), before, after = dims[first], dims[:first], dims[first + 1 :]
        wanted = run * length // terms
        step = split_evenly(length, wanted) if wanted > 1 else 1
        parts, left_over = divmod(length, step)
        blocks = view.with_dims([*before, (parts, step * stride), (step, stride), *after])
        partial = self.reduce(op, blocks, [i + 1 for i in reduced], True)
        total = self._flat(self.reduce(op, partial, [first], True))
        if left_over:
            rest = view.with_dims([*before, (left_over, stride), *after], parts * step * stride)
            rest = self._flat(self.reduce(op, rest, reduced, True))
            total = self.map(op, view.dtype, total, rest)
        return total.buffer

    def _flat(self, view: View) -> View:
        return View.of((view if view.is_whole() else self.relaid(view)).buffer, (view.size,))

    def scan(self, op: str, view: View, axis: int) -> View:
        """The running `op` along `axis`."""
        if view.shape[axis] == 1:
            return view
        order = view.order()
        result = self.empty(view.shape, view.dtype, order)
        kept = [i for i in order if view.shape[i] > 1]
        self.add("scan", op, result.permuted(kept), view.permuted(kept), detail=kept.index(axis))
        return result


def unbroadcast(view: View) -> View:
    """`view` with length 1 along the axes that only repeat it."""
    return view._replace(shape=tuple([n if stride else 1 for n, stride in view.dims]))


def writers_by_buffer(statements: Sequence[Statement]) -> dict[Buffer, list[Statement]]:
    """The statements that write to each buffer, in order."""
    writers: dict[Buffer, list[Statement]] = defaultdict(list)
    for statement in statements:
        for view in statement.targets:
            writers[view.buffer].append(statement)
    return writers


def is_transposed(view: View) -> bool:
    """Whether walking `view` in order jumps through memory that another order would stream."""
    strides = view.flattened().strides
    return view.distinct >= _WORTH_TRANSPOSING and strides[-1] not in (0, 1) and 1 in strides

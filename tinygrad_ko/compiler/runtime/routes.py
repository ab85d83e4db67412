"""How the arrays of an eager op reach kernels, such that a few kernels serve any size.

A route is worked out once for each combination of shapes and strides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.autodiff.reverse import fitted
from tinygrad_ko.compiler.runtime.single_ops import Kernel, Storage, Use
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.core.process import collection_paused
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Shape, Value

#: Takes the arrays of a `Use`, and the weight if that is kept. None leaves the op to NumPy.
Route = Callable[[Sequence[Any], Tensor | None], list[Value] | None]
Storages = tuple[Storage | None, ...]

#: One more call costs as much as this many elements. With a matrix of weights, it costs this many
#: multiply-adds, and this many rows for the passes over the matrix.
_CALL_ELEMENTS, _CALL_MULTIPLY_ADDS, _CALL_ROWS = 1 << 14, 1 << 20, 48


@functools.lru_cache(maxsize=1024)
@collection_paused()
def _kernel(use: Use, storages: Storages, in_rows: int) -> Kernel:
    return Kernel(use, use.trace(storages, in_rows))


def _storage(array: Array | None) -> Storage | None:
    return None if array is None else Storage.of(array) or Storage.like(array)


def _without_gaps(array: Array, storage: Storage) -> Array:
    return np.ascontiguousarray(array.transpose(storage.order))


def whole(use: Use, arrays: Sequence[Any]) -> Route:
    """With a kernel for exactly these shapes."""
    storages = tuple(map(_storage, arrays))
    kernel = _kernel(use, storages, 0)
    gaps: list[tuple[int, Any]] = [
        (i, not Storage.of(arrays[i]) and storages[i]) for i in kernel.inputs
    ]

    def route(arrays: Sequence[Any], weight: Tensor | None) -> list[Value] | None:
        inputs = [_without_gaps(arrays[i], copy) if copy else arrays[i] for i, copy in gaps]
        return kernel.run(inputs, weight)

    return route


def by_elements(use: Use, arrays: Sequence[Any], first: int) -> Route | None:
    """For an elementwise op: as one long axis, in the order of the `first` input's memory."""
    model, size = Storage.like(arrays[first]), arrays[first].size
    if not model.shape or np.broadcast_shapes(*[x.shape for x in arrays]) != model.shape:
        return None
    flat = [Storage((size,), x.dtype, (0,), (size if any(x.strides) else 1,)) for x in arrays]
    in_pieces = _in_pieces(use, flat, first, [], _CALL_ELEMENTS, model.stored)
    if model.order == tuple(sorted(model.order)) and all(x.shape == model.shape for x in arrays):
        return in_pieces

    def route(arrays: Sequence[Any], weight: Tensor | None) -> list[Value] | None:
        full = [x if x.shape == model.shape else np.broadcast_to(x, model.shape) for x in arrays]
        found = in_pieces([x.transpose(model.order) for x in full], None)
        if found is None:
            return None
        if use.needed is None:
            return [model.restored(found[0])]
        pairs = zip(arrays[first:], found, strict=True)
        return [y if y is None else fitted(model.restored(y), x) for x, y in pairs]

    return route


def by_rows(use: Use, arrays: Sequence[Any], first: int, row_axes: int, count: int) -> Route:
    """For an op that treats each row of `count` inputs from the `first` alone."""
    leading, shared = arrays[first].shape[: arrays[first].ndim - row_axes], arrays[first + count :]
    rows = math.prod(leading)
    if not leading or (len(leading) == 1 and len(str(rows).rstrip("0")) == 1):  # as batches are
        return whole(use, arrays)
    flat = (rows, *[1] * (len(leading) - 1))  # as many axes, since parameters may name them
    in_rows = [Storage.dense(flat + x.shape[len(flat) :], x.dtype) for x in arrays[: first + count]]
    matrices = [x for x in shared if x.ndim > row_axes]
    call_cost = _CALL_ELEMENTS * rows // arrays[first].size
    if matrices:
        call_cost = _CALL_ROWS + _CALL_MULTIPLY_ADDS // matrices[0].size
    return _in_pieces(use, in_rows, first, shared, call_cost, leading)


@functools.lru_cache(maxsize=4096)
def _pieces(rows: int, call_cost: int) -> tuple[int, ...]:
    """The powers of two that cover `rows` most cheaply, largest first."""
    bits = (rows - 1).bit_length()
    least = min(max(bits - 4, call_cost.bit_length()), bits)  # each size takes a kernel

    def in_multiples(smallest: int) -> tuple[int, ...]:
        total = -(-rows // 2**smallest) * 2**smallest
        return tuple([2**bit for bit in range(bits, -1, -1) if total >> bit & 1])

    def cost(pieces: tuple[int, ...]) -> float:
        copied = pieces[-1] * (sum(pieces) > rows)
        return sum(pieces) + call_cost * len(pieces) + copied / 3

    return min(map(in_multiples, range(bits, least - 1, -1)), key=cost)


def _in_pieces(
    use: Use,
    in_rows: list[Storage],
    first: int,
    shared: Sequence[Array],
    call_cost: int,
    leading: Shape,
) -> Route:
    """The result has rows too, along its `leading` axes. A `shared` input's gradient is a sum."""
    rows, others, steps, start = in_rows[0].shape[0], tuple(map(_storage, shared)), [], 0
    pieces = _pieces(rows, call_cost)
    row_outputs = 1 if use.needed is None else len(in_rows) - first
    # Where nothing is summed over the rows, the last piece may overlap the one before.
    overlaps = use.needed is None or not shared
    if overlaps and pieces[0] > rows and all(x.ndim < 2 for x in shared):
        pieces = (pieces[0] // 2,) * 2
    use = use._replace(keeps_weight=use.keeps_weight and len(pieces) == 1 == len(in_rows))
    for size in pieces:
        start = min(start, rows - size) if overlaps and size <= rows else start
        parts = [x.with_rows(size) for x in in_rows]
        kernel = _kernel(use, (*parts, *others), row_outputs)
        steps.append((kernel, slice(start, start := start + size)))
    heads = [(i, x) for i, x in enumerate(steps[0][0].outputs[:row_outputs]) if x]
    used = {i for kernel, _ in steps for i in kernel.inputs}
    split = [(i, x.shape) for i, x in enumerate(in_rows) if i in used and x.stored == x.shape]
    gaps = [
        (i, Storage.like(x))
        for i, x in enumerate(shared, len(in_rows))
        if i in used and not Storage.of(x)
    ]

    def route(arrays: Sequence[Any], weight: Tensor | None) -> list[Value] | None:
        inputs, totals = list(arrays), list[Value]()
        matrices = [(i, np.ascontiguousarray(arrays[i]).reshape(shape)) for i, shape in split]
        for i, storage in gaps:
            inputs[i] = _without_gaps(arrays[i], storage)
        outputs = [aligned_empty((max(start, rows), *x.shape[1:]), x.dtype) for _, x in heads]
        for kernel, part in steps:
            for i, matrix in matrices:
                inputs[i] = matrix[part] if part.stop <= rows else _with_zeros(matrix, part)
            into = [output[part] for output in outputs]
            results = kernel.run([inputs[i] for i in kernel.inputs], weight, into)
            if results is None:
                return None
            for position in range(row_outputs, len(totals)):
                if totals[position] is not None:
                    totals[position] += results[position]
            totals = totals or results
        for (position, head), output in zip(heads, outputs, strict=True):
            totals[position] = output[:rows].reshape(leading + head.shape[len(leading) :])
        return totals

    return route


def _with_zeros(matrix: Array, part: slice) -> Array:
    """Rows beyond the end are zeros, which as a gradient add nothing to any sum."""
    rows, count = np.empty((part.stop - part.start, *matrix.shape[1:]), matrix.dtype), len(matrix)
    rows[: count - part.start], rows[count - part.start :] = matrix[part], 0
    return rows

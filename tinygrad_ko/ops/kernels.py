"""NumPy's results by quicker routes, for the shapes on which its own functions are slow."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.types import Array, Shape

#: Below this many elements, the extra calls of a detour cost more than it saves.
SMALL = 1024
#: A sum of more terms than this loses digits in float32 if it takes them one after another.
_LONG_SUM = 1024
#: For more elements a BLAS wakes its threads, which then spin for long and slow compiled kernels.
_ONE_THREAD = 2**18


_ones = functools.lru_cache(maxsize=64)(np.ones)


def has_nan(array: Array) -> bool:
    """One fast pass: argmax stops at a NaN."""
    if not array.flags.c_contiguous:
        array = array.ravel("K")
    return array.size > 0 and cmath.isnan(array.item(array.argmax()))


def chain_either(a: Any, b: Any) -> Any:
    """a * b, and zero wherever either is."""
    product = np.multiply(a, b)
    return np.where((a == 0) | (b == 0), 0, product) if has_nan(product) else product


def where(condition: Any, x: Any, y: Any) -> Any:
    """`np.where` branches on each element, which is slow on a random mask. This blends bits."""
    if type(condition) is not np.ndarray or condition.size < 4 * SMALL or condition.dtype != bool:
        return np.where(condition, x, y)
    dtype = np.result_type(x, y)
    if dtype not in (np.float32, np.float64):
        return np.where(condition, x, y)
    chosen, other = (np.asarray(side, dtype).view(f"i{dtype.itemsize}") for side in (x, y))
    return (((chosen ^ other) * condition) ^ other).view(dtype)


@np.errstate(over="ignore")
def sigmoid(x: Any) -> Any:
    """Where the exponential overflows, the result is a right 0."""
    return np.reciprocal(np.exp(x * -1.0) + 1.0)


def reduction(ufunc: Any) -> Callable[..., Any]:
    """`ufunc.reduce`, which restarts its inner loop for every row, however short."""

    @functools.lru_cache(maxsize=1024)
    def plan(shape: Shape, strides: Shape, dtype: Any, axis: Shape, keepdims: bool) -> Any:
        def directly(x: Array, wide: Any = None) -> Any:
            return ufunc.reduce(x, axis, wide, None, keepdims)

        order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
        count, size = math.prod([shape[i] for i in axis]), math.prod(shape)
        is_dense = _run(shape, strides, dtype, order, order) == size
        leading = is_dense and set(order[: len(axis)]) == set(axis)
        trailing = is_dense and set(order[-len(axis) :]) == set(axis)
        by_product = ufunc is np.add and dtype.char in "fd"
        if by_product and axis == (0,) and len(shape) == 2 and not keepdims:
            return _sum_of_rows  # as for the gradient of a bias
        if ufunc is np.add and dtype.char == "e":  # in float16, 2048 + 1 is 2048
            return lambda x: directly(x, np.float32).astype(dtype)
        if size < SMALL or not axis or (len(axis) == len(shape) and is_dense):
            return directly
        if by_product and trailing and count <= 256:  # longer rows need pairwise sums
            of_matrix, matrix = _sum_of_columns, (-1, count)
        elif by_product and leading and count < size:
            of_matrix, matrix = _sum_of_rows, (count, -1)
        elif trailing and count <= 32:
            of_matrix, matrix = lambda rows: ufunc.reduce(rows.T.copy()), (-1, count)
        elif (
            ufunc is np.add
            and dtype.char in "fF"
            and (count > _LONG_SUM * _run(shape, strides, dtype, order, axis))
        ):
            return lambda x: directly(x, np.promote_types(dtype, np.float64)).astype(dtype)
        else:
            return directly
        kept = [i for i in order if keepdims or i not in axis]
        stored, back = [1 if i in axis else shape[i] for i in kept], np.argsort(kept).tolist()
        if order == sorted(order):
            return lambda x: of_matrix(x.reshape(matrix)).reshape(stored)
        return lambda x: (
            of_matrix(x.transpose(order).reshape(matrix)).reshape(stored).transpose(back)
        )

    return lambda x, axis, keepdims: plan(x.shape, x.strides, x.dtype, axis, keepdims)(x)


def _run(shape: Shape, strides: Shape, dtype: Any, order: list[int], axes: Sequence[int]) -> int:
    """How many neighbours in memory lie along `axes`. NumPy adds in pairs within such runs."""
    run = 1
    for i in reversed(order):
        if shape[i] > 1 and (i not in axes or strides[i] != run * dtype.itemsize):
            break
        run *= shape[i]
    return run


def _sum_of_columns(rows: Array) -> Array:
    if rows.size > _ONE_THREAD:
        parts = np.array_split(rows, 2 * rows.size // _ONE_THREAD)
        return np.concatenate(list(map(_sum_of_columns, parts)))
    total: Array = rows.dot(_ones(rows.shape[1], rows.dtype))
    return total


def _sum_of_rows(rows: Array) -> Array:
    """By products with ones, in stages that each add few terms."""
    count, width = rows.shape
    if count <= _LONG_SUM:
        total: Array = (
            rows.sum(0) if rows.size > _ONE_THREAD else _ones(count, rows.dtype).dot(rows)
        )
        return total
    whole = count - count % 64
    parts = _sum_of_rows(rows[:whole].reshape(64, -1)).reshape(-1, width)
    return _sum_of_rows(parts) + _sum_of_rows(rows[whole:])


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS adds the terms of a long, thin product one after another, so that is split."""
    length = a.shape[-1]
    if length <= 8 * _LONG_SUM or a.dtype.char not in "fF":
        product: Array = a.dot(b) if a.ndim == b.ndim == 2 else a @ b  # the quicker call
    elif a.ndim == 1:
        product = matmul(a[None], b)[..., 0, :] if b.ndim > 1 else matmul(a[None], b)[0]
    elif b.ndim == 1:
        product = matmul(a, b[:, None])[..., 0]
    elif min(a.shape[-2], b.shape[-1]) > 1 and a.shape[-2] * b.shape[-1] > 256:
        product = a @ b
    else:
        runs = length // _LONG_SUM
        whole = runs * _LONG_SUM
        left = a[..., :whole].reshape(*a.shape[:-1], runs, _LONG_SUM).swapaxes(-2, -3)
        parts = left @ b[..., :whole, :].reshape(*b.shape[:-2], runs, _LONG_SUM, b.shape[-1])
        rest = a[..., whole:] @ b[..., whole:, :]
        product = (parts.sum(-3, np.promote_types(rest.dtype, float)) + rest).astype(rest.dtype)
    return product


def accumulation(ufunc: np.ufunc) -> Callable[..., Any]:
    """`ufunc.accumulate`, which is never vectorised. Many lines can advance side by side."""

    def kernel(x: Array, axis: int) -> Any:
        length = x.shape[axis]
        if x.dtype.kind != "f" or x.size <= length * SMALL // 2:
            return ufunc.accumulate(x, axis)
        out = x.copy()
        steps = np.moveaxis(out, axis, 0)
        if length > 16 and axis == x.ndim - 1:
            return ufunc.accumulate(out, axis, out=out)
        for i in range(1, length):
            ufunc(steps[i - 1], steps[i], out=steps[i])
        return out

    return kernel


def scatter_dtype(dtype: np.dtype[Any], count: int, shape: Shape) -> np.dtype[Any]:
    """The dtype in which to add `count` values into an array of `shape`."""
    if dtype.kind in "fc" and count > _LONG_SUM * math.prod(shape):
        return np.promote_types(dtype, np.float64)
    return np.dtype(np.float32) if dtype.char == "e" else dtype


def scatter_add(values: Array, *indices: Array, shape: Shape) -> Array:
    """`np.add.at`, which is quick only with one index into one axis."""
    if (wide := scatter_dtype(values.dtype, values.size, shape)) != values.dtype:
        return scatter_add(values.astype(wide), *indices, shape=shape).astype(values.dtype)
    out = np.zeros(shape, values.dtype)
    if values.size < SMALL // 2:
        np.add.at(out, indices, values)
        return out
    rows: Any = 0
    for index, length in zip(indices, shape, strict=False):
        low, high = index.min(), index.max()
        if low < -length or high >= length:
            wrong = low if low < -length else high
            raise IndexError(f"index {wrong} is out of bounds for an axis of size {length}")
        index = index.astype(np.intp, copy=False)
        rows = rows * length + (index % length if low < 0 else index)
    width = math.prod(shape[len(indices) :])
    if width >= SMALL // 2:
        table = out.reshape(-1, width)
        for row, added in zip(rows.ravel().tolist(), values.reshape(-1, width), strict=True):
            table[row] += added
    else:
        places = rows if width == 1 else rows.reshape(-1, 1) * width + np.arange(width)
        np.add.at(out.ravel(), places.ravel(), values.ravel())
    return out


def argsort(x: Array, axis: int) -> Array:
    """The stable order. The unstable sort is vectorised, and the same on lines without ties."""
    if x.size < SMALL or x.dtype.kind != "f":
        return np.argsort(x, axis, kind="stable")
    lines = np.moveaxis(x, axis, -1)
    order, ordered = np.argsort(lines), np.sort(lines)
    tied = ~(ordered[..., :-1] < ordered[..., 1:]).all(-1)
    order[tied] = np.argsort(lines[tied], kind="stable")
    return np.moveaxis(order, -1, axis)

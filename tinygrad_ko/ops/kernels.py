"""NumPy's results by quicker routes, for the shapes on which its own functions are slow."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko.core.types import Array, Shape

#: Below this many elements, the extra calls of a detour cost more than it saves.
SMALL = 1024
_BLOCK = 1 << 15


def has_nan(array: Array) -> bool:
    """One fast pass: argmax stops at a NaN, and a sum of squares is NaN only if an element is."""
    if 0 < array.size < 4096:
        return math.isnan(array.item(array.argmax()))
    flat = array if array.ndim == 1 else array.ravel("K")
    return math.isnan(flat.dot(flat))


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


def relu(x: Any) -> Any:
    """Against a number, `clip` is vectorised and `maximum` is not."""
    large = type(x) is np.ndarray and x.size > 4 * SMALL and x.dtype.kind == "f"
    return x.clip(0, math.inf) if large else np.maximum(x, 0)


@np.errstate(over="ignore")
def sigmoid(x: Any) -> Any:
    """Where the exponential overflows, the result is a right 0."""
    return np.reciprocal(np.exp(x * -1.0) + 1.0)


def in_blocks(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An elementwise `function` of many steps, run on one cache-sized piece at a time."""

    def kernel(x: Any) -> Any:
        if type(x) is not np.ndarray or x.size < 2 * _BLOCK or x.dtype.kind != "f":
            return function(x)
        flags = ["external_loop", "buffered"]
        with np.nditer([x, None], flags, buffersize=_BLOCK) as pieces:  # type: ignore[arg-type]
            for source, target in pieces:
                target[...] = function(source)
            return pieces.operands[1]

    return kernel


def reduction(ufunc: Any) -> Callable[..., Any]:
    """`ufunc.reduce`, which restarts its inner loop for every row, however short."""

    def kernel(x: Any, axis: Shape, keepdims: bool) -> Any:
        if x.size < SMALL or not 0 < len(axis) < x.ndim:
            return ufunc.reduce(x, axis, None, None, keepdims)
        if ufunc is np.add and x.dtype.char == "e":  # in float16, 2048 + 1 is 2048
            return x.sum(axis, np.float32, keepdims=keepdims).astype(x.dtype)
        order = sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True)
        stored, count = x.transpose(order), math.prod([x.shape[i] for i in axis])
        leading, trailing = (
            stored.flags.c_contiguous and set(end) == set(axis)
            for end in (order[: len(axis)], order[-len(axis) :])
        )
        by_product = ufunc is np.add and x.dtype.char in "fd"
        if by_product and trailing and count <= 256:  # longer rows need pairwise sums
            result = stored.reshape(-1, count) @ np.ones(count, x.dtype)
        elif by_product and leading and count < x.size:
            result = np.ones(count, x.dtype) @ stored.reshape(count, -1)
        elif trailing and count <= 32:
            result = ufunc.reduce(stored.reshape(-1, count).T.copy())
        else:
            return ufunc.reduce(x, axis, None, None, keepdims)
        result = result.reshape([1 if i in axis else x.shape[i] for i in order])
        result = result.transpose([order.index(i) for i in range(x.ndim)])
        return result if keepdims else result.squeeze(axis)

    return kernel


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


def scatter_add(values: Array, *indices: Array, shape: Shape) -> Array:
    """`np.add.at`, which is quick only with one index into one axis."""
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

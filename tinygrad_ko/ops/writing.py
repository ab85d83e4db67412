"""NumPy's functions that write into their first argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko.core.tensor import Tensor, as_array, as_operand, as_tensor
from tinygrad_ko.core.types import Shape, Value
from tinygrad_ko.ops import inplace
from tinygrad_ko.ops.elementwise import astype, where
from tinygrad_ko.ops.indexing import getitem, in_range, key_along_axis, scatter_add, take, with_item
from tinygrad_ko.ops.reductions import cumsum
from tinygrad_ko.ops.shapes import broadcast_to, ravel, reshape, with_shape

__all__ = [
    "apply_in_place", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask",
]  # fmt: skip


def _overwrite(target: Value, value: Value) -> None:
    """Write `value`, which has the size and the dtype of `target`."""
    value = with_shape(value, target.shape)
    if isinstance(target, Tensor):
        inplace.write(target, as_tensor(value))
    else:
        target[...] = np.asarray(value)


def apply_in_place(function: Callable[..., Value], x: Value, /, *args: Any, **kwargs: Any) -> Value:
    """Write the new value `function(x, ...)`, which has the shape of `x`, into `x`. Gives `x`."""
    if not isinstance(x, Tensor | np.ndarray):
        raise TypeError(f"Only a Tensor or an ndarray can change in place, not {type(x).__name__}.")
    result = function(x, *args, **kwargs)
    if result.shape != x.shape:
        raise ValueError(f"An in-place op cannot turn shape {x.shape} into {result.shape}.")
    if result is not x:
        _overwrite(x, astype(result, x.dtype, casting="same_kind", copy=False))
    return x


def _cycled(values: Value, shape: Shape) -> Value:
    return take(values, np.arange(np.prod(shape, dtype=int)).reshape(shape), mode="wrap")


def copyto(dst: Value, src: Value, casting: Any = "same_kind", where: Value = True) -> None:
    """Write `src`, broadcast, into `dst` where `where` holds."""
    src = as_operand(src)
    dtype = src.dtype if hasattr(src, "dtype") else np.result_type(dst.dtype, src)
    if not np.can_cast(dtype, dst.dtype, casting):
        raise TypeError(f"Cannot store {dtype} values as {dst.dtype} without loss.")
    filled = with_item(dst, ..., src)
    _overwrite(dst, filled if where is True else _chosen(where, filled, dst))


def _chosen(mask: Value, new: Value, old: Value) -> Value:
    return where(broadcast_to(mask, old.shape), new, old)


def put(a: Value, ind: Value, v: Value, mode: str = "raise") -> None:
    """Write `v`, repeated as needed, at the flat positions `ind`."""
    positions = in_range(ravel(ind), a.size, mode)
    _overwrite(a, with_item(ravel(a), positions, _cycled(v, positions.shape)))


def putmask(a: Value, mask: Value, values: Value) -> None:
    """Where `mask` holds, write the element of `values`, repeated as needed, at that position."""
    copyto(a, _cycled(values, a.shape), "unsafe", reshape(mask, a.shape))


def place(arr: Value, mask: Value, vals: Value) -> None:
    """Write `vals` in turn, repeated as needed, where `mask` holds."""
    mask = astype(reshape(mask, arr.shape), bool)
    copyto(arr, take(vals, reshape(cumsum(mask) - 1, arr.shape), mode="wrap"), "unsafe", mask)


def put_along_axis(arr: Value, indices: Value, values: Value, axis: int | None) -> None:
    """Write `values` where `take_along_axis` would read."""
    target = ravel(arr) if axis is None else arr
    _overwrite(arr, with_item(target, key_along_axis(target.shape, indices, axis or 0), values))


def fill_diagonal(a: Value, val: Value) -> None:
    """Write `val`, repeated as needed, on the main diagonal."""
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"An array of shape {a.shape} has no main diagonal.")
    steps = np.arange(min(a.shape))
    _overwrite(a, with_item(a, (steps,) * a.ndim, _cycled(val, steps.shape)))


def add_at(a: Value, indices: Any, values: Value) -> None:
    """`np.add.at`: like `a[indices] += values`, but a repeated index adds each time."""
    positions = as_array(getitem(np.arange(a.size).reshape(a.shape), indices))
    sums = scatter_add(broadcast_to(values, positions.shape), positions, shape=(a.size,))
    copyto(a, a + reshape(sums, a.shape))

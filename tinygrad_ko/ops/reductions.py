"""Primitives that combine elements along axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_ko.graph import Family, Op, Shape, Value
from tinygrad_ko.ops.define import composite
from tinygrad_ko.ops.elementwise import astype, masked, where
from tinygrad_ko.ops.shapes import broadcast, reshape, reshaped, sliced
from tinygrad_ko.recording import as_array


def axes_of(x: Value, axis: Any) -> Shape:
    """NumPy's `axis` argument as a sorted tuple of non-negative axes."""
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int:
        return () if x.ndim == 0 and axis in (0, -1) else (normalize_axis_index(axis, x.ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def with_kept_axes(reduced: Value, x: Value, axis: Shape) -> Value:
    """A reduction of `x`, shaped as `keepdims=True` gives it."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    return reshaped(reduced, shape=tuple(1 if i in axis else n for i, n in enumerate(x.shape)))


def _spread(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    return broadcast(with_kept_axes(grad, x, axis), shape=x.shape)


def _share_among_ties(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    chosen = x == with_kept_axes(out, x, axis)
    ties = summed(astype(chosen, grad.dtype), axis=axis, keepdims=True)
    return masked(with_kept_axes(grad, x, axis) / ties, chosen)


def _reduction(name: str, ufunc: np.ufunc, *rules: Any) -> Op:
    def kernel(x: Any, axis: Shape, keepdims: bool) -> Any:
        return ufunc.reduce(x, axis, None, None, keepdims)

    return Op(name, kernel, Family.REDUCTION, rules)


def _reversed(x: Value, axis: int) -> Value:
    return sliced(x, key=(slice(None),) * axis + (slice(None, None, -1),))


summed = _reduction("sum", np.add, _spread)
largest = _reduction("max", np.maximum, _share_among_ties)
smallest = _reduction("min", np.minimum, _share_among_ties)
running_sum: Op = Op(
    "cumsum",
    np.cumsum,
    Family.LINEAR,
    (lambda grad, out, x, axis: _reversed(running_sum(_reversed(grad, axis), axis=axis), axis),),
)


def _count(x: Value, axis: Shape) -> int:
    return math.prod([x.shape[i] for i in axis])


@composite(
    lambda grad, out, x, axis, keepdims: _spread(grad / _count(x, axis), out, x, axis, keepdims),
    family=Family.REDUCTION,
    name="mean",
)
def averaged(x: Value, axis: Shape, keepdims: bool) -> Value:
    return summed(x, axis=axis, keepdims=keepdims) / _count(x, axis)


def _position_op(name: str, extreme: Op) -> Op:
    @composite(kernel=getattr(np, name), name=name)
    def first_position(x: Value, axis: int, keepdims: bool) -> Value:
        length = x.shape[axis]
        positions = np.arange(length).reshape((length,) + (1,) * (x.ndim - axis - 1))
        found = (x == extreme(x, axis=(axis,), keepdims=True)) | (x != x)
        return smallest(where(found, positions, length), axis=(axis,), keepdims=keepdims)

    return first_position


position_of_largest = _position_op("argmax", largest)
position_of_smallest = _position_op("argmin", smallest)


def _reduce(op: Op, x: Value, axis: Any, keepdims: bool, dtype: DTypeLike | None = None) -> Value:
    x = as_array(x) if dtype is None else astype(x, dtype, copy=False)
    result = op(x, axis=axes_of(x, axis), keepdims=bool(keepdims))
    return result if dtype is None else astype(result, dtype, copy=False)


def sum(
    x: Value, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The sum over `axis`, by default over all."""
    return _reduce(summed, x, axis, keepdims, dtype)


def mean(
    x: Value, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The arithmetic mean over `axis`."""
    return _reduce(averaged, x, axis, keepdims, dtype)


def max(x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The largest element over `axis`. Ties share the gradient evenly."""
    return _reduce(largest, x, axis, keepdims)


def min(x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The smallest element over `axis`. Ties share the gradient evenly."""
    return _reduce(smallest, x, axis, keepdims)


def _position(op: Op, x: Value, axis: int | None, keepdims: bool) -> Value:
    x = as_array(x)
    if axis is not None and x.ndim:
        return op(x, axis=normalize_axis_index(axis, x.ndim), keepdims=bool(keepdims))
    position = op(reshape(x, -1), axis=0, keepdims=False)
    return reshape(position, (1,) * x.ndim) if keepdims else position


def argmax(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first largest element."""
    return _position(position_of_largest, x, axis, keepdims)


def argmin(x: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first smallest element."""
    return _position(position_of_smallest, x, axis, keepdims)


def cumsum(x: Value, axis: int | None = None) -> Value:
    """Running sums along `axis`, by default of the flattened array."""
    x = as_array(x)
    if axis is None or x.ndim == 0:
        x, axis = reshape(x, -1), 0
    return running_sum(x, axis=normalize_axis_index(axis, x.ndim))

"""Primitives that combine elements along axes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import ArrayLike, Shape, Value
from tinygrad_ko.ops import kernels
from tinygrad_ko.ops.define import composite, primitive
from tinygrad_ko.ops.elementwise import as_float, astype, chain, where
from tinygrad_ko.ops.shapes import broadcast, concatenated, cut, reshape, reshaped

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "max", "mean", "min", "prod", "sum",
]  # fmt: skip


def axes_of(x: Value, axis: Any) -> Shape:
    """NumPy's `axis` argument as a sorted tuple of non-negative axes."""
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int:
        return () if x.ndim == 0 and axis in (0, -1) else (normalize_axis_index(axis, x.ndim),)
    if isinstance(axis, Tensor):
        raise TypeError("An axis cannot be a Tensor. To compare two, use tk.maximum or tk.minimum.")
    is_plain = type(axis) is tuple and {*map(type, axis)} <= {int}  # to a cache, 1.0 is 1
    return (_sorted_axes if is_plain else _sorted_axes.__wrapped__)(axis, x.ndim)


@functools.lru_cache(maxsize=256)
def _sorted_axes(axis: Any, ndim: int) -> Shape:
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def reduced_shape(x: Value, axis: Shape, keepdims: bool) -> Shape:
    """The shape of a reduction of `x`."""
    return tuple(1 if i in axis else n for i, n in enumerate(x.shape) if keepdims or i not in axis)


def with_kept_axes(reduced: Value, x: Value, axis: Shape) -> Value:
    """A reduction of `x`, shaped as `keepdims=True` gives it."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    return reshaped(reduced, shape=reduced_shape(x, axis, keepdims=True))


def _spread(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    return broadcast(with_kept_axes(grad, x, axis), shape=x.shape)


def _share_among_ties(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    chosen = astype(x == with_kept_axes(out, x, axis), grad.dtype)
    return chain(chosen, with_kept_axes(grad, x, axis) / summed(chosen, axis=axis, keepdims=True))


def _reduction(name: str, ufunc: np.ufunc, *rules: Any) -> Op:
    return primitive(name, kernels.reduction(ufunc), Family.REDUCTION, rules, is_holomorphic=True)


def _reversed(x: Value, axis: int) -> Value:
    return cut(x, axis, None, None, -1)


def _delayed(x: Value, axis: int, steps: int, fill: int) -> Value:
    """`x` moved `steps` places toward the end of `axis`, with `fill` in the gap."""
    shape = (*x.shape[:axis], steps, *x.shape[axis + 1 :])
    gap = np.full(shape, fill, x.dtype)
    return concatenated(gap, cut(x, axis, None, -steps), axis=axis) if x.size else x


def _product_before(x: Value, axis: int) -> Value:
    return running_product(_delayed(x, axis, 1, 1), axis=axis)


def product_of_others(x: Value, axis: Shape) -> Value:
    """For each element, the product of the others. It never divides, so zeros are no trouble."""
    result = np.ones(() if axis else x.shape, x.dtype)
    for each in axis:
        after = _reversed(_product_before(_reversed(x, each), each), each)
        result = _product_before(x, each) * after * result
        x = multiplied(x, axis=(each,), keepdims=True)
    return result


def _prod_rule(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    grad, out = with_kept_axes(grad, x, axis), with_kept_axes(out, x, axis)
    # Plain arrays are neither traced nor differentiated again, so they may take a short cut.
    if type(x) is np.ndarray and (np.isfinite(out) & (abs(out) >= np.finfo(x.dtype).tiny)).all():
        return chain(grad, out / x)
    return chain(grad, product_of_others(x, axis))


def _recurrence(terms: Value, factors: Value, axis: int) -> Value:
    """s[i] = terms[i] + factors[i] * s[i - 1], in steps that double their reach."""
    for doubling in range((terms.shape[axis] - 1).bit_length()):
        terms = terms + chain(_delayed(terms, axis, 2**doubling, 0), factors)
        factors = factors * _delayed(factors, axis, 2**doubling, 1)
    return terms


def _backward_recurrence(terms: Value, factors: Value, axis: int) -> Value:
    """s[i] = terms[i] + factors[i + 1] * s[i + 1]."""
    factors = _delayed(_reversed(factors, axis), axis, 1, 1)
    return _reversed(_recurrence(_reversed(terms, axis), factors, axis), axis)


def _cumprod_rule(grad: Value, out: Value, x: Value, axis: int) -> Value:
    return chain(_backward_recurrence(grad, x, axis), _delayed(out, axis, 1, 1))


summed = _reduction("sum", np.add, _spread)
multiplied: Op = _reduction("prod", np.multiply, _prod_rule)
largest = _reduction("max", np.maximum, _share_among_ties)
smallest = _reduction("min", np.minimum, _share_among_ties)
running_sum: Op = primitive(
    "cumsum",
    kernels.accumulation(np.add),
    Family.LINEAR,
    (lambda grad, out, x, axis: _reversed(running_sum(_reversed(grad, axis), axis=axis), axis),),
)
running_product: Op = primitive(
    "cumprod",
    kernels.accumulation(np.multiply),
    Family.GENERAL,
    (_cumprod_rule,),
    is_holomorphic=True,
)


def count_of(x: Value, axis: Shape) -> int:
    """How many elements of `x` a reduction over `axis` combines into each result."""
    return math.prod([x.shape[i] for i in axis])


@composite(
    lambda grad, out, x, axis, keepdims: _spread(grad / count_of(x, axis), out, x, axis, keepdims),
    family=Family.REDUCTION,
    name="mean",
)
def averaged(x: Value, axis: Shape, keepdims: bool) -> Value:
    return summed(x, axis=axis, keepdims=keepdims) / count_of(x, axis)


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
    a: ArrayLike, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The sum over `axis`, by default over all.

    `axis` is an int or a tuple of them. With `keepdims`, those axes stay, with length 1.

    >>> tk.sum(tk.array([[1, 2], [3, 4]]), axis=0)
    Tensor([4, 6])
    """
    return _reduce(summed, a, axis, keepdims, dtype)


def mean(
    a: ArrayLike, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The arithmetic mean over `axis`.

    >>> tk.mean(tk.ones(2, 3, 4), axis=(0, 2), keepdims=True).shape
    (1, 3, 1)
    """
    a = as_float(a if dtype is None else astype(a, dtype, copy=False))
    wide = a if a.dtype.itemsize > 2 else astype(a, np.float32)  # a float16 sum would overflow
    result = averaged(wide, axis=axes_of(a, axis), keepdims=bool(keepdims))
    if wide is a and dtype is None:
        return result
    return astype(result, a.dtype if dtype is None else dtype, copy=False)


def prod(
    a: ArrayLike, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Value:
    """The product over `axis`. Its derivatives, of any order, are right at zeros."""
    return _reduce(multiplied, a, axis, keepdims, dtype)


def max(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The largest element over `axis`. Ties share the gradient evenly.

    >>> tk.grad(tk.max)(np.array([1.0, 3.0, 3.0]))
    array([0. , 0.5, 0.5])
    """
    return _reduce(largest, a, axis, keepdims)


def min(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The smallest element over `axis`. Ties share the gradient evenly."""
    return _reduce(smallest, a, axis, keepdims)


def any(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """Whether some element over `axis` is not zero."""
    return _truth(largest, a, axis, keepdims)


def all(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """Whether no element over `axis` is zero."""
    return _truth(smallest, a, axis, keepdims)


def _truth(op: Op, x: Value, axis: Any, keepdims: bool) -> Value:
    x = astype(x, bool, copy=False)
    if x.size == 0:  # the empty sum is 0 and the empty product 1
        return _reduce(summed if op is largest else multiplied, x, axis, keepdims) != 0
    return _reduce(op, x, axis, keepdims)


def _position(op: Op, x: Value, axis: int | None, keepdims: bool) -> Value:
    x = as_array(x)
    if axis is not None and x.ndim:
        return op(x, axis=normalize_axis_index(axis, x.ndim), keepdims=bool(keepdims))
    position = op(reshape(x, -1), axis=0, keepdims=False)
    return reshape(position, (1,) * x.ndim) if keepdims else position


def argmax(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first largest element."""
    return _position(position_of_largest, a, axis, keepdims)


def argmin(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """The index of the first smallest element."""
    return _position(position_of_smallest, a, axis, keepdims)


def _accumulate(op: Op, x: Value, axis: int | None, dtype: DTypeLike | None) -> Value:
    x = as_array(x) if dtype is None else astype(x, dtype, copy=False)
    if axis is None or x.ndim == 0:
        x, axis = reshape(x, -1), 0
    result = op(x, axis=normalize_axis_index(axis, x.ndim))
    return result if dtype is None else astype(result, dtype, copy=False)


def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """Running sums along `axis`, by default of the flattened array."""
    return _accumulate(running_sum, a, axis, dtype)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """Running products along `axis`. Their derivatives, of any order, are right at zeros."""
    return _accumulate(running_product, a, axis, dtype)


def _cumulative(op: Op, x: Value, axis: int | None, dtype: Any, include_initial: bool) -> Value:
    x = as_array(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"An array of shape {x.shape} needs an axis to accumulate along.")
    result = _accumulate(op, x, axis, dtype)
    if not include_initial:
        return result
    axis = normalize_axis_index(axis or 0, result.ndim)
    initial = np.full(reduced_shape(result, (axis,), True), op is running_product, result.dtype)
    return concatenated(initial, result, axis=axis)


def cumulative_sum(
    x: ArrayLike, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Value:
    """`cumsum`, which with `include_initial` starts with 0."""
    return _cumulative(running_sum, x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Value:
    """`cumprod`, which with `include_initial` starts with 1."""
    return _cumulative(running_product, x, axis, dtype, include_initial)


amax, amin = max, min

"""Functions that choose elements by their rank. Most give the positions too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.dtypes import NUMBER_TYPES
from tinygrad_ko.core.tensor import Tensor, as_tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import as_float
from tinygrad_ko.ops.shapes import cut
from tinygrad_ko.torch_ops.arguments import (
    Operand,
    ValuesAndIndices,
    accepting_axis,
    axis_of,
    with_rank_of,
)
from tinygrad_ko.torch_ops.pointwise import maximum, minimum
from tinygrad_ko.torch_ops.reductions import doubling_scan

__all__ = [
    "argmax", "argmin", "argsort", "bincount", "bucketize", "cummax", "cummin", "isin", "kthvalue",
    "max", "median", "min", "msort", "quantile", "searchsorted", "sort", "topk", "unique",
    "unique_consecutive",
]  # fmt: skip


def _chosen(input: Tensor, indices: Tensor, dim: int, keepdim: bool = True) -> ValuesAndIndices:
    """The elements at `indices`, which has all the axes of `input`."""
    if not input.ndim:
        return ValuesAndIndices(ops.copy(input), ops.reshape(indices, ()))
    values = ops.take_along_axis(input, indices, dim)
    if keepdim:
        return ValuesAndIndices(values, indices)
    return ValuesAndIndices(ops.squeeze(values, dim), ops.squeeze(indices, dim))


@accepting_axis
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first largest element along `dim`, by default among all."""
    return ops.argmax(input, dim, keepdims=keepdim)


@accepting_axis
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first smallest element along `dim`, by default among all."""
    return ops.argmin(input, dim, keepdims=keepdim)


@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def max(input: Tensor, other: Tensor | None = None, /) -> Tensor: ...
@accepting_axis
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The largest element; along `dim`, the values and their indices; of two, `maximum`."""
    if other is not None or isinstance(dim, Tensor):
        return maximum(input, dim if other is None else other)
    if dim is None:
        return ops.max(input, keepdims=keepdim)
    return _chosen(input, argmax(input, dim, True), dim, keepdim)


@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def min(input: Tensor, other: Tensor | None = None, /) -> Tensor: ...
@accepting_axis
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The smallest element; along `dim`, the values and their indices; of two, `minimum`."""
    if other is not None or isinstance(dim, Tensor):
        return minimum(input, dim if other is None else other)
    if dim is None:
        return ops.min(input, keepdims=keepdim)
    return _chosen(input, argmin(input, dim, True), dim, keepdim)


@accepting_axis
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that sort `input` along `dim`. Ties always keep their order."""
    if not descending or not input.ndim:
        return with_rank_of(input, ops.argsort(input, dim))
    return _ranks(input, 0, input.shape[dim], dim, descending=True)


@accepting_axis
def sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> ValuesAndIndices:
    """The elements in order along `dim`, and where each came from."""
    return _chosen(input, argsort(input, dim, descending), dim)


def msort(input: Tensor) -> Tensor:
    """The values of `sort` along the first axis."""
    return sort(input, 0).values


def _ranks(input: Tensor, start: int, stop: int, dim: int, descending: bool = False) -> Tensor:
    lines, axis = ops.atleast_1d(input), axis_of(input, dim)
    if not 0 <= start <= stop <= lines.shape[axis]:
        raise ValueError(f"Cannot take {stop} elements from axis {axis} of shape {input.shape}.")
    if not descending:
        return cut(ops.argsort(lines, axis), axis, start, stop)
    # Cutting before any arithmetic lets compiled code sort no further than it must.
    order = ops.flip(ops.argsort(ops.flip(lines, axis), axis), axis)
    return lines.shape[axis] - 1 - cut(order, axis, start, stop)


@accepting_axis
def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` largest or smallest elements along `dim`, in order, and their indices.

    >>> values, indices = tk.tensor([1.0, 5.0, 3.0]).topk(2)
    >>> values, indices
    (Tensor([5., 3.]), Tensor([1, 2]))
    """
    return _chosen(input, _ranks(input, 0, k, dim, largest), dim)


@accepting_axis
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """The `k`-th smallest element along `dim`, counted from 1, and its index."""
    return _chosen(input, _ranks(input, k - 1, k, dim), dim, keepdim)


@overload
def median(input: Tensor) -> Tensor: ...
@overload
def median(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@accepting_axis
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of the middle two; along `dim`, with its index."""
    if dim is None:
        return median(ops.ravel(input), 0).values
    middle = (ops.atleast_1d(input).shape[dim] - 1) // 2
    missing, axis = ops.isnan(input), dim if input.ndim else None
    indices = ops.where(
        ops.any(missing, axis, keepdims=True),
        ops.argmax(missing, axis, keepdims=True),
        _ranks(input, middle, middle + 1, dim),
    )
    return _chosen(input, indices, dim, keepdim)


@accepting_axis
def quantile(
    input: Tensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The `q`-th quantiles along `dim`, by default of all elements. `q` is a constant."""
    roundings: dict[str, Callable[[Any], Any]] = {
        "linear": lambda place: place,
        "lower": np.floor,
        "higher": np.ceil,
        "nearest": np.rint,
        "midpoint": lambda place: (np.floor(place) + np.ceil(place)) / 2,
    }
    if interpolation not in roundings:
        raise ValueError(f"interpolation is one of {', '.join(roundings)}, not {interpolation!r}.")
    last = (input.size if dim is None else ops.atleast_1d(input).shape[dim]) - 1
    if last > 0 and interpolation != "linear":
        q = roundings[interpolation](np.asarray(q, float) * last) / last
    return ops.quantile(input, q, dim, keepdims=keepdim)


def _running_extreme(input: Tensor, dim: int, wins: Callable[..., Value]) -> ValuesAndIndices:
    values, axis = ops.atleast_1d(input), axis_of(input, dim)

    def better(earlier: Value, later: Value) -> Value:
        old, new = (ops.take_along_axis(values, each, axis) for each in (earlier, later))
        return ops.where(wins(new, old) | ops.isnan(new), later, earlier)

    positions = np.broadcast_to(np.indices(values.shape, sparse=True)[axis], values.shape)
    return _chosen(input, as_tensor(doubling_scan(positions, axis, better)), dim)


@accepting_axis
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The largest element so far along `dim`, and where it last occurred."""
    return _running_extreme(input, dim, ops.greater_equal)


@accepting_axis
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The smallest element so far along `dim`, and where it last occurred."""
    return _running_extreme(input, dim, ops.less_equal)


def _number_or_tensor(value: Operand) -> Value:
    """A Python number stays one, so that it is compared in the dtype of what it meets."""
    return value if type(value) in NUMBER_TYPES else as_tensor(value)


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """For each element of `input`, how many along the last axis of the sequence come before it."""
    values, length = _number_or_tensor(input), sorted_sequence.shape[-1]
    is_before = ops.less if right or side == "right" else ops.less_equal
    count = as_tensor(np.zeros(np.shape(values), np.int64))
    for bit in reversed(range(length.bit_length())):  # a binary search, one bit at a time
        further = ops.minimum(count + 2**bit, length)
        if sorted_sequence.ndim == 1:
            edges = ops.take(sorted_sequence, further - 1)
        else:
            edges = ops.take_along_axis(sorted_sequence, further - 1, -1)
        count = ops.where(is_before(values, edges), count, further)
    return ops.astype(count, np.int32) if out_int32 else count


def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The number of the bucket that each element falls into."""
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def _is_among(values: Value, pool: Tensor) -> Tensor:
    """`isin` for a sorted `pool`. Its NaNs come last, and must not mislead the search."""
    if not len(pool):
        return as_tensor(np.zeros(np.shape(values), bool))
    ordered = ops.where(ops.isnan(pool), np.inf, pool) if pool.dtype.kind == "f" else pool
    places = ops.minimum(searchsorted(ordered, values), len(pool) - 1)
    return ops.equal(ops.take(pool, places), values)


def isin(elements: Operand, test_elements: Operand, *, invert: bool = False) -> Tensor:
    """Whether each of `elements` is among `test_elements`."""
    if type(test_elements) in NUMBER_TYPES:
        found: Tensor = as_tensor(elements) == test_elements
    else:
        found = _is_among(_number_or_tensor(elements), ops.sort(as_tensor(test_elements), None))
    return ~found if invert else found


def _values(input: Tensor, name: str) -> Any:
    return as_tensor(input)._read(f"{name}, whose shape depends on the values,")


def _requested(values: Any, inverse: Any, counts: Any, wanted: tuple[bool, bool]) -> Any:
    extras = [
        Tensor(x) for x, is_wanted in zip((inverse, counts), wanted, strict=True) if is_wanted
    ]
    return (Tensor(values), *extras) if extras else Tensor(values)


@accepting_axis
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in ascending order. They have no gradient."""
    array = _values(input, "unique")
    values, inverse, counts = np.unique(array, False, True, True, dim, equal_nan=False)
    inverse = inverse.reshape(array.shape if dim is None else -1)
    return _requested(values, inverse, counts, (return_inverse, return_counts))


@accepting_axis
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique`, but it merges only neighbours, and keeps their order."""
    array = _values(input, "unique_consecutive")
    rows = array.ravel() if dim is None else np.moveaxis(array, dim, 0)
    starts = np.ones(len(rows), bool)
    starts[1:] = (rows[1:] != rows[:-1]).any(axis=tuple(range(1, rows.ndim)))
    runs = np.cumsum(starts) - 1
    inverse = runs.reshape(array.shape if dim is None else -1)
    values = np.moveaxis(rows[starts], 0, dim or 0)
    return _requested(values, inverse, np.bincount(runs), (return_inverse, return_counts))


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 upwards occurs, or the sum of its `weights`."""
    counts = np.bincount(_values(input, "bincount"), minlength=minlength)
    if weights is None:
        return Tensor(counts)
    return ops.scatter_add(as_float(weights), input, shape=counts.shape)

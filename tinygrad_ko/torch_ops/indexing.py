"""Functions that read or write at indices or under a mask. Each gives a new Tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor, as_array, as_tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.shapes import Key, along
from tinygrad_ko.torch_ops.arguments import (
    Operand,
    accepting_axis,
    axis_of,
    is_exact,
    promoted,
    with_rank_of,
)
from tinygrad_ko.torch_ops.ordering import argsort

__all__ = [
    "argwhere", "gather", "index_add", "index_copy", "index_fill", "index_put", "index_select",
    "masked_fill", "masked_scatter", "masked_select", "nonzero", "put", "scatter", "scatter_add",
    "scatter_reduce", "take", "take_along_dim", "where",
]  # fmt: skip


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere; with neither, the indices."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    return ops.where(condition, *promoted(input, other))


def where_kept(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This Tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, input, other)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The indices of the elements that are not zero: a row for each, or a Tensor for each axis."""
    return ops.nonzero(ops.atleast_1d(input)) if as_tuple else argwhere(input)


def argwhere(input: Tensor) -> Tensor:
    """The indices of the elements that are not zero, in the shape (count, axes)."""
    return ops.stack(nonzero(input, as_tuple=True), 1)[:, : input.ndim]


def masked_fill(input: Tensor, mask: Operand, value: Operand) -> Tensor:
    """`input`, with `value` wherever `mask` holds. The two broadcast together.

    >>> scores = tk.zeros(2, 2)
    >>> scores.masked_fill(tk.ones(2, 2).tril() == 0, -np.inf)
    Tensor([[  0., -inf],
            [  0.,   0.]])
    """
    return ops.masked_fill(input, mask, value)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` holds, as a vector."""
    values, chosen = ops.broadcast_arrays(input, _mask(mask))
    return ops.getitem(values, chosen)


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input`, with the elements of `source`, in turn, wherever `mask` holds."""
    values, chosen = ops.broadcast_arrays(input, _mask(mask))
    counts = ops.reshape(ops.cumsum(chosen), chosen.shape)
    counts = ops.require(counts, counts <= source.size, "The source has no {} elements.")
    return ops.where(chosen, ops.take(ops.append(source.dtype.type(0), source), counts), values)


def _mask(mask: Value) -> Value:
    if (mask := as_array(mask)).dtype != bool:
        raise TypeError(f"A mask holds booleans, not {mask.dtype}.")
    return mask


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at the positions `index` of the flattened `input`."""
    return ops.take(input, index)


def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`input`, with `source` stored or added at the flat positions `index`."""
    flat = index_put(ops.ravel(input), [ops.ravel(index)], ops.ravel(source), accumulate)
    return ops.reshape(flat, input.shape)


@accepting_axis
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`tk.take_along_axis`."""
    return ops.take_along_axis(input, ops.ravel(indices) if dim is None else indices, dim)


def _key_along(input: Tensor, dim: int, index: Value) -> Key:
    """The key that follows `index` along `dim`. Its other axes may be shorter than the input's."""
    shape, index, axis = input.shape or (1,), ops.atleast_1d(index), axis_of(input, dim)
    lengths = enumerate(zip(index.shape, shape, strict=False))
    if index.ndim != len(shape) or any(i != axis and own > most for i, (own, most) in lengths):
        raise ValueError(
            f"An index of shape {index.shape} does not fit the shape {input.shape}: it needs as "
            f"many axes, and none but axis {axis} may be longer."
        )
    return ops.indexing.key_along_axis(index.shape, index, axis)


@accepting_axis
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """One element for each of `index`: for `dim` 1, out[i, j] = input[i, index[i, j]].

    >>> scores = tk.tensor([[0.1, 0.9], [0.8, 0.2]])
    >>> scores.gather(1, tk.tensor([[1], [0]]))
    Tensor([[0.9],
            [0.8]])
    """
    index = as_array(index)
    if not index.size:
        return ops.reshape(ops.ravel(input)[:0], index.shape)
    return with_rank_of(index, ops.gather(ops.atleast_1d(input), *_key_along(input, dim, index)))


def _source(src: Value, index: Value, input: Tensor) -> Value:
    """The part of `src` that `index` covers, in the dtype of `input`."""
    src, shape = ops.astype(src, input.dtype, copy=False), np.shape(index) or (1,)
    part = src[tuple(map(slice, shape))] if src.ndim == len(shape) else src
    if part.ndim and part.shape != shape:
        raise ValueError(f"A source of shape {src.shape} is too small for an index of {shape}.")
    return ops.broadcast_to(part, shape)


@accepting_axis
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: Literal["add"] | None = None,
) -> Tensor:
    """The reverse of `gather`: for `dim` 1, out[i, index[i, j]] = src[i, j], or one `value`.

    >>> tk.zeros(2, 3).scatter(1, tk.tensor([[2], [0]]), 1.0)
    Tensor([[0., 0., 1.],
            [1., 0., 0.]])
    """
    source = value if src is None else src
    if reduce not in (None, "add"):
        raise ValueError(f'scatter takes reduce="add", not {reduce!r}. See scatter_reduce.')
    if not np.size(index):
        return ops.copy(input)
    key, source = _key_along(input, dim, index), _source(source, index, input)
    return with_rank_of(input, index_put(ops.atleast_1d(input), key, source, reduce == "add"))


@accepting_axis
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds: for `dim` 1, out[i, index[i, j]] += src[i, j]."""
    return scatter(input, dim, index, src, reduce="add")


@accepting_axis
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that takes the "sum", "mean", "amax" or "amin" of all that reaches an element."""
    if reduce not in ("sum", "mean", "amax", "amin"):
        raise ValueError(f'reduce is "sum", "mean", "amax" or "amin", not {reduce!r}.')
    own, flat = np.arange(input.size), ops.ravel(input)
    places = ops.ravel(gather(own.reshape(input.shape), dim, index))  # type: ignore[arg-type]
    values = ops.ravel(_source(src, index, input)) if places.size else flat[:0]
    if include_self:
        places, values = ops.append(own, places), ops.append(flat, values)
    if reduce in ("amax", "amin"):
        return ops.reshape(_scattered_extremes(flat, places, values, reduce), input.shape)
    result = ops.scatter_add(values, places, shape=flat.shape)
    counts = ops.scatter_add(np.ones(places.shape, np.int64), places, shape=flat.shape)
    if reduce == "mean":
        divisor = ops.astype(ops.maximum(counts, 1), result.dtype)
        result = result // divisor if is_exact(result) else result / divisor
    return ops.reshape(ops.where(counts > 0, result, flat), input.shape)


def _scattered_extremes(flat: Tensor, places: Value, values: Value, reduce: str) -> Tensor:
    """`flat`, with the "amax" or "amin" of the `values` that reach each of `places`."""
    order = argsort(values, descending=reduce == "amin")  # so that the extreme is written last
    peaks = as_tensor(ops.with_item(flat, ops.take(places, order), ops.take(values, order)))
    if is_exact(peaks):
        return peaks
    # Ties share the gradient. Their mean is taken around the peak, or it could round or overflow.
    tied = (values == ops.take(peaks, places)) | ops.isnan(values)
    centres = ops.stop_gradient(ops.where(ops.isfinite(peaks), peaks, 0))
    offsets = ops.where(tied, values, 0) - ops.where(tied, ops.take(centres, places), 0)
    sums = ops.scatter_add(offsets, places, shape=flat.shape)
    counts = ops.scatter_add(ops.astype(tied, np.int64), places, shape=flat.shape)
    means = centres + sums / ops.astype(ops.maximum(counts, 1), sums.dtype)
    return ops.where(counts > 0, means, flat)


def index_put(
    input: Tensor, indices: Sequence[Any], values: Operand, accumulate: bool = False
) -> Tensor:
    """`input` after `input[indices] = values`. With `accumulate`, each value is added instead."""
    key = tuple(indices)
    if not accumulate:
        return as_tensor(ops.with_item(input, key, values))
    places = as_array(ops.getitem(np.arange(input.size).reshape(input.shape), key))
    terms = ops.broadcast_to(ops.astype(values, input.dtype, copy=False), places.shape)
    return input + ops.reshape(ops.scatter_add(terms, places, shape=(input.size,)), input.shape)


def _slices(index: Value) -> Value:
    if (index := as_array(index)).ndim > 1:
        raise ValueError(f"The index must be a vector, but has the shape {index.shape}.")
    return ops.atleast_1d(index)


@accepting_axis
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices `index` of the axis `dim`."""
    return with_rank_of(input, ops.take(input, _slices(index), dim))


@accepting_axis
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """`input`, with the slices of `alpha * source` added to its slices `index` along `dim`."""
    axis, index = axis_of(input, dim), _slices(index)
    rows, terms = (ops.moveaxis(ops.atleast_1d(x), axis, 0) for x in (input, source))
    if terms.shape != (len(index), *rows.shape[1:]):
        raise ValueError(
            f"A source of shape {source.shape} is not {len(index)} slices along axis {dim} of "
            f"shape {input.shape}."
        )
    terms = ops.astype(terms if alpha == 1 else terms * alpha, input.dtype, copy=False)
    sums = ops.scatter_add(terms, index, shape=rows.shape)
    return input + with_rank_of(input, ops.moveaxis(sums, 0, axis))


@accepting_axis
def index_copy(input: Tensor, dim: int, index: Tensor, source: Operand) -> Tensor:
    """`input`, with the slices of `source` in place of its slices `index` along `dim`."""
    key = along(axis_of(input, dim), _slices(index))
    return with_rank_of(input, index_put(ops.atleast_1d(input), key, source))


@accepting_axis
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`input`, with `value` in its slices `index` along `dim`."""
    return index_copy(input, dim, index, value)

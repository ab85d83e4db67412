"""NumPy's indexing, reduced to slices and to gathers along the leading axes."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ko.core import views
from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_array, is_scalar, wrap
from tinygrad_ko.core.types import INEXACT_KINDS, Array, ArrayLike, Shape, Value
from tinygrad_ko.ops import inplace, kernels
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import astype, maximum, minimum, where
from tinygrad_ko.ops.moving_slices import as_index, is_moving, positions_of
from tinygrad_ko.ops.shapes import (
    Key,
    along,
    broadcast_to,
    contiguous,
    ravel,
    reshape,
    sliced,
    transpose,
    with_slice,
)

__all__ = ["gather", "getitem", "scatter_add", "take", "take_along_axis", "with_item"]


def _gather(x: Array, *indices: Any) -> Array:
    if type(indices[0]) is int:
        raise TypeError(
            "this takes index arrays. For PyTorch's gather, write x.gather(dim, index)."
        )
    return np.asarray(
        x.take(indices[0], 0) if len(indices) == 1 and x.flags.c_contiguous else x[indices]
    )


def _last_writer(*indices: Array, shape: Shape) -> Array:
    out = np.full(shape, -1)
    places = np.broadcast_shapes(*(index.shape for index in indices))
    np.maximum.at(out, indices, np.arange(math.prod(places)).reshape(places))
    return out


def _scatter(x: Array, values: Array, *indices: Array) -> Array:
    # NumPy writes in order only along one axis of indices.
    flat = [index.ravel() for index in np.broadcast_arrays(*indices)]
    out = np.array(x)
    out[tuple(flat)] = np.reshape(values, (len(flat[0]), *x.shape[len(indices) :]))
    return out


def _erased_rule(grad: Value, out: Value, x: Value, values: Value, *indices: Value) -> Value:
    return scatter(grad, np.zeros(values.shape, grad.dtype), *indices)


def _written_rule(grad: Value, out: Value, x: Value, values: Value, *indices: Value) -> Value:
    winners = gather(last_writer(*indices, shape=x.shape[: len(indices)]), *indices)
    is_last = winners == np.arange(math.prod(winners.shape)).reshape(winners.shape)
    is_last = reshape(is_last, is_last.shape + (1,) * (x.ndim - len(indices)))
    return where(is_last, gather(grad, *indices), 0)


#: `x[indices]`, with one integer array for each of the leading axes; they broadcast together.
gather: Op = primitive(
    "gather",
    _gather,
    Family.LINEAR,
    (lambda grad, out, x, *indices: scatter_add(grad, *indices, shape=x.shape),),
    may_fail=True,
)
#: Zeros of `shape`, with `values`, shaped as `gather` would give them, added at `indices`.
scatter_add: Op = primitive(
    "scatter_add",
    kernels.scatter_add,
    Family.LINEAR,
    (lambda grad, out, values, *indices, shape: gather(grad, *indices),),
    may_fail=True,
)
#: `x`, with `values`, shaped as `gather` would give them, at `indices`. The last write wins.
scatter: Op = primitive(
    "scatter",
    _scatter,
    Family.LINEAR,
    (_erased_rule, _written_rule),
    shape_rule=lambda x, *_: np.zeros_like(x),
    may_fail=True,
)
#: For each place in `shape`, the flat position of the last of `indices` that names it, or -1.
last_writer = primitive("last_writer", _last_writer, Family.GENERAL, may_fail=True)

_BOUNDS = frozenset({int, type(None)})
_BASIC = _BOUNDS | {slice, type(...)}


class _Advanced(NamedTuple):
    """An index with arrays in it: `gather(transpose(x[basic], order), *indices)`.

    NumPy then puts the axes of the indices after the first `position` remaining axes.
    """

    basic: Key
    order: Shape
    indices: list[Value]
    position: int

    def result_order(self, rank: int) -> list[int]:
        count = rank - (len(self.order) - len(self.indices))
        before = count + self.position
        return [*range(count, before), *range(count), *range(before, rank)]


def _entry(item: Any) -> Any:
    if type(item) is slice:
        bounds = (item.start, item.stop, item.step)
        if _BOUNDS.issuperset(map(type, bounds)):
            return item
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if type(item) in _BASIC:
        return item
    if issubclass(type(item), np.integer):
        return int(item)
    array = as_index(item)
    if array.dtype.kind in INEXACT_KINDS:
        if array.size or isinstance(item, np.ndarray | Tensor):
            raise IndexError(f"An index must hold integers or booleans, not {array.dtype}.")
        return astype(array, np.int64)
    return array


def _entries(key: Any) -> Key:
    return tuple(map(_entry, key)) if type(key) is tuple else (_entry(key),)


def _is_basic(entries: Key) -> bool:
    return _BASIC.issuperset(map(type, entries))


def _is_mask(entry: Any) -> bool:
    return type(entry) not in _BASIC and entry.dtype.kind == "b"


def _axes_taken(entry: Any) -> int:
    return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1


def _mask_indices(mask: Value, lengths: Shape) -> tuple[Array, ...]:
    if mask.shape != lengths:
        raise IndexError(f"A boolean index of shape {mask.shape} does not match axes of {lengths}.")
    if isinstance(mask, Tensor):
        mask = mask._read("a boolean index, whose result's shape depends on the values,")
    return np.nonzero(np.atleast_1d(mask))


def _analyse(shape: Shape, entries: Key) -> _Advanced:
    spare = len(shape) - sum(map(_axes_taken, entries))
    if spare < 0 or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"Too many indices for an array of shape {shape}.")
    basic: list[Any] = []
    indexed: dict[int, Value] = {}
    places, axis = [], 0
    for place, entry in enumerate(entries):
        taken = spare if entry is ... else _axes_taken(entry)
        if entry is ...:
            basic += [slice(None)] * spare
        elif entry is None or type(entry) is slice:
            basic.append(entry)
        else:
            mask = _is_mask(entry)
            arrays = _mask_indices(entry, shape[axis : axis + taken]) if mask else [as_array(entry)]
            for array in arrays:
                indexed[len(basic)] = array
                basic.append(slice(None) if taken else None)
            places.append(place)
        axis += taken
    rest = [i for i in range(len(basic) + len(shape) - axis) if i not in indexed]
    adjacent = places[-1] - places[0] == len(places) - 1
    position = min(indexed) if adjacent else 0
    return _Advanced(tuple(basic), (*indexed, *rest), list(indexed.values()), position)


def _permuted(x: Value, order: Any) -> Value:
    return x if list(order) == sorted(order) else transpose(x, order)


def _sliced(x: Value, key: Key) -> Value:
    return x if all(entry == slice(None) for entry in key) else sliced(x, key=key)


def getitem(x: ArrayLike, key: Any) -> Value:
    """`x[key]`. Unlike the operator, it also lets a Tensor index an ndarray."""
    x, key = _narrowed(as_array(x), key) if current_mode.get().observers else (as_array(x), key)
    entries = _entries(key)
    if _is_basic(entries):
        item = sliced(x, key=entries)
        if isinstance(x, Tensor):
            inplace.separate(item, x)
        return item
    result = _gathered(x, entries)
    if isinstance(x, Tensor) and all(type(e) in _BASIC or _is_position(e) for e in entries):
        if result.ndim == 0:
            result._is_scalar = True
        else:  # the view keeps the positions that it has now
            key = tuple(wrap(e._array) if isinstance(e, Tensor) else e for e in entries)
            result = wrap(result._array, result._node)
            views.tie(result, _at_positions, x, {"key": key})
    return result


def _narrowed(x: Value, key: Any) -> tuple[Value, Any]:
    """The view that the moving slices in `key` take of `x`, and the key that does the rest."""
    items = list(key) if type(key) is tuple else [key]
    moving = {place: item for place, item in enumerate(items) if is_moving(item)}
    if not moving:
        return x, key
    entries = _entries(tuple(slice(None) if is_moving(item) else item for item in items))
    for place, item in moving.items():
        from_the_end = any(entry is ... for entry in entries[:place])
        axis = sum(map(_axes_taken, entries[place:] if from_the_end else entries[:place]))
        axis = x.ndim - axis if from_the_end else axis
        if not 0 <= axis < x.ndim:
            raise IndexError(f"Too many indices for an array of shape {x.shape}.")
        positions = along(axis, positions_of(item, x.shape[axis]))
        base, x = x, _gathered(x, positions)
        if isinstance(base, Tensor):
            x = wrap(x._array, x._node)
            views.tie(x, _at_positions, base, {"key": positions})
    return x, entries


def _gathered(x: Value, entries: Key) -> Value:
    index = _analyse(x.shape, entries)
    result = gather(_permuted(_sliced(x, index.basic), index.order), *index.indices)
    return _permuted(result, index.result_order(result.ndim))


def _is_position(entry: Value) -> bool:
    """Whether `entry` stands for an integer, as the result of `argmax` does."""
    return is_scalar(entry) and entry.dtype.kind != "b"


class _AtPositions(Op):
    """How a view follows its base if its index holds Tensors, which an op's parameters cannot."""

    def __call__(self, /, *operands: Value, **params: Any) -> Any:
        return _gathered(operands[0], params["key"])


_at_positions = _AtPositions(
    "index",
    _gathered,
    Family.LINEAR,
    write_back=lambda base, value, key: with_item(base, key, value),
)


def _fitted(value: Value, shape: Shape) -> Value:
    """`value` without the leading axes of length 1 that NumPy ignores in an assignment."""
    extra = value.ndim - len(shape)
    if extra > 0 and value.shape[:extra] == (1,) * extra:
        return reshape(value, value.shape[extra:])
    return value


def _storable(x: Value, entries: Key, value: Value) -> Value:
    """`value` in the dtype of `x`; for a basic index, with no more axes than its place."""
    value = as_array(value)
    if isinstance(value, Tensor) and value.requires_grad and x.dtype.kind not in INEXACT_KINDS:
        raise TypeError(
            f"Storing into a Tensor of {x.dtype} would lose the gradient. Make it float."
        )
    value = astype(value, x.dtype, copy=False)
    if value.shape[:1] == (1,) and _is_basic(entries):
        return _fitted(value, np.broadcast_to(0, x.shape)[entries].shape)
    return value


def setitem(x: Tensor, key: Any, value: Value) -> None:
    """`x[key] = value`."""
    x, key = _narrowed(x, key) if current_mode.get().observers else (x, key)
    entries = _entries(key)
    if _is_basic(entries):
        inplace.write(x, _storable(x, entries, value), entries)
    else:
        inplace.write(x, with_item(x, entries, value))


def with_item(x: Value, key: Any, value: Value) -> Value:
    """A copy of `x` after `x[key] = value`. Where an index repeats, the last write wins."""
    x, entries = as_array(x), _entries(key)
    value = _storable(x, entries, value)
    if _is_basic(entries):
        return with_slice(x, value, key=entries)
    mask = entries[0]
    if (
        len(entries) == 1
        and _is_mask(mask)
        and value.ndim == 0
        and mask.shape == x.shape[: mask.ndim]
    ):
        return where(reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), value, x)

    index = _analyse(x.shape, entries)
    target = _permuted(_sliced(x, index.basic), index.order)
    rest = target.shape[len(index.indices) :]
    places = np.broadcast_shapes(*(array.shape for array in index.indices))
    order = index.result_order(len(places + rest))
    shape = tuple((places + rest)[axis] for axis in order)
    rows = _permuted(broadcast_to(_fitted(value, shape), shape), np.argsort(order).tolist())
    if rows.size == 0:
        return x.copy()
    updated = scatter(target, rows, *index.indices)
    return with_slice(x, _permuted(updated, np.argsort(index.order).tolist()), key=index.basic)


def in_range(indices: Value, length: int, mode: str) -> Value:
    """`indices` as integers. Out of range, `mode` may be "raise", "wrap" or "clip"."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"The mode for indices is 'raise', 'wrap' or 'clip', not {mode!r}.")
    indices = as_array(_entry(indices))
    if mode == "raise" and indices.dtype.kind != "b":
        return indices
    indices = astype(indices, np.int64, copy=False)
    if mode == "wrap":
        indices = indices % max(length, 1)
    return as_array(minimum(maximum(indices, 0), length - 1) if mode == "clip" else indices)


def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise"
) -> Value:
    """The slices `indices` of `axis`. Out of range, `mode` may be "raise", "wrap" or "clip"."""
    a = as_array(a)
    if axis is None or a.ndim == 0:
        a, axis = ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    return contiguous(_gathered(a, along(axis, in_range(indices, a.shape[axis], mode))))


def key_along_axis(shape: Shape, indices: Value, axis: int) -> Key:
    """The index that follows `indices` along `axis`, and stays in place along the others."""
    indices, axis = as_array(indices), normalize_axis_index(axis, len(shape))
    if indices.ndim != len(shape) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"Indices along an axis of shape {shape} must be integers with {len(shape)} axes, "
            f"not {indices.dtype} of shape {indices.shape}."
        )
    grids = np.indices((*shape[:axis], 1, *shape[axis + 1 :]), sparse=True)
    return (*grids[:axis], indices, *grids[axis + 1 :])


def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Value:
    """From each line of `arr` along `axis`, the elements that the same line of `indices` names."""
    arr = ravel(arr) if axis is None else as_array(arr)
    return gather(arr, *key_along_axis(arr.shape, indices, axis or 0))

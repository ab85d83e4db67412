"""Primitives that move elements without changing them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Array, ArrayLike, Shape, Value
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import astype

__all__ = [
    "broadcast_to", "concat", "concatenate", "embed", "expand_dims", "moveaxis", "permute_dims",
    "ravel", "reshape", "squeeze", "stack", "swapaxes", "transpose",
]  # fmt: skip

#: A basic index: integers, slices, None and at most one Ellipsis.
Key = tuple[Any, ...]


def as_shape(shape: Any) -> Shape:
    """An int or a sequence of ints, as a tuple."""
    single = type(shape) is int or (type(shape) is not tuple and not np.iterable(shape))
    return (operator.index(shape),) if single else tuple(map(operator.index, shape))


def _inverse(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _broadcast(x: Any, shape: Shape) -> Array:
    if math.prod(shape) > 1024 or x.ndim > len(shape) or not x.flags.c_contiguous:
        return np.broadcast_to(x, shape)
    out = np.empty(shape, x.dtype)  # quicker than making a view
    out[...] = x
    return out


def _embed(*pieces: Any, keys: tuple[Key, ...], shape: Shape) -> Array:
    first = pieces[0]
    dtype = np.result_type(*{piece.dtype for piece in pieces}) if pieces[1:] else first.dtype
    # Keeping the pieces' memory order keeps channels-last images that way.
    in_order = first.flags.c_contiguous
    out = np.zeros(shape, dtype) if in_order else np.zeros_like(first, dtype, shape=shape)
    out[keys[0]] = first
    for index in range(1, len(pieces)):
        out[keys[index]] += pieces[index]
    return out


def _with_slice(x: Array, value: Any, key: Key) -> Array:
    out = np.array(x, order="K")  # a gradient without axes may be a NumPy scalar
    out[key] = value
    return out


def _split_gradient(needed: Any, grad: Value, out: Value, *parts: Value, axis: int) -> list[Value]:
    edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    keys = [along(axis, slice(*ends)) for ends in itertools.pairwise(edges)]
    return _pick_pieces(needed, grad, out, keys=keys)


def _pick_pieces(needed: Any, grad: Value, *_: Value, keys: Any, shape: Any = None) -> list[Value]:
    return [sliced(grad, key=key) if need else None for need, key in zip(needed, keys, strict=True)]


reshaped: Op = primitive(
    "reshape",
    lambda x, shape: x.reshape(shape),
    Family.LINEAR,
    (lambda grad, out, x, shape: grad.reshape(x.shape),),
    write_back=lambda base, value, shape: reshaped(value, shape=base.shape),
)
transposed: Op = primitive(
    "transpose",
    lambda x, axes: x.transpose(axes),
    Family.LINEAR,
    (lambda grad, out, x, axes: transposed(grad, axes=_inverse(axes)),),
    write_back=lambda base, value, axes: transposed(value, axes=_inverse(axes)),
)


def _refuse_write(base: Value, value: Value, **params: Any) -> Value:
    raise ValueError(
        "A broadcast or windowed Tensor is read-only, as in NumPy. Write to a .copy()."
    )


# The reverse sweep sums each gradient down to its input's shape, so this rule has nothing to do.
broadcast: Op = primitive(
    "broadcast_to",
    _broadcast,
    Family.LINEAR,
    (lambda grad, out, x, shape: grad,),
    write_back=_refuse_write,
)
#: `x[key]` for a basic index.
sliced: Op = primitive(
    "index",
    lambda x, key: x[key],
    Family.LINEAR,
    (lambda grad, out, x, key: embed(grad, keys=(key,), shape=x.shape),),
    write_back=lambda base, value, key: with_slice(base, value, key=key),
)
#: Zeros of `shape`, with each piece added at its key. A piece has exactly the shape of its place.
embed: Op = primitive("embed", _embed, Family.LINEAR, joint_rule=_pick_pieces)
#: A copy of `x` after `x[key] = value`, for a basic index and a `value` that broadcasts there.
with_slice: Op = primitive(
    "assign",
    _with_slice,
    Family.LINEAR,
    (
        lambda grad, out, x, value, key: with_slice(grad, np.zeros((), grad.dtype), key=key),
        lambda grad, out, x, value, key: sliced(grad, key=key),
    ),
)
concatenated: Op = primitive(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    Family.LINEAR,
    joint_rule=_split_gradient,
)


def along(axis: int, entry: Any) -> Key:
    """The index that applies `entry` to the non-negative `axis`."""
    return (slice(None),) * axis + (entry,)


def cut(x: Value, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Value:
    """The slice `start:stop:step` of the non-negative `axis`."""
    return sliced(x, key=along(axis, slice(start, stop, step)))


def with_shape(x: Value, shape: Shape) -> Value:
    """`x` reshaped, without an op if it has that shape already."""
    return x if x.shape == shape else reshaped(x, shape=shape)


def reshape(a: Value, shape: Any, order: str = "C") -> Value:
    """`a` with the same elements in another shape; one length may be -1.

    >>> tk.reshape(tk.arange(6), (2, -1)).shape
    (2, 3)
    """
    if order == "C":
        return reshaped(as_array(a), shape=as_shape(shape))
    if order != "F":
        raise ValueError(f"A Tensor has no memory layout: order is 'C' or 'F', not {order!r}.")
    return transpose(reshape(transpose(a), as_shape(shape)[::-1]))


def ravel(a: ArrayLike, order: str = "C") -> Value:
    """`a` with one axis."""
    return contiguous(reshape(a, -1, order))


def contiguous(x: Value) -> Value:
    """`x` if it is laid out in C order, else a copy that is: one whose reshapes are all views."""
    array = x._array if isinstance(x, Tensor) else x
    return x if array.flags.c_contiguous else x.copy()


def transpose(a: ArrayLike, axes: Any = None) -> Value:
    """`a` with its axes permuted, by default reversed.

    >>> tk.transpose(tk.ones(2, 3, 4), (0, 2, 1)).shape
    (2, 4, 3)
    """
    a = as_array(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(
            f"transpose takes all {a.ndim} axes of shape {a.shape} in their new order, not {axes}. "
            "To exchange two axes, use swapaxes."
        )
    return transposed(a, axes=tuple(order))


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Value:
    """`a` with two axes exchanged."""
    a = as_array(a)
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return transposed(a, axes=tuple(axes))


def moveaxis(a: ArrayLike, source: Any, destination: Any) -> Value:
    """`a` with the axes `source` at `destination`, and the others in their old order."""
    a = as_array(a)
    source, destination = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    if len(source) != len(destination):
        raise ValueError(f"moveaxis cannot move the axes {source} to the places {destination}.")
    moved = dict(zip(destination, source, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in source)
    return transposed(
        a, axes=tuple(moved[i] if i in moved else next(others) for i in range(a.ndim))
    )


def broadcast_to(array: Value, shape: Any) -> Value:
    """`array` repeated along new or length-1 axes."""
    return broadcast(as_array(array), shape=as_shape(shape))


def expand_dims(a: ArrayLike, axis: Any) -> Value:
    """`a` with new axes of length 1."""
    a, axis = as_array(a), as_shape(axis)
    added = normalize_axis_tuple(axis, a.ndim + len(axis))
    lengths = iter(a.shape)
    shape = tuple(1 if i in added else next(lengths) for i in range(a.ndim + len(added)))
    return reshaped(a, shape=shape)


def squeeze(a: ArrayLike, axis: Any = None) -> Value:
    """`a` without the given axes of length 1, by default without all of them."""
    a = as_array(a)
    return reshaped(a, shape=np.broadcast_to(0, a.shape).squeeze(axis).shape)


def concatenate(
    arrays: Sequence[Value], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Value:
    """Join arrays along an existing axis.

    >>> tk.concatenate([tk.ones(2, 3), tk.ones(2, 5)], axis=1).shape
    (2, 8)
    """
    parts = [as_array(part) if dtype is None else astype(part, dtype) for part in arrays]
    if not parts:
        raise ValueError("concatenate needs at least one array.")
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    return concatenated(*parts, axis=normalize_axis_index(axis, parts[0].ndim))


def stack(arrays: Sequence[Value], axis: int = 0, *, dtype: DTypeLike | None = None) -> Value:
    """Join arrays of one shape along a new axis.

    >>> tk.stack([tk.ones(3, 4), tk.ones(3, 4)], axis=1).shape
    (3, 2, 4)
    """
    parts = [as_array(part) for part in arrays]
    shapes = list(dict.fromkeys(part.shape for part in parts))
    if len(shapes) != 1:
        raise ValueError(f"stack needs arrays of one shape, but got the shapes {shapes}.")
    axis = normalize_axis_index(axis, len(shapes[0]) + 1)
    shape = (*shapes[0][:axis], 1, *shapes[0][axis:])
    return concatenate([reshaped(part, shape=shape) for part in parts], axis, dtype=dtype)


concat, permute_dims = concatenate, transpose

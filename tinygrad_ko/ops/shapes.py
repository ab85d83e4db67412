"""Primitives that move elements without changing them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_ko.graph import Array, Family, Op, Shape, Value
from tinygrad_ko.recording import as_array

#: A basic index: integers, slices, None and at most one Ellipsis.
Key = tuple[Any, ...]


def as_shape(shape: Any) -> Shape:
    """An int or a sequence of ints, as a tuple."""
    return tuple(map(operator.index, shape)) if np.iterable(shape) else (operator.index(shape),)


def _inverse(axes: Shape) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _broadcast(x: Any, shape: Shape) -> Array:
    if math.prod(shape) > 1024 or x.ndim > len(shape):
        return np.broadcast_to(x, shape)
    out = np.empty(shape, x.dtype)  # several times quicker than making a view
    out[...] = x
    return out


def _embed(*pieces: Any, keys: tuple[Key, ...], shape: Shape) -> Array:
    first = pieces[0]
    dtype = np.result_type(*{piece.dtype for piece in pieces})
    # Keeping the pieces' memory order keeps channels-last images that way.
    out = np.zeros_like(first, dtype, shape=shape)
    out[keys[0]] = first
    for piece, key in zip(pieces[1:], keys[1:], strict=True):
        out[key] += piece
    return out


def _with_slice(x: Array, value: Any, key: Key) -> Array:
    out = x.copy("K")
    out[key] = value
    return out


def _split_gradient(needed: Any, grad: Value, out: Value, *parts: Value, axis: int) -> list[Value]:
    edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    keys = [(slice(None),) * axis + (slice(*ends),) for ends in itertools.pairwise(edges)]
    return _pick_pieces(needed, grad, out, keys=keys)


def _pick_pieces(needed: Any, grad: Value, *_: Value, keys: Any, shape: Any = None) -> list[Value]:
    return [sliced(grad, key=key) if need else None for need, key in zip(needed, keys, strict=True)]


reshaped: Op = Op(
    "reshape",
    lambda x, shape: x.reshape(shape),
    Family.LINEAR,
    (lambda grad, out, x, shape: reshaped(grad, shape=x.shape),),
    write_back=lambda base, value, shape: reshaped(value, shape=base.shape),
)
transposed: Op = Op(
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
broadcast: Op = Op(
    "broadcast_to",
    _broadcast,
    Family.LINEAR,
    (lambda grad, out, x, shape: grad,),
    write_back=_refuse_write,
)
#: `x[key]` for a basic index.
sliced: Op = Op(
    "index",
    lambda x, key: x[key],
    Family.LINEAR,
    (lambda grad, out, x, key: embed(grad, keys=(key,), shape=x.shape),),
    write_back=lambda base, value, key: with_slice(base, value, key=key),
)
#: Zeros of `shape`, with each piece added at its key. A piece has exactly the shape of its place.
embed: Op = Op("embed", _embed, Family.LINEAR, joint_rule=_pick_pieces)
#: A copy of `x` after `x[key] = value`, for a basic index and a `value` that broadcasts there.
with_slice: Op = Op(
    "assign",
    _with_slice,
    Family.LINEAR,
    (
        lambda grad, out, x, value, key: with_slice(grad, np.zeros((), grad.dtype), key=key),
        lambda grad, out, x, value, key: sliced(grad, key=key),
    ),
)
concatenated: Op = Op(
    "concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    Family.LINEAR,
    joint_rule=_split_gradient,
)


def reshape(x: Value, shape: Any) -> Value:
    """`x` with the same elements in another shape; one length may be -1."""
    return reshaped(as_array(x), shape=as_shape(shape))


def transpose(x: Value, axes: Any = None) -> Value:
    """`x` with its axes permuted, by default reversed."""
    x = as_array(x)
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    return transposed(x, axes=tuple(order))


def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
    """`x` with two axes exchanged."""
    x = as_array(x)
    axes = list(range(x.ndim))
    first, second = normalize_axis_index(axis1, x.ndim), normalize_axis_index(axis2, x.ndim)
    axes[first], axes[second] = second, first
    return transposed(x, axes=tuple(axes))


def broadcast_to(x: Value, shape: Any) -> Value:
    """`x` repeated along new or length-1 axes."""
    return broadcast(as_array(x), shape=as_shape(shape))


def expand_dims(x: Value, axis: Any) -> Value:
    """`x` with new axes of length 1."""
    x, axis = as_array(x), as_shape(axis)
    added = normalize_axis_tuple(axis, x.ndim + len(axis))
    lengths = iter(x.shape)
    shape = tuple(1 if i in added else next(lengths) for i in range(x.ndim + len(added)))
    return reshaped(x, shape=shape)


def concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Value:
    """Join arrays along an existing axis."""
    parts = [as_array(part) for part in arrays]
    if not parts:
        raise ValueError("concatenate needs at least one array.")
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    return concatenated(*parts, axis=normalize_axis_index(axis, parts[0].ndim))


def stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    """Join arrays of one shape along a new axis."""
    return concatenate([expand_dims(part, axis) for part in arrays], axis)

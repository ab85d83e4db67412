"""Diagonals and triangles."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import Array, ArrayLike, Shape, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.define import composite
from tinygrad_ko.ops.elementwise import where
from tinygrad_ko.ops.indexing import getitem, with_item
from tinygrad_ko.ops.shapes import embed, moveaxis, ravel, reshaped, swapaxes

__all__ = ["diag", "diagflat", "diagonal", "matrix_transpose", "trace", "tril", "triu"]


def _diagonal_key(shape: Shape, offset: int) -> tuple[Any, Array, Array]:
    rows = np.arange(max(-offset, 0), min(shape[-2], shape[-1] - offset))
    return ..., rows, rows + offset


def on_diagonal(values: Value, shape: Shape, offset: int = 0) -> Value:
    """Matrices of `shape` that are zero but for `values` on a diagonal."""
    *stack, rows, columns = shape
    start, step = max(offset, -offset * columns), columns + 1
    key = (..., slice(start, start + values.shape[-1] * step, step))
    return reshaped(embed(values, keys=(key,), shape=(*stack, rows * columns)), shape=shape)


@composite(
    lambda grad, out, x, offset: on_diagonal(grad, x.shape, offset),
    family=Family.LINEAR,
    kernel=lambda x, offset: x.diagonal(offset, -2, -1),
    name="diagonal",
)
def last_diagonal(x: Value, offset: int) -> Value:
    return getitem(x, _diagonal_key(x.shape, offset))


last_diagonal.write_back = lambda base, value, offset: with_item(
    base, _diagonal_key(base.shape, offset), value
)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """A view of the diagonal of two axes, which becomes the last axis."""
    return last_diagonal(moveaxis(a, (axis1, axis2), (-2, -1)), offset=operator.index(offset))


def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Value:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


def diag(v: ArrayLike, k: int = 0) -> Value:
    """The `k`-th diagonal of a matrix, or the matrix that has a vector there."""
    v = as_array(v)
    if v.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not an array of shape {v.shape}.")
    return diagonal(v, k) if v.ndim == 2 else on_diagonal(v, (len(v) + abs(k),) * 2, k)


def diagflat(v: ArrayLike, k: int = 0) -> Value:
    """The matrix with the flattened `v` on its `k`-th diagonal."""
    return diag(ravel(v), k)


def _up_to(m: Value, k: int) -> Array:
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


def tril(m: ArrayLike, k: int = 0) -> Value:
    """`m` with zeros above its `k`-th diagonal."""
    m = as_array(m)
    return where(_up_to(m, k), m, m.dtype.type(0))


def triu(m: ArrayLike, k: int = 0) -> Value:
    """`m` with zeros below its `k`-th diagonal."""
    m = as_array(m)
    return where(~_up_to(m, k - 1), m, m.dtype.type(0))


def matrix_transpose(x: ArrayLike) -> Value:
    """`x` with its last two axes exchanged."""
    return swapaxes(x, -1, -2)

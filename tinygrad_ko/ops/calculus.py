"""Differences, integrals and interpolation of a function that is known at some points."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import as_array, as_operand
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import (
    as_double,
    as_float,
    as_real,
    astype,
    ceil,
    chain,
    sign,
    where,
)
from tinygrad_ko.ops.functions import clip
from tinygrad_ko.ops.indexing import take
from tinygrad_ko.ops.reductions import reduced_shape
from tinygrad_ko.ops.shapes import broadcast, concatenate, cut, ravel

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Value:
    """The `n`-th differences between neighbours along `axis`."""
    a = as_array(a)
    if n < 0:
        raise ValueError(f"diff cannot be of the negative order {n}.")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = reduced_shape(a, (axis,), keepdims=True)
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        a = concatenate([x if x.ndim else broadcast(x, shape=edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = cut(a, axis, 1, None), cut(a, axis, None, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def ediff1d(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Value:
    """The differences of the flattened array, between `to_begin` and `to_end`."""
    steps = diff(ravel(ary))
    parts = [part for part in (to_begin, steps, to_end) if part is not None]
    return concatenate([astype(part, steps.dtype, casting="same_kind") for part in parts], None)


def unwrap(
    p: ArrayLike, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi
) -> Value:
    """`p` with multiples of `period` added, so that neighbours differ by at most half of it."""
    p, half = as_real(p, "unwrap"), period / 2
    axis = normalize_axis_index(axis, p.ndim)
    steps = diff(p, axis=axis, prepend=cut(p, axis, 0, 1))
    turns = sign(steps) * ceil((abs(steps) - half) / period)
    turns = where(abs(steps) < (half if discont is None else discont), 0, turns)
    return p - period * reductions.cumsum(turns, axis)


def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Value:
    """The integral of `y` along `axis` by the trapezoidal rule, over `x` or steps of `dx`."""
    y = as_array(y)
    axis = normalize_axis_index(axis, y.ndim)
    if x is not None and (x := as_array(x)).ndim == 1:
        dx = _steps_along(x, y, axis)
    elif x is not None:
        dx = diff(x, axis=axis - y.ndim)
    return reductions.sum((cut(y, axis, 1, None) + cut(y, axis, None, -1)) * dx / 2, axis)


def _steps_along(points: Value, y: Value, axis: int) -> Value:
    """The distances between `points`, shaped to run along `axis` of `y`."""
    return diff(points).reshape((-1,) + (1,) * (y.ndim - axis - 1))


def _slopes(f: Value, spacing: Value, axis: int) -> Value:
    if f.shape[axis] < 2 or np.shape(spacing) not in ((), (f.shape[axis],)):
        raise ValueError(
            f"gradient needs two or more points along axis {axis} of shape {f.shape}, and as their "
            f"spacing one number or their coordinates, not shape {np.shape(spacing)}."
        )
    steps = _steps_along(as_float(spacing), f, axis) if np.ndim(spacing) else spacing
    slopes = diff(f, axis=axis) / steps
    share = steps[1:] / (steps[1:] + steps[:-1]) if np.ndim(spacing) else 0.5
    inside = cut(slopes, axis, None, -1) * share + cut(slopes, axis, 1, None) * (1 - share)
    ends = cut(slopes, axis, 0, 1), cut(slopes, axis, -1, None)
    return astype(concatenate([ends[0], inside, ends[1]], axis), f.dtype, copy=False)


def gradient(f: Value, *varargs: Value, axis: Value = None) -> Value:
    """Central differences of `f` along each axis, given the spacings. For autodiff, see `grad`."""
    f, spacings = as_float(f), [as_operand(spacing) for spacing in varargs or (1,)]
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient got {len(spacings)} spacings for {len(axes)} axes.")
    results = tuple(_slopes(f, *pair) for pair in zip(spacings, axes, strict=True))
    return results[0] if len(results) == 1 else results


points_up_to = primitive(
    "searchsorted", lambda xp, x: np.searchsorted(xp, x, "right"), Family.GENERAL
)


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
) -> Value:
    """At `x`, the straight lines through the values `fp` at the ascending points `xp`."""
    x, xp, fp = astype(x, np.float64, copy=False), astype(xp, np.float64, copy=False), as_double(fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"interp needs two vectors of one length, not {xp.shape} and {fp.shape}.")
    after = clip(points_up_to(xp, x), 1, len(xp) - 1)
    x0, x1, f0, f1 = (take(each, index) for each in (xp, fp) for index in (after - 1, after))
    with np.errstate(all="ignore"):
        share = where(x0 == x1, 1.0, (x - x0) / (x1 - x0))
        result = chain(1 - share, f0) + chain(share, f1)
    result = where(x < xp[0], fp[0] if left is None else left, result)
    return where(x > xp[-1], fp[-1] if right is None else right, result)

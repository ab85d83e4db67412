"""NumPy's nan-functions, which take NaN for a missing value. It gets no gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.core.op import widened
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.complex_numbers import squared_magnitude
from tinygrad_ko.ops.define import in_single_precision
from tinygrad_ko.ops.elementwise import as_float, as_real, require, sqrt, where
from tinygrad_ko.ops.functions import isnan
from tinygrad_ko.ops.statistics import quantiles

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian",
    "nanmin", "nanpercentile", "nanprod", "nanquantile", "nanstd", "nansum", "nanvar",
]  # fmt: skip


def nansum(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`sum`, leaving out NaN."""
    return reductions.sum(where(isnan(a), 0, a), axis, keepdims=keepdims)


@in_single_precision
def nanmean(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`mean`, leaving out NaN."""
    total = nansum(as_float(a), axis, keepdims=keepdims)
    return total / reductions.sum(~isnan(a), axis, np.finfo(total.dtype).dtype, keepdims=keepdims)


@in_single_precision
def nanvar(a: ArrayLike, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    """`var`, leaving out NaN."""
    a = as_float(a)
    centred = where(isnan(a), 0, a - nanmean(a, axis, keepdims=True))
    count = reductions.sum(~isnan(a), axis, np.finfo(a.dtype).dtype, keepdims=keepdims)
    freedom = where(count > ddof, count - ddof, math.nan)
    return reductions.sum(squared_magnitude(centred), axis, keepdims=keepdims) / freedom


@in_single_precision
def nanstd(a: ArrayLike, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    """`std`, leaving out NaN."""
    squared = nanvar(a, axis, ddof=ddof, keepdims=keepdims)
    return where(squared == 0, 0, sqrt(squared))


def _nan_extreme(extreme: Any, loser: float, a: Value, axis: Any, keepdims: bool) -> Value:
    if (a := widened(as_array(a))).dtype.kind not in "fc":
        return extreme(a, axis, keepdims=keepdims)
    result = extreme(where(isnan(a), loser, a), axis, keepdims=keepdims)
    return where(reductions.all(isnan(a), axis, keepdims=keepdims), math.nan, result)


def nanmax(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`max`, leaving out NaN."""
    return _nan_extreme(reductions.max, -math.inf, a, axis, keepdims)


def nanmin(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`min`, leaving out NaN."""
    return _nan_extreme(reductions.min, math.inf, a, axis, keepdims)


def nanprod(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`prod`, leaving out NaN."""
    return reductions.prod(where(isnan(a), 1, a), axis, keepdims=keepdims)


def nancumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """`cumsum`, with NaN as 0."""
    return reductions.cumsum(where(isnan(a), 0, a), axis, dtype)


def nancumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """`cumprod`, with NaN as 1."""
    return reductions.cumprod(where(isnan(a), 1, a), axis, dtype)


def _position_of(extreme: Any, a: Value, axis: int | None, keepdims: bool) -> Value:
    best = extreme(a, axis, keepdims=True)
    best = require(best, ~isnan(best), "A slice is all NaN, so it has no extreme element.")
    return reductions.argmax(best == a, axis, keepdims=keepdims)


def nanargmax(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """`argmax`, leaving out NaN."""
    return _position_of(nanmax, a, axis, keepdims)


def nanargmin(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """`argmin`, leaving out NaN."""
    return _position_of(nanmin, a, axis, keepdims)


def nanquantile(a: ArrayLike, q: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`quantile`, leaving out NaN."""
    return quantiles(as_real(a, "nanquantile"), q, axis, keepdims, skips_nan=True)


def nanpercentile(a: ArrayLike, q: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`percentile`, leaving out NaN."""
    return nanquantile(a, np.divide(q, 100), axis, keepdims=keepdims)


def nanmedian(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`median`, leaving out NaN."""
    return nanquantile(a, 0.5, axis, keepdims=keepdims)

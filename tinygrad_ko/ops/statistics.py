"""Spread and order statistics, composed from the reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import Array, ArrayLike, Shape, Value
from tinygrad_ko.ops import kernels, reductions
from tinygrad_ko.ops.complex_numbers import adjoint, squared_magnitude
from tinygrad_ko.ops.define import composite, in_single_precision, primitive
from tinygrad_ko.ops.elementwise import (
    as_double,
    as_float,
    as_real,
    astype,
    ceil,
    chain,
    copy,
    floor,
    maximum,
    require,
    sqrt,
    stop_gradient,
    where,
)
from tinygrad_ko.ops.functions import clip, isnan
from tinygrad_ko.ops.indexing import key_along_axis, scatter_add, take_along_axis
from tinygrad_ko.ops.matrices import diagonal
from tinygrad_ko.ops.reductions import (
    averaged,
    axes_of,
    count_of,
    largest,
    reduced_shape,
    summed,
    with_kept_axes,
)
from tinygrad_ko.ops.shapes import (
    as_shape,
    broadcast,
    concatenate,
    moveaxis,
    ravel,
    reshaped,
    sliced,
    transpose,
)

__all__ = [
    "argpartition", "argsort", "average", "corrcoef", "count_nonzero", "cov", "median", "partition",
    "percentile", "ptp", "quantile", "sort", "std", "var",
]  # fmt: skip


def _centred(x: Value, axis: Shape) -> Value:
    """`x` less its mean. Starting from an element makes equal elements give exact zeros."""
    x = x - sliced(x, key=tuple(slice(1 if i in axis else None) for i in range(x.ndim)))
    return x - averaged(x, axis=axis, keepdims=True)


def _degrees_of_freedom(x: Value, axis: Shape, ddof: float) -> float:
    return max(count_of(x, axis) - ddof, 0)


def _var_rule(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool, ddof: float) -> Value:
    scaled = grad * 2 / _degrees_of_freedom(x, axis, ddof)
    return chain(with_kept_axes(scaled, x, axis), _centred(x, axis))


def _norm_rule(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    length = with_kept_axes(where(out == 0, math.inf, out), x, axis)
    return chain(with_kept_axes(grad, x, axis), x / length)


def _plain_norm(x: Value, axis: Shape, keepdims: bool) -> Value:
    return sqrt(summed(squared_magnitude(x), axis=axis, keepdims=keepdims))


def _scaled_norm(x: Value, axis: Shape, keepdims: bool) -> Value:
    """Dividing by the largest element keeps the squares from overflowing or vanishing."""
    if not x.size:
        return _plain_norm(x, axis, keepdims)
    wide = astype(x, np.promote_types(x.dtype, np.float32), copy=False)
    peak = largest(abs(wide), axis=axis, keepdims=True)
    peak = where((peak > 0) & (peak < math.inf), peak, 1)
    result = _plain_norm(wide / peak, axis, keepdims)
    return astype(result * peak.reshape(result.shape), np.finfo(x.dtype).dtype, copy=False)


def _norm(x: Array, axis: Shape, keepdims: bool) -> Any:
    with np.errstate(over="ignore"):
        result, least = _plain_norm(x, axis, keepdims), np.finfo(x.dtype).tiny ** (1 / 3)
    is_safe = ((result > least) & (result < math.inf)).all()
    return result if is_safe else _scaled_norm(x, axis, keepdims)


euclidean_norm = composite(_norm_rule, family=Family.REDUCTION, kernel=_norm, name="norm")(
    _scaled_norm
)


def _std_rule(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool, ddof: float) -> Value:
    scaled = grad / _degrees_of_freedom(x, axis, ddof)
    return _norm_rule(scaled, out, _centred(x, axis), axis, keepdims)


@composite(_var_rule, family=Family.REDUCTION, name="var")
def variance(x: Value, axis: Shape, keepdims: bool, ddof: float) -> Value:
    squares = squared_magnitude(_centred(x, axis))
    return summed(squares, axis=axis, keepdims=keepdims) / _degrees_of_freedom(x, axis, ddof)


@composite(_std_rule, family=Family.REDUCTION, name="std")
def deviation(x: Value, axis: Shape, keepdims: bool, ddof: float) -> Value:
    length = euclidean_norm(_centred(x, axis), axis=axis, keepdims=keepdims)
    return length / math.sqrt(_degrees_of_freedom(x, axis, ddof))


def _spread(op: Op, a: Value, axis: Any, dtype: Any, ddof: float, keepdims: bool) -> Value:
    a = as_float(a if dtype is None else astype(a, dtype, copy=False))
    wide = astype(a, np.promote_types(a.dtype, np.float32), copy=False)
    result = op(wide, axis=axes_of(a, axis), keepdims=bool(keepdims), ddof=float(ddof))
    return astype(result, np.finfo(a.dtype).dtype, copy=False) if wide is not a else result


def var(
    a: ArrayLike,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Value:
    """The variance over `axis`: the sum of squared deviations, over their number less `ddof`.

    >>> tk.var(tk.array([1.0, 3.0])), tk.var(tk.array([1.0, 3.0]), ddof=1)
    (Tensor(1.), Tensor(2.))
    """
    return _spread(variance, a, axis, dtype, ddof, keepdims)


def std(
    a: ArrayLike,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Value:
    """The square root of `var`. Where it is zero, so is its gradient."""
    return _spread(deviation, a, axis, dtype, ddof, keepdims)


@in_single_precision
def average(
    a: ArrayLike,
    axis: Any = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Value:
    """The mean over `axis` with `weights`; with `returned`, also the sum of the weights."""
    a = as_array(a)
    if weights is None:
        mean = reductions.mean(a, axis, keepdims=keepdims)
        total = np.array(count_of(a, axes_of(a, axis)), mean.dtype)
    else:
        a, weights = as_float(a), as_array(weights)
        if weights.shape != a.shape:
            axes = () if axis is None else normalize_axis_tuple(axis, a.ndim)
            if not axes or weights.shape != tuple(a.shape[i] for i in axes):
                raise ValueError(
                    f"Weights of shape {weights.shape} fit neither {a.shape} nor its axis {axis}."
                )
            shape = tuple(n if i in axes else 1 for i, n in enumerate(a.shape))
            weights = reshaped(transpose(weights, np.argsort(axes)), shape=shape)
        total = reductions.sum(
            weights, axis, np.result_type(a.dtype, weights.dtype), keepdims=keepdims
        )
        total = require(total, total != 0, "The weights sum to zero.", ZeroDivisionError)
        mean = reductions.sum(a * weights, axis, keepdims=keepdims) / total
    return (mean, copy(broadcast(total, shape=mean.shape))) if returned else mean


def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Value:
    """The covariance matrix of the rows of `m` and `y`, or without `rowvar` of their columns."""
    parts = [as_double(part) for part in (m, y) if part is not None]
    rows = concatenate([x[None] if x.ndim == 1 else x if rowvar else x.T for x in parts])
    centred = _centred(rows, (1,))
    freedom = _degrees_of_freedom(rows, (1,), 1 - bias if ddof is None else ddof)
    product = centred @ adjoint(centred) / freedom
    return product.reshape(()) if len(rows) == 1 else product


def corrcoef(x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True) -> Value:
    """The correlation matrix: `cov`, scaled to have ones on its diagonal."""
    covariance = cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    scales = sqrt(diagonal(covariance).real)
    exact = covariance / scales[:, None] / scales
    return exact + stop_gradient(clip(exact.real, -1, 1) - exact.real)  # only rounding errors


def ptp(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The largest element less the smallest."""
    return reductions.max(a, axis, keepdims=keepdims) - reductions.min(a, axis, keepdims=keepdims)


def count_nonzero(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """How many elements are not zero."""
    return reductions.sum(astype(a, bool, copy=False), axis, keepdims=keepdims)


def _unsort(grad: Value, out: Value, x: Value, axis: int) -> Value:
    key = key_along_axis(x.shape, order_of(x, axis=axis), axis)
    return scatter_add(grad, *key, shape=x.shape)


order_of = primitive("argsort", kernels.argsort, Family.GENERAL)
ordered = primitive("sort", np.sort, Family.GENERAL, (_unsort,))


def argsort(a: ArrayLike, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """The indices that sort `a` along `axis`. Ties always keep their order."""
    a = as_array(a)
    if axis is None or a.ndim == 0:
        a, axis = ravel(a), 0
    return order_of(a, axis=normalize_axis_index(axis, a.ndim))


def sort(a: ArrayLike, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """`a` in ascending order along `axis`. Each gradient goes back where its element came from."""
    a = ravel(a) if axis is None else as_array(a)
    return ordered(a, axis=normalize_axis_index(axis or 0, a.ndim))


def _check_ranks(a: Value, kth: Any, axis: int | None) -> None:
    length = np.size(a, axis)
    if length and not all(-length <= k < length for k in as_shape(kth)):
        raise ValueError(f"kth is {kth}, but there are {length} elements to partition.")


def partition(a: ArrayLike, kth: Any, axis: int | None = -1) -> Value:
    """`a` with its `kth` smallest elements in their sorted places. It sorts the others too."""
    _check_ranks(a, kth, axis)
    return sort(a, axis)


def argpartition(a: ArrayLike, kth: Any, axis: int | None = -1) -> Value:
    """The indices of the elements that `partition` gives."""
    _check_ranks(a, kth, axis)
    return argsort(a, axis)


def quantile(a: ArrayLike, q: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The `q`-th quantiles over `axis`, interpolated linearly. `q` is constant, in [0, 1]."""
    return quantiles(as_real(a, "quantile"), q, axis, keepdims, skips_nan=False)


def quantiles(a: Value, q: Any, axis: Any, keepdims: bool, skips_nan: bool) -> Value:
    """`quantile`, or with `skips_nan`, `nanquantile`."""
    fractions = np.asarray(q, float)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"Quantiles must lie in [0, 1], not at {q}.")
    axes = axes_of(a, axis)
    count, shape = count_of(a, axes), reduced_shape(a, axes, keepdims)
    if count == 0:
        return averaged(a, axis=axes, keepdims=keepdims) + np.zeros(
            fractions.shape + shape, a.dtype
        )
    rows = reshaped(moveaxis(a, axes, range(-len(axes), 0)), shape=(math.prod(shape), count))
    rows = sort(rows)  # NaN sorts last
    last = (
        maximum(summed(~isnan(rows), axis=(1,), keepdims=True) - 1, 0) if skips_nan else count - 1
    )
    places = fractions.reshape(1, -1) * last
    below, above = (take_along_axis(rows, rank(places).astype(int), 1) for rank in (floor, ceil))
    share = (places % 1).astype(a.dtype)
    result = chain(1 - share, below) + chain(share, above)
    spoilt = isnan(below if skips_nan else rows[:, -1:])
    return reshaped(where(spoilt, math.nan, result).T, shape=fractions.shape + shape)


def percentile(a: ArrayLike, q: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    """`quantile`, with `q` in [0, 100]."""
    return quantile(a, np.divide(q, 100), axis, keepdims=keepdims)


def median(a: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """The middle element over `axis`, or the mean of the middle two."""
    return quantile(a, 0.5, axis, keepdims=keepdims)

"""Functions that combine elements along `dim`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.shapes import cut
from tinygrad_ko.torch_ops.arguments import (
    Dims,
    Operand,
    accepting_axis,
    axes_of,
    axis_of,
    floating,
    promoted,
    with_rank_of,
)

__all__ = [
    "all", "amax", "amin", "aminmax", "any", "corrcoef", "count_nonzero", "cumprod", "cumsum",
    "diff", "dist", "log_softmax", "logcumsumexp", "logsumexp", "mean", "nanmean", "nansum",
    "norm", "prod", "renorm", "softmax", "std", "std_mean", "sum", "var", "var_mean",
]  # fmt: skip


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def _as(input: Tensor, dtype: DTypeLike | None) -> Tensor:
    return input if dtype is None else ops.astype(input, dtype, copy=False)


def _reduction(name: str, prepare: Callable[[Value], Value] | None = None) -> Callable[..., Tensor]:
    function = getattr(ops, name)

    def reduce(
        input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
    ) -> Tensor:
        values = _as(input if prepare is None else prepare(input), dtype)
        result = function(values, axes_of(values, dim), keepdims=keepdim)
        is_unsigned = dtype is None and name in ("sum", "prod") and result.dtype.kind == "u"
        return _as(result, np.int64 if is_unsigned else dtype)

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = f"`tk.{name}` over the axes `dim`, which `keepdim` keeps with length 1."
    return accepting_axis(reduce)


amax = _reduction("amax")
amin = _reduction("amin")
count_nonzero = _reduction("count_nonzero")
logsumexp = _reduction("logsumexp", floating)
mean = _reduction("mean")
nanmean = _reduction("nanmean")
nansum = _reduction("nansum")
prod = _reduction("prod")
sum = _reduction("sum")


def _truth(function: Callable[..., Tensor], input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return function(input, () if dim in ((), []) else axes_of(input, dim), keepdims=keepdim)


@accepting_axis
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element over `dim` is zero."""
    return _truth(ops.all, input, dim, keepdim)


@accepting_axis
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element over `dim` is not zero."""
    return _truth(ops.any, input, dim, keepdim)


@accepting_axis
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """`amin` and `amax`."""
    return Extremes(amin(input, dim, keepdim), amax(input, dim, keepdim))


@accepting_axis
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The sum of squared deviations over `dim`, divided by n - `correction`, by default n - 1."""
    return _with_correction(ops.var, input, dim, unbiased, keepdim, correction)


@accepting_axis
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _with_correction(ops.std, input, dim, unbiased, keepdim, correction)


def _with_correction(
    function: Any, input: Tensor, dim: Dims, unbiased: Any, keepdim: bool, correction: Any
) -> Tensor:
    if isinstance(dim, bool):  # var(input, unbiased)
        dim, unbiased = None, dim
    if correction is None:
        correction = unbiased is None or bool(unbiased)
    return function(input, axes_of(input, dim), ddof=correction, keepdims=keepdim)


@accepting_axis
def var_mean(
    input: Tensor, dim: Dims = None, unbiased: Any = None, keepdim: bool = False, **correction: Any
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    centre = mean(input, None if isinstance(dim, bool) else dim, keepdim)
    return var(input, dim, unbiased, keepdim, **correction), centre


@accepting_axis
def std_mean(
    input: Tensor, dim: Dims = None, unbiased: Any = None, keepdim: bool = False, **correction: Any
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    centre = mean(input, None if isinstance(dim, bool) else dim, keepdim)
    return std(input, dim, unbiased, keepdim, **correction), centre


def corrcoef(input: Tensor) -> Tensor:
    """The correlation matrix of the rows."""
    return _as(ops.corrcoef(input), floating(input).dtype)


@accepting_axis
def norm(
    input: Tensor,
    p: float | str | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """(sum of |x| ** p) ** (1 / p) over `dim`, by default over all axes.

    >>> tk.tensor([[3.0, 4.0], [6.0, 8.0]]).norm(dim=1)
    Tensor([ 5., 10.])
    """
    input, axes = floating(_as(input, dtype)), axes_of(input, dim)
    if p == "nuc":
        return ops.linalg.norm(input, p, axes, keepdim)
    order = 2 if p is None or p == "fro" else p
    return ops.linalg.vector_norm(input, axis=axes, keepdims=keepdim, ord=order)  # type: ignore[arg-type]


def dist(input: Tensor, other: Operand, p: float = 2) -> Tensor:
    """The `p`-norm of the difference."""
    return norm(ops.subtract(*promoted(input, other)), p)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`input`, with each slice along `dim` scaled down to a `p`-norm of at most `maxnorm`."""
    others = tuple(axis for axis in range(input.ndim) if axis != axis_of(input, dim))
    norms = ops.linalg.vector_norm(input, axis=others, keepdims=True, ord=p)
    return input * ops.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@accepting_axis
def softmax(input: Tensor, dim: Dims = -1, dtype: DTypeLike | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`, in the shape of `input`.

    >>> tk.tensor([[0.0, 0.0], [0.0, np.log(3)]]).softmax(dim=-1)
    Tensor([[0.5 , 0.5 ],
            [0.25, 0.75]])
    """
    return ops.softmax(floating(_as(input, dtype)), dim)


@accepting_axis
def log_softmax(input: Tensor, dim: Dims = -1, dtype: DTypeLike | None = None) -> Tensor:
    """log(softmax(x)) along `dim`, without the loss of small probabilities."""
    return ops.log_softmax(floating(_as(input, dtype)), dim)


def _running_dtype(input: Tensor, dtype: DTypeLike | None) -> DTypeLike | None:
    """NumPy would give unsigned integers a uint64, which wraps around below zero."""
    return np.int64 if dtype is None and input.dtype.kind == "u" else dtype


@accepting_axis
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums along `dim`."""
    return with_rank_of(input, ops.cumsum(input, dim, _running_dtype(input, dtype)))


@accepting_axis
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along `dim`."""
    return with_rank_of(input, ops.cumprod(input, dim, _running_dtype(input, dtype)))


def doubling_scan(values: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    """The running results of the associative `combine(earlier, later)`, in log2(n) steps."""
    for step in range(math.ceil(math.log2(values.shape[axis] or 1))):
        reach = 2**step
        joined = combine(cut(values, axis, None, -reach), cut(values, axis, reach, None))
        values = ops.concatenate([cut(values, axis, None, reach), joined], axis)
    return values


@accepting_axis
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """log(cumsum(exp(x))) along `dim`, without overflow."""
    values = ops.copy(ops.atleast_1d(floating(input)))
    return with_rank_of(input, doubling_scan(values, axis_of(input, dim), ops.logaddexp))


@accepting_axis
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences of neighbours along `dim`, taken `n` times."""
    parts = [part for part in (prepend, input, append) if part is not None]
    return ops.diff(ops.concatenate(parts, dim), n, dim) if n else input

"""Softmax and its kin. A slice that is all -inf has probability zero everywhere, not NaN."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.types import ArrayLike, Shape, Value
from tinygrad_ko.ops.define import composite, in_single_precision
from tinygrad_ko.ops.elementwise import as_real, chain, chain_either, exp, log, maximum, where
from tinygrad_ko.ops.reductions import axes_of, largest, reduced_shape, summed, with_kept_axes

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _shifted(x: Value, axis: Shape) -> tuple[Value, Value]:
    """`x` less its largest element, so that exp cannot overflow; and that element."""
    if x.size == 0:
        return x, summed(x, axis=axis, keepdims=True) - np.inf
    peak = largest(x, axis=axis, keepdims=True)
    return x - maximum(peak, np.finfo(x.dtype).min), peak


def _total(weights: Value, axis: Shape) -> Value:
    # The largest weight is exp(0), so the bound matters only where all are exp(-inf).
    return maximum(summed(weights, axis=axis, keepdims=True), 1)


def _softmax_rule(grad: Value, out: Value, x: Value, axis: Shape) -> Value:
    weighted = chain_either(grad, out)
    return weighted - chain(summed(weighted, axis=axis, keepdims=True), out)


def _log_softmax_rule(grad: Value, out: Value, x: Value, axis: Shape) -> Value:
    return grad - chain(summed(grad, axis=axis, keepdims=True), exp(out))


def _logsumexp_rule(grad: Value, out: Value, x: Value, axis: Shape, keepdims: bool) -> Value:
    return chain(with_kept_axes(grad, x, axis), softmax_op(x, axis=axis))


def _softmax(x: Value, axis: Shape) -> Value:
    weights = exp(_shifted(x, axis)[0])
    return weights * (1 / _total(weights, axis))


softmax_op: Op = composite(_softmax_rule)(_softmax)


@composite(_log_softmax_rule, name="log_softmax")
def log_softmax_op(x: Value, axis: Shape) -> Value:
    shifted, _ = _shifted(x, axis)
    return shifted - log(_total(exp(shifted), axis))


@composite(_logsumexp_rule, family=Family.REDUCTION, name="logsumexp")
def logsumexp_op(x: Value, axis: Shape, keepdims: bool) -> Value:
    with np.errstate(invalid="ignore"):
        shifted, peak = _shifted(x, axis)
    result = where(peak == np.inf, peak, peak + log(_total(exp(shifted), axis)))
    return result if keepdims else result.reshape(reduced_shape(x, axis, keepdims))


@in_single_precision
def softmax(x: ArrayLike, axis: Any = -1) -> Value:
    """exp(x), scaled to sum to 1 over `axis`.

    >>> tk.softmax(tk.log(tk.array([1.0, 3.0])))
    Tensor([0.25, 0.75])
    """
    x = as_real(x, "softmax")
    return softmax_op(x, axis=axes_of(x, axis))


@in_single_precision
def log_softmax(x: ArrayLike, axis: Any = -1) -> Value:
    """log(softmax(x)), without the loss of small probabilities."""
    x = as_real(x, "log_softmax")
    return log_softmax_op(x, axis=axes_of(x, axis))


@in_single_precision
def logsumexp(x: ArrayLike, axis: Any = None, *, keepdims: bool = False) -> Value:
    """log(sum(exp(x))) over `axis`, without overflow.

    >>> print(f"{tk.logsumexp(tk.array([1000.0, 1000.0])):.3f}")
    1000.693
    """
    x = as_real(x, "logsumexp")
    return logsumexp_op(x, axis=axes_of(x, axis), keepdims=bool(keepdims))

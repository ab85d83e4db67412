"""`scipy.special`, differentiated. SciPy computes the values, and is imported on first use."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko.core.dtypes import NUMBER_TYPES
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.define import call_scipy, composite, elementwise
from tinygrad_ko.ops.elementwise import (
    as_real,
    chain,
    exp,
    log,
    minimum,
    sigmoid,
    sign,
    slope_rule,
    where,
)
from tinygrad_ko.ops.functions import erf, expit, expm1, isnan, log1p, logaddexp, sinc
from tinygrad_ko.ops.softmax import log_softmax, logsumexp, softmax

__all__ = [
    "beta", "betaln", "dawsn", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv",
    "exp1", "expi", "expit", "expm1", "gamma", "gammaln", "i0", "i0e", "i1", "i1e", "j0", "j1",
    "kl_div", "log1p", "log_expit", "log_ndtr", "log_softmax", "logit", "logsumexp", "multigammaln",
    "ndtr", "ndtri", "polygamma", "psi", "rel_entr", "sinc", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

_ROOT_PI, _ROOT_TWO_PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)


def _kernel(name: str) -> Callable[..., Any]:
    """SciPy's function of real numbers. Floats keep their dtype, and all else gives float64."""

    def kernel(*xs: Any, order: int | None = None) -> Any:
        dtype = np.result_type(*[as_real(x, name) if hasattr(x, "dtype") else x for x in xs], 1.0)
        inputs = xs if order is None else (order, *xs)
        return call_scipy("special", name, *inputs).astype(dtype, copy=False)[()]

    return kernel


def _op(name: str, *slopes: Callable[..., Value]) -> Op:
    """SciPy's function `name`, with a `slope(out, *inputs)` for each input."""
    return elementwise(_kernel(name), *map(slope_rule, slopes), name=name)


gamma = _op("gamma", lambda out, x: out * digamma(x))
gammaln = _op("gammaln", lambda out, x: digamma(x))
digamma: Op = _op("digamma", lambda out, x: _polygamma(x, order=1))
_polygamma: Op = _op("polygamma", lambda out, x, order: _polygamma(x, order=order + 1))
psi = digamma


def polygamma(n: int, x: Value) -> Value:
    """The `n`-th derivative of `digamma`."""
    if (n := operator.index(n)) < 0:
        raise ValueError(f"polygamma cannot be of the negative order {n}.")
    return _polygamma(x, order=n) if n else digamma(x)


def multigammaln(a: Value, d: int) -> Value:
    """The logarithm of the gamma function of dimension `d`."""
    a = as_real(a, "multigammaln")
    terms = gammaln(a[..., None] - np.arange(d, dtype=a.dtype) / 2)
    return terms.sum(-1) + d * (d - 1) / 4 * math.log(math.pi)


def _log_beta_slope(own: Value, other: Value) -> Value:
    return digamma(own) - digamma(own + other)


betaln = _op(
    "betaln", lambda out, a, b: _log_beta_slope(a, b), lambda out, a, b: _log_beta_slope(b, a)
)
beta = _op(
    "beta",
    lambda out, a, b: out * _log_beta_slope(a, b),
    lambda out, a, b: out * _log_beta_slope(b, a),
)


def _erfcx_slope(out: Value, x: Value) -> Value:
    """Far out, 2 x erfcx(x) - 2 / sqrt(pi) cancels, and Laplace's continued fraction is exact."""
    far = x > 4
    tail, y = 0, where(far, x, 4)
    for k in range(24, 0, -1):
        tail = k / 2 / (y + tail)
    return where(far, -2 * out * tail, 2 * x * out - 2 / _ROOT_PI)


def _log_ndtr_slope(out: Value, x: Value) -> Value:
    """The density over the distribution function, both of which underflow on the left."""
    left = 2 / _ROOT_TWO_PI / erfcx(minimum(x, 1) * -math.sqrt(0.5))
    return where(x < 0, left, exp(-0.5 * x * x - out) / _ROOT_TWO_PI)


erfc = _op("erfc", lambda out, x: -2 / _ROOT_PI * exp(-(x * x)))
erfcx: Op = _op("erfcx", _erfcx_slope)
erfinv = _op("erfinv", lambda out, x: _ROOT_PI / 2 * exp(out * out))
erfcinv = _op("erfcinv", lambda out, x: -_ROOT_PI / 2 * exp(out * out))
dawsn = _op("dawsn", lambda out, x: 1 - 2 * x * out)
exp1 = _op("exp1", lambda out, x: -exp(-x) / x)
expi = _op("expi", lambda out, x: exp(x) / x)
ndtr = _op("ndtr", lambda out, x: exp(-0.5 * x * x) / _ROOT_TWO_PI)
log_ndtr = _op("log_ndtr", _log_ndtr_slope)
ndtri = _op("ndtri", lambda out, x: _ROOT_TWO_PI * exp(0.5 * out * out))


def _bessel(name: str, quick: tuple[str, str], slope: Callable[..., Value]) -> Op:
    """A function of whole `order`. `quick` names SciPy's own for the orders 0 and 1."""
    general, special = _kernel(name), [*map(_kernel, quick)]

    def kernel(x: Any, order: int) -> Any:
        if order in (0, 1):
            return special[order](x)
        tiny = np.finfo(np.float64).tiny ** 0.5  # below it the value is 0, but SciPy may give NaN
        return general(x * (np.abs(x) >= np.float64(tiny)), order=order)

    return elementwise(kernel, slope_rule(slope), name=name)


def _mean_of_neighbours(op: Op, x: Value, order: int, sign_of_next: int = 1) -> Value:
    after = sign_of_next * op(x, order=order + 1)
    return (op(x, order=order - 1) + after) / 2 if order else after


_iv: Op = _bessel("iv", ("i0", "i1"), lambda out, x, order: _mean_of_neighbours(_iv, x, order))
_ive: Op = _bessel(
    "ive", ("i0e", "i1e"), lambda out, x, order: _mean_of_neighbours(_ive, x, order) - sign(x) * out
)
_jv: Op = _bessel("jv", ("j0", "j1"), lambda out, x, order: _mean_of_neighbours(_jv, x, order, -1))


def i0(x: Value) -> Value:
    """The modified Bessel function of the first kind, of order 0."""
    return _iv(x, order=0)


def i1(x: Value) -> Value:
    """The modified Bessel function of the first kind, of order 1."""
    return _iv(x, order=1)


def i0e(x: Value) -> Value:
    """`exp(-abs(x)) * i0(x)`, which does not overflow."""
    return _ive(x, order=0)


def i1e(x: Value) -> Value:
    """`exp(-abs(x)) * i1(x)`, which does not overflow."""
    return _ive(x, order=1)


def j0(x: Value) -> Value:
    """The Bessel function of the first kind, of order 0."""
    return _jv(x, order=0)


def j1(x: Value) -> Value:
    """The Bessel function of the first kind, of order 1."""
    return _jv(x, order=1)


# The rest is written from other ops, so it needs no SciPy, and `jit` fuses it.


def _formula(*slopes: Callable[..., Value]) -> Callable[[Callable[..., Value]], Op]:
    def define(formula: Callable[..., Value]) -> Op:
        def body(*xs: Value) -> Value:
            name = formula.__name__
            with np.errstate(all="ignore"):
                return formula(*[x if type(x) in NUMBER_TYPES else as_real(x, name) for x in xs])

        body.__doc__ = formula.__doc__
        rules = map(slope_rule, slopes)
        return composite(*rules, family=Family.ELEMENTWISE, name=formula.__name__)(body)

    return define


def _like(number: Value, other: Value) -> Value:
    """Keeps a Python number from becoming float64 in a function of its own."""
    return other.dtype.type(number) if type(number) in NUMBER_TYPES else number


def _times(x: Value, function: Op, y: Value) -> Value:
    y = _like(y, x) if hasattr(x, "dtype") else y
    return where(isnan(y), math.nan, chain(x, function(y)))


def _slope_in_factor(x: Value, logarithm: Value) -> Value:
    """Where only the convention 0 * log(0) = 0 defines the product, it has the slope 0."""
    return where((x == 0) & ~(logarithm > -math.inf), 0, logarithm)


@_formula(
    lambda out, x, y: _slope_in_factor(x, log(_like(y, out))),
    lambda out, x, y: chain(x, 1 / _like(y, out)),
)
def xlogy(x: Value, y: Value) -> Value:
    """x * log(y), and 0 where x is."""
    return _times(x, log, y)


@_formula(
    lambda out, x, y: _slope_in_factor(x, log1p(_like(y, out))),
    lambda out, x, y: chain(x, 1 / (1 + _like(y, out))),
)
def xlog1py(x: Value, y: Value) -> Value:
    """x * log(1 + y), and 0 where x is."""
    return _times(x, log1p, y)


@_formula(lambda out, x: -1 - log(x))
def entr(x: Value) -> Value:
    """-x * log(x): 0 at 0, and -inf below."""
    return where(x < 0, -math.inf, -xlogy(x, x))


@_formula(lambda out, p: 1 / (p * (1 - p)))
def logit(p: Value) -> Value:
    """log(p / (1 - p)), the inverse of `expit`."""
    return where(p < 0.25, log(p / (1 - p)), log1p((2 * p - 1) / (1 - p)))


@_formula(lambda out, x: sigmoid(-x))
def log_expit(x: Value) -> Value:
    """log(expit(x)), without the loss of small probabilities."""
    return -logaddexp(0, -x)


@_formula(
    lambda out, x, y: log(x / _like(y, out)) + 1, lambda out, x, y: chain(-x, 1 / _like(y, out))
)
def rel_entr(x: Value, y: Value) -> Value:
    """x * log(x / y): 0 where x is, and inf outside the domain."""
    inside = where(isnan(y), math.nan, chain(x, log(np.divide(x, y))))
    return where((x < 0) | (y < 0), math.inf, inside)


@_formula(
    lambda out, x, y: log(x / _like(y, out)), lambda out, x, y: 1 - chain(x, 1 / _like(y, out))
)
def kl_div(x: Value, y: Value) -> Value:
    """`rel_entr(x, y) - x + y`, which is never negative."""
    return rel_entr(x, y) - x + y

"""Kullback-Leibler divergences in closed form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import tinygrad_ko as tk
from nn.distributions.base import Distribution, Independent
from nn.distributions.continuous import LOG_ROOT_TWO_PI, Exponential, Laplace, Normal, Uniform
from nn.distributions.discrete import Bernoulli, Categorical, Poisson, expectation
from nn.distributions.gamma_family import Beta, Dirichlet, Gamma, log_multivariate_beta
from nn.distributions.multivariate import MultivariateNormal
from tinygrad_ko import Tensor, Value

Formula = TypeVar("Formula", bound=Callable[[Any, Any], Value])

_formulas: dict[tuple[type, type], Callable[[Any, Any], Value]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Formula], Formula]:
    """A decorator that has `kl_divergence` use a function for these two kinds of distribution."""

    def register(formula: Formula) -> Formula:
        _formulas[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over draws from `p`, for each of the batch."""
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence got the event shapes {p.event_shape} and {q.event_shape}.")
    for kinds in itertools.product(type(p).__mro__, type(q).__mro__):
        if kinds in _formulas:
            with np.errstate(invalid="ignore", divide="ignore"):
                return tk.as_tensor(_formulas[kinds](p, q))
    raise NotImplementedError(
        f"kl_divergence has no formula for {type(p).__name__} and {type(q).__name__}. Average "
        "p.log_prob(x) - q.log_prob(x) over draws from p, or give one with @register_kl."
    )


@register_kl(Normal, Normal)
def _(p: Normal, q: Normal) -> Value:
    ratio = p.scale / q.scale
    return (ratio**2 - 1 + ((p.loc - q.loc) / q.scale) ** 2) / 2 - tk.log(ratio)


def _to_normal(p: Distribution, q: Normal) -> Value:
    """The logarithm of a normal density is a parabola, so only two moments of `p` matter."""
    squares = (p.variance + (p.mean - q.loc) ** 2) / q.variance
    return squares / 2 + tk.log(q.scale) + LOG_ROOT_TWO_PI - p.entropy()


for _kind in (Uniform, Laplace, Exponential, Gamma, Beta):
    register_kl(_kind, Normal)(_to_normal)


@register_kl(Laplace, Laplace)
def _(p: Laplace, q: Laplace) -> Value:
    ratio, gap = p.scale / q.scale, abs(p.loc - q.loc)
    return ratio * tk.exp(-gap / p.scale) + gap / q.scale - 1 - tk.log(ratio)


@register_kl(Normal, Laplace)
def _(p: Normal, q: Laplace) -> Value:
    z = (p.loc - q.loc) / p.scale
    distance = math.sqrt(2 / math.pi) * tk.exp(-z * z / 2) + z * tk.erf(z / math.sqrt(2))
    return distance * p.scale / q.scale + tk.log(2 * q.scale) - p.entropy()


@register_kl(Uniform, Uniform)
def _(p: Uniform, q: Uniform) -> Value:
    return tk.where((q.low <= p.low) & (p.high <= q.high), q.entropy() - p.entropy(), math.inf)


@register_kl(Exponential, Exponential)
def _(p: Exponential, q: Exponential) -> Value:
    ratio = q.rate / p.rate
    return ratio - 1 - tk.log(ratio)


@register_kl(Gamma, Gamma)
def _(p: Gamma, q: Gamma) -> Value:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    shapes = (a - b) * tk.special.digamma(a) - tk.special.gammaln(a) + tk.special.gammaln(b)
    return shapes + a * (ratio - 1) - b * tk.log(ratio)


@register_kl(Dirichlet, Dirichlet)
def _(p: Dirichlet, q: Dirichlet) -> Value:
    a, b = p.concentration, q.concentration
    normalizers = log_multivariate_beta(b) - log_multivariate_beta(a)
    return normalizers + ((a - b) * p.mean_logarithms()).sum(axis=-1)


@register_kl(Beta, Beta)
def _(p: Beta, q: Beta) -> Value:
    return kl_divergence(p.dirichlet, q.dirichlet)


@register_kl(Bernoulli, Bernoulli)
def _(p: Bernoulli, q: Bernoulli) -> Value:
    finite = -p.entropy() - q.expected_log_prob(p.probs)
    if "probs" not in q._parameters:
        return finite
    return tk.where(((q.probs == 0) | (q.probs == 1)) & (p.probs != q.probs), math.inf, finite)


@register_kl(Categorical, Categorical)
def _(p: Categorical, q: Categorical) -> Value:
    gaps = p.logits - q.logits
    if "probs" in q._parameters:  # its logits were kept finite
        gaps = tk.where(q.probs == 0, math.inf, gaps)
    return expectation(p.probs, gaps)


@register_kl(Poisson, Poisson)
def _(p: Poisson, q: Poisson) -> Value:
    return tk.special.rel_entr(p.rate, q.rate) - p.rate + q.rate


@register_kl(MultivariateNormal, MultivariateNormal)
def _(p: MultivariateNormal, q: MultivariateNormal) -> Value:
    trace = tk.sum(tk.linalg.solve_triangular(q.factor, p.factor, lower=True) ** 2, (-2, -1))
    squares = trace + q.squared_distance(p.loc) - p.event_shape[0]
    return squares / 2 + q.half_log_det() - p.half_log_det()


@register_kl(Independent, Independent)
def _(p: Independent, q: Independent) -> Value:
    return p.sum_over_events(kl_divergence(p.base_dist, q.base_dist))

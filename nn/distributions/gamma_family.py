"""The gamma distribution, and those whose draws are made of its draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.distributions.base import (
    NONNEGATIVE,
    POSITIVE,
    REAL,
    UNIT_INTERVAL,
    Constraint,
    Distribution,
    as_floats,
    broadcast_floats,
    open_uniform,
)
from tinygrad_ko import Array, ArrayLike, Shape, Tensor, Value

_DOUBLE = np.dtype(np.float64)


@tk.custom_op
def gamma_quantile(concentration: Array, probability: Array) -> Array:
    from scipy.special import gammaincinv

    return np.asarray(gammaincinv(concentration, probability))


@tk.custom_op
def derivative_of_a_gamma_draw(concentration: Array, probability: Array) -> Array:
    """It has no closed form, but the quantile is smooth enough for nine digits by differences."""
    step = concentration * 1e-5
    after, before = (gamma_quantile(concentration + h, probability) for h in (step, -step))
    return np.asarray((after - before) / (2 * step))


@gamma_quantile.vjp
def _(grad: Value, out: Value, concentration: Value, probability: Value) -> tuple[Value, None]:
    return grad * derivative_of_a_gamma_draw(concentration, probability), None


@derivative_of_a_gamma_draw.vjp
def _(*values: Value) -> Value:
    raise NotImplementedError("A draw that is made of gamma draws has no second derivative.")


def _log_gamma_draws(concentration: Tensor, shape: Shape) -> Tensor:
    """Logarithms of draws of rate 1, in float64. The draws themselves may underflow."""
    wide = tk.broadcast_to(concentration.astype(_DOUBLE), shape)
    larger: Tensor = gamma_quantile(wide + 1, open_uniform(shape, _DOUBLE))
    return tk.log(larger) + tk.log(open_uniform(shape, _DOUBLE)) / tk.as_tensor(wide)


def _above_zero(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return tk.maximum(x.astype(dtype, copy=False), float(np.finfo(dtype).tiny))


def _shares(concentration: Tensor, shape: Shape) -> Tensor:
    """Dirichlet draws, kept off 0 and 1, where the density may be infinite."""
    dtype = concentration.dtype
    shares = _above_zero(tk.softmax(_log_gamma_draws(concentration, shape)), dtype)
    return tk.minimum(shares, 1 - float(np.finfo(dtype).epsneg))


def log_multivariate_beta(concentration: Tensor) -> Tensor:
    gammaln = tk.special.gammaln
    return gammaln(concentration).sum(axis=-1) - gammaln(concentration.sum(axis=-1))


class Gamma(Distribution):
    """The density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    has_rsample, support = True, NONNEGATIVE

    def __init__(
        self, concentration: ArrayLike, rate: ArrayLike, validate_args: bool | None = None
    ) -> None:
        concentration, rate = broadcast_floats(concentration, rate)
        super().__init__(rate.shape, (), validate_args)
        self.concentration = self._parameter("concentration", concentration, POSITIVE)
        self.rate = self._parameter("rate", rate, POSITIVE)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return tk.maximum((self.concentration - 1) / self.rate, 0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = tk.exp(_log_gamma_draws(self.concentration, self._extended_shape(sample_shape)))
        return _above_zero(draws / self.rate, self.rate.dtype)

    def log_prob(self, value: ArrayLike) -> Tensor:
        x, a, rate = self._observed(value), self.concentration, self.rate
        return tk.special.xlogy(a - 1, x) + a * tk.log(rate) - rate * x - tk.special.gammaln(a)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - tk.log(self.rate) + tk.special.gammaln(a) + (1 - a) * tk.special.digamma(a)


class Dirichlet(Distribution):
    """Shares that sum to 1 along the last axis, with means in proportion to `concentration`."""

    has_rsample = True
    support = Constraint(
        "shares from 0 up that sum to 1",
        lambda x: (x >= 0).all(axis=-1) & (abs(x.sum(axis=-1) - 1) < 1e-5),
    )

    def __init__(self, concentration: ArrayLike, validate_args: bool | None = None) -> None:
        (concentration,) = as_floats(concentration)
        if concentration.ndim == 0:
            raise ValueError("Dirichlet needs a last axis, with a concentration for each share.")
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)
        self.concentration = self._parameter("concentration", concentration, POSITIVE, 1)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(axis=-1, keepdims=True)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return mean * (1 - mean) / (self.concentration.sum(axis=-1, keepdims=True) + 1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _shares(self.concentration, self._extended_shape(sample_shape))

    def log_prob(self, value: ArrayLike) -> Tensor:
        powers = tk.special.xlogy(self.concentration - 1, self._observed(value))
        return powers.sum(axis=-1) - log_multivariate_beta(self.concentration)

    def mean_logarithms(self) -> Tensor:
        """The mean of the logarithm of each share."""
        a = self.concentration
        return tk.special.digamma(a) - tk.special.digamma(a.sum(axis=-1, keepdims=True))

    def entropy(self) -> Tensor:
        a = self.concentration
        return log_multivariate_beta(a) - ((a - 1) * self.mean_logarithms()).sum(axis=-1)


class Beta(Distribution):
    """A density like `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    has_rsample, support = True, UNIT_INTERVAL

    def __init__(
        self,
        concentration1: ArrayLike,
        concentration0: ArrayLike,
        validate_args: bool | None = None,
    ) -> None:
        a, b = broadcast_floats(concentration1, concentration0)
        super().__init__(a.shape, (), validate_args)
        self.concentration1 = self._parameter("concentration1", a, POSITIVE)
        self.concentration0 = self._parameter("concentration0", b, POSITIVE)
        #: The distribution of the pair (x, 1 - x).
        self.dirichlet = Dirichlet(tk.stack([a, b], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.dirichlet.mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self.dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: ArrayLike) -> Tensor:
        x, a, b = self._observed(value), self.concentration1, self.concentration0
        return tk.special.xlogy(a - 1, x) + tk.special.xlog1py(b - 1, -x) - tk.special.betaln(a, b)

    def entropy(self) -> Tensor:
        return self.dirichlet.entropy()


class StudentT(Distribution):
    """Student's t with `df` degrees of freedom, scaled by `scale` and shifted by `loc`."""

    has_rsample = True

    def __init__(
        self,
        df: ArrayLike,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        df, loc, scale = broadcast_floats(df, loc, scale)
        super().__init__(df.shape, (), validate_args)
        self.df = self._parameter("df", df, POSITIVE)
        self.loc = self._parameter("loc", loc, REAL)
        self.scale = self._parameter("scale", scale, POSITIVE)

    @property
    def mean(self) -> Tensor:
        return tk.as_tensor(tk.where(self.df > 1, self.loc, math.nan))

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        df = self.df
        finite = self.scale**2 * df / tk.where(df > 2, df - 2, 1)
        return tk.as_tensor(tk.where(df > 1, tk.where(df > 2, finite, math.inf), math.nan))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, half = self._extended_shape(sample_shape), self.df / 2
        stretch = tk.exp(-0.5 * _log_gamma_draws(half, shape)) * tk.sqrt(half)
        noise = tk.random.standard_normal(shape, _DOUBLE) * stretch
        return self.loc + self.scale * noise.astype(self.loc.dtype, copy=False)

    def _log_normalizer(self) -> Tensor:
        return tk.log(self.scale) + tk.log(self.df) / 2 + tk.special.betaln(self.df / 2, 0.5)

    def log_prob(self, value: ArrayLike) -> Tensor:
        z = (self._observed(value) - self.loc) / self.scale
        return -(self.df + 1) / 2 * tk.log1p(z * z / self.df) - self._log_normalizer()

    def entropy(self) -> Tensor:
        half = self.df.astype(_DOUBLE) / 2  # the digammas nearly cancel for a large `df`
        gap = (half + 0.5) * (tk.special.digamma(half + 0.5) - tk.special.digamma(half))
        return self._log_normalizer() + gap.astype(self.df.dtype, copy=False)

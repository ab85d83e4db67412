"""Distributions of one real number, whose draws are a shifted and scaled standard draw."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tinygrad_ko as tk
from nn.distributions.base import (
    NONNEGATIVE,
    POSITIVE,
    REAL,
    Constraint,
    Distribution,
    as_floats,
    broadcast_floats,
    open_uniform,
)
from tinygrad_ko import ArrayLike, Tensor

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class _LocationScale(Distribution):
    has_rsample = True

    def __init__(self, loc: ArrayLike, scale: ArrayLike, validate_args: bool | None = None) -> None:
        loc, scale = broadcast_floats(loc, scale)
        super().__init__(loc.shape, (), validate_args)
        self.loc = self._parameter("loc", loc, REAL)
        self.scale = self._parameter("scale", scale, POSITIVE)

    def _standardized(self, value: ArrayLike) -> Tensor:
        return (self._observed(value) - self.loc) / self.scale

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc


class Normal(_LocationScale):
    """The Gaussian with the mean `loc` and the standard deviation `scale`."""

    @property
    def variance(self) -> Tensor:
        return self.scale**2

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = tk.random.standard_normal(self._extended_shape(sample_shape), self.loc.dtype)
        return self.loc + noise * self.scale

    def log_prob(self, value: ArrayLike) -> Tensor:
        return -0.5 * self._standardized(value) ** 2 - tk.log(self.scale) - LOG_ROOT_TWO_PI

    def cdf(self, value: ArrayLike) -> Tensor:
        return tk.special.ndtr(self._standardized(value))

    def icdf(self, value: ArrayLike) -> Tensor:
        return self.loc + self.scale * tk.special.ndtri(as_floats(value, self.loc)[0])

    def entropy(self) -> Tensor:
        return tk.log(self.scale) + (0.5 + LOG_ROOT_TWO_PI)


class Laplace(_LocationScale):
    """The density `exp(-abs(x - loc) / scale) / (2 * scale)`."""

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.loc.dtype))

    def log_prob(self, value: ArrayLike) -> Tensor:
        return -abs(self._standardized(value)) - tk.log(2 * self.scale)

    def cdf(self, value: ArrayLike) -> Tensor:
        z = self._standardized(value)
        tail = 0.5 * tk.exp(tk.where(z < 0, z, -z))
        return tk.as_tensor(tk.where(z < 0, tail, 1 - tail))

    def icdf(self, value: ArrayLike) -> Tensor:
        p = as_floats(value, self.loc)[0]
        depth = tk.log(2 * tk.where(p < 0.5, p, 1 - p))
        return self.loc + self.scale * tk.as_tensor(tk.where(p < 0.5, depth, -depth))

    def entropy(self) -> Tensor:
        return 1 + tk.log(2 * self.scale)


class Uniform(Distribution):
    """The same density everywhere in [low, high)."""

    has_rsample = True

    def __init__(self, low: ArrayLike, high: ArrayLike, validate_args: bool | None = None) -> None:
        start, end = broadcast_floats(low, high)
        super().__init__(start.shape, (), validate_args)
        self.low = self._parameter("low", start, REAL)
        self.high = self._parameter("high", end, Constraint("above low", lambda x: x > start))

    @property
    def support(self) -> Constraint:  # type: ignore[override]
        return Constraint("between low and high", lambda x: (x >= self.low) & (x <= self.high))

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self.icdf(tk.random.random(self._extended_shape(sample_shape), self.low.dtype))
        # Rounding can give `high` itself, whose density is 0.
        return tk.as_tensor(tk.where(draws < self.high, draws, self.low))

    def log_prob(self, value: ArrayLike) -> Tensor:
        x = self._observed(value)
        return tk.as_tensor(tk.where((x >= self.low) & (x < self.high), -self.entropy(), -math.inf))

    def cdf(self, value: ArrayLike) -> Tensor:
        return ((self._observed(value) - self.low) / (self.high - self.low)).clip(0, 1)

    def icdf(self, value: ArrayLike) -> Tensor:
        return self.low + (self.high - self.low) * as_floats(value, self.low)[0]

    def entropy(self) -> Tensor:
        return tk.log(self.high - self.low)


class Exponential(Distribution):
    """The density `rate * exp(-rate * x)`."""

    has_rsample, support = True, NONNEGATIVE

    def __init__(self, rate: ArrayLike, validate_args: bool | None = None) -> None:
        (rate,) = as_floats(rate)
        super().__init__(rate.shape, (), validate_args)
        self.rate = self._parameter("rate", rate, POSITIVE)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return tk.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate**-2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.rate.dtype))

    def log_prob(self, value: ArrayLike) -> Tensor:
        return tk.log(self.rate) - self.rate * self._observed(value)

    def cdf(self, value: ArrayLike) -> Tensor:
        return -tk.expm1(-self.rate * self._observed(value))

    def icdf(self, value: ArrayLike) -> Tensor:
        return -tk.log1p(-as_floats(value, self.rate)[0]) / self.rate

    def entropy(self) -> Tensor:
        return 1 - tk.log(self.rate)

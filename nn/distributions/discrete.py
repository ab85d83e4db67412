"""Distributions of whole numbers. Their draws have no gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import tinygrad_ko as tk
from nn.distributions.base import (
    NONNEGATIVE,
    REAL,
    UNIT_INTERVAL,
    Constraint,
    Distribution,
    as_floats,
)
from nn.functional import logsigmoid
from tinygrad_ko import Array, ArrayLike, Tensor


def _given(kind: str, probs: ArrayLike | None, logits: ArrayLike | None) -> Tensor:
    values = [value for value in (probs, logits) if value is not None]
    if len(values) != 1:
        raise ValueError(f"{kind} takes either probs or logits.")
    return as_floats(*values)[0]


def _off_the_ends(probs: Tensor) -> Tensor:
    """As in PyTorch, so that a probability that was rounded to 0 or 1 has a finite logit."""
    eps = float(np.finfo(probs.dtype).eps)
    return probs.clip(eps, 1 - eps)


def expectation(probs: Tensor, terms: Tensor) -> Tensor:
    """The mean along the last axis. An impossible term may be infinite, and has no gradient."""
    return (probs * tk.as_tensor(tk.where(probs > 0, terms, 0))).sum(axis=-1)


class Bernoulli(Distribution):
    """1.0 with the probability `probs`, or `sigmoid(logits)`, and else 0.0."""

    support = Constraint("0 or 1", lambda x: (x == 0) | (x == 1))

    def __init__(
        self,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = _given("Bernoulli", probs, logits)
        super().__init__(given.shape, (), validate_args)
        if probs is None:
            self.logits, self.probs = self._parameter("logits", given, REAL), tk.sigmoid(given)
        else:
            self.probs = self._parameter("probs", given, UNIT_INTERVAL)
            self.logits = tk.special.logit(_off_the_ends(given))

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        ones = (self.probs > 0.5).astype(self.probs.dtype)
        return tk.as_tensor(tk.where(self.probs == 0.5, math.nan, ones))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = tk.random.random(self._extended_shape(sample_shape), self.probs.dtype)
        return (draws < self.probs).astype(self.probs.dtype)

    def expected_log_prob(self, mean: Tensor) -> Tensor:
        """The mean of `log_prob` over values that have this `mean`."""
        ones, zeros = logsigmoid(self.logits), logsigmoid(-self.logits)
        with np.errstate(invalid="ignore"):
            return tk.as_tensor(tk.chain(mean, ones) + tk.chain(1 - mean, zeros))

    def log_prob(self, value: ArrayLike) -> Tensor:
        return self.expected_log_prob(self._observed(value))

    def entropy(self) -> Tensor:
        return -self.expected_log_prob(self.probs)


class Categorical(Distribution):
    """An index into the last axis, in proportion to `probs` or to `exp(logits)`."""

    def __init__(
        self,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = _given("Categorical", probs, logits)
        if given.ndim == 0:
            raise ValueError("Categorical needs a last axis, with an element for each category.")
        super().__init__(given.shape[:-1], (), validate_args)
        if probs is None:
            usable = Constraint(
                "numbers with a finite maximum", lambda x: tk.isfinite(tk.max(x, -1))
            )
            self.logits = tk.as_tensor(tk.log_softmax(self._parameter("logits", given, usable, 1)))
            self.probs = tk.exp(self.logits)
        else:
            self._parameter("probs", given, NONNEGATIVE, 1)
            totals = given.sum(axis=-1, keepdims=True)
            usable = Constraint("positive and finite", lambda x: (x > 0) & (x < math.inf))
            self._require("the sum of probs", totals, usable)
            self.probs = given / totals
            self.logits = tk.log(_off_the_ends(self.probs))

    @property
    def support(self) -> Constraint:  # type: ignore[override]
        count = self.probs.shape[-1]
        return Constraint(
            f"a whole number from 0 to {count - 1}", lambda x: (x >= 0) & (x < count) & (x % 1 == 0)
        )

    @property
    def mode(self) -> Tensor:
        return tk.as_tensor(tk.argmax(self.probs, -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = tk.multinomial(self.probs.detach(), math.prod(sample_shape), replacement=True)
        return tk.as_tensor(tk.moveaxis(draws, -1, 0)).reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: ArrayLike) -> Tensor:
        indices = self._observed(value, np.dtype(np.int64)).astype(np.int64, copy=False)
        rows = np.indices(self._batch_shape, sparse=True)
        return tk.gather(self.logits, *rows, indices)

    def entropy(self) -> Tensor:
        return -expectation(self.probs, self.logits)


@tk.custom_op
def poisson_draws(rate: Array, seed: Array) -> Array:
    """The work depends on the rate, so NumPy draws, with a seed from our stream."""
    return np.asarray(np.random.default_rng(int(seed)).poisson(rate), rate.dtype)


class Poisson(Distribution):
    """The number of events, as a float, where `rate` of them are expected."""

    support = Constraint("a whole number from 0 up", lambda x: (x >= 0) & (x % 1 == 0))

    def __init__(self, rate: ArrayLike, validate_args: bool | None = None) -> None:
        (rate,) = as_floats(rate)
        super().__init__(rate.shape, (), validate_args)
        self.rate = self._parameter("rate", rate, NONNEGATIVE)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return tk.floor(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rates = tk.broadcast_to(self.rate.detach(), self._extended_shape(sample_shape))
        return tk.as_tensor(poisson_draws(rates, tk.randint(2**62)))

    def log_prob(self, value: ArrayLike) -> Tensor:
        x = self._observed(value)
        # At large counts the terms nearly cancel, which float32 cannot follow.
        count, rate = x.astype(np.float64), self.rate.astype(np.float64)
        wide = tk.special.xlogy(count, rate) - rate - tk.special.gammaln(count + 1)
        return wide.astype(np.result_type(x.dtype, self.rate.dtype), copy=False)

    def entropy(self) -> Tensor:
        """It has no closed form: a sum over the counts up to a rate of 50, and a series beyond."""
        rate = self.rate.astype(np.float64)
        small, large = tk.minimum(rate, 50.5)[..., None], tk.maximum(rate, 49.5)
        counts = np.arange(128.0)
        logs = tk.special.xlogy(counts, small) - small - tk.special.gammaln(counts + 1)
        by_sum = -expectation(tk.exp(logs), logs)
        corrections = tk.polyval([-863 / 2520, -9 / 80, -19 / 360, -1 / 24, -1 / 12, 0], 1 / large)
        by_series = tk.log(2 * math.pi * math.e * large) / 2 + corrections
        return tk.as_tensor(tk.where(rate < 50, by_sum, by_series)).astype(self.rate.dtype)

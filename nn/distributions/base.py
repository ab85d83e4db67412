"""What all distributions share: shapes, and checks of their parameters and of values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import ArrayLike, Shape, Tensor


class Constraint(NamedTuple):
    """A set of numbers. `check` tells for each element, or each event, whether it is in there."""

    description: str
    check: Callable[[Tensor], Tensor]


REAL = Constraint("a number", lambda x: x == x)
POSITIVE = Constraint("positive", lambda x: x > 0)
NONNEGATIVE = Constraint("at least 0", lambda x: x >= 0)
UNIT_INTERVAL = Constraint("between 0 and 1", lambda x: (x >= 0) & (x <= 1))


def as_floats(*values: ArrayLike) -> list[Tensor]:
    """Tensors of one dtype: that of the arrays of floats among `values`, or else float32."""
    dtypes = [
        getattr(value, "dtype", None) for value in values if not isinstance(value, np.generic)
    ]
    floats = [dtype for dtype in dtypes if dtype is not None and dtype.kind == "f"]
    dtype = np.result_type(*floats) if floats else np.float32
    return [tk.as_tensor(value).astype(dtype, copy=False) for value in values]


def broadcast_floats(*values: ArrayLike) -> list[Tensor]:
    return list(tk.broadcast_arrays(*as_floats(*values)))


def open_uniform(shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    """Uniform draws that are neither 0 nor 1, so that quantiles and logarithms are finite."""
    return tk.maximum(tk.random.random(shape, dtype), float(np.finfo(dtype).eps) / 4)


class Distribution:
    """A batch of distributions. A sample has the shape `sample_shape + batch_shape + event_shape`.

    Unless `validate_args` is False, a parameter or a value out of range is a ValueError, also
    under `tk.jit`.
    """

    #: Whether gradients flow from `rsample` to the parameters.
    has_rsample = False
    support = REAL
    _validate_args = True

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self._batch_shape, self._event_shape = tuple(batch_shape), tuple(event_shape)
        self._parameters: dict[str, tuple[Tensor, int]] = {}
        if validate_args is not None:
            self._validate_args = validate_args

    @property
    def batch_shape(self) -> Shape:
        """The shape of the independent distributions that this one holds."""
        tk.depend_on(*self._batch_shape)
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw from one of them."""
        tk.depend_on(*self._event_shape)
        return self._event_shape

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on or off for all distributions that do not say."""
        Distribution._validate_args = value

    def _parameter(self, name: str, value: Tensor, constraint: Constraint, rank: int = 0) -> Tensor:
        """Check and note an argument of the constructor, which has `rank` axes after the batch."""
        self._require(name, value, constraint)
        self._parameters[name] = value, rank
        return value

    def _require(self, name: str, value: Tensor, constraint: Constraint) -> None:
        if self._validate_args:
            value, kind = value.detach(), type(self).__name__
            holds = constraint.check(value)
            holds = holds.reshape(holds.shape + (1,) * (value.ndim - holds.ndim))
            message = f"{kind}: {name} must be {constraint.description}, but holds {{}}."
            value, holds = tk.broadcast_arrays(value, holds)
            tk.require(value, holds, message)

    def _observed(self, value: ArrayLike, dtype: np.dtype[Any] | None = None) -> Tensor:
        """`value` as a Tensor that fits this distribution. Plain numbers take `dtype`."""
        dtype = next(iter(self._parameters.values()))[0].dtype if dtype is None else dtype
        x = tk.as_tensor(value)
        if x.dtype.kind != "f" or not isinstance(value, Tensor | np.ndarray):
            x = x.astype(dtype, copy=False)
        batch = x.shape[: x.ndim - len(self._event_shape)]
        pairs = zip(batch[::-1], self._batch_shape[::-1], strict=False)
        if x.shape[len(batch) :] != self._event_shape or any(len({1, *pair}) > 2 for pair in pairs):
            raise ValueError(
                f"{type(self).__name__}: a value of shape {x.shape} does not fit the batch shape "
                f"{self._batch_shape} followed by the event shape {self._event_shape}."
            )
        self._require("a value", x, self.support)
        return x

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Shape:
        return (*sample_shape, *self._batch_shape, *self._event_shape)

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {what}.")

    @property
    def mean(self) -> Tensor:
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        return tk.sqrt(self.variance)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws, outside the graph."""
        with tk.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws, through which gradients flow to the parameters."""
        raise self._lacks("differentiable draws. Use sample() and the gradient of log_prob()")

    def log_prob(self, value: ArrayLike) -> Tensor:
        """The logarithm of the density, or of the probability, at `value`."""
        raise self._lacks("log_prob")

    def cdf(self, value: ArrayLike) -> Tensor:
        """The probability of a draw of at most `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: ArrayLike) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return tk.exp(self.entropy())

    def expand(self, batch_shape: Sequence[int]) -> Self:
        """The same distributions, repeated to fill `batch_shape`."""
        arguments = {
            name: tk.broadcast_to(value, (*batch_shape, *value.shape[value.ndim - rank :]))
            for name, (value, rank) in self._parameters.items()
        }
        return type(self)(**arguments, validate_args=self._validate_args)

    def __repr__(self) -> str:
        shown = [
            f"{name}: {value.detach().item() if math.prod(value.shape) == 1 else value.shape}"
            for name, (value, _) in self._parameters.items()
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


class Independent(Distribution):
    """Takes the last batch axes of `base_distribution` as event axes, so `log_prob` sums them."""

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(batch):
            raise ValueError(f"Independent cannot take {count} axes of the batch shape {batch}.")
        kept = len(batch) - count
        super().__init__(batch[:kept], batch[kept:] + base_distribution.event_shape, validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        self.has_rsample, self.support = base_distribution.has_rsample, base_distribution.support

    def sum_over_events(self, terms: Tensor) -> Tensor:
        """The sum over the axes that were reinterpreted."""
        return terms.sum(axis=tuple(range(-self.reinterpreted_batch_ndims, 0)))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: ArrayLike) -> Tensor:
        return self.sum_over_events(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self.sum_over_events(self.base_dist.entropy())

    def expand(self, batch_shape: Sequence[int]) -> Self:
        count = self.reinterpreted_batch_ndims
        return type(self)(self.base_dist.expand((*batch_shape, *self._event_shape[:count])), count)

    def __repr__(self) -> str:
        return f"Independent({self.base_dist!r}, {self.reinterpreted_batch_ndims})"

"""The multivariate normal distribution, computed from the Cholesky factor of its covariance."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import tinygrad_ko as tk
from nn.distributions.base import REAL, Constraint, Distribution, as_floats
from nn.distributions.continuous import LOG_ROOT_TWO_PI
from tinygrad_ko import ArrayLike, Tensor

_SYMMETRIC = Constraint(
    "symmetric", lambda x: abs(x - x.mT) <= 1e-4 * tk.max(abs(x), (-2, -1), keepdims=True)
)
_LOWER_FACTOR = Constraint(
    "lower triangular with a positive diagonal",
    lambda x: tk.where(np.eye(x.shape[-1], dtype=bool), x > 0, x == tk.tril(x)),
)


def _cholesky(name: str, matrix: Tensor) -> Tensor:
    """Of the symmetric part, so that both triangles get their half of the gradient."""
    try:
        return tk.as_tensor(tk.linalg.cholesky((matrix + matrix.mT) / 2))
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"MultivariateNormal: {name} must be positive definite. "
            "If only rounding keeps it from that, add a small multiple of the identity."
        ) from error


def _inverse(lower: Tensor) -> Tensor:
    identity = np.eye(lower.shape[-1], dtype=lower.dtype)
    return tk.as_tensor(tk.linalg.solve_triangular(lower, identity, lower=True))


class MultivariateNormal(Distribution):
    """The Gaussian of vectors with the mean `loc`, and with one of three forms of its covariance.

    `scale_tril` is the lower Cholesky factor, and `precision_matrix` is the inverse.
    """

    has_rsample = True

    def __init__(
        self,
        loc: ArrayLike,
        covariance_matrix: ArrayLike | None = None,
        precision_matrix: ArrayLike | None = None,
        scale_tril: ArrayLike | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = zip(
            ("covariance_matrix", "precision_matrix", "scale_tril"),
            (covariance_matrix, precision_matrix, scale_tril),
            strict=True,
        )
        given = [(name, value) for name, value in forms if value is not None]
        if len(given) != 1:
            raise ValueError("Pass one of covariance_matrix, precision_matrix and scale_tril.")
        name, (loc, matrix) = given[0][0], as_floats(loc, given[0][1])
        if loc.ndim < 1 or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                f"MultivariateNormal: a loc (..., n) needs a {name} (..., n, n), "
                f"but their shapes are {loc.shape} and {matrix.shape}."
            )
        batch = np.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        super().__init__(batch, loc.shape[-1:], validate_args)
        self.loc = self._parameter("loc", tk.broadcast_to(loc, self._extended_shape()), REAL, 1)
        self._parameter(name, matrix, _LOWER_FACTOR if name == "scale_tril" else _SYMMETRIC, 2)
        #: `scale_tril`, without the batch axes along which it would only repeat.
        self.factor: Tensor
        if name == "precision_matrix":  # with rows and columns reversed, upper and lower swap
            self.factor = _inverse(_cholesky(name, matrix[..., ::-1, ::-1])[..., ::-1, ::-1].mT)
        else:
            self.factor = tk.tril(matrix) if name == "scale_tril" else _cholesky(name, matrix)

    def _batched(self, matrices: Tensor) -> Tensor:
        return tk.as_tensor(tk.broadcast_to(matrices, self._batch_shape + self._event_shape * 2))

    @property
    def scale_tril(self) -> Tensor:
        return self._batched(self.factor)

    @property
    def covariance_matrix(self) -> Tensor:
        return self._batched(self.factor @ self.factor.mT)

    @property
    def precision_matrix(self) -> Tensor:
        inverse = _inverse(self.factor)
        return self._batched(inverse.mT @ inverse)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (self.scale_tril**2).sum(axis=-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = tk.random.standard_normal(self._extended_shape(sample_shape), self.loc.dtype)
        return self.loc + tk.as_tensor(tk.einsum("...ij,...j->...i", self.factor, noise))

    def half_log_det(self) -> Tensor:
        """Half the logarithm of the covariance's determinant."""
        return tk.as_tensor(tk.sum(tk.log(tk.linalg.diagonal(self.scale_tril)), -1))

    def squared_distance(self, points: Tensor) -> Tensor:
        """The square of the Mahalanobis distance of `points` from the mean."""
        gaps = points - self.loc
        shared = gaps.ndim - self.factor.ndim + 1  # these axes become columns for one solve
        stack = gaps.reshape((math.prod(gaps.shape[:shared]), *gaps.shape[shared:]))
        whitened = tk.linalg.solve_triangular(self.factor, tk.moveaxis(stack, 0, -1), lower=True)
        return tk.as_tensor(tk.moveaxis(tk.sum(whitened**2, -2), -1, 0)).reshape(gaps.shape[:-1])

    def log_prob(self, value: ArrayLike) -> Tensor:
        distance = self.squared_distance(self._observed(value))
        return -0.5 * distance - self.half_log_det() - self._event_shape[0] * LOG_ROOT_TWO_PI

    def entropy(self) -> Tensor:
        return self.half_log_det() + self._event_shape[0] * (0.5 + LOG_ROOT_TWO_PI)

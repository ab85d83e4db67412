"""Polynomials, as vectors of their coefficients with the highest power first."""

from __future__ import annotations

import functools
import math

import numpy as np

from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops.arranging import atleast_1d, pad
from tinygrad_ko.ops.elementwise import add, as_double, multiply, subtract, where
from tinygrad_ko.ops.linalg import lstsq, vector_norm

__all__ = ["polyadd", "polyder", "polyfit", "polyint", "polysub", "polyval", "vander"]


def polyval(p: ArrayLike, x: ArrayLike) -> Value:
    """The polynomial with the coefficients `p`, highest power first, at `x`."""
    x = as_array(x)
    return functools.reduce(
        lambda y, c: add(multiply(y, x), c), as_array(p), np.zeros(x.shape, x.dtype)
    )


def _equally_long(a1: ArrayLike, a2: ArrayLike) -> list[Value]:
    both = atleast_1d(a1, a2)
    length = max(map(len, both))
    return [pad(p, (length - len(p), 0)) for p in both]


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Value:
    """The sum of two polynomials."""
    return add(*_equally_long(a1, a2))


def polysub(a1: ArrayLike, a2: ArrayLike) -> Value:
    """The difference of two polynomials."""
    return subtract(*_equally_long(a1, a2))


def polyder(p: ArrayLike, m: int = 1) -> Value:
    """The `m`-th derivative."""
    p = as_array(p)
    if m < 0:
        raise ValueError(f"polyder cannot be of the negative order {m}.")
    return polyder(p[:-1] * np.arange(len(p) - 1, 0, -1), m - 1) if m else p


def polyint(p: ArrayLike, m: int = 1) -> Value:
    """The `m`-th antiderivative that is zero at zero."""
    p = as_array(p)
    if m < 0:
        raise ValueError(f"polyint cannot be of the negative order {m}.")
    return polyint(pad(p / np.arange(len(p), 0, -1), (0, 1)), m - 1) if m else p


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Value:
    """The matrix whose columns are the first `N` powers of the vector `x`, highest first."""
    x = as_array(x)
    if x.ndim != 1:
        raise ValueError(f"vander takes a vector, not an array of shape {x.shape}.")
    powers = np.arange(len(x) if N is None else N)
    return x[:, None] ** (powers if increasing else powers[::-1])


def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, *, w: ArrayLike | None = None
) -> Value:
    """The polynomial of degree `deg` that fits `y` at `x` by least squares, with weights `w`."""
    x, y = as_double(x), as_double(y)
    if deg < 0 or x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x):
        raise ValueError(
            "polyfit takes a vector x, as many rows of y and a degree of at least 0, "
            f"not shapes {x.shape} and {y.shape} with {deg}."
        )
    powers = vander(x, int(deg) + 1)
    if w is not None:
        powers, y = (powers.T * w).T, (y.T * w).T
    scales = vector_norm(powers, axis=0)  # columns of one size make a better-conditioned matrix
    scales = where(scales == 0, 1, scales)
    solution = lstsq(powers / scales, y, len(x) * math.ulp(1.0) if rcond is None else rcond)[0]
    return (solution.T / scales).T

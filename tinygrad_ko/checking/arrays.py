"""The sizes of arrays that may hold NaN or infinity, and the random arrays that checks use."""

from __future__ import annotations

import math

import numpy as np

from tinygrad_ko.core.types import Array


def perturbed(x: Array, amount: float, rng: np.random.Generator) -> Array:
    """`x` moved off any kink or tie, and away from the usual edges of a domain, 0 and 1."""
    typical = typical_size(x)
    outward = np.where(x < 0, -typical, typical)
    shift = np.where(abs(x) < 0.1 * typical, outward, -x) * amount * rng.uniform(0.1, 1, x.shape)
    return np.where(np.isfinite(x), x + shift, x)


def moderated(x: Array, rng: np.random.Generator) -> Array:
    """Random numbers with the signs of `x`, and of sizes at which few functions saturate."""
    return np.where(np.isfinite(x), np.copysign(rng.uniform(0.1, 0.9, x.shape), x), x)


def typical_size(x: Array) -> float:
    """The median of the sizes that are neither zero nor infinite, or else 1."""
    sizes = abs(x.ravel()[:: x.size // 1000 + 1])
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    return float(sizes[sizes.size // 2]) if sizes.size else largest_size(x) or 1.0


def largest_size(x: Array) -> float:
    """The largest finite absolute value, or 0."""
    return float(np.max(abs(x), where=np.isfinite(x), initial=0))


def norm(x: Array) -> float:
    """The length of the finite part of `x`, whose squares may overflow or vanish."""
    length = math.sqrt(np.vdot(x, x))
    if 1e-100 < length < 1e100 or not (peak := largest_size(x)):
        return length if math.isfinite(length) else 0.0
    return peak * float(np.linalg.norm(x[np.isfinite(x)] / peak))


def random_weights(shape: tuple[int, ...]) -> Array:
    """An incoming gradient of mixed signs, with no element near 0 or 1."""
    rng = np.random.default_rng(1)
    signs = np.where(rng.random(shape) < 0.5, -1.0, 1.0)
    signs.flat[:2] = [-1, 1]
    return np.asarray(signs * rng.uniform(1.25, 2.5, shape))

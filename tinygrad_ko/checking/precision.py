"""Measuring how much a function rounds, which its dtypes do not tell.

A layer may take and return float64, and still pass its values through a float32 buffer. At closely
spaced points, the fourth differences of a smooth function vanish, and what is left is rounding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinygrad_ko.checking.arrays import norm, perturbed, typical_size
from tinygrad_ko.checking.comparison import Problem
from tinygrad_ko.checking.slopes import EPSILON
from tinygrad_ko.core.types import Array

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
#: Relative noise up to this is what float64 arithmetic commonly leaves.
_FLOAT64_NOISE = 1e-12
_POINTS = 12


def with_measured_precision(problem: Problem) -> Problem:
    """`problem`, with the noise that its forward function really has, and a tolerance to match."""
    noise, size = _noise(problem)
    epsilon = max(problem.epsilon, EPSILON)
    if noise.any() and norm(noise) > 1e-10 * size:
        epsilon = max(epsilon, min(4 * norm(noise) / size, 1e-3))
    rtol = max(problem.rtol, min(500 * epsilon, 0.02))
    return replace(problem, noise=noise, epsilon=epsilon, rtol=rtol)


def _noise(problem: Problem) -> tuple[Array, float]:
    """The rounding error of each output, and a size of the output to compare it with."""
    rng = np.random.default_rng(0)
    directions = [(perturbed(x, 1, rng) - x) / max(typical_size(x), 1) for x in problem.inputs]
    directions = [np.nan_to_num(direction) for direction in directions]
    noise, size = np.zeros(()), 0.0
    for spacing in (1e-4, 1e-5, 1e-6, 1e-7):
        try:
            outputs = _outputs_along(problem, directions, spacing)
        except Exception:  # outside the function's domain
            continue
        # The median ignores the few differences that straddle a kink.
        finer = np.median(abs(np.diff(outputs, 4, axis=0)), axis=0) / 4
        size = max(norm(outputs[0]), norm(outputs[-1] - outputs[0]) / (_POINTS * spacing))
        if not noise.any():
            least = precision_of([outputs]) / 4 * abs(outputs[0]) * (outputs[0] != outputs[-1])
        elif 30 * norm(finer) > norm(noise):  # curvature shrinks with the spacing; noise does not
            return np.maximum(min(noise, finer, key=norm), least), size
        noise = np.maximum(finer, least)
        if norm(noise) <= _FLOAT64_NOISE * size:
            break
    return noise, size


def _outputs_along(problem: Problem, directions: list[Array], spacing: float) -> Array:
    """Outputs on one side of the given point, which may itself lie on a kink."""
    pairs = list(zip(problem.inputs, directions, strict=True))
    points = (
        [np.asarray(x + step * spacing * direction) for x, direction in pairs]
        for step in range(1, _POINTS + 1)
    )
    outputs = np.array([problem.forward(point) for point in points], dtype=float)
    return np.where(np.isfinite(outputs).all(axis=0), outputs, 0)


def precision_of(arrays: Sequence[Array]) -> float:
    """The machine epsilon of the narrowest dtype that any of `arrays` has, or was rounded to."""
    epsilon = EPSILON
    for array in arrays:
        if array.dtype.kind == "f" and array.dtype.itemsize < 8:
            epsilon = max(epsilon, float(np.finfo(array.dtype).eps))
        elif array.dtype.kind == "f":
            # Round numbers, such as 0.5, fit into float32 without having been rounded.
            bits = np.frexp(array[np.isfinite(array)])[0] * 2.0**24
            if not (bits % 1).any() and (bits % 256).any():
                epsilon = max(epsilon, FLOAT32_EPSILON)
    return epsilon


def precision_note(problem: Problem) -> str:
    """A sentence for the report, if the function is less precise than float64."""
    if problem.epsilon <= EPSILON:
        return ""
    digits = round(-math.log10(problem.epsilon))
    likeness = ", as float32 does" if 5 <= digits <= 8 else ""
    return (
        f"The code computes with about {digits} significant digits{likeness}, "
        "so the tolerance was widened to match."
    )

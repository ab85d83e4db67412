"""Recognising the usual mistakes in a wrong gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tinygrad_ko.checking.arrays import norm
from tinygrad_ko.checking.comparison import Finding
from tinygrad_ko.checking.slopes import Slope
from tinygrad_ko.core.types import Array


def diagnose(finding: Finding) -> tuple[str | None, int, Slope]:
    """The pattern of a failure, if it has one, its worst element and that element's slope.

    Each pattern implies a corrected gradient, which one more measurement confirms or rules out.
    """
    point, index, slope = finding.point, finding.input, finding.slope
    assert slope is not None
    gradient = point.gradients[index]
    unexplained = None, finding.element, slope
    if not np.isfinite(gradient).all():
        return unexplained
    if not gradient.any():
        return "the gradient is zero everywhere", finding.element, slope
    if point.problem.can_move and point.problem.weights is None:
        doubled = point.problem.backward(point.inputs, 2 * point.weights).gradients[index]
        if np.array_equal(doubled, gradient):
            return "the incoming gradient is ignored", finding.element, slope
    direction = point.direction(index, np.flatnonzero(np.isfinite(point.inputs[index])))
    truth = point.measure(index, direction)
    miss = abs(truth.value - gradient.ravel() @ direction)
    for pattern, corrected in _corrections(gradient, finding.element, slope):
        shares = corrected.ravel() * direction
        doubt = 1e-7 + slope.error / max(abs(slope.value), slope.error, 1e-300)
        allowed = min(4 * truth.error + doubt * abs(shares).sum(), 0.1 * miss)
        if abs(truth.value - shares.sum()) <= allowed and norm(shares):
            worst = int(np.argmax(abs(corrected - gradient)))
            there = point.measure(index, point.unit(index, worst))
            return (pattern, worst, there) if there.refutes else (pattern, finding.element, slope)
    return unexplained


def _corrections(gradient: Array, element: int, slope: Slope) -> Iterator[tuple[str, Array]]:
    yield "wrong sign", -gradient
    if gradient.ndim > 1:
        shape, swapped = gradient.shape, gradient.swapaxes(-1, -2)
        yield "transposed", swapped.reshape(shape)
        yield "transposed", gradient.reshape(swapped.shape).swapaxes(-1, -2)
    claimed = float(gradient.flat[element])
    factor = claimed / slope.value if abs(slope.value) > slope.error else 0
    if gradient.size > 1:
        repaired = gradient.copy()
        repaired.flat[element] = slope.value
        amount = f": it is {_times(factor)}" if factor else ""
        yield f"one element of {gradient.size:,} is wrong{amount}", repaired
    if factor:
        yield (
            f"a constant factor: the gradient is {_times(factor)}{_hint(factor)}",
            gradient / factor,
        )


def _times(factor: float) -> str:
    if abs(factor - 1) < 0.1:
        return f"{100 * abs(factor - 1):.3g}% too {'large' if factor > 1 else 'small'}"
    return f"{factor:.5g} times the right one"


def _hint(factor: float) -> str:
    count = max(factor, 1 / factor)
    if not 1.5 < count < 1e9 or not math.isclose(count, round(count), rel_tol=1e-5):
        return ""
    if round(count) == 2:  # a slip in the derivative of a square is likelier than a sum of two
        return f", as with {'a forgotten' if factor < 1 else 'an extra'} factor of 2"
    mistake = "a mean in place of a sum" if factor < 1 else "a sum in place of a mean"
    return f", as with {mistake} of {round(count)} terms"

"""How far to go along a direction: the line search of L-BFGS."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tinygrad_ko import Array

#: Wolfe's conditions: the share of the promised decrease to reach, and of the slope to leave.
_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    """The loss at `length` times the search direction from where a line search began."""

    length: float
    loss: float
    gradient: Array
    slope: float


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, length: float, resolution: float, most: int
) -> Trial:
    """A point that meets the strong Wolfe conditions, or else the best of `most` more trials."""

    def is_too_high(trial: Trial, best: Trial) -> bool:
        promised = start.loss + _DECREASE * trial.length * start.slope
        return not (trial.loss <= promised and (best is start or trial.loss < best.loss))

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    best, trial = start, attempt(length)
    while not is_too_high(trial, best):  # go further until a minimum lies between two trials
        if is_flat(trial) or most <= 0:
            return trial
        if trial.slope >= 0:
            best, trial = trial, best
            break
        nearest = trial.length + 0.01 * (trial.length - best.length)
        length = _cubic_minimum(best, trial, nearest, 10 * trial.length)
        best, trial, most = trial, attempt(length), most - 1

    other, was_near_an_end = trial, False
    for _ in range(most):
        low, high = sorted((best.length, other.length))
        if high - low < resolution:
            break
        length, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_near_an_end = not low + margin <= length <= high - margin
        if is_near_an_end and (was_near_an_end or length in (low, high)):  # too slow a progress
            length, is_near_an_end = min(max(length, low + margin), high - margin), False
        trial, was_near_an_end = attempt(length), is_near_an_end
        if is_too_high(trial, best):
            other = trial
        elif is_flat(trial):
            return trial
        else:
            other = best if trial.slope * (other.length - best.length) >= 0 else other
            best = trial
    return best


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """Of the cubic with the losses and slopes of both trials, between `low` and `high`."""
    a, b = sorted((a, b), key=lambda trial: trial.length)
    width = b.length - a.length
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    discriminant = bend * bend - a.slope * b.slope
    if 0 <= discriminant < math.inf:
        root = math.sqrt(discriminant)
        if divisor := b.slope - a.slope + 2 * root:
            return min(max(b.length - width * (b.slope + root - bend) / divisor, low), high)
    return (low + high) / 2

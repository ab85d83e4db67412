"""The slope of a function along one line, with an error bar that the measurement itself supplies.

No single step suits every function: `log` at 1e-7 needs a tiny one, a value near 1e8 a large one.
So central differences are taken at a geometric series of steps. Neighbouring steps give an estimate
by Richardson extrapolation, and the difference between two such estimates gives the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

#: Between neighbouring steps. With a round ratio, a staircase could pass for a straight line.
RATIO = 3.1416
EPSILON = 2.0**-52
#: An error bar below this share of the gradient would expose a scale that is off by 0.05%.
TIGHT = 1e-4
#: Below this step, a function that looks flat may just be rounding its changes away.
_FINE = 1e-6


class Slope(NamedTuple):
    """A measured derivative. `flat` means that the function did not change at all."""

    value: float
    error: float
    step: float
    flat: bool = False
    refutes: bool = False  # whether the claimed slope is certainly wrong


UNKNOWN = Slope(math.nan, math.inf, math.nan)


class _Estimate(NamedTuple):
    slope: Slope
    level: int  # 0 is the usual step; negative levels are finer
    margin: float  # what a discrepancy must exceed to count as proof

    def refuting(self) -> _Estimate:
        return self._replace(slope=self.slope._replace(refutes=True))


@dataclass
class Line:
    """A function of one number, and what is known about its rounding."""

    rise: Callable[[float], float]  # f(t) - f(0); NaN outside the domain
    step: float  # the usual one, where the search starts
    finest: float
    coarsest: float
    rounding: float  # a lower bound on the error in one value of `rise`
    absorbed: float  # a change that intermediate results may have rounded away entirely

    def extrapolated(self, step: float) -> float:
        """The slope at a step that is known to suit, without an error bar."""
        central = [(self.rise(h) - self.rise(-h)) / (2 * h) for h in (step, step * RATIO)]
        return _to_zero(central, order=2)

    def measure(self, claimed: float, size: float, goal: float) -> Slope:
        """The slope, to within `goal * size` where `claimed` is right and rounding allows.

        Agreement ends the search early; a disagreement must hold at every step size.
        """
        lowest = min(0, max(-150, int(math.log(self.finest / self.step, RATIO))))
        highest = max(3, math.ceil(math.log(self.coarsest / self.step, RATIO)))
        rises: dict[int, tuple[float, float]] = {}
        low, high = 0, 3
        while True:
            for level in set(range(low, high + 1)) - set(rises):
                step = self.step * RATIO**level
                rises[level] = self.rise(step), self.rise(-step)
            estimates = self._estimates(rises, low, high)
            best, level, _ = _choose(estimates, claimed)
            agrees = abs(best.value - claimed) <= best.error
            is_flat = best.flat and claimed == 0 and best.step >= _FINE
            if agrees and best.error <= (goal if is_flat else goal * size):
                return best
            # Below a step that changes nothing, or that rounding swamps, there is no more to see.
            visible = max(best.error, size, abs(best.value)) * self.step * RATIO**low
            finer = low > lowest and not estimates[0].slope.flat and visible >= self.rounding
            coarser = high < highest
            if agrees and best.error <= TIGHT * size:
                finer, coarser = finer and level == low, coarser and level == high - 2
            if not (finer or coarser):
                return best
            stride = 2 + (high - low) // 8
            low, high = low - stride * finer, min(high + stride * coarser, highest)

    def _estimates(
        self, rises: dict[int, tuple[float, float]], low: int, high: int
    ) -> list[_Estimate]:
        estimates, noise = [], self.rounding
        for level in range(low, high - 1):
            steps = [self.step * RATIO ** (level + i) for i in range(3)]
            pairs = [rises[level + i] for i in range(3)]
            central = [(up - down) / (2 * h) for (up, down), h in zip(pairs, steps, strict=True)]
            bend = [(up + down) / (2 * h) for (up, down), h in zip(pairs, steps, strict=True)]
            value, rough = _to_zero(central[:2], order=2), _to_zero(central[1:], order=2)
            # Half the gap between the slopes to the left and to the right: zero where f is smooth.
            kink, rough_kink = _to_zero(bend[:2], order=1), _to_zero(bend[1:], order=1)
            residual = (abs(value - rough) + abs(kink)) * steps[0]
            if not math.isfinite(residual):
                estimates.append(_Estimate(UNKNOWN, level, math.inf))
                continue
            noise = max(noise, residual)  # noise that shows at a fine step is there at all others
            error, flat = 4 * noise / steps[0], not any(map(any, pairs))
            margin = 4 * error + (self.absorbed / steps[0] if flat else 0)
            if abs(kink) > 8 * abs(kink - rough_kink):
                margin += 1000 * abs(kink)  # several kinks at once may nearly cancel
            if not flat and error > 0.1 * abs(value) and (level > 3 or noise > self.absorbed):
                margin = math.inf  # at a large step, any bounded function looks flat
            estimates.append(_Estimate(Slope(value, error, steps[0], flat), level, margin))
        return estimates


def _to_zero(neighbours: list[float], order: int) -> float:
    """Richardson's extrapolation of a quantity whose error grows as step ** order."""
    fine, coarse = neighbours
    return fine + (fine - coarse) / (RATIO**order - 1)


def _choose(estimates: list[_Estimate], claimed: float) -> _Estimate:
    """The estimate to believe: the sharpest that refutes `claimed` and is not overruled, if any."""
    estimates = sorted(estimates, key=lambda estimate: estimate.slope.error)
    if not math.isfinite(claimed):
        sound = [x for x in estimates if x.margin < 0.1 * abs(x.slope.value) or x.slope.flat]
        return sound[0].refuting() if sound else estimates[0]
    backing = [x for x in estimates if abs(x.slope.value - claimed) <= x.slope.error]
    against = [x for x in estimates if abs(x.slope.value - claimed) > x.margin]
    for estimate in against:
        rivals = [other.slope for other in backing if _overrules(other, estimate, claimed)]
        if not rivals:
            return estimate.refuting()
        if claimed == 0 and all(rival.step < _FINE for rival in rivals):
            return estimate  # a tiny plateau or a stair of rounding: there is no telling which
    return (backing or [x for x in estimates if x not in against] or estimates)[0]


def _overrules(backing: _Estimate, against: _Estimate, claimed: float) -> bool:
    """Whether two estimates see different slopes, and the one that agrees is more credible."""
    ours, theirs = backing.slope, against.slope
    if abs(ours.value - theirs.value) <= ours.error + theirs.error:
        return False
    # A derivative is a limit, so the finer wins; but very fine steps may see only rounding.
    doubtful = against.level < 0 or theirs.step < _FINE
    return backing.level < against.level or (doubtful and ours.error < 0.1 * abs(claimed))

"""Comparing analytic gradients with numerical ones, for any function of arrays.

One direction moves every element of an input at once, so a right gradient costs about ten
evaluations however large it is. If the two disagree, bisection finds the element at fault.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tinygrad_ko.checking.arrays import (
    largest_size,
    moderated,
    norm,
    perturbed,
    random_weights,
    typical_size,
)
from tinygrad_ko.checking.slopes import EPSILON, TIGHT, Line, Slope
from tinygrad_ko.core.types import Array

Status = Literal["pass", "fail", "inconclusive"]
#: Up to this many elements are measured one by one, once something is known to be wrong.
_FEW = 64
#: How often the elements with the smallest gradients are checked again without the others.
_RECHECKS = 3


class Reason(NamedTuple):
    """Why a check is inconclusive, and what to try next."""

    cause: str
    advice: str


KINK = Reason(
    "The input lies on a kink, a jump or the edge of the domain, where there is no derivative.",
    "Move the inputs away from zeros, ties and bounds, for example by adding a little noise.",
)
NOISE = Reason(
    "Small steps are lost in the rounding of the result, and larger ones give no steady slope.",
    "Compute in float64, with small arrays of moderate values that do not saturate the function.",
)
NOT_FINITE = Reason("The result is not finite.", "Choose inputs inside the function's domain.")


class Claim(NamedTuple):
    """The gradients of `sum(weights * output)`, and how much rounding went into that sum."""

    gradients: Sequence[Array]
    rounding: float = 0.0


@dataclass
class Problem:
    """A function from float64 arrays to one array, with the gradients that are claimed for it."""

    inputs: list[Array]
    forward: Callable[[list[Array]], Array]
    backward: Callable[[list[Array], Array], Claim]
    rtol: float
    weights: Array | None = None  # the incoming gradient; random by default
    can_move: bool = True  # whether `backward` works at other inputs too
    thorough: bool = True  # whether to look again at elements that larger ones could hide
    can_rescale: bool = False  # whether it may also be checked at inputs of moderate size
    epsilon: float = EPSILON  # of the arithmetic that made the gradients
    noise: Array | float = 0.0  # the measured rounding error of each output

    @property
    def resolution(self) -> float:
        """The largest error bar, as a share of the gradient, with which a check can pass."""
        return min(max(TIGHT, 30 * math.sqrt(self.epsilon)), 0.05)


@dataclass
class Finding:
    """The verdict on the gradient of one input, and the element on which it rests."""

    status: Status
    point: Point
    input: int
    element: int = 0  # a flat index
    slope: Slope | None = None
    reason: Reason = Reason("", "")
    moved: bool = False  # whether `point` is near the given one, and not that one itself
    note: str = ""  # what a pass rests on, if that is worth a line in the report


def examine(problem: Problem, indices: Sequence[int] | None = None) -> list[Finding]:
    """One finding for each input, or for each of those at `indices`."""
    indices = range(len(problem.inputs)) if indices is None else indices
    with np.errstate(all="ignore"):
        point = Point(problem, problem.inputs)
        return [_examine_input(point, index) for index in indices]


def _examine_input(point: Point, index: int) -> Finding:
    problem, x, gradient = point.problem, point.inputs[index], point.gradients[index]
    found = point.check(index)
    # A gradient of zero may be right by chance, as the wrong sign is at the bottom of a bowl.
    is_all_zero = found.status == "pass" and x.size > 0 and not gradient.any()
    if problem.can_move and (is_all_zero or found.status == "inconclusive") and point.weights.any():
        trials = [point.with_input(index, perturbed(x, 1e-3, point.rng))]
        if problem.can_rescale:  # a saturated op may show its gradient at moderate values
            trials.append([moderated(each, point.rng) for each in point.inputs])
        for trial in trials:
            nearby = point.moved(trial)
            there = None if nearby is None else nearby.check(index)
            if there is None or there.status == "inconclusive":
                continue
            if there.status == "fail":
                return replace(there, moved=True)
            # A flat region elsewhere says nothing about the slope at the given point.
            seen = found.slope is not None and abs(found.slope.value) > 10 * found.slope.error
            far = trial is not trials[0] and gradient.any()
            if (seen or far) and not there.point.gradients[index].any():
                continue
            if is_all_zero or not _is_finite(gradient, x):
                return found
            return replace(there, moved=True)
    if found.status == "inconclusive" and problem.thorough:
        return point.check(index, splits=16)
    return found


def _is_finite(gradient: Array, x: Array) -> bool:
    return bool((np.isfinite(gradient) | ~np.isfinite(x)).all())


class Point:
    """A function at fixed inputs, where the slopes of `sum(weights * output)` are measured."""

    def __init__(self, problem: Problem, inputs: list[Array]) -> None:
        self.problem, self.inputs = problem, inputs
        self.rng = np.random.default_rng(0)  # a verdict never changes from run to run
        output = problem.forward(inputs)
        self.output, self.finite = output.astype(float), np.isfinite(output)
        self.all_finite = bool(self.finite.all())
        weights = random_weights(output.shape) if problem.weights is None else problem.weights
        self.weights = np.where(self.finite, weights, 0.0)
        self.gradients, rounding = problem.backward(inputs, self.weights)
        self.size = norm(self.weights * self.output)
        precision = float(np.finfo(output.dtype).eps) if output.dtype.kind == "f" else EPSILON
        self.rounding = rounding + precision * self.size + 1e-320
        self.rounding += norm(self.weights * problem.noise)
        pairs = zip(self.gradients, inputs, strict=True)
        self.gradient_scale = max(largest_size(g) * min(typical_size(x), 1) for g, x in pairs)

    def with_input(self, index: int, x: Array) -> list[Array]:
        return [*self.inputs[:index], x, *self.inputs[index + 1 :]]

    def moved(self, inputs: list[Array]) -> Point | None:
        """The same function at other inputs, unless that leaves its domain."""
        try:
            point = Point(self.problem, inputs)
        except Exception:
            return None
        return point if point.finite.sum() >= self.finite.sum() else None

    def _rise(self, index: int, x: Array) -> float:
        try:
            output = self.problem.forward(self.with_input(index, x))
        except Exception:  # a function may refuse what lies outside its domain
            return math.nan
        if output.shape != self.output.shape:
            return math.nan
        change = output - self.output  # before the sum, which would round small changes away
        if not self.all_finite:
            change = np.where(self.finite, change, 0)
        return float(np.vdot(self.weights, change))

    def line(self, index: int, direction: Array) -> Line:
        """The function along `direction`, which is flat and zero for elements that stay put."""
        x, moving = self.inputs[index], direction != 0
        values, along = x.ravel()[moving], direction.reshape(x.shape)
        largest, smallest = largest_size(values), np.min(abs(values), where=values != 0, initial=1)
        usual = min(typical_size(values), 1)
        if np.any(self.problem.noise):  # more rounding calls for larger steps
            usual *= max(1, 2e3 * self.problem.epsilon ** (1 / 3))
        return Line(
            rise=lambda t: self._rise(index, np.asarray(x + t * along)),
            step=max(1e-4 * usual, 1e-11 * typical_size(values), 1e-13),
            finest=max(1e-12 * float(smallest), 1e-305),
            coarsest=min(16 * max(largest, 1), 1e300),
            rounding=self.rounding + EPSILON * norm(self.gradients[index].ravel()[moving] * values),
            absorbed=64 * EPSILON * max(largest, 1) * norm(self.weights) + 2.0**-22 * self.size,
        )

    def direction(self, index: int, elements: Array) -> Array:
        """A direction in which `elements` move, each by a random amount so that no errors cancel.

        Its signs are those of the analytic gradient, so that errors of scale add up.
        """
        gradient = self.gradients[index].ravel()
        direction = np.zeros(gradient.size)
        lengths = self.rng.uniform(0.3, 1, elements.size) if elements.size > 1 else np.ones(1)
        direction[elements] = np.where(gradient[elements] < 0, -lengths, lengths)
        return direction

    def claimed(self, index: int, direction: Array) -> Array:
        """Each element's claimed share of the slope along `direction`."""
        return np.where(direction == 0, 0, self.gradients[index].ravel() * direction)

    def measure(self, index: int, direction: Array) -> Slope:
        shares = self.claimed(index, direction)
        goal = 1e-8 if self.problem.thorough else 1e-6
        return self.line(index, direction).measure(float(shares.sum()), norm(shares), goal)

    def unit(self, index: int, element: int) -> Array:
        direction = np.zeros(self.inputs[index].size)
        direction[element] = 1
        return direction

    def check(self, index: int, splits: int = 0) -> Finding:
        """The verdict here. Elements that cannot be measured together are split `splits` times."""
        x, gradient = self.inputs[index].ravel(), self.gradients[index].ravel()
        verdict = Finding("pass", self, index)
        if self.output.size and not self.finite.any():
            return replace(verdict, status="inconclusive", reason=NOT_FINITE)
        for element in np.flatnonzero(np.isfinite(x) & ~np.isfinite(gradient))[:4].tolist():
            slope = self.measure(index, self.unit(index, element))
            if slope.refutes and (self.all_finite or not slope.flat):
                return Finding("fail", self, index, element, slope)
            cause = f"The gradient is {gradient[element]} where the input is {x[element]:.6g}."
            reason = Reason(cause, NOT_FINITE.advice)
            verdict = Finding("inconclusive", self, index, element, slope, reason)
        groups = [np.flatnonzero(np.isfinite(x) & np.isfinite(gradient))]
        while groups:
            group = groups.pop(0)
            found = self._check_group(index, group) if group.size else verdict
            if found.status == "fail":
                return found
            if found.status == "inconclusive" and splits and group.size > 1:
                splits -= 1
                groups += np.array_split(group[np.argsort(abs(x[group]))], 2)
            elif verdict.status == "pass":
                verdict = found
        return verdict

    def _check_group(self, index: int, group: Array, rechecks: int = _RECHECKS) -> Finding:
        direction = self.direction(index, group)
        shares, slope = self.claimed(index, direction), self.measure(index, direction)
        size, miss = norm(shares), abs(slope.value - shares.sum())
        found = Finding("pass", self, index, int(group[0]), slope)
        is_precise = slope.error <= self.problem.resolution * size
        # A small disagreement with a precise measurement may be a large one in a single element.
        is_off = slope.refutes or (is_precise and slope.error < miss)
        # Much rounding can hide one wrong element in the sum, so a few are measured one by one.
        is_blurred = self.problem.epsilon > 1e-10 and group.size <= _FEW and rechecks == _RECHECKS
        if is_off or (is_blurred and is_precise):
            element = self._locate(index, direction, slope)
            single = self.measure(index, self.unit(index, element))
            if single.refutes and self._matters(index, element, single):
                if self._is_on_a_tie(index, element, single):
                    return replace(found, status="inconclusive", reason=KINK)
                return Finding("fail", self, index, element, single)
        close = miss <= 4 * slope.error + self.problem.rtol * abs(shares).sum()
        if not ((close and is_precise) or self._is_zero(index, slope, size)):
            noisy = slope.error * slope.step < 100 * self.line(index, direction).rounding
            return replace(found, status="inconclusive", reason=NOISE if noisy else KINK)
        hidden = group[abs(shares[group]) < 1e3 * max(slope.error, miss)]
        if self.problem.thorough and rechecks and 0 < hidden.size < group.size:
            closer = self._check_group(index, hidden, rechecks - 1)
            if closer.status == "fail":
                return closer
        return found

    def _is_zero(self, index: int, slope: Slope, size: float) -> bool:
        """Whether both sides are zero, but for rounding, as for a bias before a normalisation."""
        if slope.flat and size == 0 and slope.error < 1e-6:
            return True
        share = min(max(1e-9, 1e3 * self.problem.epsilon), 1e-3)
        floor = share * self.gradient_scale / max(typical_size(self.inputs[index]), 1)
        if not abs(slope.value) <= slope.error:
            return False
        doubt = max(slope.error, size)
        return doubt <= floor or (doubt <= share * min(self.size, 10) and self._ignores(index))

    def _ignores(self, index: int) -> bool:
        """Whether even large changes of an input, which would end a saturation, have no effect."""
        x = self.inputs[index]
        shift = 3 * max(largest_size(x), 1) * self.rng.uniform(0.5, 1, x.shape)
        rises = (self._rise(index, np.asarray(x + sign * shift)) for sign in (1, -1))
        return all(abs(rise) <= 100 * self.rounding for rise in rises)

    def _locate(self, index: int, direction: Array, slope: Slope) -> int:
        """The element that contributes most to the discrepancy along `direction`."""

        def miss(part: Array) -> float:
            measured = self.line(index, part).extrapolated(slope.step)
            return measured - float(self.claimed(index, part).sum())

        return locate(direction, miss)

    def _matters(self, index: int, element: int, slope: Slope) -> bool:
        """Whether a proven error is larger than rounded constants would explain."""
        gradient, rtol = self.gradients[index].ravel(), self.problem.rtol
        claimed = float(gradient[element])
        miss, own = abs(slope.value - claimed), max(abs(claimed), abs(slope.value))
        if self._is_zero(index, slope, abs(claimed)):
            return False
        if miss > rtol * (own + norm(gradient) / math.sqrt(gradient.size)):
            return True
        if miss < 100 * rtol * own or miss < 1e-4 * rtol * typical_size(gradient):
            return False
        # A small element is far off. That counts unless the large ones are as far off themselves.
        large = np.flatnonzero(np.isfinite(gradient) & (abs(gradient) > 2 * own))
        direction = self.direction(index, large)
        others = self.measure(index, direction)
        background = abs(others.value - self.claimed(index, direction).sum()) - others.error
        return bool(miss > 30 * background / math.sqrt(max(large.size, 1)))

    def _is_on_a_tie(self, index: int, element: int, single: Slope) -> bool:
        """Whether equal elements make a kink that moving one of them hides, as in a median."""
        x = self.inputs[index]
        tied = np.flatnonzero(x == x.flat[element])
        if tied.size == 1:
            return False
        direction = self.direction(index, tied)
        here = self.measure(index, direction)
        miss = abs(single.value - self.gradients[index].flat[element])
        noticeable = 0.01 * max(miss, abs(here.value))
        if not here.error <= noticeable:
            return True
        for _ in range(6):
            nearby = copy.copy(self)
            nearby.inputs = self.with_input(index, perturbed(x, 1e-5, self.rng))
            try:
                nearby.output = self.problem.forward(nearby.inputs).astype(float)
            except Exception:
                continue
            there = nearby.measure(index, direction)
            change = abs(there.value - here.value) - there.error - here.error
            if change > noticeable:
                return True
        return False


def locate(direction: Array, miss: Callable[[Array], float]) -> int:
    """Find by bisection the element that contributes most to the error `miss(direction)`."""

    def miss_of(elements: Array | int, lengths: Array | float) -> float:
        part = np.zeros_like(direction)
        part[elements] = lengths
        return float(np.nan_to_num(abs(miss(part))))

    elements = np.flatnonzero(direction)
    few = _FEW if elements.size <= _FEW else 4
    while elements.size > few:
        elements = max(np.array_split(elements, 2), key=lambda half: miss_of(half, direction[half]))
    return max(map(int, elements), key=lambda element: miss_of(element, 1.0))

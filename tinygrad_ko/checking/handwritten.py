"""Judging a backward pass that records no graph of ours, whatever style it is written in."""

from __future__ import annotations

import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_ko.checking.arguments import distinct
from tinygrad_ko.checking.arrays import perturbed, random_weights
from tinygrad_ko.checking.comparison import Claim, Finding, Problem, Status
from tinygrad_ko.checking.epsilons import examine_allowing_epsilons
from tinygrad_ko.checking.precision import precision_note, precision_of, with_measured_precision
from tinygrad_ko.checking.report import (
    REPEAT_ADVICE,
    GradcheckReport,
    failure,
    listed,
    nearby_note,
    undecided,
)
from tinygrad_ko.checking.slopes import EPSILON
from tinygrad_ko.core.dtypes import check_dtype
from tinygrad_ko.core.origin import Source
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array

_TARGET_NAMES = {"t", "ts", "target", "targets", "label", "labels", "y_true", "mask"}


@dataclass
class Variable:
    """An input or a parameter whose gradient is to be checked."""

    name: str
    value: Array  # in float64
    optional: bool = False  # whether the backward pass may leave it without a gradient


class Layer(ABC):
    """A forward and a backward pass over ndarrays. Every call starts from the same state."""

    variables: list[Variable]
    code: Sequence[Any]  # the user's own objects
    upstream: list[Array] | None = None  # the only incoming gradient that `backward` takes
    can_move = True  # whether `backward` works at other values too
    epsilon = EPSILON  # of the arithmetic, as far as it is known beforehand
    notes: tuple[tuple[str, str], ...] = ()

    @abstractmethod
    def forward(self, values: list[Array]) -> list[Array]:
        """The float outputs, when the variables have these values."""

    @abstractmethod
    def backward(self, values: list[Array], upstream: list[Array]) -> list[Array | None]:
        """The gradient of each variable, given one for each output. None where there is none."""


def to_array(value: Any) -> Array:
    """A copy of a number, an ndarray or a Tensor, as an ndarray."""
    array = np.array(value.numpy() if isinstance(value, Tensor) else value)
    check_dtype(array.dtype)
    refuse_complex(array.dtype.kind == "c")
    return array


def refuse_complex(is_complex: bool) -> None:
    """Complex values would go unchecked, so they are an error."""
    if is_complex:
        raise TypeError(
            "A hand-written backward pass is checked with real numbers only. Pass and return the "
            "real and the imaginary parts as separate arrays."
        )


def mark_targets(inputs: Sequence[Variable], outputs: Sequence[Array]) -> None:
    """Let targets and masks go without a gradient. The first input is never one."""
    is_loss = len(inputs) == 2 and [y.shape for y in outputs] == [()]
    for x in inputs[1:]:
        is_binary = np.array_equal(np.unique(x.value), [0, 1])
        x.optional |= x.name in _TARGET_NAMES or is_binary or (is_loss and x.value.ndim > 0)


def _joined(outputs: list[Array]) -> Array:
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=None)


class HandwrittenCheck:
    """One check of a `Layer`."""

    def __init__(self, layer: Layer, rtol: float, skip: Collection[str] = ()) -> None:
        self._layer, self._rtol = layer, rtol
        self._names = distinct(x.name for x in layer.variables)
        for variable, name in zip(layer.variables, self._names, strict=True):
            variable.name = name
        self._values = [x.value for x in layer.variables]
        if unknown := set(skip) - set(self._names):
            raise ValueError(f"Cannot skip {listed(unknown)}: the names are {listed(self._names)}.")
        self._wanted = [i for i, name in enumerate(self._names) if name not in skip]
        self._outputs = layer.forward(self._values)
        if not self._outputs:
            raise TypeError("The forward pass must return float arrays or numbers, but gave none.")
        self._output = _joined(self._outputs)

    def report(self) -> GradcheckReport:
        """Run the check."""
        layer = self._layer
        if not any(self._values[i].size for i in self._wanted) or not self._output.size:
            return self._same_for_all(
                "inconclusive", "there is no float input or parameter to check."
            )
        weights = None if layer.upstream is None else _joined(layer.upstream)
        try:
            given = self._backward(
                self._values, random_weights(self._output.shape) if weights is None else weights
            )
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            report = self._same_for_all("fail", "the backward pass raised an error.")
            report = report.adding("error", f"{type(error).__name__}: {error}")
            return report.adding("line", str(Source(place.filename, place.lineno or 0)))
        if weights is not None and not weights.any():
            report = self._same_for_all(
                "inconclusive", "upstream is zero, and so is every gradient."
            )
            return report.adding("advice", "Compute the gradient from a random upstream.")
        if self._changes_at(self._values):
            report = self._same_for_all(
                "inconclusive", "the function gives another result at each call."
            )
            return report.adding("advice", REPEAT_ADVICE)
        return self._verdict(given, weights)

    def _same_for_all(self, status: Status, summary: str) -> GradcheckReport:
        wanted = [self._layer.variables[i] for i in self._wanted]
        inputs = {x.name: status for x in wanted if not x.optional}
        return GradcheckReport(status, summary, inputs=inputs)

    def _changes_at(self, values: list[Array]) -> bool:
        output = _joined(self._layer.forward(values))
        return not np.array_equal(output, self._output, equal_nan=True)

    def _is_used(self, index: int) -> bool:
        values = list(self._values)
        values[index] = perturbed(values[index], 0.3, np.random.default_rng(0))
        try:
            return self._changes_at(values)
        except Exception:
            return True

    def _backward(self, values: list[Array], weights: Array) -> list[Array | None]:
        ends = np.cumsum([y.size for y in self._outputs])[:-1]
        pairs = zip(np.split(weights.flatten(), ends), self._outputs, strict=True)
        return self._layer.backward(values, [part.reshape(y.shape) for part, y in pairs])

    def _verdict(self, given: list[Array | None], weights: Array | None) -> GradcheckReport:
        failures: dict[str, GradcheckReport] = {}
        measured, unused = [], []
        for index in self._wanted:
            variable, gradient = self._layer.variables[index], given[index]
            if gradient is None:
                if not variable.optional and self._is_used(index):
                    failures[variable.name] = _missing(variable.name)
                elif not variable.optional:
                    unused.append(variable.name)
            elif gradient.shape != variable.value.shape:
                failures[variable.name] = _wrong_shape(variable, gradient)
            else:
                measured.append(index)
        names = [self._names[index] for index in measured]
        findings, precision = self._measure(measured, given, weights) if measured else ([], "")
        statuses: dict[str, Status] = dict.fromkeys(failures, "fail")
        statuses |= {name: x.status for name, x in zip(names, findings, strict=True)}
        inputs = {name: statuses[name] for name in self._names if name in statuses}
        wrong = [name for name, status in inputs.items() if status == "fail"]
        if wrong:
            name = wrong[0]
            report = failures[name] if name in failures else _wrong(findings, names, name)
            right = [name for name, status in inputs.items() if status == "pass"]
            report = report.adding("also wrong", listed(wrong[1:])).adding("right", listed(right))
        elif not measured:
            report = GradcheckReport("inconclusive", "the backward pass gave no gradient to check.")
        elif np.isnan(self._output).any():
            report = GradcheckReport("inconclusive", "the result holds NaN.")
            report = report.adding("advice", "Choose inputs inside the domain of the function.")
            inputs = dict.fromkeys(inputs, "inconclusive")
        else:
            passed = GradcheckReport("pass", f"the gradient of {listed(names)} is right.")
            doubt = undecided(findings, names)
            report = passed if doubt is None else doubt
        moved = [names[x.input] for x in findings if x.moved and x.status == "pass"]
        unchecked = [name for name in self._names if name not in inputs and name not in unused]
        return (
            replace(report, inputs=inputs, details=report.details + self._layer.notes)
            .adding("epsilon", listed(x.note for x in findings if x.note))
            .adding("precision", precision)
            .adding("nearby", nearby_note(moved))
            .adding("unused", listed(unused))
            .adding("unchecked", listed(unchecked))
        )

    def _measure(
        self, indices: list[int], given: list[Array | None], weights: Array | None
    ) -> tuple[list[Finding], str]:
        """A finding for each of these variables, and a note on the precision."""

        def placed(arrays: list[Array]) -> list[Array]:
            changed = dict(zip(indices, arrays, strict=True))
            return [changed.get(index, x) for index, x in enumerate(self._values)]

        def backward(arrays: list[Array], weights: Array) -> Claim:
            gradients = self._backward(placed(arrays), weights)
            pairs = zip((gradients[i] for i in indices), arrays, strict=True)
            return Claim([np.zeros(x.shape) if g is None else g.astype(float) for g, x in pairs])

        layer = self._layer
        problem = Problem(
            [self._values[index] for index in indices],
            lambda arrays: _joined(layer.forward(placed(arrays))),
            backward,
            self._rtol,
            weights,
            can_move=layer.can_move,
            can_rescale=True,
            epsilon=max(layer.epsilon, precision_of([x for x in given if x is not None])),
        )
        problem = with_measured_precision(problem)
        findings = examine_allowing_epsilons(problem, layer.code)
        if layer.can_move and all(x.status == "pass" for x in findings):
            findings = self._away_from_constants(problem, findings)
        return findings, precision_note(problem)

    def _away_from_constants(self, problem: Problem, findings: list[Finding]) -> list[Finding]:
        """Check once more where inputs are all 0 or all 1, which would hide a forgotten factor."""
        rng = np.random.default_rng(0)
        inputs = [
            perturbed(x, 0.3, rng) if not x.any() or (x == 1).all() else x for x in problem.inputs
        ]
        is_same = all(new is old for new, old in zip(inputs, problem.inputs, strict=True))
        if is_same or findings[0].point.moved(inputs) is None:
            return findings
        problem = with_measured_precision(replace(problem, inputs=inputs))
        pairs = zip(findings, examine_allowing_epsilons(problem, self._layer.code), strict=True)
        return [replace(new, moved=True) if new.status == "fail" else old for old, new in pairs]


def _wrong(findings: list[Finding], names: list[str], name: str) -> GradcheckReport:
    return failure(findings[names.index(name)], f"the gradient of {name} is wrong.", name)


def _missing(name: str) -> GradcheckReport:
    report = GradcheckReport("fail", f"the backward pass gave no gradient for {name}.")
    return report.adding("advice", f"Compute it or, if it needs none, pass skip=[{name!r}].")


def _wrong_shape(variable: Variable, gradient: Array) -> GradcheckReport:
    shape = variable.value.shape
    summary = f"the gradient of {variable.name} has shape {gradient.shape}, not {shape}."
    pattern = "transposed" if gradient.shape == shape[::-1] else None
    return GradcheckReport("fail", summary).with_pattern(pattern)

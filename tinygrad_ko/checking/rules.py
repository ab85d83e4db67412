"""Checking each recorded op on its own, at the values that it saw."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tinygrad_ko.autodiff.custom import GradientShapeError
from tinygrad_ko.autodiff.forward import sweep_forward
from tinygrad_ko.autodiff.reverse import gradients
from tinygrad_ko.checking.arrays import norm, random_weights, typical_size
from tinygrad_ko.checking.comparison import Claim, Finding, Point, Problem, locate
from tinygrad_ko.checking.epsilons import examine_allowing_epsilons
from tinygrad_ko.checking.precision import precision_note, with_measured_precision
from tinygrad_ko.checking.recorded import (
    from_reals,
    gradients_by_node,
    in_reals,
    leaves_at,
    nodes_of,
    real_copy,
)
from tinygrad_ko.checking.report import GradcheckReport, failure, listed, position
from tinygrad_ko.checking.slopes import EPSILON
from tinygrad_ko.core.modes import using
from tinygrad_ko.core.node import Node, between
from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.ops.shapes import concatenate

#: A function from leaf Tensors to one Tensor.
Run = Callable[[Sequence[Tensor]], Tensor]


def problem_of(run: Run, inputs: list[Array], rtol: float) -> Problem:
    """`run`, with the gradients that reverse mode gives for it."""

    def backward(arrays: list[Array], weights: Array) -> Claim:
        leaves = leaves_at(arrays)
        found = gradients_by_node(leaves, run(leaves), weights)
        # Each intermediate result is rounded, and its gradient says how much that matters.
        rounding = [norm(abs(grad * node.value)) for node, grad in found.items() if node.op]
        pairs = zip(nodes_of(leaves), arrays, strict=True)
        grads = [np.array(found[leaf]) if leaf in found else np.zeros(x.shape) for leaf, x in pairs]
        return Claim(grads, EPSILON * norm(np.array(rounding)))

    return Problem(inputs, lambda arrays: run(leaves_at(arrays))._array, backward, rtol)


def backward_pass_of(run: Run, inputs: list[Array], rtol: float) -> Problem:
    """The gradients of `run`, as a function of its inputs and then of its incoming gradient."""

    def backward_pass(tensors: Sequence[Tensor]) -> Tensor:
        *leaves, weights = tensors
        output = run(leaves)
        if not output.requires_grad:
            return wrap(np.zeros(0))
        grads = gradients(output, leaves, create_graph=True, gradient=weights)
        return concatenate(grads, axis=None)  # type: ignore[no-any-return]

    output = run(leaves_at(inputs))._array
    weights = np.where(np.isfinite(output), random_weights(output.shape), 0)
    return problem_of(backward_pass, [*inputs, weights], rtol)


def repeats(run: Run, inputs: list[Array], output: Array) -> bool:
    """Whether `run` gives `output` again."""
    return np.array_equal(run(leaves_at(inputs))._array, output, equal_nan=True)


def runs_again(op: Op) -> bool:
    """Whether `op`, like a checkpoint, repeats the user's own ops in its backward pass."""
    return op.body is not None and op not in registry


class OneOp:
    """A node as a function of those of its inputs that lie on a path."""

    def __init__(self, node: Node, path: set[Node], generators: list[Any]) -> None:
        assert node.op is not None
        self.node, self.op = node, node.op
        self.positions = [i for i, x in enumerate(node.inputs) if x in path and self.op.has_rule(i)]
        self.inputs = [real_copy(node.args[i]) for i in self.positions]
        self.parents = [x for i in self.positions if (x := node.inputs[i]) is not None]
        self.names = [f"input {i}" if len(node.args) > 1 else "its input" for i in self.positions]
        self._generators: list[Any] = []
        self.repeats = repeats(self, self.inputs, in_reals(node.value))
        if not self.repeats:  # replaying costs more than most ops do
            self._generators = generators
            self.repeats = repeats(self, self.inputs, self(leaves_at(self.inputs))._array)

    def operands(self, tensors: Sequence[Tensor]) -> list[Any]:
        """All the op's inputs, with `tensors` for those that vary."""
        varied = dict(zip(self.positions, tensors, strict=True))
        return [
            from_reals(varied[i], x) if i in varied else x for i, x in enumerate(self.node.args)
        ]

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        if not self._generators:
            return self._run(tensors)
        with dry_run(self._generators), using(observers=()):
            return self._run(tensors)

    def _run(self, tensors: Sequence[Tensor]) -> Tensor:
        result = self.node.pick(self.op(*self.operands(tensors), **self.node.params))
        return in_reals(result)  # type: ignore[no-any-return]


@dataclass
class RuleCheck:
    """Checks each op of a graph, and remembers those that could not be decided."""

    rtol: float
    order: int
    forward: bool
    generators: list[Any]
    count: int = 0
    undecided: list[tuple[Node, str]] = field(default_factory=list)  # with the reasons
    moved: list[Node] = field(default_factory=list)  # passed only near their own inputs
    affected: list[Node] = field(default_factory=list)  # get a wrong gradient from an op
    notes: dict[str, str] = field(default_factory=dict)  # lines for the report, by their label
    with_epsilon: list[Op] = field(default_factory=list)  # passed but for a stabilising epsilon

    def first_failure(self, leaves: Sequence[Tensor], output: Tensor) -> GradcheckReport | None:
        """The report of the earliest wrong op from `leaves` to `output`, if there is one."""
        path = between(nodes_of(leaves), nodes_of([output]))
        on_path, reports = set(path), dict[str, GradcheckReport]()
        for node in path:
            if node.op is None:
                continue
            self.count += 1
            one = OneOp(node, on_path, self.generators)
            report = self._check(one)
            if report is not None and node.op.name not in reports:
                inner = self._inner_failure(one)
                reports[node.op.name] = report.blaming(node, output) if inner is None else inner
        if not reports:
            return None
        first, *others = reports.values()
        return first.adding("also wrong", listed(str(report.op) for report in others))

    def _inner_failure(self, one: OneOp) -> GradcheckReport | None:
        """Look inside a checkpoint, which is only as right as the ops that it runs again."""
        if not runs_again(one.op) or one.op.body is None:
            return None
        leaves = leaves_at(one.inputs)
        return self.first_failure(
            leaves, one.node.pick(one.op.body(*one.operands(leaves), **one.node.params))
        )

    def _check(self, one: OneOp) -> GradcheckReport | None:
        if not one.repeats:
            self.undecided.append((one.node, "It gives another result at each call."))
            return None
        what = "gradient"
        try:
            problem = problem_of(one, one.inputs, self.rtol)
            report = self._judge(problem, one, what, one.names)
            if report is None and self.forward:
                what = "forward-mode derivative"
                report = _forward_failure(Point(problem, one.inputs), one)
                self.affected += one.parents if report is not None else []
            if report is None and self.order == 2:
                what, names = "second derivative", [*one.names, "its incoming gradient"]
                report = self._judge(backward_pass_of(one, one.inputs, self.rtol), one, what, names)
        except Exception as error:
            summary = f"the {what} of {one.op.name} cannot be computed."
            report = GradcheckReport(
                "fail", summary, (("error", f"{type(error).__name__}: {error}"),)
            )
            self.affected += one.parents
            if isinstance(error, GradientShapeError) and error.shape == error.expected[::-1]:
                report = report.with_pattern("transposed")
        return report

    def _judge(
        self, problem: Problem, one: OneOp, what: str, names: list[str]
    ) -> GradcheckReport | None:
        problem, op = replace(problem, can_rescale=True), one.op
        if op.body is None and op not in registry:  # the user's own NumPy code may round anywhere
            problem = with_measured_precision(problem)
            if note := precision_note(problem):
                self.notes["precision"] = f"{op.name}: {note}"
        findings = examine_allowing_epsilons(problem, [op.kernel, op.rules, op.joint_rule])
        if failures := [finding for finding in findings if finding.status == "fail"]:
            for finding in failures:
                self.affected += one.parents[finding.input : finding.input + 1] or one.parents
            return wrong_rule(failures[0], one, what, names[failures[0].input])
        for finding in findings:
            if finding.status == "inconclusive":
                self.undecided.append((one.node, finding.reason.cause))
            elif finding.note:
                self.notes["epsilon"] = f"{op.name}: {finding.note}"
                self.with_epsilon.append(op)
            elif finding.moved:
                self.moved.append(one.node)
        return None


def wrong_rule(finding: Finding, one: OneOp, what: str, name: str) -> GradcheckReport:
    """The report of a failure of one op."""
    return failure(finding, f"the {what} of {one.op.name} is wrong.", name)


def _forward_failure(point: Point, one: OneOp) -> GradcheckReport | None:
    """Forward mode must give what reverse mode, already checked, gives along any direction."""
    leaves = leaves_at(one.inputs)
    (end,) = nodes_of([one(leaves)])
    for index, (leaf, x) in enumerate(zip(nodes_of(leaves), one.inputs, strict=True)):
        gradient = point.gradients[index].ravel()

        def pushed(direction: Array, leaf: Node = leaf, x: Array = x) -> float:
            seeds, path = {leaf: direction.reshape(x.shape)}, between([leaf], [end])
            tangent = sweep_forward(seeds, path, False).get(end, 0)
            return float(np.where(point.finite, point.weights * tangent, 0).sum())

        def miss(part: Array, index: int = index) -> float:
            return pushed(part) - float(point.claimed(index, part).sum())

        direction = point.direction(index, np.flatnonzero(np.isfinite(gradient)))
        allowed = point.problem.rtol * norm(gradient) + 100 * point.rounding / typical_size(x)
        if abs(miss(direction)) > allowed:
            element = locate(direction, miss)
            value, place = pushed(point.unit(index, element)), position(element, x.shape)
            details = (
                ("element", f"{list(place)} of {one.names[index]}"),
                ("forward", f"{value:.8g}"),
                ("backward", f"{gradient[element]:.8g}, which central differences confirm"),
            )
            summary = f"the forward-mode derivative of {one.op.name} is wrong."
            return GradcheckReport("fail", summary, details, index=place, analytic=value)
    return None

"""Checking a function of Tensors: each op, then the whole, then why the two disagree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_ko.autodiff.reverse import pull
from tinygrad_ko.checking.anomaly import AnomalyError, detect_anomaly
from tinygrad_ko.checking.arrays import perturbed
from tinygrad_ko.checking.comparison import KINK, NOT_FINITE, Claim, Finding, Point, Status, examine
from tinygrad_ko.checking.epsilons import examine_allowing_epsilons
from tinygrad_ko.checking.recorded import (
    Cut,
    Recorded,
    gradients_by_node,
    leaves_at,
    nodes_of,
    real_copy,
)
from tinygrad_ko.checking.report import (
    REPEAT_ADVICE,
    GradcheckReport,
    failure,
    listed,
    nearby_note,
    undecided,
    whereabouts,
)
from tinygrad_ko.checking.rules import (
    OneOp,
    RuleCheck,
    backward_pass_of,
    problem_of,
    repeats,
    wrong_rule,
)
from tinygrad_ko.core.node import Node, ancestors, between


class WholeCheck:
    """One call of `gradcheck` on a function that records a graph."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], rtol: float, order: int, forward: bool
    ) -> None:
        self.function = Recorded(f, args)
        self.names, self.values = self.function.names, self.function.values
        self.leaves = leaves_at(self.values)
        self.output = self.function(self.leaves)
        self.cuts = self.function.cuts
        self.repeats = repeats(self.function, self.values, self.output._array)
        self.path = between(nodes_of(self.leaves), nodes_of([self.output]))
        self.rules = RuleCheck(rtol, order, forward, self.function.generators)

    def report(self) -> GradcheckReport:
        """Run the check."""
        if not any(x.size for x in self.values) or not self.output.size:
            reason = "its result is empty" if self.values else "it has no float argument"
            return GradcheckReport("inconclusive", f"there is nothing to check in f: {reason}.")
        report = self.rules.first_failure(self.leaves, self.output)
        if report is not None:
            return self._with_affected(report)
        if not self.repeats:
            summary = "f gives another result at each call, though each op is right on its own."
            report = GradcheckReport("inconclusive", summary, (("advice", REPEAT_ADVICE),))
            return replace(report, inputs=dict.fromkeys(self.names, "inconclusive"))
        findings = self._examine()
        failures = [finding for finding in findings if finding.status == "fail"]
        report = self._explain(failures[0]) if failures else None
        if report is None and self.rules.order == 2:
            report = self._second_order_failure()
        if report is None:
            report = self._pass_or_inconclusive(findings)
        for label, note in self.rules.notes.items():
            report = report.adding(label, note)
        return replace(report, inputs=self._statuses(report, findings) | report.inputs)

    def _examine(self, indices: list[int] | None = None) -> list[Finding]:
        problem = problem_of(self.function, self.values, self.rules.rtol)
        weights = np.ones(self.output.shape) if self.output.size == 1 else None
        problem = replace(problem, weights=weights, thorough=False)
        return examine_allowing_epsilons(problem, self.rules.with_epsilon, indices)

    def _statuses(self, report: GradcheckReport, findings: list[Finding]) -> dict[str, Status]:
        """A status for each variable that agrees with the verdict on the whole."""
        statuses = {self.names[x.input]: x.status for x in findings}
        if report:
            return dict.fromkeys(self._used(), "pass")
        if report.status == "inconclusive":
            if all(status == "pass" for status in statuses.values()):
                return dict.fromkeys(statuses, "inconclusive")
            return {name: "inconclusive" if x == "fail" else x for name, x in statuses.items()}
        return statuses if self.path else dict.fromkeys(statuses, "fail")

    def _used(self) -> list[str]:
        on_path = set(self.path)
        return [name for name, x in zip(self.names, self.leaves, strict=True) if x._node in on_path]

    def _with_affected(self, report: GradcheckReport) -> GradcheckReport:
        """Fail the variables that lie behind a wrong rule, and check the others."""
        behind = set(ancestors(self.rules.affected))
        others = [i for i, leaf in enumerate(nodes_of(self.leaves)) if leaf not in behind]
        affected = [name for i, name in enumerate(self.names) if i not in others]
        inputs: dict[str, Status] = dict.fromkeys(self.names, "inconclusive")
        inputs |= dict.fromkeys(affected, "fail")
        if others and self.repeats:
            with suppress(Exception):  # the wrong rule may raise
                inputs |= {self.names[x.input]: x.status for x in self._examine(others)}
        return replace(report, inputs=inputs).adding("affects", listed(affected))

    def _second_order_failure(self) -> GradcheckReport | None:
        problem = backward_pass_of(self.function, self.values, self.rules.rtol)
        for finding in examine(replace(problem, thorough=False)):
            if finding.status == "fail" and not self.rules.moved:
                name = [*self.names, "the incoming gradient"][finding.input]
                report = failure(finding, "the second derivative of f is wrong.", name)
                wrong = [name] if name in self.names else self.names
                return replace(report, inputs=dict.fromkeys(wrong, "fail"))
        return None

    def _pass_or_inconclusive(self, findings: list[Finding]) -> GradcheckReport:
        values = self.output._array
        anomaly = None if np.isfinite(values).all() else self._anomaly()
        if anomaly is not None or not np.isfinite(values).any():
            report = GradcheckReport("inconclusive", "the result of f is not finite.")
            return _with_anomaly(report, anomaly).adding("advice", NOT_FINITE.advice)
        if not self.path:
            if self.cuts and values.dtype.kind == "f":
                summary = f"no gradient reaches {listed(self.names)}: the graph is cut."
                return self._with_cuts(GradcheckReport("fail", summary), self.cuts)
            summary = f"the result of f has no gradient with respect to {listed(self.names)}."
            advice = "Return a float result that is computed from them with Tensor operations."
            return GradcheckReport("inconclusive", summary).adding("advice", advice)
        doubt = undecided(findings, self.names)
        finite = all(np.isfinite(gradient).all() for gradient in findings[0].point.gradients)
        if doubt is not None and not finite:
            return _with_anomaly(doubt, self._anomaly(findings[0].point))
        # If every op is right and the graph is not cut, the chain rule makes the whole right.
        doubted = [x for x in findings if x.status == "inconclusive"]
        cuts = [cut for finding in doubted for cut in self._cuts_after(finding.input)]
        if doubt is not None and (cuts or self.rules.undecided):
            for node, reason in self.rules.undecided[:1]:
                doubt = doubt.adding("op", f"{_name(node)}: {reason}")
                doubt = replace(doubt, details=doubt.details + whereabouts(node))
            return doubt.adding("cut", str(cuts[0]) if cuts else "")
        used = self._used()
        ops = "1 op" if self.rules.count == 1 else f"{self.rules.count:,} ops"
        summary = f"checked {ops} and the gradient of {listed(used)}."
        return (
            GradcheckReport("pass", summary)
            .adding("unused", listed(name for name in self.names if name not in used))
            .adding("nearby", nearby_note(map(_name, self.rules.moved)))
            .adding("unmeasured", listed(_name(node) for node, _ in self.rules.undecided))
        )

    def _anomaly(self, point: Point | None = None) -> AnomalyError | None:
        """What first goes wrong in the forward pass or, at a `point`, in the backward pass."""
        leaves = leaves_at(self.values if point is None else point.inputs)
        try:
            if point is None:
                self.function(leaves, within=detect_anomaly())
            else:
                output = self.function(leaves)
                with detect_anomaly():
                    gradients_by_node(leaves, output, point.weights)
        except AnomalyError as error:
            return error
        return None

    def _cuts_after(self, index: int) -> list[Cut]:
        ends = nodes_of([cut.value for cut in self.cuts])
        reached = set(between(nodes_of(self.leaves)[index : index + 1], ends))
        return [cut for cut in self.cuts if cut.value._node in reached]

    def _with_cuts(self, report: GradcheckReport, cuts: list[Cut]) -> GradcheckReport:
        places = list(dict.fromkeys(map(str, cuts)))
        node = cuts[0].value._node
        details = (*(("cut by", place) for place in places[:3]), *report.details)
        output = self.output if node in self.path else cuts[0].value
        return replace(report, details=details, node=node, output=output)

    def _explain(self, finding: Finding) -> GradcheckReport:
        """Each op is right on its own, and yet the gradient of one variable is wrong."""
        point, index, name = finding.point, finding.input, self.names[finding.input]
        report = failure(finding, f"the gradient of {name} is wrong.", name)
        if not np.isfinite(point.gradients[index]).all():
            anomaly = self._anomaly(point)
            if anomaly is not None:
                report = report.adding("cause", anomaly.headline)
                return report.blaming(anomaly.node, anomaly.output)
        nearby = point.moved(
            point.with_input(index, perturbed(point.inputs[index], 1e-3, point.rng))
        )
        there = "fail" if nearby is None else nearby.check(index).status
        if there != "fail" and self.rules.moved:
            kinks = listed(map(_name, self.rules.moved))
            summary = f"{name} puts {kinks} on a kink, where the chain rule need not hold."
            report = replace(report, status="inconclusive", summary=summary, pattern=None)
            return report.adding("advice", KINK.advice)
        if there == "pass":
            return report.adding(
                "cause", "f has a branch that is taken only at exactly this point."
            )
        if cuts := self._cuts_after(index):
            summary = f"the gradient of {name} is wrong, because the graph is cut."
            return self._with_cuts(replace(report, summary=summary), cuts)
        in_context = self._failure_in_context(point)
        if in_context is not None:
            return in_context
        hooked = [node for node in self.path if node.hooks]
        cause = "A value that depends on it reaches the result outside the graph."
        if hooked:
            cause = f"A hook on the result of {_name(hooked[0])} may change the gradient."
        node = hooked[0] if hooked else self.leaves[index]._node
        output = self.output if node in self.path else self.leaves[index]
        return replace(report, node=node, output=output).adding("cause", cause)

    def _failure_in_context(self, point: Point) -> GradcheckReport | None:
        """Check what each rule gave in the real backward pass, with the gradient that it got."""
        leaves = leaves_at(point.inputs)
        output = self.function(leaves)
        incoming = gradients_by_node(leaves, output, point.weights)
        path = set(incoming)
        results = {  # all of them first, before any op runs again and changes what it has kept
            node: pull(node, grad, [x in path for x in node.inputs], False)
            for node, grad in incoming.items()
            if node.op is not None
        }
        for node, grads in results.items():
            one = OneOp(node, path, self.function.generators)
            given = [grads[i] for i in one.positions]
            pairs = zip(given, one.inputs, strict=True)
            claim = Claim([np.zeros(x.shape) if g is None else real_copy(g) for g, x in pairs])
            problem = replace(
                problem_of(one, one.inputs, self.rules.rtol),
                backward=lambda *_, claim=claim: claim,
                weights=real_copy(incoming[node]),
                can_move=False,
            )
            for finding in examine(problem):
                if finding.status == "fail":
                    cause = "Its rule keeps state between calls, or is not linear in the gradient."
                    report = wrong_rule(finding, one, "gradient", one.names[finding.input])
                    return report.blaming(node, output).adding("cause", cause)
        return None


def _name(node: Node) -> str:
    return str(node.name) if node.op is None else node.op.name


def _with_anomaly(report: GradcheckReport, anomaly: AnomalyError | None) -> GradcheckReport:
    if anomaly is None:
        return report
    details = (*report.details, ("cause", anomaly.headline), *anomaly.details)
    return replace(report, details=details, node=anomaly.node, output=anomaly.output)

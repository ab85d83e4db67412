"""What a gradient check returns, and how its findings are put into words."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tinygrad_ko.checking.comparison import Finding, Status
from tinygrad_ko.checking.patterns import diagnose
from tinygrad_ko.core.node import Node
from tinygrad_ko.core.origin import source_of
from tinygrad_ko.core.tensor import Tensor

#: The lines under a headline: a label and its text.
Details = tuple[tuple[str, str], ...]

_VERDICTS = {"pass": "passed", "fail": "failed", "inconclusive": "is inconclusive"}


@dataclass(frozen=True, repr=False, eq=False)
class GradcheckReport:
    """The result of `gradcheck`. It is true only for a pass, and `str()` explains it."""

    status: Status
    summary: str
    details: Details = ()
    op: str | None = None  #: the name of the op whose rule is wrong
    node: Node | None = None  #: that op's node, or the last one before a cut
    output: Tensor | None = None  #: a Tensor whose graph holds `node`, for `draw`
    index: tuple[int, ...] | None = None  #: the worst element
    analytic: float | None = None  #: its gradient by the backward pass
    numerical: float | None = None  #: and by central differences
    pattern: str | None = None

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __repr__(self) -> str:
        return laid_out(f"gradcheck {_VERDICTS[self.status]}: {self.summary}", self.details)

    def adding(self, label: str, text: str) -> GradcheckReport:
        """This report with one more line, unless `text` is empty."""
        return replace(self, details=(*self.details, (label, text))) if text else self

    def blaming(self, node: Node, output: Tensor) -> GradcheckReport:
        """This report, as one about the op of `node`."""
        assert node.op is not None
        details = (*whereabouts(node), *self.details)
        return replace(self, op=node.op.name, node=node, output=output, details=details)


def laid_out(headline: str, details: Details) -> str:
    """A headline over an aligned table."""
    return "\n".join([headline, *(f"  {label:<11}{text}" for label, text in details)])


def whereabouts(node: Node) -> Details:
    """The module and the user's line that made `node`."""
    source = source_of(node)
    module = (("module", node.scope.path()),) if node.scope else ()
    return (*module, *((("line", str(source)),) if source else ()))


def listed(names: Iterable[str]) -> str:
    """Distinct names with commas between them; a long list is cut short."""
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - 8} more" if len(distinct) > 8 else ""
    return ", ".join(distinct[:8]) + rest


def position(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of an element, from its place in the flattened array."""
    return tuple(map(int, np.unravel_index(flat, shape)))


def failure(finding: Finding, summary: str, name: str) -> GradcheckReport:
    """The report of a wrong gradient for the input `name`."""
    with np.errstate(all="ignore"):
        pattern, element, slope = diagnose(finding)
    x, gradient = finding.point.inputs[finding.input], finding.point.gradients[finding.input]
    index, analytic = position(element, x.shape), float(gradient.flat[element])
    place = f"{list(index)} of {name}, of shape {x.shape}," if index else f"{name},"
    moved = " (moved from the given value, where the error would not show)" * finding.moved
    # As many digits as it takes to show the difference.
    gap = abs(analytic - slope.value) / max(abs(analytic), abs(slope.value), 1e-300)
    digits = max(6, 3 - int(math.log10(gap))) if 0 < gap < 1 else 6
    details = (
        ("element", f"{place} which is {x.flat[element]:.6g}{moved}"),
        ("backward", f"{analytic + 0.0:.{digits}g}"),
        ("numerical", f"{slope.value + 0.0:.{digits}g} +/- {slope.error:.0e}"),
    )
    report = GradcheckReport(
        "fail", summary, details, None, None, None, index, analytic, slope.value, pattern
    )
    return report.adding("pattern", pattern or "")


def undecided(findings: Iterable[Finding], names: list[str]) -> GradcheckReport | None:
    """The report of the inputs on which nothing could be concluded, if there are any."""
    doubts = [finding for finding in findings if finding.status == "inconclusive"]
    if not doubts:
        return None
    summary = f"the gradient of {listed(names[x.input] for x in doubts)} cannot be checked here."
    return GradcheckReport("inconclusive", summary, (("reason", doubts[0].reason),))

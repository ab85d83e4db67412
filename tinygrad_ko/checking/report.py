"""What a gradient check returns, and how its findings are put into words."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tinygrad_ko.checking.comparison import Finding, Status
from tinygrad_ko.checking.patterns import diagnose
from tinygrad_ko.core.node import Node
from tinygrad_ko.core.origin import source_of
from tinygrad_ko.core.tensor import Tensor

#: The lines under a headline: a label and its text.
Details = tuple[tuple[str, str], ...]

_VERDICTS = {"pass": "passed", "fail": "failed", "inconclusive": "is inconclusive"}
_COLOURS = {"pass": "#1a7f37", "fail": "#cf222e", "inconclusive": "#8a6100"}
REPEAT_ADVICE = (
    "Create random generators outside the function, or give them a seed, and keep counters and "
    "clocks out of it."
)


@dataclass(frozen=True, repr=False, eq=False)
class GradcheckReport:
    """The result of `gradcheck` or `check_layer`. It is true only for a pass. Print it to read it.

    Attributes:
        status: `"pass"`, `"fail"` or `"inconclusive"`.
        summary: The verdict in one sentence.
        details: The lines under the summary, as pairs of a label and a text.
        inputs: The status of each input and parameter that was checked, by name.
        op: The name of the op whose gradient rule is wrong, or None.
        module: The name of the submodule at fault, as `named_modules` gives it, or None.
        node: The graph node of the wrong op, or the last one before the graph is cut.
        output: A Tensor whose graph holds `node`, for `draw`.
        index: The index of the worst element that was found.
        analytic: That element's gradient by the backward pass.
        numerical: That element's gradient by central differences.
        pattern: The kind of mistake, such as `"wrong sign"`, if it is a common one.

    Examples:
        >>> x = np.array([1.0, 2.0])
        >>> report = tk.gradcheck(lambda x: np.sum(x**2), x, gradient=np.array([2.0, 5.0]))
        >>> report.status, report.inputs, report.index, report.analytic
        ('fail', {'x': 'fail'}, (1,), 5.0)
    """

    status: Status
    summary: str
    details: Details = ()
    op: str | None = None
    node: Node | None = None
    output: Tensor | None = None
    index: tuple[int, ...] | None = None
    analytic: float | None = None
    numerical: float | None = None
    pattern: str | None = None
    inputs: dict[str, Status] = field(default_factory=dict)
    module: str | None = None

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __repr__(self) -> str:
        return laid_out(f"gradcheck {_VERDICTS[self.status]}: {self.summary}", self.details)

    def _repr_html_(self) -> str:
        """The report for a notebook. It inherits its text colour, to suit light and dark themes."""
        cell = "text-align:left;vertical-align:top;padding:2px 12px 2px 0;overflow-wrap:anywhere"
        rows = [(label, html.escape(text)) for label, text in self.details]
        if self.inputs:
            marks = (_badge(f"{name}: {status}", status) for name, status in self.inputs.items())
            rows.append(("inputs", " ".join(marks)))
        table = "".join(
            f'<tr style="background:none"><th style="{cell};white-space:nowrap">'
            f'{html.escape(label)}</th><td style="{cell}">{text}</td></tr>'
            for label, text in rows
        )
        return (
            f'<div style="border-left:4px solid {_COLOURS[self.status]};padding:4px 12px">'
            f"{_badge(f'gradcheck {_VERDICTS[self.status]}', self.status)} "
            f'<b>{html.escape(self.summary)}</b><table style="margin:4px 0 0">{table}</table></div>'
        )

    def adding(self, label: str, text: str) -> GradcheckReport:
        """This report with one more line, unless `text` is empty."""
        return replace(self, details=(*self.details, (label, text))) if text else self

    def with_pattern(self, pattern: str | None) -> GradcheckReport:
        """This report with the kind of mistake, if that is known."""
        return replace(self, pattern=pattern).adding("pattern", pattern or "")

    def blaming(self, node: Node, output: Tensor) -> GradcheckReport:
        """This report, as one about the op of `node`."""
        assert node.op is not None
        details = (*whereabouts(node), *self.details)
        report = replace(self, op=node.op.name, node=node, output=output, details=details)
        return replace(report, module=node.scope.path().partition(".")[2] if node.scope else None)


def _badge(text: str, status: Status) -> str:
    style = "display:inline-block;color:#fff;border-radius:4px;padding:0 6px;margin:1px 0"
    return f'<span style="{style};background:{_COLOURS[status]}">{html.escape(text)}</span>'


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


def nearby_note(names: Iterable[str]) -> str:
    """A sentence about the ops or inputs that passed at other values than the given ones."""
    text = listed(names)
    return text and f"Because of a kink or saturation, other values were used to check {text}."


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
    moved = " (the given inputs hide the error, so they were moved)" * finding.moved
    # As many digits as it takes to show the difference.
    gap = abs(analytic - slope.value) / max(abs(analytic), abs(slope.value), 1e-300)
    digits = max(6, 3 - int(math.log10(gap))) if 0 < gap < 1 else 6
    details = (
        ("element", f"{place} which is {x.flat[element]:.6g}{moved}"),
        ("backward", f"{analytic + 0.0:.{digits}g}"),
        ("numerical", f"{slope.value + 0.0:.{digits}g} +/- {slope.error:.0e}"),
    )
    return GradcheckReport(
        "fail", summary, details, index=index, analytic=analytic, numerical=slope.value
    ).with_pattern(pattern)


def undecided(findings: Iterable[Finding], names: list[str]) -> GradcheckReport | None:
    """The report of the inputs on which nothing could be concluded, if there are any."""
    doubts = [finding for finding in findings if finding.status == "inconclusive"]
    if not doubts:
        return None
    summary = f"the gradient of {listed(names[x.input] for x in doubts)} cannot be checked here."
    cause, advice = doubts[0].reason
    return GradcheckReport("inconclusive", summary, (("reason", cause), ("advice", advice)))

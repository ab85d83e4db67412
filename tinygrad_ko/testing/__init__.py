"""For your own test suites: an assertion for pytest, and strategies for Hypothesis."""

import importlib
import sys
from types import ModuleType
from typing import Any

from tinygrad_ko.checking import GradcheckReport, check_layer, gradcheck

_GRADCHECK_OPTIONS = {"order", "forward", "gradient", "upstream"}


def assert_gradients(layer: Any, /, *args: Any, **options: Any) -> GradcheckReport:
    """Check gradients, and raise the report as an `AssertionError` unless it is a pass.

    Inside a Hypothesis test, a draw for which the check is inconclusive is discarded. A test in
    which no draw can be decided still fails.

    Args:
        layer: Anything that `check_layer` or `gradcheck` takes.
        *args: Its inputs.
        **options: The keyword arguments of `check_layer`, or those of `gradcheck`.

    Returns:
        The report of the pass.

    Examples:
        >>> tk.testing.assert_gradients(tk.tanh, np.array([0.5, 2.0]), order=2).status
        'pass'
    """
    __tracebackhide__ = True  # pytest then shows the caller's line, not this one
    check = gradcheck if _GRADCHECK_OPTIONS & set(options) else check_layer
    report = check(layer, *args, **options)
    hypothesis = sys.modules.get("hypothesis")
    if report.status == "inconclusive" and hypothesis and hypothesis.currently_in_test_context():
        hypothesis.event(f"gradcheck is inconclusive: {report.summary}")
        hypothesis.reject()
    if not report:
        raise AssertionError(str(report))
    return report


def __getattr__(name: str) -> ModuleType:
    if name == "strategies":  # loaded on first use, because it imports Hypothesis
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

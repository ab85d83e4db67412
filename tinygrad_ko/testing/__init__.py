"""For users' own test suites: an assertion for pytest, and strategies for Hypothesis."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tinygrad_ko.checking import GradcheckReport, gradcheck


def assert_gradients(f: Callable[..., Any], /, *args: Any, **options: Any) -> GradcheckReport:
    """`tk.gradcheck`, but anything short of a pass is an AssertionError that holds the report."""
    __tracebackhide__ = True  # pytest then shows the caller's line, not this one
    report = gradcheck(f, *args, **options)
    if not report:
        raise AssertionError(str(report))
    return report


def __getattr__(name: str) -> ModuleType:
    if name == "strategies":  # loaded on first use, because it imports Hypothesis
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""For users' own test suites: an assertion for pytest, and strategies for Hypothesis."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "strategies":  # loaded on first use, because it imports Hypothesis
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

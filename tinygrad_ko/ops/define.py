"""Decorators that turn a reverse rule, or a function of other ops, into an `Op`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_ko.graph import Family, Op, Rule, Value


def elementwise(kernel: Callable[..., Any], *rules: Rule | None, name: str | None = None) -> Op:
    """An elementwise primitive, with one rule per input and none if it is not differentiable."""
    return Op(name or kernel.__name__, kernel, Family.ELEMENTWISE, rules)


def composite(
    *rules: Rule | None,
    family: Family = Family.GENERAL,
    joint_rule: Callable[..., Any] | None = None,
    kernel: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Callable[[Callable[..., Value]], Op]:
    """Make the decorated function of other ops a single node, with rules of its own.

    Eager mode runs the function on ndarrays, or `kernel` where NumPy has the same thing ready.
    The compiler inlines the function. Keyword parameters are static, and never arrays.
    """

    def decorate(body: Callable[..., Value]) -> Op:
        return Op(name or body.__name__.strip("_"), kernel or body, family, rules, joint_rule, body)

    return decorate

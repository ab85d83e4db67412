"""Decorators that turn a reverse rule, or a function of other ops, into an `Op`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_ko.core.op import Family, Op, register
from tinygrad_ko.core.types import Rule, Value


def primitive(
    name: str,
    kernel: Callable[..., Any],
    family: Family,
    rules: tuple[Rule | None, ...] = (),
    **fields: Any,
) -> Op:
    """A registered op that is not written from others. `fields` are those of `Op`."""
    return register(Op(name, kernel, family, rules, **fields))


def elementwise(kernel: Callable[..., Any], *rules: Rule | None, name: str | None = None) -> Op:
    """An elementwise primitive, with one rule per input and none if it is not differentiable."""
    return primitive(name or kernel.__name__, kernel, Family.ELEMENTWISE, rules)


def composite(
    *rules: Rule | None,
    family: Family = Family.GENERAL,
    joint_rule: Callable[..., Any] | None = None,
    kernel: Callable[..., Any] | None = None,
    name: str | None = None,
    has_several_results: bool = False,
) -> Callable[[Callable[..., Value]], Op]:
    """Make the decorated function of other ops a single node, with rules of its own.

    Eager mode runs the function on ndarrays, or `kernel` where NumPy has the same thing ready.
    The compiler inlines the function. Keyword parameters are static, and never arrays.
    """

    def decorate(body: Callable[..., Value]) -> Op:
        own_name = name or body.__name__.strip("_")
        op = Op(
            own_name, kernel or body, family, rules, joint_rule, body, None, has_several_results
        )
        return register(op)

    return decorate

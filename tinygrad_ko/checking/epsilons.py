"""Telling a stabilising epsilon from a bug.

A textbook's loss computes `log(y + 1e-7)`, and its backward pass ignores the 1e-7. Where `y` is
small, the two then disagree as much as after a real mistake, so no tolerance can separate the
cases. Instead, the check runs again with the tiny constants of the code made negligible. If the
disagreement goes away, and the backward pass gives what it gave before, they were its only cause.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.checking.arrays import norm
from tinygrad_ko.checking.comparison import Finding, Point, Problem, examine
from tinygrad_ko.checking.searching import reachable, slots_of

LARGEST_EPSILON = 1e-5
_SHRINK = 1e-20  # not to zero, so that log(0) and 0 / 0 stay guarded
_MAX_TRIED = 32


class _Constant(NamedTuple):
    description: str
    assign: Callable[[Any], Any]
    original: Any
    shrunk: Any


def examine_allowing_epsilons(
    problem: Problem, code: Sequence[Any], indices: Sequence[int] | None = None
) -> list[Finding]:
    """Like `examine`, but an input passes if only tiny constants in `code` keep it from that."""
    findings = examine(problem, indices)
    doubted = [x.input for x in findings if x.status != "pass"]
    if not doubted:
        return findings
    given = Point(problem, problem.inputs)
    constants = [x for x in _tiny_constants(code)[:_MAX_TRIED] if _has_effect(x, given)]
    if not constants:
        return findings
    with _shrunk(constants):
        point = given.moved(problem.inputs)
        if point is None:
            return findings
        same = [index for index in doubted if _has_same_gradient(given, point, index)]
        passed = [x.input for x in examine(problem, same) if x.status == "pass"]
    names = " and ".join(dict.fromkeys(x.description for x in constants))
    note = f"The gradient is right except for {names}, which is taken as a stabilising epsilon."
    return [replace(x, status="pass", note=note) if x.input in passed else x for x in findings]


def _has_same_gradient(before: Point, after: Point, index: int) -> bool:
    """False where the constant is no guard, but a scale or a threshold."""
    old, new = before.gradients[index], after.gradients[index]
    usual = norm(old) / np.sqrt(old.size)
    return bool(usual and (abs(new - old) <= 0.01 * (abs(old) + usual)).all())


def _has_effect(constant: _Constant, given: Point) -> bool:
    with _shrunk([constant]):
        point = given.moved(given.inputs)
    if point is None:
        return False
    pairs = zip([given.output, *given.gradients], [point.output, *point.gradients], strict=True)
    return not all(np.array_equal(old, new, equal_nan=True) for old, new in pairs)


@contextmanager
def _shrunk(constants: list[_Constant]) -> Iterator[None]:
    with ExitStack() as stack:
        if "jax" in sys.modules:  # its compiled functions would keep the old values
            stack.enter_context(sys.modules["jax"].disable_jit())
        for constant in constants:
            stack.callback(constant.assign, constant.original)
            constant.assign(constant.shrunk)
        yield


def _tiny_constants(code: Sequence[Any]) -> list[_Constant]:
    found = []
    for holder in reachable(code):
        places = [(slot.name, slot.value, slot.assign) for slot in slots_of(holder)]
        places = [place for place in places if _is_tiny(place[1])]
        if isinstance(holder, FunctionType):
            places += [
                (holder.__qualname__, getattr(holder, field), partial(setattr, holder, field))
                for field in ("__code__", "__defaults__")
            ]
        for name, value, assign in places:
            numbers: list[float] = []
            shrunk = _with_shrunk_numbers(value, numbers)
            if numbers:
                found.append(_Constant(f"the {numbers[0]:.3g} in {name}", assign, value, shrunk))
    return found


def _is_tiny(value: Any) -> bool:
    return issubclass(type(value), float | np.floating) and bool(0 < value <= LARGEST_EPSILON)


def _with_shrunk_numbers(value: Any, numbers: list[float]) -> Any:
    """A copy of a number, a tuple or a code object. Its tiny numbers are added to `numbers`."""
    if _is_tiny(value):
        numbers.append(value)
        return value * _SHRINK
    if type(value) is tuple:
        return tuple(_with_shrunk_numbers(item, numbers) for item in value)
    if type(value) is CodeType:
        return value.replace(co_consts=_with_shrunk_numbers(value.co_consts, numbers))
    return value

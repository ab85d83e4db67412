"""Checks that a Program is well formed and well typed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_ko.core.op import registry
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.shapes import shape_rule


def verify(program: Program) -> None:
    """Raise unless each variable is defined once, before its uses, with the type its op gives."""
    defined = {*program.inputs, *program.constants}
    if len(defined) != len(program.inputs) + len(program.constants):
        raise TypeError("A variable stands twice among the inputs and the constants.")
    for equation in program.primitives():
        name = equation.op.name
        _require_defined(equation.variables, defined, f"an operand of {name}")
        if not defined.isdisjoint(equation.results):
            raise TypeError(f"A result of {name} is defined twice.")
        defined.update(equation.results)
        for body in equation.bodies:
            verify(body)
        if equation.op in registry and equation.op.body is None:
            _check_types(equation)
    for equation in program.equations:
        _require_defined(equation.results, defined, f"a result of {equation.op.name}")
    _require_defined(program.outputs, defined, "an output")


def _require_defined(variables: Sequence[Var], defined: set[Var], role: str) -> None:
    if not defined.issuperset(variables):
        raise TypeError(f"A variable is {role} before it is defined.")


def _check_types(equation: Equation) -> None:
    op = equation.op
    operands = [np.zeros(x.shape, x.dtype) if type(x) is Var else x for x in equation.operands]
    with np.errstate(all="ignore"):
        results = map(np.asarray, op.listed(shape_rule(op)(*operands, **equation.params)))
    expected = [(x.shape, x.dtype) for x in results]
    found = [(x.shape, x.dtype) for x in equation.results]
    if found != expected:
        raise TypeError(f"{op.name} gives {expected}, but its results are declared as {found}.")

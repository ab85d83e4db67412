"""A `Program`: what a function computes, as typed equations, free of Python and of values."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import Origin
from tinygrad_ko.core.types import Array, Params, Shape


class Var(NamedTuple):
    """Stands for one array. Variables are numbered in order of appearance."""

    number: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"v{self.number}"


class Equation(NamedTuple):
    """`results = op(*operands, **params)`. An operand is a variable or a Python number.

    A parameter may be another Program, such as the body of a loop.
    """

    op: Op
    operands: tuple[Var | float, ...]
    params: Params
    results: tuple[Var, ...]
    #: If the op was recorded for differentiation: for each result, a node with its name and hooks.
    nodes: tuple[Node | None, ...] = ()
    #: Where the function called the op. None for an equation that the tracer added itself.
    origin: Origin | None = None
    #: For a composite, the primitives that compute the same results, if the tracer looked inside.
    expansion: Sequence[Equation] = ()

    @property
    def result(self) -> Var:
        """The result of an op that has only one."""
        (result,) = self.results
        return result

    @property
    def variables(self) -> list[Var]:
        """The operands that are not numbers."""
        return [x for x in self.operands if type(x) is Var]

    @property
    def bodies(self) -> list[Program]:
        """The parameters that are Programs."""
        return [x for x in self.params.values() if type(x) is Program]


@dataclass(eq=False, repr=False)
class Program:
    """Each variable is an input, a constant, or the result of one equation. `str()` lists them."""

    inputs: list[Var]
    equations: list[Equation]
    outputs: list[Var]
    constants: dict[Var, Array] = field(default_factory=dict)
    #: The inputs that are kept from call to call, such as weights.
    state: list[Var] = field(default_factory=list)

    def primitives(self) -> list[Equation]:
        """The equations, with each composite replaced by its expansion."""
        return [part for equation in self.equations for part in equation.expansion or [equation]]

    def computing(self, outputs: Sequence[Var]) -> Program:
        """The same inputs, with only the equations that `outputs` need."""
        return Program(self.inputs, needed_for(outputs, self.equations), [*outputs], self.constants)

    @functools.cached_property
    def last_uses(self) -> list[set[Var]]:
        """For each equation, the variables that nothing needs after it."""
        later, found = set(self.outputs), []
        for equation in reversed(self.equations):
            found.append({*equation.variables, *equation.results} - later)
            later.update(equation.variables)
        return found[::-1]

    def is_like(self, other: Program) -> bool:
        """Whether `other` computes the same, though it was traced apart."""
        return _signature(self) == _signature(other)

    def __repr__(self) -> str:
        return "\n".join(_lines(self))


def needed_for(
    variables: Iterable[Var], equations: Sequence[Equation], checks: bool = False
) -> list[Equation]:
    """Those of `equations` that `variables` depend on; with `checks`, also those that may fail."""
    needed, kept = set(variables), []
    for equation in reversed(equations):
        parts = equation.expansion or [equation]
        if not needed.isdisjoint(equation.results) or (checks and any(map(may_fail, parts))):
            kept.append(equation)
            needed.update(equation.variables)
    return kept[::-1]


def renamed(equations: Sequence[Equation], names: Mapping[Any, Var]) -> list[Equation]:
    """`equations`, with each operand that is a key of `names` replaced."""

    def rename(equation: Equation) -> Equation:
        if not equation.expansion and names.keys().isdisjoint(equation.operands):
            return equation
        operands = tuple([names.get(x, x) for x in equation.operands])
        return equation._replace(operands=operands, expansion=[*map(rename, equation.expansion)])

    return list(map(rename, equations))


def may_fail(equation: Equation) -> bool:
    """Whether some values make `equation` raise, so that it counts even if nothing uses it."""
    inner = (part for body in equation.bodies for part in body.primitives())
    return equation.op.may_fail or any(map(may_fail, inner))


def _signature(program: Program) -> list[Any]:
    bodies = [body for each in program.primitives() for body in each.bodies]
    flat = Program(program.inputs, program.primitives(), program.outputs, program.constants)
    constants = [value.tobytes() for value in program.constants.values()]
    return [_lines(flat), constants, *map(_signature, bodies)]


def _lines(program: Program) -> list[str]:
    shown: set[Var] = set()

    def declared(var: Var) -> str:
        shown.add(var)
        kind = "bool" if var.dtype == bool else f"{var.dtype.kind}{8 * var.dtype.itemsize}"
        return f"{var}: {kind}[{', '.join(map(str, var.shape))}]"

    def used(operand: Var | float) -> str:
        if type(operand) is Var and operand not in shown and operand in program.constants:
            value = program.constants[operand]
            lines.append(f"  {declared(operand)} = {value if value.size == 1 else 'constant'}")
        return repr(operand)

    lines = [f"program({', '.join(map(declared, program.inputs))}):"]
    for op, operands, params, results, *_ in program.equations:
        bodies = {key: value for key, value in params.items() if type(value) is Program}
        arguments = list(map(used, operands))
        arguments += [f"{key}={value!r}" for key, value in params.items() if key not in bodies]
        lines.append(f"  {', '.join(map(declared, results))} = {op.name}({', '.join(arguments)})")
        for key, body in bodies.items():
            first, *rest = _lines(body)
            lines += [f"    {key} = {first}", *[f"    {line}" for line in rest]]
    outputs = ", ".join(map(used, program.outputs))
    return [*lines, f"  return {outputs}"]

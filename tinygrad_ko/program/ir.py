"""A traced function: a straight list of ops, free of Python and of values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.modes import using
from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.tensor import as_tensor, needs_grad
from tinygrad_ko.core.types import Array, Shape, Value


class Var(NamedTuple):
    """Stands for one array. Vars are numbered in order of appearance."""

    number: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Equation(NamedTuple):
    """`result = op(*operands, **params)`, where an operand is a var or a Python number."""

    op: Op
    operands: tuple[Var | float, ...]
    params: dict[str, Any]
    result: Var
    tracked: tuple[bool, ...]  # which operands the op was recorded for differentiation in
    call: int  # the position in `Program.calls` of the op whose body this one is part of

    @property
    def opaque(self) -> bool:
        return is_opaque(self.op)


def is_opaque(op: Op) -> bool:
    """Whether the kernel is someone else's code, which may do anything, so must run each time."""
    return op not in registry


@dataclass
class Program:
    """`calls` are the ops as the program called them; `primitives` has the composites inlined."""

    calls: list[Equation]
    primitives: list[Equation]
    inputs: list[Var]
    constants: dict[Var, Array]
    aliases: dict[Var, Var]
    outputs: list[Var]
    #: The inputs that are Tensors kept from call to call, such as weights.
    state: list[Var]
    #: The positions of the calls that only do arithmetic on what the program takes for numbers.
    number_calls: set[int]

    def replay(self, inputs: Sequence[Value], output: Var) -> Value:
        """Compute `output` eagerly, recording what the traced function recorded."""
        values: dict[Var, Value] = dict(zip(self.inputs, inputs, strict=True))
        values.update((var, as_tensor(array)) for var, array in self.constants.items())
        for equation in self.needed_for([output], self.calls):
            operands: list[Value] = [
                values[self.resolve(x)] if type(x) is Var else x for x in equation.operands
            ]
            pairs = zip(operands, equation.tracked, strict=True)
            operands = [x.detach() if needs_grad(x) and not tracked else x for x, tracked in pairs]
            with using(records=any(equation.tracked)):
                values[equation.result] = equation.op(*operands, **equation.params)
        return values[self.resolve(output)]

    def resolve(self, var: Any) -> Any:
        """The var that holds the value of `var`. A number is left as it is."""
        while var in self.aliases:
            var = self.aliases[var]
        return var

    def needed_for(self, variables: Sequence[Var], equations: Sequence[Equation]) -> list[Equation]:
        """Those of `equations` that `variables` depend on."""
        needed, kept = set(map(self.resolve, variables)), []
        for equation in reversed(equations):
            if equation.result in needed:
                kept.append(equation)
                needed.update(self.resolve(x) for x in equation.operands if type(x) is Var)
        return kept[::-1]

"""Remembers the primitives of one of our composites, so that a like use need not run its body."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.origin import current_origin, is_ours
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Params, Shape, Value
from tinygrad_ko.program.ir import Equation, Var


def key_of(op: Op, operands: Sequence[Value], variables: list[Var], params: Params) -> Any:
    """Equal for uses that expand alike. None for a user's body, which may read anything."""
    is_pure = isinstance(op.body, FunctionType) and is_ours(op.body.__code__, op.body.__globals__)
    if not is_pure or np.ndarray in map(type, operands):
        return None
    types = [
        (type(x), x.shape, x.dtype, x._array.strides) if isinstance(x, Tensor) else repr(x)
        for x in operands
    ]
    return op, *types, *map(variables.index, variables), repr(params)


class Expansion(NamedTuple):
    """One use. The variables that it made have the numbers `made`."""

    operands: list[Var]
    equations: list[Equation]
    made: range
    results: list[tuple[Var, Shape]]  # with their strides

    def is_closed(self, arrays: Sequence[Array]) -> bool:
        """Whether it needs only its operands, and its results, `arrays`, are dense."""
        own = {var for equation in self.equations for var in equation.results}
        used = {var for equation in self.equations for var in equation.variables}
        is_pure = all(x.op in registry and not x.bodies for x in self.equations)
        is_dense = all(x.size and np.empty_like(x).strides == x.strides for x in arrays)
        return (
            is_pure and is_dense and len(own) == len(self.made) and used <= {*own, *self.operands}
        )

    def repeated(self, operands: list[Var], first: int) -> tuple[list[Equation], list[Var]]:
        """The equations and the results of a use on `operands`, numbered from `first`."""
        names: dict[Var | float, Var] = dict(zip(self.operands, operands, strict=True))
        equations, shift, origin = [], first - self.made.start, current_origin()
        for op, inputs, params, results, *_ in self.equations:
            new = tuple([Var(number + shift, shape, dtype) for number, shape, dtype in results])
            inputs = tuple([names.get(x, x) for x in inputs])
            equations.append(Equation(op, inputs, params, new, (), origin))
            names.update(zip(results, new, strict=True))
        return equations, [names[var] for var, _ in self.results]

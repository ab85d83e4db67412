"""Gradients of which few rows are not zero, such as an embedding's, are left as those rows."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.lower.overwriting import is_sparse
from tinygrad_ko.core.types import Array, Shape
from tinygrad_ko.ops.elementwise import add, identity
from tinygrad_ko.ops.indexing import scatter_add
from tinygrad_ko.program.ir import Equation, Var


class SparseRows:
    """Stands in a Tensor's `_grad` until something asks for the dense array."""

    __slots__ = ("_arrays", "_shape")

    def __init__(self, shape: Shape, *values_and_indices: Array) -> None:
        self._shape, self._arrays = shape, values_and_indices

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        rows = np.concatenate([x.reshape(-1, *self._shape[1:]) for x in self._arrays[::2]])
        indices = np.concatenate(self._arrays[1::2], axis=None, dtype=np.intp, casting="unsafe")
        return np.asarray(scatter_add(rows, indices, shape=self._shape), dtype)


def _rows_of(var: Var, makers: dict[Var, Equation]) -> list[Var]:
    """The values and the indices of the rows that add up to `var`; none if it is dense."""
    found, pending = [], [var]
    while pending:
        maker = makers.get(pending.pop())
        if maker is None or len(maker.variables) < len(maker.operands):
            return []
        if maker.op is scatter_add and len(maker.operands) == 2:
            values, indices = maker.variables
            if values.shape != indices.shape + var.shape[1:]:
                return []
            found += maker.variables
        elif maker.op in (add, identity) and all(x[1:] == var[1:] for x in maker.variables):
            pending += maker.variables
        else:
            return []
    written = sum(math.prod(values.shape) for values in found[::2])
    return found if is_sparse(written, math.prod(var.shape)) else []


def with_sparse_gradients(capture: Capture) -> Capture:
    """`capture`, with such rows as outputs. One takes the gradient's place; the rest come last."""
    primitives = capture.program.primitives()
    if not any(equation.op is scatter_add for equation in primitives):
        return capture
    makers = {equation.results[0]: equation for equation in primitives}
    outputs, rows = list(capture.program.outputs), {}
    for position, effect in capture.effect_outputs().items():
        is_padded = capture.padding is not None and position in capture.padding.crops
        if (
            effect.kind == "grad"
            and not is_padded
            and (found := _rows_of(outputs[position], makers))
        ):
            rows[position] = [position, *range(len(outputs), len(outputs) + len(found) - 1)]
            outputs[position], *others = found
            outputs += others
    program = dataclasses.replace(capture.program, outputs=outputs)
    return dataclasses.replace(capture, program=program, sparse_gradients=rows)

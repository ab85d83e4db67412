"""Lets a gradient flow through the result of a compiled function, as through any op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.autodiff.reverse import gradients
from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.capture.errors import JitError
from tinygrad_ko.core.modes import enable_grad, is_grad_enabled, no_grad
from tinygrad_ko.core.op import Family, Op, attach
from tinygrad_ko.core.tensor import Tensor, as_tensor, needs_grad, wrap
from tinygrad_ko.core.types import Array, Value
from tinygrad_ko.program.ir import Program, needed_for, renamed
from tinygrad_ko.program.replay import replay


class Differentiator:
    """One result as an op of the function's inputs. Its rule is the program, replayed and compiled.

    Like `checkpoint`, it keeps only the inputs and computes the forward values again.
    """

    def __init__(self, capture: Capture, index: int, jit: Callable[..., Any]) -> None:
        result = capture.results[index]
        # The other results are inputs too, so that the graph runs through them as it does eagerly.
        others = {capture.results[position]: position for position in capture.differentiable}
        computed = others.keys() - {result, *capture.program.inputs}
        cuts = {var: var._replace(number=-1 - var.number) for var in sorted(computed)}
        equations = needed_for([result], renamed(capture.program.equations, cuts))
        used = {var for equation in equations for var in equation.variables}
        cuts = {var: cut for var, cut in cuts.items() if cut in used}
        inputs = [*capture.program.inputs, *cuts.values()]
        program = Program(inputs, equations, [result], capture.program.constants)
        #: The positions of the results that this one was computed from.
        self.earlier_results = [others[var] for var in cuts]
        self._allowed = capture.differentiable[index]

        def value(*inputs: Value) -> Value:
            with no_grad():
                return np.array(replay(program, [as_tensor(x) for x in inputs])[0])

        def pullback(needed: tuple[bool, ...], grad: Value, inputs: Sequence[Value]) -> list[Value]:
            is_recorded = is_grad_enabled()
            with enable_grad():
                tensors = [as_tensor(x).copy() for x in inputs]
                wanted = [
                    x.requires_grad_() for x, need in zip(tensors, needed, strict=True) if need
                ]
                (output,) = replay(program, tensors)
                found = iter(gradients(output, wanted, is_recorded, gradient=grad))
            return [next(found) if need else None for need in needed]

        self._pullback, self._compiled = pullback, jit(pullback, defer=False)
        self._op = Op(f"jit({capture.call.name})", value, Family.GENERAL, joint_rule=self._rule)

    def __call__(self, value: Array, holders: list[Any], arrays: list[Array]) -> Tensor:
        operands = [
            wrap(array, holder._node) if isinstance(holder, Tensor) else array
            for holder, array in zip(holders, arrays, strict=True)
        ]
        if not any(map(needs_grad, operands)):
            return wrap(value)
        result: Tensor = attach(self._op, operands, {}, value)
        return result

    def _rule(self, needed: Sequence[bool], grad: Value, out: Value, *inputs: Value) -> list[Value]:
        if not self._allowed:
            raise JitError(
                f"This result of {self._op.name} cannot be differentiated from outside, since the "
                "function updates its parameters or sets hooks. Call backward() inside it."
            )
        if isinstance(grad, Tensor):
            return self._pullback(tuple(needed), grad, inputs)
        grads = self._compiled(tuple(needed), grad, inputs)
        return [x._array if isinstance(x, Tensor) else x for x in grads]

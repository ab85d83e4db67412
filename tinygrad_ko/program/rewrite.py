"""Making one Program from another, by writing some of its primitives from other ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.modes import using
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.program.abstract import AbstractTracer, placeholder
from tinygrad_ko.program.ir import Equation, Program, Var


class Rewriter:
    """A subclass says in `rewrite` what to emit for each primitive.

    Each equation of the result keeps its place, with what was emitted for it as its expansion.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.constants = program, dict(program.constants)
        self.emitted: list[Equation] = []
        self._bodies: dict[Program, tuple[Program, dict[Var, Var]]] = {}
        results = [var for equation in program.primitives() for var in equation.results]
        self._last = max(
            (x.number for x in (*program.inputs, *self.constants, *results)), default=0
        )

    def rewrite(self, equation: Equation) -> None:
        raise NotImplementedError

    def boundary(self, var: Var) -> Var:
        """What stands for an input or an output."""
        return var

    def run(self) -> Program:
        inputs, equations = list(map(self.boundary, self.program.inputs)), []
        for equation in self.program.equations:
            self.emitted = []
            for part in equation.expansion or [equation]:
                self.rewrite(self._with_bodies_rewritten(part))
            equations.append(equation._replace(expansion=self.emitted))
        outputs = list(map(self.boundary, self.program.outputs))  # joins the last expansion
        state = list(map(self.boundary, self.program.state))
        return Program(inputs, equations, outputs, self.constants, state)

    def _with_bodies_rewritten(self, equation: Equation) -> Equation:
        """Equations may share a body, and name those of its variables that they keep."""
        params = dict(equation.params)
        for key, body in equation.params.items():
            if type(body) is Program:
                if body not in self._bodies:
                    self._bodies[body] = self._rewritten_body(key, body)
                params[key], names = self._bodies[body]
                if "kept" in params:
                    params["kept"] = tuple([names[var] for var in params["kept"]])
        return equation._replace(params=params)

    def _rewritten_body(self, key: str, body: Program) -> tuple[Program, dict[Var, Var]]:
        users = [x.params for x in self.program.primitives() if x.params.get(key) is body]
        ends = [*body.outputs, *[var for params in users for var in params.get("kept", ())]]
        new = type(self)(Program(body.inputs, body.equations, ends, body.constants)).run()
        equations = [part for equation in new.equations for part in equation.expansion]
        outputs, names = new.outputs[: len(body.outputs)], dict(zip(ends, new.outputs, strict=True))
        return Program(new.inputs, equations, outputs, new.constants), names

    def new_var(self, shape: Shape, dtype: Any) -> Var:
        self._last += 1
        return Var(self._last, shape, dtype)

    def constant(self, value: Array) -> Var:
        var = self.new_var(value.shape, value.dtype)
        self.constants[var] = value
        return var

    def emit(self, function: Callable[..., Sequence[Value]], operands: Sequence[Var]) -> list[Var]:
        """Append the primitives that `function` calls on `operands`, and give its results."""
        tracer, tensors = AbstractTracer(), [placeholder(var, False) for var in operands]
        names: dict[Any, Var] = dict(zip(map(tracer.add_input, tensors), operands, strict=True))
        with using(records=False, observers=(tracer,)), np.errstate(all="ignore"):
            ends = [y if isinstance(y, Tensor) else np.asarray(y) for y in function(*tensors)]
            outputs = [tracer.operand(y, False) for y in ends]
        found = {var: tensor._array for var, tensor in tracer.inputs.items() if var not in names}
        names.update((var, self.constant(x)) for var, x in (found | tracer.constants).items())
        for op, inputs, params, results, *_ in tracer.primitives:
            names.update((var, self.new_var(var.shape, var.dtype)) for var in results)
            inputs = tuple([names.get(x, x) for x in inputs])
            self.emitted.append(Equation(op, inputs, params, tuple([names[x] for x in results])))
        return [names[var] for var in outputs]

    def define(self, var: Var, value: Var) -> None:
        """Let `var`, which later equations use, be `value`."""
        self.emitted.append(Equation(identity, (value,), {}, (var,)))

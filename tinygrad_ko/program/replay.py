"""Running a Program again, op by op, on arrays or on Tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tinygrad_ko.core.modes import using
from tinygrad_ko.core.tensor import needs_grad
from tinygrad_ko.core.types import Value
from tinygrad_ko.program.ir import Equation, Program, Var

#: Runs one equation on the values of its operands, and gives what its op would give.
Interpreter = Callable[[Equation, list[Value]], Value]


def call_op(equation: Equation, operands: list[Value]) -> Value:
    """The plain interpreter."""
    return equation.op(*operands, **equation.params)


def replay(
    program: Program, inputs: Sequence[Value], interpreter: Interpreter = call_op
) -> list[Value]:
    """The outputs of `program`. Only the ops that were recorded when it was traced are recorded."""
    values: dict[Var, Value] = program.constants | dict(zip(program.inputs, inputs, strict=True))
    for equation, last_uses in zip(program.equations, program.last_uses, strict=True):
        operands = [values[x] if type(x) is Var else x for x in equation.operands]
        if equation.nodes or not any(map(needs_grad, operands)):
            results = equation.op.listed(interpreter(equation, operands))
        else:
            with using(records=False):
                results = equation.op.listed(interpreter(equation, operands))
        for result, node in zip(results, equation.nodes, strict=False):
            if node is not None and needs_grad(result):
                result._node.describe_as(node)
        values.update(zip(equation.results, results, strict=True))
        for var in last_uses:
            del values[var]
    return [values[var] for var in program.outputs]

"""Takes the complex numbers out of a Program, so that the rest of the compiler sees only reals.

Arithmetic is done on separate arrays of real and imaginary parts, which vectorises and fuses.
Inputs, outputs and NumPy's kernels have the parts side by side, as an extra axis of length 2.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.compiler.lower.complex_maths import RULES, Pair, is_nonzero
from tinygrad_ko.compiler.lower.fourier import FourierRewriter
from tinygrad_ko.core.op import Family, Op, registry
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.complex_numbers import as_pairs, from_pairs
from tinygrad_ko.ops.elementwise import identity, requirement, untracked_view, where
from tinygrad_ko.ops.fft import fourier
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.rewrite import Rewriter
from tinygrad_ko.program.trace import with_data

_COPIES = (identity, ops.stop_gradient, untracked_view)
_SELECTIONS = (where, requirement, with_data)


def without_complex(program: Program) -> Program:
    """The same function on the same memory, with each complex (...) as a real (..., 2)."""
    if not _has_complex(program):
        return program
    return _Splitter(FourierRewriter(program).run()).run()


def _is_complex(operand: Any) -> bool:
    return operand.dtype.kind == "c" if type(operand) is Var else type(operand) is complex


def _has_complex(program: Program) -> bool:
    return any(map(_is_complex, (*program.inputs, *program.outputs))) or any(
        any(map(_is_complex, (*equation.operands, *equation.results)))
        or any(map(_has_complex, equation.bodies))
        for equation in program.primitives()
    )


def _real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.empty(0, dtype).real.dtype


class _Splitter(Rewriter):
    """Each complex variable has one of the two forms, and gets the other when that is needed."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._parts: dict[Var, Pair] = {}
        self._pairs = {
            var: self.new_var((*var.shape, 2), _real_dtype(var.dtype))
            for var in filter(_is_complex, program.inputs)
        }
        for var in filter(_is_complex, program.constants):
            value = self.constants.pop(var)
            self._pairs[var] = self.constant(as_pairs(value))
            self._parts[var] = Pair(self.constant(value.real), self.constant(value.imag))

    def boundary(self, var: Var) -> Var:
        if _is_complex(var) and var not in self._pairs:
            (self._pairs[var],) = self._on_parts(lambda z: [ops.stack(z.filled(), -1)], [var])
        return self._pairs.get(var, var)

    def _parts_of(self, var: Var) -> Pair:
        if _is_complex(var) and var not in self._parts:
            self._parts[var] = Pair(*self.emit(lambda x: ops.unstack(x, -1), [self._pairs[var]]))
        return self._parts.get(var, Pair(var))

    def _on_parts(
        self, function: Callable[..., Sequence[Value]], operands: Sequence[Any]
    ) -> list[Var]:
        """Emit `function`, which takes a Pair for each operand."""
        pairs = [
            self._parts_of(x) if type(x) is Var else Pair(x.real, x.imag or None) for x in operands
        ]
        variables = list(dict.fromkeys(x for pair in pairs for x in pair if type(x) is Var))

        def of_variables(*tensors: Value) -> Sequence[Value]:
            values: dict[Any, Value] = dict(zip(variables, tensors, strict=True))
            return function(*[pair.map(lambda x: values.get(x, x)) for pair in pairs])

        return self.emit(of_variables, variables)

    def rewrite(self, equation: Equation) -> None:
        op, operands = equation.op, equation.operands
        if not any(map(_is_complex, (*operands, *equation.results))):
            self.emitted.append(equation)
        elif op is as_pairs:
            self.define(equation.result, self.boundary(equation.variables[0]))
        elif op is from_pairs:
            self._pairs[equation.result] = equation.variables[0]
        elif op in _COPIES:
            for forms in (self._pairs, self._parts):
                if operands[0] in forms:
                    forms[equation.result] = forms[operands[0]]  # type: ignore[index, assignment]
        elif op is where and _is_complex(operands[0]):
            self.rewrite(equation._replace(operands=(self._truth_of(operands[0]), *operands[1:])))
        elif op in RULES:
            self._by_rule(equation, RULES[op])
        elif op in _SELECTIONS or (
            op.family is Family.LINEAR and op in registry and op is not fourier
        ):
            self._by_rule(equation, functools.partial(_part_by_part, op))
        else:
            self._side_by_side(equation)

    def _truth_of(self, condition: Any) -> Var | bool:
        if type(condition) is not Var:
            return bool(condition)
        return self._on_parts(lambda z: [is_nonzero(z)], [condition])[0]

    def _by_rule(self, equation: Equation, rule: Callable[..., Any]) -> None:
        out, op = equation.result, equation.op
        dtype = _real_dtype(out.dtype)

        def promoted(index: int, z: Pair) -> Pair:
            if not _is_complex(out) or not op.has_rule(index):  # indices and conditions stay
                return z
            return z.map(lambda x: ops.astype(x, dtype, copy=False) if hasattr(x, "shape") else x)

        def parts(*operands: Pair) -> list[Value]:
            result = rule(*map(promoted, range(len(operands)), operands), **equation.params)
            found = [x for x in result if x is not None] if _is_complex(out) else [result]
            found = [ops.astype(x, dtype, copy=False) for x in found]
            return [x if x.shape == out.shape else ops.broadcast_to(x, out.shape) for x in found]

        results = self._on_parts(parts, equation.operands)
        if _is_complex(out):
            self._parts[out] = Pair(*results)
        else:
            self.define(out, *results)

    def _side_by_side(self, equation: Equation) -> None:
        """For an op whose bodies have been rewritten to take pairs, or else for NumPy."""
        operands = tuple([self.boundary(x) if type(x) is Var else x for x in equation.operands])
        if equation.op is fourier:  # a reshape lays it out in C order, so that lines are adjacent
            rows = self.emit(lambda x: [x.reshape(-1).reshape(x.shape)], operands)  # type: ignore[arg-type]
            operands = tuple(rows)
        for var in filter(_is_complex, equation.results):
            self._pairs[var] = self.new_var((*var.shape, 2), _real_dtype(var.dtype))
        op = equation.op if equation.bodies else _on_pairs(equation)
        results = tuple(map(self.boundary, equation.results))
        self.emitted.append(Equation(op, operands, equation.params, results))


def _part_by_part(op: Op, /, *operands: Pair, **params: Any) -> Pair:
    """An op that only moves, picks or adds elements does the same to both parts."""
    imaginary = [
        (0 if not hasattr(z.re, "shape") and z.im is None else z.filled()[1])
        if op.has_rule(index) or op is with_data
        else z.re
        for index, z in enumerate(operands)
    ]
    return Pair(op(*[z.re for z in operands], **params), op(*imaginary, **params))


def _on_pairs(equation: Equation) -> Op:
    op = equation.op
    is_pair = [type(x) is Var and _is_complex(x) for x in equation.operands]

    def kernel(*operands: Any, **params: Any) -> Any:
        arrays = [from_pairs(x) if pair else x for x, pair in zip(operands, is_pair, strict=True)]
        results = map(np.asarray, op.listed(op.kernel(*arrays, **params)))
        return tuple([as_pairs(y) if y.dtype.kind == "c" else y for y in results])

    return Op(op.name, kernel, Family.GENERAL, has_several_results=True, may_fail=op.may_fail)

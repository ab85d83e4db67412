"""Tracing without arithmetic: each result is a placeholder, made by its op's shape rule.

So a large step is not computed in NumPy first, and a loop is not run. If Python does need a
value, `evaluate` fills in the placeholders, and the kernels run from then on.
"""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.modes import using
from tinygrad_ko.core.node import new_leaf
from tinygrad_ko.core.op import Op, record, registry
from tinygrad_ko.core.tensor import Tensor, raw, wrap
from tinygrad_ko.core.types import INEXACT_KINDS, Array, Params, Shape, Value
from tinygrad_ko.program.expansions import Expansion, key_of
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.replay import replay
from tinygrad_ko.program.shapes import shape_rule, zeros
from tinygrad_ko.program.trace import Tracer

#: A placeholder of this size gets pages of its own.
_LEAST_MAPPED_BYTES = 1 << 18


class _Placeholder(NamedTuple):
    """Where a result belongs. Views may keep that memory alive after the array itself has gone."""

    memory: weakref.ref[Array]
    strides: Shape

    def fill(self, value: Array) -> None:
        if (memory := self.memory()) is not None:
            flat = memory.ravel("K")
            np.ndarray(value.shape, value.dtype, flat, 0, self.strides)[...] = value


def _memory_of(array: Array) -> Array:
    return array.base if type(array.base) is np.ndarray else array


def _on_fresh_pages(result: Any, operands: Sequence[Value]) -> Any:
    """A large new placeholder on pages of its own, which take no memory until they are written."""
    if type(result) is not np.ndarray or result.nbytes < _LEAST_MAPPED_BYTES:
        return result
    memory = _memory_of(result)
    if isinstance(memory.base, mmap.mmap):  # the shape rule has mapped it already
        return result
    is_view = any(np.may_share_memory(memory, raw(x)) for x in operands)
    if is_view or memory.nbytes != result.nbytes or min(result.strides) <= 0:
        return result
    pages = mmap.mmap(-1, result.nbytes, access=mmap.ACCESS_COPY)
    return np.ndarray(result.shape, result.dtype, pages, 0, result.strides)


class AbstractTracer(Tracer):
    """It also looks inside each composite, and notes its primitives as the equation's expansion."""

    needs_every_path = True

    def __init__(self) -> None:
        super().__init__()
        self.primitives: list[Equation] = []
        #: The variables that depend on constants alone. These are computed at once.
        self.known: set[Var] = set()
        self._placeholders: dict[Var, _Placeholder] | None = {}  # None once evaluated
        self.expansions: dict[Hashable, Expansion] = {}
        self._depth = self._expansion_start = 0

    def is_known(self, value: Value) -> bool:
        """Whether `value` is the same whatever the inputs are."""
        return not isinstance(value, Tensor) or self.var_of(value) in self.known

    def compute(self, op: Op, operands: Sequence[Value], params: Params) -> Any:
        is_known = all([self.is_known(x) for x in operands])  # noqa: C419  (each gets a variable)
        if op.body is not None:
            return self._expand(op, operands, params)
        if (op in registry or op.shape_rule) and not is_known and self._placeholders is not None:
            try:
                with np.errstate(all="ignore"):
                    result = shape_rule(op)(*map(raw, operands), **params)
                return self._unshared(_on_fresh_pages(result, operands))
            except (ValueError, IndexError, TypeError):
                pass  # the kernel words the error, if the true values give one
        if not is_known:
            self.evaluate()
        return self._unshared(self.run_kernel(op, operands, params))

    def run_kernel(self, op: Op, operands: Sequence[Value], params: Params) -> Any:
        """What the kernel gives for the true values."""
        with using(records=False, observers=(), compiles=False):
            result = record(op, operands, params)
        if isinstance(result, tuple):
            return tuple(map(raw, result))
        return result._array[()] if getattr(result, "_is_scalar", False) else result._array

    def _unshared(self, value: Any) -> Any:
        """A kernel may hand back its input, but a new value needs an array of its own."""
        if type(value) is tuple:
            return tuple(map(self._unshared, value))
        return value.view() if id(value) in self._by_array else value

    def _expand(self, op: Op, operands: Sequence[Value], params: Params) -> Any:
        assert op.body is not None
        first_var, start, results = self._count, len(self.primitives), list[Tensor]()
        variables = [self.var_of(x) for x in operands if isinstance(x, Tensor)]
        is_abstract = self._placeholders is not None and self.known.isdisjoint(variables)
        key = key_of(op, operands, variables, params) if is_abstract else None
        if key in self.expansions:
            return op.unlisted(self._repeat(self.expansions[key], variables))
        self._depth += 1
        try:
            with using(records=False, observers=(self,)):
                for result in op.listed(op.body(*operands, **params)):
                    result = result if isinstance(result, Tensor) else wrap(np.array(result))
                    var = self.var_of(result)
                    is_own = var.number >= first_var and var not in self.inputs
                    is_own = is_own and all(var != self.find(other) for other in results)
                    results.append(result if is_own else result.copy())
        except (ValueError, IndexError, TypeError):
            self.evaluate()
            self.run_kernel(op, operands, params)  # eager mode words the error
            raise
        finally:
            self._depth -= 1
        self._expansion_start = start
        arrays = [result._array for result in results]
        given = [_memory_of(x._array) for x in operands if isinstance(x, Tensor)]
        are_new = len({*map(id, given), *map(id, map(_memory_of, arrays))}) == len(
            {*map(id, given)}
        ) + len(arrays)
        if key is not None and are_new and self._placeholders is not None:
            layouts = [(self.var_of(y), y._array.strides) for y in results]
            made = range(first_var, self._count)
            expansion = Expansion(variables, self.primitives[start:], made, layouts)
            if expansion.is_closed(arrays) and self.known.isdisjoint(dict(layouts)):
                self.expansions[key] = expansion
        return op.unlisted(arrays)

    def _repeat(self, expansion: Expansion, operands: list[Var]) -> list[Array]:
        assert self._placeholders is not None
        equations, results = expansion.repeated(operands, self._count)
        self._expansion_start, arrays = len(self.primitives), []
        self.primitives += equations
        self._count += len(expansion.made)
        for var, (_, strides) in zip(results, expansion.results, strict=True):
            memory = zeros((math.prod(var.shape),), var.dtype)
            arrays.append(np.ndarray(var.shape, var.dtype, memory, 0, strides))
            self._placeholders[var] = _Placeholder(weakref.ref(_memory_of(arrays[-1])), strides)
            self.bind(wrap(arrays[-1]), var)
        return arrays

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        if op.body is not None:
            if not self._depth:
                expansion = self.primitives[self._expansion_start :]
                variables = list(map(self.var_of, results))
                equation = self.equation_for(op, operands, params, results, variables)
                self.equations.append(equation._replace(expansion=expansion))
            return
        equation = self.equation_for(op, operands, params, results)
        self.append(equation)
        if op in registry and all(map(self.is_known, operands)):
            self.known.update(equation.results)
        elif self._placeholders is not None:
            taken = {id(_memory_of(x._array)) for x in operands if isinstance(x, Tensor)}
            for var, array in zip(equation.results, map(raw, results), strict=True):
                memory = _memory_of(array)
                if id(memory) not in taken and array.flags.writeable:
                    self._placeholders[var] = _Placeholder(weakref.ref(memory), array.strides)

    def attached(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        """Adds no equation, since the ops that computed `results` have theirs."""
        for result in results:
            self.bind(result, self.var_of(result))

    def append(self, equation: Equation) -> None:
        self.primitives.append(equation._replace(nodes=()) if equation.nodes else equation)
        if not self._depth:
            self.equations.append(equation)

    def read(self, tensor: Tensor, how: str) -> None:
        if not self.is_known(tensor) and self.var_of(tensor) not in self.inputs:
            self.evaluate()

    def lacks_values(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any of `tensors` is still a placeholder, or a view of one."""
        unfilled = {id(x.memory()) for x in (self._placeholders or {}).values()}
        return any(id(_memory_of(tensor._array)) in unfilled for tensor in tensors)

    def evaluate(self) -> None:
        """Give the placeholders their true values."""
        placeholders, self._placeholders = self._placeholders, None
        if not placeholders:
            return

        def compute_and_fill(equation: Equation, operands: list[Value]) -> Value:
            value = equation.op(*operands, **equation.params)
            for var, result in zip(equation.results, equation.op.listed(value), strict=True):
                if var in placeholders:
                    placeholders[var].fill(np.asarray(raw(result)))
            return value

        program = Program(list(self.inputs), list(self.primitives), [], self.constants)
        with using(records=False, observers=(), compiles=False):
            replay(program, list(self.inputs.values()), compute_and_fill)


def placeholder(like: Any, differentiable: bool) -> Tensor:
    """Zeros with the shape and the dtype of `like`, as an input to trace a function on."""
    is_tracked = differentiable and like.dtype.kind in INEXACT_KINDS
    return wrap(np.zeros(like.shape, like.dtype), new_leaf() if is_tracked else None)

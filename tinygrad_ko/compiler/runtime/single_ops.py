"""The compiled kernel of one eager op, or of its gradients."""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.autodiff.derivatives import rerun
from tinygrad_ko.autodiff.reverse import run_rules
from tinygrad_ko.compiler.ir import memory_order
from tinygrad_ko.compiler.runtime.executable import Executable, Plan
from tinygrad_ko.compiler.runtime.workspace import BYTE, Prepared, Workspace
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.compiler.schedule.preparation import MOST_BYTES
from tinygrad_ko.compiler.schedule.updates import Roles
from tinygrad_ko.compiler.target import host
from tinygrad_ko.compiler.threads import get_num_threads
from tinygrad_ko.core.modes import using
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, as_tensor
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops.shapes import broadcast, transposed
from tinygrad_ko.program.abstract import AbstractTracer, placeholder
from tinygrad_ko.program.ir import Program, Var

_scratch = threading.local()  # one op runs at a time, so all of a thread's kernels share memory
#: By the id of a weight, what a kernel last prepared of it.
_prepared: dict[int, tuple[Kernel, Prepared]] = {}


class Storage(NamedTuple):
    """An array without gaps, whose axes lie in `order`. Some may be broadcast."""

    shape: Shape
    dtype: np.dtype[Any]
    order: Shape
    stored: Shape  # the lengths in `order`, with 1 for a broadcast axis

    @classmethod
    def dense(cls, shape: Shape, dtype: np.dtype[Any], order: Shape | None = None) -> Storage:
        order = tuple(range(len(shape))) if order is None else order
        return cls(shape, dtype, order, tuple([shape[axis] for axis in order]))

    @classmethod
    def of(cls, array: Array) -> Storage | None:
        """None for an array with gaps."""
        shape, strides = array.shape, array.strides
        lengths = [n if stride else 1 for n, stride in zip(shape, strides, strict=True)]
        order, step = memory_order(shape, strides), array.itemsize
        for axis in reversed(order):
            if lengths[axis] > 1 and strides[axis] != step:
                return None
            step *= lengths[axis]
        return cls(shape, array.dtype, order, tuple([lengths[axis] for axis in order]))

    @classmethod
    def like(cls, array: Array, shape: Shape | None = None) -> Storage:
        """A dense array, by default of the same shape, with its axes in the same order."""
        order = memory_order(array.shape, array.strides)
        return cls.dense(array.shape if shape is None else shape, array.dtype, order)

    def with_rows(self, count: int) -> Storage:
        """With a first axis of this length, if that is outermost. It stays broadcast if it is."""
        stored = count if self.stored[0] == self.shape[0] else 1
        return self._replace(shape=(count, *self.shape[1:]), stored=(stored, *self.stored[1:]))

    def unstored(self, by_stored_axis: Sequence[Any]) -> tuple[Any, ...]:
        """What is given for each axis in `order`, for each axis of the array itself."""
        return tuple([by_stored_axis[self.order.index(axis)] for axis in range(len(self.order))])

    def restored(self, stored: Value) -> Value:
        """The array itself, from its memory in the shape `self.stored`."""
        return stored.transpose(self.unstored(range(len(self.order))))

    def allocator(self) -> Callable[[], Array]:
        """Makes a new array that is stored so. A kernel takes only its address."""
        steps = [math.prod(self.stored[i + 1 :]) for i in range(len(self.stored))]
        strides = self.unstored([step * self.dtype.itemsize for step in steps])
        return functools.partial(aligned_empty, self.shape, self.dtype, 0, strides)


class Traced(NamedTuple):
    program: Program  # of the arrays as they are stored
    inputs: list[int]  # the positions of the arrays that it takes
    outputs: list[Storage | None]  # None where there is no gradient


class Use(NamedTuple):
    """An op; or its rules, if some gradients are `needed`.

    The rules' arrays are the gradient of each result, each result itself, and then the inputs.
    """

    op: Op
    needed: tuple[bool, ...] | None
    params: tuple[tuple[str, Any], ...]
    threads: int | None
    keeps_weight: bool = False  # whether what follows from the second input alone is kept
    keeps_loops: bool = False  # whether the op runs along with its rules, and gives its results too

    def trace(self, storages: Sequence[Storage | None], in_rows: int = 0) -> Traced:
        """A gradient is stored like its input. The first `in_rows` results are in C order."""
        # In a context of its own, the equations name no module, which the kernel would keep alive.
        return Context().run(self._trace, storages, in_rows)

    def _trace(self, storages: Sequence[Storage | None], in_rows: int) -> Traced:
        op, params, tracer = self.op, dict(self.params), AbstractTracer()
        stored = [x and placeholder(Var(0, x.stored, x.dtype), False) for x in storages]
        inputs = {i: tracer.add_input(x) for i, x in enumerate(stored) if x is not None}
        with using(observers=(tracer,), records=False, compiles=False), np.errstate(all="ignore"):
            values = [
                storage and broadcast(storage.restored(x), shape=storage.shape)
                for storage, x in zip(storages, stored, strict=True)
            ]
            if self.needed is None:
                results = list(map(as_tensor, op.listed(op(*values, **params))))
                models: list[Any] = [Storage.like(y._array) for y in results]
            else:
                count = (len(values) - len(self.needed)) // 2
                grad, out = op.unlisted(values[:count]), op.unlisted(values[count : 2 * count])
                args, models = values[2 * count :], list(storages[2 * count :])
                if self.keeps_loops:
                    run = rerun(lambda *xs: op.listed(op.kernel(*xs, **params)), self.needed, args)
                    results = [*run.outputs, *run.pullback(op.listed(grad))]
                    models = [*storages[:count], *models]
                else:
                    results = run_rules(op, self.needed, grad, out, args, params)
            outputs, variables = list[Storage | None](), []
            for index, (result, model) in enumerate(zip(results, models, strict=True)):
                order = None if index < in_rows else model.order
                outputs.append(
                    result if result is None else Storage.dense(result.shape, result.dtype, order)
                )
                if storage := outputs[-1]:
                    variables.append(
                        tracer.var_of(transposed(as_tensor(result), axes=storage.order))
                    )
        program = tracer.closed_program(variables, list(inputs.values()))
        used = {x for equation in program.equations for x in equation.variables}
        inputs = {position: var for position, var in inputs.items() if var in used}
        program.inputs = list(inputs.values())
        return Traced(program, list(inputs), outputs)


class Kernel:
    def __init__(self, use: Use, traced: Traced) -> None:
        self.program, self.inputs, self.outputs = traced
        steady = [self.inputs.index(1)] if use.keeps_weight and 1 in self.inputs else []
        self._plan = Plan(
            self.program,
            host(),
            use.threads or get_num_threads(),
            Roles(steady=steady, rounds_alike=True),
        )
        self.is_native = not any(stage.launches[0].is_numpy for stage in self._plan.stages)
        self._executable = Executable(self._plan) if self.is_native else None
        self._workspaces: list[Workspace] = []
        self._allocators = [x.allocator() for x in self.outputs if x is not None]
        self._absent = [position for position, x in enumerate(self.outputs) if x is None]

    def run(
        self, inputs: list[Array], weight: Tensor | None = None, into: Sequence[Array] = ()
    ) -> list[Any] | None:
        """The op's results, or a gradient or None for each input. None leaves the op to NumPy.

        No input has gaps. The first outputs are written `into` the given arrays.
        """
        if self._executable is None:
            return None
        outputs: list[Any] = [*into]
        outputs += map(operator.call, self._allocators[len(outputs) :])
        memory = getattr(_scratch, "memory", None)
        if memory is None or len(memory) < self._plan.workspace_bytes:
            memory = _scratch.memory = aligned_empty((self._plan.workspace_bytes,), BYTE)
            _scratch.address = memory.ctypes.data
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace(self._executable, borrows=True)
        workspace.borrow(_scratch.address)
        if weight is None or not self._plan.preparation.statements:
            failed = workspace.run((workspace.header, *inputs, *outputs))
        else:
            failed = self._run_prepared(workspace, inputs + outputs, weight)
        self._workspaces.append(workspace)
        for position in self._absent:
            outputs.insert(position, None)
        return None if failed else outputs

    def _run_prepared(self, workspace: Workspace, arrays: Sequence[Array], weight: Tensor) -> int:
        kernel, prepared = _prepared.get(id(weight), (None, None))
        is_current = (
            kernel is self and prepared is not None and prepared.weights[0] is weight._array
        )
        workspace.prepared = prepared if prepared and is_current else Prepared()
        failed = workspace.run((workspace.header, *arrays))
        prepared, workspace.prepared = workspace.prepared, Prepared()
        if not is_current:
            held = sum([x._plan.preparation.nbytes for x, _ in [*_prepared.values()]])
            if kernel is not None or held + self._plan.preparation.nbytes <= 2 * MOST_BYTES:
                _prepared[id(weight)] = self, prepared
                if kernel is None:
                    weakref.finalize(weight, _prepared.pop, id(weight), None)
        return failed

"""A compiled tape: its kernels loaded, and its stages written as the driver's tables."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.compiler import native
from tinygrad_ko.compiler.emit import emit
from tinygrad_ko.compiler.emit.writer import Code
from tinygrad_ko.compiler.fuse import fuse
from tinygrad_ko.compiler.ir import Buffer, Statement, View
from tinygrad_ko.compiler.kernels import Launch, Pointer
from tinygrad_ko.compiler.lower import lower
from tinygrad_ko.compiler.memory import aligned_empty, plan_memory
from tinygrad_ko.compiler.pool import shared_pool
from tinygrad_ko.compiler.schedule import Stage, schedule
from tinygrad_ko.compiler.tape import Slot, Tape
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.graph import Array


class Plan:
    """All that can be decided for `target` without running on it."""

    def __init__(self, tape: Tape, target: Target, threads: int) -> None:
        self.tape, self.target = tape, target
        self.lowered = lower(tape, target, threads)
        alarm = self.lowered.alarm
        self.stages = schedule(fuse(self.lowered.statements, alarm, target), alarm, threads)
        self.threads = max((stage.threads for stage in self.stages), default=1)
        self.memory = plan_memory(self.stages, alarm)
        self.workspace_bytes = self.memory.shared_bytes + self.threads * self.memory.scratch_bytes
        #: For each native launch, the code of its usual task and of its last one.
        self.code = {
            launch: [self._code(stage, launch, task) for task in (0, stage.tasks - 1)]
            for stage in self.stages
            for launch in stage.launches
            if launch.kernel is not None
        }

    def _code(self, stage: Stage, launch: Launch, task: int) -> Code:
        assert launch.kernel is not None
        whole = stage.tasks == 1
        return emit(
            launch.kernel if whole else launch.kernel.cut(stage.share(launch, task)), self.target
        )

    def kernels(self) -> Iterator[Code]:
        return itertools.chain.from_iterable(self.code.values())


class Program:
    """Base addresses are numbered: the external arrays, then the workspace, then zero."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.pool = plan, shared_pool()
        self.pool.ensure(plan.threads)
        self.functions = native.load(plan.kernels(), plan.target)
        self.externals = len(plan.tape.inputs) + len(plan.tape.outputs)
        self._constants: dict[Buffer, Array] = {}
        self.tables = self.write_tables()

    def write_tables(self, after: Callable[[Launch | None], list[int]] | None = None) -> Array:
        """The stages, then their calls. `after(launch)` adds calls, `after(None)` at the start."""
        stages = self.plan.stages
        heads, calls = [], list[int]()
        for stage in stages:
            starts = []
            for variant in range(1 if stage.is_even else 2):
                starts.append(4 * len(stages) + len(calls))
                calls += after(None) if after else []
                for launch in stage.launches:
                    if launch.kernel is not None:
                        calls += self._call(stage, launch, self.plan.code[launch][variant])
                        calls += after(launch) if after else []
                calls.append(0)
            heads += [stage.tasks, stage.threads, starts[0], starts[-1]]
        tables = np.array(heads + calls, np.int64)
        lists = tables[: len(heads)].reshape(-1, 4)[:, 2:]
        lists[...] = tables.ctypes.data + 8 * lists
        return tables

    def _call(self, stage: Stage, launch: Launch, code: Code) -> list[int]:
        words = [self.functions[code.body].address, code.trips, len(launch.pointers)]
        for pointer in launch.pointers:
            words += self._pointer(pointer, stage.task_step(launch, pointer))
        return words

    def _pointer(self, pointer: Pointer, step: int) -> list[int]:
        (buffer, start), memory = pointer.buffer.home(), self.plan.memory
        offset, step = (
            (start + pointer.offset) * buffer.dtype.itemsize,
            step * buffer.dtype.itemsize,
        )
        if buffer.external is not None:
            return [buffer.external, offset, step, 0]
        if buffer.constant is not None:
            if buffer not in self._constants:
                self._constants[buffer] = aligned_empty((buffer.size,), buffer.dtype)
                self._constants[buffer][:] = buffer.constant
            return [self.externals + 1, self._constants[buffer].ctypes.data + offset, step, 0]
        if buffer in memory.scratch:
            start = memory.shared_bytes + memory.scratch[buffer]
            return [self.externals, start + offset, 0, memory.scratch_bytes]
        return [self.externals, memory.shared[buffer] + offset, step, 0]


class Workspace:
    """The memory that one call at a time needs.

    `run((header, *inputs, *outputs))`, for C-contiguous arrays, is true if the alarm was raised.
    """

    def __init__(
        self, program: Program, tables: Array | None = None, allocate: Any = aligned_empty
    ) -> None:
        self._program, self._tables = program, program.tables if tables is None else tables
        self._memory: Array = allocate((program.plan.workspace_bytes,), np.dtype(np.uint8))
        self._bases = np.array([0] * program.externals + [self._memory.ctypes.data, 0], np.int64)
        self._steps: list[Array | Statement] = []
        first = 0
        for position, stage in enumerate(program.plan.stages):
            if stage.launches[0].kernel is None:
                self._steps += [self._header(first, position), stage.launches[0].statements[0]]
                first = position + 1
        self.header = self._header(first, len(program.plan.stages))
        self.run = self._run_in_segments if self._steps else program.pool.run

    def share(self, among_threads: bool) -> None:
        """Whether later runs may use the pool's workers."""
        pool = self._program.pool
        for header in (self.header, *self._steps):
            if not isinstance(header, Statement):
                header[-1] = pool.address if among_threads else pool.always_busy.ctypes.data

    def _header(self, first: int, end: int) -> Array:
        stages = self._tables.ctypes.data + 32 * first
        addresses = [self._memory.ctypes.data, self._program.pool.address]
        return np.array(
            [stages, end - first, self._bases.ctypes.data, self._program.externals, *addresses],
            np.int64,
        )

    def _run_in_segments(self, call: tuple[Any, ...]) -> int:
        run, arrays = self._program.pool.run, call[1:]
        for step in self._steps:
            if isinstance(step, Statement):
                if not self._run_through_numpy(step, arrays):
                    return 1
            elif run((step, *arrays)):
                return 1
        return run(call)

    def _run_through_numpy(self, statement: Statement, arrays: Sequence[Array]) -> bool:
        entry, views = statement.detail, iter(statement.sources)
        # Copies, since a user's kernel may keep what it is given.
        operands = [
            np.array(self._array(next(views), arrays)) if type(x) is Slot else x
            for x in entry.operands
        ]
        result = np.asarray(entry.op.kernel(*operands, **entry.params))
        if (result.shape, result.dtype) != (entry.result.shape, entry.result.dtype):
            return False
        self._array(statement.target, arrays)[...] = result
        return True

    def _array(self, view: View, arrays: Sequence[Array]) -> Array:
        buffer, start = view.buffer.home()
        view = view._replace(buffer=buffer, offset=start + view.offset)
        if buffer.external is not None:
            return view.over(arrays[buffer.external].reshape(-1))
        if buffer.constant is not None:
            return view.over(buffer.constant)
        start = self._program.plan.memory.shared[buffer]
        return view.over(self._memory[start : start + buffer.nbytes].view(buffer.dtype))

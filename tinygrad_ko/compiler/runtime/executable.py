"""A compiled program: its kernels loaded, and its stages written as the driver's tables."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.cpu.emit import emit
from tinygrad_ko.compiler.cpu.writer import Code
from tinygrad_ko.compiler.ir import Buffer, Repeat
from tinygrad_ko.compiler.kernels import Launch, Pointer
from tinygrad_ko.compiler.lower.primitives import lower
from tinygrad_ko.compiler.runtime.pool import has_pool, shared_pool
from tinygrad_ko.compiler.schedule.fuse import fuse
from tinygrad_ko.compiler.schedule.memory import aligned_empty, plan_memory
from tinygrad_ko.compiler.schedule.preparation import PREPARED, set_apart
from tinygrad_ko.compiler.schedule.stages import Stage, schedule
from tinygrad_ko.compiler.schedule.updates import Roles, segments
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.core.types import Array
from tinygrad_ko.program.ir import Program

#: The kinds of stages without tasks, as the driver numbers them.
_TO_NUMPY, _BEGIN_LOOP, _REPEAT_LOOP = range(3)


class Plan:
    """All that can be decided for `target` without running on it."""

    def __init__(
        self, program: Program, target: Target, threads: int, roles: Roles | None = None
    ) -> None:
        self.program, self.target = program, target
        roles = roles or Roles()
        self.lowered = lower(program, target, threads, () if roles.rounds_alike else roles.steady)
        self.preparation, statements = set_apart(self.lowered.statements, roles.steady)
        alarm = self.lowered.alarm
        self.stages: list[Stage] = []
        *parts, self.updates = segments(statements, alarm, target, roles)
        parts.append(fuse(self.preparation.statements, alarm, target))
        #: Where the early, the late, the undoing and the preparing stages end.
        self.ends = [self._add_stages(launches, threads) for launches in parts]
        self.threads = max((stage.threads for stage in self.stages), default=1)
        self.memory = plan_memory(self.stages, alarm)
        self.workspace_bytes = self.memory.shared_bytes + self.threads * self.memory.scratch_bytes
        #: For each native launch, the code of its usual task and of its last one.
        self.code = {
            launch: self._code(stage, launch)
            for stage in self.stages
            for launch in stage.launches
            if launch.kernel is not None
        }

    def _add_stages(self, launches: list[Launch], threads: int) -> int:
        """The stages of a loop's body stand between two that begin and repeat it."""
        alarm = self.lowered.alarm
        for stage in schedule(launches, alarm, threads):
            self.stages.append(stage)
            if (statement := stage.launches[0].statements[0]).kind == "loop":
                first = len(self.stages) - 1
                self._add_stages(fuse(statement.detail.statements, alarm, self.target), threads)
                stage.loop = first, len(self.stages)
                self.stages.append(dataclasses.replace(stage))
        return len(self.stages)

    def _code(self, stage: Stage, launch: Launch) -> list[Code]:
        kernel = launch.kernel
        assert kernel is not None
        if stage.tasks == 1:
            return [emit(kernel, self.target)] * 2
        usual, last = stage.share(launch, 0), stage.share(launch, stage.tasks - 1)
        code = emit(kernel.cut(usual), self.target)
        if last == 1 < usual == code.trips:  # a loop of one step would be written as no loop
            longer = emit(kernel.cut(usual + 1), self.target)
            if longer == code._replace(trips=usual + 1):
                return [code, code._replace(trips=1)]
        return [code, emit(kernel.cut(last), self.target)]

    @property
    def cycles(self) -> float:
        """An estimate for one call, in which a loop takes all the steps that it may."""
        total, trips = 0.0, [1]
        for position, stage in enumerate(self.stages[: self.ends[1]]):
            if stage.loop is None:
                total += trips[-1] * stage.cycles / stage.threads
            elif position == stage.loop[0]:
                loop = stage.launches[0].statements[0].detail
                trips.append(trips[-1] * (loop.trips if loop.condition is None else 1))
            else:
                trips.pop()
        return total

    def kernels(self) -> Iterator[Code]:
        return itertools.chain.from_iterable(self.code.values())


class Executable:
    """A Plan, loaded. Its tables give each pointer as a numbered base address and an offset."""

    def __init__(self, plan: Plan) -> None:
        meanwhile = None if has_pool() else shared_pool  # the driver is compiled too
        self.functions = native.load(plan.kernels(), plan.target, meanwhile)
        self.plan, self.pool = plan, shared_pool()
        self.pool.ensure(plan.threads)
        #: The first bases are the arrays that a call passes.
        self.externals = len(plan.program.inputs) + len(plan.program.outputs)
        self.workspace_base = self.externals
        self.absolute_base = self.externals + 1  # zero, so that the offset is the address
        self.prepared_base = self.externals + 2
        self._constants: dict[Buffer, Array] = {}
        #: The numbers of the base addresses that loops move, and of their counters.
        self.moving: dict[Buffer | tuple[int, int], int] = {}
        for stage in plan.stages:
            if stage.loop is not None:
                windows = stage.launches[0].statements[0].detail.windows
                for key in (stage.loop, *[window.buffer for window in windows]):
                    self.moving.setdefault(key, self.base_count)
        self.tables = self.write_tables()

    @property
    def base_count(self) -> int:
        return self.prepared_base + 1 + len(self.moving)

    def write_tables(self, after: Callable[[Launch | None], list[int]] | None = None) -> Array:
        """The stages, then their calls. `after(launch)` adds calls, `after(None)` at the start."""
        stages = self.plan.stages
        heads, calls = [], list[int]()
        for position, stage in enumerate(stages):
            starts = []
            if stage.launches[0].kernel is None:
                start, kind = 4 * len(stages) + len(calls), _TO_NUMPY
                if stage.loop is not None:
                    kind = _BEGIN_LOOP if position == stage.loop[0] else _REPEAT_LOOP
                    calls += self._loop(stage.loop, stage.launches[0].statements[0].detail)
                heads += [0, kind, start, start]
                continue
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

    def _loop(self, ends: tuple[int, int], repeat: Repeat) -> list[int]:
        condition = 0 if repeat.condition is None else self.moving[repeat.condition]
        words = [ends[0] + 1, ends[1] + 1, self.moving[ends], repeat.trips, condition]
        words.append(len(repeat.windows))
        for buffer, whole, start, step, alternates, _ in repeat.windows:
            place = self._pointer(Pointer(whole, start, False, 0, False), step)
            words += [self.moving[buffer], *place[:3], 1 if alternates else -1]
        return words

    def _call(self, stage: Stage, launch: Launch, code: Code) -> list[int]:
        words = [self.functions[code.body].address, code.trips, len(launch.pointers)]
        for pointer in launch.pointers:
            words += self._pointer(pointer, stage.task_step(launch, pointer))
        return words

    def _pointer(self, pointer: Pointer, step: int) -> list[int]:
        (buffer, start), memory = pointer.buffer.home(), self.plan.memory
        offset = (start + pointer.offset) * buffer.dtype.itemsize
        step *= buffer.dtype.itemsize
        if buffer.external == PREPARED:
            return [self.prepared_base, self.plan.preparation.offsets[buffer] + offset, step, 0]
        if buffer.external is not None:
            return [self.moving.get(buffer, buffer.external), offset, step, 0]
        if buffer.constant is not None:
            if buffer not in self._constants:
                self._constants[buffer] = aligned_empty((buffer.size,), buffer.dtype)
                self._constants[buffer][:] = buffer.constant
            return [self.absolute_base, self._constants[buffer].ctypes.data + offset, step, 0]
        if buffer in memory.scratch:
            start = memory.shared_bytes + memory.scratch[buffer]
            return [self.workspace_base, start + offset, 0, memory.scratch_bytes]
        return [self.workspace_base, memory.shared[buffer] + offset, step, 0]

"""The memory in which an executable runs, and the NumPy steps between its native segments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.compiler.ir import Statement, View
from tinygrad_ko.compiler.runtime.executable import Executable
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.core.types import Array
from tinygrad_ko.program.ir import Var


class Workspace:
    """The memory that one call at a time needs.

    `run((header, *inputs, *outputs))`, for C-contiguous arrays, is true if the alarm was raised.
    """

    def __init__(
        self, executable: Executable, tables: Array | None = None, allocate: Any = aligned_empty
    ) -> None:
        self._executable, self._tables = executable, executable.tables if tables is None else tables
        self._memory: Array = allocate((executable.plan.workspace_bytes,), np.dtype(np.uint8))
        self._bases = np.array([0] * executable.externals + [self._memory.ctypes.data, 0], np.int64)
        self._steps: list[Array | Statement] = []
        first = 0
        for position, stage in enumerate(executable.plan.stages):
            if stage.launches[0].kernel is None:
                self._steps += [self._header(first, position), stage.launches[0].statements[0]]
                first = position + 1
        self.header = self._header(first, len(executable.plan.stages))
        self.run = self._run_in_segments if self._steps else executable.pool.run

    def share(self, among_threads: bool) -> None:
        """Whether later runs may use the pool's workers."""
        pool = self._executable.pool
        for header in (self.header, *self._steps):
            if not isinstance(header, Statement):
                header[-1] = pool.address if among_threads else pool.always_busy.ctypes.data

    def _header(self, first: int, end: int) -> Array:
        stages = self._tables.ctypes.data + 32 * first
        bases, alarm = self._bases.ctypes.data, self._memory.ctypes.data
        arrays, pool = self._executable.externals, self._executable.pool.address
        return np.array([stages, end - first, bases, arrays, alarm, pool], np.int64)

    def _run_in_segments(self, call: tuple[Any, ...]) -> int:
        run, arrays = self._executable.pool.run, call[1:]
        for step in self._steps:
            if isinstance(step, Statement):
                if not self._run_through_numpy(step, arrays):
                    return 1
            elif run((step, *arrays)):
                return 1
        return run(call)

    def _run_through_numpy(self, statement: Statement, arrays: Sequence[Array]) -> bool:
        equation, views = statement.detail, iter(statement.sources)
        # Copies, since a user's kernel may keep what it is given.
        operands = [
            np.array(self._array(next(views), arrays)) if type(x) is Var else x
            for x in equation.operands
        ]
        results = equation.op.listed(equation.op.kernel(*operands, **equation.params))
        for result, target in zip(map(np.asarray, results), statement.targets, strict=True):
            if (result.shape, result.dtype) != (target.shape, target.dtype):
                return False
            self._array(target, arrays)[...] = result
        return True

    def _array(self, view: View, arrays: Sequence[Array]) -> Array:
        buffer, start = view.buffer.home()
        view = view._replace(buffer=buffer, offset=start + view.offset)
        if buffer.external is not None:
            return view.over(arrays[buffer.external].reshape(-1))
        if buffer.constant is not None:
            return view.over(buffer.constant)
        start = self._executable.plan.memory.shared[buffer]
        return view.over(self._memory[start : start + buffer.nbytes].view(buffer.dtype))

"""The memory in which an executable runs, and the NumPy steps that interrupt it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from ctypes import c_char
from typing import Any

import numpy as np

from tinygrad_ko.compiler.ir import MOVING, Statement, View
from tinygrad_ko.compiler.runtime.executable import Executable
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.compiler.schedule.preparation import PREPARED
from tinygrad_ko.core.types import Array
from tinygrad_ko.program.ir import Var

BYTE = np.dtype(np.uint8)
_ALARM, _POOL, _FIRST_STAGE = 4, 5, 6  # places in the header


class Prepared:
    """Folded, transformed and packed weights. Holding the arrays keeps them from changing."""

    def __init__(self) -> None:
        self.weights: list[Array] = []
        self.memory: Array | None = None
        self.address = 0


class Workspace:
    """The memory that one call at a time needs.

    `run((header, *inputs, *outputs))`, for C-contiguous arrays, is true if the alarm was raised.
    If the plan updates state in place, that runs only its early stages. One that `borrows` has no
    memory until `borrow` is called.
    """

    def __init__(
        self, executable: Executable, tables: Array | None = None, borrows: bool = False
    ) -> None:
        self._executable, self._tables = executable, executable.tables if tables is None else tables
        size = 1 if borrows else executable.plan.workspace_bytes
        self.memory: Array = aligned_empty((size,), BYTE)
        self._bases = np.zeros(executable.base_count, np.int64)
        self._bases[executable.workspace_base] = self._address = alarm = self.memory.ctypes.data
        stages, pool = executable.plan.stages, executable.pool
        rest = [self._bases.ctypes.data, executable.externals, alarm, pool.address, 0]
        self.header, self.late_header, self.undo_header, self._preparing_header = (
            np.array([self._tables.ctypes.data + 32 * first, end - first, *rest], np.int64)
            for first, end in itertools.pairwise([0, *executable.plan.ends])
        )
        needs_numpy = any(stage.launches[0].is_numpy for stage in stages)
        self._run = self.run = self._run_with_numpy if needs_numpy else pool.run
        self.prepared = Prepared()
        if executable.plan.preparation.statements:
            self.run = self._run_prepared

    def borrow(self, address: int, memory: Array | None = None) -> None:
        """Run in the memory at `address` from now on. NumPy steps and updates need `memory` too."""
        self.memory = memory  # type: ignore[assignment]
        if address != self._address:
            self._address = self._bases[self._executable.workspace_base] = address
            self.header[_ALARM] = self.late_header[_ALARM] = self.undo_header[_ALARM] = address

    def share(self, among_threads: bool, late: bool = False) -> None:
        """Whether later runs of the early stages, or of the late, may use the pool's workers."""
        pool, header = self._executable.pool, self.late_header if late else self.header
        header[_POOL] = pool.address if among_threads else pool.always_busy.ctypes.data

    def _run_prepared(self, call: tuple[Any, ...]) -> int:
        executable, prepared = self._executable, self.prepared
        preparation = executable.plan.preparation
        weights = [call[position + 1] for position in preparation.inputs]
        if prepared.memory is None:
            prepared.memory = aligned_empty((preparation.nbytes,), BYTE)
            prepared.address = prepared.memory.ctypes.data
        self._bases[executable.prepared_base] = prepared.address
        if not (prepared.weights and all(map(operator.is_, weights, prepared.weights))):
            prepared.weights = []  # in case of a Ctrl-C
            self._preparing_header[[_ALARM, _POOL]] = self.header[[_ALARM, _POOL]]
            executable.pool.run((self._preparing_header, *call[1:]))
            prepared.weights = weights
        return self._run(call)

    def _run_with_numpy(self, call: tuple[Any, ...]) -> int:
        """The driver stops at each stage that needs NumPy, and goes on after it."""
        while (status := self._executable.pool.run(call)) >= 2:
            stage = self._executable.plan.stages[status - 2]
            if not self._run_through_numpy(stage.launches[0].statements[0], call[1:]):
                return 1
            self.header[_FIRST_STAGE] = status - 1
        return status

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
        if buffer.external == MOVING:
            address = int(self._bases[self._executable.moving[buffer]])
            memory: Any = (c_char * buffer.nbytes).from_address(address)
            return view.over(np.frombuffer(memory, buffer.dtype))
        if buffer.external == PREPARED:
            assert self.prepared.memory is not None
            start = self._executable.plan.preparation.offsets[buffer]
            return view.over(self.prepared.memory[start : start + buffer.nbytes].view(buffer.dtype))
        if buffer.external is not None:
            return view.over(arrays[buffer.external].reshape(-1).view(buffer.dtype))
        if buffer.constant is not None:
            return view.over(buffer.constant)
        start = self._executable.plan.memory.shared[buffer]
        return view.over(self.memory[start : start + buffer.nbytes].view(buffer.dtype))

"""What one call at a time needs. The large parts are shared by all variants of a function."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tinygrad_ko.compiler.runtime.executable import Executable
from tinygrad_ko.compiler.runtime.outputs import Outputs
from tinygrad_ko.compiler.runtime.pacing import Pacer
from tinygrad_ko.compiler.runtime.updates import Updater
from tinygrad_ko.compiler.runtime.workspace import BYTE, Workspace
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.program.ir import Var

#: A variant that needs less keeps its own memory, which spares each call the borrowing.
_WORTH_SHARING_BYTES = 1 << 20


class Arena:
    """The workspace and the gradients of whichever variant is running."""

    def __init__(self) -> None:
        self.memory, self.address = np.empty(0, BYTE), 0
        self.gradients: tuple[Any, Outputs] = ([], Outputs([]))  # with their shapes and dtypes


class Shared:
    """What one function's variants share. Calls that write to state take turns by `lock`."""

    __slots__ = ("__weakref__", "arenas", "lock", "runs")
    _all: ClassVar[weakref.WeakSet[Shared]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.runs = 0  # the calls that compiled code has served
        self.arenas: list[Arena] = []  # those that no call is using
        self._all.add(self)

    @classmethod
    def renew_all(cls) -> None:
        """After a fork, as the threads that held the locks are not there."""
        for shared in cls._all:
            shared.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Shared.renew_all)


class Session:
    """State that is not updated in place alternates between two sets of arrays."""

    __slots__ = ("arena", "grads", "header", "next_state", "run", "state", "updater", "workspace")
    arena: Arena
    grads: Outputs

    def __init__(self, executable: Executable, state: Sequence[Var], workspace: Workspace) -> None:
        plan, self.workspace = executable.plan, workspace
        self.run, self.header = workspace.run, workspace.header
        if plan.threads > 1:
            self.run = Pacer(self.run, workspace.share).run
        self.state, self.next_state = Outputs(state), Outputs(state)
        self.updater = Updater(executable, workspace) if plan.updates else None


class Sessions:
    """Those of one variant. A call begins with `take()`, and ends with `give_back(session)`."""

    def __init__(
        self,
        executable: Executable,
        state: Sequence[Var],
        grads: Sequence[Var],
        arenas: list[Arena],
    ) -> None:
        self._executable, self._state, self._grads, self._arenas = executable, state, grads, arenas
        self._types, self._bytes = [var[1:] for var in grads], executable.plan.workspace_bytes
        #: Those that no call is using. Clearing the list frees their memory.
        self.idle: list[Session] = []
        shareable = self._bytes + sum(var.nbytes for var in grads)
        self._shares = shareable >= _WORTH_SHARING_BYTES
        self.bytes_each = 2 * sum(var.nbytes for var in state) + shareable * (not self._shares)
        self.bytes_each += executable.plan.preparation.nbytes
        self.take = self._take_with_arena if self._shares else self.idle.pop
        self.give_back = self._give_back_with_arena if self._shares else self.idle.append

    def new(self) -> Session:
        """For when `take` raises an IndexError."""
        if self._shares:
            workspace = Workspace(self._executable, borrows=True)
            return self._with_arena(Session(self._executable, self._state, workspace))
        session = Session(self._executable, self._state, Workspace(self._executable))
        session.grads = Outputs(self._grads)
        return session

    def _take_with_arena(self) -> Session:
        return self._with_arena(self.idle.pop())

    def _with_arena(self, session: Session) -> Session:
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = Arena()
        if len(arena.memory) < self._bytes:
            del arena.memory
            arena.memory = aligned_empty((self._bytes,), BYTE)
            arena.address = arena.memory.ctypes.data
        if self._grads and arena.gradients[0] != self._types:
            arena.gradients = self._types, Outputs(self._grads)
        session.arena, session.grads = arena, arena.gradients[1]
        session.workspace.borrow(arena.address, arena.memory)
        return session

    def _give_back_with_arena(self, session: Session) -> None:
        self._arenas.append(session.arena)
        del session.arena, session.grads, session.workspace.memory
        self.idle.append(session)

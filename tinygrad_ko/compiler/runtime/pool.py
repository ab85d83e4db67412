"""The process's one driver and its worker threads, which run no Python and hold no GIL."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.cpu.driver import LINE_WORDS, driver_source
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.compiler.target import host
from tinygrad_ko.compiler.threads import MOST_THREADS, llvm_lock

_POINTER = ctypes.c_void_p
_LOCK, _NUMBER, _POOL = 4, 5, 6  # places in a worker's cache line


def _address(function: Any) -> int:
    return ctypes.cast(function, _POINTER).value or 0


def _python(name: str, result: Any, *arguments: Any) -> Any:
    """A function of CPython's portable threading layer."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Pool:
    def __init__(self) -> None:
        code = native.object_code(driver_source(host()), host())
        self._functions = native.link(code, ["run", "work", "tick"], host())
        run, self._work, self.tick = (function.address for function in self._functions)
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object)  # releases the GIL
        self.run: Callable[[tuple[Any, ...]], int] = signature(run)
        self.run_holding_gil = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(run)
        self._lines = aligned_empty((2 + MOST_THREADS, LINE_WORDS), np.dtype(np.int64))
        self.address: int = self._lines.ctypes.data
        #: Stands in for the pool, to make a program run all its tasks itself.
        self.always_busy = np.ones(LINE_WORDS, np.int64)
        self._threads = 1
        self._clear()
        # A worker may still be spinning in this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _clear(self) -> None:
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        python = ctypes.pythonapi
        self._lock = threading.Lock()
        self._lines[:] = 0
        functions = python.PyThread_acquire_lock, python.PyThread_release_lock, give_way
        self._lines[0, 1:4] = list(map(_address, functions))

    def _restart(self) -> None:
        """Threads do not survive a fork. A child runs all tasks itself until it compiles again."""
        self._clear()
        self._threads = 1

    def ensure(self, threads: int) -> None:
        """Start workers until there are `threads`, counting the caller."""
        with self._lock:
            for number in range(self._threads, threads):
                lock = _python("PyThread_allocate_lock", _POINTER)()
                _python("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)(lock, 1)
                line = self._lines[2 + number]
                line[[_LOCK, _NUMBER, _POOL]] = lock, number, self.address
                # Should the system refuse a thread, the others take over its tasks.
                start = _python("PyThread_start_new_thread", ctypes.c_ulong, _POINTER, _POINTER)
                start(self._work, line.ctypes.data)
                self._threads = number + 1


_only_pool = functools.cache(Pool)


def has_pool() -> bool:
    return bool(_only_pool.cache_info().currsize)


def shared_pool() -> Pool:
    with llvm_lock:
        return _only_pool()

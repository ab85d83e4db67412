"""The compiler's number of threads and its locks. Kept apart from the pool, which loads LLVM."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

MOST_THREADS = 256
#: Held for a trial of a function, and for a job of LLVM's. A trial may take the second too.
tracing_lock, llvm_lock = threading.RLock(), threading.RLock()

# A child must not start amid either. The hooks are here because one that a lazy import added while
# a fork waits would miss its first half. The last to be registered is taken first.
if hasattr(os, "register_at_fork"):
    for _lock in (llvm_lock, tracing_lock):
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


def _available() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, MOST_THREADS, int(asked) if asked.isdigit() and int(asked) else cores)


#: Set by `set_num_threads`.
chosen: int | None = None


def get_num_threads() -> int:
    """By default, the cores that this process may run on, or `OMP_NUM_THREADS` if that is less."""
    return _available() if chosen is None else chosen


def set_num_threads(count: int) -> None:
    """Set how many threads `jit` functions use from now on. NumPy's BLAS keeps its own setting."""
    global chosen
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"The number of threads must be from 1 to {MOST_THREADS}, not {count}.")
    chosen = int(count)


def side_by_side(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Their results. The first runs in this thread, as does any for which no thread can start."""
    results: dict[int, Any] = {}

    def attempt(index: int) -> None:
        with contextlib.suppress(Exception):  # the caller runs it again, and gets the error
            results[index] = jobs[index]()

    started = []
    try:
        for index in range(1, len(jobs)):
            with contextlib.suppress(RuntimeError):
                (thread := threading.Thread(target=attempt, args=[index])).start()
                started.append(thread)
        results[0] = jobs[0]() if jobs else None
    finally:
        for thread in started:
            thread.join()
    return [results[i] if i in results else job() for i, job in enumerate(jobs)]

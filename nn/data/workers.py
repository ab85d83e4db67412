"""Processes that make batches. Each is asked in turn, so the order never depends on their speed."""

from __future__ import annotations

import os
import pickle
import random
import signal
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import numpy as np

import tinygrad_ko as tk

#: How far a dataset's attributes are searched for generators. A longer list holds examples.
_SEARCHED_DEPTH, _SEARCHED_LENGTH = 8, 100


class WorkerInfo(NamedTuple):
    """The worker's number, how many there are, its seed, and its own copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


class Fetcher(Protocol):
    dataset: Any
    is_stream: bool

    def begin(self) -> None:
        """Start an epoch."""

    def __call__(self, task: Any) -> list[Any]:
        """A list of one batch, or of none at the end of a stream."""


class _Begin(NamedTuple):
    seed: int


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker of a `DataLoader`, its `id`, `num_workers`, `seed` and `dataset`; else None."""
    return _info


class Workers:
    """They end with `close`, with this object, or with the process that started them."""

    def __init__(
        self, fetch: Fetcher, count: int, set_up: Callable[[int], object] | None, context: Any
    ) -> None:
        import multiprocessing

        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._processes: list[Any] = []
        self._tasks: list[Any] = []
        self._results: list[Any] = []
        self.close = weakref.finalize(
            self, _stop, os.getpid(), self._processes, self._tasks, self._results
        )
        for number in range(count):
            tasks, (results, sender) = context.Queue(), context.Pipe(duplex=False)
            arguments = fetch, number, count, set_up, tasks, sender
            process = context.Process(target=_work, args=arguments, daemon=True)
            process.start()
            sender.close()
            self._processes.append(process)
            self._tasks.append(tasks)
            self._results.append(results)

    def batches(self, tasks: Iterator[Any], seed: int, ahead: int, timeout: float) -> Iterator[Any]:
        """One epoch, with up to `ahead` batches in the making in each worker."""
        asked: deque[int] = deque()

        def ask(number: int) -> None:
            for task in tasks:
                self._tasks[number].put(pickle.dumps(task))  # here, so that a failure is seen
                asked.append(number)
                break

        for number, queue in enumerate(self._tasks):
            queue.put(pickle.dumps(_Begin(seed + number)))
        for number in list(range(len(self._tasks))) * ahead:
            ask(number)
        while asked:
            number = asked.popleft()
            for batch in self._receive(number, timeout):
                ask(number)
                yield batch

    def _receive(self, number: int, timeout: float) -> list[Any]:
        results, process = self._results[number], self._processes[number]
        try:
            is_ready = results.poll(timeout or None)
            result = results.recv() if is_ready else None
        except (EOFError, OSError):
            process.join(5)
            raise RuntimeError(
                f"Worker {number} of the DataLoader died, with the status {process.exitcode}. It "
                "may have run out of memory. On Windows and macOS, and from Python 3.14, a script "
                'must loop under `if __name__ == "__main__":`. Try num_workers=0.'
            ) from None
        if result is None:
            raise TimeoutError(f"Worker {number} of the DataLoader gave no batch in {timeout} s.")
        if isinstance(result, BaseException):
            raise result
        return list(result)


def _stop(owner: int, processes: list[Any], tasks: list[Any], results: list[Any]) -> None:
    if os.getpid() != owner:  # a forked child has a copy of the finalizer
        return
    for process, queue, connection in zip(processes, tasks, results, strict=True):
        process.kill()
        process.join()
        queue.cancel_join_thread()
        queue.close()
        connection.close()


def _work(
    fetch: Fetcher,
    number: int,
    count: int,
    set_up: Callable[[int], object] | None,
    tasks: Any,
    results: Any,
) -> None:
    global _info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which may save first
    threading.Thread(target=_end_with_parent, daemon=True).start()
    tk.set_num_threads(1)
    while True:
        try:
            task = pickle.loads(tasks.get())
            if isinstance(task, _Begin):
                _info = WorkerInfo(number, count, task.seed, fetch.dataset)
                # The copies of a stream may have to shuffle alike, in order to share it out.
                _seed(task.seed, [] if fetch.is_stream else _generators_in(fetch.dataset))
                if set_up is not None:
                    set_up(number)
                set_up = None
                fetch.begin()
            else:
                results.send(fetch(task))
        except Exception as error:
            results.send(_portable(error, number))


def _seed(seed: int, generators: list[Any]) -> None:
    """Through a hash, so that neighbouring seeds and the generators draw unlike numbers."""
    generators = [np.random, random, *generators]
    ours, *others = np.random.SeedSequence(seed).generate_state(len(generators) + 1, np.uint64)
    tk.manual_seed(int(ours))
    for generator, own in zip(generators, map(int, others), strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif generator is np.random or isinstance(generator, np.random.RandomState):
            generator.seed(divmod(own, 2**32))
        else:
            generator.seed(own)


def _generators_in(dataset: Any) -> list[Any]:
    """Those among its attributes and its transforms', of which each worker has the same copy."""
    seen, level = {id(dataset): dataset}, [dataset]
    for _ in range(_SEARCHED_DEPTH):
        members = {id(member): member for value in level for member in _members(value)}
        level = [member for key, member in members.items() if key not in seen]
        seen |= members
    kinds = np.random.Generator | np.random.RandomState | random.Random
    return [value for value in seen.values() if isinstance(value, kinds)]


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return items if len(value) <= _SEARCHED_LENGTH else ()
    return () if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {}).values()


def _end_with_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _portable(error: Exception, number: int) -> Exception:
    """`error`, with the worker's traceback, in a form that reaches the parent."""
    where = f"In worker {number} of the DataLoader:\n{''.join(traceback.format_exception(error))}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(where)
    return error

"""The processes of an `mpiexec` job, and the few ways in which they talk."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import time
from typing import Any, TypeVar

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Array

Item = TypeVar("Item")

#: MPI counts the bytes of a message in 32 bits.
_MOST_BYTES = 2**30


def _pieces(array: Array) -> list[Array]:
    """Views that together are the contiguous `array`, each fit for one message."""
    flat, step = array.reshape(-1), _MOST_BYTES // array.itemsize
    return [flat[start : start + step] for start in range(0, len(flat), step)]


class World:
    """The processes that train together. This base is one process alone."""

    rank = 0
    size = 1

    def sum(self, array: Array) -> Array:
        """The sum of every rank's `array`."""
        return array

    def gather(self, item: Item) -> list[Item]:
        """Every rank's `item`, in order."""
        return [item]

    def broadcast(self, tensors: list[tk.Tensor]) -> None:
        """Give `tensors` the values that they have on rank 0."""

    def abort(self, status: int) -> None:
        """End the other ranks, and this one with them. A process alone just carries on."""


class _MpiWorld(World):
    """No rank waits for one that is gone: an exception aborts the job, and an exit is announced."""

    def __init__(self, mpi: Any, limit_blas: Any) -> None:
        self._mpi, self._ranks = mpi, mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._ranks.rank, self._ranks.size
        self._joined = 0  # collectives so far
        self._joined_by_leaver = np.full(1, np.inf)
        self._farewell = self._ranks.Irecv(self._joined_by_leaver, (self.rank - 1) % self.size)
        self._report, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._leave)
        self._share_cores(limit_blas)

    def _share_cores(self, limit_blas: Any) -> None:
        affinity = getattr(os, "sched_getaffinity", lambda _: set(range(os.cpu_count() or 1)))
        cores, local = affinity(0), self._ranks.Split_type(self._mpi.COMM_TYPE_SHARED)
        sharing = sum(not cores.isdisjoint(others) for others in local.allgather(cores))
        local.Free()
        threads = min(max(len(cores) // sharing, 1), tk.get_num_threads())
        tk.set_num_threads(threads)
        limit_blas(threads)

    def _on_exception(self, *exception: Any) -> None:
        print(f"Rank {self.rank} of {self.size} failed, which ends the job:", file=sys.stderr)
        self._report(*exception)
        self.abort(1)

    def abort(self, status: int) -> None:
        _let_output_out()
        self._ranks.Abort(status)

    def _leave(self) -> None:
        """Tell the next rank, which either leaves too or finds that it would wait for ever."""
        if not self._mpi.Is_finalized():
            self._ranks.Send(np.full(1, float(self._joined)), (self.rank + 1) % self.size)
            self._farewell.Wait()

    def _join(self, request: Any) -> None:
        self._joined += 1
        if self._farewell and self._mpi.Request.Waitany([request, self._farewell]) == 0:
            return
        if self._joined_by_leaver[0] < self._joined:
            leaver = (self.rank - 1) % self.size
            print(f"Rank {leaver} exited while rank {self.rank} was training.", file=sys.stderr)
            self.abort(1)
        request.Wait()

    def sum(self, array: Array) -> Array:
        total = np.empty(array.shape, array.dtype)
        for ours, summed in zip(_pieces(np.ascontiguousarray(array)), _pieces(total), strict=True):
            self._join(self._ranks.Iallreduce(ours, summed))
        return total

    def gather(self, item: Item) -> list[Item]:
        self._join(self._ranks.Ibarrier())
        return list(self._ranks.allgather(item))

    def broadcast(self, tensors: list[tk.Tensor]) -> None:
        if len(set(self.gather(tuple((t.shape, t.dtype.name) for t in tensors)))) > 1:
            raise ValueError("The ranks have built different models. All must run the same script.")
        for tensor in tensors:
            values = (
                np.empty(tensor.shape, tensor.dtype)
                if self.rank
                else np.ascontiguousarray(tensor.numpy())
            )
            for piece in _pieces(values):
                self._join(self._ranks.Ibcast(piece.view(np.uint8)))
            if self.rank:
                tensor.data = values


@functools.cache
def world() -> World:
    """The job that this process belongs to, with its `.rank` and `.size`: 0 and 1 without MPI."""
    size = os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE")
    if size == "1" or (size is None and "PMIX_RANK" not in os.environ):
        return World()
    try:
        from mpi4py import MPI
        from threadpoolctl import threadpool_limits
    except ImportError as error:
        message = 'Training under mpiexec needs an extra. In the checkout: pip install ".[mpi]"'
        raise ImportError(message) from error
    if size is not None and MPI.COMM_WORLD.size != int(size):
        raise RuntimeError("This mpiexec belongs to another MPI than the one that mpi4py loaded.")
    return _MpiWorld(MPI, threadpool_limits) if MPI.COMM_WORLD.size > 1 else World()


def _let_output_out() -> None:
    """When a job ends, mpiexec drops the output that it has not yet passed on."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)


def _end_job_early(report: Any, *exception: Any) -> None:
    """Until MPI has started, MPICH ignores an exit status, and ends a job only for a signal."""
    report(*exception)
    if not world.cache_info().currsize:
        _let_output_out()
        signal.raise_signal(signal.SIGTERM)


if os.environ.get("PMI_SIZE", "1") != "1":
    sys.excepthook = functools.partial(_end_job_early, sys.excepthook)

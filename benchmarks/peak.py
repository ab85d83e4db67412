"""The machine's peak rate of multiply-adds, from a loop that does nothing else."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.cpu.writer import Writer
from tinygrad_ko.compiler.target import host

CHAINS, STEPS = 12, 10_000_000


def multiply_adds_per_second():
    """In float32, on all cores."""
    dtype, lanes, writer = np.dtype(np.float32), host().lanes(4), Writer(1)
    starts = [
        writer.load(writer.moved(writer.pointers[0], dtype, i), dtype, lanes) for i in range(CHAINS)
    ]
    ends = writer.loop(STEPS, lambda _, sums: [x.multiply_add(0.5, 1) for x in sums], starts)
    writer.store(sum(ends[1:], ends[0]), writer.pointers[0])
    (function,) = native.load([writer.finish()], host()).values()
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(function.address)

    def run(core):
        os.sched_setaffinity(0, [core])
        data = np.ones(CHAINS + lanes, dtype)
        start = time.perf_counter()
        kernel(ctypes.byref(ctypes.c_void_p(data.ctypes.data)), STEPS)
        return CHAINS * lanes * STEPS / (time.perf_counter() - start)

    cores = os.sched_getaffinity(0)
    with ThreadPoolExecutor(len(cores)) as threads:
        return max(sum(threads.map(run, cores)) for _ in range(5))

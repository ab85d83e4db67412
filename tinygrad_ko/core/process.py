"""Settings of the whole process: its allocator and its cycle collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks, so that no step faults in its arrays afresh.

    It keeps blocks up to the size of the largest that was freed so far, and 32 MB at most.
    """
    np.empty(2**25 - 2**16, np.uint8)


@contextmanager
def collection_paused() -> Iterator[None]:
    """For jobs whose many objects all live to the end: searching them only doubles the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

"""Settings of the whole process: its allocator, its cycle collector and its cache folder."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def cache_folder() -> Path:
    """Where compiled code and downloads are kept: `$TINYGRAD_KO_CACHE`, or the user's cache."""
    import platformdirs

    return Path(os.environ.get("TINYGRAD_KO_CACHE") or platformdirs.user_cache_dir("tinygrad_ko"))


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks, so that no step faults in its arrays afresh.

    It keeps blocks up to the size of the largest that was freed so far, and 32 MB at most.
    """
    np.empty(2**25 - 2**16, np.uint8)


@contextmanager
def collection_paused() -> Iterator[None]:
    """For jobs whose many objects all live to the end: searching them for cycles is wasted."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

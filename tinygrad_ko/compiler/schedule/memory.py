"""Gives each buffer a place, reusing the space of those that are no longer needed."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from ctypes import addressof, c_char
from typing import NamedTuple

import numpy as np

from tinygrad_ko.compiler.ir import Buffer, DType
from tinygrad_ko.compiler.kernels import Launch
from tinygrad_ko.compiler.schedule.stages import Stage, reach
from tinygrad_ko.core.types import Array, Shape

ALIGNMENT = 64


class MemoryPlan(NamedTuple):
    """Offsets in bytes. The workspace holds `shared`, then one block of `scratch` per thread."""

    shared: dict[Buffer, int]
    shared_bytes: int
    #: Buffers that live within one task, and so need room for only one task's part.
    scratch: dict[Buffer, int]
    scratch_bytes: int


def plan_memory(stages: Sequence[Stage], alarm: Buffer) -> MemoryPlan:
    """The alarm comes first, at offset 0."""
    uses: dict[Buffer, set[tuple[Stage, int | None]]] = defaultdict(set)
    for stage in stages:
        for launch in stage.launches:
            for pointer in launch.pointers:
                home = pointer.buffer.home()[0]
                if home.external is None and home.constant is None:
                    uses[home].add((stage, None if home.contents else reach(launch, pointer)))
    local = {b for b, kinds in uses.items() if len(kinds) == 1 and next(iter(kinds))[1] is not None}

    scratch: dict[Buffer, int] = {}
    scratch_bytes, shared_needs = 0, []
    for stage in stages:
        local_needs = [_task_bytes(stage, launch, local) for launch in stage.launches]
        scratch_bytes = max(scratch_bytes, _allocate(local_needs, scratch))
        homes = [p.buffer.home()[0] for launch in stage.launches for p in launch.pointers]
        shared_needs.append({b: b.nbytes for b in homes if b in uses and b not in local})
    shared: dict[Buffer, int] = {}
    steps = [{alarm: 1}, *shared_needs, {alarm: 1}]
    shared_bytes = _allocate(steps, shared)
    # Where space is reused only by buffers of the same size, each part stays with one thread.
    alike: dict[Buffer, int] = {}
    if (alike_bytes := _allocate_alike(steps, alike)) <= 1.5 * shared_bytes + (4 << 20):
        shared, shared_bytes = alike, alike_bytes
    return MemoryPlan(shared, shared_bytes, scratch, scratch_bytes)


def _task_bytes(stage: Stage, launch: Launch, local: set[Buffer]) -> dict[Buffer, int]:
    pointers = [pointer for pointer in launch.pointers if pointer.buffer in local]
    return {p.buffer: stage.task_step(launch, p) * p.buffer.dtype.itemsize for p in pointers}


def aligned_size(size: int) -> int:
    """`size` bytes, rounded up to whole cache lines."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def _allocate(steps: list[dict[Buffer, int]], offsets: dict[Buffer, int]) -> int:
    """Fill `offsets`, given the buffers that each step uses and their sizes. Returns the total."""
    last_use = {buffer: position for position, step in enumerate(steps) for buffer in step}
    free: list[tuple[int, int]] = []  # start and end, in order
    top = 0
    for position, step in enumerate(steps):
        sizes = {buffer: aligned_size(size) for buffer, size in step.items()}
        for buffer, size in sizes.items():
            if buffer in offsets:
                continue
            fitting = [gap for gap in free if gap[1] - gap[0] >= size or gap[1] == top]
            gap = min(fitting, key=lambda g: (g[1] - g[0] < size, g[1] - g[0]), default=None)
            start, end = gap or (top, top)
            if gap is not None:
                free.remove(gap)
            if start + size < end:
                bisect.insort(free, (start + size, end))
            offsets[buffer], top = start, max(top, start + size)
        for buffer, size in sizes.items():
            if last_use[buffer] == position:
                _release(free, offsets[buffer], offsets[buffer] + size)
    return top


def _allocate_alike(steps: list[dict[Buffer, int]], offsets: dict[Buffer, int]) -> int:
    """`_allocate`, where a place is reused only by a buffer of the same size."""
    last_use = {buffer: position for position, step in enumerate(steps) for buffer in step}
    free: dict[int, list[int]] = defaultdict(list)
    top = 0
    for position, step in enumerate(steps):
        for buffer, size in step.items():
            if buffer not in offsets:
                offsets[buffer] = free[size].pop() if free[size] else top
                top = max(top, offsets[buffer] + aligned_size(size))
        for buffer, size in step.items():
            if last_use[buffer] == position:
                free[size].append(offsets[buffer])
    return top


def _release(free: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect.bisect(free, (start, end))
    if index < len(free) and free[index][0] == end:
        end = free.pop(index)[1]
    if index and free[index - 1][1] == start:
        index -= 1
        start = free.pop(index)[0]
    free.insert(index, (start, end))


def aligned_empty(shape: Shape, dtype: DType, skew: int = 0, strides: Shape | None = None) -> Array:
    """An array without gaps that starts on a cache line, `skew` lines further than it needs to."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT * (skew + 1), np.uint8)
    start = -addressof(c_char.from_buffer(raw)) % ALIGNMENT + ALIGNMENT * skew  # type: ignore[arg-type]
    return np.ndarray(shape, dtype, raw, start, strides)

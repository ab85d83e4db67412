"""Cuts a kernel along its next axis where the first, such as a batch of three, is too short."""

from __future__ import annotations

import dataclasses

from tinygrad_ko.compiler.kernels import Contraction, Launch, Loop, idleness, is_too_short
from tinygrad_ko.core.types import Shape

#: Less work is better left in a chain with its neighbours.
_CYCLES_WORTH_BALANCING = 50_000


def balanced(launch: Launch, threads: int) -> Launch:
    """No task of the result has a part of a buffer to itself, so it joins no chain."""
    if launch.cycles < _CYCLES_WORTH_BALANCING or not is_too_short(launch.units, threads):
        return launch
    found: tuple[Loop | Contraction, int, Shape] | None = None
    if isinstance(launch.kernel, Loop):
        found = _turned_loop(launch.kernel)
    elif isinstance(launch.kernel, Contraction):
        found = _turned_contraction(launch.kernel)
    if found is None or idleness(found[1], threads) >= idleness(launch.units, threads):
        return launch
    kernel, length, steps = found
    pairs = zip(launch.pointers, steps, strict=True)
    pointers = [pointer._replace(step=step, tidy=False) for pointer, step in pairs]
    return dataclasses.replace(
        launch, kernel=kernel, pointers=pointers, length=length, units=length
    )


def _turned_loop(loop: Loop) -> tuple[Loop, int, Shape] | None:
    kept = [axis for axis in range(len(loop.shape) - 1) if axis not in loop.carried]
    if loop.split_axis is None or len(kept) < 2 or any(x.op == "scatter" for x in loop.body):
        return None
    order = list(range(len(loop.shape)))
    order[kept[0]], order[kept[1]] = kept[1], kept[0]
    shape, *strides = (tuple([x[axis] for axis in order]) for x in (loop.shape, *loop.strides))
    turned = loop._replace(shape=shape, strides=tuple(strides))
    return turned, shape[kept[0]], tuple([own[kept[0]] for own in strides])


def _turned_contraction(kernel: Contraction) -> tuple[Contraction, int, Shape] | None:
    outer, rows = kernel.outer, kernel.rows
    if kernel.split == "rows" and len(rows) > 1:
        kernel = kernel._replace(outer=(*outer, rows[0]), rows=rows[1:])
    elif kernel.split == "outer" and len(outer) > 1:
        kernel = kernel._replace(outer=(outer[1], outer[0], *outer[2:]))
    elif kernel.split == "outer" and rows:
        kernel = kernel._replace(split="rows")
    else:
        return None
    length, *steps = (kernel.rows if kernel.split == "rows" else kernel.outer)[0]
    return kernel, length, (*steps, 0)

"""The launches of statements that fuse with no other: routines, transforms and contractions."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tinygrad_ko.compiler.ir import BOOL, Buffer, Statement, View
from tinygrad_ko.compiler.kernels import Axis, Contraction, Launch, Loop, Pointer
from tinygrad_ko.compiler.routines import Jobs
from tinygrad_ko.compiler.schedule.transforms import transform_body
from tinygrad_ko.compiler.target import Target

_MOST_JOB_UNITS = 256


def pointer_into(view: View, writes: bool, dims: Iterable[tuple[int, int]], step: int) -> Pointer:
    """`dims` are the lengths and strides of all axes but the split one, whose stride is `step`."""
    reaches = [(length - 1) * stride for length, stride in dims]
    low = view.offset + sum(reach for reach in reaches if reach < 0)
    high = view.offset + sum(reach for reach in reaches if reach > 0)
    return Pointer(view.buffer, view.offset, writes, step, low >= 0 and high < step)


def jobs_launch(statement: Statement) -> Launch:
    kernel: Jobs = statement.detail
    granule = math.ceil(kernel.length / _MOST_JOB_UNITS)
    units, room = math.ceil(kernel.length / granule), kernel.routine.scratch_bytes
    pointers = [
        Pointer(view.buffer, view.offset, view in statement.targets, step * granule, False)
        for view, (_, step) in zip(statement.sources + statement.targets, kernel.steps, strict=True)
    ]
    pointers.append(Pointer(Buffer(BOOL, units * room), 0, True, room, True))
    cycles = kernel.length * kernel.routine.cycles
    return Launch(kernel, pointers, [statement], kernel.length, units, granule, cycles)


def transform_launch(statement: Statement, alarm: Buffer, target: Target) -> Launch:
    (matrices, checks), views = statement.detail, (*statement.sources, statement.target)
    count = len(statement.target.shape) - len(matrices)
    shape, strides = statement.target.shape[:count], [view.strides[:count] for view in views]
    within = [view.strides[count:] for view in views]
    body = transform_body(matrices, statement.target.dtype, *within, checks)
    pointers = [
        pointer_into(
            view, writes, zip(view.shape[1:], view.strides[1:], strict=True), view.strides[0]
        )
        for view, writes in zip(views, (False, True), strict=True)
    ]
    if checks:
        pointers.append(Pointer(alarm, 0, True, 0, False))
        strides.append((0,) * count)
    cycles = math.prod(shape) / target.lanes(statement.target.dtype.itemsize) * len(body) / 2
    loop = Loop(shape, tuple(strides), body, overlaps=True)
    return Launch(loop, pointers, [statement], shape[0], shape[0], cycles=cycles)


def contraction_launch(statement: Statement, alarm: Buffer, target: Target) -> Launch:
    kernel: Contraction = statement.detail
    column, granule = kernel.column, kernel.panel or 1
    # The columns as two axes: across the panels, and within one.
    count = math.ceil(column.length / granule)
    panels = Axis(count, column.a * granule, kernel.panel_stride or column.b, granule)
    within = Axis(min(granule, column.length), column.a, 1, 1)
    axes = [*kernel.outer, *kernel.rows, panels, within, *kernel.inner]
    splits_columns = kernel.split == "columns"
    position = len(kernel.outer) * (kernel.split != "outer") + len(kernel.rows) * splits_columns
    split = axes.pop(position)
    pointers = []
    for index, view in enumerate((*statement.sources[:2], statement.target), 1):
        dims = [(axis.length, axis[index]) for axis in axes]
        if not splits_columns and panels[index] == granule:  # the last may be narrower
            unsplit = [*kernel.outer, *kernel.rows, column, *kernel.inner]
            del unsplit[position]
            dims = [(axis.length, axis[index]) for axis in unsplit]
        pointers.append(pointer_into(view, index == 3, dims, split[index]))
    pointers.append(Pointer(alarm, 0, True, 0, False))
    cycles = kernel.multiply_adds / (1.6 * target.lanes(kernel.dtype.itemsize))
    cycles += sum(view.distinct for view in (*statement.sources[:2], statement.target)) / 8
    length, granule = (column.length, granule) if splits_columns else (split.length, 1)
    return Launch(kernel, pointers, [statement], length, split.length, granule, cycles)

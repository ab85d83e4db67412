"""The statements of a sort, and a rule that sorts only as far as its result is read."""

from __future__ import annotations

import numpy as np

from tinygrad_ko.compiler.ir import BOOL, INDEX, Statement, View
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.compiler.routines import Jobs, Sorting


def lower_sort(builder: Builder, x: View, axis: int, gives_values: bool) -> View:
    """`sort`, or else `argsort`."""
    key, axis = ("sort", x, axis, gives_values), axis % len(x.shape)
    if key not in builder.made:
        order, length = [*(i for i in x.order() if i != axis), axis], x.shape[axis]
        result = builder.made[key] = builder.empty(
            x.shape, x.dtype if gives_values else INDEX, order
        )
        lines = builder.reshape(x.permuted(order), (x.size // length, length))
        dtype = np.dtype(np.uint8) if x.dtype == BOOL else x.dtype
        routine = Sorting(dtype, length, lines.strides[1], gives_values, wanted=length)
        builder.add_jobs(routine, lines.shape[0], [lines, result], [lines.strides[0], length], 1)
    found: View = builder.made[key]
    return found


def _columns(view: View, length: int) -> tuple[int, int]:
    """Bounds on the places that `view` reads within lines of `length`."""
    dims = [dim for dim in view.dims if dim[1] % length]
    low, high = view._replace(offset=view.offset % length).with_dims(dims).bounds()
    return (low, high) if low >= 0 and high <= length else (0, length)


def shorten_sorts(statements: list[Statement]) -> None:
    """A sort of which only one end is read, as by `topk`, finds just that end."""
    for statement in statements:
        jobs, buffer = statement.detail, statement.target.buffer
        if type(jobs) is not Jobs or type(jobs.routine) is not Sorting or buffer.escapes:
            continue
        length = jobs.routine.length
        read = [
            _columns(x, length) for each in statements for x in each.reads if x.buffer is buffer
        ]
        front, back = max(high for _, high in read), length - min(low for low, _ in read)
        routine = jobs.routine._replace(wanted=min(front, back), from_end=back < front)
        statement.detail = jobs._replace(routine=routine)

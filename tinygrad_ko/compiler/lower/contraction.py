"""The statements of a contraction: packing, tiles and partial sums.

Matrix products, batched ones and convolutions all come through here, as loops with strides.
"""

from __future__ import annotations

import math

from tinygrad_ko.compiler.ir import View, dense_strides, merged
from tinygrad_ko.compiler.kernels import Axis, Contraction
from tinygrad_ko.compiler.lower.build import Builder, split_evenly
from tinygrad_ko.compiler.lower.contraction_costs import (
    Method,
    Problem,
    cheapest_method,
    is_streamed,
    longest_run,
    loop_order,
    partial_sums,
    row_block,
    should_split_columns,
)
from tinygrad_ko.compiler.lower.winograd import lower_winograd
from tinygrad_ko.compiler.lower.winograd_costs import cheapest_tiling

#: So many rows are better shared among tasks than an outer axis of the columns is.
_TALL = 128

Axes = tuple[Axis, ...]


def lower_contraction(builder: Builder, problem: Problem, zero_wins: bool) -> View:
    """The result of `contract`."""
    key = (problem[:5], zero_wins)
    if key not in builder.made:
        problem = problem._replace(
            steady=frozenset({problem.a.buffer, problem.b.buffer} & builder.steady)
        )
        builder.made[key] = _lower(builder, problem, zero_wins)
    return builder.made[key]  # type: ignore[no-any-return]


def _lower(builder: Builder, problem: Problem, zero_wins: bool) -> View:
    inner = problem.groups()[3]
    method = cheapest_method(problem, builder.target)
    if method.form == "loop":
        return _as_loop(builder, problem, zero_wins)
    if found := cheapest_tiling(builder, problem, method.cycles):
        return lower_winograd(builder, *found)
    terms = problem.count(inner)
    run = longest_run(builder.target) * (1 if method.form == "outer" else 4)
    label, blocks = inner[0], partial_sums(method.problem, builder.threads, run)
    length = problem.dim(label)[0]
    if blocks == 1:
        # Rows a multiple of 1 KiB apart compete for a few sets of the cache.
        crowded = method.problem.dims(inner)[-1][1] * problem.a.dtype.itemsize % 1024 == 0
        crowded &= not row_block(method, builder.target)
        step = math.ceil(length / math.ceil(terms / (run // 4 if crowded else run)))
        ranges = [(start, min(start + step, length)) for start in range(0, length, step)]
        return _as_tiles(
            builder, [method.problem.part(label, *r) for r in ranges], method, zero_wins
        )
    wanted = length // blocks
    step = split_evenly(length, wanted) if wanted > 1 else 1
    blocks = length // step
    partial = _lower(builder, problem.part(label, 0, blocks * step, blocks), zero_wins)
    total = builder.reduce("add", partial, [0]).sliced((0,))
    if length % step:
        rest = _lower(builder, problem.part(label, blocks * step, length), zero_wins)
        total = builder.map("add", total.dtype, total, rest)
    return total


def _as_loop(builder: Builder, problem: Problem, zero_wins: bool) -> View:
    labels, order, a, b = loop_order(problem)
    op = "chain" if zero_wins and a.dtype.kind == "f" else "multiply"
    kept = len(problem.out_labels)
    products = builder.map(op, a.dtype, a, b, order=order)
    total = builder.reduce("add", products, range(kept, len(labels)))
    return total._replace(shape=total.shape[:kept], strides=total.strides[:kept])


def _as_tiles(builder: Builder, parts: list[Problem], method: Method, zero_wins: bool) -> View:
    batch, rows, columns, _ = method.problem.groups()
    labels = method.problem.out_labels
    shape = tuple([method.problem.dim(label)[0] for label in labels])
    # Groups of channels lie within a pixel, so each line of an image is done for all of them.
    row_dims, batch_dims = method.problem.dims(rows), method.problem.dims(batch)
    is_grouped = len(row_dims) > 1 and len(batch_dims) == 1 and batch_dims[0][1] < row_dims[-1][1]
    order = [labels.index(x) for x in (rows + batch if is_grouped else batch + rows) + columns]
    of_length_one = [axis for axis in range(len(shape)) if axis not in order]
    out = builder.empty(shape, method.problem.a.dtype, of_length_one + order)
    panel = method.vectors * builder.target.lanes(out.dtype.itemsize)

    splits_columns = should_split_columns(builder, method.problem, panel)
    joined = _joined_columns(method.problem)
    for index, problem in enumerate(parts):
        inner, panel_stride = problem.groups()[3], panel
        if method.packs and problem.along:
            along = problem.b_labels.index(problem.along)
            order = [*(axis for axis in problem.b.order() if axis != along), along]
            problem = problem._replace(b=builder.relaid(problem.b, order))
        elif method.packs:
            problem, panel_stride = _packed(builder, problem, [batch, columns, inner], panel)

        def axes(group: list[str], problem: Problem = problem) -> tuple[Axis, ...]:
            strides = [out.strides[labels.index(x)] if x in labels else 0 for x in group]
            dims = merged((*problem.dim(x), s) for x, s in zip(group, strides, strict=True))
            return tuple([Axis(*dim) for dim in dims])

        column_axes = axes(columns[: -len(joined)]) + axes(joined)
        outer, row_axes = axes(batch) + column_axes[:-1], axes(rows)
        inner_axes = axes(inner) or (Axis(1, 1, 1, 0),)
        a = problem.a
        if block := row_block(method, builder.target):
            a, outer, row_axes, inner_axes = _packed_rows(
                builder, a, outer, row_axes[0], inner_axes, block
            )
        if problem.along and problem.count(rows) > builder.target.registers:
            # No operand is worth keeping in the cache, so the image is read in order.
            outer, row_axes = outer + row_axes[:-1], row_axes[-1:]
        elif is_grouped:
            outer, row_axes = row_axes[:-1] + outer, row_axes[-1:]
        by_outer = bool(outer) and (bool(batch or problem.along) or problem.count(rows) < _TALL)
        kernel = Contraction(
            out.dtype,
            outer,
            row_axes,
            column_axes[-1],
            inner_axes,
            panel,
            panel_stride,
            adds=index > 0,
            split="outer" if by_outer else "columns" if splits_columns else "rows",
            reports_nan=zero_wins,
            streams=not problem.along and is_streamed(method.problem.b, builder.target),
        )
        sources = (a, problem.b, out) if index else (a, problem.b)
        builder.add("contract", method.form, out, *sources, detail=kernel)
    return out


def _packed_rows(
    builder: Builder, a: View, outer: Axes, row: Axis, inner: Axes, block: int
) -> tuple[View, Axes, Axes, Axes]:
    """A transposed `a` copied in blocks of rows, in each of which the terms follow closely."""
    blocks = Axis(row.length // block, block, 0, block * row.out)
    axes = [*outer, blocks, *inner, row._replace(length=block)]
    copy = builder.relaid(a.with_dims([(x.length if x.a else 1, x.a) for x in axes]))
    builder.statements[-1].waits |= builder.statements[-1].target.buffer is copy.buffer
    axes = [x._replace(a=x.a and stride) for x, stride in zip(axes, copy.strides, strict=True)]
    count = len(outer)
    return copy, tuple(axes[:count]), (axes[count], axes[-1]), tuple(axes[count + 1 : -1])


def _joined_columns(problem: Problem) -> list[str]:
    """The last labels of the columns, as many as walk through `b` like one axis."""
    columns = problem.groups()[2]
    return next(columns[i:] for i in range(len(columns)) if len(problem.dims(columns[i:])) == 1)


def _packed(
    builder: Builder, problem: Problem, groups: list[list[str]], panel: int
) -> tuple[Problem, int]:
    """The problem with `b` copied into panels of columns, each dense; and a panel's stride."""
    batch, columns, inner = groups
    width, _, stride = problem.dims(columns)[-1]
    joined = _joined_columns(problem)
    outer = batch + columns[: -len(joined)]
    lanes = builder.target.lanes(problem.b.dtype.itemsize)
    panels, left_over = divmod(width, panel)
    room = min(panel, math.ceil(width / lanes) * lanes)

    before, within = ([problem.dim(x)[::2] for x in group] for group in (outer, inner))
    lengths = [*(n for n, _ in before), math.ceil(width / panel), *(n for n, _ in within), room]
    source = problem.b.with_dims([*before, (panels, panel * stride), *within, (panel, stride)])
    key = ("packed", source, left_over)
    if key not in builder.made:
        whole = builder.made[key] = builder.empty(tuple(lengths), source.dtype)
        builder.write(whole._replace(shape=source.shape), source)
        edge = (*source.shape[: len(outer)], 1, *source.shape[len(outer) + 1 : -1], left_over)
        target = whole._replace(shape=edge, offset=panels * whole.strides[len(outer)])
        start = source.offset + panels * panel * stride
        builder.write(target, source._replace(shape=edge, offset=start))
    whole = builder.made[key]
    strides = dict(zip([*outer, "panel", *inner], whole.strides, strict=False))
    strides.update(zip(joined, dense_strides([problem.dim(x)[0] for x in joined]), strict=True))
    b = View(whole.buffer, problem.b.shape, tuple([strides.get(x, 0) for x in problem.b_labels]))
    return problem._replace(b=b), strides["panel"]

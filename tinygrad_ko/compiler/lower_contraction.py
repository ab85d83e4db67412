"""Chooses how to compute a contraction: the axis to vectorise, what to pack, and the layout.

Matrix products, batched ones and convolutions all come through here, as loops with strides.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tinygrad_ko.compiler.build import Builder, split_evenly
from tinygrad_ko.compiler.ir import View, dense_strides, merged
from tinygrad_ko.compiler.kernels import Axis, Contraction
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.graph import Shape

#: The longest inner product taken in one go: a panel of this many rows stays in the L2 cache.
_LONGEST_RUN = 1024
_SHARED_MULTIPLY_ADDS = 200_000
# Rough costs in cycles per element, for a core that does two vector multiply-adds a cycle.
_COPY, _TRANSPOSE, _GATHER = 0.1, 0.25, 2.0


class Problem(NamedTuple):
    """`out[batch, rows, columns]` sums `a[batch, rows, inner] * b[batch, inner, columns]`."""

    a: View
    b: View
    a_labels: str
    b_labels: str
    out_labels: str
    #: How many contractions use each operand, and so might share a packed copy of it.
    a_uses: int
    b_uses: int

    def swapped(self) -> Problem:
        return Problem(
            self.b, self.a, self.b_labels, self.a_labels, self.out_labels, self.b_uses, self.a_uses
        )

    def dim(self, label: str) -> tuple[int, int, int]:
        """The length of an axis, and its strides in `a` and `b`."""
        length, strides = 1, []
        for view, labels in ((self.a, self.a_labels), (self.b, self.b_labels)):
            axis = labels.find(label)
            length = view.shape[axis] if axis >= 0 else length
            strides.append(view.strides[axis] if axis >= 0 else 0)
        return length, strides[0], strides[1]

    def groups(self) -> list[list[str]]:
        """The labels of the batch, rows, columns and inner axes, each outermost in memory first."""
        a = [self.a_labels[i] for i in self.a.order() if self.a.shape[i] > 1]
        b = [self.b_labels[i] for i in self.b.order() if self.b.shape[i] > 1]
        larger = a if self.a.size >= self.b.size else b
        return [
            [label for label in larger if label in a and label in b and label in self.out_labels],
            [label for label in a if label not in b],
            [label for label in b if label not in a],
            [label for label in larger if label not in self.out_labels],
        ]

    def dims(self, labels: list[str]) -> list[tuple[int, ...]]:
        return merged(map(self.dim, labels))

    def count(self, labels: list[str]) -> int:
        return math.prod(self.dim(label)[0] for label in labels)

    def part(self, label: str, start: int, stop: int, blocks: int = 0) -> Problem:
        """A range of an inner axis. With `blocks`, it is cut into that many sums, labelled "#"."""

        def cut(view: View, labels: str) -> View:
            axis, dims = labels.index(label), list(zip(view.shape, view.strides, strict=True))
            length, stride = (stop - start) // (blocks or 1), view.strides[axis]
            dims[axis] = (length, stride)
            return view.with_dims([(blocks, length * stride)] * bool(blocks) + dims, start * stride)

        mark = "#" * bool(blocks)
        a, b = cut(self.a, self.a_labels), cut(self.b, self.b_labels)
        return Problem(
            a, b, mark + self.a_labels, mark + self.b_labels, mark + self.out_labels, 1, 1
        )


class _Plan(NamedTuple):
    cycles: float
    form: str  # "outer", "dot" or "loop"
    problem: Problem
    vectors: int = 0  # across a panel of `b`
    packs: bool = False


def lower_contraction(builder: Builder, problem: Problem, zero_wins: bool) -> View:
    """The result of `contract`."""
    key = (problem[:5], zero_wins)
    if key not in builder.made:
        builder.made[key] = _lower(builder, problem, zero_wins)
    return builder.made[key]  # type: ignore[no-any-return]


def _lower(builder: Builder, problem: Problem, zero_wins: bool) -> View:
    batch, rows, columns, inner = problem.groups()
    plan = min(_plans(problem, builder.target), key=lambda plan: plan.cycles)
    if plan.form == "loop":
        return _as_loop(builder, problem, zero_wins)
    terms, run = problem.count(inner), _LONGEST_RUN * (4 if plan.form == "dot" else 1)
    label, blocks = inner[0], _partial_sums(problem, builder.threads, run)
    length = problem.dim(label)[0]
    if blocks == 1:
        # Rows a multiple of 1 KiB apart compete for a few sets of the cache.
        crowded = plan.problem.dims(inner)[-1][1] * problem.a.dtype.itemsize % 1024 == 0
        step = math.ceil(length / math.ceil(terms / (run // 4 if crowded else run)))
        ranges = [(start, min(start + step, length)) for start in range(0, length, step)]
        return _as_tiles(builder, [plan.problem.part(label, *r) for r in ranges], plan, zero_wins)
    wanted = length // blocks
    step = split_evenly(length, wanted) if wanted > 1 else 1
    blocks = length // step
    partial = _lower(builder, problem.part(label, 0, blocks * step, blocks), zero_wins)
    total = builder.reduce("add", partial, [0]).sliced((0,))
    if length % step:
        rest = _lower(builder, problem.part(label, blocks * step, length), zero_wins)
        total = builder.map("add", total.dtype, total, rest)
    return total


def _partial_sums(problem: Problem, threads: int, run: int) -> int:
    """Into how many sums to cut a small result of long ones, such as a weight's gradient.

    Each thread then sums over the rows that it has in its cache, and only the results travel.
    """
    batch, rows, columns, inner = problem.groups()
    height, width, terms = map(problem.count, (rows, columns, inner))
    over_rows = all(
        next(labels[i] for i in view.order() if view.shape[i] > 1) == inner[0]
        for view, labels in ((problem.a, problem.a_labels), (problem.b, problem.b_labels))
    )
    if "#" in problem.out_labels or (terms <= run and (batch or not over_rows)):
        return 1
    if not over_rows and max(height, width) >= 16 * threads:
        return 1
    worth_sharing = height * width * terms >= _SHARED_MULTIPLY_ADDS or terms >= 256
    blocks = max(threads if worth_sharing and threads > 1 else 1, round(terms / (run // 4)))
    blocks = -(-blocks // threads) * threads if blocks > 1 else 1
    blocks = min(blocks, terms * (height + width) // (3 * height * width) // threads * threads)
    return blocks if blocks > 1 and terms >= 16 * blocks else 1


def _splits_columns(builder: Builder, problem: Problem, panel: int) -> bool:
    """Whether each task should take some columns of `b`, and not some rows of `a`."""
    batch, rows, columns, inner = problem.groups()
    height, width, terms = map(problem.count, (rows, columns, inner))
    if batch or len(problem.dims(columns)) > 1:
        return False
    if not rows or (height < 24 and width > 2 * height):
        return True
    # Weights change with each step, so a thread that needs them all must fetch them all.
    moved_by_rows = (
        width * terms / max(problem.b_uses // 2, 1) * (problem.b.buffer in builder.state)
    )
    moved_by_columns = height * width + height * terms * (problem.a.buffer.external is None)
    share = math.ceil(math.ceil(width / (panel or 1)) / builder.threads) * (panel or 1)
    balanced = share * builder.threads < 1.15 * width
    return builder.threads > 1 and balanced and moved_by_rows > max(1.5 * moved_by_columns, 16_000)


def _plans(problem: Problem, target: Target) -> list[_Plan]:
    batch, rows, columns, inner = problem.groups()
    lanes = target.lanes(problem.a.dtype.itemsize)
    loop = _Plan(_loop_cycles(problem, lanes), "loop", problem)
    if problem.a.dtype.kind != "f" or not inner:
        return [loop]
    plans = [loop]
    for way in (problem, problem.swapped()):
        if way.groups()[2]:
            plans += [_outer_plan(way, target), *_dot_plans(way, lanes)]
    return plans


def _loop_order(problem: Problem) -> tuple[str, Shape, View, View]:
    labels = "".join(dict.fromkeys(problem.out_labels + problem.a_labels + problem.b_labels))
    dims = [problem.dim(label) for label in labels]
    a, b = problem.a.with_dims(dims), problem.b.with_dims([(n, s) for n, _, s in dims])
    larger = max(a, b, key=lambda view: view.distinct)
    order = larger.order()
    return labels, order, a, b


def _loop_cycles(problem: Problem, lanes: int) -> float:
    labels, order, a, b = _loop_order(problem)
    last = next((axis for axis in reversed(order) if a.shape[axis] > 1), None)
    if last is None:
        return 0
    length = a.shape[last]
    gathers = sum(view.strides[last] not in (0, 1) for view in (a, b))
    horizontal = 6 * (labels[last] not in problem.out_labels)
    return (
        a.size
        / length
        * (math.ceil(length / lanes) * 2.5 + length * gathers * _GATHER + horizontal)
    )


def _as_loop(builder: Builder, problem: Problem, zero_wins: bool) -> View:
    labels, order, a, b = _loop_order(problem)
    op = "chain" if zero_wins and a.dtype.kind == "f" else "multiply"
    kept = len(problem.out_labels)
    total = builder.reduce(
        "add", builder.map(op, a.dtype, a, b, order=order), range(kept, len(labels))
    )
    return total._replace(shape=total.shape[:kept], strides=total.strides[:kept])


def _layout_cycles(problem: Problem) -> float:
    """What it will cost later if the result is not laid out as plain code would expect."""
    batch, rows, columns, _ = problem.groups()
    if len(problem.dims(rows)) > 1:  # windows of an image: channels innermost suit all that follows
        return 0
    last = [label for label in problem.out_labels if label in batch + rows + columns][-1]
    return 0 if last == columns[-1] else problem.count(batch + rows + columns) * 4 * _TRANSPOSE


def _outer_plan(problem: Problem, target: Target) -> _Plan:
    """Each step broadcasts elements of `a` and multiplies them into vectors of columns of `b`."""
    batch, rows, columns, inner = problem.groups()
    itemsize = problem.a.dtype.itemsize
    lanes, column_dims = target.lanes(itemsize), problem.dims(columns)
    width, _, stride = column_dims[-1]
    height, terms = problem.count(rows), problem.count(inner)
    across = math.ceil(width / lanes)

    def step_cycles(vectors: int) -> float:
        def panel(n: int) -> float:
            tall = min(height, (target.registers - n - 1) // max(n, 1), 12)
            return max(tall * n / 2, (tall + n) / 1.7, 4) / tall if n else 0

        return across // vectors * panel(vectors) + panel(across % vectors)

    widest = (4 if target.registers > 16 else 2) * (2 if height <= 2 else 1)
    vectors = min(range(min(widest, across), 0, -1), key=step_cycles)
    repeats = problem.count(batch + columns) / width
    cycles = repeats * height * (terms * step_cycles(vectors) + across) + _layout_cycles(problem)
    # A panel that is read many times is copied if its rows straddle cache lines or share sets.
    step = abs(problem.dims(inner)[-1][2]) * itemsize
    awkward = height >= 384 if step % 64 else step % 2048 == 0 and height >= 48 and terms > 128
    is_large = across > vectors and terms * step > 1 << 17 and len(column_dims) == 1
    packs = stride != 1 or (is_large and awkward)
    if packs:
        rate = _COPY if stride == 1 else _TRANSPOSE if 1 in problem.b.strides else _GATHER
        cycles += problem.b.size * rate / max(problem.b_uses // 2, 1)
    return _Plan(cycles * (1.5 if len(column_dims) > 1 else 1), "outer", problem, vectors, packs)


def _dot_plans(problem: Problem, lanes: int) -> list[_Plan]:
    """Both operands run along the inner axis in memory, so nothing needs packing."""
    batch, rows, columns, inner = problem.groups()
    length, *strides = problem.dims(inner)[-1]
    if strides != [1, 1]:
        return []
    steps = problem.count(inner) / length * math.ceil(length / lanes)
    tall, wide = min(problem.count(rows), 5), min(problem.dims(columns)[-1][0], 5)
    per_step = max(0.6, (tall + wide) / (1.5 * tall * wide), 4 / (tall * wide))
    cycles = problem.count(batch + rows + columns) * (steps * per_step + 2) + _layout_cycles(
        problem
    )
    return [_Plan(cycles, "dot", problem)]


def _as_tiles(builder: Builder, parts: list[Problem], plan: _Plan, zero_wins: bool) -> View:
    batch, rows, columns, _ = plan.problem.groups()
    labels = plan.problem.out_labels
    shape = tuple([plan.problem.dim(label)[0] for label in labels])
    order = [labels.index(label) for label in batch + rows + columns]
    out = builder.empty(
        shape, plan.problem.a.dtype, sorted(set(range(len(shape))) - set(order)) + order
    )
    panel = plan.vectors * builder.target.lanes(out.dtype.itemsize)

    splits_columns = _splits_columns(builder, plan.problem, panel)
    for index, problem in enumerate(parts):
        inner, panel_stride = problem.groups()[3], panel
        if plan.packs:
            problem, panel_stride = _packed(builder, problem, [batch, columns, inner], panel)

        def axes(group: list[str], problem: Problem = problem) -> tuple[Axis, ...]:
            strides = [out.strides[labels.index(x)] if x in labels else 0 for x in group]
            dims = merged((*problem.dim(x), s) for x, s in zip(group, strides, strict=True))
            return tuple([Axis(*dim) for dim in dims])

        last = [columns[-1]] if plan.packs and len(problem.dims(columns)) > 1 else []
        column_axes = axes(columns) if not last else axes(columns[:-1]) + axes(last)
        kernel = Contraction(
            out.dtype,
            axes(batch) + column_axes[:-1],
            axes(rows),
            column_axes[-1],
            axes(inner) or (Axis(1, 1, 1, 0),),
            panel,
            panel_stride,
            adds=index > 0,
            splits_columns=splits_columns,
            reports_nan=zero_wins,
        )
        sources = (problem.a, problem.b, out) if index else (problem.a, problem.b)
        builder.add("contract", plan.form, out, *sources, detail=kernel)
    return out


def _packed(
    builder: Builder, problem: Problem, groups: list[list[str]], panel: int
) -> tuple[Problem, int]:
    """The problem with `b` copied into panels of columns, each dense; and a panel's stride."""
    batch, columns, inner = groups
    width, _, stride = problem.dims(columns)[-1]
    joined = next(columns[i:] for i in range(len(columns)) if problem.count(columns[i:]) == width)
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
        builder.write(
            target, source._replace(shape=edge, offset=source.offset + panels * panel * stride)
        )
    whole = builder.made[key]
    strides = dict(zip([*outer, "panel", *inner], whole.strides, strict=False))
    strides.update(zip(joined, dense_strides([problem.dim(x)[0] for x in joined]), strict=True))
    b = View(whole.buffer, problem.b.shape, tuple([strides.get(x, 0) for x in problem.b_labels]))
    return problem._replace(b=b), strides["panel"]

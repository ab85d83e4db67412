"""Chooses how to compute a contraction: the axis to vectorise, what to pack, how to share it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tinygrad_ko.compiler.cpu.tiles import tallest_tile
from tinygrad_ko.compiler.ir import Buffer, View, merged
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.core.types import Shape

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
    #: A batch axis that counts as the last of the columns, as a depthwise convolution's channels.
    along: str = ""
    #: The buffers of those operands that are packed once for many calls.
    steady: frozenset[Buffer] = frozenset()

    def swapped(self) -> Problem:
        labels = (self.b_labels, self.a_labels, self.out_labels)
        return Problem(self.b, self.a, *labels, self.b_uses, self.a_uses, self.along, self.steady)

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
        # Windows overlap, so a copy would grow. The other operand can be packed in any order.
        sizes = [(x.distinct > x.buffer.size, x.size) for x in (self.a, self.b)]
        larger = a if sizes[0] >= sizes[1] else b
        shared = [label for label in larger if label in a and label in b and label != self.along]
        return [
            [label for label in shared if label in self.out_labels],
            [label for label in a if label not in b],
            [label for label in b if label not in a] + list(self.along),
            [label for label in larger if label not in self.out_labels],
        ]

    def dims(self, labels: list[str]) -> list[tuple[int, ...]]:
        return merged(map(self.dim, labels))

    def count(self, labels: list[str]) -> int:
        return math.prod(self.dim(label)[0] for label in labels)

    def part(self, label: str, start: int, stop: int, blocks: int = 0) -> Problem:
        """A range of an inner axis. With `blocks`, it is cut into that many sums, labelled "#"."""

        def cut(view: View, labels: str) -> View:
            axis, dims = labels.index(label), view.dims
            length, stride = (stop - start) // (blocks or 1), view.strides[axis]
            dims[axis] = (length, stride)
            return view.with_dims([(blocks, length * stride)] * bool(blocks) + dims, start * stride)

        mark = "#" * bool(blocks)
        a, b = cut(self.a, self.a_labels), cut(self.b, self.b_labels)
        labels = (mark + self.a_labels, mark + self.b_labels, mark + self.out_labels)
        return Problem(a, b, *labels, 1, 1, self.along, self.steady)


class Method(NamedTuple):
    cycles: float
    form: str  # "outer", "depthwise", "dot" or "loop"
    problem: Problem
    vectors: int = 0  # across a panel of `b`
    packs: bool = False


def longest_run(target: Target) -> int:
    """How many terms to sum in one go, so that a task's rows and a panel share the L2 cache."""
    return min(max(target.l2_bytes >> 10, 256), 1024)


def is_streamed(operand: View, target: Target) -> bool:
    """Whether its panels come from beyond the L2 cache, and so should be asked for ahead."""
    return min(operand.distinct, operand.buffer.size) * operand.dtype.itemsize > target.l2_bytes


def row_block(method: Method, target: Target) -> int:
    """In blocks of how many rows to copy `a`, if its terms compete for a few sets of the cache."""
    problem = method.problem
    batch, rows, columns, inner = problem.groups()
    if method.form != "outer" or [dim[1] for dim in problem.dims(rows)] != [1]:
        return 0
    height, step = problem.count(rows), problem.dims(inner)[-1][1] * problem.a.dtype.itemsize
    is_reused = problem.count(columns) >= 8 * target.lanes(problem.a.dtype.itemsize)
    if not is_reused or step % 512 or problem.count(inner) * step < target.l2_bytes // 2:
        return 0
    divisors = [n for n in range(20, 100) if height % n == 0]
    return min(divisors, key=lambda n: (n % 6 > 0, abs(n - 24)), default=0)


def partial_sums(problem: Problem, threads: int, run: int) -> int:
    """Into how many sums to cut a small result of long ones, such as a weight's gradient.

    Each thread then sums over the rows that it has in its cache, and only the results travel.
    """
    batch, rows, columns, inner = problem.groups()
    height, width, terms = map(problem.count, (rows, columns, inner))
    over_rows = all(
        next(labels[i] for i in view.order() if view.shape[i] > 1) == inner[0]
        for view, labels in ((problem.a, problem.a_labels), (problem.b, problem.b_labels))
    )
    if problem.along and over_rows and terms >= 256 and "#" not in problem.out_labels:
        return min(problem.dim(inner[0])[0], terms // 32)  # the sums are tiny, and cost nothing
    if "#" in problem.out_labels or (terms <= run and (batch or not over_rows)):
        return 1
    if not over_rows and max(height, width) >= 16 * threads:
        return 1
    worth_sharing = height * width * terms >= _SHARED_MULTIPLY_ADDS or terms >= 256
    blocks = max(threads if worth_sharing and threads > 1 else 1, round(terms / (run // 4)))
    blocks = -(-blocks // threads) * threads if blocks > 1 else 1
    blocks = min(blocks, terms * (height + width) // (3 * height * width) // threads * threads)
    return blocks if blocks > 1 and terms >= 16 * blocks else 1


def should_split_columns(builder: Builder, problem: Problem, panel: int) -> bool:
    """Whether each task should take some columns of `b`, and not some rows of `a`."""
    batch, rows, columns, inner = problem.groups()
    height, width, terms = map(problem.count, (rows, columns, inner))
    if batch or problem.along or len(problem.dims(columns)) > 1:
        return False
    if not rows or (height < 24 and width > 2 * height):
        return True
    # Weights change with each step, so a thread that needs them all must fetch them all.
    b_changes = problem.b.buffer in builder.state or problem.b.buffer in problem.steady
    moved_by_rows = width * terms / max(problem.b_uses // 2, 1) if b_changes else 0
    moved_by_columns = height * width + height * terms * (problem.a.buffer.external is None)
    share = math.ceil(math.ceil(width / (panel or 1)) / builder.threads) * (panel or 1)
    balanced = share * builder.threads < 1.15 * width
    return builder.threads > 1 and balanced and moved_by_rows > max(1.5 * moved_by_columns, 16_000)


def cheapest_method(problem: Problem, target: Target) -> Method:
    batch, rows, columns, inner = problem.groups()
    lanes = target.lanes(problem.a.dtype.itemsize)
    loop = Method(_loop_cycles(problem, lanes), "loop", problem)
    if problem.a.dtype.kind != "f" or not inner:
        return loop
    methods = [loop]
    for way in (problem, problem.swapped()):
        if way.groups()[2]:
            methods += [_outer_method(way, target), *_dot_methods(way, lanes)]
        elif way.groups()[1] and batch:
            methods += _depthwise_methods(way, target)
    return min(methods, key=lambda method: method.cycles)


def loop_order(problem: Problem) -> tuple[str, Shape, View, View]:
    """All labels, the order in which a plain loop takes them, and both operands along them."""
    labels = "".join(dict.fromkeys(problem.out_labels + problem.a_labels + problem.b_labels))
    dims = [problem.dim(label) for label in labels]
    a, b = problem.a.with_dims(dims), problem.b.with_dims([(n, s) for n, _, s in dims])
    larger = max(a, b, key=lambda view: view.distinct)
    return labels, larger.order(), a, b


def _loop_cycles(problem: Problem, lanes: int) -> float:
    labels, order, a, b = loop_order(problem)
    last = next((axis for axis in reversed(order) if a.shape[axis] > 1), None)
    if last is None:
        return 0
    length = a.shape[last]
    gathers = sum(view.strides[last] not in (0, 1) for view in (a, b))
    horizontal = 6 * (labels[last] not in problem.out_labels)
    per_row = math.ceil(length / lanes) * 2.5 + length * gathers * _GATHER + horizontal
    return a.size / length * per_row


def _layout_cycles(problem: Problem) -> float:
    """What it will cost later if the result is not laid out as plain code would expect."""
    batch, rows, columns, _ = problem.groups()
    last = [label for label in problem.out_labels if label in batch + rows + columns][-1]
    return 0 if last == columns[-1] else problem.count(batch + rows + columns) * 4 * _TRANSPOSE


def widest_panel(target: Target) -> int:
    """In vectors."""
    return 4 if target.registers > 16 else 2


def panel_cycles(rows: Sequence[int], across: int, vectors: int, target: Target) -> float:
    """For one term of one row that is `across` vectors wide, in panels of `vectors`."""

    def panel(n: int) -> float:
        most, tall = tallest_tile(n, target), 1.0
        for length in reversed(rows):  # short axes go into a tile whole, and one more in even parts
            parts = math.ceil(length / (most // tall))
            tall *= length / parts
            if parts > 1:
                break
        # A vector of `b` comes from the L2 cache, more slowly than an element of `a`.
        return max(tall * n / 2, (tall + n) / 1.7, 2.4 * n * (tall > 2), 4) / tall if n else 0

    return across // vectors * panel(vectors) + panel(across % vectors)


def _outer_method(problem: Problem, target: Target) -> Method:
    """Each step broadcasts elements of `a` and multiplies them into vectors of columns of `b`."""
    batch, rows, columns, inner = problem.groups()
    itemsize = problem.a.dtype.itemsize
    lanes, column_dims = target.lanes(itemsize), problem.dims(columns)
    width, _, stride = column_dims[-1]
    height, terms = problem.count(rows), problem.count(inner)
    across = math.ceil(width / lanes)

    def step_cycles(vectors: int) -> float:
        return panel_cycles([dim[0] for dim in problem.dims(rows)], across, vectors, target)

    widest = widest_panel(target) * (2 if height <= 2 else 1)
    vectors = min(range(min(widest, across), 0, -1), key=step_cycles)
    repeats = problem.count(batch + columns) / width
    cycles = repeats * height * (terms * step_cycles(vectors) + across) + _layout_cycles(problem)
    is_cramped = len(column_dims) > 1 and across < 2 * widest  # as along the rows of an image
    # A panel is copied if it is read very often, or if its rows share a few sets of the cache.
    step = abs(problem.dims(inner)[-1][2]) * itemsize
    is_crowded = terms * math.gcd(step, 4096) > target.l2_bytes // 2
    awkward = height >= 384 or (height >= 48 and (is_crowded or (step % 2048 == 0 and terms > 128)))
    is_large = across > vectors and terms * step > 1 << 17 and not is_cramped
    packs = stride != 1 or (is_large and awkward)
    if packs:
        rate = _COPY if stride == 1 else _TRANSPOSE if 1 in problem.b.strides else _GATHER
        shares = 8 if problem.b.buffer in problem.steady else max(problem.b_uses // 2, 1)
        cycles += problem.b.size * rate / shares
    return Method(cycles * (1.5 if is_cramped else 1), "outer", problem, vectors, packs)


def _depthwise_methods(problem: Problem, target: Target) -> list[Method]:
    """Where `b` has no columns, the vectors can run along a batch axis that is dense in `a`."""
    batch, rows, _, inner = problem.groups()
    length, a_stride, b_stride = problem.dim(along := min(batch, key=lambda x: problem.dim(x)[1]))
    if a_stride != 1:
        return []
    across = math.ceil(length / target.lanes(problem.a.dtype.itemsize))
    height, room = problem.count(rows), target.registers - 2
    # A whole window in one tile reads each operand once.
    vectors = min(across, 4, max(room // (height + 1), 1) if height <= room else room // 7)
    cycles = problem.count(batch + rows) / length * across * (0.8 * problem.count(inner) + 1)
    cycles += problem.b.size * _TRANSPOSE * (b_stride != 1)
    return [Method(cycles, "depthwise", problem._replace(along=along), vectors, b_stride != 1)]


def _dot_methods(problem: Problem, lanes: int) -> list[Method]:
    """Both operands run along the inner axis in memory, so nothing needs packing."""
    batch, rows, columns, inner = problem.groups()
    length, *strides = problem.dims(inner)[-1]
    if strides != [1, 1]:
        return []
    steps = problem.count(inner) / length * math.ceil(length / lanes)
    tall, wide = min(problem.count(rows), 5), min(problem.dims(columns)[-1][0], 5)
    per_step = max(0.6, (tall + wide) / (1.5 * tall * wide), 4 / (tall * wide))
    cycles = problem.count(batch + rows + columns) * (steps * per_step + 2)
    return [Method(cycles + _layout_cycles(problem), "dot", problem)]

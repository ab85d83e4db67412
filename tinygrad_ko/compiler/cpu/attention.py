"""Code for `Attention`: a block of queries meets one block of keys after another.

The softmax is online: each query keeps the largest score so far and the total of its weights, and
rescales its sums when the largest grows. So no more than one block of scores ever exists. Vectors
run along the queries, which leaves no sum across lanes, and lets keys and values have any layout.

A hidden key has weight zero, but zero times NaN is NaN. So a job whose result holds a NaN is done
again, with slower products in which a zero wins.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from tinygrad_ko.compiler.cpu.blocks import Count, Matrix, Product, clear, copy_rows, transpose
from tinygrad_ko.compiler.cpu.elementwise import EMITTERS
from tinygrad_ko.compiler.cpu.maths import softmax_weight
from tinygrad_ko.compiler.cpu.writer import Vector, Writer
from tinygrad_ko.compiler.ir import INDEX
from tinygrad_ko.compiler.routines import KEY_BLOCK, Attention, Panels
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.ops.attention import is_kept, survivors_scale

_BYTE, _POSITION = np.dtype(np.uint8), np.dtype(np.uint32)


def write_attention(
    routine: Attention, writer: Writer, pointers: list[str], target: Target
) -> None:
    (_Backward if routine.is_backward else _Forward)(routine, writer, pointers, target).write()


def _larger(a: Vector, b: Vector) -> Vector:
    """`a`, if `b` is NaN."""
    return (b > a).select(b, a)


def _added(before: Vector, more: Vector, _: int) -> Vector:
    return before + more


class _Job:
    """The loops that both directions share. Masks, peaks and totals have a column per query."""

    #: Set as the loops are entered.
    careful: Vector
    given: dict[str, Matrix]
    first: Vector
    count: Vector

    def __init__(
        self, routine: Attention, writer: Writer, pointers: list[str], target: Target
    ) -> None:
        self.routine, self.writer, self.pointers = routine, writer, pointers
        self.registers, self.lanes = target.registers, routine.blocks.lanes
        self.block = routine.blocks._replace(number=1)
        first_size = len(routine.operands) + 1
        self.table = Matrix(writer, pointers[0], INDEX, first_size + len(routine.sizes))
        self.sizes = {
            name: self.table.get(0, i) for i, name in enumerate(routine.sizes, first_size)
        }
        self.scratch: dict[str, Matrix] = {}
        place = Matrix(writer, pointers[-1], routine.dtype, 0)
        for name in routine.scratch:
            by_query = name in ("query", "grad", "sums", "scores", "for scores")
            row = self.block.width if by_query else routine.features.length
            self.scratch[name], place = place._replace(row=row), place.at(0, self._room(name))

    def _room(self, name: str) -> Count:
        """The elements of this part of the scratch memory."""
        by_key = name in ("key", "value", "for key", "for value")
        return self.sizes["sequence"] if by_key else self.routine.scratch[name]

    def write(self) -> None:
        writer, flag = self.writer, self.scratch["flag"].pointer
        self.enter(0)
        self.keys, self.values = self._dense("key"), self._dense("value")

        def run() -> None:
            writer.store_scalar(writer.splat(0, _BYTE, 0), flag)
            self.begin()
            writer.span((0, self.routine.members, 1), self._member)
            self.end()

        def attempt(number: Vector) -> None:
            self.careful = number > 0
            writer.when(number.equals(0) | (writer.load_scalar(flag, _BYTE) > 0), run)

        writer.span((0, 2, 1), attempt)

    def begin(self) -> None:
        self.clear("rows")

    def attend(self) -> None:
        """The work for the `count` queries from `first`."""
        raise NotImplementedError

    def end(self) -> None:
        pass

    def enter(self, member: Count) -> Vector:
        """Find the operands of `member`. Gives the job's first block."""
        row, writer = self.table.at(member), self.writer
        self.given = {}
        for column, (name, dtype, *strides, pointer) in enumerate(self.routine.operands, 1):
            offset = row.get(0, column)
            start = writer.moved(self.pointers[pointer], dtype, 1, offset.name)
            self.given[name] = Matrix(writer, start, dtype, *strides)
        return row.get(0)

    def _dense(self, name: str) -> Matrix:
        routine, given = self.routine, self.given.get(name, self.given["key"])
        width = routine.key_width if name == "key" else routine.value_width
        if not routine.packs or (given.row, given.dtype) == (width, routine.dtype):
            return given
        copy_rows(self.scratch[name], given, self.sizes["keys"], width, self.lanes)
        return self.scratch[name]

    def _member(self, member: Vector) -> None:
        routine, size, queries = self.routine, self.block.width, self.sizes["queries"]

        def block(first: Vector) -> None:
            self.first, self.count = first, (queries - first).intrinsic("smin", size)
            self.attend()

        self.writer.span((self.enter(member) * size, queries, routine.parts * size), block)

    # Moving blocks of queries in and out

    def clear(self, name: str) -> None:
        clear(self.scratch[name], self._room(name), self.lanes)

    def read(self, name: str, through: str, width: int, factor: float = 1) -> None:
        """Copy this block's rows of the operand `name`, and transpose them."""
        rows = self.scratch[through]
        copy_rows(rows, self.given[name].at(self.first), self.count, width, self.lanes, factor)
        transpose(self.scratch[name], rows, self.block.width, width, self.lanes)

    def write_sums(self, name: str, width: int, factor: float) -> None:
        rows = self.scratch["rows"]
        transpose(rows, self.scratch["sums"], width, self.block.width, self.lanes)
        self.write_rows(self.given[name].at(self.first), rows, self.count, width, factor)

    def write_rows(
        self, target: Matrix, source: Matrix, rows: Count, width: int, factor: float = 1
    ) -> None:
        total = copy_rows(target, source, rows, width, self.lanes, factor)
        self.writer.raise_alarm(total.is_nan(), self.scratch["flag"].pointer)

    def by_query(self, name: str) -> Matrix:
        return self.given[name].at(0, self.first)

    # Scores

    def for_visible_keys(self, body: Callable[[Vector, Vector], None]) -> None:
        """`body(first key, count)` for each block, less the hidden keys at its end."""
        routine, writer = self.routine, self.writer
        end = self.sizes["keys"]
        if routine.causal:
            end = end.intrinsic("smin", self.first + self.count)

        def extend(key: Vector, stop: Vector) -> list[Vector]:
            visible = functools.reduce(operator.or_, self._masks(key)[0])
            return [visible.any().select(key + 1, stop)]

        def block(start: Vector) -> None:
            stop = end.intrinsic("smin", start + KEY_BLOCK)
            if self._mask_names:
                (stop,) = writer.span((start, stop, 1), extend, [start])
            writer.when(stop > start, lambda: body(start, stop - start))

        writer.span((0, end, KEY_BLOCK), block)

    @property
    def _mask_names(self) -> list[str]:
        return [name for name in self.given if name.startswith("mask")]

    def _masks(self, key: Vector) -> tuple[list[Vector], list[list[Vector]]]:
        """Which queries see `key`, and what is added to their scores."""
        rows = [self.given[x]._replace(row=1).at(key * self.sizes[x]) for x in self._mask_names]
        masks = [row.at(0, self.first).load_panel(self.block) for row in rows]
        biases = [mask for mask in masks if mask[0].dtype.kind == "f"]
        tests = [mask for mask in masks if mask[0].dtype.kind == "b"]
        tests += [[x.compare("ne", -math.inf) for x in bias] for bias in biases]
        if self.routine.causal:
            tests.append([x.compare("ge", self._spread(key)) for x in self._query_numbers()])
        return [functools.reduce(operator.and_, x) for x in zip(*tests, strict=True)], biases

    def _spread(self, index: Vector) -> Vector:
        return index.converted("trunc", _POSITION).spread(self.lanes)

    def _query_numbers(self) -> list[Vector]:
        first, lanes = self._spread(self.first), self.lanes
        starts = range(0, self.block.width, lanes)
        return [first + self.writer.vector(range(i, i + lanes), _POSITION) for i in starts]

    def score(self, start: Vector, count: Vector) -> None:
        """A row of scores for each key, with -inf where it is hidden."""
        routine, scores = self.routine, self.scratch["scores"]
        product = Product(
            self.keys.at(start), self.scratch["query"], count, routine.key_width, self.block
        )
        # With few queries, as in decoding, the keys and values are not in the cache yet.
        if not routine.packs and routine.blocks.length <= 16:
            keys = self.keys.at(start + KEY_BLOCK // 4), routine.key_width
            product = product._replace(
                upcoming=[keys, (self.values.at(start), routine.value_width)]
            )
        product.write(scores, self.registers, None)

        def mask(row: Vector) -> None:
            visible, biases = self._masks(start + row)
            terms = zip(scores.at(row).load_panel(self.block), *biases, strict=True)
            sums = [functools.reduce(operator.add, term) for term in terms]
            pairs = zip(visible, sums, strict=True)
            scores.at(row).store_panel([seen.select(x, -math.inf) for seen, x in pairs])

        if self._mask_names:
            self.writer.span((0, count, 1), mask)
        elif routine.causal:  # the keys before the first query are visible to all
            self.writer.span(((self.first - start).intrinsic("smax", 0), count, 1), mask)

    def survivors(self, key: Vector) -> list[Vector]:
        """For which queries dropout keeps the weight of `key`."""
        routine, seeds = self.routine, self.given["seeds"]
        low, high = (seeds.at(0, i)._replace(column=0).load(self.lanes) for i in range(2))
        keys = self._spread(key)
        return [is_kept(x, keys, low, high, routine.dropout) for x in self._query_numbers()]


class _Forward(_Job):
    def attend(self) -> None:
        routine, writer = self.routine, self.writer
        self.read("query", "rows", routine.key_width, routine.scale)
        self.clear("sums")
        for name, start in (("peak", np.finfo(routine.dtype).min), ("total", 0)):
            vector = writer.splat(start, routine.dtype, self.lanes)
            self.by_query(name).store_panel([vector] * self.block.vectors)
        self.for_visible_keys(self._take_in)
        if not routine.value_width:
            return
        shares = _reciprocals(self.by_query("total").load_panel(self.block))

        def normalize(feature: Vector) -> None:
            row = self.scratch["sums"].at(feature)
            row.store_panel(list(map(operator.mul, row.load_panel(self.block), shares)))

        writer.span((0, routine.value_width, 1), normalize)
        self.write_sums("out", routine.value_width, survivors_scale(routine.dropout))

    def _take_in(self, start: Vector, count: Vector) -> None:
        routine, writer, scores = self.routine, self.writer, self.scratch["scores"]
        self.score(start, count)
        before = self.by_query("peak").load_panel(self.block)

        def raise_peaks(row: Vector, *peaks: Vector) -> list[Vector]:
            return list(map(_larger, peaks, scores.at(row).load_panel(self.block)))

        def weigh(row: Vector, *totals: Vector) -> list[Vector]:
            shifted = map(operator.sub, scores.at(row).load_panel(self.block), peaks)
            kept = weights = list(map(softmax_weight, shifted))
            if routine.dropout:
                pairs = zip(self.survivors(start + row), weights, strict=True)
                kept = [survives.select(weight, 0) for survives, weight in pairs]
            scores.at(row).store_panel(kept)
            return list(map(operator.add, totals, weights))

        peaks = writer.span((0, count, 1), raise_peaks, before)
        totals = writer.span((0, count, 1), weigh, [peak.like(0) for peak in peaks])
        decays = list(map(softmax_weight, map(operator.sub, before, peaks)))
        earlier = self.by_query("total").load_panel(self.block)
        self.by_query("total").store_panel(list(map(Vector.multiply_add, earlier, decays, totals)))
        self.by_query("peak").store_panel(peaks)
        if routine.value_width:
            values = self.values.at(start).transposed()
            Product(values, scores, routine.value_width, count, self.block).write(
                self.scratch["sums"],
                self.registers,
                self.careful,
                lambda sums, more, i: sums.multiply_add(decays[i], more),
            )


def _reciprocals(totals: list[Vector]) -> list[Vector]:
    """The largest weight is 1, so a total is less only for a query that sees no key."""
    return [total.like(1) / (total < 1).select(1, total) for total in totals]


class _Backward(_Job):
    """The scores are computed again, and the forward pass's peaks and totals make them weights."""

    def begin(self) -> None:
        for name in ("query rows", "grad rows", "for key", "for value"):
            self.clear(name)

    def attend(self) -> None:
        routine = self.routine
        self.read("query", "query rows", routine.key_width, routine.scale)
        self.read("grad", "grad rows", routine.value_width)
        self.clear("sums")
        self.for_visible_keys(self._pull)
        self.write_sums("for query", routine.key_width, routine.scale)

    def end(self) -> None:
        routine = self.routine
        self.enter(0)
        for name, width in (("for key", routine.key_width), ("for value", routine.value_width)):
            self.write_rows(self.given[name], self.scratch[name], self.sizes["keys"], width)

    def _pull(self, start: Vector, count: Vector) -> None:
        routine, scratch, block = self.routine, self.scratch, self.block
        weights, for_scores = scratch["scores"], scratch["for scores"]
        self.score(start, count)
        product = Product(self.values.at(start), scratch["grad"], count, routine.value_width, block)
        product.write(for_scores, self.registers, self.careful)
        self._through_softmax(start, count)

        def add(name: str, row: Count, product: Product) -> None:
            product.write(scratch[name].at(row), self.registers, self.careful, _added)

        def across(width: int) -> Panels:
            return routine.features._replace(number=math.ceil(width / routine.features.width))

        grads, queries = scratch["grad rows"], scratch["query rows"]
        key_panels, value_panels = across(routine.key_width), across(routine.value_width)
        keys = self.keys.at(start).transposed()
        add("for value", start, Product(weights, grads, count, self.count, value_panels))
        add("for key", start, Product(for_scores, queries, count, self.count, key_panels))
        add("sums", 0, Product(keys, for_scores, routine.key_width, count, block))

    def _through_softmax(self, start: Vector, count: Vector) -> None:
        """Turn scores into weights, and the weights' gradients into the scores'."""
        routine, block = self.routine, self.block
        peaks, totals, averages = (
            self.by_query(name).load_panel(block) for name in ("peak", "total", "average")
        )
        shares, factor = _reciprocals(totals), survivors_scale(routine.dropout)

        def convert(row: Vector) -> None:
            survivors = self.survivors(start + row) if routine.dropout else None
            for i in range(block.vectors):
                places = [self.scratch[x].at(row, i * self.lanes) for x in ("scores", "for scores")]
                score, grad = (place.load(self.lanes) for place in places)
                kept = weight = EMITTERS["chain"](softmax_weight(score - peaks[i]), shares[i])
                if survivors:
                    kept, grad = (survivors[i].select(x * factor, 0) for x in (weight, grad))
                places[0].store(kept)
                places[1].store(EMITTERS["chain_either"](grad - averages[i], weight))

        self.writer.span((0, count, 1), convert)

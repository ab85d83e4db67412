"""Arrays that differ from another in a few places: assignments, and sums with sparse rows.

Each is a whole copy followed by edits. That form lets later passes drop the copy, so that the
work costs by the elements written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_ko.compiler.ir import BOOL, INDEX, Buffer, DType, View, broadcast_shapes
from tinygrad_ko.compiler.lower.build import Builder, unbroadcast

_WORTH_THREADS = 1 << 15  # elements
#: For Fibonacci hashing: 2 ** 64 over the square of the golden ratio.
_HASH_FACTOR = 0x61C8864680B583EB
#: Changes the array that it is given.
Edit = Callable[[View], None]


class _Copy(NamedTuple):
    source: View
    view: View
    edits: list[Edit]


class Rows(NamedTuple):
    """Zeros, with `values()` added at `indices`. The values are made only if they are used."""

    indices: Sequence[View]
    values: Callable[[], View]


def is_sparse(written: int, size: int) -> bool:
    """Whether scattering `written` elements beats a pass over all `size`."""
    return size >= 1 << 13 and 4 * written <= size


class Overwriter:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._copies: dict[Buffer, _Copy] = {}
        self._sparse: dict[View, list[Rows]] = {}

    # Indexing by arrays

    def _offsets(self, view: View, indices: Sequence[View]) -> View:
        """The places in `view` that `indices` name. One out of range raises the alarm."""
        builder, total = self._builder, None
        for index, length, stride in zip(indices, view.shape, view.strides, strict=False):
            limit, zero = builder.constant(length), builder.constant(0)
            negative = builder.map("less", BOOL, index, zero)
            wrapped = builder.map("add", INDEX, index, limit)
            index = builder.map("where", INDEX, negative, wrapped, index)
            valid = builder.map("within", BOOL, index, limit)
            builder.check(valid)
            index = builder.map("where", INDEX, valid, index, zero)
            offset = builder.map("multiply", INDEX, index, builder.constant(stride))
            total = offset if total is None else builder.map("add", INDEX, total, offset)
        assert total is not None
        return total

    def rows(self, view: View, indices: Sequence[View]) -> tuple[View, View]:
        """The start of `view` and the offsets from there, both shaped like `view[indices]`."""
        offsets, count = self._offsets(view, indices), len(indices)
        rest = view.shape[count:]
        shape = offsets.shape + rest
        start = view._replace(shape=rest, strides=view.strides[count:]).broadcast(shape)
        return start, offsets._replace(shape=shape, strides=offsets.strides + (0,) * len(rest))

    def scatter(self, op: str, indices: Sequence[View], values: View, target: View) -> None:
        """`target[indices] = op(target[indices], values)`, one index after another."""
        start, offsets = self.rows(target, indices)
        values = values.broadcast(start.shape)
        self._builder.add("scatter", op, start, offsets, values, detail=target)

    def accumulate(self, op: str, rows: Rows, target: View) -> None:
        """`scatter`, on all threads where rows are long and seldom repeat.

        The first value for each row goes in parallel and the others follow in order, so no bit
        depends on the threads, and each row stays in the cache of the thread that has read it.
        """
        builder, (start, offsets) = self._builder, self.rows(target, rows.indices)
        is_large = start.size >= _WORTH_THREADS and start.size >= 16 * offsets.distinct
        if builder.threads == 1 or not is_large or not is_sparse(start.size, target.size):
            self.scatter(op, rows.indices, rows.values(), target)
            return
        firsts = self._firsts(offsets)
        for chosen in (firsts, builder.map("invert", BOOL, firsts)):
            known = set(builder.made)
            values = rows.values().broadcast(start.shape)
            builder.add("scatter", op, start, offsets, chosen, values, detail=target)
            builder.statements[-1].repeats = chosen is not firsts
            for key in builder.made.keys() - known:  # made twice, the values need not be stored
                del builder.made[key]

    def _firsts(self, offsets: View) -> View:
        """True only where an offset comes for the first time, and at nearly all such places."""
        builder, shape = self._builder, offsets.shape
        own = unbroadcast(offsets)
        bits = (32 * own.size).bit_length()
        mixed = builder.map("multiply", INDEX, own, builder.constant(_HASH_FACTOR))
        mixed = builder.map("right_shift", INDEX, mixed, builder.constant(64 - bits))
        slots = builder.map("bitwise_and", INDEX, mixed, builder.constant(2**bits - 1))
        positions = builder.constant(np.arange(own.size, dtype=np.int32).reshape(own.shape))
        # Only slots that are written are read, so the table needs no clearing.
        table = builder.empty((2**bits,), positions.dtype)
        backwards = (slice(None, None, -1),) * len(shape)
        start = table._replace(shape=(), strides=()).broadcast(own.shape)
        sources = slots.sliced(backwards), positions.sliced(backwards)
        builder.add("scatter", "replace", start, *sources, detail=table)
        winners = builder.map("take", table.dtype, start, slots, order=slots.order(), detail=table)
        return builder.map("equal", BOOL, winners, positions).broadcast(shape)

    # Copies with edits

    def copy(self, source: View) -> View:
        view = self._builder.empty(source.shape, source.dtype, source.order())
        self._builder.write(view, source)
        self._copies[view.buffer] = _Copy(source, view, [])
        return view

    def edit(self, copy: View, edit: Edit) -> View:
        """Apply `edit` to a result of `copy`."""
        edit(copy)
        self._copies[copy.buffer].edits.append(edit)
        return copy

    def assignment(self, x: View, key: tuple[object, ...], value: View) -> Edit:
        """`x[key] = value`. Of an edited copy of `x[key]`, only the edits need writing."""
        copy, part = self._copies.get(value.buffer), x.sliced(key)
        if copy is not None and value.shape == part.shape and value.size == copy.view.size:
            axes = {dim: axis for axis, dim in enumerate(_dims(value))}

            def as_in_copy(view: View) -> View:
                dims = [(n, view.strides[axes[n, s]] if n > 1 else 0) for n, s in _dims(copy.view)]
                return view.with_dims(dims)

            is_permuted = all(dim in axes for dim in _dims(copy.view) if dim[0] > 1)
            if is_permuted and as_in_copy(part) == copy.source.with_dims(_dims(copy.source)):
                edits = list(copy.edits)

                def repeat_edits(target: View) -> None:
                    for edit in edits:
                        edit(as_in_copy(target.sliced(key)))

                return repeat_edits
        return lambda target: self._builder.write(target.sliced(key), value)

    # Sparse rows

    def note_rows(self, dense: View, indices: Sequence[View], values: View) -> None:
        """`dense` is zeros with `values` added at `indices`."""
        rows = math.prod(broadcast_shapes(*(index.shape for index in indices)))
        if is_sparse(rows * math.prod(dense.shape[len(indices) :]), dense.size):
            self._sparse[dense] = [Rows(indices, lambda: values)]

    def map(self, op: str, dtype: DType, *operands: View) -> View:
        """`Builder.map` for arithmetic, which keeps track of sparse rows and adds them singly."""
        if not self._sparse:
            return self._builder.map(op, dtype, *operands)
        builder, sparse = self._builder, [self._sparse.get(x) for x in operands]
        first, last = operands[0], operands[-1]
        onto_dense = sparse.count(None) == 1 and first.shape == last.shape
        if onto_dense and (op == "add" or (op == "subtract" and sparse[1])):
            result = self.copy(first if sparse[1] else last)
            for rows in sparse[1] or sparse[0] or ():
                self.edit(result, functools.partial(self.accumulate, op, rows))
            return result
        result = builder.map(op, dtype, *operands)
        if op == "add" and sparse[0] and sparse[1] and first.shape == last.shape:
            self._sparse[result] = sparse[0] + sparse[1]
        elif op in ("multiply", "divide", "negative"):
            for position, pieces in enumerate(sparse[: 1 + (op == "multiply")]):
                factors = [x for i, x in enumerate(operands) if i != position]
                if (
                    pieces
                    and all(x.distinct == 1 for x in factors)
                    and result.shape == operands[position].shape
                ):
                    factors = [x._replace(shape=(), strides=()) for x in factors]
                    self._sparse[result] = [
                        Rows(indices, functools.partial(self._scaled, op, values, factors))
                        for indices, values in pieces
                    ]
        return result

    def _scaled(self, op: str, values: Callable[[], View], factors: list[View]) -> View:
        builder, rows = self._builder, values()
        zero = builder.constant(0, rows.dtype)
        if factors:  # the other rows must stay zero, which a NaN for a learning rate would not do
            builder.check(
                builder.map("equal", BOOL, builder.map(op, rows.dtype, zero, *factors), zero)
            )
        return builder.map(op, rows.dtype, rows, *factors)


def _dims(view: View) -> list[tuple[int, int]]:
    """`view.dims`, with stride 0 for length 1, so that equal layouts compare equal."""
    return [(n, s if n > 1 else 0) for n, s in view.dims]

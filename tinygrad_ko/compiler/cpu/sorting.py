"""Code for `Sorting`: a stable sort of positions, by unsigned keys that keep the values' order.

Where only the first few are wanted, candidates gather in a short list. Each time it fills up, it
is sorted and cut, and its last key becomes the bar that later elements must pass.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tinygrad_ko.compiler.cpu.blocks import Count, Matrix
from tinygrad_ko.compiler.cpu.elementwise import cast
from tinygrad_ko.compiler.cpu.writer import Vector, Writer
from tinygrad_ko.compiler.ir import INDEX
from tinygrad_ko.compiler.routines import DIGITS, Sorting

_KEY = np.dtype(np.uint64)
#: Up to this many elements, insertion is quicker than counting digits.
_SHORT = 48


class _List(NamedTuple):
    keys: Matrix
    positions: Matrix

    def get(self, index: Count) -> tuple[Vector, Vector]:
        return self.keys.get(index), self.positions.get(index)

    def put(self, index: Count, key: Vector, position: Vector) -> None:
        self.keys.put(index, key)
        self.positions.put(index, position)


def _key_of(value: Vector) -> Vector:
    """As in NumPy, NaN comes last and the two zeros are equal."""
    unsigned, sign = np.dtype(f"u{value.dtype.itemsize}"), 1 << (8 * value.dtype.itemsize - 1)
    if value.dtype.kind != "f":
        return cast(cast(value, unsigned) ^ (sign if value.dtype.kind == "i" else 0), _KEY)
    bits = (value + 0.0).converted("bitcast", unsigned)
    ordered = (value < 0).select(~bits, bits | sign)
    return cast(value.is_nan().select(-1, ordered), _KEY)


def write_sorting(routine: Sorting, writer: Writer, pointers: list[str]) -> None:
    length, capacity, last = routine.length, routine.capacity, routine.length - 1
    values = Matrix(writer, pointers[0], routine.dtype, routine.stride)
    result = Matrix(writer, pointers[1], routine.dtype if routine.gives_values else INDEX, 1)
    scratch = Matrix(writer, pointers[2], INDEX, 1)
    found, spare = (
        _List(scratch.at(start)._replace(dtype=_KEY), scratch.at(start + capacity))
        for start in (0, 2 * capacity)
    )
    counts, digits = scratch.at(4 * capacity), max(routine.dtype.itemsize, 2)

    def from_its_end(index: Vector) -> Vector:
        return index.like(last) - index if routine.from_end else index

    def consider(index: Vector, size: Vector, bar: Vector) -> list[Vector]:
        key = _key_of(values.get(from_its_end(index)))
        key = key ^ (2 ** (8 * digits) - 1) if routine.from_end else key
        found.put(size, key, from_its_end(index))
        return [index + 1, size + ((key < bar) | (index < capacity)).converted("zext", INDEX), bar]

    def gather(*state: Vector) -> list[Vector]:
        index, size, _ = writer.repeat(
            lambda index, size, _: (index < length) & (size < capacity), consider, state
        )
        if capacity <= _SHORT:
            _insertion_sort(writer, found, size)
        else:
            _radix_sort(writer, (found, spare), counts, size, digits)
        return [index, writer.index(routine.wanted), found.keys.get(routine.wanted - 1)]

    def hand_out(index: Vector) -> None:
        position = found.positions.get(index)
        result.put(from_its_end(index), values.get(position) if routine.gives_values else position)

    start = [writer.index(0), writer.index(0), writer.splat(0, _KEY, 0)]
    writer.repeat(lambda index, *_: index < length, gather, start)
    writer.span((0, routine.wanted, 1), hand_out)


def _insertion_sort(writer: Writer, items: _List, size: Vector) -> None:
    def insert(index: Vector) -> None:
        key, position = items.get(index)

        def is_too_late(place: Vector) -> Vector:
            return (place > 0) & (items.keys.get((place - 1).intrinsic("smax", 0)) > key)

        def make_room(place: Vector) -> list[Vector]:
            items.put(place, *items.get(place - 1))
            return [place - 1]

        items.put(writer.repeat(is_too_late, make_room, [index])[0], key, position)

    writer.span((1, size, 1), insert)


def _radix_sort(
    writer: Writer, lists: tuple[_List, _List], counts: Matrix, size: Vector, digits: int
) -> None:
    """A pass for each byte of the keys, from one list to the other. It ends in the first."""

    def distribute(source: _List, target: _List, shift: Vector) -> None:
        def next_place(key: Vector) -> Vector:
            digit = cast((key >> shift) & (DIGITS - 1), INDEX)
            place = counts.get(digit)
            counts.put(digit, place + 1)
            return place

        def count(index: Vector) -> None:
            next_place(source.keys.get(index))

        def accumulate(digit: Vector, total: Vector) -> list[Vector]:
            more = counts.get(digit)
            counts.put(digit, total)
            return [total + more]

        def move(index: Vector) -> None:
            key, position = source.get(index)
            target.put(next_place(key), key, position)

        writer.span((0, DIGITS, 1), lambda digit: counts.put(digit, writer.index(0)))
        writer.span((0, size, 1), count)
        writer.span((0, DIGITS, 1), accumulate, [writer.index(0)])
        writer.span((0, size, 1), move)

    def there_and_back(shift: Vector) -> None:
        distribute(lists[0], lists[1], shift)
        distribute(lists[1], lists[0], shift + 8)

    writer.span((0, 8 * digits, 16), there_and_back)

"""Copies, transpositions and products of small matrices, with sizes that may vary at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad_ko.compiler.cpu.halves import widened
from tinygrad_ko.compiler.cpu.transposition import turned
from tinygrad_ko.compiler.cpu.writer import Vector, Writer
from tinygrad_ko.compiler.ir import DType
from tinygrad_ko.compiler.routines import Panels

Count = Vector | int


class Matrix(NamedTuple):
    """A place in memory, with the strides of its rows and columns."""

    writer: Writer
    pointer: str
    dtype: DType
    row: int
    column: int = 1

    def at(self, row: Count = 0, column: Count = 0) -> Matrix:
        pointer = self.pointer
        for index, stride in ((row, self.row), (column, self.column)):
            if isinstance(index, int):
                pointer = self.writer.moved(pointer, self.dtype, index * stride)
            else:
                pointer = self.writer.moved(pointer, self.dtype, stride, index.name)
        return self._replace(pointer=pointer)

    def transposed(self) -> Matrix:
        return self._replace(row=self.column, column=self.row)

    def get(self, row: Count, column: Count = 0) -> Vector:
        """One element, as a scalar."""
        return self.writer.load_scalar(self.at(row, column).pointer, self.dtype)

    def put(self, row: Count, value: Vector) -> None:
        self.writer.store_scalar(value, self.at(row).pointer)

    def load(self, lanes: int, count: int = 0) -> Vector:
        return widened(self.writer.load(self.pointer, self.dtype, lanes, count, self.column))

    def store(self, vector: Vector, count: int = 0) -> None:
        self.writer.store(vector, self.pointer, count, self.column)

    def prefetch(self, rows: int, columns: int) -> None:
        def fetch(row: Vector) -> None:
            start = self.at(row)
            for column in range(0, columns, 64 // self.dtype.itemsize):
                self.writer.prefetch(start.at(0, column).pointer)

        self.writer.span((0, rows, 1), fetch)

    def load_panel(self, panels: Panels) -> list[Vector]:
        return [self.at(0, i).load(panels.lanes) for i in range(0, panels.width, panels.lanes)]

    def store_panel(self, vectors: list[Vector]) -> None:
        for i, vector in enumerate(vectors):
            self.at(0, i * vector.lanes).store(vector)


def clear(matrix: Matrix, size: Count, lanes: int) -> None:
    """Set the first `size` elements, a multiple of `lanes`, to zero."""
    zeros = matrix.writer.splat(0, matrix.dtype, lanes)
    matrix.writer.span((0, size, lanes), lambda i: matrix.at(0, i).store(zeros))


def copy_rows(
    target: Matrix, source: Matrix, rows: Count, columns: int, lanes: int, factor: float = 1
) -> Vector:
    """`target = source * factor`. Gives a sum of the elements, which shows any NaN."""
    writer, whole = target.writer, columns - columns % lanes

    def copy(row: Vector, column: Count, count: int, total: Vector) -> list[Vector]:
        vector = source.at(row, column).load(lanes, count)
        target.at(row, column).store(vector if factor == 1 else vector * factor, count)
        return [total + vector]

    def copy_row(row: Vector, total: Vector) -> list[Vector]:
        totals = writer.span((0, whole, lanes), lambda i, x: copy(row, i, lanes, x), [total])
        return copy(row, whole, columns - whole, *totals) if whole < columns else totals

    return writer.span((0, rows, 1), copy_row, [writer.splat(0, target.dtype, lanes)])[0]


def transpose(target: Matrix, source: Matrix, rows: int, columns: int, lanes: int) -> None:
    """`target = source.T`, in whole squares of `lanes`, for which both must have room."""
    lanes = min(lanes, 8)  # larger squares gain little, and are slow to compile

    def square(row: Vector, column: Vector) -> None:
        origin, place = source.at(row, column), target.at(column, row)
        for i, vector in enumerate(turned([origin.at(i).load(lanes) for i in range(lanes)])):
            place.at(i).store(vector)

    span = target.writer.span
    span((0, rows, lanes), lambda row: span((0, columns, lanes), lambda i: square(row, i)))


class Product(NamedTuple):
    """`a @ b`, where `a` has `rows` by `terms` elements and the columns of `b` are `panels`."""

    a: Matrix
    b: Matrix
    rows: Count
    terms: Count
    panels: Panels
    #: Other matrices, each with its width, whose rows to prefetch along with those of `a`.
    upcoming: Sequence[tuple[Matrix, int]] = ()

    def write(
        self,
        out: Matrix,
        registers: int,
        careful: Vector | None,
        combine: Callable[[Vector, Vector, int], Vector] | None = None,
    ) -> None:
        """Store it, or `combine(what is there, it, the vector's number in its panel)`.

        Rows that fill no tile are taken singly, and there a zero wins over a NaN or an infinity.
        If `careful` holds, all rows are. If it is None, the arithmetic is plain throughout.
        """
        writer, panels = out.writer, self.panels
        height = {4: 4, 3: 8 if registers > 16 else 4, 2: 8 if registers > 16 else 6, 1: 8}
        tall = height[panels.vectors]
        rows = writer.index(self.rows)
        tiled = rows - rows.binary("urem", tall)
        tiled = tiled if careful is None else careful.select(0, tiled)

        def tile(row: Vector, column: Vector, count: int) -> None:
            for matrix, width in self.upcoming:
                matrix.at(row).prefetch(count, width)
            zero_wins = count == 1 and careful is not None
            sums = self._sums(self.a.at(row), self.b.at(0, column), count, zero_wins)
            corner = out.at(row, column)
            for number, total in enumerate(sums):
                i, j = divmod(number, panels.vectors)
                place = corner.at(i, j * panels.lanes)
                place.store(combine(place.load(panels.lanes), total, j) if combine else total)

        def panel(column: Vector) -> None:
            writer.span((0, tiled, tall), lambda row: tile(row, column, tall))
            writer.span((tiled, rows, 1), lambda row: tile(row, column, 1))

        writer.span((0, panels.length, panels.width), panel)

    def _sums(self, a: Matrix, b: Matrix, height: int, zero_wins: bool) -> list[Vector]:
        panels = self.panels

        def step(term: Vector, *sums: Vector) -> list[Vector]:
            columns, elements = b.at(term).load_panel(panels), a.at(0, term)._replace(column=0)
            pending, updated = iter(sums), []
            for row in range(height):
                element = elements.at(row).load(panels.lanes)
                for column, total in zip(columns, pending, strict=False):
                    more = element.multiply_add(column, total)
                    if zero_wins:
                        more = (element.equals(0) | column.equals(0)).select(total, more)
                    updated.append(more)
            return updated

        zeros = [a.writer.splat(0, b.dtype, panels.lanes)] * (height * panels.vectors)
        return a.writer.span((0, self.terms, 1), step, zeros)

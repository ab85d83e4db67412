"""The body of a loop that multiplies a small tile by a constant matrix along one or two axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tinygrad_ko.compiler.ir import BOOL, DType
from tinygrad_ko.compiler.kernels import Instruction, Matrix
from tinygrad_ko.core.types import Shape

#: A factor, and the position of the instruction that it multiplies.
Term = tuple[float, int]


@functools.lru_cache(maxsize=256)
def transform_body(
    matrices: tuple[Matrix, ...], dtype: DType, source: Shape, target: Shape, checks: bool
) -> tuple[Instruction, ...]:
    """Pointer 0 is read and pointer 1 written, with these strides within the tile.

    If it `checks`, a result that is not finite raises the alarm at pointer 2.
    """
    body = _Body(dtype)
    height, width = len(matrices[0][0]), len(matrices[1][0]) if len(matrices) > 1 else 1
    # Line by line, each loaded just before its use and stored just after, to spare registers.
    columns, total = [], None
    for column in range(width):
        offsets = [row * source[0] + column * source[-1] for row in range(height)]
        values = [body.add("load", pointer=0, offset=offset) for offset in offsets]
        columns.append(body.times(matrices[0], values))
    for row, line in enumerate(zip(*columns, strict=True)):
        results = body.times(matrices[1], line) if len(matrices) > 1 else line
        for column, value in enumerate(results):
            body.add("store", value, pointer=1, offset=row * target[0] + column * target[-1])
            if checks:
                total = value if total is None else body.add("add", total, value)
    if total is not None:
        body.require_finite(total)
    return tuple(body.steps)


class _Body:
    def __init__(self, dtype: DType) -> None:
        self.dtype, self.steps = dtype, dict[Instruction, int]()

    def add(self, op: str, *inputs: int, dtype: DType | None = None, **fields: Any) -> int:
        """Equal steps are made once."""
        step = Instruction(op, self.dtype if dtype is None else dtype, inputs, **fields)
        return self.steps.setdefault(step, len(self.steps))

    def require_finite(self, value: int) -> None:
        zero_or_nan = self.add("subtract", value, value)
        holds = self.add("equal", zero_or_nan, self._literal(0), dtype=BOOL)
        self.add("check", holds, dtype=BOOL, pointer=2)

    def times(self, matrix: Matrix, values: Sequence[int]) -> list[int]:
        """The rows for the points p and -p share the sums of their even and their odd terms."""
        results, sizes = [], [tuple(map(abs, row)) for row in matrix]
        for row, size in zip(matrix, sizes, strict=True):
            terms = list(zip(row, values, strict=True))
            if sizes.count(size) > 1:
                terms = [self._sum(terms[::2]), self._sum(terms[1::2])]
            factor, value = self._sum(terms)
            results.append(
                value if factor == 1 else self.add("multiply", value, self._literal(factor))
            )
        return results

    def _sum(self, terms: Sequence[Term]) -> Term:
        """One factor is left outside the sum, so that each further term takes one instruction."""
        (common, total), *rest = sorted([x for x in terms if x[0]], key=lambda x: x[0] != 1)
        for factor, value in rest:
            if abs(factor) == abs(common):
                total = self.add("add" if factor == common else "subtract", total, value)
            else:
                total = self.add("multiply_add", value, self._literal(factor / common), total)
        return common, total

    def _literal(self, number: float) -> int:
        return self.add("literal", detail=self.dtype.type(number).tobytes())

"""Kernels: loop nests with fixed shapes and strides, which know nothing of buffers or threads.

Equal kernels compile once. Each has one axis along which it can be cut into independent tasks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tinygrad_ko.compiler.ir import Buffer, DType, Statement
from tinygrad_ko.compiler.routines import Jobs
from tinygrad_ko.core.types import Shape


class Instruction(NamedTuple):
    """One step of a loop's body. `inputs` are the positions of earlier steps."""

    op: str  # an elementwise op, or load, literal, take, store, check, reduce, scan, scatter
    dtype: DType
    inputs: tuple[int, ...] = ()
    pointer: int | None = None
    detail: Any = None  # a literal's bytes, or the op that combines
    offset: int = 0  # of a load or a store from its pointer, in elements


Matrix = tuple[tuple[float, ...], ...]


class Transform(NamedTuple):
    """Multiplies each of the last axes by a matrix."""

    matrices: tuple[Matrix, ...]
    reports_nan: bool  # or an infinity, which the direct form would keep to fewer results


class Loop(NamedTuple):
    """Elementwise work over `shape`, vectorised along its last axis."""

    shape: Shape
    strides: tuple[Shape, ...]  # one for each pointer
    body: tuple[Instruction, ...]
    carried: Shape = ()  # the axes that are reduced or scanned
    repeats: bool = False  # whether it scatters, and may reach one place twice
    #: Whether the last vector may overlap the one before, which spares a long body a masked copy.
    overlaps: bool = False

    @property
    def split_axis(self) -> int | None:
        if self.repeats:
            return None
        return next((axis for axis in range(len(self.shape)) if axis not in self.carried), None)

    def cut(self, length: int) -> Loop:
        axis = self.split_axis
        assert axis is not None
        return self._replace(shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))


class Axis(NamedTuple):
    """One loop of a contraction, with its strides in the two operands and the result."""

    length: int
    a: int
    b: int
    out: int


class Contraction(NamedTuple):
    """`out[outer, rows, column] = sum over inner of a * b`, in register tiles.

    With a `panel`, that many columns of `b` are dense, and are loaded as vectors. Without one,
    both operands are dense along the last inner axis, and the vectors run along that. In a
    depthwise convolution, `a` moves with the column too.
    """

    dtype: DType
    outer: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    column: Axis
    inner: tuple[Axis, ...]
    panel: int
    panel_stride: int
    adds: bool  # to what the result holds already
    split: Literal["outer", "rows", "columns"]  # whose first axis is cut into tasks
    reports_nan: bool  # since eager mode, where a zero gradient wins, may give a number there
    streams: bool  # whether `b` is too large to wait in the L2 cache
    stored: tuple[DType, DType] | None = None  # of `a` and `b`, if either is of half precision

    @property
    def height(self) -> int:
        return math.prod(axis.length for axis in self.rows)

    @property
    def multiply_adds(self) -> int:
        return math.prod(
            axis.length for axis in (*self.outer, *self.rows, self.column, *self.inner)
        )

    def cut(self, length: int) -> Contraction:
        if self.split == "outer":
            return self._replace(outer=(self.outer[0]._replace(length=length), *self.outer[1:]))
        if self.split == "rows":
            return self._replace(rows=(self.rows[0]._replace(length=length), *self.rows[1:]))
        return self._replace(column=self.column._replace(length=length))


class Pointer(NamedTuple):
    """What one argument of a kernel points to."""

    buffer: Buffer
    offset: int
    writes: bool
    #: How far it moves with each unit of the split axis, in elements.
    step: int
    #: Whether unit `u` stays within elements `u * step` to `(u + 1) * step`.
    tidy: bool


@dataclass(slots=True, eq=False)
class Launch:
    """A kernel with its arguments; or, without a kernel, a loop or a statement that NumPy runs."""

    kernel: Loop | Contraction | Jobs | None
    pointers: list[Pointer]
    statements: list[Statement]
    #: The split axis has `length` elements, in `units` pieces that cannot be cut further.
    length: int = 1
    units: int = 1
    granule: int = 1
    cycles: float = 0

    @property
    def is_numpy(self) -> bool:
        return self.statements[0].kind == "numpy"


def idleness(units: int, threads: int) -> float:
    """By what factor the threads' uneven shares of `units` slow them."""
    return math.ceil(units / threads) * threads / units


def is_too_short(units: int, threads: int) -> bool:
    """Whether an axis of `units` leaves so many threads idle that the next is cut instead."""
    return units <= 1.5 * threads and idleness(units, threads) > 1.3

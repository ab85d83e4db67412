"""The compiler's one IR: statements that read and write strided views of flat buffers."""

from __future__ import annotations

import functools
import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tinygrad_ko.core.types import Array, Shape

DType: TypeAlias = np.dtype[Any]
BOOL, INDEX, SINGLE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)

#: In place of `Buffer.external`, for the buffer of a `Window`.
MOVING = -1

_ONE_BYTE = np.zeros(1, np.uint8)


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


@dataclass(slots=True, eq=False)
class Buffer:
    """A flat run of elements. All its writers come before its readers."""

    dtype: DType
    size: int
    constant: Array | None = None
    #: The position among the arrays that each call passes, for an input or an output.
    external: int | None = None
    #: The run of a larger buffer that is this one's home, which saves copying it there.
    within: View | None = None
    contents: list[Buffer] = field(default_factory=list)
    serial: int = field(default_factory=itertools.count().__next__)

    def home(self) -> tuple[Buffer, int]:
        """The buffer that owns this one's memory, and the offset there."""
        buffer, offset = self, 0
        while (place := buffer.within) is not None:
            buffer, offset = place.buffer, offset + place.offset
        return buffer, offset

    def with_contents(self) -> list[Buffer]:
        """This buffer, then all that have their home in it."""
        buffers = [self]
        for buffer in buffers:
            buffers += buffer.contents
        return buffers

    @property
    def escapes(self) -> bool:
        """Whether it must be stored even if no statement reads it."""
        return self.external is not None or self.within is not None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """The strides without gaps that put the axes in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def merged(dims: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Dims `(length, *strides)`, less those of length 1, with neighbours joined where possible."""
    result: list[tuple[int, ...]] = []
    for dim in dims:
        if dim[0] == 1:
            continue
        if result and result[-1][1:] == tuple([stride * dim[0] for stride in dim[1:]]):
            dim = (result.pop()[0] * dim[0], *dim[1:])
        result.append(dim)
    return result


# Long programs ask the same few questions of their views many thousand times.
@functools.lru_cache(maxsize=4096)
def _flattened(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    dims = merged(zip(shape, strides, strict=True))
    return tuple([dim[0] for dim in dims]), tuple([dim[1] for dim in dims])


@functools.lru_cache(maxsize=4096)
def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes from outermost to innermost in memory. Broadcast axes keep their places."""
    real = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis]]
    ranked = iter(sorted(real, key=lambda axis: -abs(strides[axis])))
    return tuple([next(ranked) if axis in real else axis for axis in range(len(shape))])


broadcast_shapes = functools.lru_cache(maxsize=4096)(np.broadcast_shapes)


class View(NamedTuple):
    """As in NumPy, but with strides and offset counted in elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
        return cls(buffer, shape, dense_strides(shape, order))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> list[tuple[int, int]]:
        """The length and the stride of each axis."""
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def distinct(self) -> int:
        """The number of elements, not counting broadcast repeats."""
        return math.prod([n for n, stride in zip(self.shape, self.strides, strict=True) if stride])

    @property
    def literal(self) -> Any:
        """The number that every element equals, where that is known; else None."""
        constant = self.buffer.constant
        return constant[self.offset] if constant is not None and self.distinct == 1 else None

    def bounds(self) -> tuple[int, int]:
        """The first place in the buffer that this touches, and the one after the last."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.offset + sum([reach for reach in reaches if reach < 0])
        return low, low + sum(map(abs, reaches)) + 1

    def is_whole(self) -> bool:
        """Whether this walks through all of its buffer, in order."""
        dense = _flattened(self.shape, self.strides)[1] in ((), (1,))
        return dense and not self.offset and self.size == self.buffer.size

    def order(self) -> Shape:
        return memory_order(self.shape, self.strides)

    def permuted(self, axes: Sequence[int]) -> View:
        shape, strides = [self.shape[i] for i in axes], [self.strides[i] for i in axes]
        return View(self.buffer, tuple(shape), tuple(strides), self.offset)

    def with_dims(self, dims: Sequence[tuple[int, ...]], shift: int = 0) -> View:
        shape, strides = [dim[0] for dim in dims], [dim[1] for dim in dims]
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + shift)

    def flattened(self) -> View:
        """The same walk through memory, with as few axes as possible."""
        return View(self.buffer, *_flattened(self.shape, self.strides), self.offset)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        strides = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return View(
            self.buffer, shape, (0,) * (len(shape) - len(strides)) + (*strides,), self.offset
        )

    def through(self, function: Callable[[Array], Array]) -> View:
        """What a NumPy function that makes views would make of this one. No memory is touched."""
        before = as_strided(_ONE_BYTE, self.shape, self.strides)
        after = function(before)
        shift = after.__array_interface__["data"][0] - before.__array_interface__["data"][0]
        return View(self.buffer, after.shape, after.strides, self.offset + shift)

    def sliced(self, key: tuple[Any, ...]) -> View:
        return self.through(lambda array: array[key if ... in key else (*key, ...)])

    def __repr__(self) -> str:
        """Such as `b3[4:8, 8:1]+16`: the buffer, each axis's length and stride, and the offset."""
        if self.literal is not None:
            return str(self.literal)
        axes = ", ".join(map("{}:{}".format, self.shape, self.strides))
        return f"b{self.buffer.serial}[{axes}]" + (f"+{self.offset}" if self.offset else "")

    def over(self, memory: Array) -> Array:
        """This view as an ndarray, given the flat array that holds its buffer."""
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return as_strided(memory[self.offset :], self.shape, strides)


@dataclass(slots=True, eq=False, repr=False)
class Statement:
    """`target = op(*sources)`.

    For the kinds "map", "reduce", "scan", "scatter" and "check", all views have the same number
    of elements and are walked in step; a reduction's target has stride 0 along the reduced axes.
    The kinds "contract", "transform", "jobs", "loop" and "numpy" keep particulars in `detail`.
    A statement that takes or scatters keeps there the view that it indexes.
    """

    kind: str
    op: str
    target: View
    sources: tuple[View, ...]
    call: int  # the position in `Program.equations` that it was made for
    detail: Any = None
    other_targets: tuple[View, ...] = ()  # of an op with several results
    repeats: bool = True  # whether a scatter may reach one place twice
    waits: bool = False  # for its first reader, so that its result need not leave the cache

    @property
    def targets(self) -> tuple[View, ...]:
        return self.target, *self.other_targets

    @property
    def reads(self) -> tuple[View, ...]:
        """`sources`, with all of a table in place of its start."""
        if self.op != "take":
            return self.sources
        table = self.sources[0].buffer
        return self.detail._replace(buffer=table), *self.sources[1:]

    def __repr__(self) -> str:
        targets, sources = (", ".join(map(repr, views)) for views in (self.targets, self.sources))
        head = f"{targets} = {self.kind} {self.op}({sources})"
        inner = self.detail.statements if type(self.detail) is Repeat else ()
        return "\n".join([head, *[textwrap.indent(repr(each), "  ") for each in inner]])


class Window(NamedTuple):
    """Within a loop, `buffer` is the part of `whole` that begins at `start + steps * step`."""

    buffer: Buffer
    whole: Buffer
    start: int
    step: int
    alternates: bool  # `steps` is counted modulo two
    writes: bool = False


class Repeat(NamedTuple):
    """The detail of a loop: run `statements` up to `trips` times, while any `condition` holds."""

    statements: list[Statement]
    windows: list[Window]
    trips: int
    condition: Buffer | None  # of one of the windows

"""Writes the text of one LLVM function: vectors, loops, loads and stores."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.ir import BOOL, INDEX, DType, is_half

_BYTE = np.dtype(np.uint8)


def element_type(dtype: DType) -> str:
    if dtype.kind == "f" and not is_half(dtype):
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _type(dtype: DType, lanes: int) -> str:
    return f"<{lanes} x {element_type(dtype)}>" if lanes else element_type(dtype)


def _in_memory(dtype: DType) -> DType:
    return _BYTE if dtype.kind == "b" else dtype


def _number(value: Any, dtype: DType) -> str:
    if is_half(dtype):
        return str(np.array(value, dtype).view(np.uint16))
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return str(bool(value)).lower() if dtype.kind == "b" else str(int(value))


class Vector:
    """An SSA value. Python's operators on it write the instructions that NumPy's would mean.

    With 0 `lanes` it is a scalar, such as a loop's index.
    """

    __slots__ = ("dtype", "lanes", "name", "writer")

    def __init__(self, writer: Writer, name: str, dtype: DType, lanes: int) -> None:
        self.writer, self.name, self.dtype, self.lanes = writer, name, dtype, lanes

    @property
    def type(self) -> str:
        return _type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        element = element_type(self.dtype)
        element = {"float": "f32", "double": "f64"}.get(element, element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, value: Any) -> Vector:
        """`value` itself if it is a Vector, else a constant of this type."""
        return value if type(value) is Vector else self.writer.splat(value, self.dtype, self.lanes)

    def result(self, instruction: str, dtype: DType | None = None, lanes: int = 0) -> Vector:
        name = self.writer.value(instruction)
        return Vector(
            self.writer, name, self.dtype if dtype is None else dtype, lanes or self.lanes
        )

    def binary(self, opcode: str, other: Any) -> Vector:
        return self.result(f"{opcode} {self}, {self.like(other).name}")

    def _arithmetic(self, opcode: str, other: Any) -> Vector:
        return self.binary("f" * (self.dtype.kind == "f") + opcode, other)

    def compare(self, relation: str, other: Any) -> Vector:
        if self.dtype.kind == "f":
            opcode = "fcmp " + ("une" if relation == "ne" else "o" + relation)
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.dtype.kind == "i" else "u"
            opcode = f"icmp {sign}{relation}"
        return self.result(f"{opcode} {self}, {self.like(other).name}", BOOL)

    def __add__(self, other: Any) -> Vector:
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> Vector:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self.binary("fdiv", other)

    def __neg__(self) -> Vector:
        return self.result(f"fneg {self}") if self.dtype.kind == "f" else self.like(0) - self

    def __and__(self, other: Any) -> Vector:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Vector:
        return self.binary("or", other)

    def __xor__(self, other: Any) -> Vector:
        return self.binary("xor", other)

    def __invert__(self) -> Vector:
        return self ^ -1

    def __lshift__(self, other: Any) -> Vector:
        return self.binary("shl", other)

    def __rshift__(self, other: Any) -> Vector:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def __lt__(self, other: Any) -> Vector:
        return self.compare("lt", other)

    def __gt__(self, other: Any) -> Vector:
        return self.compare("gt", other)

    def equals(self, other: Any) -> Vector:
        return self.compare("eq", other)

    def is_nan(self) -> Vector:
        return self.compare("ne", self)

    def select(self, chosen: Any, otherwise: Any) -> Vector:
        model: Vector = chosen if type(chosen) is Vector else otherwise
        return model.result(f"select {self}, {model.like(chosen)}, {model.like(otherwise)}")

    def intrinsic(self, name: str, *others: Any) -> Vector:
        operands = [str(self), *(str(self.like(other)) for other in others)]
        call = self.writer.call(self.type, f"llvm.{name}.{self.suffix}", operands)
        return self.result(call)

    def multiply_add(self, factor: Any, term: Any) -> Vector:
        return self.intrinsic("fmuladd", factor, term)

    def converted(self, opcode: str, dtype: DType) -> Vector:
        return self.result(f"{opcode} {self} to {_type(dtype, self.lanes)}", dtype)

    def shuffled(self, order: Sequence[int], other: Vector | None = None) -> Vector:
        mask = f"<{len(order)} x i32> <{', '.join([f'i32 {i}' for i in order])}>"
        return self.result(f"shufflevector {self}, {other or self}, {mask}", lanes=len(order))

    def spread(self, lanes: int) -> Vector:
        """A vector with this scalar in all lanes."""
        return self.writer.from_lanes([str(self)], self.dtype, 1).shuffled([0] * lanes)

    def lane(self, index: int) -> str:
        """One element, as a typed operand."""
        name = self.writer.value(f"extractelement {self}, i32 {index}")
        return f"{element_type(self.dtype)} {name}"

    def scalar(self) -> Vector:
        """The first element."""
        return Vector(self.writer, self.lane(0).split()[1], self.dtype, 0)

    def any(self) -> Vector:
        """A scalar: whether any lane is true."""
        bits = self.writer.value(f"bitcast {self} to i{self.lanes}")
        return Vector(self.writer, self.writer.value(f"icmp ne i{self.lanes} {bits}, 0"), BOOL, 0)


class Code(NamedTuple):
    """`void kernel(ptr arguments, i64 count)`, less its name."""

    body: str
    declarations: frozenset[str]
    #: The first loop's trip count is an argument, so that more kernels have the same text.
    trips: int


class Writer:
    def __init__(self, pointers: int) -> None:
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self.block, self.trips, self.depth = "entry", 0, 0
        self._names = itertools.count()
        slots = [self.value(f"getelementptr ptr, ptr %arguments, i64 {i}") for i in range(pointers)]
        self.pointers = [self.value(f"load ptr, ptr {slot}") for slot in slots]

    def finish(self) -> Code:
        return Code("\n".join([*self.lines, "ret void"]), frozenset(self.declarations), self.trips)

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._names)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, function: str, operands: Sequence[str]) -> str:
        """The text of a call, for operands that are each a type and a value."""
        types = [x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in operands]
        self.declarations.add(f"declare {result} @{function}({', '.join(types)})")
        return f"call {result} @{function}({', '.join(operands)})"

    def splat(self, value: Any, dtype: DType, lanes: int) -> Vector:
        number = _number(value, dtype)
        name = f"splat ({element_type(dtype)} {number})" if lanes else number
        return Vector(self, name, dtype, lanes)

    def index(self, value: Vector | int) -> Vector:
        """`value` as a scalar integer."""
        return value if isinstance(value, Vector) else self.splat(value, INDEX, 0)

    def vector(self, values: Sequence[Any], dtype: DType) -> Vector:
        items = [f"{element_type(dtype)} {_number(value, dtype)}" for value in values]
        return Vector(self, f"<{', '.join(items)}>", dtype, len(values))

    def first_lanes(self, count: int, lanes: int) -> Vector:
        return self.vector([lane < count for lane in range(lanes)], BOOL)

    def from_lanes(self, elements: Sequence[str], dtype: DType, lanes: int) -> Vector:
        vector = self.splat(0, dtype, lanes)
        for index, element in enumerate(elements):
            vector = vector.result(f"insertelement {vector}, {element}, i32 {index}")
        return vector

    # Control flow

    def _start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block

    def loop(
        self,
        count: int,
        body: Callable[[str | None, list[Vector]], Sequence[Vector] | None],
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """Run `body(index, carried)`, which returns the next `carried`. A lone index is None."""
        if count <= 1:
            return list((body(None, list(carried)) or ()) if count else carried)
        limit = str(count)
        if not self.trips and not self.depth:
            self.trips, limit = count, "%count"
        before, head = self.block, f"loop{next(self._names)}"
        self.lines.append(f"br label %{head}")
        self._start(head)
        first_phi = len(self.lines)
        index = self.value(f"phi i64 [0, %{before}]")
        current = [x.result(f"phi {x.type} [{x.name}, %{before}]") for x in carried]
        self.depth += 1
        following = list(body(index, current) or ())
        self.depth -= 1
        step = self.value(f"add nuw nsw i64 {index}, 1")
        for line, name in enumerate([step, *(x.name for x in following)], first_phi):
            self.lines[line] += f", [{name}, %{self.block}]"
        done = self.value(f"icmp eq i64 {step}, {limit}")
        self.lines.append(f"br i1 {done}, label %{head}.end, label %{head}")
        self._start(f"{head}.end")
        return following

    def repeat(
        self,
        goes_on: Callable[..., Vector],
        body: Callable[..., Sequence[Vector]],
        carried: Sequence[Vector],
    ) -> list[Vector]:
        """`while goes_on(*carried): carried = body(*carried)`."""
        before, head = self.block, f"while{next(self._names)}"
        self.lines.append(f"br label %{head}")
        self._start(head)
        first_phi = len(self.lines)
        current = [x.result(f"phi {x.type} [{x.name}, %{before}]") for x in carried]
        self.lines.append(f"br {goes_on(*current)}, label %{head}.body, label %{head}.end")
        self._start(f"{head}.body")
        for line, following in enumerate(body(*current), first_phi):
            self.lines[line] += f", [{following.name}, %{self.block}]"
        self.lines.append(f"br label %{head}")
        self._start(f"{head}.end")
        return current

    def span(
        self,
        bounds: tuple[Vector | int, Vector | int, Vector | int],
        body: Callable[..., Sequence[Vector] | None],
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """`carried = body(index, *carried)` over a range that may be known only at run time."""
        start, stop, step = bounds
        if isinstance(start, int) and isinstance(stop, int) and start >= stop:
            return list(carried)

        def advance(index: Vector, *carried: Vector) -> list[Vector]:
            following = body(index, *carried) or ()
            return [index.binary("add nsw", step), *following]

        first = [self.index(start), *carried]
        return self.repeat(lambda index, *_: index < stop, advance, first)[1:]

    def when(self, condition: Vector, body: Callable[[], object]) -> None:
        """Run `body` if the scalar `condition` holds."""
        block = f"when{next(self._names)}"
        self.lines.append(f"br {condition}, label %{block}, label %{block}.end")
        self._start(block)
        body()
        self.lines.append(f"br label %{block}.end")
        self._start(f"{block}.end")

    def rarely(
        self, condition: Vector, body: Callable[[], Vector | None], usual: Vector | None = None
    ) -> Any:
        """Run `body` if `condition`; gives what it returns, or else `usual`."""
        before, rare = self.block, f"rare{next(self._names)}"
        weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
        self.lines.append(f"br {condition}, label %{rare}, label %{rare}.end, {weights}")
        self._start(rare)
        value, last = body(), self.block
        self.lines.append(f"br label %{rare}.end")
        self._start(f"{rare}.end")
        if usual is None or value is None:
            return None
        return usual.result(f"phi {usual.type} [{usual.name}, %{before}], [{value.name}, %{last}]")

    def raise_alarm(self, failed: Vector, alarm: str) -> None:
        self.rarely(failed.any(), lambda: self.lines.append(f"store i8 1, ptr {alarm}"))

    # Memory

    def moved(self, pointer: str, dtype: DType, stride: int, index: str | None = "1") -> str:
        """`pointer + index * stride`, in elements."""
        if not stride or index is None:
            return pointer
        offset = str(stride) if index == "1" else self.value(f"mul nsw i64 {index}, {stride}")
        return self.value(
            f"getelementptr {element_type(_in_memory(dtype))}, ptr {pointer}, i64 {offset}"
        )

    def load_scalar(self, pointer: str, dtype: DType) -> Vector:
        return Vector(
            self, self.value(f"load {element_type(dtype)}, ptr {pointer}, align 1"), dtype, 0
        )

    def store_scalar(self, value: Vector, pointer: str) -> None:
        self.lines.append(f"store {value}, ptr {pointer}, align 1")

    def load(
        self, pointer: str, dtype: DType, lanes: int, count: int = 0, stride: int = 1
    ) -> Vector:
        """`count` elements, by default all `lanes`. Memory beyond them is never touched."""
        count, stored = count or lanes, _in_memory(dtype)
        zeros, element = self.splat(0, stored, lanes), element_type(stored)
        if stride == 0 or count == 1:
            one = zeros.result(f"load <1 x {element}>, ptr {pointer}, align 1", lanes=1)
            vector = one.shuffled([0] * lanes)
        elif stride == 1 and count == lanes:
            vector = zeros.result(f"load {zeros.type}, ptr {pointer}, align 1")
        elif stride == 1:
            operands = [f"ptr {pointer}", "i32 1", str(self.first_lanes(count, lanes)), str(zeros)]
            vector = zeros.result(
                self.call(zeros.type, f"llvm.masked.load.{zeros.suffix}.p0", operands)
            )
        elif -1 <= stride <= 2:
            return self._load_picking(pointer, dtype, lanes, count, stride)
        else:
            return self.load_each(
                [self.moved(pointer, dtype, i * stride) for i in range(count)], dtype, lanes
            )
        return vector.compare("ne", 0) if dtype.kind == "b" else vector

    def _load_picking(
        self, pointer: str, dtype: DType, lanes: int, count: int, stride: int
    ) -> Vector:
        """Load all that lies between the wanted elements, and pick them out."""
        low = min(0, (count - 1) * stride)
        span = (count - 1) * abs(stride) + 1
        whole = self.load(self.moved(pointer, dtype, low), dtype, lanes * abs(stride), span)
        return whole.shuffled([min(lane, count - 1) * stride - low for lane in range(lanes)])

    def load_each(self, pointers: Sequence[str], dtype: DType, lanes: int) -> Vector:
        element = element_type(_in_memory(dtype))
        values = [f"{element} {self.value(f'load {element}, ptr {p}, align 1')}" for p in pointers]
        vector = self.from_lanes(values, _in_memory(dtype), lanes)
        return vector.compare("ne", 0) if dtype.kind == "b" else vector

    def store(self, vector: Vector, pointer: str, count: int = 0, stride: int = 1) -> None:
        count = count or vector.lanes
        if vector.dtype.kind == "b":
            vector = vector.converted("zext", _BYTE)
        if stride != 1 or count == 1:
            for lane in range(count):
                place = self.moved(pointer, vector.dtype, lane * stride)
                self.lines.append(f"store {vector.lane(lane)}, ptr {place}, align 1")
        elif count & (count - 1) == 0:
            part = vector if count == vector.lanes else vector.shuffled(range(count))
            self.lines.append(f"store {part}, ptr {pointer}, align 1")
        else:
            operands = [
                str(vector),
                f"ptr {pointer}",
                "i32 1",
                str(self.first_lanes(count, vector.lanes)),
            ]
            self.lines.append(self.call("void", f"llvm.masked.store.{vector.suffix}.p0", operands))

    def prefetch(self, pointer: str, level: int = 1) -> None:
        """A hint, which never faults, wherever it points."""
        operands = [f"ptr {pointer}", "i32 0", f"i32 {4 - level}", "i32 1"]
        self.lines.append(self.call("void", "llvm.prefetch.p0", operands))

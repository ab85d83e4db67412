"""Code for a `Loop`: the kept axes outside, the reduced ones inside, vectors along the last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tinygrad_ko.compiler.cpu.elementwise import EMITTERS, cast, cycles_of, identity_of
from tinygrad_ko.compiler.cpu.writer import Code, Vector, Writer
from tinygrad_ko.compiler.kernels import Instruction, Loop
from tinygrad_ko.compiler.target import Target

#: `inner(pointers, lanes in use, carried values)` writes what is inside a loop.
Inner = Callable[[list[str], int, list[Vector]], Sequence[Vector] | None]
#: From so many elements on, a loop repays more code.
_LONG = 1 << 14


def emit_loop(loop: Loop, target: Target) -> Code:
    return _LoopEmitter(loop, target).emit()


def next_power_of_two(n: int) -> int:
    """The smallest that is at least `n`."""
    return 1 << (n - 1).bit_length()


class LoopNest:
    """Walks the pointers of a `Loop` through some of its axes."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.writer = loop, Writer(len(loop.strides))
        self.dtypes = {step.pointer: step.dtype for step in loop.body if step.pointer is not None}
        #: The axes that advance by a whole vector at a time, with the number of lanes.
        self.blocked: dict[int, int] = {}

    def moved(self, pointers: list[str], axis: int, by: int, index: str | None = "1") -> list[str]:
        return [
            self.writer.moved(pointer, self.dtypes[i], self.loop.strides[i][axis] * by, index)
            for i, pointer in enumerate(pointers)
        ]

    def nest(
        self,
        axes: Sequence[int],
        pointers: list[str],
        count: int,
        carried: list[Vector],
        inner: Inner,
    ) -> list[Vector]:
        if not axes:
            return list(inner(pointers, count, carried) or ())
        axis, lanes = axes[0], self.blocked.get(axes[0], 1)
        whole, left_over = divmod(self.loop.shape[axis], lanes)

        if self.loop.overlaps and whole and left_over:

            def overlapping(index: str | None, _: list[Vector]) -> None:
                start = self.writer.value(f"mul nsw i64 {index}, {lanes}")
                last = f"i64 {self.loop.shape[axis] - lanes}"
                start = self.writer.value(
                    self.writer.call("i64", "llvm.smin.i64", [f"i64 {start}", last])
                )
                self.nest(axes[1:], self.moved(pointers, axis, 1, start), lanes, [], inner)

            return self.writer.loop(whole + 1, overlapping)

        def step(index: str | None, carried: list[Vector]) -> list[Vector]:
            used = lanes if axis in self.blocked else count
            return self.nest(
                axes[1:], self.moved(pointers, axis, lanes, index), used, carried, inner
            )

        carried = self.writer.loop(whole, step, carried)
        if left_over:
            carried = self.nest(
                axes[1:], self.moved(pointers, axis, whole * lanes), left_over, carried, inner
            )
        return carried


class _LoopEmitter(LoopNest):
    def __init__(self, loop: Loop, target: Target) -> None:
        super().__init__(loop)
        self.last, self.root = len(loop.shape) - 1, loop.body[-1]
        floats = [max(step.dtype.itemsize, 4) for step in loop.body if step.dtype.kind == "f"]
        self.lanes = min(target.lanes(min(floats, default=4)), next_power_of_two(loop.shape[-1]))
        if loop.carried and self.last not in loop.carried and len(loop.body) <= 4:
            # Going down the columns, a strip of several cache lines suits the prefetchers.
            self.lanes *= 4 if loop.shape[-1] >= 8 * self.lanes else 1
        # Cheaper ops are single instructions; dearer ones are too much code to repeat.
        has_series = 8 < max(cycles_of(step.op, self.lanes) for step in loop.body) < 30
        if has_series and not loop.carried and math.prod(loop.shape) >= _LONG:
            # A series is a chain of steps that wait for each other, so several run side by side.
            self.lanes *= math.gcd(target.registers // 8, max(loop.shape[-1] // self.lanes, 1))
        self.uniform = self._uniform_steps()
        collides = self.root.op == "scatter" and not (
            self.root.inputs[0] in self.uniform and loop.strides[-1][-1]
        )
        if collides or (self.root.op == "scan" and self.last in loop.carried):
            self.lanes = 1
        self.blocked[self.last] = self.lanes
        self.hoisted = {
            index: self.writer.load(
                self.writer.pointers[step.pointer], step.dtype, self.lanes, stride=0
            )
            for index, step in enumerate(loop.body)
            if step.op == "load"
            and step.pointer is not None
            and not any(loop.strides[step.pointer])
        }

    def _uniform_steps(self) -> set[int]:
        """The steps whose value is the same in all lanes."""
        uniform: set[int] = set()
        for index, step in enumerate(self.loop.body):
            moves = step.pointer is not None and self.loop.strides[step.pointer][-1]
            if not moves and uniform.issuperset(step.inputs):
                uniform.add(index)
        return uniform

    def emit(self) -> Code:
        kept = [axis for axis in range(len(self.loop.shape)) if axis not in self.loop.carried]
        self.nest(
            kept, self.writer.pointers, 1, [], self._combine if self.loop.carried else self._body
        )
        return self.writer.finish()

    def _combine(self, pointers: list[str], count: int, _: list[Vector]) -> None:
        root = self.root
        start = self.writer.splat(identity_of(root.detail, root.dtype), root.dtype, self.lanes)
        (total,) = self.nest(self.loop.carried, pointers, count, [start], self._body)
        if root.op == "scan":
            return
        if self.last in self.loop.carried:
            while total.lanes > 1:
                half = total.lanes // 2
                total = EMITTERS[root.detail](
                    total.shuffled(range(half)), total.shuffled(range(half, 2 * half))
                )
            count = 1
        self._store(total, root, pointers, count)

    def _store(self, value: Vector, step: Instruction, pointers: list[str], count: int) -> None:
        assert step.pointer is not None
        place = self.writer.moved(pointers[step.pointer], step.dtype, step.offset)
        self.writer.store(value, place, count, self.loop.strides[step.pointer][-1])

    def _body(self, pointers: list[str], count: int, carried: list[Vector]) -> list[Vector]:
        values: dict[int, Vector] = dict(self.hoisted)
        for index, step in enumerate(self.loop.body):
            inputs = [values[i] for i in step.inputs]
            if index in values:
                continue
            if step.op == "literal":
                values[index] = self.writer.splat(
                    np.frombuffer(step.detail, step.dtype)[0], step.dtype, self.lanes
                )
            elif step.op == "cast":
                values[index] = cast(inputs[0], step.dtype)
            elif step.pointer is None:
                values[index] = EMITTERS[step.op](*inputs)
            elif step.op in ("load", "take"):
                values[index] = self._load(step, pointers[step.pointer], inputs, count)
            else:
                carried = self._finish(step, pointers, inputs, count, carried)
        return carried

    def _load(self, step: Instruction, pointer: str, offsets: list[Vector], count: int) -> Vector:
        assert step.pointer is not None
        writer, stride = self.writer, self.loop.strides[step.pointer][-1]
        if offsets and step.inputs[0] not in self.uniform:
            places = [self._indexed(pointer, step, offsets[0], lane) for lane in range(count)]
            places = [
                writer.moved(place, step.dtype, lane * stride) for lane, place in enumerate(places)
            ]
            return writer.load_each(places, step.dtype, self.lanes)
        if offsets:
            pointer = self._indexed(pointer, step, offsets[0], 0)
        pointer = writer.moved(pointer, step.dtype, step.offset)
        return writer.load(pointer, step.dtype, self.lanes, count, stride)

    def _indexed(self, pointer: str, step: Instruction, offsets: Vector, lane: int) -> str:
        return self.writer.moved(pointer, step.dtype, 1, offsets.lane(lane).split()[1])

    def _finish(
        self,
        step: Instruction,
        pointers: list[str],
        inputs: list[Vector],
        count: int,
        carried: list[Vector],
    ) -> list[Vector]:
        assert step.pointer is not None
        writer, value, pointer = self.writer, inputs[-1], pointers[step.pointer]
        in_use = writer.first_lanes(count, self.lanes)
        if step.op == "check":
            writer.raise_alarm(~value & in_use, pointer)
        elif step.op == "scatter":
            place = self._indexed(pointer, step, inputs[0], 0)
            stride = self.loop.strides[step.pointer][-1]

            def combine() -> None:
                before = writer.load(place, step.dtype, self.lanes, count, stride)
                writer.store(EMITTERS[step.detail](before, value), place, count, stride)

            if len(inputs) == 3:  # between the offsets and the values, the rows to take part
                writer.when(inputs[1].scalar(), combine)
            else:
                combine()
        elif step.op != "store":
            if count < self.lanes and self.last in self.loop.carried:
                value = in_use.select(value, identity_of(step.detail, step.dtype))
            value = EMITTERS[step.detail](carried[0], value)
            carried = [value]
        if step.op in ("store", "scan"):
            self._store(value, step, pointers, count)
        return carried

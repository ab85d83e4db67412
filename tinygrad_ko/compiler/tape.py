"""A traced function: a straight list of ops, free of Python and of values."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.graph import Array, Op, Shape, Value
from tinygrad_ko.modes import using
from tinygrad_ko.recording import needs_grad
from tinygrad_ko.tensor import as_tensor


class Slot(NamedTuple):
    """Stands for one array. Slots are numbered in order of appearance."""

    number: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Entry(NamedTuple):
    """`result = op(*operands, **params)`, where an operand is a slot or a Python number."""

    op: Op
    operands: tuple[Slot | float, ...]
    params: dict[str, Any]
    result: Slot
    tracked: tuple[bool, ...]  # which operands the op was recorded for differentiation in
    call: int  # the position in `Tape.calls` of the op whose body this one is part of

    @property
    def opaque(self) -> bool:
        return is_opaque(self.op)


def is_opaque(op: Op) -> bool:
    """Whether the kernel is someone else's code, which may do anything, so must run each time."""
    return op not in _engine_ops()


@functools.cache
def _engine_ops() -> set[Op]:
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("tinygrad_ko.ops.")]
    return {value for module in modules for value in vars(module).values() if type(value) is Op}


@dataclass
class Tape:
    """`calls` are the ops as the program called them; `primitives` has the composites inlined."""

    calls: list[Entry]
    primitives: list[Entry]
    inputs: list[Slot]
    constants: dict[Slot, Array]
    aliases: dict[Slot, Slot]
    outputs: list[Slot]
    #: The inputs that are Tensors kept from call to call, such as weights.
    state: list[Slot]
    #: The positions of the calls that only do arithmetic on what the program takes for numbers.
    number_calls: set[int]

    def replay(self, inputs: Sequence[Value], output: Slot) -> Value:
        """Compute `output` eagerly, recording what the traced function recorded."""
        values: dict[Slot, Value] = dict(zip(self.inputs, inputs, strict=True))
        values.update((slot, as_tensor(array)) for slot, array in self.constants.items())
        for entry in self.needed_for([output], self.calls):
            operands: list[Value] = [
                values[self.resolve(x)] if type(x) is Slot else x for x in entry.operands
            ]
            pairs = zip(operands, entry.tracked, strict=True)
            operands = [x.detach() if needs_grad(x) and not tracked else x for x, tracked in pairs]
            with using(records=any(entry.tracked)):
                values[entry.result] = entry.op(*operands, **entry.params)
        return values[self.resolve(output)]

    def resolve(self, slot: Any) -> Any:
        """The slot that holds the value of `slot`. A number is left as it is."""
        while slot in self.aliases:
            slot = self.aliases[slot]
        return slot

    def needed_for(self, slots: Sequence[Slot], entries: Sequence[Entry]) -> list[Entry]:
        """Those of `entries` that `slots` depend on."""
        needed, kept = set(map(self.resolve, slots)), []
        for entry in reversed(entries):
            if entry.result in needed:
                kept.append(entry)
                needed.update(self.resolve(x) for x in entry.operands if type(x) is Slot)
        return kept[::-1]

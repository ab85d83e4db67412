"""Noting the ops that a function runs, so that `vmap` and `checkpoint` can run them again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.modes import Observer, current_mode
from tinygrad_ko.core.node import Node, new_leaf, next_serial
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, needs_grad, wrap
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops.define import composite
from tinygrad_ko.ops.elementwise import passes, stop_gradient, where
from tinygrad_ko.ops.shapes import cut, reshaped


@composite(None, passes, family=Family.ELEMENTWISE, name="data")
def _with_data(data: Value, x: Value) -> Value:
    """What `x.data = data` leaves: new numbers in the old place in the graph."""
    return where(True, data, x)


class Step(NamedTuple):
    """`values[result] = op(*values[operands], **params)`, where the values are numbered slots."""

    result: int
    op: Op
    operands: tuple[int, ...]
    params: dict[str, Any]
    node: Node | None = None  # the name, hooks and origin to record it with; None if unrecorded


class Program(NamedTuple):
    """The steps that some outputs need, each with the slots that it is the last to use."""

    inputs: list[int]
    steps: list[tuple[Step, list[int]]]
    outputs: list[int]

    def run(
        self, inputs: Sequence[Value], call: Callable[[Step, list[Value]], Value] | None = None
    ) -> list[Value]:
        """The outputs. `call(step, operands)` runs each step in place of its op."""
        values = dict(zip(self.inputs, inputs, strict=True))
        mode = current_mode.get()
        unrecorded = mode.replace(records=False)
        try:
            for step, last_uses in self.steps:
                current_mode.set(unrecorded if step.node is None else mode)
                operands = [values[slot] for slot in step.operands]
                result = call(step, operands) if call else step.op(*operands, **step.params)
                if step.node is not None and needs_grad(result):
                    result._node.describe_as(step.node)
                values[step.result] = result
                for slot in last_uses:
                    del values[slot]
        finally:
            current_mode.set(mode)
        return [values[slot] for slot in self.outputs]


class Tape(Observer):
    """Notes ops as steps. A Tensor's array says which numbers it has, its node which gradient."""

    def __init__(self) -> None:
        self.steps: dict[int, Step] = {}
        self.sources: dict[int, Value] = {}  # what no step made, as it was when first used
        self._slots = itertools.count()
        self._since = next_serial()
        self._arrays: dict[int, tuple[int, Node | None, Array]] = {}  # held, so ids stay unique
        self._nodes: dict[Node | None, int] = {}
        self._captured: dict[tuple[int, Node | None], int] = {}

    def follows(self, operands: Sequence[Value]) -> bool:
        """Whether an op on `operands` is noted."""
        return True

    def apply(self, op: Op, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        result = super().apply(op, operands, params)
        self._note(op, operands, params, result)
        return result

    def attached(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], result: Tensor
    ) -> None:
        super().attached(op, operands, params, result)
        self._note(op, operands, params, result)

    def _note(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], result: Tensor
    ) -> None:
        if self.follows(operands):
            slots = tuple(map(self.slot_of, operands))
            self.mark(result, self.add(op, slots, params, _tracked_node(result)))

    def add(
        self, op: Op, operands: tuple[int, ...], params: dict[str, Any], node: Node | None
    ) -> int:
        """Append a step, and give the slot of its result."""
        slot = next(self._slots)
        self.steps[slot] = Step(slot, op, operands, params, node)
        return slot

    def add_source(self, value: Value) -> int:
        """A slot that starts out with `value`."""
        slot = next(self._slots)
        self.sources[slot] = value
        return slot

    def mark(self, tensor: Tensor, slot: int) -> None:
        """From now on, `tensor` stands for the value in `slot`."""
        node = _tracked_node(tensor)
        self._arrays[id(tensor._array)] = slot, node, tensor._array
        if node is not None:
            self._nodes[node] = slot

    def knows(self, value: Value) -> bool:
        """Whether `value` has been marked."""
        return isinstance(value, Tensor) and (
            id(value._array) in self._arrays or value._node in self._nodes
        )

    def slot_of(self, value: Value) -> int:
        """The slot that holds `value`, with its numbers and its place in the graph."""
        if not isinstance(value, Tensor):
            return self.add_source(wrap(value.copy("K")) if type(value) is np.ndarray else value)
        array, node = value._array, _tracked_node(value)
        if id(array) in self._arrays:
            slot, marked, _ = self._arrays[id(array)]
            if node is not None and node.op is None and node.serial >= self._since:
                node = None  # the leaf of an inner transform, to which no later gradient flows
            if node is marked:
                return slot
            if node is None:
                return self.add(stop_gradient, (slot,), {}, None)
        elif node in self._nodes:
            slot = self._capture(array, None)
        else:
            return self._capture(array, node)
        place = self._nodes[node] if node in self._nodes else self._capture(array, node)
        return self.add(_with_data, (slot, place), {}, new_leaf())

    def _capture(self, array: Array, node: Node | None) -> int:
        key = id(array), node
        if key not in self._captured:
            self._captured[key] = self.add_source(wrap(array, node))
        return self._captured[key]

    def program(self, outputs: list[int]) -> Program:
        """What it takes to compute `outputs` from `sources`. It holds no array."""
        live, differentiated = set(outputs), set(outputs)
        steps = []
        for step in reversed(self.steps.values()):
            if step.result not in live:
                continue
            label = None
            if step.node is not None and step.result in differentiated:
                differentiated.update(step.operands)
                label = new_leaf()
                label.describe_as(step.node)
            steps.append((Step(*step[:4], label), list(set(step.operands) - live)))
            live.update(step.operands)
        return Program([slot for slot in self.sources if slot in live], steps[::-1], outputs)


def _tracked_node(tensor: Tensor) -> Node | None:
    return tensor._node if tensor.requires_grad else None


def unpack(packed: Value, shapes: Sequence[Shape]) -> list[Value]:
    """Undo `concatenate(parts, axis=None)`, by which an op gives several results as one."""
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [reshaped(cut(packed, 0, *ends), shape=s) for ends, s in zip(edges, shapes, strict=True)]

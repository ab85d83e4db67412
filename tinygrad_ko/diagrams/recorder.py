"""Turning ops into steps, from a recorded graph or while a function runs."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_ko.core.node import Node, Released, ancestors
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import Scope, current_scope, user_frame
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.diagrams.steps import LEAF, Kind, Step
from tinygrad_ko.ops.random import _state as random_state

_PLUMBING = (".op", ".dispatch", ".modes", ".origin", ".recorder")


class Recorder(Observer):
    """Collects steps. It keeps their arrays alive, so that an array's identity names a value."""

    def __init__(self) -> None:
        self.ops: list[Step] = []
        self.by_node: dict[Node, Step] = {}
        self.by_array: dict[int, Step] = {}
        self.effects: list[tuple[Tensor, bool, Step]] = []  # target, whether its `.grad`, value
        self.frames: dict[FrameType, None] = {}  # the user's, for the names of their variables
        self.backward = False
        self._call: tuple[FrameType | None, Scope | None] = None, None

    def find(self, value: Any) -> Step | None:
        """The step that holds a Tensor's or an array's present value."""
        if not isinstance(value, Tensor):
            return self.by_array.get(id(value))
        step = None if value._node is None else self.by_node.get(value._node)
        return step or self.by_array.get(id(value._array))

    def step_for(self, value: Any) -> Step:
        """Like `find`, but a value from outside becomes a new leaf."""
        if value is random_state:  # anew for each draw, or a wire would join all dropout layers
            return Step(Kind.CONSTANT, value._array)
        step = self.find(value)
        if step is None:
            tensor = isinstance(value, Tensor)
            step = self._leaf(value._array, value._node) if tensor else self._leaf(value, None)
        return step

    def _leaf(self, array: Any, node: Node | None) -> Step:
        kind = Kind.PARAMETER if node is not None and node.requires_grad else Kind.CONSTANT
        if node is not None and node.op is not None:
            kind = Kind.INPUT  # computed before the function was called
        return self._register(
            Step(kind, array, node, name=None if node is None else node.name), node
        )

    def _register(self, step: Step, node: Node | None) -> Step:
        self.by_array[id(step.value)] = step
        if node is not None:
            self.by_node[node] = step
        if step.index != LEAF:
            self.ops.append(step)
        return step

    def read_graph(self, outputs: Iterable[Node]) -> None:
        """Add the ops that were recorded on the way to `outputs`."""
        for node in ancestors(outputs):
            if node.op is None:
                continue
            inputs = []
            for parent, arg in zip(node.inputs, node.args, strict=True):
                if parent is not None:
                    inputs.append(self.by_node.get(parent) or self._leaf(arg, parent))
                elif isinstance(arg, np.ndarray | Released):
                    inputs.append(self.step_for(arg))
            self._register(
                Step(Kind.OP, node.value, node, len(self.ops), inputs, node.name, node.scope), node
            )

    def recorded(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], results: list[Tensor]
    ) -> None:
        for result in results:
            self._add(op, operands, params, result)

    def _add(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], result: Tensor
    ) -> None:
        inputs = [self.step_for(x) for x in operands if isinstance(x, Tensor | np.ndarray)]
        node = result._node
        frame = user_frame(sys._getframe(1))
        self.frames[frame] = None
        if node is None:  # nothing to differentiate, but it is drawn all the same
            args = [x._array if isinstance(x, Tensor) else x for x in operands]
            node = Node(
                op, [], args, params, None, current_scope.get(), frame.f_code, frame.f_lasti
            )
        step = Step(Kind.OP, result._array, node, len(self.ops), inputs, backward=self.backward)
        step.scope = self._scope(sys._getframe(1), frame)
        self._register(step, result._node)

    def _scope(self, frame: FrameType, user: FrameType) -> Scope | None:
        """One scope for all the ops of a call such as `tk.std(x)`, so that it can be one box."""
        call = None
        while frame is not user and frame.f_back and frame.f_code.co_name != "forward":
            if frame.f_back.f_globals.get("__name__", "").endswith(".diagrams.capture"):
                break  # the function that is being drawn stays open
            module, name = frame.f_globals["__name__"], frame.f_code.co_qualname
            if name[0].isalpha() and "." not in name and not module.endswith(_PLUMBING):
                call = frame
            frame = frame.f_back
        if call is not self._call[0]:
            self._call = call, call and Scope(call.f_code.co_name, current_scope.get())
        return self._call[1] or current_scope.get()

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self.step_for(tensor)  # so that it can be named
        self.effects.append((tensor, False, self.step_for(value)))

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if grad is not None:
            self.step_for(tensor).grad = grad._array
            self.effects.append((tensor, True, self.step_for(grad)))

    def pulled(self, node: Node, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
        if node in self.by_node:
            self.by_node[node].grad = grad._array

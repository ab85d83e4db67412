"""The tracer for diagrams: it also keeps each variable's value, node, name and gradient."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_ko.core.node import Node, Released, ResultNode, ancestors
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import Origin, Scope, call_in_scope, current_scope, user_frame
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Params, Value
from tinygrad_ko.diagrams.steps import Call
from tinygrad_ko.ops.random import _state as random_state
from tinygrad_ko.program.ir import Equation, Var
from tinygrad_ko.program.trace import Tracer


class Recorder(Tracer):
    """Its Program comes from a running function, or from the graph behind Tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Var, Any] = {}  # an array, or `Released`
        self.nodes: dict[Var, Node] = {}
        self.grads: dict[Var, Any] = {}
        self.names: dict[Var, str] = {}
        self.data: set[Var] = set()  # inputs that are neither parameters nor constants
        self.random_states: set[Var] = set()
        self.from_rules: set[Var] = set()  # computed by gradient rules
        self.blamed: Node | None = None
        self.effects: list[tuple[Tensor, bool, Var]] = []  # target, whether its `.grad`, value
        self.frames: dict[FrameType, None] = {}  # the user's, for the names of their variables
        self._calls: dict[FrameType, Call] = {}
        self._caller: FrameType | None = None
        self._rule_starts: list[int] = []

    def call(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Call the function that is being drawn. It stays open even if it is a library's."""
        self._caller = sys._getframe()
        return function(*args)

    def name_of(self, var: Var | None) -> str | None:
        """What the user calls a variable."""
        node = None if var is None else self.nodes.get(var)
        return None if var is None else self.names.get(var) or (node.name if node else None)

    def bind(self, tensor: Tensor, var: Var) -> Var:
        self.values[var] = tensor._array
        if tensor._node is not None:
            self.nodes[var] = tensor._node
        return super().bind(tensor, var)

    def find(self, tensor: Tensor) -> Var | None:
        """A wire follows the graph, also where two Tensors share their numbers."""
        known = None if tensor._node is None else self._by_node.get(tensor._node)
        return known or super().find(tensor)

    def operand(self, value: Value, differentiable: bool) -> Var | float:
        """An ndarray is an input like a Tensor, so that it is one box, under its own name."""
        if not isinstance(value, Tensor | np.ndarray):
            return value  # type: ignore[no-any-return]
        var = self.var_of(value if isinstance(value, Tensor) else wrap(value))
        if value is random_state:
            self.random_states.add(var)
        return var

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        equation = self.equation_for(op, operands, params, results)
        assert equation.origin is not None
        user = user_frame(frame := sys._getframe())
        self.frames[user] = None
        if (scope := self._innermost_call(frame, user)) is not None:
            equation = equation._replace(origin=equation.origin._replace(scope=scope))
        self.append(equation)

    def _innermost_call(self, frame: FrameType, user: FrameType) -> Scope | None:
        """Each public library function that is running gets a scope, so that it can be one box."""
        public = []
        while frame is not user and frame.f_code is not call_in_scope.__code__:
            if frame.f_back is None or frame.f_back is self._caller:
                break
            if frame.f_code.co_qualname in frame.f_globals.get("__all__", ()):
                public.append(frame)
            frame = frame.f_back
        call = None
        for frame in reversed(public):
            if frame not in self._calls:
                self._calls[frame] = Call(frame.f_code.co_name, call or current_scope.get())
            call = self._calls[frame]
        return call

    def attached(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        if op.body is None:
            return self.recorded(op, operands, params, results)
        for result in results:  # of a checkpoint, whose own ops are what there is to see
            result._node = self.nodes.get(self.var_of(result))
        return None

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self.var_of(tensor)  # so that it can be named
        self.effects.append((tensor, False, self.var_of(value)))

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if grad is not None:
            self.grads[self.var_of(tensor)] = grad._array
            self.effects.append((tensor, True, self.var_of(grad)))

    def pulling(self, node: Node) -> None:
        self._rule_starts.append(len(self.equations))

    def pulled(self, node: Node, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
        for equation in self.equations[self._rule_starts.pop() :] if self._rule_starts else ():
            self.from_rules.update(equation.results)
        if node in self._by_node:
            self.grads[self._by_node[node]] = grad._array

    def read_graph(self, outputs: Iterable[Node]) -> None:
        """Add the ops that were recorded on the way to `outputs`."""
        latest = None
        for node in ancestors(outputs):
            if node.op is None or node.code is None:
                continue
            results = (self._var_for(node.value, node),)
            if type(node) is ResultNode and node.siblings is getattr(latest, "siblings", None):
                equation = self.equations.pop()
                self.append(equation._replace(results=equation.results + results))
                continue
            operands = tuple(map(self._operand_for, node.args, node.inputs))
            origin, latest = Origin(node.scope, node.code, node.instruction), node
            self.append(Equation(node.op, operands, node.params, results, (), origin))

    def _operand_for(self, arg: Any, node: Node | None) -> Var | float:
        if node is None and not isinstance(arg, Released):
            return self.operand(arg, False)
        return self._var_for(arg, node)

    def _var_for(self, value: Any, node: Node | None) -> Var:
        if node in self._by_node:
            return self._by_node[node]
        var = self.new_var(value)
        self.values[var] = value
        if node is not None:
            self.nodes[var], self._by_node[node] = node, var
        return var

"""The tracer: an observer that writes down the ops of a running function as a Program."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.dtypes import NUMBER_TYPES
from tinygrad_ko.core.node import Node, new_leaf, next_serial
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import current_origin
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Array, Params, Value
from tinygrad_ko.ops.define import elementwise
from tinygrad_ko.ops.elementwise import passes, stop_gradient
from tinygrad_ko.program.ir import Equation, Program, Var, needed_for

#: `with_data(data, x)` is what `x.data = data` leaves: new numbers in the old place in the graph.
with_data = elementwise(lambda data, x: np.where(True, data, x), None, passes, name="with_data")


class Tracer(Observer):
    """A Tensor's array says which numbers it has, and its node where its gradient goes."""

    def __init__(self) -> None:
        super().__init__()
        self.equations: list[Equation] = []
        #: The Tensors that no equation made, as they were when first used.
        self.inputs: dict[Var, Tensor] = {}
        self.constants: dict[Var, Array] = {}
        self._count, self._since = 0, next_serial()
        self._by_array: dict[int, tuple[Var, weakref.ref[Array]]] = {}
        self._by_node: dict[Node, Var] = {}
        self._nodes: dict[Var, Node] = {}

    # Variables

    def new_var(self, like: Any) -> Var:
        """A variable with the shape and the dtype of `like`."""
        self._count += 1
        return Var(self._count - 1, like.shape, like.dtype)

    def bind(self, tensor: Tensor, var: Var) -> Var:
        """From now on, `tensor` stands for `var`."""
        by_array, key = self._by_array, id(tensor._array)
        by_array[key] = var, weakref.ref(tensor._array, lambda _: by_array.pop(key, None))
        if (node := tracked_node(tensor)) is not None:
            self._by_node[node], self._nodes[var] = var, node
        return var

    def find(self, tensor: Tensor) -> Var | None:
        """The variable that has the numbers of `tensor`, if there is one."""
        known = self._by_array.get(id(tensor._array))
        return None if known is None else known[0]

    def add_input(self, tensor: Tensor) -> Var:
        """A variable that starts out with the present value of `tensor`."""
        var = self.bind(tensor, self.new_var(tensor))
        self.inputs[var] = wrap(tensor._array, tensor._node)
        return var

    def var_of(self, tensor: Tensor) -> Var:
        """The variable that has the numbers of `tensor`: a new input, if it came from outside."""
        known = self.find(tensor)
        if known is not None:
            return known
        is_placed = tracked_node(tensor) in self._by_node
        return self.add_input(wrap(tensor._array) if is_placed else tensor)

    def differentiable_var_of(self, tensor: Tensor) -> Var:
        """A variable that has the numbers of `tensor`, and whose gradient goes the same way."""
        var, node = self.var_of(tensor), tracked_node(tensor)
        if node is self._nodes.get(var):
            return var
        is_inner_leaf = node is not None and node.op is None and node.serial >= self._since
        if node is None or (is_inner_leaf and node not in self._by_node):
            return self.add(stop_gradient, (var,), {}, var) if var in self._nodes else var
        place = self._by_node[node] if node in self._by_node else self.place_of(tensor)
        return place if place == var else self.add(with_data, (var, place), {}, var, new_leaf())

    def place_of(self, tensor: Tensor) -> Var:
        """A variable for a place in the graph outside, which `tensor` has with known numbers."""
        return self.add_input(wrap(tensor._array.view(), tensor._node))

    def operand(self, value: Value, differentiable: bool) -> Var | float:
        """How an equation refers to `value`."""
        if isinstance(value, Tensor):
            return self.differentiable_var_of(value) if differentiable else self.var_of(value)
        if type(value) in NUMBER_TYPES:
            return value  # type: ignore[no-any-return]
        var = self.new_var(value)
        self.constants[var] = np.array(value)  # the caller may overwrite its own
        return var

    # Equations

    def add(
        self, op: Op, operands: tuple[Var, ...], params: Params, like: Any, node: Node | None = None
    ) -> Var:
        """Append an equation that the function did not call, and give its result."""
        result = self.new_var(like)
        self.append(Equation(op, operands, params, (result,), () if node is None else (node,)))
        return result

    def append(self, equation: Equation) -> None:
        self.equations.append(equation)

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        self.append(self.equation_for(op, operands, params, results))

    def attached(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        self.recorded(op, operands, params, results)

    def equation_for(
        self,
        op: Op,
        operands: Sequence[Value],
        params: Params,
        results: list[Tensor],
        variables: Sequence[Var] = (),
    ) -> Equation:
        """The equation of an op that has run. Its results are `variables`, by default new ones."""
        nodes = tuple(map(tracked_node, results))
        is_recorded = any(nodes)
        inputs = tuple([self.operand(x, is_recorded) for x in operands])
        variables = tuple(map(self.bind, results, variables or map(self.new_var, results)))
        return Equation(op, inputs, params, variables, nodes * is_recorded, current_origin())

    def program(self, outputs: Sequence[Var], inputs: Sequence[Var] = ()) -> Program:
        """What it takes to compute `outputs`: from `inputs`, then from the others that it needs."""
        equations = needed_for(outputs, self.equations, checks=True)
        parts = [part for equation in equations for part in (equation, *equation.expansion)]
        used = {x for part in parts for x in part.variables} | {*outputs}
        others = [var for var in self.inputs if var in used and var not in inputs]
        constants = {var: value for var, value in self.constants.items() if var in used}
        return Program(
            [*inputs, *others], without_values(equations, outputs), [*outputs], constants
        )

    def closed_program(self, outputs: Sequence[Var], inputs: Sequence[Var]) -> Program:
        """`program`, with whatever else it needs as constants."""
        program = self.program(outputs, inputs)
        program.constants |= {x: self.inputs[x]._array for x in program.inputs[len(inputs) :]}
        program.inputs = list(inputs)
        return program


def tracked_node(tensor: Tensor) -> Node | None:
    """The node of `tensor`, if a gradient flows to it."""
    node = tensor._node
    return node if node is not None and node.requires_grad else None


def without_values(equations: Sequence[Equation], outputs: Sequence[Var]) -> list[Equation]:
    """`equations` with nodes that hold no array, and only where a gradient of `outputs` flows."""
    differentiated, kept = set(outputs), []
    for equation in reversed(equations):
        if equation.nodes:
            nodes: tuple[Node | None, ...] = ()
            if not differentiated.isdisjoint(equation.results):
                differentiated.update(equation.variables)
                nodes = tuple([node and _description_of(node) for node in equation.nodes])
            equation = equation._replace(nodes=nodes)
        kept.append(equation)
    return kept[::-1]


def _description_of(node: Node) -> Node:
    description = new_leaf()
    description.describe_as(node)
    return description

"""The graph: a `Node` records one use of an op."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ReferenceType

import numpy as np
from numpy import ndarray

from tinygrad_ko.core.types import Shape, Value

if TYPE_CHECKING:
    from tinygrad_ko.core.op import Op
    from tinygrad_ko.core.origin import Scope
    from tinygrad_ko.core.tensor import Tensor


class Released(NamedTuple):
    """What is left of a saved array once the backward pass has freed it."""

    shape: Shape
    dtype: np.dtype[Any]


_new_tuple = tuple.__new__  # quicker than a NamedTuple's own constructor

#: Arrays up to this size, and their gradients, outlive the backward pass, for diagrams.
KEPT_SIZE = 16

#: Numbers the nodes in the order of their making.
next_serial = itertools.count().__next__


class Node:
    """One value in the DAG: the result of an op, or a leaf, whose `op` is None.

    `args[i]` is the value that input `i` had, and `inputs[i]` its node, or None for a constant.
    A leaf holds no value, so it stays the same node while its Tensor is updated.
    """

    __slots__ = (
        "args", "code", "grad", "hooks", "inputs", "instruction", "name", "op", "owner",
        "params", "released", "requires_grad", "scope", "serial", "value",
    )  # fmt: skip

    def __init__(
        self,
        op: Op | None,
        inputs: list[Node | None],
        args: list[Any],
        params: dict[str, Any],
        value: Any,
        scope: Scope | None = None,
        code: CodeType | None = None,
        instruction: int = 0,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.args = args
        self.params = params
        self.value = value
        self.scope = scope
        self.code = code  # with `instruction`, the user's line: see `origin.source_of`
        self.instruction = instruction
        self.serial = next_serial()  # inputs always come earlier, so this sorts topologically
        self.requires_grad = True
        self.released = False
        self.name: str | None = None
        self.grad: Any = None
        self.owner: ReferenceType[Tensor] | None = None  # the Tensor whose `.grad` is filled
        self.hooks: list[Callable[[Tensor], Value]] | None = None

    def describe_as(self, other: Node) -> None:
        """Take the name, the hooks and the origin of `other`, which this node stands in for."""
        self.name, self.hooks = other.name, other.hooks
        self.scope, self.code, self.instruction = other.scope, other.code, other.instruction

    def pick(self, result: Any) -> Any:
        """This node's part of what its op gives."""
        return result

    def release(self, grad: Any) -> None:
        """Free the saved arrays, keeping the structure and whatever is tiny."""
        self.released = True
        value, args = self.value, self.args
        if value.size > KEPT_SIZE:
            self.value = _new_tuple(Released, (value.shape, value.dtype))
        else:
            self.grad = grad
        index = 0
        for arg in args:
            if type(arg) is ndarray and arg.size > KEPT_SIZE:
                args[index] = _new_tuple(Released, (arg.shape, arg.dtype))
            index += 1  # noqa: SIM113  (quicker than enumerate, and every node comes by here)


class ResultNode(Node):
    """One of the results of an op that has several. Each has a node, with the same inputs."""

    __slots__ = ("__weakref__", "index", "siblings", "values")

    index: int
    values: tuple[Any, ...]  # all the results, which the rule gets
    siblings: list[ReferenceType[ResultNode] | None]  # shared; weak, so that nodes form no cycles

    def sibling(self, index: int) -> ResultNode | None:
        """The node of another result, made again if it has gone. Integers have none."""
        if self.values[index].dtype.kind in "biu":
            return None
        reference = self.siblings[index]
        node = None if reference is None else reference()
        if node is None:
            node = ResultNode(self.op, self.inputs, [*self.args], self.params, self.values[index])
            node.scope, node.code, node.instruction = self.scope, self.code, self.instruction
            node.index, node.values, node.siblings = index, self.values, self.siblings
            self.siblings[index] = ReferenceType(node)
        return node

    def by_position(self, grads: Mapping[Any, Any]) -> tuple[Any, ...]:
        """The gradients of some of the op's results, by their nodes, as its rule takes them."""
        found = {node.index: grad for node, grad in grads.items()}
        return tuple(map(found.get, range(len(self.siblings))))

    def release(self, grad: Any) -> None:
        super().release(grad)
        self.values = ()

    def pick(self, result: Any) -> Any:
        return result[self.index]


def new_leaf() -> Node:
    """A node that no op made."""
    return Node(None, [], [], {}, None)


def ancestors(outputs: Iterable[Node], since: int = 0) -> list[Node]:
    """`outputs` and all they were computed from, inputs first, back to the serial `since`."""
    seen = {node for node in outputs if node.serial >= since}
    pending = list(seen)
    while pending:
        for parent in pending.pop().inputs:
            if parent is not None and parent.serial >= since and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return sorted(seen, key=lambda node: node.serial)


def between(inputs: Iterable[Node], outputs: Iterable[Node], since: int = 0) -> list[Node]:
    """The nodes on a differentiable path from `inputs` to `outputs`, as `ancestors` gives them."""
    reached = set(inputs)
    since = max(since, min((node.serial for node in reached), default=0))
    path = []
    for node in ancestors(outputs, since):
        if node in reached or (node.requires_grad and not reached.isdisjoint(node.inputs)):
            reached.add(node)
            path.append(node)
    return path

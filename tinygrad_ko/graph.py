"""The graph: an `Op` says how to compute and differentiate, a `Node` records one use of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, overload
from weakref import ReferenceType

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tinygrad_ko.origin import Scope
    from tinygrad_ko.tensor import Tensor

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
#: A Tensor, an ndarray or a number. Ops return a Tensor if they are given one, else an ndarray.
Value: TypeAlias = Any
#: `rule(grad, out, *inputs, **params)` gives one input's gradient. It never reads values.
Rule: TypeAlias = Callable[..., Value]


class Family(Enum):
    """The structure of an op, from which forward mode and batching follow."""

    ELEMENTWISE = "elementwise"
    LINEAR = "linear"  # jointly, in the inputs that have a rule
    BILINEAR = "bilinear"
    REDUCTION = "reduction"  # of one input, with the parameters `axis` and `keepdims`
    GENERAL = "general"


@dataclass(slots=True, eq=False, repr=False)
class Op:
    """One operation. Call it with its inputs by position and its static parameters by keyword."""

    name: str
    kernel: Callable[..., Any]
    family: Family
    #: One per input. None, or no entry, where an input has no gradient.
    rules: tuple[Rule | None, ...] = ()
    #: Instead of `rules`: `joint_rule(needed, grad, out, *inputs, **params)` gives all gradients.
    joint_rule: Callable[..., Iterable[Value]] | None = None
    #: For a composite, the same function written from other ops. The compiler inlines it.
    body: Callable[..., Value] | None = None
    #: For an op that gives a view: `write_back(base, new_view, **params)` gives the new base.
    write_back: Callable[..., Value] | None = None

    if TYPE_CHECKING:  # `recording.apply` is installed as `__call__`, which saves a frame per op

        @overload
        def __call__(self, first: Tensor, /, *rest: Value, **params: Any) -> Tensor: ...
        @overload
        def __call__(self, first: Value, second: Tensor, /, **params: Any) -> Tensor: ...
        @overload
        def __call__(self, /, *operands: Value, **params: Any) -> Value: ...
        def __call__(self, /, *operands: Value, **params: Any) -> Value: ...

    def has_rule(self, index: int) -> bool:
        """Whether a gradient flows to input `index`."""
        if self.joint_rule is not None:
            return True
        return index < len(self.rules) and self.rules[index] is not None

    def __repr__(self) -> str:
        return f"<op {self.name}>"


class Released(NamedTuple):
    """What is left of a saved array once the backward pass has freed it."""

    shape: Shape
    dtype: np.dtype[Any]


_new_tuple = tuple.__new__  # a third of the time of a NamedTuple's own constructor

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

"""An op, and what calling it does: run its kernel, and add a node to the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from sys import _getframe
from typing import Any, overload
from weakref import WeakKeyDictionary

import numpy as np
from numpy import asarray, ndarray, ufunc

from tinygrad_ko.core import views
from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.node import Node
from tinygrad_ko.core.origin import current_scope, is_library, user_frame
from tinygrad_ko.core.tensor import (
    NUMBER_TYPES,
    RAW_TYPES,
    Tensor,
    as_operand,
    check_dtype,
    is_scalar,
)
from tinygrad_ko.core.types import Array, Rule, Value

_COPIES = frozenset({"identity", "detach", "astype", "assign"})
_new_object = object.__new__


class Family(Enum):
    """The structure of an op, from which forward mode and batching follow."""

    ELEMENTWISE = "elementwise"
    LINEAR = "linear"  # jointly, in the inputs that have a rule
    BILINEAR = "bilinear"
    REDUCTION = "reduction"  # of one input, with the parameters `axis` and `keepdims`
    GENERAL = "general"


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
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

    @overload
    def __call__(self, first: Tensor, /, *rest: Value, **params: Any) -> Tensor: ...
    @overload
    def __call__(self, first: Value, second: Tensor, /, **params: Any) -> Tensor: ...
    @overload
    def __call__(self, /, *operands: Value, **params: Any) -> Value: ...
    def __call__(self, /, *operands: Value, **params: Any) -> Value:
        """A Tensor if any operand is one, else what NumPy gives."""
        for operand in operands:
            if type(operand) not in RAW_TYPES:
                return record(self, operands, params)
        return self.kernel(*operands, **params)

    def has_rule(self, index: int) -> bool:
        """Whether a gradient flows to input `index`."""
        if self.joint_rule is not None:
            return True
        return index < len(self.rules) and self.rules[index] is not None

    def __repr__(self) -> str:
        return f"<op {self.name}>"


#: The ops that are pure functions of their inputs, in the order of their definition. A compiler
#: may merge, reorder or drop these. Any other op is opaque: its kernel runs at each call.
registry: WeakKeyDictionary[Op, None] = WeakKeyDictionary()


def register(op: Op) -> Op:
    """Add `op` to the registry."""
    registry[op] = None
    return op


def record(op: Op, operands: Sequence[Value], params: dict[str, Any], value: Any = None) -> Any:
    """Call `op`, where not all operands are raw. Every op comes by here, so it makes few calls."""
    args: list[Any] = []
    inputs: list[Node | None] = []
    tracked = foreign = False
    for operand in operands:
        if isinstance(operand, Tensor):
            node = operand._node
            if node is not None and node.requires_grad:
                tracked = True
            args.append(operand._array)
            inputs.append(node)
            continue
        if type(operand) not in NUMBER_TYPES:
            if type(operand) not in RAW_TYPES:
                return Op.__call__(op, *map(as_operand, operands), **params)
            check_dtype(operand.dtype)
            foreign = True
        args.append(operand)
        inputs.append(None)

    mode = current_mode.get()
    if value is None:
        if mode.observer is not None:
            return mode.observer.apply(op, operands, params)
        kernel = op.kernel
        try:
            if type(kernel) is ufunc and (params or len(args) != kernel.nin):
                raise TypeError(f"it takes {kernel.nin} input(s), and no `out` or other option")
            value = kernel(*args, **params) if params else kernel(*args)
        except (ValueError, IndexError, TypeError) as error:
            _name_the_op(error, op, args)
            raise
    result = _new_object(Tensor)
    result._array = array = value if type(value) is ndarray else asarray(value)
    if not array.ndim:
        result._is_scalar = _gives_scalar(op, operands, value)
    result._node = result._grad = result._view_of = result._views = None

    if tracked and mode.records and (op.rules or op.joint_rule):
        if foreign:  # the caller may overwrite its own arrays before the rules run
            for index, operand in enumerate(operands):
                if type(operand) is ndarray:
                    args[index] = operand.copy("K")
        frame = _getframe(2)
        code = frame.f_code
        if is_library[code.co_filename]:
            frame = user_frame(frame)
            code = frame.f_code
        result._node = Node(
            op, inputs, args, params, array, current_scope.get(), code, frame.f_lasti
        )
    if op.write_back is not None:
        views.link(result, value, op, operands[0], params)
    return result


def _gives_scalar(op: Op, operands: Sequence[Value], value: Any) -> bool:
    """Whether NumPy would have a number, and not an array without axes, as this result."""
    if op.write_back is not None:
        return type(value) is not ndarray
    return op.name not in _COPIES or is_scalar(operands[0])


def attach(op: Op, operands: Sequence[Value], params: dict[str, Any], value: Array) -> Tensor:
    """Record `value`, computed some other way, as the result of `op`."""
    result: Tensor = record(op, operands, params, value)
    observer = current_mode.get().observer
    if observer is not None:
        observer.attached(op, operands, params, result)
    return result


def _name_the_op(error: Exception, op: Op, args: list[Any]) -> None:
    if len(error.args) == 1 and isinstance(error.args[0], str):
        shapes = " and ".join(str(np.shape(arg)) for arg in args)
        error.args = (f"{op.name} of {shapes}: {error.args[0]}",)

"""Calling an op: run its kernel, and add a node to the graph if a gradient will be needed."""

from __future__ import annotations

from collections.abc import Sequence
from sys import _getframe
from typing import Any

import numpy as np
from numpy import asarray, ndarray, ufunc

import tinygrad_ko as tk
from tinygrad_ko import views
from tinygrad_ko.graph import Array, Node, Op, Value
from tinygrad_ko.modes import current_mode
from tinygrad_ko.origin import current_scope, is_library, user_frame
from tinygrad_ko.tensor import Tensor, check_dtype, is_scalar, unmasked

_NUMBERS = frozenset({float, int, bool})
_RAW = _NUMBERS | {ndarray, *np.sctypeDict.values()}
_COPIES = frozenset({"identity", "detach", "astype", "assign"})
_new_object = object.__new__

# glibc keeps freed memory for reuse up to the size of the largest block freed so far, 32 MB at
# most. Without this block, which is never touched, each step would fault in its arrays afresh.
np.empty(2**25 - 2**16, np.uint8)


def apply(op: Op, /, *operands: Value, **params: Any) -> Value:
    """`op(*operands, **params)`: a Tensor if any operand is one, else what NumPy gives."""
    for operand in operands:
        if type(operand) not in _RAW:
            return record(op, operands, params)
    return op.kernel(*operands, **params) if params else op.kernel(*operands)


def record(op: Op, operands: Sequence[Value], params: dict[str, Any], value: Any = None) -> Any:
    """`apply`, where not all operands are raw. Every op comes by here, so it makes few calls."""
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
        if type(operand) not in _NUMBERS:
            if type(operand) not in _RAW:
                return apply(op, *map(as_operand, operands), **params)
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


def needs_grad(value: Value) -> bool:
    """Whether `value` is a Tensor that a gradient can flow to."""
    return isinstance(value, Tensor) and value.requires_grad


def as_operand(value: Any) -> Value:
    """A Tensor, an ndarray or a number. A nested list that holds Tensors is stacked."""
    if type(value) in _RAW or isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and _holds_tensor(value):
        return tk.ops.stack([as_operand(item) for item in value])
    array = np.asarray(unmasked(value))
    check_dtype(array.dtype)
    return array


def as_array(value: Any) -> Value:
    """`value` as a Tensor if it is or holds one, else as an ndarray."""
    if type(value) is ndarray or isinstance(value, Tensor):
        return value
    operand = as_operand(value)
    return operand if isinstance(operand, Tensor) else np.asarray(operand)


def _holds_tensor(items: Sequence[Any]) -> bool:
    return any(
        isinstance(item, Tensor) or (isinstance(item, list | tuple) and _holds_tensor(item))
        for item in items
    )


def _name_the_op(error: Exception, op: Op, args: list[Any]) -> None:
    if len(error.args) == 1 and isinstance(error.args[0], str):
        shapes = " and ".join(str(np.shape(arg)) for arg in args)
        error.args = (f"{op.name} of {shapes}: {error.args[0]}",)


Op.__call__ = apply  # type: ignore[method-assign]

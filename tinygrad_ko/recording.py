"""Calling an op: run its kernel, and add a node to the graph if a gradient will be needed."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

import tinygrad_ko as tk
from tinygrad_ko import views
from tinygrad_ko.graph import Array, Node, Op, Value
from tinygrad_ko.modes import current_mode
from tinygrad_ko.origin import current_scope, user_frame
from tinygrad_ko.tensor import Tensor, check_dtype, wrap

_PLAIN_TYPES = (float, int, bool)


def apply(op: Op, /, *operands: Value, **params: Any) -> Value:
    """`op(*operands, **params)`: a Tensor if any operand is one, else what NumPy gives."""
    args: list[Any] = []
    inputs: list[Node | None] = []
    any_tensor = tracked = foreign = False
    for operand in operands:
        if isinstance(operand, Tensor):
            any_tensor = True
            node = operand._node
            if node is not None and node.requires_grad:
                tracked = True
            args.append(operand._array)
            inputs.append(node)
            continue
        kind = type(operand)
        if kind is ndarray or isinstance(operand, np.generic):
            foreign = True
        elif kind not in _PLAIN_TYPES:
            return apply(op, *map(as_operand, operands), **params)
        args.append(operand)
        inputs.append(None)
    if not any_tensor:
        return op.kernel(*args, **params)

    mode = current_mode.get()
    if mode.observer is not None:
        return mode.observer.apply(op, operands, params)
    if foreign:
        _check_foreign(args)
    try:
        value = op.kernel(*args, **params)
    except (ValueError, IndexError, TypeError) as error:
        _name_the_op(error, op, args)
        raise
    result = wrap(value)
    if tracked and mode.records and (op.rules or op.joint_rule):
        result._node = _new_node(op, inputs, args, params, result._array, operands, foreign)
    if op.write_back is not None:
        views.link(result, value, op, operands[0], params)
    return result


def attach(op: Op, operands: Sequence[Value], params: dict[str, Any], value: Array) -> Tensor:
    """Record `value`, computed some other way, as the result of `op`."""
    result = wrap(value)
    if (
        current_mode.get().records
        and (op.rules or op.joint_rule)
        and any(map(needs_grad, operands))
    ):
        inputs = [x._node if isinstance(x, Tensor) else None for x in operands]
        args = [x._array if isinstance(x, Tensor) else x for x in operands]
        result._node = _new_node(op, inputs, args, params, result._array, operands, True)
    observer = current_mode.get().observer
    if observer is not None:
        observer.attached(op, operands, params, result)
    return result


def _new_node(
    op: Op,
    inputs: list[Node | None],
    args: list[Any],
    params: dict[str, Any],
    value: Array,
    operands: Sequence[Value],
    foreign: bool,
) -> Node:
    if foreign:  # the caller may overwrite its own arrays before the rules run
        args = [
            x.copy("K") if type(x) is ndarray else a for x, a in zip(operands, args, strict=True)
        ]
    frame = user_frame(sys._getframe(2))
    return Node(op, inputs, args, params, value, current_scope.get(), frame.f_code, frame.f_lasti)


def needs_grad(value: Value) -> bool:
    """Whether `value` is a Tensor that a gradient can flow to."""
    return isinstance(value, Tensor) and value.requires_grad


def as_operand(value: Any) -> Value:
    """A Tensor, an ndarray or a number. A nested list that holds Tensors is stacked."""
    if isinstance(value, Tensor | np.generic) or type(value) in (ndarray, *_PLAIN_TYPES):
        return value
    if isinstance(value, list | tuple) and _holds_tensor(value):
        return tk.ops.stack([as_operand(item) for item in value])
    array = np.asarray(value)
    check_dtype(array.dtype)
    return array


def as_array(value: Any) -> Value:
    """Like `as_operand`, but numbers become 0-d arrays: the result always has a shape."""
    if type(value) is ndarray or isinstance(value, Tensor):
        return value
    operand = as_operand(value)
    return operand if isinstance(operand, Tensor) else np.asarray(operand)


def _holds_tensor(items: Sequence[Any]) -> bool:
    return any(
        isinstance(item, Tensor) or (isinstance(item, list | tuple) and _holds_tensor(item))
        for item in items
    )


def _check_foreign(args: list[Any]) -> None:
    for arg in args:
        if type(arg) not in _PLAIN_TYPES:
            check_dtype(arg.dtype)


def _name_the_op(error: Exception, op: Op, args: list[Any]) -> None:
    if len(error.args) == 1 and isinstance(error.args[0], str):
        shapes = " and ".join(str(np.shape(arg)) for arg in args)
        error.args = (f"{op.name} of {shapes}: {error.args[0]}",)


Op.__call__ = apply  # type: ignore[method-assign]

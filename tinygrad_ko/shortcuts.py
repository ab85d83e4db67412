"""Quick versions of the commonest operators and methods, for eager code on small arrays.

There, a third of an op's time goes to calls and loops that serve other cases. The elementwise
methods here do just what `recording.record` does for one Tensor or two. The others call it directly
for their plainest arguments. All else is left to the op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import _getframe
from typing import Any

from numpy import asarray, ndarray

from tinygrad_ko import ops
from tinygrad_ko.graph import Node, Op, Value
from tinygrad_ko.modes import current_mode
from tinygrad_ko.operators import Operators
from tinygrad_ko.ops import elementwise
from tinygrad_ko.ops.contraction import matmul
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import reshaped, sliced
from tinygrad_ko.origin import current_scope, is_library, user_frame
from tinygrad_ko.recording import record
from tinygrad_ko.tensor import Tensor

_UNARY = {"__neg__": "negative", "__abs__": "absolute"} | {
    name: name for name in ("cos", "exp", "log", "relu", "sigmoid", "sin", "sqrt", "tanh")
}
_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"}
_ALONE: Any = object()
_INT, _BOUNDS = frozenset({int}), frozenset({int, type(None)})


def _method(op: Op, reflected: bool = False) -> Callable[..., Tensor]:
    kernel, unary, new_object = op.kernel, len(op.rules) == 1, object.__new__

    def method(self: Tensor, other: Value = _ALONE, /) -> Any:
        node = self._node
        tracked = node is not None and node.requires_grad
        mode = current_mode.get()
        if mode.observer is not None or unary is not (other is _ALONE):
            return general(self, other)
        args: list[Value]
        try:
            if unary:
                inputs, args = [node], [self._array]
                value = kernel(self._array)
            elif isinstance(other, Tensor) and not reflected:
                inputs, args = [node, node := other._node], [self._array, other._array]
                tracked = tracked or (node is not None and node.requires_grad)
                value = kernel(self._array, other._array)
            elif type(other) is float or type(other) is int:
                inputs = [None, node] if reflected else [node, None]
                args = [other, self._array] if reflected else [self._array, other]
                value = kernel(*args)
            else:
                value = None
        except (ValueError, TypeError):
            value = None  # the op raises it again, with its name and the shapes
        if value is None:
            return general(self, other)
        result = new_object(Tensor)
        if type(value) is not ndarray:
            value, result._is_scalar = asarray(value), True
        result._array = value
        result._node = result._grad = result._view_of = result._views = None
        if tracked and mode.records:
            frame = _getframe(1)
            if is_library[(code := frame.f_code).co_filename]:
                code = (frame := user_frame(frame)).f_code
            scope = current_scope.get()
            result._node = Node(op, inputs, args, {}, value, scope, code, frame.f_lasti)
        return result

    def general(self: Tensor, other: Value) -> Any:
        return op(self) if other is _ALONE else op(other, self) if reflected else op(self, other)

    method.__name__, method.__doc__ = op.name, f"See `tk.{op.name}`."
    return method


def _getitem(self: Tensor, key: Any) -> Any:
    if type(key) is int or (
        type(key) is slice and {type(key.start), type(key.stop), type(key.step)} <= _BOUNDS
    ):
        return record(sliced, (self,), {"key": (key,)})
    return ops.getitem(self, key)


def _reshape(self: Tensor, *shape: Any, order: str = "C") -> Any:
    if order == "C" and _INT.issuperset(map(type, shape)):
        return record(reshaped, (self,), {"shape": shape})
    return Operators.reshape(self, *shape, order=order)


def _sum(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:
        return ops.sum(self, *args, **kwargs)
    return record(summed, (self,), {"axis": tuple(range(self._array.ndim)), "keepdims": False})


def _matmul(self: Tensor, other: Value) -> Any:
    return record(matmul, (self, other), {})


def install() -> None:
    """Put the quick versions on `Tensor`."""
    quick = {"__getitem__": _getitem, "reshape": _reshape, "sum": _sum, "__matmul__": _matmul}
    for attribute, method in quick.items():
        setattr(Tensor, attribute, functools.wraps(getattr(Operators, attribute))(method))  # type: ignore[arg-type]
    for attribute, name in _UNARY.items():
        setattr(Tensor, attribute, _method(getattr(elementwise, name)))
    for operator, name in _BINARY.items():
        setattr(Tensor, f"__{operator}__", _method(getattr(elementwise, name)))
        setattr(Tensor, f"__r{operator}__", _method(getattr(elementwise, name), reflected=True))

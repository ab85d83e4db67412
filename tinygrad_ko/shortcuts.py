"""Quick versions of the commonest operators and methods, for eager code on small arrays.

There, a third of an op's time goes to calls and loops that serve other cases. Each method here
does just what `recording.record` does for one Tensor or two, and leaves all else to the op.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from typing import Any

from numpy import asarray, ndarray

from tinygrad_ko.graph import Node, Op, Value
from tinygrad_ko.modes import current_mode
from tinygrad_ko.ops import elementwise
from tinygrad_ko.origin import current_scope, is_library, user_frame
from tinygrad_ko.tensor import Tensor

_UNARY = {"__neg__": "negative", "__abs__": "absolute"} | {
    name: name for name in ("cos", "exp", "log", "relu", "sigmoid", "sin", "sqrt", "tanh")
}
_BINARY = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"}
_ALONE: Any = object()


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


def install() -> None:
    """Put the quick versions on `Tensor`."""
    for attribute, name in _UNARY.items():
        setattr(Tensor, attribute, _method(getattr(elementwise, name)))
    for operator, name in _BINARY.items():
        setattr(Tensor, f"__{operator}__", _method(getattr(elementwise, name)))
        setattr(Tensor, f"__r{operator}__", _method(getattr(elementwise, name), reflected=True))

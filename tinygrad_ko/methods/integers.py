"""The operators and methods of `TorchIntegers`: Tensor's own, with PyTorch's promotion."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.methods.dispatch import defers_to
from tinygrad_ko.torch_ops.arguments import promoted
from tinygrad_ko.torch_ops.integers import marked

_ARITHMETIC = {
    "add": ops.add, "sub": ops.subtract, "mul": ops.multiply, "truediv": ops.divide,
    "floordiv": ops.floor_divide, "mod": ops.remainder, "pow": ops.power, "matmul": ops.matmul,
}  # fmt: skip


def _arithmetic(op: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Any:
        if defers_to(other):
            return NotImplemented
        own, other = promoted(self, other, to_float=op is ops.divide)
        return op(other, own) if is_reflected else op(own, other)

    return method


def _marking(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return marked(method(*args, **kwargs), args)

    call.__doc__ = method.__doc__  # `functools.wraps` would slow the import down
    return call


def members(of_tensor: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What `TorchIntegers` has in the place of Tensor's members."""
    own = {f"__{name}__": _arithmetic(op, False) for name, op in _ARITHMETIC.items()}
    own |= {f"__r{name}__": _arithmetic(op, True) for name, op in _ARITHMETIC.items()}
    for name, member in (of_tensor | own).items():
        if isinstance(member, property) and member.fget and name in ("T", "mT", "data"):
            yield name, property(_marking(member.fget), member.fset)
        elif isinstance(member, FunctionType) and not name.startswith("__array"):
            yield name, _marking(member)

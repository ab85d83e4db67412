"""What makes a Tensor feel like an ndarray: operators, methods and NumPy's protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import tinygrad_ko as tk
from tinygrad_ko import views
from tinygrad_ko.graph import Value

if TYPE_CHECKING:
    from tinygrad_ko.tensor import Tensor


def _method(name: str) -> Callable[..., Tensor]:
    """The function `tk.<name>`, with the Tensor as its first argument."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tk.ops, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `tk.{name}`."
    return method


def _operators(name: str) -> tuple[Callable[[Any, Value], Tensor], ...]:
    """The plain, reflected and in-place operators for `tk.<name>`."""

    def plain(self: Tensor, other: Value) -> Any:
        return getattr(tk.ops, name)(self, other)

    def reflected(self: Tensor, other: Value) -> Any:
        return getattr(tk.ops, name)(other, self)

    def in_place(self: Tensor, other: Value) -> Tensor:
        result = plain(self, other)
        if result.shape != self.shape:
            raise ValueError(f"In-place {name} would turn shape {self.shape} into {result.shape}.")
        views.write(self, result.astype(self.dtype, casting="same_kind", copy=False))
        return self

    return plain, reflected, in_place


class Operators:
    """The part of `Tensor` that only forwards to ops."""

    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")
    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")
    __getitem__ = _method("getitem")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or type(other) is str else tk.ops.equal(self, other)

    def __ne__(self, other: object) -> Any:
        incomparable = other is None or type(other) is str
        return NotImplemented if incomparable else tk.ops.not_equal(self, other)

    def __setitem__(self, key: Any, value: Value) -> None:
        views.write(cast("Tensor", self), tk.ops.with_item(self, key, value))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(cast("Tensor", self))))

    astype = _method("astype")
    copy = _method("copy")
    sum = _method("sum")
    mean = _method("mean")
    max = _method("max")
    min = _method("min")
    prod = _method("prod")
    argmax = _method("argmax")
    argmin = _method("argmin")
    any = _method("any")
    all = _method("all")
    cumsum = _method("cumsum")
    cumprod = _method("cumprod")
    swapaxes = _method("swapaxes")
    exp = _method("exp")
    log = _method("log")
    sqrt = _method("sqrt")
    tanh = _method("tanh")
    sigmoid = _method("sigmoid")
    relu = _method("relu")
    var = _method("var")
    std = _method("std")
    clip = _method("clip")
    squeeze = _method("squeeze")
    ravel = _method("ravel")
    take = _method("take")
    repeat = _method("repeat")
    abs = _method("absolute")

    def reshape(self, *shape: Any) -> Tensor:
        """See `tk.reshape`. The shape may be spread over several arguments."""
        return cast("Tensor", tk.ops.reshape(self, shape[0] if len(shape) == 1 else shape))

    def transpose(self, *axes: Any) -> Tensor:
        """See `tk.transpose`. The axes may be spread over several arguments."""
        return cast("Tensor", tk.ops.transpose(self, axes[0] if len(axes) == 1 else axes or None))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return tk.ops.dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return tk.ops.dispatch.call_function(function, args, kwargs)

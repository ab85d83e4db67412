"""What makes a Tensor feel like an ndarray: operators, properties and NumPy's protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

from tinygrad_ko import ops
from tinygrad_ko.autodiff import reverse
from tinygrad_ko.core.dtypes import RAW_TYPES
from tinygrad_ko.core.modes import current_mode, no_grad
from tinygrad_ko.core.origin import watcher_of_caller
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_scalar
from tinygrad_ko.core.types import Value
from tinygrad_ko.core.views import rebind
from tinygrad_ko.methods import array_api, dispatch
from tinygrad_ko.methods.dispatch import defers_to
from tinygrad_ko.methods.size import Size, size_of
from tinygrad_ko.methods.table import Methods, numpy_method
from tinygrad_ko.methods.updates import overwrite
from tinygrad_ko.ops.inplace import snapshot
from tinygrad_ko.torch_ops.integers import TorchIntegers

Method = Callable[..., Tensor]

_OPERANDS = RAW_TYPES | {Tensor}  # the usual ones, which need no closer look


def _leaves_to(other: Any) -> bool:
    """Whether arithmetic is left to `other`, which may also have a promotion of its own."""
    return type(other) is TorchIntegers or defers_to(other)


def _operator(name: str, is_arithmetic: bool = True) -> Method:
    op, leaves_to = getattr(ops, name), _leaves_to if is_arithmetic else defers_to
    return lambda self, other: (
        op(self, other) if type(other) in _OPERANDS or not leaves_to(other) else NotImplemented
    )


def _comparison(name: str, compare: Callable[[Any, Any], Any]) -> Method:
    """A comparison has no gradient, so an operand that takes it over may have the values."""
    op = getattr(ops, name)

    def method(self: Tensor, other: Any) -> Any:
        if type(other) in _OPERANDS or not defers_to(other):
            return op(self, other)
        if self.requires_grad and hasattr(other, "__array_ufunc__"):
            return compare(self.detach(), other)
        return NotImplemented

    return method


def _reflected(name: str) -> Method:
    op = getattr(ops, name)
    return lambda self, other: (
        op(other, self) if type(other) in _OPERANDS or not defers_to(other) else NotImplemented
    )


def _augmented(name: str) -> Method:
    """`+=` and its kin. A scalar is replaced as a number is, so other names keep the old value."""
    op = getattr(ops, name)

    def method(self: Tensor, other: Any) -> Any:
        if not is_scalar(self):
            return overwrite(self, op(self, other), name)
        return NotImplemented  # so Python goes on to the plain operator

    return method


class Operators(Methods):
    """The part of `Tensor` that only forwards to ops."""

    __slots__ = ()

    __add__: Method = _operator("add")
    __sub__: Method = _operator("subtract")
    __mul__: Method = _operator("multiply")
    __truediv__: Method = _operator("divide")
    __floordiv__: Method = _operator("floor_divide")
    __mod__: Method = _operator("remainder")
    __pow__: Method = _operator("power")
    __matmul__: Method = _operator("matmul")
    __and__: Method = _operator("bitwise_and", is_arithmetic=False)
    __or__: Method = _operator("bitwise_or", is_arithmetic=False)
    __xor__: Method = _operator("bitwise_xor", is_arithmetic=False)
    __lshift__: Method = _operator("left_shift", is_arithmetic=False)
    __rshift__: Method = _operator("right_shift", is_arithmetic=False)
    __radd__: Method = _reflected("add")
    __rsub__: Method = _reflected("subtract")
    __rmul__: Method = _reflected("multiply")
    __rtruediv__: Method = _reflected("divide")
    __rfloordiv__: Method = _reflected("floor_divide")
    __rmod__: Method = _reflected("remainder")
    __rpow__: Method = _reflected("power")
    __rmatmul__: Method = _reflected("matmul")
    __rand__: Method = _reflected("bitwise_and")
    __ror__: Method = _reflected("bitwise_or")
    __rxor__: Method = _reflected("bitwise_xor")
    __rlshift__: Method = _reflected("left_shift")
    __rrshift__: Method = _reflected("right_shift")
    __iadd__: Method = _augmented("add")
    __isub__: Method = _augmented("subtract")
    __imul__: Method = _augmented("multiply")
    __itruediv__: Method = _augmented("divide")
    __ifloordiv__: Method = _augmented("floor_divide")
    __imod__: Method = _augmented("remainder")
    __ipow__: Method = _augmented("power")
    __imatmul__: Method = _augmented("matmul")
    __iand__: Method = _augmented("bitwise_and")
    __ior__: Method = _augmented("bitwise_or")
    __ixor__: Method = _augmented("bitwise_xor")
    __ilshift__: Method = _augmented("left_shift")
    __irshift__: Method = _augmented("right_shift")
    __lt__: Method = _comparison("less", operator.lt)
    __le__: Method = _comparison("less_equal", operator.le)
    __gt__: Method = _comparison("greater", operator.gt)
    __ge__: Method = _comparison("greater_equal", operator.ge)
    __neg__: Method = numpy_method("negative")
    __pos__: Method = numpy_method("positive")
    __abs__: Method = numpy_method("absolute")
    __invert__: Method = numpy_method("invert")
    __getitem__: Method = numpy_method("getitem")
    __divmod__: Method = numpy_method("divmod")
    __round__: Method = numpy_method("round")
    __eq__: Callable[..., Any] = _comparison("equal", operator.eq)
    __ne__: Callable[..., Any] = _comparison("not_equal", operator.ne)
    __hash__ = object.__hash__

    def __setitem__(self, key: Any, value: Value) -> None:
        ops.indexing.setitem(cast("Tensor", self), key, value)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(cast("Tensor", self))))

    def __contains__(self, value: Value) -> bool:
        return bool((self == value).any())

    # The graph

    def detach(self) -> Tensor:
        """The present values, outside the graph. Later updates of this Tensor leave them alone.

        A write to them reaches a parameter, a buffer, a `.grad`, a `.data` or a `state_dict()`
        entry, but no other Tensor.

        >>> (tk.tensor(2.0, requires_grad=True) * 3).detach()
        Tensor(6.)
        """
        tensor = cast("Tensor", self)
        link = tensor._view_of
        if hasattr(tensor, "_is_state") or (link and link.op is ops.untracked_view):
            return snapshot(tensor)
        return ops.stop_gradient(tensor)

    def backward(
        self, gradient: Value = None, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """Add this Tensor's gradient to the `.grad` of each leaf that it was computed from.

        A Tensor of several elements needs a `gradient` of its shape. The pass frees the graph,
        unless `retain_graph`. With `create_graph`, the gradients can be differentiated in turn.

        >>> x = tk.tensor([1.0, 2.0], requires_grad=True)
        >>> (x**2).sum().backward()
        >>> x.grad
        Tensor([2., 4.])
        """
        tensor = cast("Tensor", self)
        reverse.backward(tensor, gradient, retain_graph, create_graph)
        if tensor.grad_fn is not None:
            tensor._swept = tensor.grad_fn.serial

    @property
    def data(self) -> Tensor:
        """A view outside the graph: writes to it change this Tensor without being recorded."""
        return ops.untracked_view(cast("Tensor", self))

    @data.setter
    def data(self, value: Value) -> None:
        """Take new values. A float Tensor keeps its dtype; see `cast_` to change that."""
        tensor, value = cast("Tensor", self), as_tensor(value)
        link = value._view_of
        if link and link.base_array is tensor._array and link.op is ops.untracked_view:
            if link.base is tensor:  # the end of `x.data -= step`, which has been written already
                return
        elif value._array is tensor._array and not current_mode.get().observers:
            return
        if value._array.shape != tensor._array.shape:
            raise ValueError(
                f"A Tensor of shape {tensor.shape} cannot take .data of {value.shape}."
            )
        if value._array.dtype != tensor._array.dtype:
            with no_grad():
                value = value.astype(tensor.dtype, casting="same_kind")
        rebind(tensor, value)
        tensor._view_of = None

    _stacked = staticmethod(ops.stack)

    # Properties

    @property
    def size(self) -> Size:
        """`x.size` is the number of elements, `x.size()` the shape, and `x.size(dim)` one length.

        >>> x = tk.zeros(2, 3)
        >>> x.size, x.size(), x.size(-1)
        (6, (2, 3), 3)
        """
        watcher, shape = watcher_of_caller(), cast("Tensor", self)._array.shape
        return watcher.size(shape) if watcher else size_of(shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take."""
        array = cast("Tensor", self)._array
        if watcher := watcher_of_caller():
            watcher.fix(array.shape)
        return array.nbytes

    @property
    def T(self: Any) -> Tensor:
        """A view with the axes in reverse order."""
        return ops.transpose(self)

    @property
    def mT(self: Any) -> Tensor:
        """A view with the last two axes exchanged."""
        return ops.swapaxes(self, -1, -2)

    @property
    def mH(self) -> Tensor:
        """The conjugate of `mT`."""
        return cast("Tensor", ops.complex_numbers.adjoint(self))

    @property
    def real(self: Any) -> Tensor:
        """A view of the real part."""
        return cast("Tensor", ops.real(self))

    @real.setter
    def real(self, value: Value) -> None:
        self.real[...] = value

    @property
    def imag(self: Any) -> Tensor:
        """A view of the imaginary part, or zeros for real numbers."""
        return cast("Tensor", ops.imag(self))

    @imag.setter
    def imag(self, value: Value) -> None:
        if cast("Tensor", self).dtype.kind != "c":
            raise TypeError("Only a complex Tensor has an imaginary part to set.")
        self.imag[...] = value

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *array_api.VERSIONS):
            raise ValueError(f"The array API has no supported version {api_version!r}.")
        return array_api

    def to_device(self, device: Any, /, *, stream: None = None) -> Tensor:
        """The Tensor itself: the array API's spelling of `cpu()`."""
        ops.spellings.check_device(device)
        return cast("Tensor", self)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in dispatch.MEASURING and (watcher := watcher_of_caller()):
            watcher.fix(cast("Tensor", self).shape)
        return dispatch.call_function(function, args, kwargs)

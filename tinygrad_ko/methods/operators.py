"""What makes a Tensor feel like an ndarray: operators, methods and NumPy's protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

from tinygrad_ko import ops
from tinygrad_ko.autodiff import reverse
from tinygrad_ko.core.modes import current_mode, no_grad
from tinygrad_ko.core.tensor import RAW_TYPES, Tensor, as_tensor, is_scalar
from tinygrad_ko.core.types import Value
from tinygrad_ko.core.views import rebind
from tinygrad_ko.methods import dispatch
from tinygrad_ko.methods.dispatch import defers_to
from tinygrad_ko.ops.inplace import write

Method = Callable[..., Tensor]

_OPERANDS = RAW_TYPES | {Tensor}  # the usual ones, which need no closer look


def _method(name: str) -> Method:
    """The function `tk.<name>`, with the Tensor as its first argument."""
    function = getattr(ops, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"See `tk.{name}`."
    return method


def _operator(name: str) -> Method:
    op = getattr(ops, name)
    return lambda self, other: (
        op(self, other) if type(other) in _OPERANDS or not defers_to(other) else NotImplemented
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
            return _update(name, self, other)
        return NotImplemented if defers_to(other) else op(self, other)

    return method


def _update(name: str, target: Any, other: Value) -> Tensor:
    """Write `tk.<name>(target, other)` into `target`."""
    result = getattr(ops, name)(target, other)
    if result.shape != target.shape:
        raise ValueError(f"In-place {name} would turn shape {target.shape} into {result.shape}.")
    write(target, result.astype(target.dtype, casting="same_kind", copy=False))
    return cast("Tensor", target)


def _updating(name: str) -> Callable[[Any, Value], Tensor]:
    return lambda self, other: _update(name, self, other)


def _in_place(function: Callable[..., Value]) -> Method:
    """The method that writes `function(self, ...)` into the Tensor, and returns the Tensor."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self[...] = function(self, *args, **kwargs)
        return self

    return method


def _cast_to(dtype: str) -> Callable[[Any], Tensor]:
    return lambda self: self.to(dtype)


def _spread(lengths: tuple[Any, ...]) -> Any:
    """A shape given as one argument or as several."""
    return lengths[0] if len(lengths) == 1 else lengths


class Operators:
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
    __and__: Method = _operator("bitwise_and")
    __or__: Method = _operator("bitwise_or")
    __xor__: Method = _operator("bitwise_xor")
    __lshift__: Method = _operator("left_shift")
    __rshift__: Method = _operator("right_shift")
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
    __neg__: Method = _method("negative")
    __pos__: Method = _method("positive")
    __abs__: Method = _method("absolute")
    __invert__: Method = _method("invert")
    __getitem__: Method = _method("getitem")
    __divmod__: Method = _method("divmod")
    __round__: Method = _method("round")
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
        """The present values, outside the graph. Later writes to either do not reach the other."""
        return ops.stop_gradient(cast("Tensor", self))

    def backward(
        self, gradient: Value = None, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """Add this Tensor's gradient to the `.grad` of each leaf that it was computed from."""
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

    # ndarray's methods

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    astype = _method("astype")
    clip = _method("clip")
    conj = conjugate = _method("conjugate")
    copy = _method("copy")
    cumprod = _method("cumprod")
    cumsum = _method("cumsum")
    diagonal = _method("diagonal")
    dot = _method("dot")
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero")
    prod = _method("prod")
    put = _method("put")
    ravel = _method("ravel")
    repeat = _method("repeat")
    round = _method("round")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take = _method("take")
    trace = _method("trace")
    var = _method("var")

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        """See `tk.reshape`. The shape may be spread over several arguments."""
        return cast("Tensor", ops.reshape(self, _spread(shape), order))

    def transpose(self, *axes: Any) -> Tensor:
        """See `tk.transpose`. The axes may be spread over several arguments."""
        if len(axes) == self.dim() == 2 and axes == (-2, -1):
            raise ValueError(
                "As in NumPy, transpose(-2, -1) would leave a matrix as it is. "
                "To exchange the two axes, use .mT or swapaxes."
            )
        return cast("Tensor", ops.transpose(self, _spread(axes) if axes else None))

    def flatten(self, start_dim: Any = 0, end_dim: int = -1, *, order: str = "C") -> Tensor:
        """See `tk.flatten`. As for an ndarray, the first argument may be the order."""
        if isinstance(start_dim, str) or order != "C":
            return self.ravel(start_dim or order).copy()
        return cast("Tensor", ops.flatten(self, start_dim, end_dim))

    def fill(self, value: Value) -> None:
        """Write `value` everywhere."""
        self[...] = value

    def sort(self, axis: int = -1, kind: Any = None) -> None:
        """Sort in place, as an ndarray does. `tk.sort` gives a sorted copy."""
        self[...] = ops.sort(self, axis)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Tensor:
        return cast("Tensor", self)

    # PyTorch's methods, where an ndarray has none of the name

    abs = _method("abs")
    chunk = _method("chunk")
    clamp = _method("clamp")
    clone = _method("clone")
    cos = _method("cos")
    erf = _method("erf")
    exp = _method("exp")
    flip = _method("flip")
    isfinite = _method("isfinite")
    isnan = _method("isnan")
    log = _method("log")
    log1p = _method("log1p")
    log_softmax = _method("log_softmax")
    logsumexp = _method("logsumexp")
    masked_fill = _method("masked_fill")
    matmul = _method("matmul")
    pow = _method("pow")
    relu = _method("relu")
    rsqrt = _method("rsqrt")
    sigmoid = _method("sigmoid")
    sign = _method("sign")
    sin = _method("sin")
    softmax = _method("softmax")
    sqrt = _method("sqrt")
    square = _method("square")
    tanh = _method("tanh")
    topk = _method("topk")
    tril = _method("tril")
    triu = _method("triu")
    unbind = _method("unbind")
    unsqueeze = _method("unsqueeze")
    mm, bmm, t = matmul, matmul, transpose
    eq, ne, lt, le, gt, ge = __eq__, __ne__, __lt__, __le__, __gt__, __ge__
    add, sub, mul, div, neg = __add__, __sub__, __mul__, __truediv__, __neg__
    device = "cpu"
    mul_, div_, pow_ = map(_updating, ("multiply", "divide", "power"))
    clamp_, masked_fill_ = _in_place(clamp), _in_place(masked_fill)
    fill_ = copy_ = _in_place(lambda self, value: value)
    zero_ = _in_place(lambda self: 0)
    uniform_ = _in_place(
        lambda self, a=0.0, b=1.0: ops.random.uniform(a, b, self.shape, self.dtype)
    )
    normal_ = _in_place(
        lambda self, mean=0.0, std=1.0: ops.random.normal(mean, std, self.shape, self.dtype)
    )

    def add_(self, other: Value, *, alpha: Value = None) -> Tensor:
        """`self += alpha * other`."""
        return _update("add", self, other if alpha is None else alpha * other)

    def sub_(self, other: Value, *, alpha: Value = None) -> Tensor:
        """`self -= alpha * other`."""
        return _update("subtract", self, other if alpha is None else alpha * other)

    def view(self, *shape: Any) -> Tensor:
        """`reshape`. Unlike an ndarray's `view`, it takes no dtype."""
        return self.reshape(*shape) if shape else self[...]

    def permute(self, *axes: Any) -> Tensor:
        """See `tk.transpose`."""
        return self.transpose(_spread(axes))

    def view_as(self, other: Value) -> Tensor:
        return self.reshape(other.shape)

    reshape_as = view_as

    def expand_as(self, other: Value) -> Tensor:
        return self.expand(other.shape)

    def type_as(self, other: Value) -> Tensor:
        return self.to(other.dtype)

    def cpu(self) -> Tensor:
        return cast("Tensor", self)

    def expand(self, *shape: Any) -> Tensor:
        """`tk.broadcast_to`, where -1 keeps a length."""
        wanted, own = ops.shapes.as_shape(_spread(shape)), cast("Tensor", self).shape
        lengths = [own[i] if n == -1 else n for i, n in enumerate(wanted, -len(wanted))]
        return cast("Tensor", ops.broadcast_to(self, lengths))

    def gather(self, dim: int, index: Value) -> Tensor:
        """`tk.take_along_axis`, with PyTorch's order of arguments."""
        return cast("Tensor", ops.spellings.gather_along(self, dim, index))

    def norm(self, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
        """See `tk.linalg.vector_norm`."""
        return cast("Tensor", ops.linalg.vector_norm(self, axis=dim, keepdims=keepdim, ord=p))

    def contiguous(self) -> Tensor:
        """The Tensor itself if it is laid out in C order, else a copy that is."""
        return cast("Tensor", ops.shapes.contiguous(self))

    def dim(self) -> int:
        return cast("Tensor", self).ndim

    def numel(self) -> int:
        return cast("Tensor", self).size

    def to(self, dtype: Any) -> Tensor:
        """`astype`, which gives the Tensor itself if it has that dtype already."""
        if isinstance(dtype, str) and dtype.startswith(("cpu", "cuda", "mps")):
            ops.spellings.check_device(dtype)
            return self.cpu()
        return self.astype(dtype, copy=False)

    half, float, double = map(_cast_to, ("float16", "float32", "float64"))
    bool, int, long = map(_cast_to, ("bool", "int32", "int64"))

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return dispatch.call_function(function, args, kwargs)

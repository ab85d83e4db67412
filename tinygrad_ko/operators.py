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
        if getattr(self, "_is_scalar", False):  # as with a number, other names keep the old value
            return cast("Tensor", plain(self, other))
        return _update(name, self, other)

    return plain, reflected, in_place


def _update(name: str, target: Any, other: Value) -> Tensor:
    """Write `tk.<name>(target, other)` into `target`."""
    result = getattr(tk.ops, name)(target, other)
    if result.shape != target.shape:
        raise ValueError(f"In-place {name} would turn shape {target.shape} into {result.shape}.")
    views.write(target, result.astype(target.dtype, casting="same_kind", copy=False))
    return cast("Tensor", target)


def _updating(name: str) -> Callable[[Any, Value], Tensor]:
    return lambda self, other: _update(name, self, other)


def _in_place(function: Callable[..., Value]) -> Callable[..., Tensor]:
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
    __divmod__ = _method("divmod")
    __round__ = _method("round")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or type(other) is str else tk.ops.equal(self, other)

    def __ne__(self, other: object) -> Any:
        incomparable = other is None or type(other) is str
        return NotImplemented if incomparable else tk.ops.not_equal(self, other)

    def __setitem__(self, key: Any, value: Value) -> None:
        tk.ops.indexing.setitem(cast("Tensor", self), key, value)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(cast("Tensor", self))))

    def __contains__(self, value: Value) -> bool:
        return bool((self == value).any())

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
        return cast("Tensor", tk.ops.reshape(self, _spread(shape), order))

    def transpose(self, *axes: Any) -> Tensor:
        """See `tk.transpose`. The axes may be spread over several arguments."""
        if len(axes) == self.dim() == 2 and axes == (-2, -1):
            raise ValueError(
                "As in NumPy, transpose(-2, -1) would leave a matrix as it is. "
                "To exchange the two axes, use .mT or swapaxes."
            )
        return cast("Tensor", tk.ops.transpose(self, _spread(axes) if axes else None))

    def flatten(self, start_dim: Any = 0, end_dim: int = -1, *, order: str = "C") -> Tensor:
        """See `tk.flatten`. As for an ndarray, the first argument may be the order."""
        if isinstance(start_dim, str) or order != "C":
            return self.ravel(start_dim or order).copy()
        return cast("Tensor", tk.ops.flatten(self, start_dim, end_dim))

    def fill(self, value: Value) -> None:
        """Write `value` everywhere."""
        self[...] = value

    def sort(self, axis: int = -1, kind: Any = None) -> None:
        """Sort in place, as an ndarray does. `tk.sort` gives a sorted copy."""
        self[...] = tk.ops.sort(self, axis)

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
    uniform_ = _in_place(lambda self, a=0.0, b=1.0: tk.random.uniform(a, b, self.shape, self.dtype))
    normal_ = _in_place(
        lambda self, mean=0.0, std=1.0: tk.random.normal(mean, std, self.shape, self.dtype)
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
        wanted, own = tk.ops.shapes.as_shape(_spread(shape)), cast("Tensor", self).shape
        lengths = [own[i] if n == -1 else n for i, n in enumerate(wanted, -len(wanted))]
        return cast("Tensor", tk.ops.broadcast_to(self, lengths))

    def gather(self, dim: int, index: Value) -> Tensor:
        """`tk.take_along_axis`, with PyTorch's order of arguments."""
        return cast("Tensor", tk.ops.spellings.gather_along(self, dim, index))

    def norm(self, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
        """See `tk.linalg.vector_norm`."""
        return cast("Tensor", tk.linalg.vector_norm(self, axis=dim, keepdims=keepdim, ord=p))

    def contiguous(self) -> Tensor:
        """The Tensor itself if it is laid out in C order, else a copy that is."""
        return cast("Tensor", tk.ops.shapes.contiguous(self))

    def dim(self) -> int:
        return cast("Tensor", self).ndim

    def numel(self) -> int:
        return cast("Tensor", self).size

    def to(self, dtype: Any) -> Tensor:
        """`astype`, which gives the Tensor itself if it has that dtype already."""
        if isinstance(dtype, str) and dtype.startswith(("cpu", "cuda", "mps")):
            tk.ops.spellings.check_device(dtype)
            return self.cpu()
        return self.astype(dtype, copy=False)

    half, float, double = map(_cast_to, ("float16", "float32", "float64"))
    bool, int, long = map(_cast_to, ("bool", "int32", "int64"))

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return tk.ops.dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return tk.ops.dispatch.call_function(function, args, kwargs)

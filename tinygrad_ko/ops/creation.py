"""Functions that make new Tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.core.tensor import Tensor, as_array, as_operand
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops.elementwise import as_double, astype, floor, multiply, sign
from tinygrad_ko.ops.functions import log10
from tinygrad_ko.ops.shapes import as_shape, broadcast_to, moveaxis, reshape, with_slice

__all__ = [
    "arange", "array", "asarray", "empty", "empty_like", "eye", "from_numpy", "full", "full_like",
    "geomspace", "identity", "linspace", "logspace", "ones", "ones_like", "tensor", "tri", "zeros",
    "zeros_like",
]  # fmt: skip


def array(
    object: Any, dtype: DTypeLike | None = None, *, ndmin: int = 0, requires_grad: bool = False
) -> Tensor:
    """A copy of `object`. Unlike `Tensor(...)`, it keeps the graph of the Tensors in there.

    >>> x = tk.Tensor(2.0, requires_grad=True)
    >>> tk.array([x, x * x]).sum().backward()
    >>> x.grad
    Tensor(5.)
    """
    source = as_operand(object) if isinstance(object, list | tuple) else object
    if isinstance(source, Tensor):
        result: Tensor = astype(source, source.dtype if dtype is None else dtype)
        result._is_scalar = False
    else:
        result = Tensor(source, dtype=dtype)
    if result.ndim < ndmin:
        result = result.reshape((1,) * (ndmin - result.ndim) + result.shape).copy()
    return result.requires_grad_() if requires_grad else result


def asarray(a: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`a` itself if it is a Tensor of that dtype, else `array(a, dtype)`."""
    return a if isinstance(a, Tensor) and (dtype is None or a.dtype == dtype) else array(a, dtype)


def tensor(data: Any, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """`Tensor(data)`, as PyTorch spells it."""
    return Tensor(data, requires_grad, dtype)


from_numpy = tensor  # unlike PyTorch's, a copy


def _as_tensors(make: Any) -> Callable[..., Tensor]:
    @functools.wraps(make, assigned=("__name__", "__qualname__"), updated=())
    def create(*args: Any, requires_grad: bool = False, **kwargs: Any) -> Tensor:
        return Tensor(make(*args, **kwargs), requires_grad)

    create.__doc__ = f"`np.{make.__name__}` as a Tensor; it also takes `requires_grad`."
    return create


arange, eye, identity, tri = map(_as_tensors, (np.arange, np.eye, np.identity, np.tri))


def full(
    shape: Any, fill_value: Value, dtype: DTypeLike | None = None, *, requires_grad: bool = False
) -> Tensor:
    """A Tensor of `shape` that holds `fill_value`, to which gradients flow."""
    if isinstance(fill_value := as_operand(fill_value), Tensor):
        return array(broadcast_to(fill_value, shape), dtype, requires_grad=requires_grad)
    return Tensor(np.full(as_shape(shape), fill_value, dtype), requires_grad)


def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: Any = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full`, by default with the shape and dtype of `a`."""
    a = as_array(a)
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return full(shape, fill_value, dtype, requires_grad=requires_grad)


def _filled(name: str, value: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def new(shape: Any, *more: Any, dtype: Any = float, requires_grad: bool = False) -> Tensor:
        if more and isinstance(more[0], int | np.integer):
            shape = (shape, *more)
        elif more:
            (dtype,) = more
        return full(shape, value, np.dtype(dtype), requires_grad=requires_grad)

    def like(a: Value, dtype: Any = None, *, shape: Any = None, requires_grad: bool = False) -> Any:
        return full_like(a, value, dtype, shape=shape, requires_grad=requires_grad)

    new.__name__, like.__name__ = name, f"{name}_like"
    new.__doc__ = f"A Tensor of {value}s: `{name}((2, 3), dtype)` or `{name}(2, 3)`."
    like.__doc__ = f"A Tensor of {value}s, by default with the shape and dtype of `a`."
    return new, like


zeros, zeros_like = _filled("zeros", 0)
ones, ones_like = _filled("ones", 1)
empty, empty_like = _filled("empty", 0)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    requires_grad: bool = False,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, to which gradients flow."""
    start, stop = as_operand(start), as_operand(stop)
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        step = (multiply(stop, 1.0) - start) / max(num - endpoint, 1)
        points = start + reshape(np.arange(num, dtype=step.dtype), (-1,) + (1,) * step.ndim) * step
        if endpoint and num > 1:
            points = with_slice(points, astype(stop, points.dtype), key=(-1,))
        if dtype is not None and np.issubdtype(dtype, np.integer):
            points = floor(points)
        points = moveaxis(points, 0, axis)
    else:
        points, step = np.linspace(start, stop, num, endpoint, retstep=True, dtype=dtype, axis=axis)
    result = array(points, dtype, requires_grad=requires_grad)
    return (result, step) if retstep else result


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return asarray(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Tensor:
    """`num` numbers from `start` to `stop`, each the same multiple of the one before."""
    start, stop = as_double(start), as_double(stop)
    # In base 10 and with the ends as given, so that 1 to 1000 passes through exactly 10 and 100.
    direction = sign(start)
    points = direction * logspace(log10(start / direction), log10(stop / direction), num, endpoint)
    if num > 0:
        points = with_slice(points, astype(start, points.dtype), key=(0,))
    if endpoint and num > 1:
        points = with_slice(points, astype(stop, points.dtype), key=(-1,))
    return asarray(moveaxis(points, 0, axis), dtype)

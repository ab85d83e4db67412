"""Argument handling that several functional forms need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Value

Function = TypeVar("Function", bound=Callable[..., Any])


def floating(x: Value, like: Value = None) -> Value:
    """`x` as an array of floats. Integers and booleans take the dtype of `like`, or float32."""
    x = tk.as_array(x)
    if x.dtype.kind == "f":
        return x
    return tk.astype(x, like.dtype if like is not None and like.dtype.kind == "f" else np.float32)


def float_tensor(x: Value) -> tk.Tensor:
    """`floating`, as a Tensor."""
    return tk.as_tensor(floating(x))


def widened(x: Value) -> Value:
    """`x` in at least float32: sums and squares overflow half precision."""
    return x if x.dtype.itemsize >= 4 else tk.astype(x, np.float32)


def applied(function: Callable[..., Value], x: Value, inplace: bool, **params: Any) -> Value:
    """`function` of `x` as floats, which with `inplace` is written into `x`."""
    if inplace:
        return tk.apply_in_place(lambda x: function(floating(x), **params), x)
    return function(floating(x), **params)


#: Makes a function of elements, which needs no rule, one compiled op where its input is large.
pointwise = tk.compiled_when_large(32, row_axes=0)


def activation(
    slope: Callable[..., Value], work: int = 32, **fields: Any
) -> Callable[[Any], tk.Op]:
    """Make an elementwise function one op, whose derivative is `slope(out, x, **params)`."""
    as_op = tk.composite(
        lambda grad, out, x, **params: tk.chain(grad, slope(out, x, **params)),
        family=tk.Family.ELEMENTWISE,
        **fields,
    )
    return lambda body: tk.compiled_when_large(work)(as_op(body))


def shaped(x: Value, shape: tk.Shape) -> Value:
    """`x` in `shape`, with no op where it has that shape already."""
    return x if x.shape == shape else x.reshape(shape)


def with_shape(value: Value, shape: tk.Shape, what: str) -> Value:
    """`value` as an array, which must have exactly `shape`: broadcasting would hide a mistake."""
    value = tk.as_array(value)
    if value.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, but has {value.shape}.")
    return value


def named(function: Function, name: str) -> Function:
    """`function`, made by a factory, under the name that users know it by."""
    function.__name__ = function.__qualname__ = name
    return function


def refuse_options(owner: str, **options: object) -> None:
    """Refuse those of PyTorch's `options` that are switched on: only their defaults work here."""
    for name, value in options.items():
        if value:
            raise NotImplementedError(f"{owner} does not support {name}={value!r}. Leave it out.")

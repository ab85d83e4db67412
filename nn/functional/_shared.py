"""Argument handling that several functional forms need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Value

Function = TypeVar("Function", bound=Callable[..., Any])

BLOCK_SIZE = 2**19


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


def shaped(x: Value, shape: tk.Shape) -> Value:
    """`x` in `shape`, with no op where it has that shape already."""
    return x if x.shape == shape else x.reshape(shape)


def with_shape(value: Value, shape: tk.Shape, what: str) -> Value:
    """`value` as an array, which must have exactly `shape`: broadcasting would hide a mistake."""
    value = tk.as_array(value)
    if value.shape != shape:
        raise ValueError(f"{what} must have shape {shape}, but has {value.shape}.")
    return value


def add_into(fresh: Value, other: Value) -> Value:
    """`fresh + other`, reusing the memory of an ndarray that the caller has just computed."""
    if type(fresh) is np.ndarray and type(other) is np.ndarray and fresh.dtype == other.dtype:
        fresh += unrolled(other, fresh)
        return fresh
    return fresh + other


def unrolled(small: Value, x: Value) -> Value:
    """`small`, such as a bias, repeated over one example of a large ndarray `x`.

    Broadcasting it over the batch alone gives NumPy long inner loops.
    """
    if x.size < 2**16 or type(x) is not np.ndarray or type(small) is not np.ndarray:
        return small
    if len(x) < 4 or (small.ndim == x.ndim and len(small) > 1):
        return small
    return laid_out_like(np.broadcast_to(small, x[:1].shape), x[:1])


def laid_out_like(x: Value, model: Value) -> Value:
    """`x`, in the memory order of `model`. NumPy is several times slower on mixed orders."""
    if type(x) is not np.ndarray or type(model) is not np.ndarray or x.strides == model.strides:
        return x
    out = np.empty_like(model, x.dtype)
    out[...] = x
    return out


def blocks(x: Value, *others: Value, growth: int = 1) -> list[slice | None]:
    """Runs of the first axis whose temporaries, `growth` times their size, stay in the cache.

    That speeds up NumPy and bounds its memory. Tensors, which are being recorded or compiled,
    and small arrays stay whole, for which the list holds None.
    """
    size = x.size * growth
    if size < 2 * BLOCK_SIZE or not all(type(value) is np.ndarray for value in (x, *others)):
        return [None]
    step = max(len(x) * BLOCK_SIZE // size, 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def joined(function: Callable[..., Value], runs: list[slice | None], *arrays: Value) -> Value:
    """`function(*arrays)`, for a function that treats each index of the first axis on its own."""
    if len(runs) == 1:
        return function(*arrays)
    out = None
    for run in runs:
        part = function(*(array[run] for array in arrays))
        if out is None:
            out = np.empty_like(part, shape=(len(arrays[0]), *part.shape[1:]))
        out[run] = part
    return out


def named(function: Function, name: str) -> Function:
    """`function`, made by a factory, under the name that users know it by."""
    function.__name__ = function.__qualname__ = name
    return function


def refuse_options(owner: str, **options: object) -> None:
    """Refuse those of PyTorch's `options` that are switched on: only their defaults work here."""
    for name, value in options.items():
        if value:
            raise NotImplementedError(f"{owner} does not support {name}={value!r}. Leave it out.")

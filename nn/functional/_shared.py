"""Argument handling that several functional forms need."""

from __future__ import annotations

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Value


def floating(x: Value, like: Value = None) -> Value:
    """`x` as an array of floats. Integers and booleans take the dtype of `like`, or float32."""
    x = tk.as_array(x)
    if x.dtype.kind == "f":
        return x
    return tk.astype(x, like.dtype if like is not None and like.dtype.kind == "f" else np.float32)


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
        fresh += other
        return fresh
    return fresh + other

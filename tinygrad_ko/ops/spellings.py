"""PyTorch's names for things, wherever NumPy does not use them for something else."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops.arranging import array_split, unstack
from tinygrad_ko.ops.contraction import matmul
from tinygrad_ko.ops.elementwise import astype, copy, where
from tinygrad_ko.ops.functions import clip
from tinygrad_ko.ops.indexing import take_along_axis
from tinygrad_ko.ops.shapes import concatenate, cut, expand_dims, reshape, transpose
from tinygrad_ko.ops.statistics import argsort

__all__ = [
    "bmm", "cat", "chunk", "clamp", "clone", "flatten", "masked_fill", "mm", "permute", "topk",
    "unbind", "unsqueeze",
]  # fmt: skip

#: Functions for which `dim=` would bring along an expectation that NumPy's does not meet.
_DIFFERENCES = {
    **dict.fromkeys(("max", "min", "sort", "median"), "gives the values without their indices"),
    **dict.fromkeys(("var", "std"), "divides by n; pass ddof=1 for n - 1"),
    "split": "takes a number of parts or the places of the cuts, not lengths",
}


def accepting_dim(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, also taking `dim=` and `keepdim=` if it takes `axis=`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or "axis" not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return function

    @functools.wraps(function)
    def respelled(*args: Any, **kwargs: Any) -> Any:
        if "dim" not in kwargs and "keepdim" not in kwargs:
            return function(*args, **kwargs)
        if name in _DIFFERENCES:
            raise TypeError(
                f"Write axis= and keepdims= for tk.{name}. Unlike PyTorch's, it "
                f"{_DIFFERENCES[name]}. `from tinygrad_ko import torch` gives torch.{name}."
            )
        pairs = (("dim", "axis"), ("keepdim", "keepdims"))
        renamed = {ours: kwargs.pop(theirs) for theirs, ours in pairs if theirs in kwargs}
        return function(*args, **renamed, **kwargs)

    return respelled


def check_device(device: Any) -> None:
    """Refuse any device but the CPU."""
    if device is not None and str(device) != "cpu":
        raise ValueError(f"Tensors live on the device 'cpu', not on {device!r}.")


def accepting_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, also taking `device=`."""

    @functools.wraps(function)
    def respelled(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        check_device(device)
        return function(*args, **kwargs)

    return respelled


def flatten(a: ArrayLike, start_dim: int = 0, end_dim: int = -1) -> Value:
    """A copy of `a` with the axes from `start_dim` to `end_dim` merged."""
    a = as_array(a)
    start, end = (normalize_axis_index(axis, max(a.ndim, 1)) for axis in (start_dim, end_dim))
    if start > end:
        raise ValueError(f"flatten cannot start at axis {start} and end at axis {end}.")
    length = math.prod(a.shape[start : end + 1])
    return copy(reshape(a, (*a.shape[:start], length, *a.shape[end + 1 :])))


def chunk(a: ArrayLike, chunks: int, axis: int = 0) -> tuple[Value, ...]:
    """At most `chunks` parts of equal length, of which the last may be shorter."""
    if chunks < 1:
        raise ValueError(f"An array cannot be split into {chunks} chunks.")
    length = as_array(a).shape[axis]
    step = -(-length // chunks)
    return tuple(array_split(a, range(step, length, step) if length else chunks, axis))


def masked_fill(a: ArrayLike, mask: ArrayLike, value: ArrayLike) -> Value:
    """`a` with `value` wherever `mask` holds."""
    a = as_array(a)
    return where(mask, astype(value, a.dtype, copy=False), a)


class TopkResult(NamedTuple):
    values: Value
    indices: Value


def topk(a: ArrayLike, k: int, axis: int = -1, largest: bool = True) -> TopkResult:
    """The `k` largest or smallest elements along `axis`, in order, and their indices."""
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if not 0 <= k <= a.shape[axis]:
        raise ValueError(f"Cannot take {k} elements from axis {axis} of shape {a.shape}.")
    order = argsort(a, axis)
    indices = cut(cut(order, axis, None, None, -1) if largest else order, axis, 0, k)
    return TopkResult(take_along_axis(a, indices, axis), indices)


bmm = mm = matmul
cat, clamp, clone, permute, unbind, unsqueeze = (
    concatenate, clip, copy, transpose, unstack, expand_dims,
)  # fmt: skip

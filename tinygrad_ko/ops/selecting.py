"""Choosing elements by their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.modes import is_traced
from tinygrad_ko.core.tensor import Tensor, as_array, as_operand
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops import elementwise
from tinygrad_ko.ops.indexing import in_range, scatter_add, take
from tinygrad_ko.ops.shapes import ravel

__all__ = ["bincount", "choose", "compress", "extract", "nonzero", "piecewise", "select", "where"]


def nonzero(a: ArrayLike) -> tuple[Value, ...]:
    """For each axis, the indices of the elements that are not zero. It reads the values."""
    a = as_array(a)
    if isinstance(a, Tensor):
        return tuple(map(Tensor, a._read("nonzero, whose shape depends on the values,").nonzero()))
    return np.nonzero(a)


def where(condition: ArrayLike, x: ArrayLike | None = None, y: ArrayLike | None = None) -> Any:
    """`x` where `condition` holds and `y` elsewhere; with neither, `nonzero(condition)`.

    The three broadcast together. The branch that is not chosen gets a gradient of zero.

    >>> x = tk.array([-2.0, 3.0])
    >>> tk.where(x > 0, x, 0.5 * x)
    Tensor([-1., 3.])
    """
    if x is None and y is None:
        return nonzero(condition)
    return elementwise.where(condition, x, y)


def select(condlist: Sequence[Value], choicelist: Sequence[Value], default: Value = 0) -> Value:
    """The choice of the first condition that holds, or `default`."""
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = elementwise.where(condition, choice, default)
    return default


def piecewise(x: Value, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Value:
    """Each function or number where its condition holds, and a further one where none does.

    The last condition that holds wins. Unlike in NumPy, each function gets all of `x`.
    """
    x = as_array(x)
    conditions = condlist if isinstance(condlist, list | tuple) else [condlist]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"piecewise got {len(conditions)} conditions for {len(funclist)} pieces.")
    with np.errstate(all="ignore"):
        pieces = [piece(x, *args, **kw) if callable(piece) else piece for piece in funclist]
    otherwise = pieces[-1] if len(pieces) > len(conditions) else 0
    chosen = select(conditions[::-1], pieces[: len(conditions)][::-1], otherwise)
    return elementwise.astype(chosen, x.dtype)


def choose(a: Value, choices: Any, *, mode: str = "raise") -> Value:
    """For each index in `a`, the element of that choice. `mode` may be "raise", "wrap", "clip"."""
    first, *rest = options = [as_operand(choice) for choice in choices]
    a = in_range(a, len(options), mode)
    message = f"There are {len(options)} choices, so an index cannot be {{}}."
    a = elementwise.require(a, (a >= 0) & (a < len(options)), message)
    dtype = np.result_type(*[getattr(option, "dtype", option) for option in options])
    result = elementwise.where(a == 0, elementwise.astype(first, dtype, copy=False), dtype.type(0))
    for index, option in enumerate(rest, 1):
        result = elementwise.where(a == index, option, result)
    return result


def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None) -> Value:
    """The slices of `a` along `axis` for which the vector `condition` holds. It reads that."""
    if np.ndim(condition) != 1:
        raise ValueError(f"compress takes a vector of conditions, not shape {np.shape(condition)}.")
    return take(a, nonzero(condition)[0], axis)


def extract(condition: ArrayLike, arr: ArrayLike) -> Value:
    """`compress` of the flattened arrays."""
    return compress(ravel(condition), arr)


def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Value:
    """For each integer from 0 up, how often it is in `x`, or the sum of its `weights`.

    The length depends on the largest integer. Under `jit` and `vmap`, `minlength` must exceed that.
    """
    x = as_array(x)
    if x.ndim != 1 or (x.dtype.kind not in "iub" and x.size):
        raise TypeError(f"bincount takes a vector of integers, not {x.dtype} of shape {x.shape}.")
    x = elementwise.astype(x, np.int64, copy=False)
    weights = np.ones(x.shape, np.int64) if weights is None else elementwise.as_double(weights)
    if weights.shape != x.shape:
        raise ValueError(f"bincount got {len(x)} integers, but weights of shape {weights.shape}.")
    length, message = minlength, "bincount cannot count the negative number {}."
    if isinstance(x, Tensor) and is_traced() and minlength:
        message = (
            f"Under jit and vmap, bincount counts 0 to minlength - 1 = {length - 1}, not {{}}."
        )
    elif x.size:
        length = max(int(x.max()) + 1, minlength)
    x = elementwise.require(x, (x >= 0) & (x < length), message)
    return scatter_add(weights, x, shape=(length,))

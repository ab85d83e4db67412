"""Slices such as `x[i : i + 8]` in compiled code, where `i` varies and the length does not."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.tensor import Tensor, TensorLike, as_array
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import astype, maximum, minimum, where


def is_moving(item: Any) -> bool:
    """Whether `item` is a slice of which `jit` follows both ends."""
    if type(item) is not slice:
        return False
    follows = _may_vary(item.start) and _may_vary(item.stop)
    return follows and any(observer.is_trial for observer in current_mode.get().observers)


def _may_vary(end: Any) -> bool:
    if isinstance(end, Tensor):
        return end.shape == () and end.dtype.kind in "iu"
    return isinstance(end, TensorLike) and isinstance(end, int | np.signedinteger)


def as_index(item: Any) -> Value:
    """`item` as an array, which is an input of compiled code if `item` may vary."""
    if isinstance(item, TensorLike):
        item = item.as_operand(varies=True)
        return item.copy() if isinstance(item, Tensor) else as_array(item)  # no longer weakly typed
    return as_array(item)


def positions_of(item: slice, length: int) -> Value:
    """The positions that `item` takes from an axis. Their number has to stay the same."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("A slice's step cannot be zero.")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    start, stop = (_clamped(end, length, low, high) for end in (item.start, item.stop))
    count = max(operator.index(-((start - stop) // step)), 0)
    return as_index(start) + step * np.arange(count)


def _clamped(end: Any, length: int, low: int, high: int) -> Any:
    """As in `slice.indices`."""
    if isinstance(end, Tensor):
        end = astype(end, np.int64)
        return minimum(maximum(where(end < 0, end + length, end), low), high)
    end = end + length if end < 0 else end
    return low if end < low else high if end > high else end

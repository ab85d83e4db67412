"""Choosing elements by their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops import elementwise

__all__ = ["nonzero", "select", "where"]


def nonzero(a: Value) -> tuple[Value, ...]:
    """For each axis, the indices of the elements that are not zero. It reads the values."""
    a = as_array(a)
    if isinstance(a, Tensor):
        return tuple(map(Tensor, a._read("nonzero, whose shape depends on the values,").nonzero()))
    return np.nonzero(a)


def where(condition: Value, x: Value = None, y: Value = None) -> Any:
    """`x` where `condition` holds and `y` elsewhere; with neither, `nonzero(condition)`."""
    if x is None and y is None:
        return nonzero(condition)
    return elementwise.where(condition, x, y)


def select(condlist: Sequence[Value], choicelist: Sequence[Value], default: Value = 0) -> Value:
    """The choice of the first condition that holds, or `default`."""
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = elementwise.where(condition, choice, default)
    return default

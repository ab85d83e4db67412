"""Filling a large Tensor item by item, at a cost that does not grow with its size.

A write usually makes a new array, so that no saved value changes. Here the elements live in a
`Buffer`, and each write gives the Tensor a new window on it. If nothing else refers to the last
window, nobody can see the old values, and the buffer is changed in place. The nodes of the reads
and writes get windows of their own: their rules need only the shape.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko.graph import Array, Value
from tinygrad_ko.modes import current_mode

if TYPE_CHECKING:
    from tinygrad_ko.tensor import Tensor

#: Up to this many elements, a copy is as quick as the bookkeeping.
COPIED_SIZE = 512


class Buffer(np.ndarray[Any, Any]):
    """As a subclass, it stays the `base` of its windows alone: their views refer to the window."""


def assigned(target: Tensor, value: Value, key: tuple[Any, ...], views: int) -> Tensor:
    """`with_slice(target, value, key=key)`, for a `target` that is about to take the result."""
    with_slice = tk.ops.shapes.with_slice
    if target.size <= COPIED_SIZE or current_mode.get().observer is not None:
        return with_slice(target, value, key=key)
    buffer = target._array.base
    # The window's own references are the Tensor's, this call's and one for each of its `views`.
    if type(buffer) is not Buffer or sys.getrefcount(target._array) > 2 + views:
        buffer = target._array.view(Buffer).copy("K")
    buffer[key] = getattr(value, "_array", value)
    result = tk.recording.attach(with_slice, (target, value), {"key": key}, _window(buffer))
    if result._node is not None:
        result._node.value = result._node.args[0] = _window(buffer)
    return result


def separate(item: Tensor, buffer: Buffer) -> None:
    """Keep a small `item`, just read from a window on `buffer`, from holding on to that window."""
    if item.size * 4 <= buffer.size:
        item._array = item._array.copy("K")
        if item._node is not None:
            item._node.value, item._node.args[0] = item._array, _window(buffer)


def _window(buffer: Buffer) -> Array:
    return buffer.view(np.ndarray)

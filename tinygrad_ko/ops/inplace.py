"""In-place writes to Tensors, and to the Tensors that they are views of.

A write usually makes a new array, so that no saved value changes. A large Tensor that is filled
item by item would then cost its whole size each time. So its elements live in a `Storage`, and
each write gives the Tensor a new window on it. If nothing else refers to the last window, nobody
can see the old values, and the storage is changed in place. The nodes of the reads and writes get
windows of their own: their rules need only the shape.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.op import attach
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Value
from tinygrad_ko.core.views import install, refresh, tie, views_of
from tinygrad_ko.ops.elementwise import untracked_view
from tinygrad_ko.ops.shapes import sliced, with_slice

#: Up to this many elements, a copy is as quick as the bookkeeping.
COPIED_SIZE = 512


class Storage(np.ndarray[Any, Any]):
    """As a subclass, it stays the `base` of its windows alone: their views refer to the window."""


def snapshot(tensor: Tensor) -> Tensor:
    """The present values, which later updates of `tensor` leave as they are.

    A write to the snapshot changes `tensor` too, or is an error if `tensor` has moved on.
    """
    view: Tensor = untracked_view(tensor)
    _stop_following(view)
    return view


def _stop_following(view: Tensor) -> None:
    if view._view_of is not None and (followers := view._view_of.base._views):
        followers.pop(id(view), None)


def write(target: Tensor, value: Value, key: tuple[Any, ...] | None = None) -> None:
    """Overwrite `target`, or its part at a basic index, as NumPy does in place.

    `value` has the dtype of `target`. Without a `key`, it is a Tensor of the same shape.
    """
    snapshots, view = [], target  # these follow their bases only while their own write lasts
    while (link := view._view_of) is not None and link.base._array is link.base_array:
        if id(view) not in (link.base._views or ()):
            tie(view, link.op, link.base, link.params)
            snapshots.append(view)
        view = link.base
    try:
        _write(target, value, key)
    finally:
        for view in snapshots:
            _stop_following(view)


def _write(target: Tensor, value: Value, key: tuple[Any, ...] | None) -> None:
    records = current_mode.get().records
    if key is not None and target._view_of is not None:
        value, key = with_slice(target, value, key=key), None
    while target._view_of is not None:
        base, op, params = target._view_of.base, *target._view_of[2:]
        if base._array is not target._view_of.base_array:
            raise RuntimeError(
                "This Tensor is a view or a state_dict() entry of one that has been given new data "
                "since, so a write would not reach it. Take it again, or write to a .copy()."
            )
        is_data = op is untracked_view
        if records and not is_data and base.requires_grad and not target.requires_grad:
            raise RuntimeError(
                "This view was taken under no_grad(), so writing to it would cut the graph of the "
                "Tensor that it views. Write under no_grad() too, or take the view again."
            )
        assert op.write_back is not None
        target = base
        if op is sliced and base._view_of is None:
            key = params["key"]
        else:
            records = records and not is_data  # a write through `.data` is never recorded
            with using(records=records):
                value = op.write_back(base, value, **params)
    node = target._node
    if records and node is not None and node.requires_grad and node.op is None and node.owner:
        raise RuntimeError(
            "A leaf Tensor that requires a gradient cannot be changed in place while recording. "
            "Write inside `with tk.no_grad():`, through `.data`, or to a .copy()."
        )
    if key is not None:
        with using(records=records):
            value = _assigned(target, value, key, len(views_of(target, target._array)))
    previous = target._array
    install(target, value, records)
    refresh(target, previous, records)
    if key is not None and target._views:
        for view, op, _ in views_of(target, target._array):
            if op is sliced and not view._views:
                separate(view, target)


def _assigned(target: Tensor, value: Value, key: tuple[Any, ...], views: int) -> Tensor:
    """`with_slice(target, value, key=key)`, for a `target` that is about to take the result."""
    if target.size <= COPIED_SIZE or current_mode.get().observers:
        return with_slice(target, value, key=key)
    storage = target._array.base
    # The window's own references are the Tensor's, this call's and one for each of its `views`.
    if type(storage) is not Storage or sys.getrefcount(target._array) > 2 + views:
        storage = target._array.view(Storage).copy("K")
    storage[key] = getattr(value, "_array", value)
    result: Tensor = attach(with_slice, (target, value), {"key": key}, _window(storage))
    if result._node is not None:
        result._node.value = result._node.args[0] = _window(storage)
    return result


def separate(item: Tensor, whole: Tensor) -> None:
    """Keep a small `item`, just read from `whole`, from holding on to a window on its storage."""
    storage = whole._array.base
    if type(storage) is Storage and item.size * 4 <= storage.size:
        item._array = item._array.copy("K")
        if item._node is not None:
            item._node.value, item._node.args[0] = item._array, _window(storage)


def _window(storage: Storage) -> Array:
    return storage.view(np.ndarray)

"""Writes to Tensors. No array is changed under a node that saved it: a write makes a new one.

To give NumPy's results all the same, a view remembers its base. A write to the view is carried
up to the base, and from there down to all the base's other views.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tinygrad_ko.graph import Array, Op
from tinygrad_ko.modes import current_mode, using

if TYPE_CHECKING:
    from tinygrad_ko.tensor import Tensor


class ViewOf(NamedTuple):
    """A view is `op(base, **params)`, for as long as the base holds `base_array`."""

    base: Tensor
    base_array: Array
    op: Op
    params: dict[str, Any]


def link(view: Tensor, value: Any, op: Op, base: Tensor, params: dict[str, Any]) -> None:
    """Tie `view` to `base`, unless NumPy made `value` a scalar or a copy."""
    array = base._array
    if type(value) is np.ndarray and (
        array.flags.c_contiguous or np.may_share_memory(value, array)
    ):
        view._view_of = ViewOf(base, array, op, params)
        if base._views is None:
            base._views = {}
        base._views[id(view)] = weakref.ref(view)  # ids are reused, so dead entries do not pile up


def rebind(tensor: Tensor, value: Tensor, in_place: bool = False) -> None:
    """Give `tensor` the numbers of `value`, keeping its place in the graph."""
    observer = current_mode.get().observer
    if observer is not None:
        observer.write(tensor, value, in_place)
    tensor._array = value._array


def write(target: Tensor, value: Tensor) -> None:
    """Overwrite `target` with `value`, of the same shape and dtype, as NumPy does in place."""
    records = current_mode.get().records
    while target._view_of is not None:
        base, base_array, op, params = target._view_of
        if base._array is not base_array:
            raise RuntimeError(
                "This Tensor is a view of one that has been given new data since, so a write "
                "would not reach it. Take the view again, or write to a .copy()."
            )
        assert op.write_back is not None
        records = records and bool(op.rules)  # a write through `.data` is never recorded
        with using(records=records):
            target, value = base, op.write_back(base, value, **params)
    node = target._node
    if records and node is not None and node.requires_grad and node.op is None and node.owner:
        raise RuntimeError(
            "A leaf Tensor that requires a gradient cannot be changed in place while recording. "
            "Write inside `with tk.no_grad():`, through `.data`, or to a .copy()."
        )
    previous = target._array
    _install(target, value, records)
    refresh(target, previous, records)


def refresh(tensor: Tensor, previous: Array, records: bool = False) -> None:
    """Recompute the views that were taken of `tensor` while it held `previous`."""
    pending = [(tensor, previous)]
    while pending:
        base, previous = pending.pop()
        references, base._views = base._views or {}, None
        for reference in references.values():
            view = reference()
            if view is None or view._view_of is None or view._view_of.base_array is not previous:
                continue
            _, _, op, params = view._view_of
            pending.append((view, view._array))
            with using(records=records):
                _install(view, op(base, **params), records)
            link(view, view._array, op, base, params)


def _install(tensor: Tensor, value: Tensor, records: bool) -> None:
    rebind(tensor, value, in_place=True)
    if records and (value.requires_grad or tensor.requires_grad):
        tensor._node = value._node if value.requires_grad else None

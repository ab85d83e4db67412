"""Writes to Tensors. No array is changed under a node that saved it: a write makes a new one.

To give NumPy's results all the same, a view remembers its base. A write to the view is carried
up to the base, and from there down to all the base's other views.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import may_share_memory, ndarray

import tinygrad_ko as tk
from tinygrad_ko import filling
from tinygrad_ko.graph import Array, Op, Value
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
    if type(value) is ndarray and (array.flags.c_contiguous or may_share_memory(value, array)):
        tie(view, op, base, params)
    if type(array.base) is filling.Buffer and op is tk.ops.shapes.sliced:
        filling.separate(view, array.base)


def tie(view: Tensor, op: Op, base: Tensor, params: dict[str, Any]) -> None:
    """Make `view` a view of `base`."""
    view._view_of = tuple.__new__(ViewOf, (base, base._array, op, params))  # a third of the time
    if base._views is None:
        base._views = {}
    # Ids are reused, so dead entries do not pile up. A reused one goes to the end, because `jit`
    # needs views to be refreshed in the same order at each run.
    base._views.pop(id(view), None)
    base._views[id(view)] = weakref.ref(view)


def root_of(tensor: Tensor) -> Tensor:
    """The Tensor that a write to `tensor` reaches in the end."""
    while tensor._view_of is not None:
        tensor = tensor._view_of.base
    return tensor


def rebind(tensor: Tensor, value: Tensor, in_place: bool = False) -> None:
    """Give `tensor` the numbers of `value`, keeping its place in the graph."""
    observer = current_mode.get().observer
    if observer is not None:
        observer.write(tensor, value, in_place)
    tensor._array = value._array


def write(target: Tensor, value: Value, key: tuple[Any, ...] | None = None) -> None:
    """Overwrite `target`, or its part at a basic index, as NumPy does in place.

    `value` has the dtype of `target`. Without a `key`, it is a Tensor of the same shape.
    """
    records = current_mode.get().records
    if key is not None and target._view_of is not None:
        value, key = tk.ops.shapes.with_slice(target, value, key=key), None
    while target._view_of is not None:
        base, op, params = target._view_of.base, *target._view_of[2:]
        if base._array is not target._view_of.base_array:
            raise RuntimeError(
                "This Tensor is a view of one that has been given new data since, so a write "
                "would not reach it. Take the view again, or write to a .copy()."
            )
        is_data = op is tk.ops.untracked_view
        if records and not is_data and base.requires_grad and not target.requires_grad:
            raise RuntimeError(
                "This view was taken under no_grad(), so writing to it would cut the graph of the "
                "Tensor that it views. Write under no_grad() too, or take the view again."
            )
        assert op.write_back is not None
        target = base
        if op is tk.ops.shapes.sliced and base._view_of is None:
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
            value = filling.assigned(target, value, key, len(_views_of(target, target._array)))
    previous = target._array
    _install(target, value, records)
    refresh(target, previous, records)


def refresh(tensor: Tensor, previous: Array, records: bool = False) -> None:
    """Recompute the views that were taken of `tensor` while it held `previous`."""
    pending = [(tensor, previous)]
    while pending:
        base, previous = pending.pop()
        current, base._views = _views_of(base, previous), None
        for view, op, params in current:
            pending.append((view, view._array))
            with using(records=records):
                _install(view, op(base, **params), records)
            tie(view, op, base, params)


def _views_of(base: Tensor, array: Array) -> list[tuple[Tensor, Op, dict[str, Any]]]:
    return [
        (view, link.op, link.params)
        for reference in (base._views or {}).values()
        if (view := reference()) is not None
        and (link := view._view_of) is not None
        and link.base_array is array
    ]


def _install(tensor: Tensor, value: Tensor, records: bool) -> None:
    rebind(tensor, value, in_place=True)
    if records and (value.requires_grad or tensor.requires_grad):
        old, new = tensor._node, value._node if value.requires_grad else None
        if old is not None and new is not None and old.op is not None and old.owner is not None:
            old.owner, new.owner = None, old.owner  # `retain_grad` follows the Tensor
        tensor._node = new

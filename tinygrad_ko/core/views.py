"""Writes to Tensors. No array is changed under a node that saved it: a write makes a new one.

To give NumPy's results all the same, a view remembers its base. A write to the view is carried
up to the base, and from there down to all the base's other views.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy import may_share_memory, ndarray

from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.types import Array

if TYPE_CHECKING:
    from tinygrad_ko.core.op import Op
    from tinygrad_ko.core.tensor import Tensor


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


def tie(view: Tensor, op: Op, base: Tensor, params: dict[str, Any]) -> None:
    """Make `view` a view of `base`."""
    view._view_of = tuple.__new__(ViewOf, (base, base._array, op, params))  # quicker than ViewOf()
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
    for observer in current_mode.get().observers:
        observer.write(tensor, value, in_place)
    tensor._array = value._array


def refresh(tensor: Tensor, previous: Array, records: bool = False) -> None:
    """Recompute the views that were taken of `tensor` while it held `previous`."""
    pending = [(tensor, previous)]
    while pending:
        base, previous = pending.pop()
        current, base._views = views_of(base, previous), None
        for view, op, params in current:
            pending.append((view, view._array))
            with using(records=records):
                install(view, op(base, **params), records)
            tie(view, op, base, params)


def views_of(base: Tensor, array: Array) -> list[tuple[Tensor, Op, dict[str, Any]]]:
    """The views that were taken of `base` while it held `array`."""
    return [
        (view, link.op, link.params)
        for reference in (base._views or {}).values()
        if (view := reference()) is not None
        and (link := view._view_of) is not None
        and link.base_array is array
    ]


def install(tensor: Tensor, value: Tensor, records: bool) -> None:
    """Give `tensor` the numbers of `value` and, if recording, its place in the graph."""
    rebind(tensor, value, in_place=True)
    if records and (value.requires_grad or tensor.requires_grad):
        old, new = tensor._node, value._node if value.requires_grad else None
        if old is not None and new is not None and old.op is not None and old.owner is not None:
            old.owner, new.owner = None, old.owner  # `retain_grad` follows the Tensor
        tensor._node = new

"""Saving the state of plain Python objects, so that every call of a layer starts from it."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ko.checking.searching import attributes_of, slots_of
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array

#: These are shared with the rest of the program, or hold no state. `dry_run` restores Tensors.
_NOT_SAVED = (
    ModuleType,
    FunctionType,
    type,
    logging.Logger,
    Tensor,
    str,
    int,
    float,
    np.generic,
    type(None),
)


class Snapshot:
    """The attributes, items and array contents of `roots`, and of everything that they hold."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._arrays: list[tuple[Array, Array]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._members: list[Any] = []
        pending, seen = list(roots), {}
        while pending:
            item = pending.pop()
            if id(item) not in seen and not issubclass(type(item), _NOT_SAVED):
                seen[id(item)] = item
                pending += self._save(item)

    def _save(self, item: Any) -> list[Any]:
        """Save `item` alone, and return what it holds."""
        if isinstance(item, np.ndarray):
            if item.flags.writeable:
                self._arrays.append((item, item.copy()))
            return []
        if isinstance(item, dict | list | set | deque):
            saved = dict(item) if isinstance(item, dict) else list(item)
            self._containers.append((item, saved))
            return list(saved.values() if isinstance(saved, dict) else saved)
        if isinstance(item, tuple):
            return list(item)
        if isinstance(item, MethodType):
            return [item.__self__]
        attributes = attributes_of(item)
        members = [slot for slot in slots_of(item) if slot.name not in attributes]
        self._members += members
        return [attributes, *(slot.value for slot in members)]

    def restore(self) -> None:
        """Put everything back, in place."""
        for array, saved in self._arrays:
            array[...] = saved
        for container, saved in self._containers:
            if _identities(container) != _identities(saved):
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(saved)
        for slot in self._members:
            slot.assign(slot.value)


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]

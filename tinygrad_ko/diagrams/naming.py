"""The names that the user's program has for Tensors and arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tinygrad_ko.core.tensor import Tensor

Named = tuple[str, Any]

_MAX_ITEMS = 1000  # a longer list is a data set, not a list of weights
_MAX_NESTING = 2


def is_module(candidate: Any) -> bool:
    """Whether `candidate` is a network or a layer. The engine knows them by their methods."""
    return hasattr(type(candidate), "named_parameters")


def variables(namespaces: Iterable[Mapping[str, Any]]) -> list[Named]:
    """The Tensors and arrays that `namespaces` reach. Of two names, the better is first."""
    searched: set[int] = set()
    distinct = {id(namespace): namespace for namespace in namespaces}
    return [pair for namespace in distinct.values() for pair in _variables(namespace, searched)]


def _variables(namespace: Mapping[str, Any], searched: set[int]) -> list[Named]:
    public = [(name, value) for name, value in list(namespace.items()) if name[:1] != "_"]
    direct = [(name, value) for name, value in public if isinstance(value, Tensor | np.ndarray)]
    known = {id(value) for _, value in direct}
    preferred: list[Named] = []
    for name, value in public:
        members = list(_members(name, value, _MAX_NESTING, searched))
        # `params = [W, b]` should not rename W, but `for w in weights` should not name the last w.
        if is_module(value) or any(id(member) not in known for _, member in members):
            preferred += members
    return preferred + direct


def _members(name: str, holder: Any, nesting: int, searched: set[int]) -> Iterator[Named]:
    entries: Iterable[Named]
    if id(holder) in searched:
        return
    if is_module(holder):
        searched.add(id(holder))
        entries = itertools.chain(
            holder.named_parameters(), getattr(holder, "named_buffers", list)()
        )
    elif isinstance(holder, dict) and len(holder) <= _MAX_ITEMS:
        entries = ((key if type(key) is str else f"{name}[{key}]", x) for key, x in holder.items())
    elif isinstance(holder, list | tuple) and len(holder) <= _MAX_ITEMS:
        entries = ((f"{name}[{index}]", item) for index, item in enumerate(holder))
    elif name == "self":
        entries = getattr(holder, "__dict__", {}).items()
    else:
        return
    for key, item in entries:
        if isinstance(item, Tensor | np.ndarray):
            yield key, item
        elif nesting > 1:
            yield from _members(key, item, nesting - 1, searched)

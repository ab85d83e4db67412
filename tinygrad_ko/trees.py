"""Nested lists, tuples and dicts of values, taken apart and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from types import NoneType
from typing import Any, NamedTuple

#: Far above any real nesting of arguments; a container that holds itself reaches it at once.
MAX_DEPTH = 100
_BRANCHES = (list, tuple, dict)


class Structure(NamedTuple):
    """A tree without its leaves. `kind` is its type, or None for a leaf.

    Equal for trees of the same form.
    """

    kind: Any
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        """The tree with these leaves."""
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
        if self.kind is NoneType:
            return None
        items = [child._build(leaves) for child in self.children]
        if issubclass(self.kind, dict):
            return dict(zip(self.keys, items, strict=True))
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)

    def paths(self, prefix: str = "") -> list[str]:
        """How Python would reach each leaf, such as `[0]['w']`."""
        if self.kind is None:
            return [prefix]
        keys = self.keys or range(len(self.children))
        pairs = zip(keys, self.children, strict=True)
        return [path for key, child in pairs for path in child.paths(f"{prefix}[{key!r}]")]

    def match(self, tree: Any, what: str) -> list[Any]:
        """What `tree`, of the same form, holds in the place of each leaf."""
        return self._items(tree, what, spreads=False)

    def spread(self, tree: Any, what: str) -> list[Any]:
        """Like `match`, but a leaf of `tree` may stand for all the leaves of a branch."""
        return self._items(tree, what, spreads=True)

    def _items(self, tree: Any, what: str, spreads: bool) -> list[Any]:
        nested = isinstance(tree, _BRANCHES)
        if self.kind is NoneType:
            return []
        if self.kind is None and not (nested and spreads):
            return [tree]
        if self.kind is not None and not nested and spreads:
            return [leaf for child in self.children for leaf in child._items(tree, what, spreads)]
        keys = self.keys or range(len(self.children))
        found = set(tree if isinstance(tree, dict) else range(len(tree))) if nested else None
        if self.kind is None or found != set(keys):
            wanted, given = self.build(repeat("*")), flatten(tree)[1].build(repeat("*"))
            raise ValueError(f"Expected {what} in the form {wanted}, but got {given}.")
        pairs = zip(keys, self.children, strict=True)
        return [x for key, child in pairs for x in child._items(tree[key], what, spreads)]


LEAF = Structure(None)


def flatten(tree: Any, skip_none: bool = False) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, in order, and what is needed to rebuild it."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, skip_none, 0)


def _flatten(tree: Any, leaves: list[Any], skip_none: bool, depth: int) -> Structure:
    if tree is None and skip_none:
        return Structure(NoneType)
    if not isinstance(tree, _BRANCHES):
        leaves.append(tree)
        return LEAF
    if depth > MAX_DEPTH:
        raise ValueError(f"Lists, tuples and dicts may be nested at most {MAX_DEPTH} deep.")
    keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else ((), tree)
    children = [_flatten(item, leaves, skip_none, depth + 1) for item in items]
    return Structure(type(tree), keys, tuple(children))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return structure.build(map(function, leaves))

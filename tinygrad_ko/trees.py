"""Nested lists, tuples and dicts of values, taken apart and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

#: Far above any real nesting of arguments; a container that holds itself reaches it at once.
MAX_DEPTH = 100


class Structure(NamedTuple):
    """A tree without its leaves. `kind` is None for a leaf. Equal for trees of the same form."""

    kind: type | None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()

    def build(self, leaves: Iterable[Any]) -> Any:
        """The tree with these leaves."""
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None:
            return next(leaves)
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


LEAF = Structure(None)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, in order, and what is needed to rebuild it."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def _flatten(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if not isinstance(tree, list | tuple | dict):
        leaves.append(tree)
        return LEAF
    if depth > MAX_DEPTH:
        raise ValueError(f"Lists, tuples and dicts may be nested at most {MAX_DEPTH} deep.")
    keys, items = (tuple(tree), tree.values()) if isinstance(tree, dict) else ((), tree)
    return Structure(type(tree), keys, tuple([_flatten(x, leaves, depth + 1) for x in items]))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return structure.build(map(function, leaves))

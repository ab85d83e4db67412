"""Nested lists, tuples and dicts of values, taken apart and put together again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from inspect import ismemberdescriptor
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
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        if issubclass(self.kind, list | tuple):
            return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)
        tree = self.kind.__new__(self.kind)  # its `__init__` may want other arguments
        set_members(tree, dict(zip(self.keys, items, strict=True)))
        return tree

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


def members_of(branch: Any) -> dict[Any, Any]:
    """The items of a dict, a list or a tuple, or the attributes of another object."""
    if isinstance(branch, _BRANCHES):
        return dict(branch.items() if isinstance(branch, dict) else enumerate(branch))
    slots = [
        k for kind in type(branch).__mro__[:-1] for k, x in vars(kind).items() if _is_slot(k, x)
    ]
    members = {key: getattr(branch, key) for key in slots if hasattr(branch, key)}
    return members | getattr(branch, "__dict__", {})


def _is_slot(name: str, member: Any) -> bool:
    return ismemberdescriptor(member) and not name.startswith("__")


def set_members(branch: Any, members: dict[Any, Any]) -> None:
    """Make `members_of(branch)` equal to `members`, without running the code of a subclass."""
    if isinstance(branch, list):
        branch[:] = members.values()
    elif isinstance(branch, dict):
        kind: Any = OrderedDict if isinstance(branch, OrderedDict) else dict
        kind.clear(branch)
        for key, value in members.items():
            kind.__setitem__(branch, key, value)
    else:
        for key in members_of(branch).keys() - members.keys():
            object.__delattr__(branch, key)
        for key, value in members.items():
            object.__setattr__(branch, key, value)


def is_container(value: Any) -> bool:
    """Whether `value` is a list, a tuple or a dict."""
    return isinstance(value, _BRANCHES)


def flatten(
    tree: Any, skip_none: bool = False, is_branch: Callable[[Any], bool] = is_container
) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, in order, and what is needed to rebuild it.

    `is_branch` may also accept other objects, such as dataclasses, to go into their attributes.
    """
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, skip_none, is_branch, 0)


def _flatten(
    tree: Any, leaves: list[Any], skip_none: bool, is_branch: Callable[[Any], bool], depth: int
) -> Structure:
    if tree is None and skip_none:
        return Structure(NoneType)
    if not is_branch(tree):
        leaves.append(tree)
        return LEAF
    if depth > MAX_DEPTH:
        raise ValueError(f"Lists, tuples and dicts may be nested at most {MAX_DEPTH} deep.")
    keys, items = (), tree
    if not isinstance(tree, list | tuple):
        members = members_of(tree)
        keys, items = tuple(members), members.values()
    children = [_flatten(item, leaves, skip_none, is_branch, depth + 1) for item in items]
    return Structure(type(tree), keys, tuple(children))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return structure.build(map(function, leaves))

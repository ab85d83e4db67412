"""A call's arguments and results as trees."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture import purity
from tinygrad_ko.compiler.capture.guards import is_atom, same_items
from tinygrad_ko.core.dtypes import is_numeric
from tinygrad_ko.core.tensor import Tensor, needs_grad


def is_array(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, Tensor) or (
        issubclass(kind, np.ndarray | np.generic) and is_numeric(value)
    )


def is_container(value: Any) -> bool:
    """Whether an argument is taken apart. A subclass without arrays, such as a config, is not."""
    if type(value) in (tuple, list, dict, OrderedDict):
        return True
    if not issubclass(type(value), tuple | list | dict):
        return False
    return hasattr(type(value), "_fields") or any(map(is_array, trees.flatten(value)[0]))


def is_container_or_batch(value: Any) -> bool:
    """Also a dataclass that holds data, and otherwise only constants."""
    if type(value) in (np.ndarray, Tensor):
        return False
    if not hasattr(type(value), "__dataclass_fields__") or trees.is_container(value):
        return is_container(value)
    leaves = trees.flatten(trees.members_of(value))[0]
    is_data = all((is_array(x) and not needs_grad(x)) or is_atom(x) for x in leaves)
    return is_data and any(map(is_array, leaves))


def flatten(args: Any, kwargs: Any) -> tuple[list[Any], trees.Structure]:
    return trees.flatten((args, kwargs), is_branch=is_container_or_batch)


def is_record(value: Any) -> bool:
    """Whether a result can be made again from its attributes."""
    kind = type(value)
    if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
        return True
    bases = kind.__mro__[:-1]
    in_python = not any(purity.is_written_in_c(x) or purity.is_trusted(x.__module__) for x in bases)
    return bool(bases) and in_python


def branches(tree: Any, structure: trees.Structure) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Each container in `tree`, with what it holds now."""
    if structure.kind is not None:
        members = trees.members_of(tree)
        yield tree, members
        for member, child in zip(members.values(), structure.children, strict=True):
            yield from branches(member, child)


def has_changed(branch: Any, before: dict[Any, Any]) -> bool:
    now = trees.members_of(branch)
    return list(now) != list(before) or not same_items(now.values(), tuple(before.values()))

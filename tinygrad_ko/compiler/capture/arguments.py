"""A call's arguments and results as trees, and the same call made eagerly."""

from __future__ import annotations

import dataclasses
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture import purity
from tinygrad_ko.compiler.capture.guards import is_atom, same_items
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_numeric, needs_grad, to_numpy
from tinygrad_ko.core.types import Params, Value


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


def call_with_tensors(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Arrays become Tensors, as in a trace. What the function writes to them reaches the caller."""
    leaves, structure = flatten(args, kwargs)
    tensors = {id(leaf): as_tensor(leaf) for leaf in leaves if is_array(leaf)}
    given = [tensors.get(id(leaf), leaf) for leaf in leaves]
    converted = [(x, y, y._array) for x, y in zip(leaves, given, strict=True) if x is not y]
    if not converted:
        return function(*args, **kwargs)
    copy = structure.build(given)
    pairs = []
    if any(child.kind for part in structure.children for child in part.children):
        found = (branches(tree, structure) for tree in ((args, kwargs), copy))
        pairs = list(zip(*found, strict=True))
    result = function(*copy[0], **copy[1])
    for array, tensor, before in converted:
        if type(array) is np.ndarray and tensor._array is not before:
            array[...] = tensor.numpy()
    originals = {id(tensor): array for array, tensor, _ in converted}
    originals.update((id(branch), original) for (original, _), (branch, _) in pairs)
    for (original, _), (branch, before) in pairs:
        if has_changed(branch, before):
            members = trees.members_of(branch).items()
            trees.set_members(original, {key: originals.get(id(x), x) for key, x in members})
    return result


def with_arrays(result: Any) -> Any:
    """`result`, with each Tensor in it turned into an ndarray."""
    if isinstance(result, Tensor):
        return to_numpy(result)

    def holds_tensor(value: Any) -> bool:
        if not (trees.is_container(value) or is_record(value)) or id(value) in path:
            return isinstance(value, Tensor)
        path.add(id(value))
        return any(map(holds_tensor, trees.members_of(value).values()))

    def is_branch(value: Any) -> bool:
        path.clear()
        return not isinstance(value, Tensor) and holds_tensor(value)

    path: set[int] = set()
    leaves, structure = trees.flatten(result, is_branch=is_branch)
    return structure.build(to_numpy(x) if isinstance(x, Tensor) else x for x in leaves)


class TensorFinder(Observer):
    """Tells whether an eager call involves a Tensor, other than those made from its arrays."""

    traces = False

    def __init__(self) -> None:
        super().__init__()
        self._made_tensors = False
        self._others: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def create(self, tensor: Tensor) -> None:
        self._made_tensors = True

    def converted(self, tensor: Tensor) -> None:
        self._own[id(tensor)] = tensor

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        self._others.update((id(x), x) for x in tensors if id(x) not in self._own)
        self._own.update((id(x), x) for x in results)

    def found_any(self) -> bool:
        """The engine's own temporaries have gone by the end of the call, and state has not."""
        return self._made_tensors or bool(self._others)

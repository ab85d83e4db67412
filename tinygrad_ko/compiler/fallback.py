"""Runs a call of a `jit` function eagerly, taking and giving what compiled code would."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture.arguments import (
    branches,
    flatten,
    has_changed,
    is_array,
    is_record,
)
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, to_numpy
from tinygrad_ko.core.types import Params, Value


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

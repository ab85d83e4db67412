"""Learns which of the values that a function reads keep changing, and so should be inputs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture.arguments import is_array, is_container, is_container_or_batch
from tinygrad_ko.compiler.capture.guards import Guards
from tinygrad_ko.compiler.capture.places import Place
from tinygrad_ko.compiler.capture.symbols import can_be_symbol
from tinygrad_ko.compiler.capture.trials import Call
from tinygrad_ko.core.dtypes import check_dtype
from tinygrad_ko.core.tensor import Tensor

_MOST_PLACES = 4096  # each keeps its container alive


def _changes_to_vary(value: Any) -> float:
    """After how many changes a value becomes an input. An int is often a size, so it waits."""
    if can_be_symbol(value):
        return 1 if type(value) in (float, np.ndarray) else 2
    return 2 if type(value) is Tensor and not value.requires_grad else math.inf


class Inputs:
    """The history of one function's values."""

    def __init__(self) -> None:
        #: How often each value has changed, by its name in the user's terms.
        self.changes: Counter[str] = Counter()
        self._places: dict[tuple[int, Any], Place] = {}
        self._numbers_seen: dict[Hashable, set[float]] = defaultdict(set)

    def learn(self, guards: Guards) -> None:
        """Note what has changed since `guards` held."""
        broken = guards.broken()
        self.changes.update({condition.subject for condition in broken})
        for _, subject, _, place in broken:
            if place is not None and len(self._places) < _MOST_PLACES:
                value = place.get()
                if type(value) is int or self.changes[subject] >= _changes_to_vary(value):
                    self._places[place.identity] = place

    def _is_steady(self, key: Hashable, value: Any, changes: int) -> bool:
        """Notes `value`. `changes` were made before the first that was noted."""
        seen = self._numbers_seen[key]
        if len(seen) < 3:
            seen.add(value)
        return len(seen) - 1 + changes < _changes_to_vary(value)

    def attempts(
        self, function: Callable[..., Any], args: Any, kwargs: Any, most_tiny_tensors: float
    ) -> list[Call]:
        """The ways to trace this call, from the one with the most inputs to the plainest."""
        plain = _plain_call(function, args, kwargs, is_container_or_batch, most_tiny_tensors)
        numbers, steady = [], set[Hashable]()
        for index, leaf in enumerate(plain.leaves):
            if type(leaf) in (int, float) and self._is_steady(index, leaf, 0):
                steady.add(index)
            if type(leaf) is int or (type(leaf) is float and index not in steady):
                numbers.append(index)
        places = [p for p in self._places.values() if _changes_to_vary(p.get()) < math.inf]
        integers = [place for place in places if type(place.get()) is int]
        steady.update(p.identity for p in integers if self._is_steady(p.identity, p.get(), 1))
        attempts = [live := plain._replace(follows_live=True), plain]
        if numbers or places:
            tensors = [place for place in places if isinstance(place.get(), Tensor)]
            symbols = [place for place in places if can_be_symbol(place.get())]
            attempts.insert(
                0,
                live._replace(
                    numbers=numbers, tensor_places=tensors, symbol_places=symbols, steady=steady
                ),
            )
        whole = _plain_call(function, args, kwargs, is_container, most_tiny_tensors)
        return attempts + [whole] * (whole.structure != plain.structure)


def _plain_call(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    is_branch: Callable[[Any], bool],
    most_tiny_tensors: float,
) -> Call:
    leaves, structure = trees.flatten((args, kwargs), is_branch=is_branch)
    arrays = [index for index, leaf in enumerate(leaves) if is_array(leaf)]
    for index in arrays:
        check_dtype(leaves[index].dtype)
    return Call(function, leaves, structure, arrays, most_tiny_tensors=most_tiny_tensors)

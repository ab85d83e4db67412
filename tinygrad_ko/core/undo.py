"""Running a function, and then taking back what it did to Tensors and to random generators."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tinygrad_ko.core.modes import observing
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.tensor import Tensor

_SLOTS = ("_array", "_node", "_grad", "_view_of", "_views")


class Journal(Observer):
    """Remembers each Tensor as it was before its first change."""

    def __init__(self) -> None:
        super().__init__()
        self._before: dict[Tensor, list[Any]] = {}
        self._new: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def create(self, tensor: Tensor) -> None:
        self._new[id(tensor)] = tensor

    def is_new(self, tensor: Tensor) -> bool:
        """Whether the observed code made `tensor` itself."""
        return id(tensor) in self._new

    def remember(self, tensor: Tensor) -> None:
        """Have `restore` put `tensor` back as it is now."""
        if tensor not in self._before:
            self._before[tensor] = [getattr(tensor, slot) for slot in _SLOTS]

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self.remember(tensor)

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        self.remember(tensor)

    def restore(self) -> None:
        """Undo all changes."""
        for tensor, state in self._before.items():
            for slot, value in zip(_SLOTS, state, strict=True):
                setattr(tensor, slot, value)


class _DryRun(Journal):
    traces = False

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        # A table or a weight that is made and filled on the first call must stay filled. An
        # optimizer's new state, which takes its values through `.data`, goes back to its start.
        if not (self.is_new(tensor) and (in_place or tensor.requires_grad)):
            self.remember(tensor)


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, no Tensor has changed."""
    journal = Journal()
    try:
        with observing(journal):
            yield
    except BaseException:
        journal.restore()
        raise


@contextmanager
def dry_run(generators: Iterable[Any] = ()) -> Iterator[Journal]:
    """Run a block, then put back every Tensor's values and `.grad`, and the random state."""
    journal = _DryRun()
    states = [(generator, state_of(generator)) for generator in generators or (np.random, random)]
    try:
        with observing(journal):
            yield journal
    finally:
        journal.restore()
        for generator, state in states:
            set_state_of(generator, state)


def state_of(generator: Any) -> Any:
    """Of one of NumPy's bit generators or legacy generators, or of one of Python's."""
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    numpy = hasattr(generator, "get_state")
    return generator.get_state(legacy=False) if numpy else generator.getstate()


def set_state_of(generator: Any, state: Any) -> None:
    """Go back to what `state_of` gave."""
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)

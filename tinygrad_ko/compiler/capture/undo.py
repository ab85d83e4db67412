"""Takes back what a function did to Tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tinygrad_ko.modes import Observer, observing
from tinygrad_ko.tensor import Tensor


class Journal(Observer):
    """Remembers each Tensor's value and gradient from before its first change."""

    def __init__(self) -> None:
        self.written: dict[Tensor, tuple[Any, ...]] = {}
        self.grads_before: dict[Tensor, Any] = {}

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self.written.setdefault(tensor, (tensor._array, tensor._node, tensor._view_of))

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        self.grads_before.setdefault(tensor, tensor._grad)

    def undo(self) -> None:
        for tensor, before in self.written.items():
            tensor._array, tensor._node, tensor._view_of = before
        for tensor, grad in self.grads_before.items():
            tensor._grad = grad


@contextmanager
def all_or_nothing() -> Iterator[Journal]:
    """If the block raises, no Tensor has changed."""
    journal = Journal()
    try:
        with observing(journal):
            yield journal
    except BaseException:
        journal.undo()
        raise

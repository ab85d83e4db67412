"""`PackedSequence`: a batch of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Array, Tensor


class PackedSequence:
    """Sequences that a recurrent layer follows only to their own ends.

    It shows PyTorch's four fields, but keeps the sequences padded, (T, N, ...), with their lengths.
    So no shape depends on the lengths, and `jit` compiles one program for all of them.
    """

    padded: Tensor
    lengths: Tensor
    _is_sorted: bool

    def __init__(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> None:
        sizes = np.asarray(batch_sizes)
        steps, owners = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
        owners = owners if sorted_indices is None else np.asarray(sorted_indices)[owners]
        self.padded = padded_at(data, (steps, owners), (len(sizes), sizes[0]))
        self.lengths, self._is_sorted = Tensor(np.bincount(owners)), sorted_indices is None

    @classmethod
    def of(cls, padded: Tensor, lengths: Tensor, is_sorted: bool) -> PackedSequence:
        """The first `lengths[i]` steps of each sequence i of `padded`."""
        packed = object.__new__(cls)
        packed.padded, packed.lengths, packed._is_sorted = padded, lengths, is_sorted
        return packed

    def holding(self, padded: Tensor) -> PackedSequence:
        """Other sequences of the same lengths."""
        return self.of(padded, self.lengths, self._is_sorted)

    def mask(self) -> Tensor:
        """Which steps exist, in a shape that broadcasts against `padded`."""
        exists = self.lengths > np.arange(len(self.padded))[:, None]
        return exists.reshape(exists.shape + (1,) * (self.padded.ndim - 2))

    @property
    def data(self) -> Tensor:
        """The first steps of all sequences, longest first, then their second steps, and so on."""
        order = self.lengths.argsort(descending=True)
        return self.padded[:, order][self.mask().flatten(1)[:, order]]

    @property
    def batch_sizes(self) -> Tensor:
        """For each step, how many sequences have it."""
        return self.mask().flatten(1).sum(1)[: int(self.lengths.max())]

    @property
    def sorted_indices(self) -> Tensor | None:
        """The places in the batch from the longest sequence to the shortest; None if in order."""
        return None if self._is_sorted else self.lengths.argsort(descending=True)

    @property
    def unsorted_indices(self) -> Tensor | None:
        """The permutation that undoes `sorted_indices`."""
        return None if (order := self.sorted_indices) is None else order.argsort()

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter((self.data, self.batch_sizes, self.sorted_indices, self.unsorted_indices))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return f"PackedSequence(data={self.data}, batch_sizes={self.batch_sizes})"

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """The sequences after `Tensor.to`."""
        return self.holding(self.padded.to(*args, **kwargs))


def padded_at(rows: Tensor, places: tuple[Array, ...], shape: tk.Shape, fill: float = 0) -> Tensor:
    """A table of `shape` that has each of `rows` at its place, and `fill` elsewhere."""
    sources = np.full(shape, len(rows))
    sources[places] = np.arange(len(rows))
    return tk.as_tensor(tk.concatenate([rows, rows.new_full((1, *rows.shape[1:]), fill)]))[sources]

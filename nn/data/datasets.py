"""Collections of examples, and ways to split and join them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nn.data.seeding import Generator, numpy_generator
from tinygrad_ko import Array, Tensor

Example = TypeVar("Example", covariant=True)


class Indexable(Protocol[Example]):
    """A Dataset, a list or an array."""

    def __getitem__(self, index: int, /) -> Example: ...


def length_of(dataset: Any) -> int:
    if not hasattr(dataset, "__len__"):
        raise TypeError(
            f"{type(dataset).__name__} must define __len__, the number of its examples."
        )
    return len(dataset)


class Dataset(Generic[Example]):
    """Examples by number. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> Example:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __add__(self, other: Any) -> Dataset[Example]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Example]):
    """A stream of examples. A subclass defines `__iter__`.

    Each worker of a `DataLoader` iterates over its own copy: use `get_worker_info` to share out.
    """

    def __iter__(self) -> Iterator[Example]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def __add__(self, other: Any) -> Dataset[Example]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Example `i` is the tuple of row `i` of each Tensor or array. A memory map stays on disk."""

    def __init__(self, *tensors: Tensor | ArrayLike) -> None:
        self.tensors: tuple[Tensor | Array, ...] = tuple(
            x if isinstance(x, Tensor) else np.asanyarray(x) for x in tensors
        )
        if len({x.shape[:1] for x in self.tensors}) != 1 or not self.tensors[0].ndim:
            shapes = [x.shape for x in self.tensors]
            raise ValueError(f"A TensorDataset needs arrays of equal length, but got {shapes}.")

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Example]):
    """The examples of `dataset` at `indices`."""

    def __init__(
        self, dataset: Indexable[Example], indices: Sequence[int] | Array | Tensor
    ) -> None:
        self.dataset = dataset
        self.indices: Sequence[int] = (
            indices.tolist() if isinstance(indices, Tensor | np.ndarray) else indices
        )
        if len(self.indices) and isinstance(self.indices[0], bool | np.bool_):
            raise TypeError("A Subset takes indices, not a mask. Pass np.flatnonzero(mask).")

    def __getitem__(self, index: int) -> Example:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Example]):
    """The examples of several datasets, one after another."""

    def __init__(self, datasets: Iterable[Indexable[Example]]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(part, IterableDataset) for part in self.datasets):
            raise ValueError(
                "ConcatDataset joins datasets with indices. For streams, use ChainDataset."
            )
        self.cumulative_sizes = list(itertools.accumulate(map(length_of, self.datasets)))

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ChainDataset(IterableDataset[Example]):
    """The examples of several streams, one after another."""

    def __init__(self, datasets: Iterable[Iterable[Example]]) -> None:
        self.datasets = list(datasets)

    def __iter__(self) -> Iterator[Example]:
        return itertools.chain.from_iterable(self.datasets)

    def __len__(self) -> int:
        return sum(map(length_of, self.datasets))


def random_split(
    dataset: Indexable[Example], lengths: Sequence[float], generator: Generator = None
) -> list[Subset[Example]]:
    """Disjoint random parts. `lengths` are counts that sum to the length, or shares of 1.

    >>> [len(part) for part in nn.data.random_split(range(10), [0.8, 0.2])]
    [8, 2]
    """
    total = length_of(dataset)
    if min(lengths) >= 0 and math.isclose(sum(lengths), 1):
        counts = [math.floor(total * share) for share in lengths]
        for place in range(total - sum(counts)):
            counts[place % len(counts)] += 1
    elif min(lengths) >= 0 and sum(lengths) == total and not any(n % 1 for n in lengths):
        counts = list(map(int, lengths))
    else:
        raise ValueError(
            f"The lengths {list(lengths)} sum neither to 1 nor to the {total} examples."
        )
    order = numpy_generator(generator).permutation(total)
    return [Subset(dataset, part) for part in np.split(order, np.cumsum(counts)[:-1])]

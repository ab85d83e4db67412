"""The orders in which a `DataLoader` takes examples. A random one draws anew for each epoch."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nn.data.datasets import length_of
from nn.data.seeding import Generator, numpy_generator
from tinygrad_ko import Array, Tensor

Index = TypeVar("Index", covariant=True)
Item = TypeVar("Item")


def check_count(name: str, count: object, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"{name} must be a whole number from {least} up, but is {count!r}.")


class Sampler(Generic[Index]):
    """The base of all samplers. A subclass defines `__iter__`, and `__len__` if it can."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class SequentialSampler(Sampler[int]):
    """Each index in turn."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return length_of(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` indices, by default all. Without `replacement`, none recurs before all came."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator = None,
    ) -> None:
        self.data_source, self.replacement = data_source, replacement
        self.num_samples, self.generator = num_samples, generator
        if not length_of(data_source):
            raise ValueError("The dataset is empty, so there is nothing to sample.")
        check_count("num_samples", len(data_source) if num_samples is None else num_samples)

    def __iter__(self) -> Iterator[int]:
        rng, size, count = numpy_generator(self.generator), len(self.data_source), len(self)
        if self.replacement:  # in blocks, as a huge count is the usual way to ask for no end
            blocks = (rng.integers(size, size=min(count, 4096)) for _ in range(0, count, 4096))
        else:
            blocks = (rng.permutation(size) for _ in range(0, count, size))
        return itertools.islice(map(int, itertools.chain.from_iterable(blocks)), count)

    def __len__(self) -> int:
        return self.num_samples or len(self.data_source)


class SubsetRandomSampler(Sampler[int]):
    """The given indices, shuffled."""

    def __init__(
        self, indices: Sequence[int] | Array | Tensor, generator: Generator = None
    ) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return map(int, numpy_generator(self.generator).permutation(np.asarray(self.indices)))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn in proportion to its weight."""

    def __init__(
        self,
        weights: Tensor | ArrayLike,
        num_samples: int,
        replacement: bool = True,
        generator: Generator = None,
    ) -> None:
        check_count("num_samples", num_samples)
        self.weights = np.array(weights, np.float64)
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        if self.weights.ndim != 1 or not ((self.weights >= 0) & (self.weights < np.inf)).all():
            raise ValueError("weights must have a finite number from 0 up for each example.")
        if np.count_nonzero(self.weights) < (1 if replacement else num_samples):
            raise ValueError(f"Too few weights are positive to draw {num_samples} samples.")

    def __iter__(self) -> Iterator[int]:
        rng, shares = numpy_generator(self.generator), self.weights / self.weights.sum()
        return map(int, rng.choice(len(shares), self.num_samples, self.replacement, shares))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Item]]):
    """The indices of `sampler`, in lists of `batch_size`. The last is shorter, or is dropped."""

    def __init__(self, sampler: Iterable[Item], batch_size: int, drop_last: bool) -> None:
        check_count("batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Item]]:
        items = iter(self.sampler)
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(length_of(self.sampler), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

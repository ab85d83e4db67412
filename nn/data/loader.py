"""`DataLoader`: a dataset's examples in batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

import numpy as np

from nn.data.collation import as_batch, default_collate, default_convert
from nn.data.datasets import Indexable, IterableDataset, Subset, TensorDataset, length_of
from nn.data.samplers import BatchSampler, RandomSampler, SequentialSampler, check_count
from nn.data.seeding import Generator, PrivateStream, draw_seed
from nn.data.workers import Fetcher, Workers

Example = TypeVar("Example", covariant=True)


class _IndexFetcher:
    is_stream = False

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, is_batched

    def begin(self) -> None:
        pass

    def __call__(self, task: Any) -> list[Any]:
        dataset: Any = self.dataset
        if not self._is_batched:
            return [self._collate(dataset[task])]
        while type(dataset) is Subset:
            task = [dataset.indices[index] for index in task]
            dataset = dataset.dataset
        if type(dataset) is TensorDataset and self._collate is default_collate:  # all rows at once
            return [list(map(as_batch, dataset[np.asarray(task)]))]
        if hasattr(dataset, "__getitems__"):
            return [self._collate(dataset.__getitems__(task))]
        return [self._collate([dataset[index] for index in task])]


class _StreamFetcher:
    is_stream = True

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batches: Iterable[Any]) -> None:
        self.dataset, self._collate, self._batches = dataset, collate, batches

    def begin(self) -> None:
        self._ahead = iter(self._batches)

    def __call__(self, task: None) -> list[Any]:
        return [self._collate(batch) for batch in itertools.islice(self._ahead, 1)]


class DataLoader(Generic[Example]):
    """Iterates over `dataset` in batches of Tensors, once for each `iter`.

    Args:
        batch_size: With None, examples come one by one, as they are.
        shuffle, sampler, batch_sampler: The order: random; by indices; or by lists of indices.
        num_workers: Processes that make batches ahead. With 0, they are made when asked for.
        collate_fn: Joins a list of examples to a batch. By default `default_collate`.
        pin_memory: Has no effect, as there is no other device.
        timeout: The longest wait for a worker's batch, in seconds. 0 is for ever.
        worker_init_fn: Called in each worker with its number, after it has been seeded.
        generator: Decides the shuffling and the workers' seeds. By default `tk.manual_seed` does.
        prefetch_factor: Batches that each worker makes ahead; by default 2.
        persistent_workers: Whether the workers stay from one epoch to the next.

    In each epoch, each worker gets new seeds of its own for `tk`, `np.random` and `random`.

    >>> dataset = nn.data.TensorDataset(np.zeros((5, 3)), np.arange(5))
    >>> [(x.shape, t.tolist()) for x, t in nn.data.DataLoader(dataset, batch_size=3)]
    [((3, 3), [0, 1, 2]), ((2, 3), [3, 4])]
    """

    def __init__(
        self,
        dataset: Indexable[Example],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        self._workers: Workers | None = None
        check_count("num_workers", num_workers, least=0)
        check_count("prefetch_factor", 2 if prefetch_factor is None else prefetch_factor)
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > 1:
            raise ValueError("shuffle, sampler and batch_sampler each set the order. Pass one.")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("batch_sampler makes the batches, so pass no batch_size or drop_last.")
        self._is_stream = isinstance(dataset, IterableDataset)
        if self._is_stream and orders:
            raise ValueError("An IterableDataset has no indices. Shuffle inside its __iter__.")
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(f"A DataLoader takes a Dataset, not a {type(dataset).__name__}.")
        self.dataset = examples = cast("Any", dataset)
        if sampler is None and not self._is_stream:
            sampler = RandomSampler(examples) if shuffle else SequentialSampler(examples)
        self.sampler: Iterable[Any] = examples if sampler is None else sampler
        self.batch_size = batch_size if batch_sampler is None else None
        if self.batch_size is not None:
            batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        self.batch_sampler, self.drop_last = batch_sampler, drop_last
        self.collate_fn = collate_fn or (
            default_convert if batch_sampler is None else default_collate
        )
        self.num_workers, self.timeout, self.generator = num_workers, timeout, generator
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context
        self.prefetch_factor, self.persistent_workers = prefetch_factor or 2, persistent_workers

    @property
    def _order(self) -> Iterable[Any]:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return length_of(self._order)

    def __iter__(self) -> Iterator[Any]:
        return self._epoch(draw_seed(self.generator))

    def _epoch(self, seed: int) -> Iterator[Any]:
        fetch: Fetcher
        tasks: Iterator[Any]
        if self._is_stream:
            fetch = _StreamFetcher(self.dataset, self.collate_fn, self._order)
            tasks = itertools.repeat(None)
        else:
            fetch = _IndexFetcher(self.dataset, self.collate_fn, self.batch_sampler is not None)
            # Drawn apart, so that the order is the same with any number of workers.
            tasks = PrivateStream(seed).iterate(self._order)
        if self.num_workers:
            yield from self._from_workers(fetch, tasks, seed)
            return
        fetch.begin()
        yield from itertools.chain.from_iterable(itertools.takewhile(bool, map(fetch, tasks)))

    def _from_workers(self, fetch: Fetcher, tasks: Iterator[Any], seed: int) -> Iterator[Any]:
        workers, self._workers = self._workers, None
        if workers is None:
            context = self.multiprocessing_context
            workers = Workers(fetch, self.num_workers, self.worker_init_fn, context)
        try:
            yield from workers.batches(tasks, seed, self.prefetch_factor, self.timeout)
            if self.persistent_workers:  # only after a whole epoch, when none has work left
                self._workers = workers
        finally:
            if self._workers is not workers:
                workers.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None}

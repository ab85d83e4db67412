"""Where batches come from. They are handed out in stretches that can be gone through again."""

from __future__ import annotations

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import tinygrad_ko as tk
from nn.data import DataLoader, Dataset, IterableDataset, TensorDataset
from nn.data.samplers import check_count
from nn.data.seeding import PrivateStream, draw_seed
from nn.module import Module
from nn.training.forms import Form
from tinygrad_ko import Array

#: The model's inputs and then any targets, as a `Form` lays them out.
Batch: TypeAlias = tuple[Any, ...]
Order: TypeAlias = Array | range
#: Gives the same batches each time it is called.
Stretch: TypeAlias = Callable[[], Iterator[Batch]]
Data: TypeAlias = Dataset[Any] | Iterable[Any] | Callable[[int], Iterable[Any]]

_CHECKED_BYTES = 2**28  # of each array, for its checksum
_GATHERED_BYTES = 2**17  # small batches are gathered many at a time, but within the cache
_PASSED_BYTES = 2**28  # `tk.jit` copies its arguments for a call that it has to repeat eagerly
_KEPT_BYTES = 2**24  # of a stream's batches, for going through them again


class Rows:
    """`array[indices]`, not yet read: a rank reads its own slice, and a compiled step all of it."""

    def __init__(self, array: Array, indices: Order, dtype: np.dtype[Any]) -> None:
        self.array, self.indices, self._dtype = array, indices, dtype
        #: Whether compiled code can take `array` as it is.
        self.is_plain = (
            type(indices) is not range
            and array.dtype == dtype
            and array.flags.c_contiguous
            and array.nbytes <= _PASSED_BYTES
        )

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def shape(self) -> tk.Shape:
        return (len(self.indices), *self.array.shape[1:])

    def __getitem__(self, part: slice) -> Array:
        array, indices = self.array, self.indices[part]
        if isinstance(indices, range):
            rows = array[indices.start : indices.stop]
        else:  # `take` is the quicker, but would first copy the whole of a strided array
            rows = array.take(indices, 0) if array.flags.c_contiguous else array[indices]
        return np.ascontiguousarray(rows, self._dtype)


def are_plain_rows(batch: Batch) -> bool:
    return type(batch[0]) is Rows and all(rows.is_plain for rows in batch)


def read_rows(batch: Batch) -> Batch:
    """`batch` as arrays, if it is of `Rows`."""
    return tuple([rows[:] for rows in batch]) if type(batch[0]) is Rows else batch


class Options(NamedTuple):
    """How to make batches. `lazy` asks for `Rows`, and `seed` decides all that is random."""

    dtype: np.dtype[Any]
    batch_size: int
    lazy: bool = False
    shuffle: bool = False
    drop_last: bool = False
    seed: int | None = None


def _dtype_for(array: Array, floats: np.dtype[Any]) -> np.dtype[Any]:
    return array.dtype if array.dtype.kind in "iubc" else floats


class Arrays:
    """Batches of rows. The order of an epoch follows from `seed` and its number alone."""

    single_pass = False

    def __init__(self, arrays: Batch, form: Form, options: Options) -> None:
        self.form, self.seed = form, options.seed if options.shuffle else None
        batch_size, drop_last = options.batch_size, options.drop_last
        self._arrays, self._size, self._lazy = arrays, batch_size, options.lazy
        self._dtypes = [_dtype_for(array, options.dtype) for array in arrays]
        rows = len(arrays[0])
        self._used = rows - rows % batch_size if drop_last else rows
        if not self._used:
            raise ValueError(f"drop_last leaves none of {rows} rows in batches of {batch_size}.")
        self._ahead: Order = range(0)
        self.length: int | None = -(-self._used // batch_size)
        self.summary = f"{rows} rows in batches of {batch_size}"

    def sample(self) -> Batch:
        """A batch of rows from all over the data, which may be sorted."""
        return read_rows(self._rows(self._spread(self._size)))

    def sample_targets(self) -> Array:
        """More rows than a batch has, so that a rare kind of row is among them."""
        count = max(self._size, 2**20 // max(self._arrays[-1][:1].size, 1))
        return np.asarray(self._rows(self._spread(count))[-1][:])

    def _spread(self, most: int) -> Array:
        count = len(self._arrays[0])
        return np.linspace(0, count - 1, min(most, count)).astype(int)

    def checksums(self) -> list[int]:
        """Of each array: of all its rows, or of rows from all over a huge one."""
        sums = []
        for array, dtype in zip(self._arrays, self._dtypes, strict=True):
            rows = Rows(
                array, self._spread(_CHECKED_BYTES // max(array[:1].size * 8, 1) + 1), dtype
            )
            blocks = np.linspace(0, len(rows), 65).astype(int).tolist()
            sums.append(_checksum(rows[a:b] for a, b in itertools.pairwise(blocks)))
        return sums

    def begin(self, epoch: int, skip: int) -> None:
        """Go to batch `skip` of `epoch`."""
        order: Order = range(len(self._arrays[0]))
        if self.seed is not None:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(order))
        self._ahead = order[skip * self._size : self._used]

    def take(self, count: int) -> Stretch | None:
        """Up to `count` next batches, or None at the end of the epoch."""
        indices, self._ahead = self._ahead[: count * self._size], self._ahead[count * self._size :]
        return functools.partial(self._batches, indices) if len(indices) else None

    def close(self) -> None:
        """Arrays hold nothing open."""

    def _rows(self, indices: Order) -> Batch:
        return tuple(map(Rows, self._arrays, itertools.repeat(indices), self._dtypes))

    def _batches(self, indices: Order) -> Iterator[Batch]:
        size = self._size
        batch_bytes = size * sum(array[:1].nbytes for array in self._arrays)
        block = size if self._lazy else size * max(_GATHERED_BYTES // max(batch_bytes, 1), 1)
        for start in range(0, len(indices), block):
            chosen = self._rows(indices[start : start + block])
            if block == size:
                yield chosen
                continue
            parts = read_rows(chosen)
            count, rest = divmod(len(parts[0]), size)
            stacked = (x[: count * size].reshape(count, size, *x.shape[1:]) for x in parts)
            yield from zip(*stacked, strict=True)
            if rest:
                yield tuple(part[-rest:] for part in parts)


class Stream:
    """Batches from an iterable, or from a function that gives one for each epoch's number.

    With a `seed`, each epoch draws from a random stream of its own. It can then be made again, on
    another rank or after resuming, whatever the model has drawn.
    """

    summary = "a stream of batches"

    def __init__(self, data: Any, form_for: Callable[[Any], Form], options: Options) -> None:
        self._data, self._form_for, self._dtype = data, form_for, options.dtype
        self.seed = options.seed
        self._form: Form | None = None
        self._random: PrivateStream | None = None
        self._ahead: Iterator[Any] = iter(())
        self._next: Batch | None = None
        self._unread: tuple[int, int | None] | None = None  # the epoch, and its seed
        self.single_pass = isinstance(data, Iterator)
        self.length: int | None = None
        with suppress(TypeError):  # a loader of a stream has a __len__ that fails
            self.length = len(data)

    @property
    def form(self) -> Form:
        if self._form is None:
            self.sample()
        assert self._form is not None
        return self._form

    def sample(self) -> Batch:
        """The first batch, which is not used up."""
        self.begin(0, 0)
        self._unread = 0, self.seed
        if self.take(0) is None or self._next is None:
            raise ValueError("The data gave no batch.")
        return self._next

    def sample_targets(self) -> Array:
        return np.asarray(self.sample()[-1])

    def checksums(self) -> list[int]:
        """Of a list of batches. Other streams may well change their examples each time."""
        if not isinstance(self._data, list | tuple):
            return []
        batches = self._data[:: len(self._data) // 1000 + 1]
        return [_checksum(part for batch in batches for part in self._arrays_of(batch))]

    def begin(self, epoch: int, skip: int) -> None:
        """Go to batch `skip` of `epoch`."""
        if self._unread != (epoch, self.seed):
            if self.seed is not None:
                self._random = PrivateStream(draw_seed(np.random.default_rng([self.seed, epoch])))
            data = self._data
            if not (self.single_pass and self._unread):
                self._ahead = self._drawing(lambda: iter(data(epoch) if callable(data) else data))
                self._next = None
        self._unread = None
        for _ in range(skip):
            self._pull()

    def _drawing(self, function: Callable[[], Any]) -> Any:
        return function() if self._random is None else self._random.run(function)

    def _pull(self) -> Batch | None:
        batch, self._next = self._next, None
        if batch is None:
            for item in self._drawing(lambda: list(itertools.islice(self._ahead, 1))):
                batch = self._arrays_of(item)
        return batch

    def _arrays_of(self, item: Any) -> Batch:
        """Copies, as a loader may reuse its buffers."""
        self._form = self._form or self._form_for(item)
        parts = _checked(self._form.flatten(item), "Each batch")
        return tuple(np.array(x, _dtype_for(x, self._dtype), order="C") for x in parts)

    def close(self) -> None:
        """Let go of an unfinished epoch, and so of its workers."""
        self._ahead, self._next, self._unread = iter(()), None, None

    def take(self, count: int) -> Stretch | None:
        """Up to `count` next batches, or None at the end of the epoch."""
        self._next, kept = self._pull(), list[Batch]()

        def batches() -> Iterator[Batch]:
            if kept:
                yield from kept
                return
            room = _KEPT_BYTES
            while len(kept) < count and room > 0 and (batch := self._pull()):
                kept.append(batch)
                room -= sum(part.nbytes for part in batch)
                yield batch

        return None if self._next is None else batches


Source: TypeAlias = Arrays | Stream


def _checksum(arrays: Iterable[Array]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total


def checksum_of_targets(source: Source) -> int:
    """Of a sample of the targets, which tells one random split from another."""
    return _checksum(source.sample()[-1:])


def whole_epoch(source: Source) -> Iterator[Batch]:
    """All batches of `source`, once."""
    source.begin(0, 0)
    while stretch := source.take(1024):
        yield from stretch()


def _checked(parts: Sequence[Any], what: str) -> Batch:
    if any(hasattr(part, "recordmask") and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{what} has masked values. Fill them in, or drop their rows.")
    arrays = tuple(x.numpy() if isinstance(x, tk.Tensor) else np.asarray(x) for x in parts)
    for array in arrays:
        if array.dtype.kind not in "fiubc" and array.dtype.name != "bfloat16":
            raise TypeError(f"{what} must hold numbers, not {array.dtype}. Encode text first.")
    if len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim or not len(arrays[0]):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"{what} needs as many targets as inputs, at least one, but has {shapes}.")
    return arrays


def _is_batch(item: Any) -> bool:
    """As opposed to one of the arrays `(x, t)`, which may be a list too."""
    if isinstance(item, tuple | list) and item:
        return isinstance(item[0], Mapping) or getattr(item[0], "ndim", 0) > 0
    return isinstance(item, Mapping)


def _is_list_of_batches(data: Sequence[Any]) -> bool:
    """As opposed to `(inputs, targets)`, where both may be dicts, of different keys."""
    are_dicts = isinstance(data, tuple) and all(isinstance(item, Mapping) for item in data)
    return all(map(_is_batch, data)) and not (are_dicts and len(set(map(frozenset, data))) > 1)


def options_for(model: Module, batch_size: int, **others: Any) -> Options:
    """For batches whose floats have the model's dtype."""
    if not isinstance(model, Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    check_count("batch_size", batch_size)
    dtypes = (param.dtype for _, param in model.named_parameters() if param.dtype.kind != "c")
    return Options(next(dtypes, np.dtype(np.float32)), int(batch_size), **others)


def source_of(data: Any, form_for: Callable[[Any], Form], options: Options) -> Source:
    """The batches of anything that `fit` takes. `form_for` is asked about the first."""
    if type(data) is TensorDataset:
        data = data.tensors
    elif isinstance(data, Dataset):
        shuffle = options.shuffle and not isinstance(data, IterableDataset)
        data = DataLoader(data, options.batch_size, shuffle, drop_last=options.drop_last)
    elif isinstance(data, DataLoader) and data.generator is not None:
        # Its place in that generator's stream would be lost on resuming, and a seed is not.
        options, data = options._replace(seed=draw_seed(data.generator)), copy.copy(data)
        data.generator = None
    listed = isinstance(data, tuple | list) and not _is_list_of_batches(data)
    if listed or hasattr(data, "shape") or isinstance(data, Mapping):
        form = form_for(data)
        return Arrays(_checked(form.flatten(data), "The data"), form, options)
    return Stream(data, form_for, options)

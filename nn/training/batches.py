"""Where batches come from. They are handed out in stretches that can be gone through again."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from tinygrad_ko import Array

#: The model's inputs and then the targets.
Batch: TypeAlias = tuple[Any, ...]
Order: TypeAlias = Array | range
#: Gives the same batches each time it is called.
Stretch: TypeAlias = Callable[[], Iterator[Batch]]
Data: TypeAlias = Sequence[Any] | Iterable[Sequence[Any]] | Callable[[int], Iterable[Sequence[Any]]]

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

    def __getitem__(self, part: slice) -> Array:
        array, indices = self.array, self.indices[part]
        if isinstance(indices, range):
            rows = array[indices.start : indices.stop]
        else:  # `take` is the quicker, but would first copy the whole of a strided array
            rows = array.take(indices, 0) if array.flags.c_contiguous else array[indices]
        return np.ascontiguousarray(rows, self._dtype)


def are_plain_rows(batch: Batch) -> bool:
    return type(batch[0]) is Rows and all(rows.is_plain for rows in batch)


def read(batch: Batch) -> Batch:
    """`batch` as arrays, if it is of `Rows`."""
    return tuple([rows[:] for rows in batch]) if type(batch[0]) is Rows else batch


class Arrays:
    """Batches of rows. The order of an epoch follows from `seed` and its number alone."""

    single_pass = False

    def __init__(
        self, arrays: Batch, dtype: np.dtype[Any], batch_size: int, drop_last: bool, lazy: bool
    ) -> None:
        self.seed: int | None = None
        self._arrays, self._size, self._lazy = arrays, batch_size, lazy
        self._dtypes = [dtype if array.dtype.kind == "f" else array.dtype for array in arrays]
        rows = len(arrays[0])
        self._used = rows - rows % batch_size if drop_last else rows
        if not self._used:
            raise ValueError(f"drop_last leaves none of {rows} rows in batches of {batch_size}.")
        self._ahead: Order = range(0)
        self.length: int | None = -(-self._used // batch_size)
        self.summary = f"{rows} rows in batches of {batch_size}"

    def sample(self) -> Batch:
        """A batch of rows from all over the data, which may be sorted."""
        count = len(self._arrays[0])
        spread = np.linspace(0, count - 1, min(self._size, count)).astype(int)
        return read(self._rows(spread))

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
            parts = read(chosen)
            count, rest = divmod(len(parts[0]), size)
            stacked = (x[: count * size].reshape(count, size, *x.shape[1:]) for x in parts)
            yield from zip(*stacked, strict=True)
            if rest:
                yield tuple(part[-rest:] for part in parts)


class Stream:
    """Batches from an iterable, or from a function that gives one for each epoch's number."""

    summary = "a stream of batches"

    def __init__(self, data: Any, dtype: np.dtype[Any]) -> None:
        self._open = data if callable(data) else lambda epoch: data
        self._dtype = dtype
        self._ahead: Iterator[Any] = iter(())
        self._next: Batch | None = None
        self._unread_epoch: int | None = None
        self.single_pass = isinstance(data, Iterator)
        self.length = len(data) if hasattr(data, "__len__") else None

    def sample(self) -> Batch:
        """The first batch, which is not used up."""
        self.begin(0, 0)
        self._unread_epoch = 0
        if self.take(0) is None or self._next is None:
            raise ValueError("The data gave no batch.")
        return self._next

    def begin(self, epoch: int, skip: int) -> None:
        """Go to batch `skip` of `epoch`."""
        if epoch != self._unread_epoch:
            self._ahead, self._next = iter(self._open(epoch)), None
        self._unread_epoch = None
        for _ in range(skip):
            self._pull()

    def _pull(self) -> Batch | None:
        batch, self._next = self._next, None
        for item in itertools.islice(self._ahead, batch is None):
            batch = tuple(  # copies, as a loader may reuse its buffers
                np.array(x, self._dtype if x.dtype.kind == "f" else None, order="C")
                for x in _checked(item, "Each batch")
            )
        return batch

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


def checksum(source: Source) -> int:
    """Of a sample of the targets, which tells one random split from another."""
    return zlib.crc32(source.sample()[-1])


def whole_epoch(source: Source) -> Iterator[Batch]:
    """All batches of `source`, once."""
    source.begin(0, 0)
    while stretch := source.take(1024):
        yield from stretch()


def _checked(parts: Any, what: str) -> Batch:
    if not isinstance(parts, tuple | list) or len(parts) < 2:
        raise TypeError(f"{what} must be a tuple of inputs and then targets, such as (x, t).")
    if any(hasattr(part, "recordmask") and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{what} has masked values. Fill them in, or drop their rows.")
    arrays = tuple(x.numpy() if isinstance(x, tk.Tensor) else np.asarray(x) for x in parts)
    for array in arrays:
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{what} must hold numbers, not {array.dtype}. Encode text first.")
    if len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim or not len(arrays[0]):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"{what} needs as many targets as inputs, at least one, but has {shapes}.")
    return arrays


def _is_batch(item: Any) -> bool:
    """As opposed to one of the arrays `(x, t)`, which may be a list too."""
    return isinstance(item, tuple | list) and bool(item) and getattr(item[0], "ndim", 0) > 0


def source_of(
    data: Data, model: Module, batch_size: int, lazy: bool, drop_last: bool = False
) -> Source:
    """Batches with floats in the model's dtype. Large ones come as `Rows`; if `lazy`, all do."""
    if not isinstance(model, Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a whole number from 1 up, but is {batch_size}.")
    dtype = next((param.dtype for param in model.parameters()), np.dtype(np.float32))
    listed = isinstance(data, tuple | list) and data and not all(map(_is_batch, data))
    if listed or hasattr(data, "shape") or isinstance(data, Mapping):
        return Arrays(_checked(data, "The data"), dtype, int(batch_size), drop_last, lazy)
    return Stream(data, dtype)

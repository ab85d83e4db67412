"""Batches of sequences of different lengths, padded to one length or packed without padding.

A recurrent layer takes a `PackedSequence`, and then stops at each sequence's own end.

>>> batch = nn.utils.rnn.pack_sequence([tk.ones(3, 4), tk.ones(1, 4)])
>>> output, (h, c) = nn.LSTM(4, 8)(batch)
>>> padded, lengths = nn.utils.rnn.pad_packed_sequence(output)
>>> padded.shape, lengths
((3, 2, 8), Tensor([3, 1]))
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional.packing import PackedSequence, padded_at
from nn.functional.resizing import pad
from tinygrad_ko import Tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence",
    "pad_sequence", "unpack_sequence", "unpad_sequence",
]  # fmt: skip


def pad_sequence(
    sequences: Sequence[ArrayLike],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """N sequences (length, ...) as (T, N, ...), or (N, T, ...), filled up to the longest, T.

    >>> nn.utils.rnn.pad_sequence([tk.tensor([1, 2]), tk.tensor([3])], batch_first=True)
    Tensor([[1, 2],
            [3, 0]])
    """
    parts = [tk.as_tensor(sequence) for sequence in sequences]
    if not parts or padding_side not in ("right", "left"):
        raise ValueError('pad_sequence needs a sequence, and a padding_side of "right" or "left".')
    lengths = np.array([len(part) for part in parts])
    steps = np.arange(lengths.max())
    is_real = (steps if padding_side == "right" else steps[::-1]) < lengths[:, None]
    padded = padded_at(tk.concatenate(parts), np.nonzero(is_real), is_real.shape, padding_value)
    return padded if batch_first else padded.swapaxes(0, 1)


def pack_padded_sequence(
    input: ArrayLike, lengths: ArrayLike, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """The first `lengths[i]` steps of each sequence i of (T, N, ...), or of (N, T, ...).

    With `enforce_sorted`, the lengths must not rise along the batch.
    """
    x, counts = tk.as_tensor(input), tk.as_tensor(lengths).long()
    x = x.swapaxes(0, 1) if batch_first else x
    if counts.shape != x.shape[1:2]:
        raise ValueError(f"{x.shape[1]} sequences need as many lengths, not {counts.shape}.")
    message = f"The lengths of these sequences are from 1 to {len(x)}, but one is {{}}."
    counts = tk.require(counts, (counts > 0) & (counts <= len(x)), message)
    if enforce_sorted:
        message = "The length {} follows a shorter one. Pass enforce_sorted=False."
        counts = tk.require(counts, tk.diff(counts, prepend=counts[:1]) <= 0, message)
    packed = PackedSequence.of(
        x if tk.is_traced() else x[: int(counts.max())], counts, enforce_sorted
    )
    return packed.holding(packed.padded.where(packed.mask(), x.new_zeros(())))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The reverse of `pack_padded_sequence`: (T, N, ...), or (N, T, ...), and the lengths.

    T is `total_length`, by default the longest length. Under `jit`, where a shape cannot depend on
    the values of a Tensor, pass `total_length`.
    """
    lengths, padded = sequence.lengths, sequence.padded.masked_fill(~sequence.mask(), padding_value)
    if total_length is None:
        total_length = int(lengths.max())
    message = f"total_length is {total_length}, but one sequence has {{}} steps."
    lengths = tk.require(lengths, lengths <= total_length, message)
    widths = (0, 0) * (padded.ndim - 1) + (0, total_length - len(padded))
    padded = pad(padded, widths, value=padding_value)
    return padded.swapaxes(0, 1) if batch_first else padded, lengths


def pack_sequence(sequences: Sequence[ArrayLike], enforce_sorted: bool = True) -> PackedSequence:
    """`pack_padded_sequence` of a list of sequences (length, ...)."""
    lengths = [np.shape(sequence)[0] for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpad_sequence(
    padded_sequences: Tensor, lengths: ArrayLike, batch_first: bool = False
) -> list[Tensor]:
    """The reverse of `pad_sequence`."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[:length] for row, length in zip(rows, np.asarray(lengths), strict=True)]


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The reverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))

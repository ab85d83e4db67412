"""Pooled look-ups: one vector for each bag of indices."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._shared import refuse_options, with_shape
from nn.functional.dense import embedding
from tinygrad_ko import Tensor

__all__ = ["embedding_bag"]


def _bags(indices: Tensor, offsets: ArrayLike | None, has_end: bool) -> tuple[Tensor, int]:
    """The bag of each index, and the number of bags. An index past the end has that number."""
    if indices.ndim == 2 and offsets is None:
        return tk.as_tensor(np.arange(len(indices)).repeat(indices.shape[1])), len(indices)
    if indices.ndim != 1 or offsets is None or np.ndim(offsets) != 1:
        raise ValueError(
            "embedding_bag takes indices (bags, length), or a vector of them with a vector of "
            f"offsets, but got indices of shape {indices.shape}."
        )
    starts = tk.as_tensor(offsets)
    steps = tk.diff(tk.append(starts, len(indices)))
    is_valid = (steps >= 0) & ((starts == 0) | (np.arange(len(starts)) > 0))
    message = f"embedding_bag: offsets rise from 0 to at most {len(indices)}, but one is {{}}."
    starts = tk.require(starts, is_valid, message)
    bags = tk.torch.bucketize(np.arange(len(indices)), starts, right=True) - 1
    return bags, len(starts) - has_end


def embedding_bag(
    input: ArrayLike,
    weight: ArrayLike,
    offsets: ArrayLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: ArrayLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the rows of `weight`, (V, D), in each bag: (bags, D).

    `input` has a row for each bag, or is one vector in which the bags begin at `offsets`. An empty
    bag gives zeros, and `padding_idx` is left out.
    """
    refuse_options("embedding_bag", max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq)
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError(
            f'embedding_bag: mode is "sum" or, without weights, "mean" or "max"; not {mode!r}.'
        )
    indices = tk.as_tensor(input)
    bags, count = _bags(indices, offsets, include_last_offset)
    rows: Tensor = embedding(indices.reshape(-1), weight)
    if per_sample_weights is not None:
        shares = with_shape(per_sample_weights, indices.shape, "embedding_bag: per_sample_weights")
        rows = rows * shares.reshape(-1, 1)
    if padding_idx is not None:
        bags = bags.masked_fill(indices.reshape(-1) == padding_idx % np.shape(weight)[0], count)
    zeros = rows.new_zeros(count + 1, rows.shape[1])
    if mode == "max":
        places = bags[:, None].expand_as(rows)
        return zeros.scatter_reduce(0, places, rows, "amax", include_self=False)[:count]
    sums = zeros.index_add(0, bags, rows)[:count]
    if mode == "sum":
        return sums
    sizes = zeros[:, 0].index_add(0, bags, rows.new_ones(len(rows)))[:count]
    return sums / sizes.clamp(min=1)[:, None]

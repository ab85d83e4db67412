"""Attention. Queries are (..., L, E), keys (..., S, E) and values (..., S, V)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import tinygrad_ko as tk
from nn.functional._shared import floating, with_shape
from nn.functional.dense import linear
from nn.functional.noise import dropout
from tinygrad_ko import ArrayLike, Value

__all__ = ["multi_head_attention", "scaled_dot_product_attention"]


def _visible(mask: Value) -> Value:
    """A mask that is true where a query may not look, as `tk.attention` takes it."""
    mask = tk.as_array(mask)
    return ~mask if mask.dtype.kind == "b" else mask


def _in_groups(x: Value, groups: int) -> Value:
    """`x` (..., heads, L, E) as (..., groups, heads in a group, L, E)."""
    if x.ndim < 3:
        return x
    heads = x.shape[-3]
    split = (1, 1) if heads == 1 else (groups, heads // groups)
    return x.reshape((*x.shape[:-3], *split, *x.shape[-2:]))


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """`softmax(query @ key.mT * scale + mask) @ value`: (..., L, V).

    A boolean `attn_mask` (..., L, S) is true where a query may look. A query that may look nowhere
    gets zeros, and what it may not see has no effect, even if that is NaN. With `enable_gqa`, runs
    of query heads, on axis -3, share a key and a value head.

    >>> q, v = tk.zeros(2, 4), tk.tensor([[1.0], [3.0]])
    >>> F.scaled_dot_product_attention(q, q, v, is_causal=True)
    Tensor([[1.],
            [2.]])
    """
    q, k, v = arrays = [floating(x) for x in (query, key, value)]
    arrays += [] if attn_mask is None else [tk.as_array(attn_mask)]
    if not enable_gqa:
        return tk.attention(*arrays, scale=scale, causal=is_causal, dropout=dropout_p)
    heads, *shared = (x.shape[-3] if x.ndim > 2 else 1 for x in arrays)
    if min(q.ndim, k.ndim, v.ndim) < 3 or any(not n or heads % n for n in shared[:2]):
        raise ValueError(
            "With enable_gqa, the heads of the key and of the value, on axis -3, must divide the "
            f"query's, but the shapes are {q.shape}, {k.shape} and {v.shape}."
        )
    if shared[2:] not in ([], [1], [heads]):
        raise ValueError(f"A mask of shape {arrays[3].shape} does not fit {heads} heads.")
    groups = math.lcm(*shared[:2])
    arrays[1:3] = [
        x if x.shape[-3] == groups else tk.repeat(x, groups // x.shape[-3], axis=-3) for x in (k, v)
    ]
    grouped = [_in_groups(x, groups) for x in arrays]
    out = tk.attention(*grouped, scale=scale, causal=is_causal, dropout=dropout_p)
    return out.reshape((*out.shape[:-4], heads, *out.shape[-2:]))


def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    num_heads: int,
    in_proj_weight: Value | Sequence[Value],
    in_proj_bias: Value,
    out_proj_weight: Value,
    out_proj_bias: Value,
    *,
    key_padding_mask: Value = None,
    attn_mask: Value = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    need_weights: bool = False,
) -> tuple[Value, Value]:
    """Project (N, L, E) and (N, S, E), attend in each head, and project back: (N, L, E).

    Also gives the weights (N, heads, L, S), or None. `in_proj_weight` is (3E, E), or a matrix each
    for query, key and value. Unlike in `scaled_dot_product_attention`, but as in PyTorch, boolean
    masks are true where a query may *not* look: `key_padding_mask` is (N, S), and `attn_mask`
    (L, S) or (N * heads, L, S).
    """
    size, packed = out_proj_weight.shape[1], not isinstance(in_proj_weight, Sequence)
    thirds = [slice(i * size, (i + 1) * size) for i in range(3)]
    if packed and query is key is value:
        projected = linear(query, in_proj_weight, in_proj_bias)
        projections = [projected[..., third] for third in thirds]
    else:
        matrices = [in_proj_weight[third] for third in thirds] if packed else in_proj_weight
        biases = [None if in_proj_bias is None else in_proj_bias[third] for third in thirds]
        projections = list(map(linear, (query, key, value), matrices, biases))
    q, k, v = projections
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or len(q) != len(k):
        raise ValueError(
            "Attention takes a query (N, L, E), and a key and a value (N, S, E), but with the "
            f"batch first they are {np.shape(query)}, {np.shape(key)} and {np.shape(value)}."
        )
    (count, length, _), sources = q.shape, k.shape[1]
    q, k, v = (
        x.reshape((*x.shape[:2], num_heads, size // num_heads)).transpose((0, 2, 1, 3))
        for x in projections
    )
    masks = []
    causal = is_causal and attn_mask is None
    if attn_mask is not None:
        mask = _visible(attn_mask)
        if mask.shape not in (shapes := ((length, sources), (count * num_heads, length, sources))):
            raise ValueError(f"attn_mask has shape {shapes[0]} or {shapes[1]}, not {mask.shape}.")
        masks.append(mask.reshape((count, num_heads, length, sources)) if mask.ndim == 3 else mask)
    if key_padding_mask is not None:
        mask = _visible(key_padding_mask)
        masks.append(with_shape(mask, (count, sources), "key_padding_mask")[:, None, None])
    if need_weights:
        weights = dropout(tk.attention_weights(q, k, *masks, causal=causal), dropout_p)
        out = tk.contract(weights, v, spec="nhls,nhsv->nhlv", zero_wins=True)
    else:
        out, weights = tk.attention(q, k, v, *masks, causal=causal, dropout=dropout_p), None
    out = out.transpose((0, 2, 1, 3)).reshape((count, length, size))
    return linear(out, out_proj_weight, out_proj_bias), weights

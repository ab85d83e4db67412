"""Attention. Queries are (..., L, E), keys (..., S, E) and values (..., S, V)."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.functional._shared import add_into, blocks, floating, with_shape
from nn.functional.dense import linear
from nn.functional.losses import in_dtype_of
from nn.functional.noise import dropout
from tinygrad_ko import Value

__all__ = ["multi_head_attention", "scaled_dot_product_attention"]


def _product(a: Value, b: Value, spec: str, zero_wins: bool = True) -> Value:
    """A contraction in which each `.` stands for the batch axes."""
    spec = spec.replace(".", string.ascii_uppercase[: a.ndim - 2])
    return tk.contract(a, b, spec=spec, zero_wins=zero_wins)


def _weights(query: Value, key: Value, bias: Sequence[Value], scale: float) -> Value:
    scores = _product(query * scale, key, ".le,.se->.ls", zero_wins=False)
    return tk.softmax(add_into(scores, bias[0]) if bias else scores)


def _in_blocks(function: Callable[..., list[Value]], *arrays: Value, bias: Sequence[Value]) -> Any:
    """`function(*arrays, *bias)`, for a few examples at a time: the scores are large."""
    query, key = arrays[:2]
    runs = blocks(query, *arrays, *bias, growth=2 * key.shape[-2] // max(key.shape[-1], 1))
    if query.ndim == 2 or len(runs) == 1:
        return function(*arrays, *bias)
    bias = [np.broadcast_to(mask, (*query.shape[:-1], key.shape[-2])) for mask in bias]
    results = [function(*(array[run] for array in (*arrays, *bias))) for run in runs]
    return [
        None if parts[0] is None else np.concatenate(parts) for parts in zip(*results, strict=True)
    ]


def _attention_rule(
    needed: Sequence[bool], grad: Value, out: Value, *inputs: Value, scale: float
) -> Any:
    def gradients(
        q: Value, k: Value, v: Value, grad: Value, out: Value, *bias: Value
    ) -> list[Value]:
        weights = _weights(q, k, bias, scale)  # recomputed: L x S values are a lot to keep
        average = tk.sum(tk.chain(grad, out), -1, keepdims=True)
        for_scores = tk.chain_either(add_into(_product(grad, v, ".lv,.sv->.ls"), -average), weights)
        return [
            _product(for_scores, k, ".ls,.se->.le") * scale if needed[0] else None,
            _product(for_scores, q, ".ls,.le->.se") * scale if needed[1] else None,
            _product(grad, weights, ".lv,.ls->.sv") if needed[2] else None,
            *(for_scores if need else None for need in needed[3:]),
        ]

    return _in_blocks(gradients, *inputs[:3], grad, out, bias=inputs[3:])


@tk.composite(joint_rule=_attention_rule)
def _attention(*inputs: Value, scale: float) -> Value:
    def attend(q: Value, k: Value, v: Value, *bias: Value) -> list[Value]:
        return [_product(_weights(q, k, bias, scale), v, ".ls,.sv->.lv", zero_wins=False)]

    return _in_blocks(attend, *inputs[:3], bias=inputs[3:])[0]


def causal_mask(rows: int, columns: int, dtype: np.dtype[np.floating]) -> tk.Array:
    """Zero where a position may look, which is at itself and back; -inf elsewhere."""
    return np.where(np.tri(rows, columns, dtype=bool), dtype.type(0), -np.inf)


def _additive(mask: Value, query: Value, true_allows: bool) -> Value:
    mask = tk.as_array(mask)
    if mask.dtype.kind == "f":
        return in_dtype_of(query, mask)
    if mask.dtype.kind != "b":
        raise TypeError(f"An attention mask holds booleans, or floats to add, not {mask.dtype}.")
    return tk.where(mask if true_allows else ~mask, np.zeros((), query.dtype), -math.inf)


def _attend(
    query: Value,
    key: Value,
    value: Value,
    masks: list[Value],
    dropout_p: float,
    scale: float | None,
    need_weights: bool,
) -> tuple[Value, Value]:
    """The result and, if they are needed, the weights. `masks` are added to the scores."""
    shape = (*query.shape[:-1], key.shape[-2])
    for mask in masks:
        pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
        if mask.ndim > len(shape) or any(n not in (1, full) for n, full in pairs):
            raise ValueError(f"A mask of shape {mask.shape} does not fit attention of {shape}.")
    bias = [sum(masks[1:], masks[0])] if masks else []
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)
    if not dropout_p and not need_weights:
        return _attention(query, key, value, *bias, scale=scale), None
    weights = dropout(_weights(query, key, bias, scale), dropout_p)
    return weights @ value, weights if need_weights else None


def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """`softmax(query @ key.mT * scale + mask) @ value`: (..., L, V).

    A boolean `attn_mask` (..., L, S) is true where a query may look. A query that may look nowhere
    gets zeros. With `enable_gqa`, runs of query heads, on axis -3, share a key and a value head.
    """
    q, k, v = floating(query), floating(key), floating(value)
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise ValueError(
            "Attention takes a query (..., L, E), a key (..., S, E) and a value (..., S, V), "
            f"but got {q.shape}, {k.shape} and {v.shape}."
        )
    if enable_gqa:
        k, v = (tk.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        batch = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        q, k, v = (tk.broadcast_to(x, batch + x.shape[-2:]) for x in (q, k, v))
    masks = [] if attn_mask is None else [_additive(attn_mask, q, true_allows=True)]
    if is_causal:
        masks.append(causal_mask(q.shape[-2], k.shape[-2], q.dtype))
    return _attend(q, k, v, masks, dropout_p, scale, need_weights=False)[0]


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
    masks = [causal_mask(length, sources, q.dtype)] if is_causal and attn_mask is None else []
    if attn_mask is not None:
        mask = _additive(attn_mask, q, true_allows=False)
        if mask.shape not in (shapes := ((length, sources), (count * num_heads, length, sources))):
            raise ValueError(f"attn_mask has shape {shapes[0]} or {shapes[1]}, not {mask.shape}.")
        masks.append(mask.reshape((count, num_heads, length, sources)) if mask.ndim == 3 else mask)
    if key_padding_mask is not None:
        mask = _additive(key_padding_mask, q, true_allows=False)
        masks.append(with_shape(mask, (count, sources), "key_padding_mask")[:, None, None])
    out, weights = _attend(q, k, v, masks, dropout_p, None, need_weights)
    out = out.transpose((0, 2, 1, 3)).reshape((count, length, size))
    return linear(out, out_proj_weight, out_proj_bias), weights

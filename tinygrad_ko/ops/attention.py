"""Attention as one primitive, so that no array of all its scores need ever exist.

The operands of the primitives all have one rank: queries (..., L, E) with the whole batch, keys
(..., S, E) and values (..., S, V) with 1 along the batch axes that share them, then the seeds of
dropout (..., 1, 2) if there is any, and the masks.
"""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.modes import is_grad_enabled
from tinygrad_ko.core.op import Family, Op, widened
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Array, ArrayLike, Value
from tinygrad_ko.ops import random
from tinygrad_ko.ops.contraction import contract
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import as_real, astype, chain, chain_either, masked, where
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import broadcast, with_shape
from tinygrad_ko.ops.softmax import softmax

__all__ = ["attention", "attention_weights"]

#: NumPy takes this many scores at a time, or this many queries if that is more.
_BLOCK_SCORES, _BLOCK_QUERIES = 2**19, 64


def is_kept(query: Value, key: Value, low: Value, high: Value, dropout: float) -> Value:
    """Whether dropout keeps a weight of the matrix with these seeds. All four are uint32."""
    position = query * 65537 + key  # so that padding either length changes nothing
    return random.scrambled(position, low, high) > min(int(dropout * 2**32), 2**32 - 1)


def survivors_scale(dropout: float) -> float:
    """What dropout multiplies the weights that it keeps by."""
    return 1 / (1 - dropout) if dropout < 1 else 0.0


class _Block(NamedTuple):
    """The direct form, for the queries from `first`, on ndarrays and Tensors alike."""

    query: Value
    key: Value
    value: Value
    extras: Sequence[Value]
    scale: float
    causal: bool
    dropout: float
    first: int = 0

    def parts(self) -> list[_Block]:
        """Blocks of queries, each without the keys that a causal mask hides from all of them."""
        queries, keys = self.query.shape[-2], self.key.shape[-2]
        step = max(_BLOCK_SCORES // max(math.prod(self.query.shape[:-2]) * keys, 1), _BLOCK_QUERIES)
        if step >= queries:
            return [self]
        parts, seeds = [], self.extras[: bool(self.dropout)]
        for first in range(0, queries, step):
            rows, columns = slice(first, first + step), slice(first + step if self.causal else None)
            masks = [
                x[..., rows if x.shape[-2] > 1 else slice(1), columns]
                for x in self.extras[len(seeds) :]
            ]
            arrays = (
                self.query[..., rows, :],
                self.key[..., columns, :],
                self.value[..., columns, :],
            )
            parts.append(
                _Block(*arrays, [*seeds, *masks], self.scale, self.causal, self.dropout, first)
            )
        return parts

    def product(self, a: Value, b: Value, spec: str, zero_wins: bool = True) -> Value:
        """A contraction in which `.` stands for the batch axes of queries, and `:` of keys."""
        batch, own = self.query.shape[:-2], self.key.shape[:-2]
        labels = string.ascii_uppercase[: len(batch)]
        kept = [i for i, length in enumerate(batch) if own[i] == length]
        if ",:" in spec:
            b = with_shape(b, (*(own[i] for i in kept), *b.shape[-2:]))
        full = spec.replace(".", labels).replace(":", "".join([labels[i] for i in kept]))
        out = contract(a, b, spec=full, zero_wins=zero_wins)
        return with_shape(out, own + out.shape[-2:]) if ">:" in spec else out

    def weights(self) -> Value:
        scores = self.product(self.query * self.scale, self.key, ".le,:se->.ls", zero_wins=False)
        rows, columns = scores.shape[-2:]
        tests = [np.tri(rows, columns, self.first, bool)] if self.causal else []
        for mask in self.extras[bool(self.dropout) :]:
            scores = scores + mask if mask.dtype.kind == "f" else scores
            tests.append(mask != -math.inf if mask.dtype.kind == "f" else mask)
        if tests:  # adding -inf would leave a NaN in place
            scores = where(functools.reduce(np.bitwise_and, tests), scores, -math.inf)
        return softmax(scores)

    def dropped(self, *arrays: Value) -> Sequence[Value]:
        if not self.dropout:
            return arrays
        rows, columns = (np.arange(length, dtype=np.uint32) for length in arrays[0].shape[-2:])
        low, high = self.extras[0][..., :1], self.extras[0][..., 1:]
        keep = is_kept(rows[:, None] + self.first, columns, low, high, self.dropout)
        return [masked(x * survivors_scale(self.dropout), keep) for x in arrays]

    def output(self) -> Value:
        return self.product(self.dropped(self.weights())[0], self.value, ".ls,:sv->.lv")

    def gradients(self, grad: Value, average: Value) -> list[Value]:
        """Of the query, the key, the value and the scores."""
        weights = self.weights()
        kept, for_weights = self.dropped(weights, self.product(grad, self.value, ".lv,:sv->.ls"))
        for_scores = chain_either(for_weights - average, weights)
        return [
            self.product(for_scores, self.key, ".ls,:se->.le") * self.scale,
            self.product(for_scores, self.query, ".ls,.le->:se") * self.scale,
            self.product(grad, kept, ".lv,.ls->:sv"),
            for_scores,
        ]


def _attention(query: Array, key: Array, value: Array, *extras: Array, **settings: Any) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):  # what is hidden may hold anything
        outputs = [part.output() for part in _Block(query, key, value, extras, **settings).parts()]
    return np.ascontiguousarray(outputs[0] if len(outputs) == 1 else np.concatenate(outputs, -2))


def _zero_gradients(grad: Array, average: Array, *inputs: Array, **_: Any) -> tuple[Array, ...]:
    return tuple([np.zeros(x.shape, x.dtype) for x in inputs[:3]])


def _gradients(grad: Array, average: Array, *inputs: Array, **settings: Any) -> tuple[Array, ...]:
    totals = _zero_gradients(grad, average, *inputs)
    query, key, value, *extras = inputs
    for part in _Block(query, key, value, extras, **settings).parts():
        rows = np.s_[..., part.first : part.first + part.query.shape[-2], :]
        found = part.gradients(grad[rows], average[rows])
        totals[0][rows] = found[0]
        for total, more in zip(totals[1:], found[1:3], strict=True):
            total[..., : more.shape[-2], :] += more
    return totals


def _attention_rule(
    needed: Sequence[bool], grad: Value, out: Value, *inputs: Value, **settings: Any
) -> list[Value]:
    average = summed(chain(grad, out), axis=(grad.ndim - 1,), keepdims=True)
    query, key, value, *extras = inputs
    if not any(needed[3:]) and not (isinstance(grad, Tensor) and is_grad_enabled()):
        return [*attention_gradients(grad, average, *inputs, **settings), *[None] * len(extras)]
    # Higher derivatives need ops that have rules, and a mask's gradient is that of all the scores.
    *grads, for_scores = _Block(query, key, value, extras, **settings).gradients(grad, average)
    return [*grads, *[for_scores] * len(extras)]


def _batched(op: Op, size: int, mapped: Sequence[bool], /, *xs: Value, **settings: Any) -> Value:
    pairs = zip(xs, mapped, strict=True)
    return op(*[x if has else broadcast(x, shape=(size, *x.shape)) for x, has in pairs], **settings)


attend: Op = primitive(
    "attention",
    _attention,
    Family.GENERAL,
    joint_rule=_attention_rule,
    shape_rule=lambda q, k, v, *_, **__: np.zeros(q.shape[:-1] + v.shape[-1:], q.dtype),
)
#: `attention_gradients(grad, sum(grad * out), *inputs)`: for the query, the key and the value.
attention_gradients: Op = primitive(
    "attention_gradients",
    _gradients,
    Family.GENERAL,
    has_several_results=True,
    shape_rule=_zero_gradients,
)
for _op in (attend, attention_gradients):
    _op.batching_rule = functools.partial(_batched, _op)


def _block_of(
    arrays: Sequence[Value], masks: Sequence[Value], scale: float | None, causal: bool
) -> tuple[_Block, np.dtype[Any]]:
    """The operands as the primitives take them, and the dtype of the result."""
    q, k, v = arrays = [as_real(x, "attention") for x in arrays]
    if min(q.ndim, k.ndim, v.ndim) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise ValueError(
            "Attention takes a query (..., L, E), a key (..., S, E) and a value (..., S, V), "
            f"but got {q.shape}, {k.shape} and {v.shape}."
        )
    dtype = np.result_type(q.dtype, k.dtype, v.dtype)
    wide, batch, own = np.promote_types(dtype, np.float32), q.shape[:-2], k.shape[:-2]
    arrays = [astype(x, wide, copy=False) for x in arrays]
    if not batch == own == v.shape[:-2]:
        own = np.broadcast_shapes(own, v.shape[:-2], (1,) * len(batch))
        batch = np.broadcast_shapes(batch, own)
        pairs = zip(arrays, (batch, own, own), strict=True)
        arrays = [broadcast(x, shape=shape + x.shape[-2:]) for x, shape in pairs]
    shape, fitted = (*batch, q.shape[-2], k.shape[-2]), []
    for mask in map(widened, map(as_array, masks)):
        if mask.dtype.kind not in "bf":
            raise TypeError(
                f"An attention mask holds booleans, or floats to add, not {mask.dtype}."
            )
        lengths = zip(mask.shape[::-1], shape[::-1], strict=False)
        if mask.ndim > len(shape) or any(n not in (1, full) for n, full in lengths):
            raise ValueError(f"A mask of shape {mask.shape} does not fit attention of {shape}.")
        with np.errstate(over="ignore"):
            mask = astype(mask, wide, copy=False) if mask.dtype.kind == "f" else mask
        fitted.append(with_shape(mask, (1,) * (len(shape) - mask.ndim) + mask.shape))
    scale = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else float(scale)
    return _Block(arrays[0], arrays[1], arrays[2], fitted, scale, bool(causal), 0.0), dtype


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *masks: Value,
    scale: float | None = None,
    causal: bool = False,
    dropout: float = 0.0,
) -> Value:
    """`softmax(query @ key.mT * scale) @ value`, in memory that is linear in the length.

    Queries (..., L, E), keys (..., S, E) and values (..., S, V) give (..., L, V); their leading
    axes broadcast. `scale` is `E ** -0.5` by default. Each mask broadcasts to (..., L, S): booleans
    are true where a query sees a key, and floats are added to the scores. With `causal`, query `i`
    sees only the keys up to `i`. A hidden key and its value have no effect, even if they are NaN,
    and a query that sees no key gets zeros. `dropout` is the share of weights that are dropped.
    """
    if not 0 <= dropout <= 1:
        raise ValueError(f"A dropout probability lies between 0 and 1, not at {dropout}.")
    block, dtype = _block_of((query, key, value), masks, scale, causal)
    seeds = [random.random_bits((*block.query.shape[:-2], 1, 2), wide=False)] if dropout else []
    settings = {"scale": block.scale, "causal": block.causal, "dropout": float(dropout)}
    return astype(attend(*block[:3], *seeds, *block.extras, **settings), dtype, copy=False)


def attention_weights(
    query: ArrayLike,
    key: ArrayLike,
    *masks: Value,
    scale: float | None = None,
    causal: bool = False,
) -> Value:
    """The weights (..., L, S) with which `attention` mixes the values."""
    block, dtype = _block_of((query, key, key), masks, scale, causal)
    with np.errstate(invalid="ignore"):
        return astype(block.weights(), dtype, copy=False)

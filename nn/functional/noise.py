"""Dropout. Masks come from the stream that `tk.manual_seed` seeds."""

from __future__ import annotations

import numpy as np

import tinygrad_ko as tk
from nn.functional._geometry import batched
from nn.functional._shared import applied, float_tensor
from nn.functional.plain_activations import SELU_ALPHA, SELU_SCALE
from tinygrad_ko import ArrayLike, Value

__all__ = ["alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "gumbel_softmax"]


@tk.compiled_when_large(8)
@tk.composite(
    lambda grad, out, x, keep, scale: tk.masked(grad * scale, keep), family=tk.Family.ELEMENTWISE
)
def _dropout(x: Value, keep: Value, scale: float) -> Value:
    return tk.masked(x * scale, keep)


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"A dropout probability lies between 0 and 1, not at {p}.")
    return float(p)


def _drop(input: Value, p: float, training: bool, inplace: bool, shared_axes: int) -> Value:
    """Dropout with one draw for all of the last `shared_axes` axes."""
    if shared_axes:
        batched(f"dropout{shared_axes}d", tk.as_array(input), shared_axes)  # checks the shape
    p = check_probability(p)
    if p == 0 or not training:
        return input
    input = tk.as_array(input)
    shape = input.shape[: input.ndim - shared_axes] + (1,) * shared_axes
    keep = tk.random.random(shape, np.float32) >= p
    scale = 1 / (1 - p) if p < 1 else 0.0
    return applied(lambda x: _dropout(x, keep, scale=scale), input, inplace)


def dropout(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p).

    Unlike `nn.Dropout`, it must be told when not to: pass `training=self.training`.

    >>> sorted(set(F.dropout(tk.ones(100), p=0.5).tolist()))
    [0.0, 2.0]
    """
    return _drop(input, p, training, inplace, 0)


def dropout1d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """`dropout` of whole channels of (N, C, L)."""
    return _drop(input, p, training, inplace, 1)


def dropout2d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """`dropout` of whole channels of (N, C, H, W)."""
    return _drop(input, p, training, inplace, 2)


def dropout3d(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    """`dropout` of whole channels of (N, C, D, H, W)."""
    return _drop(input, p, training, inplace, 3)


def alpha_dropout(
    input: ArrayLike, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Value:
    """`dropout` for `selu`: it drops to selu's least value, and keeps the mean and the variance."""
    if check_probability(p) in (0, 1) or not training:
        return dropout(input, p, training, inplace)
    least = -SELU_ALPHA * SELU_SCALE
    scale = ((1 - p) * (1 + p * least**2)) ** -0.5
    keep = tk.random.random(np.shape(input), np.float32) >= p
    return applied(lambda x: (tk.where(keep, x, least) - p * least) * scale, input, inplace)


def gumbel_softmax(
    logits: ArrayLike, tau: float = 1, hard: bool = False, *, dim: int = -1
) -> Value:
    """A differentiable draw of a class: `softmax((logits + Gumbel noise) / tau)` over `dim`.

    With `hard`, the values are one-hot, and the gradient is still that of the softmax.
    """
    x = float_tensor(logits)
    noise = -tk.log(tk.random.exponential(size=x.shape, dtype=np.float64) + 1e-300)
    soft = ((x + noise.to(x)) / tau).softmax(dim)
    if not hard:
        return soft
    return tk.zeros_like(x).scatter(dim, soft.argmax(dim, True), 1) + (soft - soft.detach())

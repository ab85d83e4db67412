"""Normalisation within one channel of one example, or across neighbouring channels."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._shared import float_tensor, widened, with_shape
from nn.functional.normalization import batch_norm, group_norm
from nn.functional.resizing import pad
from tinygrad_ko import Tensor

__all__ = ["instance_norm", "local_response_norm"]


def instance_norm(
    input: ArrayLike,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each example of (N, C, *spatial), then scale and shift.

    It moves any running statistics toward the batch's, or without `use_input_stats` uses them.
    """
    x = float_tensor(input)
    if not use_input_stats:
        return tk.as_tensor(batch_norm(x, running_mean, running_var, weight, bias, eps=eps))
    if x.ndim < 3 or math.prod(x.shape[2:]) == 1:
        raise ValueError(f"instance_norm needs several values in each channel, not {x.shape}.")
    if running_mean is not None and running_var is not None:
        with tk.no_grad():
            values = widened(x).flatten(2)
            for kept, seen in ((running_mean, values.mean(2)), (running_var, values.var(dim=2))):
                with_shape(kept, x.shape[1:2], "instance_norm: a running statistic")
                kept.data = kept * (1 - momentum) + seen.mean(0) * momentum
    return tk.as_tensor(group_norm(x, x.shape[1], weight, bias, eps))


def local_response_norm(
    input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x / (k + alpha * m) ** beta`, where m is the mean square of `size` neighbouring channels."""
    x = float_tensor(input)
    if x.ndim < 3:
        raise ValueError(f"local_response_norm takes (N, C, *spatial), but got shape {x.shape}.")
    if not x.size:
        return x
    squares: Tensor = pad(x * x, (0, 0) * (x.ndim - 2) + (size // 2, (size - 1) // 2))
    return x * (squares.unfold(1, size, 1).mean(-1) * alpha + k) ** -beta

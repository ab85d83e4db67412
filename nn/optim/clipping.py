"""Limits on gradients, applied between `backward` and the optimizer's `step`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.optim.optimizer import real_pairs, widened
from tinygrad_ko import Array, Tensor, Value


def _square_sum_without_copy(x: Array) -> Value:
    flat = x.ravel("K")
    return np.einsum("i,i->", flat, flat, dtype=np.float64)


@tk.composite(kernel=_square_sum_without_copy)
def square_sum(x: Value) -> Value:
    """In float64, which has room for the square of any narrower float."""
    wide = x.astype(np.float64)
    return (wide * wide).sum()


def _real_dtype(x: Tensor) -> np.dtype[Any]:
    return np.finfo(x.dtype).dtype


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    params = [parameters] if isinstance(parameters, Tensor) else parameters
    return [(param, grad) for param in params if (grad := param.grad) is not None]


@tk.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients alike so that their joint norm is at most `max_norm`.

    Returns the norm that they had before. `foreach` is PyTorch's, and changes nothing.

    >>> p = nn.Parameter([0.0, 0.0])
    >>> (p * [3.0, 4.0]).sum().backward()
    >>> print(nn.utils.clip_grad_norm_([p], 1.0).item(), p.grad.numpy().round(4))
    5.0 [0.6 0.8]
    """
    order = float(norm_type)
    if not (max_norm >= 0 and order > 0):
        raise ValueError(f"Need max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}.")
    pairs = _with_gradients(parameters)
    grads = [widened(grad) for _, grad in pairs if grad.size]
    if not grads:
        return Tensor(0.0)
    if order == math.inf:
        norm: Tensor = functools.reduce(tk.maximum, [abs(grad).max() for grad in grads])
    else:
        powers = [
            square_sum(real_pairs(grad)) if order == 2 else (abs(grad).astype(float) ** order).sum()
            for grad in grads
        ]
        norm = functools.reduce(tk.add, powers) ** (1 / order)
    if error_if_nonfinite:
        message = "The norm of the gradients is {}, so they cannot be clipped."
        norm = tk.require(norm, norm < math.inf, message, RuntimeError)
    scale = tk.minimum(float(max_norm) / (norm + 1e-6), 1.0)
    dtype = np.result_type(*set(map(_real_dtype, grads)))
    grads.clear()
    while pairs:  # each old gradient is freed as the new one comes
        param, grad = pairs.pop()
        wide = widened(grad)
        param.grad = wide * scale.astype(_real_dtype(wide), copy=False)
    return norm.astype(dtype, copy=False)


@tk.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Limit each element of each gradient to the range from `-clip_value` to `clip_value`."""
    limit = float(clip_value)
    if not limit >= 0:
        raise ValueError(f"clip_value must be at least 0, but is {clip_value}.")
    for param, grad in _with_gradients(parameters):
        clipped = tk.minimum(tk.maximum(real_pairs(grad), -limit), limit)
        param.grad = tk.view_as_complex(clipped) if grad.dtype.kind == "c" else clipped

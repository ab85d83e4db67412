"""Negative log-likelihoods of counts and of measurements."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional.losses import in_dtype_of, paired, reduced
from tinygrad_ko import Tensor

__all__ = ["gaussian_nll_loss", "poisson_nll_loss"]


def poisson_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """`rate - target * log(rate)`, where `input` is the rate or, with `log_input`, its logarithm.

    `full` adds Stirling's approximation of `log(target!)`.
    """
    x, counts = paired("poisson_nll_loss", input, target)
    losses = tk.exp(x) - counts * x if log_input else x - counts * tk.log(x + eps)
    if full:
        n = tk.maximum(counts, 1)
        stirling = n * tk.log(n) - n + 0.5 * tk.log(2 * math.pi * n)
        losses = losses + tk.where(counts > 1, stirling, 0)
    return tk.as_tensor(reduced(losses, reduction))


def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`(log(var) + (input - target) ** 2 / var) / 2`; `full` adds `log(2 pi) / 2`.

    `var` is a number, or has the input's shape, in which an axis may be 1 or the last missing.
    It counts as at least `eps`, which leaves its gradient as it is.
    """
    x, target = paired("gaussian_nll_loss", input, target)
    variance = in_dtype_of(x, var)
    if variance.ndim and variance.shape == x.shape[:-1]:
        variance = variance[..., None]
    fits = all(n in (1, own) for n, own in zip(variance.shape, x.shape, strict=False))
    if variance.ndim not in (0, x.ndim) or not fits:
        raise ValueError(f"gaussian_nll_loss: variances of {variance.shape} do not fit {x.shape}.")
    variance = tk.require(variance, ~(variance < 0), "gaussian_nll_loss: a variance is {}.")
    variance = variance + tk.stop_gradient(tk.maximum(eps - variance, 0))
    losses = 0.5 * (tk.log(variance) + (x - target) ** 2 / variance)
    return tk.as_tensor(reduced(losses + 0.5 * math.log(2 * math.pi) * full, reduction))

"""Losses that ask for a margin between right and wrong. A sign is a target of 1 or -1."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._shared import float_tensor, with_shape
from nn.functional.activations import logsigmoid
from nn.functional.classification import one_hot
from nn.functional.losses import binary_cross_entropy_with_logits, in_dtype_of, paired, reduced
from nn.functional.similarity import pairwise_distance
from tinygrad_ko import Tensor, Value

__all__ = [
    "cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "multi_margin_loss",
    "multilabel_soft_margin_loss", "soft_margin_loss", "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
]  # fmt: skip


def _reduced(losses: Value, reduction: str) -> Tensor:
    return tk.as_tensor(reduced(losses, reduction))


def _hinge(x: Value) -> Value:
    return tk.clip(x, 0)


def margin_ranking_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: float = 0.0,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin - sign * (input1 - input2))`: the sign 1 asks `input1` to be the larger."""
    first, second = paired("margin_ranking_loss", input1, input2)
    gap, signs = paired("margin_ranking_loss", first - second, target)
    return _reduced(_hinge(margin - signs * gap), reduction)


def hinge_embedding_loss(
    input: ArrayLike, target: ArrayLike, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """For distances x: x where the sign is 1, and `max(0, margin - x)` where it is -1."""
    x, signs = paired("hinge_embedding_loss", input, target)
    losses = tk.where(signs != -1, x, 0) + tk.where(signs != 1, _hinge(margin - x), 0)
    return _reduced(losses, reduction)


def cosine_embedding_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: float = 0.0,
    *,
    reduction: str = "mean",
) -> Tensor:
    """For rows (N, D) and signs (N,): `1 - cos` for 1, and `max(0, cos - margin)` for -1."""
    a, b = float_tensor(input1), float_tensor(input2)
    cosines = (a * b).sum(-1) / tk.sqrt(((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12))
    cosines, signs = paired("cosine_embedding_loss", cosines, target)
    message = "cosine_embedding_loss: a target is 1 or -1, but one is {}."
    signs = tk.require(signs, abs(signs) == 1, message)
    return _reduced(tk.where(signs == 1, 1 - cosines, _hinge(cosines - margin)), reduction)


def soft_margin_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-sign * x))`, the logistic loss."""
    x, signs = paired("soft_margin_loss", input, target)
    return _reduced(-logsigmoid(signs * x), reduction)


def multilabel_soft_margin_loss(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The binary cross-entropy of logits (N, C), averaged over the classes first."""
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none")
    return _reduced(losses.mean(-1), reduction)


def multi_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    p: int = 1,
    margin: float = 1.0,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """For scores (N, C) and labels y: `sum(max(0, margin - x[y] + x[i]) ** p) / C` over i != y."""
    x, labels = float_tensor(input), tk.as_tensor(target)
    if x.ndim > 2 or labels.size != (len(x) if x.ndim == 2 else 1):
        raise ValueError(f"multi_margin_loss: labels {labels.shape} do not fit scores {x.shape}.")
    rows = tk.atleast_2d(x)
    is_label = one_hot(labels.reshape(-1), rows.shape[1]) == 1
    own = rows.gather(1, labels.reshape(-1, 1))
    losses = tk.where(is_label, 0, tk.relu(margin - own + rows) ** p).mean(1)
    if weight is not None:
        weights = with_shape(in_dtype_of(x, weight), rows.shape[1:], "The class weights")
        losses = losses * tk.take(weights, labels.reshape(-1))
    return _reduced(losses.reshape(np.shape(labels)), reduction)


def triplet_margin_with_distance_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`, for rows (N, D).

    With `swap`, `d(positive, negative)` takes the place of the second distance where it is less.
    """
    distance = distance_function or pairwise_distance
    a, near, far = map(float_tensor, (anchor, positive, negative))
    apart = tk.minimum(distance(a, far), distance(near, far)) if swap else distance(a, far)
    return _reduced(_hinge(margin + distance(a, near) - apart), reduction)


def triplet_margin_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss` with the `p`-norm as the distance."""
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction,
    )

"""How alike two vectors are."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._shared import float_tensor, widened, with_shape
from nn.functional.normalization import normalize
from tinygrad_ko import Tensor

__all__ = ["bilinear", "cosine_similarity", "pairwise_distance", "pdist"]


def cosine_similarity(x1: ArrayLike, x2: ArrayLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`sum(x1 * x2) / (norm(x1) * norm(x2))` along `dim`, with each norm at least `eps`.

    >>> F.cosine_similarity([[3.0, 4.0]], [[6.0, 8.0], [-4.0, 3.0]])
    Tensor([1., 0.])
    """
    pair = tk.broadcast_arrays(float_tensor(x1), float_tensor(x2))
    a, b = (normalize(widened(x), 2, dim, eps) for x in pair)
    return tk.as_tensor((a * b).sum(dim)).to(np.result_type(*pair))


def pairwise_distance(
    x1: ArrayLike, x2: ArrayLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last axis."""
    return (float_tensor(x1) - float_tensor(x2) + eps).norm(p, -1, keepdim)


def pdist(input: ArrayLike, p: float = 2.0) -> Tensor:
    """The `p`-norm distance of each pair of rows: (N, D) gives (N * (N - 1) / 2,)."""
    x = float_tensor(input)
    if x.ndim != 2:
        raise ValueError(f"pdist takes (N, D), but got shape {x.shape}.")
    first, second = np.triu_indices(len(x), 1)
    return pairwise_distance(x[first], x[second], p, 0)


def bilinear(
    input1: ArrayLike, input2: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None
) -> Tensor:
    """`out[..., o] = input1 @ weight[o] @ input2 + bias[o]`, for a weight (out, in1, in2)."""
    a, b, weight = float_tensor(input1), float_tensor(input2), float_tensor(weight)
    if a.shape[:-1] != b.shape[:-1] or a.shape[-1:] + b.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"bilinear: inputs of shapes {a.shape} and {b.shape} do not fit a weight of shape "
            f"{weight.shape}, which is (out_features, in1_features, in2_features)."
        )
    out: Tensor = tk.einsum("...i,oij,...j->...o", a, weight, b)
    return out if bias is None else out + with_shape(bias, weight.shape[:1], "bilinear: the bias")

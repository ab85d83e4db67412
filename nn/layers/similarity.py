"""Layers that compare two inputs."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.module import Module
from tinygrad_ko import Tensor

__all__ = ["Bilinear", "CosineSimilarity", "PairwiseDistance"]


class Bilinear(Module):
    """`x1 @ weight[o] @ x2 + bias[o]`: (..., in1) and (..., in2) -> (..., out_features)."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        self.in1_features, self.in2_features = in1_features, in2_features
        self.out_features = out_features
        self.weight = init.parameter(weight_init, (out_features, in1_features, in2_features), dtype)
        self.bias = init.parameter(bias_init, (out_features,), dtype) if bias else None

    def forward(self, input1: ArrayLike, input2: ArrayLike) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class CosineSimilarity(Module):
    """The cosine of the angle between two inputs along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: ArrayLike, x2: ArrayLike) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """The `p`-norm distance between two inputs along the last axis."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.p, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: ArrayLike, x2: ArrayLike) -> Tensor:
        return F.pairwise_distance(x1, x2, self.p, self.eps, self.keepdim)

"""Dense layers, embeddings, and layers that only reshape."""

from __future__ import annotations

import math
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_index as axis_index
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.module import Module, Parameter

__all__ = ["Embedding", "Flatten", "Identity", "Linear", "Unflatten"]


class Linear(Module):
    """`x @ weight.T + bias`: (..., in_features) -> (..., out_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = init.parameter(weight_init, (out_features, in_features), dtype)
        self.bias = init.parameter(bias_init, (out_features,), dtype) if bias else None

    def forward(self, input: tk.Value) -> tk.Value:
        return F.linear(input, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors: integers (...) -> (..., embedding_dim).

    One row feeds each output, so the default variance, 1 / fan_in, is 1. Row `padding_idx` starts
    as zeros and is not learnt.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight_init: init.Spec = "normal",
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = init.parameter(weight_init, (num_embeddings, embedding_dim), dtype)
        if padding_idx is not None:
            self.weight.data[padding_idx] = 0

    @classmethod
    def from_pretrained(
        cls, embeddings: tk.Value, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """A layer with a copy of the table `embeddings`, (num_embeddings, embedding_dim)."""
        table = Parameter(embeddings, requires_grad=not freeze)
        rows, columns = table.shape
        layer = cls(rows, columns, weight_init="zeros")
        layer.weight, layer.padding_idx = table, padding_idx
        return layer

    def forward(self, input: tk.Value) -> tk.Value:
        return F.embedding(input, self.weight, self.padding_idx)


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: tk.Value) -> tk.Value:
        return input


class Flatten(Module):
    """Merges a range of axes, by default all but the batch: (N, C, H, W) -> (N, C * H * W)."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: tk.Value) -> tk.Value:
        x = tk.as_array(input)
        start, stop = axis_index(self.start_dim, x.ndim), axis_index(self.end_dim, x.ndim) + 1
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


class Unflatten(Module):
    """Splits an axis: `Unflatten(1, (C, H, W))` gives (N, C * H * W) -> (N, C, H, W)."""

    def __init__(self, dim: int, unflattened_size: tk.Shape) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: tk.Value) -> tk.Value:
        x = tk.as_array(input)
        axis = axis_index(self.dim, x.ndim)
        return x.reshape((*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :]))

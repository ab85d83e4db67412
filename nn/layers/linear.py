"""Dense layers, embeddings, and layers that only reshape."""

from __future__ import annotations

import math
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_index as axis_index
from numpy.typing import ArrayLike, DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.functional._shared import refuse_options
from nn.module import Module, Parameter

__all__ = ["Embedding", "EmbeddingBag", "Flatten", "Identity", "Linear", "Unflatten"]


class Linear(Module):
    """`x @ weight.T + bias`: (..., in_features) -> (..., out_features).

    `weight` is (out_features, in_features), by default Gaussian with variance 1 / in_features.
    `bias` is (out_features,) and starts at zero; with `bias=False` there is none. `weight_init`
    and `bias_init` take an initializer of `nn.init` or its name.

    >>> layer = nn.Linear(20, 30, weight_init="he")
    >>> layer(tk.ones(128, 20)).shape, layer.weight.shape
    ((128, 30), (30, 20))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        self.in_features, self.out_features = in_features, out_features
        self.weight = init.parameter(weight_init, (out_features, in_features), dtype)
        self.bias = init.parameter(bias_init, (out_features,), dtype) if bias else None

    def forward(self, input: tk.Value) -> tk.Value:
        return F.linear(input, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors: integers (...) -> (..., embedding_dim).

    One row feeds each output, so the default variance, 1 / fan_in, is 1. Row `padding_idx` starts
    as zeros and is not learnt.

    `weight` is (num_embeddings, embedding_dim). Its gradient is dense, also with `sparse`.

    >>> nn.Embedding(1000, 16)(tk.tensor([[5, 7, 0], [2, 2, 9]])).shape
    (2, 3, 16)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        weight_init: init.Spec = "normal",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        refuse_options(
            type(self).__name__, max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq
        )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = init.parameter(weight_init, (num_embeddings, embedding_dim), dtype)
        if padding_idx is not None:
            self.weight.data[padding_idx] = 0

    @classmethod
    def from_pretrained(
        cls,
        embeddings: tk.Value,
        freeze: bool = True,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Self:
        """A layer with a copy of the table `embeddings`, (num_embeddings, embedding_dim)."""
        table = Parameter(embeddings, requires_grad=not freeze)
        rows, columns = table.shape
        layer = cls(rows, columns, weight_init="zeros", **options)
        layer.weight, layer.padding_idx = table, padding_idx
        return layer

    def forward(self, input: tk.Value) -> tk.Value:
        return F.embedding(input, self.weight, self.padding_idx)


class EmbeddingBag(Embedding):
    """The "sum", "mean" or "max" of an `Embedding` over each bag of indices: (bags, embedding_dim).

    It takes a row for each bag, or one vector and the `offsets` at which its bags begin.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: ArrayLike,
        offsets: ArrayLike | None = None,
        per_sample_weights: ArrayLike | None = None,
    ) -> tk.Tensor:
        return F.embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: tk.Value) -> tk.Value:
        return input


class Flatten(Module):
    """Merges a range of axes, by default all but the batch: (N, C, H, W) -> (N, C * H * W).

    >>> nn.Flatten()(tk.ones(8, 3, 4, 4)).shape
    (8, 48)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: tk.Value) -> tk.Value:
        x = tk.as_array(input)
        start, stop = axis_index(self.start_dim, x.ndim), axis_index(self.end_dim, x.ndim) + 1
        if start >= stop:
            raise ValueError(f"Flatten cannot start at axis {start} and end at axis {stop - 1}.")
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


class Unflatten(Module):
    """Splits an axis: `Unflatten(1, (C, H, W))` gives (N, C * H * W) -> (N, C, H, W)."""

    def __init__(self, dim: int, unflattened_size: tk.Shape) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: tk.Value) -> tk.Value:
        x = tk.as_array(input)
        axis = axis_index(self.dim, x.ndim)
        return x.reshape((*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :]))

"""Power-average pooling, and the reverse of max pooling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._geometry import Size, batched, per_axis
from nn.functional._shared import float_tensor, named, with_shape
from nn.functional.pooling import avg_pool1d, avg_pool2d, avg_pool3d
from tinygrad_ko import Tensor, Value

__all__ = ["lp_pool1d", "lp_pool2d", "lp_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d"]


def _power_pooling(rank: int, average: Callable[..., Value]) -> Callable[..., Tensor]:
    def pool(
        input: ArrayLike,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
    ) -> Tensor:
        """`sum(x ** p) ** (1 / p)` over each window of (N, C, *spatial), for p = `norm_type`."""
        if not 0 < abs(norm_type) < math.inf:
            raise ValueError(f"norm_type is finite and not 0, not {norm_type}. See max pooling.")
        means: Tensor = average(float_tensor(input) ** norm_type, kernel_size, stride, 0, ceil_mode)
        sums = means * math.prod(per_axis(kernel_size, rank, "kernel_size"))
        return (sums ** (1 / norm_type)).masked_fill(sums == 0, 0)  # with no gradient at 0

    return named(pool, f"lp_pool{rank}d")


def _unpooling(rank: int) -> Callable[..., Tensor]:
    name = f"max_unpool{rank}d"

    def unpool(
        input: ArrayLike,
        indices: ArrayLike,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Zeros, with each maximum back at the index that max pooling gave for it."""
        x = tk.as_tensor(input)
        settings = zip(
            batched(name, x, rank).shape[2:],
            per_axis(kernel_size, rank, "kernel_size"),
            per_axis(stride or kernel_size, rank, "stride"),
            per_axis(padding, rank, "padding", least=0),
            strict=True,
        )
        lengths = [(n - 1) * step + size - 2 * margin for n, size, step, margin in settings]
        lengths = lengths if output_size is None else list(output_size)[-rank:]
        places = tk.as_tensor(with_shape(indices, x.shape, f"{name}: the indices")).flatten(-rank)
        zeros = x.new_zeros(*x.shape[:-rank], math.prod(lengths))
        return zeros.scatter(-1, places, x.flatten(-rank)).unflatten(-1, lengths)

    return named(unpool, name)


lp_pool1d, lp_pool2d, lp_pool3d = map(
    _power_pooling, (1, 2, 3), (avg_pool1d, avg_pool2d, avg_pool3d)
)
max_unpool1d, max_unpool2d, max_unpool3d = map(_unpooling, (1, 2, 3))

"""Normalisation layers. Each keeps its input's shape; weights start at one and biases at zero."""

from __future__ import annotations

from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.functional._geometry import Size, as_shape
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "LayerNorm", "RMSNorm"]


class LayerNorm(Module):
    """Standardises (..., *normalized_shape) over those last axes, then scales and shifts."""

    def __init__(
        self,
        normalized_shape: Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        weight_init: init.Spec = "ones",
        bias_init: init.Spec = "zeros",
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = eps
        self.weight = init.parameter(weight_init, shape, dtype) if elementwise_affine else None
        self.bias = init.parameter(bias_init, shape, dtype) if elementwise_affine and bias else None

    def forward(self, input: Value) -> Value:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Divides (..., *normalized_shape) by its root mean square over those axes, then scales."""

    def __init__(
        self,
        normalized_shape: Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        weight_init: init.Spec = "ones",
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = eps
        self.weight = init.parameter(weight_init, shape, dtype) if elementwise_affine else None

    def forward(self, input: Value) -> Value:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Standardises groups of channels in each example of (N, C, ...), then scales and shifts."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        weight_init: init.Spec = "ones",
        bias_init: init.Spec = "zeros",
        dtype: DTypeLike | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not split into {num_groups} groups.")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = init.parameter(weight_init, (num_channels,), dtype) if affine else None
        self.bias = init.parameter(bias_init, (num_channels,), dtype) if affine else None

    def forward(self, input: Value) -> Value:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Module):
    _inputs: ClassVar[dict[int, str]]  # the shapes that it takes, by their number of axes
    running_mean: tk.Tensor | None
    running_var: tk.Tensor | None
    num_batches_tracked: tk.Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        weight_init: init.Spec = "ones",
        bias_init: init.Spec = "zeros",
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = init.parameter(weight_init, (num_features,), dtype) if affine else None
        self.bias = init.parameter(bias_init, (num_features,), dtype) if affine else None
        zeros = np.zeros(num_features, np.float32 if dtype is None else dtype)
        starts = {"running_mean": zeros, "running_var": zeros + 1, "num_batches_tracked": 0}
        for name, start in starts.items():
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: Value) -> Value:
        x = tk.as_array(input)
        if x.ndim not in self._inputs or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} takes {' or '.join(self._inputs.values())} with "
                f"C = {self.num_features}, but got shape {x.shape}."
            )
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if count is None or (self.training and not self.track_running_stats):
            return F.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        momentum = 1 / (count + 1) if self.momentum is None else self.momentum
        out = F.batch_norm(
            x, mean, variance, self.weight, self.bias, self.training, momentum, self.eps
        )
        if self.training:
            count.data = count + 1
        return out


class BatchNorm1d(_BatchNorm):
    """Standardises each channel of (N, C) or (N, C, L) over the batch. See `BatchNorm2d`."""

    _inputs = {2: "(N, C)", 3: "(N, C, L)"}


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of (N, C, H, W) over the batch, then scales and shifts.

    Evaluation uses running statistics: a moving average or, with `momentum=None`, a plain one.
    """

    _inputs = {4: "(N, C, H, W)"}


class BatchNorm3d(_BatchNorm):
    """Standardises each channel of (N, C, D, H, W) over the batch. See `BatchNorm2d`."""

    _inputs = {5: "(N, C, D, H, W)"}

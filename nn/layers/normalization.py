"""Normalisation layers. Each keeps its input's shape; weights start at one and biases at zero."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.functional._geometry import Size, as_shape, batched
from nn.module import Module
from tinygrad_ko import Tensor, Value

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d",
    "InstanceNorm3d", "LayerNorm", "LocalResponseNorm", "RMSNorm",
]  # fmt: skip


class LayerNorm(Module):
    """Standardises (..., *normalized_shape) over those last axes, then scales and shifts.

    y = (x - mean) / sqrt(var + eps) * weight + bias, where var divides by n. `weight` and `bias`
    have `normalized_shape`; without `elementwise_affine` there are none.

    >>> nn.LayerNorm(2, eps=0)(tk.tensor([[1.0, 3.0], [10.0, 0.0]])).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    def __init__(
        self,
        normalized_shape: Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        weight_init: init.Spec = "ones",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = eps
        self.weight = init.parameter(weight_init, shape, dtype) if elementwise_affine else None
        self.bias = init.parameter(bias_init, shape, dtype) if elementwise_affine and bias else None

    def forward(self, input: Value) -> Value:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Divides (..., *normalized_shape) by its root mean square over those axes, then scales.

    y = x / sqrt(mean(x ** 2) + eps) * weight. `eps` is by default that of float32, or of float64.

    >>> nn.RMSNorm(2, eps=0)(tk.tensor([4.0, -4.0])).tolist()
    [1.0, -1.0]
    """

    def __init__(
        self,
        normalized_shape: Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        weight_init: init.Spec = "ones",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        self.normalized_shape = shape = as_shape(normalized_shape)
        self.eps = eps
        self.weight = init.parameter(weight_init, shape, dtype) if elementwise_affine else None

    def forward(self, input: Value) -> Value:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Standardises groups of channels in each example of (N, C, ...), then scales and shifts.

    y = (x - mean) / sqrt(var + eps) * weight + bias, with a weight and a bias for each channel.

    >>> nn.GroupNorm(num_groups=2, num_channels=8)(tk.randn(4, 8, 5, 5)).shape
    (4, 8, 5, 5)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        weight_init: init.Spec = "ones",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_channels} channels do not split into {num_groups} groups.")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = init.parameter(weight_init, (num_channels,), dtype) if affine else None
        self.bias = init.parameter(bias_init, (num_channels,), dtype) if affine and bias else None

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
        bias: bool = True,
        weight_init: init.Spec = "ones",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = init.parameter(weight_init, (num_features,), dtype) if affine else None
        self.bias = init.parameter(bias_init, (num_features,), dtype) if affine and bias else None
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

    y = (x - mean) / sqrt(var + eps) * weight + bias, with C = `num_features` of each. In training,
    running = (1 - momentum) * running + momentum * the batch's statistic.

    >>> layer = nn.BatchNorm2d(1, momentum=0.5)
    >>> output = layer(tk.arange(8.0).reshape(2, 1, 2, 2))
    >>> layer.running_mean.tolist()
    [1.75]
    """

    _inputs = {4: "(N, C, H, W)"}


class BatchNorm3d(_BatchNorm):
    """Standardises each channel of (N, C, D, H, W) over the batch. See `BatchNorm2d`."""

    _inputs = {5: "(N, C, D, H, W)"}


class _InstanceNorm(_BatchNorm):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **options)

    def forward(self, input: ArrayLike) -> Tensor:
        out = F.instance_norm(
            batched(type(self).__name__, tk.as_array(input), self._rank),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            use_input_stats=self.training or not self.track_running_stats,
            momentum=self.momentum or 0.0,
            eps=self.eps,
        )
        return out if np.ndim(input) == out.ndim else out[0]


class InstanceNorm1d(_InstanceNorm):
    """Standardises each channel of each example of (N, C, L); `affine` scales too."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Standardises each channel of each example of (N, C, H, W); `affine` scales too."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Standardises each channel of each example of (N, C, D, H, W); `affine` scales too."""

    _rank = 3


class LocalResponseNorm(Module):
    """Divides (N, C, ...) by a power of the mean square of `size` neighbouring channels."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta = size, alpha, beta
        self.k = k

    def forward(self, input: ArrayLike) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

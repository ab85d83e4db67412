"""Pooling layers. Each also takes a single example, without the batch axis N."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from nn import functional as F
from nn.functional._geometry import Size
from nn.functional._shared import refuse_options
from nn.module import Module
from tinygrad_ko import Value

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "LPPool1d",
    "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d",
    "MaxUnpool3d",
]  # fmt: skip


class _Pool(Module):
    _function: ClassVar[Callable[..., Value]]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode
        self.return_indices = return_indices

    def forward(self, input: Value) -> Value:
        window = (self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        return type(self)._function(input, *window, self.return_indices)


class MaxPool1d(_MaxPool):
    """The largest element of each window: (N, C, L) -> (N, C, L')."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """The largest element of each window: (N, C, H, W) -> (N, C, H', W').

    H' = (H + 2 * padding - kernel_size) // stride + 1, rounded up with `ceil_mode`. `stride` is
    by default `kernel_size`. With `return_indices`, it also gives the places of the maxima.

    >>> nn.MaxPool2d(2)(tk.arange(8.0).reshape(1, 1, 2, 4))
    Tensor([[[[5., 7.]]]])
    """

    _function = F.max_pool2d


class MaxPool3d(_MaxPool):
    """The largest element of each window: (N, C, D, H, W) -> (N, C, D', H', W')."""

    _function = F.max_pool3d


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Value) -> Value:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return type(self)._function(input, *window, self.count_include_pad, self.divisor_override)


class AvgPool1d(_AvgPool):
    """The mean of each window: (N, C, L) -> (N, C, L')."""

    _function = F.avg_pool1d


class AvgPool2d(_AvgPool):
    """The mean of each window: (N, C, H, W) -> (N, C, H', W').

    H' = (H + 2 * padding - kernel_size) // stride + 1, rounded up with `ceil_mode`. `stride` is
    by default `kernel_size`. Padding counts as zeros, unless `count_include_pad` is false.

    >>> nn.AvgPool2d(2)(tk.arange(8.0).reshape(1, 1, 2, 4))
    Tensor([[[[2.5, 4.5]]]])
    """

    _function = F.avg_pool2d


class AvgPool3d(_AvgPool):
    """The mean of each window: (N, C, D, H, W) -> (N, C, D', H', W')."""

    _function = F.avg_pool3d


class _AdaptivePool(_Pool):
    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        refuse_options(type(self).__name__, return_indices=return_indices)
        self.output_size = output_size

    def forward(self, input: Value) -> Value:
        return type(self)._function(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages (N, C, L) down to (N, C, output_size)."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (N, C, H, W) down to (N, C, *output_size).

    >>> nn.AdaptiveAvgPool2d(1)(tk.ones(8, 64, 7, 5)).shape
    (8, 64, 1, 1)
    """

    _function = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptivePool):
    """Averages (N, C, D, H, W) down to (N, C, *output_size)."""

    _function = F.adaptive_avg_pool3d


class AdaptiveMaxPool1d(_AdaptivePool):
    """Takes maxima of (N, C, L) down to (N, C, output_size)."""

    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptivePool):
    """Takes maxima of (N, C, H, W) down to (N, C, *output_size)."""

    _function = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptivePool):
    """Takes maxima of (N, C, D, H, W) down to (N, C, *output_size)."""

    _function = F.adaptive_max_pool3d


class _LPPool(_Pool):
    def __init__(
        self,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
    ) -> None:
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode

    def forward(self, input: Value) -> Value:
        window = (self.kernel_size, self.stride, self.ceil_mode)
        return type(self)._function(input, self.norm_type, *window)


class LPPool1d(_LPPool):
    """`sum(x ** p) ** (1 / p)` over each window of (N, C, L), for p = `norm_type`."""

    _function = F.lp_pool1d


class LPPool2d(_LPPool):
    """`sum(x ** p) ** (1 / p)` over each window of (N, C, H, W), for p = `norm_type`."""

    _function = F.lp_pool2d


class LPPool3d(_LPPool):
    """`sum(x ** p) ** (1 / p)` over each window of (N, C, D, H, W), for p = `norm_type`."""

    _function = F.lp_pool3d


class _MaxUnpool(_Pool):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(self, input: Value, indices: Value, output_size: Size | None = None) -> Value:
        window = (self.kernel_size, self.stride, self.padding)
        return type(self)._function(input, indices, *window, output_size)


class MaxUnpool1d(_MaxUnpool):
    """`unpool(maxima, indices)`: zeros, with the maxima of `MaxPool1d` back in their places."""

    _function = F.max_unpool1d


class MaxUnpool2d(_MaxUnpool):
    """`unpool(maxima, indices)`: zeros, with the maxima of `MaxPool2d` back in their places."""

    _function = F.max_unpool2d


class MaxUnpool3d(_MaxUnpool):
    """`unpool(maxima, indices)`: zeros, with the maxima of `MaxPool3d` back in their places."""

    _function = F.max_unpool3d

"""Pooling layers. Each also takes a single example, without the batch axis N."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from nn import functional as F
from nn.functional._geometry import Size
from nn.module import Module
from tinygrad_ko import Value

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AvgPool1d", "AvgPool2d", "MaxPool1d", "MaxPool2d",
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
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: Value) -> Value:
        return type(self)._function(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class MaxPool1d(_MaxPool):
    """The largest element of each window: (N, C, L) -> (N, C, L')."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """The largest element of each window: (N, C, H, W) -> (N, C, H', W')."""

    _function = F.max_pool2d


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
    """The mean of each window: (N, C, H, W) -> (N, C, H', W')."""

    _function = F.avg_pool2d


class _AdaptivePool(_Pool):
    def __init__(self, output_size: Any) -> None:
        self.output_size = output_size

    def forward(self, input: Value) -> Value:
        return type(self)._function(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages (N, C, L) down to (N, C, output_size)."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages (N, C, H, W) down to (N, C, *output_size)."""

    _function = F.adaptive_avg_pool2d


class AdaptiveMaxPool1d(_AdaptivePool):
    """Takes maxima of (N, C, L) down to (N, C, output_size)."""

    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptivePool):
    """Takes maxima of (N, C, H, W) down to (N, C, *output_size)."""

    _function = F.adaptive_max_pool2d

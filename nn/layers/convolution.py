"""Convolutional layers. Each also takes a single example, without the batch axis N."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from numpy.typing import DTypeLike

from nn import functional as F
from nn import init
from nn.functional._geometry import Size, per_axis
from nn.functional.convolution import margins_for
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"]


class _Filters(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Value]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size,
        dilation: Size,
        groups: int,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{in_channels} and {out_channels} channels do not both split into {groups} groups."
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(kernel_size, self._rank, "kernel_size")
        self.stride = per_axis(stride, self._rank, "stride")
        self.dilation = per_axis(dilation, self._rank, "dilation")
        self.groups = groups


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode not in (modes := ("zeros", "reflect", "replicate", "circular")):
            raise ValueError(f"padding_mode is one of {', '.join(modes)}, not {padding_mode!r}.")
        named = isinstance(padding, str)
        self.padding = padding if named else per_axis(padding, self._rank, "padding", least=0)
        self.padding_mode = padding_mode
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = init.parameter(weight_init, shape, dtype)
        self.bias = init.parameter(bias_init, (out_channels,), dtype) if bias else None

    def forward(self, input: Value) -> Value:
        padding = self.padding
        if self.padding_mode != "zeros":
            margins = margins_for(padding, self.kernel_size, self.stride, self.dilation)
            input = F.pad(input, [n for pair in margins[::-1] for n in pair], self.padding_mode)
            padding = 0
        return type(self)._function(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class Conv1d(_Conv):
    """(N, in_channels, L) -> (N, out_channels, L'). See `Conv2d`."""

    _rank, _function = 1, F.conv1d


class Conv2d(_Conv):
    """(N, in_channels, H, W) -> (N, out_channels, H', W').

    H' = (H + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1, or H with
    `padding="same"`. The weight is (out_channels, in_channels / groups, *kernel_size).
    """

    _rank, _function = 2, F.conv2d


class Conv3d(_Conv):
    """(N, in_channels, D, H, W) -> (N, out_channels, D', H', W'). See `Conv2d`."""

    _rank, _function = 3, F.conv3d


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = per_axis(padding, self._rank, "padding", least=0)
        self.output_padding = per_axis(output_padding, self._rank, "output_padding", least=0)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self.weight = init.parameter(weight_init, shape, dtype)
        self.bias = init.parameter(bias_init, (out_channels,), dtype) if bias else None

    def forward(self, input: Value) -> Value:
        settings = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return type(self)._function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """(N, in_channels, L) -> (N, out_channels, L'). See `ConvTranspose2d`."""

    _rank, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """(N, in_channels, H, W) -> (N, out_channels, H', W'): undoes the shape change of a `Conv2d`.

    H' = (H - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1.
    The weight is (in_channels, out_channels / groups, *kernel_size).
    """

    _rank, _function = 2, F.conv_transpose2d

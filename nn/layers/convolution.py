"""Convolutional layers. Each also takes a single example, without the batch axis N."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.functional._geometry import Size, per_axis, spans
from nn.functional.convolution import margins_for
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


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
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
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
    """(N, in_channels, L) -> (N, out_channels, L'). See `Conv2d`.

    >>> nn.Conv1d(4, 8, kernel_size=5)(tk.ones(2, 4, 100)).shape
    (2, 8, 96)
    """

    _rank, _function = 1, F.conv1d


class Conv2d(_Conv):
    """(N, in_channels, H, W) -> (N, out_channels, H', W').

    H' = (H + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1, or H with
    `padding="same"`. The weight is (out_channels, in_channels / groups, *kernel_size).

    Each output is the bias plus the sum of a window of the input times one filter. `kernel_size`,
    `stride`, `padding` and `dilation` are one number or a pair. `groups` splits the channels into
    sets that do not mix. `padding_mode` is "zeros", "reflect", "replicate" or "circular".

    >>> nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)(tk.ones(8, 3, 32, 32)).shape
    (8, 16, 16, 16)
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
        padding_mode: str = "zeros",
        *,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode != "zeros":
            raise ValueError(f'A transposed convolution pads with "zeros", not {padding_mode!r}.')
        self.padding = per_axis(padding, self._rank, "padding", least=0)
        self.output_padding = per_axis(output_padding, self._rank, "output_padding", least=0)
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self.weight = init.parameter(weight_init, shape, dtype)
        self.bias = init.parameter(bias_init, (out_channels,), dtype) if bias else None

    def forward(self, input: Value, output_size: Sequence[int] | None = None) -> Value:
        extra = self.output_padding
        if output_size is not None:
            lengths = np.array(np.shape(input)[-self._rank :])
            least = (lengths - 1) * self.stride + spans(self.kernel_size, self.dilation)
            least -= 2 * np.array(self.padding)
            extra = tuple((output_size[-self._rank :] - least).tolist())
            if not all(0 <= n < step for n, step in zip(extra, self.stride, strict=True)):
                raise ValueError(
                    f"For an input of shape {np.shape(input)}, output_size is from {least} to "
                    f"{least + self.stride - 1}, not {tuple(output_size)}."
                )
        settings = (self.stride, self.padding, extra, self.groups, self.dilation)
        return type(self)._function(input, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    """(N, in_channels, L) -> (N, out_channels, L'). See `ConvTranspose2d`."""

    _rank, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """(N, in_channels, H, W) -> (N, out_channels, H', W'): undoes the shape change of a `Conv2d`.

    H' = (H - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1.
    The weight is (in_channels, out_channels / groups, *kernel_size).

    A call may choose among the sizes that a stride leaves open with `output_size=`.

    >>> nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1)(tk.ones(8, 16, 7, 7)).shape
    (8, 3, 14, 14)
    """

    _rank, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """(N, in_channels, D, H, W) -> (N, out_channels, D', H', W'). See `ConvTranspose2d`."""

    _rank, _function = 3, F.conv_transpose3d

"""Moving the elements of images between their spatial axes and their channels."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._geometry import (
    Margins,
    Size,
    batched,
    check_fit,
    padded,
    padded_lengths,
    per_axis,
    spans,
)
from tinygrad_ko import Shape, Tensor

__all__ = ["channel_shuffle", "fold", "pixel_shuffle", "pixel_unshuffle", "unfold"]


def _window(
    name: str, shape: Shape, size: Size, dilation: Size, padding: Size, stride: Size
) -> tuple[dict[str, Shape], Margins]:
    settings = {"size": size, "stride": stride, "dilation": dilation}
    window = {key: per_axis(value, 2, f"{name}: the {key}") for key, value in settings.items()}
    margins = tuple((n, n) for n in per_axis(padding, 2, "padding", least=0))
    check_fit(name, shape, margins, spans(window["size"], window["dilation"]))
    return window, margins


def unfold(
    input: ArrayLike, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """The L patches of (N, C, H, W) as columns, also called im2col: (N, C * kh * kw, L)."""
    x = batched("unfold", tk.as_tensor(input), 2)
    window, margins = _window("unfold", x.shape, kernel_size, dilation, padding, stride)
    patches: Tensor = tk.windows(padded(x, margins), **window).permute(0, 1, 4, 5, 2, 3)
    columns = patches.flatten(4).flatten(1, 3).clone()
    return columns if np.ndim(input) == 4 else columns[0]


def fold(
    input: ArrayLike,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """Add the columns of (N, C * kh * kw, L) up where `unfold` took them: (N, C, *output_size)."""
    x, lengths = tk.as_tensor(input), per_axis(output_size, 2, "output_size")
    window, margins = _window("fold", lengths, kernel_size, dilation, padding, stride)
    lengths = padded_lengths(lengths, margins)
    keys = tk.window_keys(lengths, **window)
    counts = np.broadcast_to(0, lengths)[keys[0]].shape
    if x.ndim not in (2, 3) or x.shape[-2] % len(keys) or x.shape[-1] != math.prod(counts):
        raise ValueError(
            f"fold takes (N, C * {len(keys)}, {math.prod(counts)}) for these settings, "
            f"but got shape {x.shape}."
        )
    leading = (*x.shape[:-2], x.shape[-2] // len(keys))
    pieces = x.reshape(*leading, len(keys), *counts).unbind(-3)
    image = tk.embed(*pieces, keys=keys, shape=leading + lengths)
    return tk.as_tensor(padded(image, tuple((-before, -after) for before, after in margins)))


def pixel_shuffle(input: ArrayLike, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) -> (..., C, H * r, W * r), for the factor r."""
    x, r = tk.as_tensor(input), upscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-3] % (r * r):
        raise ValueError(f"pixel_shuffle takes (..., C * {r * r}, H, W), but got shape {x.shape}.")
    blocks = x.unflatten(-3, (x.shape[-3] // (r * r), r, r)).movedim((-4, -3), (-3, -1))
    return blocks.flatten(-2).flatten(-3, -2).clone()


def pixel_unshuffle(input: ArrayLike, downscale_factor: int) -> Tensor:
    """(..., C, H * r, W * r) -> (..., C * r * r, H, W): the reverse of `pixel_shuffle`."""
    x, r = tk.as_tensor(input), downscale_factor
    if x.ndim < 3 or r < 1 or x.shape[-2] % r or x.shape[-1] % r:
        raise ValueError(f"pixel_unshuffle takes (..., C, H * {r}, W * {r}), not {x.shape}.")
    blocks = x.reshape(*x.shape[:-2], x.shape[-2] // r, r, x.shape[-1] // r, r)
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3).clone()


def channel_shuffle(input: ArrayLike, groups: int) -> Tensor:
    """Interleave the `groups` groups of channels of (N, C, ...)."""
    x = tk.as_tensor(input)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"channel_shuffle: axis 1 of {x.shape} has no {groups} equal groups.")
    return x.unflatten(1, (groups, x.shape[1] // groups)).swapaxes(1, 2).flatten(1, 2).clone()

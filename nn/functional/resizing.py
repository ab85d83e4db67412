"""Changing the size of images and signals, by padding or by interpolation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

import tinygrad_ko as tk
from nn.functional._geometry import Margins, Size, on_feature_maps, padded, padded_lengths, per_axis
from nn.functional._shared import floating, refuse_options
from nn.functional.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from tinygrad_ko import Array, ArrayLike, Value

__all__ = ["interpolate", "pad"]

#: The modes that blend neighbours, and how many spatial axes each is for.
_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
#: The modes that pick one element, and where in its cell each new element looks.
_PICKING = {"nearest": 0.0, "nearest-exact": 0.5}
_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(
    input: ArrayLike, pad: Sequence[int], mode: str = "constant", value: float | None = 0
) -> Value:
    """Pad by (left, right, top, bottom, ...), from the last axis backwards; negative numbers crop.

    `mode` is "constant", "reflect", "replicate" or "circular".

    >>> F.pad(tk.tensor([[1, 2]]), (1, 0, 0, 1))
    Tensor([[0, 1, 2],
            [0, 0, 0]])
    """
    x = tk.as_array(input)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad: {tuple(pad)} is not a pair for each of the last axes of {x.shape}.")
    margins = tuple(zip(pad[-2::-2], pad[::-2], strict=True))
    if margins and min(padded_lengths(x.shape, margins)) < 0:
        raise ValueError(f"pad: {tuple(pad)} crops more than there is of shape {x.shape}.")
    if mode == "constant":
        return padded(x, margins, value or 0)
    if mode not in _NUMPY_MODES:
        raise ValueError(f"pad: the mode is constant, {', '.join(_NUMPY_MODES)}; not {mode!r}.")
    return _pad(x, margins=margins, mode=mode)


@on_feature_maps
def _pad(x: Value, margins: Margins, mode: str) -> Value:
    added = tuple((max(before, 0), max(after, 0)) for before, after in margins)
    removed = tuple((min(before, 0), min(after, 0)) for before, after in margins)
    widths = ((0, 0),) * (x.ndim - len(margins)) + added
    if mode == "circular":  # as in PyTorch, what is cropped does not come round
        return tk.pad(padded(x, removed), widths, "wrap")
    return padded(tk.pad(x, widths, _NUMPY_MODES[mode]), removed)


def interpolate(
    input: ArrayLike,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    """Resample (N, C, *spatial) to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" or "area".
    With `align_corners`, the centres of the first and last elements stay in place, not their
    edges. With `recompute_scale_factor`, a factor only chooses the size.

    >>> F.interpolate(tk.tensor([[[1.0, 3.0]]]), scale_factor=2, mode="linear")
    Tensor([[[1. , 1.5, 2.5, 3. ]]])
    """
    refuse_options("interpolate", antialias=antialias)
    x = tk.as_array(input)
    rank = x.ndim - 2
    if rank < 1 or 0 in x.shape[2:]:
        raise ValueError(f"interpolate takes (N, C, *spatial), but got shape {x.shape}.")
    modes = [*_PICKING, "area", *(name for name, axes in _BLENDING.items() if axes == rank)]
    if mode not in modes:
        raise ValueError(f"interpolate: {x.shape} takes the mode {', '.join(modes)}; not {mode!r}.")
    if align_corners and mode not in _BLENDING:
        raise ValueError(f"interpolate: align_corners has no meaning in the mode {mode!r}.")
    grid = _grid(x.shape[2:], size, scale_factor)
    counts = [count for count, _ in grid]
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](x, counts)
    if recompute_scale_factor:
        grid = _grid(x.shape[2:], counts, None)
    return _interpolate(x, grid=tuple(grid), mode=mode, align_corners=bool(align_corners))


@on_feature_maps
def _interpolate(
    x: Value, grid: Sequence[tuple[int, float]], mode: str, align_corners: bool
) -> Value:
    axes = list(enumerate(grid, 2))
    # Look-ups along the last axis are the slow ones, so they go where the array is smallest.
    for axis, (count, step) in axes[::-1] if grid[-1][1] < 1 else axes:
        if mode in _PICKING:
            x = _picked(x, axis, count, step, _PICKING[mode])
            continue
        places = (np.arange(count) + 0.5) * step - 0.5
        # PyTorch leaves an axis alone if a factor rounds to its length, unless it is cubic.
        if align_corners or (count == x.shape[axis] and mode != "bicubic"):
            places = np.linspace(0, x.shape[axis] - 1, count)
        x = _blended(floating(x), axis, places, cubic=mode == "bicubic")
    return x


def _grid(
    lengths: tk.Shape, size: Size | None, scale_factor: float | Sequence[float] | None
) -> list[tuple[int, float]]:
    """For each axis, the new length, and how far apart the new elements are among the old."""
    if size is not None and scale_factor is None:
        counts = per_axis(size, len(lengths), "size")
        return [(count, n / count) for n, count in zip(lengths, counts, strict=True)]
    if size is not None or scale_factor is None:
        raise ValueError("interpolate takes either size or scale_factor.")
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(lengths)
    if len(factors) != len(lengths) or not min(map(operator.mul, lengths, factors)) >= 1:
        raise ValueError(f"interpolate: axes of {lengths} cannot be scaled by {scale_factor}.")
    return [(int(n * factor), 1 / factor) for n, factor in zip(lengths, factors, strict=True)]


def _picked(x: Value, axis: int, count: int, step: float, offset: float) -> Value:
    length = x.shape[axis]
    places = (np.arange(count, dtype=np.float32) + offset) * np.float32(step)  # PyTorch's rounding
    indices = np.minimum(places.astype(int), length - 1)
    if np.array_equal(indices, np.arange(length).repeat(count // length)):  # no look-up is needed
        return tk.repeat(x, count // length, axis)
    return tk.take(x, indices, axis)


def _blended(x: Value, axis: int, places: Array, cubic: bool) -> Value:
    terms = []
    for shift in range(-1, 3) if cubic else range(2):
        neighbours = np.floor(places).astype(int) + shift
        distance = abs(places - neighbours)
        weights = (cubic_weight(distance) if cubic else 1 - distance).astype(x.dtype)
        values = tk.take(x, neighbours.clip(0, x.shape[axis] - 1), axis)
        terms.append(values * weights.reshape(-1, *[1] * (x.ndim - 1 - axis)))
    return functools.reduce(operator.add, terms)


def cubic_weight(distance: Value) -> Value:
    """Keys's kernel, with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return tk.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)

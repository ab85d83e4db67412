"""Reading images at places that are computed, as a spatial transformer does."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._shared import float_tensor
from nn.functional.resizing import cubic_weight
from tinygrad_ko import Tensor, Value

__all__ = ["affine_grid", "grid_sample"]


def affine_grid(theta: ArrayLike, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that applies the matrices `theta`, (N, 2, 3) or (N, 3, 4).

    `size` is the shape of the output, (N, C, H, W) or (N, C, D, H, W).
    """
    matrices, lengths = float_tensor(theta), tuple(size[2:])
    if matrices.shape != (size[0], len(lengths), len(lengths) + 1):
        raise ValueError(f"affine_grid: matrices of {matrices.shape} do not fit the size {size}.")
    lines = [np.linspace(-1, 1, n) * ((n > 1) if align_corners else (n - 1) / n) for n in lengths]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(lengths)], -1)
    return tk.as_tensor(tk.einsum("...k,njk->n...j", points.astype(matrices.dtype), matrices))


def _inside(place: Value, length: int, padding_mode: str, align_corners: bool) -> Value:
    """`place`, brought into the image as the padding mode says."""
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection" and length > 1:
        start, span = (0, length - 1) if align_corners else (-0.5, length)
        place = start + span - abs(abs(place - start) % (2 * span) - span)
    return tk.where(place > 0, tk.where(place < length - 1, place, length - 1), 0)


def _neighbours(
    coordinate: Value, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Value, Value]]:
    """Along one axis, the index and the weight of each element that a sample blends."""
    place = (coordinate + 1) / 2 * (length - 1 if align_corners else length)
    place = place if align_corners else place - 0.5
    inside = functools.partial(
        _inside, length=length, padding_mode=padding_mode, align_corners=align_corners
    )
    place = place if mode == "bicubic" else inside(place)
    first = tk.rint(place) if mode == "nearest" else tk.floor(place)
    share = place - first
    if mode == "bicubic":
        distances = (1 + share, share, 1 - share, 2 - share)
        pairs = [(inside(first + i), cubic_weight(d)) for i, d in enumerate(distances, -1)]
    elif mode == "nearest":
        pairs = [(first, share * 0 + 1)]  # so that the grid gets a gradient, of zero
    else:
        pairs = [(first, 1 - share), (first + 1, share)]
    results = []
    for index, weight in pairs:
        exists = (index >= 0) & (index < length)
        results.append((tk.where(exists, index, 0).long(), weight * exists))
    return results


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read (N, C, H, W) at the places (x, y) of `grid`, (N, H', W', 2): gives (N, C, H', W').

    Coordinates run from -1 to 1 between the image's edges or, with `align_corners`, between the
    centres of its corner pixels. `mode` is "bilinear", "nearest" or "bicubic". Outside the image,
    `padding_mode` gives "zeros", the "border" or a "reflection". Volumes take places (x, y, z).
    """
    x, grid = float_tensor(input), float_tensor(grid)
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise ValueError(f"grid_sample: a grid of shape {grid.shape} does not fit {x.shape}.")
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f'grid_sample: mode is "bilinear", "nearest" or "bicubic", not {mode!r}.')
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f'grid_sample: padding_mode is "zeros", "border" or "reflection", not {padding_mode!r}.'
        )
    axes = [
        _neighbours(grid[..., rank - 1 - axis], length, mode, padding_mode, bool(align_corners))
        for axis, length in enumerate(x.shape[2:])
    ]
    pixels, examples = x.movedim(1, -1), np.arange(len(x)).reshape(-1, *[1] * rank)
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        share = math.prod(weights[1:], start=weights[0])
        terms.append(tk.chain_either(share[..., None], tk.gather(pixels, examples, *indices)))
    return tk.as_tensor(functools.reduce(operator.add, terms)).movedim(-1, 1)

"""Sizes, padding and batch axes of images, shared by convolution and pooling."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Shape, Value

#: One number for all spatial axes, or one for each.
Size: TypeAlias = int | Sequence[int]
#: For each spatial axis, how much to add before and after.
Margins: TypeAlias = tuple[tuple[int, int], ...]


def as_shape(size: Size) -> Shape:
    return tuple(size) if isinstance(size, Sequence) else (size,)


def per_axis(size: Any, rank: int, what: str, least: int = 1) -> Shape:
    """`size` as one number for each of `rank` axes."""
    sizes = as_shape(size)
    sizes = sizes * rank if len(sizes) == 1 else sizes
    if len(sizes) != rank or not all(isinstance(n, int | np.integer) and n >= least for n in sizes):
        raise ValueError(
            f"{what} is a whole number of at least {least}, or {rank} of them, not {size!r}."
        )
    return tuple(map(operator.index, sizes))


def batched(name: str, x: Value, rank: int) -> Value:
    """`x` as (N, C, *spatial); a single example becomes a batch of one."""
    if x.ndim not in (rank + 1, rank + 2):
        axes = ", ".join(["L"] if rank == 1 else "DHW"[-rank:])
        raise ValueError(f"{name} takes (N, C, {axes}) or (C, {axes}), but got shape {x.shape}.")
    return x if x.ndim == rank + 2 else x[None]


def varying_axes(x: Value, *_: Value, stride: Shape = (1,), **__: Any) -> dict[Any, Any]:
    """For `compiled_when_large`: the batch of (N, C, ...), and the length of (N, C, L)."""
    return {(0, 0): 1} | ({(0, 2): (16 * stride[0], stride[0])} if x.ndim == 3 else {})


#: Each size takes a kernel, as it does for the convolutions that make such maps. Sequences, and
#: pictures of up to four channels, may each have another size.
on_feature_maps = tk.compiled_when_large(
    lambda x, **_: 16 * x.size * (x.ndim > 3 and x.shape[1] > 4), pad=varying_axes
)


def spans(kernel: Shape, dilation: Shape) -> Shape:
    """How far a dilated window reaches along each axis."""
    return tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True))


def padded_lengths(shape: Shape, margins: Margins) -> Shape:
    return tuple(n + sum(pair) for n, pair in zip(shape[-len(margins) :], margins, strict=True))


def check_fit(name: str, shape: Shape, margins: Margins, span: Shape) -> None:
    lengths = padded_lengths(shape, margins)
    if any(n < reach for n, reach in zip(lengths, span, strict=True)):
        raise ValueError(
            f"{name}: a window that spans {span} does not fit an input of shape {shape}, "
            f"which is {lengths} with its padding."
        )


def padded(x: Value, margins: Margins, fill: float = 0) -> Value:
    """`x` with `fill` around its last axes. A negative margin crops."""
    if not any(before or after for before, after in margins):
        return x
    lengths = padded_lengths(x.shape, margins)
    kept, place = [], []
    for (before, _), old, new in zip(margins, x.shape[-len(margins) :], lengths, strict=True):
        start = max(-before, 0)
        stop = max(min(old, new - before), start)
        kept.append(slice(start, stop))
        place.append(slice(start + before, stop + before))
    if min(map(min, margins)) < 0:
        x = x[(..., *kept)]
    if max(map(max, margins)) <= 0:
        return x
    pieces, keys, leading = [x], [(..., *place)], x.shape[: -len(margins)]
    for axis, inside in enumerate(place if fill != 0 else ()):
        for margin in (slice(0, inside.start), slice(inside.stop, lengths[axis])):
            key = (*place[:axis], margin, *(slice(0, n) for n in lengths[axis + 1 :]))
            shape = leading + tuple(
                len(range(n)[part]) for n, part in zip(lengths, key, strict=True)
            )
            pieces.append(np.broadcast_to(np.array(fill, x.dtype), shape))
            keys.append((..., *key))
    return tk.embed(*pieces, keys=tuple(keys), shape=leading + lengths)

"""Pooling. A small window is a handful of strided slices; a large one is a reduction."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.functional._geometry import (
    Margins,
    Size,
    batched,
    check_fit,
    on_feature_maps,
    padded,
    per_axis,
    spans,
    varying_axes,
)
from nn.functional._shared import floating, named, refuse_options, widened
from tinygrad_ko import Shape, Value

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip

#: A window with more elements than this is pooled by a reduction.
_MOST_SLICES = 16


def _work(x: Value, size: Shape, **_: Any) -> int:
    """A window over a whole sequence would need a kernel for each length."""
    return 0 if size == x.shape[2:3] else 128 * int(x.size)


def _is_wide(x: Value, size: Shape) -> bool:
    """Whether to pool by a reduction. One over a whole sequence is traced alike at any length."""
    return math.prod(size) > _MOST_SLICES or size == x.shape[2:3]


def _pool(x: Value, combine: Callable[..., Value], reduce: Any, **window: Shape) -> Value:
    if _is_wide(x, window["size"]):
        return reduce(tk.windows(x, **window), tuple(range(-len(window["size"]), 0)))
    return functools.reduce(combine, [x[key] for key in tk.window_keys(x.shape, **window)])


def _max_rule(grad: Value, out: Value, x: Value, margins: Margins = (), **window: Shape) -> Value:
    """The first of equal maxima, or the first NaN, takes the whole gradient. Padding takes none."""
    size = window["size"]
    inside = None
    if any(map(any, margins)):
        lengths = [n - sum(pair) for n, pair in zip(x.shape[2:], margins, strict=True)]
        inside = padded((tk if tk.is_traced() else np).ones((1, 1, *lengths), bool), margins)

    def is_maximum(part: Callable[[Value], Value], peak: Value) -> Value:
        values = part(x)
        hit = (values == peak) | (values != values)
        return hit if inside is None else hit & part(inside)

    if _is_wide(x, size):
        count = math.prod(size)
        expand, axes = (..., *[None] * len(size)), tuple(range(-len(size), 0))
        offsets = np.arange(count, dtype=np.int32).reshape(size)
        found = is_maximum(functools.partial(tk.windows, **window), out[expand])
        hits = tk.where(found, offsets, count - 1)
        chosen = offsets == hits.min(axes, keepdims=True)
        return tk.overlap_add(tk.masked(grad[expand], chosen), x.shape, **window)
    keys, pieces = tk.window_keys(x.shape, **window), []
    waiting = None
    for key in keys[:-1]:
        hit = is_maximum(operator.itemgetter(key), out)
        hit, waiting = (hit, ~hit) if waiting is None else (hit & waiting, waiting & ~hit)
        pieces.append(tk.masked(grad, hit))
    pieces.append(grad if waiting is None else tk.masked(grad, waiting))
    return tk.embed(*pieces, keys=keys, shape=x.shape)


@tk.compiled_when_large(_work, pad=varying_axes)
@tk.composite(_max_rule)
def _max_pool(x: Value, margins: Margins = (), **window: Shape) -> Value:
    """`x` has its `margins` of -inf already."""
    return _pool(x, tk.maximum, tk.max, **window)


def _average_rule(grad: Value, out: Value, x: Value, **window: Shape) -> Value:
    size = window["size"]
    share = (grad / math.prod(size))[(..., *[None] * len(size))]
    return tk.overlap_add(tk.broadcast_to(share, grad.shape + size), x.shape, **window)


@tk.compiled_when_large(_work, pad=varying_axes)
@tk.composite(_average_rule, family=tk.Family.LINEAR)
def _avg_pool(x: Value, **window: Shape) -> Value:
    sums = _pool(widened(x), operator.add, tk.sum, **window)
    return tk.astype(sums / math.prod(window["size"]), x.dtype, copy=False)


def _layout(
    name: str, shape: Shape, size: Size, stride: Any, padding: Size, dilation: Size, ceil_mode: bool
) -> tuple[dict[str, Shape], Margins]:
    """The arguments of `tk.windows`, and the margins that the input needs."""
    rank = len(shape) - 2
    size, dilation = per_axis(size, rank, "kernel_size"), per_axis(dilation, rank, "dilation")
    stride = size if stride is None else per_axis(stride, rank, "stride")
    span, margins = spans(size, dilation), []
    paddings = per_axis(padding, rank, "padding", least=0)
    for n, reach, step, before in zip(shape[2:], span, stride, paddings, strict=True):
        if 2 * before > reach:
            raise ValueError(f"{name}: padding {padding} is more than half the window {span}.")
        overhang = -(n + 2 * before - reach) % step if ceil_mode else 0
        starts_inside = before + overhang < reach
        margins.append((before, before + overhang * starts_inside))
    check_fit(name, shape, tuple(margins), span)
    return {"size": size, "stride": stride, "dilation": dilation}, tuple(margins)


def _positions_of_maxima(x: Value, margins: Margins, window: dict[str, Shape]) -> Value:
    def candidates(image: Value, fill: float) -> Value:
        windows = tk.windows(padded(image, margins, fill), **window)
        return windows.reshape((*windows.shape[: x.ndim], math.prod(window["size"])))

    places = candidates(np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:]), 0)
    lifted = tk.maximum(x, np.finfo(x.dtype).min)  # so that the padding never wins
    chosen = tk.argmax(candidates(lifted, -math.inf), -1, keepdims=True)
    return tk.take_along_axis(places, chosen, -1)[..., 0]


def _max_pooling(rank: int) -> Callable[..., Value]:
    name = f"max_pool{rank}d"

    def pool(
        input: Value,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Value:
        """The largest element of each window of (N, C, *spatial). Windows tile by default.

        With `return_indices`, also where each lies in its flattened channel of the input.

        >>> F.max_pool2d(tk.arange(8.0).reshape(1, 1, 2, 4), 2)
        Tensor([[[[5., 7.]]]])
        """
        x = batched(name, floating(input), rank)
        window, margins = _layout(name, x.shape, kernel_size, stride, padding, dilation, ceil_mode)
        out = _max_pool(padded(x, margins, -math.inf), margins=margins, **window)
        results = [out, _positions_of_maxima(x, margins, window)] if return_indices else [out]
        results = results if np.ndim(input) == x.ndim else [part[0] for part in results]
        return tuple(results) if return_indices else results[0]

    return named(pool, name)


def _average_pooling(rank: int) -> Callable[..., Value]:
    name = f"avg_pool{rank}d"

    def pool(
        input: Value,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        """The mean of each window of (N, C, *spatial). Windows tile by default."""
        x = batched(name, floating(input), rank)
        window, margins = _layout(name, x.shape, kernel_size, stride, padding, 1, ceil_mode)
        out = _avg_pool(padded(x, margins), **window)
        counted = tuple((before, before) if count_include_pad else (0, 0) for before, _ in margins)
        if divisor_override is not None:
            out = out * (math.prod(window["size"]) / divisor_override)
        elif counted != margins:
            inside = padded(np.zeros((1, 1, *x.shape[2:]), x.dtype), counted) + 1
            rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(margins, counted, strict=True))
            out = out / _avg_pool(padded(inside, rest), **window)
        return out if np.ndim(input) == x.ndim else out[0]

    return named(pool, name)


def _adaptive_pooling(op: tk.Op, rank: int) -> Callable[..., Value]:
    name, ones = f"adaptive_{op.name}{rank}d", (1,) * rank

    def tiled(x: Value, size: Shape) -> Value:
        if op is _avg_pool and size == x.shape[2:]:
            return x.mean(tuple(range(2, x.ndim)), keepdims=True)
        return op(x, size=size, stride=size, dilation=ones)

    @on_feature_maps
    def adaptive_pool(x: Value, counts: Shape) -> Value:
        for axis in range(x.ndim - 1, 1, -1):
            length, count, parts = x.shape[axis], counts[axis - 2], []
            for i in range(count):
                start, stop = i * length // count, -(-(i + 1) * length // count)
                size = tuple(stop - start if other == axis else 1 for other in range(2, x.ndim))
                parts.append(tiled(x[(*[slice(None)] * axis, slice(start, stop))], size))
            x = tk.concatenate(parts, axis)
        return x

    def pool(input: Value, output_size: Any, return_indices: bool = False) -> Value:
        """Pool (N, C, *spatial) to (N, C, *output_size), where None keeps an axis's length."""
        refuse_options(name, return_indices=return_indices)
        x = batched(name, floating(input), rank)
        if isinstance(output_size, tuple | list) and len(output_size) == rank:
            wishes = zip(output_size, x.shape[2:], strict=True)
            output_size = [n if wish is None else wish for wish, n in wishes]
        counts = per_axis(output_size, rank, "output_size")
        size, left_over = zip(*map(divmod, x.shape[2:], counts), strict=True)
        out = adaptive_pool(x, counts=counts) if any(left_over) else tiled(x, size)
        return out if np.ndim(input) == x.ndim else out[0]

    return named(pool, name)


_RANKS = (1, 2, 3)
max_pool1d, max_pool2d, max_pool3d = map(_max_pooling, _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_average_pooling, _RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    _adaptive_pooling(_max_pool, rank) for rank in _RANKS
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    _adaptive_pooling(_avg_pool, rank) for rank in _RANKS
)

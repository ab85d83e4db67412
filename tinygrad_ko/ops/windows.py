"""Sliding windows, from which convolutions are contracted."""

from __future__ import annotations

import functools
import itertools
import math

from numpy.lib.stride_tricks import as_strided

from tinygrad_ko.core.op import Family
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.shapes import Key, broadcast, embed, sliced

__all__ = ["overlap_add", "window_keys", "windows"]


@functools.lru_cache(maxsize=1024)
def _counts(lengths: Shape, size: Shape, stride: Shape, dilation: Shape) -> Shape:
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    if any(span > n for span, n in zip(spans, lengths, strict=True)):
        raise ValueError(f"a window that spans {tuple(spans)} does not fit into {lengths}")
    return tuple((n - span) // s + 1 for n, span, s in zip(lengths, spans, stride, strict=True))


def window_keys(shape: Shape, size: Shape, stride: Shape, dilation: Shape) -> tuple[Key, ...]:
    """For each place in a window, the index that picks that place from all windows."""
    return _keys(_counts(shape[-len(size) :], size, stride, dilation), size, stride, dilation)


def _keys(counts: Shape, size: Shape, stride: Shape, dilation: Shape) -> tuple[Key, ...]:
    per_axis = [
        [slice(i * d, i * d + (count - 1) * s + 1, s) for i in range(k)]
        for count, k, s, d in zip(counts, size, stride, dilation, strict=True)
    ]
    return tuple((..., *key) for key in itertools.product(*per_axis))


def _windows(x: Array, size: Shape, stride: Shape, dilation: Shape) -> Array:
    rank = len(size)
    steps = [n * by for n, by in zip(x.strides[-rank:] * 2, stride + dilation, strict=True)]
    shape = x.shape[:-rank] + _counts(x.shape[-rank:], size, stride, dilation) + size
    return as_strided(x, shape, (*x.strides[:-rank], *steps), writeable=False)


def overlap_add(parts: Value, shape: Shape, size: Shape, stride: Shape, dilation: Shape) -> Value:
    """An array of `shape`, with each of `parts` added where `windows` would have taken it."""
    rank = len(size)
    counts, whole = parts.shape[-2 * rank : -rank], tuple[slice, ...]()
    if math.prod(counts) < math.prod(size):  # windows and places are alike: loop over the fewer
        size, counts, stride, dilation = counts, size, dilation, stride
        whole = (slice(None),) * rank
    places = itertools.product(*map(range, size))
    pieces = [sliced(parts, key=(..., *place, *whole)) for place in places]
    return embed(*pieces, keys=_keys(counts, size, stride, dilation), shape=shape)


#: `windows(x, size=, stride=, dilation=)` slides over the last `len(size)` axes, without a copy:
#: shape (..., H, W) becomes (..., out_H, out_W, *size).
windows = primitive(
    "windows",
    _windows,
    Family.LINEAR,
    (lambda grad, out, x, **window: overlap_add(grad, x.shape, **window),),
    write_back=broadcast.write_back,
)

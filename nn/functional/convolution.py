"""Convolutions, as contractions of sliding windows with the weights.

Both gradients of a convolution are convolutions, and a transposed convolution is the gradient for
the input. So three functions serve all: `_correlate`, `_spread` and `_weight_gradient`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tinygrad_ko as tk
from nn.functional._geometry import (
    Margins,
    Size,
    batched,
    check_fit,
    padded,
    per_axis,
    spans,
    varying_axes,
)
from nn.functional._shared import floating, named, shaped, with_shape
from tinygrad_ko import Shape, Value

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def _labels(rank: int, groups: int) -> tuple[str, str, str]:
    """Of the windows, the weights and the result: group g, channels c and o, places and offsets."""
    group, places, offsets = "g" * (groups > 1), "xyz"[:rank], "ijk"[:rank]
    return f"n{group}{places}{offsets}c", f"{group}oc{offsets}", f"n{places}{group}o"


def _grouped(x: Value, axis: int, groups: int) -> Value:
    if groups == 1:
        return x
    return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _channels_first(x: Value) -> Value:
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))


def _channels_last(x: Value) -> Value:
    return x.transpose((0, *range(2, x.ndim), 1))


def _patches(
    x: Value, kernel: Shape, stride: Shape, margins: Margins, dilation: Shape, groups: int
) -> Value:
    """The windows of `x`, with the channels last."""
    x = _grouped(padded(x, margins), 1, groups)
    windows = tk.windows(x, size=kernel, stride=stride, dilation=dilation)
    channel = 1 + (groups > 1)
    return windows.transpose((*range(channel), *range(channel + 1, windows.ndim), channel))


def _correlate(x: Value, weight: Value, zero_wins: bool = False, **geometry: Any) -> Value:
    kernel, groups = weight.shape[2:], geometry["groups"]
    spec = "{},{}->{}".format(*_labels(len(kernel), groups))
    filters = _grouped(weight, 0, groups)
    out = tk.contract(_patches(x, kernel, **geometry), filters, spec=spec, zero_wins=zero_wins)
    return _channels_first(shaped(out, (*out.shape[: x.ndim - 1], len(weight))))


def _weight_gradient(grad: Value, x: Value, shape: Shape, **geometry: Any) -> Value:
    kernel, groups = shape[2:], geometry["groups"]
    patch, filters, out = _labels(len(kernel), groups)
    spec = f"{out},{patch}->{filters.replace('c', '')}c"  # in the order of the patches
    grad = _grouped(_channels_last(grad), grad.ndim - 1, groups)
    summed = tk.contract(grad, _patches(x, kernel, **geometry), spec=spec, zero_wins=True)
    return _channels_first(summed.reshape((shape[0], *kernel, shape[1])))


class _Phases(NamedTuple):
    """Neighbouring positions within the stride of one axis, which meet equally many weights."""

    places: slice  # within each stride of the input
    weights: slice
    taps: int
    steps: int  # how many strides of the input have these places
    outputs: slice  # those that they reach, which may lie beyond either end


def _phases(length: int, size: int, stride: int, before: int, dilation: int) -> list[_Phases]:
    """Position `step * stride + phase` of the padded input meets weight `phase + tap * stride`."""
    edges = sorted({0, size % stride, before % stride, (before + length) % stride, stride})
    found = []
    for low, high in itertools.pairwise(edges):
        taps, first, end = (-((low - n) // stride) for n in (size, before, before + length))
        place = (low - before) % stride
        if taps and end > first:
            places = slice(place, place + high - low)
            weights = slice(low, high + (taps - 1) * stride)
            outputs = slice(first - (taps - 1) * dilation, end)
            found.append(_Phases(places, weights, taps, end - first, outputs))
    return found


def _spread(
    grad: Value,
    weight: Value,
    lengths: Shape,
    stride: Shape,
    margins: Margins,
    dilation: Shape,
    groups: int,
) -> Value:
    """The gradient for an input of spatial `lengths`: convolutions with the flipped weights.

    With a stride s, each of the s phases of an axis meets only every s-th weight. The phases are
    computed apart and then interleaved, so that no work goes into inserted zeros.
    """
    rank, ones = len(stride), (1,) * len(stride)
    # A lone window may have any stride. One as long as the window needs no zeros around it.
    windows = zip(stride, weight.shape[2:], grad.shape[2:], strict=True)
    stride = tuple(max(s, k) if n == 1 and dilation == ones else s for s, k, n in windows)
    if stride != ones:
        if dilation != ones:
            shape = weight.shape[:2] + spans(weight.shape[2:], dilation)
            key = (..., *(slice(None, None, step) for step in dilation))
            weight, dilation = tk.embed(weight, keys=(key,), shape=shape), ones
        last = _channels_last(weight)  # rearranged once, instead of gathered for each phase
        weight = _channels_first(last.reshape(-1).reshape(last.shape))
    befores = [before for before, _ in margins]
    axes = list(map(_phases, lengths, weight.shape[2:], stride, befores, dilation))
    around = tuple(
        (max([0, *(-x.outputs.start for x in axis)]), max([0, *(x.outputs.stop - n for x in axis)]))
        for axis, n in zip(axes, grad.shape[2:], strict=True)
    )
    group, places, offsets, within = "g" * (groups > 1), "xyz"[:rank], "ijk"[:rank], "pqr"[:rank]
    interleaved = "".join(map(str.__add__, places, within))
    spec = f"n{group}{places}{offsets}o,{group}oc{within}{offsets}->n{interleaved}{group}c"
    steps = [-(-n // s) for n, s in zip(lengths, stride, strict=True)]
    channels = (groups,) * (groups > 1) + weight.shape[1:2]
    shape = (*itertools.chain(*zip(steps, stride, strict=True)), *channels)

    def of_phases(grad: Value, *phases: _Phases) -> Value:
        taps = tuple(x.taps for x in phases)
        filters = _grouped(weight, 0, groups)[(..., *(x.weights for x in phases))]
        filters = tk.windows(filters, size=taps, stride=ones, dilation=stride)
        reached = [
            slice(x.outputs.start + before, x.outputs.stop + before)
            for x, (before, _) in zip(phases, around, strict=True)
        ]
        patches = _patches(grad[(..., *reached)], taps, ones, (), dilation, groups)
        flipped = filters[(..., *[slice(None, None, -1)] * rank)]
        return tk.contract(patches, flipped, spec=spec, zero_wins=True)

    grad, pieces, keys = padded(grad, around), [], []
    for chosen in itertools.product(*axes):
        pieces.append(of_phases(grad, *chosen))
        keys.append((slice(None), *(key for x in chosen for key in (slice(x.steps), x.places))))
    whole = (len(grad), *shape)
    if not pieces:  # every window lies in the padding
        out: Value = np.zeros(whole, np.result_type(grad.dtype, weight.dtype))
    elif pieces[0].shape == whole:
        out = pieces[0]
    else:
        out = tk.embed(*pieces, keys=tuple(keys), shape=whole)
    covered = [n * s for n, s in zip(steps, stride, strict=True)]
    out = _channels_first(out.reshape((len(grad), *covered, math.prod(channels))))
    return padded(out, tuple((0, n - m) for n, m in zip(lengths, covered, strict=True)))


def _with_bias(out: Value, bias: Sequence[Value]) -> Value:
    return out + bias[0].reshape((-1,) + (1,) * (out.ndim - 2)) if bias else out


def _bias_rule(grad: Value, *_: Value, **geometry: Any) -> Value:
    return tk.sum(grad, (0, *range(2, grad.ndim)))


def _work(x: Value, weight: Value, *bias: Value, **geometry: Any) -> int:
    return int(x.size // x.shape[1] * weight.size)


@tk.compiled_when_large(_work, pad=varying_axes)
@tk.composite(
    lambda grad, out, x, w, *_, **geometry: _spread(grad, w, x.shape[2:], **geometry),
    lambda grad, out, x, w, *_, **geometry: _weight_gradient(grad, x, w.shape, **geometry),
    _bias_rule,
)
def _conv(x: Value, weight: Value, *bias: Value, **geometry: Any) -> Value:
    return _with_bias(_correlate(x, weight, **geometry), bias)


@tk.compiled_when_large(_work, pad=lambda *inputs, **geometry: {(0, 0): 1})
@tk.composite(
    lambda grad, out, x, w, *_, lengths, **geometry: _correlate(grad, w, True, **geometry),
    lambda grad, out, x, w, *_, lengths, **geometry: _weight_gradient(x, grad, w.shape, **geometry),
    _bias_rule,
)
def _conv_transpose(x: Value, weight: Value, *bias: Value, **geometry: Any) -> Value:
    return _with_bias(_spread(x, weight, **geometry), bias)


def _operands(
    name: str, rank: int, input: Value, weight: Value, bias: Value, groups: int, transposed: bool
) -> list[Value]:
    weight = tk.as_array(weight)
    x = batched(name, floating(input, weight), rank)
    if weight.ndim != rank + 2 or groups < 1 or len(weight) % groups:
        raise ValueError(f"{name}: a weight of shape {weight.shape} does not fit groups={groups}.")
    inputs, outputs = weight.shape[1] * groups, len(weight)
    if transposed:
        inputs, outputs = outputs, inputs
    if x.shape[1] != inputs:
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} takes {inputs} channels, but the input of "
            f"shape {np.shape(input)} has {x.shape[1]}. Channels come before the spatial axes."
        )
    if bias is None:
        return [x, weight]
    return [x, weight, with_shape(bias, (outputs,), f"{name}: the bias")]


def margins_for(padding: Size | str, kernel: Shape, stride: Shape, dilation: Shape) -> Margins:
    """What a convolution's `padding` argument asks for."""
    if not isinstance(padding, str):
        return tuple((n, n) for n in per_axis(padding, len(kernel), "padding", least=0))
    if padding == "valid":
        return ((0, 0),) * len(kernel)
    if padding != "same" or max(stride) > 1:
        raise ValueError(f'padding is a size, "valid" or, with stride 1, "same"; not {padding!r}.')
    return tuple(((n - 1) // 2, n // 2) for n in spans(kernel, dilation))


def _convolution(rank: int) -> Callable[..., Value]:
    name = f"conv{rank}d"

    def conv(
        input: Value,
        weight: Value,
        bias: Value = None,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> Value:
        """Correlate (N, C, *spatial) with filters (O, C / groups, *kernel): (N, O, *spatial').

        >>> F.conv2d(tk.ones(8, 3, 32, 32), tk.ones(16, 3, 3, 3), stride=2, padding=1).shape
        (8, 16, 16, 16)
        """
        x, weight, *bias = _operands(name, rank, input, weight, bias, groups, transposed=False)
        stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        margins = margins_for(padding, weight.shape[2:], stride, dilation)
        check_fit(name, x.shape, margins, spans(weight.shape[2:], dilation))
        out = _conv(
            x, weight, *bias, stride=stride, margins=margins, dilation=dilation, groups=groups
        )
        return out if np.ndim(input) == x.ndim else out[0]

    return named(conv, name)


def _transposed_convolution(rank: int) -> Callable[..., Value]:
    name = f"conv_transpose{rank}d"

    def conv_transpose(
        input: Value,
        weight: Value,
        bias: Value = None,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        dilation: Size = 1,
    ) -> Value:
        """Spread (N, C, *spatial) with filters (C, O / groups, *kernel): (N, O, *spatial')."""
        x, weight, *bias = _operands(name, rank, input, weight, bias, groups, transposed=True)
        stride, dilation = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        padding = per_axis(padding, rank, "padding", least=0)
        extra = per_axis(output_padding, rank, "output_padding", least=0)
        if any(n >= max(s, d) for n, s, d in zip(extra, stride, dilation, strict=True)):
            raise ValueError(f"{name}: output_padding must be below the stride or the dilation.")
        margins = tuple((p, p - n) for p, n in zip(padding, extra, strict=True))
        reach = zip(x.shape[2:], stride, spans(weight.shape[2:], dilation), margins, strict=True)
        lengths = tuple((n - 1) * s + span - sum(pair) for n, s, span, pair in reach)
        if min(lengths) < 1:
            raise ValueError(f"{name}: padding {padding} leaves nothing of an input of {x.shape}.")
        geometry = {"stride": stride, "margins": margins, "dilation": dilation, "groups": groups}
        out = _conv_transpose(x, weight, *bias, lengths=lengths, **geometry)
        return out if np.ndim(input) == x.ndim else out[0]

    return named(conv_transpose, name)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))

"""Convolutions, as contractions of sliding windows with the weights.

Both gradients of a convolution are convolutions, and a transposed convolution is the gradient for
the input. So three functions serve all: `_correlate`, `_spread` and `_weight_gradient`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.functional._geometry import Margins, Size, batched, check_fit, padded, per_axis, spans
from nn.functional._shared import (
    add_into,
    blocks,
    floating,
    joined,
    laid_out_like,
    named,
    unrolled,
    with_shape,
)
from tinygrad_ko import Shape, Value

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"]


def _labels(rank: int, groups: int) -> tuple[str, str, str]:
    """Of the windows, the weights and the result: group g, channels c and o, places and offsets."""
    group, places, offsets = "g" * (groups > 1), "xyz"[:rank], "ijk"[:rank]
    return f"n{group}{places}{offsets}c", f"{group}oc{offsets}", f"n{group}o{places}"


def _grouped(x: Value, axis: int, groups: int) -> Value:
    if groups == 1:
        return x
    return x.reshape((*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _patches(
    x: Value, kernel: Shape, stride: Shape, margins: Margins, dilation: Shape, groups: int
) -> Value:
    """The windows of `x`, with the channels last."""
    x = _grouped(padded(x, margins), 1, groups)
    windows = tk.windows(x, size=kernel, stride=stride, dilation=dilation)
    channel, rank = 1 + (groups > 1), len(kernel)
    patches = windows.transpose((*range(channel), *range(channel + 1, windows.ndim), channel))
    if type(x) is np.ndarray and (x.shape[channel] < 4 or x.strides[channel] != x.itemsize):
        # NumPy has to copy the windows, and does so fastest in long runs: here, along the rows.
        order = (*range(1, channel), *range(channel + rank, patches.ndim), 0)
        order += tuple(range(channel, channel + rank))
        patches = patches.transpose(order).copy().transpose(np.argsort(order))
    return patches


def _is_depthwise(shape: Shape, groups: int) -> bool:
    """With one filter for each channel there is no matrix to multiply, only a few shifted terms."""
    return shape[:2] == (groups, 1) and groups > 1 and math.prod(shape[2:]) <= 49


def _shifts(x: Value, kernel: Shape, margins: Margins, groups: int, **steps: Shape) -> list[Value]:
    x = padded(x, margins)
    return [x[key] for key in tk.window_keys(x.shape, kernel, **steps)]


def _correlate(x: Value, weight: Value, zero_wins: bool = False, **geometry: Any) -> Value:
    kernel, groups = weight.shape[2:], geometry["groups"]
    spec = "{},{}->{}".format(*_labels(len(kernel), groups))
    filters = _grouped(weight, 0, groups)

    def of_examples(part: Value) -> Value:
        if _is_depthwise(weight.shape, groups):
            times = tk.chain if zero_wins else tk.multiply
            taps = weight.reshape((groups, math.prod(kernel), *[1] * len(kernel)))
            shifts = enumerate(_shifts(part, kernel, **geometry))
            return functools.reduce(
                add_into, (times(s, unrolled(taps[:, i], s)) for i, s in shifts)
            )
        patches = _patches(part, kernel, **geometry)
        out = tk.contract(patches, filters, spec=spec, zero_wins=zero_wins)
        return out if groups == 1 else out.reshape((len(out), len(weight), *out.shape[3:]))

    return joined(of_examples, _blocks(x, weight, weight.shape, groups), x)


def _weight_gradient(grad: Value, x: Value, shape: Shape, **geometry: Any) -> Value:
    kernel, groups = shape[2:], geometry["groups"]
    patch, filters, out = _labels(len(kernel), groups)
    spec = f"{out},{patch}->{filters.replace('c', '')}c"  # in the order of the patches

    def of_examples(grad: Value, x: Value) -> Value:
        if _is_depthwise(shape, groups):
            axes, shifts = (0, *range(2, x.ndim)), _shifts(x, kernel, **geometry)
            grad = laid_out_like(grad, shifts[0])
            return tk.stack([tk.sum(tk.chain(grad, shift), axes) for shift in shifts], 1)
        patches = _patches(x, kernel, **geometry)
        return tk.contract(_grouped(grad, 1, groups), patches, spec=spec, zero_wins=True)

    runs = _blocks(x, grad, shape, groups)
    terms = (
        of_examples(grad, x) if run is None else of_examples(grad[run], x[run]) for run in runs
    )
    summed = functools.reduce(add_into, terms).reshape((shape[0], *kernel, shape[1]))
    return _channels_first(summed)


def _blocks(x: Value, other: Value, shape: Shape, groups: int) -> list[slice | None]:
    return blocks(x, other, growth=4 if _is_depthwise(shape, groups) else math.prod(shape[2:]))


def _channels_first(x: Value) -> Value:
    return x.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))


def _spread(
    grad: Value,
    weight: Value,
    lengths: Shape,
    stride: Shape,
    margins: Margins,
    dilation: Shape,
    groups: int,
) -> Value:
    """The gradient for an input of spatial `lengths`: a convolution with the flipped weights.

    With a stride s, each of the s phases of an axis meets only every s-th weight. The phases are
    computed as channels and then interleaved, so that no work goes into inserted zeros.
    """
    rank, ones = len(stride), (1,) * len(stride)
    channels, span = weight.shape[1], spans(weight.shape[2:], dilation)
    if stride != ones:
        key = (..., *(slice(0, n, d) for n, d in zip(span, dilation, strict=True)))
        span, dilation = tuple(-(-n // s) for n, s in zip(span, stride, strict=True)), ones
        whole = tuple(n * s for n, s in zip(span, stride, strict=True))
        if whole != weight.shape[2:]:
            weight = tk.embed(weight, keys=(key,), shape=weight.shape[:2] + whole)
    taps = tuple(n // s for n, s in zip(weight.shape[2:], stride, strict=True))
    by_phase = (n for pair in zip(taps, stride, strict=True) for n in pair)
    filters = weight.reshape((groups, len(weight) // groups, channels, *by_phase))
    filters = filters.transpose((0, *range(4, filters.ndim, 2), 2, 1, *range(3, filters.ndim, 2)))
    filters = filters.reshape((groups * math.prod(stride) * channels, len(weight) // groups, *taps))
    filters = filters[(..., *[slice(None, None, -1)] * rank)]

    around, crop = [], []
    for n, s, (before, _), reach, given in zip(
        lengths, stride, margins, span, grad.shape[2:], strict=True
    ):
        around.append((reach - 1 - before // s, -(-(before + n) // s) - given))
        crop.append((-(before % s), -(-(before + n) % s)))
    out = _correlate(
        grad, filters, True, stride=ones, margins=tuple(around), dilation=dilation, groups=groups
    )
    if stride == ones:
        return out
    count, places = len(out), out.shape[2:]
    out = out.reshape((count, groups, *stride, channels, *places))
    pairs = (axis for i in range(rank) for axis in (3 + rank + i, 2 + i))
    interleaved = (n * s for n, s in zip(places, stride, strict=True))
    out = out.transpose((0, *pairs, 1, 2 + rank)).reshape((count, *interleaved, groups * channels))
    return padded(_channels_first(out), tuple(crop))


def _with_bias(out: Value, bias: Sequence[Value]) -> Value:
    return add_into(out, bias[0].reshape((-1,) + (1,) * (out.ndim - 2))) if bias else out


def _bias_gradient(grad: Value) -> Value:
    return tk.sum(grad, (0, *range(2, grad.ndim)))


def _conv_rule(
    needed: Sequence[bool],
    grad: Value,
    out: Value,
    x: Value,
    w: Value,
    *bias: Value,
    **geometry: Any,
) -> list[Value]:
    return [
        _spread(grad, w, x.shape[2:], **geometry) if needed[0] else None,
        _weight_gradient(grad, x, w.shape, **geometry) if needed[1] else None,
        *(_bias_gradient(grad) if need else None for need in needed[2:]),
    ]


@tk.composite(joint_rule=_conv_rule)
def _conv(x: Value, weight: Value, *bias: Value, **geometry: Any) -> Value:
    return _with_bias(_correlate(x, weight, **geometry), bias)


def _conv_transpose_rule(
    needed: Sequence[bool],
    grad: Value,
    out: Value,
    x: Value,
    w: Value,
    *bias: Value,
    lengths: Shape,
    **geometry: Any,
) -> list[Value]:
    return [
        _correlate(grad, w, True, **geometry) if needed[0] else None,
        _weight_gradient(x, grad, w.shape, **geometry) if needed[1] else None,
        *(_bias_gradient(grad) if need else None for need in needed[2:]),
    ]


@tk.composite(joint_rule=_conv_transpose_rule)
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
    return [x, weight] + (
        [] if bias is None else [with_shape(bias, (outputs,), f"{name}: the bias")]
    )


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
        """Correlate (N, C, *spatial) with filters (O, C / groups, *kernel): (N, O, *spatial')."""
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
conv_transpose1d, conv_transpose2d = map(_transposed_convolution, (1, 2))

"""Normalisation. The kinds differ only in the axes over which they take their statistics."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.functional._geometry import Size, as_shape, varying_axes
from nn.functional._shared import floating, shaped, widened, with_shape
from tinygrad_ko import ArrayLike, Shape, Value

__all__ = ["batch_norm", "group_norm", "layer_norm", "normalize", "rms_norm"]

#: Images smaller than this are not worth statistics of their own.
_FEWEST_PIXELS = 16


def _count(x: Value, axes: Shape) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def _mean(x: Value, axes: Shape) -> Value:
    return tk.sum(x, axes, keepdims=True) * (1 / max(_count(x, axes), 1))


def _centred(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    """`x` less its mean, and the mean in two parts: the first element, and the rest.

    Subtracting one of the elements first is exact where they lie close together, so the rounding
    of a large mean does not pass for their spread.
    """
    key = [slice(1 if axis in axes or axis - x.ndim in axes else None) for axis in range(x.ndim)]
    first = x[tuple(key)]
    shifted = x - first
    offset = _mean(shifted, axes)
    return shifted - offset, first, offset


def _moments(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean, and the variance.

    Over a batch, those of each image come first and are pooled, so it is read from memory once.
    """
    if axes[0] != 0 or (x.ndim != 3 and math.prod(x.shape[2:]) < _FEWEST_PIXELS):
        deviations, first, offset = _centred(x, axes)
        return deviations, first + offset, _mean(deviations * deviations, axes)
    within, firsts, offsets = _centred(x, axes[1:])
    first = firsts[:1]
    between, start, offset = _centred(firsts - first + offsets, (0,))
    variance = _mean(_mean(within * within, axes[1:]) + between * between, (0,))
    return x - first - (start + offset), first + (start + offset), variance


def _standardized(x: Value, axes: Shape, eps: float, centred: bool) -> tuple[Value, Value]:
    """`x` with variance 1, and the factor that made it so, in at least float32."""
    x = widened(x)
    x, _, variance = _moments(x, axes) if centred else (x, 0, _mean(x * x, axes))
    variance = variance + eps
    factor = tk.sqrt(variance) / variance  # after an overflow NaN, and not a plausible 0
    return x * factor, factor


def _pad(x: Value, *_: Value, axes: Shape, **__: float) -> dict[Any, Any]:
    """`group_norm` has split the channels in two axes."""
    return varying_axes(x) if axes[0] == 0 else {(0, 0): 1} | ({(0, 3): 16} if x.ndim == 4 else {})


def _normalization(name: str, centred: bool = True) -> tk.Op:
    """An op of `x`, then of a weight and a bias that broadcast against it, if there are any."""

    def rule(needed: Any, grad: Value, out: Value, x: Value, *affine: Value, **how: Any) -> Any:
        unit, factor = _standardized(x, centred=centred, **how)
        axes, weight = how["axes"], affine[0] if affine else 1
        along, total = tk.chain(grad := widened(grad), unit), grad
        if axes[0] == 0:  # a channel has one weight, which can wait until after the sums
            along, total = (tk.sum(each, axes, keepdims=True) for each in (along, total))
        share = 1 / max(_count(x, axes), 1)
        fitted = tk.chain(tk.sum(along * weight, axes, keepdims=True) * share, unit)
        if centred:
            fitted = fitted + tk.sum(total * weight, axes, keepdims=True) * share
        return tk.chain(grad * weight - fitted, factor), along, total

    @tk.compiled_when_large(256, lambda x, *_, axes, eps: len(axes) if axes[0] < 0 else None, _pad)
    @tk.composite(joint_rule=rule, name=name)
    def op(x: Value, weight: Value = None, bias: Value = None, *, axes: Shape, eps: float) -> Value:
        out = _standardized(x, axes, eps, centred)[0]
        if weight is not None:
            out = out * weight
        if bias is not None:
            out = out + bias
        dtypes = [each.dtype for each in (x, weight, bias) if each is not None]
        return tk.astype(out, np.result_type(*dtypes), copy=False)

    return op


_layer_norm, _group_norm, _batch_norm = map(
    _normalization, ("layer_norm", "group_norm", "batch_norm")
)
_rms_norm = _normalization("rms_norm", centred=False)


@tk.compiled_when_large(64, pad=varying_axes)
@tk.fused("batch_norm_eval")
def _batch_norm_by_statistics(
    x: Value, mean: Value, variance: Value, *affine: Value, eps: float
) -> Value:
    factor = (affine[0] if affine else 1) / tk.sqrt(widened(variance) + eps)
    out = (widened(x) - mean) * factor
    dtype = np.result_type(*[each.dtype for each in (x, mean, variance, *affine)])
    return tk.astype(out + affine[1] if len(affine) == 2 else out, dtype, copy=False)


def _affine(name: str, weight: Value, bias: Value, given: Shape, wanted: Shape) -> list[Value]:
    """Those of `weight` and `bias` that an op needs, checked and shaped to broadcast."""
    if bias is not None and weight is None:
        weight = np.ones(given, floating(bias).dtype)
    named = (("weight", weight), ("bias", bias))
    return [
        shaped(with_shape(value, given, f"{name}: for this input, the {what}"), wanted)
        for what, value in named
        if value is not None
    ]


def _over_last_axes(
    op: tk.Op, x: Value, size: Size, weight: Value, bias: Value, eps: float
) -> Value:
    shape = as_shape(size)
    if x.shape[x.ndim - len(shape) :] != shape:
        raise ValueError(f"{op.name}: an input of shape {x.shape} does not end in {shape}.")
    axes = tuple(range(-len(shape), 0))
    return op(x, *_affine(op.name, weight, bias, shape, shape), axes=axes, eps=float(eps))


def layer_norm(
    input: ArrayLike,
    normalized_shape: Size,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Value:
    """Standardise (..., *normalized_shape) over those last axes, then scale and shift.

    y = (x - mean) / sqrt(var + eps) * weight + bias, where var divides by n.

    >>> F.layer_norm(tk.tensor([1.0, 3.0]), (2,), eps=0)
    Tensor([-1.,  1.])
    """
    return _over_last_axes(_layer_norm, floating(input), normalized_shape, weight, bias, eps)


def rms_norm(
    input: ArrayLike,
    normalized_shape: Size,
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Value:
    """Divide (..., *normalized_shape) by its root mean square over those last axes, then scale."""
    x = floating(input)
    if eps is None:  # that of float16 would outweigh a mean square of ordinary size
        eps = float(np.finfo(np.promote_types(x.dtype, np.float32)).eps)
    return _over_last_axes(_rms_norm, x, normalized_shape, weight, None, eps)


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Value:
    """Standardise each group of channels of each example of (N, C, ...), then scale and shift."""
    x = floating(input)
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(
            f"group_norm: axis 1 of {x.shape} does not split into {num_groups} groups."
        )
    split = (num_groups, x.shape[1] // num_groups)
    affine = _affine("group_norm", weight, bias, x.shape[1:2], split + (1,) * (x.ndim - 2))
    groups = x.reshape((len(x), *split, *x.shape[2:]))
    out = _group_norm(groups, *affine, axes=tuple(range(2, groups.ndim)), eps=float(eps))
    return out.reshape(x.shape)


def batch_norm(
    input: ArrayLike,
    running_mean: tk.Tensor | None,
    running_var: tk.Tensor | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: ArrayLike = 0.1,
    eps: float = 1e-5,
) -> Value:
    """Standardise each channel of (N, C, ...), then scale and shift.

    In training it uses the batch's statistics, and moves the running ones toward them.
    """
    x = floating(input)
    if x.ndim < 2:
        raise ValueError(f"batch_norm takes (N, C, ...), but got shape {x.shape}.")
    channels, axes = x.shape[1:2], (0, *range(2, x.ndim))
    column = channels + (1,) * (x.ndim - 2)
    affine = _affine("batch_norm", weight, bias, channels, column)
    running = [
        with_shape(value, channels, "batch_norm: for this input, a running statistic")
        for value in (running_mean, running_var)
        if value is not None
    ]
    if not training:
        if len(running) != 2:
            raise ValueError("batch_norm needs running_mean and running_var, or training=True.")
        statistics = [shaped(value, column) for value in running]
        return _batch_norm_by_statistics(x, *statistics, *affine, eps=float(eps))
    if _count(x, axes) < 2:
        raise ValueError(
            f"batch_norm cannot train on one value per channel, as in shape {x.shape}. "
            "Use larger batches, drop a last batch of one, or call model.eval()."
        )
    if running:
        _track(x, axes, momentum, *running)
    return _batch_norm(x, *affine, axes=axes, eps=float(eps))


@tk.compiled_when_large(256, pad=varying_axes)
@tk.composite(has_several_results=True)
def _statistics(x: Value, axes: Shape) -> tuple[Value, Value]:
    return _moments(widened(x), axes)[1:]


@tk.no_grad()
def _track(x: Value, axes: Shape, momentum: Value, *running: Value) -> None:
    if len(running) != 2 or not all(isinstance(value, tk.Tensor) for value in running):
        raise TypeError("batch_norm updates running_mean and running_var: pass both, as Tensors.")
    (mean, variance), count = _statistics(x, axes=axes), _count(x, axes)
    for kept, seen in zip(running, (mean, variance * (count / (count - 1))), strict=True):
        kept.data = kept * (1 - momentum) + seen.reshape(kept.shape) * momentum


def normalize(input: ArrayLike, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    """`input` divided by its `p`-norm along `dim`.

    >>> F.normalize(tk.tensor([[3.0, 4.0]]))
    Tensor([[0.6, 0.8]])
    """
    return _normalize(floating(input), p=p, dim=dim, eps=eps)


@tk.compiled_when_large(  # over features, not over a length that keeps changing
    lambda x, dim, **_: 32 * x.size * (dim in (-1, x.ndim - 1) and sum(x.shape[-1:]) % 16 == 0),
    row_axes=1,
)
def _normalize(x: Value, p: float, dim: int, eps: float) -> Value:
    norms = tk.linalg.norm(widened(x), p, axis=dim, keepdims=True)
    return tk.astype(x / tk.maximum(norms, eps), x.dtype, copy=False)

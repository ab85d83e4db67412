"""The affine map of dense layers, and the look-up that stands for it on one-hot input."""

from __future__ import annotations

import math

import tinygrad_ko as tk
from nn.functional._shared import floating, shaped, with_shape
from tinygrad_ko import ArrayLike, Value

__all__ = ["embedding", "linear"]


def rows(x: Value) -> Value:
    """`x` as a matrix, with all axes but the last merged."""
    return x if x.ndim == 2 else x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _input_rule(grad: Value, out: Value, x: Value, weight: Value, *_: Value) -> Value:
    return shaped(tk.contract(rows(grad), weight, spec="no,oi->ni", zero_wins=True), x.shape)


@tk.compiled_when_large(lambda x, weight, *bias: x.size * len(weight), row_axes=1)
@tk.composite(
    _input_rule,
    lambda grad, out, x, *_: tk.contract(rows(grad), rows(x), spec="no,ni->oi", zero_wins=True),
    lambda grad, *_: rows(grad),  # which the sweep sums over the rows
)
def _linear(x: Value, weight: Value, bias: Value = None) -> Value:
    out = tk.contract(rows(x), weight, spec="ni,oi->no")
    out = out if bias is None else out + bias
    return out if x.ndim == 2 else out.reshape((*x.shape[:-1], len(weight)))


def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Value:
    """`input @ weight.T + bias`: (..., in) with (out, in) and (out,) gives (..., out).

    >>> F.linear(tk.tensor([1.0, 2.0]), tk.tensor([[3.0, 4.0]]), tk.tensor([5.0]))
    Tensor([16.])
    """
    weight = tk.as_array(weight)
    x, shape = tk.as_array(input), weight.shape
    x = x if x.dtype.kind == "c" else floating(x, weight)
    if len(shape) != 2 or x.shape[-1:] != shape[1:]:
        raise ValueError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {shape}. "
            "The input's last axis must have the length of the weight's second, in_features."
        )
    if bias is None:
        return _linear(x, weight)
    return _linear(x, weight, with_shape(bias, shape[:1], "linear: the bias"))


@tk.compiled_when_large(  # for a few rows of a large table, NumPy's zeros cost no time
    lambda weight, indices: 2 * indices.size * weight.shape[1] * (4 * indices.size > len(weight)),
    pad=lambda weight, indices: {(1, axis): 32 if axis else 1 for axis in range(indices.ndim)},
)
@tk.composite(lambda grad, out, weight, indices: tk.scatter_add(grad, indices, shape=weight.shape))
def _embedding(weight: Value, indices: Value) -> Value:
    return tk.gather(weight, indices)


_linear.widens = _embedding.widens = False  # a bfloat16 weight is read as it is, never copied


def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Value:
    """The rows of `weight` (V, D) at integer indices (...): (..., D).

    Row `padding_idx` gets no gradient.

    >>> F.embedding(tk.tensor([1, 1]), tk.tensor([[0.0, 0.0], [3.0, 4.0]]))
    Tensor([[3., 4.],
            [3., 4.]])
    """
    indices, weight = tk.as_array(input), tk.as_array(weight)
    if indices.dtype.kind not in "iu" or weight.ndim != 2:
        raise TypeError(
            "embedding takes integer indices and a weight of two axes, "
            f"but got {indices.dtype} and shape {weight.shape}."
        )
    count = len(weight)
    message = f"Index {{}} is out of range: an embedding of {count} rows takes 0 to {count - 1}."
    indices = tk.require(indices, (indices >= 0) & (indices < count), message, IndexError)
    out = _embedding(weight, indices)
    if padding_idx is None:
        return out
    is_padding = indices == range(count)[padding_idx]
    return tk.where(is_padding[..., None], tk.stop_gradient(out), out)

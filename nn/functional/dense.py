"""The affine map of dense layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tinygrad_ko as tk
from nn.functional._shared import add_into, floating, shaped, with_shape
from tinygrad_ko import Value

__all__ = ["linear"]


def rows(x: Value) -> Value:
    """`x` as a matrix, with all axes but the last merged."""
    return x if x.ndim == 2 else x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _linear_rule(
    needed: Sequence[bool], grad: Value, out: Value, x: Value, weight: Value, *bias: Value
) -> list[Value]:
    grad, grads = rows(grad), [None] * len(needed)
    if needed[0]:
        grads[0] = shaped(tk.contract(grad, weight, spec="no,oi->ni", zero_wins=True), x.shape)
    if needed[1]:
        grads[1] = tk.contract(grad, rows(x), spec="no,ni->oi", zero_wins=True)
    if bias and needed[2]:
        grads[2] = grad.sum(0)
    return grads


@tk.composite(joint_rule=_linear_rule)
def _linear(x: Value, weight: Value, bias: Value = None) -> Value:
    out = tk.contract(rows(x), weight, spec="ni,oi->no")
    if bias is not None:
        out = add_into(out, bias)
    return out if x.ndim == 2 else out.reshape((*x.shape[:-1], len(weight)))


def linear(input: Value, weight: Value, bias: Value = None) -> Value:
    """`input @ weight.T + bias`: (..., in) with (out, in) and (out,) gives (..., out)."""
    weight = tk.as_array(weight)
    x, shape = floating(input, weight), weight.shape
    if len(shape) != 2 or x.shape[-1:] != shape[1:]:
        raise ValueError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {shape}. "
            "The input's last axis must have the length of the weight's second, in_features."
        )
    if bias is None:
        return _linear(x, weight)
    return _linear(x, weight, with_shape(bias, shape[:1], "linear: the bias"))

"""The less common activation functions, each a line or two of ops."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

import tinygrad_ko as tk
from nn.functional._shared import activation, applied, float_tensor, pointwise
from nn.functional.activations import elu, softmax, softplus_op
from tinygrad_ko import Tensor, Value

__all__ = [
    "celu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "mish", "relu6", "selu",
    "softmin", "softshrink", "softsign", "tanhshrink", "threshold",
]  # fmt: skip

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _applied(function: Value, input: ArrayLike, inplace: bool, **params: float) -> Tensor:
    return tk.as_tensor(applied(function, input, inplace, **params))


@activation(lambda out, x, low, high: tk.astype((x > low) & (x < high), x.dtype))
def _hardtanh(x: Value, low: float, high: float) -> Value:
    return tk.clip(x, low, high)


def hardtanh(
    input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """x, held between `min_val` and `max_val`. On a bound, it has no gradient."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val, {min_val}, is above max_val, {max_val}.")
    return _applied(_hardtanh, input, inplace, low=float(min_val), high=float(max_val))


@activation(lambda out, x: tk.astype((x > 0) & (x < 6), x.dtype))
def _relu6(x: Value) -> Value:
    return tk.clip(x, 0, 6)


def relu6(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`min(max(x, 0), 6)`."""
    return _applied(_relu6, input, inplace)


@pointwise
def _hardsigmoid(x: Value) -> Value:
    return _relu6(x + 3) / 6


def hardsigmoid(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _applied(_hardsigmoid, input, inplace)


@pointwise
def _hardswish(x: Value) -> Value:
    return x * _relu6(x + 3) / 6


def hardswish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _applied(_hardswish, input, inplace)


def threshold(input: ArrayLike, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it is above `threshold`, else `value`."""
    return _applied(lambda x: tk.where(x <= threshold, value, x), input, inplace)


def hardshrink(input: ArrayLike, lambd: float = 0.5) -> Tensor:
    """x where `abs(x) > lambd`, else 0."""
    x = float_tensor(input)
    return x.masked_fill(abs(x) <= lambd, 0)


@pointwise
def _softshrink(x: Value, lambd: float) -> Value:
    return x - x.clamp(-lambd, lambd)


def softshrink(input: ArrayLike, lambd: float = 0.5) -> Tensor:
    """x, moved `lambd` toward 0 but not past it."""
    if lambd < 0:
        raise ValueError(f"softshrink: lambd is at least 0, not {lambd}.")
    return tk.as_tensor(_softshrink(float_tensor(input), lambd=float(lambd)))


@activation(lambda out, x: 1 / (1 + abs(x)) ** 2)
def _softsign(x: Value) -> Value:
    return x / (1 + abs(x))


def softsign(input: ArrayLike) -> Tensor:
    """`x / (1 + abs(x))`."""
    return _softsign(float_tensor(input))


def tanhshrink(input: ArrayLike) -> Tensor:
    """`x - tanh(x)`."""
    x = float_tensor(input)
    return x - x.tanh()


@pointwise
def _mish(x: Value) -> Value:
    return x * tk.tanh(softplus_op(x))


def mish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _applied(_mish, input, inplace)


@pointwise
def _selu(x: Value) -> Value:
    return SELU_SCALE * elu(x, SELU_ALPHA)


def selu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return _applied(_selu, input, inplace)


@pointwise
def _celu(x: Value, alpha: float) -> Value:
    return alpha * elu(x / alpha)


def celu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    if not alpha > 0:
        raise ValueError(f"celu: alpha must be positive, not {alpha}.")
    return _applied(_celu, input, inplace, alpha=float(alpha))


def glu(input: ArrayLike, dim: int = -1) -> Tensor:
    """`a * sigmoid(b)`, where a and b are the two halves of the axis `dim`."""
    x = float_tensor(input)
    if x.size(dim) % 2:
        raise ValueError(f"glu: axis {dim} of shape {x.shape} does not split into two halves.")
    values, gates = x.tensor_split(2, dim)
    return values * gates.sigmoid()


def softmin(input: ArrayLike, dim: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """`softmax(-x)`."""
    return tk.as_tensor(softmax(-float_tensor(input), dim, dtype))

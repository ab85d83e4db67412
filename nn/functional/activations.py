"""Activation functions."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn.functional._shared import activation, applied, floating, pointwise
from tinygrad_ko import ArrayLike, Value, sigmoid, tanh

__all__ = [
    "elu", "gelu", "leaky_relu", "log_softmax", "logsigmoid", "prelu", "relu", "sigmoid", "silu",
    "softmax", "softplus", "tanh",
]  # fmt: skip

ELEMENTWISE = tk.Family.ELEMENTWISE
_LINEAR_TERM = math.sqrt(2 / math.pi)  # of GELU's tanh form
_CUBIC_TERM = 0.044715 * _LINEAR_TERM


def relu(input: ArrayLike, inplace: bool = False) -> Value:
    """`max(x, 0)`. Here and below, `inplace` writes the result into `input`.

    >>> F.relu(tk.tensor([-1.0, 2.0]))
    Tensor([0., 2.])
    """
    return tk.apply_in_place(tk.relu, input) if inplace else tk.relu(input)


def _scores(name: str, input: Value, dim: int | None, dtype: DTypeLike | None) -> tuple[Value, int]:
    x = tk.as_array(input) if dtype is None else tk.astype(input, dtype, copy=False)
    if dim is None and x.ndim > 2:  # PyTorch would guess another axis than the last
        raise TypeError(f"{name} of shape {x.shape} needs an axis. Pass dim=-1 for the last.")
    return x, -1 if dim is None else dim


def softmax(input: ArrayLike, dim: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """`exp(x) / sum(exp(x))`: probabilities that sum to 1 over the axis `dim`.

    For a vector or a matrix, `dim` is by default the last axis. `dtype` casts the input first.

    >>> F.softmax(tk.tensor([0.0, np.log(3)]), dim=-1)
    Tensor([0.25, 0.75])
    """
    return tk.softmax(*_scores("softmax", input, dim, dtype))


def log_softmax(input: ArrayLike, dim: int | None = None, dtype: DTypeLike | None = None) -> Value:
    """`x - log(sum(exp(x)))` over `dim`: the logarithm of `softmax`, exact for small values too.

    >>> F.log_softmax(tk.tensor([0.0, -1000.0]), dim=-1)
    Tensor([    0., -1000.])
    """
    return tk.log_softmax(*_scores("log_softmax", input, dim, dtype))


@pointwise
@tk.composite(lambda grad, out, x, slope: tk.where(x > 0, grad, grad * slope), family=ELEMENTWISE)
def _leaky_relu(x: Value, slope: float) -> Value:
    return tk.maximum(x, x * slope) if 0 < slope <= 1 else tk.where(x > 0, x, x * slope)


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    """x where it is positive, else `negative_slope * x`."""
    return applied(_leaky_relu, input, inplace, slope=float(negative_slope))


@pointwise
@tk.composite(
    lambda grad, out, x, slope: tk.where(x > 0, grad, tk.chain(grad, slope)),
    lambda grad, out, x, slope: tk.chain(grad, tk.minimum(x, 0)),
    family=ELEMENTWISE,
)
def _prelu(x: Value, slope: Value) -> Value:
    return tk.where(x > 0, x, x * slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Value:
    """`leaky_relu` with slopes that are learnt: one, or one for each channel of (N, C, ...)."""
    weight = tk.as_array(weight)
    x = floating(input, weight)
    if weight.size == 1:
        return _prelu(x, weight.reshape(()))
    if weight.shape != x.shape[1:2]:
        raise ValueError(f"prelu: slopes of shape {weight.shape} do not fit axis 1 of {x.shape}.")
    return _prelu(x, weight.reshape((-1,) + (1,) * (x.ndim - 2)))


@activation(lambda out, x, alpha: tk.where(x > 0, 1, out + alpha))
def _elu(x: Value, alpha: float) -> Value:
    return tk.maximum(x, 0) + alpha * tk.expm1(tk.minimum(x, 0))


def elu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Value:
    """x where it is positive, else `alpha * (exp(x) - 1)`."""
    return applied(_elu, input, inplace, alpha=float(alpha))


@activation(lambda out, x: (gate := sigmoid(x)) + out * (1 - gate))
def _silu(x: Value) -> Value:
    return x * sigmoid(x)


def silu(input: ArrayLike, inplace: bool = False) -> Value:
    """`x * sigmoid(x)`, also called swish.

    >>> F.silu(tk.tensor([-1.0, 1.0])).round(3)
    Tensor([-0.269,  0.731])
    """
    return applied(_silu, input, inplace)


@activation(
    lambda out, x, threshold=math.inf: tk.where(x > threshold, 1, sigmoid(x)), name="softplus"
)
def softplus_op(x: Value, threshold: float | None = None) -> Value:
    out = tk.maximum(x, 0) + tk.log1p(tk.exp(-abs(x)))
    return out if threshold is None else tk.where(x > threshold, x, out)


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, and x itself where `beta * x > threshold`."""
    x, beta, threshold = floating(input), float(beta), float(threshold)
    out = softplus_op(x if beta == 1 else x * beta, threshold=threshold)
    return out if beta == 1 else out / beta


@pointwise
def _logsigmoid(x: Value) -> Value:
    return -softplus_op(-x)


def logsigmoid(input: ArrayLike) -> Value:
    """`log(sigmoid(x))`, without the loss of small probabilities."""
    return _logsigmoid(floating(input))


def _normal_cdf(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return tanh((x * x * _CUBIC_TERM + _LINEAR_TERM) * x) * 0.5 + 0.5
    return tk.erf(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu_slope(out: Value, x: Value, approximate: str) -> Value:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        return cdf + (1 - cdf) * out * (x * x * (6 * _CUBIC_TERM) + 2 * _LINEAR_TERM)
    return cdf + tk.exp(x * x * -0.5) * x * (1 / math.sqrt(2 * math.pi))


@activation(_gelu_slope, work=64)
def _gelu(x: Value, approximate: str) -> Value:
    return _normal_cdf(x, approximate) * x


def gelu(input: ArrayLike, approximate: str = "none") -> Value:
    """x times the normal distribution function at x; `approximate="tanh"` is GPT-2's form.

    >>> F.gelu(tk.tensor([-1.0, 1.0])).round(3)
    Tensor([-0.159,  0.841])
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f'gelu: approximate is "none" or "tanh", not {approximate!r}.')
    return _gelu(floating(input), approximate=approximate)

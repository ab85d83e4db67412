"""Initializers: functions `(shape, rng) -> ndarray` that give a layer its first weights.

Shapes are PyTorch's, (outputs, inputs, *kernel), so the fan-in is the product of all but the first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn.module import Parameter

Initializer: TypeAlias = "Callable[[tk.Shape, np.random.Generator], tk.Array]"
#: What `weight_init=` and `bias_init=` take: an initializer, or one of `NAMES`.
Spec: TypeAlias = "Initializer | str"


class Options(TypedDict, total=False):
    """The keyword arguments that every layer with weights takes."""

    weight_init: Spec
    bias_init: Spec
    device: object
    dtype: DTypeLike | None


def fans(shape: tk.Shape) -> tuple[int, int]:
    """How many inputs feed one output, and how many outputs one input feeds."""
    if len(shape) < 2:
        return (max(math.prod(shape), 1),) * 2
    kernel = math.prod(shape[2:])
    return max(shape[1] * kernel, 1), max(shape[0] * kernel, 1)


def constant(value: float) -> Initializer:
    """Every weight is `value`."""
    return lambda shape, rng: np.full(shape, float(value))


def zeros() -> Initializer:
    """All zero: right for biases. As weights, it keeps all units of a layer alike for ever."""
    return constant(0)


def ones() -> Initializer:
    """All one."""
    return constant(1)


def normal(std: float = 1.0, mean: float = 0.0) -> Initializer:
    """Gaussian, whatever the size of the layer.

    >>> nn.Linear(3, 2, weight_init=nn.init.normal(std=0.01)).weight.shape
    (2, 3)
    """
    return lambda shape, rng: rng.normal(mean, std, shape)


def uniform(a: float = 0.0, b: float = 1.0) -> Initializer:
    """Uniform between `a` and `b`."""
    return lambda shape, rng: rng.uniform(a, b, shape)


def trunc_normal(
    mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Initializer:
    """Gaussian, with only the draws between `a` and `b`, which are values and not deviations."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal needs a < b and std > 0, not {a}, {b} and {std}.")
    low, high = (a - mean) / std, (b - mean) / std
    peak = min(max(low, 0), high)
    reach = math.hypot(peak, 9)  # beyond it, the density is below 1e-17 of the peak's

    def accepted(count: int, rng: np.random.Generator) -> tk.Array:
        if low <= -1 and high >= 1:
            draws = rng.normal(size=count)
            return draws[(low <= draws) & (draws <= high)]
        draws = rng.uniform(max(low, -reach), min(high, reach), count)
        return draws[rng.random(count) < np.exp((peak - draws) * (peak + draws) / 2)]

    def initialize(shape: tk.Shape, rng: np.random.Generator) -> tk.Array:
        parts, missing = [np.zeros(0)], math.prod(shape)
        while missing:
            parts.append(accepted(missing, rng))
            missing -= len(parts[-1])
        return mean + std * np.concatenate(parts).reshape(shape)

    return initialize


def _scaled(unit: Initializer, variance: Callable[[int, int], float]) -> Initializer:
    return lambda shape, rng: unit(shape, rng) * math.sqrt(variance(*fans(shape)))


def _unit_uniform() -> Initializer:
    return uniform(-math.sqrt(3), math.sqrt(3))


def lecun_normal() -> Initializer:
    """Gaussian with variance 1 / fan_in: the default, which some books call Xavier."""
    return _scaled(normal(), lambda fan_in, fan_out: 1 / fan_in)


def xavier_normal() -> Initializer:
    """Gaussian with variance 2 / (fan_in + fan_out), for tanh and sigmoid.

    >>> weight = nn.init.xavier_normal()((100, 100), np.random.default_rng(0))
    >>> print(weight.var().round(3))
    0.01
    """
    return _scaled(normal(), lambda fan_in, fan_out: 2 / (fan_in + fan_out))


def xavier_uniform() -> Initializer:
    """Uniform with variance 2 / (fan_in + fan_out)."""
    return _scaled(_unit_uniform(), lambda fan_in, fan_out: 2 / (fan_in + fan_out))


def he_normal() -> Initializer:
    """Gaussian with variance 2 / fan_in, for ReLU.

    >>> weight = nn.init.he_normal()((100, 200), np.random.default_rng(0))
    >>> print(weight.var().round(3))
    0.01
    """
    return _scaled(normal(), lambda fan_in, fan_out: 2 / fan_in)


def he_uniform() -> Initializer:
    """Uniform with variance 2 / fan_in."""
    return _scaled(_unit_uniform(), lambda fan_in, fan_out: 2 / fan_in)


def orthogonal(gain: float = 1.0) -> Initializer:
    """A random matrix with orthonormal rows or columns, whichever are fewer, times `gain`."""

    def initialize(shape: tk.Shape, rng: np.random.Generator) -> tk.Array:
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(rng.normal(size=(max(rows, columns), min(rows, columns))))
        q = q * np.copysign(gain, np.diag(r))  # QR's own choice of signs is not uniform
        return np.reshape(q if rows >= columns else q.T, shape)

    return initialize


NAMES: dict[str, Callable[[], Initializer]] = {
    "zeros": zeros,
    "ones": ones,
    "normal": normal,
    "uniform": uniform,
    "trunc_normal": trunc_normal,
    "lecun": lecun_normal,
    "lecun_normal": lecun_normal,
    "xavier": xavier_normal,
    "xavier_normal": xavier_normal,
    "xavier_uniform": xavier_uniform,
    "he": he_normal,
    "he_normal": he_normal,
    "he_uniform": he_uniform,
    "orthogonal": orthogonal,
}


def resolve(spec: Spec) -> Initializer:
    """The initializer that a `weight_init=` argument stands for."""
    if isinstance(spec, str) and spec in NAMES:
        return NAMES[spec]()
    factories: list[object] = [constant, *NAMES.values()]
    if any(spec is factory for factory in factories):
        name = getattr(spec, "__name__", "")
        raise TypeError(f"nn.init.{name} makes an initializer, so call it: nn.init.{name}(...).")
    if not callable(spec):
        raise ValueError(
            f"{spec!r} is not an initializer. Pass a function (shape, rng) -> ndarray, "
            f"or one of: {', '.join(NAMES)}."
        )
    return spec


def parameter(spec: Spec, shape: tk.Shape, dtype: DTypeLike | None = None) -> Parameter:
    """A new Parameter, float32 by default, drawn with the generator that `tk.manual_seed` seeds."""
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in shape):
        raise ValueError(f"A layer's sizes are whole numbers, none negative, but got {shape}.")
    values = resolve(spec)(shape, tk.random.generator())
    if np.shape(values) != shape:
        raise ValueError(f"An initializer asked for shape {shape} gave {np.shape(values)}.")
    return Parameter(values, dtype=np.float32 if dtype is None else dtype)


# PyTorch's forms, which fill a Tensor that exists already and return it


def fill_(tensor: tk.Tensor, spec: Spec, gain: float = 1.0) -> tk.Tensor:
    """Overwrite `tensor` with a draw from any initializer, times `gain`."""
    with tk.no_grad():
        tensor[...] = parameter(spec, tensor.shape, tensor.dtype) * gain
    return tensor


def constant_(tensor: tk.Tensor, val: float) -> tk.Tensor:
    """Fill with `val`.

    >>> nn.init.constant_(nn.Linear(3, 2).bias, 0.5).tolist()
    [0.5, 0.5]
    >>> nn.init.constant_(tk.Tensor([1, 2]), 7).tolist()
    [7, 7]
    """
    with tk.no_grad():
        tensor[...] = val
    return tensor


def zeros_(tensor: tk.Tensor) -> tk.Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: tk.Tensor) -> tk.Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


def normal_(tensor: tk.Tensor, mean: float = 0.0, std: float = 1.0) -> tk.Tensor:
    """Fill `tensor` with Gaussian draws, unrecorded, and return it.

    >>> weight = nn.init.normal_(nn.Linear(200, 200).weight, std=0.02)
    >>> round(weight.std().item(), 2)
    0.02
    """
    return fill_(tensor, normal(std, mean))


def uniform_(tensor: tk.Tensor, a: float = 0.0, b: float = 1.0) -> tk.Tensor:
    """Fill from `uniform`."""
    return fill_(tensor, uniform(a, b))


def trunc_normal_(
    tensor: tk.Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> tk.Tensor:
    """Fill with Gaussian draws that lie between the values `a` and `b`.

    >>> weight = nn.init.trunc_normal_(tk.empty(100, 100), std=0.02, a=-0.04, b=0.04)
    >>> bool(abs(weight).max() <= 0.04)
    True
    """
    return fill_(tensor, trunc_normal(mean, std, a, b))


def eye_(tensor: tk.Tensor) -> tk.Tensor:
    """Fill a matrix with the identity."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_ fills a matrix, not the shape {tensor.shape}.")
    return fill_(tensor, lambda shape, rng: np.eye(shape[0], shape[1]))


def dirac_(tensor: tk.Tensor, groups: int = 1) -> tk.Tensor:
    """Fill the weight of a convolution so that it passes its channels on unchanged."""
    if tensor.ndim < 3 or len(tensor) % groups:
        raise ValueError(f"dirac_: {tensor.shape} is no convolution's weight in {groups} groups.")
    values = np.zeros(tensor.shape)
    identity = np.tile(np.eye(len(tensor) // groups, tensor.shape[1]), (groups, 1))
    np.moveaxis(values, (0, 1), (-2, -1))[tuple(n // 2 for n in tensor.shape[2:])] = identity
    return fill_(tensor, lambda shape, rng: values)


def xavier_normal_(tensor: tk.Tensor, gain: float = 1.0) -> tk.Tensor:
    """Fill from `xavier_normal`."""
    return fill_(tensor, xavier_normal(), gain)


def xavier_uniform_(tensor: tk.Tensor, gain: float = 1.0) -> tk.Tensor:
    """Fill uniformly within ±gain * sqrt(6 / (fan_in + fan_out)), and return `tensor`.

    >>> weight = nn.init.xavier_uniform_(nn.Linear(400, 200).weight)
    >>> round(weight.max().item(), 2)
    0.1
    """
    return fill_(tensor, xavier_uniform(), gain)


def orthogonal_(tensor: tk.Tensor, gain: float = 1.0) -> tk.Tensor:
    """Fill from `orthogonal`."""
    return fill_(tensor, orthogonal(), gain)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that keeps variances steady through `nonlinearity`."""
    slope = 0.01 if param is None else param
    squares = {
        **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1),
        "selu": 9 / 16,
        "tanh": 25 / 9,
        "relu": 2,
        "leaky_relu": 2 / (1 + slope**2),
    }
    if nonlinearity not in squares:
        raise ValueError(f"nonlinearity is one of {', '.join(squares)}, not {nonlinearity!r}.")
    return math.sqrt(squares[nonlinearity])


def _per_fan(unit: Initializer, mode: str) -> Initializer:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'mode is "fan_in" or "fan_out", not {mode!r}.')
    return _scaled(unit, lambda fan_in, fan_out: 1 / (fan_in if mode == "fan_in" else fan_out))


def kaiming_normal_(
    tensor: tk.Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> tk.Tensor:
    """Fill with Gaussian draws of deviation gain / sqrt(fan), and return `tensor`.

    `mode` chooses the fan. The gain is that of `nonlinearity` with the negative slope `a`: by
    default sqrt(2), for ReLU.

    >>> weight = nn.init.kaiming_normal_(nn.Linear(200, 200).weight, nonlinearity="relu")
    >>> round(weight.std().item(), 2)
    0.1
    """
    return fill_(tensor, _per_fan(normal(), mode), calculate_gain(nonlinearity, a))


def kaiming_uniform_(
    tensor: tk.Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> tk.Tensor:
    """Fill from `he_uniform`, adjusted for a leaky slope `a` or another nonlinearity."""
    return fill_(tensor, _per_fan(_unit_uniform(), mode), calculate_gain(nonlinearity, a))

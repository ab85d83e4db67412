"""Activation functions as layers. Each but `GLU` keeps its input's shape."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn.init import Spec, constant, parameter
from nn.module import Module
from tinygrad_ko import Tensor, Value

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SELU", "SiLU", "Sigmoid",
    "Softmax", "Softmax2d", "Softmin", "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink",
    "Threshold",
]  # fmt: skip


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`.

    >>> nn.Sigmoid()(tk.tensor([0.0, np.log(3)]))
    Tensor([0.5 , 0.75])
    """

    def forward(self, input: Value) -> Value:
        return F.sigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent.

    >>> nn.Tanh()(tk.tensor([0.0, np.log(3)]))
    Tensor([0. , 0.8])
    """

    def forward(self, input: Value) -> Value:
        return F.tanh(input)


class ReLU(Module):
    """`max(x, 0)`.

    With `inplace`, the result is written into the input.

    >>> nn.ReLU()(tk.tensor([-1.0, 2.0]))
    Tensor([0., 2.])
    """

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Value) -> Value:
        return F.relu(input, self.inplace)


class LeakyReLU(Module):
    """x where it is positive, else `negative_slope * x`.

    >>> nn.LeakyReLU(0.1)(tk.tensor([-1.0, 2.0]))
    Tensor([-0.1,  2. ])
    """

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Value) -> Value:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    """`LeakyReLU` that learns its slope, or one for each channel of (N, num_parameters, ...)."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        *,
        weight_init: Spec | None = None,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        self.num_parameters = num_parameters
        self.weight = parameter(weight_init or constant(init), (num_parameters,), dtype)

    def forward(self, input: Value) -> Value:
        return F.prelu(input, self.weight)


class ELU(Module):
    """x where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Value) -> Value:
        return F.elu(input, self.alpha, self.inplace)


class GELU(Module):
    """x times the normal distribution function at x; `approximate="tanh"` is GPT-2's form.

    >>> nn.GELU()(tk.tensor([-1.0, 1.0])).round(3)
    Tensor([-0.159,  0.841])
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Value) -> Value:
        return F.gelu(input, self.approximate)


class SiLU(Module):
    """`x * sigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Value) -> Value:
        return F.silu(input, self.inplace)


class Softplus(Module):
    """`log(1 + exp(beta * x)) / beta`, and x itself where `beta * x > threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Value) -> Value:
        return F.softplus(input, self.beta, self.threshold)


class LogSigmoid(Module):
    """`log(sigmoid(x))`."""

    def forward(self, input: Value) -> Value:
        return F.logsigmoid(input)


class Softmax(Module):
    """Probabilities that sum to 1 over `dim`. `CrossEntropyLoss` wants the logits instead.

    y = exp(x) / sum(exp(x)). For a vector or a matrix, `dim` is by default the last axis.

    >>> nn.Softmax(dim=1)(tk.tensor([[0.0, np.log(3)]]))
    Tensor([[0.25, 0.75]])
    """

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Value) -> Value:
        return F.softmax(input, self.dim)


class LogSoftmax(Module):
    """Log-probabilities over `dim`, as `NLLLoss` takes them."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Value) -> Value:
        return F.log_softmax(input, self.dim)


class Hardtanh(Module):
    """x, held between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class ReLU6(Module):
    """`min(max(x, 0), 6)`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.relu6(input, self.inplace)


class Hardsigmoid(Module):
    """`relu6(x + 3) / 6`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardsigmoid(input, self.inplace)


class Hardswish(Module):
    """`x * relu6(x + 3) / 6`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardswish(input, self.inplace)


class Threshold(Module):
    """x where it is above `threshold`, else `value`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.threshold(input, self.threshold, self.value, self.inplace)


class Hardshrink(Module):
    """x where `abs(x) > lambd`, else 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardshrink(input, self.lambd)


class Softshrink(Module):
    """x, moved `lambd` toward 0 but not past it."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softshrink(input, self.lambd)


class Softsign(Module):
    """`x / (1 + abs(x))`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softsign(input)


class Tanhshrink(Module):
    """`x - tanh(x)`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.tanhshrink(input)


class Mish(Module):
    """`x * tanh(softplus(x))`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.mish(input, self.inplace)


class SELU(Module):
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.selu(input, self.inplace)


class CELU(Module):
    """x where it is positive, else `alpha * (exp(x / alpha) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: ArrayLike) -> Tensor:
        return F.celu(input, self.alpha, self.inplace)


class GLU(Module):
    """`a * sigmoid(b)`, where a and b are the two halves of the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: ArrayLike) -> Tensor:
        return F.glu(input, self.dim)


class Softmin(Module):
    """`softmax(-x)` over `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softmin(input, self.dim)


class Softmax2d(Module):
    """`softmax` over the channels of (N, C, H, W)."""

    def forward(self, input: Value) -> Value:
        return F.softmax(input, -3)

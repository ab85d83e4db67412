"""Activation functions as layers. Each keeps its input's shape."""

from __future__ import annotations

from numpy.typing import DTypeLike

from nn import functional as F
from nn.init import Spec, constant, parameter
from nn.module import Module
from tinygrad_ko import Value

__all__ = [
    "ELU", "GELU", "LeakyReLU", "LogSigmoid", "LogSoftmax", "PReLU", "ReLU", "SiLU", "Sigmoid",
    "Softmax", "Softplus", "Tanh",
]  # fmt: skip


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: Value) -> Value:
        return F.sigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, input: Value) -> Value:
        return F.tanh(input)


class ReLU(Module):
    """`max(x, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Value) -> Value:
        return F.relu(input, self.inplace)


class LeakyReLU(Module):
    """x where it is positive, else `negative_slope * x`."""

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
        dtype: DTypeLike | None = None,
    ) -> None:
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
    """x times the normal distribution function at x; `approximate="tanh"` is GPT-2's form."""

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
    """`log(1 + exp(beta * x)) / beta`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta

    def forward(self, input: Value) -> Value:
        return F.softplus(input, self.beta)


class LogSigmoid(Module):
    """`log(sigmoid(x))`."""

    def forward(self, input: Value) -> Value:
        return F.logsigmoid(input)


class Softmax(Module):
    """Probabilities that sum to 1 over `dim`. `CrossEntropyLoss` wants the logits instead."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Value) -> Value:
        return F.softmax(input, self.dim)


class LogSoftmax(Module):
    """Log-probabilities over `dim`, as `NLLLoss` takes them."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Value) -> Value:
        return F.log_softmax(input, self.dim)

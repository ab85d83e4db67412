"""Elementwise functions, with PyTorch's promotion: integers become float32, not float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Value
from tinygrad_ko.torch_ops.arguments import Operand, floating, is_exact, promoted

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "addcdiv", "addcmul", "allclose", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "ceil", "clamp", "clamp_max", "clamp_min", "clip",
    "conj", "copysign", "cos", "cosh", "deg2rad", "div", "divide", "eq", "equal", "erf", "exp",
    "exp2", "expm1", "float_power", "floor", "floor_divide", "fmax", "fmin", "fmod", "frac", "ge",
    "greater", "greater_equal", "gt", "heaviside", "hypot", "isclose", "isfinite", "isinf",
    "isnan", "isneginf", "isposinf", "ldexp", "le", "lerp", "less", "less_equal", "log", "log10",
    "log1p", "log2", "logaddexp", "logaddexp2", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logit", "lt", "maximum", "minimum", "mul", "multiply", "nan_to_num", "ne",
    "neg", "negative", "not_equal", "positive", "pow", "rad2deg", "reciprocal", "relu",
    "remainder", "round", "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinc", "sinh", "sqrt",
    "square", "sub", "subtract", "tan", "tanh", "true_divide", "trunc", "xlogy",
]  # fmt: skip


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`tk.{name}` of each element, with PyTorch's rules for the dtype."
    return function


def _unary(name: str, to_float: bool = False) -> Callable[[Tensor], Tensor]:
    op = getattr(ops, name)
    return _named(
        (lambda input: op(floating(input))) if to_float else lambda input: op(input), name
    )


def _binary(name: str, to_float: bool = False) -> Callable[[Operand, Operand], Tensor]:
    op = getattr(ops, name)
    return _named(lambda input, other: op(*promoted(input, other, to_float=to_float)), name)


abs = absolute = _unary("absolute")
bitwise_not = _unary("invert")
ceil = _unary("ceil")
conj = _unary("conjugate")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
logical_not = _unary("logical_not")
neg = negative = _unary("negative")
positive = _unary("positive")
relu = _unary("relu")
sign = _unary("sign")
signbit = _unary("signbit")
square = _unary("square")
trunc = _unary("trunc")

acos = arccos = _unary("arccos", to_float=True)
acosh = arccosh = _unary("arccosh", to_float=True)
asin = arcsin = _unary("arcsin", to_float=True)
asinh = arcsinh = _unary("arcsinh", to_float=True)
atan = arctan = _unary("arctan", to_float=True)
atanh = arctanh = _unary("arctanh", to_float=True)
cos = _unary("cos", to_float=True)
cosh = _unary("cosh", to_float=True)
deg2rad = _unary("deg2rad", to_float=True)
erf = _unary("erf", to_float=True)
exp = _unary("exp", to_float=True)
exp2 = _unary("exp2", to_float=True)
expm1 = _unary("expm1", to_float=True)
log = _unary("log", to_float=True)
log10 = _unary("log10", to_float=True)
log1p = _unary("log1p", to_float=True)
log2 = _unary("log2", to_float=True)
rad2deg = _unary("rad2deg", to_float=True)
reciprocal = _unary("reciprocal", to_float=True)
rsqrt = _unary("rsqrt", to_float=True)
sigmoid = _unary("sigmoid", to_float=True)
sin = _unary("sin", to_float=True)
sinc = _unary("sinc", to_float=True)
sinh = _unary("sinh", to_float=True)
sqrt = _unary("sqrt", to_float=True)
tan = _unary("tan", to_float=True)
tanh = _unary("tanh", to_float=True)

bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("right_shift")
bitwise_xor = _binary("bitwise_xor")
eq = _binary("equal")
float_power = _binary("float_power")
floor_divide = _binary("floor_divide")
fmax = _binary("fmax")
fmin = _binary("fmin")
fmod = _binary("fmod")
ge = greater_equal = _binary("greater_equal")
gt = greater = _binary("greater")
heaviside = _binary("heaviside")
le = less_equal = _binary("less_equal")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
lt = less = _binary("less")
maximum = _binary("maximum")
minimum = _binary("minimum")
mul = multiply = _binary("multiply")
ne = not_equal = _binary("not_equal")
remainder = _binary("remainder")

atan2 = arctan2 = _binary("arctan2", to_float=True)
copysign = _binary("copysign", to_float=True)
hypot = _binary("hypot", to_float=True)
logaddexp = _binary("logaddexp", to_float=True)
logaddexp2 = _binary("logaddexp2", to_float=True)
true_divide = _binary("divide", to_float=True)


def _with_scaled(input: Value, other: Value, alpha: Value) -> Sequence[Value]:
    if type(alpha) is int and alpha == 1:
        return promoted(input, other)
    input, other, alpha = promoted(input, other, alpha)
    return input, other * alpha


def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """input + alpha * other."""
    return ops.add(*_with_scaled(input, other, alpha))


def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """input - alpha * other."""
    return ops.subtract(*_with_scaled(input, other, alpha))


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """input / other, rounded down for "floor" and toward zero for "trunc"."""
    if rounding_mode is None:
        return true_divide(input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(f'rounding_mode is None, "floor" or "trunc", not {rounding_mode!r}.')
    quotient = floor_divide(input, other)
    if rounding_mode == "floor":
        return quotient
    if is_exact(quotient):
        return quotient + ((quotient < 0) & (remainder(input, other) != 0))
    return trunc(true_divide(input, other))


subtract, divide = sub, div


def pow(input: Operand, exponent: Operand) -> Tensor:
    """input ** exponent."""
    return ops.power(*promoted(input, exponent))


def addcmul(input: Tensor, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 * tensor2."""
    return add(input, mul(tensor1, tensor2), alpha=value)


def addcdiv(input: Tensor, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 / tensor2."""
    return add(input, true_divide(tensor1, tensor2), alpha=value)


def lerp(input: Tensor, end: Operand, weight: Operand) -> Tensor:
    """input + weight * (end - input), which is exactly `end` where `weight` is 1."""
    start, stop, share = promoted(input, end, weight, to_float=True)
    gap = stop - start
    return ops.where(share < 0.5, start + share * gap, stop - (1 - share) * gap)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`input`, held between the bounds that are given. On a bound, the gradient goes to `input`.

    >>> tk.tensor([-2.0, 0.5, 3.0]).clamp(0, 1)
    Tensor([0. , 0.5, 1. ])
    """
    bounds = {name: x for name, x in (("min", min), ("max", max)) if x is not None}
    input, *values = promoted(input, *bounds.values())
    return ops.clip(input, **dict(zip(bounds, values, strict=True)))


clip = clamp


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above."""
    return clamp(input, max=max)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """`input`, rounded to `decimals` places, halves to even."""
    return ops.round(input, decimals)


def frac(input: Tensor) -> Tensor:
    """input - trunc(input)."""
    return input - trunc(input)


def ldexp(input: Tensor, other: Operand) -> Tensor:
    """input * 2 ** other."""
    mantissa, exponent = promoted(input, other, to_float=True)
    return mantissa * 2.0**exponent


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """log(p / (1 - p)), where p is `input` held within [eps, 1 - eps]."""
    p = floating(input) if eps is None else clamp(floating(input), eps, 1 - eps)
    return log(p / (1 - p))


def xlogy(input: Operand, other: Operand) -> Tensor:
    """input * log(other), and 0 where `input` is 0."""
    x, y = promoted(input, other, to_float=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        logarithm = ops.log(y) if hasattr(y, "dtype") else float(np.log(y))
        return ops.where(ops.isnan(y), math.nan, ops.chain(x, logarithm))


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is +inf."""
    return ops.equal(input, math.inf)


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is -inf."""
    return ops.equal(input, -math.inf)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`input` with NaN and the infinities replaced, by default by 0 and the largest floats."""
    return ops.nan_to_num(input, nan=nan or 0.0, posinf=posinf, neginf=neginf)


def isclose(
    input: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|, for each element."""
    return ops.isclose(input, other, rtol, atol, equal_nan)


def allclose(
    input: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(ops.all(isclose(input, other, rtol, atol, equal_nan)))


def equal(input: Tensor, other: Operand) -> bool:
    """Whether the two have the same shape and the same elements."""
    return input.shape == as_array(other).shape and bool(ops.all(eq(input, other)))

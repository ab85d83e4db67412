"""Elementwise functions, with PyTorch's promotion: integers become float32, not float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tinygrad_ko import ops
from tinygrad_ko.core.origin import depend_on
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Value
from tinygrad_ko.torch_ops.arguments import Operand, floating, is_exact, promoted

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "addcdiv", "addcmul", "allclose", "angle", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "ceil", "clamp", "clamp_max", "clamp_min", "clip", "conj",
    "copysign", "cos", "cosh", "deg2rad", "digamma", "div", "divide", "eq", "equal", "erf", "erfc",
    "erfinv", "exp", "exp2", "expm1", "float_power", "floor", "floor_divide", "fmax", "fmin",
    "fmod", "frac", "ge", "greater", "greater_equal", "gt", "heaviside", "hypot", "i0", "isclose",
    "isfinite", "isinf", "isnan", "isneginf", "isposinf", "ldexp", "le", "lerp", "less",
    "less_equal", "lgamma", "log", "log10", "log1p", "log2", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logit", "lt", "maximum", "minimum",
    "mul", "multiply", "mvlgamma", "nan_to_num", "ne", "neg", "negative", "not_equal", "polygamma",
    "positive", "pow", "rad2deg", "reciprocal", "relu", "remainder", "round", "rsqrt", "sigmoid",
    "sign", "signbit", "sin", "sinc", "sinh", "sqrt", "square", "sub", "subtract", "tan", "tanh",
    "true_divide", "trunc", "xlogy",
]  # fmt: skip


def _named(function: Any, name: str, source: ModuleType) -> Any:
    function.__name__ = function.__qualname__ = name
    path = name if source is ops else f"special.{name}"
    function.__doc__ = f"`tk.{path}` of each element, with PyTorch's rules for the dtype."
    return function


def unary(
    name: str, to_float: bool = False, source: ModuleType = ops
) -> Callable[[Tensor], Tensor]:
    """The op `name` as a function of one Tensor, whose integers `to_float` makes float32."""
    op = getattr(source, name)
    if to_float:
        return _named(lambda input: op(floating(input)), name, source)
    return _named(lambda input: op(input), name, source)


def binary(
    name: str, to_float: bool = False, source: ModuleType = ops
) -> Callable[[Operand, Operand], Tensor]:
    """The op `name` as a function of two operands, which are promoted as PyTorch does."""
    op = getattr(source, name)
    return _named(lambda input, other: op(*promoted(input, other, to_float=to_float)), name, source)


abs = absolute = unary("absolute")
bitwise_not = unary("invert")
ceil = unary("ceil")
conj = unary("conjugate")
floor = unary("floor")
isfinite = unary("isfinite")
isinf = unary("isinf")
isnan = unary("isnan")
logical_not = unary("logical_not")
neg = negative = unary("negative")
positive = unary("positive")
relu = unary("relu")
sign = unary("sign")
signbit = unary("signbit")
square = unary("square")
trunc = unary("trunc")

acos = arccos = unary("arccos", to_float=True)
acosh = arccosh = unary("arccosh", to_float=True)
asin = arcsin = unary("arcsin", to_float=True)
asinh = arcsinh = unary("arcsinh", to_float=True)
atan = arctan = unary("arctan", to_float=True)
atanh = arctanh = unary("arctanh", to_float=True)
cos = unary("cos", to_float=True)
cosh = unary("cosh", to_float=True)
deg2rad = unary("deg2rad", to_float=True)
erf = unary("erf", to_float=True)
exp = unary("exp", to_float=True)
exp2 = unary("exp2", to_float=True)
expm1 = unary("expm1", to_float=True)
log = unary("log", to_float=True)
log10 = unary("log10", to_float=True)
log1p = unary("log1p", to_float=True)
log2 = unary("log2", to_float=True)
rad2deg = unary("rad2deg", to_float=True)
reciprocal = unary("reciprocal", to_float=True)
rsqrt = unary("rsqrt", to_float=True)
sigmoid = unary("sigmoid", to_float=True)
sin = unary("sin", to_float=True)
sinc = unary("sinc", to_float=True)
sinh = unary("sinh", to_float=True)
sqrt = unary("sqrt", to_float=True)
tan = unary("tan", to_float=True)
tanh = unary("tanh", to_float=True)

digamma = unary("digamma", to_float=True, source=ops.special)
erfc = unary("erfc", to_float=True, source=ops.special)
erfinv = unary("erfinv", to_float=True, source=ops.special)
i0 = unary("i0", to_float=True, source=ops.special)
lgamma = unary("gammaln", to_float=True, source=ops.special)

bitwise_and = binary("bitwise_and")
bitwise_left_shift = binary("left_shift")
bitwise_or = binary("bitwise_or")
bitwise_right_shift = binary("right_shift")
bitwise_xor = binary("bitwise_xor")
eq = binary("equal")
float_power = binary("float_power")
floor_divide = binary("floor_divide")
fmax = binary("fmax")
fmin = binary("fmin")
fmod = binary("fmod")
ge = greater_equal = binary("greater_equal")
gt = greater = binary("greater")
heaviside = binary("heaviside")
le = less_equal = binary("less_equal")
logical_and = binary("logical_and")
logical_or = binary("logical_or")
logical_xor = binary("logical_xor")
lt = less = binary("less")
maximum = binary("maximum")
minimum = binary("minimum")
mul = multiply = binary("multiply")
ne = not_equal = binary("not_equal")
remainder = binary("remainder")

atan2 = arctan2 = binary("arctan2", to_float=True)
copysign = binary("copysign", to_float=True)
hypot = binary("hypot", to_float=True)
logaddexp = binary("logaddexp", to_float=True)
logaddexp2 = binary("logaddexp2", to_float=True)
true_divide = binary("divide", to_float=True)
xlogy = binary("xlogy", to_float=True, source=ops.special)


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
    return ops.special.logit(p)


def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`-th derivative of `digamma`."""
    return ops.special.polygamma(n, floating(input))


def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the gamma function of dimension `p`."""
    return ops.special.multigammaln(floating(input), p)


def angle(input: Tensor) -> Tensor:
    """The angle of each complex number; pi for a negative real one."""
    return ops.angle(floating(input))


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
    shape = as_array(other).shape
    depend_on(*[a - b for a, b in zip(input.shape, shape, strict=False)])
    return input.shape == shape and bool(ops.all(eq(input, other)))

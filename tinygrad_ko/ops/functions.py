"""The rest of NumPy's elementwise functions, and erf."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op, widened
from tinygrad_ko.core.tensor import as_array, as_operand
from tinygrad_ko.core.types import ArrayLike, Rule, Value
from tinygrad_ko.ops.complex_numbers import from_parts
from tinygrad_ko.ops.define import composite, elementwise
from tinygrad_ko.ops.elementwise import (
    absolute,
    as_double,
    as_float,
    as_real,
    astype,
    chain_either,
    copy,
    cos,
    divide,
    equal,
    exp,
    floor_divide,
    greater,
    is_flat,
    less,
    masked,
    maximum,
    minimum,
    multiply,
    not_equal,
    passes,
    power,
    promoted_for,
    remainder,
    rint,
    sigmoid,
    sign,
    sin,
    slope_rule,
    sqrt,
    tanh,
    trunc,
    where,
)

__all__ = [
    "abs", "acos", "acosh", "angle", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2",
    "arctanh", "around", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "clip", "copysign",
    "cosh", "deg2rad", "degrees", "divmod", "erf", "exp2", "expit", "expm1", "fabs", "fix",
    "float_power", "fmax", "fmin", "fmod", "heaviside", "hypot", "isclose", "isfinite", "isinf",
    "isnan", "isneginf", "isposinf", "log10", "log1p", "log2", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "mod", "modf", "nan_to_num", "pow",
    "rad2deg", "radians", "reciprocal", "round", "rsqrt", "signbit", "sinc", "sinh", "square",
    "tan", "true_divide",
]  # fmt: skip

_LN2 = math.log(2)


def _typed_as(ufunc: np.ufunc) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Has the decorated function compute in the dtypes that `ufunc` would choose."""

    def decorate(function: Callable[..., Value]) -> Callable[..., Value]:
        return functools.wraps(function)(lambda *xs: function(*promoted_for(ufunc, xs)))

    return decorate


def _composite(kernel: Any, *rules: Rule) -> Callable[[Callable[..., Value]], Op]:
    define = composite(*rules, family=Family.ELEMENTWISE, kernel=kernel)
    return lambda body: define(body if kernel is None else _typed_as(kernel)(body))


def _over(x: Value, radius: Value) -> Value:
    """x / radius, and 0 at the origin."""
    return x / where(radius == 0, np.inf, radius)


def _angle_slope(out: Value, side: Value, other: Value) -> Value:
    radius = hypot(side, other)
    return _over(_over(side, radius), radius)


tan = elementwise(np.tan, slope_rule(lambda out, x: 1 + out * out))
arcsin = elementwise(np.arcsin, slope_rule(lambda out, x: 1 / sqrt((1 - x) * (1 + x))))
arccos = elementwise(np.arccos, slope_rule(lambda out, x: -1 / sqrt((1 - x) * (1 + x))))
arctan = elementwise(np.arctan, slope_rule(lambda out, x: 1 / (1 + x * x)))
arctan2 = elementwise(
    np.arctan2,
    slope_rule(lambda out, y, x: _angle_slope(out, x, y)),
    slope_rule(lambda out, y, x: -_angle_slope(out, y, x)),
)
sinh: Op = elementwise(np.sinh, slope_rule(lambda out, x: cosh(x)))
cosh: Op = elementwise(np.cosh, slope_rule(lambda out, x: sinh(x)))
arcsinh = elementwise(np.arcsinh, slope_rule(lambda out, x: 1 / cosh(out)))
arccosh = elementwise(np.arccosh, slope_rule(lambda out, x: 1 / sinh(out)))
arctanh = elementwise(np.arctanh, slope_rule(lambda out, x: 1 / ((1 - x) * (1 + x))))
expm1 = elementwise(np.expm1, slope_rule(lambda out, x: exp(x)))
log1p = elementwise(np.log1p, slope_rule(lambda out, x: 1 / (1 + x)))
log2 = elementwise(np.log2, slope_rule(lambda out, x: 1 / _LN2 / x))
log10 = elementwise(np.log10, slope_rule(lambda out, x: 1 / math.log(10) / x))
cbrt = elementwise(np.cbrt, slope_rule(lambda out, x: 1 / 3 / (out * out)))
hypot: Op = elementwise(
    np.hypot,
    slope_rule(lambda out, x, y: _over(x, out)),
    slope_rule(lambda out, x, y: _over(y, out)),
)
fmod = elementwise(np.fmod, passes, slope_rule(lambda out, x, y: rint((out - x) / y)))
copysign = elementwise(
    np.copysign, lambda grad, out, x, y: chain_either(grad, sign(out) * sign(x)), is_flat
)
signbit = elementwise(np.signbit)


@_composite(np.square, slope_rule(lambda out, x: 2 * x))
def square(x: Value) -> Value:
    """x * x."""
    return multiply(x, x)


@_composite(None, slope_rule(lambda out, x: -(out * out)))
def reciprocal(x: Value) -> Value:
    """1 / x, a float also for integers."""
    return divide(1, x)


@_composite(None, slope_rule(lambda out, x: -0.5 * out / x))
def rsqrt(x: Value) -> Value:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


@_composite(np.exp2, slope_rule(lambda out, x: _LN2 * out))
def exp2(x: Value) -> Value:
    """2 ** x."""
    return power(2, x)


def _gap(x: Value, y: Value) -> Value:
    """x - y, and 0 between equal infinities."""
    return where(equal(x, y) & isinf(x), 0, x - y)


@_composite(
    np.logaddexp,
    slope_rule(lambda out, x, y: sigmoid(_gap(x, y))),
    slope_rule(lambda out, x, y: sigmoid(_gap(y, x))),
)
def logaddexp(x: Value, y: Value) -> Value:
    """log(exp(x) + exp(y)), without overflow."""
    peak = maximum(x, y)
    with np.errstate(invalid="ignore"):
        return peak + log1p(exp(_gap(minimum(x, y), peak)))


@_typed_as(np.logaddexp2)
def logaddexp2(x1: Value, x2: Value) -> Value:
    """log2(2 ** x1 + 2 ** x2), without overflow."""
    return logaddexp(x1 * _LN2, x2 * _LN2) / _LN2


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


# Near-minimax fits of arctanh(erf(x)) / x - 1 in x², up to where erf rounds to 1. They keep
# growing from there to the bounds in `erf`, at which any tanh gives exactly 1.
_ERF_SINGLE = (
    1.4181780232567215e-07, -5.667425203932809e-06, 8.762802801059708e-05,
    -0.0006197519744327252, -0.0001918785119228407, 0.1027690809619211, 0.12837927120912274,
)  # fmt: skip
_ERF_NUMERATOR = (
    -2.1461162566097956e-11, -3.813283737731638e-09, 1.3513092540082365e-07,
    5.713974170396572e-06, 0.00011276260649055219, 0.001216584433901896, 0.009471289655319268,
    0.043537579713159934, 0.1439443249137437, 0.1283791670955125,
)  # fmt: skip
_ERF_DENOMINATOR = (
    -1.0556266056467031e-09, -2.321291120841289e-08, 2.8176074240705796e-06,
    7.41336987415933e-05, 0.0012754734491244304, 0.011629115996867133, 0.08402595418984332,
    0.3207040717218694, 1.0,
)  # fmt: skip


@_composite(None, slope_rule(lambda out, x: 2 / math.sqrt(math.pi) * exp(-(x * x))))
def erf(x: Value) -> Value:
    """The error function, within 4 ulp. One formula covers all x, so nothing branches."""
    x = as_real(x, "erf")
    if x.dtype.itemsize < 4:
        return astype(erf(astype(x, np.float32)), x.dtype)
    if x.dtype.itemsize == 4:
        x = clipped(x, -5.0, 5.0)
        return tanh(_polynomial(x * x, _ERF_SINGLE) * x + x)
    x = clipped(x, -6.25, 6.25)
    squared = x * x
    ratio = _polynomial(squared, _ERF_NUMERATOR) / _polynomial(squared, _ERF_DENOMINATOR)
    return tanh(ratio * x + x)


def _sinc_slope(out: Value, x: Value) -> Value:
    near = absolute(x) < 0.03  # there the quotient cancels, and the series has converged
    angle, far = math.pi * where(near, x, 0), where(near, 1, x)
    series = angle * _polynomial(angle * angle, (1 / 45360, -1 / 840, 1 / 30, -1 / 3))
    return where(near, math.pi * series, (cos(math.pi * far) - out) / far)


@_composite(None, slope_rule(_sinc_slope))
def sinc(x: Value) -> Value:
    """sin(pi x) / (pi x), and 1 at 0."""
    angle = multiply(x, math.pi)
    return where(angle == 0, 1, sin(angle) / where(angle == 0, 1, angle))


@composite(
    lambda grad, out, x, low, high: masked(grad, out == x),
    lambda grad, out, x, low, high: masked(grad, less(x, low) & less(low, high)),
    lambda grad, out, x, low, high: masked(grad, (out != x) & (out == high)),
    family=Family.ELEMENTWISE,
    kernel=np.clip,
    name="clip",
)
def clipped(x: Value, low: Value, high: Value) -> Value:
    dtype = np.result_type(*[getattr(each, "dtype", each) for each in (x, low, high)])
    return minimum(maximum(astype(x, dtype, copy=False), low), high)


def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Value:
    """`a` held between the bounds that are given. On a bound, the gradient goes to `a`.

    >>> tk.clip(tk.array([-2.0, 0.5, 3.0]), 0, 1)
    Tensor([0. , 0.5, 1. ])
    """
    a = widened(as_array(a))
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype.kind == "f":
        return clipped(a, -math.inf if low is None else low, math.inf if high is None else high)
    if a.dtype.kind in "iu":  # a bound that the dtype cannot reach is no bound
        limits = np.iinfo(a.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is not None and high is not None:
        return clipped(a, low, high)
    return copy(a) if low is high else maximum(a, low) if high is None else minimum(a, high)


def round(a: ArrayLike, decimals: int = 0) -> Value:
    """`a` rounded to `decimals` places, halves to even."""
    a, scale = widened(as_array(a)), 10.0 ** math.fabs(decimals)
    if decimals < 0:
        return astype(rint(divide(a, scale)) * scale, a.dtype, copy=False)
    if a.dtype.kind not in "fc":
        return copy(a)
    return rint(a * scale) / scale if decimals else rint(a)


@_typed_as(np.fabs)
def fabs(x: ArrayLike) -> Value:
    """The absolute value, as a float."""
    return absolute(x)


def angle(z: ArrayLike, deg: bool = False) -> Value:
    """The angle of `z` from the positive real axis. At 0, its gradient is 0."""
    z = as_array(z)
    radians = arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return rad2deg(radians) if deg else radians


def float_power(x1: ArrayLike, x2: ArrayLike) -> Value:
    """x1 ** x2 in double precision."""
    return power(as_double(x1), x2)


def divmod(x1: ArrayLike, x2: ArrayLike) -> tuple[Value, Value]:
    """`(x1 // x2, x1 % x2)`."""
    return floor_divide(x1, x2), remainder(x1, x2)


@_typed_as(np.modf)
def modf(x: ArrayLike) -> tuple[Value, Value]:
    """The fractional and the whole part, both with the sign of `x`."""
    return where(isinf(x), 0, x) - where(isinf(x), 0, trunc(x)), trunc(x)


@_typed_as(np.deg2rad)
def deg2rad(x: ArrayLike) -> Value:
    """Degrees as radians."""
    return multiply(x, math.pi / 180)


@_typed_as(np.rad2deg)
def rad2deg(x: ArrayLike) -> Value:
    """Radians as degrees."""
    return multiply(x, 180 / math.pi)


@_typed_as(np.heaviside)
def heaviside(x1: ArrayLike, x2: ArrayLike) -> Value:
    """0 where x1 < 0, 1 where x1 > 0, and `x2` at 0."""
    step = maximum(sign(x1), 0)
    return where(equal(x1, 0), x2, step)


def fmax(x1: ArrayLike, x2: ArrayLike) -> Value:
    """`maximum`, in which a number wins over NaN."""
    return maximum(where(isnan(x1), x2, x1), where(isnan(x2), x1, x2))


def fmin(x1: ArrayLike, x2: ArrayLike) -> Value:
    """`minimum`, in which a number wins over NaN."""
    return minimum(where(isnan(x1), x2, x1), where(isnan(x2), x1, x2))


@_composite(np.isnan)
def isnan(x: Value) -> Value:
    """Whether x is NaN."""
    return not_equal(x, x)


@_composite(np.isinf)
def isinf(x: Value) -> Value:
    """Whether x is infinite."""
    return equal(absolute(x), math.inf)


@_composite(np.isfinite)
def isfinite(x: Value) -> Value:
    """Whether x is neither infinite nor NaN."""
    return greater(math.inf, absolute(x))


def isposinf(x: ArrayLike) -> Value:
    """Whether x is +inf."""
    return equal(as_real(x, "isposinf"), math.inf)


def isneginf(x: ArrayLike) -> Value:
    """Whether x is -inf."""
    return equal(as_real(x, "isneginf"), -math.inf)


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    """Whether |a - b| <= atol + rtol * |b|."""
    a, b = as_operand(a), as_float(b)
    with np.errstate(invalid="ignore"):
        close = ((absolute(a - b) <= atol + rtol * absolute(b)) & isfinite(b)) | equal(a, b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def nan_to_num(
    x: ArrayLike, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    """`x` with NaN and the infinities replaced, by default by 0 and the largest floats."""
    x = widened(as_array(x))
    if x.dtype.kind == "c":
        return from_parts(
            *[nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)]
        )
    if x.dtype.kind != "f":
        return copy(x)
    limits = np.finfo(x.dtype)
    result = where(x == math.inf, astype(limits.max if posinf is None else posinf, x.dtype), x)
    result = where(
        x == -math.inf, astype(limits.min if neginf is None else neginf, x.dtype), result
    )
    return where(isnan(x), astype(nan, x.dtype), result)


def logical_not(x: ArrayLike) -> Value:
    """Whether `x` is zero."""
    return ~astype(x, bool, copy=False)


def logical_and(x1: ArrayLike, x2: ArrayLike) -> Value:
    """Whether both are not zero."""
    return astype(x1, bool, copy=False) & astype(x2, bool, copy=False)


def logical_or(x1: ArrayLike, x2: ArrayLike) -> Value:
    """Whether either is not zero."""
    return astype(x1, bool, copy=False) | astype(x2, bool, copy=False)


def logical_xor(x1: ArrayLike, x2: ArrayLike) -> Value:
    """Whether exactly one is not zero."""
    return astype(x1, bool, copy=False) ^ astype(x2, bool, copy=False)


abs, mod, pow, true_divide, fix, around = absolute, remainder, power, divide, trunc, round
asin, acos, atan, atan2 = arcsin, arccos, arctan, arctan2
asinh, acosh, atanh = arcsinh, arccosh, arctanh
radians, degrees, expit = deg2rad, rad2deg, sigmoid

"""Transcendental functions as vector code, within 4 ulp and with IEEE's special values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tinygrad_ko.compiler.cpu.writer import Vector, element_type

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
_DOUBLE, _INT32 = np.dtype(np.float64), np.dtype(np.int32)


def _pieces(constant: Fraction, bits: int, count: int) -> list[float]:
    """`constant` as a sum whose leading terms are short, so that multiples of them are exact."""
    pieces = []
    for index in range(1, count):
        pieces.append(Fraction(round(constant * 2 ** (bits * index)), 2 ** (bits * index)))
        constant -= pieces[-1]
    return [*map(float, pieces), float(constant)]


def _is_single(x: Vector) -> bool:
    return x.dtype.itemsize == 4


def _bits(x: Vector) -> Vector:
    return x.converted("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.multiply_add(x, coefficient)
    return total


def _nearest_multiple(x: Vector, pieces: Sequence[float]) -> tuple[Vector, Vector]:
    """The integer `n` and the small `r` for which `x = n * sum(pieces) + r`."""
    # Adding 1.5 * 2 ** mantissa rounds to an integer and leaves it in the lowest bits.
    magic = x.like(1.5 * 2 ** np.finfo(x.dtype).nmant)
    shifted = x.multiply_add(1 / sum(pieces), magic)
    multiple = shifted - magic
    for piece in pieces:
        x = multiple.multiply_add(-piece, x)
    return _bits(shifted) - _bits(magic), x


def _power_of_two(exponent: Vector, like: Vector) -> Vector:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).converted("bitcast", like.dtype)


def _reduced_expm1(x: Vector) -> tuple[Vector, Vector]:
    """`n` and `p` for which `exp(x) = 2 ** n * (1 + p)`."""
    n, r = _nearest_multiple(x, _pieces(_LN2, 12 if _is_single(x) else 36, 2))
    series = [1 / math.factorial(k) for k in range(2, 8 if _is_single(x) else 14)]
    return n, (r * r).multiply_add(_polynomial(r, series), r)


def _clamped(x: Vector, low: float | None, high: float) -> Vector:
    """A NaN passes through."""
    x = (x.like(high) < x).select(high, x)
    return x if low is None else (x.like(low) > x).select(low, x)


def exp(x: Vector) -> Vector:
    low, high = (-104.0, 89.0) if _is_single(x) else (-746.0, 710.0)
    # Making a zero by underflow is slow on some processors, and masked attention makes many.
    vanishes = x < low
    n, p = _reduced_expm1(_clamped(vanishes.select(0, x), None, high))
    half = n >> 1  # two factors reach the subnormal numbers and infinity
    first = _power_of_two(half, x)
    return vanishes.select(0, p.multiply_add(first, first) * _power_of_two(n - half, x))


def softmax_weight(x: Vector) -> Vector:
    """exp(x) for x <= 0, in half the steps of `exp`. Only its absolute error is small."""
    if not _is_single(x):
        return exp(x)
    shifted = x.multiply_add(1 / float(_LN2), 1.5 * 2**23 + 127)  # the exponent, with its bias
    fraction = x.multiply_add(1 / float(_LN2), x.like(1.5 * 2**23 + 127) - shifted)
    series = [float(_LN2) ** k / math.factorial(k) for k in range(7)]
    scale = (_bits(shifted) << 23).converted("bitcast", x.dtype)
    return (x < -70).select(0, _polynomial(fraction, series) * scale)  # subnormals would be slow


def _small_expm1(x: Vector) -> Vector:
    n, p = _reduced_expm1(x)
    scale = _power_of_two(n, x)
    return p.multiply_add(scale, scale - 1)


def expm1(x: Vector) -> Vector:
    result = (x > 40).select(exp(x), _small_expm1(_clamped(x, -40, 40)))
    return x.equals(0).select(x, result)


def tanh(x: Vector) -> Vector:
    size = _clamped(x.intrinsic("fabs"), None, 20)
    grown = _small_expm1(size + size)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    info = np.finfo(x.dtype)
    subnormal = x < info.smallest_normal
    bits = _bits(subnormal.select(x * 2.0**info.nmant, x))
    # x = 2 ** n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> info.nmant
    f = (bits - (n << info.nmant)).converted("bitcast", x.dtype) - 1
    count = (n if _is_single(x) else n.converted("trunc", _INT32)).converted("sitofp", x.dtype)
    count = subnormal.select(count - info.nmant, count)
    # log(1 + f) = 2 atanh(s) = 2 s + s * tail, and 2 s = f - s f
    s = f / (f + 2)
    square = s * s
    tail = square * _polynomial(square, [2 / k for k in range(3, 11 if _is_single(x) else 23, 2)])
    high, low = _pieces(_LN2, 12 if _is_single(x) else 36, 2)
    result = count.multiply_add(high, s.multiply_add(tail - f, count * low) + f)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    corrected = log(rounded) + (x - (rounded - 1)) / rounded
    unchanged = rounded.equals(1) | x.equals(math.inf)
    return unchanged.select(x, rounded.equals(0).select(-math.inf, corrected))


def library(name: str, *operands: Vector) -> Vector:
    """The C library's function, one lane at a time."""
    x = operands[0]
    writer, element, function = x.writer, element_type(x.dtype), name + "f" * _is_single(x)
    calls = [writer.call(element, function, [v.lane(i) for v in operands]) for i in range(x.lanes)]
    return writer.from_lanes(
        [f"{element} {writer.value(call)}" for call in calls], x.dtype, x.lanes
    )


def sine(x: Vector, quarter_turns: int) -> Vector:
    """sin(x + quarter_turns * pi / 2)."""
    wide = x.converted("fpext", _DOUBLE) if _is_single(x) else x
    n, r = _nearest_multiple(wide, _pieces(_HALF_PI, 32, 2 if _is_single(x) else 4))
    if _is_single(x):
        n, r = n.converted("trunc", _INT32), r.converted("fptrunc", x.dtype)
    n, square, terms = n + quarter_turns, r * r, 5 if _is_single(x) else 9
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)]
    even = [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)]
    near_zero = r.multiply_add(square * _polynomial(square, odd), r)
    result = (n & 1).equals(0).select(near_zero, _polynomial(square, even))
    result = (n & 2).equals(0).select(result, -result)
    if not quarter_turns:
        result = x.equals(0).select(x, result)
    huge = x.intrinsic("fabs") > 2**20

    def exactly() -> Vector:
        return huge.select(library("cos" if quarter_turns else "sin", x), result)

    return x.writer.rarely(huge.any(), exactly, result)  # type: ignore[no-any-return]


def power(x: Vector, y: Vector) -> Vector:
    if not _is_single(x) or x.lanes == 1:
        return library("pow", x, y)
    # Double precision has the spare digits that exp(y log x) needs.
    wide = exp(y.converted("fpext", _DOUBLE) * log(x.intrinsic("fabs").converted("fpext", _DOUBLE)))
    size = (y.equals(0) | x.intrinsic("fabs").equals(1)).select(
        1, wide.converted("fptrunc", x.dtype)
    )
    whole, half = y.intrinsic("floor").equals(y), y * 0.5
    odd = whole & ~half.intrinsic("floor").equals(half)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return undefined.select(math.nan, odd.select(size.intrinsic("copysign", x), size))


def _angle(rise: Vector, run: Vector) -> Vector:
    """arctan(rise / run), for sizes that are not both zero or both infinite."""
    # Turning by 0, 1 or 2 eighths of a circle leaves a slope below tan(pi / 8).
    steep, shallow = rise * math.tan(math.pi / 8) > run, rise < run * math.tan(math.pi / 8)
    shallow |= rise.equals(0)
    above = steep.select(-run, shallow.select(rise, rise * 0.5 - run * 0.5))
    slope = above / steep.select(rise, shallow.select(run, rise * 0.5 + run * 0.5))
    square = slope * slope
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 10 if _is_single(rise) else 21)]
    small = slope.multiply_add(square * _polynomial(square, series), slope)
    eighths = steep.select(2, shallow.select(0, rise.like(1)))
    high, low = _pieces(_HALF_PI / 2, 20, 2)
    return eighths.multiply_add(high, eighths.multiply_add(low, small))


def arctan(x: Vector) -> Vector:
    return _angle(x.intrinsic("fabs"), x.like(1)).intrinsic("copysign", x)


def _other_side(x: Vector) -> Vector:
    return ((x + 1) * (-x + 1)).intrinsic("sqrt")


def arcsin(x: Vector) -> Vector:
    return _angle(x.intrinsic("fabs"), _other_side(x)).intrinsic("copysign", x)


def arccos(x: Vector) -> Vector:
    acute = _angle(_other_side(x), x.intrinsic("fabs"))
    return (x < 0).select(-acute + math.pi, acute)


def arctanh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    return (log1p((size + size) / (-size + 1)) * 0.5).intrinsic("copysign", x)


def _half_exp(size: Vector) -> Vector:
    """exp(size) / 2, which is finite a little further than exp."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def sinh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    grown = _small_expm1(_clamped(size, None, 40))
    moderate = (grown + grown / (grown + 1)) * 0.5
    return (size > 40).select(_half_exp(size), moderate).intrinsic("copysign", x)


def cosh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    half = (size > 40).select(_half_exp(size), exp(size) * 0.5)
    return half + x.like(0.25) / half

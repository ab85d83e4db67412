"""Functions of complex numbers, written from functions of their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tinygrad_ko import ops
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.types import Shape, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.complex_numbers import from_parts, imaginary_part, real_part
from tinygrad_ko.ops.contraction import contract
from tinygrad_ko.ops.elementwise import cast, cast_to_integer, chained, conjugated, where
from tinygrad_ko.ops.shapes import cut


class Pair(NamedTuple):
    """A complex array. If it is known to be real, `im` is None, and no work is spent on that."""

    re: Value
    im: Value = None

    def map(self, function: Callable[[Value], Value]) -> Pair:
        """For a linear `function`."""
        return Pair(function(self.re), None if self.im is None else function(self.im))

    def filled(self) -> tuple[Value, Value]:
        return self.re, ops.masked(self.re, False) if self.im is None else self.im


def _negative(z: Pair) -> Pair:
    return z.map(ops.negative)


def _add(a: Pair, b: Pair) -> Pair:
    return Pair(a.re + b.re, a.im if b.im is None else b.im if a.im is None else a.im + b.im)


def _subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.re - b.re, a.im if b.im is None else -b.im if a.im is None else a.im - b.im)


def _multiply(a: Pair, b: Pair, times: Callable[[Value, Value], Value] = ops.multiply) -> Pair:
    if a.im is None:
        return b.map(lambda part: times(a.re, part))
    if b.im is None:
        return a.map(lambda part: times(part, b.re))
    return Pair(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


def _divide(a: Pair, b: Pair) -> Pair:
    if b.im is None:
        return a.map(lambda part: part / b.re)
    size = ops.maximum(abs(b.re), abs(b.im))  # dividing by it first keeps the squares in range
    turned = Pair(_share(b.re, size), _share(-b.im, size))
    turned = turned._replace(re=where(size == 0, 1, turned.re))
    divisor = size * (turned.re * turned.re + turned.im * turned.im)
    return _multiply(a, turned).map(lambda part: part / divisor)


def _share(part: Value, size: Value) -> Value:
    """`part / size`, also where both are zero or both are infinite."""
    return where(abs(part) == size, ops.sign(part), part / size)


def _absolute(z: Pair) -> Value:
    x, y = map(abs, z.filled())
    large = ops.maximum(x, y)
    ratio = _share(ops.minimum(x, y), large)
    return where((x == math.inf) | (y == math.inf), math.inf, large * ops.sqrt(1 + ratio * ratio))


def _is_zero(z: Pair) -> Value:
    return ops.equal(z.re, 0) if z.im is None else (z.re == 0) & (z.im == 0)


def is_nonzero(z: Pair) -> Value:
    return ~_is_zero(z)


def _zero_where(condition: Value, z: Pair) -> Pair:
    return z.map(lambda part: where(condition, 0, part))


def _equal(a: Pair, b: Pair) -> Value:
    (a_re, a_im), (b_re, b_im) = a.filled(), b.filled()
    return (a_re == b_re) & (a_im == b_im)


def _sign(z: Pair) -> Pair:
    size = _absolute(z)
    return z.map(lambda part: _share(part, size))


def _exp(z: Pair) -> Pair:
    x, y = z.filled()
    size = ops.exp(x)
    return Pair(size * ops.cos(y), ops.chain(ops.sin(y), size))


def _expm1(z: Pair) -> Pair:
    x, y = z.filled()
    return Pair(ops.expm1(x) * ops.cos(y) - 2 * ops.sin(y / 2) ** 2, _exp(z).im)


def _log(z: Pair) -> Pair:
    x, y = z.filled()
    return Pair(ops.log(_absolute(z)), ops.arctan2(y, x))


def _log1p(z: Pair) -> Pair:
    x, y = z.filled()
    plain, is_small = _log(Pair(1 + x, y)), abs(x) + abs(y) < 0.5
    return plain._replace(re=where(is_small, ops.log1p(x * (2 + x) + y * y) / 2, plain.re))


def _sqrt(z: Pair) -> Pair:
    x, y = z.filled()
    large = ops.sqrt(abs(x) / 2 + _absolute(z) / 2)
    small = ops.chain(abs(y), 0.5 / large)
    return Pair(where(x < 0, small, large), ops.copysign(where(x < 0, large, small), y))


def _power(z: Pair, exponent: Pair) -> Pair:
    whole = exponent.re
    if exponent.im is None and not hasattr(whole, "shape") and whole in range(-16, 17):
        return _whole_power(z, int(whole))
    result = _exp(_multiply(exponent, _log(z)))
    at_zero = where(_is_zero(exponent), 1, where(ops.greater(exponent.re, 0), 0, math.nan))
    return Pair(where(_is_zero(z), at_zero, result.re), where(_is_zero(z), at_zero * 0, result.im))


def _whole_power(z: Pair, n: int) -> Pair:
    if n < 0:
        return _divide(Pair(1), _whole_power(z, -n))
    if n < 2:
        return z if n else Pair(1)
    half = _whole_power(_multiply(z, z), n // 2)
    return _multiply(half, z) if n % 2 else half


def _sinh(z: Pair) -> Pair:
    x, y = z.filled()
    return Pair(ops.sinh(x) * ops.cos(y), ops.chain(ops.sin(y), ops.cosh(x)))


def _cosh(z: Pair) -> Pair:
    x, y = z.filled()
    return Pair(ops.cosh(x) * ops.cos(y), ops.chain(ops.sin(y), ops.sinh(x)))


def _tanh(z: Pair) -> Pair:
    x, y = z.filled()
    slope, tangent, flat = ops.tanh(x), ops.tan(y), 1 / ops.cosh(x)
    divisor = 1 + (slope * tangent) ** 2
    return Pair(slope * (1 + tangent * tangent) / divisor, tangent * flat * flat / divisor)


def _roots(z: Pair) -> tuple[Pair, Pair]:
    """Of 1 - z and 1 + z. The inverse functions are Kahan's, which are right along their cuts."""
    x, y = z.filled()
    return _sqrt(Pair(1 - x, -y)), _sqrt(Pair(1 + x, y))


def _arcsin(z: Pair) -> Pair:
    a, b = _roots(z)
    return Pair(
        ops.arctan2(z.re, a.re * b.re - a.im * b.im), ops.arcsinh(a.re * b.im - a.im * b.re)
    )


def _arccos(z: Pair) -> Pair:
    a, b = _roots(z)
    return Pair(2 * ops.arctan2(a.re, b.re), ops.arcsinh(b.re * a.im - b.im * a.re))


def _arccosh(z: Pair) -> Pair:
    angle, stretch = _arccos(z)
    return Pair(abs(stretch), ops.copysign(angle, z.filled()[1]))


def _arctanh(z: Pair) -> Pair:
    return _subtract(_log1p(z), _log1p(_negative(Pair(*z.filled())))).map(lambda part: part / 2)


def _times_i(z: Pair) -> Pair:
    x, y = z.filled()
    return Pair(-y, x)


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """-i * function(i * z), which makes sin of sinh, and so on."""

    def turned(z: Pair) -> Pair:
        x, y = function(_times_i(z))
        return Pair(y, -x)

    return turned


def _sum(z: Pair, **params: Any) -> Pair:
    return z.map(lambda part: reductions.summed(part, **params))


def _cut(z: Pair, axis: int, start: int | None, stop: int | None) -> Pair:
    return z.map(lambda part: cut(part, axis, start, stop))


def _joined(a: Pair, b: Pair, axis: int) -> Pair:
    return Pair(*[ops.concatenate(both, axis) for both in zip(a.filled(), b.filled(), strict=True)])


def _prod(z: Pair, axis: Shape, keepdims: bool) -> Pair:
    if not z.re.size:
        return Pair(1)
    for each in axis:
        while half := z.re.shape[each] // 2:
            products = _multiply(_cut(z, each, 0, half), _cut(z, each, half, 2 * half))
            z = _joined(products, _cut(z, each, 2 * half, None), each)
    return z if keepdims else z.map(lambda part: ops.squeeze(part, axis))


def _cumprod(z: Pair, axis: int) -> Pair:
    for doubling in range(max(z.re.shape[axis] - 1, 0).bit_length()):
        reach = 2**doubling
        later = _multiply(_cut(z, axis, reach, None), _cut(z, axis, None, -reach))
        z = _joined(_cut(z, axis, 0, reach), later, axis)
    return z


#: Each takes a Pair for every operand, and gives a Pair or, for a real result, an array.
RULES: dict[Op, Callable[..., Any]] = {
    real_part: lambda z: z.re,
    imaginary_part: lambda z: z.filled()[1],
    from_parts: lambda real, imag: Pair(real.re, imag.re),
    conjugated: lambda z: Pair(z.re, None if z.im is None else -z.im),
    cast: lambda z, dtype: z,
    cast_to_integer: lambda z, dtype: is_nonzero(z),  # only booleans may come of complex numbers
    ops.positive: lambda z: z,
    ops.negative: _negative,
    ops.rint: lambda z: z.map(ops.rint),
    ops.add: _add,
    ops.subtract: _subtract,
    ops.multiply: _multiply,
    ops.divide: _divide,
    chained: lambda a, b: _zero_where(_is_zero(a), _multiply(a, b)),
    ops.chain_either: lambda a, b: _zero_where(_is_zero(a) | _is_zero(b), _multiply(a, b)),
    ops.equal: _equal,
    ops.not_equal: lambda a, b: ~_equal(a, b),
    ops.absolute: _absolute,
    ops.sign: _sign,
    ops.exp: _exp,
    ops.expm1: _expm1,
    ops.log: _log,
    ops.log1p: _log1p,
    ops.log2: lambda z: _log(z).map(lambda part: part / math.log(2)),
    ops.log10: lambda z: _log(z).map(lambda part: part / math.log(10)),
    ops.sqrt: _sqrt,
    ops.power: _power,
    ops.sinh: _sinh,
    ops.cosh: _cosh,
    ops.tanh: _tanh,
    ops.sin: _turned(_sinh),
    ops.cos: lambda z: _cosh(_times_i(z)),
    ops.tan: _turned(_tanh),
    ops.arcsin: _arcsin,
    ops.arccos: _arccos,
    ops.arctan: _turned(_arctanh),
    ops.arcsinh: _turned(_arcsin),
    ops.arccosh: _arccosh,
    ops.arctanh: _arctanh,
    reductions.summed: _sum,
    reductions.multiplied: _prod,
    reductions.running_product: _cumprod,
    contract: lambda a, b, **params: _multiply(a, b, lambda x, y: contract(x, y, **params)),
}

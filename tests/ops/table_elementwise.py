"""The rows of the elementwise functions."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

from tests.ops.rows import Row, array, booleans, calls, integers, one_of, together
from tinygrad_ko.testing.strategies import NONZERO, POSITIVE, REALS, UNIT, Domain, arrays, shapes

DIVISORS = Domain(avoid=(0.0,), margin=0.3)


def rows(names, *domains, **options):
    """A row for each name; a binary op also meets Python numbers, on either side."""
    arguments = together(*domains)
    if len(domains) == 2 and not any(map(callable, domains)):
        first, second = domains
        numbers = calls(array(domain=first), second.numbers().map(lambda y: round(y, 1) + 0.027))
        reflected = calls(first.numbers().map(lambda x: round(x, 1) + 0.027), array(domain=second))
        arguments = st.one_of(arguments, arguments.map(tuple), numbers, reflected)
    return [Row(name, arguments, **options) for name in names.split()]


def side_by_side(z):
    return np.stack([z.real, z.imag], -1)


ROWS = [
    *rows("negative positive exp exp2 expm1 sin cos sinh cosh tanh arctan arcsinh", REALS),
    *rows("square deg2rad rad2deg sinc copy isnan isinf isfinite signbit logical_not", REALS),
    *rows("absolute fabs sign floor ceil trunc rint nan_to_num modf", REALS, kinks=True),
    *rows("log log2 log10 log1p sqrt", POSITIVE),
    *rows("arcsin arccos arctanh tan", UNIT),
    *rows("arccosh", Domain(1.1, 4)),
    *rows("real imag conjugate", REALS),
    *rows("angle", NONZERO),
    *rows("complex", REALS, REALS, reference=lambda x, y: x + 1j * y, complex=False),
    *rows("polar", REALS, REALS, reference=lambda r, a: r * np.exp(1j * a), complex=False),
    Row("view_as_real", calls(array()), side_by_side, via=lambda f, x: f(x * (2 + 1j))),
    Row(
        "view_as_complex",
        calls(shapes(0, 2).flatmap(lambda shape: arrays((*shape, 2)))),
        lambda x: x[..., 0] + 1j * x[..., 1],
        via=lambda f, x: f(x * 1.0),
        complex=False,
    ),
    *rows("isposinf isneginf", REALS, complex=False),
    Row(
        "piecewise",
        calls(array(), one_of([np.sin, 2], [lambda x: x * x, np.exp, -1])),
        kinks=True,
        via=lambda piecewise, x, pieces: piecewise(x, [x.real < 1, x.real < -1], pieces),
    ),
    *rows("cbrt", NONZERO),
    *rows("reciprocal", NONZERO, integers=False),
    *rows("rsqrt", POSITIVE, reference=lambda x: 1 / np.sqrt(x)),
    *rows("relu", REALS, reference=lambda x: np.maximum(x, 0), kinks=True),
    *rows("sigmoid", REALS, reference=lambda x: 1 / (1 + np.exp(-x))),
    *rows("erf", REALS, reference=special.erf, complex=False),
    *rows("add subtract multiply logaddexp logaddexp2", REALS, REALS),
    *rows("chain chain_either", REALS, REALS, reference=np.multiply),
    *rows("masked", REALS, booleans, reference=lambda x, keep: np.where(keep, x, 0)),
    *rows("divide", REALS, DIVISORS),
    *rows("floor_divide remainder fmod divmod", REALS, DIVISORS, kinks=True),
    *rows("power float_power", Domain(0.3, 3), REALS, integers=False),
    Row("power", calls(array(), one_of(0, 1, 2, 3, 2.0))),
    Row("power", together(DIVISORS, lambda shape: integers(shape, -2, 3)), integers=False),
    *rows("hypot", NONZERO, REALS),
    *rows("arctan2", NONZERO, REALS),
    *rows("maximum minimum fmax fmin copysign heaviside", REALS, REALS, kinks=True),
    *rows("equal not_equal less less_equal greater greater_equal isclose", REALS, REALS),
    *rows("logical_and logical_or logical_xor", REALS, booleans),
    *rows("bitwise_and bitwise_or bitwise_xor left_shift right_shift", integers, integers),
    *rows("invert", integers),
    *rows("where", booleans, REALS, REALS),
    *rows("clip", REALS, REALS, REALS, kinks=True),
    Row("clip", calls(array(), one_of(None, -1, 0.5), one_of(None, 1, 2.5)), kinks=True),
    Row("round", calls(array(), st.integers(-1, 1)), kinks=True),
    Row("astype", calls(array(), one_of(np.float64, np.int32)), kinks=True, complex=False),
    Row("astype", calls(array(), one_of(np.complex128, bool)), kinks=True),
    Row(
        "masked_fill",
        calls(array(), lambda x: booleans(x.shape[1:]), st.just(-2.0) | arrays(())),
        lambda x, mask, value: np.where(mask, value, x).astype(x.dtype),
    ),
    Row(
        "select",
        together(booleans, booleans, REALS, REALS),
        via=lambda select, first, second, x, y: select([first, second], [x, y], 1),
    ),
    Row(
        "require",
        calls(array()),
        lambda x, holds, message: x.copy(),
        via=lambda require, x: require(x, x != 99, "{} is refused"),
    ),
]

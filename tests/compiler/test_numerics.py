"""Generated arithmetic against NumPy's and against higher precision."""

import numpy as np
import pytest

import tinygrad_ko as tk

FLOATS = [np.float32, np.float64]
FUNCTIONS = ["exp", "log", "tanh", "expm1", "log1p", "sin", "cos", "tan", "sinh", "cosh"]
FUNCTIONS += ["arcsin", "arccos", "arctan", "arctanh"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5, np.inf, -np.inf, np.nan, 1e30, -1e30, 1e-40]


def across_the_range(dtype):
    rng = np.random.default_rng(0)
    every_magnitude = np.frombuffer(rng.bytes(400_000), dtype)
    scales = (0.01, 1, 5, 110, 760, 1e6)
    near = [np.arange(1, 5000) * np.pi / 2, 1 + rng.normal(0, 1e-3, 5000)]
    values = [every_magnitude, *(rng.uniform(-s, s, 30_000) for s in scales), *near]
    with np.errstate(all="ignore"):
        return np.concatenate(values).astype(dtype)


def assert_within_ulps(got, exact, ulps):
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        ordinary = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
        errors = np.abs(got - exact) / np.spacing(
            np.minimum(np.abs(rounded), np.finfo(got.dtype).max / 2)
        )
    assert errors[ordinary].max() <= ulps


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_4_ulp(name, dtype):
    x = across_the_range(dtype)
    with np.errstate(all="ignore"):
        assert_within_ulps(
            tk.jit(getattr(tk, name))(x), getattr(np, name)(x.astype(np.longdouble)), 4
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_erf_is_within_4_ulp(dtype):
    special = pytest.importorskip("scipy.special")
    x = across_the_range(dtype)
    with np.errstate(all="ignore"):
        assert_within_ulps(tk.jit(tk.erf)(x), special.erf(x.astype(np.float64)), 4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2**16,), (2**16 + 5,), (700, 67)])
def test_a_long_loop_gives_the_bits_of_a_short_one(shape, dtype):
    x = np.random.default_rng(0).normal(0, 3, shape).astype(dtype)

    def formula(x):
        return tk.where(x > 1, tk.erf(x), tk.exp(x - x[..., -1:]))

    np.testing.assert_array_equal(tk.jit(formula)(x)[-70:], tk.jit(formula)(x[-70:]))


def test_power_is_within_4_ulp():
    x = np.abs(across_the_range(np.float32))
    y = np.random.default_rng(1).normal(0, 3, x.size).astype(np.float32)
    with np.errstate(all="ignore"):
        assert_within_ulps(tk.jit(tk.power)(x, y), x.astype(np.float64) ** y, 4)


UNARY = [*FUNCTIONS, "sqrt", "sign", "absolute", "negative", "floor", "ceil", "rint", "trunc"]
BINARY = ["power", "divide", "remainder", "floor_divide", "maximum", "minimum", "copysign"]
BINARY += ["less", "not_equal"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_special_values_are_numpys(name, dtype):
    operands = np.meshgrid(*[np.array(SPECIAL, dtype)] * (1 if name in UNARY else 2))
    with np.errstate(all="ignore"):
        got, expected = tk.jit(getattr(tk, name))(*operands), getattr(np, name)(*operands)
    np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)
    if name not in ("maximum", "minimum"):  # NumPy leaves open which zero these give
        numbers = expected == expected
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64, np.int64])
def test_integer_arithmetic_is_numpys(dtype):
    names = [
        "add",
        "multiply",
        "floor_divide",
        "remainder",
        "left_shift",
        "right_shift",
        "maximum",
        "less",
    ]
    info = np.iinfo(dtype)
    values = np.concatenate(
        [np.array([0, 1, -1, 7, -7, 70]).astype(dtype), np.array([info.min, info.max], dtype)]
    )
    a, b = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        results = tk.jit(lambda a, b: [getattr(tk, name)(a, b) for name in names])(a, b)
        for name, got in zip(names, results, strict=True):
            np.testing.assert_array_equal(got, getattr(np, name)(a, b), name, strict=True)


@pytest.mark.parametrize("reduce", ["max", "min", "argmax", "sum"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_keep_nan(reduce, axis):
    x = np.random.default_rng(0).standard_normal((37, 37))
    x[np.arange(0, 37, 2), np.arange(0, 37, 2)] = np.nan
    got = tk.jit(lambda x: getattr(tk, reduce)(x, axis))(x)
    np.testing.assert_allclose(got, getattr(np, reduce)(x, axis))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(3_000_017,), (400_009, 3), (3, 400_009)])
def test_long_sums_are_as_accurate_as_numpys(shape, dtype):
    axis, ours, numpys = int(np.argmax(shape)), [], []
    total = tk.jit(lambda x: x.sum(axis))
    for x in (np.full(shape, 0.1, dtype), np.random.default_rng(0).random(shape, dtype)):
        exact = np.ascontiguousarray(np.moveaxis(x, axis, -1), np.longdouble).sum(-1)
        ours.append(np.abs(total(x) / exact - 1).max())
        numpys.append(np.abs(x.sum(axis) / exact - 1).max())
    assert max(ours) <= max(*numpys, 4 * np.finfo(dtype).eps)

"""The quicker routes, which only large arrays take, give NumPy's results."""

import itertools

import numpy as np
import pytest
from scipy import special

import tinygrad_ko as tk
from tests.ops.properties import assert_same

SHAPE = (3, 300, 1, 7)
AXES = [axes for count in range(5) for axes in itertools.combinations(range(4), count)]


def layouts(dtype):
    """The same values in C order, Fortran order, channels last, and strided."""
    x = np.random.default_rng(0).uniform(0.99, 1.01, SHAPE) * (2 if dtype == np.int8 else 1)
    x = x.astype(dtype)
    last = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    return x, np.asfortranarray(x), last, x.repeat(2, -1)[..., ::2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool])
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
def test_reductions(name, dtype):
    for x, axis, keepdims in itertools.product(layouts(dtype), AXES, (False, True)):
        ours, theirs = (getattr(xp, name)(x, axis, keepdims=keepdims) for xp in (tk, np))
        assert_same([ours], [theirs])


def test_a_long_sum_is_pairwise_along_either_axis():
    x = np.full((2**20, 1), 0.1, np.float32)
    assert tk.sum(x, 0) == pytest.approx(2**20 * 0.1, rel=1e-6)
    assert tk.sum(x.T, 1) == pytest.approx(2**20 * 0.1, rel=1e-6)


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_accumulations(name):
    for x, axis in itertools.product(layouts(np.float32) + layouts(np.int8), range(4)):
        assert_same([getattr(tk, name)(x, axis)], [getattr(np, name)(x, axis)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_where_keeps_every_bit(dtype):
    rng = np.random.default_rng(0)
    choices = [1, -2] if dtype == np.int16 else [1.5, -0.0, np.nan, -np.inf]
    x, mask = rng.choice(choices, (80, 70)).astype(dtype), rng.random((80, 70)) < 0.5
    for pair in [(x, x[::-1]), (x.T.copy().T, 0), (2.5, x[0]), (x, np.float64(3)), (1.0, 2.0)]:
        ours, theirs = tk.where(mask, *pair), np.where(mask, *pair)
        assert (ours.dtype, ours.tobytes()) == (theirs.dtype, theirs.tobytes())


@pytest.mark.parametrize("width", [(), (3,), (2, 300)])
@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.int64])
def test_gather_and_scatter_add(width, dtype):
    rng = np.random.default_rng(0)
    low = 0 if dtype == np.uint64 else -5
    indices = rng.integers(low, 5, (30, 1)).astype(dtype), rng.integers(low, 99, 20).astype(dtype)
    values, expected = rng.random((30, 20, *width)), np.zeros((5, 200, *width))
    np.add.at(expected, indices, values)
    assert_same([tk.scatter_add(values, *indices, shape=expected.shape)], [expected])
    assert_same([tk.gather(expected, indices[0])], [expected[indices[0]]])
    with pytest.raises(IndexError, match="out of bounds"):
        tk.scatter_add(values, *indices, shape=(4, 200, *width))


@pytest.mark.parametrize("shape", [(2000,), (40, 50)])
def test_argsort_is_stable(shape):
    x = np.random.default_rng(0).random(shape)
    assert_same([tk.argsort(x, 0)], [np.argsort(x, 0)])
    x.flat[:200:3], x.flat[300:400:7] = 0.5, np.nan
    for axis in range(x.ndim):
        assert_same([tk.argsort(x, axis)], [np.argsort(x, axis, stable=True)])


def test_relu_and_erf():
    x = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    x[0, :3] = np.nan, np.inf, -np.inf
    for view in (x, x.T, x[:, ::2]):
        assert_same([tk.relu(view), tk.erf(view)], [np.maximum(view, 0), special.erf(view)])


@pytest.mark.parametrize("offset", [0, 50, 1000, -20, -1000])
def test_softmax_with_and_without_its_shift(offset):
    x = np.random.default_rng(0).standard_normal((100, 40), np.float32)
    x[3] += offset
    np.testing.assert_allclose(tk.softmax(x), special.softmax(x, -1), rtol=2e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit], ids=["eager", "jit"])
def test_erf_is_within_four_ulp_and_saturates(dtype, wrap):
    mpmath = pytest.importorskip("mpmath")
    x = np.concatenate([np.linspace(-7, 7, 1001), np.geomspace(1e-30, 1, 500)]).astype(dtype)
    with mpmath.workdps(30):
        exact = [mpmath.erf(value) for value in x.tolist()]
        errors = [float(abs(y - e)) for y, e in zip(wrap(tk.erf)(x).tolist(), exact, strict=True)]
    assert (errors / np.spacing(np.abs(np.array(exact, dtype)))).max() <= 4
    assert wrap(tk.erf)(np.array([-7071, 7, np.inf], dtype)).tolist() == [-1, 1, 1]

"""Kinks, zeros, infinities and bad input: where other engines are silently wrong."""

import pickle
import warnings

import numpy as np
import pytest

import tinygrad_ko as tk
from tests.ops import table_elementwise
from tests.ops.properties import assert_same, values

INF, NAN = np.inf, np.nan
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, tk.jit], ids=["eager", "jit"])
linalg = tk.linalg

#: A function, a point, and the gradient of the sum of its result there.
GRADIENTS = {
    "unchosen branch": (lambda x: tk.where(x >= 0, x, tk.sqrt(-x)), 4, 1),
    "unchosen element": (lambda x: tk.log(x)[1], [0, 2], [0, 0.5]),
    "unchosen by an array": (lambda x: (1 / x)[[1]], [0, 2], [0, -0.25]),
    "unchosen by max": (lambda x: tk.log(x).max(), [0, 2], [0, 0.5]),
    "unchosen by maximum": (lambda x: tk.maximum(tk.log(x), -9), [0, 2], [0, 0.5]),
    "unchosen by clip": (lambda x: tk.log(x).clip(-9, 9), [0, 2], [0, 0.5]),
    "unchosen row": (lambda x: (x @ x.T)[1, 1], [[INF], [2]], [[0], [4]]),
    "overwritten": (lambda x: tk.with_item(tk.sqrt(x), 0, 1.0), [0, 4], [0, 0.25]),
    "root of relu": (lambda x: x.relu().sqrt(), [-1, 0, 4], [0, 0, 0.25]),
    "squared norm": (lambda x: linalg.norm(x) ** 2, [0, 0], [0, 0]),
    "norm": (lambda x: linalg.norm(x, axis=1), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "other norms": (lambda x: sum(linalg.norm(x, p) for p in (0.5, 1, 3, INF)), [0, 0], [0, 0]),
    "hypot": (lambda x: tk.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "arctan2": (lambda x: tk.arctan2(x[0], x[1]), [0, 0], [0, 0]),
    "std": (tk.std, [3, 3, 3], [0, 0, 0]),
    "std of tenths": (tk.std, [0.1, 0.1, 0.1], [0, 0, 0]),
    "prod": (tk.prod, [5, 0, 3], [0, 15, 0]),
    "prod of two zeros": (tk.prod, [[0, 0], [3, 2]], [[0, 0], [0, 0]]),
    "cumprod": (tk.cumprod, [5, 0, 3, 0], [1, 20, 0, 0]),
    "singular det": (linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "unused singular slogdet": (
        lambda x: linalg.slogdet(x)[1][1],
        [[[0]], [[2]]],
        [[[0]], [[0.5]]],
    ),
    "repeated eigenvalues": (lambda x: linalg.eigvalsh(x) ** 2, np.eye(2), 2 * np.eye(2)),
    "repeated singular values": (lambda x: linalg.norm(x, "nuc"), np.eye(2, 3), np.eye(2, 3)),
    "powers of zero": (lambda x: x ** np.array([0.0, 1.0, 2.0]), 0, 1),
    "each power of zero": (lambda x: x**0 + x**1 + x**2, 0, 1),
    "zero to a power": (lambda b: 0**b, 3, 0),
    "polynomial at zero": (lambda x: tk.polyval([3, 2, 1], x), 0, 2),
    "sinc": (tk.sinc, 0, 0),
    "repeated index": (lambda x: x[[1, 1, 1, 0]], [5, 6], [1, 3]),
    "one index throughout": (lambda x: x[[0, 0, 0]], [5, 6], [3, 0]),
    "repeated write": (lambda x: tk.with_item(np.zeros(2), [1, 1], x), [5, 6], [0, 1]),
    "ties in max": (tk.max, [2, 1, 2], [0.5, 0, 0.5]),
    "ties in min": (lambda x: x.min(axis=-1), [[1, 1], [2, 3]], [[0.5, 0.5], [1, 0]]),
    "ties in maximum": (lambda x: tk.maximum(x[0], x[1]), [2, 2], [0.5, 0.5]),
    "ties in minimum": (lambda x: tk.minimum(x, 2), [1, 2, 3], [1, 0.5, 0]),
    "ties in fmax": (lambda x: tk.fmax(x, [2, NAN]), [2, 2], [0.5, 1]),
    "ties in sort": (lambda x: tk.sort(x) * [1, 2, 3], [2, 2, 1], [2, 3, 1]),
    "relu and abs": (lambda x: x.relu() + abs(x), 0, 0),
    "clip on a bound": (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "steps": (lambda x: tk.sign(x) + tk.floor(x) + tk.round(x), [0, 0.5], [0, 0]),
}
#: The same, with the value as well. These must not even warn.
EXTREMES = {
    "sigmoid": (tk.sigmoid, [-800, 800, -INF, INF], [0, 1, 0, 1], [0] * 4),
    "tanh": (tk.tanh, [1000, -INF], [1, -1], [0, 0]),
    "erf": (tk.erf, [1e30, -INF], [1, -1], [0, 0]),
    "softmax": (tk.softmax, [1000, 0], [1, 0], [0, 0]),
    "masked softmax": (tk.softmax, [[0, -INF], [-INF, -INF]], [[1, 0], [0, 0]], [[0, 0], [0, 0]]),
    "log_softmax": (lambda x: tk.log_softmax(x)[1], [1000, 0, -INF], -1000, [-1, 1, 0]),
    "logsumexp": (tk.logsumexp, [1000, 0, -INF], 1000, [1, 0, 0]),
    "empty logsumexp": (tk.logsumexp, [-INF, -INF], -INF, [0, 0]),
    "logaddexp": (lambda x: tk.logaddexp(x, 0), [1000, -1000, -INF], [1000, 0, 0], [1, 0, 0]),
    "logaddexp of nothing": (lambda x: tk.logaddexp(x, x), -INF, -INF, 1),
    "hypot": (lambda x: tk.hypot(x, 1), 1e30, 1e30, 1),
    "median": (tk.median, [-INF, 2, INF], 2, [0, 1, 0]),
    "var far from zero": (tk.var, [2**23 + 1, 2**23 + 3], 1, [-1, 1]),
}


@eager_and_compiled
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name",  # a NaN in a matrix gradient is left to eager mode
    [pytest.param(n, marks=[pytest.mark.falls_back] * (n == "unchosen row")) for n in GRADIENTS],
)
def test_gradients_at_hard_points(name, wrap):
    function, point, expected = GRADIENTS[name]
    gradient = wrap(tk.grad(lambda x: function(x).sum()))(np.array(point, np.float32))
    assert_same([gradient], [np.array(expected, np.float32)])


@eager_and_compiled
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_inputs(name, dtype, wrap):
    function, *arrays = EXTREMES[name]
    point, *expected = (np.array(x, dtype) for x in arrays)
    both = wrap(lambda x: (function(x), tk.grad(lambda x: function(x).sum())(x)))
    assert_same(both(tk.Tensor(point)), expected)


@pytest.mark.parametrize(
    ("function", "point", "expected"),
    [
        (tk.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        (lambda x: tk.cumprod(x).sum(), [0, 0, 3], [[0, 4, 0], [4, 0, 0], [0, 0, 0]]),
        (lambda x: linalg.det(x.reshape(2, 2)), [0] * 4, np.diag([1, -1, -1, 1])[::-1]),
        (lambda x: (x ** np.arange(4.0)).sum(), [0], [[2]]),
        (lambda x: (tk.sin(x) ** 2).sum(), [0], [[2]]),  # the incoming gradient is zero here
        (lambda x: ((linalg.inv(x[None]) - 0.5) ** 2).sum(), [2], [[0.125]]),
        (lambda x: tk.sinc(x).sum(), [0], [[-(np.pi**2) / 3]]),
    ],
)
@eager_and_compiled
def test_second_derivatives_at_zeros(function, point, expected, wrap):
    assert_same([wrap(tk.hessian(function))(np.array(point, float))], [np.array(expected, float)])


def test_eigenvectors_that_are_not_unique_give_no_finite_gradient():
    gradient = tk.grad(lambda a: linalg.eigh(a).eigenvectors[0, 1])(np.eye(2))
    assert not np.isfinite(gradient).all()


SPECIAL = np.array([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-30, -1e30, 100, -100])
BY_NAME = {row.name: row for row in reversed(table_elementwise.ROWS)}
UFUNCS = [name for name, row in BY_NAME.items() if isinstance(row.reference, np.ufunc)]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", UFUNCS)
def test_special_values_are_numpys(name, compiled):
    row = BY_NAME[name]
    if not any(signature.startswith("d") for signature in row.reference.types):
        arrays = [np.array([0, 1, 5, 63, 64, 2**62])] * 2
    else:
        arrays = [SPECIAL, SPECIAL]
    arrays = [arrays[0][:, None], arrays[1]][: row.reference.nin]
    with warnings.catch_warnings(action="ignore"):
        ours = (tk.jit(row.function) if compiled else row.function)(*map(tk.Tensor, arrays))
        theirs = row.reference(*arrays)
    for got, expected in zip(*(tk.trees.flatten(y)[0] for y in (ours, theirs)), strict=True):
        if name.startswith("chain"):  # its purpose is to differ where a zero meets no number
            expected = np.where(np.isnan(expected) & (values(got) == 0), 0, expected)
        np.testing.assert_allclose(values(got), expected, rtol=1e-14)


@eager_and_compiled
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "median", "sort", "sum"])
def test_reductions_treat_nan_as_numpy_does(name, wrap):
    x = np.array([[1, NAN, 3, NAN], [4, 2, INF, 1]])
    assert_same([wrap(lambda x: getattr(tk, name)(x, 1))(tk.Tensor(x))], [getattr(np, name)(x, 1)])


@eager_and_compiled
def test_narrow_types_do_not_overflow_on_the_way(wrap):
    halves, bytes_ = np.full(3000, 300, np.float16), np.full(3000, 200, np.uint8)
    for x in (halves, bytes_, np.full(4, 2**62)):
        got = wrap(lambda x: (x.mean(), x.var(), tk.median(x)))(tk.Tensor(x))
        assert [y.item() for y in got] == [x[0], 0, x[0]]


@eager_and_compiled
@pytest.mark.parametrize("wrong", [3, -4])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x[None][:, i],
        tk.take,
        lambda x, i: tk.take_along_axis(x, i, 0),
        lambda x, i: tk.with_item(x, i, 1.0),
        lambda x, i: (np.add.at(x, i, 1.0), x),
    ],
)
def test_an_index_out_of_range_is_an_error(use, wrong, wrap):
    function, x = wrap(use), tk.zeros(3)
    function(x, tk.array([0, 2]))
    with pytest.raises(IndexError, match="out of"):
        function(x, tk.array([0, wrong]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tk.arange(3, requires_grad=True), "integers have no derivative"),
        (lambda x: tk.zeros(3, int, requires_grad=True), "integers have no derivative"),
        (lambda x: tk.with_item(tk.arange(3), 0, x[0, 0]), "lose the gradient"),
        (lambda x: (x * 1j).astype(float), "imaginary parts"),
        (lambda x: tk.with_item(x, 0, np.array(1j)), "imaginary parts"),
        (lambda x: tk.Tensor([1j], dtype=float), "imaginary parts"),
        (lambda x: x[0.5], "integers or booleans"),
        (lambda x: x[0, 0, [0]], "Too many indices"),
        (lambda x: x[[True]], "does not match"),
        (lambda x: x + tk.ones(2), r"add of \(2, 3\) and \(2,\)"),
        (lambda x: x @ x, r"matmul of \(2, 3\) and \(2, 3\)"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: tk.transpose(x[None], (1, 2)), "swapaxes"),
        (lambda x: x.transpose(-2, -1), "swapaxes"),
        (lambda x: tk.max(x, tk.tensor(0)), "tk.maximum"),
        (lambda x: x.to("cuda:0"), "'cpu', not on 'cuda:0'"),
        (lambda x: tk.rand(2, device="mps"), "'cpu', not on 'mps'"),
        (lambda x: tk.stack([x, x.T]), r"\(2, 3\), \(3, 2\)"),
        (lambda x: tk.split(x, 2, 1), "equal parts"),
        (lambda x: tk.pad(x, -1), "not negative"),
        (lambda x: tk.pad(x, 1, "mirror"), "reflect"),
        (lambda x: tk.einsum("ij,jk", x, x), "`j` stands for axes of lengths 3 and 2"),
        (lambda x: tk.einsum("ijk", x), "one label for each axis"),
        (lambda x: tk.einsum("ij->k", x), "come from operands"),
        (lambda x: tk.average(x, weights=[1, 2]), "fit neither"),
        (lambda x: tk.gather(x, 1, [[0]]), r"x.gather\(dim, index\)"),
        (lambda x: linalg.inv(x), "square"),
        (lambda x: linalg.inv(x[:, :2]), "Singular"),
        (lambda x: linalg.cholesky(-x[:, :2]), "positive definite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(tk.ones((2, 3), requires_grad=True))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_narrow_divisor_costs_the_gradient_no_precision(dtype):
    assert tk.grad(lambda x: x / np.array(3, dtype))(1.0) == 1 / 3


def test_a_float16_gradient_adds_up_over_many_rows():
    bias = tk.ones(2, np.float16, requires_grad=True)
    (tk.zeros((3000, 2), np.float16) + bias).sum().backward()
    assert bias.grad.tolist() == [3000, 3000]


def test_hidden_elements_of_a_masked_array_are_not_used():
    hiding = np.ma.array([1.0, 5.0], mask=[False, True])
    for use in (tk.Tensor, tk.ones(2).__mul__, tk.grad(np.sum)):
        with pytest.raises(TypeError, match="no mask"):
            use(hiding)
    assert tk.Tensor(np.ma.array([1.0, 5.0])).tolist() == [1, 5]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("values", [np.linalg.eigvalsh, np.linalg.svdvals])
def test_values_that_repeat_up_to_rounding_give_no_finite_noise(values, seed):
    turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3))).Q
    a = turn @ np.diag([1.0, 1.0, 3.0]) @ turn.T
    assert not np.isfinite(tk.hessian(lambda a: (values(a) ** 2).sum())(a)).all()
    assert np.isfinite(tk.grad(lambda a: (values(a) ** 2).sum())(a)).all()
    assert np.isfinite(tk.grad(lambda a: np.linalg.eigh(a).eigenvectors[0, -1] ** 2)(a)).all()


@pytest.mark.parametrize("name", ["nanmax", "nanmin", "nanvar", "nanstd"])
def test_nan_is_left_out_of_the_value_and_the_gradient(name):
    x, kept = np.array([1.0, np.nan, 4.0, 2.0]), [0, 2, 3]
    value, grad = tk.value_and_grad(getattr(np, name))(x)
    expected, expected_grad = tk.value_and_grad(getattr(np, name[3:]))(x[kept])
    assert np.allclose([value, *grad[kept], grad[1]], [expected, *expected_grad, 0])
    with np.errstate(invalid="ignore"):
        assert np.isnan(getattr(tk, name)(np.full(2, np.nan)))


@pytest.mark.parametrize("xp", [[1.0], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0], [0.0, 1.0, 1.0, 2.0]])
def test_interp_at_points_that_repeat(xp):
    x, fp = np.array([-np.inf, -1, 0, 0.5, 1, 2, 3, np.inf]), np.arange(len(xp)) ** 2 + 1
    assert tk.interp(x, xp, fp).tolist() == np.interp(x, xp, fp).tolist()


def test_unpickled_float16_is_summed_in_single_precision_too():
    x = pickle.loads(pickle.dumps(tk.full(3000, 100, np.float16)))
    assert tk.nanmean(x).item() == 100


def test_evenly_spaced_integers_are_numpys():
    assert tk.geomspace(1, 1000, 4, dtype=int).tolist() == [1, 10, 100, 1000]
    assert tk.geomspace(-1000, -1, 4, dtype=int).tolist() == [-1000, -100, -10, -1]
    assert tk.linspace(tk.Tensor(-3.0), 0, 5, dtype=int).tolist() == [-3, -3, -2, -1, 0]


def test_polysub_does_not_wrap_unsigned_coefficients():
    assert tk.polysub(tk.Tensor([5.0]), np.uint8([3])).tolist() == [2.0]


def test_gradient_of_an_array_without_axes_that_is_used_read_and_overwritten():
    w = tk.Tensor(2.0, requires_grad=True)
    y = w * 1
    used, read = y * 3, y[...] * 5
    y[...] = w * 7
    (used + read + y).backward()
    assert w.grad.item() == 15

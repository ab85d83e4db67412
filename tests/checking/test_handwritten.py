import numpy as np
import pytest

import tinygrad_ko as tk
from benchmarks.gradcheck_layers import BatchNorm

RNG = np.random.default_rng(0)
X, W, B, DOUT = (RNG.normal(size=shape) for shape in [(3, 4), (4, 4), 4, (3, 4)])


def affine(x, w, b):
    return x @ w + b, "a cache"


def test_a_layer_with_an_upstream_gradient():
    dx, dw, db = DOUT @ W.T, X.T @ DOUT, DOUT.sum(0)

    def check(*gradient):
        return tk.gradcheck(affine, X, W, B, gradient=gradient, upstream=DOUT)

    assert check(dx, dw, db) and check(None, dw, None)
    assert check(dx, dw.T, db).pattern == check(dx.T, dw, db).pattern == "transposed"
    report = check(dx, dw, db / 3)
    assert "gradient of b is wrong" in str(report) and "mean in place of a sum" in report.pattern
    assert report.op is None and "right      x, w" in str(report)


@pytest.mark.parametrize(("scale", "mistake"), [(1, "a forgotten"), (4, "an extra")])
def test_a_factor_of_two_is_not_taken_for_a_mean(scale, mistake):
    report = tk.gradcheck(lambda x: np.sum(x**2), X, gradient=scale * X)
    assert report.pattern.endswith(f"as with {mistake} factor of 2")


class BookNet:
    def __init__(self, dtype):
        rng = np.random.default_rng(1)
        shapes = {"W1": (784, 50), "b1": 50, "W2": (50, 10), "b2": 10}
        self.params = {k: (0.01 * rng.normal(size=s)).astype(dtype) for k, s in shapes.items()}
        self.x, self.t = rng.random((3, 784)).astype(dtype), np.eye(10, dtype=dtype)[:3]

    def loss(self):
        p = self.params
        self.z = 1 / (1 + np.exp(-(self.x @ p["W1"] + p["b1"])))
        scores = np.exp(self.z @ p["W2"] + p["b2"])
        self.y = scores / scores.sum(1, keepdims=True)
        return -np.sum(self.t * np.log(self.y + 1e-7)) / 3

    def gradient(self):
        self.loss()
        dy = (self.y - self.t) / 3
        da = dy @ self.params["W2"].T * self.z * (1 - self.z)
        return {"b2": dy.sum(0), "W2": self.z.T @ dy, "b1": da.sum(0), "W1": self.x.T @ da}


def test_the_books_network_whose_loss_ignores_its_argument():
    net = BookNet(np.float64)
    grads, before = net.gradient(), net.params["W1"].copy()
    assert tk.gradcheck(lambda params: net.loss(), net.params, gradient=grads)
    grads["W1"][5, 6] *= 1.01
    report = tk.gradcheck(lambda params: net.loss(), net.params, gradient=grads)
    assert report.index == (5, 6) and "params['W1']" in report.summary
    assert np.array_equal(net.params["W1"], before)


def test_float32_arithmetic_never_fails_by_rounding():
    net = BookNet(np.float32)
    grads = net.gradient()
    assert tk.gradcheck(lambda _: net.loss(), net.params, gradient=grads).status != "fail"
    grads["W2"] *= -1
    assert tk.gradcheck(lambda _: net.loss(), net.params, gradient=grads).status == "fail"
    x = X.astype(np.float32)
    assert tk.gradcheck(lambda x: np.sin(x).sum(), x, gradient=np.cos(x))
    assert not tk.gradcheck(lambda x: np.sin(x).sum(), x, gradient=np.cos(x) * 1.0005)


@pytest.mark.parametrize("x", [X * 1e-7, X, X + 1e8, np.array([3, 4]), 0.5, [0.5, 2.0]])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-7, 0), (1, 1e8)])
def test_any_scale(x, scale, offset):
    def f(x):
        return np.sin(x).sum() * scale + offset

    right = np.cos(x) * scale
    assert tk.gradcheck(f, x, gradient=right)
    assert tk.gradcheck(f, x, gradient=right * 1.01).status == "fail"


def test_kinks():
    x = np.array([0.0, 1, -2, 0, 3])

    def f(x):
        return np.maximum(x, 0).sum()

    assert tk.gradcheck(f, x, gradient=x > 0).status == "inconclusive"
    assert tk.gradcheck(f, x, gradient=lambda x: x > 0)
    assert tk.gradcheck(f, x, gradient=np.ones(5)).index == (2,)
    tied = np.array([1.0, 1, 1])
    assert tk.gradcheck(np.median, tied, gradient=tied / 3).status == "inconclusive"


def test_a_bias_that_normalisation_removes():
    def f(x, b):
        return ((x + b - (x + b).mean(0)) * DOUT).sum()

    dx = DOUT - DOUT.mean(0)
    assert tk.gradcheck(f, X, B, gradient=(dx, dx.sum(0)))
    assert not tk.gradcheck(f, X, B, gradient=(dx, DOUT.sum(0)))


def test_a_function_that_changes_its_input_and_draws_a_mask():
    def dropout(x):
        x *= np.random.rand(*x.shape) > 0.5
        return x

    np.random.seed(3)
    mask, x = np.random.rand(3, 4) > 0.5, X.copy()
    np.random.seed(3)
    assert tk.gradcheck(dropout, x, gradient=DOUT * mask, upstream=DOUT)
    assert np.array_equal(x, X)


def test_never_a_vacuous_pass():
    for f, x, gradient in [
        (lambda x: np.log(x).sum(), -abs(X), 1 / X),
        (lambda x: 1e-9 * np.sin(x).sum() + 1e12, X, -1e-9 * np.cos(X)),
        (lambda x: 1e-9 * np.sin(x).sum() + 1e12, X, 0 * X),
    ]:
        assert tk.gradcheck(f, x, gradient=gradient).status == "inconclusive"
    assert not tk.gradcheck(np.sum, X, gradient=X * np.nan)
    assert not tk.gradcheck(np.sin, X, gradient=0 * X, upstream=0 * X)


def test_bad_calls_are_refused():
    with pytest.raises(ValueError, match="upstream="):
        tk.gradcheck(np.sin, X, gradient=X)
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        tk.gradcheck(np.sin, X, gradient=X, upstream=B)
    with pytest.raises(ValueError, match="in the form"):
        tk.gradcheck(lambda p: p["w"].sum(), {"w": X}, gradient={"v": X})


def test_a_blank_or_short_answer_is_no_pass():
    for gradient in (None, (None, None, None), lambda x, w, b: None):
        report = tk.gradcheck(affine, X, W, B, gradient=gradient, upstream=DOUT)
        assert report.status == "fail" and report.inputs == dict.fromkeys("xwb", "fail")
    assert tk.gradcheck(np.sum, X, gradient=None).status == "fail"
    with pytest.raises(ValueError, match="check_layer"):
        tk.gradcheck(affine, X, W, B, gradient=(DOUT @ W.T, X.T @ DOUT), upstream=DOUT)


def test_an_upstream_gradient_for_each_of_two_outputs():
    def step(x):
        return np.sin(x), x.sum(0), "a cache"

    right = DOUT * np.cos(X) + B
    assert tk.gradcheck(step, X, gradient=right, upstream=(DOUT, B))
    assert tk.gradcheck(step, X, gradient=right - B, upstream=(DOUT, B)).status == "fail"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_true_zero_passes_on_its_own(dtype):
    norm = BatchNorm(B + 2, B - 1)
    norm.forward((X + B).astype(dtype))
    db = norm.backward(DOUT).astype(dtype).sum(0)

    def check(gradient):
        def f(b):
            return norm.forward((X + b).astype(dtype))

        return tk.gradcheck(f, B, gradient=gradient, upstream=DOUT).status

    assert (check(db), check(0 * db), check(db + 0.01)) == ("pass", "pass", "fail")

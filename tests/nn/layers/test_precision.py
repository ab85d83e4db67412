"""Layers at inputs where the plain formula loses a value, a gradient or a write."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk
from nn import functional as F
from tests.runners import eager_and_compiled

NORMS = {
    "layer": lambda x: F.layer_norm(x, len(x)),
    "group": lambda x: F.group_norm(x.reshape(1, 2, -1), 1).reshape(-1),
    "batch": lambda x: F.batch_norm(x[:, None], None, None, training=True)[:, 0],
}
SCALINGS = {
    "rms": lambda x: F.rms_norm(x, len(x)),
    "normalize": lambda x: F.normalize(x, dim=0) * len(x) ** 0.5,
}


def gradient(f):
    return tk.grad(lambda x: f(x).sum())


@eager_and_compiled
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_large_mean_does_not_pass_for_spread(run, norm):
    x = np.full(768, 1e6 / 3, np.float32)
    assert_array_equal(run(norm)(x), 0)
    x[::3] += 0.25
    slopes = gradient(lambda x: norm(x) * np.cos(np.arange(768, dtype=x.dtype)))
    for f in (norm, slopes):
        assert_allclose(run(f)(x), f(x.astype(float)), atol=1e-4)


@eager_and_compiled
@pytest.mark.parametrize("norm", [*NORMS.values(), SCALINGS["rms"]], ids=[*NORMS, "rms"])
@np.errstate(all="ignore")
def test_a_variance_that_overflows_does_not_pass_for_a_result(run, norm):
    assert_allclose(run(norm)(np.array([-1e18, 1e18], np.float32)), [-1, 1], rtol=1e-6)
    assert np.isnan(run(norm)(np.array([-1e20, 1e20], np.float32))).all()


@eager_and_compiled
@pytest.mark.parametrize("norm", (NORMS | SCALINGS).values(), ids=NORMS | SCALINGS)
def test_half_precision_does_not_overflow_inside_a_norm(run, norm):
    out = run(norm)(np.array([-300, 300], np.float16))
    assert out.dtype == np.float16
    assert_allclose(out, [-1, 1], rtol=1e-3)
    x, slopes = np.array([-300, 300, 500, 0], np.float16), gradient(lambda x: norm(x)[0])
    assert_allclose(run(slopes)(x), slopes(x.astype(float)), atol=1e-5)
    assert_array_equal(run(norm)(np.zeros(2, np.float16)), 0)


@eager_and_compiled
def test_half_precision_does_not_overflow_inside_an_average(run):
    x = np.full((1, 1, 2, 2), 30000, np.float16)
    assert run(lambda x: F.avg_pool2d(x, 2))(x).item() == 30000


@eager_and_compiled
def test_running_variance_of_a_large_constant(run):
    layer = nn.BatchNorm1d(1, momentum=1.0)
    run(lambda x: layer(x))(np.full((768, 1), 1e6 / 3, np.float32))
    assert layer.running_var.item() == 0


@eager_and_compiled
@pytest.mark.parametrize("window", [(3, 2, 1), (5, 3, 2), (3, 1, 1), (3, 3, 0, 1, True)])
@pytest.mark.parametrize("fill", [-np.inf, np.nan])
def test_padding_takes_no_gradient_from_a_maximum(run, window, fill):
    x = np.full((1, 1, 2, 2), fill)
    grad = run(gradient(lambda x: F.max_pool2d(x, *window)))(x)
    assert grad.sum() == F.max_pool2d(x, *window).size


@eager_and_compiled
def test_a_nan_takes_the_gradient_of_its_window(run):
    grad = run(gradient(lambda x: F.max_pool1d(x, 3)))(np.array([[1, np.nan, 2]]))
    assert_array_equal(grad, [[0, 1, 0]])


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("move", [lambda p: p, lambda p: p[:, None].T.squeeze(0)[np.arange(5)]])
def test_binary_cross_entropy_of_a_saturated_sigmoid(run, dtype, move):
    x, t = np.array([20, 200, -200, 0, 40], dtype), np.array([0, 0, 1, 1, 1], dtype)

    def loss(x):
        return F.binary_cross_entropy(move(tk.sigmoid(x)), t, reduction="sum")

    value, grad = run(tk.value_and_grad(loss))(x)
    assert_allclose(value, 400 + np.logaddexp(20, 0) + np.log(2), rtol=np.finfo(dtype).eps * 4)
    assert_allclose(grad, [1, 1, -1, -0.5, 0], atol=1e-15)


@eager_and_compiled
def test_the_sigmoid_keeps_its_own_gradient_and_the_logit_is_read_anew(run):
    w = tk.Tensor([0.0, 20.0], requires_grad=True, dtype=np.float32)

    def gradients():
        p = tk.sigmoid(w)
        loss = F.binary_cross_entropy(p, np.zeros(2), reduction="sum")
        return loss.detach(), *tk.gradients(loss, [w, p])

    gradients = run(gradients)
    for logit in (20, 30, 40):
        w.data = np.array([0, logit], np.float32)
        loss, by_w, by_p = gradients()
        assert_allclose(
            [loss.item(), *by_w.tolist(), by_p[0].item()], [logit + 0.693147, 0.5, 1, 2]
        )


IN_PLACE = {
    "relu": (F.relu, nn.ReLU),
    "leaky_relu": (F.leaky_relu, nn.LeakyReLU),
    "elu": (F.elu, nn.ELU),
    "silu": (F.silu, nn.SiLU),
    "dropout": (F.dropout, nn.Dropout),
    "dropout1d": (F.dropout1d, nn.Dropout1d),
    "dropout2d": (F.dropout2d, nn.Dropout2d),
}


@eager_and_compiled
@pytest.mark.parametrize(("function", "layer"), IN_PLACE.values(), ids=IN_PLACE)
def test_inplace_writes_into_the_input(run, function, layer):
    x = np.linspace(-2, 2, 24).reshape(2, 6, 2)

    def as_statement(write):
        def f(x):
            hidden = x * 1
            write(hidden[:])
            return hidden

        return f

    def results(f, run=lambda f: f):
        tk.manual_seed(0)
        return run(tk.value_and_grad(lambda x: (f(x) * x).sum()))(x)

    for write in (lambda x: function(x, inplace=True), layer(inplace=True)):
        for got, expected in zip(results(as_statement(write), run), results(function), strict=True):
            assert_allclose(got, expected)


def test_inplace_on_an_ndarray_a_leaf_and_integers():
    x = np.array([-1.0, 2.0])
    assert F.relu(x, inplace=True) is x
    assert x.tolist() == [0, 2]
    with pytest.raises(RuntimeError, match="leaf"):
        F.relu(tk.ones(2, requires_grad=True), inplace=True)
    with pytest.raises(TypeError, match="without loss"):
        F.silu(tk.arange(3), inplace=True)


MANY, LABELS = np.zeros((70000, 4), np.float16), np.zeros(70000, int)
AVERAGES = {
    "cross_entropy": lambda x: F.cross_entropy(x, LABELS),
    "smoothed": lambda x: F.cross_entropy(input=x, target=LABELS, label_smoothing=0.1),
    "nll_loss": lambda x: F.nll_loss(x - 5, LABELS),
    "mse_loss": lambda x: F.mse_loss(x[0] + np.array([300, 0, 0, 0], x.dtype), x[1]),
    "logsumexp": tk.logsumexp,
    "log_softmax": lambda x: tk.log_softmax(x, 0)[0, 0],
    "nanmean": lambda x: tk.nanmean(x + 1),
    "nanstd": lambda x: tk.nanstd(x + np.array([300, -300, 0, 0], x.dtype)),
    "average": lambda x: tk.average(x + 2, weights=x + 1),
    "norm": lambda x: tk.linalg.norm(x[0] + 300, 3),
}


@eager_and_compiled
@pytest.mark.parametrize("function", AVERAGES.values(), ids=AVERAGES)
def test_half_precision_does_not_overflow_before_a_mean(run, function):
    result = run(function)(MANY)
    assert result.dtype == np.float16
    assert_allclose(result.item(), function(MANY.astype(float)), rtol=1e-3)

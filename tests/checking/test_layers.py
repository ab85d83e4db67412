import copy
import types

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from benchmarks import gradcheck_layers as book
from benchmarks.gradcheck_cases import Ours
from benchmarks.gradcheck_layers import BUGS, LAYERS, Affine, example, with_bug
from tinygrad_ko import torch

RNG = np.random.default_rng(0)
X, W, B = (RNG.normal(size=shape) for shape in [(3, 4), (4, 4), 4])
SEEDS = [range(1), pytest.param(range(1, 5), marks=pytest.mark.slow)]


def failed(report):
    return {name for name, status in report.inputs.items() if status == "fail"}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("kind", LAYERS)
def test_right_layers_pass(kind, seeds):
    for seed in seeds:
        report = tk.check_layer(*example(kind, seed))
        assert report and set(report.inputs.values()) == {"pass"}, report


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize(("kind", "old", "new", "names"), BUGS)
def test_planted_bugs_fail_on_the_right_inputs(kind, old, new, names, seeds):
    for seed in seeds:
        report = tk.check_layer(*example(kind, seed, (old, new)))
        assert report.status == "fail" and failed(report) == set(names.split()), report


@pytest.mark.parametrize("kind", [book.Relu, book.BatchNorm, book.Dropout, book.TimeRNN])
@pytest.mark.parametrize("used", [False, True])
def test_the_layer_and_its_inputs_are_left_as_they_were(kind, used):
    layer, x = example(kind, 0)
    if used:
        layer.backward(np.ones_like(layer.forward(x.copy())))
    before, held, given = copy.deepcopy(vars(layer)), dict(vars(layer)), x.copy()
    draws = np.random.get_state()[1:3]
    assert tk.check_layer(layer, x)
    np.testing.assert_equal((vars(layer), x, np.random.get_state()[1:3]), (before, given, draws))
    assert all(value is held[name] for name, value in vars(layer).items())


def test_an_epsilon_and_float32_are_reported():
    x, t = np.array([[0.0, 9, 3], [1, 2, 3]]), np.eye(3)[:2]
    code = book.SoftmaxWithLoss.forward.__code__
    assert "1e-07 in SoftmaxWithLoss.forward" in str(tk.check_layer(book.SoftmaxWithLoss(), x, t))
    assert book.SoftmaxWithLoss.forward.__code__ is code
    assert "float32" in str(tk.check_layer(*example(book.TimeLSTM, 0)))
    assert not tk.check_layer(Affine(W, B), X).details


DELTA = 1e-7
HELPERS = types.ModuleType("helpers")
HELPERS.log = lambda y: np.log(y + DELTA)


@pytest.mark.parametrize(
    "log", [lambda y: np.log(y + DELTA), lambda y, e=1e-6: np.log(y + e), lambda y: HELPERS.log(y)]
)
def test_an_epsilon_is_found_wherever_it_is_written(log):
    y = np.array([1e-4, 0.5])
    for factor, status in [(1, "pass"), (1.001, "fail")]:
        pair = (lambda y: (log(y), y), lambda dout, y, factor=factor: factor * dout / y)
        assert tk.check_layer(pair, y).status == status
        assert tk.gradcheck(lambda y: log(y).sum(), y, gradient=factor / y).status == status
        op = Ours.custom("safe_log", log, lambda grad, out, y, factor=factor: factor * grad / y)
        assert tk.gradcheck(op, y).status == status


def test_a_tiny_scale_or_threshold_is_no_epsilon():
    def forward(x, w):
        return np.sin(x) + 1e-6 * w, (x, w)

    for dw in (lambda dout: -1e-6 * dout, lambda dout: 0 * dout):
        pair = (forward, lambda dout, cache, dw=dw: (dout * np.cos(cache[0]), dw(dout)))
        assert tk.check_layer(pair, X, X).inputs == {"x": "pass", "w": "fail"}
    near_zero = (lambda x: (np.sin(x), x), lambda d, x: np.where(x < 1e-6, -d, d * np.cos(x)))
    assert tk.check_layer(near_zero, np.array([1e-7, 1, 2])).status == "fail"


def affine_forward(x, w, b):
    return x @ w + b, (x, w)


def affine_backward(dout, cache):
    x, w = cache
    return dout @ w.T, x.T @ dout, dout.sum(axis=0)


@pytest.mark.parametrize(
    ("spoil", "wrong"),
    [
        (lambda dx, dw, db: (dx, dw, db), ""),
        (lambda dx, dw, db: {"dx": dx, "dw": dw, "db": db}, ""),
        (lambda dx, dw, db: (dx, dw), "b"),
        (lambda dx, dw, db: (dx, None, db), "w"),
        (lambda dx, dw, db: (dx, dw, db[None]), "b"),
        (lambda dx, dw, db: (dx.T, -dw, db), "x w"),
        (lambda dx, dw, db: (dx, dw, db * np.nan), "b"),
        (lambda dx, dw, db: None, "x w b"),
        (lambda dx, dw, db: (dx, dw, db, db), "x w b"),
        (lambda dx, dw, db: 1 / 0, "x w b"),
    ],
)
@pytest.mark.parametrize("b", [B, np.zeros(4)])
def test_a_pair_gets_partial_credit(spoil, wrong, b):
    pair = affine_forward, lambda dout, cache: spoil(*affine_backward(dout, cache))
    report = tk.check_layer(pair, X, W, b)
    assert report.inputs == {name: "fail" if name in wrong.split() else "pass" for name in "xwb"}
    assert bool(report) == (not wrong)


def test_pairs_with_settings_indices_and_two_outputs():
    def dropout(x, p, param, *, scale):
        param["calls"] = param.get("calls", 0) + 1
        mask = scale * (param["rng"].random(x.shape) > p + param["eps"])
        return x * mask, mask

    param = {"rng": np.random.default_rng(0), "eps": 0.01}
    report = tk.check_layer((dropout, np.multiply), X, 0.3, param, scale=2)
    assert report.inputs == {"x": "pass"} and "calls" not in param

    def scatter(dout, idx):
        return np.eye(4)[idx].T @ dout

    lookup = (lambda idx, w: (w[idx], idx), scatter)
    assert tk.check_layer(lookup, np.array([0, 2, 2, 1]), W).inputs == {"w": "pass"}
    step = (lambda h, c: (h * c, c + h, (h, c)), lambda dh, dc, s: (dh * s[1] + dc, dh * s[0] + dc))
    assert tk.check_layer(step, X, X + 1).inputs == {"h": "pass", "c": "pass"}


def test_the_textbooks_apples():
    class Multiply:
        def forward(self, x, y):
            self.x, self.y = x, y
            return x * y

        def backward(self, dout):
            return dout * self.y, dout * self.x

    class Half(Multiply):
        def backward(self, dout):
            return dout * self.y

    for inputs in [(100, 2), (200, 1.1), (np.array([1, 2]), np.array([3, 4]))]:
        assert tk.check_layer(Multiply(), *inputs).inputs == {"x": "pass", "y": "pass"}
        assert tk.check_layer(Half(), *inputs).inputs == {"x": "pass", "y": "fail"}


def test_targets_need_no_gradient_and_others_may_be_skipped():
    error = (lambda y, goal: (np.sum((y - goal) ** 2), y - goal), lambda dout, e: 2 * dout * e)
    assert "unchecked  goal" in str(tk.check_layer(error, X, X + B))
    shift = (lambda x, offset: (x + offset, None), lambda dout, cache: dout)
    assert "skip=['offset']" in str(tk.check_layer(shift, X, X))
    assert tk.check_layer(shift, X, X, skip="offset").inputs == {"x": "pass"}
    with pytest.raises(ValueError, match="Cannot skip"):
        tk.check_layer(shift, X, X, skip=["of"])


def test_gradients_left_from_an_earlier_call_earn_nothing():
    layer = Affine(W, B)
    layer.backward(np.ones_like(layer.forward(X)))
    layer.backward = lambda dout: dout @ layer.W.T
    assert tk.check_layer(layer, X).inputs == {"x": "pass", "W": "fail", "b": "fail"}


def test_a_stub_fails():
    class Stub:
        def __init__(self):
            self.W, self.slope, self.dslope = W, 0.25, None

        def forward(self, x):
            return x @ self.W * self.slope

        def backward(self, dout):
            pass

    assert failed(tk.check_layer(Stub(), X)) == {"x", "W", "slope"}


def test_parameters_that_are_lazy_tied_viewed_or_in_slots():
    class Lazy(Affine):
        def forward(self, x):
            if self.W is None:
                self.W = np.random.randn(4, 4)
            return super().forward(x)

    class Tied:
        def __init__(self):
            self.layers = [Affine(W, B), Affine(W, B + 1)]

        def forward(self, x):
            return self.layers[1].forward(np.tanh(self.layers[0].forward(x)))

        def backward(self, dout):
            return self.layers[0].backward(
                self.layers[1].backward(dout) * (1 - self.layers[1].x ** 2)
            )

    class Viewed:
        __slots__ = ("W", "Wt", "dW", "dt", "t", "x")

        def __init__(self):
            self.W, self.t, self.dt = W.copy(), 1.0, 0.1
            self.Wt, self.dW = self.W.T, None

        def forward(self, x):
            self.x = x
            return x @ self.Wt * (self.t + self.dt)

        def backward(self, dout):
            self.dW = 1.1 * dout.T @ self.x
            return 1.1 * dout @ self.W

    lazy = Lazy(None, B)
    for layer, names in [
        (lazy, "x W b"),
        (Tied(), "x layers[0].W layers[0].b layers[1].b"),
        (Viewed(), "x W"),
    ]:
        assert tk.check_layer(layer, X).inputs == dict.fromkeys(names.split(), "pass")
    assert lazy.W is None


def test_several_outputs_in_one_argument_or_with_only_the_first_used():
    def forward(x):
        return (np.sin(x), np.cos(x)), x

    both = tk.check_layer((forward, lambda d, x: d[0] * np.cos(x) - d[1] * np.sin(x)), X)
    assert both and not both.details
    first = tk.check_layer((forward, lambda d, x: d * np.cos(x)), X)
    assert first and "only the first output" in str(first)
    assert not tk.check_layer((forward, lambda d, x: d[0] * np.cos(x)), X)


class ByHand(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.weight, self.sign = nn.Parameter(W.astype(np.float32)), sign

    def forward(self, x):
        self.x = x
        return x @ self.weight

    def backward(self, dout):
        self.weight.grad = self.sign * self.x.T @ dout
        return dout @ self.weight.T


def test_a_module_with_a_backward_of_its_own():
    assert tk.check_layer(ByHand(1), X).inputs == {"x": "pass", "weight": "pass"}
    wrong = ByHand(-1)
    assert failed(tk.check_layer(wrong, X)) == {"weight"}
    assert wrong.weight.grad is None and wrong.weight.dtype == np.float32


def test_gradcheck_never_passes_a_backward_that_it_did_not_run():
    layer = with_bug(book.Sigmoid, "(1 - self.out)", "2")()
    for f, *args in [
        (layer.forward, X),
        (layer, X),
        (lambda x: layer.forward(x).sum(), X),
        (book.Relu().forward, X),
        (ByHand(-1), X),
        (nn.Sequential(nn.Tanh(), ByHand(-1)), X),
        (affine_forward, X, W, B),
    ]:
        with pytest.raises(TypeError, match="check_layer"):
            tk.gradcheck(f, *args)
    assert not vars(layer)
    assert tk.check_layer(layer.forward, X).status == "fail"
    right = book.Sigmoid()
    assert tk.gradcheck(Ours.custom("wrapped", right.forward, lambda g, y, x: right.backward(g)), X)


def test_our_own_functions_go_to_gradcheck():
    assert tk.check_layer(nn.Linear(4, 2), X).inputs.keys() == {"input", "weight", "bias"}
    assert tk.check_layer(tk.softmax, X, axis=0)

    class Flipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return -2 * grad

    assert tk.check_layer(Flipped, X).status == tk.gradcheck(Flipped.apply, X).status == "fail"


@pytest.mark.parametrize(
    ("forward", "x", "reason"),
    [
        (lambda x: x * np.random.default_rng().random(), X, "seed"),
        (np.log, -abs(X), "domain"),
        (lambda x: 1e-12 * x + 1e9, X, "rounding"),
    ],
)
def test_an_inconclusive_report_gives_the_reason_and_the_next_step(forward, x, reason):
    report = tk.check_layer((lambda x: (forward(x), None), lambda dout, _: 1e-12 * dout), x)
    assert report.inputs == {"x": "inconclusive"} and "advice" in str(report), report
    assert reason in str(report)


def test_bad_calls_are_refused():
    with pytest.raises(TypeError, match="real numbers only"):
        tk.check_layer(book.Sigmoid(), X * 1j)
    with pytest.raises(TypeError, match="an instance"):
        tk.check_layer(book.Sigmoid, X)
    with pytest.raises(TypeError, match="forward and backward"):
        tk.check_layer(X, X)
    with pytest.raises(TypeError, match=r"\(out, cache\)"):
        tk.check_layer((np.sin, np.multiply), X)
    with pytest.raises(TypeError, match="must return float"):
        tk.check_layer((lambda x: (None, None), np.multiply), X)


def test_the_notebook_view_keeps_names_as_text():
    report = tk.gradcheck(lambda p: p["<b>"].sum(), {"<b>": X}, gradient={"<b>": X})
    page = report._repr_html_()
    assert "p[&#x27;&lt;b&gt;&#x27;]: fail" in page and "'<b>'" not in page


def test_buffers_constants_and_options_are_not_taken_for_parameters():
    class Buffered:
        def __init__(self):
            self.x, self.dx, self.filters = np.zeros(X.shape), None, B

        def forward(self, x, options):
            self.x[...] = x
            return (self.x - options["mean"]) * self.filters

        def backward(self, dout):
            self.dx = dout * self.filters
            return self.dx

    layer = Buffered()
    report = tk.check_layer((layer.forward, layer.backward), X, {"mode": "test", "mean": B})
    assert report.inputs == {"x": "pass"} and "No gradient was found for filters." in str(report)
    assert layer.dx is None and not layer.x.any()

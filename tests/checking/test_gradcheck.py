import random

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from benchmarks.gradcheck_cases import AT_KINKS, GUILTY, PLANTED, SMOOTH, Ours
from tinygrad_ko.core.node import ancestors

X = np.random.default_rng(0).normal(size=(3, 4))
SEEDS = [range(2), pytest.param(range(2, 20), marks=pytest.mark.slow)]
PATTERNS = {
    "wrong sign": "wrong sign",
    "transposed": "transposed",
    "mean for sum": "a mean in place of a sum of 32",
    "incoming": "incoming gradient is ignored",
    "scale off": "0.05% too large",
    "one element": "one element of 1,024",
}


def sine(rule=lambda grad, out, x: -grad * np.cos(x), name="bad_sine"):
    return Ours.custom(name, np.sin, rule)


def assert_drawable(report):
    assert report.node in ancestors([report.output.grad_fn or report.output._node])
    assert tk.draw(report).source


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", PLANTED)
def test_planted_bugs_fail_with_op_and_pattern(name, seeds):
    pattern = next(text for start, text in PATTERNS.items() if name.startswith(start))
    for seed in seeds:
        report = tk.gradcheck(*PLANTED[name](Ours, np.random.default_rng(seed)))
        assert (report.status, report.op, bool(report)) == ("fail", GUILTY, False)
        assert pattern in report.pattern


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", AT_KINKS | SMOOTH)
def test_correct_functions_pass(name, seeds):
    for seed in seeds:
        report = tk.gradcheck(*(AT_KINKS | SMOOTH)[name](Ours, np.random.default_rng(seed)))
        assert report, report


def awkward_inputs():
    yield from (X * scale for scale in (0, 1e-12, 1e-7, 1, 40, 1e8))
    yield from (X + 1e8, np.round(X), X * 10.0 ** np.arange(-8, 4).reshape(3, 4))


@pytest.mark.parametrize(
    "f",
    [
        tk.softmax,
        tk.median,
        lambda x: tk.relu(x).max(axis=0),
        lambda x: tk.floor(x) * x,
        lambda x: tk.sin(1e5 * x),
        lambda x: (tk.sin(x) + 1e8) - 1e8,
        lambda x: tk.where(x >= 0, x, tk.sqrt(-x)),
        lambda x: tk.tanh(x.astype(np.float32) * np.float32(0.1)),
        lambda x: nn.functional.cross_entropy(x, x.argmax(1)),
        Ours.custom("narrow", lambda x: np.tanh(x.astype("f4")), lambda g, y, x: g * (1 - y * y)),
        Ours.custom("rounded", lambda x: np.sin(x) / 3, lambda g, y, x: g * np.cos(x) * 0.3333333),
    ],
)
def test_right_gradients_pass_at_any_scale(f):
    for x in awkward_inputs():
        report = tk.gradcheck(f, x)
        assert report, (x, report)


@pytest.mark.parametrize("factor", [0, -1, 1.0005])
def test_wrong_gradients_fail_at_any_scale(factor):
    op = sine(lambda grad, out, x: factor * grad * np.cos(x))
    for x in awkward_inputs():
        assert tk.gradcheck(lambda x: op(x).sum() + 1e8, x).op == "bad_sine", x


@pytest.mark.parametrize(
    ("forward", "rule", "x"),
    [
        (lambda x: x * x, lambda g, y, x: -2 * g * x, np.zeros(3)),  # right by luck at 0
        (lambda x: np.maximum(x, 0), lambda g, y, x: g, np.array([-1e-7, 0, 0, 1])),
        (np.abs, lambda g, y, x: -g * np.sign(x), np.zeros(3)),
        (np.exp, lambda g, y, x: g * y * np.where(x < -10, -1, 1), np.array([0, 1, -14.0, -15])),
        (np.sin, lambda g, y, x: abs(g) * np.cos(x), np.array(0.5)),
        (np.prod, lambda g, y, x: g * y / x, np.array([5.0, 0, 3])),  # NaN at one point only
        (np.round, lambda g, y, x: g, X),
        (np.sin, lambda g, y, x: (g * np.cos(x)).T, X),
        (np.sin, lambda g, y, x: 1 / 0, X),
    ],
)
def test_bugs_that_hide(forward, rule, x):
    report = tk.gradcheck(Ours.custom("hidden", forward, rule), x)
    assert (report.status, report.op) == ("fail", "hidden"), report


@pytest.mark.parametrize("steps", [30, 60, 100])
def test_chaos_is_no_failure(steps):
    def logistic_map(x):
        for _ in range(steps):
            x = 3.9 * x * (1 - x)
        return x

    assert tk.gradcheck(logistic_map, 0.3)


def test_a_zero_gradient_behind_coarse_rounding_is_no_pass():
    op = Ours.custom("stairs", lambda x: (np.sin(x) + 1e8) - 1e8, lambda g, y, x: 0 * g)
    assert not any(tk.gradcheck(op, x) for x in awkward_inputs())


def test_a_failure_names_module_line_element_and_parameters():
    bad_sine = sine()

    class Block(nn.Module):
        def forward(self, x):
            return bad_sine(x)

    report = tk.gradcheck(nn.Sequential(nn.Linear(4, 2), Block(), nn.Linear(2, 1)), X)
    text = str(report)
    assert "Sequential.1" in text and "return bad_sine(x)" in text and __file__ in text
    assert "affects    input, 0.weight, 0.bias" in text and str(list(report.index)) in text
    assert report.analytic == pytest.approx(-report.numerical)
    assert_drawable(report)


def test_every_wrong_op_is_named_also_inside_transforms():
    first, second = sine(name="first"), sine(name="second")
    report = tk.gradcheck(lambda x: second(first(x)), X)
    assert report.op == "first" and "also wrong second" in str(report)
    for f in (tk.jit(first), tk.vmap(first), lambda x: tk.checkpoint(lambda x: first(x) * 2, x)):
        assert "first" in tk.gradcheck(f, X).op


@pytest.mark.parametrize(
    ("f", "how"),
    [
        (lambda x: x.detach() ** 2, ".detach()"),
        (lambda x: x * x.detach(), ".detach()"),
        (lambda x: x * x.data, ".data"),
        (lambda x: np.sin(x.numpy()).sum(), "NumPy"),
        (lambda x: x + tk.Tensor(np.sin(x.numpy()), requires_grad=True), "NumPy"),
        (lambda x: x / x.sum().item(), ".item()"),
        (lambda x: x + tk.no_grad()(tk.exp)(x), "no_grad()"),
        (lambda x: (x * 0).detach(), ".detach()"),
    ],
)
def test_a_cut_graph_fails_and_says_so(f, how):
    report = tk.gradcheck(f, X)
    assert report.status == "fail" and report.op is None
    assert "cut" in report.summary and how in str(report) and __file__ in str(report)
    assert_drawable(report)


def test_a_harmless_cut_passes():
    assert tk.gradcheck(lambda x: tk.softmax(x - x.max().detach()) * (x.numpy() > 0), X)


def test_a_parameter_that_is_only_read_through_numpy_is_a_cut():
    weight = tk.Tensor(X, requires_grad=True)
    report = tk.gradcheck(lambda x: x * weight.numpy(), X)
    assert report.status == "fail" and "weight" in report.summary


def test_rules_that_go_wrong_only_in_context_are_named():
    kept = {}

    def forward(x):
        kept["slope"] = np.cos(x)
        return np.sin(x)

    stale = Ours.custom("stale", forward, lambda grad, out, x: grad * kept["slope"])
    assert tk.gradcheck(stale, X)
    assert tk.gradcheck(lambda x: stale(stale(x)), X).op == "stale"
    clipped = sine(lambda grad, out, x: np.clip(grad, -5, 5) * np.cos(x), "clipped")
    assert tk.gradcheck(lambda x: 100 * clipped(x), X).op == "clipped"
    root = Ours.custom("root", np.sqrt, lambda grad, out, x: grad / (2 * out))
    assert tk.gradcheck(lambda x: tk.where(x > 0, root(x), x), X).op == "root"


def test_a_hook_and_a_special_branch_are_explained():
    def hooked(x):
        y = x * 2
        y.register_hook(lambda grad: -grad)
        return y

    assert "hook" in str(tk.gradcheck(hooked, X))
    assert "exactly this point" in str(tk.gradcheck(lambda x: tk.where(x == 0, 0, x), 0.0))


@pytest.mark.parametrize(
    ("f", "x", "reason"),
    [
        (tk.log, -abs(X), "log made NaN"),
        (tk.log, X, "log made NaN"),
        (tk.exp, np.array([1.0, 1000]), "exp made inf"),
        (tk.sin, X * np.nan, "not finite"),
        (tk.sqrt, np.array([0.0, 1]), "sqrt made inf"),
        (lambda x: tk.relu(x) - tk.relu(-x), np.zeros(2), "kink"),
        (lambda x: x.argmax(), X, "no gradient"),
        (lambda x: 1.0, X, "no gradient"),
        (tk.sin, np.zeros(0), "nothing to check"),
        (lambda x: x * np.random.default_rng().random(), X, "another result"),
    ],
)
def test_inconclusive_with_the_reason(f, x, reason):
    report = tk.gradcheck(f, x)
    assert report.status == "inconclusive" and not report and reason in str(report), report


def test_a_mask_of_minus_infinity_passes():
    mask = np.where(np.tri(3, 4), 0, -np.inf)
    assert tk.gradcheck(lambda x: tk.softmax(x + mask), X)
    assert tk.gradcheck(tk.log_softmax, X + mask)


def test_arguments_of_every_kind():
    def f(params, labels, scale, axis, mode):
        logits = params["w"][0] * params["w"][1] * scale
        return {"loss": nn.functional.cross_entropy(logits, labels), mode: logits.sum(axis)}

    report = tk.gradcheck(f, {"w": [X, X[0]]}, np.array([0, 3, 1]), 2.0, 1, "total")
    assert report and "params['w'][0], params['w'][1], scale." in report.summary
    assert tk.gradcheck(nn.functional.dropout, X, 0.5)
    assert tk.gradcheck(lambda x, p: x * float(p), X, 0.5)
    for x in (3, 3.0, np.array([3, 4]), tk.Tensor([3, 4]), np.float32(3)):
        assert tk.gradcheck(lambda x: x**2, x) and not tk.gradcheck(sine(), x)


def test_a_python_float_is_checked_unless_it_is_a_setting():
    scaled = tk.custom_op(np.multiply)
    scaled.vjp(lambda grad, out, x, factor: (grad * factor, None))
    assert tk.gradcheck(scaled, X, 2.0)
    assert tk.gradcheck(scaled, X, np.array(2.0)).op == "multiply"
    scaled.vjp(lambda grad, out, x, factor: (grad * factor, (grad * x).mean()))
    assert tk.gradcheck(scaled, X, 2.0).op == "multiply"


def test_only_marked_arguments_are_checked_where_some_are():
    x = tk.Tensor(X, requires_grad=True)
    assert tk.gradcheck(lambda x, t: x * t.numpy(), x, tk.Tensor(X))
    assert tk.gradcheck(lambda a, b: a * b, x, x)
    assert "unused     b" in str(tk.gradcheck(lambda a, b: a * 2, X, X))


def test_parameters_are_found_in_closures_arguments_and_methods():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2))
    tokens = np.array([1, 1, 4])
    for f, *args in [
        (model, tokens),
        (model.forward, tokens),
        (lambda: model(tokens).sum(),),
        (lambda net, t: net(t), model, tokens),
    ]:
        report = tk.gradcheck(f, *args)
        assert report and "0.weight" in report.summary and "1.bias" in report.summary


def test_nothing_is_changed():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout(0.3))
    x, rng = tk.Tensor(X, True, np.float32), np.random.default_rng(0)
    model(x).sum().backward()

    def state():
        tensors = [x, *model.state_dict().values(), *(p.grad for p in model.parameters()), x.grad]
        draws = tk.get_rng_state().item(), np.random.get_state()[1:3], random.getstate()
        return repr(([(t.dtype, t.tolist()) for t in tensors], draws, rng.bit_generator.state))

    def f(x):
        return model(x) * (np.random.rand(5) + rng.random() + random.random())

    before = state()
    with tk.no_grad():
        assert tk.gradcheck(f, x)
    with pytest.raises(ZeroDivisionError):
        tk.gradcheck(lambda x: [f(x), 1 / 0], x)
    assert state() == before


def test_an_op_that_draws_random_numbers_itself():
    noisy = Ours.custom("noisy", lambda x: x * np.random.rand(*x.shape), lambda g, y, x: g * y / x)
    assert tk.gradcheck(noisy, X)


def test_a_function_that_takes_gradients_itself():
    assert tk.gradcheck(tk.grad(lambda x: tk.tanh(x).prod()), X)
    assert tk.gradcheck(lambda x: tk.gradients((x**3).sum(), x, create_graph=True), X)


def test_second_order_and_forward_mode():
    assert tk.gradcheck(lambda x: tk.softmax(tk.relu(x) @ x.T), X, order=2, forward=True)
    first_only = tk.composite(lambda grad, out, x: grad * tk.cos(tk.as_tensor(x).detach()).numpy())
    op = first_only(lambda x: tk.sin(x))
    assert tk.gradcheck(op, X)
    report = tk.gradcheck(op, X, order=2)
    assert report.op == op.name and "second derivative" in report.summary

    @tk.composite(lambda grad, out, x: tk.roll(grad, -1), family=tk.Family.ELEMENTWISE)
    def shift(x):
        return tk.roll(x, 1)

    assert tk.gradcheck(shift, X)
    report = tk.gradcheck(shift, X, forward=True)
    assert report.op == "shift" and "forward-mode" in report.summary


def test_one_wrong_weight_of_the_two_layer_network_is_found():
    spoiled = np.ones((784, 50))
    spoiled[300, 7] = 1.01
    op = Ours.custom("spoiled", lambda w: w, lambda grad, out, w: grad * spoiled)
    x, w = np.random.default_rng(0).random((3, 784)), np.full((784, 50), 0.001)
    assert tk.gradcheck(lambda w: tk.sigmoid(x @ op(w)).sum(), w).index == (300, 7)


def test_bad_calls_are_refused():
    with pytest.raises(TypeError, match="function or a Module"):
        tk.gradcheck(X)
    with pytest.raises(TypeError, match="return numbers"):
        tk.gradcheck(lambda x: None, X)
    with pytest.raises(ValueError, match="order"):
        tk.gradcheck(tk.sin, X, order=3)


def test_a_rule_of_the_transposed_shape_is_called_transposed():
    assert tk.gradcheck(sine(lambda grad, out, x: grad.T), X).pattern == "transposed"


def test_the_report_has_a_status_for_each_input():
    product = tk.custom_op(np.multiply)
    product.vjp(lambda grad, out, x, y: (grad * y, -grad * x))
    report = tk.gradcheck(lambda a, b, c: product(a, tk.sin(b)) + c, X, X + 1, X + 2)
    assert report.inputs == {"a": "pass", "b": "fail", "c": "pass"}
    assert tk.gradcheck(lambda a, b: a * b.detach(), X, X + 1).inputs == {"a": "pass", "b": "fail"}
    assert tk.gradcheck(lambda a, b: a * 2, X, X).inputs == {"a": "pass"}
    assert tk.gradcheck(lambda a: tk.log(a), X).inputs == {"a": "inconclusive"}


def test_a_bfloat16_input_is_checked_like_any_float():
    x = tk.Tensor(X).astype(tk.bfloat16)
    assert tk.gradcheck(lambda x, y: tk.sin(x) * y, x, X).inputs == {"x": "pass", "y": "pass"}
    assert tk.gradcheck(lambda x, y: sine()(x) * y, x, X).inputs == {"x": "fail", "y": "pass"}

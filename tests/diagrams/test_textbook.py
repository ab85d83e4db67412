import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import lines, wires
from tinygrad_ko.diagrams.statistics import Statistics
from tinygrad_ko.diagrams.wording import account, contents, number

EXPRESSION = {
    ("x", "−2 | ∇ −4", "+"),
    ("y", "5 | ∇ −4", "+"),
    ("+", "q = 3 | ∇ −4", "×"),
    ("z", "−4 | ∇ 3", "×"),
    ("×", "−12 | ∇ 1", "f"),
}


@pytest.mark.parametrize("backward", [False, True])
def test_a_scalar_expression_shows_names_values_and_gradients(backward):
    x, y, z = (tk.Tensor(value, requires_grad=True) for value in (-2.0, 5.0, -4.0))
    q = x + y
    f = q * z
    if backward:
        f.backward()
    assert set(wires(tk.draw(f))) == EXPRESSION


@pytest.mark.parametrize("args", [(-2, 5, -4), (-2.0, np.array(5.0), tk.Tensor(-4.0))])
def test_a_function_gives_the_same_picture(args):
    def expression(x, y, z):
        q = x + y
        return {"f": q * z}

    with tk.no_grad():
        assert set(wires(tk.draw(expression, *args))) == EXPRESSION


def test_numbers_are_written_into_their_op_and_operands_are_told_apart():
    drawn = tk.draw(lambda u, v: (1 - u) ** 3 / (v[0] * 2), 3.0, np.array([4.0, 1.0]))
    assert {"1 − x", "x ^ 3", "× 2", "[0]", "a / b", "[4, 1]"} <= set(lines(drawn))
    sides = {source: label[-1] for source, label, target in wires(drawn) if target == "a / b"}
    assert sides == {"x ^ 3": "a", "× 2": "b"}


def test_large_arrays_show_a_summary_and_after_backward_their_shape():
    w, data = tk.Tensor(np.full((30, 2), 3.0), requires_grad=True), np.arange(120.0).reshape(4, 30)
    loss = (data @ w).sum()
    assert {"w", "data", "30×2", "all 3", "4×30", "rms 69", "rms 241"} <= set(lines(tk.draw(loss)))
    loss.backward()
    after = set(lines(tk.draw(loss)))
    assert {"w", "30×2", "4×30", "rms 241"} <= after and "all 3" not in after


def test_names_come_from_containers_and_an_explicit_name_wins():
    params = {"W1": tk.Tensor(2.0, requires_grad=True)}
    weights = [tk.Tensor(3.0, requires_grad=True), tk.Tensor(4.0, requires_grad=True)]
    y = params["W1"] * tk.Tensor(5.0, name="rate")
    for w in weights:
        y = y * w
    assert {"W1", "rate", "weights[0]", "weights[1]", "y"} <= set(lines(tk.draw(y)))


def test_ops_without_a_gradient_are_drawn_and_unused_ones_are_not():
    def f(x):
        tk.exp(x)
        return {"sign": x > 0, "best": x.argmax()}

    shown = lines(tk.draw(f, np.array([1.0, -2.0])))
    assert {"x > 0", "argmax", "sign", "best"} <= set(shown) and "exp" not in shown


def test_a_library_call_is_one_box_until_depth_opens_it():
    def loss(logits, t):
        return nn.functional.cross_entropy_error(logits, t)

    args = np.ones((5, 3)), np.array([0, 1, 2, 0, 1])
    assert sorted((a, b) for a, _, b in wires(tk.draw(loss, *args))) == [
        ("cross_entropy_error", "output"),
        ("logits", "cross_entropy_error"),
        ("t", "cross_entropy_error"),
    ]
    assert len(wires(tk.draw(loss, *args, depth=1))) > 3


@pytest.mark.parametrize(
    "transform",
    [tk.jit, tk.vmap, tk.grad, lambda f: lambda x: tk.checkpoint(f, x), tk.hessian],
)
@pytest.mark.parametrize("overlay", [None, "gradients"])
def test_transformed_functions_stay_connected(transform, overlay):
    f = transform(lambda x: tk.sin(x).sum())
    reached = {"x"}
    for source, _, target in wires(tk.draw(lambda x: f(x), np.ones(2), overlay=overlay)):
        if source in reached:
            reached.add(target)
    assert "output" in reached


def test_a_library_function_that_is_drawn_is_open():
    drawn = tk.draw(nn.TwoLayerNet(6, 5, 3).loss, np.ones((2, 6)), np.array([0, 2]))
    assert {"W1", "b2", "sigmoid", "cross_entropy_error"} <= set(lines(drawn))


def test_a_rule_that_raises_leaves_a_note():
    @tk.custom_op
    def broken(x):
        return x * 2

    @broken.vjp
    def _(grad, out, x):
        raise KeyError("oops")

    assert any("No gradients" in line for line in lines(tk.draw(lambda x: broken(x), 1.0)))


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (-0.25, "−0.25"), (999.9, "1000"), (12345.6, "12346"), (3e-7, "3e-7"),
     (1.5e20, "1.5e20"), (np.nan, "NaN"), (-np.inf, "−∞")],
)  # fmt: skip
def test_numbers(value, text):
    assert number(value) == text


def test_a_constant_is_not_rounded_to_a_whole_number():
    source = tk.draw(lambda x: x * 0.9999 + 0.12345, tk.Tensor(1.0, requires_grad=True)).source
    assert "× 0.9999" in source
    assert "+ 0.123" in source


@pytest.mark.parametrize(
    ("values", "text"),
    [([1e-200, -1e-200] * 3, "rms 1e-200"), ([np.nan, 1.0] * 3, "3 of them NaN"),
     ([True, False] * 3, "50% true"), ([2, 7] * 3, "2 to 7")],
)  # fmt: skip
def test_summaries(values, text):
    array = Statistics(np.array(values))
    assert contents(array, array) == [text]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tk.draw(tk.Tensor(1.0) * 2), ValueError, "no graph"),
        (lambda: tk.draw(np.ones(3)), TypeError, "ndarray"),
        (lambda: tk.draw(lambda: 1), ValueError, "nothing to draw"),
        (lambda: tk.draw(tk.Tensor(1.0, True), "g.svg"), TypeError, "to="),
        (lambda: tk.draw(tk.exp, 1.0, overlay="heat"), ValueError, "gradients"),
        (lambda: tk.draw(tk.exp, 1.0, max_nodes=2), ValueError, "at least"),
        (lambda: tk.draw(tk.exp, 1.0, to="g.docx"), ValueError, ".svg"),
    ],
)
def test_misuse_says_what_to_do(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_lone_leaf_can_be_drawn():
    w = tk.Tensor(2.0, requires_grad=True)
    assert wires(tk.draw(w)) == [("w", "2 | ∇ 1", "w")]


def test_the_spread_of_numbers_far_from_zero():
    assert "std 0.141," in account(Statistics(1e7 + np.arange(5) / 10))


def test_complex_numbers_are_not_taken_for_their_moduli():
    assert account(Statistics(np.array([1, 1j, -1]))) == "complex128 (3,), in modulus, all 1"


@pytest.mark.parametrize(
    ("f", "formula"),
    [
        (lambda a, b, c: (a + b) ** c, "(a + b)^c · log(a + b)"),
        (lambda a, b, c: c / (tk.tanh(a) + b), "1 / (tanh(a) + b)"),
    ],
)
def test_a_sum_in_a_local_derivative_has_brackets(f, formula):
    assert formula in tk.draw(f, 1.0, 2.0, 3.0, step=1).source

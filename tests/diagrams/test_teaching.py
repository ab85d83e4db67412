"""What a teacher asks of a picture: every number, each branch's share, and one step at a time."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import GALLERY, lines, needs_graphviz, node_places, wires

SHOP = GALLERY["shop"], 100, 2, 150, 3, 1.1


def branching(x, y, z):
    return x * y + x * z


def labels(diagram):
    return {source: label for source, label, _ in wires(diagram)}


def test_integers_are_inputs_with_the_gradients_of_the_book():
    shown = labels(tk.draw(*SHOP))
    names = "apple", "apples", "orange", "oranges", "tax"
    assert [shown[name] for name in names] == [
        "100 | ∇ 2.2", "2 | ∇ 110", "150 | ∇ 3.3", "3 | ∇ 165", "1.1 | ∇ 650",
    ]  # fmt: skip


def test_counts_and_axes_stay_integers_and_are_named_above_the_picture():
    def f(x, scale, rounds, axis, mode):
        for _ in range(rounds):
            x = tk.sin(x)
        return (x * scale).sum(axis) if isinstance(mode, int) else x

    drawn = tk.draw(f, np.ones((2, 2), np.float32), 7, 2, 1, 5)
    assert "With rounds = 2, axis = 1, mode = 5." in " ".join(lines(drawn))
    assert labels(drawn)["scale"].startswith("7 | ∇") and lines(drawn).count("sin") == 2
    assert "float64" not in drawn.source


def test_an_error_of_the_function_itself_is_not_reworded():
    def f(x):
        raise TypeError("takes 1 positional argument")

    with pytest.raises(TypeError) as caught:
        tk.draw(f, 1.0)
    assert "draw(" not in f"{caught.value} {getattr(caught.value, '__notes__', '')}"


def test_a_second_derivative_shows_its_maths_and_no_plumbing():
    second = tk.grad(tk.grad(tk.sin))
    assert wires(tk.draw(second, 2.0, gradients=False)) == [
        ("x", "2", "sin"), ("sin", "0.909", "−x"), ("−x", "−0.909", "output"),
    ]  # fmt: skip
    assert "copy" in lines(tk.draw(second, 2.0, internals=True))


@pytest.mark.parametrize("backward", [False, True])
def test_each_branch_shows_its_share(backward):
    x, y, z = (tk.Tensor(value, requires_grad=True) for value in (2.0, 3.0, 4.0))
    f = branching(x, y, z)
    if backward:
        f.backward()
    assert [label for name, label, _ in wires(tk.draw(f)) if name == "x"] == [
        "2 | ∇ 3 of 7", "2 | ∇ 4 of 7",
    ]  # fmt: skip


def test_an_array_valued_cell_shows_the_gradients_of_the_sum_of_all_its_outputs():
    drawn = tk.draw(lambda h, c: (h * c, c * 3), np.array([1.0, 2.0]), np.array([5.0, 6.0]))
    assert {"[5, 6]", "[4, 5]", "Gradients are of the sum of the output."} <= set(lines(drawn))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.Softmax(1)])
def test_outputs_with_a_fixed_sum_get_gradients_that_are_not_zero(layer):
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
    drawn = tk.draw(layer, x, view="textbook")
    assert float(labels(drawn)["input"].split("∇ rms ")[1]) > 0.01
    assert "randomly weighted" in " ".join(lines(drawn))


@pytest.mark.parametrize("backward", [False, True])
def test_an_exercise_gives_no_gradient_away(backward):
    x, w = tk.Tensor(3.0, requires_grad=True), tk.Tensor(5.0, requires_grad=True)
    y = x * w * 7
    if backward:
        y.backward()
    drawn = tk.draw(y, gradients=False)
    assert not re.search("gradient|∇|>.?35.?<", drawn.source + drawn.mermaid)


def test_each_step_shows_the_chain_rule_and_only_the_gradients_so_far():
    def known(step):
        drawn = tk.draw(branching, 2.0, 3.0, 4.0, step=step)
        return [label for name, label, _ in wires(drawn) if name in "xyz"], lines(drawn)

    assert known(0)[0] == known(1)[0] == ["2", "3", "2", "4"]
    assert known(2)[0] == ["2", "3", "2 | ∇ 4", "4 | ∇ 2"]
    assert " ".join(known(2)[1]).count("x 1 × z = 4 = 4 z 1 × x = 2 = 2") == 1
    assert "The branches meet at x, so their shares add up: 4 + 3 = 7." in known(3)[1]
    with pytest.raises(ValueError, match="has 3"):
        known(4)


@needs_graphviz
def test_no_box_moves_from_step_to_step():
    def offsets(step):
        places = node_places(tk.draw(*SHOP, step=step))
        return np.array([places[name] for name in sorted(places)])[:, :2] - places["n0"][:2]

    np.testing.assert_allclose(offsets(0), offsets(4), atol=1)


UNARY = [tk.sin, tk.cos, tk.tanh, tk.sigmoid, lambda a: 1 - a, lambda a: a**2, lambda a: a / 3]
BINARY = [tk.add, tk.subtract, tk.multiply, tk.maximum]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(UNARY + BINARY), st.integers(1, 3)), min_size=1, max_size=5)
)
def test_every_row_of_every_step_multiplies_out(program):
    def f(x, y, z):
        values = [x, y, z]
        for op, back in program:
            values.append(op(values[-1], values[-back]) if op in BINARY else op(values[-1]))
        return values[-1]

    for step in range(1, len(program) + 1):
        shown = lines(tk.draw(f, 0.3, -0.7, 0.9, step=step))
        rows = [shown[i - 3 : i + 2] for i, text in enumerate(shown) if text == "="]
        assert rows
        for incoming, _, local, _, outgoing in rows:
            a, b, c = (
                float(x.split("= ")[-1].replace("−", "-")) for x in (incoming, local, outgoing)
            )
            assert a * b == pytest.approx(c, rel=0.02)


@pytest.mark.parametrize("recorded", [False, True])
def test_an_op_with_several_results_is_one_box(recorded):
    def f(a):
        values, vectors = tk.linalg.eigh(a)
        return values.sum() + (vectors**2).sum()

    a = tk.Tensor(np.diag([1.0, 2.0]), requires_grad=True)
    drawn = tk.draw(f(a)) if recorded else tk.draw(f, a, depth=9)
    assert lines(drawn).count("eigh") == 1
    assert [target for source, _, target in wires(drawn) if source == "eigh"] == ["sum", "x²"]


def test_scan_and_while_loop_fold_like_any_loop():
    def scanned(xs, w):
        return tk.scan(lambda h, x: (tk.tanh(h * w + x), None), 0.0, xs)[0]

    def halved(x):
        return tk.while_loop(lambda x: x > 1, lambda x: tk.sqrt(x) / 1.01, x)

    assert "×20" in lines(tk.draw(scanned, np.ones(20), 0.5))
    assert lines(tk.draw(halved, 1e30, fold=True)).count("sqrt") == 1
    fused = lines(tk.draw(scanned, np.ones(20), np.ones(()), overlay="fusion"))
    assert fused[fused.index("tanh") + 1].startswith("kernel")


def test_a_checkpoint_shows_its_ops_with_their_gradients():
    drawn = tk.draw(lambda x: tk.checkpoint(lambda x: tk.exp(x * 2), x), 0.0)
    assert labels(drawn) == {"x": "0 | ∇ 2", "× 2": "0 | ∇ 1", "exp": "1 | ∇ 1"}


def test_complex_numbers_are_written_out():
    assert labels(tk.draw(lambda x: abs(x * (3 - 4j)), 1.0))["× 3−4j"].startswith("3−4j")

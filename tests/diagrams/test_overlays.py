import re

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import lines, wires
from tinygrad_ko.diagrams.palette import BLAME, Heat


def fills(diagram):
    """Each box's text and colour."""
    boxes = dict(re.findall(r'(n\d+)[\[(]+"(.*?)"', diagram.mermaid))
    return [(boxes[n], fill) for n, fill in re.findall(r"(n\d+) fill:(#\w+)", diagram.mermaid)]


def lightness(colour):
    return sum(bytes.fromhex(colour[1:]))


def deep(layers):
    init = nn.init.normal(0.02)
    pairs = [(nn.Linear(30, 30, weight_init=init), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def test_vanishing_gradients_fade_toward_the_input():
    drawn = tk.draw(deep(6), np.ones((4, 30), np.float32), overlay="gradients")
    shades = [lightness(fill) for text, fill in fills(drawn) if "Tanh" in text]
    assert len(set(shades)) == 6 and shades == sorted(shades, reverse=True)


def test_a_folded_block_has_a_strip_of_colours():
    drawn = tk.draw(deep(15), np.ones((4, 30), np.float32), overlay="gradients")
    shades = [lightness(x) for x in re.findall(r'BGCOLOR="(#\w+)" WIDTH="14"', drawn.source)]
    assert len(set(shades)) == 15 and shades == sorted(shades, reverse=True)


def test_similar_gradients_get_similar_colours():
    scale = Heat([0.2, 0.3])
    assert abs(lightness(scale.colour(0.2)) - lightness(scale.colour(0.3))) < 40


def test_freed_gradients_are_not_guessed():
    loss = deep(2)(np.ones((4, 30), np.float32)).sum()
    loss.backward()
    with pytest.raises(ValueError, match="retain_graph"):
        tk.draw(loss, overlay="gradients")


@pytest.mark.parametrize("folding", [None, False])
def test_the_op_that_gradcheck_blames_is_red_and_never_hidden(folding):
    @tk.custom_op
    def double(x):
        return 2 * x

    double.vjp(lambda grad, out, x: -2 * grad)

    def f(x):
        for step in range(201):
            x = double(x) if step == 100 else tk.sin(x)
        return x.sum()

    drawn = tk.draw(tk.gradcheck(f, np.array([0.3, 0.5])), fold=folding)
    assert [text for text, fill in fills(drawn) if fill == BLAME] == ["double<br>blamed"]


def test_a_passed_check_has_nothing_to_show():
    with pytest.raises(ValueError, match="No op is blamed"):
        tk.draw(tk.gradcheck(tk.sin, np.ones(2)))


def test_an_anomaly_is_red():
    x = tk.Tensor([1.0, -1.0], requires_grad=True)
    with pytest.raises(tk.AnomalyError) as caught, tk.detect_anomaly(), np.errstate(all="ignore"):
        tk.log(x * 2).sum()
    assert [text for text, fill in fills(tk.draw(caught.value)) if fill == BLAME] == [
        "log<br>blamed"
    ]


def test_the_backward_graph_ends_in_the_gradients():
    x, w = tk.Tensor(2.0, requires_grad=True), tk.Tensor(3.0, requires_grad=True)
    y = x * w
    assert set(wires(tk.draw(y, overlay="backward"))) >= {
        ("∂y/∂y", "∇ 1", "×"),
        ("×", "∇ 3", "∂y/∂x"),
        ("×", "∇ 2", "∂y/∂w"),
    }


def test_ops_of_one_kernel_share_a_colour():
    def f(x):
        return tk.tanh(tk.exp(x)).sum(0) @ x.T

    x = np.ones((64, 64), np.float32)
    kernels = {op.name: op.kernels for op in tk.jit(f).explain(x).ops}
    drawn = tk.draw(f, x, overlay="fusion")
    colours = {text.partition("<br>")[0]: fill for text, fill in fills(drawn)}
    assert colours["exp"] == colours["tanh"] != colours["#64;"]
    assert {f"kernel {kernels['exp'][-1]}", "free"} <= set(lines(drawn))


def test_fusion_of_a_training_step_shows_the_updates():
    model = nn.Linear(4, 2)
    optimizer = nn.optim.SGD(model.parameters(), lr=0.1)

    @tk.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    drawn = tk.draw(step, np.ones((3, 4), np.float32), overlay="fusion")
    assert {"new weight", "new bias"} <= set(lines(drawn))

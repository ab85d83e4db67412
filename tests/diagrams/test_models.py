import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import lines, wires

X = np.ones((4, 8), np.float32)


class Residual(nn.Module):
    def __init__(self):
        self.up, self.drop, self.down = nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.drop(self.up(x)))


class Net(nn.Module):
    def __init__(self, blocks):
        self.blocks, self.head = [Residual() for _ in range(blocks)], nn.Linear(8, 2)

    def forward(self, pixels):
        for block in self.blocks:
            pixels = block(pixels)
        return self.head(pixels)


def test_the_model_view_has_names_shapes_counts_and_the_residual_wire():
    drawn = tk.draw(Net(1), X)
    assert {"Net, 298 params", "blocks.0", "Residual, 280 params", "144 params"} <= set(
        lines(drawn)
    )
    assert wires(drawn) == [
        ("pixels", "", "up"),
        ("up", "4×16", "drop"),
        ("drop", "4×16", "down"),
        ("pixels", "", "+"),
        ("down", "4×8", "+"),
        ("+", "4×8", "head"),
        ("head", "4×2", "output"),
    ]


def test_depth_opens_and_closes_modules():
    def shown(depth):
        return {"Net", "blocks.0", "up", "weight"} & set(lines(tk.draw(Net(1), X, depth=depth)))

    assert shown(0) == {"Net"}
    assert shown(1) == {"blocks.0"}
    assert shown(2) == {"blocks.0", "up", "weight"}
    assert "linear" in lines(tk.draw(Net(1), X, depth=3))


def test_equal_blocks_fold():
    shown = lines(tk.draw(Net(12), X))
    assert {"×12", "blocks.0 … blocks.11"} <= set(shown) and shown.count("up") == 1


def test_random_draws_are_not_wired_to_each_other():
    drawn = tk.draw(nn.Sequential(nn.Dropout(), nn.Dropout()), X)
    assert [label for _, label, _ in wires(drawn)] == ["", "4×8", "4×8"]


def test_a_recorded_graph_knows_its_modules_and_parameters():
    model = nn.Sequential(nn.Linear(8, 3), nn.Tanh())
    loss = model(X).sum()
    assert {"X", "0: Linear", "weight", "bias", "1: Tanh", "loss"} <= set(lines(tk.draw(loss)))


def test_a_module_with_two_results_has_two_wires():
    class Split(nn.Module):
        def forward(self, x):
            return x[:, :3], x[:, 3:]

    split = Split()
    drawn = tk.draw(lambda x: split(x), X, depth=0, view="model")
    assert wires(drawn)[1:] == [("Split", "4×3", "output[0]"), ("Split", "4×5", "output[1]")]


@pytest.mark.parametrize("args", [(), (np.ones((1, 2)), "model.svg")])
def test_arguments_that_do_not_fit_get_the_right_call(args):
    with pytest.raises(TypeError, match=r"draw\(model, x, to="):
        tk.draw(nn.Linear(2, 2), *args)

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import GALLERY, lines, needs_graphviz, svg, texts, wires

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


def test_open_opens_just_the_named_modules_and_takes_them_out_of_a_repeat():
    shown = lines(tk.draw(Net(12), X, open=["blocks.5.up"]))
    assert {"blocks.5", "down", "linear", "blocks.6 … blocks.11"} <= set(shown)
    assert shown.count("up") == shown.count("linear") == 1
    with pytest.raises(ValueError, match="nearest names are blocks.0"):
        tk.draw(Net(1), X, open="block.0")


def test_an_open_transformer_layer_shows_attention_and_no_random_bits():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32), np.ones((5, 2, 16), np.float32)
    shown = " ".join(lines(tk.draw(layer, x, depth=3)))
    assert "softmax" in shown and "not shown" not in shown and "random_" not in shown
    plain, whole = (tk.draw(nn.Dropout(), x, depth=3, internals=each) for each in (False, True))
    assert "uint" in whole.source and "uint" not in plain.source


def test_plain_layers_are_closed_before_anything_is_summarised():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32), np.ones((5, 2, 16), np.float32)
    shown = lines(tk.draw(layer, x, depth=3, max_nodes=28))
    assert "attention" in shown and "layer_norm" not in shown and "not shown" not in " ".join(shown)


def test_a_resnet_shows_a_skip_and_its_kernel_sizes_and_strides():
    drawn = tk.draw(GALLERY["ResNet"]().eval(), np.ones((1, 3, 32, 32), np.float32))
    assert {"7×7, stride 2", "3×3, stride 2", "3×3"} <= set(lines(drawn))
    assert [target for _, _, target in wires(drawn)].count("+") == 2


@needs_graphviz
def test_all_the_skips_of_a_u_net_are_wires_across_a_u():
    drawn = tk.draw(GALLERY["UNet"](2).eval(), np.ones((1, 3, 16, 16), np.float32))
    places = {}
    for text, element in texts(svg(drawn)):
        places.setdefault(text, []).append((float(element.get("x")), float(element.get("y"))))
    assert 'shape="cds"' not in drawn.source  # no wire ends in a tag
    for level, (right, height) in enumerate(sorted(places["concat"], key=lambda place: place[1])):
        ((left, own_height),) = places[f"down.{level}"]
        assert left < right and own_height == pytest.approx(height, abs=2)


@needs_graphviz
@pytest.mark.parametrize(("options", "along"), [({"wrap": False}, "x"), ({"direction": "TB"}, "y")])
def test_one_line_in_either_direction(options, along):
    model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(8, 24)))
    shown = texts(svg(tk.draw(model, X, **options)))
    places = [float(element.get(along)) for text, element in shown if text.endswith(": Linear")]
    order = [int(text.partition(":")[0]) for text, _ in shown if text.endswith(": Linear")]
    assert [n for _, n in sorted(zip(places, order, strict=True))] == list(range(16))


def test_a_closed_block_goes_by_its_largest_window():
    block = nn.Sequential(nn.Conv2d(1, 1, 11), nn.Conv2d(1, 1, 3))
    model = nn.Sequential(block, nn.Flatten())
    text = tk.draw(model, np.ones((1, 1, 16, 16), np.float32), depth=1).mermaid
    assert "11×11" in text and "3×3" not in text

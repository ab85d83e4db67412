import runpy
from pathlib import Path

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import GALLERY
from tests.onnx.running import Exported, noise

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def export(tmp_path):
    return lambda *args, **options: Exported(tmp_path / "모델.onnx", *args, **options)


def with_statistics(model, x):
    """After one batch in training, so that batch normalisation is not the identity."""
    with tk.no_grad(), tk.numpy_only():
        model(x)
    return model.eval()


@pytest.mark.slow
def test_resnet_18(export):
    model = with_statistics(GALLERY["ResNet"](), noise(2, 3, 64, 64))
    exported = export(model, noise(1, 3, 64, 64))
    exported.assert_agrees(noise(3, 3, 64, 64))
    assert {"Conv", "BatchNormalization", "MaxPool", "Gemm"} <= exported.kinds
    assert "Pad" not in exported.kinds
    assert "stages.3.1.conv2.weight" in {x.name for x in exported.proto.graph.initializer}


def test_u_net(export):
    exported = export(with_statistics(GALLERY["UNet"](4), noise(2, 3, 32, 32)), noise(2, 3, 32, 32))
    exported.assert_agrees(noise(1, 3, 32, 32))
    exported.assert_agrees(noise(7, 3, 32, 32))
    assert "ConvTranspose" in exported.kinds


def test_gpt_2_at_another_batch_size_and_length(export):
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_head": 2, "n_layer": 2}
    model = runpy.run_path(str(EXAMPLES / "distilgpt2.py"))["GPT2"](
        sizes | {"layer_norm_epsilon": 1e-5}
    )
    for weight in model.parameters():
        weight.data = weight + 0.3 * noise(*weight.shape)
    tokens = np.random.default_rng(0).integers(50, size=(9, 8))
    exported = export(model.eval(), tokens[:1], varying={"tokens": [0, 1]})
    for batch in (tokens, tokens[:2, :3], tokens[:1, :1]):
        exported.assert_agrees(batch)
    assert {"LayerNormalization", "Gelu", "Softmax"} <= exported.kinds


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_are_onnx_s_own(export, kind):
    model = getattr(nn, kind)(3, 5, 2, batch_first=True, bidirectional=True)
    exported = export(model, noise(1, 6, 3))
    exported.assert_agrees(noise(4, 6, 3))
    assert kind in exported.kinds and "Loop" not in exported.kinds


def test_an_lstm_with_time_first_and_a_given_state(export):
    def args(steps, batch):
        return noise(steps, batch, 3), (noise(1, batch, 5), -noise(1, batch, 5))

    model = nn.LSTM(3, 5)
    export(model, *args(6, 2)).assert_agrees(*args(9, 2))  # the states' first axis stays 1
    varying = {"input": [0, 1], "hx_0": [1], "hx_1": [1]}
    export(model, *args(6, 2), varying=varying).assert_agrees(*args(1, 7))


def written(x):
    y = tk.zeros((len(x), 5), dtype=np.float32)
    y[:, 1::2] = x[:, :2]
    y[-1] += 1
    return y


FUNCTIONS = [
    written,
    lambda x: x.reshape(len(x) * 2, -1)[1 : len(x)],
    lambda x: x.sum() / len(x) + x.mean(0),
    lambda x: x[np.arange(len(x)), x.argmax(1)],
    lambda x: tk.concatenate([x, np.ones((len(x), 1), np.float32)], 1)[::-1] @ noise(5, 2),
    lambda x: tk.softmax(x @ x.T),
    lambda x: nn.functional.pad(x[:, None], (1, 2), "reflect"),
    lambda x: tk.scan(lambda h, row: (tk.tanh(h + row), h * 2), x[0], x, reverse=True),
    lambda x: tk.scan(lambda h, t: (h * 0.5 + t[:, None], None), x, x.T)[0],
    lambda x: tk.while_loop(lambda y: abs(y).max() < 50, lambda y: y * 2 + x, x),
    lambda x: tk.cond(x[0, 0] > 0, tk.exp, lambda y: y - x.mean(), x),
    tk.vmap(lambda row: tk.outer(row, row)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_what_depends_on_the_batch_size_follows_it(export, function):
    exported = export(function, noise(2, 4))
    for size in (1, 3, 16):
        exported.assert_agrees(noise(size, 4))
        exported.assert_agrees(-noise(size, 4))


def test_inputs_of_different_lengths_vary_apart_and_keep_their_names(export):
    def distances(points, centres, power):
        return {"near": ((points[:, None] - centres) ** power).sum(-1).reshape(-1)}

    exported = export(distances, noise(5, 2), noise(3, 2), 2)
    exported.assert_agrees(noise(2, 2), noise(9, 2), 2)
    graph = exported.proto.graph
    assert [x.name for x in (*graph.input, *graph.output)] == ["points", "centres", "near"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(tk.tanh(row) for row in x),
        lambda x: x * len(x) ** -0.5,
        lambda x: x[: len(x) // 2 + 1],
        lambda x: x[: len(x) // 8 + 1],
        lambda x: x[: min(len(x), 20)],
        lambda x: np.tri(len(x), dtype=np.float32) @ x,
        lambda x: tk.exp(x) if len(x) == 1 else tk.sin(x),
    ],
)
def test_what_holds_for_one_size_alone_takes_no_other(export, function):
    with pytest.warns(UserWarning, match="first axis of x is fixed at 1"):
        exported = export(function, noise(1, 4))
    exported.assert_agrees(noise(1, 4))
    with pytest.raises(Exception, match="invalid dimensions"):
        exported.run(noise(2, 4))
    with pytest.raises(ValueError, match="cannot vary"):
        export(function, noise(1, 4), varying={"x": [0]})


def test_the_export_is_for_evaluation_and_changes_nothing(export):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    model[1].eval()
    exported = export(model, noise(3, 4))
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert model[1].running_mean.tolist() == [0] * 4
    model.eval()
    exported.assert_agrees(noise(5, 4))


class Counting(nn.Module):
    def __init__(self):
        self.register_buffer("total", tk.zeros(()))

    def forward(self, x):
        self.total += x.sum()
        return x + self.total


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: tk.linalg.inv(x @ x.T), "inv"),
        (lambda x: tk.custom_op(np.tanh)(x), "tanh"),
        (lambda x: x if x.sum() > 0 else -x, "`if`"),
        (lambda x: x[x > 0], "a boolean index"),
        (lambda x: x + tk.randn(4), "a random draw"),
        (Counting(), "a change to total"),
    ],
)
def test_a_refusal_names_the_op_and_the_line_and_leaves_no_file(tmp_path, function, what):
    with pytest.raises(ValueError, match=rf"Cannot export {what}.*test_export.py:\d+: .*x"):
        nn.export_onnx(function, noise(3, 4), to=tmp_path / "f.onnx")
    assert not list(tmp_path.iterdir())


def test_a_users_composite_is_not_taken_for_one_of_ours(export):
    @tk.composite(name="gelu")
    def mine(x):
        return x * 3

    export(lambda x: mine(x), noise(2, 4)).assert_agrees(noise(3, 4))


@pytest.mark.slow
def test_distilgpt2_with_its_published_weights(export):
    hub = pytest.importorskip("huggingface_hub")
    try:
        weights = hub.hf_hub_download(
            "distilbert/distilgpt2", "model.safetensors", local_files_only=True
        )
    except OSError:
        pytest.skip("needs distilgpt2 in the cache, where docs/examples/distilgpt2.py puts it")
    model = runpy.run_path(str(EXAMPLES / "distilgpt2.py"))["load"](Path(weights).parent)
    tokens = np.random.default_rng(0).integers(50257, size=(3, 12))
    export(model, tokens[:1]).assert_agrees(tokens)


def test_a_comparison_keeps_an_integer_that_the_dtype_cannot_hold(tmp_path):
    labels = np.array([0, 44, 156, 255], np.uint8)
    exported = Exported(tmp_path / "f.onnx", lambda x: (x != -100, x < 300), labels)
    exported.assert_agrees(labels)

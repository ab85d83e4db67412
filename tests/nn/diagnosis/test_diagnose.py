import copy

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F


@pytest.fixture(autouse=True)
def seeded():
    tk.manual_seed(0)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def stack(init, activation, depth=10, width=64, **options):
    layers = (
        (nn.Linear(width, width, weight_init=init, **options), activation()) for _ in range(depth)
    )
    return nn.Sequential(*(module for pair in layers for module in pair))


@pytest.mark.parametrize(
    ("init", "activation", "first", "last", "verdict"),
    [
        ("zeros", nn.Tanh, 0, (0, 0), "symmetric"),
        (nn.init.normal(0.01), nn.Tanh, 0.214, (2.7e-7, 3.1e-7), "vanishing"),
        (nn.init.normal(1), nn.Tanh, 0.982, (0.981, 0.983), "saturated"),
        ("lecun", nn.Tanh, 0.627, (0.218, 0.234), "healthy"),
        ("lecun", nn.ReLU, 0.583, (0.017, 0.035), "vanishing"),
        ("he", nn.ReLU, 0.825, (0.55, 1.1), "healthy"),
    ],
)
def test_the_ten_layer_experiment(init, activation, first, last, verdict):
    found = nn.diagnose(stack(init, activation, width=500, bias=False), normal(1000, 500))
    assert found.verdict == verdict and len(found.layers) == 10
    assert found.layers[0].std == pytest.approx(first, rel=0.01)
    assert last[0] <= found.layers[-1].std <= last[1]
    assert ("nn.init." in found.advice) == (verdict != "healthy")
    growth = found.layers[0].weight_gradient / (found.layers[-1].weight_gradient or 1)
    if verdict == "saturated":
        assert 1e4 < growth < 1e6
    elif verdict != "symmetric":
        assert 0.3 < growth < 3


@pytest.mark.parametrize(
    ("make", "scale", "verdict", "advice"),
    [
        (lambda: stack(nn.init.normal(1), nn.ReLU), 1, "exploding", "he_normal"),
        (lambda: stack(nn.init.normal(1e6), nn.GELU), 1, "exploding", "he_normal"),
        (lambda: stack(nn.init.normal(0.3), nn.Identity), 1, "exploding", "lecun_normal"),
        (lambda: stack("he", nn.ReLU, bias_init=nn.init.constant(-9)), 1, "dead", "biases"),
        (lambda: stack(nn.init.constant(0.02), nn.ReLU, 3), 1, "symmetric", "he_normal"),
        (lambda: stack("zeros", nn.ReLU, 2), 1, "symmetric", "he_normal"),
        (lambda: stack("lecun", nn.Sigmoid), 1, "vanishing", "quarter"),
        (lambda: stack("lecun", nn.Tanh, 2), 100, "saturated", "Standardise the input"),
        (lambda: stack(nn.init.normal(1e-6), nn.ReLU), 1, "vanishing", "he_normal"),
        (lambda: stack(nn.init.normal(0.05), nn.ReLU, bias_init="normal"), 1, "vanishing", "he_"),
        (
            lambda: stack("he", nn.ReLU, 2).append(nn.Linear(64, 3, weight_init="zeros")),
            1,
            "healthy",
            "",
        ),
        (lambda: stack("he", nn.ReLU, 2).requires_grad_(False), 1, "healthy", ""),
        (lambda: nn.Linear(64, 1), 1, "healthy", ""),
    ],
)
def test_verdicts(make, scale, verdict, advice):
    found = nn.diagnose(make(), scale * normal(100, 64))
    assert found.verdict == verdict and advice in found.advice


class ByHand(nn.Module):
    """No layer modules, weights the other way round, and writes in place."""

    def __init__(self, like):
        self.weights = [nn.Parameter(layer.weight.numpy().T) for layer in like[::2]]

    def forward(self, x, gain):
        for weight in self.weights:
            x = tk.tanh(x @ weight)
            x *= gain
        return {"extra": None, "output": x}


def test_functions_are_seen_like_modules():
    model, x = stack("lecun", nn.Tanh, 3), normal(50, 64)
    pairs = zip(
        nn.diagnose(ByHand(model), (x, 1.0)).layers, nn.diagnose(model, x).layers, strict=True
    )
    for found, expected in pairs:
        assert found.activation == "tanh"
        assert (found.std, found.gradient) == pytest.approx((expected.std, expected.gradient))
    assert nn.diagnose(ByHand(model), (x, 0.01)).layers[0].std == pytest.approx(0.63, abs=0.03)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(-1)])
def test_gradients_are_those_of_the_loss(head):
    model, x, t = stack("he", nn.ReLU, 2).append(nn.Linear(64, 3)), normal(9, 64), np.arange(9) % 3
    with tk.no_grad():
        found = nn.diagnose(nn.Sequential(model, head), x, t)
    F.cross_entropy(model(x), t).backward()
    expected = [np.sqrt(np.mean(layer.weight.grad.numpy() ** 2)) for layer in model[::2]]
    assert [layer.weight_gradient for layer in found.layers] == pytest.approx(expected, rel=1e-5)


class Residual(nn.Module):
    def __init__(self, branch):
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def convolutional(init, *extra):
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, weight_init=init)
        return nn.Sequential(convolution, *(make(outputs) for make in extra), nn.ReLU())

    return nn.Sequential(
        *(block(1, 8), nn.MaxPool2d(2), block(8, 16), Residual(block(16, 16)), block(16, 12)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


@pytest.mark.parametrize("init", ["he", "lecun"])
@pytest.mark.parametrize("normalised", [False, True])
def test_sound_convolutional_networks_are_healthy(init, normalised):
    model = convolutional(init, *[nn.BatchNorm2d] * normalised)
    found = nn.diagnose(model, normal(8, 1, 14, 14), np.arange(8))
    assert found.verdict == "healthy"
    assert [layer.units for layer in found.layers] == [8, 16, 16, 12, 32, 10]


@pytest.mark.parametrize(
    ("init", "verdict"),
    [("zeros", "symmetric"), (nn.init.normal(0.01), "vanishing"), ("normal", "exploding")],
)
def test_unsound_convolutional_networks_are_not(init, verdict):
    assert nn.diagnose(convolutional(init), normal(8, 1, 14, 14)).verdict == verdict


class Language(nn.Module):
    def __init__(self, body, init):
        self.tokens = nn.Embedding(20, 32, weight_init=init)
        self.positions = nn.Parameter(0.02 * normal(12, 32))
        self.body, self.norm, self.head = body, nn.LayerNorm(32), nn.Linear(32, 20)

    def forward(self, tokens):
        x = self.body(self.tokens(tokens) + self.positions)
        return self.head(self.norm(x[0] if isinstance(x, tuple) else x))


TOKENS = np.random.default_rng(0).integers(0, 20, (6, 12))


@pytest.mark.parametrize("init", ["lecun", nn.init.normal(0.02)])
@pytest.mark.parametrize("norm_first", [False, True])
def test_sound_transformers_are_healthy(norm_first, init):
    options = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
    blocks = [nn.TransformerEncoderLayer(32, 4, 64, weight_init=init, **options) for _ in range(6)]
    found = nn.diagnose(Language(nn.Sequential(*blocks), init), TOKENS, TOKENS)
    assert found.verdict == "healthy"
    assert sum(layer.activation == "gelu" for layer in found.layers) == 6


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_sound_recurrent_networks_are_healthy(kind):
    model = Language(getattr(nn, kind)(32, 32, num_layers=3, batch_first=True), "normal")
    found = nn.diagnose(model, TOKENS)
    assert found.verdict == "healthy" and len(found.layers) == 8
    hidden = model.body(model.tokens(TOKENS) + model.positions)[0].numpy()
    assert found.layers[-2].std == pytest.approx(hidden.std())


@pytest.mark.parametrize("kind", ["RNNCell", "LSTMCell", "GRUCell"])
def test_cells_in_a_loop_are_healthy(kind):
    class Looping(nn.Module):
        def __init__(self):
            self.cells, self.head = [getattr(nn, kind)(16, 16) for _ in range(3)], nn.Linear(16, 2)

        def forward(self, sequence):
            states = [None] * 3
            for x in sequence:
                for place, cell in enumerate(self.cells):
                    states[place] = cell(x, states[place])
                    x = states[place][0] if kind == "LSTMCell" else states[place]
            return self.head(x)

    found = nn.diagnose(Looping(), normal(30, 8, 16))
    assert found.verdict == "healthy" and len(found.layers) == 7


def test_the_model_is_left_as_it_was_found():
    class Counting(nn.Sequential):
        def forward(self, x):
            self.calls += 1
            self.seen.append(x)
            x += 1
            return super().forward(x)

    model = Counting(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))
    model.calls, model.seen = 0, []
    x = tk.Tensor(normal(5, 4))
    model[0].weight.grad = np.ones((8, 4))
    before, random_state = copy.deepcopy(model.state_dict()), tk.get_rng_state().item()
    nn.diagnose(model, x)
    with pytest.raises(ValueError, match="7"):
        nn.diagnose(model, x, np.full(5, 7))
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), before[name].numpy())
    assert (model.calls, model.seen, model.training) == (0, [], True)
    assert tk.get_rng_state().item() == random_state and (x.numpy() == normal(5, 4)).all()
    assert (model[0].weight.grad.numpy() == 1).all() and model[4].weight.grad is None


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="no weight matrix"):
        nn.diagnose(nn.ReLU(), normal(2, 2))
    with pytest.raises(ValueError, match="without NaN"):
        nn.diagnose(nn.Linear(1, 1), np.array([[np.nan]]))


def test_it_prints_and_plots(tmp_path):
    found = nn.diagnose(stack(nn.init.normal(1e3), nn.ReLU, 14), normal(20, 64))
    lines = str(found).splitlines()
    assert len(lines) == 17 and lines[-2].startswith("exploding")
    assert len(found.plot(tmp_path / "plot.png").axes) == 3 + 12
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_only_a_module_is_diagnosed():
    with pytest.raises(TypeError, match="nn.Module, not a function"):
        nn.diagnose(lambda x: x, np.ones((3, 2)))


def test_a_learnt_slope_is_an_activation():
    model = nn.Sequential(nn.Linear(4, 8), nn.PReLU(8), nn.Linear(8, 3))
    found = nn.diagnose(model, np.random.default_rng(0).normal(size=(50, 4)))
    assert [layer.activation for layer in found.layers] == ["prelu", None]

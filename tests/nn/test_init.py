import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import init

FAN_IN, FAN_OUT = 40 * 9, 80 * 9


@pytest.mark.parametrize(
    ("spec", "variance", "bounded"),
    [
        ("lecun", 1 / FAN_IN, False),
        ("xavier", 2 / (FAN_IN + FAN_OUT), False),
        ("xavier_uniform", 2 / (FAN_IN + FAN_OUT), True),
        ("he", 2 / FAN_IN, False),
        (init.he_uniform(), 2 / FAN_IN, True),
        (init.normal(0.01), 1e-4, False),
        (init.uniform(-1, 1), 1 / 3, True),
    ],
)
def test_variance(spec, variance, bounded):
    tk.manual_seed(0)
    weight = nn.Conv2d(40, 80, 3, weight_init=spec).weight.numpy()
    assert np.mean(weight**2) == pytest.approx(variance, rel=0.03)
    assert (abs(weight).max() <= np.sqrt(3.001 * variance)) == bounded


def test_defaults_and_seeding():
    tk.manual_seed(1)
    first, second = nn.Linear(400, 100), nn.Linear(400, 100)
    tk.manual_seed(1)
    assert nn.Linear(400, 100).weight.tolist() == first.weight.tolist() != second.weight.tolist()
    assert first.weight.dtype == np.float32
    assert first.weight.numpy().var() == pytest.approx(1 / 400, rel=0.03)
    assert not first.bias.any()


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2)])
def test_orthogonal(shape):
    matrix = init.orthogonal(2)(shape, np.random.default_rng(0)).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2)


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (nn.Linear, (2, 2)), (nn.Conv1d, (2, 2, 2)), (nn.ConvTranspose2d, (2, 2, 2)),
        (nn.LSTM, (2, 2, 2)), (nn.RNN, (2, 2)), (nn.GRUCell, (2, 2)), (nn.RNNCell, (2, 2)),
        (nn.LayerNorm, (2,)), (nn.GroupNorm, (1, 2)), (nn.BatchNorm2d, (2,)),
        (nn.MultiheadAttention, (2, 1)), (nn.TransformerEncoderLayer, (2, 1, 2)),
    ],
)  # fmt: skip
def test_every_layer_takes_the_users_initializers(kind, args):
    def sevens(shape, rng):
        return np.full(shape, 7)

    layer = kind(*args, weight_init=sevens, bias_init=init.constant(3), dtype=np.float64)
    for name, parameter in layer.named_parameters():
        assert parameter.dtype == np.float64
        assert name.startswith("norm") or (parameter == (7 if "weight" in name else 3)).all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("hee", "he_normal"),
        (init.he_normal, "call it"),
        (lambda shape, rng: np.ones(shape[::-1]), r"\(2, 3\) gave \(3, 2\)"),
    ],
)
def test_wrong_initializers_are_explained(spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Linear(3, 2, weight_init=spec)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("normal_", {"mean": 1, "std": 0.02}), ("uniform_", {"a": -2}), ("zeros_", {}),
        ("ones_", {}), ("constant_", {"val": 3}), ("xavier_normal_", {}), ("orthogonal_", {}),
        ("xavier_uniform_", {"gain": 2}), ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ],
)  # fmt: skip
def test_in_place_forms_draw_like_pytorchs(name, options):
    torch = pytest.importorskip("torch")
    tk.manual_seed(0), torch.manual_seed(0)
    ours = getattr(init, name)(nn.Conv2d(40, 80, 3).weight, **options).numpy()
    theirs = getattr(torch.nn.init, name)(torch.empty(ours.shape), **options).numpy()
    levels = [0.02, 0.25, 0.75, 0.98]
    np.testing.assert_allclose(
        np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.08 * theirs.std()
    )


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (0.4, 0.6), (30, 31), (-np.inf, -3)])
def test_trunc_normal_has_the_truncated_distribution(a, b):
    from scipy import stats

    tk.manual_seed(0)
    draws = nn.init.trunc_normal_(tk.empty(4000), 0.5, 0.7, a, b).numpy()
    expected = stats.truncnorm((a - 0.5) / 0.7, (b - 0.5) / 0.7, 0.5, 0.7)
    assert stats.kstest(draws, expected.cdf).pvalue > 0.01


def test_eye_and_dirac_pass_their_input_on():
    dense, conv, x = nn.Linear(4, 4), nn.Conv1d(4, 4, 3, padding=1, groups=2), tk.randn(1, 4, 4)
    nn.init.eye_(dense.weight), nn.init.dirac_(conv.weight, groups=2)
    assert dense(x).tolist() == conv(x).tolist() == x.tolist()

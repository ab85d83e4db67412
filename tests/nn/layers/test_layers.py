"""What comparing with PyTorch does not show: randomness, extreme values and errors."""

import inspect
import re

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F
from tests.nn.layers.table import ROWS

pytestmark = pytest.mark.filterwarnings("error")


def test_every_layer_has_a_row():
    layers = {name for name, kind in vars(nn.layers).items() if inspect.isclass(kind)}
    containers = {"ModuleList", "ModuleDict", "ParameterList", "ParameterDict"}
    assert layers - containers == {row.name for row in ROWS}


@pytest.mark.parametrize(
    ("layer", "shared"),
    [(nn.Dropout(0.25), ()), (nn.Dropout1d(0.25), 2), (nn.Dropout2d(0.25), (1, 2))],
)
def test_dropout(layer, shared):
    x = tk.Tensor(np.ones((8000, 3, 2), np.float32), requires_grad=True)
    tk.manual_seed(0)
    out = layer(x)
    out.sum().backward()
    assert set(np.unique(out.numpy())) == {0, np.float32(4 / 3)}
    assert out.mean().item() == pytest.approx(1, abs=0.02)
    assert np.ptp(out.numpy(), axis=shared).max() == 0
    np.testing.assert_array_equal(x.grad.numpy(), out.numpy())
    assert not np.array_equal(layer(x).numpy(), out.numpy())
    tk.manual_seed(0)
    np.testing.assert_array_equal(tk.jit(layer)(x.numpy()), out.numpy())


def test_dropping_everything_drops_infinities_too():
    with np.errstate(invalid="ignore"):
        assert F.dropout(np.array([np.inf, 1]), 1).tolist() == [0, 0]


@pytest.mark.parametrize(
    "layer", [nn.LSTM(4, 4, 2, dropout=0.5), nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5)]
)
def test_inner_dropout_acts_in_training_only(layer):
    def repeats():
        first, second = (layer(np.ones((3, 2, 4), np.float32))[0].numpy() for _ in range(2))
        return np.array_equal(first, second)

    assert not repeats()
    layer.eval()
    assert repeats()


def test_is_causal_needs_no_mask():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, 0.0), np.arange(24.0).reshape(3, 2, 4) % 5
    expected = layer(x, src_mask=~np.tri(3, dtype=bool))
    np.testing.assert_array_equal(layer(x, is_causal=True).numpy(), expected.numpy())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "activation", [F.elu, F.silu, F.softplus, F.gelu, lambda x: F.gelu(x, "tanh")]
)
def test_activations_far_from_zero(activation, dtype):
    x = tk.Tensor([-1e4, 1e4], requires_grad=True, dtype=dtype)
    out = activation(x)
    out.sum().backward()
    assert out.tolist() == [-1 if activation is F.elu else 0, 1e4]
    assert x.grad.tolist() == [0, 1]


@pytest.mark.parametrize("layer", [nn.RNN(2, 3), nn.GRU(2, 3), nn.LSTM(2, 3), nn.Linear(2, 3)])
def test_nan_in_unused_steps_does_not_reach_the_weights(layer):
    def gradients(x):
        out = layer(x)
        return tk.gradients((out[0] if type(out) is tuple else out)[:2].sum(), layer.parameters())

    x = np.ones((4, 1, 2), np.float32)
    x[2:] = np.nan
    for grad, expected in zip(gradients(x), gradients(x[:2]), strict=True):
        np.testing.assert_allclose(grad.numpy(), expected.numpy(), rtol=1e-5)


def test_layer_norm_far_from_the_origin():
    x = np.float32([1, 2, 3, 4])
    np.testing.assert_allclose(F.layer_norm(x + 2**20, 4), F.layer_norm(x, 4), rtol=1e-6)


@pytest.mark.parametrize(
    ("given", "result"), [("f4", "f4"), ("f8", "f8"), ("i8", "f4"), ("u1", "f4"), ("?", "f4")]
)
@pytest.mark.parametrize("layer", [nn.Linear(3, 2), nn.Conv1d(2, 2, 2), nn.LayerNorm(3)])
def test_dtypes(layer, given, result):
    out = layer(np.ones((2, 2, 3), given))
    assert out.dtype == result
    assert tk.gradients(out.sum(), layer.weight)[0].dtype == np.float32


def test_empty_batches():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3))
    x = tk.zeros((0, 1, 6, 6), np.float32).requires_grad_()
    out = model(x)
    out.sum().backward()
    assert (out.shape, x.grad.shape) == ((0, 3), x.shape)
    assert not model[0].weight.grad.any()


def test_inputs_are_left_alone():
    x = np.ones((2, 4, 3, 3), np.float32)
    x.flags.writeable = False
    for layer in (
        nn.Conv2d(4, 4, 1),
        nn.AvgPool2d(1),
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.Linear(3, 3),
    ):
        layer(x)
    assert (x == 1).all()


def test_embedding_from_pretrained():
    layer = nn.Embedding.from_pretrained([[1, 2], [3, 4]])
    assert layer([1, 1, 0]).tolist() == [[3, 4], [3, 4], [1, 2]]
    assert not layer.weight.requires_grad
    assert nn.Embedding(3, 2, padding_idx=1).weight[1].tolist() == [0, 0]


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(3, 2)(zeros(5, 4)), "(5, 4) does not fit a weight of shape (2, 3)"),
        (lambda: nn.Linear(3.0, 2), "whole numbers"),
        (lambda: nn.Conv2d(3, 2, 3)(zeros(1, 8, 8, 3)), "takes 3 channels"),
        (lambda: nn.Conv2d(1, 2, 3)(zeros(8, 8)), "(N, C, H, W) or (C, H, W)"),
        (lambda: nn.Conv2d(1, 2, 5)(zeros(1, 4, 4)), "spans (5, 5) does not fit"),
        (lambda: nn.Conv2d(3, 2, 3, groups=2), "split into 2 groups"),
        (lambda: nn.Conv2d(1, 1, 3, stride=0), "stride is a whole number"),
        (lambda: nn.Conv1d(1, 1, 3, 2, "same")(zeros(1, 5)), "with stride 1"),
        (lambda: nn.MaxPool2d(2, padding=2)(zeros(1, 4, 4)), "more than half"),
        (lambda: nn.BatchNorm1d(3)(zeros(1, 3)), "one value per channel"),
        (lambda: nn.BatchNorm2d(3)(zeros(2, 3)), "takes (N, C, H, W) with C = 3"),
        (lambda: nn.LayerNorm(3)(zeros(3, 1)), "does not end in (3,)"),
        (lambda: nn.Embedding(3, 2)([0, -1]), "Index -1 is out of range"),
        (lambda: nn.Embedding(3, 2)([3]), "Index 3 is out of range"),
        (lambda: nn.Embedding(3, 2)([1.0]), "integer indices"),
        (lambda: nn.LSTM(3, 2)(zeros(4, 1, 2)), "takes (T, N, 3)"),
        (lambda: nn.LSTM(3, 2)(zeros(4, 1, 3), zeros(1, 1, 2)), "a pair (h, c)"),
        (lambda: nn.GRU(3, 2)(zeros(4, 5, 3), zeros(1, 1, 2)), "must have shape (1, 5, 2)"),
        (lambda: nn.GRUCell(3, 2)(zeros(5, 3), zeros(1, 2)), "has shape (5, 2), not (1, 2)"),
        (lambda: nn.MultiheadAttention(5, 2), "split into 2 heads"),
        (lambda: F.scaled_dot_product_attention(*[zeros(2, 3)] * 4), "mask of shape (2, 3)"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=re.escape(message)):
        mistake()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either size or scale_factor"),
        ({"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ({"scale_factor": 0.1}, "cannot be scaled"),
        ({"size": 2, "mode": "linear"}, "nearest, nearest-exact, area, bilinear, bicubic; not"),
        ({"size": 2, "align_corners": True}, "no meaning"),
    ],
)
def test_mistakes_in_interpolation_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.Upsample(**options)(np.zeros((1, 1, 3, 3)))


def test_alpha_dropout_keeps_mean_and_variance():
    tk.manual_seed(0)
    out = nn.AlphaDropout(0.3)(tk.randn(40_000)).numpy()
    assert np.unique_counts(out).counts.max() / out.size == pytest.approx(0.3, abs=0.01)
    assert (out.mean(), out.var()) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.softmax(tk.ones(2, 3, 4)), "needs an axis"),
        (lambda: nn.Embedding(3, 2, max_norm=1.0), "does not support max_norm=1.0"),
        (lambda: nn.LSTM(3, 2, device="cuda"), "not on 'cuda'"),
        (lambda: nn.utils.rnn.pack_padded_sequence(tk.ones(3, 2), [1, 2]), "enforce_sorted"),
        (lambda: nn.utils.rnn.pack_padded_sequence(tk.ones(3, 2), [4, 2]), "from 1 to 3"),
        (lambda: F.ctc_loss(tk.zeros(3, 2, 4), [1, 2, 3], [3, 3], [1, 1]), "not the sum"),
        (lambda: F.ctc_loss(tk.zeros(3, 1, 4), [[4]], [3], [1]), "one is 4"),
        (lambda: F.embedding_bag([0, 1], tk.ones(2, 2), [1]), "offsets rise from 0"),
        (lambda: F.fold(tk.ones(1, 4, 5), (3, 3), 2), r"takes \(N, C \* 4, 4\)"),
    ],
)
def test_mistakes_with_pytorchs_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call()


def test_gumbel_softmax_draws_classes_with_their_probabilities():
    tk.manual_seed(0)
    logits = tk.tensor(np.log([[0.2, 0.8]] * 5000), np.float32, requires_grad=True)
    draws = F.gumbel_softmax(logits, 0.5, hard=True)
    assert draws.dtype == np.float32 and set(draws.ravel().tolist()) == {0, 1}
    assert draws.mean(0).tolist() == pytest.approx([0.2, 0.8], abs=0.02)
    assert (tk.gradients(draws[:, 0].sum(), logits)[0].mean(0) * [1, -1] > 0).all()


def test_packed_sequences_of_any_lengths_compile_once():
    rnn, lstm, x = nn.utils.rnn, nn.LSTM(2, 3, bidirectional=True), tk.torch.randn(4, 3, 2)

    def encode(lengths):
        output, state = lstm(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, total_length=4)[0], state[0]

    compiled = tk.jit(encode)
    for lengths in ([1, 4, 2], [3, 3, 1], [2, 1, 1]):
        for a, b in zip(compiled(tk.tensor(lengths)), encode(lengths), strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-6)
    assert compiled.compilations == 1


def test_linear_takes_complex_numbers():
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3)) for _ in range(2))
    np.testing.assert_allclose(F.linear(x, weight), x @ weight.T)
    gradients = [
        tk.grad(lambda x, weight, f=f: abs(f(x, weight)).sum(), (0, 1))(x, weight)
        for f in (F.linear, lambda x, weight: x @ weight.T)
    ]
    np.testing.assert_allclose(*gradients)


def test_a_scale_factor_that_keeps_the_length_blends_nothing():
    x = np.arange(5.0).reshape(1, 1, 5)
    np.testing.assert_array_equal(F.interpolate(x, scale_factor=1.1, mode="linear"), x)


def test_an_infinite_variance_has_an_infinite_loss():
    losses = F.gaussian_nll_loss(np.ones(2), np.zeros(2), np.array([np.inf, 1]), reduction="none")
    assert losses.tolist() == [np.inf, 0.5]

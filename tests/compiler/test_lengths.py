"""Lengths that vary share padded code, with the results of the unpadded computation."""

import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk
from nn import functional as F
from tests.compiler import random_lengths
from tinygrad_ko import torch
from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.padding.buckets import Bucket
from tinygrad_ko.core import origin


def sequences(length, batch=3, width=4):
    return np.random.default_rng(length).normal(size=(batch, length, width))


@pytest.mark.parametrize(
    "seed", [*range(24), *[pytest.param(n, marks=pytest.mark.slow) for n in range(24, 200)]]
)
def test_random_programs(seed):
    assert random_lengths.check(seed) == 1


class Attending(nn.Module):
    """As nanoGPT writes it."""

    def __init__(self):
        self.positions, self.qkv = nn.Embedding(40, 8), nn.Linear(8, 24)
        self.register_buffer("mask", torch.ones(40, 40).tril().view(1, 1, 40, 40))

    def forward(self, x):
        B, T, C = x.size()
        if T > 40:
            raise ValueError(f"{T} is too long")
        x = F.dropout(x + self.positions(torch.arange(0, T)), 0.1)
        q, k, v = (y.view(B, T, 2, C // 2).transpose(1, 2) for y in self.qkv(x).split(C, dim=2))
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        weights = F.softmax(scores.masked_fill(self.mask[:, :, :T, :T] == 0, -math.inf), dim=-1)
        return (weights @ v).transpose(1, 2).contiguous().view(B, T, C)[:, [-1], :]


class Recurrent(nn.Module):
    def __init__(self, kind):
        self.layer = kind(8, 4, 2, batch_first=True, bidirectional=True, dropout=0.2)

    def forward(self, x):
        return self.layer(x)[0][:, -1:]


class Convolving(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


MODELS = {
    "attention": Attending,
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "convolution": lambda: Convolving(
        nn.Conv1d(8, 8, 3, padding=2, bias=False), nn.BatchNorm1d(8), nn.GELU(),
        nn.Conv1d(8, 8, 2), nn.GroupNorm(2, 8), nn.MaxPool1d(2, 1), nn.AdaptiveAvgPool1d(1),
    ),
}  # fmt: skip


def trained(model, wrap, shapes):
    optimizer = nn.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @wrap
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).mean(1), labels)
        loss.backward()
        optimizer.step()
        return loss

    tk.manual_seed(0)
    batches = [(tk.Tensor(sequences(n, batch, 8)), np.arange(batch) % 8) for batch, n in shapes]
    return step, [step(*batch).item() for batch in batches], model.state_dict()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("axis", [0, 1])
def test_training_on_many_lengths_takes_two_variants_and_no_new_machine_code(name, axis):
    model = MODELS[name]().double()
    shapes = [(n, 5) if axis == 0 else (5, n) for n in (20, 17, 31, 26, 23, 19, 32, 28)]
    _, expected, state = trained(copy.deepcopy(model), lambda f: f, shapes)
    with random_lengths.spoiling():
        step, losses, found = trained(model, tk.jit, shapes)
    assert step.compilations == 2
    assert_allclose(losses, expected, 1e-9)
    for key, value in state.items():
        assert_allclose(found[key].numpy(), value.numpy(), 1e-7, 1e-10)
    x = tk.Tensor(sequences(5, 21, 8) if axis == 0 else sequences(21, 5, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(native, "link")
        step(x, np.zeros(len(x), int))
    assert f"one variant serves axis {axis} of array 0" in str(
        step.explain(x, np.zeros(len(x), int))
    )


def test_a_growing_context_stops_at_the_models_limit():
    model = Attending().eval().double()
    compiled = tk.jit(model)
    with tk.no_grad():
        for length in range(1, 41):
            x = tk.Tensor(sequences(length, 1, 8))
            tk.manual_seed(0)
            expected = model(x)
            tk.manual_seed(0)
            assert_allclose(compiled(x).numpy(), expected.numpy(), 1e-10, 1e-12)
        assert compiled.compilations == 2
        with pytest.raises(ValueError, match="41 is too long"):
            compiled(tk.Tensor(sequences(41, 1, 8)))


TABLE = [1.0] * 12 + [2.0] + [1.0] * 60


def caught(x):
    try:
        return x.reshape(-1, 13).sum() * 2
    except ValueError:
        return x.sum()


#: Each does something else at length 12 or 13, which no trace at the ends of a bucket would show.
CHOOSERS = {
    "equal": lambda x: x.sum() * (2 if x.shape[1] == 12 else 1),
    "between": lambda x: x.sum() * (2 if 11 < x.size(1) < 14 else 1),
    "remainder": lambda x: x.sum() * (2 if x.size % 13 == 0 else 1),
    "numel": lambda x: x.sum() * (2 if x.numel() in {144} else 1),
    "derived": lambda x: x.sum() * (2 if tk.pad(x, 1).shape[1] - 14 else 1),
    "list": lambda x: x.sum() * TABLE[x.shape[1]],
    "ndarray": lambda x: x.sum() * np.array(TABLE)[x.shape[1]],
    "len": lambda x: x.sum() * TABLE[len(x[0])],
    "np.shape": lambda x: x.sum() * TABLE[np.shape(x)[1]],
    "nbytes": lambda x: x.sum() * TABLE[x.nbytes // 96],
    "torch.numel": lambda x: x.sum() * TABLE[torch.numel(x) // 12],
    "broadcast_shapes": lambda x: x.sum() * TABLE[torch.broadcast_shapes(x.shape, (1,))[1]],
    "batch_shape": lambda x: x.sum() * TABLE[nn.distributions.Normal(x, 1.0).batch_shape[1]],
    "torch.equal": lambda x: x.sum() * (1 + torch.equal(x * 0, tk.zeros((3, 12, 4)))),
    "rolled": lambda x: tk.roll(x, 37, 1)[:, 0],
    "text": lambda x: x.sum() * ("12" in f"{x.shape}"),
    "tensor": lambda x: x.sum() * (2 if tk.tensor(x.shape[1]) == 12 else 1),
    "in a loop": lambda x: tk.scan(lambda c, _: (c + TABLE[x.shape[1]], None), x.sum(), None, 3)[0],
    "under vmap": lambda x: tk.vmap(lambda row: row.sum() * TABLE[row.shape[0]])(x).sum(),
    "result": lambda x: x.shape[1] // 4,
    "caught": caught,
    "clamped": lambda x: x[:, -12:].mean(),
    "strided": lambda x: x[:, ::3].mean(),
    "pooled": lambda x: F.adaptive_avg_pool1d(x.mT, 4).max(),
    "linspace": lambda x: (x[0, :, 0] * tk.linspace(0, 1, x.shape[1])).sum(),
    "fourier": lambda x: abs(tk.fft.fft(x, axis=1)).max(),
}


@pytest.mark.falls_back
@pytest.mark.parametrize("name", CHOOSERS)
def test_a_function_that_treats_some_length_apart_stays_right(name):
    function = CHOOSERS[name]
    compiled = tk.jit(function)
    for length in (20, 17, 9, 12, 13, 30, 12, 5):
        x = tk.Tensor(sequences(length))
        assert_allclose(
            np.asarray(compiled(x)), np.asarray(function(x)), 1e-12, err_msg=f"{length}"
        )


@pytest.mark.falls_back
def test_a_registered_library_may_treat_some_length_apart_too(monkeypatch):
    monkeypatch.setitem(origin.is_library, __file__, True)
    test_a_function_that_treats_some_length_apart_stays_right("equal")


def test_a_branch_on_a_length_takes_a_variant_for_each_side():
    f = tk.jit(
        lambda x: x.sum(1) if x.shape[1] > 24 else x.max(axis=1), defer=False, pad={(0, 1): 32}
    )
    for length in range(2, 33):
        x = sequences(length)
        assert_allclose(f(x), x.sum(1) if length > 24 else x.max(1), 1e-12)
    assert f.compilations == 2


def test_what_cannot_be_padded_is_named():
    def mean(x):
        return x.sum(0) / len(x)

    with pytest.raises(tk.JitError, match=r"(?s)cannot pad mean.*len\(x\).*return x.sum\(0\) /"):
        tk.jit(mean, defer=False, pad={(0, 0): 8})(np.ones(5))
    with pytest.warns(UserWarning, match="does not pad.*its det cannot run on padded arrays"):
        assert_allclose(tk.jit(tk.linalg.det, pad={(0, 0): 8})(np.ones((5, 1, 1))), 1)
    with pytest.raises(ValueError, match=r"axis 1 of array 0.*\[\(5,\)\]"):
        tk.jit(mean, pad={(0, 1): 8})(np.ones(5))
    with pytest.raises(ValueError, match="whole number"):
        tk.jit(mean, pad={(0, 0): 0})


@pytest.mark.falls_back
def test_an_index_into_the_padding_is_out_of_range():
    f = tk.jit(lambda x, index: x[index], defer=False, pad={(0, 0): 16})
    assert f(np.arange(10.0), np.array([9, -1, -10])).tolist() == [9, 9, 0]
    for wrong in (10, -11):
        with pytest.raises(IndexError, match=f"{wrong} is out of bounds"):
            f(np.arange(10.0), np.array([0, 0, wrong]))


def test_padding_keeps_bfloat16():
    def f(x):
        tk.sin(tk.ediff1d(x)).sum().backward()

    compiled = tk.jit(f, defer=False, pad={(0, 1): 16})
    for length in (25, 17, 32):
        values = tk.Tensor(sequences(length)).astype(tk.bfloat16).numpy()
        x, y = (tk.Tensor(values, requires_grad=True) for _ in "xy")
        f(x), compiled(y)
        assert y.grad.dtype == x.grad.dtype
        assert_allclose(y.grad.numpy().astype(float), x.grad.numpy().astype(float), atol=2**-5)
    assert compiled.compilations == 1


@pytest.mark.falls_back
def test_padding_that_an_op_refuses_is_no_error():
    f = tk.jit(lambda x: 2 ** (x.shape[0] - 1 - tk.arange(x.shape[0])), pad={(0, 0): 16})
    for length in (9, 16, 12):
        assert f(tk.ones(length)).tolist() == [2**i for i in range(length)][::-1]


def test_a_wide_bucket_finds_the_right_power_of_a_length():
    f = tk.jit(lambda x: x.mean(), defer=False, pad={(0, 0): 4096})
    for length in (4095, 2000, 3):
        assert_allclose(f(np.ones(length, np.float32)), 1, 1e-6)
    assert f.compilations == 1


def test_results_and_gradients_have_the_true_shapes_and_stay_as_they_are():
    @tk.jit
    def f(x):
        (x * x).sum().backward()
        return (x + 1).detach()

    inputs = [tk.Tensor(sequences(n), requires_grad=True) for n in (9, 10, 11, 12, 13)]
    for x, y in zip(inputs, list(map(f, inputs)), strict=True):
        assert_array_equal(y.numpy(), x.numpy() + 1, strict=True)
        assert_array_equal(x.grad.numpy(), x.numpy() * 2, strict=True)
    assert f.compilations == 2


def test_a_shape_that_keeps_coming_gets_code_without_padding():
    f = tk.jit(lambda x: tk.tanh(x).sum())
    f(np.ones(3)), f(x := np.ones(5))
    assert f.explain(x).padding
    for _ in range(5000):
        f(x)
    assert f.compilations == 3 and not f.explain(x).padding


@pytest.mark.parametrize(("multiple", "step"), [(1, 1), (8, 1), (10, 1), (32, 2), (16, 3)])
def test_the_lengths_of_a_bucket_all_lead_to_it(multiple, step):
    def bucket(length):
        return Bucket.around(((4, length),), {((0, 1),): (multiple, step)})

    for length in range(700):
        found = bucket(length)
        assert length <= found.shapes[0][1] <= max(length + multiple, length * 1.125)
        assert found.shapes_at(found.sizes_of(((4, length),))) == ((4, length),)
        for size in range(*found.counts or [0]):
            assert bucket(found.shapes_at([size])[0][1]) == found

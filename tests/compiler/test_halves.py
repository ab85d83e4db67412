"""bfloat16 and float16 as storage types, eager and compiled."""

import sys

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.compiler.test_graphs import AARCH64, run_guarded, use
from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.lower.halves import converts
from tinygrad_ko.compiler.runtime.executable import Plan
from tinygrad_ko.compiler.target import host

with_float16 = pytest.mark.skipif(
    not converts(host(), np.dtype(np.float16)), reason="this processor does not convert float16"
)
both_halves = pytest.mark.parametrize(
    "dtype", [tk.bfloat16, pytest.param(np.float16, marks=with_float16)]
)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(np.asarray(found).astype(float), expected.astype(float))


@both_halves
@np.errstate(all="ignore")
def test_casts_round_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    values = every.astype(float)
    tiny = 1e-12 if dtype is np.float16 else 1e-5  # older ml_dtypes round float64 twice
    middles = (values[:-1] + values[1:]) / 2
    nudges = [np.maximum(abs(middles) * e, 2.0**-149) for e in (1e-6, tiny)]  # as float32 sees them
    doubles = np.concatenate([values, middles, *(middles + x * s for x in nudges for s in (1, -1))])
    arrays = every, doubles, doubles.astype(np.float32), np.arange(-70_000, 70_000, 7)

    def casts(every, *others):
        return [every.astype(np.float32), every.astype(bool), *(x.astype(dtype) for x in others)]

    compiled = tk.jit(casts)
    for found, expected in zip(compiled(*arrays), casts(*arrays), strict=True):
        assert_same(found, expected)
    assert not compiled.explain(*arrays).through_numpy


@with_float16
def test_float16_rounds_after_each_op_as_numpy_does():
    def steps(x, y):
        z = np.maximum(x * 0.1 + y, -1) / (y + 3)
        return z, z == 0.1, np.concatenate([z, x])[::-3], np.where(x > y, x, 0.3)[[3, 1]], z.max()

    x, y = normal(2, 1001, dtype=np.float16)
    x[0] = y[0] = 0
    for found, expected in zip(tk.jit(steps)(x, y), steps(x, y), strict=True):
        assert_same(found, expected)


def test_bfloat16_is_kept_by_moves_and_widened_by_arithmetic():
    x = tk.Tensor(normal(4, 6)).astype(tk.bfloat16)

    def uses(x):
        y = x.copy()
        y[1] = 0.1
        y += 1
        return [x.T[1:], x[[0, 0]], tk.stack([x, x]), y], [
            x + x,
            x * 2,
            x.sum(),
            x @ x.T,
            tk.exp(x),
        ]

    for run in (uses, tk.jit(uses)):
        moved, computed = run(x)
        assert all(y.dtype == tk.bfloat16 for y in moved)
        for found, expected in zip(computed, uses(x.astype(np.float32))[1], strict=True):
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_draws_in_bfloat16():
    tk.manual_seed(0)
    draws = tk.rand(20_000, dtype=tk.bfloat16), tk.randn(20_000, dtype=tk.bfloat16)
    assert all(x.dtype == tk.bfloat16 for x in draws)
    assert (draws[0].min().item(), draws[0].max().item()) == (0, 255 / 256)
    assert abs(draws[1].std().item() - 1) < 0.02


@both_halves
@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [(1, 333, 77), (1, 17, 1), (3, 64, 130), (20, 50, 9), (70, 33, 65)],
)
def test_products_with_narrow_weights(dtype, rows, inner, columns):
    arrays = normal(rows, inner), *normal(2, inner * columns + 5, dtype=dtype)

    def products(x, v, w):
        return x @ v[5:].reshape(inner, columns), x @ w[5:].reshape(columns, inner).T

    compiled, expected = tk.jit(products), products(*(x.astype(float) for x in arrays))
    np.testing.assert_allclose(compiled(*arrays), expected, atol=1e-4)
    explanation = compiled.explain(*arrays)
    if sys.platform != "win32":
        np.testing.assert_allclose(
            run_guarded(explanation.program, arrays, True), expected, atol=1e-4
        )
    if rows == 1:  # the weights are never copied
        assert explanation._plan.workspace_bytes < 2048


@pytest.mark.parametrize("target", ["host", "avx2", "sse2"])
@pytest.mark.parametrize("queries", [1, 70])
def test_attention_reads_a_narrow_cache(monkeypatch, target, queries):
    use(monkeypatch, target)
    q, cache = normal(2, queries, 24), normal(2, 2, 50, 24, dtype=tk.bfloat16)
    compiled = tk.jit(lambda q, cache: tk.attention(q, cache[0], cache[1]))
    np.testing.assert_allclose(compiled(q, cache), tk.attention(q, *cache.astype(float)), atol=1e-5)
    assert len(compiled.explain(q, cache).kernels) == 1


@both_halves
def test_a_narrow_model_trains_and_stays_narrow(dtype):
    words, losses = np.arange(24).reshape(4, 6) % 11, []
    for kind, wrap in ((np.float32, lambda f: f), (dtype, lambda f: f), (dtype, tk.jit)):
        tk.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        model = nn.Sequential(nn.Embedding(11, 16), layer, nn.Linear(16, 11)).to(kind)
        optimizer = nn.optim.Adam(model.parameters(), 0.01)

        @wrap
        def step(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(words).reshape(-1, 11), words.ravel())
            loss.backward()
            optimizer.step()
            return loss

        losses.append([step().item() for _ in range(8)])
        assert {x.dtype for p in model.parameters() for x in (p, p.grad)} == {np.dtype(kind)}
    assert losses[0][-1] < losses[0][0] / 2
    np.testing.assert_allclose(losses[1:], losses[:1] * 2, rtol=0.03)
    explanation = step.explain()
    assert not explanation.through_numpy
    kernels = Plan(explanation.program, AARCH64, 2).kernels()
    assert native.object_code(native.module_source(dict.fromkeys(kernels)), AARCH64)

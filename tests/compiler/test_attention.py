"""Attention in blocks, eager and compiled, against the direct form written in NumPy."""

import sys
import tracemalloc

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F
from tests.compiler.test_graphs import AARCH64, run_guarded, use
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.runtime.executable import Plan
from tinygrad_ko.ops.attention import attention_gradients

both_ways = pytest.mark.parametrize("run", [lambda f: f, tk.jit], ids=["eager", "compiled"])


def direct(grad, q, k, v, masks, causal):
    """The result and the three gradients, in float64."""
    grad, q, k, v = (x.astype(float) for x in (grad, q, k, v))
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale
    for mask in [*masks, np.tri(*scores.shape[-2:], dtype=bool) | (not causal)]:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    for_weights = grad @ v.mT
    for_scores = weights * (for_weights - (for_weights * weights).sum(-1, keepdims=True)) * scale
    shared = tuple(axis for axis in range(q.ndim - 2) if k.shape[axis] == 1)
    for_key, for_value = (
        x.sum(shared, keepdims=True) for x in (for_scores.mT @ q, weights.mT @ grad)
    )
    return [weights @ v, for_scores @ k, for_key, for_value]


def with_gradients(attend=tk.attention, **settings):
    def function(grad, q, k, v, *masks):
        inputs = [tk.as_tensor(x).detach().requires_grad_() for x in (q, k, v)]
        out = attend(*inputs, *masks, **settings)
        return [out.detach(), *tk.gradients(out, inputs, gradient=grad)]

    return function


def assert_close(found, expected, tolerance):
    largest = np.max([np.abs(np.asarray(x)).max() for x in expected])  # a gradient may cancel to 0
    assert np.isfinite(largest)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def random_problem(seed):
    rng = np.random.default_rng(seed)
    batch = tuple(rng.integers(1, 4, rng.integers(4)))
    own = tuple(rng.choice([1, n]) for n in batch)
    queries, keys = rng.choice([1, 1, 2, 5, 16, 37, 64, 65, 131, 200], 2)
    width, value_width = rng.choice([1, 3, 8, 16, 20, 32, 47, 80], 2)
    dtype = np.float64 if seed % 3 == 2 else np.float32
    shapes = [(*batch, queries, value_width), (*batch, queries, width)]
    shapes += [(*own, keys, width), (*own, keys, value_width)]
    masks = []
    for _ in range(rng.integers(3)):
        shape = [rng.choice([1, n, n]) for n in (*batch, queries, keys)]
        visible = (rng.random(shape) < 0.8) & (np.arange(shape[-1]) < rng.integers(1, 2 * keys))
        bias = np.where(visible, rng.normal(size=shape), -np.inf).astype(dtype)
        masks.append(visible if rng.random() < 0.6 else bias)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    return arrays, masks, bool(rng.integers(2)), [rng.permutation(len(batch) + 2) for _ in arrays]


@pytest.mark.parametrize("target", ["host", "avx2", "sse2"])
@pytest.mark.parametrize("count", [4, pytest.param(25, marks=pytest.mark.slow)])
def test_odd_shapes_layouts_and_masks(monkeypatch, target, count):
    use(monkeypatch, target)
    start = sum(target.encode()) * count
    for seed in range(start, start + count):
        monkeypatch.setattr(threads, "chosen", 1 + seed % 4)
        arrays, masks, causal, orders = random_problem(seed)

        def function(stored, masks, causal=causal, orders=orders):
            views = [
                x.transpose(np.argsort(order)) for x, order in zip(stored, orders, strict=True)
            ]
            return with_gradients(causal=causal)(*views, *masks)

        stored = [x.transpose(order).copy() for x, order in zip(arrays, orders, strict=True)]
        expected = direct(*arrays, masks, causal)
        tolerance = 1e-5 if arrays[0].dtype == np.float32 else 1e-13
        assert_close(function(stored, masks), expected, tolerance)
        assert_close(tk.jit(function)(stored, masks), expected, tolerance)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("count", [4, pytest.param(40, marks=pytest.mark.slow)])
def test_it_stays_inside_its_buffers(count):
    for seed in range(count, 2 * count):
        arrays, masks, causal, _ = random_problem(seed)
        program = tk.jit(with_gradients(causal=causal)).explain(*arrays, *masks).program
        for at_end in (False, True):
            found = run_guarded(program, arrays + masks, at_end)
            assert_close(found, direct(*arrays, masks, causal), 1e-5)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@both_ways
@pytest.mark.parametrize("causal", [False, True])
def test_one_long_head_is_dealt_among_threads(monkeypatch, run, causal):
    monkeypatch.setattr(threads, "chosen", 3)
    arrays = normal((900, 8), (900, 8), (777, 8), (777, 8))
    arrays[2] *= np.linspace(0.1, 8, 777, dtype=np.float32)[:, None]  # the peaks keep rising
    assert_close(run(with_gradients(causal=causal))(*arrays), direct(*arrays, [], causal), 1e-5)


@both_ways
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_what_is_hidden_has_no_effect(run, kind):
    grad, q, k, v = arrays = normal((2, 70, 5), (2, 70, 6), (2, 90, 6), (2, 90, 5))
    visible = np.ones((70, 90), bool)
    visible[:, [0, 3, 64, 89]] = visible[7] = False
    grad[:, 9] = 0  # a padded query, which the loss ignores
    expected = direct(*arrays, [visible], False)
    assert not expected[0][:, 7].any()
    mask = visible if kind == "boolean" else np.where(visible, 0, -np.inf).astype(np.float32)
    function = run(with_gradients(F.scaled_dot_product_attention))
    for junk in (np.nan, np.inf, -np.inf, 3e38):
        k[:, [0, 3, 64, 89]] = v[:, [0, 3, 64, 89]] = q[:, [7, 9]] = junk
        out, *grads = map(np.array, function(grad, q, k, v, mask))
        out[:, 9] = expected[0][:, 9]
        assert_close([out, *grads], expected, 1e-5)


@both_ways
@pytest.mark.parametrize("spoilt", [1, 2])
def test_a_nan_reaches_just_the_queries_that_see_it(run, spoilt):
    arrays = normal(*[(100, 4)] * 3)
    expected = tk.attention(*arrays, causal=True)
    arrays[spoilt][41] = np.nan
    out = np.asarray(run(tk.attention)(*arrays, causal=True))
    assert_close([out[:41]], [expected[:41]], 1e-5)
    assert np.isnan(out[41:]).all()


def test_weights_that_are_asked_for_hide_nan_too():
    layer, (x, memory) = nn.MultiheadAttention(4, 2, batch_first=True), normal((1, 3, 4), (1, 5, 4))
    padding = np.arange(5)[None] > 2
    expected = layer(x, memory[:, :3], memory[:, :3])[0].numpy()
    memory[:, 3:] = np.nan
    out, weights = layer(x, memory, memory, key_padding_mask=padding)
    assert_close([out.numpy()], [expected], 1e-6)
    assert not weights.numpy()[..., 3:].any()


@both_ways
def test_a_row_masked_by_the_lowest_float_has_even_weights(run):
    arrays, mask = normal(*[(6, 4)] * 4), np.zeros((6, 6), np.float32)
    mask[2] = np.finfo(np.float32).min
    assert_close(run(with_gradients())(*arrays, mask), direct(*arrays, [mask], False), 1e-5)


def test_dropout_drops_the_same_weights_everywhere():
    grad, q, k = normal((3, 1000, 200), (3, 1000, 8), (3, 200, 8))
    v = np.tile(np.eye(200, dtype=np.float32), (3, 1, 1))  # so the result is the kept weights
    function, results = with_gradients(dropout=0.25, causal=True), []
    for run in (function, tk.jit(function)):
        tk.manual_seed(0)
        results.append([np.asarray(x) for x in run(grad, q, k, v)])
    kept = results[0][0] != 0
    assert abs(kept[:, 200:].mean() - 0.75) < 0.003
    assert abs((kept[0, 200:] == kept[1, 200:]).mean() - 0.625) < 0.005
    assert abs((kept[:, 200:-1] == kept[:, 201:]).mean() - 0.625) < 0.005

    def by_hand(q, k, v):
        return (tk.attention_weights(q, k, causal=True) * kept / 0.75) @ v

    for found in results:
        assert_close(found, with_gradients(by_hand)(grad, q, k, v), 1e-5)
    assert not np.array_equal(run(grad, q, k, v)[0], results[1][0])
    assert not np.any(tk.jit(tk.attention)(q, k, v, dropout=1).numpy())


@both_ways
@pytest.mark.parametrize("queries", [1, 20])
def test_grouped_queries(run, queries):
    arrays = normal((2, 6, queries, 8), (2, 6, queries, 8), (2, 2, 30, 8), (2, 2, 30, 8))
    mask = np.random.default_rng(0).random((6, queries, 30)) < 0.5

    def repeating(q, k, v, mask):
        return tk.attention(q, tk.repeat(k, 3, 1), tk.repeat(v, 3, 1), mask)

    function = with_gradients(F.scaled_dot_product_attention, enable_gqa=True)
    assert_close(run(function)(*arrays, mask), with_gradients(repeating)(*arrays, mask), 1e-5)


def test_gradients_alone_find_the_softmax_again():
    grad, *inputs = arrays = normal(*[(2, 70, 8)] * 4)
    average = (grad * tk.attention(*inputs)).sum(-1, keepdims=True)
    gradients = tk.jit(attention_gradients)
    found = gradients(grad, average, *inputs, scale=8**-0.5, causal=False, dropout=0.0)
    assert_close(found, direct(*arrays, [], False)[1:], 1e-5)


def test_memory_and_code_do_not_grow_with_the_square(monkeypatch):
    monkeypatch.setattr(threads, "chosen", 2)
    function, kernels = with_gradients(causal=True), []
    for length in (2048, 32768):
        arrays = normal(*[(2, length, 16)] * 4)
        plan = tk.jit(function).explain(*arrays)._plan
        assert plan.workspace_bytes < 3 * sum(x.nbytes for x in arrays)
        kernels.append(sum(code.body.count("\n") for code in plan.kernels()))
    assert kernels[1] < 1.1 * kernels[0]

    tracemalloc.start()
    function(*normal(*[(4096, 4)] * 4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096**2 * 4 / 3


def test_it_compiles_for_aarch64():
    arrays = (*normal(*[(2, 70, 9)] * 4), np.ones((70, 70), bool))
    program = tk.jit(with_gradients(dropout=0.1)).explain(*arrays).program
    assert native.object_code(native.module_source(Plan(program, AARCH64, 2).kernels()), AARCH64)

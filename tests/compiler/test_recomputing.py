"""Networks with batch norm, whose cheap values are computed again and whose kernels chain."""

from pathlib import Path

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko.compiler import function, threads
from tinygrad_ko.compiler.lower import recompute, simplify
from tinygrad_ko.compiler.target import host


@pytest.fixture
def gradients_of(monkeypatch):
    """With caches so small that small networks are treated as large ones are."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(
        function, "host", lambda: host()._replace(l2_bytes=1 << 14, l3_bytes=1 << 17)
    )
    monkeypatch.setattr(recompute, "_FEWEST_ELEMENTS", 1 << 10)

    def make(layers):
        from engines import build_model

        model = build_model(nn, layers).double()
        return lambda x: tk.gradients(tk.tanh(model(x)).sum(), list(model.parameters()))

    return make


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_blocks_of_odd_sizes_agree_with_numpy(seed, gradients_of, monkeypatch):
    import workloads

    rng = np.random.default_rng(seed)
    monkeypatch.setattr(threads, "chosen", int(rng.integers(2, 5)))
    block = (workloads.inverted_block, workloads.basic_block, workloads.bottleneck)[seed % 3]
    first, second = rng.integers(9, 30, 2).tolist()
    stem = workloads.large_stem(first) if seed % 2 else workloads.small_stem(first, 2)
    gradients = gradients_of(workloads.classifier(stem, block, [first, first, second], [1, 2], 3))
    x = rng.standard_normal((rng.integers(2, 8), 3, *rng.integers(30, 50, 2))) + 1
    with tk.numpy_only():
        expected = gradients(tk.Tensor(x))
    compiled = tk.jit(gradients)
    for got, wanted in zip(compiled(x), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-11)
    statements = compiled.explain(x)._plan.lowered.statements
    assert any(statement.waits and statement.op == "multiply" for statement in statements)


def test_only_the_results_of_convolutions_are_kept(gradients_of, monkeypatch):
    import workloads

    monkeypatch.setattr(threads, "chosen", 2)
    layers = [*workloads.normalised(16, 16, 3, groups=16), ("silu",)] * 8
    gradients, x = gradients_of([("conv", 16, 16, 1, 1), *layers]), np.zeros((32, 16, 24, 24))
    kept = tk.jit(gradients).explain(x)._plan.workspace_bytes / x.nbytes
    monkeypatch.setattr(simplify, "recomputed", lambda statements, *_: statements)
    assert kept < 8 + 6
    assert tk.jit(gradients).explain(x)._plan.workspace_bytes / x.nbytes > 3 * 8


def test_a_batch_of_three_is_shared_evenly_by_two_threads(monkeypatch):
    monkeypatch.setattr(threads, "chosen", 2)
    x, w = np.ones((3, 16, 40, 40), np.float32), np.ones((32, 16, 3, 3), np.float32)
    plan = tk.jit(lambda x, w: nn.functional.conv2d(x, w, stride=2)).explain(x, w)._plan
    longest = max(plan.stages, key=lambda stage: stage.cycles)
    assert longest.units == 19

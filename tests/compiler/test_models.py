"""Whole training steps of generated models, whose long chains of kernels small graphs lack."""

from pathlib import Path

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko.compiler import threads


@pytest.mark.parametrize(
    "seed", [0, 1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_gradients_agree_with_eager(seed, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from engines import build_model
    from workloads import generated

    monkeypatch.setattr(threads, "chosen", 1 + seed % 3)
    workload = generated(seed)._replace(dtype="float64")
    model = build_model(nn, workload.layers).double()

    def gradients(x, t):
        logits = model(x)
        loss = nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), t.reshape(-1))
        return tk.gradients(loss, list(model.parameters()))

    compiled = tk.jit(gradients)
    for batch in workload.batches(2):
        for got, expected in zip(compiled(*batch), gradients(*batch), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)
    assert not compiled.explain(*batch).through_numpy

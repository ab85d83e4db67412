"""Libraries that compute through `__array_namespace__`."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ko as tk
from tests.ops.properties import pattern
from tests.runners import eager_and_compiled

X = pattern(np.ones((2, 3, 4)))


@pytest.mark.parametrize(
    "expression",
    [
        "xp.asarray(x, dtype=xp.float32, copy=True, device=x.device)",
        "xp.var(x, axis=1, correction=1) + xp.std(x, axis=1)",
        "xp.concat([xp.permute_dims(x, (0, 2, 1)), xp.matrix_transpose(x)], axis=0)",
        "xp.expand_dims(xp.reshape(x, (6, 4), copy=True), axis=1)",
        "xp.cumulative_sum(xp.clip(x, min=1), axis=2, include_initial=True)",
        "xp.linalg.vector_norm(xp.fft.rfft(x, n=5), axis=-1) * xp.finfo(x.dtype).eps",
        "xp.pow(x, 2) * xp.searchsorted(xp.arange(3), x) + xp.isdtype(x.dtype, 'real floating')",
        "xp.astype(xp.bitwise_invert(x > 1), xp.int32) + xp.fft.fftfreq(4, d=2)",
    ],
)
def test_the_standards_spellings_give_numpys_results(expression):
    x = tk.Tensor(X, requires_grad=True)
    result = eval(expression, {"xp": x.__array_namespace__(), "x": x})
    assert_allclose(result.detach(), eval(expression, {"xp": np, "x": X}), strict=True)


def test_a_descending_sort_is_stable():
    x = tk.Tensor([1, 2, 1, 2])
    xp = x.__array_namespace__(api_version="2023.12")
    assert xp.argsort(x, descending=True).tolist() == [1, 3, 0, 2]
    assert xp.sort(x, descending=True).tolist() == [2, 2, 1, 1]
    assert isinstance(xp.unique_counts(x).counts, tk.Tensor)


@eager_and_compiled
def test_einops(run):
    einops = pytest.importorskip("einops.array_api")

    def function(x):
        y = einops.repeat(einops.rearrange(x, "a b (c d) -> (a c) b d", c=2), "a b d -> a b d 2")
        packed, _ = einops.pack([y, einops.reduce(y, "a b d e -> a b", "max")], "a b *")
        return (packed**2).sum()

    expected = tk.numerical_gradient(function, X.copy())
    assert_allclose(run(tk.grad(function))(X), expected, 1e-7)


SCIPY_SCRIPT = """
import numpy as np
from scipy import fft, special, stats

import tinygrad_ko as tk

x = 1.3 + np.sin(np.arange(8.0))
for f in (
    special.logsumexp,
    lambda x: special.softmax(x)[0],
    lambda x: special.gammaln(x).sum() + special.polygamma(1, x).sum(),
    lambda x: stats.skew(x) + stats.zscore(x)[0] + stats.entropy(x) + stats.gmean(x),
    lambda x: abs(fft.rfft(x)).sum(),
):
    np.testing.assert_allclose(tk.grad(f)(x), tk.numerical_gradient(f, x, 1e-6), 1e-6)
"""


@pytest.mark.slow
def test_scipy_differentiates_in_its_array_api_mode():
    pytest.importorskip("scipy", minversion="1.17")
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", SCIPY_SCRIPT], env=environment, check=True, timeout=200)

"""Compiled sorting, selection and sampling against NumPy's stable sort."""

import numpy as np
import pytest

import tinygrad_ko as tk

DTYPES = ["float32", "float64", "int8", "uint16", "int32", "int64", "uint64", "bool"]


def awkward(shape, dtype, rng):
    """Many ties, the extremes of the type, both zeros and NaNs of both signs."""
    values = rng.integers(0, 256, (*shape, 8), np.uint8).view(np.uint64)[..., 0].astype(dtype)
    if values.dtype.kind == "f":
        values = (rng.normal(size=shape) * 10.0 ** rng.integers(-3, 3, shape)).astype(dtype)
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, 1]
    else:
        special = [0, 1] if dtype == "bool" else [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.where(rng.random(shape) < 0.3, rng.choice(np.array(special, dtype), shape), values)


@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        *zip(DTYPES, [3001, 7, 49, 1, 200, 30, 500, 99], strict=True),
        ("float64", 300),
        ("float32", 5),
    ],
)
def test_whole_sorts_and_their_ends(dtype, length):
    rng = np.random.default_rng(length)
    x, axis = awkward((3, length, 2), dtype, rng), 1
    x[0] = np.sort(x[0], 0)  # so that every element beats those before it
    k = int(rng.integers(1, 60))
    keys = np.s_[:], np.s_[:, :k], np.s_[:, -1:], np.s_[1:, : -k - 1 : -1]

    def function(copies):
        orders = [
            np.argsort(x, axis, kind="stable")[key] for x, key in zip(copies, keys, strict=True)
        ]
        return [*orders, np.sort(copies[0], axis)[:, -k:]]

    copies, compiled = [x.copy() for _ in keys], tk.jit(function)
    for found, expected in zip(compiled(copies), function(copies), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert not compiled.explain(copies).through_numpy


def test_both_ends_of_one_sort():
    x = np.random.default_rng(0).normal(size=(300, 100))
    for function in (
        lambda x: np.sort(x)[:, -1] - np.sort(x)[:, 0],
        lambda x: np.sort(x).ravel()[95:105],
    ):
        np.testing.assert_array_equal(tk.jit(function)(x), function(x))


@pytest.mark.parametrize("topk", [tk.topk, tk.Tensor.topk])
@pytest.mark.parametrize("largest", [True, False])
def test_a_sampling_step_is_one_native_call(topk, largest):
    logits = tk.Tensor(np.random.default_rng(0).normal(size=(4, 5000)), dtype=np.float32)

    def sample(logits):
        values, indices = topk(logits, 40, largest=largest)
        return tk.take_along_axis(indices, tk.multinomial(tk.softmax(values), 1), -1)

    compiled, draws = tk.jit(sample), []
    for run in (sample, compiled):
        tk.manual_seed(0)
        draws.append([run(logits).tolist() for _ in range(20)])
    assert draws[0] == draws[1]
    explanation = compiled.explain(logits)
    assert not explanation.through_numpy
    assert any(" 40 of 5000" in kernel for kernel in explanation.kernels)

"""Ties, NaN, Python numbers and narrow dtypes, for which PyTorch's results are written out here."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko import torch


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize(
    "value",
    [np.uint8(200), np.True_, *map(np.float32, (0.1, 3e38, -3e38, np.inf, -np.inf, np.nan))],
)
def test_the_extreme_of_ties_is_exact(value, reduce):
    source, start = tk.Tensor(np.full(7, value)), tk.Tensor(np.zeros(2, value.dtype))

    def extreme(start, source):
        return start.scatter_reduce(0, np.zeros(7, int), source, reduce, include_self=False)

    for function in (extreme, tk.jit(extreme)):
        result = function(start, source).numpy()
        np.testing.assert_array_equal(result, np.array([value, 0], value.dtype), strict=True)


def test_tied_extremes_share_the_gradient():
    start = torch.tensor([2.0, 5.0], requires_grad=True)
    source = torch.tensor([2.0, 1.0], requires_grad=True)
    start.scatter_reduce(0, torch.tensor([0, 0]), source, "amax").sum().backward()
    assert (start.grad.tolist(), source.grad.tolist()) == ([0.5, 1], [0.5, 0])


def test_isin_looks_past_nan():
    values = torch.tensor([1.0, np.inf, np.nan])
    assert torch.isin(values, torch.tensor([1.0, np.nan, np.nan])).tolist() == [True, False, False]
    assert torch.isin(values, torch.tensor([np.nan, np.inf])).tolist() == [False, True, False]
    assert torch.isin(values, torch.tensor([]), invert=True).all()


def test_a_number_is_searched_for_in_the_dtype_of_the_tensor():
    edges = torch.tensor([0.0, 0.1, 1.0])
    assert torch.bucketize(0.1, edges, right=True).item() == 2
    assert torch.isin(0.1, edges).item()
    assert torch.isin(edges, 0.1).tolist() == [False, True, False]


@pytest.mark.parametrize("function", [torch.cumsum, torch.cumprod])
def test_running_results_of_unsigned_integers_are_signed(function):
    assert (function(torch.tensor([1], dtype=torch.uint8), 0) - 2).tolist() == [-1]


def test_a_complex_tensor_names_its_type():
    assert torch.ones(1, dtype=torch.complex64).type() == "torch.ComplexFloatTensor"


def test_rms_norm_of_small_halves_has_a_mean_square_of_one():
    result = nn.functional.rms_norm(torch.tensor([0.01, 0.02]).half(), (2,))
    np.testing.assert_allclose(result.numpy(), [0.6323, 1.2646], rtol=2e-3)


def test_flatten_refuses_axes_in_the_wrong_order():
    with pytest.raises(ValueError, match="cannot start at axis 2"):
        nn.Flatten(2, 1)(torch.ones(2, 3, 4))

"""`tinygrad_ko.torch` beyond the sample databases: dtypes, devices, streams and missing names."""

import pickle

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko import torch


@pytest.mark.parametrize(
    "expression",
    [
        "torch.zeros(2, 3)", "torch.ones((2,), dtype=torch.long)", "torch.tensor([1.0, 2])",
        "torch.tensor([[1], [2]])", "torch.tensor(np.ones(2))", "torch.tensor([])",
        "torch.tensor([True])", "torch.arange(3)", "torch.arange(0, 1, 0.25)", "torch.eye(2)",
        "torch.full((2,), 7)", "torch.full((2,), 0.5)", "torch.linspace(0, 1, 3)",
        "torch.Tensor([1, 2])", "torch.Tensor(2, 3).zero_()", "torch.LongTensor([1.5])",
        "torch.ones(2).type(torch.DoubleTensor)", "torch.sqrt(torch.arange(3))",
        "torch.cat([torch.ones(1), torch.arange(2), torch.tensor([])])",
        "torch.where(torch.arange(3) > 0, 1.0, 0.0)", "torch.outer(torch.arange(2), torch.ones(2))",
        "torch.mul(torch.ones(2), torch.tensor(2.0, dtype=torch.double))",
        "torch.div(torch.tensor([-7, 7]), 2, rounding_mode='trunc')",
        "torch.add(torch.arange(2), torch.arange(2), alpha=2)", "torch.var(torch.arange(3.0))",
        "torch.ones(2, device=torch.device('cuda' if torch.cuda.is_available() else 'cpu'))",
        "torch.arange(4) / 4", "0.5 ** (torch.arange(4)[:, None].T // 2)", "torch.arange(2) * 2",
        "torch.ones(2) * torch.arange(2)", "torch.ones(2).double() * torch.arange(2)",
        "torch.ones(()) / (torch.tensor([1, 0]) != 0).sum()", "torch.arange(2) + np.sqrt(2)",
        "torch.max(torch.eye(2), 1).indices * 0.5", "(torch.arange(2) > 0) & (torch.ones(2) > 0)",
        "torch.ones(2).long() * 0.5",
        "torch.nn.functional.one_hot(torch.arange(2)) * torch.ones(2)",
        "torch.linalg.eigh(torch.eye(2) + 1).eigenvectors.abs()",
        "torch.linalg.svd(torch.eye(3, 2) * torch.tensor([1, 2]).float(), False).Vh.abs()",
    ],
)  # fmt: skip
def test_values_and_dtypes_are_pytorchs(expression):
    peer = pytest.importorskip("torch")
    ours, theirs = (eval(expression, {"torch": each, "np": np}) for each in (torch, peer))
    assert repr(ours).startswith("Tensor(") and isinstance(ours, tk.Tensor)
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-6, 1e-7, strict=True)


def test_draws_are_float32_or_int64():
    floats = torch.rand(2), torch.randn((2,)), torch.normal(0, 1, (2,)), torch.ones(2).bernoulli()
    assert {x.dtype for x in floats} == {torch.float32}
    assert torch.randint(5, (2,)).dtype == torch.randperm(3).dtype == torch.long


def test_integers_from_tk_keep_numpys_promotion():
    x = tk.arange(3)
    assert torch.as_tensor(x) is x
    assert (x / 2).dtype == (torch.ones(3) * x).dtype == tk.divide(torch.arange(3), 2).dtype == "f8"


def test_a_parameter_meets_integers_in_float32():
    weight, steps = nn.Parameter(torch.ones(3)), pickle.loads(pickle.dumps(torch.arange(3)))
    loss = (weight * steps).sum()
    loss /= steps.sum()
    assert loss.dtype == torch.float32


def test_jit_tells_the_two_kinds_of_integers_apart():
    halve = tk.jit(lambda x: (x / 2, x + 1))
    for _ in range(3):
        for x in (torch.arange(3), tk.arange(3)):
            half, successor = halve(x)
            assert half.dtype == (successor / 2).dtype == (x / 2).dtype


def test_nn_lends_its_names(tmp_path):
    assert (torch.nn, torch.optim, torch.utils.data) == (nn, nn.optim, nn.data)
    torch.save({"w": torch.ones(2)}, tmp_path / "w.pt")
    assert torch.load(tmp_path / "w.pt", "cpu", weights_only=True)["w"].tolist() == [1, 1]


def test_isinstance():
    x = tk.ones(2)
    assert isinstance(x, torch.Tensor) and isinstance(x, torch.DoubleTensor)
    assert not isinstance(x, torch.FloatTensor) and not isinstance(x.numpy(), torch.Tensor)


def test_a_number_that_varies_under_jit_keeps_float32():
    def function(x, n):
        return torch.mul(x.long(), n), torch.full((2,), n), x.sum().add(n), x.lerp(x * 2, n)

    compiled = tk.jit(function)
    for n in (0.5, 1.5, 2.5, 3.5):
        for ours, eager in zip(compiled(torch.ones(2), n), function(torch.ones(2), n), strict=True):
            np.testing.assert_array_equal(ours.numpy(), eager.numpy(), strict=True)


@pytest.mark.parametrize("transform", [lambda f: f, tk.jit])
def test_a_generator_has_a_stream_of_its_own(transform):
    torch.manual_seed(5)
    expected = [torch.rand(3).tolist() for _ in range(4)]
    generator, shared = torch.Generator().manual_seed(5), torch.get_rng_state()
    draw = transform(lambda: torch.rand(3, generator=generator))
    assert [draw().tolist() for _ in range(4)] == expected
    assert torch.get_rng_state() == shared


def test_set_grad_enabled_in_its_three_forms():
    with torch.set_grad_enabled(False):
        assert not torch.is_grad_enabled()
    decorated = torch.set_grad_enabled(False)(torch.is_grad_enabled)
    assert torch.is_grad_enabled() and not decorated()
    with torch.enable_grad():
        torch.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
        torch.set_grad_enabled(True)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("name", "advice"),
    [("vmap", "tk.vmap"), ("histogram", "np.histogram"), ("zeroes", "torch.zeros"), ("q", "Write")],
)
def test_a_missing_name_says_what_to_use(name, advice):
    with pytest.raises(AttributeError, match=f"has no '{name}'.*{advice}"):
        getattr(torch, name)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.round(x, -1),
        lambda x: np.polyval(x, tk.ones(1, dtype=np.float32)),
        lambda x: tk.linspace(x, x[0], 3),
        lambda x: np.mean(x) + np.gradient(x) + np.median(x) + np.true_divide(x, 7),
    ],
)
def test_numpys_functions_treat_both_kinds_of_integers_alike(call):
    ours, plain = (call(make([123456789, 3, 5])).numpy() for make in (torch.tensor, tk.tensor))
    np.testing.assert_array_equal(ours, plain, strict=True)

"""A method has NumPy's meaning or PyTorch's, and is an error where both accept it and disagree."""

import copy
import json
import pickle

import numpy as np
import pytest

import tinygrad_ko as tk

M = np.array([[3.0, 1.0, 2.0], [0.0, 5.0, 4.0]])
ARRAYS = {"m": M, "v": M[1], "c": np.stack([M, M + 9]), "one": np.array([7.0])}


def run(expression, convert, **more):
    return eval(expression, {name: convert(x.copy()) for name, x in ARRAYS.items()} | more)


def assert_same(ours, theirs):
    for mine, expected in zip(*(tk.trees.flatten(x)[0] for x in (ours, theirs)), strict=True):
        np.testing.assert_allclose(np.asarray(mine), np.asarray(expected), 1e-6, strict=True)


@pytest.mark.parametrize(
    "expression",
    [
        "m.max(axis=1)", "m.max(1, keepdims=True)", "m.min((0, 1))", "m.max(None)", "m.size + 0",
        "m.transpose((0, 1))", "m.transpose(1, 0)", "c.transpose(0, 2, 1)", "m.transpose()",
        "m.var()", "m.std(1)", "m.var(axis=0, ddof=1)", "m.repeat(2)", "v.repeat(2, axis=0)",
        "m.repeat(2, -1)", "c.repeat(2, 1)", "v.repeat(np.array([1, 0, 2]))", "one.repeat(3)",
        "m.argsort(1)", "m.argsort(0, 'stable')", "(m.sort(axis=0), m)[1]", "m.flatten('F')",
        "(m.put([1], [9]), m)[1]", "m.sum(1, np.float32)", "m.sum(())", "m.cumsum()",
    ],
)  # fmt: skip
def test_numpys_meaning(expression):
    assert_same(run(expression, tk.Tensor, np=np), run(expression, np.array, np=np))


@pytest.mark.parametrize(
    "expression",
    [
        "tuple(m.max(dim=1))", "m.min(1, True).indices", "m.max(1, keepdim=True)[0]", "m.max(v)",
        "m.size(0)", "tuple(m.size())", "c.transpose(1, 2)", "m.transpose(dim0=0, dim1=1)",
        "m.var(-1, unbiased=False)", "m.var(dim=1)", "m.std(1, keepdim=True)", "m.var(1, True)",
        "m.split(2, dim=1)", "v.repeat(2, 1)", "m.repeat(2, 2)", "m.repeat(2, 1, 1)",
        "m.repeat((2, 1))", "m.nonzero(as_tuple=False)", "m.argsort(dim=1, descending=True)",
        "tuple(m.sort(dim=1))", "tuple(m.sort(1, True))", "m.sum(1, True)", "m.squeeze(0)",
        "v.median()", "m.long().exp()", "m.float().mul(m.long())", "m.long().div(2)",
        "(c.flatten(1).zero_(), c)[1]", "(m.scatter_(1, m.argmax(1, True), -1.0), m)[1]",
        "m.new_zeros(2, 1)", "m.type(m.long().type())", "m.where(m > 1, 0.0)",
    ],
)  # fmt: skip
def test_pytorchs_meaning(expression):
    torch = pytest.importorskip("torch")
    assert_same(run(expression, tk.Tensor), run(expression, torch.tensor))


@pytest.mark.parametrize(
    "expression",
    [
        "m.max(1)", "v.min(0)", "v.repeat(2)", "m.repeat(2, 1)", "v.repeat([1, 2, 1])",
        "m.nonzero()", "m.transpose(0, 1)", "m.transpose(-2, -1)", "m.argsort(1, True)",
        "m.std(True)", "m.var(False)", "m.sort()", "m.sort(0)", "m.put(v.long(), v)",
    ],
)  # fmt: skip
def test_an_ambiguous_call_gives_both_spellings(expression):
    with pytest.raises(TypeError, match=r"As in NumPy: .+\n  As in PyTorch: .+"):
        run(expression, tk.Tensor)


def test_size_is_a_plain_number_wherever_one_is_wanted():
    x = tk.ones(2, 3, dtype=np.float32)
    for result in (x / x.size, x.size * x, x.numpy() / x.size, np.float32(1) * x.size):
        assert result.dtype == np.float32
    assert tk.jit(lambda x: x / x.size + x.size(0))(x).dtype == np.float32
    assert json.dumps(x.size) == f"{x.size}" == "6"
    assert type(pickle.loads(pickle.dumps(x.size))) is type(copy.copy(x.size)) is int
    assert x.reshape(x.size).shape == np.zeros(x.size).shape == (6,)
    with pytest.raises(IndexError, match=r"\(2, 3\) has no axis 2"):
        x.size(2)


def test_an_in_place_method_keeps_shape_and_kind():
    x = tk.arange(3)
    with pytest.raises(TypeError, match="without loss"):
        x.div_(2)
    with pytest.raises(ValueError, match="would turn shape"):
        x.add_(tk.ones(2, 3, dtype=int))
    with pytest.raises(TypeError, match=r"x = x.unsqueeze\("):
        x.unsqueeze_(0)
    assert x.tolist() == [0, 1, 2]


def test_to_takes_devices_dtypes_and_tensors():
    x = tk.ones(2)
    assert x.to(x.device, non_blocking=True) is x
    assert x.to(x.float()).dtype == x.to(device="cpu", dtype=np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="'cpu', not on 'cuda:0'"):
        x.to("cuda:0")


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_dlpack_both_ways(library):
    other = pytest.importorskip(library)
    x = tk.arange(6, dtype=np.float32).reshape(2, 3).T
    theirs = other.from_dlpack(x)
    back = tk.from_dlpack(theirs)
    if library == "torch" or (library == "numpy" and theirs.flags.writeable):  # since NumPy 2.2
        theirs[0, 0] = 9
    assert_same([x, back], [np.arange(6, dtype=np.float32).reshape(2, 3).T] * 2)


def test_dlpack_shares_only_read_only_memory_and_cuts_no_graph():
    x = tk.ones(3)
    shared = np.from_dlpack(x, copy=False)
    assert np.shares_memory(shared, x.numpy())
    assert not shared.flags.writeable
    with pytest.raises(TypeError, match="cut"):
        np.from_dlpack(x.requires_grad_())

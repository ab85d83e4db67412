import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import nn
import tinygrad_ko as tk
from tests.nn.training.problems import blobs, network, weights


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def trio(seed):
    model = network(nn.Dropout(0.3), seed=seed)
    optimizer = nn.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, nn.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def train(model, optimizer, scheduler):
    x, t = blobs()
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()
        scheduler.step()
    return weights(model)


def test_training_goes_on_with_the_same_bits(path):
    first = trio(0)
    train(*first)
    nn.save(path, *first)
    expected, second = train(*first), trio(1)
    nn.load(path, *second)
    np.testing.assert_array_equal(train(*second), expected)


def test_loading_weights_alone_leaves_the_random_stream(path):
    model = network()
    nn.save(path, model)
    tk.manual_seed(5)
    nn.load(path, model)
    assert tk.get_rng_state().item() == 5


def test_format_1_opens():
    model = nn.Linear(2, 1)
    optimizer = nn.optim.SGD(model.parameters())
    scheduler = nn.optim.lr_scheduler.StepLR(optimizer, 9)
    saved = nn.load(Path(__file__).with_name("format_1.safetensors"), model, optimizer, scheduler)
    assert (model.weight.tolist(), model.bias.tolist()) == ([[0.5, 0.0]], [-0.5])
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1.0, 2.0]]
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.25, 0.9)
    assert (scheduler.last_epoch, scheduler.step_size, tk.get_rng_state().item()) == (1, 1, 7)
    assert (saved.metadata, saved.arrays["mean"].tolist()) == ({"이름": "값"}, [1.5, 2.5])


def test_strided_arrays_and_tied_weights_come_back(path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 2), nn.Linear(3, 2))
        model[1].weight = model[0].weight
        return model

    model, other, table = tied(), tied(), np.arange(6.0).reshape(3, 2)
    model[0].weight.data = tk.Tensor(table, dtype=np.float32).T
    extras = {"t": table.T, "every other": table[::2], "big": table.astype(">f8"), "0-d": np.True_}
    nn.save(path, model, arrays=extras, metadata={"n": np.int64(3)})
    saved = nn.load(path, other)
    assert other[1].weight is other[0].weight
    np.testing.assert_array_equal(other[0].weight.numpy(), table.T)
    assert saved.metadata == {"n": 3}
    for name, array in extras.items():
        assert saved.arrays[name].tolist() == array.tolist()


def test_differences_are_listed_and_nothing_changes(path):
    nn.save(path, *trio(0))
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5))
    before, optimizer = weights(model), nn.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="model.safetensors does not fit") as caught:
        nn.load(path, model, optimizer, nn.optim.lr_scheduler.LinearLR(optimizer))
    for part in ["(3, 8)", "(5, 8)", "missing: 1.weight", "optimizer: ", "holds StepLR"]:
        assert part in str(caught.value)
    np.testing.assert_array_equal(weights(model), before)


def test_a_missing_optimizer_leaves_a_fitting_model_as_it_was(path):
    nn.save(path, trio(0)[0])
    model, optimizer, _ = trio(1)
    before = weights(model)
    with pytest.raises(ValueError, match="optimizer: the file holds none"):
        nn.load(path, model, optimizer)
    np.testing.assert_array_equal(weights(model), before)


def test_a_file_cut_anywhere_is_refused(path):
    model = network()
    nn.save(path, model)
    content = path.read_bytes()
    for length in [*range(0, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="model.safetensors is truncated"):
            nn.load(path, model)


@pytest.mark.parametrize(
    ("header", "message"),
    [(json.dumps({"format": 2}), "has format 2"), ("{", "damaged"), ("[]", "damaged")],
)
def test_an_unknown_header_is_refused(path, header, message):
    safetensors.numpy.save_file({"a": np.ones(1)}, path, {"tinygrad_ko": header})
    with pytest.raises(ValueError, match=message):
        nn.read_checkpoint(path)


def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    nn.save(path, network())
    before = path.read_bytes()
    with pytest.raises(TypeError, match="JSON"):
        nn.save(path, network(seed=1), metadata={"f": print})
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        nn.save(path, network(seed=1))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_weights_move_to_pytorch_and_back(path, dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    layers = [torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh()]
    theirs = torch.nn.Sequential(*layers, torch.nn.Linear(8, 3)).to(getattr(torch, dtype))
    ours, x = network(nn.BatchNorm1d(8)).eval(), blobs()[0].astype(np.float32)
    save_file(theirs.state_dict(), path)
    nn.load(path, ours)
    expected = theirs.float().eval()(torch.tensor(x)).detach()
    np.testing.assert_allclose(ours(x).numpy(), expected, atol=1e-6)
    nn.save(path, other := network(nn.BatchNorm1d(8), seed=1).eval())
    theirs.load_state_dict(load_file(path))
    np.testing.assert_allclose(other(x).numpy(), theirs(torch.tensor(x)).detach(), atol=1e-6)
    torch.save(theirs.state_dict(), path)
    with pytest.raises(ValueError, match="pickles are never opened"):
        nn.load(path, ours)

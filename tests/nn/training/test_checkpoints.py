import json
import os
import subprocess
import sys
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


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens(version):
    model = nn.Linear(2, 1)
    optimizer = nn.optim.SGD(model.parameters())
    scheduler = nn.optim.lr_scheduler.StepLR(optimizer, 9)
    saved = nn.load(
        Path(__file__).with_name(f"format_{version}.safetensors"), model, optimizer, scheduler
    )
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
    [(json.dumps({"format": 3}), "has format 3"), ("{", "damaged"), ("[]", "damaged")],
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


@pytest.mark.parametrize("version", [1, 2])
def test_a_schedule_loaded_without_its_optimizer_sets_the_saved_rate(version):
    model = nn.Linear(2, 1)
    scheduler = nn.optim.lr_scheduler.StepLR(nn.optim.SGD(model.parameters(), lr=3), 9)
    nn.load(Path(__file__).with_name(f"format_{version}.safetensors"), model, None, scheduler)
    assert scheduler.optimizer.param_groups[0]["lr"] == 0.25


class RatesByEpoch(nn.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, rates):
        self.rates = rates
        super().__init__(optimizer)

    def rate(self, lr, base_lr):
        return self.rates.get(self.last_epoch, lr)


@pytest.mark.parametrize("rate_before_loading", [0.5, 0.7])
def test_a_schedule_keeps_the_keys_of_its_dicts(path, rate_before_loading):
    model = nn.Linear(2, 1)
    nn.save(path, model, None, RatesByEpoch(nn.optim.SGD(model.parameters(), lr=1), {1: 0.5}))
    scheduler = RatesByEpoch(nn.optim.SGD(model.parameters(), lr=1), {1: rate_before_loading})
    nn.load(path, model, None, scheduler)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


def test_a_dict_may_have_the_key_that_safetensors_reserves(path):
    nn.save(path, {"__metadata__": np.arange(2)})
    assert nn.load(path)["__metadata__"].tolist() == [0, 1]


def test_damage_anywhere_is_noticed_and_nothing_is_loaded(path):
    train(*(parts := trio(0)))
    nn.save(path, *parts, arrays={"mean": np.ones(3)}, metadata={"epoch": 12})
    content, model = path.read_bytes(), trio(1)[0]
    before = weights(model)
    damaged = [content[:-200] + bytes(200), content.replace(b"F32", b"I32", 1)]
    for place in range(0, len(content), 13):
        damaged.append(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    for variant in damaged:
        path.write_bytes(variant)
        with pytest.raises(ValueError, match="damaged|truncated|has format 3|as [A-Z]"):
            nn.load(path, model)
    np.testing.assert_array_equal(weights(model), before)


def pair(order, grouped=False):
    model = nn.Module()
    for name in order:
        setattr(model, name, nn.Parameter([1.0]))
    params = [{"params": p} for p in model.parameters()] if grouped else model.parameters()
    return model, nn.optim.SGD(params, momentum=0.9)


def test_optimizer_state_follows_the_parameters_names(path):
    model, optimizer = pair("ab")
    model.a.grad, model.b.grad = [1.0], [2.0]
    optimizer.step()
    nn.save(path, model, optimizer)
    model, optimizer = pair("ba")
    nn.load(path, model, optimizer)
    assert [optimizer.state[p]["momentum_buffer"].item() for p in (model.a, model.b)] == [1, 2]
    nn.save(path, *pair("ab", grouped=True))
    with pytest.raises(ValueError, match="optimizer: its parameter groups differ .* in a, b"):
        nn.load(path, *pair("ba", grouped=True))


def test_a_state_dict_is_saved_in_either_order_and_comes_back(path):
    expected = weights(saved := network())
    for arguments in [(path, saved.state_dict()), (saved.state_dict(), str(path)), (path, saved)]:
        nn.save(*arguments)
        models = [network(seed=seed) for seed in (1, 2, 3)]
        assert list(nn.load(path)) == list(saved.state_dict())
        models[0].load_state_dict(nn.load(path))
        nn.load(path, models[1])
        nn.load(path, models[2].state_dict())
        assert all((weights(model) == expected).all() for model in models)


def test_nested_dicts_come_back_with_their_types(path):
    train(*(first := trio(0)))
    extras = {"epoch": 3, "a.b": np.ones(2), "a": {"b": np.zeros(1)}, 7: (None, ["x", 1.5])}
    nn.save({"parts": [part.state_dict() for part in first], **extras}, path)
    saved, second = nn.load(path), trio(1)
    for part, state in zip(second, saved.pop("parts"), strict=True):
        part.load_state_dict(state)
    np.testing.assert_equal(saved, extras)
    assert type(saved["a.b"]) is np.ndarray and type(saved[7]) is tuple
    tk.manual_seed(0)
    expected = train(*first)
    tk.manual_seed(0)
    np.testing.assert_array_equal(train(*second), expected)


def test_shards_load_from_their_index_or_folder(tmp_path):
    saved, index = network(), tmp_path / "model.safetensors.index.json"
    shards = {name: f"part-{name[0]}.safetensors" for name in saved.state_dict()}
    for shard in set(shards.values()):
        part = {k: v.numpy() for k, v in saved.state_dict().items() if shards[k] == shard}
        safetensors.numpy.save_file(part, tmp_path / shard)
    index.write_text(json.dumps({"weight_map": shards}))
    for place in (index, tmp_path):
        nn.load(place, model := network(seed=1))
        np.testing.assert_array_equal(weights(model), weights(saved))
    for shard, message in [("../x", "beside their index"), ("part-0.safetensors", "lacks it")]:
        index.write_text(json.dumps({"weight_map": {**shards, "more": shard}}))
        with pytest.raises(ValueError, match=message):
            nn.load(index, model)


def test_bfloat16_and_empty_arrays_are_stored_as_they_are(path):
    import ml_dtypes

    arrays = {"narrow": np.array([1.5, 3e38], ml_dtypes.bfloat16), "empty": np.ones((0, 3))}
    nn.save(path, nn.Module(), arrays=arrays)
    for name, array in nn.read_checkpoint(path).arrays.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


PEAK_OF_SAVING_AND_LOADING = """
import sys, numpy as np, nn, safetensors
def peak():
    return next(int(x.split()[1]) for x in open("/proc/self/status") if "VmHWM" in x) / 1024
model = nn.ParameterList(nn.Parameter(np.ones(2**20, "f4")) for _ in range(25))
before = peak()
nn.save(sys.argv[1], model)
kept = nn.load(sys.argv[1], model)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_and_loading_need_no_second_copy_of_the_model(path):
    command = [sys.executable, "-c", PEAK_OF_SAVING_AND_LOADING, path]
    assert float(subprocess.check_output(command, cwd=Path(__file__).parents[3])) < 30  # of 100 MB

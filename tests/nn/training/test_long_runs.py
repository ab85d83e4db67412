"""Runs that are interrupted, killed and resumed, or that go on and on."""

import random
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.nn.training.problems import blobs, network, stateful_run, weights
from tinygrad_ko.compiler.function import Compiled

ROOT = Path(__file__).parents[3]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def assert_same_run(first, second):
    np.testing.assert_array_equal(weights(first[0]), weights(second[0]))
    assert first[1].step_loss.tobytes() == second[1].step_loss.tobytes()
    assert dict(first[1]) == dict(second[1])


@pytest.mark.parametrize("compile", [False, True])
def test_a_run_in_pieces_has_the_bits_of_a_whole_one(path, compile):
    options = {"compile": compile, "validation": blobs(20, 1), "patience": 50}
    for seed, steps in enumerate([3, 10, 23, 23]):  # only the first seed may matter
        pieces = stateful_run(seed, steps=steps, checkpoint=path, resume=True, **options)
    assert_same_run(pieces, stateful_run(steps=23, **options))


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_saved_in_each_format_resumes(path, version):
    path.write_bytes(Path(__file__).with_name(f"format_{version}_run.safetensors").read_bytes())
    saved = nn.read_checkpoint(path).arrays["step_loss"]
    _, history = stateful_run(epochs=3, patience=5, checkpoint=path, resume=True, compile=False)
    assert len(saved) == 7 and list(history.step_loss[:7]) == list(saved)
    np.testing.assert_allclose(history["loss"], history.step_loss.reshape(3, 5).mean(1))


def test_ctrl_c_leaves_a_checkpoint_of_whole_steps(path, ctrl_c_raises):
    calls = []

    def interrupting(output, target):
        calls.append(None)
        if len(calls) == 8:
            signal.raise_signal(signal.SIGINT)
        return nn.accuracy(output, target)

    with pytest.raises(KeyboardInterrupt):
        stateful_run(checkpoint=path, compile=False, metrics={"accuracy": interrupting})
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert len(nn.read_checkpoint(path).arrays["step_loss"]) == len(calls) <= 10
    resumed = stateful_run(checkpoint=path, resume=True, compile=False)
    assert_same_run(resumed, stateful_run(compile=False))


def test_a_stream_resumes_at_its_next_batch(path):
    def run(**options):
        model, batches = network(), lambda epoch: (blobs(5, 3 * epoch + i) for i in range(3))
        return model, nn.fit(model, batches, compile=False, progress=False, **options)

    run(steps=4, checkpoint=path)
    assert_same_run(run(steps=8, checkpoint=path, resume=True), run(steps=8))


def test_an_earlier_run_is_neither_replaced_nor_misread_by_accident(path):
    options = {"checkpoint": path, "compile": False}
    stateful_run(steps=2, **options)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="resume=True"):
        stateful_run(**options)
    with pytest.raises(ValueError, match="batches of 10, not 50 rows in batches of 25"):
        stateful_run(resume=True, batch_size=25, **options)
    assert path.read_bytes() == before
    assert len(stateful_run(resume=False, steps=1, **options)[1].step_loss) == 1


@pytest.fixture
def compiled_calls(monkeypatch):
    """Has an entry for each call that `fit` makes to compiled code."""
    calls, call = [], Compiled.__call__
    monkeypatch.setattr(Compiled, "__call__", lambda *args: (calls.append(1), call(*args))[1])
    return calls


def test_by_default_the_same_steps_are_compiled_however_the_run_is_cut(
    path, monkeypatch, compiled_calls
):
    monkeypatch.setattr(nn.training.budget, "_EAGER_STEP", 0.1)
    options = {"validation": blobs(20, 1), "batch_size": 16}
    whole, count = stateful_run(steps=40, **options), len(compiled_calls)
    assert 10 < count < 55
    for steps in (4, 8, 12, 16, 28, 40):
        pieces = stateful_run(steps=steps, checkpoint=path, resume=True, **options)
    assert_same_run(pieces, whole)
    assert len(compiled_calls) >= 2 * count  # each piece also ends by validating


def uneven_run(model_type=nn.Linear, **options):
    tk.manual_seed(0)
    model, rng = nn.Sequential(model_type(4, 3), nn.Dropout(0.2)), np.random.default_rng(0)
    sizes = rng.integers(33, 49, 30)
    batches = [(rng.normal(size=(n, 4)), rng.integers(3, size=n)) for n in sizes]
    return model, nn.fit(model.double(), batches, seed=0, progress=False, **options)


@pytest.mark.parametrize("compile", [None, True])
def test_batches_of_many_sizes_share_padded_code_however_the_run_is_cut(path, monkeypatch, compile):
    monkeypatch.setattr(nn.training.budget, "_EAGER_STEP", 0.1)
    eager, compilations, make = uneven_run(steps=60, compile=False), [], Compiled._compile

    def noting(compiled, kind, *args):
        compilations.append(kind.bucket)
        return make(compiled, kind, *args)

    monkeypatch.setattr(Compiled, "_compile", noting)
    whole = uneven_run(steps=60, compile=compile)
    assert len(compilations) == 4 and all(compilations[2:])  # the first two may be of one size
    np.testing.assert_allclose(weights(whole[0]), weights(eager[0]), 1e-10)
    for steps in (1, 2, 7, 31, 60):
        pieces = uneven_run(steps=steps, compile=compile, checkpoint=path, resume=True)
    np.testing.assert_array_equal(weights(pieces[0]), weights(whole[0]))


def test_a_model_that_cannot_be_padded_is_still_compiled(compiled_calls):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + np.arange(len(x))[:, None] % 2

    found, expected = (uneven_run(Counting, steps=6, compile=x)[0] for x in (True, False))
    np.testing.assert_allclose(weights(found), weights(expected), 1e-10)
    assert len(compiled_calls) == 6


def test_by_default_nothing_is_compiled_that_has_not_paid_off(compiled_calls):
    nn.fit(network(), [blobs(rows) for rows in range(5, 30)], progress=False)
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(200)])
    nn.fit(model, blobs(), progress=False)
    assert not compiled_calls


def run_with(path, lr=0.1, betas=(0.9, 0.99), kind="Adam", length=9, noise=0, **options):
    model, (x, t) = network(), blobs()
    x[17, 2] += noise
    optimizer = getattr(nn.optim, kind)(model.parameters(), lr, betas)
    scheduler = length and nn.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    settings = {"epochs": 2, "batch_size": 16, "validation": blobs(9), "seed": 0, **options}
    parts = {"optimizer": optimizer, "scheduler": scheduler, "checkpoint": path, "resume": True}
    return nn.fit(model, (x, t), progress=False, **parts, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.2}, "lr 0.1, not 0.2"),
        ({"betas": (0.5, 0.99)}, r"betas \[0.9, 0.99\], not \[0.5"),
        ({"kind": "AdamW"}, "optimizer Adam, not AdamW"),
        ({"length": 20}, "schedule's T_max 9, not 20"),
        ({"length": None}, "schedule's kind CosineAnnealingLR, not None"),
        ({"schedule_every": "step"}, "schedule_every epoch, not step"),
        ({"noise": 0.01}, "checksums of inputs"),
        ({"validation": blobs(9, 1)}, "checksums of the set val"),
        ({"shuffle": False}, "shuffle True, not False"),
        ({"drop_last": True}, "number of batches 4, not 3"),
        ({"seed": 1}, "seed 0, not 1"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "loss cross_entropy, not"),
    ],
)
def test_resuming_with_other_settings_names_the_difference(path, change, message):
    run_with(path)
    with pytest.raises(ValueError, match=message):
        run_with(path, epochs=3, **change)
    assert len(run_with(path, epochs=3)["loss"]) == 3


@pytest.mark.parametrize("mover", ["OneCycleLR", "ReduceLROnPlateau", "on_epoch"])
@pytest.mark.parametrize("same_objects", [False, True])
def test_a_rate_that_the_run_itself_has_moved_is_no_difference(path, mover, same_objects):
    def make():
        optimizer = nn.optim.Adam((model := network()).parameters(), 0.1)
        if mover == "on_epoch":
            group = optimizer.param_groups[0]
            return model, {"optimizer": optimizer, "on_epoch": lambda _: group.update(lr=0.01)}
        arguments = (0.1, 9) if mover == "OneCycleLR" else ("min", 0.5, 0, 0.9)
        return model, {"scheduler": getattr(nn.optim.lr_scheduler, mover)(optimizer, *arguments)}

    model, options = make()
    for epochs in (3, 5, 7):
        model, options = (model, options) if same_objects else make()
        options |= {"checkpoint": path, "resume": True, "progress": False}
        assert len(nn.fit(model, blobs(), epochs=epochs, **options)["loss"]) == epochs


def test_seeded_runs_in_threads_are_those_of_one_thread():
    models = [network(nn.Dropout(0.3)) for _ in range(4)]
    options = {"seed": 3, "batch_size": 5, "progress": False}
    nn.fit(models[0], blobs(), **options)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: nn.fit(model, blobs(), **options), models[1:]))
    assert all((weights(model) == weights(models[0])).all() for model in models)


@pytest.mark.slow
def test_fifty_kills_leave_checkpoints_that_end_in_the_same_bits(path):
    script = (
        "import sys; from tests.nn.training.problems import stateful_run;"
        "stateful_run(steps=10**9, checkpoint=sys.argv[1], checkpoint_every=1, resume=True)"
    )
    stateful_run(steps=1, checkpoint=path)
    moments, steps = random.Random(0), 1
    for _ in range(50):
        written = path.stat().st_mtime_ns
        with subprocess.Popen([sys.executable, "-c", script, path], cwd=ROOT) as process:
            while path.stat().st_mtime_ns == written and process.poll() is None:
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.03))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        saved = nn.load(path, network(nn.BatchNorm1d(8), nn.Dropout()))
        assert len(saved.arrays["step_loss"]) >= steps
        steps = len(saved.arrays["step_loss"])
    assert steps > 30
    resumed = stateful_run(steps=steps + 9, checkpoint=path, resume=True)
    assert_same_run(resumed, stateful_run(steps=steps + 9))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("compile", [False, True])
def test_memory_stays_flat_over_100_000_steps(compile):
    pages, blocks = [], []

    def note(history):
        pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
        blocks.append(sys.getallocatedblocks())

    model = nn.Linear(4, 3)
    optimizer = nn.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    options = {"batch_size": 2, "metrics": {}, "compile": compile, "progress": False}
    nn.fit(model, blobs(10_000), optimizer=optimizer, epochs=20, on_epoch=note, **options)
    assert (pages[-1] - pages[1]) * 4096 < 2 * 2**20  # of which the step losses take 0.7 MB
    assert blocks[-1] - blocks[1] < 1000


@pytest.mark.parametrize("compile", [False, True, None])
def test_adam_on_a_large_model_takes_under_five_times_its_bytes(
    compile, monkeypatch, compiled_calls
):
    monkeypatch.setattr(nn.training.budget, "_EAGER_STEP", 0.5)
    x = np.full((10, 1200), 0.5, np.float32)
    tk.jit(tk.exp)(x)  # loads the compiler
    tracemalloc.start()
    model = nn.Sequential(*[nn.Linear(1200, 1200) for _ in range(4)])
    nn.fit(model, (x, x), batch_size=4, epochs=3, compile=compile, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(compiled_calls) > 1 and peak < 5 * weights(model).nbytes

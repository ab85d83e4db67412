"""Run by test_mpi.py under mpiexec: `python -m tests.nn.training.on_ranks JOB FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from tests.nn.training.problems import blobs, network, stateful_run, weights


def root_of_squares(output, target):
    return ((output - target) ** 2).sum().sqrt()


def results(rank):
    """Ranks start from different weights. The last batches have 1, 4 and 7 rows."""
    found = {}
    x, t = blobs(49)
    weighted = nn.CrossEntropyLoss(np.array([1.0, 5.0, 0.2]))
    cases = {
        "compiled": ((x, t), {"compile": True, "batch_size": 16, "clip_norm": 0.5}),
        "eager": ((x, t), {"batch_size": 15, "compile": False}),
        "weighted": (
            (x, np.where(x[:, 3] > 0, -100, t)),
            {"loss": weighted, "batch_size": 7, "compile": True},
        ),
        "summed": ((x, x[:, :3]), {"loss": nn.MSELoss(reduction="sum"), "batch_size": 16}),
        "no mean": ((x, x[:, :3]), {"loss": root_of_squares, "batch_size": 15}),
        "no mean, compiled": ((x, x[:, :3]), {"loss": root_of_squares, "compile": True}),
        "loader": (nn.data.DataLoader(nn.data.TensorDataset(x, t), 16, shuffle=True), {"seed": 0}),
        "stream": ([(x[:42], t[:42]), (x[42:], t[42:])], {"compile": False}),
    }
    for name, (data, options) in cases.items():
        model = network(seed=rank).double()
        optimizer = nn.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        history = nn.fit(model, data, optimizer=optimizer, epochs=2, validation=data, **options)
        found[name] = np.concatenate([weights(model), history.step_loss, *history.values()])

    model = network(seed=rank).double()
    model.unused = nn.Parameter(np.ones(2))
    optimizer = nn.DistributedOptimizer(nn.optim.AdamW(model.parameters(), lr=0.05))

    @tk.jit
    def step(x, t):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()

    for rows in (12, 13, 13, 12):  # only some ranks meet a new shape, and trace again
        step(*optimizer.shard(x[:rows], t[:rows]))
    return {**found, "own loop": weights(model)}


def agree(folder, rank):
    np.savez(folder / f"{rank}.npz", **results(rank))


def huge(folder, rank):
    """Messages of 2 GiB and a little more, whose bytes MPI cannot count."""
    values = np.zeros(2**31 + 8, np.uint8)
    values[[0, 2**30, -1]] = rank + 1
    assert nn.world().sum(values)[[0, 1, 2**30, -1]].tolist() == [3, 0, 3, 3]
    nn.world().broadcast([tensor := tk.Tensor(values.view(np.float32))])
    assert tensor.numpy().view(np.uint8)[[0, 1, 2**30, -1]].tolist() == [1, 0, 1, 1]


def resume(folder, rank):
    options = {"checkpoint": folder / "run.safetensors", "resume": True, "compile": False}
    stateful_run(steps=7, **options)
    pieces = stateful_run(seed=1, steps=12, **options)[0]
    np.save(
        folder / f"{rank}.npy", [weights(pieces), weights(stateful_run(steps=12, compile=False)[0])]
    )


def fail(how):
    def job(folder, rank):
        nn.fit(
            network(),
            blobs(),
            epochs=10**9,
            compile=False,
            checkpoint=folder / "run.safetensors",
            on_epoch=lambda history: rank == 1 and how(),
        )

    return job


def bad_row(spoil):
    def job(folder, rank):
        x, t = blobs()
        spoil(x, t)
        nn.fit(network(), (x, t), shuffle=False, batch_size=10)

    return job


JOBS = {
    "agree": agree,
    "huge": huge,
    "resume": resume,
    "early": agree,
    "raise": fail(lambda: 1 / 0),
    "exit": fail(sys.exit),
    "kill": fail(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "interrupt": fail(lambda: signal.raise_signal(signal.SIGINT)),
    "label": bad_row(lambda x, t: t.put(39, 7)),
    "nan": bad_row(lambda x, t: x.put(39 * 4, np.nan)),
    "other data": lambda folder, rank: nn.fit(network(), blobs(seed=rank)),
}

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    if sys.argv[1] == "early" and os.environ["PMI_RANK"] == "1":
        raise FileNotFoundError("no data on this machine")
    JOBS[sys.argv[1]](Path(sys.argv[2]), nn.world().rank)

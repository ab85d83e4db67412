"""Whole epochs of `nn.fit` beside a plain loop in each peer, shuffling and batching included."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from engines import ENGINES, build_model
from worker import environment_for
from workloads import LEARNING_RATES, named

ROWS = {"twolayer": 60_000, "mlp": 60_032, "cnn": 12_800}  # whole batches
EPOCHS = 4


def epoch_ends(engine, workload, x, t):
    size, ends = workload.batch[0], []
    if engine == "fit":
        import nn

        model = build_model(nn, workload.layers)
        kind = nn.optim.Adam if workload.optimizer == "adam" else nn.optim.SGD
        optimizer = kind(model.parameters(), lr=LEARNING_RATES[workload.optimizer])
        settings = {"epochs": EPOCHS, "batch_size": size, "progress": False, "compile": True}
        nn.fit(
            model,
            (x, t),
            optimizer=optimizer,
            on_epoch=lambda _: ends.append(time.perf_counter()),
            **settings,
        )
        return ends
    step, convert = ENGINES[engine](workload)
    convert = np.asarray if engine == "jax" else convert  # it takes ndarrays quickest as they are
    for _ in range(EPOCHS):
        for rows in np.random.permutation(len(x)).reshape(-1, size):
            loss = step(convert(x.take(rows, 0)), convert(t[rows]))
        loss.item()
        ends.append(time.perf_counter())
    return ends


def measure(engine, name, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    workload = named(name)
    x, t = next(workload._replace(batch=(ROWS[name], *workload.batch[1:])).batches())
    print(statistics.median(np.diff(epoch_ends(engine, workload, x, t))))  # the first compiles


def seconds(engine, name, cores):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, engine, name, str(cores)]
        return float(subprocess.check_output(command, env=environment_for(cores, cache)))


def main():
    cores = len(os.sched_getaffinity(0))
    print("| Workload | Rows | An epoch of `fit` | Best peer | Ratio |\n|---|---|---|---|---|")
    for name, rows in ROWS.items():
        ours = seconds("fit", name, cores)
        best, peer = min(
            (seconds(e, name, n), f"{e} on {n}") for e in ("torch", "jax") for n in {1, cores}
        )
        times = f"{ours * 1e3:.0f} ms | {best * 1e3:.0f} ms, {peer}"
        print(f"| {name} | {rows:,} | {times} | {best / ours:.2f}× |")


if __name__ == "__main__":
    measure(*sys.argv[1:]) if len(sys.argv) > 1 else main()

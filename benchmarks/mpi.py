"""`fit` on the cnn workload with one and with two one-thread ranks, and the cost of talking.

python benchmarks/mpi.py        (needs the mpi extra, and mpiexec)
"""

import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np
from engines import build_model
from workloads import STANDARD

import nn
import tinygrad_ko as tk

ROUNDS, EPOCHS, STEPS = 3, 9, 40
WORKLOAD = next(workload for workload in STANDARD if workload.name == "cnn")
#: Assumed for the estimates: seconds a hop, and bytes a second.
NETWORKS = {"10 Gbit Ethernet": (30e-6, 1.25e9), "100 Gbit InfiniBand": (2e-6, 12.5e9)}


def measure():
    """On each rank: the median time of a step, and of an all-reduce of the gradients alone."""
    tk.manual_seed(0)
    model, ends = build_model(nn, WORKLOAD.layers), []
    data = tuple(map(np.concatenate, zip(*WORKLOAD.batches(STEPS), strict=True)))
    history = nn.fit(
        model,
        data,
        batch_size=WORKLOAD.batch[0],
        epochs=EPOCHS,
        progress=False,
        compile=True,
        on_epoch=lambda _: ends.append(time.perf_counter()),
    )
    gradients = np.ones(sum(p.size for p in model.parameters()), np.float32)
    start = time.perf_counter()
    for _ in range(1000):
        nn.world().sum(gradients)
    figures = {
        "all_reduce": (time.perf_counter() - start) / 1000,
        "step": np.median(np.diff(ends)) / STEPS,
        "bytes": gradients.nbytes,
        "loss": history.step_loss[10],
    }
    if nn.world().rank == 0:
        print(json.dumps(figures))


def launch(ranks):
    command = ["mpiexec", "-n", str(ranks), sys.executable, __file__, "measure"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=one_thread))


def estimated_all_reduce(machines, size, latency, bandwidth):
    """Recursive halving, then doubling: 2 log2(N) hops, and twice the message in all."""
    return 2 * np.log2(machines) * latency + 2 * (1 - 1 / machines) * size / bandwidth


def main():
    rounds = [(launch(1), launch(2)) for _ in range(ROUNDS)]
    one, two = (
        {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        for runs in zip(*rounds, strict=True)
    )
    np.testing.assert_allclose(two["loss"], one["loss"], rtol=1e-3)
    print(f"1 rank   {one['step'] * 1e3:.2f} ms a step")
    print(f"2 ranks  {two['step'] * 1e3:.2f} ms a step, {one['step'] / two['step']:.2f}x as fast")
    print(f"all-reduce of {two['bytes']:,} bytes: {two['all_reduce'] * 1e6:.0f} us\n")
    print(f"Estimates, not measurements, for one rank and {WORKLOAD.batch[0]} rows a machine:")
    for name, network in NETWORKS.items():
        for machines in (8, 64):
            talking = estimated_all_reduce(machines, two["bytes"], *network)
            gain = machines * one["step"] / (one["step"] + talking)
            print(f"{name}, {machines}: all-reduce {talking * 1e6:.0f} us, {gain:.1f}x the rows/s")


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else main()

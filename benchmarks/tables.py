"""Times the table tools: `python benchmarks/tables.py rows`, or `... mnist [FOLDER]`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import nn
from nn.data.download import fetch


def write_table(path, rows):
    """An identifier, six fractions with gaps, two counts, two categories, a date and a label."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 6))
    city = rng.integers(0, 12, rows)
    score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + (city % 3 - 1) + rng.normal(0, 0.3, rows)
    x[:, 3:][rng.random((rows, 3)) < 0.02] = np.nan
    pd.DataFrame(x.round(5)).add_prefix("x").assign(
        id=np.arange(rows),
        age=rng.integers(18, 90, rows),
        visits=rng.poisson(3, rows),
        city=np.char.add("city ", city.astype(str)),
        plan=rng.choice(["free", "basic", "full"], rows),
        joined=np.datetime64("2020-01-01") + rng.integers(0, 2000, rows),
        label=np.where(score > 0, "stays", "leaves"),
    ).to_csv(path, index=False)


def measure(*arguments):
    """The seconds and peak memory of one command, in a process of its own."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "nn.cli", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{command} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss * unit / 1e6:.0f} MB"


def rows(counts):
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data.csv")
            with ProcessPoolExecutor(1) as elsewhere:  # a child inherits its parent's peak memory
                elsewhere.submit(write_table, data, count).result()
            training = measure("train", "--data", data, "--target", "label", "--out", folder)
            accuracy = json.loads(Path(folder, "metrics.json").read_text())["test_accuracy"]
            predicting = measure("predict", folder, data)
        print(f"{count:>9,} rows: train {training}, accuracy {accuracy:.3f}; predict {predicting}")


def mnist(root, epochs, dtype, alpha):
    """784-100-10 with Adam on batches of 200, as is the default of MLPClassifier."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    (x, t), (x_test, t_test) = nn.data.load_mnist(root=root)
    x = x.astype(dtype)
    ours = {"epochs": epochs, "batch_size": 200, "optimizer": nn.optim.Adam, "random_state": 0}
    ours["weight_decay"] = alpha / 200  # scikit-learn divides its penalty by the batch size
    theirs = {"max_iter": epochs, "n_iter_no_change": epochs, "alpha": alpha, "random_state": 0}
    for model in (
        nn.NetClassifier(**ours),
        nn.NetRegressor(**ours),
        MLPClassifier(**theirs),
        MLPRegressor(**theirs),
    ):
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):  # that the loss is still falling
            model.fit(x, t)
        seconds = time.perf_counter() - start
        print(
            f"{type(model).__name__:<14}{seconds:6.2f} s, score {model.score(x_test, t_test):.4f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rows", "mnist"])
    parser.add_argument("folder", nargs="?", help="MNIST's files; by default they are downloaded")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--alpha", type=float, default=1e-4, help="the L2 penalty")
    options = parser.parse_args()
    root = options.folder or (options.what == "mnist" and fetch("mnist"))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TINYGRAD_KO_CACHE"] = cache  # an empty one, so that compiling counts
        if options.what == "rows":
            rows(options.rows)
        else:
            mnist(root, options.epochs, options.dtype, options.alpha)

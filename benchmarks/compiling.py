"""How long imports and the first calls of long functions take."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import nn
import tinygrad_ko as tk


def import_seconds(statement):
    script = (
        f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as folder:  # bytecode is cached, as after an install
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        runs = [
            subprocess.check_output([sys.executable, "-c", script], env=environment)
            for _ in range(10)
        ]
    return statistics.median(map(float, runs[1:]))


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(16, 64)

    def forward(self, x):
        h = None
        for step in x:
            h = self.cell(step, h)
        return h


def first_call_seconds(model, shape):
    optimizer, x = nn.optim.Adam(model.parameters()), np.ones(shape, np.float32)

    @tk.jit
    def step(x):
        optimizer.zero_grad()
        output = model(x)
        (output[0] if isinstance(output, tuple) else output).mean().backward()
        optimizer.step()

    start = time.perf_counter()
    step(x)
    return time.perf_counter() - start


def main():
    numpy, ours = import_seconds("import numpy"), import_seconds("import tinygrad_ko, nn")
    print(f"import tinygrad_ko, nn: {ours:.3f} s, {ours / numpy:.2f} times NumPy's {numpy:.3f} s")
    deep = nn.Sequential(*[layer for _ in range(100) for layer in (nn.Linear(64, 64), nn.Tanh())])
    cases = {
        "100 layers": (deep, (32, 64)),
        "an RNN cell in a loop of 500 steps": (Recurrence(), (500, 32, 16)),
        "an LSTM over 500 steps": (nn.LSTM(16, 64), (500, 32, 16)),
    }
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as os.environ["TINYGRAD_KO_CACHE"]:
            print(f"first call, {name}: {first_call_seconds(*case):.1f} s")


if __name__ == "__main__":
    main()

"""Shapes that vary: training on sequences of many lengths, and generating with a growing context.

python benchmarks/lengths.py [training] [generating] [defaults] [--model encoder] [--steps 600]

`defaults` times `fit` as it comes against `compile=False`, on runs too short to repay compiling.
Each engine runs in a process of its own, with an empty cache, so that compiling is included.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from timing import seconds
from worker import environment_for

TOKENS, WIDTH, HEADS, BATCH, SHORTEST, LONGEST = 100, 64, 4, 16, 8, 160
ENGINES = {
    "training": ["torch", "eager", "jit", "fit"],
    "generating": ["torch", "eager", "jit"],
    "defaults": ["uncompiled", "fit"],
}


def libraries(engine):
    """PyTorch's `torch`, `nn` and `optim`, or ours, with what to wrap a step in."""
    if engine == "torch":
        import torch

        return torch, torch.nn, torch.optim, lambda f: f
    import nn
    import tinygrad_ko as tk
    from tinygrad_ko import torch

    return torch, nn, nn.optim, tk.jit if engine == "jit" else lambda f: f


def encoder(torch, nn):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(TOKENS, WIDTH)
            self.positions = nn.Parameter(torch.zeros(LONGEST, WIDTH))
            block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
            self.blocks = nn.TransformerEncoder(block, 2)
            self.head = nn.Linear(WIDTH, TOKENS)

        def forward(self, tokens):
            return self.head(
                self.blocks(self.embedding(tokens) + self.positions[: tokens.shape[1]])
            )

    return Encoder()


def recurrent(torch, nn):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(2 * WIDTH, TOKENS)
            self.lstm = nn.LSTM(WIDTH, 2 * WIDTH, batch_first=True)

        def forward(self, tokens):
            return self.head(self.lstm(self.embedding(tokens))[0])

    return Recurrent()


def convolutional(torch, nn):
    class Convolutional(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(2 * WIDTH, TOKENS)
            self.layers = nn.Sequential(
                *(nn.Conv1d(WIDTH, 2 * WIDTH, 5, padding=2), nn.BatchNorm1d(2 * WIDTH), nn.ReLU()),
                *(nn.Conv1d(2 * WIDTH, 2 * WIDTH, 3, padding=1), nn.ReLU()),
            )

        def forward(self, tokens):
            return self.head(self.layers(self.embedding(tokens).mT).mT)

    return Convolutional()


MODELS = {make.__name__: make for make in (encoder, recurrent, convolutional)}


def fit(engine, model, batches, **options):
    import nn

    compile = False if engine == "uncompiled" else None
    nn.fit(model, batches, epochs=1, metrics={}, progress=False, compile=compile, **options)


def training(engine, make, steps):
    torch, nn, optim, wrap = libraries(engine)
    model, rng = make(torch, nn), np.random.default_rng(0)
    optimizer = optim.Adam(model.parameters())
    lengths = rng.integers(SHORTEST, LONGEST + 1, steps)
    batches = [tuple(torch.tensor(rng.integers(TOKENS, size=(2, BATCH, n)))) for n in lengths]

    def loss_of(scores, targets):
        return nn.functional.cross_entropy(scores.reshape(-1, TOKENS), targets.reshape(-1))

    @wrap
    def step(tokens, targets):
        optimizer.zero_grad()
        loss = loss_of(model(tokens), targets)
        loss.backward()
        optimizer.step()
        return loss

    start = time.perf_counter()
    if engine in ENGINES["defaults"]:
        fit(engine, model, batches, loss=loss_of, optimizer=optimizer)
    else:
        for batch in batches:
            step(*batch)
    return [time.perf_counter() - start]


def generating(engine, make, steps):
    """40 tokens, and then 40 after a longer prompt, so that some lengths are new again."""
    torch, nn, _, wrap = libraries(engine)
    model, times = make(torch, nn).eval(), []
    following = wrap(lambda tokens: model(tokens)[:, -1:].argmax(-1))
    with torch.no_grad():
        for prompt in (4, 20):
            tokens, start = torch.arange(prompt)[None], time.perf_counter()
            for _ in range(40):
                tokens = torch.cat([tokens, following(tokens)], 1)
            times.append(time.perf_counter() - start)
    return times


def defaults(engine, make, steps):
    """25 batches of differing lengths, and then 25 through 5,000 tiny parameters."""
    import nn

    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(2500)])
    batches = [(x, x) for x in np.random.default_rng(0).random((25, 8, 2), np.float32)]
    return [
        *training(engine, make, 25),
        seconds(lambda: fit(engine, model, batches, loss=nn.MSELoss())),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(ENGINES))
    parser.add_argument("--model", default="encoder", choices=MODELS)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--worker", metavar="ENGINE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for case in options.cases:
        if options.worker:
            run = {"training": training, "generating": generating, "defaults": defaults}[case]
            print(*run(options.worker, MODELS[options.model], options.steps))
            continue
        first = None
        for engine in ENGINES[case]:
            command = [sys.executable, __file__, case, f"--worker={engine}"]
            command += [f"--model={options.model}", f"--steps={options.steps}"]
            with tempfile.TemporaryDirectory() as cache:
                environment = environment_for(len(os.sched_getaffinity(0)), cache)
                times = [*map(float, subprocess.check_output(command, env=environment).split())]
            first = first or times
            cells = [f"{b:7.3f} s  {a / b:5.2f}x" for a, b in zip(first, times, strict=True)]
            print(f"{case:11} {engine:10}", *cells, flush=True)


if __name__ == "__main__":
    main()

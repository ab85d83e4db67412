"""Shapes that vary: training on sequences of many lengths, and generating with a growing context.

python benchmarks/lengths.py [training|generating] [--steps 600] [--engines torch eager jit fit]

Each engine runs in a process of its own, with an empty cache, so that compiling is included.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from worker import environment_for

TOKENS, WIDTH, HEADS, BATCH, SHORTEST, LONGEST = 100, 64, 4, 16, 8, 160
ENGINES = ["torch", "eager", "jit", "fit"]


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


def training(engine, steps):
    torch, nn, optim, wrap = libraries(engine)
    model, rng = encoder(torch, nn), np.random.default_rng(0)
    optimizer = optim.Adam(model.parameters())
    lengths = rng.integers(SHORTEST, LONGEST + 1, steps)
    batches = [torch.tensor(rng.integers(TOKENS, size=(2, BATCH, n))) for n in lengths]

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
    if engine == "fit":
        nn.fit(
            model,
            [tuple(x) for x in batches],
            loss=loss_of,
            optimizer=optimizer,
            epochs=1,
            metrics={},
            progress=False,
        )
    else:
        for batch in batches:
            step(*batch)
    return [time.perf_counter() - start]


def generating(engine, steps):
    """40 tokens, and then 40 after a longer prompt, so that some lengths are new again."""
    torch, nn, _, wrap = libraries(engine)
    model, seconds = encoder(torch, nn).eval(), []
    following = wrap(lambda tokens: model(tokens)[:, -1:].argmax(-1))
    with torch.no_grad():
        for prompt in (4, 20):
            tokens, start = torch.arange(prompt)[None], time.perf_counter()
            for _ in range(40):
                tokens = torch.cat([tokens, following(tokens)], 1)
            seconds.append(time.perf_counter() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["training", "generating"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--engines", nargs="+", default=ENGINES, choices=ENGINES)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for case in options.cases:
        if options.worker:
            run = {"training": training, "generating": generating}[case]
            print(*run(options.engines[0], options.steps))
            continue
        seconds = {}
        for engine in [x for x in options.engines if x != "fit" or case == "training"]:
            command = [sys.executable, __file__, case, "--worker", f"--steps={options.steps}"]
            with tempfile.TemporaryDirectory() as cache:
                environment = environment_for(len(os.sched_getaffinity(0)), cache)
                output = subprocess.check_output([*command, "--engines", engine], env=environment)
            seconds[engine] = list(map(float, output.split()))
            pairs = zip(seconds[options.engines[0]], seconds[engine], strict=True)
            cells = [f"{own:7.3f} s  {first / own:5.2f}x" for first, own in pairs]
            print(f"{case:11} {engine:6}", *cells, flush=True)


if __name__ == "__main__":
    main()

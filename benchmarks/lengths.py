"""Shapes that vary: training on sequences of many lengths, and generating with a growing context.

python benchmarks/lengths.py [training|generating] [--steps 600] [--engines torch eager jit]

Each engine runs in a process of its own, with an empty cache, so that compiling is included.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

TOKENS, WIDTH, HEADS, BATCH, SHORTEST, LONGEST = 100, 64, 4, 16, 8, 160
ENGINES = ["torch", "eager", "jit"]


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

    @wrap
    def step(tokens, targets):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).reshape(-1, TOKENS), targets.reshape(-1))
        loss.backward()
        optimizer.step()
        return loss

    start = time.perf_counter()
    for batch in batches:
        step(*batch)
    return time.perf_counter() - start


def generating(engine, steps):
    """Texts of 40 tokens, one for each 600 `steps`."""
    torch, nn, _, wrap = libraries(engine)
    model = encoder(torch, nn).eval()
    following = wrap(lambda tokens: model(tokens)[:, -1:].argmax(-1))
    start = time.perf_counter()
    with torch.no_grad():
        for _ in range(max(steps // 600, 1)):
            tokens = torch.tensor([[1, 2, 3, 4]])
            for _ in range(40):
                tokens = torch.cat([tokens, following(tokens)], 1)
    return time.perf_counter() - start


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
            print(run(options.engines[0], options.steps))
            continue
        seconds = {}
        for engine in options.engines:
            command = [sys.executable, __file__, case, "--worker", f"--steps={options.steps}"]
            with tempfile.TemporaryDirectory() as cache:
                environment = {**os.environ, "TINYGRAD_KO_CACHE": cache}
                output = subprocess.check_output([*command, "--engines", engine], env=environment)
            seconds[engine] = float(output)
            ratio = seconds[options.engines[0]] / seconds[engine]
            print(f"{case:11} {engine:6} {seconds[engine]:7.3f} s  {ratio:5.2f}x", flush=True)


if __name__ == "__main__":
    main()

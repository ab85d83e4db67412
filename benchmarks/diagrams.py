"""Times `tk.draw` up to a finished SVG, on graphs of a given number of ops.

python benchmarks/diagrams.py [--ops 100000] [--only chain]
"""

import argparse
import time

import numpy as np

import nn
import tinygrad_ko as tk


def chain(ops):
    """A recorded scalar recurrence, which folds into one block."""
    x = y = tk.Tensor(0.5, requires_grad=True)
    for _ in range(ops // 2):
        y = tk.sin(y) + x
    return (y,)


def irregular(ops):
    """Ops in random order, so that almost nothing folds and the middle is summarised."""
    x = y = tk.Tensor(0.5, requires_grad=True)
    choices = [tk.sin, tk.cos, tk.tanh, lambda a: a + x, lambda a: 1 - a]
    for choice in np.random.default_rng(0).integers(len(choices), size=ops):
        y = choices[choice](y)
    return (y,)


def wide(ops):
    """Branches side by side, each with a weight of its own."""
    weights = [tk.Tensor([0.5], requires_grad=True) for _ in range(ops // 2)]
    return (tk.concatenate([tk.sin(w) * 2 for w in weights]).sum(),)


def rnn(ops):
    """A function, so the time includes running it forward and backward."""
    w = tk.Tensor(0.3 * np.eye(8), requires_grad=True)

    def loss(h, x):
        for _ in range(ops // 3):
            h = tk.tanh(h @ w + x)
        return h.sum()

    return loss, np.zeros((4, 8)), np.ones((4, 8))


def modules(ops):
    """A Sequential with one op in each layer."""
    layers = [layer for _ in range(ops // 2) for layer in (nn.Linear(4, 4), nn.Tanh())]
    return nn.Sequential(*layers), np.ones((2, 4), np.float32)


def main():
    graphs = {graph.__name__: graph for graph in (chain, irregular, wide, rnn, modules)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=100_000)
    parser.add_argument("--only", choices=graphs)
    options = parser.parse_args()
    for name in [options.only] if options.only else graphs:
        args = graphs[name](options.ops)
        start = time.perf_counter()
        tk.draw(*args).pipe("svg")
        print(f"{name:10} {options.ops:,} ops  {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main()

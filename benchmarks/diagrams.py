"""Times `tk.draw`: up to a finished SVG for graphs of many ops, or to the page of a real model.

python benchmarks/diagrams.py [--ops 100000] [--only chain]
python benchmarks/diagrams.py --pages FOLDER [--only resnet50]
"""

import argparse
import runpy
import time
from pathlib import Path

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


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "docs" / "examples" / f"{name}.py"))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def resnet50():
    return example("gallery")["ResNet"]((3, 4, 6, 3), narrow=True), noise(1, 3, 224, 224)


def unet():
    return example("gallery")["UNet"](), noise(1, 3, 128, 128)


def gpt2():
    """The model of 124 million parameters, with random weights."""
    sizes = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}
    model = example("distilgpt2")["GPT2"](sizes | {"layer_norm_epsilon": 1e-5})
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = 0.02 * tk.random.standard_normal(weight.shape, np.float32)
    return model, np.random.default_rng(0).integers(50257, size=(1, 32))


def lstm():
    """500 steps in a Python loop, so that each is in the graph."""
    cell, head = nn.LSTMCell(32, 128), nn.Linear(128, 1)

    def loss(xs):
        state = None
        for x in xs:
            state = cell(x, state)
        return (head(state[0]) ** 2).mean()

    return loss, noise(500, 8, 32)


def main():
    graphs = {graph.__name__: graph for graph in (chain, irregular, wide, rnn, modules)}
    models = {model.__name__: model for model in (resnet50, unet, gpt2, lstm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=100_000)
    parser.add_argument("--pages", type=Path, help="the folder to write the models' pages to")
    parser.add_argument("--only", choices=graphs | models)
    options = parser.parse_args()
    for name in [options.only] if options.only else models if options.pages else graphs:
        args = models[name]() if name in models else graphs[name](options.ops)
        start = time.perf_counter()
        if name in models:
            page = Path(options.pages or ".", f"{name}.html")
            tk.draw(*args, to=page)
            size = f"{page.stat().st_size / 1e6:.2f} MB"
        else:
            tk.draw(*args, timeout=600).pipe("svg")
            size = f"{options.ops:,} ops"
        print(f"{name:10} {size}  {time.perf_counter() - start:.2f} s", flush=True)


if __name__ == "__main__":
    main()

"""A training step of the Fourier neural operator in docs/examples, beside PyTorch's."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from timing import times_in_turns

import nn
import tinygrad_ko as tk

sys.path.append(str(Path(__file__).parents[1] / "docs" / "examples"))

from fourier_operator import FourierOperator, relative_error, solutions


def our_step(model, start, end):
    optimizer = nn.optim.Adam(model.parameters())

    def step(start, end):
        optimizer.zero_grad()
        loss = relative_error(model(start), end)
        loss.backward()
        optimizer.step()
        return loss

    compiled = tk.jit(step)
    compiled.explain(start, end)  # raises if the step cannot be compiled
    return lambda: compiled(start, end).item()


def pytorch_step(model, start, end):
    weights = {
        name: torch.tensor(x.detach().numpy(), requires_grad=True)
        for name, x in model.named_parameters()
    }
    optimizer = torch.optim.Adam(weights.values())
    start, end = torch.tensor(start), torch.tensor(end)

    def pointwise(name, x):
        return torch.conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def step():
        optimizer.zero_grad()
        x = pointwise("lift", start[:, None])
        for layer in range(len(model.local)):
            weight = weights[f"spectral.{layer}.weight"]
            low = torch.fft.rfft(x)[..., : weight.shape[-1]]
            mixed = torch.fft.irfft(torch.einsum("bik,iok->bok", low, weight), x.shape[-1])
            x = torch.nn.functional.gelu(mixed + pointwise(f"local.{layer}", x))
        loss = ((pointwise("project", x)[:, 0] - end).norm(dim=1) / end.norm(dim=1)).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def compare(points, width, modes):
    tk.manual_seed(0)
    model = FourierOperator(width, modes)
    data = solutions(20, points, np.random.default_rng(0))
    theirs, ours = pytorch_step(model, *data), our_step(model, *data)
    for _ in range(3):
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-3)
    a, b = times_in_turns([ours, theirs], 3)
    print(f"| {points} | {width} | {modes} | {a * 1e3:.1f} ms | {b * 1e3:.1f} ms | {b / a:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    tk.set_num_threads(threads), torch.set_num_threads(threads)
    print("| Points | Width | Frequencies | jit | PyTorch | Ratio |\n" + "|---" * 6 + "|")
    for size in ((256, 32, 16), (1024, 64, 16), (1024, 32, 128), (4096, 16, 256)):
        compare(*size)

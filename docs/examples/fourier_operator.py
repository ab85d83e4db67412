"""A Fourier neural operator learns to solve Burgers' equation from examples.

    u_t + u u_x = 0.02 u_xx  on a circle of length 1

It maps u(x, 0) to u(x, 0.5). Its weights belong to frequencies and not to grid points, so it also
works on a finer grid than the one that it was trained on.
"""

import argparse

import numpy as np

import nn
import tinygrad_ko as tk
from nn import functional as F

VISCOSITY, DURATION = 0.02, 0.5


class SpectralLayer(nn.Module):
    """Mixes the channels of the lowest frequencies with complex weights, and drops the rest."""

    def __init__(self, width, modes):
        self.weight = nn.Parameter(tk.randn(width, width, modes, dtype=np.complex64) / width)

    def forward(self, x):
        low = np.fft.rfft(x)[..., : self.weight.shape[-1]]
        return np.fft.irfft(np.einsum("bik,iok->bok", low, self.weight), x.shape[-1])


class FourierOperator(nn.Module):
    """From functions (batch, points) to functions (batch, points)."""

    def __init__(self, width=32, modes=16, depth=4):
        self.lift, self.project = nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1)
        self.spectral = nn.ModuleList(SpectralLayer(width, modes) for _ in range(depth))
        self.local = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(depth))

    def forward(self, u):
        x = self.lift(u[:, None])
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = F.gelu(spectral(x) + local(x))
        return self.project(x)[:, 0]


def solutions(count, points, rng):
    """Random smooth starting states, and what becomes of them by the Cole-Hopf transform."""
    k = 2 * np.pi * np.arange(1, 9)
    spectrum = (rng.normal(size=(count, 8)) + 1j * rng.normal(size=(count, 8))) * 12 / (k**2 + 25)

    def on_grid(amplitudes):
        return np.fft.irfft(np.pad(amplitudes, ((0, 0), (1, 0))), points, norm="forward")

    heat = np.fft.rfft(np.exp(-on_grid(spectrum / (1j * k)) / (2 * VISCOSITY)))
    frequencies = 2 * np.pi * np.fft.rfftfreq(points, 1 / points)
    heat *= np.exp(-VISCOSITY * frequencies**2 * DURATION)
    end = -2 * VISCOSITY * np.fft.irfft(1j * frequencies * heat) / np.fft.irfft(heat)
    return on_grid(spectrum).astype(np.float32), end.astype(np.float32)


def relative_error(predicted, true):
    return np.mean(np.linalg.norm(predicted - true, axis=1) / np.linalg.norm(true, axis=1))


def train(steps, points=256, seed=0):
    tk.manual_seed(seed)
    rng, model = np.random.default_rng(seed), FourierOperator()
    starts, ends = solutions(1000, points, rng)
    optimizer = nn.optim.Adam(model.parameters(), lr=5e-3)
    schedule = nn.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @tk.jit
    def step(start, end):
        optimizer.zero_grad()
        loss = relative_error(model(start), end)
        loss.backward()
        optimizer.step()
        return loss

    for number in range(steps):
        rows = rng.integers(len(starts), size=20)
        loss = step(starts[rows], ends[rows])
        schedule.step()
        if number % 250 == 0:
            print(f"step {number:5d}   relative error {loss:.4f}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    model = train(parser.parse_args().steps)
    for points in (256, 1024):
        start, end = solutions(100, points, np.random.default_rng(1))
        with tk.no_grad():
            error = relative_error(model(start), end)
        print(f"relative error of new solutions on {points} points: {error:.4f}")

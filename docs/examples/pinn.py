"""A physics-informed network learns the heat equation from the equation alone.

    u_t = 0.1 u_xx  on 0 <= x, t <= 1,   u(x, 0) = sin(pi x),   u(0, t) = u(1, t) = 0

The known solution, exp(-0.1 pi^2 t) sin(pi x), is used only to measure the error at the end.
"""

import argparse

import numpy as np

import nn
import tinygrad_ko as tk

DIFFUSIVITY = 0.1


def solve(steps, seed=0):
    """Train, and give the function u(x, t) of one point."""
    tk.manual_seed(seed)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = nn.optim.Adam(net.parameters(), lr=1e-2)
    schedule = nn.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def u(x, t):  # this form meets the initial and boundary conditions, whatever the network gives
        return tk.sin(np.pi * x) + t * x * (1 - x) * net(tk.stack([x, t]))[0]

    def residual(x, t):
        return tk.grad(u, 1)(x, t) - DIFFUSIVITY * tk.grad(tk.grad(u))(x, t)

    @tk.jit
    def step():
        x, t = tk.rand(2, 256, dtype=np.float32)
        optimizer.zero_grad()
        loss = tk.vmap(residual)(x, t).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for number in range(steps):
        loss = step()
        schedule.step()
        if number % 500 == 0:
            print(f"step {number:5d}   mean squared residual {loss.item():.1e}")
    return u


def largest_error(u):
    x, t = np.mgrid[0:1:51j, 0:1:51j].reshape(2, -1).astype(np.float32)
    with tk.no_grad():
        learnt = tk.vmap(u)(x, t)
    return np.abs(learnt - np.exp(-DIFFUSIVITY * np.pi**2 * t) * np.sin(np.pi * x)).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    error = largest_error(solve(parser.parse_args().steps))
    print(f"largest error against the known solution: {error:.1e}")

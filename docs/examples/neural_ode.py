"""A neural ODE learns the law of a damped pendulum from observed trajectories.

The network is the right-hand side of dy/dt = f(y). The gradient flows through every step of a
Runge-Kutta solver, whose loop `tk.scan` lets `jit` compile once.
"""

import argparse

import numpy as np

import nn
import tinygrad_ko as tk

STEP, STEPS = 0.05, 100


def pendulum(state):
    """The true law, for rows of (angle, angular velocity)."""
    angle, velocity = state[:, 0], state[:, 1]
    return tk.stack([velocity, -tk.sin(angle) - 0.2 * velocity], 1)


def solve(field, start):
    """The state after each step: (STEPS, trajectories, 2)."""

    def runge_kutta(y, _):
        k1 = field(y)
        k2 = field(y + STEP / 2 * k1)
        k3 = field(y + STEP / 2 * k2)
        y = y + STEP / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + STEP * k3))
        return y, y

    return tk.scan(runge_kutta, start, length=STEPS)[1]


def learn(updates, seed=0):
    """Train, and give the root mean square error on trajectories that training never saw."""
    tk.manual_seed(seed)
    seen, unseen = np.random.default_rng(seed).uniform(-1.5, 1.5, (2, 64, 2)).astype(np.float32)
    observed = solve(pendulum, seen)
    field = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = nn.optim.Adam(field.parameters(), lr=2e-2)
    schedule = nn.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)

    @tk.jit
    def update(start, target):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(solve(field, start), target)
        loss.backward()
        optimizer.step()
        return loss

    for number in range(updates):
        loss = update(seen, observed)
        schedule.step()
        if number % 200 == 0:
            print(f"update {number:4d}   mean squared error {loss.item():.1e}")
    with tk.no_grad():
        return float(np.sqrt(((solve(field, unseen) - solve(pendulum, unseen)) ** 2).mean()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=1000)
    print(f"error on new trajectories: {learn(parser.parse_args().updates):.1e}")

"""Long loops with their gradients: `tk.scan` under `jit` beside JAX's `scan`."""

import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from timing import seconds, times_in_turns

import tinygrad_ko as tk


def ode(xp, scan, params, start, steps):
    """Runge-Kutta 4 on a 2-32-2 tanh field."""
    w1, b1, w2, b2 = params

    def field(y):
        return xp.tanh(y @ w1 + b1) @ w2 + b2

    def step(y, _):
        h = 1 / steps
        k1 = field(y)
        k2 = field(y + h / 2 * k1)
        k3 = field(y + h / 2 * k2)
        return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + field(y + h * k3)), None

    return (scan(step, start, None, length=steps)[0] ** 2).mean()


def cell(xp, scan, params, xs, steps):
    """A gated cell with 8 inputs and width 64."""
    wz, uz, bz, wh, uh, bh = params

    def step(h, x):
        z = 1 / (1 + xp.exp(-(x @ wz + h @ uz + bz)))
        h = h + z * (xp.tanh(x @ wh + h @ uh + bh) - h)
        return h, h

    return (scan(step, np.zeros((16, 64), np.float32), xs)[1] ** 2).mean()


def cases(ode_steps, cell_steps):
    yield ode, [(2, 32), (32,), (32, 2), (2,)], (16, 2), ode_steps
    yield cell, [(8, 64), (64, 64), (64,)] * 2, (cell_steps, 16, 8), cell_steps


def compare(loop, shapes, data_shape, steps):
    rng = np.random.default_rng(0)
    params = [0.1 * rng.standard_normal(shape, np.float32) for shape in shapes]
    data = rng.standard_normal(data_shape, np.float32)
    ours = tk.jit(tk.grad(lambda p, x: loop(tk, tk.scan, p, x, steps)))
    theirs = jax.jit(jax.grad(lambda p, x: loop(jnp, jax.lax.scan, p, x, steps)))
    on_device = jax.device_put((params, data))
    calls = [lambda: ours(params, data), lambda: jax.block_until_ready(theirs(*on_device))]
    first = list(map(seconds, calls))
    for a, b in zip(calls[0](), calls[1](), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())
    times = times_in_turns(calls, 7)
    print(
        f"| {loop.__name__} | {steps} | {times[0] * 1e3:.1f} ms | {times[1] * 1e3:.1f} ms "
        f"| {times[1] / times[0]:.1f} | {first[0]:.2f} s | {first[1]:.2f} s |"
    )


if __name__ == "__main__":
    print("| Loop | Steps | jit | JAX | Ratio | First call | JAX's |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as os.environ["TINYGRAD_KO_CACHE"]:
        for case in cases(2000, 1000):
            compare(*case)

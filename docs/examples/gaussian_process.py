"""A Gaussian process finds its own length scale and noise, by its marginal likelihood.

The data are noisy values of a known curve, which is used only to measure the error at the end.
It needs SciPy.
"""

import argparse

import numpy as np

import nn
import tinygrad_ko as tk
from nn.distributions import MultivariateNormal

NOISE = 0.2


def curve(x):
    return np.sin(2 * x) + 0.3 * x


class GaussianProcess(nn.Module):
    """With a squared-exponential kernel. The parameters are logarithms, so any value is valid."""

    def __init__(self):
        self.log_length, self.log_size, self.log_noise = (
            nn.Parameter(0.0, dtype=np.float64) for _ in range(3)
        )

    def kernel(self, a, b):
        gaps = (a[:, None] - b) / np.exp(self.log_length)
        return np.exp(2 * self.log_size - gaps**2 / 2)

    def observations(self, x):
        """The distribution of noisy values at the points `x`."""
        noise = np.exp(2 * self.log_noise) * np.eye(len(x))
        return MultivariateNormal(np.zeros(len(x)), self.kernel(x, x) + noise)

    def predict(self, x, y, new):
        """The mean and the standard deviation of the curve at `new`, given `y` at `x`."""
        cross = self.kernel(x, new)
        weights = tk.linalg.cho_solve((self.observations(x).scale_tril, True), cross)
        return y @ weights, np.sqrt(np.exp(2 * self.log_size) - (cross * weights).sum(0))


def fit(x, y):
    process = GaussianProcess()
    optimizer = nn.optim.LBFGS(process.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    @tk.jit
    def loss():
        optimizer.zero_grad()
        value = -process.observations(x).log_prob(y) / len(x)
        value.backward()
        return value

    optimizer.step(loss)
    return process


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=300)
    rng = np.random.default_rng(0)
    x = rng.uniform(-4, 4, parser.parse_args().points)
    y = curve(x) + rng.normal(0, NOISE, len(x))
    process, new = fit(x, y), np.linspace(-4, 4, 200)
    with tk.no_grad():
        mean, deviation = process.predict(x, y, new)
    print(f"length scale {np.exp(process.log_length):.2f}")
    print(f"noise {np.exp(process.log_noise):.3f}, where the truth is {NOISE}")
    print(f"curve within two deviations: {np.mean(abs(mean - curve(new)) < 2 * deviation):.0%}")
    print(f"root mean square error: {np.sqrt(np.mean((mean - curve(new)) ** 2)):.3f}")

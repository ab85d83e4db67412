"""Times each family of ops, small and large, beside PyTorch and autograd.

python benchmarks/ops.py [NAME ...] [--no-peers]

Every engine gets float32 and one thread. A time is the best of several rounds, in microseconds.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
from scipy import special

import tinygrad_ko as tk


class Case(NamedTuple):
    """`call(xp, x, y)` works on square matrices, with a NumPy-like module `xp`."""

    call: Callable
    in_torch: Callable | None = None  # where PyTorch spells it differently
    in_numpy: Callable | None = None  # where NumPy has no such function
    side: int = 1000


@functools.cache
def rows_of(side):
    return np.arange(side) ** 2 % side


@functools.cache
def columns_of(side):
    return np.add.outer(rows_of(side), 3 * np.arange(side)) % side


CASES = {
    "add": Case(lambda xp, x, y: x + y),
    "multiply": Case(lambda xp, x, y: x * y),
    "divide": Case(lambda xp, x, y: x / y),
    "square": Case(lambda xp, x, y: x**2),
    "exp": Case(lambda xp, x, y: xp.exp(x)),
    "tanh": Case(lambda xp, x, y: xp.tanh(x)),
    "sin": Case(lambda xp, x, y: xp.sin(x)),
    "abs": Case(lambda xp, x, y: xp.abs(x)),
    "erf": Case(lambda xp, x, y: xp.erf(x), in_numpy=lambda x, y: special.erf(x)),
    "relu": Case(lambda xp, x, y: xp.relu(x), in_numpy=lambda x, y: np.maximum(x, 0)),
    "sigmoid": Case(lambda xp, x, y: xp.sigmoid(x), in_numpy=lambda x, y: 1 / (1 + np.exp(-x))),
    "maximum": Case(lambda xp, x, y: xp.maximum(x, y)),
    "clip": Case(lambda xp, x, y: xp.clip(x, -0.5, 0.5)),
    "where": Case(lambda xp, x, y: xp.where(x > 0, x, y)),
    "sum": Case(lambda xp, x, y: xp.sum(x, axis=1)),
    "mean": Case(lambda xp, x, y: xp.mean(x, axis=0)),
    "max": Case(lambda xp, x, y: xp.amax(x, axis=1)),
    "max, short axis": Case(lambda xp, x, y: xp.amax(x.reshape(-1, 4), axis=1)),
    "sum, short axis": Case(lambda xp, x, y: xp.sum(x.reshape(-1, 4), axis=1)),
    "var": Case(lambda xp, x, y: xp.var(x, axis=1)),
    "prod": Case(lambda xp, x, y: xp.prod(x / 100 + 1, axis=1)),
    "cumsum": Case(lambda xp, x, y: xp.cumsum(x, axis=1)),
    "cumprod": Case(lambda xp, x, y: xp.cumprod(x / 100 + 1, axis=1)),
    "sort": Case(lambda xp, x, y: xp.sort(x), lambda x, y: x.sort().values),
    "softmax": Case(lambda xp, x, y: xp.softmax(x, -1), None, lambda x, y: special.softmax(x, -1)),
    "transpose": Case(lambda xp, x, y: x.T.reshape(-1)),
    "concatenate": Case(lambda xp, x, y: xp.concatenate([x, y], axis=1)),
    "tile": Case(lambda xp, x, y: xp.tile(x, (2, 2))),
    "slice": Case(lambda xp, x, y: x[1:, ::2] + 1),
    "index rows": Case(lambda xp, x, y: x[rows_of(len(x))]),
    "index elements": Case(lambda xp, x, y: x[columns_of(len(x)).T, columns_of(len(x))]),
    "matmul": Case(lambda xp, x, y: x @ y, side=500),
    "einsum": Case(lambda xp, x, y: xp.einsum("ij,ij->i", x, y)),
    "norm": Case(lambda xp, x, y: xp.linalg.norm(x, axis=1)),
    "solve": Case(lambda xp, x, y: xp.linalg.solve(y, x), side=200),
    "inv": Case(lambda xp, x, y: xp.linalg.inv(y), side=200),
    "det": Case(lambda xp, x, y: xp.linalg.det(y), side=200),
    "cholesky": Case(lambda xp, x, y: xp.linalg.cholesky(y), side=200),
    "eigh": Case(lambda xp, x, y: xp.linalg.eigh(y)[1], side=200),
    "svd": Case(lambda xp, x, y: xp.linalg.svd(x, full_matrices=False)[0], side=200),
}


def best_time(function, seconds=0.02):
    function()
    best, end = np.inf, time.perf_counter() + seconds
    for calls in range(100_000):
        start = time.perf_counter()
        function()
        best = min(best, time.perf_counter() - start)
        if start > end and calls > 1:
            break
    return best * 1e6


def operands(side):
    """A normal matrix, and a positive definite one whose determinant is near 1."""
    x, noise = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
    return x, np.eye(side, dtype=np.float32) + (noise + noise.T) / (4 * side)


def time_ours(case, arrays, seed):
    """The time of the backward pass alone, and of both passes."""
    inputs, seed = [tk.Tensor(x, requires_grad=True) for x in arrays], tk.Tensor(seed)

    def backward(result, retain_graph=False):
        inputs[0].grad = inputs[1].grad = None
        result.backward(seed, retain_graph)

    kept = case.call(tk, *inputs)
    return best_time(lambda: backward(kept, True)), best_time(
        lambda: backward(case.call(tk, *inputs))
    )


def time_torch(case, arrays, seed):
    import torch

    inputs, seed = [torch.tensor(x, requires_grad=True) for x in arrays], torch.tensor(seed)

    def both():
        inputs[0].grad = inputs[1].grad = None
        (case.in_torch(*inputs) if case.in_torch else case.call(torch, *inputs)).backward(seed)

    return best_time(both)


def time_autograd(case, arrays, seed):
    import autograd
    import autograd.numpy as anp

    try:
        return best_time(lambda: autograd.make_vjp(lambda a: case.call(anp, *a))(arrays)[0](seed))
    except (AttributeError, NotImplementedError):  # it lacks the op, or its rule
        return np.nan


def measure(case, side, peers):
    arrays = operands(side)
    in_numpy = case.in_numpy or (lambda x, y: case.call(np, x, y))
    seed = np.cos(np.asarray(in_numpy(*arrays)))
    forward = best_time(lambda: in_numpy(*arrays))
    backward, both = time_ours(case, arrays, seed)
    return forward, backward, both, *(peer(case, arrays, seed) for peer in peers)


def cost_per_op(make, length=300):
    """Forward and backward through a chain of ops on 8 elements, over their number."""
    x, w = make(np.ones(8, np.float32)), make(np.ones(8, np.float32))

    def chain():
        y = x
        for _ in range(length // 3):
            y = (y * w + x).tanh()
        y.sum().backward()

    return best_time(chain, 0.3) / length


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases to run, by default all")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and autograd")
    options = parser.parse_args()
    peers = {} if options.no_peers else {"PyTorch": time_torch, "autograd": time_autograd}

    ours = cost_per_op(lambda x: tk.Tensor(x, requires_grad=True))
    print(f"Per op in a chain, forward and backward: {ours:.2f} µs")
    if peers:
        import torch

        print(f"PyTorch: {cost_per_op(lambda x: torch.tensor(x, requires_grad=True)):.2f} µs")
    columns = ["Op", "4×4: ours", *peers, "Large: ours", *peers, "Backward ÷ NumPy forward"]
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in options.names or CASES:
        _, _, *small = measure(CASES[name], 4, peers.values())
        forward, backward, *large = measure(CASES[name], CASES[name].side, peers.values())
        times = " | ".join(f"{t:,.0f}".replace("nan", "–") for t in small + large)
        print(f"| {name} | {times} | {backward / forward:.1f} |", flush=True)


if __name__ == "__main__":
    main()

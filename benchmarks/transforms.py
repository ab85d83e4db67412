"""Times the cost of an eager op and each transform, small and large, beside PyTorch and autograd.

python benchmarks/transforms.py [ops] [transforms]

Every engine gets float32 and one thread. The engines take turns, and a time is the best round's.
"""

import os
import sys
import time

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import autograd
import autograd.numpy as anp
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import tinygrad_ko as tk

#: One link of a chain on 8 elements, and how many ops it has.
LINKS = {
    "tanh(y * x + x)": (lambda xp, y, x: xp.tanh(y * x + x), 3),
    "y + x": (lambda xp, y, x: y + x, 1),
    "y * x": (lambda xp, y, x: y * x, 1),
    "y / x": (lambda xp, y, x: y / x, 1),
    "y * 0.999": (lambda xp, y, x: y * 0.999, 1),
    "x ** 2 + y": (lambda xp, y, x: x**2 + y, 2),
    "tanh(y)": (lambda xp, y, x: xp.tanh(y), 1),
    "x / y.sum()": (lambda xp, y, x: x / y.sum(), 2),
    "x / (y @ x)": (lambda xp, y, x: x / (y @ x), 2),
    "y.reshape(8)": (lambda xp, y, x: y.reshape(8), 1),
    "y[:8]": (lambda xp, y, x: y[:8], 1),
}
LENGTH = 200
#: Inputs, hidden width and batch of a three-layer network.
SIZES = {"small": (8, 16, 16), "large": (256, 512, 128)}


def best_times(calls, rounds):
    best = dict.fromkeys(calls, np.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def chains(link):
    def total(xp, x):
        y = x
        for _ in range(LENGTH):
            y = link(xp, y, x)
        return y.sum()

    ones = np.ones(8, np.float32)
    return {
        "tinygrad_ko": lambda: total(tk, tk.Tensor(ones, requires_grad=True)).backward(),
        "PyTorch": lambda: total(torch, torch.tensor(ones, requires_grad=True)).backward(),
        "autograd": lambda: autograd.grad(lambda x: total(anp, x))(ones),
    }


class Ours:
    xp, convert = tk, tk.Tensor
    grad, vjp, jvp, vmap, jacobian, hessian = (
        tk.grad,
        tk.vjp,
        tk.jvp,
        tk.vmap,
        tk.jacobian,
        tk.hessian,
    )
    checkpoint = tk.checkpoint

    def backward(f, x):
        leaf = x.detach().requires_grad_()
        f(leaf).backward()
        return leaf.grad


class PyTorch(Ours):
    xp, convert = torch, torch.tensor
    grad, vjp, jvp, vmap = torch.func.grad, torch.func.vjp, torch.func.jvp, torch.func.vmap
    jacobian, hessian = torch.func.jacrev, torch.func.hessian

    def checkpoint(f, x):
        return torch_checkpoint(f, x, use_reentrant=False)


class Autograd:
    xp, convert = anp, np.array
    grad, jacobian, hessian = autograd.grad, autograd.jacobian, autograd.hessian

    def vjp(f, x):
        pullback, value = autograd.make_vjp(f)(x)
        return value, lambda v: (pullback(v),)

    def jvp(f, primals, tangents):
        return autograd.make_jvp(f)(*primals)(*tangents)

    def vmap(f):  # it has none, so its users loop
        return lambda batch: anp.stack([f(example) for example in batch])

    def checkpoint(f, x):
        return autograd.checkpoint(f)(x)

    def backward(f, x):
        return autograd.grad(f)(x)


def transforms(engine, inputs, width, batch):
    rng, xp = np.random.default_rng(0), engine.xp
    shapes = [(inputs, width), (width, width), (width, inputs), (batch, inputs)]
    w, u, v, xs = (engine.convert(rng.normal(0, n**-0.5, (n, m)).astype("f")) for n, m in shapes)
    x = xs[0]

    def net(x, w=w):
        return xp.tanh(xp.tanh(x @ w) @ u) @ v

    def loss(x, w=w):
        return (net(x, w) ** 2).sum()

    return {
        "grad": lambda: engine.grad(loss)(xs),
        "vjp": lambda: engine.vjp(net, xs)[1](xs)[0],
        "jvp": lambda: engine.jvp(net, (xs,), (xs,))[1],
        "vmap": lambda: engine.vmap(net)(xs),
        "vmap(grad)": lambda: engine.vmap(lambda x: engine.grad(lambda w: loss(x, w))(w))(xs),
        "jacobian": lambda: engine.jacobian(net)(x),
        "hessian": lambda: engine.hessian(loss)(x),
        "checkpoint": lambda: engine.backward(lambda x: engine.checkpoint(loss, x), xs),
    }


def report(name, times, unit):
    print(
        f"| {name} | " + " | ".join(f"{t / unit:,.1f}" for t in times.values()) + " |", flush=True
    )


def main(parts):
    engines = {"tinygrad_ko": Ours, "PyTorch": PyTorch, "autograd": Autograd}
    header = " | " + " | ".join(engines) + " |\n" + "|---" * (len(engines) + 1) + "|"
    if "ops" in parts:
        print("| µs per op, forward and backward" + header)
        for name, (link, count) in LINKS.items():
            report(f"`{name}`", best_times(chains(link), 30), 1e-6 * LENGTH * count)
    if "transforms" in parts:
        print("\n| µs per call" + header)
        for size, lengths in SIZES.items():
            cases = {name: transforms(engine, *lengths) for name, engine in engines.items()}
            for case in cases["tinygrad_ko"]:
                calls = {name: cases[name][case] for name in engines}
                for call in calls.values():
                    expected = np.asarray(calls["PyTorch"]())
                    np.testing.assert_allclose(np.asarray(call()), expected, atol=1e-4)
                report(f"`{case}`, {size}", best_times(calls, 100 if size == "small" else 7), 1e-6)


if __name__ == "__main__":
    main(sys.argv[1:] or ["ops", "transforms"])

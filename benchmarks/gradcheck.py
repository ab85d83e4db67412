"""Our gradient checker beside PyTorch's, JAX's and autograd's, each with its default settings.

python benchmarks/gradcheck.py table [--seeds 100]    verdicts on planted bugs and right functions
python benchmarks/gradcheck.py peers [--seeds 20]     check_layer on PyTorch's and JAX's functions
python benchmarks/gradcheck.py layers [--seeds 100]   check_layer on the textbooks' layers
python benchmarks/gradcheck.py speed                  the time to check the 784-50-10 network
"""

import argparse
import functools
import statistics
import time
import warnings
from collections import Counter

import gradcheck_layers
import numpy as np
from gradcheck_cases import AT_KINKS, GUILTY, PLANTED, SMOOTH, Ours

import nn
import tinygrad_ko as tk


class Tinygrad(Ours):
    def verdict(self, f, x):
        report = tk.gradcheck(f, x)
        return "named" if report.op == GUILTY else report.status


class Torch:
    def __init__(self):
        import torch

        self.xp, self.constant, self.relu = torch, torch.as_tensor, torch.relu
        self.dropout = torch.nn.functional.dropout

    def custom(self, name, forward, backward):
        class Function(self.xp.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                out = forward(x)
                ctx.save_for_backward(out, x)
                return out

            @staticmethod
            def backward(ctx, grad):
                return backward(grad, *ctx.saved_tensors)

        return Function.apply

    def verdict(self, f, x):
        x = self.xp.tensor(x, requires_grad=True)
        return "pass" if self.xp.autograd.gradcheck(f, x, raise_exception=False) else "fail"


class Jax:
    def __init__(self):
        import jax
        import jax.test_util

        jax.config.update("jax_enable_x64", True)
        self.jax, self.xp, self.constant, self.relu = jax, jax.numpy, jax.numpy.asarray, jax.nn.relu

    def dropout(self, x):
        return x * self.jax.random.bernoulli(self.jax.random.key(0), 0.5, x.shape) * 2

    def custom(self, name, forward, backward):
        op = self.jax.custom_vjp(forward)
        op.defvjp(
            lambda x: (forward(x), (forward(x), x)), lambda saved, grad: (backward(grad, *saved),)
        )
        return op

    def verdict(self, f, x):
        return asserted(self.jax.test_util.check_grads, f, (self.constant(x),), 1, modes=["rev"])


class Autograd:
    def __init__(self):
        import autograd.extend
        import autograd.numpy
        import autograd.test_util

        self.autograd, self.xp, self.constant = autograd, autograd.numpy, np.asarray

    def relu(self, x):
        return self.xp.maximum(x, 0)

    def dropout(self, x):
        return x * (np.random.rand(*x.shape) < 0.5) * 2

    def custom(self, name, forward, backward):
        op = self.autograd.extend.primitive(forward)
        self.autograd.extend.defvjp(op, lambda out, x: lambda grad: backward(grad, out, x))
        return op

    def verdict(self, f, x):
        return asserted(self.autograd.test_util.check_grads(f, modes=["rev"], order=1), x)


def asserted(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError:
        return "fail"
    return "pass"


class OursOnTorch(Torch):
    def verdict(self, f, x):
        return tk.check_layer(f, self.xp.tensor(x)).status


class OursOnJax(Jax):
    def verdict(self, f, x):
        return tk.check_layer(f, self.constant(x)).status


ENGINES = {"tinygrad_ko": Tinygrad, "PyTorch": Torch, "JAX": Jax, "autograd": Autograd}
PEERS = {"ours on PyTorch": OursOnTorch, "PyTorch": Torch, "ours on JAX": OursOnJax, "JAX": Jax}


def table(seeds, names):
    engines = [(ENGINES | PEERS)[name]() for name in names]
    sections = [
        ("Planted bug: seeds caught", PLANTED, ("fail", "named")),
        ("Right function: seeds passed", SMOOTH | AT_KINKS, ("pass",)),
    ]
    for title, cases, wanted in sections:
        print(f"\n| {title}, of {seeds} | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
        for name, case in cases.items():
            cells = [cell(verdicts(engine, case, seeds), wanted) for engine in engines]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def verdicts(engine, case, seeds):
    counts = Counter()
    for seed in range(seeds):
        np.random.seed(seed)
        tk.manual_seed(seed)
        counts[engine.verdict(*case(engine, np.random.default_rng(seed)))] += 1
    return counts


def cell(counts, wanted):
    notes = [f"{counts[kind]} {kind}" for kind in ("named", "inconclusive") if counts[kind]]
    return ", ".join([str(sum(counts[kind] for kind in wanted)), *notes])


def layers(seeds):
    print(
        f"\n| Layer, {seeds} seeds | Passed | Failed | Planted bugs | Failed on the right inputs |"
    )
    print("|---|---|---|---|---|")
    for kind in gradcheck_layers.LAYERS:
        example = functools.partial(gradcheck_layers.example, kind)
        right = Counter(tk.check_layer(*example(seed)).status for seed in range(seeds))
        caught = [
            failed_inputs(tk.check_layer(*example(seed, (old, new)))) == set(names.split())
            for owner, old, new, names in gradcheck_layers.BUGS
            if owner is kind
            for seed in range(seeds // 5 or 1)  # each layer has several bugs
        ]
        cells = [kind.__name__, right["pass"], right["fail"], len(caught), sum(caught)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def failed_inputs(report):
    return {name for name, status in report.inputs.items() if status == "fail"}


def speed():
    import torch

    rng = np.random.default_rng(0)
    x, labels = rng.random((3, 784)), np.arange(3)
    weights = [rng.normal(0, 0.05, shape) for shape in [(50, 784), 50, (10, 50), 10]]
    spoiled = np.ones((50, 784))
    spoiled[7, 300] = 1.01
    spoil = Ours.custom(GUILTY, lambda w: w, lambda grad, out, w: grad * spoiled)

    def network(engine, functional, x, labels, first=lambda w: w):
        def loss(w1, b1, w2, b2):
            hidden = engine.sigmoid(functional.linear(x, first(w1), b1))
            return functional.cross_entropy(functional.linear(hidden, w2, b2), labels)

        return loss

    theirs = network(torch, torch.nn.functional, torch.tensor(x), torch.tensor(labels))
    tensors = [torch.tensor(w, requires_grad=True) for w in weights]
    ours, wrong = (
        network(tk, nn.functional, x, labels),
        network(tk, nn.functional, x, labels, spoil),
    )
    checks = {
        "PyTorch, full mode": lambda: torch.autograd.gradcheck(theirs, tensors),
        "tinygrad_ko": lambda: tk.gradcheck(ours, *weights),
        "tinygrad_ko, finding one weight off by 1%": lambda: (
            tk.gradcheck(wrong, *weights).index == (7, 300)
        ),
    }
    times = {name: [] for name in checks}
    for _ in range(3):
        for name, check in checks.items():
            start = time.perf_counter()
            assert check(), name
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print("| 784-50-10, batch 3 | Time | Ratio |\n|---|---|---|")
    for name, median in medians.items():
        print(
            f"| {name} | {median * 1e3:,.0f} ms | {medians['PyTorch, full mode'] / median:.0f}x |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", nargs="?", choices=["table", "peers", "layers", "speed"])
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--engines", nargs="+", choices=ENGINES | PEERS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn of float32, and of logs of negative numbers
    if options.part in (None, "table"):
        table(options.seeds, options.engines or list(ENGINES))
    if options.part in (None, "peers"):
        table(options.seeds, options.engines or list(PEERS))
    if options.part in (None, "layers"):
        layers(options.seeds)
    if options.part in (None, "speed"):
        speed()

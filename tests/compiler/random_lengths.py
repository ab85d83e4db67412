"""Seeded random programs whose lengths vary, padded and run eagerly.

python -m tests.compiler.random_lengths 5000
"""

import sys
from unittest import mock

import numpy as np

import tinygrad_ko as tk
from nn import functional as F
from tests.compiler.random_graphs import BINARY, UNARY
from tinygrad_ko import torch
from tinygrad_ko.compiler.runtime import admission

SHORTEST, LONGEST = 9, 16


def spoilt(array, shape):
    """Padding that no result could get away with using."""
    result = np.random.default_rng(0).normal(2, 1, shape).astype(array.dtype)
    result *= 1000 if array.dtype.kind == "i" else 1
    result[tuple(map(slice, array.shape))] = array
    return result


def spoiling():
    return mock.patch.object(admission, "resized", spoilt)


class Steps:
    """Each keeps the three axes of `x`. No choice depends on a length."""

    def __init__(self, seed, weight, labels):
        self.rng, self.weight, self.labels = np.random.default_rng(seed), weight, labels

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def axis(self):
        return self.pick(0, 1, 1, 2)

    def step_unary(self, x):
        return self.pick(*UNARY)(x)

    def step_reduce(self, x):
        axes = self.pick((0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2))
        reduce = self.pick(tk.mean, tk.var, tk.logsumexp, tk.max, tk.min, tk.std)
        return self.pick(*BINARY)(x, reduce(x, axis=axes, keepdims=True))

    def step_count(self, x):
        a, b, _ = x.shape
        return self.pick(lambda: x / b, lambda: x * (a + 2 * b) / 30, lambda: x / b**0.5)()

    def step_softmax(self, x):
        return self.pick(tk.softmax, tk.log_softmax)(x, self.axis())

    def step_accumulate(self, x):
        return self.pick(tk.cumsum, lambda x, axis: tk.sort(x, axis))(x, self.axis()) / 3

    def step_argmax(self, x):
        axis = self.axis()
        return x + tk.take_along_axis(x, tk.argmax(x, axis, keepdims=True), axis)

    def step_transpose(self, x):
        return x.transpose(self.rng.permutation(3).tolist())

    def step_reshape(self, x):
        a, b, c = x.shape
        merged = x.reshape(self.pick((1, -1, c), (a, 1, -1), (1, 1, -1), (b, a, c), (c, b, a)))
        inner = self.pick(self.step_unary, self.step_reduce, self.step_softmax, self.step_roll)
        inner = self.pick(inner, inner, self.step_accumulate, self.step_noise)
        return inner(merged).reshape(a, b, c)

    def step_slice(self, x):
        key = (slice(None),) * self.axis()
        part = self.pick(-1, 0, -2, slice(-2, None), slice(2), slice(1, -1), slice(None, None, -1))
        if x.shape[len(key)] < 3:
            return x
        found = x[(*key, part)]
        return found if found.ndim == 3 else x * tk.tanh(found[(*key, None)])

    def step_roll(self, x):
        return x - self.pick(tk.flip, lambda x, axis: tk.roll(x, 1, axis))(x, self.axis())

    def step_join(self, x):
        axis = self.axis()
        if self.rng.random() < 0.5:
            return tk.concatenate([x, tk.tanh(x.mean(axis, keepdims=True)), -x], axis)
        return tk.pad(x, [(1, 2) if i == axis else (0, 0) for i in range(3)])

    def step_assign(self, x):
        key = (*(slice(None),) * self.axis(), self.pick(0, -1, slice(1, None), slice(None, -1)))
        return tk.with_item(x, key, self.pick(0.5, tk.sin(x[key]), x.mean()))

    def step_take(self, x):
        return (
            x + tk.take(x, self.labels, 1)[:, :, 0].mean(1, keepdims=True) if x.shape[1] > 3 else x
        )

    def step_range(self, x):
        n = x.shape[1]
        positions = self.pick(tk.arange(n), n - tk.arange(n), tk.full(n, n))
        return x + tk.sin(positions[:, None] * 0.1)

    def step_products(self, x):
        scores = x @ x.mT / x.shape[2]
        mask = torch.ones(x.shape[1], x.shape[1]).tril() > 0
        return tk.softmax(tk.where(mask, scores, -np.inf) if self.pick(0, 1) else scores) @ x

    def step_layers(self, x):
        features = F.linear(x.mean(2, keepdims=True) + self.weight[0], self.weight)
        return self.pick(self.attended, self.convolved, self.recurrent, self.classified)(features)

    def attended(self, x):
        return tk.attention(
            x, x[:, ::-1], -x, causal=self.pick(False, True), dropout=self.pick(0, 0.2)
        )

    def convolved(self, x):
        x = F.conv1d(x.mT, tk.stack([self.weight] * 3, -1), padding=1)
        return F.batch_norm(x, None, None, self.weight[0], self.weight[1], training=True).mT

    def recurrent(self, x):
        def step(h, item):
            return (h := tk.tanh(h @ self.weight + item)), h * 2

        last, states = tk.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=self.pick(False, True))
        return states.swapaxes(0, 1) + last[:, None]

    def classified(self, x):
        rows = F.embedding(self.labels, self.weight).reshape(-1, 4)
        loss = self.pick(F.cross_entropy, F.nll_loss)(rows, self.labels.reshape(-1) * 3 % 4)
        return x * loss

    def step_noise(self, x):
        return F.dropout(x, 0.3) if self.pick(0, 1) else x + tk.randn(*x.shape, dtype=x.dtype)


def program(seed):
    def outputs(x, labels, weight):
        steps = Steps(seed, weight, labels)
        names = [name for name in dir(Steps) if name.startswith("step_")] + ["step_layers"] * 3
        for _ in range(steps.rng.integers(1, 5)):
            x = getattr(steps, steps.pick(*names))(x)
        return tk.sin(x).mean(), x

    return tk.value_and_grad(outputs, (0, 2), has_aux=True)


def check(seed):
    """Gives how many variants the lengths took."""
    rng, function = np.random.default_rng(seed), program(seed)
    axes = [(1,), (1,), (0,), (0, 1)][seed % 4]
    compiled = tk.jit(function, defer=False, pad={(i, axis): 8 for i in (0, 1) for axis in axes})
    for _ in range(4):
        varying = rng.permutation(np.arange(SHORTEST, LONGEST + 1))
        shape = [varying[axis] if axis in axes else 5 + axis for axis in (0, 1)]
        args = rng.normal(size=(*shape, 4)), rng.integers(4, size=shape), rng.normal(size=(4, 4))
        tk.manual_seed(seed)
        expected = tk.trees.flatten(function(*map(tk.Tensor, args)))[0]
        tk.manual_seed(seed)
        with spoiling():
            found = tk.trees.flatten(compiled(*args))[0]
        for got, wanted in zip(found, map(np.asarray, expected), strict=True):
            np.testing.assert_allclose(
                np.asarray(got), wanted, 1e-7, 1e-9, err_msg=f"seed {seed}", strict=True
            )
    assert not compiled.fallbacks, f"seed {seed}"
    return compiled.compilations


if __name__ == "__main__":
    seeds, failed = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            assert check(seed) == 1, "it was compiled again"
        except Exception as error:
            failed += 1
            print(
                f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}",
                flush=True,
            )
    print(f"{len(seeds) - failed} passed, {failed} failed")
    sys.exit(bool(failed))

"""Seeded random programs of many ops, shapes, strides and dtypes, compiled and run eagerly.

python -m tests.compiler.random_graphs 20000
"""

import sys

import numpy as np

import tinygrad_ko as tk

LENGTHS = [1, 2, 3, 4, 5, 7, 8, 10, 15, 16, 17, 24, 32, 33, 50, 64, 70, 129, 300, 1100]
UNARY = [
    tk.tanh,
    tk.sigmoid,
    tk.sin,
    tk.cos,
    tk.erf,
    tk.negative,
    lambda x: tk.exp(-x * x),
    lambda x: tk.log(x * x + 1),
    lambda x: tk.sqrt(x * x + 0.5),
    lambda x: tk.log1p(x**2),
    lambda x: tk.expm1(tk.tanh(x)),
    lambda x: tk.relu(x) ** 2,
    lambda x: (x * x + 1) ** -0.7,
    lambda x: x.astype(np.float64).astype(x.dtype) * 0.5,
]
BINARY = [
    tk.add,
    tk.subtract,
    lambda a, b: tk.tanh(a * b),
    lambda a, b: a / (b * b + 1),
    lambda a, b: tk.where(a > b, a - b, b - a) ** 2 / 4,
    lambda a, b: tk.minimum(a - b, 0) ** 2 / 4,
]


class Graph:
    """The same seed makes the same choices, so this can run under `jit` and without it."""

    def __init__(self, seed, most_elements):
        self.seed, self.most = seed, most_elements
        self.dtype = np.float32 if seed % 2 else np.float64
        self.inputs = []
        self.run(None)
        del self.rng

    def run(self, given):
        """Makes the inputs if `given` is None."""
        self.rng = np.random.default_rng(self.seed)
        self.given = None if given is None else iter(given)
        rank = self.rng.integers(0, 5)
        values = [self.input(self.lengths(rank, self.most))]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.rng.integers(1, 9)):
            x = values[-1] if self.rng.random() < 0.7 else self.pick(values)
            values.append(self.pick(steps)(x if x.ndim else x.reshape(1), values))
        return [values[-1], self.pick(values)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def lengths(self, count, room):
        lengths = []
        for _ in range(count):
            lengths.append(self.pick([n for n in LENGTHS if n <= max(room, 1)]))
            room //= lengths[-1]
        return tuple(self.rng.permutation(lengths).tolist())

    def input(self, shape):
        order, flips = self.rng.permutation(len(shape)), self.rng.random() < 0.1
        if self.given is not None:
            return next(self.given)
        values = np.random.default_rng([self.seed, len(self.inputs)])
        array = values.standard_normal([shape[i] for i in order]).astype(self.dtype)
        array = np.asarray(array).transpose(np.argsort(order))
        self.inputs.append(array[::-1] if flips and shape else array)
        return self.inputs[-1]

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def step_unary(self, x, values):
        return self.pick(UNARY)(x)

    def step_binary(self, x, values):
        alike = [value for value in values if value.shape == x.shape]
        shape = [n if self.rng.random() < 0.6 else 1 for n in x.shape][self.axis(x) :]
        other = self.pick(alike) if alike and self.rng.random() < 0.4 else self.input(shape)
        return self.pick(BINARY)(x, other)

    def step_reduce(self, x, values):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.5)
        reduce = self.pick([tk.mean, tk.var, tk.logsumexp])
        return reduce(x, axis=axes, keepdims=self.rng.random() < 0.5)

    def step_extreme(self, x, values):
        # Of an input: computed values may tie in one mode and not, by rounding, in the other.
        return x + self.pick([tk.max, tk.min])(self.input(x.shape), self.axis(x), keepdims=True)

    def step_softmax(self, x, values):
        return self.pick([tk.softmax, tk.log_softmax])(x, self.axis(x))

    def step_cumsum(self, x, values):
        axis = self.axis(x)
        return tk.cumsum(x, axis) / x.shape[axis]

    def step_transpose(self, x, values):
        return x.transpose(self.rng.permutation(x.ndim).tolist())

    def step_reshape(self, x, values):
        return x.reshape(self.pick([n for n in range(1, 70) if x.size % n == 0]), -1)

    def step_slice(self, x, values):
        def entry(n):
            start = int(self.rng.integers(n))
            step = self.pick([1, 1, 2, 3, -1])
            return self.pick([slice(None), slice(None), slice(start, None, step), start])

        return x[tuple(map(entry, x.shape))]

    def step_join(self, x, values):
        axis = self.axis(x)
        if x.size > self.most:
            return x
        if self.rng.random() < 0.5:
            return tk.concatenate([x, tk.tanh(x), self.input(x.shape)], axis)
        return tk.pad(x, [(1, 2) if i == axis else (0, 0) for i in range(x.ndim)])

    def step_take(self, x, values):
        axis = self.axis(x)
        n = x.shape[axis]
        return tk.take(x, self.rng.integers(-n, n, self.rng.integers(1, n + 3)), axis)

    def step_assign(self, x, values):
        n = len(x)
        key = self.pick([slice(n // 2, None), -1, self.rng.integers(0, n, 3)])
        return tk.with_item(x, key, self.input(x[key].shape))

    def step_matmul(self, x, values):
        n = x.shape[-1]
        (width,) = self.lengths(1, self.most * n // x.size)
        batch = x.shape[:-2] if self.rng.random() < 0.4 and x.size * width < 8 * self.most else ()
        if self.rng.random() < 0.5:
            return x @ self.input((*batch, width, n)).swapaxes(-1, -2) / n**0.5
        return x @ self.input((*batch, n, width)) / n**0.5

    def step_convolve(self, x, values):
        if x.ndim != 4 or min(x.shape[2:]) < 3:
            return self.step_matmul(x, values)
        (channels,) = self.lengths(1, min(self.most * x.shape[1] // x.size, 70))
        patches = tk.windows(x, size=(3, 2), stride=self.pick([(1, 1), (2, 1)]), dilation=(1, 2))
        weight = self.input((channels, x.shape[1], 3, 2))
        return tk.contract(patches, weight, spec="nchwij,ocij->nohw") / (6 * x.shape[1]) ** 0.5

    def function(self):
        """The values, and the gradients of a weighted sum of them."""

        def total(inputs):
            outputs = Graph.run(self.fresh(), inputs)
            weights = [np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in outputs]
            return sum((y * w).sum() for y, w in zip(outputs, weights, strict=True)), outputs

        def values_and_gradients(inputs):
            (_, outputs), gradients = tk.value_and_grad(total, has_aux=True)(inputs)
            return [*outputs, *gradients]

        return values_and_gradients

    def fresh(self):
        """A copy for one run to keep its generator in: jit refuses changes to shared state."""
        copy = object.__new__(Graph)
        copy.seed, copy.most, copy.dtype = self.seed, self.most, self.dtype
        return copy


def check(seed, most_elements=30_000):
    """Compiled results may be off from float64 by a small multiple of eager's own rounding."""
    graph = Graph(seed, most_elements)
    function = graph.function()
    eager = function(graph.inputs)
    exact = function([x.astype(np.float64) for x in graph.inputs])
    compiled = tk.jit(function)
    results = compiled(graph.inputs)
    assert compiled.compilations == 1
    for got, expected, best in zip(results, eager, exact, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), f"seed {seed}"
        scale = max(np.abs(best).max(), 1)
        rounding = 20 * np.abs(expected - best).max() + scale * (1e-4 if seed % 2 else 1e-11)
        np.testing.assert_allclose(got, best, rtol=0, atol=rounding, err_msg=f"seed {seed}")


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    failed = 0
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            failed += 1
            print(
                f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}",
                flush=True,
            )
    print(f"{len(seeds) - failed} passed, {failed} failed")
    sys.exit(bool(failed))

"""Seeded random programs that write in place, keep state and mix dtypes, with exact results.

python -m tests.compiler.random_programs 2000
"""

import sys

import numpy as np

import tinygrad_ko as tk

DTYPES = [bool, np.uint8, np.int8, np.int16, np.int32, np.uint32, np.int64, np.float16, float]
LENGTHS = [0, 1, 1, 2, 2, 3, 3, 4, 5, 8, 16, 17, 33, 64, 130, 300]
BINARY = [tk.add, tk.maximum, tk.minimum, tk.less, tk.equal, tk.multiply, tk.logical_xor]


def tamed(x):
    """Small whole numbers, on which float arithmetic is exact in any order."""
    return tk.clip(x, -3, 3) if x.dtype.kind == "f" else x


class Program:
    """One run. The same seed makes the same choices."""

    def __init__(self, seed, values):
        self.rng, self.values = np.random.default_rng(seed), list(values)

    def run(self, state):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.rng.integers(2, 14)):
            x = self.values[-1] if self.rng.random() < 0.6 else self.pick(self.values)
            self.values.append(self.pick(steps)(x if x.ndim else x.reshape(1)))
        state.data = self.like(state).astype(state.dtype)
        return [self.values[-1], self.pick(self.values), self.pick(self.values)]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def key(self, x):
        def entry(n):
            start, stop = sorted(self.rng.integers(0, n + 1, 2).tolist())
            whole, step = slice(None), self.pick([1, 2, -1, -2])
            cuts = [whole, whole, slice(start, stop + 1), slice(start, None, step)]
            return self.pick(cuts + [start % n] if n else cuts)

        return tuple(map(entry, x.shape))

    def like(self, x):
        """A value that has the shape of `x`."""
        other = self.pick(self.values)
        if other.size >= x.size and self.rng.random() < 0.8:
            return other.reshape(-1)[other.size - x.size :].reshape(x.shape)
        return tk.broadcast_to(other.max() if other.size else other.sum(), x.shape)

    def step_binary(self, x):
        other = self.like(x) if self.rng.random() < 0.8 else int(self.rng.integers(4))
        return tamed(self.pick(BINARY)(x, other))

    def step_divide(self, x):
        x = x.astype(np.int16)
        return self.pick([tk.floor_divide, tk.remainder])(x, self.like(x).astype(np.int8))

    def step_where(self, x):
        return tamed(tk.where(self.like(x) > 0, x, self.like(x)))

    def step_cast(self, x):
        return (x.astype(np.int64) % 4).astype(self.pick(DTYPES))

    def step_slice(self, x):
        return x[self.key(x)]

    def step_transpose(self, x):
        return x.transpose(self.rng.permutation(x.ndim).tolist())

    def step_broadcast(self, x):
        return tk.broadcast_to(x, (3, *x.shape)).copy() if x.size < 10_000 else x

    def step_write(self, x):
        x = x.copy() if self.rng.random() < 0.6 else x
        for _ in range(self.rng.integers(1, 4)):
            key = self.key(x)
            x[key] = self.like(x[key]).astype(np.int64).astype(np.uint8) % 4
        return x

    def step_write_through_a_scalar(self, x):
        """A sum is a number, which its views leave alone; a view without axes is not."""
        scalars = [x.sum(), x.sum().copy(), tk.array(x.sum())]
        if x.size:
            scalars += [x[(0,) * x.ndim], x[(0,) * x.ndim + (...,)]]
        scalar = self.pick(scalars)
        view = self.pick([scalar[...], scalar[None], scalar.reshape(1, 1), scalar.T, scalar])
        if self.rng.random() < 0.5 and view is not scalar:
            view[...] = int(self.rng.integers(4))
        else:
            view *= view.astype(bool)
            view += view.astype(bool)
        return tamed(tk.stack([scalar, view.reshape(())]))

    def step_join(self, x):
        if x.size > 30_000:
            return x
        parts = [self.pick([x, self.like(x), tamed(x + x)]) for _ in range(self.rng.integers(2, 5))]
        return tamed(self.pick([tk.concatenate, tk.stack])(parts, self.axis(x)))

    def step_pad(self, x):
        axis = self.axis(x)
        return tk.pad(x, [(2, 1) if i == axis else (0, 0) for i in range(x.ndim)])

    def step_halves(self, x):
        y, half = tamed(x * x), len(x) // 2
        return tk.maximum(y[:half], y[len(x) - half :])

    def step_reduce(self, x):
        reductions = [tk.sum, tk.cumsum, tk.any, tk.all] + [tk.max, tk.argmin] * bool(x.size)
        return tamed(self.pick(reductions)(x, self.axis(x)))

    def step_product(self, x):
        x = x.reshape(len(x), x.size // max(len(x), 1))[:300, :300]
        x = x.astype(np.float32) if x.dtype.kind == "f" else x
        return tamed(x @ x.T if self.rng.random() < 0.5 else x.T @ x)

    def step_index(self, x):
        if not len(x):
            return x
        index = self.pick(self.values).reshape(-1)[:20].astype(np.int64) % len(x)
        if self.rng.random() < 0.5:
            return x[index] if x.size < 2000 * len(x) else x
        x = x.copy()
        x[index] = x[index][::-1]
        return x


def check(seed):
    rng = np.random.default_rng([seed, 1])

    def array():
        shape = rng.choice(LENGTHS, rng.integers(4))
        shape = shape if shape.prod() < 100_000 else shape[:2]
        return np.array(rng.integers(0, 4, shape), DTYPES[rng.integers(len(DTYPES))])

    def function(state):
        return lambda x, y: Program(seed, [state, y, x]).run(state)

    start, x, y = array(), array(), array()
    runs = []
    for wrapper in (lambda f: f, tk.jit):
        state, arguments = tk.Tensor(start), [tk.Tensor(x), tk.Tensor(y)]
        call = wrapper(function(state))
        runs.append([[t.numpy() for t in (*call(*arguments), state, *arguments)] for _ in range(3)])
    for expected, got in zip(*runs, strict=True):
        for a, b in zip(got, expected, strict=True):
            np.testing.assert_array_equal(a, b, strict=True, err_msg=f"seed {seed}")


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        check(seed)

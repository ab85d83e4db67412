"""Seeded random programs that read and overwrite parts of their state, and then may fail.

python -m tests.compiler.random_updates 500
"""

import sys
from unittest import mock

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko.compiler.runtime import updates as running
from tinygrad_ko.compiler.schedule import updates as scheduling

SHAPE = (4, 64, 64)


def program(seed, state, indices, limit):
    """All values are small whole numbers, so any order of the arithmetic gives the same."""
    rng, seen = np.random.default_rng(seed), [tk.zeros(64) + indices[0]]

    def pick(options):
        return options[rng.integers(len(options))]

    def key():
        layer, row = int(rng.integers(4)), int(rng.integers(60))
        computed = seen[-1][:3].astype(int)
        rows = pick([row, slice(row, row + 3), indices, indices[0], computed, slice(None)])
        return pick([layer, layer, slice(None), slice(layer, None)]), rows

    def read(x):
        seen.append(x[key()].reshape(-1, 64).sum(0) % 61)

    def write(x):
        x[key()] = pick(seen)

    def write_through_a_view(x):
        layer, rows = key()
        pick([x, x.mT])[layer][..., rows, :] = pick(seen)

    def increase(x):
        x[key()] += 1

    def replace(x):
        other = pick(state)
        x.data = (x + pick([other, other.mT, other[::-1], other[0], pick(seen)])) % 7

    def multiply(x):
        seen.append(x[int(rng.integers(4))] @ pick(seen) % 61)

    def add_rows(x):
        rows = tk.stack([pick(seen)] * 3)
        x.data = x - 2 * tk.scatter_add(rows, indices % 4, indices, shape=SHAPE)

    def check(x):
        tk.require(seen[-1], seen[-1] < limit, "too large")

    steps = [read, read, write, write, write_through_a_view, increase, replace, multiply, add_rows]
    for _ in range(rng.integers(1, 8)):
        pick([*steps, check])(pick(state))
    if rng.random() < 0.5:
        check(None)
    return seen[-1]


@mock.patch.object(scheduling, "_WORTH_A_SEGMENT_BYTES", 0)
@mock.patch.object(running, "_LEAST_BYTES", 0)
def check(seed):
    """Gives how many Tensors the program updates in place."""
    rng = np.random.default_rng([seed, 1])
    start = rng.integers(0, 7, (2, *SHAPE)).astype(float)
    ours, theirs = list(map(tk.Tensor, start)), list(map(tk.Tensor, start))
    compiled = tk.jit(lambda *arguments: program(seed, ours, *arguments), defer=False)
    for limit in (99, 99, -1, 99):
        arguments = tk.Tensor(rng.integers(0, 5, 3) * 15), tk.Tensor(limit)
        before, results = [x.numpy().copy() for x in theirs], []
        for function in (compiled, lambda *arguments: program(seed, theirs, *arguments)):
            try:
                results.append(function(*arguments).tolist())
            except ValueError as error:
                results.append(str(error))
        if isinstance(results[1], str):
            theirs[:] = map(tk.Tensor, before)
        assert results[0] == results[1], f"seed {seed}"
        assert all(map(np.array_equal, *([x.numpy() for x in xs] for xs in (ours, theirs)))), seed
    return len(compiled.explain(*arguments)._plan.updates)


if __name__ == "__main__":
    print(sum(map(check, range(*map(int, sys.argv[1:])))), "updates in place")

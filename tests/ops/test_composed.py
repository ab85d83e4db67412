"""The properties of single ops also hold for graphs composed at random, with shared values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import properties
from tests.ops.rows import Example, Row
from tinygrad_ko.testing.strategies import arrays


def written(a, b):
    a = a + 0 * b
    a[1:][:, ::2] *= b[:1, :1]
    return a


#: Smooth steps that take two (n, n) matrices to a third. On ndarrays they are the reference.
STEPS = {
    "add": lambda a, b: a + b[0],
    "multiply": lambda a, b: a * b[:, :1],
    "divide": lambda a, b: a / (1 + b**2),
    "exp": lambda a, b: np.exp(-a * a) - b,
    "log": lambda a, b: np.log1p(a * a) * np.sin(b),
    "logaddexp": lambda a, b: np.logaddexp(a, b.T),
    "matmul": lambda a, b: a @ b,
    "einsum": lambda a, b: np.einsum("ij,kj,kk->ik", a, b, a),
    "outer": lambda a, b: np.outer(a[0], b[-1]),
    "centre": lambda a, b: a - b.mean(0),
    "normalise": lambda a, b: a / np.sqrt(b.var(1, keepdims=True) + 1),
    "prod": lambda a, b: a.prod(0) + b.sum(1, keepdims=True),
    "scan": lambda a, b: a.cumsum(0) + b.cumprod(1),
    "reshape": lambda a, b: a.T.reshape(-1)[::-1].reshape(b.shape),
    "join": lambda a, b: np.concatenate([a[1:], b[:1]]),
    "pad": lambda a, b: np.pad(a, 1)[2:, :-2] + np.roll(b, 1),
    "gather": lambda a, b: a[np.arange(len(a)) // 2] * b,
    "where": lambda a, b: np.where(np.tri(len(a), dtype=bool), a, b),
    "write": written,
    "solve": lambda a, b: np.linalg.solve(a @ a.T + np.eye(len(a)), b),
}


def evaluate(steps, *inputs):
    found = list(inputs)
    for name, first, second in steps:
        result = STEPS[name](found[-first % len(found)], found[-second % len(found)])
        found.append(result / np.sqrt(1 + result * result / 4))  # keeps long graphs in range
    return found[-1], found[len(found) // 2].sum(0)


@st.composite
def graphs(draw, largest_side):
    side, back = draw(st.integers(2, largest_side)), st.integers(1, 4)
    steps = st.lists(st.tuples(st.sampled_from(list(STEPS)), back, back), min_size=3, max_size=10)
    row = Row("graph", None, evaluate)
    row.function = evaluate
    return Example(row, (draw(steps), draw(arrays((side, side))), draw(arrays((side, side)))), {})


@pytest.mark.parametrize("count", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_derivatives_and_batching(count):
    @settings(max_examples=count)
    @given(graphs(3))
    def check(example):
        properties.assert_same(
            example.ours(*properties.tensors(example.arrays)), example.theirs(*example.arrays)
        )
        properties.check_derivatives(example)
        properties.check_vmap(example)

    check()


@pytest.mark.parametrize("count", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_compiled_matches_eager(count):
    @settings(max_examples=count)
    @given(graphs(9))
    def check(example):
        properties.check_compiled(example, np.float64)

    check()

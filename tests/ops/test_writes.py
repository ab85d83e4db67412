"""A write gives NumPy's result or an error, and is never silently lost."""

import numpy as np
import pytest

import tinygrad_ko as tk
from tests.ops.properties import assert_same, pattern

#: Each runs on a (3, 3) array `x` and a vector `v`, once as NumPy and once as Tensors.
PROGRAMS = [
    "x[0][1] = v[0]",
    "b = x[1:]; b *= v",
    "x.reshape(-1)[::4] = v",
    "x.T[0] += v",
    "x.ravel()[[1, 1]] += v[:2]",
    "x[:, ::-1][1:, 0] = v[1:]",
    "b = x[0]; x *= v; x[1] = b",
    "x[1:] = x[:-1]; x[0] = v",
    "x[0], x[1] = x[1], x[0] * v",
    "for row in x: row -= v",
    "x[x > 1] = v[0]",
    "x = x.T.copy(); x.reshape(-1)[1] = v[0]",
    "x = np.tile(v, (3, 1)); x[0] += 1",
    "x = np.dot(x.T, x); x.reshape(-1)[1] = v[0]",
    "x.flatten()[:3] = v",
    "x.T.reshape(-1)[:3] = v",
    "x[[0, 1]][0] = v",
    "np.split(x, 3)[1][...] = v",
    "np.einsum('ii->i', x)[:] = v",
    "x **= 2; x /= v; x @= x.T",
    "x.fill(2); x[0] = v",
    "x[1] = v; x.sort(axis=0)",
    "np.multiply(x, v, out=x)",
    "np.exp(v, out=x[0])",
    "np.add(v, 1, out=x, where=np.eye(3, dtype=bool))",
    "np.sum(x * v, axis=0, out=x[2])",
    "np.cumsum(v, 0, None, x[1])",
    "np.clip(v, 1, 2, out=x[1])",
    "np.concatenate([v[1:], v[:1]], out=x[0])",
    "np.copyto(x[:2], v)",
    "np.fill_diagonal(x, v)",
    "np.add.at(x, ([0, 0, 2], 1), v)",
    "np.subtract.at(x, [1, 1], v)",
]


def execute(program, x, v):
    scope = {"np": np, "x": x * 1, "v": v}
    exec(program, scope)
    return scope["x"]


@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_are_numpys(program, wrap):
    x, v = pattern(np.ones((3, 3))), pattern(np.ones(3), seed=1)
    weights = pattern(x, seed=2)

    def loss(x, v):
        return (execute(program, x, v) * weights).sum()

    expected = [
        execute(program, x, v),
        tk.numerical_gradient(lambda x: loss(x, v), x, 1e-6),
        tk.numerical_gradient(lambda v: loss(x, v), v, 1e-6),
    ]
    both = wrap(lambda x, v: (execute(program, x, v), *tk.grad(loss, (0, 1))(x, v)))
    assert_same(both(tk.Tensor(x), tk.Tensor(v)), expected, 1e-7)


def test_writes_through_data_reach_a_parameter():
    w = tk.ones((2, 2), requires_grad=True)
    w.data[0][1] = 5
    w.data.T[0] *= 2
    w.data.add_(1)
    assert w.tolist() == [[3, 6], [3, 2]]
    assert w.is_leaf


def test_functions_without_a_rule_still_write():
    x = tk.array([1.0, 2.0, 3.0])
    np.maximum.at(x, [0, 0], [7.0, 5.0])
    assert np.ldexp(x[1:], [0, 1], out=x[1:]).tolist() == [2, 6]
    assert x.tolist() == [7, 2, 6]


@pytest.mark.parametrize(
    "program",
    [
        "x.numpy()[0] = 5",
        "np.asarray(x)[0] = 5",
        "np.broadcast_to(x, (2, 3, 3))[0] = 5",
        "np.broadcast_to(x.T, (2, 3, 3))[0] = 5",
        "np.nan_to_num(x, copy=False)",
        "np.modf(x, x, x + 1)",
        "np.median(x, 0, x[0][:2])",
        "np.maximum.at(x, 0, v)",
        "v += 1",
        "v[0] = 1",
        "np.copyto(v, 1)",
        "np.zeros(3).__iadd__(v)",
        "np.zeros(3)[:] = v",
        "np.copyto(np.zeros(3), v)",
        "np.add.at(np.zeros(3), [0, 1, 2], v)",
        "np.sum(v, out=np.zeros(()))",
        "np.arange(3).put([0], v[:1])",
        "x[0, :1] += x[0]",
        "x = x.astype(int); x *= 0.5",
    ],
)
def test_a_write_that_would_be_lost_or_cut_the_graph_is_refused(program):
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        execute(program, tk.ones((3, 3)), tk.ones(3, requires_grad=True))


@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit])
def test_view_is_a_view_of_any_layout(wrap):
    def function(x):
        y = x.T * 2
        flat = y.view(-1)
        flat[1] = 0
        y[2, 1] = -1
        return y, flat

    y, flat = wrap(function)(tk.ones(2, 3))
    assert y.tolist() == [[2, 0], [2, 2], [2, -1]] and flat.tolist() == [2, 0, 2, 2, 2, -1]

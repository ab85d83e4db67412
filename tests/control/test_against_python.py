"""scan, while_loop and cond give what Python's loops and `if` give, under every transform."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_ko as tk
from tinygrad_ko.program.verify import verify


class Python:
    """The same three functions, spelled out."""

    @staticmethod
    def scan(f, carry, xs=None, length=None, reverse=False):
        steps, ys = range(length or len(tk.trees.flatten(xs)[0][0])), {}
        for t in reversed(steps) if reverse else steps:
            x = None if xs is None else tk.trees.map_leaves(lambda x, t=t: x[t], xs)
            carry, y = f(carry, x)
            ys[t], form = tk.trees.flatten(y, skip_none=True)
        return carry, form.build(map(tk.stack, zip(*[ys[t] for t in steps], strict=True)))

    @staticmethod
    def while_loop(cond, body, carry):
        while cond(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)


def recurrent(flow, w, xs):
    def step(h, x):
        h = tk.tanh(h @ w + x)
        return h, h

    return flow.scan(step, np.zeros(xs.shape[1:]), xs)


def backwards_with_nested_values(flow, w, xs):
    def step(carry, x):
        a, b = carry["a"], carry["b"]
        return {"a": b * x[0] + w[0], "b": tk.sin(a) @ w.T}, (a.sum(), [x[1], w * 2], None)

    return flow.scan(step, {"a": xs[0], "b": xs[1]}, (xs, xs[::-1].mT), reverse=True)


def without_sequence(flow, w, xs):
    def step(carry, _):
        (q, p), t = carry
        force = tk.grad(lambda q: tk.cos(q @ w).sum())(q)
        return ((q + 0.1 * p, p - 0.1 * force * xs[t]), t + 1), None

    return flow.scan(step, ((xs[0], xs[1]), 0), length=len(xs))[0][0]


def nested(flow, w, xs):
    def row(total, x):
        last, ys = flow.scan(lambda c, item: (tk.tanh(c @ w + item), c * item), total, x)
        return last, ys.T

    return flow.scan(row, w[0], xs)


def carry_is_promoted_and_written_to(flow, w, xs):
    def step(carry, x):
        total, table = carry[0] + (x @ w).sum(), carry[1] * 1.0
        table[0] += x[0]
        return (total, table), tk.concatenate([w[0], table[0]]) * total

    return flow.scan(step, (0, tk.zeros(xs.shape[1:])), xs)


def with_numpy_steps(flow, w, xs):
    def step(c, x):
        return tk.linalg.solve(w @ w.T + np.eye(len(w)), tk.sort(c + x[0])), c

    return flow.scan(step, w[0], xs)


def branching_steps(flow, w, xs):
    def step(h, x):
        h = flow.cond(x.sum() > 0, lambda h: tk.tanh(h @ w), lambda h: h * x, h)
        return h, h.sum()

    return flow.scan(step, xs[0], xs)


def guarded_branch(flow, w, xs):
    x, i = xs[0, 0, 0], (xs[1, 0, 0] > 0) * len(xs)
    root = flow.cond(x > 0, lambda x: [tk.sqrt(x) * w], lambda x: [x * x + w], x)
    return root, flow.cond(i < len(xs), lambda: xs[i] * xs[i], lambda: -xs[0])


def until_large(flow, w, xs):
    def body(carry):
        i, total = carry
        return i + 1, total + tk.tanh(xs[i] @ w) ** 2

    return flow.while_loop(lambda c: (c[0] < len(xs)) & (c[1].sum() < 2), body, (0, xs[0] ** 2))


def while_in_scan(flow, w, xs):
    def step(c, x):
        return flow.while_loop(lambda c: abs(c).sum() > 1, lambda c: tk.tanh(c * w) / 2, c + x), c

    return flow.scan(step, w, xs)


FUNCTIONS = [
    recurrent, backwards_with_nested_values, without_sequence, nested,
    carry_is_promoted_and_written_to, with_numpy_steps, branching_steps, guarded_branch,
    until_large, while_in_scan,
]  # fmt: skip


def total(function, flow):
    def loss(w, xs):
        leaves = tk.trees.flatten(function(flow, tk.as_tensor(w), tk.as_tensor(xs)), True)[0]
        return sum(tk.sin(leaf).sum() for leaf in leaves)

    return loss


def second(loss):
    return tk.grad(lambda w, xs: (tk.grad(loss, 1)(w, xs) ** 2).sum(), (0, 1))


TRANSFORMS = {
    "value": lambda f, flow: lambda w, xs: f(flow, tk.as_tensor(w), tk.as_tensor(xs)),
    "grad": lambda f, flow: tk.grad(total(f, flow), (0, 1)),
    "second": lambda f, flow: second(total(f, flow)),
    "jvp": lambda f, flow: lambda w, xs: tk.jvp(total(f, flow), (w, xs), (w * 0 + 1, xs)),
}


def assert_same(got, expected):
    (got, form), (expected, expected_form) = (tk.trees.flatten(x, True) for x in (got, expected))
    assert form == expected_form
    for a, b in zip(got, expected, strict=True):
        assert_allclose(tk.as_tensor(a).numpy(), tk.as_tensor(b).numpy(), rtol=1e-9, atol=1e-11)


def draw(seed, *shapes):
    rng = np.random.default_rng(seed)
    scale = min(0.7, 2 / shapes[0][0])  # wide products stay near 1, so little cancels
    return [scale * rng.normal(size=shape) for shape in shapes]


each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)


def check(function, transform, length, width, seed):
    ours, pythons = (TRANSFORMS[transform](function, flow) for flow in (tk, Python))
    compiled = tk.jit(ours)
    for shift in range(3):
        args = draw(seed + shift, (width, width), (length, width, width))
        expected = pythons(*args)
        assert_same(ours(*args), expected)
        assert_same(compiled(*args), expected)
    assert (compiled.compilations, compiled.fallbacks) == (1, 0)
    explanation = compiled.explain(*args)
    verify(explanation.program)
    assert "begin " in str(explanation)


@each_function
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_eager_and_compiled_match_python(function, transform):
    check(function, transform, 4, 3, 0)


@each_function
@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from(list(TRANSFORMS)), st.integers(3, 9), st.integers(2, 18), st.integers(0, 99))
def test_any_length_and_width(function, transform, length, width, seed):
    check(function, transform, length, width, seed)


@each_function
@pytest.mark.parametrize("transform", ["value", "grad"])
def test_each_example_of_a_batch_takes_its_own_path(function, transform):
    ours, pythons = (TRANSFORMS[transform](function, flow) for flow in (tk, Python))
    w, batch = draw(1, (3, 3), (5, 4, 3, 3))
    rows = [tk.trees.flatten(pythons(w, xs)) for xs in batch]
    columns = zip(*[leaves for leaves, _ in rows], strict=True)
    expected = rows[0][1].build(None if x[0] is None else tk.stack(x) for x in columns)
    mapped = tk.vmap(ours, (None, 0))
    assert_same(mapped(w, batch), expected)
    assert_same(tk.jit(mapped)(w, batch), expected)


@each_function
def test_the_gradient_of_a_mapped_function(function):
    w, batch = draw(2, (3, 3), (5, 4, 3, 3))
    expected = sum(tk.grad(total(function, Python))(w, xs) for xs in batch)
    gradient = tk.grad(lambda w, batch: tk.vmap(total(function, tk), (None, 0))(w, batch).sum())
    assert_same(gradient(w, batch), expected)
    assert_same(tk.jit(gradient)(w, batch), expected)


@each_function
def test_gradcheck_passes_and_a_diagram_is_drawn(function):
    args = draw(3, (2, 2), (3, 2, 2))
    assert tk.gradcheck(total(function, tk), *args).status == "pass"
    assert "sin" in tk.draw(total(function, tk), *args).source

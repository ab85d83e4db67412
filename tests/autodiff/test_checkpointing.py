import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nn
import tinygrad_ko as tk

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def call(function, *args):
    return function(*args)


@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit])
def test_training_is_unchanged_with_dropout_and_running_statistics(wrap):
    def train(run):
        tk.manual_seed(0)
        block = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
        optimizer = nn.optim.SGD(block.parameters(), lr=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            run(block, run(block, x)).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(X)
        return [*block.state_dict().values(), tk.rand(2)]

    for got, expected in zip(train(tk.checkpoint), train(call), strict=True):
        assert_allclose(got.numpy(), expected.numpy(), atol=1e-6)


def test_memory_is_saved():
    def block(x):
        for _ in range(10):
            x = x.tanh()
        return x

    def peak(run):
        y = x = tk.ones(10_000, requires_grad=True)
        tracemalloc.start()
        for _ in range(10):
            y = run(block, y)
        y.sum().backward()
        assert x.grad is not None
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(tk.checkpoint) < 0.3 * peak(call)


def test_several_results_nesting_and_inner_derivatives():
    def loss(x, run):
        def inner(a):
            noise = np.random.default_rng(0).normal(size=3)
            return {"a": tk.sin(a) * noise, "b": (a * x).sum(), "same": a, "n": 3, "mask": a > 0}

        def outer(a):
            parts = run(inner, a * 2)
            slope = tk.grad(lambda b: tk.tanh(b * parts["b"]).sum())(a)
            single = a.astype(np.float32)
            return parts["a"] * parts["n"] + parts["same"] * parts["mask"], slope, single

        first, second, third = run(outer, x)
        first += 1
        return (first * second * third).sum()

    x = X[0].astype(float)
    for transform in (tk.grad, tk.hessian):
        assert_allclose(transform(loss)(x, tk.checkpoint), transform(loss)(x, call), rtol=1e-6)


def test_the_gradient_is_at_the_values_of_the_forward_pass():
    w, scale = tk.Tensor(2.0, requires_grad=True), np.array(3.0)
    y = tk.checkpoint(lambda: w * w * scale)
    scale[...] = 0
    w.data = 100.0
    y.backward()
    assert w.grad.item() == 12


def test_results_are_written_to_as_without_checkpoint():
    hidden = tk.ones(2, requires_grad=True) * 1
    view, total = tk.checkpoint(lambda x: (x[:1], x.sum()), hidden)
    earlier = total
    view *= 3
    total += 1
    assert (hidden.tolist(), earlier.item()) == ([3, 1], 2)

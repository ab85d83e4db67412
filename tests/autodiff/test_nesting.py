"""Each transform is made a map from functions of a 3-vector to such functions, so that any order
of them can be compared with the same order of loops and differences in plain NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ko as tk

X = np.array([0.3, -0.5, 0.8])
V = np.array([0.5, -0.25, 0.75])
A = np.array([[0.2, -0.4, 0.1], [0.5, 0.3, -0.2], [-0.1, 0.6, 0.4]])


@tk.custom_op
def cube(x):
    return x**3


@cube.vjp
def _(grad, out, x):
    return 3 * grad * x**2


def base(x):
    return tk.softmax(np.tanh(A @ x)) * x[::-1] + cube(x)[[0, 0, 2]].cumsum() * x.mean()


def along(f, x, v, h=2e-2):
    return (8 * (f(x + h * v) - f(x - h * v)) - (f(x + 2 * h * v) - f(x - 2 * h * v))) / (12 * h)


def slopes(f, x):
    return np.array([along(f, x, unit) for unit in np.eye(3)])


def pair(x):
    return np.stack([x, x * V])


TRANSFORMS = {
    "grad": (
        lambda f: tk.grad(lambda x: f(x) @ V),
        lambda f: lambda x: slopes(f, x) @ V,
    ),
    "vjp": (
        lambda f: lambda x: tk.vjp(f, x)[1](x)[0],
        lambda f: lambda x: slopes(f, x) @ x,
    ),
    "jvp": (
        lambda f: lambda x: tk.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: along(f, x, x),
    ),
    "jacobian": (
        lambda f: lambda x: tk.jacobian(f)(x) @ V,
        lambda f: lambda x: along(f, x, V),
    ),
    "vmap": (
        lambda f: lambda x: tk.vmap(lambda row: f(row) * x)(pair(x)).sum(0),
        lambda f: lambda x: sum(f(row) * x for row in pair(x)),
    ),
    "checkpoint": (lambda f: lambda x: tk.checkpoint(f, x), lambda f: f),
    "jit": (tk.jit, lambda f: f),
}


def check(names):
    ours = reference = base
    for name in reversed(names):
        transform, plain = TRANSFORMS[name]
        ours, reference = transform(ours), plain(reference)
    for x in (X, X[::-1] / 2):
        assert_allclose(ours(x), reference(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=2)), ids="-".join)
def test_any_two(names):
    check(names)


@pytest.mark.slow
@pytest.mark.parametrize("names", list(itertools.product(TRANSFORMS, repeat=3)), ids="-".join)
def test_any_three(names):
    check(names)

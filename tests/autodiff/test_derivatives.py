import copy
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk
from tinygrad_ko.autodiff import derivatives

X = np.array([0.3, -1.2, 0.7])
A = np.arange(12.0).reshape(4, 3) / 7


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_scipy_minimises_rosenbrock_with_no_glue():
    optimize = pytest.importorskip("scipy.optimize")
    start = np.zeros(100)
    assert_allclose(tk.hessian(rosenbrock)(start + 0.3), optimize.rosen_hess(start + 0.3))
    result = optimize.minimize(
        rosenbrock,
        start,
        jac=tk.grad(rosenbrock),
        hess=tk.hessian(rosenbrock),
        method="trust-exact",
    )
    assert result.success
    assert_allclose(result.x, 1, atol=1e-5)
    result = optimize.minimize(tk.value_and_grad(rosenbrock), start[:5], jac=True)
    assert_allclose(result.x, 1, atol=1e-5)


def test_numpy_in_gives_writable_numpy_out():
    first, second = tk.grad(lambda a, b: (a + b).sum(), argnums=(0, 1))(X, X)
    assert type(first) is np.ndarray
    first += 1
    assert_array_equal(second, 1)
    assert type(tk.grad(np.sum)(tk.Tensor(X))) is tk.Tensor
    assert tk.grad(np.sum)(X.astype(np.float32)).dtype == np.float32


@pytest.mark.parametrize("three", [3, 3.0, np.int32(3), np.array(3)])
def test_numbers_and_integers_count_as_floats(three):
    slope = tk.grad(lambda x: x**2 / 4)(three)
    assert isinstance(slope, float)
    assert slope == 1.5


def test_trees_keep_their_form():
    Pair = namedtuple("Pair", "w b")

    def f(tree, scale):
        return scale * (tree["layer"].w * tree["layer"].b).sum() + tree["rest"][0]

    tree = {"layer": Pair(X, 2.0), "rest": [1.0, None, X]}
    grads = tk.grad(f)(tree, scale=3)
    assert_allclose(grads["layer"].w, [6, 6, 6])
    assert_allclose(grads["layer"].b, 3 * X.sum())
    assert grads["rest"][:2] == [1, None]
    assert_array_equal(grads["rest"][2], np.zeros(3))


def test_aux_passes_through():
    def f(x):
        return (x * x).sum(), {"double": 2 * x, "note": "kept"}

    (value, aux), slope = tk.value_and_grad(f, has_aux=True)(X)
    assert (value, aux["note"], type(aux["double"])) == (pytest.approx(X @ X), "kept", np.ndarray)
    assert_allclose(slope, aux["double"])
    curvature, aux = tk.hessian(f, has_aux=True)(X)
    assert_allclose(curvature, 2 * np.eye(3))
    assert type(aux["double"]) is np.ndarray


def test_the_same_tensor_twice_is_two_arguments():
    x = tk.Tensor(3.0, requires_grad=True)
    assert tk.grad(lambda a, b: a * b * b * x)(x, x).item() == 27
    assert x.grad is None


def test_nested_levels_are_not_confused():
    assert tk.grad(lambda x: x * tk.grad(lambda y: x + y)(x))(5.0) == 1
    assert tk.grad(lambda x: x * tk.grad(lambda y: x * y)(2.0))(5.0) == 10
    assert type(tk.grad(lambda x: tk.grad(lambda y: x * y * y)(2.0))(5.0)) is np.float64

    def derivative(f, x):
        return tk.jvp(f, (x,), (1.0,))[1]

    assert derivative(lambda x: x * derivative(lambda y: x + y, x), 5.0) == 1


def test_closed_over_parameters_get_gradients_through_a_derivative():
    w = tk.Tensor(2.0, requires_grad=True)
    slope = tk.grad(lambda x: tk.sin(w * x))
    slope(0.5).backward()
    assert_allclose(w.grad.item(), np.cos(1) - np.sin(1))
    with tk.no_grad():
        assert slope(0.5) == pytest.approx(2 * np.cos(1))


def test_a_function_may_write_to_its_argument():
    def f(x):
        x[0] = 0
        x *= x
        return x.sum()

    given = X.copy()
    assert_allclose(tk.grad(f)(given), [0, -2.4, 1.4])
    assert_array_equal(given, X)


def test_constant_and_identity_functions():
    assert_array_equal(tk.grad(lambda x: 3)(X), np.zeros(3))
    assert_array_equal(tk.jacobian(lambda x: x)(X), np.eye(3))
    assert_array_equal(tk.hessian(np.sum)(X), np.zeros((3, 3)))
    assert tk.jacobian(lambda x: x[:0])(X).shape == (0, 3)
    assert tk.jacobian(lambda x: x.sum() + X)(np.zeros(0)).shape == (3, 0)


def test_vjp_and_jvp_multiply_by_the_jacobian():
    def f(x):
        y = np.tanh(A @ x)
        return {"y": y, "same": y, "where": y.argmax()}

    jacobian = A / np.cosh(A @ X)[:, None] ** 2
    _, pullback = tk.vjp(f, X)
    for v in np.eye(4):
        assert_allclose(pullback({"where": None, "same": v, "y": v})[0], 2 * v @ jacobian)
    assert_allclose(tk.jvp(f, (X,), (X,))[1]["y"], jacobian @ X)


@pytest.mark.parametrize("outputs", [2, 40])  # reverse mode, forward mode
@pytest.mark.parametrize("budget", [1, 200, 2**23])
def test_jacobian_in_either_mode_and_in_chunks(outputs, budget, monkeypatch):
    monkeypatch.setattr(derivatives, "CHUNK_ELEMENTS", budget)
    t = np.linspace(0, 1, outputs)
    by_w, by_b = tk.jacobian(lambda w, b: np.sin(t[:, None] * w + b), (0, 1))(X, 0.5)
    slope = np.cos(t[:, None] * X + 0.5)
    assert_allclose(by_w, (slope * t[:, None])[..., None] * np.eye(3), atol=1e-15)
    assert_allclose(by_b, slope)


def test_hessian_of_a_tree():
    blocks = tk.hessian(lambda p: p["a"] ** 2 * (p["b"] @ X))({"a": 3.0, "b": X})
    assert_allclose(blocks["a"]["a"], 2 * X @ X)
    assert_allclose(blocks["a"]["b"], 6 * X)
    assert_array_equal(blocks["b"]["b"], np.zeros((3, 3)))


def test_forward_mode_ignores_the_branch_not_taken():
    with np.errstate(invalid="ignore"):
        assert tk.jvp(lambda x: tk.where(x >= 0, x, tk.sqrt(-x)), (4.0,), (1.0,))[1] == 1


def test_a_module_gives_gradients_by_name():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model[0].bias.requires_grad_(False)
    x = A.astype(np.float32)
    earlier = model(x).sum()  # part of the graph, but not of the function
    grads = tk.grad(lambda m: m(x).sum() + earlier)(model)
    assert list(grads) == ["0.weight", "2.weight", "2.bias"]
    assert model[0].weight.grad is None
    earlier.backward()
    assert_allclose(grads["0.weight"].numpy(), model[0].weight.grad.numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.grad(np.sin)(X), r"one number.*\(3,\)"),
        (lambda: tk.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: tk.grad(lambda x: None)(1.0), "returned None"),
        (lambda: tk.grad(np.sin, has_aux=True)(1.0), "pair"),
        (lambda: tk.grad(np.sin, argnums=1)(1.0), "argnums"),
        (lambda: tk.grad(np.sin, argnums=(0, -1))(1.0), "twice"),
        (lambda: tk.grad(np.sin)("1"), "str"),
        (lambda: tk.grad(np.sin)(1j), "Only a real number"),
        (lambda: tk.grad(lambda x: float(x) ** 2)(1.0), "cut the graph"),
        (lambda: tk.grad(lambda x: np.array([x, x]).sum())(1.0), "cut its graph"),
        (lambda: tk.jvp(np.sin, X, X), "tuples"),
        (lambda: tk.jvp(np.sin, (X,), (A,)), r"\(4, 3\).*\(3,\)"),
        (lambda: tk.jvp(np.add, (X, X), (X,)), "tangents in the form"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "cut", [tk.Tensor.item, tk.Tensor.numpy, tk.Tensor.tolist, copy.copy, copy.deepcopy]
)
def test_taking_the_values_out_of_a_differentiated_tensor_is_refused(cut):
    with pytest.raises(TypeError, match=r"would cut the graph.*detach"):
        tk.grad(lambda x: x * cut(x))(3.0)
    assert tk.grad(lambda x: x * cut(x.detach()))(3.0) == 3


@pytest.mark.filterwarnings("error")
def test_a_jacobian_does_not_warn_of_unused_infinities():
    assert tk.jacobian(np.sqrt)(np.array([0.0, 4.0])).tolist() == [[np.inf, 0], [0, 0.25]]


def test_argnums_may_be_an_array():
    assert tk.grad(lambda a, b: a * b, argnums=np.array([0, 1]))(1.0, 2.0) == (2.0, 1.0)

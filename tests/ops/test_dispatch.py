"""NumPy's and SciPy's own functions on Tensors, beyond the plain calls in the table."""

import numpy as np
import pytest
from scipy import special

import tinygrad_ko as tk
from tests.ops.properties import assert_same, pattern

X = pattern(np.ones((2, 3)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: X * x,
        lambda x: X.T @ x,
        lambda x: np.float32(2) ** x,
        lambda x: np.sum(a=x, axis=1, keepdims=True, out=None),
        lambda x: np.sum(x, 0, None, None, True),
        lambda x: np.var(x, 1, None, None, 1),
        lambda x: np.reshape(x, (3, 2), order="F"),
        lambda x: np.copy(x, order="K"),
        lambda x: np.sort(x, kind="stable", order=None),
        lambda x: np.clip(x, min=1, max=None),
        lambda x: np.concatenate((x, X, [[1, 2, 3]])),
        lambda x: np.stack([x, X], dtype=np.float64),
        lambda x: np.einsum("ij,kj", x, x, optimize="greedy"),
        lambda x: np.quantile(x, [0.2, 0.9], axis=1, method="linear"),
        lambda x: np.add(x, 1, dtype=np.float64),
        lambda x: np.add.reduce(x),
        lambda x: np.multiply.reduce(x, axis=None, keepdims=True),
        lambda x: np.maximum.reduce(x, 1),
        lambda x: np.logaddexp.reduce(x, 1),
        lambda x: np.add.accumulate(x),
        lambda x: np.multiply.accumulate(x, 1),
        lambda x: np.subtract.outer(x, x[0]),
        lambda x: np.zeros_like(x) + x[np.where(x > 1)].sum(),
        lambda x: x[np.nonzero(x > 1)],
        lambda x: x[x > 1],
        lambda x: x[:, np.argsort(x[0])],
        lambda x: x[0][np.searchsorted([1, 2], x[1])],
        lambda x: sum(x) + divmod(x, 0.7)[1],
        special.erf,
        special.expit,
    ],
)
def test_numpy_code_differentiates_unchanged(call):
    x = tk.Tensor(X, requires_grad=True)
    result = call(x)
    assert_same([result], [call(X)])
    expected = tk.numerical_gradient(lambda x: (call(x) ** 2).sum(), X.copy(), 1e-6)
    assert_same(tk.gradients((result**2).sum(), x), [expected], 1e-7)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.unique, "np.unique"),
        (np.frexp, "np.frexp"),
        (special.spence, "scipy.special.spence"),
        (lambda x: np.linalg.pinv(x, hermitian=False, rtol=0.1), "np.linalg.pinv with rtol="),
        (lambda x: np.interp(x, [0, 1], [0, 2], period=3), "np.interp with period="),
        (lambda x: np.subtract.reduce(x), "np.subtract.reduce"),
        (lambda x: np.sum(x, where=X > 1), "np.sum with where="),
        (lambda x: np.quantile(x, 0.5, method="lower"), "np.quantile with method="),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "np.pad with reflect_type="),
    ],
)
def test_a_function_without_a_rule_is_named_or_runs_on_the_values(call, name):
    x = tk.Tensor(X, requires_grad=True)
    with pytest.raises(TypeError, match=f"{name} has no gradient rule"):
        call(x)
    np.testing.assert_equal(call(x.detach()), call(X))
    with tk.no_grad():
        np.testing.assert_equal(call(x), call(X))


@pytest.mark.parametrize("call", [np.asarray, np.array, X.T.dot, special.softmax, np.float64])
def test_conversion_does_not_cut_the_graph(call):
    with pytest.raises(TypeError, match="cut"):
        call(tk.Tensor(X, requires_grad=True))


def test_questions_with_discrete_answers_need_no_rule():
    x = tk.Tensor(X, requires_grad=True)
    assert np.allclose(x, X)
    assert np.array_equal(x, X)
    assert np.linalg.matrix_rank(x) == 2
    assert np.result_type(x, 1) == np.float64
    assert X[0, 0] in x


def test_questions_about_shape_do_not_read_traced_values():
    function = tk.jit(lambda x: x * np.size(x) + np.ndim(x) + np.shape(x)[1])
    assert_same([function(tk.Tensor(X))], [X * 6 + 5])


def test_a_shared_name_alone_does_not_route_a_function():
    x = tk.Tensor(X)
    impostor = np.frompyfunc(lambda value: -1, 1, 1)
    assert impostor(x).tolist() == [[-1] * 3] * 2
    assert np.require([1, 2], float, like=x).tolist() == [1, 2]


def test_detach_and_array_differ_in_the_graph():
    x = tk.Tensor(X, requires_grad=True)
    assert not tk.stop_gradient(x).requires_grad
    assert tk.gradients(tk.array([[x[0, 0], 1], [2, x[0, 0]]]).sum(), x)[0][0, 0] == 2
    assert tk.asarray(x) is x


def test_window_keys_pick_each_place_of_every_window():
    steps = {"size": (2, 2), "stride": (1, 1), "dilation": (1, 2)}
    places = [X[key] for key in tk.window_keys(X.shape, **steps)]
    assert_same([np.stack(places, -1).reshape(1, 1, 2, 2)], [tk.windows(X, **steps)])


@pytest.mark.parametrize("name", ["max", "min", "var", "std", "median", "sort"])
def test_dim_is_refused_where_pytorch_means_something_else(name):
    with pytest.raises(TypeError, match="Unlike PyTorch"):
        getattr(tk, name)(tk.ones(2, 2), dim=1)


def test_random_fills_keep_the_tensor():
    w = tk.zeros(500, np.float32, requires_grad=True)
    w.data.uniform_(2, 3)
    assert 2 <= w.min() < w.max() <= 3
    with tk.no_grad():
        assert w.normal_(std=0.1) is w
    assert w.dtype == np.float32
    assert 0.05 < w.std() < 0.2

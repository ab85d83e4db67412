import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ko as tk

X = np.array([0.5, -2.0, 3.0])
SLOPE = 1 / (1 + abs(X)) ** 2


@tk.custom_op
def softsign(x):
    """A soft step."""
    return x / (1 + np.abs(x))


@softsign.vjp
def _(grad, out, x):
    return grad / (1 + abs(x)) ** 2


@tk.custom_op
def numpy_only(x, scale):
    return scale * x / (1 + np.abs(x))


@numpy_only.vjp
def _(grad, out, x, scale):
    result = np.empty(x.shape)
    for place in np.ndindex(x.shape):
        result[place] = grad[place].item() * scale / (1 + abs(x[place].item())) ** 2
    return result, np.vdot(np.asarray(grad), np.asarray(out)) / scale


def with_rule(function, rule):
    op = tk.custom_op(function)
    op.vjp(rule)
    return op


def test_it_stands_in_for_the_function():
    assert (softsign.name, softsign.__doc__) == ("softsign", "A soft step.")
    assert type(softsign(X)) is np.ndarray
    assert pickle.loads(pickle.dumps(softsign)) is softsign


def test_a_rule_of_operators_has_every_order():
    assert_allclose(tk.jvp(softsign, (X,), (X,))[1], SLOPE * X)
    assert_allclose(tk.vmap(tk.grad(tk.grad(softsign)))(X), -2 * np.sign(X) / (1 + abs(X)) ** 3)


def test_several_inputs_keywords_and_inputs_without_a_gradient():
    def pick(x, y, index, *, power, weights):
        return weights * x[index] ** power * y

    def rule(grad, out, x, y, index, *, power, weights):
        by_x = np.zeros_like(x)
        np.add.at(by_x, index, grad * weights * power * x[index] ** (power - 1) * y)
        return by_x, (grad * out / y).sum(), None

    def f(x, y):
        return op(x, y, [2, 2], power=2, weights=np.array([1.0, 3.0])).sum()

    op = with_rule(pick, rule)
    for wrap in (lambda g: g, tk.jit):
        by_x, by_y = wrap(tk.grad(f, (0, 1)))(X, np.array(2.0))
        assert_allclose(by_x, [0, 0, 48])
        assert_allclose(by_y, 36)


@pytest.mark.parametrize(
    "slopes",
    [
        tk.grad(lambda x: numpy_only(x, 1.0).sum()),
        tk.jit(tk.grad(lambda x: numpy_only(x, 1.0).sum())),
        tk.vmap(tk.grad(lambda x: numpy_only(x, 1.0))),
        tk.jit(tk.vmap(tk.grad(lambda x: numpy_only(x, 1.0)))),
        tk.grad(lambda x: tk.vmap(numpy_only, (0, None))(x, 1.0).sum()),
        tk.grad(lambda x: tk.checkpoint(numpy_only, x, 1.0).sum()),
        lambda x: np.diag(tk.jacobian(numpy_only)(x, 1.0)),
        lambda x: tk.jvp(lambda x: numpy_only(x, 1.0), (x,), (np.ones(3),))[1],
    ],
)
def test_a_rule_that_only_takes_ndarrays_works_to_first_order(slopes):
    for x in (X, 2 * X):
        assert_allclose(slopes(x), 1 / (1 + abs(x)) ** 2)


def test_a_rule_that_only_takes_ndarrays_refuses_a_second_order():
    with pytest.raises(NotImplementedError, match="numpy_only cannot be differentiated twice"):
        tk.grad(tk.grad(numpy_only))(1.0, 2.0)


def test_kernels_and_rules_may_change_and_keep_their_arrays():
    kept = np.empty(3)

    def square(x):
        x *= x
        kept[:] = x
        return kept

    def rule(grad, out, x):
        grad *= 2 * out / x
        x *= 0
        return grad

    op, x = with_rule(square, rule), tk.Tensor(X, requires_grad=True)
    y = op(x) + x * x
    op(X + 1)
    for create_graph in (False, True):
        assert_allclose(tk.gradients(y.sum(), x, create_graph)[0].numpy(), 4 * X)
    assert_array_equal(x.numpy(), X)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad, out, a, b: grad, "rule of dot.*each of its 2 input.*returned 1"),
        (lambda grad, out, a, b: (a, b, a), "rule of dot.*returned 3"),
        (lambda grad, out, a, b: None, "rule of dot.*returned 0"),
        (lambda grad, out, a, b: (b, grad), r"rule of dot.*shape \(\) for input 1.*\(3,\)"),
        (lambda grad, out, a, b: (b[None], a), r"rule of dot.*\(1, 3\) for input 0"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit])
def test_a_wrong_count_or_shape_names_the_op(rule, message, wrap):
    with pytest.raises(ValueError, match=message):
        wrap(tk.grad(with_rule(np.dot, rule)))(X, X)


def test_other_misuse_names_the_op():
    x = tk.Tensor(X, requires_grad=True)
    with pytest.raises(NotImplementedError, match="sinc has no gradient rule"):
        tk.custom_op(np.sinc)(x).sum().backward()
    with pytest.raises(TypeError, match="modf must return one array"):
        tk.custom_op(np.modf)(x)
    with pytest.raises(TypeError, match="numpy_only gives no gradient to scale="):
        numpy_only(X, scale=x)
    with pytest.raises(TypeError, match="Input 1 of numpy_only"):
        numpy_only(x, "fast")
    assert not tk.custom_op(np.argsort)(x).requires_grad


def test_the_rule_sees_a_list_of_numbers_as_the_call_gave_it():
    scaled = tk.custom_op(lambda x, *, by: x * np.array(by))
    scaled.vjp(lambda grad, out, x, *, by: grad * np.array(by))
    x, factors = tk.ones(2, requires_grad=True), [1.0, 2.0]
    y = scaled(x, by=factors)
    factors[0] = 9.0
    y.sum().backward()
    assert x.grad.tolist() == [1, 2]

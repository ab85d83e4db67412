"""No conversion, write or foreign operand loses a gradient without a word."""

import cmath
import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ko as tk
from tests.runners import eager_and_compiled


def leaf(value=2.0):
    return tk.Tensor(value, requires_grad=True)


def reasons(error):
    return f"{error.value} {error.value.__cause__}"


CUTS = {
    "math": lambda w: w + math.exp(w),
    "cmath": cmath.exp,
    "float": lambda w: float(w * w),
    "fsum": lambda w: math.fsum([w, w]),
    "item": lambda w: np.zeros(2).__setitem__(0, w * w),
    "slice": lambda w: np.zeros(2).__setitem__(slice(None), w * w),
    "fill": lambda w: np.zeros(2).fill(w * w),
    "scalar type": np.float32,
    "fromiter": lambda w: np.fromiter([w, w], float),
    "array of a list": lambda w: np.array([w, w], float),
    "Tensor of a list": lambda w: tk.Tensor([w, w]),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_conversion_of_a_live_value_is_refused(cut):
    w = leaf()
    for _ in range(2):  # also in a second step of training
        with pytest.raises((TypeError, ValueError)) as error:
            cut(w)
        assert "would cut" in reasons(error)
        (w * w).backward()
    with tk.no_grad():
        cut(w)


def test_a_loss_can_be_logged():
    loss = leaf() ** 2
    assert (loss.item(), f"{loss:.1f}", "%.1f" % loss) == (4, "4.0", "4.0")  # noqa: UP031
    assert (int(loss), math.floor(loss), math.ceil(loss + 0.5), math.trunc(loss)) == (4, 4, 5, 4)
    (loss / 2).backward()
    assert (float(loss), math.sqrt(loss), float(loss * 3), np.array([loss])) == (4, 2, 12, [4])


def test_a_loss_can_be_logged_after_a_pass_that_keeps_the_graph():
    w = leaf()
    loss = w**2
    loss.backward(retain_graph=True)
    assert float(loss) == 4
    loss.add_(w)
    with pytest.raises(TypeError, match="would cut"):
        float(loss)


SCALAR_WRITES = {
    "clamp_": (lambda s: s.clamp_(0, 9), 1),
    "clamp_ at a bound": (lambda s: s.clamp_(0, 1), 0),
    "mul_": (lambda s: s.mul_(3), 3),
    "zero_": (lambda s: s.zero_(), 0),
    "copy_": (lambda s: s.copy_(s * s), 6),
    "masked_fill_": (lambda s: s.masked_fill_(s > 9, 0), 1),
    "ellipsis": (lambda s: s.__setitem__(..., s * 2), 2),
    "copyto": (lambda s: np.copyto(s, s * 2), 2),
    "out": (lambda s: np.multiply(s, 2, out=s), 2),
}


@eager_and_compiled
@pytest.mark.parametrize(("write", "slope"), SCALAR_WRITES.values(), ids=SCALAR_WRITES)
def test_backward_through_a_write_to_a_single_number(run, write, slope):
    def f(x):
        total = x.sum()
        write(total)
        return total * 1.0

    assert_allclose(run(tk.grad(f))(np.array([1.0, 2.0])).tolist(), [slope, slope])


@pytest.mark.parametrize(
    "make", [np.array, tk.Tensor, leaf, lambda x: np.array(x, np.float32)], ids=range(4)
)
@pytest.mark.parametrize("closure", [False, True])
def test_numerical_gradient_of_a_function_that_writes_to_its_input(make, closure):
    def f(given):
        y = x if closure else given
        with tk.no_grad():
            y -= y.max()
        return math.log(np.exp(y).sum()) - y[0]

    x = make([1.0, 2.0])
    assert_allclose(tk.numerical_gradient(f, x), [-0.7311, 0.7311], atol=1e-3)
    assert x.tolist() == [1, 2]


def test_gradcheck_of_a_function_that_writes_to_its_input():
    def f(x):
        x -= x.max()
        return np.log(np.exp(x).sum()) - x[0]

    x = np.array([1.0, 2.0])
    assert tk.gradcheck(f, x)
    assert x.tolist() == [1, 2]


def test_approx_compares_a_tensor():
    loss = leaf(1.5) * 2
    assert loss == pytest.approx(3)
    assert loss != pytest.approx(4)
    assert tk.Tensor([1.0, 2.0]) == pytest.approx([1, 2])
    assert (loss == object(), loss != None, loss == "3") == (False, True, False)  # noqa: E711


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul", "mod", "and_"])
def test_operators_defer_to_other_types(name):
    for extra in ({}, {"__array_ufunc__": None, "__array__": lambda self: np.ones(2)}):
        other = type("Other", (), {f"__r{name.strip('_')}__": lambda *_: "theirs", **extra})()
        assert getattr(operator, name)(leaf([1.0, 2.0]), other) == "theirs"


def test_a_product_with_a_sparse_matrix():
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.csr_array([[1.0, 0.0], [2.0, 3.0]])
    assert_allclose(tk.ones((1, 2)) @ matrix, [[3, 3]])
    with pytest.raises(TypeError, match="would cut"):
        leaf([[1.0, 1.0]]) @ matrix

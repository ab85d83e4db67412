import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis.errors import FailedHealthCheck, Unsatisfiable

import tinygrad_ko as tk
from benchmarks.gradcheck_layers import BatchNorm, Sigmoid, with_bug
from tinygrad_ko.testing import assert_gradients
from tinygrad_ko.testing import strategies as tks


@given(tks.tensors())
def test_a_right_function_passes_wherever_hypothesis_looks(x):
    assert_gradients(lambda x: tk.softmax(abs(x) * tk.sin(x), axis=None), x)


@given(tks.broadcastable_tensors(tks.POSITIVE, tks.REALS))
def test_to_second_order_with_broadcasting(operands):
    assert_gradients(tk.power, *operands, order=2, forward=True)


def test_a_failure_is_the_report_and_shrinks():
    @tk.custom_op
    def leaky(x):
        return np.where(x > 0, x, 0.1 * x)

    leaky.vjp(lambda grad, out, x: grad * (x > 0))
    x = find(tks.tensors(domain=tks.NONZERO), lambda x: not tk.gradcheck(leaky, x))
    assert x.shape == () and x.item() < 0
    with pytest.raises(AssertionError, match="the gradient of leaky is wrong"):
        assert_gradients(leaky, x)


def test_an_inconclusive_check_is_no_pass():
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_gradients(tk.log, -1.0)


@given(tks.arrays(tks.shapes(2, 2), tks.Domain(-50, 50)))
def test_right_handwritten_layers_pass_on_degenerate_draws(x):
    assert_gradients(Sigmoid(), x)
    assert_gradients(BatchNorm(np.ones(x.shape[1]), np.zeros(x.shape[1])), x)


def test_hypothesis_finds_a_wrong_handwritten_layer():
    @settings(phases=[Phase.generate])
    @given(tks.arrays())
    def test(x):
        assert_gradients(with_bug(Sigmoid, "(1 - self.out)", "(1 + self.out)")(), x)

    with pytest.raises(AssertionError, match="the gradient of x is wrong"):
        test()


def test_an_undecided_draw_is_discarded_but_a_test_that_never_decides_fails():
    def test(x):
        assert_gradients(tk.log, x)

    given(tks.arrays(()))(test)()
    with pytest.raises((Unsatisfiable, FailedHealthCheck)):
        given(tks.arrays((), tks.Domain(-2, -1)))(test)()

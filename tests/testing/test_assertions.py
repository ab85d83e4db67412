import numpy as np
import pytest
from hypothesis import find, given

import tinygrad_ko as tk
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

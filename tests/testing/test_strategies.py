import numpy as np
import pytest
from hypothesis import find, given
from hypothesis import strategies as st

from tinygrad_ko.testing import strategies as tks


@given(tks.tensors(domain=tks.Domain(-1, 2, avoid=(0, 1), margin=0.25), dtype=np.float32))
def test_tensors_keep_to_their_domain(x):
    values = x.numpy()
    assert x.requires_grad and x.dtype == np.float32
    assert ((values >= -1) & (values <= 2) & (abs(values) >= 0.25)).all()
    assert (abs(values - 1) >= 0.25).all()


@given(tks.arrays((3, 4), gap=0.01))
def test_a_gap_keeps_elements_apart(x):
    assert np.diff(np.sort(x, axis=None)).min() > 0.0099


@given(tks.broadcastable_tensors(tks.REALS, tks.POSITIVE, tks.NONZERO))
def test_broadcastable_tensors_broadcast(operands):
    x, y, z = (operand.numpy() for operand in operands)
    assert np.isfinite(x * np.log(y) / z).all()


@given(tks.arrays(), st.data())
def test_axes_are_valid(x, data):
    assert x.sum(axis=data.draw(tks.axes(x.ndim))).ndim <= x.ndim


def test_examples_shrink():
    assert find(tks.tensors(), lambda x: (x.numpy() >= 1).any()).tolist() == 1.0


def test_an_empty_domain_is_refused():
    with pytest.raises(ValueError, match="numbers between"):
        tks.Domain(0, 0.01, avoid=(0,))


@given(tks.tensors((28, 28), tks.NONZERO), tks.arrays((16, 16), gap=0.01))
def test_large_arrays_trip_no_health_check(x, apart):
    assert x.shape == (28, 28) and (abs(x.numpy()) >= 0.1).all() and (abs(x.numpy()) <= 3).all()
    assert np.diff(np.sort(apart, axis=None)).min() > 0.0099


@given(tks.arrays(4, tks.Domain(-1, 1, avoid=(0,), margin=0.01), gap=0.33))
def test_the_gap_holds_across_an_avoided_point(x):
    assert np.diff(np.sort(x)).min() > 0.33 - 1e-12

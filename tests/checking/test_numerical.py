import numpy as np
import pytest

import tinygrad_ko as tk


def sum_of_squares(x):
    return (x**2).sum()


@pytest.mark.parametrize("dtype", [np.int64, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("make", [np.array, tk.Tensor])
def test_any_dtype_gives_the_textbook_answer(make, dtype):
    x = make([3, 4], dtype=dtype)
    np.testing.assert_allclose(tk.numerical_gradient(sum_of_squares, x), [6, 8], rtol=0, atol=1e-6)
    assert x.dtype == dtype and x.tolist() == [3, 4]


@pytest.mark.parametrize("x", [3, [3, 4], np.ones((2, 0)), np.arange(24.0).reshape(2, 3, 4).T])
def test_any_rank(x):
    gradient = tk.numerical_gradient(sum_of_squares, x)
    assert gradient.shape == np.shape(x)
    np.testing.assert_allclose(gradient, 2 * np.array(x), atol=1e-6)


@pytest.mark.parametrize(
    "x", [np.array([3.0, 4]), tk.Tensor([3, 4]), tk.Tensor([3, 4], True, np.float32)]
)
def test_f_may_ignore_its_argument(x):
    gradient = tk.numerical_gradient(lambda _: sum_of_squares(x), x)
    np.testing.assert_allclose(gradient, [6, 8], atol=1e-6)


def test_a_float32_array_is_perturbed_in_place_even_where_h_is_below_its_spacing():
    x = np.array([3, 1e6], np.float32)
    gradient = tk.numerical_gradient(lambda _: x.astype(float) @ [2, 5], x)
    np.testing.assert_allclose(gradient, [2, 5])


def test_a_view_perturbs_its_base():
    weight = tk.Tensor([[1, 2], [3, 4]], True, np.float32)
    gradient = tk.numerical_gradient(lambda _: sum_of_squares(weight), weight.data[1])
    np.testing.assert_allclose(gradient, [6, 8], atol=1e-6)
    assert weight.dtype == np.float32 and weight.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("x", [np.array([3, 4]), tk.Tensor([3.0, 4]).numpy()])
def test_an_ignored_argument_that_cannot_be_perturbed_is_an_error(x):
    with pytest.raises(ValueError, match="ignores its argument"):
        tk.numerical_gradient(lambda _: sum_of_squares(x), x)
    assert not tk.numerical_gradient(lambda x: np.sign(x).sum(), x).any()


@pytest.mark.parametrize("make", [np.array, tk.Tensor])
def test_x_is_restored_when_f_raises(make):
    x = make([0.1, 0.7])
    with pytest.raises(ZeroDivisionError):
        tk.numerical_gradient(lambda _: 1 / 0, x)
    assert x.tolist() == [0.1, 0.7]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        tk.numerical_gradient(lambda x: x, [1.0, 2.0])
    with pytest.raises(ValueError, match="positive"):
        tk.numerical_gradient(sum_of_squares, [1.0], h=0)


@pytest.mark.parametrize("make", [np.array, tk.Tensor])
def test_gradient_descent_reaches_the_textbook_point(make):
    start = make([-3.0, 4.0])
    end = tk.gradient_descent(sum_of_squares, start, lr=0.1, step_num=100)
    np.testing.assert_allclose(end.tolist(), [-6.11110793e-10, 8.14814391e-10], rtol=1e-6)
    assert type(end) is type(start) and start.tolist() == [-3, 4]


def test_gradient_descent_can_return_its_path():
    end, path = tk.gradient_descent(sum_of_squares, [-3, 4], 0.1, 5, return_path=True)
    np.testing.assert_allclose(path, np.outer(0.8 ** np.arange(6), [-3, 4]))
    assert np.array_equal(path[-1], end)

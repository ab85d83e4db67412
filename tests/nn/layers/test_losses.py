import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F

pytestmark = pytest.mark.filterwarnings("error")
Y = np.array([0.1, 0.05, 0.6, 0, 0.05, 0.1, 0, 0.1, 0, 0])


def value_and_gradient(loss, x, target, **options):
    x = tk.Tensor(x, requires_grad=True)
    value = loss(x, target, **options)
    value.backward()
    return value.item(), x.grad.tolist()


@pytest.mark.parametrize("target", [np.eye(10)[2], np.eye(10, dtype=int)[2], 2, [2], np.uint8(2)])
def test_the_books_cross_entropy_error(target):
    assert F.cross_entropy_error(Y, target) == pytest.approx(0.510825, abs=1e-6)


def test_the_books_losses_of_a_batch():
    batch, labels = np.stack([Y, Y]), np.array([2, 3])
    expected = -(np.log(0.6 + 1e-7) + np.log(1e-7)) / 2
    assert F.cross_entropy_error(batch, labels) == pytest.approx(expected)
    assert F.cross_entropy_error(batch, np.eye(10)[labels]) == pytest.approx(expected)
    assert F.sum_squares_error(Y.tolist(), np.eye(10)[2]) == pytest.approx(0.0975)


@pytest.mark.parametrize(
    ("loss", "target"),
    [(F.cross_entropy_error, 2), (F.cross_entropy_error, Y), (F.sum_squares_error, Y[::-1])],
)
def test_gradients_of_the_books_losses(loss, target):
    y = Y + 0.1
    expected = tk.numerical_gradient(lambda y: loss(y, target), y, 1e-6)
    np.testing.assert_allclose(value_and_gradient(loss, y, target)[1], expected, atol=1e-7)


@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss, F.l1_loss, F.huber_loss, F.kl_div, F.sum_squares_error,
        F.binary_cross_entropy, F.binary_cross_entropy_with_logits,
    ],
)  # fmt: skip
def test_shapes_that_would_broadcast_are_refused(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        loss(np.zeros((3, 1)), np.zeros(3))


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss, F.cross_entropy_error])
@pytest.mark.parametrize("label", [-1, 3, 2**32 + 1])
@pytest.mark.parametrize("kind", [np.array, tk.Tensor])
def test_a_label_out_of_range_is_named(loss, label, kind):
    with pytest.raises(IndexError, match=f"Label {label} .* 3 classes"):
        loss(tk.Tensor(np.ones((2, 3)), requires_grad=True), kind([0, label]))


def test_a_label_out_of_range_is_named_under_jit():
    loss = tk.jit(F.cross_entropy)
    for _ in range(3):
        loss(np.ones((2, 3)), np.array([0, 1]))
    with pytest.raises(IndexError, match="Label 7"):
        loss(np.ones((2, 3)), np.array([0, 7]))


def test_malformed_targets():
    with pytest.raises(ValueError, match=r"labels of shape \(4,\).*not \(4, 1\)"):
        F.cross_entropy(np.zeros((4, 3)), np.zeros((4, 1), int))
    with pytest.raises(TypeError, match="labels are integers"):
        F.cross_entropy(np.zeros((4, 3)), np.zeros(4))
    with pytest.raises(ValueError, match="between 0 and 1, but one is -1"):
        F.binary_cross_entropy_with_logits(np.zeros(2), np.array([1, -1]))
    with pytest.raises(ValueError, match="probabilities, but got 1.5"):
        F.binary_cross_entropy(np.array([1.5]), np.ones(1))
    with pytest.raises(ValueError, match="reduction"):
        F.mse_loss(Y, Y, reduction="average")


def test_an_activation_applied_twice_is_refused():
    x = np.ones((2, 3), np.float32)
    probabilities = nn.Sequential(nn.Linear(3, 4), nn.Softmax())(x)
    for scores in (probabilities, probabilities.reshape(2, 4), probabilities[:2]):
        with pytest.raises(ValueError, match="Pass the logits"):
            nn.CrossEntropyLoss()(scores, np.array([0, 1]))
    with pytest.raises(ValueError, match="Pass the logits"):
        F.binary_cross_entropy_with_logits(tk.sigmoid(nn.Linear(3, 3)(x)), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 1000])
def test_a_softmax_is_refused_without_a_graph_too(dtype, classes):
    x, labels = np.random.default_rng(0).normal(size=(50, 3)).astype(dtype), np.zeros(50, int)
    model = nn.Sequential(nn.Linear(3, classes, dtype=dtype), nn.Softmax())
    with pytest.raises(ValueError, match="Pass the logits"):
        nn.evaluate(model, (x, labels))
    with pytest.raises(ValueError, match="Pass the logits"):
        F.cross_entropy(tk.softmax(x), labels)


@pytest.mark.parametrize("logits", [np.eye(2), np.full((2, 10), 0.1), [[0.3, 0.7], [0.25, 0.75]]])
def test_round_logits_may_sum_to_one(logits):
    for x in (np.float32(logits), np.float64(logits)):
        assert F.cross_entropy(x, [0, 0]) == pytest.approx(-tk.log_softmax(x)[:, 0].mean())


@pytest.mark.parametrize("options", [{}, {"pos_weight": 1.0}])
def test_extreme_binary_logits(options):
    loss = F.binary_cross_entropy_with_logits
    assert value_and_gradient(loss, [-60.0], [1], **options) == (60, [-1])
    assert value_and_gradient(loss, [-np.inf], [0], **options) == (0, [0])
    assert value_and_gradient(loss, [np.inf], [1], **options) == (0, [0])
    assert value_and_gradient(loss, [0.0], [1], **options) == (np.log(2), [-0.5])


def test_certain_probabilities():
    assert F.binary_cross_entropy([0.0, 1.0], [1, 1], reduction="none").tolist() == [100, 0]
    assert F.kl_div([0, -np.inf], [1.0, 0.0], reduction="sum") == 0


@pytest.mark.parametrize("target", [[0], [[1, 0, 0]], [[True, False, False]]])
def test_extreme_logits(target):
    assert value_and_gradient(F.cross_entropy, [[1000, 0, -np.inf]], target) == (0, [[0, 0, 0]])
    assert value_and_gradient(F.cross_entropy, [[0, 1000, -np.inf]], target) == (1000, [[-1, 1, 0]])


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("options", [{}, {"weight": [1, 2]}])
def test_ignored_rows_cost_nothing_even_if_nan(loss, options):
    value, grad = value_and_gradient(loss, [[np.nan, 0], [1, 2]], [-100, -100], **options)
    assert (value, grad) == (0, [[0, 0], [0, 0]])


def test_ignoring_a_label_of_a_narrow_type():
    labels = np.array([1, 255], np.uint8)
    assert F.cross_entropy(np.zeros((2, 2)), labels, ignore_index=255) == pytest.approx(np.log(2))


def test_float64_targets_do_not_widen_the_loss():
    x = np.ones((2, 3), np.float32)
    assert F.mse_loss(x, np.eye(3)[:2]).dtype == F.cross_entropy(x, np.eye(3)[:2]).dtype == x.dtype


def test_one_hot():
    assert F.one_hot([2, 0]).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert F.one_hot(tk.Tensor(1), 4).tolist() == [0, 1, 0, 0]


def test_the_gradient_of_cross_entropy_for_its_own_argument():
    grad = tk.grad(lambda logits: F.cross_entropy(logits, [0, 1]))(np.zeros((2, 2)))
    assert grad.tolist() == [[-0.25, 0.25], [0.25, -0.25]]

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import TwoLayerNet
from nn.data import load_mnist, load_mnist_sample


def the_books_loop(data, iters_num):
    (x_train, t_train), (x_test, t_test) = data
    np.random.seed(0)
    network = TwoLayerNet(input_size=784, hidden_size=50, output_size=10)
    train_loss_list = []
    for _ in range(iters_num):
        batch_mask = np.random.choice(x_train.shape[0], 100)
        x_batch, t_batch = x_train[batch_mask], t_train[batch_mask]
        grad = network.gradient(x_batch, t_batch)
        for key in ("W1", "b1", "W2", "b2"):
            network.params[key] -= 0.1 * grad[key]
        train_loss_list.append(network.loss(x_batch, t_batch))
    return train_loss_list, network.accuracy(x_test, t_test)


def test_the_books_loop_learns_the_sample():
    losses, accuracy = the_books_loop(load_mnist_sample(one_hot_label=True), 700)
    assert losses[0] == pytest.approx(np.log(10), abs=0.05)
    assert accuracy > 0.7


@pytest.mark.slow
def test_the_books_loop_reaches_the_books_accuracy(real_data):
    data = load_mnist(normalize=True, one_hot_label=True, root=real_data / "mnist")
    assert 0.943 < the_books_loop(data, 10_000)[1] < 0.95


def assert_gradients_agree(network, x, t):
    by_engine, by_differences = network.gradient(x, t), network.numerical_gradient(x, t)
    assert list(by_engine) == list(network.params) == ["W1", "b1", "W2", "b2"]
    for key, grad in by_engine.items():
        assert type(grad) is np.ndarray and grad.flags.writeable
        np.testing.assert_allclose(grad, by_differences[key], rtol=0, atol=1e-7, strict=True)


@pytest.mark.parametrize("t", [np.array([2, 0, 1]), np.eye(3)[[2, 0, 1]]])
def test_gradient_agrees_with_central_differences(t):
    np.random.seed(1)
    network = TwoLayerNet(6, 4, 3, 1.0)
    for _ in range(4):  # first eager, and in the end compiled
        assert_gradients_agree(network, np.random.rand(3, 6).astype("f4"), t)


@pytest.mark.slow
def test_gradient_agrees_at_the_books_size():
    (x, t), _ = load_mnist_sample(one_hot_label=True)
    np.random.seed(1)
    assert_gradients_agree(TwoLayerNet(784, 50, 10), x[:3], t[:3])


def test_a_single_row_is_a_batch_of_one():
    network, x = TwoLayerNet(6, 4, 3, 1.0), np.linspace(0, 1, 6)
    best = int(network.predict(x).argmax())
    assert network.predict(x).sum() == pytest.approx(1)
    assert network.accuracy(x, best) == network.accuracy(x, np.eye(3)[best]) == 1
    assert network.loss(x, best) == pytest.approx(network.loss(x[None], [best]))


def test_it_is_drawn_summarised_diagnosed_and_saved_like_a_module(tmp_path):
    np.random.seed(0)
    network, x = TwoLayerNet(6, 4, 3, 1.0), np.random.rand(20, 6)
    network.params["b2"] += [1, 2, 3]
    np.testing.assert_allclose(network(x).numpy(), network.predict(x))
    assert "affine2" in tk.draw(network, x).source
    assert nn.summary(network, x).parameters == 43
    found = nn.diagnose(network, x, np.arange(20) % 3)
    assert [(layer.units, layer.activation) for layer in found.layers] == [
        (4, "sigmoid"),
        (3, None),
    ]
    nn.save(tmp_path / "net", network)
    nn.load(tmp_path / "net", other := TwoLayerNet(6, 4, 3))
    np.testing.assert_array_equal(other.predict(x), network.predict(x), strict=True)
    with pytest.raises(ValueError, match=r"W1 has shape \(6, 4\)"):
        nn.load(tmp_path / "net", TwoLayerNet(6, 5, 3))

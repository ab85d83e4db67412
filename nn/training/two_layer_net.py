"""The network of chapter 4 of *Deep Learning from Scratch*, with gradients from the engine."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

import tinygrad_ko as tk
from nn.functional import cross_entropy_error
from nn.layers import Sequential, Sigmoid, Softmax
from nn.module import Module, Parameter
from nn.training.measures import accuracy
from tinygrad_ko import Array, Value

#: About as many eager calls, with batches of one shape, as take the time of a compilation.
_CALLS_BEFORE_COMPILING = 200


class Affine(Module):
    """The book's layer: `x @ W + b`."""

    def __init__(self, W: Array, b: Array) -> None:
        self.W, self.b = Parameter(W), Parameter(b)

    def forward(self, x: Value) -> Value:
        return tk.matmul(x, self.W) + self.b


class TwoLayerNet:
    """Affine, sigmoid, affine, softmax. `x` is (N, input_size); `t` is labels or one-hot rows.

    `params` holds plain ndarrays, to be updated by hand. As in the book, `np.random.seed` decides
    the first weights. `tk.draw`, `nn.summary`, `nn.diagnose`, `nn.save` and `nn.load` take it as
    they take a Module.

    >>> network = nn.TwoLayerNet(input_size=4, hidden_size=5, output_size=3)
    >>> grads = network.gradient(np.ones((2, 4)), np.array([0, 2]))
    >>> {key: grad.shape for key, grad in grads.items()}
    {'W1': (4, 5), 'b1': (5,), 'W2': (5, 3), 'b2': (3,)}
    """

    def __init__(
        self, input_size: int, hidden_size: int, output_size: int, weight_init_std: float = 0.01
    ) -> None:
        self.params: dict[str, Array] = {
            "W1": weight_init_std * np.random.randn(input_size, hidden_size),
            "b1": np.zeros(hidden_size),
            "W2": weight_init_std * np.random.randn(hidden_size, output_size),
            "b2": np.zeros(output_size),
        }
        self._calls: Counter[tk.Shape] = Counter()

    def as_module(self) -> Sequential:
        """A Module with a copy of the present `params`."""
        W1, b1, W2, b2 = (self.params[key] for key in ("W1", "b1", "W2", "b2"))
        module = Sequential()
        module.add_module("affine1", Affine(W1, b1))
        module.add_module("sigmoid", Sigmoid())
        module.add_module("affine2", Affine(W2, b2))
        module.add_module("softmax", Softmax(-1))
        return module

    def __call__(self, x: Value) -> Value:
        """`predict`, through layers that a diagram can show."""
        return self.as_module()(x)

    def predict(self, x: Value) -> Value:
        """The probability of each class: (N, output_size)."""
        return _probabilities(self.params, x)

    def loss(self, x: Value, t: Value) -> Value:
        """The cross-entropy error of the predictions."""
        return self._run(_loss, x, t)

    def accuracy(self, x: Value, t: Value) -> float:
        """The share of rows whose most probable class is the right one."""
        y, t = self.predict(x), tk.as_array(t)
        return float(accuracy(y, t) if y.ndim > 1 else accuracy(y[None], t.squeeze()[None]))

    def gradient(self, x: Value, t: Value) -> dict[str, Array]:
        """The gradient of `loss` for each of `params`, by backpropagation."""
        return {key: np.array(grad) for key, grad in self._run(_gradient, x, t).items()}

    def numerical_gradient(self, x: Value, t: Value) -> dict[str, Array]:
        """The same by central differences: two evaluations of `loss` for every weight."""
        return {
            key: tk.numerical_gradient(lambda _: self.loss(x, t), value)
            for key, value in self.params.items()
        }

    def _run(self, function: Callable[..., Value], x: Value, t: Value) -> Value:
        x, t = tk.as_array(x), tk.as_array(t)
        self._calls[x.shape] += 1
        worth_compiling = self._calls[x.shape] > _CALLS_BEFORE_COMPILING
        return (_compiled(function) if worth_compiling else function)(self.params, x, t)


def _probabilities(params: Mapping[str, Value], x: Value) -> Value:
    hidden = tk.sigmoid(tk.matmul(x, params["W1"]) + params["b1"])
    return tk.softmax(hidden @ params["W2"] + params["b2"], axis=-1)


def _loss(params: Mapping[str, Value], x: Value, t: Value) -> Value:
    return cross_entropy_error(_probabilities(params, x), t)


def _gradient(params: Mapping[str, Value], x: Value, t: Value) -> Value:
    return tk.grad(_loss)(params, x, t)


@functools.cache
def _compiled(function: Callable[..., Value]) -> Callable[..., Value]:
    return tk.jit(function)

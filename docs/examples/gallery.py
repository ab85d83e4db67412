"""Draws the pictures of docs/diagrams.md: `python docs/examples/gallery.py docs/images`."""

import sys
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from nn.functional import cross_entropy


def batch(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def labels(count, classes):
    return np.random.default_rng(1).integers(classes, size=count)


def scalars():
    x, y, z = (tk.Tensor(value, requires_grad=True) for value in (-2.0, 5.0, -4.0))
    q = x + y
    f = q * z
    f.backward()
    return tk.draw(f)


def two_layer():
    W1 = tk.Tensor(0.01 * batch(784, 50), requires_grad=True)
    b1 = tk.Tensor(np.zeros(50, np.float32), requires_grad=True)
    W2 = tk.Tensor(0.01 * batch(50, 10), requires_grad=True)
    b2 = tk.Tensor(np.zeros(10, np.float32), requires_grad=True)
    x, t = batch(100, 784), labels(100, 10)
    loss = cross_entropy(tk.sigmoid(x @ W1 + b1) @ W2 + b2, t)
    return tk.draw(loss)


def vanishing():
    layers = []
    for _ in range(10):
        layers += [nn.Linear(500, 500, bias=False, weight_init=nn.init.normal(0.01)), nn.Tanh()]
    return tk.draw(nn.Sequential(*layers), batch(1000, 500), overlay="gradients")


def rnn():
    Wx = tk.Tensor(0.3 * batch(8, 32), requires_grad=True)
    Wh = tk.Tensor(0.15 * batch(32, 32), requires_grad=True)

    def loss(xs, h0):
        h = h0
        for x in xs:
            h = tk.tanh(x @ Wx + h @ Wh)
        return (h**2).mean()

    return tk.draw(loss, batch(50, 16, 8), np.zeros((16, 32), np.float32))


class Block(nn.Module):
    def __init__(self, width, heads):
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        h = self.norm1(x)
        x = x + self.attention(h, h, h, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


def transformer():
    return tk.draw(Block(64, 4), batch(16, 32, 64))


def failed_check():
    @tk.custom_op
    def softsign(x):
        return x / (1 + np.abs(x))

    @softsign.vjp
    def _(grad, out, x):
        return grad / (1 + abs(x))  # the square is missing

    def loss(x, w):
        return (softsign(x @ w) ** 2).sum()

    return tk.draw(tk.gradcheck(loss, batch(4, 3).astype(float), batch(3, 5).astype(float)))


def backward():
    x, w = tk.Tensor(2.0, requires_grad=True), tk.Tensor(3.0, requires_grad=True)
    y = tk.log(x * w + 1)
    return tk.draw(y, overlay="backward")


def fusion():
    def gelu_layer(x, w, b):
        h = x @ w + b
        return 0.5 * h * (1 + tk.erf(h / 2**0.5))

    def energy(x, w, b):
        y = gelu_layer(x, w, b)
        return tk.sqrt(((y - y.mean(0)) ** 2).sum())

    return tk.draw(energy, batch(64, 128), batch(128, 256), batch(256), overlay="fusion")


PICTURES = [scalars, two_layer, vanishing, rnn, transformer, failed_check, backward, fusion]

if __name__ == "__main__":
    for picture in PICTURES:
        tk.manual_seed(0)
        picture().write(Path(sys.argv[1], f"{picture.__name__}.svg"))

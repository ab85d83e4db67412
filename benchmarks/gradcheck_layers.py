"""Hand-written layers in the styles of the textbooks, and the bugs that students put into them.

The layers here are right. A bug is a piece of a layer's source, what replaces it, and the names of
the gradients that this makes wrong.
"""

import functools
import inspect

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


class Affine:
    def __init__(self, W, b):
        self.W, self.b, self.dW, self.db = W, b, None, None

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def backward(self, dout):
        self.dW = self.x.T @ dout
        self.db = dout.sum(axis=0)
        return dout @ self.W.T


class Sigmoid:
    def forward(self, x):
        self.out = sigmoid(x)
        return self.out

    def backward(self, dout):
        return dout * self.out * (1 - self.out)


class Relu:
    def forward(self, x):
        self.mask = x <= 0
        x[self.mask] = 0
        return x

    def backward(self, dout):
        dout[self.mask] = 0
        return dout


class SoftmaxWithLoss:
    def forward(self, x, t):
        self.y, self.t = softmax(x), t
        return -np.sum(t * np.log(self.y + 1e-7)) / len(x)

    def backward(self, dout=1):
        return (self.y - self.t) / len(self.t)


class BatchNorm:
    def __init__(self, gamma, beta):
        self.gamma, self.beta, self.running_mean = gamma, beta, np.zeros_like(beta)

    def forward(self, x):
        self.std = np.sqrt(x.var(axis=0) + 1e-6)
        self.xn = (x - x.mean(axis=0)) / self.std
        self.running_mean += 0.1 * (x.mean(axis=0) - self.running_mean)
        return self.gamma * self.xn + self.beta

    def backward(self, dout):
        self.dgamma, self.dbeta = (dout * self.xn).sum(axis=0), dout.sum(axis=0)
        dxn = dout * self.gamma
        return (dxn - dxn.mean(axis=0) - self.xn * (dxn * self.xn).mean(axis=0)) / self.std


class AffineBatchNorm:
    """The gradient of the affine layer's bias is truly zero."""

    def __init__(self, W, b, gamma, beta):
        self.affine, self.norm = Affine(W, b), BatchNorm(gamma, beta)

    def forward(self, x):
        return self.norm.forward(self.affine.forward(x))

    def backward(self, dout):
        return self.affine.backward(self.norm.backward(dout))


class Dropout:
    def forward(self, x):
        self.mask = np.random.rand(*x.shape) > 0.4
        return x * self.mask / 0.6

    def backward(self, dout):
        return dout * self.mask / 0.6


def im2col(x, size, stride):
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(2, 3))
    return windows[:, :, ::stride, ::stride].transpose(0, 2, 3, 1, 4, 5)


def col2im(columns, shape, stride):
    image, (_, rows, cols, _, size, _) = np.zeros(shape), columns.shape
    for i, j in np.ndindex(size, size):
        place = image[:, :, i : i + stride * rows : stride, j : j + stride * cols : stride]
        place += columns[..., i, j].transpose(0, 3, 1, 2)
    return image


class Convolution:
    def __init__(self, W, b):
        self.params, self.grads = {"W": W, "b": b}, {}

    def forward(self, x):
        W, padded = self.params["W"], np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        self.col, self.shape = im2col(padded, W.shape[-1], 2), padded.shape
        return (np.tensordot(self.col, W.transpose(1, 2, 3, 0), 3) + self.params["b"]).transpose(
            0, 3, 1, 2
        )

    def backward(self, dout):
        self.grads["b"] = dout.sum(axis=(0, 2, 3))
        self.grads["W"] = np.tensordot(dout.transpose(1, 0, 2, 3), self.col, 3)
        dcol = np.tensordot(dout.transpose(0, 2, 3, 1), self.params["W"], 1)
        return col2im(dcol, self.shape, 2)[:, :, 1:-1, 1:-1]


class Pooling:
    def forward(self, x):
        self.col, self.shape = im2col(x, 2, 2), x.shape
        flat = self.col.reshape(-1, 4)
        self.argmax = flat.argmax(axis=1)
        return flat.max(axis=1).reshape(self.col.shape[:4]).transpose(0, 3, 1, 2)

    def backward(self, dout):
        dflat = np.zeros((dout.size, 4))
        dflat[np.arange(dout.size), self.argmax] = dout.transpose(0, 2, 3, 1).ravel()
        return col2im(dflat.reshape(self.col.shape), self.shape, 2)


class Embedding:
    def __init__(self, W):
        self.params, self.grads = [W], [np.zeros_like(W)]

    def forward(self, idx):
        self.idx = idx
        return self.params[0][idx]

    def backward(self, dout):
        np.add.at(self.grads[0], self.idx, dout)


class TimeRNN:
    """Keeps float32 buffers, carries its state from call to call, and accumulates gradients."""

    def __init__(self, Wx, Wh, b):
        self.params, self.h, self.dh = [Wx, Wh, b], None, None
        self.grads = [np.zeros_like(p) for p in self.params]

    def forward(self, xs):
        (Wx, Wh, b), (N, T, _) = self.params, xs.shape
        self.xs, self.hs = xs, np.zeros((N, T + 1, len(b)), "f")
        if self.h is not None:
            self.hs[:, 0] = self.h
        for t in range(T):
            self.hs[:, t + 1] = np.tanh(xs[:, t] @ Wx + self.hs[:, t] @ Wh + b)
        self.h = self.hs[:, -1]
        return self.hs[:, 1:]

    def backward(self, dhs):
        (Wx, Wh, _), dxs, dh = self.params, np.empty(self.xs.shape, "f"), 0
        for t in reversed(range(dhs.shape[1])):
            da = (dhs[:, t] + dh) * (1 - self.hs[:, t + 1] ** 2)
            self.grads[0] += self.xs[:, t].T @ da
            self.grads[1] += self.hs[:, t].T @ da
            self.grads[2] += da.sum(axis=0)
            dxs[:, t], dh = da @ Wx.T, da @ Wh.T
        self.dh = dh
        return dxs


class TimeLSTM:
    """Has two outputs, and float32 buffers."""

    def __init__(self, Wx, Wh, b):
        self.Wx, self.Wh, self.b = Wx, Wh, b
        self.dWx, self.dWh, self.db = map(np.zeros_like, (Wx, Wh, b))

    def forward(self, xs, h, c):
        self.steps, hs = [], np.empty((*xs.shape[:2], h.shape[1]), "f")
        for t in range(xs.shape[1]):
            f, g, i, o = np.split(xs[:, t] @ self.Wx + h @ self.Wh + self.b, 4, axis=1)
            f, g, i, o = sigmoid(f), np.tanh(g), sigmoid(i), sigmoid(o)
            before, c = c, f * c + g * i
            self.steps.append((xs[:, t], h, before, f, g, i, o, np.tanh(c)))
            hs[:, t] = o * np.tanh(c)
            h = hs[:, t]
        return hs, c

    def backward(self, dhs, dc):
        dxs, dh = np.empty((*dhs.shape[:2], len(self.Wx)), "f"), 0
        for t in reversed(range(dhs.shape[1])):
            x, h, before, f, g, i, o, squashed = self.steps.pop()
            dh = dh + dhs[:, t]
            dc = dc + dh * o * (1 - squashed**2)
            df, dg = dc * before * f * (1 - f), dc * i * (1 - g**2)
            da = np.hstack([df, dg, dc * g * i * (1 - i), dh * squashed * o * (1 - o)])
            self.dWx += x.T @ da
            self.dWh += h.T @ da
            self.db += da.sum(axis=0)
            dxs[:, t], dh, dc = da @ self.Wx.T, da @ self.Wh.T, dc * f
        return dxs, dh, dc


class TimeAttention:
    def forward(self, keys, queries):
        self.keys, self.queries = keys, queries
        self.weights = softmax(queries @ keys.swapaxes(1, 2)).astype("f")
        return self.weights @ keys

    def backward(self, dout):
        a, da = self.weights, dout @ self.keys.swapaxes(1, 2)
        ds = a * (da - (a * da).sum(axis=-1, keepdims=True))
        return a.swapaxes(1, 2) @ dout + ds.swapaxes(1, 2) @ self.queries, ds @ self.keys


def normal(*shapes, scale=1.0, dtype=float):
    return lambda rng: [(scale * rng.normal(size=shape)).astype(dtype) for shape in shapes]


def logits_and_targets(rng):
    return [3 * rng.normal(size=(4, 10)), np.eye(10)[rng.integers(10, size=4)]]


def fresh_norm(rng):
    return [np.ones(4), np.zeros(4)]


#: How to draw each layer's parameters, and its inputs.
LAYERS = {
    Affine: (normal((4, 4), 4), normal((3, 4))),
    Sigmoid: (normal(), normal((3, 4), scale=3)),
    Relu: (normal(), lambda rng: [rng.normal(size=(5, 6)).round(1)]),
    SoftmaxWithLoss: (normal(), logits_and_targets),
    BatchNorm: (fresh_norm, normal((5, 4))),
    AffineBatchNorm: (normal((3, 4), 4, 4, 4), normal((5, 3))),
    Dropout: (normal(), normal((5, 6))),
    Convolution: (normal((3, 2, 3, 3), 3), normal((2, 2, 5, 5))),
    Pooling: (normal(), normal((2, 2, 4, 4))),
    Embedding: (normal((5, 3), dtype="f"), lambda rng: [rng.integers(5, size=(2, 4))]),
    TimeRNN: (normal((3, 4), (4, 4), 4, scale=0.5, dtype="f"), normal((2, 5, 3), dtype="f")),
    TimeLSTM: (
        normal((3, 16), (4, 16), 16, scale=0.5, dtype="f"),
        normal((2, 4, 3), (2, 4), (2, 4)),
    ),
    TimeAttention: (normal(), normal((2, 4, 3), (2, 5, 3))),
}

RNN_PARAMS, LSTM_ALL = "params[0] params[1] params[2]", "xs h c Wx Wh b"
BUGS = [
    (Affine, "dout @ self.W.T", "dout @ self.W", "x"),
    (Affine, "self.x.T @ dout", "dout.T @ self.x", "W"),
    (Affine, "dout.sum(axis=0)", "dout.mean(axis=0)", "b"),
    (Affine, "self.db = dout.sum(axis=0)", "pass", "b"),
    (Affine, "self.x.T @ dout", "1.0005 * self.x.T @ dout", "W"),
    (Sigmoid, "(1 - self.out)", "(1 + self.out)", "x"),
    (Sigmoid, "dout * self.out", "self.out", "x"),
    (Relu, "dout[self.mask]", "dout[~self.mask]", "x"),
    (Relu, "dout[self.mask] = 0", "pass", "x"),
    (SoftmaxWithLoss, " / len(self.t)", "", "x"),
    (SoftmaxWithLoss, "(self.y - self.t)", "(self.t - self.y)", "x"),
    (SoftmaxWithLoss, "len(self.t)", "len(self.t) * 1.001", "x"),
    (BatchNorm, "dout * self.gamma", "dout", "x"),
    (BatchNorm, " - dxn.mean(axis=0)", "", "x"),
    (BatchNorm, "(dout * self.xn).sum", "(dout * self.xn * self.std).sum", "gamma"),
    (AffineBatchNorm, "self.norm.backward(dout)", "self.norm.backward(dout) * 2", "x affine.W"),
    (Dropout, "dout * self.mask / 0.6", "dout * self.mask", "x"),
    (Dropout, "dout * self.mask", "dout * (np.random.rand(*dout.shape) > 0.4)", "x"),
    (Convolution, "1:-1, 1:-1", ":-2, :-2", "x"),
    (Convolution, "self.col, 3)", "self.col, 3)[..., ::-1, ::-1]", "W"),
    (Convolution, "dout.sum(axis=(0, 2, 3))", "dout[0].sum(axis=(1, 2))", "b"),
    (Pooling, "flat.argmax", "flat.argmin", "x"),
    (Pooling, "dout.transpose(0, 2, 3, 1)", "dout", "x"),
    (Embedding, "np.add.at(self.grads[0], self.idx, dout)",
     "self.grads[0][self.idx] += dout", "params[0]"),
    (TimeRNN, "(dhs[:, t] + dh)", "dhs[:, t]", f"xs {RNN_PARAMS}"),
    (TimeRNN, "self.hs[:, t].T", "self.hs[:, t + 1].T", "params[1]"),
    (TimeRNN, "self.grads[0] +=", "self.grads[0] =", "params[0]"),
    (TimeRNN, "da.sum(axis=0)", "1.002 * da.sum(axis=0)", "params[2]"),
    (TimeLSTM, "dc = dc + dh", "dc = dh", LSTM_ALL),
    (TimeLSTM, "(1 - g**2)", "g * (1 - g)", LSTM_ALL),
    (TimeLSTM, "self.dWh += h.T", "self.dWh -= h.T", "Wh"),
    (TimeLSTM, "return dxs, dh, dc", "return dxs, dc, dh", "h c"),
    (TimeAttention, " + ds.swapaxes(1, 2) @ self.queries", "", "keys"),
    (TimeAttention, "ds @ self.keys", "ds @ self.keys / 3**0.5", "queries"),
]  # fmt: skip


@functools.cache
def with_bug(kind, old, new):
    source = inspect.getsource(kind)
    assert source.count(old) == 1, old
    namespace = dict(globals())
    exec(source.replace(old, new), namespace)
    return namespace[kind.__name__]


def example(kind, seed, bug=None):
    """A layer and its inputs. `bug` is a piece of its source and the replacement."""
    rng = np.random.default_rng(seed)
    np.random.seed(seed)
    parameters, inputs = (draw(rng) for draw in LAYERS[kind])
    return (with_bug(kind, *bug) if bug else kind)(*parameters), *inputs

"""The networks that are timed, as plain descriptions from which each engine builds its own."""

from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    name: str
    layers: list  # of (kind, *sizes)
    batch: tuple  # the shape of the input
    optimizer: str
    target: float = 2.0  # the ratio to the best peer that `jit` aims at
    eager_target: float = 1.3  # and that eager mode aims at, to PyTorch's
    loss: str = "cross_entropy"
    dtype: str = "float32"
    trains: bool = True

    def batches(self, count=4):
        """Inputs and targets, the same for every engine."""
        rng, (first, tokens, *_), classes = (
            np.random.default_rng(0),
            self.layers[0],
            self.layers[-1][2],
        )
        for _ in range(count):
            if first == "embedding":
                yield rng.integers(tokens, size=self.batch), rng.integers(classes, size=self.batch)
            else:
                x = rng.standard_normal(self.batch).astype(self.dtype)
                yield x, rng.integers(classes, size=self.batch[0])

    def weights(self, shapes):
        """Starting values for PyTorch's names and layouts, the same for every engine."""
        rng, weights = np.random.default_rng(1), {}
        for name, shape in sorted(shapes.items()):
            if len(shape) == 1:
                weights[name] = np.full(shape, name.endswith("weight"), self.dtype)
            else:
                weights[name] = (rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(
                    self.dtype
                )
        return weights


LEARNING_RATES = {"sgd": 1e-2, "adam": 1e-4}


def dense(sizes, activation):
    pairs = zip(sizes, sizes[1:], strict=False)
    return [layer for a, b in pairs for layer in (("linear", a, b), (activation,))][:-1]


def convolution(channels_in, channels_out, size=3, stride=1, activation="relu"):
    return [("conv", channels_in, channels_out, size, stride), (activation,)]


def transformer(tokens, length, width, heads, hidden, blocks):
    start = [("embedding", tokens, width), ("positions", length, width)]
    return [
        *start,
        *[("block", width, heads, hidden)] * blocks,
        ("layernorm", width),
        ("linear", width, tokens),
    ]


_CNN = [
    *convolution(1, 16),
    ("pool",),
    *convolution(16, 32),
    ("pool",),
    ("flatten",),
    ("linear", 1568, 10),
]
_LSTM = [("embedding", 65, 32), ("lstm", 32, 128), ("linear", 128, 65)]
STANDARD = [
    Workload("tiny", dense([2, 16, 16, 2], "tanh"), (32, 2), "sgd", 4),
    Workload("twolayer", dense([784, 50, 10], "sigmoid"), (100, 784), "sgd", 3),
    Workload("mlp", dense([784, 256, 256, 10], "relu"), (128, 784), "adam", 2),
    Workload("deep", dense([500] * 11 + [10], "tanh"), (1000, 500), "sgd", 1.5),
    Workload("cnn", _CNN, (64, 1, 28, 28), "adam", 3, 0.6),
    Workload("lstm", _LSTM, (32, 32), "adam", 2, 0.6),
    Workload("gpt", transformer(65, 64, 64, 4, 256, 2), (16, 64), "adam", 2.5, 0.6),
    Workload("pinn", dense([2, 32, 32, 32, 1], "tanh"), (256, 2), "adam", 3, loss="burgers"),
]
_BY_NAME = {workload.name: workload for workload in STANDARD}


def _inference(name, size):
    base = _BY_NAME[name]
    return base._replace(
        name=f"{name}-infer-{size}", batch=(size, *base.batch[1:]), trains=False, target=2
    )


VARIANTS = [
    *(_inference(name, size) for name in ("mlp", "cnn") for size in (1, 1000)),
    *(
        _BY_NAME[name]._replace(name=f"{name}-float64", dtype="float64", target=2)
        for name in ("twolayer", "mlp")
    ),
]


def generated(seed):
    """A model with odd sizes and mixed layers, which nobody has tuned for."""
    rng = np.random.default_rng(seed)

    def size(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(high))))

    def activation():
        return str(rng.choice(["relu", "tanh", "sigmoid", "gelu", "silu"]))

    def head(width):
        layers = []
        for _ in range(rng.integers(1, 4)):
            layers.append(("linear", width, width := size(12, 400)))
            layers += [("layernorm", width)] * (rng.random() < 0.3) + [(activation(),)]
        return [*layers, ("linear", width, size(2, 60))]

    family = ["dense", "conv", "recurrent", "attention"][seed % 4]
    if family == "dense":
        batch = (size(8, 600), size(5, 900))
        layers = head(batch[1])
    elif family == "conv":
        batch = (size(6, 70), int(rng.choice([1, 3])), side := size(12, 40), side)
        layers, channels = [], batch[1]
        for _ in range(rng.integers(1, 4)):
            stride, window = int(rng.choice([1, 1, 2])), int(rng.choice([3, 3, 5]))
            layers += convolution(channels, channels := size(6, 60), window, stride, activation())
            side = (side - 1) // stride + 1
            if side >= 8 and rng.random() < 0.7:
                layers, side = [*layers, ("pool",)], side // 2
        layers += [("flatten",), *head(channels * side * side)]
    elif family == "recurrent":
        batch, tokens, width, hidden = (
            (size(6, 70), size(8, 60)),
            size(20, 200),
            size(10, 80),
            size(24, 220),
        )
        cell = str(rng.choice(["lstm", "gru"]))
        layers = [("embedding", tokens, width), (cell, width, hidden), ("linear", hidden, tokens)]
    else:
        batch, heads = (size(3, 30), size(12, 100)), int(rng.integers(1, 6))
        layers = transformer(
            size(20, 200),
            batch[1],
            heads * size(8, 34),
            heads,
            size(50, 400),
            int(rng.integers(1, 4)),
        )
    return Workload(f"generated-{seed}", layers, batch, str(rng.choice(["sgd", "adam"])))


def named(name):
    if name.startswith("generated-"):
        return generated(int(name.removeprefix("generated-")))
    return {workload.name: workload for workload in STANDARD + VARIANTS}[name]

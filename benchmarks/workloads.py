"""The networks that are timed, as plain descriptions from which each engine builds its own."""

from functools import partial
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    name: str
    layers: list  # of (kind, *sizes)
    batch: tuple  # the shape of the input
    optimizer: str
    target: float = 2.0  # the ratio to the best peer that `jit` aims at
    eager_target: float = 1.0  # the least that eager mode aims at, to PyTorch's
    loss: str = "cross_entropy"
    dtype: str = "float32"
    trains: bool = True
    best_peer: str = "jax"  # as last measured; `--quick` times no other
    in_bfloat16: bool = False  # we store the weights so, and the peers get the same values

    def batches(self, count=4):
        """Inputs and targets, the same for every engine."""
        rng, (first, tokens, *_) = np.random.default_rng(0), self.layers[0]
        classes = next(layer[2] for layer in self.layers[::-1] if len(layer) > 2)
        for _ in range(count):
            if first == "embedding":
                yield rng.integers(tokens, size=self.batch), rng.integers(classes, size=self.batch)
            elif first == "skipgram":  # a word, its true context, and wrong ones
                yield rng.integers(tokens, size=self.batch), np.zeros(self.batch[0], int)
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
        if self.in_bfloat16:
            for weight in weights.values():
                weight.view(np.uint32)[...] &= 0xFFFF0000
        return weights


LEARNING_RATES = {"sgd": 1e-2, "momentum": 1e-3, "adam": 1e-4}
MOMENTA = {"sgd": 0.0, "momentum": 0.9}


def neighbours(nodes, count):
    """The edges of a random graph, the same for every engine."""
    return np.random.default_rng(2).integers(nodes, size=(nodes, count))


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


def normalised(channels_in, channels_out, size, stride=1, groups=1, padding=None):
    """A convolution without a bias, and batch norm."""
    padding = size // 2 if padding is None else padding
    sizes = (channels_in, channels_out, size, stride, padding, groups)
    return [("filter", *sizes), ("batchnorm", channels_out)]


def basic_block(channels_in, channels_out, stride):
    """Of a ResNet."""
    body = [*normalised(channels_in, channels_out, 3, stride), ("relu",)]
    body += normalised(channels_out, channels_out, 3)
    reshapes = stride > 1 or channels_in != channels_out
    return [
        ("residual", body, normalised(channels_in, channels_out, 1, stride) * reshapes),
        ("relu",),
    ]


def bottleneck(channels_in, channels_out, stride):
    """Of a deeper ResNet."""
    inner = channels_out // 4
    body = [*normalised(channels_in, inner, 1), ("relu",)]
    body += [*normalised(inner, inner, 3, stride), ("relu",), *normalised(inner, channels_out, 1)]
    reshapes = stride > 1 or channels_in != channels_out
    return [
        ("residual", body, normalised(channels_in, channels_out, 1, stride) * reshapes),
        ("relu",),
    ]


def inverted_block(channels_in, channels_out, stride, expansion=4, size=3, activation="silu"):
    """Of a MobileNet."""
    inner = channels_in * expansion
    body = [*normalised(channels_in, inner, 1), (activation,)]
    body += [*normalised(inner, inner, size, stride, groups=inner), (activation,)]
    body += normalised(inner, channels_out, 1)
    return [("residual", body, [])] if stride == 1 and channels_in == channels_out else body


def classifier(stem, block, widths, strides, classes):
    """`widths` starts with that of the stem."""
    layers = list(stem)
    for sizes in zip(widths, widths[1:], strides, strict=False):
        layers += block(*sizes)
    return [*layers, ("average",), ("flatten",), ("linear", widths[-1], classes)]


def small_stem(width, stride=1, activation="relu"):
    return [*normalised(3, width, 3, stride), (activation,)]


def large_stem(width):
    return [*normalised(3, width, 7, 2), ("relu",), ("overlapping_pool",)]


def adversaries(noise, widths):
    """A DCGAN's generator, and then its discriminator. `widths` goes from the image inwards."""
    layers, inwards = [], list(zip([3, *widths], widths, strict=False))
    for a, b in [(widths[-1], noise), *inwards[::-1]]:
        layers += [("transposed", b, a, 4, *((2, 1) if layers else (1, 0)))]
        layers += [("batchnorm", a), ("relu",)] if a != 3 else [("tanh",)]
    for a, b in inwards:
        layers += [*normalised(a, b, 4, 2, padding=1)[: 1 if a == 3 else 2], ("leaky_relu",)]
    return [*layers, ("filter", widths[-1], 2, 4, 1, 0, 1), ("flatten",)]


def graph_network(nodes, count, sizes):
    layers = []
    for a, b in zip(sizes, sizes[1:-1], strict=False):
        layers += [("neighbours", nodes, count), ("linear", a, b), ("relu",)]
    return [*layers, ("linear", *sizes[-2:])]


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
    Workload("cnn", _CNN, (64, 1, 28, 28), "adam", 3),
    Workload("lstm", _LSTM, (32, 32), "adam", 2, best_peer="torch"),
    Workload(
        "gpt",
        transformer(65, 64, 64, 4, 256, 2),
        (16, 64),
        "adam",
        2.5,
        best_peer="torch.compile",
    ),
    Workload("pinn", dense([2, 32, 32, 32, 1], "tanh"), (256, 2), "adam", 3, loss="burgers"),
]
_RESNET = (basic_block, [64, 64, 64, 128, 128, 256, 256, 512, 512], [1, 1, 2, 1, 2, 1, 2, 1])
_MOBILE = (inverted_block, [16, 16, 24, 24, 40, 40, 80], [1, 2, 1, 2, 1, 2])


def _large(name, layers, batch, optimizer, target, best_peer):
    """Without an optimizer, it is inference."""
    trains = optimizer is not None
    return Workload(
        name, layers, batch, optimizer or "sgd", target, 0.9, trains=trains, best_peer=best_peer
    )


# fmt: off
LARGE = [
    _large("resnet", classifier(small_stem(64), *_RESNET, 10), (32, 3, 32, 32), "momentum",
           1.8, "torch.channels_last"),
    _large("resnet-infer", classifier(large_stem(64), *_RESNET, 1000), (1, 3, 224, 224), None,
           1.2, "onnxruntime"),
    _large("mobile", classifier(small_stem(16, 2, "silu"), *_MOBILE, 10), (32, 3, 96, 96), "adam",
           1.7, "torch.channels_last"),
    _large("nanogpt", transformer(65, 256, 384, 6, 1536, 6), (4, 256), "adam", 1.25, "torch"),
    _large("long-attention", transformer(65, 4096, 128, 4, 512, 2), (1, 4096), "adam",
           1.3, "torch"),
    _large("decode", transformer(8000, 1, 768, 12, 3072, 6), (1, 1), None, 1.2, "onnxruntime"),
    _large("word2vec", [("skipgram", 100_000, 100)], (512, 7), "sgd", 3, "torch.sparse"),
    _large("dcgan", adversaries(100, [64, 128, 256]), (32, 100, 1, 1), "adam",
           1.35, "torch.channels_last"),
    _large("gnn", graph_network(10_000, 10, [128, 64, 64, 7]), (10_000, 128), "adam", 8, "jax"),
]
# fmt: on
_BY_NAME = {workload.name: workload for workload in STANDARD}


def _inference(name, size):
    base = _BY_NAME[name]
    return base._replace(
        name=f"{name}-infer-{size}", batch=(size, *base.batch[1:]), trains=False, target=2
    )


VARIANTS = [
    next(w for w in LARGE if w.name == "decode")._replace(
        name="decode-bfloat16", in_bfloat16=True, target=1.9
    ),
    *(_inference(name, size) for name in ("mlp", "cnn") for size in (1, 1000)),
    *(
        _BY_NAME[name]._replace(name=f"{name}-float64", dtype="float64", target=2)
        for name in ("twolayer", "mlp")
    ),
]


def _log_uniform(rng, low, high):
    return int(np.exp(rng.uniform(np.log(low), np.log(high))))


def generated(seed):
    """A model with odd sizes and mixed layers, which nobody has tuned for."""
    rng = np.random.default_rng(seed)
    size = partial(_log_uniform, rng)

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


def generated_large(seed):
    """A relative of one of the LARGE workloads, with sizes that nobody has tuned for."""
    rng = np.random.default_rng(seed)
    size, like = partial(_log_uniform, rng), LARGE[seed % len(LARGE)]

    def stages(width, count, growth):
        """Widths in steps of 8, as in published networks, and each block's stride."""
        widths, strides = [width], []
        for stage in range(count):
            for block in range(rng.integers(1, 3)):
                widths.append(round(width * growth**stage / 8) * 8)
                strides.append(2 if stage and not block else 1)
        return widths, strides

    if like.name.startswith("resnet"):
        block, factor = (bottleneck, 3) if rng.random() < 0.3 else (basic_block, 1)
        widths, strides = stages(8 * size(4, 10) * factor, 4, rng.uniform(1.6, 2))
        stem = (small_stem if like.trains else large_stem)(widths[0])
        layers = classifier(stem, block, widths, strides, size(10, 1000))
        count, side = (size(12, 48), size(24, 48)) if like.trains else (size(1, 5), size(128, 288))
        batch = (count, 3, side, side)
    elif like.name == "mobile":
        activation = str(rng.choice(["relu", "silu"]))
        block = partial(
            inverted_block,
            expansion=int(rng.integers(3, 7)),
            size=int(rng.choice([3, 3, 5])),
            activation=activation,
        )
        widths, strides = stages(8 * size(2, 4), 4, rng.uniform(1.4, 1.8))
        layers = classifier(small_stem(widths[0], 2, activation), block, widths, strides, 10)
        batch = (size(12, 48), 3, side := size(64, 128), side)
    elif like.name == "dcgan":
        width, batch = 8 * size(4, 12), (size(16, 64), size(64, 160), 1, 1)
        layers = adversaries(batch[1], [width << i for i in range(rng.integers(3, 5))])
    elif like.name == "word2vec":
        layers, batch = [("skipgram", size(30_000, 300_000), size(50, 300))], (size(256, 2048), 7)
    elif like.name == "gnn":
        batch, hidden = (size(3000, 30_000), size(50, 300)), size(32, 160)
        layers = graph_network(batch[0], size(5, 20), [batch[1], hidden, hidden, size(4, 40)])
    else:
        batch, heads, blocks, tokens = {
            "nanogpt": ((size(2, 8), size(128, 400)), size(4, 9), size(3, 7), size(60, 2000)),
            "long-attention": ((1, size(1500, 5000)), size(2, 5), 2, size(60, 300)),
            "decode": ((size(1, 4), 1), size(8, 17), size(4, 9), size(4000, 20_000)),
        }[like.name]
        width = heads * int(rng.choice([32, 48, 64, 80]))
        layers = transformer(tokens, batch[1], width, heads, 4 * width, blocks)
    return like._replace(name=f"large-{seed}", layers=layers, batch=batch, target=1.7)


def named(name):
    if name.startswith("large-"):
        return generated_large(int(name.removeprefix("large-")))
    if name.startswith("generated-"):
        return generated(int(name.removeprefix("generated-")))
    return {workload.name: workload for workload in STANDARD + LARGE + VARIANTS}[name]

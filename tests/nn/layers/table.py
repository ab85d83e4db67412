"""Every layer and loss, with settings and inputs. One row drives all the checks of a layer."""

import zlib
from dataclasses import dataclass, field

import numpy as np

import nn
import tinygrad_ko as tk


def ints(count, *shape):
    return lambda rng: rng.integers(count, size=shape)


def between(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def distribution(*shape):
    return lambda rng: rng.dirichlet(np.ones(shape[1]), shape[0])


def pair(*shape):
    return lambda rng: (rng.normal(size=shape), rng.normal(size=shape))


def hiding(*shape):
    """A boolean mask that leaves the first key visible."""
    return lambda rng: (rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


def signs(*shape):
    return lambda rng: rng.choice([-1, 1], shape)


def places(count, *shape):
    """For each channel of one example, different indices below `count`."""
    channels, size = shape[1], int(np.prod(shape[2:]))
    return lambda rng: np.reshape([rng.permutation(count)[:size] for _ in range(channels)], shape)


def fixed(value):
    return lambda rng: np.array(value)


@dataclass
class Row:
    """`nn.<name>(*args, **kwargs)`, called on `inputs`: shapes, or functions of a generator."""

    name: str
    args: tuple
    inputs: list
    kwargs: dict = field(default_factory=dict)
    call: dict = field(default_factory=dict)
    training: bool = True

    def __str__(self):
        return "-".join([self.name, *self.kwargs, *self.call, *["eval"] * (not self.training)])

    def layer(self, rng):
        """In float64, with every weight and statistic away from its bland default."""
        layer = self.build(nn).double()
        state = layer.state_dict()
        for name, value in state.items():
            if value.dtype.kind == "f" and name not in self.kwargs:
                drawn = rng.normal(size=value.shape) * 0.5
                state[name] = np.exp(drawn) if name.endswith("running_var") else drawn
        layer.load_state_dict(state)
        return layer

    def build(self, library, convert=lambda array: array):
        def made(value):
            if isinstance(value, Row):
                return value.build(library)
            return convert(value) if isinstance(value, np.ndarray) else value

        kwargs = {name: made(value) for name, value in self.kwargs.items()}
        return getattr(library, self.name)(*map(made, self.args), **kwargs).train(self.training)

    def arguments(self, rng):
        def drawn(spec):
            return spec(rng) if callable(spec) else rng.normal(size=spec)

        call = {k: v if isinstance(v, bool) else drawn(v) for k, v in self.call.items()}
        return [drawn(spec) for spec in self.inputs], call

    def rng(self):
        return np.random.default_rng(zlib.crc32(str(self).encode()))


def row(name, *args, on, call=None, training=True, **kwargs):
    return Row(name, args, on if isinstance(on, list) else [on], kwargs, call or {}, training)


IMAGE, SIGNAL, SEQUENCE = (2, 4, 6, 5), (2, 4, 9), (4, 2, 3)
WEIGHTS = np.array([0.5, 2.0, 1.0])
LABELS, IGNORING = ints(3, 5), fixed([0, 2, 1, 1, -100])
ENCODER = row("TransformerEncoderLayer", 4, 2, 6, 0.0, on=[])
DECODER = row("TransformerDecoderLayer", 4, 2, 6, 0.0, on=[])
VOLUME = (1, 2, 3, 4, 3)
RANKED = {"1d": (2, 2, 4), "2d": (1, 2, 3, 4), "3d": VOLUME}
PLAIN = """Hardtanh ReLU6 Hardsigmoid Hardswish Hardshrink Softshrink Softsign Tanhshrink Mish SELU
GLU Softmin"""
PADS = "Zero Reflection Replication Circular"
QKV = [(3, 2, 4), (5, 2, 4), (5, 2, 4)]

ROWS = [
    row("Linear", 3, 4, on=(5, 3)),
    row("Linear", 3, 4, bias=False, on=(2, 5, 3)),
    row("Linear", 3, 1, bias=True, on=(3,)),
    row("Embedding", 5, 3, on=ints(5, 2, 6)),
    row("Embedding", 3, 2, padding_idx=-1, on=ints(2, 9)),
    row("Identity", on=(2, 3)),
    row("Flatten", on=(2, 3, 2)),
    row("Flatten", start_dim=0, end_dim=-2, on=(2, 3, 2)),
    row("Unflatten", 1, (2, 3), on=(2, 6)),
    row("Sequential", row("Linear", 3, 4, on=[]), row("Tanh", on=[]), on=(2, 3)),
    *(row(name, on=(3, 4)) for name in ("Sigmoid", "Tanh", "ReLU", "SiLU", "LogSigmoid", "GELU")),
    *(row(name, on=(3, 4)) for name in ("LeakyReLU", "ELU", "Softplus")),
    row("LeakyReLU", negative_slope=-1.5, on=(3, 4)),
    row("PReLU", on=(3, 4)),
    row("PReLU", num_parameters=4, on=SIGNAL),
    row("ELU", alpha=0.3, on=(3, 4)),
    row("Softplus", beta=2.5, on=(3, 4)),
    row("GELU", approximate="tanh", on=(3, 4)),
    row("Softmax", 0, on=(3, 4)),
    row("LogSoftmax", -1, on=(3, 4)),
    row("Dropout", training=False, on=(3, 4)),
    row("Dropout1d", training=False, on=(2, 3, 4)),
    row("Dropout2d", training=False, on=(2, 2, 2, 2)),
    row("Conv1d", 4, 3, 3, on=SIGNAL),
    row("Conv1d", 4, 2, 2, stride=3, padding=2, dilation=2, groups=2, on=(4, 9)),
    row("Conv2d", 4, 3, 3, padding=1, on=IMAGE),
    row("Conv2d", 4, 3, (3, 2), stride=2, bias=False, on=IMAGE),
    row("Conv2d", 4, 6, 2, stride=(2, 1), padding=(3, 1), dilation=(2, 3), groups=2, on=IMAGE),
    row("Conv2d", 4, 4, 3, groups=4, on=IMAGE),
    row("Conv2d", 4, 2, (2, 3), padding="same", padding_mode="reflect", on=IMAGE),
    row("Conv2d", 1, 2, 3, padding_mode="circular", padding=(1, 2), on=(1, 4, 4)),
    row("Conv3d", 2, 2, 2, stride=(1, 2, 1), on=(1, 2, 3, 4, 3)),
    row("ConvTranspose1d", 4, 2, 3, stride=2, on=SIGNAL),
    row("ConvTranspose2d", 2, 3, 3, on=(2, 2, 3, 3)),
    row("ConvTranspose2d", 2, 3, 4, stride=2, padding=1, on=(2, 2, 3, 3)),
    row("ConvTranspose2d", 4, 2, 2, (2, 3), 1, 1, groups=2, dilation=2, on=(4, 3, 2)),
    row("MaxPool1d", 2, on=SIGNAL),
    row("MaxPool1d", kernel_size=20, on=(2, 2, 41)),
    row("MaxPool2d", 2, on=IMAGE),
    row("MaxPool2d", 3, stride=2, padding=1, ceil_mode=True, on=IMAGE),
    row("MaxPool2d", 2, 1, dilation=2, on=(2, 5, 5)),
    row("MaxPool2d", 5, stride=1, padding=2, on=(1, 2, 6, 5)),
    row("AvgPool1d", 3, 2, on=SIGNAL),
    row("AvgPool2d", 2, on=IMAGE),
    row("AvgPool2d", 3, 2, padding=1, ceil_mode=True, on=IMAGE),
    row("AvgPool2d", 5, 2, 2, count_include_pad=False, on=IMAGE),
    row("AvgPool2d", 2, divisor_override=3, on=IMAGE),
    row("AdaptiveAvgPool1d", 4, on=SIGNAL),
    row("AdaptiveAvgPool2d", 1, on=IMAGE),
    row("AdaptiveAvgPool2d", output_size=(4, None), on=IMAGE),
    row("AdaptiveMaxPool1d", 3, on=SIGNAL),
    row("AdaptiveMaxPool2d", (4, 2), on=IMAGE),
    row("Upsample", scale_factor=2, on=(1, 2, 3, 2)),
    row("Upsample", size=4, on=SIGNAL),
    row("Upsample", scale_factor=1.5, mode="linear", on=SIGNAL),
    row("Upsample", (4, 7), mode="bilinear", align_corners=True, on=(2, 2, 3, 3)),
    row("Upsample", size=(5, 3), mode="bicubic", on=(1, 2, 3, 4)),
    row("Upsample", 3, mode="trilinear", on=(1, 1, 2, 2, 2)),
    row("BatchNorm1d", 3, on=(5, 3)),
    row("BatchNorm1d", 4, momentum=None, affine=False, on=SIGNAL),
    row("BatchNorm1d", 3, track_running_stats=False, training=False, on=(5, 3)),
    row("BatchNorm2d", 2, on=(2, 2, 3, 2)),
    row("BatchNorm2d", 2, training=False, on=(2, 2, 3, 2)),
    row("BatchNorm3d", 1, on=(2, 1, 2, 2, 2)),
    row("LayerNorm", 5, on=(2, 3, 5)),
    row("LayerNorm", (3, 2), bias=False, on=(3, 2)),
    row("LayerNorm", 5, elementwise_affine=False, eps=0.1, on=(2, 5)),
    row("RMSNorm", 5, on=(2, 3, 5)),
    row("GroupNorm", 2, 4, on=(2, 4, 3, 2)),
    row("GroupNorm", 1, 4, affine=False, on=(2, 4)),
    row("RNNCell", 3, 2, on=[(4, 3), (4, 2)]),
    row("RNNCell", 3, 4, nonlinearity="relu", bias=False, on=(3,)),
    row("GRUCell", 3, 2, on=[(4, 3), (4, 2)]),
    row("LSTMCell", 3, 2, on=[(4, 3), pair(4, 2)]),
    row("LSTMCell", 3, 2, bias=False, on=(3,)),
    row("RNN", 3, 2, on=[SEQUENCE, (1, 2, 2)]),
    row("RNN", 3, 4, 2, nonlinearity="relu", batch_first=True, on=SEQUENCE),
    row("GRU", 3, 2, on=SEQUENCE),
    row("GRU", 3, 2, num_layers=2, bidirectional=True, bias=False, on=[(3, 3), (4, 2)]),
    row("LSTM", 3, 2, on=[SEQUENCE, pair(1, 2, 2)]),
    row("LSTM", 3, 2, num_layers=2, bidirectional=True, batch_first=True, on=(2, 3, 3)),
    row("LSTM", 3, 2, 2, dropout=0.5, training=False, on=(1, 3)),
    row("MultiheadAttention", 4, 2, on=QKV),
    row("MultiheadAttention", 4, 2, kdim=3, vdim=2, on=[(3, 4), (5, 3), (5, 2)]),
    row(
        "MultiheadAttention", 4, 2, bias=False, on=QKV,
        call={
            "attn_mask": hiding(4, 3, 5), "key_padding_mask": hiding(2, 5), "need_weights": False
        },
    ),
    row(
        "MultiheadAttention", 4, 2, batch_first=True, on=[(2, 3, 4)] * 3,
        call={"attn_mask": (3, 3), "average_attn_weights": False},
    ),
    row("TransformerEncoderLayer", 4, 2, 6, 0.0, on=(3, 2, 4)),
    row(
        "TransformerEncoderLayer", 4, 2, 6, 0.0, "gelu", norm_first=True, batch_first=True,
        on=(2, 3, 4), call={"src_mask": hiding(3, 3), "src_key_padding_mask": hiding(2, 3)},
    ),
    row("TransformerDecoderLayer", 4, 2, 6, 0.0, on=QKV[:2], call={"tgt_mask": (3, 3)}),
    row("TransformerEncoder", ENCODER, 2, norm=row("LayerNorm", 4, on=[]), on=(3, 2, 4)),
    row("TransformerDecoder", DECODER, 1, on=QKV[:2], call={"memory_mask": hiding(3, 5)}),
    row("CrossEntropyLoss", on=[(5, 3), IGNORING]),
    row("CrossEntropyLoss", reduction="none", on=[(2, 3, 4), ints(3, 2, 4)]),
    row("CrossEntropyLoss", ignore_index=1, reduction="sum", on=[(5, 3), LABELS]),
    row("CrossEntropyLoss", weight=WEIGHTS, on=[(5, 3), IGNORING]),
    row("CrossEntropyLoss", weight=WEIGHTS, label_smoothing=0.2, on=[(5, 3), IGNORING]),
    row("CrossEntropyLoss", label_smoothing=0.1, on=[(3,), ints(3)]),
    row("CrossEntropyLoss", label_smoothing=0.1, weight=WEIGHTS, on=[(5, 3), distribution(5, 3)]),
    row("NLLLoss", on=[(5, 3), IGNORING]),
    row("NLLLoss", weight=WEIGHTS, reduction="none", on=[(2, 3, 4), ints(3, 2, 4)]),
    row("NLLLoss", weight=WEIGHTS, on=[(5, 3), LABELS]),
    row("BCELoss", weight=WEIGHTS, on=[between(0.1, 0.9, 4, 3)] * 2),
    row("BCEWithLogitsLoss", on=[(4, 3), between(0.1, 0.9, 4, 3)]),
    row("BCEWithLogitsLoss", pos_weight=WEIGHTS, weight=WEIGHTS, on=[(3,), between(0.1, 0.9, 3)]),
    row("MSELoss", on=[(4, 3)] * 2),
    row("MSELoss", reduction="none", on=[(4, 3)] * 2),
    row("L1Loss", reduction="sum", on=[(4, 3)] * 2),
    row("HuberLoss", delta=0.7, on=[(4, 3)] * 2),
    row("SmoothL1Loss", beta=0.7, on=[(4, 3)] * 2),
    row("KLDivLoss", reduction="batchmean", on=[(4, 3), between(0.1, 0.9, 4, 3)]),
    row("KLDivLoss", log_target=True, reduction="sum", on=[(4, 3)] * 2),
    row("PoissonNLLLoss", full=True, on=[(4, 3), between(0, 5, 4, 3)]),
    row("GaussianNLLLoss", full=True, on=[(4, 3), (4, 3), between(0.5, 2, 4)]),
    row("MarginRankingLoss", 0.5, on=[(6,), (6,), signs(6)]),
    row("HingeEmbeddingLoss", on=[(6,), signs(6)]),
    row("CosineEmbeddingLoss", on=[(6, 3), (6, 3), signs(6)]),
    row("SoftMarginLoss", on=[(6,), signs(6)]),
    row("MultiLabelSoftMarginLoss", weight=WEIGHTS, on=[(4, 3), ints(2, 4, 3)]),
    row("MultiMarginLoss", 2, weight=WEIGHTS, on=[(5, 3), LABELS]),
    row("TripletMarginLoss", swap=True, on=[(4, 3)] * 3),
    row("TripletMarginWithDistanceLoss", on=[(4, 3)] * 3),
    row("CTCLoss", on=[(5, 2, 3), fixed([[1, 1], [2, -1]]), fixed([5, 3]), fixed([2, 1])]),
    *(row(name, on=between(-7, 7, 3, 4)) for name in PLAIN.split()),
    row("Threshold", 0.2, -3.0, on=(3, 4)),
    row("CELU", 0.5, on=(3, 4)),
    row("Softplus", threshold=0.5, on=(3, 4)),
    row("Softmax2d", on=(2, 3, 2, 2)),
    row("Dropout3d", training=False, on=VOLUME),
    row("AlphaDropout", training=False, on=(3, 4)),
    row("Bilinear", 3, 2, 4, on=[(5, 3), (5, 2)]),
    row("CosineSimilarity", on=[(4, 3), (1, 3)]),
    row("PairwiseDistance", 3, on=[(4, 3)] * 2),
    row("EmbeddingBag", 5, 3, on=ints(5, 2, 4)),
    row("EmbeddingBag", 5, 3, mode="max", on=[ints(5, 6), fixed([0, 2, 2])]),
    row("ConvTranspose3d", 2, 1, 2, stride=(1, 2, 1), on=(1, 2, 2, 2, 2)),
    row("MaxPool3d", 2, on=VOLUME),
    row("AvgPool3d", 2, 1, on=VOLUME),
    row("AdaptiveAvgPool3d", 2, on=VOLUME),
    row("AdaptiveMaxPool3d", (1, 2, 3), on=VOLUME),
    *(row(f"LPPool{rank}", 2, 2, on=shape) for rank, shape in RANKED.items()),
    *(row(f"InstanceNorm{rank}", 2, affine=True, on=shape) for rank, shape in RANKED.items()),
    row("InstanceNorm1d", 4, track_running_stats=True, on=SIGNAL),
    row("LocalResponseNorm", 2, 0.5, on=SIGNAL),
    *(row(f"{kind}Pad{rank}", 1, on=RANKED[rank]) for kind in PADS.split() for rank in RANKED),
    *(row(f"ConstantPad{rank}", 1, 2.5, on=shape) for rank, shape in RANKED.items()),
    *(
        row(f"MaxUnpool{n}d", 2, on=[(1, 2, *[2] * n), places(4**n, 1, 2, *[2] * n)])
        for n in (1, 2, 3)
    ),
    row("PixelShuffle", 2, on=(1, 8, 2, 1)),
    row("PixelUnshuffle", 2, on=(1, 2, 4, 2)),
    row("ChannelShuffle", 2, on=SIGNAL),
    row("Unfold", (2, 3), padding=1, stride=2, on=(1, 2, 4, 4)),
    row("Fold", (4, 3), 2, padding=(1, 0), on=(1, 8, 10)),
    row("Transformer", 4, 2, 1, 1, 6, 0.0, on=QKV[:2]),
]  # fmt: skip


def leaves(tree):
    return [leaf for leaf in tk.trees.flatten(tree)[0] if leaf is not None]


def tracked(inputs):
    """Arrays as Tensors, of which the floats require a gradient."""
    return tk.trees.map_leaves(lambda x: tk.Tensor(x, x.dtype.kind == "f"), inputs)


def scalar(outputs, convert=lambda array: array):
    """A number that depends on every element of the outputs, each with another weight."""
    total = 0
    for out in leaves(outputs):
        weights = np.cos(np.arange(1, 1 + np.prod(out.shape, dtype=int))).reshape(out.shape)
        total = total + (out * convert(weights)).sum()
    return total

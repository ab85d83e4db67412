"""Each engine's training step for a workload. A step takes a batch and returns the loss."""

import io
import os

import numpy as np
from workloads import LEARNING_RATES, MOMENTA, neighbours


def build_model(nn, layers, convert=np.asarray, **tables):
    """`nn` is ours or `torch.nn`: the same code builds both. `tables` are options of Embedding."""
    functional = nn.functional

    class Positions(nn.Module):
        def __init__(self, length, width):
            super().__init__()
            self.table = nn.Embedding(length, width)

        def forward(self, x):
            return x + self.table.weight

    class Recurrent(nn.Module):
        def __init__(self, kind, *sizes):
            super().__init__()
            self.cell = kind(*sizes, batch_first=True)

        def forward(self, x):
            return self.cell(x)[0]

    class Block(nn.Module):
        def __init__(self, width, heads, hidden):
            super().__init__()
            self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

        def forward(self, x):
            qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
            q, k, v = qkv.permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))

    class Residual(nn.Module):
        def __init__(self, body, shortcut):
            super().__init__()
            self.body, self.shortcut = sequence(body), sequence(shortcut)

        def forward(self, x):
            return self.body(x) + self.shortcut(x)

    class Skipgram(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.words, self.contexts = (nn.Embedding(*sizes, **tables) for _ in range(2))

        def forward(self, x):
            return (self.words(x[:, :1]) * self.contexts(x[:, 1:])).sum(-1)

    class Neighbours(nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.register_buffer("edges", convert(neighbours(*sizes)))

        def forward(self, x):
            return x[self.edges].mean(1)

    def sequence(layers):
        return nn.Sequential(*[kinds[kind](*sizes) for kind, *sizes in layers])

    kinds = {
        "filter": lambda *sizes: nn.Conv2d(*sizes[:5], groups=sizes[5], bias=False),
        "transposed": lambda *sizes: nn.ConvTranspose2d(*sizes, bias=False),
        "batchnorm": nn.BatchNorm2d,
        "overlapping_pool": lambda: nn.MaxPool2d(3, 2, 1),
        "average": lambda: nn.AdaptiveAvgPool2d(1),
        "residual": Residual,
        "skipgram": Skipgram,
        "neighbours": Neighbours,
        "leaky_relu": lambda: nn.LeakyReLU(0.2),
        "linear": nn.Linear,
        "conv": lambda a, b, size, stride: nn.Conv2d(a, b, size, stride, padding=size // 2),
        "pool": lambda: nn.MaxPool2d(2),
        "flatten": nn.Flatten,
        "embedding": nn.Embedding,
        "positions": Positions,
        "layernorm": nn.LayerNorm,
        "lstm": lambda *sizes: Recurrent(nn.LSTM, *sizes),
        "gru": lambda *sizes: Recurrent(nn.GRU, *sizes),
        "block": Block,
        "relu": nn.ReLU,
        "tanh": nn.Tanh,
        "sigmoid": nn.Sigmoid,
        "silu": nn.SiLU,
        "gelu": lambda: nn.GELU(approximate="tanh"),
    }
    return sequence(layers)


def _model(workload, nn, convert, **tables):
    model = build_model(nn, workload.layers, convert, **tables)
    model = model.double() if workload.dtype == "float64" else model
    weights = workload.weights({name: tuple(p.shape) for name, p in model.named_parameters()})
    model.load_state_dict({name: convert(value) for name, value in weights.items()}, strict=False)
    return model.train(workload.trains)


def _optimizer(workload, optim, model, **adam):
    lr = LEARNING_RATES[workload.optimizer]
    if workload.optimizer == "adam":
        return optim.Adam(model.parameters(), lr=lr, **adam)
    return optim.SGD(model.parameters(), lr=lr, momentum=MOMENTA[workload.optimizer])


def _objective(workload, model, functional, gradient):
    def cross_entropy(x, t):
        logits = model(x)
        if logits.ndim == 3:
            logits, t = logits.reshape(-1, logits.shape[-1]), t.reshape(-1)
        return functional.cross_entropy(logits, t)

    def burgers(points, _):
        points = points.detach().requires_grad_()
        u = model(points)[:, 0]
        first = gradient(u.sum(), points)
        u_x, u_t = first[:, 0], first[:, 1]
        u_xx = gradient(u_x.sum(), points)[:, 0]
        return ((u_t + u * u_x - 0.01 * u_xx) ** 2).mean()

    if not workload.trains:
        return lambda x, t: model(x).mean()
    return burgers if workload.loss == "burgers" else cross_entropy


def _step(workload, objective, optimizer, no_grad):
    def train(x, t):
        optimizer.zero_grad()
        loss = objective(x, t)
        loss.backward()
        optimizer.step()
        return loss

    def infer(x, t):
        with no_grad():
            return objective(x, t)

    return train if workload.trains else infer


def ours(workload, compiled):
    import nn
    import tinygrad_ko as tk

    model = _model(workload, nn, np.asarray)
    model = model.bfloat16() if workload.in_bfloat16 else model
    optimizer = _optimizer(workload, nn.optim, model)
    objective = _objective(
        workload, model, nn.functional, lambda y, x: tk.gradients(y, [x], create_graph=True)[0]
    )
    step = _step(workload, objective, optimizer, tk.no_grad)
    return tk.jit(step) if compiled else step, tk.Tensor


def pytorch(workload, compiled=False, channels_last=False, sparse=False):
    import torch

    def convert(array):
        tensor = torch.from_numpy(array)
        return tensor.to(memory_format=layout) if array.ndim == 4 else tensor

    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = _model(workload, torch.nn, torch.from_numpy, sparse=sparse).to(memory_format=layout)
    optimizer = _optimizer(workload, torch.optim, model, fused=True)
    objective = _objective(
        workload,
        model,
        torch.nn.functional,
        lambda y, x: torch.autograd.grad(y, x, create_graph=True)[0],
    )
    objective = torch.compile(objective) if compiled else objective
    return _step(workload, objective, optimizer, torch.no_grad), convert


def onnxruntime(workload):
    import onnxruntime as ort
    import torch

    model, file = _model(workload, torch.nn, torch.from_numpy), io.BytesIO()
    example, _ = next(workload.batches())
    torch.onnx.export(model, (torch.from_numpy(example),), file, input_names=["x"], dynamo=False)
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = ort.InferenceSession(file.getvalue(), options)
    return lambda x, t: session.run(None, {"x": x})[0].mean(), np.asarray


def jax(workload):
    import jax_engine

    return jax_engine.build(workload)


ENGINES = {
    "jit": lambda workload: ours(workload, compiled=True),
    "eager": lambda workload: ours(workload, compiled=False),
    "torch": pytorch,
    "torch.channels_last": lambda workload: pytorch(workload, channels_last=True),
    "torch.sparse": lambda workload: pytorch(workload, sparse=True),
    "torch.compile": lambda workload: pytorch(workload, compiled=True),
    "jax": jax,
    "onnxruntime": onnxruntime,
}


def peers_of(workload):
    """The other engines, without those that cannot run it or would repeat plain PyTorch."""
    suits = {
        "torch.channels_last": len(workload.batch) == 4,
        "torch.sparse": workload.layers[0][0] == "skipgram",
        "onnxruntime": not workload.trains,
    }
    return [name for name in ENGINES if name not in ("jit", "eager") and suits.get(name, True)]

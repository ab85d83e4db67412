"""Each engine's training step for a workload. A step takes a batch and returns the loss."""

import numpy as np
from workloads import LEARNING_RATES


def build_model(nn, layers):
    """`nn` is ours or `torch.nn`: the same code builds both."""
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

    kinds = {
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
    return nn.Sequential(*[kinds[kind](*sizes) for kind, *sizes in layers])


def _load(workload, model, convert):
    model = model.double() if workload.dtype == "float64" else model
    weights = workload.weights({name: tuple(p.shape) for name, p in model.named_parameters()})
    model.load_state_dict({name: convert(value) for name, value in weights.items()})
    return model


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

    model = _load(workload, build_model(nn, workload.layers), np.asarray)
    kind = nn.optim.Adam if workload.optimizer == "adam" else nn.optim.SGD
    optimizer = kind(model.parameters(), lr=LEARNING_RATES[workload.optimizer])
    objective = _objective(
        workload, model, nn.functional, lambda y, x: tk.gradients(y, [x], create_graph=True)[0]
    )
    step = _step(workload, objective, optimizer, tk.no_grad)
    return tk.jit(step) if compiled else step, tk.Tensor


def pytorch(workload, compiled):
    import torch

    model = _load(workload, build_model(torch.nn, workload.layers), torch.from_numpy)
    lr = LEARNING_RATES[workload.optimizer]
    if workload.optimizer == "adam":
        optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    objective = _objective(
        workload,
        model,
        torch.nn.functional,
        lambda y, x: torch.autograd.grad(y, x, create_graph=True)[0],
    )
    objective = torch.compile(objective) if compiled else objective
    return _step(workload, objective, optimizer, torch.no_grad), torch.from_numpy


def jax(workload):
    import jax_engine

    return jax_engine.build(workload)


ENGINES = {
    "jit": lambda workload: ours(workload, compiled=True),
    "eager": lambda workload: ours(workload, compiled=False),
    "torch": lambda workload: pytorch(workload, compiled=False),
    "torch.compile": lambda workload: pytorch(workload, compiled=True),
    "jax": jax,
}

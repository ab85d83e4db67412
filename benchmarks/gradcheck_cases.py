"""Planted bugs and correct functions, written once for every engine.

A case is `case(engine, rng) -> (function, input)`. An engine has `xp`, its array namespace,
`constant(array)`, `relu(x)`, `dropout(x)`, and `custom(name, forward, backward)`, which makes an
op of `forward(x)` with the rule `backward(grad, out, x)`.
"""

import functools

import numpy as np

import nn
import tinygrad_ko as tk

SIDE = 32
GUILTY = "planted"


class Ours:
    xp = tk
    relu = staticmethod(tk.relu)
    constant = staticmethod(np.asarray)

    @staticmethod
    def dropout(x):
        return nn.functional.dropout(x, 0.5)

    @staticmethod
    def custom(name, forward, backward):
        def function(x):
            return forward(x)

        function.__name__ = name
        op = tk.custom_op(function)
        op.vjp(backward)
        return op


def softsign(x):
    return x / (1 + abs(x))


def softsign_rule(grad, out, x):
    return grad / (1 + abs(x)) ** 2


def bug(name, engine, rng):
    """An op from 32 x 32 to 32 x 32 with the named mistake in its rule."""
    if name == "mean for sum":
        ones = engine.constant(np.ones((SIDE, SIDE)))
        return engine.custom(
            GUILTY, lambda x: x.sum(0) * ones, lambda grad, out, x: grad.mean(0) * ones
        )
    spoiled = np.ones(SIDE * SIDE)
    spoiled[rng.integers(spoiled.size)] = 1.01
    spoiled = engine.constant(spoiled.reshape(SIDE, SIDE))
    rules = {
        "wrong sign": lambda *given: -softsign_rule(*given),
        "transposed result": lambda *given: softsign_rule(*given).T,
        "incoming gradient ignored": lambda grad, out, x: softsign_rule(1, out, x),
        "scale off by 0.05%": lambda *given: softsign_rule(*given) * 1.0005,
        "one element in 1,024 off by 1%": lambda *given: softsign_rule(*given) * spoiled,
    }
    return engine.custom(GUILTY, softsign, rules[name])


def planted(name, setting, engine, rng):
    op, xp = bug(name, engine, rng), engine.xp
    vanishing = setting == "vanishing network"
    # With 32 units, this shrinks each layer as much as 0.01 does with 500.
    depth, std = (10, 0.04) if vanishing else (2, SIDE**-0.5)
    weights = [engine.constant(rng.normal(0, std, (SIDE, SIDE))) for _ in range(depth)]
    place, scale = rng.integers(depth - 1), 1e-7 if setting == "gradients of 1e-7" else 1.0

    def function(x):
        for layer, weight in enumerate(weights):
            x = xp.tanh(x @ weight)
            if layer == place:
                x = op(x)
        return xp.sin(x + 1).sum() * scale

    return function, rng.normal(size=(SIDE, SIDE))


BUGS = [
    "wrong sign",
    "transposed result",
    "mean for sum",
    "incoming gradient ignored",
    "scale off by 0.05%",
    "one element in 1,024 off by 1%",
]
SETTINGS = ["plain", "gradients of 1e-7", "vanishing network"]
PLANTED = {
    f"{name}, {setting}": functools.partial(planted, name, setting)
    for setting in SETTINGS
    for name in BUGS
}


def float32_input(engine, rng):
    return lambda x: engine.xp.tanh(x @ x.T).sum(), rng.normal(size=(4, 5)).astype(np.float32)


def kink(name, distance, engine, rng):
    xp, x = engine.xp, rng.normal(size=(4, 5))
    offsets = distance * rng.choice([-1, 1], 4)
    if name == "max":
        x[:, 0] = x[:, 1:].max(1) + offsets
    else:
        x[:, 0] = offsets
    op = {"relu": engine.relu, "abs": abs, "max": lambda x: xp.amax(x, 1)}
    return lambda x: xp.sin(op[name](x) + 1).sum(), x


def offset_input(engine, rng):
    return lambda x: engine.xp.sin(x).sum(), rng.normal(size=(4, 5)) + 1e8


def offset_output(engine, rng):
    return lambda x: engine.xp.sin(x).sum() + 1e8, rng.normal(size=(4, 5))


def near_zero(name, engine, rng):
    return lambda x: getattr(engine.xp, name)(x).sum(), rng.uniform(0.5, 2, (4, 5)) * 1e-7


def live_dropout(engine, rng):
    return lambda x: engine.xp.sin(engine.dropout(x)).sum(), rng.normal(size=(4, 5))


AT_KINKS = {
    f"{name} {place} a kink": functools.partial(kink, name, distance)
    for name in ("relu", "abs", "max")
    for place, distance in (("at", 0), ("1e-7 from", 1e-7))
}
SMOOTH = {
    "float32 input": float32_input,
    "1e8 added to the input": offset_input,
    "1e8 added to the output": offset_output,
    "log near 1e-7": functools.partial(near_zero, "log"),
    "sqrt near 1e-7": functools.partial(near_zero, "sqrt"),
    "live dropout": live_dropout,
}

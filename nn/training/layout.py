"""Dense networks described as JSON, so that a checkpoint alone is enough to build one again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from nn import init, layers
from nn.module import Module

ACTIVATIONS: dict[str, Callable[[], Module]] = {
    "sigmoid": layers.Sigmoid,
    "tanh": layers.Tanh,
    "relu": layers.ReLU,
    "leaky_relu": layers.LeakyReLU,
    "elu": layers.ELU,
    "gelu": layers.GELU,
    "silu": layers.SiLU,
}
#: Far above what trains on a CPU: 4 GB in float32, before gradients and the optimizer's state.
MAX_WEIGHTS = 10**9


def check_size(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise ValueError(f"These layers have {weights:,} weights, over the limit of a billion.")


def _as_name(text: str) -> str:
    return text.lower().replace("-", "_")


def activation(text: str) -> Callable[[], Module]:
    """The layer of that name."""
    if _as_name(text) not in ACTIVATIONS:
        raise ValueError(f"The activation is one of {', '.join(ACTIVATIONS)}; not {text!r}.")
    return ACTIVATIONS[_as_name(text)]


def initializer(text: str) -> init.Initializer:
    """The initializer of that name or, for a number, the Gaussian of that standard deviation."""
    if (name := _as_name(text)) in init.NAMES:
        return init.resolve(name)
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return init.normal(float(text))
    names = ", ".join(init.NAMES)
    raise ValueError(f"An initializer is a standard deviation or one of {names}; not {text!r}.")


def build_model(layout: Mapping[str, Any]) -> layers.Sequential:
    """Linear layers of `layout["sizes"]`, with its "activation", "dropout" and "init"."""
    shapes = list(itertools.pairwise(layout["sizes"]))
    check_size(sum(inputs * outputs for inputs, outputs in shapes))
    make_activation = activation(layout["activation"])
    parts: list[Module] = []
    for inputs, outputs in shapes:
        if parts:
            parts.append(make_activation())
            if layout["dropout"]:
                parts.append(layers.Dropout(layout["dropout"]))
        parts.append(layers.Linear(inputs, outputs, weight_init=initializer(layout["init"])))
    return layers.Sequential(*parts)

"""Finding the layers of any model by watching the ops of one forward pass.

A layer is an op that combines a weight matrix with the signal, together with the next activation.
So it makes no difference whether a model uses modules or functions for either.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Tensor, Value

_ACTIVATIONS = frozenset({
    "tanh", "sigmoid", "relu", "leaky_relu", "gelu", "silu", "elu", "selu", "softplus", "mish",
    "softsign", "hardtanh", "relu6", "clip", "maximum", "sin",
})  # fmt: skip
#: Ops that run a whole sequence, activation included. The hidden states are their first result.
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass(eq=False)
class Use:
    """One use of a weight."""

    name: str
    weight: Tensor
    product: Tensor
    output: Tensor  # of the activation, if there is one
    previous: Use | None  # the layer from which most of its input came
    activation: str | None = None

    def path(self) -> list[Use]:
        """The layers that carry the strongest signal from the input to this one."""
        uses = [self]
        while uses[-1].previous is not None:
            uses.append(uses[-1].previous)
        return uses[::-1]


class Watcher(tk.Observer):
    """Collects each `Use`."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.uses: list[Use] = []
        self.logits: dict[int, Tensor] = {}  # for each output of softmax
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._weights = {id(p): p for p in parameters.values() if p.ndim > 1}  # and their views
        self._sources: dict[int, Use] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._is_copying = False

    def source_of(self, tensor: Tensor) -> Use | None:
        return self._sources.get(id(tensor))

    def recorded(
        self, op: tk.Op, operands: Sequence[Value], params: dict[str, Any], results: list[Tensor]
    ) -> None:
        if not self._is_copying:
            results[0] = self._follow(op, operands, results[0])
            if use := self._sources.get(id(results[0])):
                self._sources.update((id(other), use) for other in results)
                self._alive += results

    def _follow(self, op: tk.Op, operands: Sequence[Value], result: Tensor) -> Tensor:
        arrays = [x for x in operands if getattr(x, "ndim", 0) > 0]
        weights = [self._weights[id(x)] for x in arrays if id(x) in self._weights]
        signals = [x for x in arrays if id(x) not in self._weights and id(x) not in self._names]
        carriers = [x for x in signals if id(x) in self._sources]
        if len(carriers) > 1:  # past a residual branch, the path follows the larger summand
            carriers.sort(key=lambda x: -np.linalg.norm(x.numpy().ravel()) / max(x.size, 1) ** 0.5)
        use = self._sources[id(carriers[0])] if carriers else None
        is_float = result.dtype.kind == "f" and result.size > 0
        if weights and signals and is_float and _is_layer(op, signals):
            name = self._names[id(weights[0])].removesuffix(".weight")
            use = Use(name, weights[0], result.requires_grad_(), result, use)
            use.activation = op.name if op.name in RECURRENT else None
            self.uses.append(use)
            result = self._stand_in(result)
        elif weights and use is None and result.ndim > 1:
            is_masked = op.family is tk.Family.ELEMENTWISE and result.shape == weights[0].shape
            if not signals or is_masked:
                self._weights[id(result)] = weights[0]
        elif use and not use.activation and _is_activation(op, arrays):
            use.activation, use.output = op.name, result.requires_grad_()
            result = self._stand_in(result)
        elif op.name == "softmax":
            self.logits[id(result)] = operands[0]
        if use is not None and is_float:
            self._sources[id(result)] = use
        self._alive.append(result)
        return result

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """A copy for the model to go on with, since it may write to that in place."""
        self._is_copying = True
        copy, self._is_copying = tensor * 1, False
        return copy

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        if id(value) in self._sources:
            self._sources[id(tensor)] = self._sources[id(value)]
            self._alive.append(tensor)


def _is_layer(op: tk.Op, signals: list[Value]) -> bool:
    """A product or a look-up; not adding a table of positions, or joining on a class token."""
    if op.family is tk.Family.LINEAR:
        return any(x.dtype.kind in "iu" for x in signals)
    return op.family in (tk.Family.BILINEAR, tk.Family.GENERAL)


def _is_activation(op: tk.Op, arrays: list[Value]) -> bool:
    return op.name == "prelu" or (op.name in _ACTIVATIONS and len(arrays) == 1)

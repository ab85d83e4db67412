"""When `fit` compiles: once the eager steps so far have been long enough to pay for it.

Compiled steps round differently. So that a resumed or extended run has the bits of a whole one, the
choice follows from the shapes of the past batches, and not from a clock or from the run's length.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tinygrad_ko import Shape, Tensor

#: The share of a run's time that compiling may take, even if it should gain nothing.
_AFFORDED = 0.25

# Estimates in seconds. The eager ones are low, so that in doubt compiling comes later.
_EAGER_STEP, _EAGER_NODE, _EAGER_ELEMENT, _EAGER_MULTIPLY_ADD = 1e-4, 1.6e-5, 8e-10, 1.5e-11
_COMPILER_START, _COMPILING_NODE = 0.18, 0.006
#: An axis is padded once it has had so many lengths. A second one is likely a last batch's.
_LENGTHS_THAT_VARY = 3


class Costs(NamedTuple):
    """Estimates for a training step. Only `eager_per_input` grows with the batch."""

    eager_fixed: float
    eager_per_input: float
    compiling: float


def costs_of(loss: Tensor, inputs: int) -> Costs:
    """From the graph behind `loss`, which was computed from this many input elements."""
    pending = [] if loss.grad_fn is None else [loss.grad_fn]
    seen, work = set(pending), 0.0
    while pending:
        node = pending.pop()
        parents = {parent for parent in node.inputs if parent is not None} - seen
        seen |= parents
        pending += parents
        size = math.prod(getattr(node.value, "shape", ()))
        sizes = [math.prod(arg.shape) for arg in node.args if getattr(arg, "ndim", 0) > 1]
        work += size * _EAGER_ELEMENT
        if len(sizes) > 1 and sizes[0] != size:  # exact for a product of matrices
            work += math.sqrt(size * sizes[0] * sizes[1]) * _EAGER_MULTIPLY_ADD
    fixed = _EAGER_STEP + len(seen) * _EAGER_NODE
    return Costs(fixed, work / max(inputs, 1), len(seen) * _COMPILING_NODE)


@dataclass
class Budget:
    """What a run has earned and spent, by kind of batch. All of it is JSON."""

    costs: Costs | None = None
    credit: float = -_COMPILER_START
    eager_seconds: dict[str, float] = field(default_factory=dict)
    #: The kinds that are compiled, each with what its steps add to `credit`.
    compiled: dict[str, float] = field(default_factory=dict)
    #: The families for which a second kind has been paid for.
    prepaid: list[str] = field(default_factory=list)
    #: The first few lengths of each axis of each function's batches.
    lengths: dict[str, list[int]] = field(default_factory=dict)
    #: The functions that `jit` cannot pad.
    unpadded: list[str] = field(default_factory=list)

    def padding(self, name: str, shapes: Sequence[Shape]) -> dict[tuple[int, int], int]:
        """Note a batch, and give the `pad` for `jit`: about a fifth of each length that varies."""
        pad = {}
        for array, shape in enumerate(() if name in self.unpadded else shapes):
            for axis, length in enumerate(shape):
                seen = self.lengths.setdefault(f"{name} {array} {axis}", [])
                if len(seen) < _LENGTHS_THAT_VARY and length not in seen:
                    seen.append(length)
                if len(seen) == _LENGTHS_THAT_VARY:
                    pad[array, axis] = 1 << max(max(seen).bit_length() - 3, 0)
        return pad

    def admits(self, kind: str, family: str | None, inputs: int, weight: float) -> bool:
        """Count one step, of `weight` times a training step's work, and say if it is compiled.

        A kind that has a `family` pays for two, and the next kind of that family comes free.
        """
        if kind in self.compiled:
            self.credit += self.compiled[kind]
            return True
        if self.costs is None:
            return False
        fixed, per_input, compiling = self.costs
        seconds, price = weight * (fixed + per_input * inputs), weight * compiling
        self.credit += _AFFORDED * seconds
        self.eager_seconds[kind] = self.eager_seconds.get(kind, 0.0) + seconds
        price *= 1 if family is None else 2
        if family is not None and family in self.prepaid:
            self.prepaid.remove(family)
        elif min(self.credit, self.eager_seconds[kind]) >= price:  # a rare shape never gets there
            self.credit -= price
            self.prepaid += [] if family is None else [family]
        else:
            return False
        self.compiled[kind] = _AFFORDED * seconds
        del self.eager_seconds[kind]
        return True


class Unlimited(Budget):
    """For `compile=True`."""

    def admits(self, kind: str, family: str | None, inputs: int, weight: float) -> bool:
        return True

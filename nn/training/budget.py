"""When `fit` compiles: once the eager steps so far have been long enough to pay for it.

Compiled steps round differently. So that a resumed or extended run has the bits of a whole one, the
choice follows from the shapes of the past batches and from the length of an epoch, and not from a
clock or from the run's length.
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
#: The share of an eager step that a padded one is taken to save.
_SAVED_BY_PADDING = 0.6
#: Buckets are so wide that one more would take about this many steps to repay its compiling.
_STEPS_A_BUCKET = 110


class Costs(NamedTuple):
    """Estimates for a training step. Only `eager_per_input` grows with the batch."""

    eager_fixed: float
    eager_per_input: float
    compiling: float

    @property
    def compiling_padded(self) -> float:
        """It takes more traces."""
        return _COMPILER_START + 1.2 * self.compiling

    def seconds(self, inputs: int) -> float:
        return self.eager_fixed + self.eager_per_input * inputs


class Kind(NamedTuple):
    """The batches that share their compiled code."""

    name: str
    #: A kind that has one pays for two, and the next kind of that family comes free.
    family: str | None
    inputs: int
    pad: tuple[tuple[tuple[int, int], int], ...]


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
    #: For each axis of each function's batches, its first lengths, and its multiple if it varies.
    lengths: dict[str, list[int]] = field(default_factory=dict)
    multiples: dict[str, int] = field(default_factory=dict)
    #: The functions that `jit` cannot pad.
    unpadded: list[str] = field(default_factory=list)
    #: An epoch's batches, until what padding will save on them has become an `advance`.
    foreseen: int = 0
    advance: float = 0

    def padding(self, name: str, shapes: Sequence[Shape]) -> dict[tuple[int, int], int]:
        """Note a batch, and give the `pad` for `jit`."""
        pad = {}
        for array, shape in enumerate(() if name in self.unpadded else shapes):
            for axis, length in enumerate(shape):
                seen = self.lengths.setdefault(key := f"{name} {array} {axis}", [])
                if key not in self.multiples and length not in seen:
                    seen.append(length)
                    if len(seen) > 1 + (axis == 0):  # a second number of rows is the last batch's
                        self.multiples[key] = self._multiple(length, sum(map(math.prod, shapes)))
                if key in self.multiples:
                    pad[array, axis] = self.multiples[key]
        return pad

    def _multiple(self, length: int, inputs: int) -> int:
        """The quicker a step is against compiling, the more padding it can afford."""
        share = 1 / 3
        if self.costs is not None:
            share = self.costs.compiling_padded / self.costs.seconds(inputs) / _STEPS_A_BUCKET
        return 1 << max(int(min(length * share, max(length, 64))).bit_length() - 1, 0)

    def admits(self, kind: Kind, weight: float) -> bool:
        """Count one step, of `weight` times a training step's work, and say if it is compiled."""
        if kind.name in self.compiled:
            self.credit += self.compiled[kind.name]
            return True
        if self.costs is None:
            return False
        seconds, price = weight * self.costs.seconds(kind.inputs), weight * self.costs.compiling
        self.credit += _AFFORDED * seconds
        waited = self.eager_seconds[kind.name] = self.eager_seconds.get(kind.name, 0.0) + seconds
        if kind.pad:
            price = weight * self.costs.compiling_padded
            self.advance += _SAVED_BY_PADDING * self.foreseen * seconds * (weight == 1)
            self.foreseen *= weight != 1
        elif kind.family is not None:
            price *= 2
        if kind.pad and self.advance >= price:
            self.advance -= price
        elif kind.family is not None and kind.family in self.prepaid:
            self.prepaid.remove(kind.family)
        elif min(self.credit, waited) >= price:  # a rare shape never gets there
            self.credit -= price
            self.prepaid += [] if kind.family is None else [kind.family]
        else:
            return False
        self.compiled[kind.name] = _AFFORDED * seconds
        del self.eager_seconds[kind.name]
        return True


class Unlimited(Budget):
    """For `compile=True`."""

    def admits(self, kind: Kind, weight: float) -> bool:
        return True

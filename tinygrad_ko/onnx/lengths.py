"""Integers that depend on the lengths of the inputs' axes.

A Program has fixed shapes. So the function is traced at a few sizes, and each integer that differs
between the traces is fitted as a sum of products of the lengths. More traces check the fit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: A length for each axis that may vary.
Sizes = tuple[int, ...]
#: The numbers of the varying axes whose lengths are multiplied. The empty product is 1.
Product = tuple[int, ...]


class CannotVary(Exception):
    """The function does something that holds only for one size. The message says what."""


@dataclass(frozen=True)
class Length:
    """A sum of products of varying lengths, each with its factor. It can be added to."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: int | Length) -> int | Length:
        factors = dict(self.terms)
        for product, factor in other.terms if isinstance(other, Length) else [((), other)]:
            factors[product] = factors.get(product, 0) + factor
        return _simplest(factors)

    __radd__ = __add__

    def __neg__(self) -> Length:
        return Length(tuple((product, -factor) for product, factor in self.terms))

    def __sub__(self, other: int | Length) -> int | Length:
        return self + -other

    def __rsub__(self, other: int) -> int | Length:
        return -self + other

    def __index__(self) -> int:
        raise CannotVary("needs a fixed length")


def _simplest(factors: dict[Product, int]) -> int | Length:
    terms = tuple(sorted((product, factor) for product, factor in factors.items() if factor))
    return Length(terms) if any(product for product, _ in terms) else factors.get((), 0)


class Fit:
    """The sizes to trace at, and what the traces have in common."""

    def __init__(self, base: Sizes, steps: Sizes, checks: Sequence[Sizes] = ()) -> None:
        self._base, self._steps = base, steps  # each step is 1 or -1
        axes = range(len(base))
        self._products = [x for n in range(len(base) + 1) for x in itertools.combinations(axes, n)]
        #: The corners of a unit box, a point beyond it, and `checks`.
        self.sizes = [self._moved([axis in x for axis in axes]) for x in self._products]
        if base:
            self.sizes.append(self._moved([3 if step > 0 else 2 for step in steps]))
        self.sizes += checks

    def _moved(self, counts: Sequence[int]) -> Sizes:
        return tuple(n + s * c for n, s, c in zip(self._base, self._steps, counts, strict=True))

    def merged(self, values: Sequence[Any]) -> Any:
        """One value for those of all the traces, with a `Length` for each integer that varies."""
        first = values[0]
        if any(type(value) is not type(first) for value in values):
            raise CannotVary("is called with other arguments")
        if type(first) is slice:
            return slice(*self.merged([(x.start, x.stop, x.step) for x in values]))
        if type(first) is tuple and len(set(map(len, values))) == 1:
            return tuple(map(self.merged, zip(*values, strict=True)))
        if all(value == first or value != value for value in values[1:]):
            return first
        if isinstance(first, int | np.integer):
            return self._fitted(list(map(int, values)))
        raise CannotVary("uses a number that Python computed from a length")

    def _fitted(self, values: list[int]) -> int | Length:
        table = [
            [math.prod(sizes[axis] for axis in product) for product in self._products]
            for sizes in self.sizes
        ]
        count = len(self._products)
        factors = np.linalg.solve(table[:count], values[:count]).round().astype(np.int64)
        if (np.array(table) @ factors).tolist() != values:
            raise CannotVary("uses a number that is no sum or product of lengths")
        return _simplest(dict(zip(self._products, factors.tolist(), strict=True)))

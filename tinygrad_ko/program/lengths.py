"""Numbers that depend on the lengths of the inputs' axes.

A Program has fixed shapes. So the function is traced at a few sizes, and each integer that differs
between the traces is fitted as a sum of products of the lengths. More traces check the fit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

#: A length for each axis that may vary.
Sizes = tuple[int, ...]
#: The numbers of the varying axes whose lengths are multiplied. The empty product is 1.
Product = tuple[int, ...]
#: A float may be one of these powers of a `Length`: a mean has -1, and a scaled product -0.5.
_POWERS = (1, -1, 2, -2, 0.5, -0.5)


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


def value_at(value: Any, sizes: Sizes) -> Any:
    """What `Fit.merged` gave, with the number at `sizes` in the place of each `Length`."""
    if type(value) is Length:
        return sum([factor * _product(axes, sizes) for axes, factor in value.terms])
    if type(value) is slice:
        return slice(*value_at((value.start, value.stop, value.step), sizes))
    return tuple([value_at(x, sizes) for x in value]) if type(value) is tuple else value


def _product(axes: Product, sizes: Sizes) -> int:
    return math.prod([sizes[axis] for axis in axes])


class Fit:
    """The sizes to trace at, and what the traces have in common."""

    def __init__(self, base: Sizes, steps: Sizes, checks: Sequence[Sizes] = ()) -> None:
        axes = range(len(base))
        self._products = [x for n in range(len(base) + 1) for x in itertools.combinations(axes, n)]
        #: The corners of the box that reaches `steps` from `base`, and then `checks`.
        self.sizes = [tuple(base[i] + steps[i] * (i in x) for i in axes) for x in self._products]
        self.sizes += checks
        self._table = np.array([self._terms(sizes) for sizes in self.sizes])

    def _terms(self, sizes: Sizes) -> list[int]:
        return [_product(product, sizes) for product in self._products]

    def _solved(self, values: Any) -> Any:
        """The factors that give `values` at the corners."""
        count = len(self._products)
        return np.linalg.solve(self._table[:count], values[:count])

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
        with np.errstate(invalid="ignore"):
            factors = self._solved(values).round().astype(np.int64)
        if (self._table @ factors).tolist() != values:
            raise CannotVary("uses a number that is no sum or product of lengths")
        return _simplest(dict(zip(self._products, factors.tolist(), strict=True)))

    def formula(self, values: Sequence[Any]) -> Callable[[Sizes], Any]:
        """A function that gives each trace's number. It may be a float, such as 1 / length."""
        first = values[0]
        if all(value == first or value != value for value in values[1:]):
            return lambda sizes: first
        if not isinstance(first, float | np.floating):
            length = self.merged(values)
            return lambda sizes: value_at(length, sizes)
        tolerance, found = 16 * np.finfo(first).eps, np.array(values, float)
        if all(map(float.is_integer, found)):
            with suppress(CannotVary):
                return self.formula(list(map(int, found)))
        sign = -1 if first < 0 else 1

        def fitted(shift: int, power: float) -> Callable[[Sizes], Any]:
            factors = self._solved((sign * found - shift) ** (1 / power))
            return lambda sizes: sign * (np.dot(self._terms(sizes), factors) ** power + shift)

        def error(formula: Callable[[Sizes], Any]) -> float:
            misses = abs([*map(formula, self.sizes)] - found)
            return float(np.nan_to_num(np.where(misses, misses / abs(found), 0), nan=np.inf).max())

        with np.errstate(all="ignore"):  # the last candidate is n / (n - 1)
            best = min([*[fitted(0, power) for power in _POWERS], fitted(1, -1)], key=error)
            if error(best) <= tolerance:
                return best
        raise CannotVary("uses a number that Python computed from a length")

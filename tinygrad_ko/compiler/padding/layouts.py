"""Where the true elements lie along an axis of a padded array.

An axis is a product of factors. Each is padded at its end, so after (batch, length) has been
merged into one axis, true elements and padding take turns.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence

from tinygrad_ko.core.types import Shape

#: One length, as each trace has it. The first trace is the longest, to which the others are padded.
Factor = tuple[int, ...]
#: The factors of an axis, outermost first. With one, the true elements are the first.
Layout = tuple[Factor, ...]


def varies(*factors: Factor) -> bool:
    return any(min(factor) != factor[0] for factor in factors)


def total(layout: Layout) -> Factor:
    """The true length of the axis in each trace."""
    return tuple(map(math.prod, zip(*layout, strict=True)))


def compact(shapes: Sequence[Shape]) -> tuple[Layout, ...]:
    """For an array with these shapes in the traces, all padding at the end of each axis."""
    return tuple([(factor,) for factor in zip(*shapes, strict=True)])


def _joined(factors: Iterable[Factor]) -> list[Factor]:
    """A factor that never changes has no padding, and so can be a part of the one before it."""
    joined: list[Factor] = []
    for factor in factors:
        if joined and (not varies(factor) or set(joined[-1]) == {1}):
            factor = tuple(map(operator.mul, joined.pop(), factor))
        joined.append(factor)
    return joined


def flattened(layouts: Iterable[Layout]) -> Layout:
    return tuple(_joined(factor for layout in layouts for factor in layout))


def regrouped(layouts: Sequence[Layout], wanted: Sequence[Layout]) -> tuple[Layout, ...] | None:
    """The layouts after a reshape to the lengths `wanted`; None if elements would have to move."""
    pending, result = list(flattened(layouts))[::-1], []
    for axis in wanted:
        left, factors = total(axis), []
        while left[0] > 1:
            factor = pending.pop()
            if factor[0] > left[0]:  # only a constant inner part can be split off
                inner = factor[0] // left[0]
                if factor != tuple([n * inner for n in left]):
                    return None
                pending.append((inner,) * len(left))
                factor = left
            if any(map(operator.mod, left, factor)):
                return None
            factors.append(factor)
            left = tuple(map(operator.floordiv, left, factor))
        if varies(left) or max(left) > 1:
            return None
        result.append(tuple(_joined(factors)) or axis)
    return tuple(result)

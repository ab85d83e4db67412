"""Hypothesis strategies for Tensors, shapes and axes. Failures shrink to small, round examples."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Shape

try:
    from hypothesis import strategies as st
    from hypothesis.extra import numpy as hnp
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("These strategies need Hypothesis: pip install hypothesis") from error


@dataclass(frozen=True)
class Domain:
    """The numbers from `low` to `high` that are at least `margin` from each point in `avoid`.

    Examples:
        >>> tk.testing.strategies.Domain(-1, 1, avoid=(0,), margin=0.25).intervals()
        [(-1, -0.25), (0.25, 1)]
    """

    low: float = -3.0
    high: float = 3.0
    avoid: tuple[float, ...] = ()
    margin: float = 0.05

    def __post_init__(self) -> None:
        if not np.isfinite([self.low, self.high]).all() or not self.intervals():
            raise ValueError(f"{self} must have finite bounds, and numbers between them.")

    def intervals(self) -> list[tuple[float, float]]:
        """The intervals that are left between the avoided points."""
        points = [-np.inf, *sorted(self.avoid), np.inf]
        pieces = [
            (max(self.low, left + self.margin), min(self.high, right - self.margin))
            for left, right in itertools.pairwise(points)
        ]
        return [(low, high) for low, high in pieces if low <= high]

    def numbers(self) -> st.SearchStrategy[float]:
        """Single numbers of this domain."""
        nearest_first = sorted(self.intervals(), key=lambda ends: (min(map(abs, ends)), -ends[1]))
        return st.one_of([st.floats(*ends, allow_subnormal=False) for ends in nearest_first])


REALS = Domain()
#: For `log`, `sqrt` and powers.
POSITIVE = Domain(0.1, 4.0)
#: For divisors, and to stay off the kink of `relu` or `abs`.
NONZERO = Domain(avoid=(0.0,), margin=0.1)
#: For `arcsin` and `arctanh`.
UNIT = Domain(-0.9, 0.9)
PROBABILITIES = Domain(0.05, 0.95)

#: Hypothesis draws up to this many elements one by one. A larger array comes from a drawn seed.
_MAX_DRAWN = 128

_Shapes = int | Shape | st.SearchStrategy[Shape] | None


def shapes(
    min_dims: int = 0, max_dims: int = 3, min_side: int = 1, max_side: int = 4
) -> st.SearchStrategy[Shape]:
    """A strategy for small shapes.

    Args:
        min_dims: The least number of axes.
        max_dims: The greatest number of axes.
        min_side: The least length of an axis. Pass 0 for empty shapes too.
        max_side: The greatest length of an axis.

    Examples:
        >>> from hypothesis import find
        >>> find(tk.testing.strategies.shapes(), lambda shape: len(shape) == 2)
        (1, 1)
    """
    return hnp.array_shapes(
        min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    )


def broadcastable_shapes(
    count: int = 2, min_dims: int = 0, max_dims: int = 3, min_side: int = 1, max_side: int = 4
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """A strategy for tuples of `count` shapes that broadcast together.

    The other arguments are those of `shapes`.

    Examples:
        >>> from hypothesis import find
        >>> find(tk.testing.strategies.broadcastable_shapes(3), lambda shapes: True)
        ((), (), ())
    """
    return hnp.mutually_broadcastable_shapes(
        num_shapes=count, min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    ).map(lambda drawn: drawn.input_shapes)


def axes(ndim: int, none: bool = True, tuples: bool = True) -> st.SearchStrategy[Any]:
    """A strategy for the values of `axis=`, with integers of either sign.

    Args:
        ndim: The number of axes of the array.
        none: Whether to draw None too.
        tuples: Whether to draw tuples of axes too.

    Examples:
        >>> from hypothesis import find
        >>> find(tk.testing.strategies.axes(2, none=False, tuples=False), lambda axis: axis < 0)
        -1
    """
    choices: list[st.SearchStrategy[Any]] = [st.none()] if none else []
    if ndim:
        choices.append(st.integers(-ndim, ndim - 1))
    if tuples:
        choices.append(hnp.valid_tuple_axes(ndim))
    return st.one_of(choices)


def arrays(
    shape: _Shapes = None,
    domain: Domain = REALS,
    dtype: DTypeLike = np.float64,
    gap: float = 0.0,
) -> st.SearchStrategy[Array]:
    """A strategy for ndarrays.

    Args:
        shape: A shape or a strategy for shapes. By default, it is `shapes()`.
        domain: The numbers to draw from.
        dtype: The dtype of the arrays.
        gap: The least distance between two elements, so that `max` and `sort` meet no ties.

    Examples:
        >>> from hypothesis import find
        >>> find(tk.testing.strategies.arrays((28, 28)), lambda x: True).shape
        (28, 28)
    """
    numbers, grid = domain.numbers(), np.zeros(0)
    if gap:
        for low, high in domain.intervals():  # an avoided point may leave less than `gap` between
            grid = np.append(grid, np.arange(max(low, grid.max(initial=-np.inf) + gap), high, gap))
        numbers = st.sampled_from(sorted(grid.tolist(), key=abs))

    def seeded(shape: Shape, seed: int) -> Array:
        rng = np.random.default_rng(seed)
        if gap:
            return rng.choice(grid, shape, replace=False)
        lows, highs = np.array(domain.intervals()).T
        pieces = rng.integers(len(lows), size=shape)
        return np.asarray(rng.uniform(lows[pieces], highs[pieces]))

    def of_shape(given: int | Shape) -> st.SearchStrategy[Array]:
        shape = (given,) if isinstance(given, int) else tuple(given)
        size = math.prod(shape)
        if gap and size > grid.size:
            raise ValueError(f"{domain} has no room for {size} elements that are {gap} apart.")
        if size > _MAX_DRAWN:
            return st.integers(0, 2**32).map(lambda seed: seeded(shape, seed))
        # Without a fill value: an array that is mostly one number would hide a transposed gradient.
        return hnp.arrays(np.float64, shape, elements=numbers, fill=st.nothing(), unique=bool(gap))

    shape = shapes() if shape is None else shape
    drawn = shape.flatmap(of_shape) if isinstance(shape, st.SearchStrategy) else of_shape(shape)
    return drawn.map(lambda array: array.astype(dtype))


def tensors(
    shape: _Shapes = None,
    domain: Domain = REALS,
    dtype: DTypeLike = np.float64,
    gap: float = 0.0,
    requires_grad: bool = True,
) -> st.SearchStrategy[Tensor]:
    """A strategy for Tensors, which by default require a gradient.

    The other arguments are those of `arrays`.

    Examples:
        >>> from hypothesis import find
        >>> find(tk.testing.strategies.tensors(2), lambda x: True)
        Tensor([0., 0.], requires_grad=True)
    """
    return arrays(shape, domain, dtype, gap).map(lambda array: Tensor(array, requires_grad))


def broadcastable_tensors(
    *domains: Domain, dtype: DTypeLike = np.float64, requires_grad: bool = True
) -> st.SearchStrategy[tuple[Tensor, ...]]:
    """A strategy for tuples of Tensors that broadcast together.

    Args:
        *domains: One for each Tensor. By default, there are two Tensors of `REALS`.
        dtype: The dtype of the Tensors.
        requires_grad: Whether they require a gradient.

    Examples:
        >>> from hypothesis import find
        >>> x, y = find(tk.testing.strategies.broadcastable_tensors(), lambda pair: True)
        >>> (x + y).shape
        ()
    """
    domains = domains or (REALS, REALS)

    def of_shapes(drawn: tuple[Shape, ...]) -> st.SearchStrategy[tuple[Tensor, ...]]:
        pairs = zip(drawn, domains, strict=True)
        return st.tuples(*(tensors(*pair, dtype, requires_grad=requires_grad) for pair in pairs))

    return broadcastable_shapes(len(domains)).flatmap(of_shapes)

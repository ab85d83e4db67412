"""Hypothesis strategies for Tensors, shapes and axes. Failures shrink to small, round examples."""

from __future__ import annotations

import itertools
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
    """The numbers from `low` to `high` that are at least `margin` from each point in `avoid`."""

    low: float = -3.0
    high: float = 3.0
    avoid: tuple[float, ...] = ()
    margin: float = 0.05

    def __post_init__(self) -> None:
        if not np.isfinite([self.low, self.high]).all() or not self.intervals():
            raise ValueError(f"{self} must have finite bounds, and numbers between them.")

    def intervals(self) -> list[tuple[float, float]]:
        """The stretches that are left between the avoided points."""
        points = [-np.inf, *sorted(self.avoid), np.inf]
        stretches = [
            (max(self.low, left + self.margin), min(self.high, right - self.margin))
            for left, right in itertools.pairwise(points)
        ]
        return [(low, high) for low, high in stretches if low <= high]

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

_Shapes = int | Shape | st.SearchStrategy[Shape] | None


def shapes(
    min_dims: int = 0, max_dims: int = 3, min_side: int = 1, max_side: int = 4
) -> st.SearchStrategy[Shape]:
    """Small shapes, from () up. Pass `min_side=0` for empty ones too."""
    return hnp.array_shapes(
        min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    )


def broadcastable_shapes(
    count: int = 2, min_dims: int = 0, max_dims: int = 3, min_side: int = 1, max_side: int = 4
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """Tuples of `count` shapes that broadcast together."""
    return hnp.mutually_broadcastable_shapes(
        num_shapes=count, min_dims=min_dims, max_dims=max_dims, min_side=min_side, max_side=max_side
    ).map(lambda drawn: drawn.input_shapes)


def axes(ndim: int, none: bool = True, tuples: bool = True) -> st.SearchStrategy[Any]:
    """Values for `axis=` with `ndim` axes: integers of either sign, None and tuples."""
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
    """ndarrays of a shape, or of a strategy for shapes, with elements from `domain`.

    With `gap`, no two elements are closer than that: `max` and `sort` then meet no ties.
    """
    numbers = domain.numbers()
    if gap:
        grid = np.concatenate([np.arange(a, b, gap) for a, b in domain.intervals()])
        numbers = st.sampled_from(sorted(grid.tolist(), key=abs))
    drawn = hnp.arrays(
        np.float64,
        shapes() if shape is None else shape,
        elements=numbers,
        fill=st.nothing(),  # an array that is mostly one value would hide a transposed gradient
        unique=bool(gap),
    )
    return drawn.map(lambda array: array.astype(dtype))


def tensors(
    shape: _Shapes = None,
    domain: Domain = REALS,
    dtype: DTypeLike = np.float64,
    gap: float = 0.0,
    requires_grad: bool = True,
) -> st.SearchStrategy[Tensor]:
    """Like `arrays`, but Tensors."""
    return arrays(shape, domain, dtype, gap).map(lambda array: Tensor(array, requires_grad))


def broadcastable_tensors(
    *domains: Domain, dtype: DTypeLike = np.float64, requires_grad: bool = True
) -> st.SearchStrategy[tuple[Tensor, ...]]:
    """Tuples of Tensors that broadcast together: one for each domain, by default two of `REALS`."""
    domains = domains or (REALS, REALS)

    def of_shapes(drawn: tuple[Shape, ...]) -> st.SearchStrategy[tuple[Tensor, ...]]:
        pairs = zip(drawn, domains, strict=True)
        return st.tuples(*(tensors(*pair, dtype, requires_grad=requires_grad) for pair in pairs))

    return broadcastable_shapes(len(domains)).flatmap(of_shapes)

"""Padded arrays, and the few things that are done to them: masking, and moving their elements.

Padding may hold any value. All that depends on the true lengths, be it a mask, an index or a
number, is a further input of the Program, which NumPy computes once for each length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.padding.layouts import Factor, Layout, compact, total, varies
from tinygrad_ko.core.types import Array, Value
from tinygrad_ko.ops.elementwise import astype, where
from tinygrad_ko.ops.indexing import take
from tinygrad_ko.ops.shapes import broadcast
from tinygrad_ko.program.ir import Program, Var
from tinygrad_ko.program.lengths import CannotVary, Fit, Sizes, value_at
from tinygrad_ko.program.rewrite import Rewriter

#: Gives an array for the true lengths. Its shape and its dtype are the same for all.
Derivation = Callable[[Sizes], Array]


class Padded(NamedTuple):
    var: Var
    layouts: tuple[Layout, ...]  # one for each axis


class Masker(Rewriter):
    def __init__(self, program: Program, fit: Fit) -> None:
        super().__init__(program)
        self.fit = fit
        #: The further inputs, each with what gives its value.
        self.derived: dict[Var, Derivation] = {}
        self._by_values: dict[Hashable, Var] = {}
        self._length = functools.cache(fit.merged)

    def one(self, function: Callable[..., Value], *operands: Var) -> Var:
        """`emit`, for a function with one result."""
        return self.emit(lambda *values: [function(*values)], operands)[0]

    def derive(self, derivation: Derivation) -> Var:
        values = list(map(derivation, self.fit.sizes))
        key = values[0].shape, values[0].dtype, *[x.tobytes() for x in values]
        if key not in self._by_values:
            self._by_values[key] = var = self.new_var(values[0].shape, values[0].dtype)
            self.derived[var] = derivation
        return self._by_values[key]

    def number(self, values: Sequence[Any], dtype: Any) -> Var:
        """A number of which each trace has another value."""
        formula = self.fit.formula(values)
        return self.derive(lambda sizes: np.array(formula(sizes), dtype))

    def checked(self, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
        """`layouts`, if each factor follows from the lengths and fits into its padded size."""
        for factor in [factor for layout in layouts for factor in layout]:
            if max(factor) > factor[0] or min(factor) == 0 < factor[0]:
                raise CannotVary("has an axis that vanishes, or that shrinks as a length grows")
            self._length(factor)
        return layouts

    def positions(self, layout: Layout) -> Derivation:
        """Those of the true elements along a padded axis, in their order."""
        lengths = list(map(self._length, layout))

        def positions(sizes: Sizes) -> Array:
            found = np.zeros(1, np.intp)
            for factor, length in zip(layout, lengths, strict=True):
                found = (found[:, None] * factor[0] + np.arange(value_at(length, sizes))).ravel()
            return found

        return positions

    def flags(self, size: int, positions: Derivation) -> Var:
        """A vector of `size` booleans that are true at `positions`."""
        return self.derive(_placed(size, positions, lambda sizes: np.array(True)))

    def mask(self, layout: Layout) -> Var:
        return self.flags(total(layout)[0], self.positions(layout))

    def masked(self, x: Padded, axes: Iterable[int], fill: Any) -> Padded:
        """`x` with `fill` in the padding of `axes`."""
        for axis in axes:
            if varies(*x.layouts[axis]):
                x = x._replace(var=self._where(self.mask(x.layouts[axis]), x.var, axis, fill))
        return x

    def _where(self, flags: Var, var: Var, axis: int, fill: Any) -> Var:
        key, other = (..., *[None] * (len(var.shape) - axis - 1)), np.array(fill, var.dtype)
        return self.one(lambda flags, x: either(flags[key], x, other), flags, var)

    def moved(
        self,
        x: Padded,
        axis: int,
        layout: Layout,
        sources: Derivation,
        targets: Derivation | None = None,
    ) -> Padded:
        """The elements at `sources`, as a whole axis of `layout`, or at `targets` among zeros."""
        size = total(layout)[0]
        index = self.derive(_placed(size, targets or self.positions(layout), sources))
        var = self.one(lambda x, index: take(x, index, axis), x.var, index)
        var = var if targets is None else self._where(self.flags(size, targets), var, axis, 0)
        return Padded(var, (*x.layouts[:axis], layout, *x.layouts[axis + 1 :]))

    def relaid(self, x: Padded, axis: int, layout: Layout) -> Padded:
        """The same true elements, in another layout along `axis`."""
        if x.layouts[axis] == layout:
            return x
        if total(x.layouts[axis]) != total(layout):
            raise CannotVary("broadcasts an axis only at some lengths")
        return self.moved(x, axis, layout, self.positions(x.layouts[axis]))

    def compacted(self, x: Padded, axes: Iterable[int] | None = None) -> Padded:
        """`x` with its padding at the end of `axes`, by default of all."""
        for axis in range(len(x.layouts)) if axes is None else axes:
            x = self.relaid(x, axis, (total(x.layouts[axis]),))
        return x

    def aligned(
        self, arrays: Sequence[Padded], labels: Sequence[Sequence[Any]] | None = None
    ) -> tuple[list[Padded], dict[Any, Layout]]:
        """`arrays` with one layout for all axes of a label, and those layouts.

        By default the labels are the negative numbers of the axes, as in broadcasting.
        """
        labels = labels or [range(-len(x.layouts), 0) for x in arrays]
        chosen: dict[Any, Layout] = {}
        for x, own in zip(arrays, labels, strict=True):
            for label, layout in zip(own, x.layouts, strict=True):
                if varies(*layout) and len(layout) > len(chosen.get(label, ())):
                    chosen[label] = layout
        results = []
        for x, own in zip(arrays, labels, strict=True):
            for axis, label in enumerate(own):
                if label in chosen and x.var.shape[axis] > 1:
                    x = self.relaid(x, axis, chosen[label])
            results.append(x)
        return results, chosen

    def varying_constant(self, var: Var, values: Sequence[Array]) -> Padded:
        """A constant of which each trace has another value, such as a mask or a range."""
        longest, layouts = values[0], self.checked(compact([x.shape for x in values]))
        if all(x.tobytes() == longest[tuple(map(slice, x.shape))].tobytes() for x in values):
            return Padded(var, layouts)
        starts = [x.flat[0] for x in values]
        if all(x.tobytes() == x.flat[0].tobytes() * x.size for x in values):
            number = self.number(starts, var.dtype)
            return Padded(self.one(lambda x: broadcast(x, shape=var.shape), number), layouts)
        if var.dtype.kind not in "iu":
            raise CannotVary("uses an array that was computed from a length")
        found = self.number(starts, var.dtype)
        for axis, steps in enumerate(zip(*map(_steps_of, values), strict=True)):
            counts = np.arange(var.shape[axis], dtype=var.dtype)
            counts = counts.reshape(-1, *[1] * (len(var.shape) - axis - 1))
            step = self.number(steps, var.dtype)
            found = self.one(lambda x, step, counts=counts: x + step * counts, found, step)
        return Padded(found, layouts)


def either(flags: Value, x: Value, other: Value) -> Value:
    """`where`, in the dtype of `x`. On its own, it would widen bfloat16."""
    chosen = where(flags, x, other)
    return chosen if chosen.dtype == x.dtype else astype(chosen, x.dtype)


def _placed(size: int, positions: Derivation, values: Derivation) -> Derivation:
    def placed(sizes: Sizes) -> Array:
        given = values(sizes)
        result = np.zeros(size, given.dtype)
        result[positions(sizes)] = given
        return result

    return placed


def _steps_of(array: Array) -> Factor:
    """By how much an array of integers rises along each axis, if it does so evenly."""
    steps = [np.diff(array, axis=axis) for axis in range(array.ndim)]
    if any(x.size and x.min() != x.max() for x in steps):
        raise CannotVary("uses an array that was computed from a length")
    return tuple([int(x.flat[0]) if x.size else 0 for x in steps])

"""A padded Program, with what a call needs around it: padded inputs and cropped outputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.padding.buckets import Bucket, Shapes
from tinygrad_ko.compiler.padding.rewriting import Padder
from tinygrad_ko.core.types import Array, Shape
from tinygrad_ko.program.ir import Program
from tinygrad_ko.program.lengths import Fit, value_at


class Extents(NamedTuple):
    """What follows from one call's true lengths."""

    derived: list[Array]  # the further inputs
    crops: dict[int, Any]  # for each output that has padding, the index of its true elements
    measured: tuple[int, ...]


class PaddedProgram:
    """`traces` are those at `fit.sizes`. Each has `measured` some lengths that a call needs."""

    def __init__(
        self, traces: Sequence[Program], fit: Fit, bucket: Bucket, measured: Sequence[Shape] = ((),)
    ) -> None:
        padder = Padder(traces, fit)
        self.program, self.bucket, self.derived = padder.run(), bucket, padder.derived
        #: The variables of the longest trace whose values depend on a length.
        self.dependent = padder.dependent
        outputs = enumerate(zip(*[trace.outputs for trace in traces], strict=True))
        self.crops = {
            position: tuple(map(slice, fit.merged([var.shape for var in same])))
            for position, same in outputs
            if len(set(same)) > 1
        }
        self._measured = fit.merged(measured)
        #: `extents(shapes)`, which raises a LookupError for shapes that are not in the bucket.
        self.extents = functools.lru_cache(maxsize=1024)(self._extents)

    def _extents(self, shapes: Shapes) -> Extents:
        if not self.bucket.holds(shapes):
            raise LookupError
        sizes = self.bucket.sizes_of(shapes)
        derived = [derivation(sizes) for derivation in self.derived.values()]
        crops = {position: value_at(key, sizes) for position, key in self.crops.items()}
        return Extents(derived, crops, value_at(self._measured, sizes))


def resized(array: Array, shape: Shape) -> Array:
    """`array` cut or padded to `shape`. Its last elements repeat, as zeros might turn into NaNs."""
    if array.shape == shape:
        return array
    common, repeats = _resizing(array.shape, shape)
    result = np.empty(shape, array.dtype)
    result[common] = array[common]
    for padding, last in repeats:
        result[padding] = result[last]
    return result


@functools.lru_cache(maxsize=4096)
def _resizing(old: Shape, new: Shape) -> tuple[Any, list[tuple[Any, Any]]]:
    """The index of what both shapes hold; then those of each axis's padding and of its source."""
    common, repeats = tuple(map(slice, map(min, old, new))), []
    for axis, length in enumerate(old):
        if length < new[axis]:
            parts = slice(length, None), slice(length - 1, length)
            padding, last = ((*[slice(None)] * axis, part, *common[axis + 1 :]) for part in parts)
            repeats.append((padding, last))
    return common, repeats

"""The range, mean and size of the numbers in an array, at little cost in time and memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_ko.core.node import Released
from tinygrad_ko.core.types import Array

_BLOCK = 2**15  # elements that are widened to float64 at a time
_BINS = 24


class Statistics:
    """The range and the moments are of the finite elements, or of their moduli if complex."""

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype, self.size = array.shape, array.dtype, math.prod(array.shape)
        self.nans = self.infinities = 0
        self.low = self.high = self.mean = self.rms = self.std = 0.0
        #: None if the array is empty, or the backward pass has freed it.
        self.array: Array | None = None
        if self.size and not isinstance(array, Released):
            self.array = np.asarray(array)
            with np.errstate(all="ignore"):
                self._measure(self._reals())

    def _reals(self) -> Array:
        assert self.array is not None
        flat = self.array.ravel("K")
        return np.abs(flat) if flat.dtype.kind == "c" else flat

    def _measure(self, flat: Array) -> None:
        low, high = float(flat.min()), float(flat.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nans, self.infinities = int(np.isnan(flat).sum()), int(np.isinf(flat).sum())
            if (finite := flat[np.isfinite(flat)]).size:
                self._measure(finite)
            return
        self.low, self.high, peak = low, high, max(-low, high)
        scale = peak if peak and not 1e-100 < peak < 1e100 else 1.0  # or the squares would overflow
        mean, square = _moments(flat, scale)
        variance = square - mean**2
        if low < high and variance < 1e-6 * square:  # the subtraction has cancelled its digits
            offset, centred = _moments(flat, scale, centre=mean)
            variance = centred - offset**2
        self.mean, self.rms = mean * scale, math.sqrt(square) * scale
        self.std = math.sqrt(max(variance, 0)) * scale if low < high else 0.0

    @property
    def magnitude(self) -> float:
        """The root mean square, or infinity if any element is not finite."""
        return math.inf if self.nans or self.infinities else self.rms

    def histogram(self) -> list[int]:
        """Counts in equal bins from `low` to `high`; of a sample, if the array is large."""
        flat = self._reals()
        if flat.size > _BLOCK:
            flat = flat[np.random.default_rng(0).integers(flat.size, size=_BLOCK)]
        halves = flat[np.isfinite(flat)].astype(np.float64) / 2  # whose differences stay finite
        places = (halves - self.low / 2) / (self.high / 2 - self.low / 2 or 1) * _BINS
        counts = np.bincount(np.minimum(places.astype(int), _BINS - 1), minlength=_BINS)
        return list(map(int, counts))


def _moments(flat: Array, scale: float, centre: float = 0.0) -> tuple[float, float]:
    """The mean and the mean square of `flat / scale - centre`."""
    total = squares = 0.0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64)
        if scale != 1:
            block /= scale
        if centre:
            block -= centre
        total, squares = total + float(block.sum()), squares + float(block @ block)
    return total / flat.size, squares / flat.size

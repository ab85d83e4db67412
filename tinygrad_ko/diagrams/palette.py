"""Colours. Blue and orange stay apart in every kind of colour blindness, and no meaning rests on
colour alone: kinds also differ in shape, and overlays also write what they colour."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tinygrad_ko.diagrams.steps import Kind

INK, MUTED, WHITE = "#1f2933", "#52606d", "#ffffff"
VALUE, GRADIENT, BLAME, REPEAT = "#0b5cad", "#b45309", "#c1121f", "#5b4b9a"
PARAMETER = "#1b7f5c"
FILLS = {
    Kind.INPUT: "#d6e9fa",
    Kind.PARAMETER: "#cdeee0",
    Kind.CONSTANT: "#eceff2",
    Kind.OP: WHITE,
    Kind.MODULE: WHITE,
    Kind.SUMMARY: "#eceff2",
    Kind.RESULT: WHITE,
    Kind.OUTPUT: INK,
}
CURRENT = "#ffe08a"  # the box of the present step
BACKWARD_FILL = "#fdeedc"
#: Paul Tol's light scheme, which is made for labelled cells and for colour-blind readers.
KERNELS = ("#77aadd", "#eedd88", "#44bb99", "#ee8866", "#99ddff", "#bbcc33", "#ffaabb")
_RAMP = np.array([(255, 252, 235), (254, 217, 130), (247, 140, 40), (190, 70, 5), (92, 34, 8)])
_MIN_DECADES = 4  # so that gradients of a similar size get a similar colour


class Heat:
    """A logarithmic scale from pale, for the smallest of some sizes, to dark."""

    def __init__(self, sizes: Iterable[float]) -> None:
        exponents = [math.log10(size) for size in sizes if 0 < size < math.inf] or [0.0]
        self.high = math.ceil(max(exponents))
        self.low = min(math.floor(min(exponents)), self.high - _MIN_DECADES)

    def colour(self, size: float) -> str:
        if not 0 < size < math.inf:
            return WHITE if size == 0 else BLAME
        stops = np.linspace(self.low, self.high, len(_RAMP))
        channels = (round(np.interp(math.log10(size), stops, channel)) for channel in _RAMP.T)
        return "#{:02x}{:02x}{:02x}".format(*channels)

    def ticks(self) -> list[tuple[str, str]]:
        """The legend: some powers of ten and their colours."""
        stride = math.ceil((self.high - self.low) / 7)
        exponents = range(min(self.high, 308), self.low - 1, -stride)[::-1]
        return [(f"1e{e}" if e else "1", self.colour(10.0**e)) for e in exponents]


def ink_on(fill: str) -> str:
    """The text colour that reads best on `fill`."""
    red, green, blue = bytes.fromhex(fill[1:])
    return INK if 0.299 * red + 0.587 * green + 0.114 * blue > 135 else WHITE

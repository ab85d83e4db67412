"""Changing the size of images and signals."""

from __future__ import annotations

from collections.abc import Sequence

from nn import functional as F
from nn.functional._geometry import Size
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["Upsample"]


class Upsample(Module):
    """Resamples (N, C, *spatial) to `size`, or by `scale_factor`. See `functional.interpolate`."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, input: Value) -> Value:
        return F.interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)

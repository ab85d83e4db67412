"""Padding layers. `padding` is one number, or (left, right, top, bottom, front, back)."""

from __future__ import annotations

from typing import ClassVar

from numpy.typing import ArrayLike

from nn import functional as F
from nn.functional._geometry import Size, as_shape
from nn.module import Module
from tinygrad_ko import Tensor, as_tensor

__all__ = [
    "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d",
    "ConstantPad3d", "ReflectionPad1d", "ReflectionPad2d", "ReflectionPad3d", "ReplicationPad1d",
    "ReplicationPad2d", "ReplicationPad3d", "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class _Pad(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value = 0.0

    def __init__(self, padding: Size) -> None:
        widths = as_shape(padding)
        self.padding = widths * (2 * self._rank) if len(widths) == 1 else widths

    def forward(self, input: ArrayLike) -> Tensor:
        return as_tensor(F.pad(input, self.padding, self._mode, self.value))


class _ConstantPad(_Pad):
    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads (N, C, L) with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pads (N, C, H, W) with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pads (N, C, D, H, W) with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads (N, C, L) with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads (N, C, H, W) with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads (N, C, D, H, W) with `value`."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads (N, C, L) with its mirror image, without repeating the edge."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads (N, C, H, W) with its mirror image, without repeating the edge."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads (N, C, D, H, W) with its mirror image, without repeating the edge."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads (N, C, L) with copies of its edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads (N, C, H, W) with copies of its edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads (N, C, D, H, W) with copies of its edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads (N, C, L) with the elements of the opposite side."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads (N, C, H, W) with the elements of the opposite side."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads (N, C, D, H, W) with the elements of the opposite side."""

    _rank, _mode = 3, "circular"

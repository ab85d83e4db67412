"""Dropout layers. They act in training only."""

from __future__ import annotations

from nn import functional as F
from nn.functional.noise import check_probability
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["Dropout", "Dropout1d", "Dropout2d"]


class Dropout(Module):
    """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = check_probability(p), inplace

    def forward(self, input: Value) -> Value:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(Dropout):
    """Drops whole channels of (N, C, L)."""

    def forward(self, input: Value) -> Value:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    """Drops whole channels of (N, C, H, W)."""

    def forward(self, input: Value) -> Value:
        return F.dropout2d(input, self.p, self.training, self.inplace)

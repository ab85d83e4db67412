"""Dropout layers. They act in training only."""

from __future__ import annotations

from nn import functional as F
from nn.functional.noise import check_probability
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]


class Dropout(Module):
    """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p).

    It keeps the shape and the expected value, and does nothing after `eval()`.

    >>> layer = nn.Dropout(0.5)
    >>> sorted(set(layer(tk.ones(100)).tolist())), layer.eval()(tk.ones(2))
    ([0.0, 2.0], Tensor([1., 1.]))
    """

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


class Dropout3d(Dropout):
    """Drops whole channels of (N, C, D, H, W)."""

    def forward(self, input: Value) -> Value:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class AlphaDropout(Dropout):
    """`Dropout` for networks of `SELU`: it keeps a mean of 0 and a variance of 1."""

    def forward(self, input: Value) -> Value:
        return F.alpha_dropout(input, self.p, self.training, self.inplace)

"""Gradients of reads and writes of parts of an array, each at the cost of its part.

By its rule, each `x[i]` would send back an array as large as `x`, and a loop over the items of `x`
would take quadratic time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops.elementwise import astype
from tinygrad_ko.ops.shapes import Key, embed


def added(a: Value, b: Value) -> Value:
    """The sum of two gradients of one array, in its dtype: bfloat16 alone would become float32."""
    total = a + b
    return total if total.dtype is a.dtype else astype(total, a.dtype, copy=False)


class Parts:
    """A gradient that is still being summed: the whole, if there is any, and pieces at keys."""

    def __init__(self, shape: Shape, whole: Value = None, is_private: bool = False) -> None:
        self.shape, self.whole = shape, whole
        self.is_private = is_private  # nothing else refers to `whole`, so it may be changed
        self.pieces: list[Value] = []
        self.keys: list[Key] = []

    @classmethod
    def of_read(cls, node: Node, grad: Value) -> Parts:
        """The gradient of `x`, where `node` is `x[key]`."""
        parts = cls(node.args[0].shape)
        parts.pieces, parts.keys = [grad], [node.params["key"]]
        return parts

    @classmethod
    def of_write(cls, node: Node, grad: Array, is_private: bool) -> tuple[Parts, Array]:
        """The gradients of `x` and `value`, where `node` is `x[key] = value`.

        One array is handed down a whole series of writes, and loses a part to each.
        """
        written, rest = np.array(grad[node.params["key"]]), grad if is_private else grad.copy()
        rest[node.params["key"]] = 0
        return cls(rest.shape, rest, is_private=True), written

    def add(self, other: Any) -> Parts:
        """Take in another gradient of the same array."""
        whole, is_private = other, False
        if type(other) is Parts:
            self.pieces += other.pieces
            self.keys += other.keys
            whole, is_private = other.whole, other.is_private
        if self.whole is None:
            self.whole, self.is_private = whole, is_private
        elif whole is not None:
            self.whole = added(self.whole, whole)
        return self

    def total(self) -> Value:
        """The gradient as one array."""
        if self.is_private:
            whole = np.asarray(self.whole)  # a sum of arrays without axes is a NumPy scalar
            for piece, key in zip(self.pieces, self.keys, strict=True):
                whole[key] += piece
            return whole
        pieces = embed(*self.pieces, keys=tuple(self.keys), shape=self.shape)
        return pieces if self.whole is None else added(self.whole, pieces)

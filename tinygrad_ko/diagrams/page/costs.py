"""Floating-point operations, by the usual count: a multiply-add is two, any other op one."""

from __future__ import annotations

import math

from tinygrad_ko.diagrams.steps import Record
from tinygrad_ko.diagrams.wording import REARRANGING

_FREE = REARRANGING | {
    "concatenate",
    "gather",
    "embedding",
    "embed",
    "assign",
    "detach",
    "identity",
}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def flops(op: Record) -> int:
    """Of the forward computation of `op`."""
    assert op.equation is not None
    name, params = op.equation.op.name, op.equation.params
    shapes = [var.shape for var in op.equation.variables]
    size = math.prod(op.equation.results[0].shape)
    if name in _FREE:
        return 0
    if name in ("matmul", "linear"):
        return 2 * size * shapes[0][-1]
    if name == "conv":
        return 2 * size * math.prod(shapes[1][1:])
    if name == "conv_transpose":
        return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if name == "contract":
        terms = params["spec"].partition("->")[0].split(",")
        pairs = (zip(term, shape, strict=True) for term, shape in zip(terms, shapes, strict=True))
        return 2 * math.prod({label: n for pair in pairs for label, n in pair}.values())
    if name == "attention":
        query, key, value = shapes[:3]
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if name in _RECURRENT:  # each step multiplies the hidden state by the weight
        return 2 * math.prod(shapes[0][:-1]) * math.prod(shapes[1])
    return max(size, *map(math.prod, shapes))

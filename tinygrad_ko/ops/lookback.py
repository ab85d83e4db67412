"""Finds in the graph what a value was computed from, for formulas that are steadier that way."""

from __future__ import annotations

from typing import Any

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import cast, identity
from tinygrad_ko.ops.indexing import gather
from tinygrad_ko.ops.shapes import broadcast, reshaped, sliced, transposed

__all__ = ["input_of"]

#: An elementwise op gives the same before these as after them.
_MOVES = (reshaped, transposed, sliced, broadcast, gather, identity, cast)


def input_of(y: Value, op: Op) -> Tensor | None:
    """The `x` for which `y` is `op(x)`, if the graph shows one. `op` is elementwise, of one input.

    If `y` has been reshaped, indexed or cast since, so is `x`.
    """
    if not isinstance(y, Tensor):
        return None
    node, value = y.grad_fn, y._array
    moves: list[tuple[Op, list[Tensor], dict[str, Any]]] = []
    while node is not None and node.value is value and not node.released:
        if node.op is op:
            x: Tensor = _saved_inputs(node)[0]
            for move, indices, params in reversed(moves):
                x = move(x, *indices, **params)
            return x
        if node.op is None or node.op not in _MOVES:
            break
        moves.append((node.op, _saved_inputs(node)[1:], node.params))
        value, node = node.args[0], node.inputs[0]
    return None


def _saved_inputs(node: Node) -> list[Tensor]:
    return list(map(wrap, node.args, node.inputs))

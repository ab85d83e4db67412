"""The rows of `scan`, `while_loop` and `cond`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.onnx.graph import Graph, Row, Symbol


class Body(NamedTuple):
    """A Program that is a parameter of an op."""

    #: Adds the Program's nodes for the given inputs, and gives its outputs.
    add: Callable[[Sequence[Symbol]], list[Symbol]]
    results: int


def _loop(
    graph: Graph,
    count: str,
    first_test: str,
    carry: Sequence[Symbol],
    step: Callable[[Symbol, Symbol, list[Symbol]], list[Symbol]],
) -> list[str]:
    """`step(round, test, carry)` gives whether to go on, the next carry, and what is stacked."""
    number = Symbol(graph.fresh("round"), (), np.dtype(np.int64))
    test = Symbol(graph.fresh("test"), (), np.dtype(bool))
    inner = [Symbol(graph.fresh("carry"), x.shape, x.dtype) for x in carry]
    nodes: list[Any] = []
    with graph.collecting(nodes):
        results = step(number, test, inner)
    body = graph.proto(nodes, [number, test, *inner], results)
    return graph.node_with(len(results) - 1, "Loop", count, first_test, *carry, body=body)


def _scan(
    graph: Graph,
    out: Symbol,
    *operands: Symbol,
    body: Body,
    carries: int,
    sequences: int,
    length: Any,
    reverse: bool,
    kept: Any,
) -> list[str] | None:
    if kept:
        return None

    def in_order(name: str) -> str:
        backwards = map(graph.integers, ([-1], [-np.iinfo(np.int64).max], [0], [-1]))
        return graph.node("Slice", name, *backwards) if reverse else name

    xs = [(in_order(x.name), x) for x in operands[carries : carries + sequences]]

    def step(number: Symbol, test: Symbol, carry: list[Symbol]) -> list[Symbol]:
        items = [Symbol(graph.node("Gather", name, number), x.shape[1:], x.dtype) for name, x in xs]
        return [test, *body.add([*carry, *items, *operands[carries + sequences :]])]

    count, true = graph.cast(length, np.int64), graph.constant(True)
    results = _loop(graph, count, true, operands[:carries], step)
    return [*results[:carries], *map(in_order, results[carries:])]


def _while(graph: Graph, out: Symbol, *operands: Symbol, body: Body, condition: int) -> list[str]:
    def step(number: Symbol, test: Symbol, carry: list[Symbol]) -> list[Symbol]:
        results = body.add([*carry, *operands[len(carry) :]])
        return [results[condition], *results]

    return _loop(graph, "", operands[condition].name, operands[: body.results], step)


def _cond(
    graph: Graph, out: Symbol, test: Symbol, *operands: Symbol, if_true: Body, if_false: Body
) -> list[str]:
    def branch(body: Body) -> Any:
        nodes: list[Any] = []
        with graph.collecting(nodes):
            results = body.add(operands)
        return graph.proto(nodes, [], results)

    branches = {"then_branch": branch(if_true), "else_branch": branch(if_false)}
    return graph.node_with(if_true.results, "If", test, **branches)


ROWS: dict[str, Row] = {"scan": _scan, "while_loop": _while, "cond": _cond}

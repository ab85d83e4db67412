"""The rows of reductions, products, sorting and attention."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from tinygrad_ko.onnx.graph import Graph, Row, Symbol, numeric


def _reduction(kind: str) -> Row:
    def row(graph: Graph, out: Symbol, x: Symbol, axis: Any, keepdims: bool) -> str:
        dtype, axes = numeric(out.dtype), graph.integers(axis)
        options = {"keepdims": int(keepdims), "noop_with_empty_axes": 1}
        name = graph.node(kind, graph.cast(x, dtype), axes, **options)
        return graph.cast(Symbol(name, out.shape, dtype), out.dtype)

    return row


def _position(kind: str) -> Row:
    def row(graph: Graph, out: Symbol, x: Symbol, axis: Any, keepdims: bool) -> str | None:
        axis, *others = np.ravel(axis).tolist()
        values = graph.cast(x, numeric(x.dtype))
        return None if others else graph.node(kind, values, axis=axis, keepdims=int(keepdims))

    return row


def _sorting(result: int) -> Row:
    """`TopK` gives the values and their positions. Of equal values, the earlier comes first."""

    def row(graph: Graph, out: Symbol, x: Symbol, axis: int = -1) -> str:
        count = graph.integers([x.shape[axis]])
        return graph.node_with(2, "TopK", x, count, axis=axis, largest=0)[result]

    return row


def _cumsum(graph: Graph, out: Symbol, x: Symbol, axis: int) -> str:
    return graph.node("CumSum", graph.cast(x, out.dtype), graph.constant(axis, np.int64))


def _matmul(graph: Graph, out: Symbol, a: Symbol, b: Symbol) -> str:
    return graph.node("MatMul", graph.cast(a, out.dtype), graph.cast(b, out.dtype))


def _contract(graph: Graph, out: Symbol, a: Symbol, b: Symbol, spec: str, **_: Any) -> str:
    labels = dict.fromkeys(label for label in spec if label not in ",->")
    lower = str.maketrans(dict(zip(labels, string.ascii_lowercase, strict=False)))
    operands = (graph.cast(x, out.dtype) for x in (a, b))
    return graph.node("Einsum", *operands, equation=spec.translate(lower))


def _unless_hidden(graph: Graph, x: Symbol, kind: str, axis: int, fill: float) -> str:
    """A softmax that gives `fill` where all is -inf. ONNX's own gives NaN there."""
    peak = graph.node("ReduceMax", x, graph.integers([axis]))
    is_hidden = graph.node("Equal", peak, graph.constant(-math.inf, x.dtype))
    return graph.node(
        "Where", is_hidden, graph.constant(fill, x.dtype), graph.node(kind, x, axis=axis)
    )


def _softmax(kind: str, fill: float) -> Row:
    def row(graph: Graph, out: Symbol, x: Symbol, axis: Any) -> str | None:
        values = Symbol(graph.cast(x, out.dtype), x.shape, out.dtype)
        return _unless_hidden(graph, values, kind, axis[0], fill) if len(axis) == 1 else None

    return row


def _attention(
    graph: Graph,
    out: Symbol,
    query: Symbol,
    key: Symbol,
    value: Symbol,
    *masks: Symbol,
    scale: float,
    causal: bool,
    dropout: float,
) -> str | None:
    if dropout:
        return None
    keys = graph.node("Transpose", key, perm=[*range(key.ndim - 2), key.ndim - 1, key.ndim - 2])
    scores = graph.node("MatMul", graph.node("Mul", query, graph.cast(scale, out.dtype)), keys)
    visible = [mask.name for mask in masks if mask.dtype == bool]
    scores = graph.reduce("Add", [scores, *(mask.name for mask in masks if mask.dtype != bool)])
    if causal:
        rows = graph.reshape(graph.arange(query.shape[-2]), [-1, 1])
        visible.append(graph.node("GreaterOrEqual", rows, graph.arange(key.shape[-2])))
    if visible:
        hidden = graph.constant(-math.inf, out.dtype)
        scores = graph.node("Where", graph.reduce("And", visible), scores, hidden)
    if masks:
        weights = _unless_hidden(graph, Symbol(scores, (), out.dtype), "Softmax", -1, 0)
    else:
        weights = graph.node("Softmax", scores, axis=-1)
    return graph.node("MatMul", weights, value)


ROWS: dict[str, Row] = {
    "sum": _reduction("ReduceSum"),
    "prod": _reduction("ReduceProd"),
    "max": _reduction("ReduceMax"),
    "min": _reduction("ReduceMin"),
    "mean": _reduction("ReduceMean"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "sort": _sorting(0),
    "argsort": _sorting(1),
    "cumsum": _cumsum,
    "matmul": _matmul,
    "contract": _contract,
    "det": lambda graph, out, x: graph.node("Det", graph.cast(x, out.dtype)),
    "softmax": _softmax("Softmax", 0),
    "log_softmax": _softmax("LogSoftmax", -math.inf),
    "attention": _attention,
}

"""The rows of the ops that move elements about."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_ko.onnx import elementwise
from tinygrad_ko.onnx.graph import Graph, Row, Symbol
from tinygrad_ko.program.lengths import Length

_END = np.iinfo(np.int64).max


def _entries(key: tuple[Any, ...], ndim: int) -> list[Any]:
    """An integer or a slice for each axis."""
    entries = [entry for entry in key if entry is not None]
    place = entries.index(...) if ... in entries else len(entries)
    entries = [entry for entry in entries if entry is not ...]
    return [*entries[:place], *[slice(None)] * (ndim - len(entries)), *entries[place:]]


def _sliced(graph: Graph, x: Symbol | str, ndim: int, key: tuple[Any, ...]) -> str:
    """`x[key]`, but with all its axes."""
    cuts = []
    for axis, entry in enumerate(_entries(key, ndim)):
        if type(entry) is not slice:
            cuts.append((entry, _END if entry == -1 else entry + 1, axis, 1))
        elif entry != slice(None):
            step = int(entry.step or 1)
            first, beyond = (0, _END) if step > 0 else (-1, -_END)
            start = first if entry.start is None else entry.start
            cuts.append((start, beyond if entry.stop is None else entry.stop, axis, step))
    if not cuts:
        return graph.node("Identity", x)
    return graph.node("Slice", x, *map(graph.integers, zip(*cuts, strict=True)))


def _index(graph: Graph, out: Symbol, x: Symbol, key: tuple[Any, ...]) -> str:
    if 0 in out.shape:  # ONNX clamps the ends of an empty slice in another way
        return _full(graph, out, 0)
    part = _sliced(graph, x, x.ndim, key)
    keeps_axes = all(type(entry) is slice or entry is ... for entry in key)
    return part if keeps_axes else graph.reshape(part, out.shape)


def _full(graph: Graph, like: Symbol, value: float) -> str:
    return graph.node("Expand", graph.constant(value, like.dtype), graph.integers(like.shape))


def _counting_to(graph: Graph, stop: str) -> str:
    zero, one = (graph.constant(n, np.int64) for n in (0, 1))
    return graph.node("Range", zero, stop, one)


def _positions(graph: Graph, shape: tuple[Any, ...]) -> str:
    """Each element's place in the flattened array."""
    size = graph.node("ReduceProd", graph.integers([1, *shape]), keepdims=0)
    return graph.reshape(_counting_to(graph, size), shape)


def _scattered(graph: Graph, x: Symbol, places: str, values: str, reduction: str) -> str:
    flat = [graph.reshape(each, [-1]) for each in (x, places, values)]
    return graph.reshape(graph.node("ScatterElements", *flat, reduction=reduction), x.shape)


def _assign(graph: Graph, out: Symbol, x: Symbol, value: Any, key: tuple[Any, ...]) -> str:
    places = _sliced(graph, _positions(graph, x.shape), x.ndim, key)
    # `value` broadcasts against the axes that the key leaves or adds.
    entries = _entries(key, x.ndim)
    if dropped := [axis for axis, entry in enumerate(entries) if type(entry) is not slice]:
        places = graph.node("Squeeze", places, graph.integers(dropped))
    left = [entry for entry in key if entry is None or entry is ... or type(entry) is slice]
    spanned = x.ndim - sum(entry is not None and entry is not ... for entry in key)
    axes = [entry for each in left for entry in ([...] * spanned if each is ... else [each])]
    if added := [axis for axis, entry in enumerate(axes) if entry is None]:
        places = graph.node("Unsqueeze", places, graph.integers(added))
    values = graph.node("Expand", graph.cast(value, out.dtype), graph.node("Shape", places))
    return _scattered(graph, x, places, values, "none")


def _embed(graph: Graph, out: Symbol, *pieces: Symbol, keys: Any, shape: Any) -> str:
    entries = _entries(keys[0], out.ndim)
    is_block = all(type(x) is slice and x.step in (None, 1) for x in entries)
    starts = [entry.start or 0 for entry in entries] if is_block and None not in keys[0] else [-1]
    if len(pieces) == 1 and all(type(start) is Length or start >= 0 for start in starts):
        sizes = zip(out.shape, starts, pieces[0].shape, strict=True)
        after = [whole - start - own for whole, start, own in sizes]
        return graph.node("Pad", pieces[0], graph.integers([*starts, *after]))
    total, positions = _full(graph, out, 0), _positions(graph, out.shape)
    for piece, key in zip(pieces, keys, strict=True):
        places, values = _sliced(graph, positions, out.ndim, key), graph.cast(piece, out.dtype)
        total = _scattered(graph, Symbol(total, out.shape, out.dtype), places, values, "add")
    return total


def _stacked(graph: Graph, indices: tuple[Symbol, ...]) -> str:
    """Index arrays, broadcast together and side by side along a last axis."""
    names = [graph.cast(x, np.int64) for x in indices]
    shape, last = graph.node("Shape", graph.reduce("Add", names)), graph.integers([-1])
    columns = [graph.node("Unsqueeze", graph.node("Expand", x, shape), last) for x in names]
    return graph.node("Concat", *columns, axis=-1)


def _gather(graph: Graph, out: Symbol, x: Symbol, *indices: Symbol) -> str:
    if len(indices) == 1:
        return graph.node("Gather", x, graph.cast(indices[0], np.int64))
    return graph.node("GatherND", x, _stacked(graph, indices))


def _scatter_add(graph: Graph, out: Symbol, values: Symbol, *indices: Symbol, shape: Any) -> str:
    places = graph.node("GatherND", _positions(graph, out.shape), _stacked(graph, indices))
    zeros = Symbol(_full(graph, out, 0), out.shape, out.dtype)
    return _scattered(graph, zeros, places, graph.cast(values, out.dtype), "add")


def _last_writer(graph: Graph, out: Symbol, *indices: Symbol, shape: Any) -> str:
    places = graph.node("GatherND", _positions(graph, out.shape), _stacked(graph, indices))
    writers = _counting_to(graph, graph.node("Size", places))
    nobody = Symbol(_full(graph, out, -1), out.shape, out.dtype)
    return _scattered(graph, nobody, places, writers, "max")


def _scatter(graph: Graph, out: Symbol, x: Symbol, values: Symbol, *indices: Symbol) -> str:
    """ONNX leaves open which of two writes to one place wins, so each place fetches its last."""
    writers = _last_writer(graph, Symbol("", x.shape, np.dtype(np.int64)), *indices, shape=None)
    zero = graph.constant(0, np.int64)
    spare = graph.constant([0], out.dtype)  # what the writer -1 fetches
    flat = graph.node("Concat", graph.reshape(graph.cast(values, out.dtype), [-1]), spare, axis=0)
    is_kept = Symbol(graph.node("Less", writers, zero), x.shape, np.dtype(bool))
    written = Symbol(graph.node("Gather", flat, writers), x.shape, out.dtype)
    return elementwise.where(graph, out, is_kept, x, written)


def _windows(graph: Graph, out: Symbol, x: Symbol, size: Any, stride: Any, dilation: Any) -> str:
    rank, name = len(size), x.name
    first = x.ndim - rank
    for n in reversed(range(rank)):  # each axis becomes two: the window, and the place within it
        count = out.shape[first + n]
        starts = graph.node("Mul", graph.arange(count), graph.integers([stride[n]]))
        offsets = graph.constant(np.arange(size[n]) * dilation[n], np.int64)
        places = graph.node("Add", graph.reshape(starts, [count, 1]), offsets)
        name = graph.node("Gather", name, places, axis=first + n)
    order = [*range(first), *range(first, out.ndim, 2), *range(first + 1, out.ndim, 2)]
    return graph.node("Transpose", name, perm=order)


def _concatenate(graph: Graph, out: Symbol, *parts: Symbol, axis: int) -> str:
    return graph.node("Concat", *(graph.cast(x, out.dtype) for x in parts), axis=axis)


ROWS: dict[str, Row] = {
    "reshape": lambda graph, out, x, shape: graph.reshape(x, out.shape),
    "transpose": lambda graph, out, x, axes: (
        graph.node("Transpose", x, perm=axes) if axes else x.name
    ),
    "broadcast_to": lambda graph, out, x, shape: graph.node("Expand", x, graph.integers(out.shape)),
    "index": _index,
    "assign": _assign,
    "embed": _embed,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "last_writer": _last_writer,
    "windows": _windows,
}

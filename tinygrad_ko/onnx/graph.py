"""The ONNX graph that is being built, and the values in it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.program.lengths import CannotVary, Length

#: `row(graph, out, *operands, **params)` adds the nodes for one op, and gives the name of its
#: result, or a list of names. `out` has the shape and the dtype of the first result. A row that
#: gives None leaves a composite to its expansion.
Row = Callable[..., Any]


class ExportError(ValueError):
    """Something that the function does has no counterpart in ONNX."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value of the graph. Its shape has a `Length` for each axis that varies."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    #: The op that made it and that op's operands, for rows that take two ops together.
    op: str = ""
    operands: tuple[Any, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Graph:
    """Collects nodes. Wherever it takes a value, that is a `Symbol` or a name."""

    def __init__(self, axes: Sequence[tuple[str, int]]) -> None:
        import onnx

        self._onnx, self._axes = onnx, axes  # for each varying length, an input and its axis
        self._names, self._numbers = set[str](), itertools.count()
        self._outermost: list[Any] = []
        self.nodes = self._outermost
        self.arrays: dict[str, Any] = {}
        self._made: dict[Any, str] = {}  # small constants and lengths, each made once

    def fresh(self, word: str) -> str:
        """`word`, or a name like it that is still free."""
        name = word
        while name in self._names:
            name = f"{word}_{next(self._numbers)}"
        self._names.add(name)
        return name

    def node(self, kind: str, *inputs: Symbol | str, **attributes: Any) -> str:
        """Add a node with one result, and give that result's name."""
        return self.node_with(1, kind, *inputs, **attributes)[0]

    def node_with(
        self, count: int, kind: str, *inputs: Symbol | str, **attributes: Any
    ) -> list[str]:
        """Add a node with `count` results."""
        for value in attributes.values():
            if any(type(x) is Length for x in (value if type(value) in (list, tuple) else [value])):
                raise CannotVary("needs a fixed length")
        outputs = [self.fresh(kind.lower()) for _ in range(count)]
        names = [x if isinstance(x, str) else x.name for x in inputs]
        self.nodes.append(
            self._onnx.helper.make_node(kind, names, outputs, outputs[0], **attributes)
        )
        return outputs

    def constant(self, value: Any, dtype: DTypeLike | None = None, name: str = "") -> str:
        """An array or a number that is stored in the file."""
        array = np.asarray(value) if dtype is None else np.asarray(value).astype(dtype)
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 16 and not name else None
        if key is None or key not in self._made:
            self._made[key] = self.fresh(name or "constant")
            self.arrays[self._made[key]] = array
        return self._made[key]

    def type_of(self, dtype: DTypeLike) -> int:
        """ONNX's code for `dtype`."""
        if np.dtype(dtype).kind == "c":
            raise ExportError("ONNX's ops do not take complex numbers")
        return int(self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def cast(self, value: Symbol | Length | float, dtype: DTypeLike) -> str:
        """An operand, which may be a number, as `dtype`."""
        if isinstance(value, Length):
            scalar = self.node("Squeeze", self._length(value))
            return self.node("Cast", scalar, to=self.type_of(dtype))
        if not isinstance(value, Symbol):
            return self.constant(value, dtype)
        if value.dtype == dtype:
            return value.name
        return self.node("Cast", value, to=self.type_of(dtype))

    def integers(self, values: Sequence[int | Length]) -> str:
        """A vector of int64, such as a shape."""
        if not any(isinstance(x, Length) for x in values):
            return self.constant(values, np.int64)
        parts = [self._length(x) if isinstance(x, Length) else self.integers([x]) for x in values]
        return self.node("Concat", *parts, axis=0)

    def _length(self, length: Length) -> str:
        """A vector of one element. It stands in the outermost graph, which all others can see."""
        if length not in self._made:
            with self.collecting(self._outermost):
                terms = []
                for product, factor in length.terms:
                    axes = (self._axes[number] for number in product)
                    factors = [self.node("Shape", x, start=axis, end=axis + 1) for x, axis in axes]
                    factors += [self.integers([factor])] * (factor != 1 or not product)
                    terms.append(self.reduce("Mul", factors))
                self._made[length] = self.reduce("Add", terms)
        return self._made[length]

    def reduce(self, kind: str, names: Sequence[str]) -> str:
        """All of `names`, combined by the binary op `kind`."""
        return functools.reduce(functools.partial(self.node, kind), names)

    def reshape(self, value: Symbol | str, shape: Sequence[int | Length]) -> str:
        """`value` with another shape."""
        return self.node("Reshape", value, self.integers(shape), allowzero=int(-1 not in shape))

    def arange(self, stop: int | Length) -> str:
        """The int64 from 0 up to `stop`."""
        return self.node("Range", *(self.cast(x, np.int64) for x in (0, stop, 1)))

    @contextmanager
    def collecting(self, nodes: list[Any]) -> Iterator[None]:
        """Add nodes to `nodes` for a while, as for the body of a loop."""
        before, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = before

    def proto(
        self,
        nodes: list[Any],
        inputs: Sequence[Symbol],
        outputs: Sequence[Symbol],
        names: Sequence[str] = (),
    ) -> Any:
        """The `onnx.GraphProto` of those of `nodes` that `outputs` need, under `names`."""
        helper = self._onnx.helper
        names = names or [self.fresh("result") for _ in outputs]
        pairs = list(zip(outputs, names, strict=True))
        nodes = [*nodes, *(helper.make_node("Identity", [x.name], [name]) for x, name in pairs)]
        needed, kept = set(names), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(names_used_by(node))
        declared = [self._declared(x, x.name) for x in inputs], [self._declared(*x) for x in pairs]
        return helper.make_graph(kept[::-1], self.fresh("graph"), *declared)

    def _declared(self, symbol: Symbol, name: str) -> Any:
        shape = [self._word_for(n) if isinstance(n, Length) else n for n in symbol.shape]
        return self._onnx.helper.make_tensor_value_info(name, self.type_of(symbol.dtype), shape)

    def _word_for(self, length: Length) -> str | None:
        """An input's own length has a name, such as `x_0`. Others are left open."""
        (product, factor), *others = length.terms
        if others or factor != 1 or len(product) != 1:
            return None
        return "{}_{}".format(*self._axes[product[0]])


def numeric(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """`dtype`, with int32 for booleans, on which ONNX does no arithmetic."""
    return np.dtype(np.int32) if dtype.kind == "b" else dtype


def names_used_by(node: Any) -> Iterator[str]:
    """The inputs of an `onnx.NodeProto`, and of the nodes in its bodies."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_used_by(inner)

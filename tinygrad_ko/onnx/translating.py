"""Walks the traces of one function side by side, and applies the table to each equation."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.origin import is_library
from tinygrad_ko.core.types import Array
from tinygrad_ko.onnx import control, elementwise, reductions, shapes
from tinygrad_ko.onnx.graph import ExportError, Graph, Row, Symbol
from tinygrad_ko.ops.elementwise import requirement
from tinygrad_ko.program.ir import Equation, Program, Var, needed_for
from tinygrad_ko.program.lengths import CannotVary, Fit, Length

#: The one table: a row for each op, by its name. A composite without one goes by its expansion.
ROWS: dict[str, Row] = elementwise.ROWS | shapes.ROWS | reductions.ROWS | control.ROWS

#: One variable, as each of the traces has it.
Alike = tuple[Var, ...]


class _Located(Exception):
    """Carries an error that names its op and line past the equations around that op."""


class Translator:
    """Adds the nodes of Programs to `graph`. `names` has the weights' names, by their identity."""

    def __init__(
        self, graph: Graph, fit: Fit, rows: Mapping[str, Row], names: Mapping[int, str]
    ) -> None:
        self._graph, self._fit, self._rows, self._names = graph, fit, {**ROWS, **rows}, names
        self._stored: dict[int, Symbol] = {}

    def translate(self, programs: Sequence[Program], inputs: Sequence[Symbol]) -> list[Symbol]:
        """The outputs of the function that `programs` are traces of."""
        try:
            return self._program(programs, inputs)
        except _Located as located:
            raise located.args[0] from None

    def _program(self, programs: Sequence[Program], inputs: Sequence[Symbol]) -> list[Symbol]:
        symbols = dict(zip(_together([x.inputs for x in programs]), inputs, strict=True))

        def symbol_of(variables: Alike) -> Symbol:
            if variables not in symbols:
                pairs = list(zip(programs, variables, strict=True))
                if any(var not in program.constants for program, var in pairs):
                    raise CannotVary("gets other operands")
                symbols[variables] = self._constant([x.constants[var] for x, var in pairs])
            return symbols[variables]

        def add(lists: Sequence[Sequence[Equation]], outputs: Sequence[Sequence[Var]]) -> None:
            unchecked = [list(map(_without_check, each)) for each in lists]
            for equations in _paired(list(map(needed_for, outputs, unchecked))):
                first = equations[0]
                try:
                    operands = [
                        symbol_of(xs) if type(xs[0]) is Var else self._fit.merged(xs)
                        for xs in _together([x.operands for x in equations])
                    ]
                    made = self._apply(equations, operands)
                    if made is not None:
                        symbols.update(made)
                    elif first.expansion:
                        add([x.expansion for x in equations], [x.results for x in equations])
                    else:
                        raise ExportError("ONNX has no such op")
                except ExportError as error:
                    message = f"Cannot export {first.op.name}{_place(first)}: {error}."
                    raise _Located(ExportError(message)) from None
                except CannotVary as error:
                    raise _Located(CannotVary(f"{first.op.name}{_place(first)} {error}")) from None

        add([x.equations for x in programs], [x.outputs for x in programs])
        return list(map(symbol_of, _together([x.outputs for x in programs])))

    def _apply(
        self, equations: Sequence[Equation], operands: list[Any]
    ) -> dict[Alike, Symbol] | None:
        """The results by the op's own row, if it has one that takes these parameters."""
        op = equations[0].op
        if op.name not in self._rows or not _is_built_in(op):
            return None
        params = {
            key: self._param([x.params[key] for x in equations]) for key in equations[0].params
        }
        results = _together([x.results for x in equations])
        types = [(self._fit.merged([x.shape for x in xs]), xs[0].dtype) for xs in results]
        names = self._rows[op.name](self._graph, Symbol("", *types[0]), *operands, **params)
        if names is None:
            return None
        made = zip(results, [names] if isinstance(names, str) else names, types, strict=True)
        return {xs: Symbol(name, *like, op.name, tuple(operands)) for xs, name, like in made}

    def _param(self, values: list[Any]) -> Any:
        if type(values[0]) is Program:
            return control.Body(functools.partial(self._program, values), len(values[0].outputs))
        return self._fit.merged(values)

    def _constant(self, arrays: list[Array]) -> Symbol:
        """A weight or a constant. One whose shape varies is rebuilt from its pattern."""
        graph, first = self._graph, arrays[0]
        shape = self._fit.merged([x.shape for x in arrays])
        varying = [type(length) is Length for length in shape]
        if not any(varying) and _all_equal(arrays):
            if id(first) not in self._stored:
                name = graph.constant(first, name=self._names.get(id(first), ""))
                self._stored[id(first)] = Symbol(name, shape, first.dtype)
            return self._stored[id(first)]
        part = first[tuple(slice(1 if varies else None) for varies in varying)]
        if any(varying) and all((x == part).all() for x in arrays):
            name = graph.node("Expand", graph.constant(part), graph.integers(shape))
        elif sum(varying) == 1 and all(_counts_up(x, varying.index(True)) for x in arrays):
            counted = graph.reshape(graph.arange(shape[varying.index(True)]), shape)
            name = graph.cast(Symbol(counted, shape, np.dtype(np.int64)), first.dtype)
        elif not any(varying) and first.size == 1 and all(x == x.round() for x in arrays):
            length = self._fit.merged([int(x.item()) for x in arrays])
            name = graph.reshape(graph.cast(length, first.dtype), shape)
        else:
            raise CannotVary("uses an array that NumPy computed from a length")
        return Symbol(name, shape, first.dtype)


def _without_check(equation: Equation) -> Equation:
    """A file cannot raise an error, so nothing that only `require` uses is needed."""
    if equation.op is not requirement:
        return equation
    return equation._replace(operands=equation.operands[:1], params={})


def _is_built_in(op: Op) -> bool:
    """A user's op may have the name of one of ours."""
    code = getattr(op.body, "__code__", None)
    return op in registry and (code is None or is_library[code.co_filename])


def _together(lists: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    if len(set(map(len, lists))) > 1:
        raise CannotVary("has another number of values")
    return list(zip(*lists, strict=True))


def _paired(lists: Sequence[Sequence[Equation]]) -> list[tuple[Equation, ...]]:
    """The equations that do the same in each trace."""
    paired = list(zip(*lists, strict=False))
    odd = next((xs[-1] for xs in paired if any(x.op.name != xs[0].op.name for x in xs)), None)
    if odd is None and len(longest := max(lists, key=len)) > len(paired):
        odd = longest[len(paired)]
    if odd is not None:
        raise _Located(CannotVary(f"the ops from {odd.op.name}{_place(odd)} on differ"))
    return paired


def _place(equation: Equation) -> str:
    return "" if equation.origin is None else f" (at {equation.origin.source})"


def _all_equal(arrays: list[Array]) -> bool:
    return all(x is arrays[0] or x.tobytes() == arrays[0].tobytes() for x in arrays)


def _counts_up(array: Array, axis: int) -> bool:
    length = array.shape[axis]
    return math.prod(array.shape) == length and bool((array.ravel() == np.arange(length)).all())

"""The rows of the elementwise ops. ONNX promotes no types, so each row casts its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.onnx.graph import Graph, Row, Symbol, numeric
from tinygrad_ko.program.lengths import Length

_DIRECT = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "negative": "Neg", "absolute": "Abs", "sign": "Sign", "maximum": "Max", "minimum": "Min",
    "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "erf": "Erf", "sigmoid": "Sigmoid",
    "sin": "Sin", "cos": "Cos", "tan": "Tan", "arcsin": "Asin", "arccos": "Acos", "arctan": "Atan",
    "sinh": "Sinh", "cosh": "Cosh", "tanh": "Tanh", "arcsinh": "Asinh", "arccosh": "Acosh",
    "arctanh": "Atanh",
}  # fmt: skip
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "rint": "Round"}
_COMPARISONS = {
    "equal": "Equal", "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}  # fmt: skip
_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
#: A file checks nothing and has no gradients, so these only hand on their first operand.
_PASSING = ("identity", "positive", "detach", "data", "with_data", "require", "astype")


class _Formula:
    """Adds nodes whose operands all have one dtype. An operand is a name or a number."""

    def __init__(self, graph: Graph, dtype: np.dtype[Any]) -> None:
        self._graph, self.is_float = graph, dtype.kind not in "iu"
        self._dtype = dtype

    def __call__(self, kind: str, *operands: str | float, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._graph.cast(x, self._dtype) for x in operands]
        return self._graph.node(kind, *names, **attributes)


def _compared_as(operands: Sequence[Any]) -> np.dtype[Any]:
    """The common dtype, or int64 where a Python integer or a length may not fit into that."""
    kinds = (x.dtype if type(x) is Symbol else 0 if type(x) is Length else x for x in operands)
    dtype: np.dtype[Any] = np.result_type(*kinds)
    if dtype.kind not in "iu":
        return dtype
    limits = np.iinfo(dtype)
    for x in operands:
        if type(x) is Length or (type(x) is int and not limits.min <= x <= limits.max):
            return np.dtype(np.int64)
    return dtype


def _promoting(formula: Callable[..., str], compares: bool = False) -> Row:
    """A row that gives `formula` its operands in their common dtype. Booleans count as integers."""

    def row(graph: Graph, out: Symbol, *operands: Any) -> str:
        dtype = numeric(_compared_as(operands) if compares else out.dtype)
        name = formula(_Formula(graph, dtype), *(graph.cast(x, dtype) for x in operands))
        return name if compares else graph.cast(Symbol(name, out.shape, dtype), out.dtype)

    return row


def _calling(kind: str) -> Callable[..., str]:
    return lambda f, *operands: f(kind, *operands)


def _rounding(kind: str) -> Row:
    return _promoting(lambda f, x: f(kind, x) if f.is_float else x)


def _logical(kind: str) -> Row:
    def row(graph: Graph, out: Symbol, *operands: Any) -> str:
        prefix = "" if out.dtype == bool else "Bitwise"
        return graph.node(prefix + kind, *(graph.cast(x, out.dtype) for x in operands))

    return row


def where(graph: Graph, out: Symbol, condition: Any, x: Any, y: Any) -> str:
    """The row of `where`."""
    test = graph.cast(condition, bool)
    return str(_promoting(lambda f, a, b: f("Where", test, a, b))(graph, out, x, y))


def _chain(f: _Formula, first: str, second: str) -> str:
    return f("Where", f("Equal", first, 0), 0, f("Mul", first, second))


def _remainder(f: _Formula, x: str, y: str) -> str:
    """It has the sign of `y`, where ONNX gives that of `x` to floats."""
    if not f.is_float:
        return f("Mod", x, y)
    rest = f("Mod", x, y, fmod=1)
    return f("Where", f("Less", f("Mul", f("Sign", rest), y), 0), f("Add", rest, y), rest)


def _floor_divide(f: _Formula, x: str, y: str) -> str:
    quotient = f("Div", f("Sub", x, _remainder(f, x, y)), y)
    return f("Round", quotient) if f.is_float else quotient


def _log1p(f: _Formula, x: str) -> str:
    """The factor makes up for what `1 + x` has rounded away."""
    total = f("Add", x, 1)
    kept, log = f("Sub", total, 1), f("Log", total)
    corrected = f("Where", f("Equal", kept, x), log, f("Mul", log, f("Div", x, kept)))
    return f("Where", f("Equal", kept, 0), x, corrected)


def _is_negative(f: _Formula, x: str) -> str:
    """Also of -0.0, whose reciprocal is negative."""
    return f("Or", f("Less", x, 0), f("Less", f("Div", 1, x), 0)) if f.is_float else f("Less", x, 0)


def _with_sign_of(f: _Formula, x: str, y: str) -> str:
    return f("Mul", f("Abs", x), f("Where", _is_negative(f, y), -1, 1))


def _arctan2(f: _Formula, y: str, x: str) -> str:
    acute = f("Where", f("Equal", y, 0), 0, f("Atan", f("Abs", f("Div", y, x))))
    return _with_sign_of(f, f("Where", _is_negative(f, x), f("Sub", math.pi, acute), acute), y)


def _hypot(f: _Formula, x: str, y: str) -> str:
    """By way of their ratio, since their squares may overflow."""
    sizes = f("Abs", x), f("Abs", y)
    large, small = f("Max", *sizes), f("Min", *sizes)
    ratio = f("Where", f("Equal", large, small), 1, f("Div", small, large))
    return f("Mul", large, f("Sqrt", f("Add", f("Mul", ratio, ratio), 1)))


_FORMULAS: dict[str, Callable[..., str]] = {
    **{name: _calling(kind) for name, kind in _DIRECT.items()},
    "relu": lambda f, x: f("Relu", x) if f.is_float else f("Max", x, 0),
    "chain": _chain,
    "chain_either": lambda f, x, y: f("Where", f("Equal", y, 0), 0, _chain(f, x, y)),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "fmod": lambda f, x, y: f("Mod", x, y, fmod=1),
    "trunc": lambda f, x: f("Mul", f("Sign", x), f("Floor", f("Abs", x))) if f.is_float else x,
    "expm1": lambda f, x: f("Mul", f("Tanh", f("Mul", x, 0.5)), f("Add", f("Exp", x), 1)),
    "log1p": _log1p,
    "log2": lambda f, x: f("Div", f("Log", x), math.log(2)),
    "log10": lambda f, x: f("Div", f("Log", x), math.log(10)),
    "cbrt": lambda f, x: f("Mul", f("Sign", x), f("Pow", f("Abs", x), 1 / 3)),
    "hypot": _hypot,
    "copysign": _with_sign_of,
    "arctan2": _arctan2,
}
_TESTS: dict[str, Callable[..., str]] = {
    **{name: _calling(kind) for name, kind in _COMPARISONS.items()},
    "not_equal": lambda f, x, y: f("Not", f("Equal", x, y)),
    "signbit": _is_negative,
}

ROWS: dict[str, Row] = {
    **{name: _promoting(formula) for name, formula in _FORMULAS.items()},
    **{name: _promoting(test, compares=True) for name, test in _TESTS.items()},
    **{name: _rounding(kind) for name, kind in _ROUNDING.items()},
    **{name: _logical(kind) for name, kind in _LOGICAL.items()},
    **dict.fromkeys(_PASSING, lambda graph, out, x, *_, **__: graph.cast(x, out.dtype)),
    "where": where,
}

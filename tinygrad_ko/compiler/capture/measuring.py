"""Follows the lengths that a function reads from its Tensors, so that those can vary.

Our library treats all lengths of a range alike if it treats a few of them alike, so it gets plain
ints. The user's code may do anything, so it gets symbols, and each of its choices is a condition.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import reduce
from types import FrameType
from typing import Any

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture import purity, symbols
from tinygrad_ko.compiler.capture.guards import Guards
from tinygrad_ko.compiler.capture.symbols import NumberSymbol, Script, Symbol
from tinygrad_ko.core.origin import Source, current_source, is_ours
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Shape
from tinygrad_ko.methods.size import size_of

_POLYNOMIAL = (operator.add, operator.sub, operator.mul, operator.neg)


class LengthSymbol(NumberSymbol):
    """A length, or a sum of products of lengths, which the traces of a library can be fitted to."""

    __slots__ = ()

    def as_operand(self, varies: bool = False) -> Any:
        return self._value


class SizeSymbol(LengthSymbol):
    """As `x.size`, it can also be called."""

    __slots__ = ("_shape",)
    _shape: Shape

    def __call__(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]


class MeasuringScript(Script):
    """In the source, `measured` holds the lengths that the function read, in order."""

    def __init__(self, guards: Guards, as_input: Callable[[Any, str], Tensor]) -> None:
        super().__init__(guards, as_input)
        self.measured: list[int] = []
        self.has_caught = False
        #: The user's line behind each condition.
        self.sources: dict[str, Source] = {}

    def require(self, condition: str) -> None:
        count = len(self.lines)
        super().require(condition)
        self.sources.update(dict.fromkeys(self.lines[count:], current_source()))

    def shape(self, shape: Shape) -> Any:
        if self.is_closed:
            return shape
        first = len(self.measured)
        self.measured += shape
        return tuple(
            LengthSymbol(self, f"measured[{i}]", n, True) for i, n in enumerate(shape, first)
        )

    def size(self, shape: Shape) -> Any:
        if self.is_closed or not shape:
            return size_of(shape)
        lengths = self.shape(shape)
        product = reduce(lambda a, b: Script.apply(self, operator.mul, a, b), lengths)
        size = SizeSymbol(self, product._expression, product._value, True)
        size._shape = lengths
        return size

    def fix(self, lengths: Shape) -> None:
        for length in () if self.is_closed else self.shape(lengths):
            super()._fix(length)

    def caught(self, error: type[BaseException]) -> None:
        if issubclass(
            error, ValueError | IndexError | RuntimeError
        ):  # perhaps for some lengths only
            self.has_caught = True

    def _fix(self, symbol: Symbol) -> Any:
        is_free = issubclass(type(symbol), LengthSymbol) and _is_library_calling()
        return symbol._value if is_free else super()._fix(symbol)

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        kinds = set(map(type, trees.flatten((args, kwargs))[0]))
        of_lengths = all(issubclass(x, LengthSymbol) for x in kinds if issubclass(x, Symbol))
        if of_lengths and _is_library_calling():
            args, kwargs = self.fixed((args, kwargs))
            return function(*args, **kwargs)
        result = super().apply(function, *args, **kwargs)
        if (
            function in _POLYNOMIAL
            and kinds <= {int, LengthSymbol, SizeSymbol}
            and not self.is_closed
        ):
            return LengthSymbol(self, result._expression, result._value, True)
        return result


def _is_library_calling() -> bool:
    """Whether a symbol is being used by our library, directly or through NumPy or Python's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        is_own = frame.f_globals is globals() or frame.f_globals is vars(symbols)
        if not (is_own or purity.is_standard(module) or purity.package_of(module) == "numpy"):
            return is_ours(frame.f_code, frame.f_globals)
        frame = frame.f_back
    return False

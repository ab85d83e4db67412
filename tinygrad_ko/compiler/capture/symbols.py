"""Stand-ins for the Python numbers and the ndarrays that vary from call to call.

What a function does to a `Symbol` is done to its value by Python or NumPy, and is also written
down, for the launcher to repeat at each call. So the arithmetic is eager mode's own. A symbol that
meets a Tensor becomes an input of the compiled code. Whatever Python learns about one, such as the
outcome of a comparison, becomes a condition.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture.guards import Guards, is_atom
from tinygrad_ko.compiler.capture.purity import ATOMS
from tinygrad_ko.core.tensor import Tensor, TensorLike


def can_be_symbol(value: Any) -> bool:
    if type(value) is np.ndarray or issubclass(type(value), np.number):
        return bool(value.dtype.kind in "fiub")
    return type(value) in (int, float)


class Script:
    """The statements that compute the symbols, with the conditions on them, as Python source."""

    def __init__(self, guards: Guards, as_input: Callable[[Any, str], Tensor]) -> None:
        self.lines: list[str] = []
        self.arrays: list[str] = []  # the variables that hold ndarrays
        self._thread: int | None = threading.get_ident()
        self._guards, self._as_input = guards, as_input
        self._names: dict[str, str] = {}  # by expression, so that each is computed once
        self._conditions: set[str] = set()
        self._inputs: dict[str, Tensor] = {}

    @property
    def is_closed(self) -> bool:
        """After the trial, and in any other thread, a symbol is just its value."""
        return self._thread != threading.get_ident()

    def close(self) -> None:
        self._thread = None

    def symbol(self, expression: str, value: Any, is_checked: bool, varies: bool = True) -> Symbol:
        """A stand-in for `expression`, which gives `value` now.

        Unless `is_checked`, the launcher leaves it alone until the function uses it. Unless
        it `varies`, it is an input only as an index, and a constant in arithmetic with Tensors.
        """
        if type(value) is np.ndarray:
            value = value.view()
            value.flags.writeable = False  # the launcher would not repeat a write
        symbol = (ArraySymbol if type(value) is np.ndarray else NumberSymbol)(
            self, expression, value, varies
        )
        if is_checked:
            self.name_of(symbol)
        return symbol

    def name_of(self, symbol: Symbol) -> str:
        """The variable that holds `symbol`, which will have the type and shape that it has now."""
        expression, value, name = symbol._expression, symbol._value, self._guards.name
        if expression not in self._names:
            self._names[expression] = variable = f"s{len(self._names)}"
            self.lines.append(f"{variable} = {expression}")
            self.require(f"type({variable}) is {name(type(value))}")
            if type(value) is np.ndarray:
                self.require(f"{variable}.shape == {value.shape}")
                self.require(f"{variable}.dtype == {name(value.dtype)}")
                self.arrays.append(variable)
        return self._names[expression]

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.lines.append(f"if not ({condition}): return MISS")

    def caught(self, error: type[BaseException]) -> None:
        """An exception has reached the user's code."""

    def tensor(self, symbol: Symbol) -> Any:
        """The input that `symbol` becomes."""
        if self.is_closed:
            return symbol._value
        if (variable := self.name_of(symbol)) not in self._inputs:
            self._inputs[variable] = self._as_input(symbol._value, variable)
        return self._inputs[variable]

    def fixed(self, value: Any) -> Any:
        """`value` with each symbol in it replaced by its value, which then has to stay the same."""
        return _map_symbols(lambda symbol: symbol._script._fix(symbol), value)

    def _fix(self, symbol: Symbol) -> Any:
        value = symbol._value
        if not self.is_closed and type(value) is int:
            self.require(f"{self.name_of(symbol)} == {self._source(value)}")
        elif not self.is_closed:
            is_array = type(value) is np.ndarray
            test, copy = ("same_array", value.copy()) if is_array else ("same_atom", value)
            self.require(f"{test}({self.name_of(symbol)}, {self._guards.name(copy)})")
        return value

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`function(*args, **kwargs)`, for a pure function of arguments that hold symbols."""
        leaves = trees.flatten((args, kwargs))[0]
        if any(isinstance(leaf, Tensor) for leaf in leaves):
            args, kwargs = trees.map_leaves(_as_tensor, (args, kwargs))
            return function(*args, **kwargs)
        try:
            if self.is_closed or "out" in kwargs:
                raise _NotConstant
            parts = [*map(self._source, args)]
            parts += [f"{key}={self._source(value)}" for key, value in kwargs.items()]
        except _NotConstant:
            args, kwargs = self.fixed((args, kwargs))
            return function(*args, **kwargs)
        expression = f"{self._guards.name(function)}({', '.join(parts)})"
        if function is bool:  # every optimizer's step asks, and this is quicker than a call
            expression = f"(not not {parts[0]})"
        plain_args, plain_kwargs = _map_symbols(lambda symbol: symbol._value, (args, kwargs))
        try:
            result = function(*plain_args, **plain_kwargs)
        except Exception:  # the function may catch it, so the code suits these values alone
            self.fixed((args, kwargs))
            raise
        if can_be_symbol(result) and function not in _CONVERSIONS:
            varies = any(isinstance(leaf, Symbol) and leaf._varies for leaf in leaves)
            return self.symbol(expression, result, True, varies)  # even unused, it may raise
        if type(result) is bool:
            self.require(f"{expression} is {result}")
        elif type(result) is int:
            self.require(f"{expression} == {self._source(result)}")
        elif result is not None and all(
            map(is_atom, result if type(result) is tuple else [result])
        ):
            self.require(f"same_atom({expression}, {self._guards.name(result)})")
        else:
            self.fixed((args, kwargs))
        return result

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A C `function` of numbers, made to give a symbol where it is given one."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(x, Symbol) for x in args):
                return self.apply(function, *args, **kwargs)
            return function(*args, **kwargs)

        return call

    def _source(self, value: Any) -> str:
        kind: type = type(value)
        if isinstance(value, Symbol) and value._script is self:
            return self.name_of(value)
        if kind in (tuple, list):
            items = "".join(f"{self._source(item)}, " for item in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is slice:
            return f"slice{self._source((value.start, value.stop, value.step))}"
        if kind in (int, float) and abs(value) < 2**63:
            return repr(value)
        if kind is np.ndarray:
            return self._guards.name(value.copy())
        if isinstance(value, ATOMS) or kind is type:
            return self._guards.name(value)
        raise _NotConstant


class _NotConstant(Exception):
    pass


def _map_symbols(function: Callable[[Symbol], Any], value: Any) -> Any:
    """`value` itself, unless it holds a symbol."""
    kind = type(value)
    if issubclass(kind, Symbol):
        return function(value)
    if kind not in (tuple, list, dict, slice):
        return value
    items = (value.start, value.stop, value.step) if kind is slice else value
    items = list(value.values() if kind is dict else items)
    mapped = [_map_symbols(function, item) for item in items]
    if all(map(operator.is_, mapped, items)):
        return value
    if kind is dict:
        return dict(zip(value, mapped, strict=True))
    return slice(*mapped) if kind is slice else kind(mapped)


def _as_tensor(value: Any) -> Any:
    return value.as_operand() if issubclass(type(value), Symbol) else value


def _call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _applying(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self._script.apply(function, self, *args)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self._script.apply(function, other, self)


#: Python insists that these give a plain value.
_CONVERSIONS = (int, float, complex, operator.index, hash, len)


class Symbol(TensorLike):
    """To `isinstance`, to `hasattr` and in arithmetic, this is its value."""

    __slots__ = ("_expression", "_script", "_value", "_varies")

    def __init__(self, script: Script, expression: str, value: Any, varies: bool) -> None:
        self._script, self._expression, self._value = script, expression, value
        self._varies = varies

    def as_operand(self, varies: bool = False) -> Any:
        return self._script.tensor(self) if varies or self._varies else self._script.fixed(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not self._script.is_closed:
            self._script.name_of(self)
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.__class__, name)
        if name.startswith("__array_"):  # NumPy would read the memory unseen
            raise AttributeError(name)
        if callable(attribute):
            return lambda *args, **kw: self._script.apply(_call_method, self, name, *args, **kw)
        if name in ("shape", "ndim", "size", "dtype"):
            return getattr(self._value, name)
        return self._script.apply(getattr, self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._script.fixed(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._script.apply(function, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._script.apply(function, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self._script.fixed(self),), 0)


class NumberSymbol(Symbol):
    __slots__ = ()

    __hash__ = _applying(hash)
    __round__, __trunc__ = _applying(round), _applying(math.trunc)
    __floor__, __ceil__ = _applying(math.floor), _applying(math.ceil)


class ArraySymbol(Symbol):
    __slots__ = ()

    __hash__ = None  # type: ignore[assignment]
    __getitem__, __setitem__ = _applying(operator.getitem), _applying(operator.setitem)
    __len__, __contains__ = _applying(len), _applying(operator.contains)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
for _name in _ARITHMETIC.split():
    setattr(Symbol, f"__{_name}__", _applying(getattr(operator, f"__{_name}__")))
    setattr(Symbol, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
    setattr(ArraySymbol, f"__i{_name}__", _applying(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "eq", "ne", "ge", "gt", "neg", "pos", "abs", "invert", "index"):
    setattr(Symbol, f"__{_name}__", _applying(getattr(operator, _name)))
for _function in (bool, int, float, complex, str, repr, format, divmod):
    setattr(Symbol, f"__{_function.__name__}__", _applying(_function))
Symbol.__rdivmod__ = _reflected(divmod)  # type: ignore[attr-defined]

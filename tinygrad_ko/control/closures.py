"""Notices whether a function changes the Python objects that it closes over, and undoes that.

A body that does, by counting or by appending to a list, cannot be traced once for all steps.
"""

from __future__ import annotations

import functools
import operator
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from inspect import ismemberdescriptor
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor

_LEAVES = (int, float, str, type(None), Tensor, Op, type, ModuleType)


class Snapshot:
    """The contents of all that `function` reaches through its closure, defaults and instance."""

    def __init__(self, function: Any) -> None:
        #: An iterator hides its position, so nothing can be said of a function that reaches one.
        self.reaches_iterator = False
        self._contents: dict[int, tuple[Any, list[Any]]] = {}
        pending = [function]
        while pending:
            value = pending.pop()
            if not isinstance(value, _LEAVES) and id(value) not in self._contents:
                self.reaches_iterator |= isinstance(value, Iterator)
                self._contents[id(value)] = value, (contents := _contents(value))
                pending += contents

    def restore(self) -> bool:
        """Put everything back as it was. Returns whether anything had changed."""
        changed = [(x, before) for x, before in self._contents.values() if _differs(x, before)]
        for value, before in changed:
            _refill(value, before)
        return bool(changed)


def _slots(value: Any) -> list[Any]:
    kinds = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
    return [
        member for kind in kinds for member in vars(kind).values() if ismemberdescriptor(member)
    ]


def _contents(value: Any) -> list[Any]:
    match value:
        case dict():
            return [*value, *value.values()]
        case list() | tuple() | set() | deque():
            return list(value)
        case np.ndarray():
            return [value.tobytes()] if value.flags.writeable and not value.dtype.hasobject else []
        case CellType():
            with suppress(ValueError):  # not assigned yet
                return [value.cell_contents]
            return []
        case FunctionType():
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        case MethodType() | BuiltinMethodType():
            return [value.__self__, getattr(value, "__func__", None)]
        case functools.partial():
            return [value.func, value.args, value.keywords]
    if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
        return [value.__wrapped__]
    members = [getattr(value, member.__name__, None) for member in _slots(value)]
    return [getattr(value, "__dict__", None), *members]


def _differs(value: Any, before: list[Any]) -> bool:
    now = _contents(value)
    if isinstance(value, np.ndarray):
        return now != before
    return len(now) != len(before) or not all(map(operator.is_, now, before))


def _refill(value: Any, before: list[Any]) -> None:
    match value:
        case dict():
            value.clear()
            value.update(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
        case list() | deque():
            value.clear()
            value.extend(before)
        case set():
            value.clear()
            value.update(before)
        case np.ndarray():
            value[...] = np.frombuffer(before[0], value.dtype).reshape(value.shape)
        case CellType() if before:
            (value.cell_contents,) = before
        case CellType():
            del value.cell_contents
        case _:
            for member, item in zip(_slots(value), before[1:], strict=False):
                member.__set__(value, item)

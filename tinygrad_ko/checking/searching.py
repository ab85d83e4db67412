"""Finding what a user's function can reach: objects, the places that hold them, and generators."""

from __future__ import annotations

import gc
import random
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.tensor import Tensor

#: A search from a function looks at this many objects, the nearest first.
_MAX_VISITS = 5_000
#: A weak proxy would pass for what it points to, or raise if that has gone.
_NOT_SEARCHED = (ModuleType, Tensor, np.ndarray, str, int, float, CodeType, *weakref.ProxyTypes)


class Slot(NamedTuple):
    """A place that holds a value: an attribute, an item, a global or a variable of a closure."""

    name: str
    value: Any
    assign: Callable[[Any], Any]


def slots_of(holder: Any) -> list[Slot]:
    """The items of a list or dict, the variables that a function reads, or else the attributes."""
    if isinstance(holder, dict | list):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return [Slot(f"[{key!r}]", x, partial(holder.__setitem__, key)) for key, x in items]
    if isinstance(holder, FunctionType):
        return _variables_of(holder)
    if isinstance(holder, type):
        return [Slot(key, x, partial(setattr, holder, key)) for key, x in vars(holder).items()]
    attributes = attributes_of(holder)
    slots = [Slot(key, x, partial(attributes.__setitem__, key)) for key, x in attributes.items()]
    for kind in type(holder).__mro__:
        for key, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, MemberDescriptorType) and hasattr(holder, key):
                slots.append(Slot(key, getattr(holder, key), partial(member.__set__, holder)))
    return slots


def attributes_of(holder: Any) -> dict[str, Any]:
    """The `__dict__` of an instance, found without running its `__getattr__`."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def _variables_of(function: FunctionType) -> list[Slot]:
    slots = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        for value in gc.get_referents(cell):  # none while the variable is unset
            slots.append(Slot(name, value, partial(setattr, cell, "cell_contents")))
    names = dict.fromkeys(_names_in(function.__code__))

    def named_in(space: dict[str, Any]) -> list[Slot]:
        return [Slot(x, space[x], partial(space.__setitem__, x)) for x in names if x in space]

    slots += named_in(function.__globals__)
    modules = [slot.value for slot in slots if issubclass(type(slot.value), ModuleType)]
    return slots + [slot for module in modules for slot in named_in(vars(module))]


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The objects that a call of `roots` can reach, the nearest first.

    A method counts once some code that was found mentions its name. Built-in ops are not entered.
    """
    found = list(roots)
    seen = {id(Tensor), id(Op), *map(id, found)}
    mentioned = {"__call__", "forward", "backward"}
    methods: dict[str, list[Any]] = {}  # those that nothing has mentioned yet
    for item in found:
        if len(found) >= _MAX_VISITS:
            break
        kind = type(item)
        if kind is FunctionType:
            names = _names_in(item.__code__)
            mentioned.update(names)
            others = [item.__defaults__, item.__kwdefaults__]
            others += [slot.value for slot in _variables_of(item)]
            others += [method for name in names for method in methods.pop(name, ())]
        elif issubclass(kind, type):
            others = list(item.__bases__)
            for name, value in vars(item).items():
                (others if name in mentioned else methods.setdefault(name, [])).append(value)
        else:
            others = [] if kind is Op and item in registry else gc.get_referents(item)
        for other in others[:_MAX_VISITS]:
            if id(other) not in seen and not issubclass(type(other), _NOT_SEARCHED):
                seen.add(id(other))
                found.append(other)
    return found


def generators_of(*roots: Any) -> list[Any]:
    """The global random generators, and those in the closures, globals and fields of `roots`."""
    kinds = (np.random.BitGenerator, np.random.RandomState)
    own = [x for x in reachable(roots) if isinstance(x, kinds) or type(x) is random.Random]
    return [np.random, random, *own]


def name_of(value: Any, holders: Iterable[Any]) -> str | None:
    """The name of the first variable or attribute of `holders` that holds `value`."""
    slots = (slot for holder in holders for slot in slots_of(holder))
    return next((slot.name for slot in slots if slot.value is value), None)

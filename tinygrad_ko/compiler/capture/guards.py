"""The Python state that a traced function may have read, as conditions to test before each call.

Given the code that ran, `Guards` walks from the function, its arguments and the globals which
that code names, through the attributes which it names, and all containers.
"""

from __future__ import annotations

import array
import functools
import operator
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from inspect import getmodule, ismemberdescriptor
from types import (
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.capture.places import CellAsMapping, Place
from tinygrad_ko.compiler.capture.reads import Reads, globals_in, is_foreign, is_foreign_module
from tinygrad_ko.core.node import Node
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import is_library
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import state_of

_ATOMS = (int, float, bool, str, bytes, type(None), np.generic, np.dtype, range, type(...))
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, MappingProxyType)
#: Longer lists and dicts are compared in one call instead of item by item.
_SHORT_LIST, _SHORT_DICT = 16, 128


class Condition(NamedTuple):
    expression: str
    subject: str  # in the user's terms
    place: Place | None = None


def same_atom(a: Any, b: Any) -> bool:
    """Unlike `==`, this tells 0.0 from -0.0 and 1 from True, and takes NaN for NaN."""
    return type(a) is type(b) and isinstance(a, (*_ATOMS, slice)) and repr(a) == repr(b)


def same_array(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.size < 4096 or a.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return a.tobytes() == b.tobytes()
    return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())


def _same_items(items: Any, before: tuple[Any, ...]) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))


def role_of(node: Node | None) -> tuple[Any, ...]:
    """All that a trace depends on in a Tensor's node."""
    if node is None or not node.requires_grad:
        return ()
    return (node.op is None, *(node.hooks or ()))


def _generator_state(generator: Any) -> bytes:
    source = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    return pickle.dumps(state_of(source))  # only compared


class Guards:
    """Conditions, as Python source over `namespace`, that hold now."""

    def __init__(self, reads: Reads, exempt: set[tuple[int, Any]]) -> None:
        self.conditions: list[Condition] = []
        self.namespace: dict[str, Any] = {
            "same_atom": same_atom, "same_array": same_array, "same_items": _same_items,
            "role_of": role_of,
        }  # fmt: skip
        self.tensors: dict[Tensor, None] = {}
        self.arrays: list[Array] = []
        self._reads, self._exempt = reads, exempt
        self._names = {"__call__", "__wrapped__"}
        self._seen: dict[int, bool] = {}
        self._pending: deque[tuple[Any, str, bool, Place | None]] = deque()
        self._generators: list[tuple[Any, Any, str]] = []
        for generator, subject in ((np.random, "np.random"), (random, "the random module")):
            self._generators.append((generator, _generator_state(generator), subject))
        for code in reads.code:
            self._names.update(code.co_names, (c for c in code.co_consts if type(c) is str))
        named = {
            (id(scope), name): scope
            for code, scope in reads.code.items()
            if not is_library[code.co_filename]  # whose globals never change
            for name in globals_in(code)
        }
        for (_, name), scope in named.items():
            if name in scope:
                self._entry(f"{self.name(scope)}[{name!r}]", name, False, Place(scope, name))

    def name(self, value: Any) -> str:
        """An identifier under which generated source finds `value`."""
        name = f"o{id(value):x}"
        self.namespace[name] = value
        return name

    def watch(self, root: Any, subject: str) -> None:
        """Add conditions for all that can be reached from `root`."""
        self._pending.append((root, subject, False, None))
        while self._pending:
            value, subject, is_open, place = self._pending.popleft()
            is_open = is_open or id(value) in self._reads.open_objects
            if not isinstance(value, _ATOMS) and self._seen.get(id(value), -1) < is_open:
                self._seen[id(value)] = is_open
                self._visit(value, subject, is_open, place)

    def keep_dtypes(self, but: Collection[Tensor]) -> None:
        """Add conditions for the Tensors of which the function saw at most the dtype."""
        for tensor in self.tensors:
            if tensor not in but:
                test = f"{self.name(tensor)}._array.dtype == {self.name(tensor.dtype)}"
                self._require(test, "a Tensor's dtype")

    def keep_truth(self, place: Place) -> None:
        """Add the condition that a number stays zero, or stays nonzero."""
        source = f"{self.name(place.container)}[{self.name(place.key)}]"
        self._require(source if place.container[place.key] else f"not {source}", repr(place.key))

    def broken(self) -> list[Condition]:
        """The conditions that no longer hold."""
        return [c for c in self.conditions if not self._holds(c.expression)]

    def generator_used(self) -> str | None:
        """The name of a generator of random numbers that has been drawn from since."""
        used = (name for rng, state, name in self._generators if _generator_state(rng) != state)
        return next(used, None)

    def _holds(self, expression: str) -> bool:
        try:
            return bool(eval(expression, self.namespace))
        except (LookupError, AttributeError, ValueError):
            return False

    def _require(self, expression: str, subject: str, place: Place | None = None) -> None:
        self.conditions.append(Condition(expression, subject, place))

    def _entry(
        self, source: str, subject: str, is_open: bool, place: Place | Callable[[], Any]
    ) -> None:
        """Require that the expression `source` keeps its value, and go on from that value."""
        if isinstance(place, Place):
            if place.identity in self._exempt:
                return
            value, where = place.container[place.key], place
        else:
            value, where = place(), None
        test = f"{source} is {self.name(value)}"
        if isinstance(value, _ATOMS) and value is not None and type(value) is not bool:
            test = f"({test} or same_atom({source}, {self.name(value)}))"
        self._require(test, subject, where)
        self._pending.append((value, subject, is_open, where))

    def _visit(self, value: Any, subject: str, is_open: bool, place: Place | None) -> None:
        name = self.name(value)
        if isinstance(value, Tensor):
            self._visit_tensor(value, subject)
        elif isinstance(value, Op):
            self._reach([value.body, value.rules, value.joint_rule], subject, False)
            if type(value) is not Op:  # a custom op, whose rule can be replaced
                self._visit_attributes(value, subject, True)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            if not (isinstance(value, np.memmap) and value.mode == "r"):
                self._require(f"same_array({name}, {self.name(np.array(value))})", subject, place)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append((value, _generator_state(value), subject))
        elif isinstance(value, FunctionType):
            self._visit_function(value, subject)
            if vars(value):
                self._visit_attributes(value, subject, False)
        elif isinstance(value, MethodType):
            self._reach([value.__self__, value.__func__], subject, is_open)
        elif isinstance(value, functools.partial):
            self._reach([value.func, value.args, value.keywords], subject, is_open)
        elif isinstance(value, ModuleType):
            if not is_foreign_module(value):
                self._visit_attributes(value, subject, False)
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            if isinstance(value, _CONTAINERS):
                self._visit_container(value, subject, is_open)
            elif isinstance(value, Mapping | Sequence):  # a ChainMap's own code names what it holds
                is_open = is_open or is_foreign_module(getmodule(type(value)))
            self._visit_hidden(value, subject)
            self._visit_attributes(value, subject, is_open)
            self._reach([type(value)], subject, False)

    def _visit_hidden(self, value: Any, subject: str) -> None:
        """What an object holds other than in attributes or items."""
        name = self.name(value)
        if isinstance(value, weakref.ref):
            self._entry(f"{name}()", subject, False, value)
        elif isinstance(value, ContextVar):
            self._entry(f"{name}.get(None)", subject, False, functools.partial(value.get, None))
        elif isinstance(value, bytearray | array.array) or hasattr(type(value), "__array__"):
            with suppress(TypeError, RuntimeError, ValueError):  # not all can be converted
                now = f"{self.name(np.asarray)}({name})"
                self._require(f"same_array({now}, {self.name(np.array(value))})", subject)

    def _reach(self, values: Any, subject: str, is_open: bool) -> None:
        self._pending.extend(
            (x, subject, is_open, None) for x in values if not isinstance(x, _ATOMS)
        )

    def _visit_tensor(self, tensor: Tensor, subject: str) -> None:
        if tensor in self.tensors:
            return
        self.tensors[tensor] = None
        node, role = f"{self.name(tensor)}._node", role_of(tensor._node)
        test = f"role_of({node}) == {self.name(role)}"
        if len(role) < 2:
            unhooked = f" and not {node}.hooks" if role else ""
            test = f"({node} is {self.name(tensor._node)}{unhooked} or {test})"
        self._require(test, f"{subject}.requires_grad")
        self._reach(role, f"a hook of {subject}", False)

    def _visit_function(self, function: FunctionType, subject: str) -> None:
        code = function.__code__
        if code in self._reads.code:
            self._reach([function.__defaults__, function.__kwdefaults__], subject, False)
        elif not is_foreign(code.co_filename):
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                contents = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            if code in self._reads.code:
                place = Place(CellAsMapping(cell), None)
                self._entry(f"{self.name(cell)}.cell_contents", variable, False, place)
            else:  # a wrapper, such as the one that `grad` returns
                self._reach([contents], subject, False)

    def _visit_class(self, kind: type) -> None:
        module = sys.modules.get(kind.__module__)
        if module is not None and is_foreign_module(module):
            return
        for key, value in vars(kind).items():
            function = getattr(value, "fget", None) or getattr(value, "__func__", value)
            ran = isinstance(function, FunctionType) and function.__code__ in self._reads.code
            if ran or (key in self._names and not key.startswith("__")):
                source, subject = f"{self.name(vars(kind))}[{key!r}]", f"{kind.__name__}.{key}"
                self._entry(source, subject, False, functools.partial(vars(kind).get, key))
                self._reach([function], subject, False)
        self._reach(kind.__bases__, "", False)

    def _visit_attributes(self, value: Any, subject: str, is_open: bool) -> None:
        name, attributes = self.name(value), getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            if not isinstance(value, ModuleType):  # a new attribute may hide one of the class
                self._require(
                    f"len({name}.__dict__) == {len(attributes)}", f"{subject}'s attributes"
                )
            for key in [key for key in attributes if is_open or key in self._names]:
                source = f"{self.name(attributes)}[{key!r}]"
                self._entry(source, f"{subject}.{key}", is_open, Place(attributes, key))
        for kind in type(value).__mro__:
            for key, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                wanted = ismemberdescriptor(member) and (is_open or key in self._names)
                if wanted and hasattr(value, key):
                    read = functools.partial(getattr, value, key)
                    self._entry(f"{name}.{key}", f"{subject}.{key}", is_open, read)

    def _visit_container(self, items: Any, subject: str, is_open: bool) -> None:
        name, is_dict = self.name(items), isinstance(items, Mapping)
        most = _SHORT_DICT if is_dict else _SHORT_LIST
        if isinstance(items, dict | list) and len(items) <= most:
            self._require(f"len({name}) == {len(items)}", subject)
            for key in items if is_dict else range(len(items)):
                plain = type(key) in (str, int)
                label = f"{subject}[{key!r}]" if plain else f"{subject}[...]"
                source = f"{name}[{repr(key) if plain else self.name(key)}]"
                self._entry(source, label, is_open, Place(items, key))
            return
        for part in (f"{name}.keys()", f"{name}.values()") if is_dict else (name,):
            before = tuple(eval(part, self.namespace))
            if not isinstance(items, tuple | frozenset):
                self._require(f"same_items({part}, {self.name(before)})", subject)
            self._reach(before, f"{subject}[...]", is_open)

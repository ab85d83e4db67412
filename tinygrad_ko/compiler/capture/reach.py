"""Everything that a running function can get hold of, each either guarded or known to be safe.

The walk starts from the function, its arguments and the globals that it names. It goes into every
container, and along an attribute or a closure's variable once a line that names it is about to
run. So it meets each object before the function does. If it meets one whose state it cannot see,
such as an iterator, a file or a clock, the trial stops there, and the call runs eagerly.
"""

from __future__ import annotations

import array
import gc
import operator
import random
import sys
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from inspect import ismemberdescriptor
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.capture import purity
from tinygrad_ko.compiler.capture.errors import NeedsPlainValues
from tinygrad_ko.compiler.capture.guards import Guards, refill
from tinygrad_ko.compiler.capture.places import CellAsMapping, Place
from tinygrad_ko.compiler.capture.walk import (
    ABSENT,
    ALWAYS,
    AS_A_WHOLE,
    LISTED,
    NAMED,
    PROBES,
    Walk,
    is_library_code,
)
from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.origin import is_library
from tinygrad_ko.core.tensor import Tensor, TensorLike

#: Longer lists and dicts are compared in one call instead of item by item.
_SHORT_LIST, _SHORT_DICT = 16, 128
#: Trusted packages whose classes leave their instances' attributes alone.
_NOT_READING_ATTRIBUTES = (purity.package_of(__name__), "abc", "typing")


class _Holder(NamedTuple):
    """An object with a `__dict__`, and a copy of that."""

    value: Any
    attributes: dict[str, Any]
    subject: str


class Reach(Walk):
    """Adds conditions to `guards` as it is told which names and which code the function uses."""

    def __init__(self, guards: Guards, exempt: Collection[tuple[int, Any]]) -> None:
        super().__init__(guards, exempt)
        self._holders: dict[int, _Holder] = {}

    def attribute(self, name: str, owner: Any) -> None:
        """The function uses this attribute: of `owner` if that is known here, else of anything."""
        self.notice(name)
        kind = type(owner)
        is_plain = id(owner) in self._holders and not purity.is_trusted(kind.__module__)
        is_exact = issubclass(kind, Tensor) or (is_plain and not _has_unwatched_methods(kind))
        self.notice(("attribute", name, id(owner) if is_exact else None))

    def finish(self) -> None:
        """Require that no object gains an attribute that the function would have found."""
        names = {event for event in self._events if type(event) is str}
        tests: dict[frozenset[str], str] = {}
        for value, before, subject in self._holders.values():
            attributes, subject = vars(value), f"{subject}'s attributes"
            undo = partial(refill, attributes, before)
            if any(event in self._events for event in self._openings(value)):
                self.guards.keep_keys(attributes, before, subject, undo)
            elif isinstance(value, Tensor | FunctionType) and not before:
                self.guards.require(f"not {self.guards.name(attributes)}", subject, undo)
            else:
                if (keys := frozenset(before)) not in tests:
                    tests[keys] = self.guards.name((names - keys).isdisjoint)
                if isinstance(value, ModuleType):  # which other code may be adding to
                    undo = partial(_remove, attributes, names - keys)
                self.guards.require(f"{tests[keys]}({self.guards.name(attributes)})", subject, undo)

    def _visit(self, value: Any, subject: str, how: int, place: Place | None = None) -> None:
        before = self._seen.get(id(value), (-1, None))[0]
        if before >= how:
            return
        self._seen[id(value)] = how, value
        kind, is_new = type(value), before < 0
        if issubclass(kind, TensorLike):  # an earlier trial stored its stand-in
            raise NeedsPlainValues
        if purity.is_excluded(value):
            is_known = False
        elif issubclass(kind, Tensor):
            is_known = self._visit_tensor(value, subject, how, is_new)
        elif issubclass(kind, type):
            is_known = self._visit_class(value, is_new)
        elif kind is FunctionType:
            is_known = self._visit_function(value, subject, is_new)
        elif issubclass(kind, purity.C_FUNCTIONS):
            is_known = self._visit_c_function(value, subject, how)
        elif issubclass(kind, ModuleType):
            self._visit_attributes(value, subject, how)
            self._reach([vars(value).get("__getattr__")], subject, how)
            is_known = True
        else:
            is_known = self._visit_instance(value, subject, how, is_new, place)
        if not is_known and how != LISTED:
            self.refuse(subject if callable(value) else f"{subject} (of type {kind.__name__})")

    def _visit_tensor(self, tensor: Tensor, subject: str, how: int, is_new: bool) -> bool:
        if is_new:
            self.guards.keep_role(tensor, subject)
            self._reach((tensor._node and tensor._node.hooks) or (), f"a hook of {subject}", NAMED)
            source = f"{self.guards.name(tensor)}.name"
            self._when(("read", "name"), self.guards.keep_value, source, tensor.name, subject, None)
        if hasattr(tensor, "__dict__"):
            # Most have no attributes, and only code that probes for one can tell if they gain one.
            visit = partial(self._visit_attributes, tensor, subject, how)
            self._when(ALWAYS if vars(tensor) else PROBES, visit)
            self._reach([type(tensor)], subject, how)
        return True

    def _visit_function(self, function: FunctionType, subject: str, is_new: bool) -> bool:
        code, module = function.__code__, _module_of(function)
        cells = {
            variable: Place(CellAsMapping(cell), None)
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        if purity.is_trusted(module):  # perhaps a wrapper, such as the one that `grad` returns
            self._reach([place.get() for place in cells.values()], subject, NAMED)
            return True
        if is_new:
            self._when(code, self._visit_running, function, code, cells, subject)
            name = partial(self._attribute, function, "__name__", function.__name__, subject, None)
            self._when(("read", "__name__"), name)
            event = ALWAYS if vars(function) else PROBES
            self._when(event, self._visit_attributes, function, subject, NAMED)
        return True

    def _visit_running(
        self, function: FunctionType, code: CodeType, cells: dict[str, Place], subject: str
    ) -> None:
        parts: dict[str, Any] = {"__code__": code, "__defaults__": function.__defaults__}
        parts["__kwdefaults__"] = function.__kwdefaults__
        if not is_library_code(code, _module_of(function)):
            for part, value in parts.items():
                if value is not None:
                    self._attribute(function, part, value, f"{subject}.{part}", None)
            defaults = [function.__defaults__, function.__kwdefaults__]
        else:
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._reach(defaults, f"a default of {subject}", NAMED)
        for variable, place in cells.items():
            self._when(("cell", variable), self._visit_cell, place, variable)

    def _visit_cell(self, place: Place, variable: str) -> None:
        try:
            value = self.guards.original(place.container[None])
        except ValueError:  # not assigned yet
            return self.refuse(f"{variable}, before anything is assigned to it")
        return self._entry(place, value, variable, NAMED)

    def _visit_c_function(self, function: Any, subject: str, how: int) -> bool:
        owner = getattr(function, "__self__", None)
        owner = getattr(function, "__objclass__", None) if owner is None else owner
        if purity.is_accessor(function):
            if how != LISTED:
                self.open_all()
            return True
        if owner is None or isinstance(owner, ModuleType):
            return purity.is_pure_function(function)
        self._reach([owner], subject, how)
        return True

    def _visit_class(self, kind: type, is_new: bool) -> bool:
        if kind in (operator.attrgetter, operator.methodcaller):
            self.open_all()
        if purity.is_written_in_c(kind):
            return purity.is_pure_class(kind)
        if purity.is_trusted(kind.__module__) or not is_new:
            return True
        file = str(getattr(sys.modules.get(kind.__module__), "__file__", ""))
        members, subject = dict(vars(kind)), f"{kind.__name__}'s attributes"
        if not (purity.is_standard(kind.__module__) or is_library[file]):
            undo = partial(_remove_members, kind, members)
            self.guards.keep_keys(vars(kind), members, subject, undo)
            self.guards.require(
                f"{self.guards.name(kind)}.__mro__ is {self.guards.name(kind.__mro__)}", subject
            )
        else:
            self.guards.require(f"len({self.guards.name(vars(kind))}) == {len(members)}", subject)
        for key, member in members.items():
            guard = partial(self._member, kind, key, member)
            function = member.__func__ if type(member) in (classmethod, staticmethod) else member
            if type(function) is FunctionType and not purity.is_trusted(_module_of(function)):
                self._when(function.__code__, guard)  # Python or the engine may call it unnamed
            elif not (key.startswith("__") and key.endswith("__")):
                for event in (key, *self._openings(kind)[1:]):
                    self._when(event, guard)
            elif callable(function):
                self._pending.append(guard)
            else:
                self._when(("read", key), guard)
        self._reach([*kind.__bases__, type(kind)], kind.__name__, NAMED)
        return True

    def _member(self, kind: type, key: str, member: Any) -> None:
        if self._is_unguarded((id(kind), key)):
            subject, source = f"{kind.__name__}.{key}", f"{self.guards.name(vars(kind))}[{key!r}]"
            if type(member) is FunctionType and type(kind) is type:
                source = f"{self.guards.name(kind)}.{key}" if key.isidentifier() else source
            self.guards.keep_value(source, member, subject, partial(setattr, kind, key, member))
            self._reach([member], subject, NAMED)

    def _visit_instance(
        self, value: Any, subject: str, how: int, is_new: bool, place: Place | None
    ) -> bool:
        kind, name, guards = type(value), self.guards.name(value), self.guards
        if generator := _generator_in(value):
            guards.note_generator(generator, subject)
            return True
        if issubclass(kind, Op):
            self._reach([value.body, value.rules, value.joint_rule], subject, NAMED)
            if value not in registry:  # its kernel runs at each call, but its rule can be replaced
                self._reach([value.kernel], subject, LISTED)
                self.open(value, by_library=True)
                self._visit_attributes(value, subject, LISTED)
            return True
        if purity.is_trusted(kind.__module__) and "__wrapped__" in getattr(value, "__dict__", ()):
            self._reach([value.__wrapped__], subject, how)  # such as another compiled function
            return True
        if kind is operator.attrgetter:
            for attribute in ".".join(value.__reduce__()[1]).split("."):
                self.attribute(attribute, None)
            return True
        if not purity.is_transparent(kind):  # NumPy's functions are of classes of their own
            return callable(value) and purity.is_trusted(getattr(value, "__module__", None))
        if isinstance(value, np.memmap):  # too large to compare at each call
            return False
        if isinstance(value, np.ndarray):
            if is_new:
                guards.keep_array(value, subject, place)
            self._when(("read", "base"), self._reach, [value.base], f"{subject}.base", how)
            self._reach(value.flat if value.dtype.hasobject else (), f"{subject}[...]", how)
        elif isinstance(value, purity.CONTAINERS):
            self._visit_container(value, subject, how, is_new)
        elif isinstance(value, bytearray | array.array):
            copy = value[:]
            guards.require(f"{name} == {guards.name(copy)}", subject, partial(refill, value, copy))
        elif isinstance(value, weakref.ref):
            guards.keep_value(f"{name}()", value(), subject, None)
            self._reach([value()], subject, how)
        elif isinstance(value, ContextVar):
            self._visit_context(value, subject, how)
        elif isinstance(value, purity.CACHED_FUNCTION):
            self._reach([value.__wrapped__, *guards.keep_cached(value, subject)], subject, how)
            return True
        elif isinstance(value, purity.WRAPPERS):
            self._reach(gc.get_referents(value), subject, how)
            return True
        elif isinstance(value, SimpleNamespace):
            self._when(AS_A_WHOLE, self.open, value, True)
        self._visit_attributes(value, subject, how)
        self._reach([kind], subject, how)
        return True

    def _visit_context(self, variable: ContextVar[Any], subject: str, how: int) -> None:
        def read() -> Any:
            try:
                return variable.get()
            except LookupError:
                return ABSENT

        value = read()
        undo = None if value is ABSENT else partial(variable.set, value)
        self.guards.keep_value(f"{self.guards.name(read)}()", value, subject, undo)
        self._reach([value], subject, how)

    def _visit_attributes(self, value: Any, subject: str, how: int) -> None:
        kind, guards = type(value), self.guards
        members: dict[str, Callable[[int], None]] = {}
        if kind.__dictoffset__ and isinstance(attributes := vars(value), dict):
            if id(value) not in self._holders:
                before = {key: guards.original(item) for key, item in attributes.items()}
                self._holders[id(value)] = _Holder(value, before, subject)
                if not isinstance(value, ModuleType | FunctionType | Tensor):
                    self._attribute(value, "__class__", kind, f"{subject}'s class", None)
                    self._attribute(value, "__dict__", attributes, f"{subject}'s attributes", None)
            for key, item in self._holders[id(value)].attributes.items():
                members[key] = partial(
                    self._entry, Place(attributes, key), item, f"{subject}.{key}"
                )
        for base in kind.__mro__:
            if "__slots__" in vars(base) and not purity.is_trusted(base.__module__):
                for key in [k for k, slot in vars(base).items() if ismemberdescriptor(slot)]:
                    item = getattr(value, key, ABSENT)
                    members[key] = partial(self._attribute, value, key, item, f"{subject}.{key}")
        is_unwatched = _has_unwatched_methods(kind)
        for key, member in members.items():
            if is_unwatched:
                self._pending.append(partial(member, how))
            else:
                self._when(("attribute", key, None), member, NAMED)
                self._when(("attribute", key, id(value)), member, NAMED)
        if isinstance(value, ModuleType):  # a computed name is not that of the import machinery
            members = {key: member for key, member in members.items() if not key.startswith("__")}
        for event, then in zip(self._openings(value), (LISTED, NAMED, NAMED), strict=True):
            self._when(event, self._open_members, value, members, then)

    def _open_members(
        self, value: Any, members: dict[str, Callable[[int], None]], how: int
    ) -> None:
        self._pending.extend(partial(member, how) for member in members.values())
        for kind in type(value).__mro__ if how != LISTED else ():
            self.notice(("open", id(kind)), kind)

    def _visit_container(self, items: Any, subject: str, how: int, is_new: bool) -> None:
        guards, name, is_dict = self.guards, self.guards.name(items), isinstance(items, dict)
        base: Any = next(
            kind for kind in (OrderedDict, *purity.CONTAINERS) if isinstance(items, kind)
        )
        values = tuple(
            map(guards.original, base.values(items) if is_dict else base.__iter__(items))
        )
        keys = tuple(base.__iter__(items)) if is_dict else range(len(values))
        undo = partial(refill, items, dict(zip(keys, values, strict=True)) if is_dict else values)
        # Looking an item up must not run a subclass's code, nor a defaultdict's factory.
        is_short = len(values) <= (_SHORT_DICT if is_dict else _SHORT_LIST)
        is_plain = issubclass(base, dict | list) and type(items).__getitem__ is base.__getitem__
        is_plain = is_plain and not hasattr(type(items), "__missing__")
        if is_new and is_dict:
            guards.keep_keys(items, keys, subject, undo)
        elif is_new and is_short and is_plain:
            guards.require(f"len({name}) == {len(values)}", subject, undo)
        if is_short and is_plain:
            for key, value in zip(keys, values, strict=True):
                label = f"{subject}[{key!r}]" if type(key) in (str, int) else f"{subject}[...]"
                self._entry(Place(items, key), value, label, how)
        else:
            if is_new and base not in (tuple, frozenset):
                now = f"{guards.name(base.values)}({name})" if is_dict else name
                guards.require(f"same_items({now}, {guards.name(values)})", subject, undo)
            self._reach(values, f"{subject}[...]", how)
        if is_dict or base in (set, frozenset):
            guards.keys.update(key for key in base.__iter__(items) if isinstance(key, Tensor))
        if is_dict:
            factory = items.default_factory if isinstance(items, defaultdict) else None
            others = [key for key in keys if not isinstance(key, type)]  # as in a table by class
            self._reach([*others, factory], f"a key of {subject}", how)
            self._reach(keys, f"a key of {subject}", LISTED)


def _module_of(function: FunctionType) -> Any:
    """Unlike `__module__`, this is not copied from a function that this one wraps."""
    return function.__globals__.get("__name__")


def _has_unwatched_methods(kind: type) -> bool:
    """Whether code that is not watched may read any attribute, as that of `np.vectorize` does."""
    if issubclass(kind, Mapping | Sequence) and purity.is_standard(kind.__module__):
        return True
    return any(
        purity.is_trusted(base.__module__)
        and not base.__module__.startswith(_NOT_READING_ATTRIBUTES)
        for base in kind.__mro__
    )


def _generator_in(value: Any) -> Any:
    """The object that keeps the state, if `value` is a generator of random numbers."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator
    if isinstance(value, np.random.RandomState | np.random.BitGenerator):
        return value
    return value if type(value) is random.Random else None


def _remove(attributes: dict[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        attributes.pop(key, None)


def _remove_members(kind: type, before: Mapping[str, Any]) -> None:
    for key in [key for key in vars(kind) if key not in before]:
        delattr(kind, key)

"""A walk over Python's objects that goes on as a running function names more of them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from tinygrad_ko.compiler.capture import purity
from tinygrad_ko.compiler.capture.errors import UnknownUse
from tinygrad_ko.compiler.capture.guards import Guards, is_atom
from tinygrad_ko.compiler.capture.places import Place
from tinygrad_ko.core.origin import is_library

#: How an object was reached. A library that lists attributes only looks for its own kinds.
LISTED, NAMED = range(2)
#: An event that has happened from the start.
ALWAYS = ("always",)
#: The function may read any attribute of any object.
ALL_OPEN = ("open", None)
#: The function calls `getattr` or its kin, and so can tell if an object gains an attribute.
PROBES = ("probes",)
#: The function compares or formats some object, which may then read all its attributes in C.
AS_A_WHOLE = ("as a whole",)
ABSENT = object()


def is_library_code(code: CodeType, module: Any) -> bool:
    """Whether `code` belongs to Python or to a registered library, which nobody redefines."""
    return purity.is_standard(module) or is_library[code.co_filename]


def _is_definition(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType)


class Walk:
    """Steps wait for events, such as the use of a name. Each guards the place that it leaves by."""

    def __init__(self, guards: Guards, exempt: Collection[tuple[int, Any]]) -> None:
        self.guards = guards
        self._exempt = exempt  # the places that hold inputs
        self._seen: dict[int, tuple[int, Any]] = {}
        self._guarded: set[tuple[int, Any]] = set()
        self._pending: deque[Callable[[], None]] = deque()
        #: An event is a name, code that runs, or a tuple such as ("cell", "x").
        self._events: dict[Hashable, Any] = {ALWAYS: None}
        self._waiting: dict[Hashable, list[Callable[[], None]]] = defaultdict(list)

    # What the function does

    def watch(self, value: Any, subject: str) -> None:
        """The function can use `value`."""
        self._reach([value], subject, NAMED)
        self._walk()

    def notice(self, event: Hashable, keep_alive: Any = None) -> None:
        """The function uses an attribute of this name, or runs this code."""
        if event not in self._events:
            self._events[event] = keep_alive
            self._pending.extend(self._waiting.pop(event, ()))
            self._walk()

    def open(self, value: Any, by_library: bool) -> None:
        """The function can use any attribute of `value`."""
        self.notice(("listed" if by_library else "open", id(value)), value)

    def open_all(self) -> None:
        """The function can use any attribute of anything."""
        self.notice(ALL_OPEN)

    def variable(self, scope: dict[str, Any], name: str, subject: str, is_library: bool) -> Any:
        """The function names a global, or a module's attribute. Gives its value, unwalked."""
        value = self.guards.original(scope[name])
        if not (is_library and _is_definition(value)):
            self._guard_entry(Place(scope, name), value, subject)
        return value

    def absent(self, scope: dict[str, Any], name: str) -> None:
        """The function names a global that does not exist."""
        if self._is_unguarded((id(scope), name)):
            self.guards.keep_absent(scope, name, name)

    def use(self, scope: dict[str, Any], name: str, subject: str) -> None:
        """The function can use all of what `variable` gave."""
        self._follow(Place(scope, name), self.guards.original(scope[name]), subject, NAMED)
        self._walk()

    def has_seen(self, value: Any) -> bool:
        """Whether `value` is older than the call, for all that the function can tell."""
        return id(value) in self._seen

    def refuse(self, subject: str) -> None:
        raise UnknownUse(f"it uses {subject}, which jit can neither guard nor knows to be safe")

    # The walk

    def _walk(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def _when(self, event: Hashable, action: Callable[..., None], *args: Any) -> None:
        queue = self._pending if event in self._events else self._waiting[event]
        queue.append(partial(action, *args))

    def _openings(self, value: Any) -> list[Hashable]:
        return [("listed", id(value)), ("open", id(value)), ALL_OPEN]

    def _reach(self, values: Iterable[Any], subject: str, how: int) -> None:
        self._pending.extend(
            partial(self._visit, x, subject, how) for x in values if not is_atom(x)
        )

    def _is_unguarded(self, identity: tuple[int, Any]) -> bool:
        """True once for each place, whose condition the caller then adds."""
        is_new = identity not in self._guarded
        self._guarded.add(identity)
        return is_new

    def _guard_entry(self, place: Place, value: Any, subject: str) -> None:
        if place.identity not in self._exempt and self._is_unguarded(place.identity):
            self.guards.keep_entry(place, value, subject)

    def _follow(self, place: Place, value: Any, subject: str, how: int) -> None:
        if place.identity not in self._exempt and not is_atom(value):
            self._pending.append(partial(self._visit, value, subject, how, place))

    def _entry(self, place: Place, value: Any, subject: str, how: int) -> None:
        """Require that `place` keeps `value`, and go on from there."""
        self._guard_entry(place, value, subject)
        self._follow(place, value, subject, how)

    def _attribute(self, owner: Any, key: str, value: Any, subject: str, how: int | None) -> None:
        """Like `_entry`, for an attribute that is not kept in a dict."""
        if self._is_unguarded((id(owner), key)):
            source = f"getattr({self.guards.name(owner)}, {key!r}, {self.guards.name(ABSENT)})"
            source = source if value is ABSENT else f"{self.guards.name(owner)}.{key}"
            undo = partial(object.__setattr__, owner, key, value)
            undo = partial(object.__delattr__, owner, key) if value is ABSENT else undo
            self.guards.keep_value(source, value, subject, undo)
        if how is not None:
            self._reach([value], subject, how)

    def _visit(self, value: Any, subject: str, how: int, place: Place | None = None) -> None:
        raise NotImplementedError

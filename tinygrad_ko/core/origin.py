"""Where a node came from: the user's source line, and the modules that were being called."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.types import Shape

Result = TypeVar("Result")

_library_folders: list[str] = []


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.text}" if self.text else "")


class _IsLibrary(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, file.startswith(tuple(_library_folders)))


#: Whether a source file is a registered library's. Every op asks, and a dict answers quickest.
is_library = _IsLibrary()


def register_library(init_file: str) -> None:
    """Have reports and diagrams name the caller's line, and not one in this package.

    A library of layers calls it with the `__file__` of its `__init__.py`.
    """
    _library_folders.append(os.path.join(os.path.dirname(init_file), ""))
    is_library.clear()


def user_frame(frame: FrameType) -> FrameType:
    """The innermost frame, from `frame` outwards, that is not a library's."""
    while is_library[frame.f_code.co_filename] and (caller := frame.f_back) is not None:
        frame = caller
    return frame


class ShapeWatcher(Protocol):
    """Follows what the user's code does with lengths, so that `jit` can let them vary."""

    def shape(self, shape: Shape) -> Shape:
        """What to give for `x.shape`."""

    def size(self, shape: Shape) -> Any:
        """What to give for `x.size`."""

    def fix(self, lengths: Shape) -> None:
        """The code is about to get these lengths as plain ints, which cannot be followed."""


shape_watcher: ContextVar[ShapeWatcher | None] = ContextVar("shape_watcher", default=None)


def is_ours(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether this is code of the engine or of `nn`, and not of another registered library."""
    package = namespace.get("__name__", "").partition(".")[0]
    return is_library[code.co_filename] and package in ("tinygrad_ko", "nn")


def watcher_of_caller() -> ShapeWatcher | None:
    """The `shape_watcher`, unless the caller is our own code, which uses `depend_on` instead."""
    watcher, caller = shape_watcher.get(), sys._getframe(2)
    return None if watcher is None or is_ours(caller.f_code, caller.f_globals) else watcher


def depend_on(*numbers: int) -> None:
    """Our code chooses by these lengths or hands them out, so `jit` must not vary them."""
    if watcher := shape_watcher.get():
        watcher.fix(numbers)


def current_source() -> Source:
    """The user's line that is running now."""
    frame = user_frame(sys._getframe(1))
    return Source(frame.f_code.co_filename, frame.f_lineno)


def source_of(node: Node) -> Source | None:
    """The user's line that made `node`."""
    return None if node.code is None else _source_at(node.code, node.instruction)


def _source_at(code: CodeType, instruction: int) -> Source:
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return Source(code.co_filename, next(lines, None) or code.co_firstlineno)


class Scope:
    """One call of a module. Two calls of the same module are two scopes."""

    __slots__ = ("module", "parent")

    def __init__(self, module: Any, parent: Scope | None) -> None:
        self.module = module
        self.parent = parent

    def chain(self) -> list[Scope]:
        """The enclosing calls, outermost first, ending with this one."""
        scopes = [self]
        while scopes[-1].parent is not None:
            scopes.append(scopes[-1].parent)
        return scopes[::-1]

    def name(self) -> str:
        """The module's attribute name within its caller, or else the name of its class."""
        if self.parent is not None:
            for name, module in getattr(self.parent.module, "named_modules", tuple)():
                if module is self.module and name:
                    return str(name)
        return type(self.module).__name__

    def path(self) -> str:
        """Such as `Net.encoder.0`."""
        return ".".join(scope.name() for scope in self.chain())


current_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


class Origin(NamedTuple):
    """Where an op was called."""

    scope: Scope | None
    code: CodeType
    instruction: int

    @property
    def source(self) -> Source:
        return _source_at(self.code, self.instruction)


def current_origin() -> Origin:
    """The module and the user's line that are running now."""
    frame = user_frame(sys._getframe(1))
    return Origin(current_scope.get(), frame.f_code, frame.f_lasti)


def call_in_scope(module: Any, function: Callable[..., Result], /, *args: Any, **kw: Any) -> Result:
    """Call `function`, marking the ops that it records as belonging to `module`."""
    token = current_scope.set(Scope(module, current_scope.get()))
    try:
        return function(*args, **kw)
    finally:
        current_scope.reset(token)

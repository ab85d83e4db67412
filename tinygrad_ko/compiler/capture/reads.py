"""Follows a trial run line by line, and tells `Reach` what each line is about to read."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, MemberDescriptorType, ModuleType
from typing import Any

from tinygrad_ko.compiler.capture import purity
from tinygrad_ko.compiler.capture.bytecode import GlobalUse, Line, Path, lines_of
from tinygrad_ko.compiler.capture.errors import Interruption, NeedsPlainValues, UnknownUse
from tinygrad_ko.compiler.capture.reach import Reach
from tinygrad_ko.compiler.capture.symbols import Script
from tinygrad_ko.compiler.capture.walk import AS_A_WHOLE, PROBES, is_library_code
from tinygrad_ko.core.origin import Source
from tinygrad_ko.core.tensor import TensorLike

_UNKNOWN = object()


class Reads:
    """There is a `script` if numbers or arrays have symbols, which some C functions would miss."""

    def __init__(self, reach: Reach, script: Script | None) -> None:
        self._reach, self._script = reach, script
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []
        #: For each piece of code that has run, with its globals, the lines still to be read.
        self._unread: dict[tuple[int, int], dict[int | None, Line]] = {}
        self._running: list[tuple[CodeType, dict[str, Any]]] = []  # so that the ids stay theirs
        #: The globals that were passed to `exec` or `eval`: the function had all that is in them.
        self._given_scopes: set[int] = set()
        self._trusted: set[Any] = set()
        self._importer: FrameType | None = None
        self._interruption: Interruption | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            for scope, name, function, _ in self._replaced:
                scope[name] = function
        if self._interruption is not None:  # the function caught it, and went on unwatched
            raise self._interruption

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if module in self._trusted or self._importer is not None:  # every op comes by here often
            return None
        if purity.is_trusted(module):
            return self._trusted.add(module)
        if frame.f_globals is vars(importlib._bootstrap):  # loading is no part of the function
            self._importer = frame
            return self._on_import
        if purity.is_standard(module) and (frame.f_back is None or frame.f_back.f_trace is None):
            return None  # trusted code called it
        code = frame.f_code
        if (id(code), id(frame.f_globals)) not in self._unread:
            self._unread[id(code), id(frame.f_globals)] = dict(lines_of(code, code.co_filename))
            self._running.append((code, frame.f_globals))
            caller = frame.f_back
            if code.co_name == "<module>" and caller and frame.f_globals is not caller.f_globals:
                self._given_scopes.add(id(frame.f_globals))
            self._run(frame, self._reach.notice, code)
        return self._on_line

    def _on_import(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._importer = None
        return self._on_import

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        unread = self._unread[id(frame.f_code), id(frame.f_globals)]
        line = unread.get(frame.f_lineno) if event == "line" else None
        if line is not None and not self._run(frame, self._read, frame, line):
            del unread[frame.f_lineno]
        if event == "exception" and self._script and not _is_in_library(frame):
            self._script.caught(arg[0])
        return self._on_line

    def _run(self, frame: FrameType, action: Callable[..., Any], *args: Any) -> Any:
        """If `action` stops the trial, remember that, and name the user's line."""
        try:
            return action(*args)
        except Interruption as interruption:
            if isinstance(interruption, UnknownUse):
                while frame.f_back and _is_in_library(frame):
                    frame = frame.f_back
                source = Source(frame.f_code.co_filename, frame.f_lineno)
                interruption.args = (f"{interruption} ({source})",)
            self._interruption = interruption
            raise

    def _read(self, frame: FrameType, line: Line) -> bool:
        """Gives whether what the line reads depends on its variables, so may differ next time."""
        is_library = _is_in_library(frame)
        depends_on_variables = bool(line.opened or line.paths)
        self._reach.guards.compares_identity |= line.compares_identity and not is_library
        if line.compares_or_formats and not is_library:
            self._reach.notice(AS_A_WHOLE)
        for variable in line.cells:
            self._reach.notice(("cell", variable))
        for name, level in line.imports:
            self._import(frame, name, level)
        self._attributes(line.attributes, is_library)
        for path in line.paths:
            owner = _value_at(frame, line, path._replace(attributes=()))
            self._attributes(path.attributes[:1], is_library, owner)
            self._attributes(path.attributes[1:], is_library)
        for use in line.globals:
            depends_on_variables |= self._global(frame, line, use, is_library)
        for opened in line.opened:
            self._open(_value_at(frame, line, opened), is_library)
        return depends_on_variables

    def _attributes(self, names: Iterable[str], is_library: bool, owner: Any = _UNKNOWN) -> None:
        for name in names:
            if name in purity.UNSAFE_ATTRIBUTES:
                self._reach.refuse(f".{name}")
            if name in purity.READING_OWN:
                self._open(owner, is_library=False)
            if name in purity.READING_ANY and not (is_library and name == "format"):
                self._reach.open_all()
            self._reach.attribute(name, owner)
            if not is_library:
                self._reach.notice(("read", name))

    def _import(self, frame: FrameType, name: str, level: int) -> None:
        try:
            name = importlib.util.resolve_name(
                "." * level + name, frame.f_globals.get("__package__")
            )
            importlib.import_module(name)
        except ImportError:
            self._reach.refuse(f"the module {name}, which cannot be imported now")
        for module in (name, purity.package_of(name)):
            self._reach.variable(sys.modules, module, module, is_library=False)
            self._reach.use(sys.modules, module, module)

    def _global(self, frame: FrameType, line: Line, use: GlobalUse, is_library: bool) -> bool:
        """Follow `np.linalg.norm` as far as it goes through modules, and nothing else in them."""
        scope, name, attributes = frame.f_globals, use.path.root, list(use.path.attributes)
        subject, is_fixed = name, is_library
        is_given = id(scope) in self._given_scopes
        is_top_level = frame.f_code.co_name == "<module>" and frame.f_locals is not scope
        if (is_given and name in scope) or (is_top_level and name in frame.f_locals):
            self._attributes(attributes, is_library)
            return False
        if name not in scope:
            if not is_given and not (is_library and name in frame.f_builtins):
                self._reach.absent(scope, name)
            scope, is_fixed = frame.f_builtins, True
            if name not in scope:
                return False
        value = self._reach.variable(scope, name, subject, is_fixed)
        while attributes and type(value) is ModuleType:
            if attributes[0] not in vars(value) and purity.is_trusted(value.__name__):
                getattr(value, attributes[0], None)  # NumPy loads its parts when first asked
            if attributes[0] not in vars(value):
                break
            scope, name = vars(value), attributes.pop(0)
            subject = f"{subject}.{name}"
            value = self._reach.variable(scope, name, subject, is_library)
        self._attributes(attributes, is_library)
        if any(value is function for function in (eval, exec, locals, vars)):
            for variable in frame.f_code.co_freevars:
                self._reach.notice(("cell", variable))
        self._reach.guards.compares_identity |= value is id and not is_library
        if not is_library and any(value is function for function in (repr, str, format)):
            self._reach.notice(AS_A_WHOLE)
        arguments = None if attributes else use.arguments
        if purity.is_accessor(value):
            values = [_value_at(frame, line, path) for path in arguments or [None]]
            self._access(value, [*values, _UNKNOWN], is_library, arguments == ())
            return True
        if value is type and self._script and not is_library:
            argument = _value_at(frame, line, arguments[0] if arguments else None)
            if argument is _UNKNOWN or issubclass(type(argument), TensorLike):
                raise NeedsPlainValues
            return True
        self._reach.use(scope, name, subject)
        is_math = type(value) is BuiltinFunctionType and value.__self__ is math
        if is_math and self._script and arguments and scope[name] is value:
            scope[name] = self._script.following(value)
            self._replaced.append((scope, name, value, scope[name]))  # its id must stay its own
            self._reach.guards.originals[id(scope[name])] = value
        return False

    def _access(self, accessor: Any, values: list[Any], is_library: bool, bare: bool) -> None:
        """`getattr(*values)`, or one of its kin."""
        if not is_library:
            self._reach.notice(PROBES)
        if accessor in purity.BY_NAME and type(values[1]) is str:
            self._attributes([values[1]], is_library, values[0])
            if values[1] == "__dict__":
                self._open(values[0], is_library)
        elif not bare:
            self._open(values[0], is_library)

    def _open(self, value: Any, is_library: bool) -> None:
        if value is _UNKNOWN:
            self._reach.open_all()
        else:
            self._reach.open(value, is_library)


def _is_in_library(frame: FrameType) -> bool:
    return is_library_code(frame.f_code, frame.f_globals.get("__name__"))


def _value_at(frame: FrameType, line: Line, path: Path | None) -> Any:
    """What `path` will give on this line, if that can be told without running any code."""
    if path is None or (path.scope == "local" and path.root in line.assigned):
        return _UNKNOWN
    scope = frame.f_locals if path.scope == "local" else frame.f_globals
    value = path.root if path.scope == "constant" else scope.get(path.root, _UNKNOWN)
    for name in path.attributes:
        if value is not _UNKNOWN:
            owner, value = value, inspect.getattr_static(value, name, _UNKNOWN)
            if type(value) is MemberDescriptorType:
                value = getattr(owner, name, _UNKNOWN)
            elif hasattr(type(value), "__get__"):
                value = _UNKNOWN
    return value

"""Notes which of the user's code runs in a trial, and so which names it may read."""

from __future__ import annotations

import dis
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ko.core.origin import ENGINE_FOLDER
from tinygrad_ko.core.tensor import Tensor

_DYNAMIC_ACCESS = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_HANDING_OVER = {"Thread.start", "ThreadPoolExecutor.submit"}


@functools.cache
def is_foreign(file: str) -> bool:
    """Whether `file` is the engine's, NumPy's or Python's, none of which hold a user's state."""
    if file.startswith((ENGINE_FOLDER, os.path.dirname(np.__file__), "<frozen")):
        return True
    return file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file


def is_foreign_module(module: ModuleType | None) -> bool:
    if file := getattr(module, "__file__", None):
        return is_foreign(str(file))
    return module is None or module.__name__ in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def globals_in(code: CodeType) -> list[str]:
    """Unlike `co_names`, this does not take the `step` in `optimizer.step` for a global."""
    kinds = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    names = [step.argval for step in dis.get_instructions(code) if step.opname in kinds]
    return names + [x for x in code.co_consts if type(x) is str and "globals" in names]


class Reads:
    """The names in the code that ran, and the objects whose attributes it may reach by any name."""

    def __init__(self) -> None:
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.open_objects: dict[int, Any] = {}
        self.used_threads = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> None:
        code = frame.f_code
        if is_foreign(code.co_filename):
            self.used_threads |= code.co_qualname in _HANDING_OVER
            return
        self.code[code] = frame.f_globals
        if not _DYNAMIC_ACCESS.isdisjoint(code.co_names):
            named = [frame.f_globals.get(name) for name in globals_in(code)]
            for value in [*frame.f_locals.values(), *named]:
                if not isinstance(value, Tensor | np.ndarray | ModuleType | type):
                    self.open_objects[id(value)] = value

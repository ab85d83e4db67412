"""The code that `jit` trusts: what it gives depends on its arguments alone, and it has no effect.

Python code needs no entry here, as `jit` watches what it reads. C code cannot be watched, so a
function that could call any which is not listed runs eagerly.
"""

from __future__ import annotations

import array
import builtins
import datetime
import functools
import operator
import os
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from contextvars import ContextVar
from typing import Any

import numpy as np

#: Immutable, and equal if their `repr` is.
ATOMS = (
    int, float, complex, bool, str, bytes, type(None), type(...), type(NotImplemented), range,
    np.generic, np.dtype, re.Pattern, datetime.timedelta,
)  # fmt: skip
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
#: These never change, and do nothing but pass on to the objects that they refer to.
WRAPPERS: tuple[type, ...] = (
    types.MethodType, types.MappingProxyType, types.GenericAlias, types.UnionType, slice, property,
    classmethod, staticmethod, functools.partial, operator.itemgetter, np.ufunc,
    type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
CACHED_FUNCTION = type(functools.cache(abs))
C_FUNCTIONS = (
    types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType,
    types.WrapperDescriptorType, types.MethodWrapperType,
)  # fmt: skip
#: These read attributes whose names are their arguments, or that read them all.
BY_NAME, _ALL_NAMES = (getattr, hasattr, setattr, delattr), (vars, dir)
#: Methods that read any attribute of their own object.
READING_OWN = ("__reduce_ex__", "__getstate__")
#: Methods that read any attribute of any object.
READING_ANY = ("__getattribute__", "format", "format_map")
#: Attributes that lead to state that has no guard, or to a file, whoever has them.
UNSAFE_ATTRIBUTES = frozenset({
    "__globals__", "__builtins__", "__closure__", "__subclasses__", "__traceback__", "gi_frame",
    "tofile", "ctypes", "locked", "spawn",
})  # fmt: skip

#: The C classes whose instances hold nothing that the guards cannot see.
_TRANSPARENT = frozenset({
    object, *ATOMS, *CONTAINERS, *WRAPPERS, OrderedDict, defaultdict, types.SimpleNamespace,
    types.MemberDescriptorType, types.GetSetDescriptorType, type(namedtuple("Pair", "a").a),  # type: ignore[attr-defined]
    np.ndarray, bytearray, array.array, weakref.ref, ContextVar, CACHED_FUNCTION,
    type(threading.Lock()), type(threading.RLock()),
})  # fmt: skip
#: Packages whose Python code is not watched either.
_TRUSTED = frozenset({
    __name__.partition(".")[0], "numpy", "re", "typing", "abc", "enum", "warnings", "weakref",
    "_weakrefset",
})  # fmt: skip
_PURE_MODULES = _TRUSTED | {
    "math", "cmath", "operator", "itertools", "functools", "collections", "bisect", "heapq",
    "struct", "json", "types", "array", "contextvars", "ml_dtypes",
}  # fmt: skip
_PURE_BUILTINS = frozenset({
    "abs", "all", "any", "ascii", "bin", "callable", "chr", "divmod", "format", "hash", "hex", "id",
    "isinstance", "issubclass", "iter", "len", "locals", "max", "min", "next", "oct", "ord", "pow",
    "repr", "round", "sorted", "sum", "__build_class__", "compile", "eval", "exec",
})  # fmt: skip
#: The parts of the pure modules that use files, or read attributes unseen.
_IMPURE = frozenset(map(id, (
    np.load, np.loadtxt, np.genfromtxt, np.fromfile, np.fromregex, np.memmap, np.save, np.savez,
    np.savez_compressed, np.savetxt, np.datetime64, np.geterr, np.seterr, np.get_printoptions,
    np.set_printoptions, np.lib.npyio.DataSource, np.lib.format.open_memmap,
    np.lib.format.read_array, np.lib.format.write_array,
)))  # fmt: skip
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def package_of(module: Any) -> str:
    """The top package of the module of this name."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_trusted(module: Any) -> bool:
    """Whether the code in the module of this name needs no watching."""
    return package_of(module) in _TRUSTED


def is_standard(module: Any) -> bool:
    """Whether the module of this name is Python's own, or was made by `namedtuple`."""
    package = package_of(module)
    return package in sys.stdlib_module_names or package.startswith("namedtuple_")


def is_written_in_c(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE)


def is_excluded(value: Any) -> bool:
    """Whether `value` is one of the few impure parts of a trusted package."""
    return id(value) in _IMPURE


def is_accessor(value: Any) -> bool:
    """Whether `value` is `getattr`, `vars` or one of their kin."""
    return any(value is accessor for accessor in (*BY_NAME, *_ALL_NAMES))


def is_pure_class(kind: type) -> bool:
    """Whether making an instance of a C class, and using that, is safe."""
    module = package_of(kind.__module__).lstrip("_")
    return kind in _TRANSPARENT or module == "builtins" or module in _PURE_MODULES


def is_pure_function(function: Any) -> bool:
    """Whether calling a C function that belongs to a module is safe."""
    module = package_of(function.__module__).lstrip("_")
    if module == builtins.__name__:
        return function.__name__ in _PURE_BUILTINS
    return module in _PURE_MODULES or function in (os.fspath, sys.intern)


def is_transparent(kind: type) -> bool:
    """Whether the guards can see all that an existing instance of `kind` holds."""
    return all(
        base in _TRANSPARENT or not is_written_in_c(base) or base.__module__ == "typing"
        for base in kind.__mro__
    )

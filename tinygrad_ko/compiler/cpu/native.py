"""LLVM IR to machine code in this process."""

from __future__ import annotations

import hashlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from tinygrad_ko.compiler.cpu import cache
from tinygrad_ko.compiler.cpu.writer import Code
from tinygrad_ko.compiler.target import Target, host


class Function:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, engine: Any, name: str) -> None:
        self.address: int = engine.get_function_address(name)
        self._engine = engine  # owns the code


_loaded: weakref.WeakValueDictionary[tuple[str, Target], Function] = weakref.WeakValueDictionary()
_recent: deque[list[Function]] = deque(maxlen=64)  # spares a function that is traced again
lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a job
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


#: The optimization level, relocation model and code model. A JIT's default code model has 64-bit
#: addresses: LLVM maps code and constants separately, and they may land gigabytes apart.
_GENERATOR_OPTIONS = (2, "static", "jitdefault")


def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    if target.triple == host().triple:
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, *_GENERATOR_OPTIONS, jit=True)


def object_code(source: str, target: Target) -> bytes:
    """The IR is vectorised already, so it goes straight to the code generator."""
    import llvmlite.binding as llvm

    # The source stands for the graph and for the version of this compiler alike.
    recipe = llvm.llvm_version_info, _GENERATOR_OPTIONS, target, source
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()
    code = cache.read(key)
    if code is None:
        machine = _machine(target)
        header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(header + source, context) as module,
        ):
            module.verify()
            code = bytes(machine.emit_object(module))
        cache.write(key, code)
    return code


def link(source: str, names: Iterable[str], target: Target) -> list[Function]:
    """The functions of `source` with these names, ready to call."""
    import llvmlite.binding as llvm

    with lock:
        code = object_code(source, target)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return [Function(engine, name) for name in names]


def module_source(kernels: Iterable[Code]) -> str:
    """The kernels as one module, named `k0`, `k1` and so on."""
    attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins"'
    parts, declarations = [], set[str]()
    for number, code in enumerate(kernels):
        parts.append(
            f"define void @k{number}(ptr %arguments, i64 %count) {attributes} {{\n{code.body}\n}}"
        )
        declarations |= code.declarations
    return "\n".join([*sorted(declarations), *parts])


def load(kernels: Iterable[Code], target: Target) -> dict[str, Function]:
    """The function for each kernel's body. Only those not in memory yet are compiled."""
    with lock:
        distinct = {code.body: code for code in kernels}
        functions = {body: f for body in distinct if (f := _loaded.get((body, target))) is not None}
        missing = [code for body, code in distinct.items() if body not in functions]
        if missing:
            linked = link(module_source(missing), [f"k{i}" for i in range(len(missing))], target)
            _recent.append(linked)
            for code, function in zip(missing, linked, strict=True):
                functions[code.body] = _loaded[code.body, target] = function
        return functions

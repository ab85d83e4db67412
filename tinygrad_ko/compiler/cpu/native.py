"""LLVM IR to machine code in this process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tinygrad_ko.compiler.cpu import cache
from tinygrad_ko.compiler.cpu.writer import Code
from tinygrad_ko.compiler.target import Target, host
from tinygrad_ko.compiler.threads import get_num_threads, llvm_lock, side_by_side


class Function:
    """Machine code, which stays loaded for as long as this object lives."""

    def __init__(self, engine: Any, name: str) -> None:
        self.address: int = engine.get_function_address(name)
        self._engine = engine  # owns the code


_loaded: weakref.WeakValueDictionary[tuple[str, Target], Function] = weakref.WeakValueDictionary()
_recent: deque[list[Function]] = deque(maxlen=64)  # spares a function that is traced again


#: The optimization level, relocation model and code model. A JIT's default code model has 64-bit
#: addresses: LLVM maps code and constants separately, and they may land gigabytes apart.
_GENERATOR_OPTIONS = (2, "static", "jitdefault")
#: So many characters of IR take long enough to be worth a module and a thread of their own.
_MODULE_SIZE = 12_000


def _machine(target: Target) -> Any:
    import llvmlite.binding as llvm

    if target.triple == host().triple:
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, *_GENERATOR_OPTIONS, jit=True)


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, which other threads need not wait for.

    llvmlite takes one lock around every call, because most users share LLVM's global context.
    A module with a context and a machine of its own shares nothing.
    """
    from llvmlite.binding import ffi

    unlocked = getattr(getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)
    if unlocked is None:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, True, error)):
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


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
            code = _emit_object(machine, module)
        cache.write(key, code)
    return code


def link(code: bytes, names: Iterable[str], target: Target) -> list[Function]:
    """The functions of the object `code` with these names, ready to call."""
    import llvmlite.binding as llvm

    with llvm_lock:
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


def _balanced(kernels: Sequence[Code]) -> list[list[Code]]:
    """Modules of about one size, for a thread each."""
    total = sum([len(code.body) for code in kernels])
    count = min(get_num_threads(), max(total // _MODULE_SIZE, 1), len(kernels))
    modules, sizes = [list[Code]() for _ in range(count)], [0] * count
    for code in sorted(kernels, key=lambda code: -len(code.body)):
        smallest = sizes.index(min(sizes))
        modules[smallest].append(code)
        sizes[smallest] += len(code.body)
    return modules


def load(
    kernels: Iterable[Code], target: Target, meanwhile: Callable[[], Any] | None = None
) -> dict[str, Function]:
    """The function for each kernel's body. Only those not in memory yet are compiled."""
    with llvm_lock:
        distinct = {code.body: code for code in kernels}
        functions = {body: f for body in distinct if (f := _loaded.get((body, target))) is not None}
        modules = _balanced([code for body, code in distinct.items() if body not in functions])
        jobs = [functools.partial(object_code, module_source(x), target) for x in modules]
        codes = side_by_side([meanwhile, *jobs])[1:] if meanwhile else side_by_side(jobs)
        for module, object_file in zip(modules, codes, strict=True):
            linked = link(object_file, [f"k{i}" for i in range(len(module))], target)
            for code, function in zip(module, linked, strict=True):
                functions[code.body] = _loaded[code.body, target] = function
        if modules:
            _recent.append(list(functions.values()))
        return functions

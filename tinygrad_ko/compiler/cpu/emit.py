"""From kernels to LLVM IR."""

from __future__ import annotations

import functools

from tinygrad_ko.compiler.cpu.jobs import emit_jobs
from tinygrad_ko.compiler.cpu.loops import emit_loop
from tinygrad_ko.compiler.cpu.tiles import emit_contraction
from tinygrad_ko.compiler.cpu.transposition import emit_transposition, is_transposition
from tinygrad_ko.compiler.cpu.writer import Code
from tinygrad_ko.compiler.kernels import Contraction, Loop
from tinygrad_ko.compiler.routines import Jobs
from tinygrad_ko.compiler.target import Target


@functools.lru_cache(maxsize=1024)
def emit(kernel: Loop | Contraction | Jobs, target: Target) -> Code:
    if isinstance(kernel, Jobs):
        return emit_jobs(kernel, target)
    if isinstance(kernel, Contraction):
        return emit_contraction(kernel, target)
    return (emit_transposition if is_transposition(kernel) else emit_loop)(kernel, target)

"""`jit`: a function's ops, traced and compiled to one native call.

A call passes through `capture`, `padding` if its lengths vary, `lower`, `schedule`, `cpu` and
`runtime`, in that order. Most of that is imported only when first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import isroutine
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from tinygrad_ko.compiler.capture.errors import JitError
from tinygrad_ko.compiler.capture.trace import is_tracing
from tinygrad_ko.compiler.eager import compiled_when_large, numpy_only
from tinygrad_ko.compiler.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from tinygrad_ko.compiler.function import Compiled

__all__ = [
    "JitError",
    "compiled_when_large",
    "get_num_threads",
    "is_tracing",
    "jit",
    "numpy_only",
    "set_num_threads",
]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def jit(
    function: Callable[Arguments, Result],
    *,
    threads: int | None = None,
    defer: bool = True,
    pad: Mapping[tuple[int, int], int] | None = None,
) -> Compiled[Arguments, Result]:
    """Compile `function`, with any backward pass and optimizer update in it, to native code.

    Each call gives what the eager call would give, or a `JitError` that says why it cannot.
    `threads` limits this one function, below `get_num_threads()`. With `defer`, a call runs eagerly
    while compiling it would not pay. Without, how a call runs never depends on earlier calls.

    Lengths that vary are padded, with the same results. `pad={(0, 1): 32}` decides how: axis 1 of
    the first array among the arguments is rounded up to a multiple of 32.

    The result has `explain(*args)`, `profile(*args)`, `compilations` and `fallbacks`.

    >>> @tk.jit
    ... def mean_square(x):
    ...     return (x * x).mean()
    >>> mean_square(tk.Tensor([1.0, 3.0])).item(), mean_square(tk.Tensor([2.0, 4.0])).item()
    (5.0, 10.0)
    >>> mean_square.compilations
    1
    """
    from tinygrad_ko.compiler.function import Compiled, CompiledObject

    if not callable(function):
        raise TypeError(f"jit needs a function or a Module, not {type(function).__name__}.")
    if threads is not None and threads < 1:
        raise ValueError(f"jit needs at least one thread, not {threads}.")
    if not all(isinstance(n, int) and n >= 1 for n in (pad or {}).values()):
        raise ValueError(f"pad maps (array, axis) to a whole number from 1, but is {pad}.")
    if isinstance(function, Compiled):
        return function
    return (Compiled if isroutine(function) else CompiledObject)(function, threads, defer, pad)

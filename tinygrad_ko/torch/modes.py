"""Switches for recording and compiling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_ko.compiler import jit
from tinygrad_ko.core.modes import no_grad, using

__all__ = ["compile", "inference_mode", "set_grad_enabled"]


class set_grad_enabled:
    """Switch recording on or off: from now on, for a `with` block, or for a decorated function."""

    def __init__(self, mode: bool) -> None:
        self._switch = using(records=bool(mode))
        self._switch.__enter__()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        self._switch.__exit__(*exception)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__(None, None, None)
        return self._switch(function)


def inference_mode(mode: Any = True) -> Any:
    """`no_grad`, unless `mode` is false."""
    return no_grad(mode) if callable(mode) else no_grad() if mode else using()


def compile(model: Any = None, **options: Any) -> Any:
    """`tk.jit`. It needs none of PyTorch's options, such as `mode=` and `fullgraph=`."""
    return jit if model is None else jit(model)

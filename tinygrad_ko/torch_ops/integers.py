"""Integers from `tinygrad_ko.torch`, whose arithmetic gives float32 as it does in PyTorch.

In NumPy, `arange(n) / n` and `floats * integers` are float64. In a ported model they would widen
everything after them. Operators cannot know whose meaning is wanted, so the integers carry it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tinygrad_ko.core.tensor import Tensor


class TorchIntegers(Tensor):
    """Integers or booleans that `torch.*` made, or that an operator or a method made of such."""

    __slots__ = ()


TorchIntegers.__name__ = "Tensor"  # it prints as any other


def marked(result: Any, given: tuple[Any, ...] = ()) -> Any:
    """`result`, with the new Tensors of integers in it as `TorchIntegers`."""
    if type(result) is Tensor:
        if result._array.dtype.kind in "biu" and not any(result is x for x in given):
            result.__class__ = TorchIntegers
    elif isinstance(result, tuple):
        for item in result:
            marked(item, given)
    return result


def marking(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, giving its integers as `TorchIntegers`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return marked(function(*args, **kwargs), args)

    return call

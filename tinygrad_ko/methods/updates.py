"""Methods that write into the Tensor: `+=`, and PyTorch's names that end in an underscore."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, cast

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.ops.inplace import write
from tinygrad_ko.torch_ops.arguments import Function, Operand
from tinygrad_ko.torch_ops.random import Generator, bernoulli, drawn


def overwrite(target: Tensor, result: Tensor, name: str) -> Tensor:
    """Write `result`, which the function `name` made of `target`, into `target`."""
    if result.shape != target.shape:
        raise ValueError(f"In-place {name} would turn shape {target.shape} into {result.shape}.")
    write(target, ops.astype(result, target.dtype, casting="same_kind", copy=False))
    return target


def in_place(function: Function) -> Function:
    """The method that writes `function(self, ...)` into the Tensor, and returns the Tensor."""
    name = function.__name__

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return overwrite(self, function(self, *args, **kwargs), name)

    method.__name__ = method.__qualname__ = f"{name}_"
    method.__doc__ = f"`{name}`, written into this Tensor, which it returns."
    vars(method)["__wrapped__"] = function  # for its signature
    return cast(Function, method)


def keeping_shape(name: str) -> Callable[..., NoReturn]:
    """The method that refuses to change the Tensor's shape in place."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available: a Tensor keeps its shape."""
        raise TypeError(f"A Tensor keeps its shape. For x.{name}_(...), write x = x.{name}(...).")

    return method


def fill(self: Tensor, value: Operand) -> None:
    """Write `value` everywhere."""
    self[...] = value


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Write `value` everywhere, and return this Tensor."""
    self[...] = value
    return self


def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Take the values of `src`, broadcast and cast, and return this Tensor."""
    return fill_(self, src)


def zero_(self: Tensor) -> Tensor:
    """Write zeros everywhere, and return this Tensor."""
    return fill_(self, 0)


def fill_diagonal_(self: Tensor, fill_value: Operand) -> Tensor:
    """Write `fill_value` on the main diagonal, and return this Tensor."""
    ops.fill_diagonal(self, fill_value)
    return self


def detach_(self: Tensor) -> Tensor:
    """Take this Tensor out of the graph, and return it."""
    self._node = self._view_of = None
    return self


def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with uniform draws between `a` and `b`, and return this Tensor."""
    return fill_(self, drawn(generator, ops.random.uniform, a, b, self.shape, self.dtype))


def normal_(
    self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None
) -> Tensor:
    """Fill with normal draws, and return this Tensor."""
    return fill_(self, drawn(generator, ops.random.normal, mean, std, self.shape, self.dtype))


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential draws of rate `lambd`, and return this Tensor."""
    return fill_(self, drawn(generator, ops.random.exponential, 1 / lambd, self.shape, self.dtype))


def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones, each with probability `p`, and else zeros; and return this Tensor."""
    return fill_(self, bernoulli(self, p, generator=generator))


def random_(
    self: Tensor, low: int, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Fill with integers drawn from [low, to), or from [0, low), and return this Tensor."""
    return fill_(self, drawn(generator, ops.random.randint, low, to, self.shape, np.int64))

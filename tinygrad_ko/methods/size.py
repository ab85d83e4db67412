"""`x.size`, which is a number in NumPy and a method in PyTorch, and so is both here."""

from __future__ import annotations

import functools
import math
from typing import Any, overload

from tinygrad_ko.core.types import Shape, Value


class Size(int):
    """The number of elements, as in NumPy. Called, it gives the shape or one length."""

    _shape: Shape

    @overload
    def __call__(self) -> Shape: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> Any:
        if dim is None:
            return self._shape
        try:
            return self._shape[dim]
        except IndexError:
            raise IndexError(f"A Tensor of shape {self._shape} has no axis {dim}.") from None

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Value, **kwargs: Any) -> Any:
        """NumPy would take a subclass of int for an int64, and widen float32 to float64."""
        return getattr(ufunc, method)(*(int(x) if type(x) is Size else x for x in inputs), **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@functools.lru_cache(maxsize=1024)
def size_of(shape: Shape) -> Size:
    """The `Size` of a shape, cached because each use of `x.size` needs one."""
    size = Size(math.prod(shape))
    size._shape = shape
    return size

"""Python numbers that vary from call to call, as inputs of compiled code."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.origin import is_library
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import require

_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_SHIFTS = ("left_shift", "right_shift")
# Python's own arithmetic on numbers gives numbers, where NumPy's functions give typed scalars.
_PYTHON_ARITHMETIC = {
    "add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute",
    "floor_divide", "remainder", *_BITWISE, *_SHIFTS,
}  # fmt: skip
_LARGEST = 2**62


class Number(Tensor):
    """Stands in for a Python number that varies: it takes the dtype of whatever it meets.

    Where only a plain number will do, the trial fails, and the next one is given a plain number.
    """

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the user's `isinstance(n, int)` takes the branch that it takes eagerly."""
        if is_library[sys._getframe(1).f_code.co_filename]:
            return Number
        return float if self.dtype.kind == "f" else int

    def __hash__(self) -> int:
        if not is_library[sys._getframe(1).f_code.co_filename]:
            raise TypeError("As a key, a number must be a plain one.")
        return id(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def _immutable(self, other: Any) -> Any:
        return NotImplemented  # so `n += 1` makes a new number

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _immutable
    __ifloordiv__ = __imod__ = __ipow__ = _immutable
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _immutable


def gives_number(op: Op, operands: Sequence[Value]) -> bool:
    """Whether eager mode leaves this call to Python's arithmetic."""
    return op.name in _PYTHON_ARITHMETIC and all(
        type(x) in (Number, int, float, bool) for x in operands
    )


def require_exact(op: Op, operands: Sequence[Value]) -> None:
    """Leave to eager mode what int64 does unlike Python: overflow, `n // 0` and `n ** -1`."""
    if op.name in _SHIFTS:
        raise TypeError("A shift needs plain numbers.")
    if op.name in _BITWISE:
        return
    if any(x.dtype.kind == "f" if type(x) is Number else type(x) is float for x in operands):
        return
    floats = [x.astype(float) if type(x) is Number else float(x) for x in operands]
    with np.errstate(all="ignore"):
        rough = op(*floats)
    holds = abs(rough) < _LARGEST
    if op.name == "power":
        holds = holds & (floats[1] >= 0)
    require(rough, holds, "{} is no int64", OverflowError)


def with_numbers_cast(op: Op, operands: Sequence[Value]) -> list[Value]:
    """`operands`, with each Number in the dtype that NumPy would give a Python number."""
    dtypes = [x.dtype for x in operands if hasattr(x, "dtype") and type(x) is not Number]

    def cast(number: Tensor) -> Tensor:
        is_float = number.dtype.kind == "f"
        if not dtypes or not (is_float or op.family is Family.ELEMENTWISE):
            return number
        dtype = np.result_type(*dtypes, 0.0 if is_float else 0)
        if dtype.kind in "iu" and dtype != number.dtype:
            fits = (number >= np.iinfo(dtype).min) & (number <= min(np.iinfo(dtype).max, _LARGEST))
            require(number, fits, f"{{}} is no {dtype}", OverflowError)
        return number.astype(dtype, copy=False)

    return [cast(x) if type(x) is Number else x for x in operands]

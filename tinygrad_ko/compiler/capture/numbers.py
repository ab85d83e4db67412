"""A varying Python number inside the engine: a Tensor that takes the dtype of what it meets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import require

# Python's own arithmetic on numbers gives numbers, where NumPy's functions give typed scalars.
_PYTHON_ARITHMETIC = {
    "add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute",
}  # fmt: skip
_LARGEST = np.iinfo(np.int64).max


class Number(Tensor):
    """What the symbol for an int or a float becomes as the operand of an op."""

    __slots__ = ()


def gives_number(op: Op, operands: Sequence[Value]) -> bool:
    """Whether eager mode leaves this call to Python's arithmetic."""
    return op.name in _PYTHON_ARITHMETIC and all(
        type(x) in (Number, int, float, bool) for x in operands
    )


def with_numbers_cast(op: Op, operands: Sequence[Value]) -> list[Value]:
    """`operands`, with each Number in the dtype that NumPy would give a Python number."""
    dtypes = [x.dtype for x in operands if hasattr(x, "dtype") and type(x) is not Number]

    def cast(number: Tensor) -> Tensor:
        is_float = number.dtype.kind == "f"
        if not dtypes or not (is_float or op.family is Family.ELEMENTWISE):
            return number
        dtype = np.result_type(*dtypes, 0.0 if is_float else 0)
        if dtype.kind in "iu" and dtype != number.dtype:
            if isinstance(op.kernel, np.ufunc) and op.kernel.nin == 2:
                *_, own, result = op.kernel.resolve_dtypes((dtype, int, None))
                if own.kind == "f" or result.kind == "b":  # then any integer will do
                    return number.astype(own) if own.kind == "f" else number
            fits = (number >= np.iinfo(dtype).min) & (number <= min(np.iinfo(dtype).max, _LARGEST))
            require(number, fits, f"{{}} is no {dtype}", OverflowError)
        return number.astype(dtype, copy=False)

    return [cast(x) if type(x) is Number else x for x in operands]

"""Which data a Tensor can hold, and which casts it refuses."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from numpy import ndarray

NUMBER_TYPES = frozenset({float, int, bool, complex})
#: What a kernel takes as it is.
RAW_TYPES = NUMBER_TYPES | {ndarray, *np.sctypeDict.values()}


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number, or an array of them."""
    return isinstance(value, numbers.Complex) or holds_numbers(getattr(value, "dtype", None))


def holds_numbers(dtype: Any) -> bool:
    """Whether a Tensor can have `dtype`."""
    kind = getattr(dtype, "kind", None)
    return kind in ("f", "c", "i", "u", "b") or (kind == "V" and dtype.name == "bfloat16")


def unmasked(data: Any) -> Any:
    """`data`, unless it is a masked array that hides elements, which NumPy would bring back."""
    if isinstance(data, ndarray) and type(data) is not ndarray and np.ma.is_masked(data):
        raise TypeError("A Tensor has no mask. Use the masked array's .filled() or .compressed().")
    return data


def check_dtype(dtype: np.dtype[Any]) -> None:
    """Refuse what is not numbers."""
    if dtype.kind not in "fciub" and not holds_numbers(dtype):
        raise TypeError(f"Expected numbers or booleans, but got data of dtype {dtype}.")


def check_cast(source: np.dtype[Any], target: np.dtype[Any]) -> None:
    """Refuse to drop imaginary parts."""
    if source.kind == "c" and target.kind not in "cb":
        raise TypeError(
            f"Casting {source} values to {target} would drop their imaginary parts. "
            "Take .real or abs() first."
        )

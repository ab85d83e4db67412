"""Conversions of float16 and bfloat16. A vector of either holds their bits, as 16-bit integers."""

from __future__ import annotations

import numpy as np

from tinygrad_ko.compiler.cpu.writer import Vector
from tinygrad_ko.compiler.ir import SINGLE, DType, is_half

_BITS = np.dtype(np.uint32)


def widened(x: Vector) -> Vector:
    """`x` as float32 if it is of half precision, and else as it is."""
    if not is_half(x.dtype):
        return x
    if x.dtype != np.float16:
        return (x.converted("zext", _BITS) << 16).converted("bitcast", SINGLE)
    half = f"<{x.lanes} x half>"
    value = x.writer.value(f"bitcast {x} to {half}")
    return x.result(f"fpext {half} {value} to <{x.lanes} x float>", SINGLE)


def narrowed(x: Vector, dtype: DType) -> Vector:
    """The float32 or float64 `x`, rounded to the nearest even number of `dtype`."""
    x = x if x.dtype == SINGLE else _rounded_to_odd(x)
    if dtype == np.float16:
        half = f"<{x.lanes} x half>"
        value = x.writer.value(f"fptrunc {x} to {half}")
        return x.result(f"bitcast {half} {value} to <{x.lanes} x i16>", dtype)
    bits = x.converted("bitcast", _BITS)
    rounded = x.is_nan().select(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).converted("trunc", dtype)


def _rounded_to_odd(x: Vector) -> Vector:
    """A float32 that a second rounding takes to where a single one would take the float64 `x`."""
    near = x.converted("fptrunc", SINGLE)
    back, bits = near.converted("fpext", x.dtype), near.converted("bitcast", _BITS)
    toward_zero = (back.intrinsic("fabs") > x.intrinsic("fabs")).select(bits - 1, bits)
    return back.equals(x).select(bits, toward_zero | 1).converted("bitcast", SINGLE)

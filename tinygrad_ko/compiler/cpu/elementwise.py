"""Each elementwise primitive as vector code, under NumPy's name and with NumPy's meaning."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable

import numpy as np

from tinygrad_ko.compiler.cpu import maths
from tinygrad_ko.compiler.cpu.halves import narrowed, widened
from tinygrad_ko.compiler.cpu.writer import Vector
from tinygrad_ko.compiler.ir import SINGLE, DType, is_half

Emitter = Callable[..., Vector]


def _extreme(relation: str) -> Emitter:
    def choose(a: Vector, b: Vector) -> Vector:
        chosen = b.compare(relation, a).select(b, a)  # keeps a NaN in `a`
        is_plain_literal = b.name.startswith("splat") and not re.search("0x[7f]ff[89a-f]", b.name)
        if a.dtype.kind != "f" or is_plain_literal:
            return chosen
        return b.is_nan().select(b, chosen)

    return choose


def _sign(x: Vector) -> Vector:
    return (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x)))


def _shift(shift: Callable[[Vector, Vector], Vector], keeps_sign: bool) -> Emitter:
    def emit(x: Vector, by: Vector) -> Vector:  # LLVM leaves long shifts undefined; NumPy does not
        bits = 8 * x.dtype.itemsize
        beyond = x >> (bits - 1) if keeps_sign and x.dtype.kind == "i" else x.like(0)
        return _within(by, by.like(bits)).select(shift(x, by), beyond)

    return emit


def _within(index: Vector, limit: Vector) -> Vector:
    unsigned = np.dtype(f"u{index.dtype.itemsize}")
    return Vector(index.writer, index.name, unsigned, index.lanes) < limit


def _divide_with_remainder(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Python's `divmod`, whose remainder has the divisor's sign."""
    if x.dtype.kind == "f":
        rest = maths.library("fmod", x, y)
        quotient = (x - rest) / y
    else:
        signed = x.dtype.kind == "i"
        traps = y.equals(0) | y.equals(-1) if signed else y.equals(0)
        quotient = x.binary("sdiv" if signed else "udiv", traps.select(1, y))
        rest = traps.select(0, x - quotient * y)
        quotient = traps.select(x * y, quotient)
    crosses = ~rest.equals(0) & ((rest < 0) ^ (y < 0))
    quotient, rest = crosses.select(quotient - 1, quotient), crosses.select(rest + y, rest)
    if x.dtype.kind != "f":
        return quotient, rest
    quotient = quotient.equals(0).select(
        x.like(0).intrinsic("copysign", x / y), quotient.intrinsic("rint")
    )
    return y.equals(0).select(x / y, quotient), rest.intrinsic("copysign", y)


def _rounding(name: str) -> Emitter:
    return lambda x: x.intrinsic(name) if x.dtype.kind == "f" else x


def _comparison(relation: str) -> Emitter:
    return lambda a, b: a.compare(relation, b)


_LIBRARY = {
    "arctan2": "atan2", "arcsinh": "asinh", "arccosh": "acosh", "hypot": "hypot", "cbrt": "cbrt",
    "fmod": "fmod", "exp2": "exp2", "log2": "log2", "log10": "log10",
}  # fmt: skip
_FLOAT_ONLY: dict[str, Emitter] = {
    "divide": operator.truediv,
    "multiply_add": Vector.multiply_add,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": maths.exp,
    "expm1": maths.expm1,
    "log": maths.log,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "sin": lambda x: maths.sine(x, 0),
    "cos": lambda x: maths.sine(x, 1),
    "tan": lambda x: maths.sine(x, 0) / maths.sine(x, 1),
    "arcsin": maths.arcsin,
    "arccos": maths.arccos,
    "arctan": maths.arctan,
    "sinh": maths.sinh,
    "cosh": maths.cosh,
    "arctanh": maths.arctanh,
    "power": maths.power,
    "copysign": lambda x, y: x.intrinsic("copysign", y),
    "signbit": lambda x: x.like(1).intrinsic("copysign", x) < 0,
    "chain": lambda grad, local: grad.equals(0).select(0, grad * local),
    "chain_either": lambda a, b: (a.equals(0) | b.equals(0)).select(0, a * b),
    **{name: functools.partial(maths.library, c_name) for name, c_name in _LIBRARY.items()},
}
EMITTERS: dict[str, Emitter] = {
    "add": lambda a, b: a | b if a.dtype.kind == "b" else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    "sign": _sign,
    "maximum": _extreme("gt"),
    "minimum": _extreme("lt"),
    "floor_divide": lambda x, y: _divide_with_remainder(x, y)[0],
    "remainder": lambda x, y: _divide_with_remainder(x, y)[1],
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("gt"),
    "greater_equal": _comparison("ge"),
    "isnan": Vector.is_nan,
    "within": _within,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": _shift(operator.lshift, keeps_sign=False),
    "right_shift": _shift(operator.rshift, keeps_sign=True),
    "where": Vector.select,
    "replace": lambda before, value: value,
    **_FLOAT_ONLY,
}
_CYCLES = {
    "exp": 9, "expm1": 20, "log": 14, "log1p": 20, "tanh": 12, "sin": 20, "cos": 20, "power": 70,
    "divide": 4, "sqrt": 5, "literal": 0, "tan": 40, "arcsin": 25, "arccos": 25, "arctan": 20,
    "sinh": 25, "cosh": 20, "arctanh": 25,
}  # fmt: skip


def supports(op: str, dtype: DType) -> bool:
    """Whether there is native code for `op` on operands of `dtype`."""
    return op in EMITTERS and (dtype.kind == "f" or op not in _FLOAT_ONLY)


def cycles_of(op: str, lanes: int) -> float:
    """Roughly what `op` costs per vector, for deciding whether threads are worth it."""
    return 30 * lanes if op in (*_LIBRARY, "floor_divide", "remainder") else _CYCLES.get(op, 0.5)


def cast(x: Vector, dtype: DType) -> Vector:
    """`x.astype(dtype)`."""
    if is_half(x.dtype):
        return widened(x) if dtype == SINGLE else cast(widened(x), dtype)
    if is_half(dtype):
        return narrowed(x if x.dtype.kind == "f" else cast(x, SINGLE), dtype)
    grows = dtype.itemsize > x.dtype.itemsize or x.dtype.kind == "b"
    if dtype.kind == "b":
        return x.compare("ne", 0)
    if x.dtype.kind == "b":
        return x.select(x.writer.splat(1, dtype, x.lanes), 0)
    if dtype.kind == "f" and x.dtype.kind == "f":
        return x.converted("fpext" if grows else "fptrunc", dtype)
    if dtype.kind == "f":
        return x.converted("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    if x.dtype.kind == "f":
        # A float out of range gives some integer, as in NumPy, but never LLVM's poison.
        wide = np.dtype(
            np.int32 if dtype.itemsize < 4 else np.int64 if dtype == np.uint32 else dtype
        )
        whole = x.converted("fptosi" if wide.kind == "i" else "fptoui", wide)
        return cast(whole.result(f"freeze {whole}"), dtype)
    if dtype.itemsize == x.dtype.itemsize:
        return Vector(x.writer, x.name, dtype, x.lanes)
    return x.converted(("sext" if x.dtype.kind == "i" else "zext") if grows else "trunc", dtype)


def identity_of(op: str, dtype: DType) -> float:
    """The value that a reduction by `op` starts from."""
    if op in ("add", "multiply"):
        return int(op == "multiply")
    if dtype.kind == "b":
        return op == "minimum"
    if dtype.kind == "f":
        return np.inf if op == "minimum" else -np.inf
    return np.iinfo(dtype).max if op == "minimum" else np.iinfo(dtype).min

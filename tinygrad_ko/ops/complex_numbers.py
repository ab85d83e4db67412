"""The parts of complex numbers.

The gradient of a real loss by z is its gradient by the real part, plus i times that by the
imaginary part. These ops have no complex derivative, so their rules give that directly.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import Array, ArrayLike, Value
from tinygrad_ko.ops.define import batched_as_is, elementwise, primitive
from tinygrad_ko.ops.elementwise import (
    as_real,
    conjugated,
    copy,
    cos,
    masked,
    multiply,
    passes,
    sin,
)

__all__ = [
    "complex", "conj", "conjugate", "imag", "polar", "real", "view_as_complex", "view_as_real",
]  # fmt: skip


def _from_parts(real: Any, imag: Any) -> Any:
    shape = np.broadcast_shapes(np.shape(real), np.shape(imag))
    out = np.empty(shape, np.result_type(real, imag, 1j))
    out.real, out.imag = real, imag
    return out[()]


def _pairs(z: Array) -> Array:
    return np.asarray(z)[..., None].view(z.real.dtype)


def _from_pairs(x: Array) -> Array:
    adjacent = x if x.strides[-1] == x.itemsize else x.copy()
    return adjacent.view(np.result_type(x, 1j))[..., 0]


def _view(name: str, kernel: Any, rule: Any, write_back: Any) -> Op:
    return batched_as_is(primitive(name, kernel, Family.LINEAR, (rule,), write_back=write_back))


from_parts: Op = elementwise(
    _from_parts,
    lambda grad, out, real, imag: grad.real,
    lambda grad, out, real, imag: grad.imag,
    name="complex",
    is_holomorphic=False,
)
real_part: Op = _view("real", np.real, passes, lambda base, value: from_parts(value, base.imag))
imaginary_part: Op = _view(
    "imag",
    np.imag,
    lambda grad, out, z: from_parts(0, grad),
    lambda base, value: from_parts(base.real, value),
)
as_pairs: Op = _view(
    "view_as_real",
    _pairs,
    lambda grad, out, z: from_pairs(grad),
    lambda base, value: from_pairs(value),
)
from_pairs: Op = _view(
    "view_as_complex",
    _from_pairs,
    lambda grad, out, x: as_pairs(grad),
    lambda base, value: as_pairs(value),
)


def real(val: ArrayLike) -> Value:
    """A view of the real part."""
    val = as_array(val)
    return real_part(val) if val.dtype.kind == "c" else val


def imag(val: ArrayLike) -> Value:
    """A view of the imaginary part, or zeros for real numbers."""
    val = as_array(val)
    return imaginary_part(val) if val.dtype.kind == "c" else masked(val, False)


def conjugate(x: ArrayLike) -> Value:
    """A copy of `x` with its imaginary part negated."""
    x = as_array(x)
    return conjugated(x) if x.dtype.kind in "cb" else copy(x)


conj = conjugate


def complex(real: ArrayLike, imag: ArrayLike) -> Value:
    """The complex numbers with these parts."""
    real, imag = (as_real(x, "complex") if hasattr(x, "dtype") else x for x in (real, imag))
    return from_parts(real, imag)


def polar(abs: ArrayLike, angle: ArrayLike) -> Value:
    """The complex numbers with these magnitudes and angles."""
    return complex(multiply(abs, cos(angle)), multiply(abs, sin(angle)))


def view_as_real(z: Value) -> Value:
    """A view of complex numbers (...) as pairs (..., 2) of their real and imaginary parts."""
    z = as_array(z)
    if z.dtype.kind != "c":
        raise TypeError(f"view_as_real takes complex numbers, not {z.dtype}.")
    return as_pairs(z)


def view_as_complex(x: ArrayLike) -> Value:
    """The reverse of `view_as_real`. It is a view if each pair lies side by side in memory."""
    x = as_array(x)
    if x.shape[-1:] != (2,) or x.dtype.char not in "fd":
        raise TypeError(
            f"view_as_complex takes real floats of shape (..., 2), not {x.dtype} of {x.shape}."
        )
    return from_pairs(x)


def conjugate_if_complex(x: Value) -> Value:
    """`conjugate`, without a copy of real numbers."""
    x = as_array(x)
    return conjugated(x) if x.dtype.kind == "c" else x


def adjoint(matrices: Value) -> Value:
    """The conjugate transposes."""
    return conjugate_if_complex(matrices).mT


def squared_magnitude(x: Value) -> Value:
    """`abs(x) ** 2`, which is smooth at zero."""
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x

"""Elementwise primitives. Each rule is `(grad, out, *inputs) -> gradient of that input`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.core.dtypes import NUMBER_TYPES, check_cast, check_dtype
from tinygrad_ko.core.op import Family, Op, widened
from tinygrad_ko.core.tensor import Tensor, as_array, as_operand
from tinygrad_ko.core.types import INEXACT_KINDS, Rule, Value
from tinygrad_ko.ops import kernels
from tinygrad_ko.ops.define import composite, elementwise, primitive

__all__ = [
    "absolute", "add", "astype", "bitwise_and", "bitwise_or", "bitwise_xor", "ceil", "chain",
    "chain_either", "copy", "cos", "divide", "equal", "exp", "floor", "floor_divide", "greater",
    "greater_equal", "invert", "left_shift", "less", "less_equal", "log", "masked", "maximum",
    "minimum", "multiply", "negative", "not_equal", "positive", "power", "relu", "remainder",
    "require", "right_shift", "rint", "sigmoid", "sign", "sin", "sqrt", "stop_gradient",
    "subtract", "tanh", "trunc",
]  # fmt: skip


def chain(grad: Value, local: Value) -> Value:
    """`grad * local`, where a zero `grad` wins over an infinite or NaN `local`."""
    if isinstance(grad, Tensor) or isinstance(local, Tensor):
        return chained(grad, local)
    product = np.multiply(grad, local)
    if type(local) is float and math.isfinite(local):
        return product
    return np.where(grad == 0, 0, product) if kernels.has_nan(product) else product


#: An op of its own, and not a `where`, so that its derivative in `grad` is still `local` at zero.
#: Nearly every rule calls it, so `chain` is both its kernel and the quick way in for ndarrays.
chained: Op = elementwise(
    chain,
    lambda grad, out, first, local: chain(grad, local),
    lambda grad, out, first, local: chain_either(grad, first),
)
#: A product in which a zero on either side wins.
chain_either: Op = elementwise(
    kernels.chain_either,
    lambda grad, out, a, b: chain_either(grad, b),
    lambda grad, out, a, b: chain_either(grad, a),
)


def masked(grad: Value, keep: Value) -> Value:
    """`grad` where `keep` holds and zero elsewhere; NumPy multiplies faster than it selects."""
    return chain(keep, grad)


def slope_rule(slope: Callable[..., Value]) -> Rule:
    """The rule of an op whose derivative is `slope(out, *inputs, **params)`."""
    return lambda grad, out, *inputs, **params: chain(grad, slope(out, *inputs, **params))


def passes(grad: Value, out: Value, *inputs: Value, **params: Any) -> Value:
    """The rule for a derivative of 1."""
    return grad


def _negates(grad: Value, out: Value, *inputs: Value) -> Value:
    return -grad


def is_flat(grad: Value, out: Value, *inputs: Value) -> Value:
    """The rule for a derivative of 0."""
    return masked(grad, False)


def _dividend_rule(grad: Value, out: Value, x: Value, y: Value) -> Value:
    if type(y) in NUMBER_TYPES:
        return chain(grad, 1 / y if y else divide(1, y))
    return chain(grad, 1 / (y if y.dtype is out.dtype else astype(y, out.dtype, copy=False)))


def _power_base(grad: Value, out: Value, x: Value, y: Value) -> Value:
    if isinstance(y, int | float | complex):
        return masked(grad, False) if y == 0 else chain(grad, y * (x if y == 2 else x ** (y - 1)))
    y = astype(y, out.dtype, copy=False)
    return chain(grad, chain(y, x ** (y - 1)))


def _power_exponent(grad: Value, out: Value, x: Value, y: Value) -> Value:
    return chain(grad, out * log(astype(where(x == 0, 1, x), out.dtype, copy=False)))


def _share_if_chosen(grad: Value, out: Value, x: Value, other: Value) -> Value:
    halves = astype(x == out, np.int8) + (other != out)  # two to the winner, one each in a tie
    return chain(halves, grad * 0.5)


def _share_if_second_chosen(grad: Value, out: Value, other: Value, x: Value) -> Value:
    return _share_if_chosen(grad, out, x, other)


def _sign_rule(grad: Value, out: Value, x: Value) -> Value:
    """The sign of a complex number is x / |x|, which turns with it."""
    if out.dtype.kind != "c":
        return is_flat(grad, out)
    across = grad - chain(conjugated(grad), out * out)
    return chain(across, 0.5 / where(x == 0, math.inf, absolute(x)))


add = elementwise(np.add, lambda grad, out, x, y: grad, lambda grad, out, x, y: grad)
subtract = elementwise(np.subtract, passes, _negates)
negative = elementwise(np.negative, _negates)
positive = elementwise(np.positive, passes)
multiply = elementwise(
    np.multiply, lambda grad, out, x, y: chain(grad, y), lambda grad, out, x, y: chain(grad, x)
)
divide: Op = elementwise(np.divide, _dividend_rule, lambda grad, out, x, y: chain(grad, -out / y))
power = elementwise(np.power, _power_base, _power_exponent)
floor_divide = elementwise(np.floor_divide, is_flat, is_flat)
remainder = elementwise(np.remainder, passes, lambda grad, out, x, y: chain(grad, -(x // y)))
maximum = elementwise(np.maximum, _share_if_chosen, _share_if_second_chosen)
minimum = elementwise(np.minimum, _share_if_chosen, _share_if_second_chosen)
conjugated: Op = elementwise(
    np.conjugate, lambda grad, out, x: conjugated(grad), is_holomorphic=False
)
sign: Op = elementwise(np.sign, _sign_rule, is_holomorphic=False)
floor = elementwise(np.floor, is_flat)
ceil = elementwise(np.ceil, is_flat)
trunc = elementwise(np.trunc, is_flat)
rint = elementwise(np.rint, is_flat)
absolute: Op = elementwise(np.absolute, lambda grad, out, x: chain_either(grad, sign(x)))
sqrt = elementwise(np.sqrt, lambda grad, out, x: chain(grad, 0.5 / out))
exp = elementwise(np.exp, lambda grad, out, x: chain(grad, out))
log = elementwise(np.log, lambda grad, out, x: chain(grad, 1 / x))
tanh: Op = elementwise(np.tanh, lambda grad, out, x: tanh_backward(grad, out))
sin: Op = elementwise(np.sin, lambda grad, out, x: chain(grad, cos(x)))
cos: Op = elementwise(np.cos, lambda grad, out, x: chain(grad, -sin(x)))

equal = elementwise(np.equal)
not_equal = elementwise(np.not_equal)
less = elementwise(np.less)
less_equal = elementwise(np.less_equal)
greater = elementwise(np.greater)
greater_equal = elementwise(np.greater_equal)
bitwise_and = elementwise(np.bitwise_and)
bitwise_or = elementwise(np.bitwise_or)
bitwise_xor = elementwise(np.bitwise_xor)
invert = elementwise(np.invert)
left_shift = elementwise(np.left_shift)
right_shift = elementwise(np.right_shift)

where: Op = elementwise(
    kernels.where,
    None,
    lambda grad, out, condition, x, y: masked(grad, astype(condition, bool, copy=False)),
    lambda grad, out, condition, x, y: masked(grad, ~astype(condition, bool, copy=False)),
)


def _tanh_backward(grad: Value, y: Value) -> Value:
    return chain(grad, 1 - y * y)


#: As one node, it halves the graph of a network's higher derivatives.
tanh_backward: Op = composite(
    lambda grad, out, first, y: tanh_backward(grad, y),
    lambda grad, out, first, y: chain(chain_either(grad, first), y * -2),
    family=Family.ELEMENTWISE,
)(_tanh_backward)


@composite(lambda grad, out, x: chain(out > 0, grad), family=Family.ELEMENTWISE)
def relu(x: Value) -> Value:
    """max(x, 0), with gradient 0 at 0."""
    return maximum(x, 0)


@composite(
    lambda grad, out, x: chain(grad, out * (1 - out)),
    family=Family.ELEMENTWISE,
    kernel=kernels.sigmoid,
)
def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x))."""
    with np.errstate(over="ignore"):
        return 1 / (1 + exp(x * -1.0))


def _same(x: Any) -> Any:
    return np.asarray(x).view()


def _in_c_order(x: Any) -> Any:
    """Arrays never change, so a copy may share memory. In C order, its reshapes are views."""
    return np.asarray(x, order="C").view()


def _cast(x: Any, dtype: np.dtype[Any]) -> Any:
    return np.asarray(x).astype(dtype)


def _require(x: Any, holds: Any, message: str, error: type[Exception]) -> Any:
    if not np.all(holds):
        values, holds = np.broadcast_arrays(x, holds)
        raise error(message.replace("{}", str(next(iter(values[~holds]), ""))))
    return np.array(x)


# The reverse sweep casts each gradient to its input's dtype, so a cast's rule has nothing to do.
cast = elementwise(_cast, passes, name="astype")
cast_to_integer = elementwise(_cast, name="astype")
identity = elementwise(_in_c_order, passes, name="identity")
stop_gradient = elementwise(_same, name="detach")
untracked_view = primitive("data", _same, Family.ELEMENTWISE, write_back=lambda base, value: value)
requirement = primitive("require", _require, Family.ELEMENTWISE, (passes, None), may_fail=True)


def astype(x: Value, dtype: DTypeLike, *, casting: Any = "unsafe", copy: bool = True) -> Value:
    """`x` as `dtype`. Gradients flow through casts between floats."""
    x, dtype = as_array(x), np.dtype(dtype)
    if x.dtype == dtype:
        return x if not copy else x.copy()
    check_dtype(x.dtype)
    check_dtype(dtype)
    check_cast(x.dtype, dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"Cannot store {x.dtype} values as {dtype} without loss. Cast with astype.")
    return (cast if dtype.kind in INEXACT_KINDS else cast_to_integer)(x, dtype=dtype)


def as_float(x: Value) -> Value:
    """`x`, with integers and booleans as float64, and bfloat16 as float32."""
    x = widened(as_array(x))
    return x if x.dtype.kind in "fc" else cast(x, dtype=np.dtype(np.float64))


def as_real(x: Value, caller: str) -> Value:
    """`as_float`, for a function that is not defined for complex numbers."""
    x = as_float(x)
    if x.dtype.kind == "c":
        raise TypeError(f"{caller} takes real numbers, not {x.dtype}. Take .real or abs() first.")
    return x


def as_double(x: Value) -> Value:
    """`x` as float64 or complex128."""
    x = as_array(x)
    return astype(x, np.complex128 if x.dtype.kind == "c" else np.float64, copy=False)


def promoted_for(ufunc: np.ufunc, inputs: Sequence[Value], **options: Any) -> list[Value]:
    """`inputs` in the dtypes in which `ufunc` computes. `options` are `signature` and `casting`."""
    inputs = list(map(as_operand, inputs))
    kinds = [np.dtype(bool) if type(x) is bool else getattr(x, "dtype", type(x)) for x in inputs]
    dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **options)
    return [
        astype(x, dtype, copy=False) if hasattr(x, "dtype") else dtype.type(x)
        for x, dtype in zip(inputs, dtypes, strict=False)
    ]


def copy(a: Value) -> Value:
    """A copy that stays in the graph."""
    a = as_array(a)
    return a.copy() if isinstance(a, np.ndarray) else identity(a)


def require(x: Value, holds: Value, message: str, error: type[Exception] = ValueError) -> Value:
    """`x`, after checking that `holds`, of the same shape, is true everywhere; also under `jit`.

    In `message`, `{}` stands for the first offending element of `x`.
    """
    return requirement(x, holds, message=message, error=error)

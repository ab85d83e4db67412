"""`contract`, the one primitive behind every product of arrays, and `matmul` on top of it."""

from __future__ import annotations

import functools
import math
import string
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops import kernels
from tinygrad_ko.ops.define import composite, primitive
from tinygrad_ko.ops.elementwise import chain
from tinygrad_ko.ops.kernels import has_nan
from tinygrad_ko.ops.shapes import with_shape

__all__ = ["contract", "matmul"]


@functools.cache
def parse(spec: str) -> tuple[str, str, str]:
    """The labels of the two operands and of the result in `"mk,kn->mn"`."""
    operands, out = spec.split("->")
    left, right = operands.split(",")
    return left, right, out


class _AsMatmul(NamedTuple):
    """The transposes and reshapes that turn a contraction into one `np.matmul`."""

    left_axes: Shape
    left_shape: Shape
    right_axes: Shape
    right_shape: Shape
    out_shape: Shape
    out_axes: Shape
    flipped: bool  # computed as (right.T @ left.T), so that the result comes out in C order


@functools.lru_cache(maxsize=4096)
def _plan(spec: str, left_shape: Shape, right_shape: Shape) -> _AsMatmul:
    left, right, out = parse(spec)
    lengths = dict(zip(left, left_shape, strict=True))
    for label, length in zip(right, right_shape, strict=True):
        if lengths.setdefault(label, length) != length:
            raise ValueError(f"axes of lengths {lengths[label]} and {length} must match")
    batch = [label for label in out if label in left and label in right]
    rows = [label for label in out if label not in right]
    columns = [label for label in out if label not in left]
    inner = [label for label in left if label not in out]

    def shape(*merged: list[str]) -> Shape:
        groups = [[label] for label in batch] + list(merged)
        return tuple(math.prod(lengths[label] for label in group) for group in groups)

    flipped = bool(rows and columns) and out.index(columns[0]) < out.index(rows[0])
    order = batch + columns + rows if flipped else batch + rows + columns
    return _AsMatmul(
        tuple(map(left.index, batch + rows + inner)),
        shape(rows, inner),
        tuple(map(right.index, batch + inner + columns)),
        shape(inner, columns),
        tuple(lengths[label] for label in order),
        tuple(map(order.index, out)),
        flipped,
    )


def _product(left: Array, right: Array, flipped: bool) -> Array:
    if flipped:
        left, right = right.mT, left.mT
    out: Array = left * right if left.shape[-1] == 1 else kernels.matmul(left, right)
    return out


def _overlaps(x: Array) -> bool:
    """Whether `x` has more elements than the memory that it spans, as sliding windows do."""
    span = sum([(n - 1) * abs(stride) for n, stride in zip(x.shape, x.strides, strict=True)])
    return x.nbytes > 2 * (span + x.itemsize) and 0 not in x.strides


@functools.cache
def _turns(spec: str) -> tuple[bool, bool, bool] | None:
    """For a product of two matrices, whether to transpose each, and whether to exchange them."""
    left, right, out = parse(spec)
    if not len(left) == len(right) == len(out) == 2 or set(left) & set(right) & set(out):
        return None
    first, second = (left, right) if out[0] in left else (right, left)
    return first[0] != out[0], second[1] != out[1], first is not left


def _contract(a: Array, b: Array, spec: str, zero_wins: bool = False) -> Array:
    if turns := _turns(spec):  # the reshapes would cost more than a small product
        left, right = (b, a) if turns[2] else (a, b)
        out = kernels.matmul(left.T if turns[0] else left, right.T if turns[1] else right)
        if not (zero_wins and has_nan(out)):
            return out
    plan = _plan(spec, a.shape, b.shape)
    is_thin = len(plan.left_shape) > 2 and 1 in (plan.left_shape[-2], plan.right_shape[-1])
    if is_thin and (_overlaps(a) or _overlaps(b)):  # the reshapes would copy each window
        direct: Array = np.einsum(spec, a, b)
        if not (zero_wins and has_nan(direct)):
            return direct
    left = a.transpose(plan.left_axes).reshape(plan.left_shape)
    right = b.transpose(plan.right_axes).reshape(plan.right_shape)
    out = _product(left, right, plan.flipped)
    if zero_wins and has_nan(out):
        finite = np.isfinite(right)
        spoilt = _product((left != 0).astype(out.dtype), (~finite).astype(out.dtype), plan.flipped)
        out = np.where(spoilt, out, _product(left, np.where(finite, right, 0), plan.flipped))
    return out.reshape(plan.out_shape).transpose(plan.out_axes)


def _left_rule(grad: Value, out: Value, a: Value, b: Value, spec: str, **_: bool) -> Value:
    left, right, result = parse(spec)
    return contract(grad, b, spec=f"{result},{right}->{left}", zero_wins=True)


def _right_rule(grad: Value, out: Value, a: Value, b: Value, spec: str, **_: bool) -> Value:
    left, right, result = parse(spec)
    return contract(grad, a, spec=f"{result},{left}->{right}", zero_wins=True)


#: `contract(a, b, spec="mk,kn->mn")`: an einsum of two arrays in which each label stands once in
#: at least two of the three terms, with one length. Rules pass the incoming gradient first, with
#: `zero_wins=True`, so that its zeros win over infinities and NaNs in `b`.
contract: Op = primitive(
    "contract", _contract, Family.BILINEAR, (_left_rule, _right_rule), is_holomorphic=True
)


@functools.lru_cache(maxsize=4096)
def matmul_spec(a: Shape, b: Shape) -> tuple[str, Shape, Shape]:
    """matmul as a contraction, and the operands' shapes without the axes that broadcast."""
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise ValueError("the last axis of the first must match the rows of the second")
    batch = np.broadcast_shapes(a[:-2], b[:-2])
    labels = string.ascii_uppercase[: len(batch)]

    def term(shape: Shape, matrix: str) -> tuple[str, Shape]:
        own = zip(labels[::-1], batch[::-1], shape[-3::-1], strict=False)
        kept = [(label, n) for label, full, n in own if n == full][::-1]
        return "".join(label for label, _ in kept) + matrix, (*(n for _, n in kept), *shape[-2:])

    rows, columns = "m" * (len(a) > 1), "n" * (len(b) > 1)
    (left, a), (right, b) = term(a, rows + "k"), term(b, "k" + columns)
    return f"{left},{right}->{labels}{rows}{columns}", a, b


def _as_contraction(a: Value, b: Value) -> tuple[Value, Value, str]:
    a, b = as_array(a), as_array(b)
    spec, a_shape, b_shape = matmul_spec(a.shape, b.shape)
    return with_shape(a, a_shape), with_shape(b, b_shape), spec


def _matmul(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    spec, _, _ = matmul_spec(a.shape, b.shape)
    # NumPy would multiply a stack by one matrix in a loop; as a contraction it is a single product.
    return _contract(a, b, spec) if a.ndim > 2 and b.ndim <= 2 else kernels.matmul(a, b)


def _matmul_left(grad: Value, out: Value, a: Value, b: Value) -> Value:
    if a.ndim == b.ndim == 1:
        return chain(grad, b)
    if _plain_matrices(grad, a, b) and not has_nan(result := kernels.matmul(grad, b.T)):
        return result
    return with_shape(_left_rule(grad, out, *_as_contraction(a, b)), a.shape)


def _matmul_right(grad: Value, out: Value, a: Value, b: Value) -> Value:
    if a.ndim == b.ndim == 1:
        return chain(grad, a)
    if _plain_matrices(grad, a, b) and not has_nan(result := kernels.matmul(a.T, grad)):
        return result
    return with_shape(_right_rule(grad, out, *_as_contraction(a, b)), b.shape)


def _plain_matrices(grad: Value, a: Value, b: Value) -> bool:
    """The commonest case, in which planning a contraction would cost more than the product."""
    return type(grad) is type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2


@composite(_matmul_left, _matmul_right, family=Family.BILINEAR, kernel=_matmul)
def matmul(a: Value, b: Value) -> Value:
    """The matrix product, batched over leading axes as in NumPy."""
    a, b, spec = _as_contraction(a, b)
    return contract(a, b, spec=spec)

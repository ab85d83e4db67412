"""Products of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.origin import depend_on
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.torch_ops.arguments import Operand, accepting_axis, promoted

__all__ = [
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "block_diag", "bmm", "cdist", "cross", "det",
    "dot", "einsum", "inner", "inverse", "kron", "logdet", "matmul", "matrix_exp", "matrix_power",
    "mm", "mv", "outer", "pinverse", "tensordot", "trace", "vdot",
]  # fmt: skip


def matmul(input: Tensor, other: Operand) -> Tensor:
    """input @ other: shapes (..., n, k) and (..., k, m) give (..., n, m)."""
    return ops.matmul(input, other)


def mm(input: Tensor, mat2: Operand) -> Tensor:
    """The product of two matrices, or of two batches of them."""
    return ops.matmul(input, mat2)


bmm = mm
dot = mv = matmul


def vdot(input: Tensor, other: Tensor) -> Tensor:
    """The dot product, with `input` conjugated."""
    return ops.vdot(input, other)


def inner(input: Tensor, other: Tensor) -> Tensor:
    """The sum of the products over the last axes."""
    return ops.inner(input, other)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """out[i, j] = input[i] * vec2[j]."""
    return ops.outer(*promoted(input, vec2))


def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product."""
    return ops.kron(*promoted(input, other))


def einsum(equation: str, *operands: Any) -> Tensor:
    """Einstein summation: `einsum("bij,jk->bik", a, b)`. The operands may come as one list."""
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    return ops.einsum(equation, *promoted(*tensors))


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sum the product over the pairs of axes `dims`, or over the last of `a` and first of `b`."""
    return ops.tensordot(a, b, dims)


@accepting_axis
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, by default along the first axis of length 3."""
    if dim is None:
        depend_on(*input.shape)
        dim = input.shape.index(3) if 3 in input.shape else -1
    first, second = ops.broadcast_arrays(input, other)
    return ops.cross(first, second, axis=dim)


def trace(input: Tensor) -> Tensor:
    """The sum of the diagonal of a matrix."""
    return ops.trace(input)


def _added(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """beta * input + alpha * product, where a `beta` of 0 also removes NaN."""
    return ops.chain(beta, input) + alpha * product


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """beta * input + alpha * (mat1 @ mat2)."""
    return _added(input, mat1 @ mat2, beta, alpha)


def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta * input + alpha * (mat @ vec)."""
    return _added(input, mat @ vec, beta, alpha)


def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta * input + alpha * outer(vec1, vec2)."""
    return _added(input, outer(vec1, vec2), beta, alpha)


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """beta * input + alpha * (batch1 @ batch2), for batches of matrices."""
    return _added(input, batch1 @ batch2, beta, alpha)


def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`baddbmm`, with the products summed over the batch."""
    return _added(input, ops.sum(batch1 @ batch2, 0), beta, alpha)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The `p`-norm distances of all rows: (..., n, d) and (..., m, d) give (..., n, m)."""
    return ops.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], axis=-1, ord=p)


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrix that has the given matrices along its diagonal."""
    blocks = [ops.atleast_2d(block) for block in promoted(*tensors)]
    ends = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0).tolist()
    keys = tuple(tuple(map(slice, *corners)) for corners in zip(ends, ends[1:], strict=False))
    return ops.embed(*blocks, keys=keys, shape=tuple(ends[-1]))


def det(input: Tensor) -> Tensor:
    """The determinant."""
    return ops.linalg.det(input)


def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant; NaN where that is negative."""
    sign, logarithm = ops.linalg.slogdet(input)
    return ops.where(sign < 0, math.nan, logarithm)


def inverse(input: Tensor) -> Tensor:
    """The inverse matrix."""
    return ops.linalg.inv(input)


def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """The pseudo-inverse."""
    return ops.linalg.pinv(input, rcond)


def matrix_power(input: Tensor, n: int) -> Tensor:
    """input @ input @ ..., with `n` factors."""
    return ops.linalg.matrix_power(input, n)


def matrix_exp(input: Tensor) -> Tensor:
    """The matrix exponential."""
    return ops.linalg.expm(input)

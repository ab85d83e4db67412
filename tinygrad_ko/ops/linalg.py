"""`np.linalg`, differentiated. Each function takes a matrix or a stack of them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError as LinAlgError

from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops import decompositions, matrices, products, reductions
from tinygrad_ko.ops.complex_numbers import adjoint, squared_magnitude
from tinygrad_ko.ops.contraction import matmul
from tinygrad_ko.ops.define import in_single_precision
from tinygrad_ko.ops.elementwise import absolute, as_float, sign, where
from tinygrad_ko.ops.matrices import matrix_transpose
from tinygrad_ko.ops.products import tensordot, vecdot
from tinygrad_ko.ops.reductions import axes_of, reduced_shape
from tinygrad_ko.ops.shapes import broadcast, concatenate, moveaxis, reshape
from tinygrad_ko.ops.statistics import euclidean_norm

__all__ = [
    "cho_factor", "cho_solve", "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh",
    "eigvals", "eigvalsh", "expm", "inv", "lstsq", "matmul", "matrix_norm", "matrix_power",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace",
    "vecdot", "vector_norm",
]  # fmt: skip


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class EigResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value


class QRResult(NamedTuple):
    Q: Value
    R: Value


def _matrices(a: Value, square: bool = True) -> Value:
    a = as_array(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise LinAlgError(f"Expected {'square ' * square}matrices, but got the shape {a.shape}.")
    return a


def _solution(op: Op, a: Value, b: Value, **params: Any) -> Value:
    a, b = as_float(_matrices(a)), as_float(b)
    if b.ndim == 1:
        return _solution(op, a, b[:, None], **params)[..., 0]
    if b.ndim == 0 or b.shape[-2] != a.shape[-1]:
        raise ValueError(f"{op.name} of {a.shape} and {b.shape}: their rows must match in number.")
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (
        x if x.shape[:-2] == stack else broadcast(x, shape=stack + x.shape[-2:]) for x in (a, b)
    )
    return op(a, b, **params)


def solve(a: ArrayLike, b: ArrayLike) -> Value:
    """The x with `a @ x == b`. `b` is a vector only if it has exactly one axis.

    `a` is (..., M, M), and `b` and the result are (M,) or (..., M, K).

    >>> tk.linalg.solve(tk.array([[2.0, 0.0], [0.0, 4.0]]), [2.0, 2.0])
    Tensor([1. , 0.5])
    """
    return _solution(decompositions.solved, a, b)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
) -> Value:
    """SciPy's `solve` with one triangle of `a`; `trans` is "N", "T" or "C" for its adjoint."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans is "N", "T" or "C", or else 0, 1 or 2; not {trans!r}.')
    a = _matrices(a)
    if unit_diagonal:
        a = where(np.eye(a.shape[-1], dtype=bool), 1, a)
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    return _solution(decompositions.substituted, a, b, lower=bool(lower))


def cho_factor(a: ArrayLike, lower: bool = False) -> tuple[Value, bool]:
    """SciPy's pair for `cho_solve`: a Cholesky factor, and whether it is the lower one."""
    return cholesky(a, upper=not lower), lower


def cho_solve(c_and_lower: tuple[Value, bool], b: Value) -> Value:
    """SciPy's `solve` for a matrix that is given by its Cholesky factor, as `cho_factor` gives."""
    (factor, lower), b = c_and_lower, as_array(b)
    if b.ndim == 1:
        return cho_solve(c_and_lower, b[:, None])[..., 0]
    half = solve_triangular(factor, b, "N" if lower else "C", lower)
    return solve_triangular(factor, half, "C" if lower else "N", lower)


def expm(A: ArrayLike) -> Value:
    """SciPy's matrix exponential."""
    return decompositions.exponential(as_float(_matrices(A)))


def inv(a: ArrayLike) -> Value:
    """The inverse."""
    return decompositions.inverted(_matrices(a))


def pinv(a: ArrayLike, rcond: float | None = None) -> Value:
    """The pseudo-inverse, differentiated at constant rank."""
    rcond = 1e-15 if rcond is None else rcond
    return decompositions.pseudo_inverted(_matrices(a, square=False), rcond=float(rcond))


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: float | None = None
) -> tuple[Value, Value, Value, Value]:
    """The shortest x that minimises |a @ x - b|, its squared residuals, the rank and `svdvals(a)`.

    Unlike NumPy's, it gives the residuals of a tall `a` below full rank too.
    """
    a, b = as_float(a), as_float(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(f"lstsq needs a matrix and as many rows of b, not {a.shape}, {b.shape}.")
    if rcond is None or rcond < 0:
        rcond = math.ulp(1.0) * (max(a.shape) if rcond is None else 1)
    x, sizes = pinv(a, rcond) @ b, svdvals(a)
    residuals = reshape(squared_magnitude(a @ x - b).sum(0), -1)
    rank = reductions.sum(sizes > rcond * sizes[:1], dtype=np.int32)
    return x, residuals if a.shape[0] > a.shape[1] else residuals[:0], rank, sizes


def det(a: ArrayLike) -> Value:
    """The determinant. Its first and second derivatives are right at singular matrices too."""
    return decompositions.determinant(_matrices(a))


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its absolute value."""
    return SlogdetResult(*decompositions.log_determinant(_matrices(a)))


def cholesky(a: ArrayLike, *, upper: bool = False) -> Value:
    """The L with `L @ L.conj().T == a`. Only the triangle that is read has a gradient."""
    a = _matrices(a)
    return cholesky(a.mT).mT if upper else decompositions.cholesky_factor(a)


def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:
    """Ascending eigenvalues and eigenvectors. Only the triangle `UPLO` is read."""
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO is 'L' or 'U', not {UPLO!r}.")
    return EighResult(*decompositions.eigensystem(_matrices(a), UPLO=UPLO.upper()))


def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Value:
    """The eigenvalues of `eigh`."""
    return eigh(a, UPLO).eigenvalues


def eig(a: ArrayLike) -> EigResult:
    """The eigenvalues and eigenvectors of any matrix. They are complex even if NumPy's are not."""
    return EigResult(*decompositions.general_eigensystem(as_float(_matrices(a))))


def eigvals(a: ArrayLike) -> Value:
    """The eigenvalues of `eig`."""
    return eig(a).eigenvalues


def svd(a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """U, S and Vh, with `a == (U[:, :k] * S) @ Vh[:k]`; without `compute_uv`, S alone."""
    a, full = _matrices(a, square=False), bool(full_matrices and compute_uv)
    parts = decompositions.singular_system(a, full_matrices=full)
    return SVDResult(*parts) if compute_uv else parts[1]


def svdvals(x: ArrayLike) -> Value:
    """The singular values, descending."""
    return svd(x, compute_uv=False)


def qr(a: ArrayLike) -> QRResult:
    """The reduced QR factorisation."""
    a = _matrices(a, square=False)
    rows, columns = a.shape[-2:]
    if rows >= columns:
        return QRResult(*decompositions.qr_factors(a))
    q, r = qr(a[..., :rows])
    return QRResult(q, concatenate([r, adjoint(q) @ a[..., rows:]], -1))


def matrix_power(a: ArrayLike, n: int) -> Value:
    """`a @ a @ ...` with `n` factors, by repeated squaring."""
    a, n = _matrices(a), operator.index(n)
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return a if n else where(False, a, np.eye(a.shape[-1], dtype=a.dtype))
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def multi_dot(arrays: Sequence[Value]) -> Value:
    """The product of the matrices, from left to right."""
    return functools.reduce(matmul, arrays)


@in_single_precision
def vector_norm(x: ArrayLike, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Value:
    """The `ord`-norm over `axis`, by default over all. At zero, its gradient is zero."""
    x = as_float(x)
    if isinstance(ord, str):
        raise ValueError(f"The order of a vector norm is a number, not {ord!r}.")
    if ord == 2 or (ord == math.inf and x.size == 0):
        return euclidean_norm(x, axis=axes_of(x, axis), keepdims=bool(keepdims))
    if ord == 0:
        return reductions.sum(sign(absolute(x)), axis, keepdims=keepdims)
    extremes = {math.inf: reductions.max, -math.inf: reductions.min, 1: reductions.sum}
    if ord in extremes:
        return extremes[ord](absolute(x), axis, keepdims=keepdims)
    return reductions.sum(absolute(x) ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))


def matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    """The norm of order "fro", "nuc", ±1, ±2 or ±inf over the last two axes."""
    x = as_float(_matrices(x, square=False))
    if ord in ("fro", "f"):
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = svdvals(x).sum(-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else absolute(x).sum(-2 if abs(ord) == 1 else -1)
        result = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ValueError(f"A matrix norm has the order 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}.")
    return reshape(result, (*result.shape, 1, 1)) if keepdims else result


def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    """`vector_norm` over one axis, or `matrix_norm` over two; by default Euclidean over all.

    >>> tk.linalg.norm(tk.array([[3.0, 4.0], [0.0, 1.0]]), axis=1)
    Tensor([5., 1.])
    """
    x = as_array(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"A norm of order {ord!r} is over one or two axes, not {len(axes)}.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return reshape(result, reduced_shape(x, axes, keepdims)) if keepdims else result


def cond(x: ArrayLike, p: Any = None) -> Value:
    """The condition number in the matrix norm of order `p`; infinite where `x` is singular."""
    if p in (None, 2, -2):
        sizes = svdvals(x)
        if p == -2:
            return sizes[..., -1] / where(sizes[..., 0] == 0, math.inf, sizes[..., 0])
        singular = sizes[..., -1] == 0
        return where(singular, math.inf, sizes[..., 0] / where(singular, 1, sizes[..., -1]))
    x = _matrices(x)
    singular = slogdet(x).sign == 0
    inverse = inv(where(singular[..., None, None], np.eye(x.shape[-1], dtype=bool), x))
    return where(singular, math.inf, matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p))


def tensorinv(a: Value, ind: int = 2) -> Value:
    """The inverse for `tensordot` over `ind` axes."""
    a = as_array(a)
    rows, columns = a.shape[:ind], a.shape[ind:]
    return reshape(inv(reshape(a, (math.prod(rows), -1))), columns + rows)


def tensorsolve(a: Value, b: Value) -> Value:
    """The x with `tensordot(a, x, x.ndim) == b`."""
    a, b = as_array(a), as_array(b)
    return reshape(solve(reshape(a, (b.size, -1)), reshape(b, -1)), a.shape[b.ndim :])


def diagonal(x: ArrayLike, *, offset: int = 0) -> Value:
    """`tk.diagonal` of the last two axes."""
    return matrices.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, *, offset: int = 0, dtype: Any = None) -> Value:
    """`tk.trace` of the last two axes."""
    return matrices.trace(x, offset, -2, -1, dtype)


def cross(x1: Value, x2: Value, *, axis: int = -1) -> Value:
    """The cross product of the vectors of length 3 along `axis`."""
    return products.cross(x1, x2, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike) -> Value:
    """`tk.outer` of two vectors."""
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError(f"outer takes vectors, not shapes {np.shape(x1)} and {np.shape(x2)}.")
    return products.outer(x1, x2)

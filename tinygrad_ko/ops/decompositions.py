"""The primitives of linear algebra: LAPACK kernels over stacks of matrices, and their rules."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.types import Array, Rule, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.complex_numbers import adjoint
from tinygrad_ko.ops.define import call_scipy, primitive
from tinygrad_ko.ops.elementwise import absolute, chain, masked, stop_gradient, where
from tinygrad_ko.ops.functions import isfinite
from tinygrad_ko.ops.matrices import last_diagonal, on_diagonal, tril, triu
from tinygrad_ko.ops.reductions import product_of_others
from tinygrad_ko.ops.shapes import concatenate


def _eye(like: Value) -> Array:
    return np.eye(like.shape[-1], dtype=bool)


def _diagonal_matrix(values: Value) -> Value:
    return on_diagonal(values, values.shape + values.shape[-1:])


def _halved_lower(x: Value) -> Value:
    """The lower triangle of `x`, with half its diagonal."""
    return chain((np.tri(x.shape[-1]) - _eye(x) / 2).astype(x.dtype), x)


def _are_distinct(values: Value) -> Value:
    """Whether two values differ by more than rounding. Dividing by less would give noise."""
    sizes, double = absolute(values[..., None]), float(np.finfo(np.float64).eps)
    noise = max(64 * double, float(np.finfo(values.dtype).eps)) * sizes
    if values.size:  # LAPACK's own error, in double precision, is relative to the largest
        noise = noise + 4 * double * reductions.max(sizes, -2, keepdims=True)
    return absolute(values[..., None, :] - values[..., None]) > noise


def _over_gaps(x: Value, values: Value) -> Value:
    """x[i, j] / (values[j] - values[i]) off the diagonal. Zero stays zero where values repeat."""
    gaps = masked(values[..., None, :] - values[..., None], _are_distinct(values))
    return chain(x, 1 / where(_eye(x), math.inf, gaps))


def _unless_unused(result: Value, *grads: Value) -> Value:
    """`result`, without the NaNs of those matrices whose incoming gradients are all zero."""
    keep = isfinite(result)
    for grad in grads:
        keep = (
            keep | reductions.any(grad, tuple(range(result.ndim - 2, grad.ndim)))[..., None, None]
        )
    return masked(result, keep)


def _solve_rule(needed: Any, grad: Value, out: Value, a: Value, b: Value) -> tuple[Value, Value]:
    grad_b = solved(a.mT, grad)
    grad_a = _unless_unused(-grad_b @ out.mT, grad) if needed[0] else None
    return grad_a, _unless_unused(grad_b, grad)


def _substitute(a: Array, b: Array, lower: bool) -> Array:
    """Solves with one triangle of `a`. SciPy takes one matrix at a time, too slow if small."""
    if a.ndim > 2 and a.shape[-1] <= 16 or not b.size:
        # An upper triangle needs no exchange of rows, so elimination is plain substitution.
        if lower:
            return _substitute(a[..., ::-1, ::-1], b[..., ::-1, :], False)[..., ::-1, :].copy()
        return np.linalg.solve(np.triu(a), b)
    out = np.empty(b.shape, np.result_type(a, b))
    for index in np.ndindex(a.shape[:-2]):
        out[index] = call_scipy(
            "linalg", "solve_triangular", a[index], b[index], lower=lower, check_finite=False
        )
    return out


def _substitute_rule(
    needed: Any, grad: Value, out: Value, a: Value, b: Value, lower: bool
) -> tuple[Value, Value]:
    grad_b, triangle = substituted(a.mT, grad, lower=not lower), tril if lower else triu
    grad_a = _unless_unused(triangle(-grad_b @ out.mT), grad) if needed[0] else None
    return grad_a, _unless_unused(grad_b, grad)


def _expm(a: Array) -> Array:
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(finite, call_scipy("linalg", "expm", np.where(finite, a, 0)), np.nan)


def _expm_rule(grad: Value, out: Value, a: Value) -> Value:
    """The derivative along `grad` is a corner of the exponential of a block matrix."""
    n = a.shape[-1]
    size = stop_gradient(absolute(grad).sum((-2, -1), keepdims=True))
    size = where(size == 0, 1, size)  # a large `grad` would make the whole less accurate
    rows = [a.mT, grad / size], [np.zeros(a.shape, a.dtype), a.mT]
    return exponential(concatenate([concatenate(row, -1) for row in rows], -2))[..., :n, n:] * size


def _pinv_rule(grad: Value, out: Value, a: Value, rcond: float) -> Value:
    turned, back = adjoint(out), adjoint(grad)
    left, right = back @ out @ turned, turned @ out @ back
    return left - a @ (out @ left) + right - right @ out @ a - turned @ grad @ turned


def _cofactors(a: Array) -> Array:
    """The gradient of the determinant, which exists at singular matrices too."""
    determinants = np.linalg.det(a)
    if (abs(determinants) >= np.finfo(determinants.dtype).tiny).all():
        with contextlib.suppress(np.linalg.LinAlgError):
            quick = np.asarray(determinants[..., None, None] * np.linalg.inv(a).mT)
            if np.isfinite(quick).all():  # either factor may have overflowed
                return quick
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    scales = np.linalg.det(u @ vh)[..., None] * product_of_others(s, (s.ndim - 1,))
    return np.where(finite, (u.conj() * scales[..., None, :]) @ vh.conj(), np.nan)


def _cofactors_rule(grad: Value, out: Value, a: Value) -> Value:
    # In the bases of the singular vectors `a` is diagonal, and nothing needs dividing.
    u, s, vh = singular_system(a, full_matrices=False)
    others = product_of_others(where(_eye(a), 1, s[..., None, :]), (a.ndim - 1,))
    pairs, turned = masked(others, ~_eye(a)), adjoint(u) @ grad @ adjoint(vh)
    diagonal = (pairs * last_diagonal(turned, offset=0)[..., None, :]).sum(-1)
    inner = _diagonal_matrix(diagonal) - pairs * turned.mT
    return determinant(u @ vh)[..., None, None] * (adjoint(u).mT @ inner @ adjoint(vh).mT)


def _slogdet_rule(grad: Value, out: Value, a: Value) -> Value:
    regular, by_logarithm = absolute(out[0][..., None, None]), grad[1]
    if a.dtype.kind == "c":  # the sign turns with the imaginary part of the logarithm
        by_logarithm = by_logarithm + 1j * chain(grad[0], out[0].conj()).imag
    inverse = inverted(where(regular == 0, _eye(a), a))
    return chain(by_logarithm[..., None, None], adjoint(inverse) / regular)


def _cholesky_rule(grad: Value, out: Value, a: Value) -> Value:
    inverse = inverted(out)
    full = adjoint(inverse) @ _halved_lower(adjoint(out) @ tril(grad)) @ inverse
    return _halved_lower(full + adjoint(full))


def _turning(vectors: Value, grad: Value) -> Value:
    """For each column, the derivative of the loss by the column's phase."""
    return (vectors.conj() * grad).sum(-2, keepdims=True).imag


def _with_fixed_phase(vectors: Value, grad: Value, turning: Value, is_kept_real: Value) -> Value:
    """`grad` for columns whose phase LAPACK fixes by keeping one element of each real.

    Where that element is close to zero, the phase is arbitrary and is taken as constant.
    """
    least = float(np.finfo(vectors.dtype).eps) ** (1 / 3)
    pivots = where(is_kept_real & (absolute(vectors.real) > least), vectors.real, math.inf)
    return grad - 1j * chain(1 / pivots, turning)


def _row(index: int, matrices: Value) -> Array:
    count = matrices.shape[-2]
    return np.arange(count)[:, None] == index % max(count, 1)  # type: ignore[no-any-return]


def _eigh_rule(grad: Value, out: Value, a: Value, UPLO: str) -> Value:
    (values, vectors), (grad_values, grad_vectors) = out, grad
    if a.dtype.kind == "c":
        turning, row = _turning(vectors, grad_vectors), _row(0 if UPLO == "L" else -1, a)
        grad_vectors = _with_fixed_phase(vectors, grad_vectors, turning, row)
    inner = _diagonal_matrix(grad_values) + _over_gaps(adjoint(vectors) @ grad_vectors, values)
    full = vectors @ inner @ adjoint(vectors)
    full = full + adjoint(full)
    return _halved_lower(full) if UPLO == "L" else _halved_lower(full.mT).mT


def _eig(a: Array) -> list[Array]:
    """Always complex: NumPy's dtype depends on the values."""
    return [part.astype(np.result_type(a, np.complex64)) for part in np.linalg.eig(a)]


def _eig_rule(grad: Value, out: Value, a: Value) -> Value:
    # LAPACK gives each vector the length 1, and makes its largest element real.
    (values, vectors), (grad_values, grad_vectors) = out, grad
    sizes = absolute(where(vectors.imag == 0, vectors.real, 0))
    largest = np.arange(a.shape[-1])[:, None] == reductions.argmax(sizes, -2, keepdims=True)
    grad_vectors = _with_fixed_phase(
        vectors, grad_vectors, _turning(vectors, grad_vectors), largest
    )
    stretching = (vectors.conj() * grad_vectors).sum(-2, keepdims=True).real
    inside = adjoint(vectors) @ (grad_vectors - vectors * stretching)
    inner = _diagonal_matrix(grad_values) + _over_gaps(inside, values.conj())
    return solved(adjoint(vectors), inner @ adjoint(vectors))


def _svd_side(basis: Value, grad: Value, s: Value) -> tuple[Value, Value]:
    """For U or V: its first k columns, and the gradient of `a` through it, less the other side."""
    k = s.shape[-1]
    if basis.shape[-1] > k:  # further columns move only to stay orthogonal to the first k
        grad = grad[..., :k] - basis[..., k:] @ (adjoint(grad[..., k:]) @ basis[..., :k])
        basis = basis[..., :k]
    inside = adjoint(basis) @ grad
    turn = chain(_over_gaps(inside, s), 1 / (s[..., None, :] + s[..., None]))
    result = basis @ ((turn + adjoint(turn)) * s[..., None, :])
    if basis.shape[-2] > k:
        result = result + chain(grad - basis @ inside, 1 / s[..., None, :])
    return basis, result


def _svd_rule(grad: Value, out: Value, a: Value, full_matrices: bool) -> Value:
    (u, s, vh), (grad_u, grad_s, grad_vh) = out, grad
    v, grad_v, grad_s = adjoint(vh), adjoint(grad_vh), grad_s[..., None, :]
    if a.dtype.kind == "c":
        grad_u, grad_v, turning = _svd_phases(u, grad_u, v, grad_v, s.shape[-1])
        grad_s = grad_s + 1j * chain(turning, 1 / s[..., None, :])
    (u, through_u), (v, through_v) = _svd_side(u, grad_u, s), _svd_side(v, grad_v, s)
    return (through_u + u * grad_s) @ adjoint(v) + u @ adjoint(through_v)


def _svd_phases(u: Value, grad_u: Value, v: Value, grad_v: Value, k: int) -> list[Value]:
    """A pair of vectors shares one phase, which keeps the first row of the shorter side real."""
    if u.shape[-2] < v.shape[-2]:
        grad_v, grad_u, turning = _svd_phases(v, grad_v, u, grad_u, k)
        return [grad_u, grad_v, -turning]
    turning = _turning(u[..., :k], grad_u[..., :k])
    return [
        grad_u,
        _with_fixed_phase(v, grad_v, turning + _turning(v, grad_v), _row(0, v)),
        turning,
    ]


def _qr_rule(grad: Value, out: Value, a: Value) -> Value:
    (q, r), (grad_q, grad_r) = out, grad
    lower = _halved_lower(r @ adjoint(grad_r) - adjoint(grad_q) @ q)
    r = where(_eye(r) & (r == 0), math.nan, r)  # below full rank there is no derivative
    return adjoint(solved(r, adjoint(grad_q + q @ (lower + adjoint(lower)))))


def _op(name: str, kernel: Callable[..., Any], rule: Rule, is_holomorphic: bool = True) -> Op:
    def guarded(grad: Value, out: Value, a: Value, **params: Any) -> Value:
        return _unless_unused(rule(grad, out, a, **params), grad)

    return primitive(name, kernel, Family.GENERAL, (guarded,), is_holomorphic=is_holomorphic)


def _factorisation(name: str, factorise: Callable[..., Any], rule: Rule) -> Op:
    def kernel(a: Array, **params: Any) -> tuple[Array, ...]:
        return tuple(factorise(a, **params))

    def joint_rule(needed: Any, grads: Value, out: Value, a: Value, **params: Any) -> list[Value]:
        pairs = zip(grads, out, strict=True)
        filled = [np.zeros(y.shape, y.dtype) if grad is None else grad for grad, y in pairs]
        return [_unless_unused(rule(filled, out, a, **params), *filled)]

    return primitive(name, kernel, Family.GENERAL, joint_rule=joint_rule, has_several_results=True)


#: Both operands are stacks of matrices, with the same leading axes.
solved: Op = primitive(
    "solve", np.linalg.solve, Family.GENERAL, joint_rule=_solve_rule, is_holomorphic=True
)
substituted: Op = primitive(
    "solve_triangular",
    _substitute,
    Family.GENERAL,
    joint_rule=_substitute_rule,
    is_holomorphic=True,
)
exponential: Op = _op("expm", _expm, _expm_rule)
inverted: Op = _op("inv", np.linalg.inv, lambda grad, out, a: -out.mT @ grad @ out.mT)
pseudo_inverted = _op("pinv", np.linalg.pinv, _pinv_rule, is_holomorphic=False)
cofactors: Op = _op("cofactors", _cofactors, _cofactors_rule)
determinant: Op = _op(
    "det", np.linalg.det, lambda grad, out, a: chain(grad[..., None, None], cofactors(a))
)
log_determinant = _factorisation("slogdet", np.linalg.slogdet, _slogdet_rule)
cholesky_factor = _op("cholesky", np.linalg.cholesky, _cholesky_rule, is_holomorphic=False)
eigensystem = _factorisation("eigh", np.linalg.eigh, _eigh_rule)
general_eigensystem = _factorisation("eig", _eig, _eig_rule)
singular_system: Op = _factorisation("svd", np.linalg.svd, _svd_rule)
qr_factors = _factorisation("qr", np.linalg.qr, _qr_rule)

#: The ops that treat all but the last two axes as a batch.
STACKED = (
    solved, inverted, pseudo_inverted, cofactors, determinant, log_determinant, cholesky_factor,
    eigensystem, general_eigensystem, singular_system, qr_factors, substituted, exponential,
)  # fmt: skip

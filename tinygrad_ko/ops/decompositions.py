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
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import absolute, chain, masked, where
from tinygrad_ko.ops.functions import isfinite
from tinygrad_ko.ops.matrices import last_diagonal, on_diagonal, tril
from tinygrad_ko.ops.reductions import product_of_others


def _eye(like: Value) -> Array:
    return np.eye(like.shape[-1], dtype=bool)


def _diagonal_matrix(values: Value) -> Value:
    return on_diagonal(values, values.shape + values.shape[-1:])


def _halved_lower(x: Value) -> Value:
    """The lower triangle of `x`, with half its diagonal."""
    return chain((np.tri(x.shape[-1]) - _eye(x) / 2).astype(x.dtype), x)


def _over_gaps(x: Value, values: Value) -> Value:
    """x[i, j] / (values[j] - values[i]) off the diagonal. Zero stays zero where values repeat."""
    gaps = values[..., None, :] - values[..., None]
    # Values that only rounding parts repeat too: dividing by such a gap would give finite noise.
    precision = max(64 * np.finfo(np.float64).eps, np.finfo(values.dtype).eps)
    gaps = masked(gaps, absolute(gaps) > float(precision) * absolute(values[..., None]))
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


def _pinv_rule(grad: Value, out: Value, a: Value, rcond: float) -> Value:
    left, right = grad.mT @ out @ out.mT, out.mT @ out @ grad.mT
    return left - a @ (out @ left) + right - right @ out @ a - out.mT @ grad @ out.mT


def _cofactors(a: Array) -> Array:
    """The gradient of the determinant, which exists at singular matrices too."""
    determinants = np.linalg.det(a)
    if determinants.all():
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.asarray(determinants[..., None, None] * np.linalg.inv(a).mT)
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    scales = np.linalg.det(u @ vh)[..., None] * product_of_others(s, (s.ndim - 1,))
    return np.where(finite, (u * scales[..., None, :]) @ vh, np.nan)


def _cofactors_rule(grad: Value, out: Value, a: Value) -> Value:
    # In the bases of the singular vectors `a` is diagonal, and nothing needs dividing.
    u, s, vh = singular_system(a, full_matrices=False)
    others = product_of_others(where(_eye(a), 1, s[..., None, :]), (a.ndim - 1,))
    pairs, turned = masked(others, ~_eye(a)), u.mT @ grad @ vh.mT
    diagonal = (pairs * last_diagonal(turned, offset=0)[..., None, :]).sum(-1)
    inner = _diagonal_matrix(diagonal) - pairs * turned.mT
    return determinant(u @ vh)[..., None, None] * (u @ inner @ vh)


def _slogdet_rule(grad: Value, out: Value, a: Value) -> Value:
    regular = absolute(out[0][..., None, None])
    return chain(grad[1][..., None, None], inverted(where(regular == 0, _eye(a), a)).mT / regular)


def _cholesky_rule(grad: Value, out: Value, a: Value) -> Value:
    inverse = inverted(out)
    full = inverse.mT @ _halved_lower(out.mT @ tril(grad)) @ inverse
    return _halved_lower(full + full.mT)


def _eigh_rule(grad: Value, out: Value, a: Value) -> Value:
    (values, vectors), (grad_values, grad_vectors) = out, grad
    inner = _diagonal_matrix(grad_values) + _over_gaps(vectors.mT @ grad_vectors, values)
    full = vectors @ inner @ vectors.mT
    return _halved_lower(full + full.mT)


def _svd_side(basis: Value, grad: Value, s: Value) -> tuple[Value, Value]:
    """For U or V: its first k columns, and the gradient of `a` through it, less the other side."""
    k = s.shape[-1]
    if basis.shape[-1] > k:  # further columns move only to stay orthogonal to the first k
        grad = grad[..., :k] - basis[..., k:] @ (grad[..., k:].mT @ basis[..., :k])
        basis = basis[..., :k]
    inside = basis.mT @ grad
    turn = _over_gaps(inside, s * s)
    result = basis @ ((turn + turn.mT) * s[..., None, :])
    if basis.shape[-2] > k:
        result = result + chain(grad - basis @ inside, 1 / s[..., None, :])
    return basis, result


def _svd_rule(grad: Value, out: Value, a: Value, full_matrices: bool) -> Value:
    (u, s, vh), (grad_u, grad_s, grad_vh) = out, grad
    (u, through_u), (v, through_v) = _svd_side(u, grad_u, s), _svd_side(vh.mT, grad_vh.mT, s)
    return (through_u + u * grad_s[..., None, :]) @ v.mT + u @ through_v.mT


def _qr_rule(grad: Value, out: Value, a: Value) -> Value:
    (q, r), (grad_q, grad_r) = out, grad
    lower = _halved_lower(r @ grad_r.mT - grad_q.mT @ q)
    r = where(_eye(r) & (r == 0), math.nan, r)  # below full rank there is no derivative
    return solved(r, (grad_q + q @ (lower + lower.mT)).mT).mT


def _op(name: str, kernel: Callable[..., Any], rule: Rule) -> Op:
    def guarded(grad: Value, out: Value, a: Value, **params: Any) -> Value:
        return _unless_unused(rule(grad, out, a, **params), grad)

    return primitive(name, kernel, Family.GENERAL, (guarded,))


def _factorisation(name: str, factorise: Callable[..., Any], rule: Rule) -> Op:
    def kernel(a: Array, **params: Any) -> tuple[Array, ...]:
        return tuple(factorise(a, **params))

    def joint_rule(needed: Any, grads: Value, out: Value, a: Value, **params: Any) -> list[Value]:
        pairs = zip(grads, out, strict=True)
        filled = [np.zeros(y.shape, y.dtype) if grad is None else grad for grad, y in pairs]
        return [_unless_unused(rule(filled, out, a, **params), *filled)]

    return primitive(name, kernel, Family.GENERAL, joint_rule=joint_rule, has_several_results=True)


#: Both operands are stacks of matrices, with the same leading axes.
solved: Op = primitive("solve", np.linalg.solve, Family.GENERAL, joint_rule=_solve_rule)
inverted: Op = _op("inv", np.linalg.inv, lambda grad, out, a: -out.mT @ grad @ out.mT)
pseudo_inverted = _op("pinv", np.linalg.pinv, _pinv_rule)
cofactors: Op = _op("cofactors", _cofactors, _cofactors_rule)
determinant: Op = _op(
    "det", np.linalg.det, lambda grad, out, a: chain(grad[..., None, None], cofactors(a))
)
log_determinant = _factorisation("slogdet", np.linalg.slogdet, _slogdet_rule)
cholesky_factor = _op("cholesky", np.linalg.cholesky, _cholesky_rule)
eigensystem = _factorisation("eigh", np.linalg.eigh, _eigh_rule)
singular_system: Op = _factorisation("svd", np.linalg.svd, _svd_rule)
qr_factors = _factorisation("qr", np.linalg.qr, _qr_rule)

#: The ops that treat all but the last two axes as a batch.
STACKED = (
    solved, inverted, pseudo_inverted, cofactors, determinant, log_determinant, cholesky_factor,
    eigensystem, singular_system, qr_factors,
)  # fmt: skip

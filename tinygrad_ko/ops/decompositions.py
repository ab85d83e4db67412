"""The primitives of linear algebra: LAPACK kernels over stacks of matrices, and their rules.

An op has one result, so one with several flattens each and joins them along the last axis.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.types import Array, Rule, Shape, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import absolute, chain, masked, where
from tinygrad_ko.ops.functions import isfinite
from tinygrad_ko.ops.matrices import last_diagonal, on_diagonal, tril
from tinygrad_ko.ops.reductions import product_of_others


def _packed(decompose: Callable[..., Sequence[Array]]) -> Callable[..., Array]:
    def kernel(a: Array, **params: Any) -> Array:
        stack = a.shape[:-2]
        parts = decompose(a, **params)
        flat = [part.reshape(*stack, math.prod(part.shape[len(stack) :])) for part in parts]
        return np.concatenate(flat, -1)

    return kernel


def unpacked(packed: Value, *shapes: Shape) -> list[Value]:
    """The results that `packed` joins, given the shape that each has for one matrix."""
    edges = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [
        packed[..., start:stop].reshape(packed.shape[:-1] + shape)
        for (start, stop), shape in zip(edges, shapes, strict=True)
    ]


def eigh_parts(packed: Value, a: Value) -> list[Value]:
    """The eigenvalues and the eigenvectors."""
    return unpacked(packed, a.shape[-1:], a.shape[-2:])


def svd_parts(packed: Value, a: Value, full_matrices: bool) -> list[Value]:
    """U, S and Vh."""
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    return unpacked(packed, (m, m if full_matrices else k), (k,), (n if full_matrices else k, n))


def qr_parts(packed: Value, a: Value) -> list[Value]:
    """Q and R of a matrix that is not wide."""
    return unpacked(packed, a.shape[-2:], a.shape[-1:] * 2)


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


def _unless_unused(result: Value, grad: Value) -> Value:
    """`result`, without the NaNs of those matrices whose incoming gradient is all zero."""
    used = reductions.any(grad, tuple(range(result.ndim - 2, grad.ndim)))
    return masked(result, isfinite(result) | used[..., None, None])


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
    u, s, vh = svd_parts(singular_system(a, full_matrices=False), a, False)
    others = product_of_others(where(_eye(a), 1, s[..., None, :]), (a.ndim - 1,))
    pairs, turned = masked(others, ~_eye(a)), u.mT @ grad @ vh.mT
    diagonal = (pairs * last_diagonal(turned, offset=0)[..., None, :]).sum(-1)
    inner = _diagonal_matrix(diagonal) - pairs * turned.mT
    return determinant(u @ vh)[..., None, None] * (u @ inner @ vh)


def _slogdet_rule(grad: Value, out: Value, a: Value) -> Value:
    regular = absolute(out[..., :1, None])
    return chain(grad[..., 1:, None], inverted(where(regular == 0, _eye(a), a)).mT / regular)


def _cholesky_rule(grad: Value, out: Value, a: Value) -> Value:
    inverse = inverted(out)
    full = inverse.mT @ _halved_lower(out.mT @ tril(grad)) @ inverse
    return _halved_lower(full + full.mT)


def _eigh_rule(grad: Value, out: Value, a: Value) -> Value:
    (values, vectors), (grad_values, grad_vectors) = eigh_parts(out, a), eigh_parts(grad, a)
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
    u, s, vh = svd_parts(out, a, full_matrices)
    grad_u, grad_s, grad_vh = svd_parts(grad, a, full_matrices)
    (u, through_u), (v, through_v) = _svd_side(u, grad_u, s), _svd_side(vh.mT, grad_vh.mT, s)
    return (through_u + u * grad_s[..., None, :]) @ v.mT + u @ through_v.mT


def _qr_rule(grad: Value, out: Value, a: Value) -> Value:
    (q, r), (grad_q, grad_r) = qr_parts(out, a), qr_parts(grad, a)
    lower = _halved_lower(r @ grad_r.mT - grad_q.mT @ q)
    r = where(_eye(r) & (r == 0), math.nan, r)  # below full rank there is no derivative
    return solved(r, (grad_q + q @ (lower + lower.mT)).mT).mT


def _op(name: str, kernel: Callable[..., Any], rule: Rule) -> Op:
    def guarded(grad: Value, out: Value, a: Value, **params: Any) -> Value:
        return _unless_unused(rule(grad, out, a, **params), grad)

    return primitive(name, kernel, Family.GENERAL, (guarded,))


#: Both operands are stacks of matrices, with the same leading axes.
solved: Op = primitive("solve", np.linalg.solve, Family.GENERAL, joint_rule=_solve_rule)
inverted: Op = _op("inv", np.linalg.inv, lambda grad, out, a: -out.mT @ grad @ out.mT)
pseudo_inverted = _op("pinv", np.linalg.pinv, _pinv_rule)
cofactors: Op = _op("cofactors", _cofactors, _cofactors_rule)
determinant: Op = _op(
    "det", np.linalg.det, lambda grad, out, a: chain(grad[..., None, None], cofactors(a))
)
log_determinant = _op("slogdet", _packed(np.linalg.slogdet), _slogdet_rule)
cholesky_factor = _op("cholesky", np.linalg.cholesky, _cholesky_rule)
eigensystem = _op("eigh", _packed(np.linalg.eigh), _eigh_rule)
singular_system: Op = _op("svd", _packed(np.linalg.svd), _svd_rule)
qr_factors = _op("qr", _packed(np.linalg.qr), _qr_rule)

#: The ops that treat all but the last two axes as a batch.
STACKED = (
    solved, inverted, pseudo_inverted, cofactors, determinant, log_determinant, cholesky_factor,
    eigensystem, singular_system, qr_factors,
)  # fmt: skip

"""`torch.linalg`: the functions of `tk.linalg`, with PyTorch's arguments where those differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko import ops, torch_ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.ops.linalg import LinAlgError as LinAlgError
from tinygrad_ko.ops.linalg import det as det
from tinygrad_ko.ops.linalg import inv as inv
from tinygrad_ko.ops.linalg import matrix_power as matrix_power
from tinygrad_ko.ops.linalg import multi_dot as multi_dot
from tinygrad_ko.ops.linalg import qr as qr
from tinygrad_ko.ops.linalg import slogdet as slogdet
from tinygrad_ko.ops.linalg import svdvals as svdvals
from tinygrad_ko.torch_ops.arguments import Dims, axes_of


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The `ord`-norm over `dim`, by default over all axes."""
    return torch_ops.norm(x, ord, dim, keepdim, dtype)


def matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False
) -> Tensor:
    """The norm of order "fro", "nuc", ±1, ±2 or ±inf over two axes."""
    return norm(A, ord, dim, keepdim)


def norm(A: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`vector_norm` over one axis, or `matrix_norm` over two; by default Euclidean over all."""
    return ops.linalg.norm(A, ord, axes_of(A, dim), keepdim)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with A @ X == B, or without `left` with X @ A == B. B may be a batch of vectors."""
    if not left:
        return solve(A.mT, B.mT).mT
    if B.shape == A.shape[:-1]:
        return ops.linalg.solve(A, B[..., None])[..., 0]
    return ops.linalg.solve(A, B)


def pinv(A: Tensor, *, rtol: float | None = None) -> Tensor:
    """The pseudo-inverse. Singular values below `rtol` times the largest count as zero."""
    default = max(A.shape[-2:]) * np.finfo(A.dtype).eps
    return ops.linalg.pinv(A, float(default if rtol is None else rtol))


def _symmetric(A: Tensor) -> Tensor:
    """The values of `A`, with a gradient that is spread over both triangles, as PyTorch's is."""
    mean = (A + A.mH) / 2
    return ops.stop_gradient(A) + (mean - ops.stop_gradient(mean))


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The L with L @ L.T == A, or with `upper` its transpose."""
    return ops.linalg.cholesky(_symmetric(A), upper=upper)


def eigh(A: Tensor, UPLO: str = "L") -> ops.linalg.EighResult:
    """The ascending eigenvalues and the eigenvectors of a symmetric matrix."""
    return ops.linalg.eigh(_symmetric(A), UPLO)


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(A, UPLO).eigenvalues


def svd(A: Tensor, full_matrices: bool = True) -> ops.linalg.SVDResult:
    """U, S and Vh, with A == (U[:, :k] * S) @ Vh[:k]."""
    return ops.linalg.svd(A, full_matrices)


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve` with only the upper or the lower triangle of `A`."""
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    return ops.linalg.solve_triangular(A, B, lower=not upper, unit_diagonal=unitriangular)


matrix_exp = torch_ops.matrix_exp


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along `dim`."""
    return torch_ops.cross(input, other, dim)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """Dot products along `dim`."""
    return ops.vecdot(*ops.broadcast_arrays(x, y), axis=dim)


if not TYPE_CHECKING:

    def __getattr__(name):
        advice = f" tk.linalg.{name} has NumPy's arguments." * (name in ops.linalg.__all__)
        raise AttributeError(f"tinygrad_ko.torch.linalg has no {name!r}.{advice}")

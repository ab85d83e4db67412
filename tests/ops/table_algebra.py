"""The rows of the products and of linear algebra."""

import math

import numpy as np
from hypothesis import strategies as st
from scipy import linalg as scipy_linalg

from tests.ops.rows import Row, any_axes, array, axis_in, calls, one_of
from tinygrad_ko.testing.strategies import NONZERO, Domain, arrays, broadcastable_shapes, shapes

FLAG, SIDE, STACKS = st.booleans(), st.integers(1, 3), shapes(0, 1, 1, 2)
VECTOR = array(1, 1, 1, max_side=5)


@st.composite
def matrices(draw, square=True, symmetric=False):
    """Stacks whose singular values lie well apart, and well above zero."""
    rows = draw(SIDE)
    shape = (rows, rows if square else draw(SIDE))
    noise = draw(arrays(draw(STACKS) + shape, Domain(-0.2, 0.2)))
    sign = 1 if symmetric else draw(one_of(1, -1))
    return noise + sign * np.eye(*shape) * (1 + 1.5 * np.arange(shape[1]))


@st.composite
def matmul_operands(draw):
    left, right = draw(broadcastable_shapes(2, 0, 2, 1, 2))
    m, k, n = (draw(SIDE | st.integers(0, 2)) for _ in range(3))
    pair = draw(one_of((*left, m, k), (k,))), draw(one_of((*right, k, n), (k,)))
    return tuple(draw(arrays(shape)) for shape in pair), {}


@st.composite
def einsum_operands(draw):
    """Up to four terms, with repeated labels, ellipses, broadcasting and implicit results."""
    lengths = {label: draw(SIDE) for label in "ijKl"}
    terms = draw(st.lists(st.text("ijKl", max_size=3), min_size=1, max_size=4))
    stack, operands = draw(one_of(None, (2,), (1, 2))), []
    for term in terms:
        own = lengths | ({term[0]: 1} if term and draw(st.integers(0, 5)) == 5 else {})
        leading = stack[draw(st.integers(0, 2)) :] if stack else ()
        operands.append(draw(arrays(leading + tuple(own[label] for label in term))))
    dots = "..." if stack else ""
    kept = draw(st.permutations(sorted(set("".join(terms)))))[draw(st.integers(0, 2)) :]
    result = draw(one_of("->" + "".join(kept) + dots, ""))
    return (",".join(dots + term for term in terms) + result, *operands), {}


def ending_in(*tail):
    return shapes(0, 1, 1, 3).flatmap(lambda stack: arrays(stack + tail))


def right_sides(a):
    n = a.shape[-1]
    return one_of((n,), (n, 2), (2, 1, n, 1)).flatmap(arrays)


def without_signs(decompose, *args):
    """LAPACK's signs may flip under a small change, but its phases are smooth."""
    values, vectors = decompose(*args)
    return values, vectors[..., :, None, :] * vectors[..., None, :, :]


def in_double(x):
    return x * np.float64(1)


def complex_eig(a):
    return [part.astype(np.result_type(a, 1j)) for part in np.linalg.eig(a)]


def in_any_order(function, a):
    """LAPACK's order of the eigenvalues may change under a small change too."""
    results = function(a)
    values, *vectors = results if isinstance(results, tuple | list) else [results]
    squares = [(x * x * values[..., None, :]).sum(-1) for x in vectors]
    return values.sum(-1), (values**2).sum(-1), (1 / (values + 9j)).sum(-1), *squares


def with_real_diagonal(solve, factor, b, lower):
    """LAPACK takes the diagonal of a Cholesky factor to be real."""
    real = factor * 1
    for i in range(factor.shape[-1]):
        real[..., i, i] = factor[..., i, i].real
    return solve((real, lower), b)


def rotations():
    """Real matrices with a pair of complex eigenvalues."""
    return arrays((3, 3), Domain(-0.1, 0.1)).map(lambda a: a + [[1, -3, 0], [1, 1, 0], [0, 1, 4]])


def stack_by_stack(solve):
    def reference(a, b, *args):
        if b.ndim == 1:
            return reference(a, b[:, None], *args)[..., 0]
        each = np.vectorize(lambda a, b: solve(a, b, *args), signature="(n,n),(n,k)->(n,k)")
        return each(a, b)

    return reference


def svd_without_signs(svd, a, full_matrices):
    u, s, vh = svd(a, full_matrices)
    k = s.shape[-1]
    spare = u[..., k:] @ u[..., k:].mT.conj(), vh[..., k:, :].mT.conj() @ vh[..., k:, :]
    return s, u[..., :, None, :k] * vh.mT[..., None, :, :k], u[..., :k] ** 2, *spare


MATRIX_ORDERS = one_of("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
VECTOR_ORDERS = one_of(2, 1, 3, 0, 0.5, -1, math.inf, -math.inf)
MODES, TRIANGLES = one_of("full", "same", "valid"), one_of("L", "U")
POINTS = arrays(4, Domain(-0.2, 0.2)).map(lambda x: x + np.arange(4) - 1.5)
WEIGHTS = Domain(0.5, 2)
SQUARE_OF_FOUR = arrays((4, 4), Domain(-0.2, 0.2)).map(lambda a: a + 2 * np.eye(4))
AWAY_FROM_ZERO = array(1, min_side=1, domain=NONZERO)


def linalg(name, arguments, **options):
    return Row(f"linalg.{name}", arguments, integers=False, **options)


ROWS = [
    Row("matmul", matmul_operands()),
    Row("dot", matmul_operands() | calls(array(0, 0), array())),
    Row("einsum", einsum_operands()),
    Row("einsum", calls(ending_in(2), [..., 1], arrays((3, 2)), [0, 1], [0, ...])),
    Row(
        "contract",
        calls(arrays((2, 3, 1)), arrays((3, 2)), spec="bkm,kb->mb"),
        lambda a, b, spec: np.einsum(spec, a, b),
    ),
    Row(
        "tensordot",
        calls(ending_in(2, 3), arrays((2, 3, 2)), one_of(2, 0, ([-1, -2], [1, 2]), (-2, 0))),
    ),
    Row("inner", calls(ending_in(2), ending_in(2) | arrays(()))),
    Row("outer", calls(array(0, 2), array(0, 2))),
    Row("kron", calls(array(0, 2), array(0, 2))),
    Row("vdot", calls(array(), lambda a: arrays(a.shape[::-1]))),
    Row("vecdot", calls(array(1), lambda a: arrays(a.shape), axis=axis_in)),
    Row("cross", calls(ending_in(3), arrays(3))),
    Row("cross", calls(arrays((3, 2)), arrays((2, 3)), 0, -1, one_of(0, 1))),
    Row("matvec", calls(ending_in(2, 3), arrays(3)), lambda a, x: np.einsum("...ij,j", a, x)),
    Row("vecmat", calls(ending_in(2), arrays((2, 3))), lambda x, a: x.conj() @ a),
    Row(
        "polyfit",
        calls(
            POINTS, arrays(4) | arrays((4, 2)), st.integers(0, 2), w=st.none() | arrays(4, WEIGHTS)
        ),
        lambda *args, w: np.polyfit(*map(in_double, args), w=w if w is None else in_double(w)),
    ),
    Row("convolve", calls(VECTOR, VECTOR, MODES)),
    Row("correlate", calls(VECTOR, VECTOR, MODES)),
    Row("polyval", calls(VECTOR, array(0, 2))),
    Row("polyadd", calls(VECTOR, VECTOR)),
    Row("polysub", calls(VECTOR, VECTOR)),
    Row("polyder", calls(VECTOR, st.integers(0, 2))),
    Row("polyint", calls(VECTOR, st.integers(0, 2))),
    Row("vander", calls(VECTOR, one_of(None, 0, 3), FLAG)),
    linalg("solve", calls(matrices(), right_sides)),
    linalg(
        "solve_triangular",
        calls(matrices(), right_sides, one_of(0, "T", "C"), FLAG, FLAG),
        reference=stack_by_stack(scipy_linalg.solve_triangular),
    ),
    linalg(
        "cho_solve",
        calls(matrices(symmetric=True), right_sides, FLAG),
        reference=lambda pair, b: stack_by_stack(
            lambda c, b: scipy_linalg.cho_solve((c, pair[1]), b)
        )(pair[0], b),
        via=with_real_diagonal,
    ),
    linalg(
        "cho_factor",
        calls(matrices(symmetric=True), FLAG),
        reference=lambda a, lower: (np.linalg.cholesky(a, upper=not lower), lower),
        via=lambda factor, a, lower: factor(a, lower)[0],
    ),
    linalg(
        "expm",
        calls(st.integers(1, 3).flatmap(lambda n: arrays((2, n, n), Domain(-1, 1)))),
        reference=lambda a: scipy_linalg.expm(a),
    ),
    linalg("eig", calls(matrices() | rotations()), reference=complex_eig, via=in_any_order),
    linalg(
        "eigvals",
        calls(matrices() | rotations()),
        reference=lambda a: complex_eig(a)[0],
        via=in_any_order,
    ),
    linalg(
        "cond",
        calls(matrices(), one_of(None, -2, "fro", 1, math.inf)),
        kinks=True,
        reference=lambda a, p: np.linalg.cond(a, p).real,
    ),
    linalg("tensorinv", calls(SQUARE_OF_FOUR.map(lambda a: a.reshape(2, 2, 4)))),
    linalg("tensorsolve", calls(SQUARE_OF_FOUR.map(lambda a: a.reshape(4, 2, 2)), arrays(4))),
    linalg("matmul", matmul_operands()),
    linalg("vecdot", calls(array(1), lambda a: arrays(a.shape), axis=axis_in)),
    linalg("outer", calls(VECTOR, VECTOR)),
    linalg("cross", calls(ending_in(3), arrays(3))),
    linalg("trace", calls(array(2), offset=st.integers(-1, 1))),
    linalg("diagonal", calls(array(2), offset=st.integers(-1, 1))),
    linalg("tensordot", calls(ending_in(2), arrays((2, 3)), axes=1)),
    linalg("matrix_transpose", calls(array(2))),
    linalg("inv", calls(matrices())),
    linalg("pinv", calls(matrices(square=False))),
    linalg(
        "lstsq",
        calls(
            matrices(square=False).map(lambda a: a.reshape(-1, *a.shape[-2:])[0]),
            lambda a: arrays(len(a)) | arrays((len(a), 2)),
        ),
    ),
    linalg("det", calls(matrices() | st.integers(0, 3).flatmap(lambda n: ending_in(n, n)))),
    linalg("slogdet", calls(matrices())),
    linalg("cholesky", calls(matrices(symmetric=True), upper=FLAG)),
    linalg("eigh", calls(matrices(), TRIANGLES), via=without_signs),
    linalg("eigvalsh", calls(matrices(), TRIANGLES)),
    linalg("svd", calls(matrices(square=False), FLAG), via=svd_without_signs),
    linalg("svdvals", calls(matrices(square=False))),
    linalg("qr", calls(matrices(square=False)), kinks=True),
    linalg("matrix_power", calls(matrices(), st.integers(-2, 3))),
    linalg("multi_dot", calls(st.tuples(arrays(2), arrays((2, 3)), arrays((3, 2))))),
    linalg("norm", calls(array(domain=NONZERO), keepdims=FLAG)),
    linalg("norm", calls(AWAY_FROM_ZERO, VECTOR_ORDERS, axis_in, FLAG), kinks=True),
    linalg(
        "norm",
        calls(matrices(square=False), MATRIX_ORDERS, one_of((-2, -1), (-1, -2)), FLAG),
        kinks=True,
    ),
    linalg("vector_norm", calls(AWAY_FROM_ZERO, axis=any_axes, ord=VECTOR_ORDERS), kinks=True),
    linalg(
        "matrix_norm", calls(matrices(square=False), ord=MATRIX_ORDERS, keepdims=FLAG), kinks=True
    ),
]

"""NumPy's rules for options and dtypes, and sums of very many terms."""

import inspect
import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import nn
import tinygrad_ko as tk
from tests.ops.properties import UNDISPATCHED, assert_same, pattern, tensors
from tests.ops.rows import lookup
from tests.ops.table import ROWS
from tests.runners import eager_and_compiled
from tinygrad_ko.core.op import registry

X = pattern(np.ones((3, 3)))
FUNCTIONS = [
    row
    for row in ROWS
    if row.reference is lookup(np, row.name)
    and inspect.isfunction(inspect.unwrap(row.reference))
    and not (row.via or row.name in UNDISPATCHED)
]


@pytest.mark.parametrize("row", FUNCTIONS, ids=repr)
def test_an_option_may_be_given_its_default(row):
    example, signature = row.samples[0], inspect.signature(row.reference)
    given = signature.bind(*example.args, **example.kwargs).arguments
    for name, parameter in signature.parameters.items():
        if name in given or parameter.default is parameter.empty or not example.arrays:
            continue

        def call(*args, option={name: parameter.default}, **kwargs):  # noqa: B006
            return row.reference(*args, **kwargs, **option)

        with warnings.catch_warnings(action="ignore"):
            assert_same(
                example.call(call, tensors(example.arrays)), example.theirs(*example.arrays)
            )


@eager_and_compiled
@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.add(x, 0.5, dtype=np.int64, casting="unsafe"),
        lambda x: np.multiply(x, 0.1, dtype=np.float32),
        lambda x: np.less(x, 1.5, dtype=bool),
        lambda x: np.cross(x, x[::-1], axis=None),
        lambda x: np.linalg.eigh(x, "U").eigenvectors,
        lambda x: np.clip((x * 99).astype(np.uint8), -1, 2),
        lambda x: np.clip((x * 99).astype(np.uint8), 50, 300),
        lambda x: np.square(x > 1),
        lambda x: np.logaddexp(x.astype(np.int16), 1),
        lambda x: np.deg2rad(x.astype(np.int16)),
        lambda x: np.linspace(x[0].astype(np.uint8), np.uint8(0), 3),
        lambda x: special.gammaln(x) + special.psi(x) + special.xlogy(x, x) + np.i0(x),
    ],
)
def test_a_call_gives_what_numpy_gives(run, call):
    assert_same([run(call)(tk.Tensor(X))], [call(X)])


@pytest.mark.parametrize("options", [{"dtype": np.int64}, {"dtype": np.float32, "casting": "safe"}])
def test_a_cast_that_numpy_refuses_is_refused(options):
    with pytest.raises(TypeError, match="Cannot cast"):
        np.add(tk.Tensor(X), 0.5, **options)


@pytest.mark.parametrize(
    "op", [op for op in registry if op.body and isinstance(op.kernel, np.ufunc)], ids=repr
)
def test_what_the_compiler_inlines_has_the_kernels_dtype(op):
    arrays = [np.array([0, 1, 3]).astype(code) for code in "?BhiefF"[: 6 + (op.kernel.nin == 1)]]
    for first, *rest in itertools.product(arrays, *[[*arrays, 2, 0.5]] * (op.kernel.nin - 1)):
        assert_same([op.body(first, *rest)], [op.kernel(first, *rest)])


ONES = np.ones((10**6, 1), np.float32)


@eager_and_compiled
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: nn.Linear(1, 2), ONES),
        (lambda: nn.Conv1d(1, 2, 1), ONES.reshape(-1, 1, 10)),
        (lambda: nn.Embedding(1, 2), np.zeros(10**6, int)),
    ],
)
def test_a_gradient_that_sums_a_million_rows(run, make, x):
    layer = make()
    for grad in run(lambda x: tk.gradients(layer(x).mean(), list(layer.parameters())))(x):
        assert_allclose(grad, 0.5, rtol=2e-5)


@eager_and_compiled
@pytest.mark.parametrize(
    "total",
    [
        lambda x: x.sum(0),
        lambda x: x.reshape(2, -1, 2).sum(1) * 2,
        lambda x: x[:, :1].sum(),
        lambda x: x.T.sum(1),
        lambda x: x.T @ (x[:, 0] * 10),
        lambda x: x.T @ (x * 10),
        lambda x: np.einsum("ij,ij->j", x, x * 10),
    ],
)
def test_a_sum_of_a_million_tenths(run, total):
    assert_allclose(run(total)(tk.full((10**6, 2), 0.1, np.float32)), 1e5, rtol=2e-5)


@eager_and_compiled
@pytest.mark.parametrize(
    ("dtype", "size"), [("f2", 1e3), ("f4", 1e30), ("f4", 1e-30), ("f8", 1e200), ("f8", 1e-200)]
)
def test_norm_and_std_where_the_squares_leave_the_range(run, dtype, size):
    x = (np.array([3, -4]) * size).astype(dtype)
    for function, value, slopes in ((np.linalg.norm, 5, [0.6, -0.8]), (np.std, 3.5, [0.5, -0.5])):
        got, grad = run(tk.value_and_grad(function))(x)
        assert_allclose([got.item() / size, *grad.tolist()], [value, *slopes], 2e-3)


@pytest.mark.parametrize("vectors", [lambda a: np.linalg.eigh(a)[1], lambda a: np.linalg.svd(a)[0]])
def test_vectors_of_a_null_space_have_no_finite_gradient(vectors):
    rank_one, weights = np.outer(X[0], X[0]), np.arange(9.0).reshape(3, 3)
    assert not np.isfinite(tk.grad(lambda a: (vectors(a) * weights).sum())(rank_one)).all()


@eager_and_compiled
@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (special.log_ndtr, -1e6, 1e6),
        (special.erfcx, 1e6, -1e-12 / np.pi**0.5),
        (special.i1, 0, 0.5),
        (special.i1e, 0, 0.5),
        (lambda y: special.xlogy(0, y), 0, 0),
        (lambda x: special.xlog1py(x, -1), 0, 0),
    ],
)
def test_special_functions_where_the_plain_derivative_fails(run, function, x, slope):
    assert_allclose(run(tk.grad(function))(np.array(x, float)), slope, 1e-9)


@pytest.mark.parametrize("sizes", [(1e-45, 1), (1e-22, 3e-22), (1e25, 1e30)])
def test_the_gradient_of_a_determinant_that_is_out_of_range(sizes):
    a = np.diag(np.array(sizes, np.float32))
    with np.errstate(over="ignore"):
        assert_allclose(tk.grad(np.linalg.det)(a), a[::-1, ::-1], 1e-6)


def test_padding_an_empty_tensor_gives_a_tensor():
    assert isinstance(np.pad(tk.zeros(0), 1, constant_values=2), tk.Tensor)


@pytest.mark.parametrize("name", ["fft", "rfft", "hfft", "fft2"])
def test_a_large_transform_in_single_precision(name):
    x, transform = pattern(np.ones((30, 70))).astype(np.float32), getattr(np.fft, name)
    assert_same([transform(tk.Tensor(x))], [transform(x)], 1e-6)

"""Values and gradients beside PyTorch's, wherever the conventions agree."""

import numpy as np
import pytest

import tinygrad_ko as tk
from tests.ops.properties import Function, assert_same, gradients, pattern, tensors, weighted
from tests.ops.rows import lookup
from tests.ops.table import ROWS

torch = pytest.importorskip("torch")
torch_numpy = pytest.importorskip("torch._numpy")  # PyTorch's ops under NumPy's signatures
pytestmark = pytest.mark.slow


def on_lower_triangle(function):
    """PyTorch gives a symmetric gradient, even to the triangle that is never read."""
    return lambda a: function((a.tril() + a.tril().mH + a.tril(-1) + a.tril(-1).mH) / 2)


def oriented(a, triangle):
    return a if triangle == "L" else a.mH


def flat_unless(x, axis):
    return x.ravel() if axis is None else x


def float64(x):
    return torch.as_tensor(x, dtype=torch.float64)


def vander(x, count, increasing):
    count = len(x) if count is None else count
    columns = torch.linalg.vander(x, N=max(count, 2))[:, :count]
    return columns if increasing else columns.flip(1)


def cross(a, b, axisa=-1, axisb=-1, axisc=-1):
    vectors = torch.broadcast_tensors(a.movedim(axisa, -1), b.movedim(axisb, -1))
    return torch.linalg.cross(*vectors).movedim(-1, axisc)


def solve_triangular(a, b, trans, lower, unit=False):
    if b.ndim == 1:
        return solve_triangular(a, b[:, None], trans, lower, unit)[..., 0]
    if trans in ("T", "C"):
        a, lower = a.mT if trans == "T" else a.mH, not lower
    return torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)


def cond(a, p):
    if p in (None, -2):
        return torch.linalg.cond(a, p)
    return torch.linalg.matrix_norm(a, p) * torch.linalg.matrix_norm(a.inverse(), p)


def cho_solve(pair, b):
    factor, lower = pair
    if b.ndim == 1:
        return cho_solve(pair, b[:, None])[..., 0]
    return torch.cholesky_solve(b, factor.tril() if lower else factor.triu(), upper=not lower)


def phased_as_lapacks(values, vectors):
    """PyTorch differentiates only what does not depend on the phases, so fix these."""
    pivots = vectors.gather(-2, vectors.abs().argmax(-2, keepdim=True))
    return values, vectors * (pivots.abs() / pivots) * pivots.detach().sgn()


def lstsq(a, b):
    """PyTorch differentiates only the solution."""
    fit = torch.linalg.lstsq(a, b, driver="gelsd")
    residuals = (abs(a @ fit.solution - b) ** 2).sum(0).reshape(-1)[: len(fit.residuals)]
    return fit.solution, residuals, fit.rank.int(), torch.linalg.svdvals(a)


#: PyTorch has no op that takes these rows' arguments, and its NumPy layer only a part of each.
UNLIKE = {
    "cbrt", "copyto", "divmod", "full", "identity", "linspace", "logspace", "pad", "put",
    "quantile", "take", "tri", "choose", "rollaxis",
    "geomspace", "fft.fftfreq", "fft.rfftfreq",
    "empty", "empty_like",  # they leave the values to chance
    "linalg.svd",  # it drops the gradient of the full matrices' further columns
}  # fmt: skip
SPECIAL = (
    "gammaln digamma polygamma multigammaln erfc erfcx erfinv ndtr log_ndtr ndtri logit xlogy "
    "xlog1py entr i0 i0e i1 i1e"
)
#: Where PyTorch's NumPy layer lacks a function, or takes a detour outside the graph.
NATIVE = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "rsqrt": torch.rsqrt,
    "masked_fill": torch.masked_fill,
    "floor_divide": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "heaviside": lambda *pair: torch.heaviside(*(float64(x).detach() for x in pair)),
    "clip": lambda x, low, high: x if low is high else torch.clip(x, low, high),
    "sort": lambda x, axis, stable: flat_unless(x, axis).sort(dim=axis or 0, stable=True).values,
    "argsort": lambda x, axis, stable: flat_unless(x, axis).argsort(dim=axis or 0, stable=True),
    "outer": lambda a, b: torch.outer(a.ravel(), b.ravel()),
    "cross": cross,
    "vander": vander,
    "linalg.lstsq": lstsq,
    "topk": torch.topk,
    "chunk": torch.chunk,
    "trapezoid": lambda y, x, axis: torch.trapezoid(y, *[x] * (x is not None), dim=axis),
    "linalg.solve": lambda a, b: torch.linalg.solve(
        a, b.expand(*a.shape[:-2], -1) if b.ndim == 1 else b
    ),
    "linalg.cholesky": lambda a, upper: oriented(
        on_lower_triangle(torch.linalg.cholesky)(oriented(a, "LU"[upper])), "LU"[upper]
    ),
    "linalg.eigh": lambda a, side: on_lower_triangle(torch.linalg.eigh)(oriented(a, side)),
    "linalg.eigvalsh": lambda a, side: on_lower_triangle(torch.linalg.eigvalsh)(oriented(a, side)),
    "linalg.svdvals": torch.linalg.svdvals,
    "linalg.matrix_norm": torch.linalg.matrix_norm,
    "linalg.cond": cond,
    "modf": lambda x: (x.frac(), x.trunc()),
    "linalg.expm": torch.linalg.matrix_exp,
    "linalg.eigvals": torch.linalg.eigvals,
    "linalg.eig": lambda a: phased_as_lapacks(*torch.linalg.eig(a)),
    "linalg.solve_triangular": solve_triangular,
    "linalg.cho_solve": cho_solve,
    "linalg.trace": lambda x, offset: torch.linalg.diagonal(x, offset=offset).sum(-1),
    **{f"linalg.{x}": getattr(torch.linalg, x) for x in ("matmul", "diagonal")},
    "remainder": lambda x, y: torch.remainder(float64(x), float64(y)),
    "bincount": lambda x, weights, minlength: (
        torch.bincount(x, minlength=minlength)
        if weights is None
        else torch.zeros(minlength, dtype=weights.dtype).index_add(0, x, weights)
    ),
    "complex": lambda *parts: torch.complex(*torch.broadcast_tensors(*map(float64, parts))),
    "view_as_real": torch.view_as_real,
    "view_as_complex": torch.view_as_complex,
    "angle": torch.angle,
    "nanmedian": lambda x, axis: torch.nanquantile(x, 0.5, axis),
    "nanquantile": lambda x, q, axis: torch.nanquantile(x, q, axis),
    "special.betaln": lambda a, b: sum(
        sign * torch.lgamma(float64(x)) for sign, x in ((1, a), (1, b), (-1, a + b))
    ),
    **{f"special.{name}": getattr(torch.special, name) for name in SPECIAL.split()},
}


def results_in_pytorch(example, inputs):
    name = example.row.name
    if name in NATIVE:
        return example.call(NATIVE[name], inputs)
    results = example.call(lookup(torch_numpy, name), map(torch_numpy.ndarray, inputs))
    return [y.tensor for y in results]


COMPARED = [
    r for r in ROWS if r.name in NATIVE or r.name not in UNLIKE and lookup(torch_numpy, r.name)
]


def in_numpy(y):
    return y.detach().resolve_conj().resolve_neg().numpy()


def check_beside_pytorch(example):
    f = Function(example)
    ours = tensors(f.arrays)
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind in "fc") for x in f.arrays]
    results, expected = f.example.ours(*ours), results_in_pytorch(f.example, theirs)
    assert_same(results, map(in_numpy, expected), 1e-10)
    terms = [(y * torch.tensor(pattern(in_numpy(y)))).sum() for y in expected if y.requires_grad]
    if terms:
        sum(terms).real.backward()
        grads = [theirs[i].grad for i in f.example.floats]
        expected = [
            np.zeros_like(x) if g is None else in_numpy(g)
            for x, g in zip(f.point, grads, strict=True)
        ]
        assert_same(
            gradients(weighted(results), [ours[i] for i in f.example.floats]), expected, 1e-9
        )


@pytest.mark.parametrize("row", COMPARED, ids=repr)
def test_the_table(row):
    check_beside_pytorch(row.samples[0])


@pytest.mark.parametrize("row", COMPARED, ids=repr)
def test_the_table_in_complex_numbers(row):
    example = row.samples[0].in_complex_numbers()
    if example is None or example.row.name == "average":  # PyTorch's makes the weights real
        pytest.skip("one of the two takes no complex numbers here")
    try:
        inputs = [torch.tensor(x, requires_grad=x.dtype.kind == "c") for x in example.arrays]
        results = [y.sum().real for y in results_in_pytorch(example, inputs) if y.requires_grad]
        torch.autograd.backward(results)
    except (RuntimeError, TypeError) as error:
        pytest.skip(f"PyTorch has no such derivative in complex numbers: {error}")
    check_beside_pytorch(example)


@pytest.mark.parametrize(
    "expression",
    [
        "x.view(6, -1).t().contiguous().view(-1)",
        "x.permute(2, 0, 1).flatten(1)",
        "x.unsqueeze(dim=1).squeeze(dim=1).clone()",
        "x[:, :1].expand(2, -1, 3, -1)",
        "x.sum(dim=(0, 2), keepdim=True) + x.mean(dim=1, keepdim=True)",
        "x.softmax(dim=1) + x.log_softmax(-1) + xp.logsumexp(x, dim=0)",
        "x.masked_fill(x > 1, -2.0).clamp(min=-1, max=0.7)",
        "xp.cat([x, x.pow(2)], dim=-1)",
        "xp.stack(x.unbind(dim=1) + x[:, 0].chunk(1), dim=2)",
        "x.gather(2, x.argmax(dim=2, keepdim=True)[:1])",
        "x.topk(2, dim=1)[0] * x.dim() * x.numel()",
        "x.norm(dim=1) + x.norm(1) + xp.linalg.norm(x, dim=1)",
        "xp.linalg.svd(x.clamp(max=2), full_matrices=False).Vh.abs()",
        "x.add(1).sub(x[0]).mul(x.gt(1)).div(2).neg() * x.ne(0) + x.le(1) * x.eq(x)",
        "x.ravel().view_as(x).cpu().to('cpu') + x[0].expand_as(x).float().type_as(x)",
        "xp.topk(x, 2).values + xp.ones(2, device=x.device) + xp.randint(1, (3, 2))",
        "xp.mm(x[0].permute(-2, -1), xp.from_numpy(x[1].detach().numpy().T.copy()))",
        "x.bmm(x.mT)[0].mm(x[0]).tril()",
        "x.float().double().cumsum(dim=1) + x.long() * x.int().bool().to(x.dtype)",
        "x.clone().add_(x, alpha=2).mul_(3).sub_(1).div_(2).clamp_(max=4)",
        "x.clone().zero_().copy_(x[0]).masked_fill_(x < 1, 0) + x.clone().fill_(2)",
    ],
)
def test_pytorchs_spellings(expression):
    array = pattern(np.ones((2, 3, 4)))
    found = []
    for xp in (tk, torch):
        x = xp.tensor(array, requires_grad=True)
        result = eval(expression, {"xp": xp, "x": x})
        (result**2).sum().backward()
        found.append([result.detach().numpy(), x.grad.numpy()])
    assert_same(*found)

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
    return lambda a: function(a.tril() + a.tril(-1).mT)


def oriented(a, triangle):
    return a if triangle == "L" else a.mT


def flat_unless(x, axis):
    return x.ravel() if axis is None else x


def float64(x):
    return torch.as_tensor(x, dtype=torch.float64)


def vander(x, count, increasing):
    count = len(x) if count is None else count
    columns = torch.linalg.vander(x, N=max(count, 2))[:, :count]
    return columns if increasing else columns.flip(1)


def lstsq(a, b):
    """PyTorch differentiates only the solution."""
    fit = torch.linalg.lstsq(a, b, driver="gelsd")
    residuals = ((a @ fit.solution - b) ** 2).sum(0).reshape(-1)[: len(fit.residuals)]
    return fit.solution, residuals, fit.rank.int(), torch.linalg.svdvals(a)


#: PyTorch has no op that takes these rows' arguments, and its NumPy layer only a part of each.
UNLIKE = {
    "cbrt", "copyto", "divmod", "full", "identity", "linspace", "logspace", "pad", "put",
    "quantile", "take", "tri",
    "empty", "empty_like",  # they leave the values to chance
    "linalg.svd",  # it drops the gradient of the full matrices' further columns
}  # fmt: skip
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
    "cross": lambda a, b: torch.linalg.cross(*torch.broadcast_tensors(a, b)),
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
}


def results_in_pytorch(example, inputs):
    name = example.row.name
    if name in NATIVE:
        return example.call(NATIVE[name], inputs)
    results = example.call(lookup(torch_numpy, name), map(torch_numpy.ndarray, inputs))
    return [y.tensor for y in results]


@pytest.mark.parametrize(
    "row",
    [r for r in ROWS if r.name in NATIVE or r.name not in UNLIKE and lookup(torch_numpy, r.name)],
    ids=repr,
)
def test_the_table(row):
    f = Function(row.samples[0])
    ours = tensors(f.arrays)
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in f.arrays]
    results, expected = f.example.ours(*ours), results_in_pytorch(f.example, theirs)
    assert_same(results, [y.detach().numpy() for y in expected], 1e-10)
    terms = [
        (y * torch.tensor(pattern(y.detach().numpy()))).sum() for y in expected if y.requires_grad
    ]
    if terms:
        sum(terms).backward()
        grads = [theirs[i].grad for i in f.example.floats]
        expected = [
            np.zeros(x.shape) if g is None else g for x, g in zip(f.point, grads, strict=True)
        ]
        assert_same(
            gradients(weighted(results), [ours[i] for i in f.example.floats]), expected, 1e-9
        )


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

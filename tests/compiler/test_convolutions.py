"""Each way to compile a convolution and its gradients, against NumPy's direct form in float64."""

import numpy as np
import pytest

import nn.functional as F
import tinygrad_ko as tk
from tests.compiler.test_graphs import use
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.lower import contraction, winograd, winograd_costs

TOLERANCES = {np.float32: 1e-4, np.float64: 1e-14}


def with_gradients(convolve):
    def run(x, w, grad):
        x, w = (tk.as_tensor(value).detach().requires_grad_() for value in (x, w))
        out = convolve(x, w)
        return out.detach(), *tk.gradients((out * grad).sum(), [x, w])

    return run


def operands(convolve, rng, x_shape, w_shape, dtype):
    x, w = rng.standard_normal(x_shape) + 0.5, rng.standard_normal(w_shape)
    return [
        a.astype(dtype) for a in (x, w, rng.standard_normal(tk.numpy_only()(convolve)(x, w).shape))
    ]


def check(convolve, arrays):
    """Returns the descriptions of the kernels."""
    compiled = tk.jit(with_gradients(convolve))
    with tk.numpy_only():
        exact = with_gradients(convolve)(*[array.astype(float) for array in arrays])
    # NumPy shares the rules. That they are right follows from the convolution being bilinear.
    products = [np.vdot(a.numpy(), b) for a, b in zip(exact, [arrays[2], *arrays[:2]], strict=True)]
    np.testing.assert_allclose(products[1:], products[0], rtol=1e-9)
    for got, wanted in zip(compiled(*arrays), exact, strict=True):
        bound = TOLERANCES[arrays[0].dtype.type] * np.abs(wanted.numpy()).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound)
    return compiled.explain(*arrays).kernels


def transforms(kernels):
    return sum(kernel.startswith("Winograd") for kernel in kernels)


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("count", [3, 4, 5, 6])
def test_matrices_give_a_correlation(count):
    rng = np.random.default_rng(0)
    for taps in range(2, count):
        image, filters, result = map(np.array, winograd.matrices(count + 1 - taps, taps))
        d, g = rng.standard_normal(count), rng.standard_normal(taps)
        np.testing.assert_allclose(result @ (image @ d * (filters @ g)), np.correlate(d, g))


@pytest.mark.parametrize("seed", seeds(9, 60))
def test_any_tiling_of_any_shape(seed, monkeypatch):
    rng = np.random.default_rng(seed)

    def any_tiling(builder, problem, _):
        found = [
            (correlation, tiling)
            for way in (problem, problem.swapped())
            for correlation in winograd_costs._correlations(way)
            for tiling in winograd_costs._Estimates(builder, correlation).tilings()
        ]
        return found[rng.integers(len(found))] if found else None

    monkeypatch.setattr(contraction, "cheapest_tiling", any_tiling)
    monkeypatch.setattr(threads, "chosen", 1 + seed % 3)
    use(monkeypatch, "avx2" if seed % 5 == 4 else "host")
    dtype = np.float64 if seed % 4 == 3 else np.float32
    rank, stride = int(rng.choice([1, 2, 2, 2, 3])), int(rng.choice([1, 1, 2]))
    kernel = stride * rng.choice([2, 3, 3] + [5] * (dtype is np.float32 and rank < 3), rank)
    lengths = kernel + stride * rng.integers(1, 20 if rank < 3 else 4, rank)
    inputs, outputs = rng.integers(9, 100 if rank < 3 else 30, 2)
    padding = rng.integers(0, 3, rank).tolist()

    function = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]

    def convolve(x, w):
        return function(x, w, stride=stride, padding=padding)

    shapes = (rng.integers(1, 7), inputs, *lengths), (outputs, inputs, *kernel)
    assert transforms(check(convolve, operands(convolve, rng, *shapes, dtype))) >= 6


@pytest.mark.parametrize("seed", seeds(9, 60))
def test_strides_dilations_and_groups(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(threads, "chosen", 1 + seed % 3)
    use(monkeypatch, "avx2" if seed % 5 == 4 else "host")
    groups = int(rng.choice([1, 3, rng.integers(8, 80)]))
    inputs, outputs = (1, rng.choice([1, 1, 2])) if groups > 3 else rng.integers(1, 20, 2)
    kernel, lengths = rng.integers(1, 6, 2), rng.integers(10, 26, 2)
    options = {"stride": (1, 4), "dilation": (1, 3), "padding": (0, 4)}
    options = {name: rng.integers(*bounds, 2).tolist() for name, bounds in options.items()}
    function = F.conv_transpose2d if seed % 2 else F.conv2d
    filters = (groups * inputs, outputs) if seed % 2 else (groups * outputs, inputs)

    def convolve(x, w):
        return function(x.transpose((0, 3, 1, 2)), w, groups=groups, **options)

    shapes = (rng.integers(1, 7), *lengths, groups * inputs), (*filters, *kernel)
    check(convolve, operands(convolve, rng, *shapes, np.float64))


def padded_by_one(x, w):
    return F.conv2d(x, w, padding=1)


@pytest.mark.parametrize(
    ("batch", "channels", "side"), [(16, 64, 16), pytest.param(32, 512, 4, marks=pytest.mark.slow)]
)
def test_large_layers_take_the_short_way_in_all_three_products(batch, channels, side):
    shapes = (batch, channels, side, side), (channels, channels, 3, 3)
    arrays = operands(padded_by_one, np.random.default_rng(0), *shapes, np.float32)
    assert transforms(check(padded_by_one, arrays)) == 9


@pytest.mark.falls_back
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("spoilt", [0, 1, 2])
def test_a_nan_or_an_infinity_spreads_no_further_than_in_the_direct_form(spoilt, value):
    shapes = (16, 64, 16, 16), (64, 64, 3, 3)
    arrays = operands(padded_by_one, np.random.default_rng(0), *shapes, np.float32)
    arrays[spoilt][3, 5, 2, 2] = value
    run = with_gradients(padded_by_one)
    with np.errstate(all="ignore"):
        expected = tk.numpy_only()(run)(*arrays)
        for got, wanted in zip([*tk.jit(run)(*arrays), *run(*arrays)], expected * 2, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-3)


def test_a_stride_multiplies_no_inserted_zeros():
    def convolve(x, w):
        return F.conv2d(x, w, stride=2, padding=1)

    shapes = (2, 16, 12, 12), (32, 16, 3, 3)
    arrays = operands(convolve, np.random.default_rng(0), *shapes, np.float32)
    plan = tk.jit(with_gradients(convolve)).explain(*arrays)._plan
    work = sum(getattr(launch.kernel, "multiply_adds", 0) for launch in plan.code)
    assert work == 3 * arrays[2].size * 16 * 9


@pytest.mark.parametrize(("stride", "padding", "extra"), [(1, 0, 0), (2, 1, 1), (7, 1, 5)])
def test_a_lone_pixel_is_spread_by_one_plain_product(stride, padding, extra):
    def convolve(x, w):
        return F.conv_transpose2d(x, w, None, stride, padding, extra)

    rng = np.random.default_rng(0)
    x, w, _ = arrays = operands(convolve, rng, (5, 20, 1, 1), (20, 24, 4, 3), np.float64)
    check(convolve, arrays)
    spread = np.pad(np.einsum("nc,coij->noij", x[..., 0, 0], w), [(0, 0)] * 2 + [(0, extra)] * 2)
    expected = spread[..., padding : 4 + extra - padding, padding : 3 + extra - padding]
    np.testing.assert_allclose(tk.jit(convolve)(x, w), expected, atol=1e-13)
    plan = tk.jit(convolve).explain(x, w)._plan
    assert sum(getattr(launch.kernel, "multiply_adds", 0) for launch in plan.code) <= 5 * w.size

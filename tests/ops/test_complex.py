"""Complex numbers through the engine, beyond the single calls of the table."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nn
import tinygrad_ko as tk
from tests.ops.properties import pattern
from tests.runners import eager_and_compiled

Z = pattern(np.ones((3, 4), complex))


@tk.custom_op
def cube(z):
    return z**3


@cube.vjp
def _(grad, out, z):
    return grad * np.conj(3 * z * z)


def written_by_parts(z):
    y = z * 1
    y.real = z.imag**2
    y.imag[0] *= 3
    tk.view_as_real(y)[1] += 1
    return y


def scanned(z):
    last, steps = tk.scan(lambda total, row: (total * row + 1j, total.conj()), z[0], z)
    return steps * last


PATHS = {
    "checkpoint": lambda z: tk.checkpoint(lambda y: y * np.exp(1j * y), z),
    "custom_op": cube,
    "jit": tk.jit(lambda z: z * np.exp(1j * z)),
    "writes": written_by_parts,
    "scan": scanned,
    "cond": lambda z: tk.cond(z.real.sum() > 0, lambda y: y * y, tk.conj, z),
    "vmap": tk.vmap(lambda row: np.fft.ifft(row * row)),
}


@eager_and_compiled
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_the_gradient_is_the_direction_of_steepest_ascent(run, path):
    def loss(z):
        return (path(tk.as_tensor(z)) * Z[::-1]).imag.sum()

    expected = tk.numerical_gradient(loss, Z.copy(), 1e-6)
    assert_allclose(run(tk.grad(loss))(Z), expected, 1e-6, 1e-7)
    assert_allclose(tk.jvp(loss, (Z,), (1j * Z,))[1], np.vdot(expected, 1j * Z).real, 1e-6)


def test_a_while_loop_carries_complex_numbers():
    def grown(z):
        return tk.while_loop(lambda y: abs(y).max() < 50, lambda y: y * z + 1j, z)

    assert_allclose(tk.jit(grown)(Z), grown(Z))


@pytest.mark.parametrize("other", [2.0, 2j])
def test_a_complex_condition_holds_if_either_part_is_not_zero(other):
    def chosen(z):
        return tk.where(z, z.imag + 3, other) + tk.where(1j, z.real, other)

    z = np.array([0, 1j, 1, 1 - 1j])
    assert_allclose(tk.jit(chosen)(z), np.where(z, z.imag + 3, other) + z.real)


def test_a_hook_and_a_seed_have_the_same_convention():
    z, seen = tk.Tensor(1 + 2j, requires_grad=True), []
    y = z * 1j
    y.register_hook(lambda grad: seen.append(grad.item()))
    (y * y).backward(1j)
    assert (seen, z.grad.item()) == ([1j * np.conj(2 * y.item())], -1j * seen[0])
    assert complex(y) == -2 + 1j


def test_jacobians_have_one_complex_side():
    x = Z.real[0]
    assert_allclose(tk.jacobian(np.fft.fft)(x), np.fft.fft(np.eye(4)), atol=1e-15)
    assert_allclose(tk.jacobian(lambda z: abs(z) ** 2)(Z[0]), np.diag(2 * Z[0]))
    with pytest.raises(TypeError, match="view_as_real"):
        tk.jacobian(np.conj)(Z)


EDGES = np.array([0.0, -0.0, 1e-9, -0.5, 1, -2, 30, 1e30])
GRID = tk.complex(EDGES[:, None], EDGES)


CUT = "sqrt log sign absolute arcsin arccos arcsinh arccosh tanh reciprocal"


@pytest.mark.parametrize("name", CUT.split())
def test_compiled_functions_along_branch_cuts_and_far_out(name):
    z = GRID.astype(np.complex64)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z.astype(complex))
    usable = np.isfinite(expected) & (abs(z.imag) < 1e9 if name == "tanh" else True)
    assert_allclose(tk.jit(getattr(tk, name))(z)[usable], expected[usable], 2e-6, 1e-7)


def spectral_layer(x, w):
    spectrum = np.fft.rfft2(x)
    kept = tk.zeros(spectrum.shape, spectrum.dtype)
    kept[:, :3, :4] = spectrum[:, :3, :4] * w
    kept[:, -3:, :4] = spectrum[:, -3:, :4] * w.conj()
    return np.fft.irfft2(kept, x.shape[1:])


@pytest.mark.parametrize(
    ("function", "through_numpy"),
    [
        (lambda x, w: abs(np.exp(x[0, :3, :4] * w) / w @ w.T) ** 1.5, set()),
        (spectral_layer, set()),
        (lambda x, w: np.fft.irfft(np.fft.rfft(x)[:, :3, 8:0:-2] * w, 141, norm="ortho"), set()),
        (lambda x, w: np.fft.fft(x)[..., 1:].imag * w.real.sum(), {"fft"}),
        (lambda x, w: np.fft.irfft(x * w[0, 0], 500), {"fft"}),
    ],
)
def test_arithmetic_and_transforms_of_few_frequencies_are_native(function, through_numpy):
    x = np.random.default_rng(0).normal(size=(2, 70, 140))
    step = tk.value_and_grad(lambda x, w: tk.sin(function(x, w)).sum(), (0, 1))
    compiled = tk.jit(step)
    for got, expected in zip(
        *[tk.trees.flatten(f(x, Z))[0] for f in (compiled, step)], strict=True
    ):
        assert_allclose(got, expected, 1e-9, 1e-9)
    assert set(compiled.explain(x, Z).through_numpy) == through_numpy


@eager_and_compiled
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_an_optimizer_moves_both_parts_as_it_would_real_parameters(run, name):
    found = []
    for start, as_complex in ((Z, lambda z: z), (tk.view_as_real(Z), tk.view_as_complex)):
        w = nn.Parameter(start)
        optimizer = getattr(nn.optim, name)([w], lr=0.1, weight_decay=0.1)

        def step(w=w, optimizer=optimizer, as_complex=as_complex):
            optimizer.zero_grad()
            abs(as_complex(w) ** 2 - 1j).sum().backward()
            nn.utils.clip_grad_value_([w], 3)
            nn.utils.clip_grad_norm_([w], 5)
            optimizer.step()

        step = run(step)
        for _ in range(3):
            step()
        found.append(as_complex(w.detach()))
    assert_allclose(*found, 1e-12)


def test_lbfgs_finds_a_complex_root():
    w = nn.Parameter(np.array([1 + 0.2j]))
    optimizer = nn.optim.LBFGS([w], line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := (abs(w * w - 2j) ** 2).sum()).backward()
        return loss

    optimizer.step(closure)
    assert_allclose(w.detach(), 1 + 1j, 1e-4)


class Filter(nn.Module):
    def __init__(self, dtype):
        self.gain = nn.Parameter(Z[0, :3].astype(dtype))

    def forward(self, x):
        return np.fft.irfft(np.fft.rfft(x) * self.gain, 4)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_complex_model_trains_and_resumes(dtype, tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)

    def trained(epochs, **options):
        tk.manual_seed(0)
        model = Filter(dtype)
        optimizer = nn.optim.Adam(model.parameters(), 0.05)
        loss = nn.functional.mse_loss
        nn.fit(
            model, (x, np.roll(x, 1, 1)), epochs=epochs, loss=loss, optimizer=optimizer, **options
        )
        return model.gain.detach()

    trained(2, checkpoint=tmp_path / "run")
    resumed = trained(4, checkpoint=tmp_path / "run", resume=True)
    assert resumed.dtype == dtype
    assert_allclose(resumed, trained(4), 1e-6)
    assert abs(resumed - Z[0, :3]).max() > 0.1


@pytest.mark.parametrize("path", ["checkpoint", "custom_op", "writes", "scan", "vmap"])
def test_gradcheck_passes_right_rules(path):
    assert tk.gradcheck(PATHS[path], Z[:2, :2].astype(np.complex64), order=2, forward=True)


def test_gradcheck_covers_complex_parameters():
    report = tk.gradcheck(Filter(np.complex64), Z.real)
    assert report.inputs == {"x": "pass", "gain": "pass"}


@pytest.mark.parametrize("start", [Z, Z.real])
def test_gradcheck_blames_a_rule_that_forgets_to_conjugate(start):
    square = tk.custom_op(np.square)
    square.vjp(lambda grad, out, z: grad * 2 * z)
    report = tk.gradcheck(lambda x: abs(square(np.fft.fft(x)) + 1), start)
    assert (report.status, report.op) == ("fail", "square")


def test_an_anomaly_in_complex_numbers_is_traced():
    z = tk.Tensor([1 + 2j, 0], requires_grad=True)
    with (
        pytest.raises(tk.AnomalyError, match="divide"),
        tk.detect_anomaly(),
        np.errstate(all="ignore"),
    ):
        z / z

"""Python's branches on computed values, slices at varying positions, and calls that wait."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko.compiler import deferral
from tinygrad_ko.compiler.routines import Jobs

X = np.arange(24.0).reshape(2, 12)


def collatz(n):
    steps = tk.zeros(())
    while n != 1:
        n, steps = (3 * n + 1 if n % 2 else n // 2), steps + 1
    return steps


@pytest.mark.parametrize(
    ("f", "paths"),
    [
        (lambda n: n * 2 if n > 3 else -n, 2),
        (lambda n: n if n < 2 or (n > 4 and not n == 6) else n * n, 4),  # noqa: SIM201
        (lambda n: n * 1.0 if n - 3.0 else n + 0.5, 2),
        (lambda n: max(n, tk.Tensor(3)) + (n in tk.Tensor([1, 2])), 2),
        (lambda n: [tk.exp, tk.sin, tk.cos][n % 3](n), 3),
        (lambda n: tk.arange(3)[n] if n < 3 else n, 2),
        (lambda n: tk.linalg.cholesky((n - 3.0).reshape(1, 1)) if n > 3 else n, 2),
        (collatz, 6),
    ],
)
def test_each_path_is_compiled_once(f, paths):
    compiled = tk.jit(f, defer=False)
    for n in map(tk.Tensor, [4, 1, 5, 2, 6, 3, 1, 6, 4, 2, 5, 3]):
        np.testing.assert_allclose(compiled(n).numpy(), f(n).numpy(), strict=True)
    assert compiled.compilations == paths


def test_a_step_that_takes_another_path_leaves_no_half_update():
    runs = []
    for wrap in (lambda f: f, tk.jit):
        tk.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 4), nn.Dropout(0.3), nn.Linear(4, 1)).double()
        optimizer, skipped = nn.optim.Adam(model.parameters(), 0.1), tk.Tensor(0)

        @wrap
        def step(x, model=model, optimizer=optimizer, skipped=skipped):
            loss = (model(x) ** 2).mean()
            if not loss.isfinite():
                skipped.data = skipped + 1
                return
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        runs.append([])
        for scale in (1, np.nan, 2, 3, np.nan, np.nan, 1):
            step(X * scale)
            runs[-1] += [x.numpy() for p in model.parameters() for x in (p, p.grad, skipped)]
    for eager, compiled in zip(*runs, strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=1e-8)
    assert (skipped.item(), step.compilations) == (3, 2)


def test_a_random_branch_draws_as_eagerly():
    def f(x):
        return x + tk.rand(()) if tk.rand(()) < 0.5 else x

    runs = []
    for function in (f, tk.jit(f)):
        tk.manual_seed(0)
        runs.append([function(tk.Tensor(0.0)).item() for _ in range(20)])
    assert runs[0] == runs[1] and 0 < runs[0].count(0) < 20


def test_gradients_follow_the_path_taken():
    def f(x):
        return (x**3).sum() if x.sum() > 0 else (x * 5).sum()

    inside, outside = tk.jit(tk.grad(f)), tk.jit(f)
    for value, slope in [(2.0, 12), (-2.0, 5), (1.0, 3)]:
        outside(x := tk.Tensor([value], requires_grad=True)).backward()
        assert inside(np.array([value])).item() == x.grad.item() == slope


def test_an_error_on_one_path_is_raised_on_that_path_alone():
    w = tk.Tensor(0.0)

    @tk.jit
    def f(x):
        w.data = w + 1
        if x <= 0:
            raise ValueError("not positive")
        return x

    f(np.array(1))
    with pytest.raises(ValueError, match="not positive"):
        f(np.array(-1))
    f(np.array(2))
    assert (w.item(), f.compilations) == (2, 1)


@pytest.mark.falls_back
def test_what_must_not_run_on_a_wrong_path_does_not():
    calls = []
    noted = tk.custom_op(lambda x: tk.is_tracing() or calls.append(x.item()) or x)
    noting = tk.jit(lambda x: (noted(x), x)[1] if x > 0 else x)
    counting = tk.jit(lambda n: tk.while_loop(lambda n: n != 0, lambda n: n - 1, n) if n > 0 else n)
    for n in (1, -1, 2):
        assert (noting(np.array(n)), counting(np.array(n))) == (n, min(n, 0))
    assert calls == [1, 2]


@pytest.mark.parametrize("make", [int, np.int32, tk.Tensor])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: x[:, i],
        lambda x, i: x[..., i : i + 4],
        lambda x, i: x[None, i % 2 : i % 2 + 1, 2 * i : 2 * i + 3 : 2],
        lambda x, i: x[1, i + 4 : i : -1],
        lambda x, i: x[[1, 0], -i - 3 : -i - 1],
        lambda x, i: tk.grad(lambda x: (x[:, i : i + 4] ** 2).sum())(x),
    ],
)
def test_a_slice_at_a_varying_position_compiles_once(f, make):
    compiled = tk.jit(f)
    for i in (2, 0, 1, 4, 3):
        np.testing.assert_array_equal(np.array(compiled(X, make(i))), f(X, i), strict=True)
    assert compiled.compilations == 1


@pytest.mark.parametrize("make", [int, tk.Tensor])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_a_slice_that_crosses_an_end_is_cut_as_numpys(make, step):
    compiled = tk.jit(lambda x, i: x[i : i + 3 * step : step], defer=False)
    for i in range(-9, 9):
        expected = X[0, :5][i : i + 3 * step : step]
        np.testing.assert_array_equal(np.array(compiled(X[0, :5], make(i))), expected, strict=True)


@pytest.mark.parametrize("make", [int, tk.Tensor])
def test_writes_at_varying_positions_compile_once(make):
    def write(cache, k, position):
        cache[:, position] = k[:, 0]
        cache[:, position + 1 : position + 3] += k
        window = cache[position % 2 : position % 2 + 1, position : position + 2]
        window *= 2
        return cache[:, position : position + 3].sum() + window.sum()

    expected, cache, compiled = np.zeros((2, 12)), tk.zeros((2, 12)), tk.jit(write)
    for position in range(9):
        k = X[:, position : position + 2]
        assert compiled(cache, k, make(position)).item() == write(expected, k, position)
    np.testing.assert_array_equal(cache.numpy(), expected)
    assert compiled.compilations == 1


def test_a_position_in_an_attribute_soon_costs_nothing():
    model = nn.Module()
    f = tk.jit(lambda x: x[:, model.position : model.position + 2] * 2)
    for model.position in range(8):
        np.testing.assert_array_equal(f(X), f.__wrapped__(X))
    assert f.compilations == 2


def test_a_random_crop_compiles_once():
    def crop(images):
        top, left = tk.randint(0, 5, (2,))
        return images[:, top : top + 8, left : left + 8]

    images, runs, compiled = tk.arange(288.0).reshape(2, 12, 12), [], tk.jit(crop)
    for function in (crop, compiled):
        tk.manual_seed(0)
        runs.append([function(images).numpy() for _ in range(10)])
    np.testing.assert_array_equal(*runs)
    assert compiled.compilations == 1


@pytest.mark.falls_back
def test_unpadded_shapes_that_come_once_run_eagerly_and_one_that_recurs_is_compiled():
    f = tk.jit(lambda x: tk.tanh(x).sum() / len(x))
    for n in range(1, 101):
        result = f(np.ones(n))
        assert (type(result), result) == (np.float64, pytest.approx(np.tanh(1)))
    assert (f.compilations, f.fallbacks) == (8, 92)
    assert "cannot be padded: Python needs a length's value" in f.explain(np.ones(100)).reason
    assert "shapes vary" in f.explain(np.ones(200)).reason
    assert "92 call(s) ran eagerly, since its shapes vary" in str(f.explain(np.ones(1)))
    for _ in range(100):
        f(np.ones(100))
    assert (f.compilations, f.fallbacks) == (9, 92 + 63)
    assert f.explain(np.ones(100)).reason is None


@pytest.mark.falls_back
def test_values_that_never_recur_are_compiled_ever_more_rarely():
    f = tk.jit(lambda x, name: x * len(name))
    for n in range(500):
        assert f(np.ones(()), "x" * n) == n
    assert f.compilations < 40


@pytest.mark.falls_back
def test_a_great_many_tiny_parameters_are_compiled_only_after_many_calls(monkeypatch):
    monkeypatch.setattr("tinygrad_ko.compiler.function.MOST_TINY_TENSORS", 5)
    monkeypatch.setattr(deferral, "_WAIT_FOR_TINY_TENSORS", 3)
    weights = [tk.Tensor(1.0, requires_grad=True) for _ in range(6)]
    optimizer = nn.optim.SGD(weights, 1.0)

    @tk.jit
    def step():
        optimizer.zero_grad()
        sum(weights).backward()
        optimizer.step()

    assert "tiny Tensors" in step.explain().reason
    step()
    assert "tiny Tensors" in step.explain().reason
    for _ in range(4):
        step()
    assert (step.fallbacks, step.compilations, weights[-1].item()) == (3, 1, -4)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_of_another_length_needs_no_new_machine_code(masked):
    def gradients(q, k, v, *masks):
        return tk.grad(lambda qkv: (tk.attention(*qkv, *masks) ** 2).sum())((q, k, v))

    compiled, rng, bodies = tk.jit(gradients, threads=1, defer=False), np.random.default_rng(0), []
    for length in (93, 189):
        arrays = [*rng.standard_normal((3, 2, length, 8)), *[np.tri(length, dtype=bool)] * masked]
        np.testing.assert_allclose(compiled(*arrays), gradients(*arrays), atol=1e-10)
        code = compiled.explain(*arrays)._plan.code
        bodies.append([code[launch][0].body for launch in code if type(launch.kernel) is Jobs])
    assert len(bodies[0]) == 2 and bodies[0] == bodies[1]

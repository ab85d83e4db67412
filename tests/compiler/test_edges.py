"""Unusual dtypes, empty arrays, varying integers and shared memory, against eager mode."""

import numbers
import operator
import threading
import time
import tracemalloc

import numpy as np
import pytest

import tinygrad_ko as tk
from tests.compiler import random_changes
from tests.compiler.random_programs import check
from tinygrad_ko.compiler import function, threads


@pytest.mark.parametrize("dtype", [np.float16, np.longdouble, ">f4"])
def test_results_of_any_dtype_are_copied(dtype):
    x = np.arange(300).astype(dtype)
    for result in tk.jit(lambda x: (x, x))(x):
        np.testing.assert_array_equal(result, x)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: x.T @ x,
        lambda x, w: tk.broadcast_to(x[:, :1], (0, 70_000)).sum(0),
        lambda x, w: tk.grad(lambda w: w[x[:, 0].astype(int)].sum())(w),
        lambda x, w: tk.require(w, x > 0, "never", ValueError),
    ],
)
def test_large_results_of_empty_operands(f):
    x, w = tk.Tensor(np.ones((0, 300))), tk.Tensor(np.ones((300, 300)))
    np.testing.assert_array_equal(tk.jit(f)(x, w).numpy(), f(x, w).numpy())


@pytest.mark.parametrize(
    ("f", "x", "error"),
    [
        (lambda x, i: x[i], np.zeros((2, 0)), IndexError),
        (lambda x, i: x.index_fill(0, i, 1.0), np.zeros(0), IndexError),
        (lambda x, i: tk.random.multinomial(x, 1), np.zeros(0), ValueError),
        (lambda x, i: (x[i], x)[1], np.zeros(2, np.longdouble), IndexError),
    ],
)
def test_a_check_is_made_although_its_result_is_empty_or_unused(f, x, error):
    for run in (f, tk.jit(f, defer=False)):
        with pytest.raises(error, match="out of bounds|Too few"):
            run(tk.Tensor(x), tk.Tensor([5]))


def test_a_constant_nan_of_either_sign_wins_a_maximum():
    assert np.isnan(tk.jit(lambda x: tk.maximum(x, -np.nan))(np.ones(3))).all()


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x / n,
        lambda x, n: x < n,
        lambda x, n: x.astype(np.float32) * (n & 3),
        lambda x, n: x.astype(np.float32) * (1 << abs(n) % 100),
        lambda x, n: x * {1: 2, 70: 3}.get(n, 1),
        lambda x, n: x * 1.0 * operator.imul(n, 2) + n,
        lambda x, n: x.astype(np.float32) * round(n / 100),
        lambda x, n: x * 1.0 * (n * 2**61 % 7),
        lambda x, n: x * 1.0 * 2**n,
        lambda x, n: x * 1.0 * (n if isinstance(n, int) else 0),
        lambda x, n: x * 1.0 * (n if isinstance(n, numbers.Integral) else 0),
    ],
)
def test_a_varying_integer_acts_as_pythons_does(f):
    x, compiled = tk.Tensor(np.arange(200, dtype=np.uint8)), tk.jit(f)
    for n in (1, 2, 3, 1, 300, -1, 70):
        np.testing.assert_allclose(compiled(x, n).numpy(), f(x, n).numpy(), strict=True)


@pytest.mark.parametrize(("f", "bad"), [(lambda x, n: x + n, 300), (lambda x, n: x + 6 // n, 0)])
def test_a_varying_integer_raises_the_eager_error(f, bad):
    x, compiled = np.ones(3, np.int8), tk.jit(f)
    for n in (1, 2, 3, 4):
        np.testing.assert_array_equal(compiled(x, n), f(x, n), strict=True)
    assert compiled.compilations == 3
    with pytest.raises(ArithmeticError):
        compiled(x, bad)


@pytest.mark.falls_back
def test_a_write_is_seen_through_a_view_among_the_arguments():
    w = tk.Tensor(np.zeros((2, 3)))
    row = w[0]

    def writes_state(view):
        w[...] += 1
        return view * 1

    def writes_argument(base, view):
        base += 1
        return view * 1

    assert tk.jit(writes_state)(w[1]).tolist() == [1, 1, 1]
    assert tk.jit(writes_argument)(w, w[1]).tolist() == [2, 2, 2]
    assert tk.jit(lambda base: writes_argument(base, row))(w).tolist() == [3, 3, 3]


def test_the_gradient_of_a_result_ignores_later_writes_to_an_argument():
    w, x = tk.Tensor(np.ones(3), requires_grad=True), np.ones(3)

    def f(x):
        y = (w * x).sum()
        x += 1
        return y

    y = tk.jit(f)(x)
    x[:] = 7
    y.backward()
    assert w.grad.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.falls_back
def test_a_call_that_is_repeated_eagerly_keeps_its_kind_of_result():
    f = tk.jit(lambda x, w: tk.grad(lambda w: tk.sqrt(x @ w).sum())(w))
    x, w = np.ones((40, 40)), np.ones((40, 40))
    for _ in range(2):
        assert type(f(x, w)) is np.ndarray
        assert type(f(tk.Tensor(x), w)) is tk.Tensor
        x = -x


def test_threads_that_trace_at_once_leave_a_setting_as_it_was():
    settings, results = {"scale": 1.0}, []

    @tk.custom_op
    def slowly(x):
        time.sleep(0.01)
        return x

    @tk.jit
    def f(x):
        return slowly(x) * settings["scale"]

    f(np.ones(1))
    settings["scale"] = 2.0
    f(np.ones(1))
    calls = [
        threading.Thread(target=lambda n=n: results.append(f(np.ones(n)))) for n in (2, 3, 4, 4)
    ]
    for call in calls:
        call.start()
        time.sleep(0.004)
    for call in calls:
        call.join()
    assert type(settings["scale"]) is float
    assert [result[0] for result in results] == [2, 2, 2, 2]
    assert f.compilations == 5


def test_idle_variants_give_their_memory_back(monkeypatch):
    monkeypatch.setattr(function, "_MOST_IDLE_BYTES", 10 << 20)
    w = tk.Tensor(np.zeros(1 << 19))

    step = tk.jit(lambda x: setattr(w, "data", w + x.sum()), defer=False)
    step(np.ones(1))
    tracemalloc.start()
    for n in [*range(2, 12), 1]:
        step(np.ones(n))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 32 << 20
    assert w[0].item() == 67


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=pytest.mark.slow)])
def test_random_stateful_programs_agree_with_eager(monkeypatch, seeds):
    monkeypatch.setattr(threads, "chosen", 3)
    for seed in seeds:
        check(seed)


@pytest.mark.filterwarnings("ignore:jit keeps tracing")
@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 150), marks=pytest.mark.slow)])
def test_random_changes_to_python_are_followed(seeds):
    for seed in seeds:
        random_changes.check(seed)


def test_a_varying_number_is_returned_as_a_number():
    f = tk.jit(lambda x, scale: (x * scale, 2 * scale))
    doubled = [f(np.ones(1), scale)[1] for scale in (1.0, 2.0, 3.0)]
    assert (doubled, set(map(type, doubled)), f.compilations) == ([2, 4, 6], {float}, 2)


def test_a_numpy_scalar_argument_is_not_changed_in_place():
    assert tk.jit(lambda scale: operator.imul(scale, 2))(np.float32(3)) == 6


def test_a_row_at_a_varying_index_is_a_view():
    table = tk.Tensor(np.zeros((5, 2)))

    @tk.jit
    def count(index):
        row = table[index]
        row += 1

    for index in range(5):
        count(index)
    assert (table.numpy() == 1).all()


def test_a_view_stops_following_a_base_that_took_new_data():
    w = tk.Tensor(np.zeros((2, 1)))
    row = w[0]

    @tk.jit
    def step():
        w[...] += 1
        return row * 1

    assert [step().item(), step().item(), step.compilations] == [1, 2, 1]
    w.data = w + 10
    assert step().item() == 2


def test_a_view_that_takes_new_data_is_a_view_no_more():
    w = tk.Tensor(np.zeros((2, 1)))
    row = w[0]
    tk.jit(lambda: setattr(row, "data", row + 10))()
    w += 1
    assert row.item() == 10


@pytest.mark.falls_back
def test_a_gradient_that_is_passed_and_changed_is_seen_in_its_tensor():
    w = tk.Tensor([1.0], requires_grad=True)
    w.grad = [1.0]
    assert tk.jit(lambda grad: operator.imul(grad, 2) + w.grad)(w.grad).item() == 4


def test_a_write_to_a_read_only_argument_changes_nothing():
    w = tk.Tensor(1.0)
    with pytest.raises(ValueError, match="read-only"):
        tk.jit(lambda x: setattr(w, "data", operator.iadd(x, 1).sum()))(np.broadcast_to(1.0, 2))
    assert w.item() == 1


def test_a_write_to_an_ndarray_that_is_reached_twice_is_refused():
    x = np.zeros(4)
    f = tk.jit(lambda a, b: operator.iadd(a, 1) + b)
    assert f(x[::2], x[1::2]).tolist() == [1, 1]
    with pytest.raises(tk.JitError, match="another way"):
        f(x[:2], x[1:3])
    with pytest.raises(tk.JitError, match="another way"):
        tk.jit(lambda a: operator.iadd(a, 1) + x)(x)
    assert x.tolist() == [1, 0, 1, 0]


def test_a_varying_numpy_scalar_is_not_changed_where_it_is_kept():
    settings = {}
    f = tk.jit(lambda x: x * operator.imul(settings["scale"], 2) + settings["scale"])
    for settings["scale"] in np.arange(5.0):
        assert f(np.ones(())) == 3 * settings["scale"]


def test_a_setting_becomes_an_input_while_two_variants_take_turns():
    settings = {}
    f = tk.jit(lambda x: x * settings["scale"])
    for settings["scale"] in np.arange(30.0).tolist():
        for length in (1, 2):
            assert f(np.ones(length))[0] == settings["scale"]
    assert f.compilations == 4


def test_checkpoint_saves_memory_in_compiled_code():
    def block(x):
        for _ in range(8):
            x = tk.tanh(x @ x / 128)
        return x

    def gradient(call):
        def total(x):
            for _ in range(6):
                x = x + call(block, x)
            return x.sum()

        return tk.jit(tk.grad(total))

    x = np.random.default_rng(0).standard_normal((128, 128))
    plain, saving = gradient(lambda f, x: f(x)), gradient(tk.checkpoint)
    np.testing.assert_allclose(saving(x), plain(x), atol=1e-9)
    assert saving.explain(x)._plan.workspace_bytes < 0.6 * plain.explain(x)._plan.workspace_bytes


def test_augmented_assignment_replaces_a_scalar_and_changes_an_array():
    f = tk.jit(lambda p: operator.iadd(p, 1) * p)
    scalar = tk.Tensor([2.0]).sum()
    assert [float(f(p)) for p in (np.float64(2), scalar, tk.Tensor(2.0), scalar)] == [6, 6, 9, 6]
    best = loss = f(scalar)
    loss += 1
    assert best.item() == 6

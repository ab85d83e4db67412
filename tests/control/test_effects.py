"""Bodies that draw random numbers, write to Tensors, change Python state, or fail."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk

XS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)


def compiled_once(function, *args):
    return "begin " in str(tk.jit(function).explain(*args))


def test_each_step_draws_its_own_random_numbers_as_it_does_eagerly():
    def walk(xs):
        return tk.scan(lambda c, x: (c + x * tk.random.rand(4), c), xs[0], xs)[1], tk.rand(2)

    results = []
    for run in (walk, tk.jit(walk)):
        tk.manual_seed(3)
        results.append([y.numpy() for _ in range(2) for y in run(tk.Tensor(XS))])
    for got, expected in zip(*results, strict=True):
        assert_allclose(got, expected, rtol=1e-6)
    assert compiled_once(walk, XS)


def test_only_the_branch_that_is_taken_draws_and_writes():
    count = tk.zeros(())

    def noisy(x):
        count.data = count + 1
        return x + tk.rand(4, dtype=x.dtype)

    def f(x):
        return tk.cond(x[0] > 0, noisy, lambda x: -x, x) + tk.random.rand(4)

    results = []
    for run in (f, tk.jit(f)):
        tk.manual_seed(0)
        results.append([run(tk.Tensor(x)).numpy() for x in XS])
    assert_allclose(*results, rtol=1e-6)
    assert count == 6 and compiled_once(f, XS[0])


def test_running_statistics_and_dropout_inside_a_body_train_as_they_do_eagerly():
    def trained(wrap):
        tk.manual_seed(0)
        cell = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh())
        optimizer = nn.optim.SGD(cell.parameters(), lr=0.1)

        def step(xs):
            optimizer.zero_grad()
            last, _ = tk.scan(lambda h, x: (cell(h + x), None), xs[0], xs)
            (last * xs[1]).sum().backward()
            optimizer.step()

        xs, run = (
            tk.Tensor(np.sin(np.arange(100, dtype=np.float32) ** 2).reshape(5, 5, 4)),
            wrap(step),
        )
        run(xs), run(xs)
        assert compiled_once(step, xs)
        return [x.numpy() for x in cell.state_dict().values()]

    for got, expected in zip(trained(tk.jit), trained(lambda f: f), strict=True):
        assert_allclose(got, expected, rtol=1e-3, atol=1e-5)


def test_two_tensors_that_start_with_the_same_data_stay_apart():
    online, target = tk.Tensor(XS[0]), tk.Tensor(XS[1])
    target.data = online
    f = tk.jit(lambda xs: tk.scan(lambda c, x: (c + online * x - target, None), xs[0], xs)[0])
    f(XS)
    target.data = XS[2]
    assert_allclose(f(XS).numpy(), XS[0] + XS[0] * XS.sum(0) - 6 * XS[2], rtol=1e-5)


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_body_may_fill_a_tensor_from_outside(differentiated):
    def filled(xs):
        table = tk.zeros((6, 4), np.float32)

        def step(i, x):
            table[i] = x * x
            return i + 1, None

        tk.scan(step, 0, xs)
        return table.sum() if differentiated else table

    f = tk.grad(filled) if differentiated else filled
    assert_allclose(tk.as_tensor(tk.jit(f)(XS)).numpy(), 2 * XS if differentiated else XS * XS)
    assert compiled_once(f, XS) != differentiated


def counting(xs):
    count = 0

    def step(total, x):
        nonlocal count
        count += 1
        return total + x * (count > 3), None

    return tk.scan(step, xs[0], xs)[0] * count


def appending(xs):
    seen = []
    tk.scan(lambda c, x: (seen.append(c + x) or seen[-1], None), xs[0], xs)
    return tk.stack(seen)


def iterating(xs):
    scales = iter(range(10))
    return tk.scan(lambda c, x: (c + x * next(scales), c), xs[0], xs)[1]


def with_a_custom_op(xs):
    return tk.scan(lambda c, x: (softened(c + x), c), xs[0], xs)[1]


softened = tk.custom_op(lambda x: x / (1 + np.abs(x).sum()))


@pytest.mark.parametrize("function", [counting, appending, iterating, with_a_custom_op])
def test_a_body_that_cannot_be_traced_once_is_unrolled(function):
    assert_allclose(tk.jit(function)(XS), function(tk.Tensor(XS)).numpy(), rtol=1e-6)
    assert not compiled_once(function, XS)


def test_a_body_that_writes_to_its_arguments_changes_neither_init_nor_xs():
    def step(total, x):
        total += x
        x *= 0
        return total, total

    def f(init, xs):
        return tk.scan(step, init, xs)[1]

    for run in (f, tk.jit(f)):
        init, xs = tk.zeros(4, np.float32), tk.Tensor(XS)
        assert_allclose(run(init, xs).numpy(), XS.cumsum(0), atol=1e-6)
        assert not init.any() and (xs == XS).all()


@pytest.mark.falls_back
def test_an_index_out_of_range_at_a_late_step_raises_as_it_does_eagerly():
    f = tk.jit(lambda table, at: tk.scan(lambda c, i: (c + table[i], None), table[0], at)[0])
    assert_allclose(f(XS, np.array([1, 2, 3])), XS[:4].sum(0), rtol=1e-6)
    with pytest.raises(IndexError):
        f(XS, np.array([1, 2, 6]))


def test_numbers_take_the_dtype_of_the_data_and_no_steps_give_empty_outputs():
    total, ys = tk.scan(lambda c, x: (c + x.sum(), x * 2), 0.0, XS)
    assert total.dtype == ys.dtype == np.float32
    total, ys = tk.scan(lambda c, x: (c + x.sum(), x * 2), 1.0, XS[:0])
    assert total == 1 and ys.shape == (0, 4)
    assert_array_equal(tk.jit(lambda x: tk.while_loop(lambda c: c[0] > 9, np.sin, x))(XS[0]), XS[0])


def test_a_number_that_varies_under_jit_still_takes_the_dtype_of_the_data():
    f = tk.jit(lambda xs, start: tk.scan(lambda c, x: (c + x.sum(), c), start, xs)[1])
    for start in (0.5, 1.5, 2.5):
        ys = f(XS, start)
        assert ys.dtype == np.float32 and ys[0] == start


def test_a_compiled_loop_is_differentiated_from_outside():
    def f(w):
        return tk.scan(lambda h, x: (tk.tanh(h * w + x), h), XS[0], XS)[1].sum()

    w = tk.Tensor(XS[2], requires_grad=True)
    tk.jit(f)(w).backward()
    assert_allclose(w.grad.numpy(), tk.grad(f)(XS[2]), rtol=1e-5)


def test_a_profile_counts_the_work_of_every_step():
    f = tk.jit(lambda w: tk.scan(lambda h, _: (tk.tanh(h @ w), None), w, length=7)[0])
    assert sum(k.multiply_adds for k in f.profile(np.eye(32)).kernels) == 7 * 32**3


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_longer_sequence_needs_no_more_kernels(layer):
    model = layer(4, 8, bidirectional=True)

    def kernels(length):
        step = tk.jit(lambda x: model(x)[0].sum().backward())
        return len(step.explain(np.ones((length, 2, 4), np.float32)).kernels)

    assert kernels(5000) < 1.5 * kernels(50) < 150


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tk.scan(lambda c, x: (c, x), 0.0), "number of steps"),
        (lambda: tk.scan(lambda c, x: (c, x), 0.0, (XS, XS.T)), r"\(6, 4\), \(4, 6\)"),
        (lambda: tk.scan(lambda c, x: c + x, XS[0], XS), "pair"),
        (lambda: tk.scan(lambda c, x: (c + x, x), 0.0, XS), r"shape \(\) into \(4,\)"),
        (lambda: tk.scan(lambda c, x: (c, x), {"a": "text"}, XS), r"init\['a'\] is a str"),
        (lambda: tk.while_loop(lambda c: c > 0, lambda c: c, XS), "must be one value"),
        (lambda: tk.while_loop(lambda c: True, lambda c: (c[0],), (1, 2)), "carry of while_loop"),
        (lambda: tk.jit(lambda x: tk.cond(x[0] > 0, np.sum, np.sin, x))(XS[0]), "same form"),
    ],
)
def test_errors_name_the_cause(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()

import asyncio
import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk
from tinygrad_ko.core.origin import source_of


def leaf(values=(1.0, 2.0, 3.0), **options):
    return tk.Tensor(values, requires_grad=True, **options)


@pytest.mark.parametrize(
    "use",
    [
        lambda w, c: w * c,
        lambda w, c: c * w,
        lambda w, c: w @ c,
        lambda w, c: w * tk.Tensor(c),
        lambda w, c: w * c.view(np.recarray),
        lambda w, c: w * memoryview(c),
        lambda w, c: w * tk.broadcast_to(c, (1, 3)),
    ],
)
def test_overwriting_an_operand_does_not_change_the_gradient(use):
    w, c = leaf(), np.array([4.0, 5.0, 6.0])
    y = use(w, c)
    c[:] = 0
    y.sum().backward()
    assert_array_equal(w.grad, [4, 5, 6])


def test_no_array_that_the_caller_holds_is_shared():
    w, index, seed, data = leaf(), np.array([0, 0]), np.ones(2), np.ones(3)
    y = w[index]
    index[:] = 2
    y.backward(seed)
    w.data = data
    seed[:] = data[:] = 9
    assert (w.grad.tolist(), w.tolist()) == ([2, 0, 0], [1, 1, 1])
    with pytest.raises(ValueError, match="read-only"):
        w.numpy()[0] = 5
    with pytest.raises(TypeError, match="exp"):
        tk.exp(w, w)


def test_an_update_between_forward_and_backward_does_not_change_the_gradient():
    w = leaf()
    y = (w * w).sum()
    w.data -= 1
    y.backward()
    assert (w.grad.tolist(), w.tolist()) == ([2, 4, 6], [0, 1, 2])


@pytest.mark.parametrize("f", [lambda x: x, lambda x: x.T * np.ones((50, 40))])
def test_a_write_through_a_reshaped_gradient_is_not_lost(f):
    x = leaf(np.ones((40, 50)))
    f(x).sum().backward()
    x.grad.reshape(-1)[1] = 5
    assert x.grad[0, :3].tolist() == [1, 5, 1]


def test_gradients_accumulate_and_are_independent():
    a, b = leaf(), leaf()
    for _ in range(2):
        (a + b).sum().backward()
    a.grad *= 5
    a.grad[0] = 0
    assert (a.grad.tolist(), b.grad.tolist()) == ([0, 10, 10], [2, 2, 2])


@pytest.mark.parametrize("f", [tk.exp, lambda x: x[1:], lambda x: tk.checkpoint(tk.exp, x)])
@pytest.mark.parametrize("size", [3, 100])
def test_a_second_backward_names_retain_graph(f, size):
    x = leaf(np.ones(size))
    y = f(x)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    before = x.grad.numpy()
    with pytest.raises(RuntimeError, match="retain_graph"):
        (y.sum() + x.sum()).backward()
    assert_array_equal(x.grad, before)


def test_backward_frees_saved_arrays():
    hidden = leaf(np.ones(100)).exp()
    saved, loss = weakref.ref(hidden._array), hidden.sum()
    del hidden
    assert saved() is not None
    loss.backward()
    assert saved() is None


@pytest.mark.parametrize("cut", [np.asarray, np.poly, np.spacing, lambda x: np.ones(3).__iadd__(x)])
def test_numpy_never_cuts_the_graph_in_silence(cut):
    with pytest.raises(TypeError, match="cut"):
        cut(leaf())


@pytest.mark.parametrize("length", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_a_long_chain_is_differentiated_and_deleted(length):
    y = x = leaf(1.0)
    for _ in range(length):
        y = y + x
    y.backward()
    assert x.grad.item() == length + 1
    del y


def test_a_long_chain_of_views_takes_a_write():
    view = base = tk.zeros(3)
    for _ in range(5000):
        view = view[:]
    view[1] = 4
    assert base.tolist() == [0, 4, 0]


def test_nothing_is_left_to_the_cycle_collector():
    @tk.custom_op
    def double(x):
        return 2 * x

    double.vjp(lambda grad, out, x: 2 * np.asarray(grad))

    def f(x):
        y = double(x).tanh()
        y[1:] *= tk.checkpoint(tk.softmax, y[:-1])
        return y.sum()

    def work():
        x = leaf()
        y = f(x)
        y.retain_grad()
        y.backward()
        tk.vmap(tk.jacobian(f))(np.ones((2, 3)))
        tk.jvp(f, (x,), (x,))

    work()
    gc.collect()
    gc.disable()
    try:
        work()
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_no_grad_holds_in_its_own_thread_alone():
    shared, inside, done = tk.no_grad(), threading.Barrier(3), threading.Barrier(3)

    def hold(outer):
        with outer:
            before = tk.is_grad_enabled()
            with shared:
                inside.wait()
                done.wait()
            return before == tk.is_grad_enabled()

    with ThreadPoolExecutor() as pool:
        results = pool.map(hold, [tk.no_grad(), tk.enable_grad()])
        inside.wait()
        assert (leaf() * 2).requires_grad
        done.wait()
        assert all(results)


def test_no_grad_holds_in_its_own_task_or_generator_alone():
    @tk.no_grad()
    async def quiet():
        await asyncio.sleep(0)
        return tk.is_grad_enabled()

    async def loud():
        return tk.is_grad_enabled()

    async def both():
        return await asyncio.gather(quiet(), loud())

    @tk.no_grad()
    def steps():
        yield tk.is_grad_enabled()
        yield tk.is_grad_enabled()

    assert asyncio.run(both()) == [False, True]
    assert [(inner, tk.is_grad_enabled()) for inner in steps()] == [(False, True)] * 2
    assert not tk.no_grad(tk.is_grad_enabled)()


def test_threads_lose_no_gradient_of_a_shared_leaf():
    w = leaf(np.ones(20_000))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (w * 2).sum().backward(), range(400)))
    assert_array_equal(w.grad, 800)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(clone):
    x = leaf(name="x", dtype=np.float32)
    (x * x).sum().backward()
    twin, again, result = clone([x, x, x[1:].exp()])
    assert twin is again
    assert (repr(twin), repr(twin.grad)) == (repr(x), repr(x.grad))
    (twin.sum() + result.sum()).backward()
    twin.data[0] = 9
    assert (x.tolist(), x.grad.tolist(), twin.grad.tolist()) == ([1, 2, 3], [2, 4, 6], [3, 5, 7])

    model = nn.Linear(3, 1)
    other = clone(model)
    other(x).sum().backward()
    assert type(other.weight) is nn.Parameter
    assert_array_equal(other.weight.numpy(), model.weight.numpy())
    assert model.weight.grad is None


def test_hooks_see_and_replace_gradients():
    x, seen = leaf(), []
    y = x * 2
    y.retain_grad()
    y.register_hook(lambda grad: seen.append(grad.tolist()))
    handle = y.register_hook(lambda grad: grad * 10)
    x.register_hook(lambda grad: grad.__setitem__(0, 0))
    (y + y).sum().backward(retain_graph=True)
    assert (seen, y.grad.tolist(), x.grad.tolist()) == ([[2, 2, 2]], [20] * 3, [0, 40, 40])
    handle.remove()
    handle.remove()
    assert tk.gradients(y.sum(), x)[0].tolist() == [0, 2, 2]
    y.register_hook(lambda grad: grad[:1])
    with pytest.raises(ValueError, match="hook"):
        y.sum().backward()


def test_retain_grad_follows_a_write():
    y = leaf() * 2
    y.retain_grad()
    y *= 3
    y.sum().backward()
    assert y.grad.tolist() == [1, 1, 1]


def test_freezing_a_leaf_keeps_its_hooks_and_gives_it_no_gradient():
    x = leaf()
    x.register_hook(lambda grad: grad * 2)
    y = x * leaf()
    x.requires_grad = False
    y.sum().backward()
    assert x.grad is None
    x.requires_grad = True
    x.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_backward_can_be_differentiated():
    x = leaf()
    (x**3).sum().backward(create_graph=True)
    assert_allclose(tk.gradients(x.grad.sum(), x)[0], [6, 12, 18])


@pytest.mark.parametrize(
    ("quick", "general"),
    [
        (lambda x: x - 2, lambda x: tk.subtract(x, 2)),
        (lambda x: 2.0 / x, lambda x: tk.divide(2.0, x)),
        (lambda x: x.detach() ** x, lambda x: tk.power(x.detach(), x)),
        (lambda x: x.tanh(), lambda x: tk.tanh(x)),
    ],
)
def test_operators_record_what_their_ops_do(quick, general):
    x = leaf(dtype=np.float32)
    a, b = quick(x).grad_fn, general(x).grad_fn
    assert (a.op, a.inputs, repr(a.args), repr(a.value)) == (
        b.op,
        b.inputs,
        repr(b.args),
        repr(b.value),
    )
    assert source_of(a) == source_of(b)
    assert source_of(a).file == __file__


def test_errors_name_the_op_and_the_shapes():
    with pytest.raises(ValueError, match=r"add of \(3,\) and \(2,\)"):
        leaf() + tk.ones(2)


def test_the_import_is_light_and_testing_loads_on_demand():
    script = """
import sys, tinygrad_ko as tk
assert not {"tinygrad_ko.testing", "llvmlite", "graphviz", "nn"} & set(sys.modules)
assert tk.testing.assert_gradients
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_live_number_promotes_nothing():
    assert (tk.ones(2, dtype=np.float32) * tk.live({"lr": np.cos(1)}, "lr")).dtype == np.float32


def test_a_write_through_a_flattened_gradient_reaches_it():
    w = tk.Tensor(np.ones((40, 50)), requires_grad=True)
    (w.T * np.ones((50, 40))).sum().backward()
    w.grad.reshape(-1)[1] = 7
    assert w.grad[0, 1].item() == 7


def test_the_gradient_of_a_result_comes_with_a_hint():
    w = tk.Tensor(1.0, requires_grad=True) * 2
    with pytest.warns(UserWarning, match="Only a leaf"):
        assert w.grad is None

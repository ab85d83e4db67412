"""Arguments, results, effects and gradients of compiled functions."""

import gc
import weakref

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

X = np.random.default_rng(0).standard_normal((6, 4))


def test_nested_and_keyword_arguments_and_results():
    @tk.jit
    def f(batch, *, scale=1.0, mode="sum"):
        total = batch["a"] + batch["b"][0]
        return {"total": total * scale, "parts": [getattr(total, mode)(), None, "text"]}

    for scale, mode in [(1.0, "sum"), (2.0, "max")]:
        result = f({"a": X, "b": (X,)}, scale=scale, mode=mode)
        np.testing.assert_allclose(result["total"], 2 * X * scale)
        assert result["parts"] == [pytest.approx(getattr(2 * X, mode)()), None, "text"]


def test_arrays_give_arrays_and_tensors_give_tensors():
    f = tk.jit(lambda x: (x, x, x.T))
    first, second, turned = f(X)
    assert type(first) is np.ndarray
    first[...] = 0
    np.testing.assert_array_equal(second, X)
    np.testing.assert_array_equal(turned, X.T)
    assert isinstance(f(tk.Tensor(X))[0], tk.Tensor)


@pytest.mark.parametrize("make", [np.array, tk.Tensor])
def test_an_argument_changed_in_place_is_changed_for_the_caller(make):
    @tk.jit
    def double_first(x):
        x[0] *= 2

    x = make([1.0, 5.0])
    for _ in range(3):
        double_first(x[:])
    assert x.tolist() == [8, 5]


@pytest.mark.falls_back
def test_an_argument_that_is_also_state():
    state = tk.Tensor([1.0])

    @tk.jit
    def f(x):
        state.data += 1
        return x * 1

    assert f(tk.Tensor([7.0])).item() == 7
    assert f(state).item() == 3


def test_views_follow_a_write_in_place():
    base = tk.Tensor(np.zeros(4))
    bump = tk.jit(lambda: base.__iadd__(1).sum())
    bump()
    view = base[2:]
    bump()
    assert view.tolist() == [2, 2]


def test_gradients_accumulate_across_calls_and_reach_arguments():
    weight, x = tk.Tensor([2.0], requires_grad=True), tk.Tensor([3.0], requires_grad=True)
    f = tk.jit(lambda x: (weight * x).sum().backward())
    for calls in (1, 2, 3):
        f(x)
        assert (weight.grad.item(), x.grad.item()) == (3 * calls, 2 * calls)


@pytest.mark.falls_back
def test_backward_inside_reaches_a_graph_outside():
    leaf = tk.Tensor([3.0], requires_grad=True)
    f = tk.jit(lambda x: (x * x).sum().backward())
    f(leaf * 2)
    assert leaf.grad.item() == 24
    outside = leaf * 2
    tk.jit(lambda: outside.sum().backward())()
    assert leaf.grad.item() == 26


def test_backward_through_a_compiled_model():
    tk.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.5), nn.Tanh(), nn.Linear(5, 1)).double()
    found = []
    for forward in (model, tk.jit(model)):
        tk.manual_seed(1)
        model.zero_grad()
        x = tk.Tensor(X, requires_grad=True)
        (forward(x * 2) ** 2).sum().backward()
        (slope,) = tk.gradients(forward(x).sum(), [x], create_graph=True)
        (slope**2).sum().backward()
        found.append([x.grad, *(p.grad for p in model.parameters())])
    for eager, compiled in zip(*found, strict=True):
        np.testing.assert_allclose(compiled, eager, atol=1e-12)


def test_no_grad_is_followed():
    weight = tk.Tensor([2.0], requires_grad=True)
    f = tk.jit(lambda x: x * weight)
    assert f(X).requires_grad
    with tk.no_grad():
        assert not f(X).requires_grad


def test_a_result_from_before_an_update_refuses_backward():
    weight = tk.Tensor([2.0], requires_grad=True)

    @tk.jit
    def f():
        square = (weight * weight).sum()
        weight.data += 1
        return square

    with pytest.raises(tk.JitError, match="inside"):
        f().backward()


def test_ops_without_native_code_run_between_segments():
    calls = []

    @tk.custom_op
    def noted(x):
        calls.append(x)
        return x + len(calls)

    f = tk.jit(lambda x: tk.exp(tk.sort(noted(x * 2), axis=0)))
    for _ in range(3):
        np.testing.assert_allclose(f(X), np.exp(np.sort(X * 2 + len(calls), axis=0)))
    assert f.explain(X).through_numpy == ["noted"]


@pytest.mark.falls_back
def test_a_zero_gradient_wins_over_nan_in_a_product():
    x = np.ones((40, 40))
    x[3] = np.nan
    f = tk.grad(lambda w, x: tk.where(tk.isnan(x), 0, x @ w).sum())
    np.testing.assert_array_equal(tk.jit(f)(np.ones((40, 40)), x), np.full((40, 40), 39.0))


def test_a_constant_index_that_repeats_accumulates():
    assert tk.jit(tk.grad(lambda x: x[[2, 2, 2]].sum()))(np.ones(3)).tolist() == [0, 0, 3]


def test_a_bad_index_is_an_error_even_if_nothing_uses_the_result():
    f = tk.jit(lambda x, index: (x[index], x.sum())[1])
    f(X, np.array([0]))
    with pytest.raises(IndexError):
        f(X, np.array([6]))


def test_methods_can_be_compiled():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @tk.jit
        def scale(self, x):
            return x * self.factor

    for factor in (2, 3):
        np.testing.assert_allclose(Scaler(factor).scale(X), X * factor)


def test_arguments_are_not_kept():
    f, x = tk.jit(lambda x: x + 1), np.ones(5)
    f(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_errors_are_those_of_eager_mode():
    with pytest.raises(ValueError, match=r"matmul of \(6, 4\) and \(6, 4\)"):
        tk.jit(lambda x: x @ x)(X)
    with pytest.raises(TypeError, match="imaginary parts"):
        tk.jit(lambda x: x.astype(float))(X * 1j)


def test_explain_and_profile_change_nothing():
    weight = tk.Tensor(np.ones((4, 32)))

    @tk.jit
    def f(x):
        weight.data += 1
        return tk.tanh(x @ weight + 1) * 2

    ops = {op.name: op.kernels for op in f.explain(X).ops}
    assert ops["tanh"] == ops["multiply"] != ops["matmul"]
    assert "through NumPy: nothing" in str(f.explain(X))
    profile = f.profile(X)
    assert sum(kernel.multiply_adds for kernel in profile.kernels) == 6 * 4 * 32
    assert "tanh" in str(profile)
    assert weight.max().item() == 1


def test_repeated_steps_share_their_kernels():
    def rnn(h, w, steps):
        for _ in range(steps):
            h = tk.tanh(h @ w)
        return h

    counts = [str(tk.jit(rnn).explain(X, np.eye(4), n)).split("(")[1].split()[0] for n in (5, 50)]
    assert counts[0] == counts[1]


@pytest.mark.falls_back
def test_calls_that_run_eagerly_are_counted_and_explained():
    leaf = tk.Tensor([3.0], requires_grad=True)
    f = tk.jit(lambda x: (x * x).sum().backward())
    f(leaf)
    assert f.fallbacks == 0
    f(leaf * 2)
    assert f.fallbacks == 1
    assert "1 call(s) ran eagerly, since its backward pass" in str(f.explain(leaf))
    assert "graph of an argument" in f.explain(leaf * 2).reason
    assert f.explain(leaf * 2).program is None
    assert f.explain(leaf).program.equations

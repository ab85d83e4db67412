import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_ko as tk
from tinygrad_ko.ops import inplace

VIEWS = [
    lambda x: x[1:],
    lambda x: x[::-1],
    lambda x: x[0] if x.ndim > 1 and len(x) else x[None],
    lambda x: x[..., :1],
    lambda x: x.T,
    lambda x: x.reshape(-1),
    lambda x: x.copy(),
    lambda x: x * x,
]
WRITES = [
    lambda x, value: x.__imul__(value),
    lambda x, value: x.__setitem__(..., value),
    lambda x, value: x.__setitem__(slice(1), value),
    lambda x, value: x.__setitem__((-1,) * x.ndim, value) if x.size else None,
    lambda x, value: x.__setitem__([0, 0], value) if len(x) else None,
    lambda x, value: x.__setitem__(slice(None, None, -1), x),
]
STEPS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 13)), min_size=3, max_size=14)


def play(steps, start):
    """Take views and write through them, in NumPy's spelling."""
    arrays = [start * 1]
    for number, (which, action) in enumerate(steps):
        x = arrays[which % len(arrays)]
        if action < len(VIEWS):
            arrays.append(VIEWS[action](x))
        else:
            WRITES[action - len(VIEWS)](x, start[number % 4, 1] + 0.1)
    return arrays


@pytest.mark.parametrize("copied_size", [inplace.COPIED_SIZE, 0])
@given(steps=STEPS)
@settings(max_examples=150)
def test_any_series_of_views_and_writes_acts_as_in_numpy(copied_size, steps):
    def total(x):
        return sum(np.sin(array).sum() for array in play(steps, x))

    start = np.linspace(0.1, 0.9, 24).reshape(4, 6)
    direction = np.cos(start * 50)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inplace, "COPIED_SIZE", copied_size)
        for got, expected in zip(play(steps, tk.Tensor(start)), play(steps, start), strict=True):
            assert_array_equal(got, expected)
        slope = (total(start + 1e-6 * direction) - total(start - 1e-6 * direction)) / 2e-6
        assert_allclose(np.vdot(tk.grad(total)(start), direction), slope, atol=1e-6)
        assert_allclose(tk.jvp(total, (start,), (direction,))[1], slope, atol=1e-6)


def test_writes_through_data_reach_a_leaf_unrecorded():
    w = tk.Tensor(np.zeros((2, 2)), requires_grad=True)
    w.data[0][1] = 5
    row = w.data[1]
    row += 2
    w.data -= 1
    assert (w.tolist(), w.is_leaf, w.requires_grad) == ([[-1, 4], [1, 1]], True, True)


def test_a_write_that_cannot_be_made_is_refused():
    w = tk.Tensor(np.zeros(1000), requires_grad=True)
    with tk.no_grad():
        w[0] = 1
    with pytest.raises(RuntimeError, match="leaf"):
        w[:2][0] = 7
    with pytest.raises(ValueError, match="read-only"):
        tk.broadcast_to(tk.ones(2), (3, 2))[0] = 7
    stale = w.data[:2]
    w.data = w.data + 1
    with pytest.raises(RuntimeError, match="new data"):
        stale[0] = 7
    assert w[0].item() == 2


def test_a_write_to_a_view_taken_under_no_grad_never_cuts_the_graph():
    x = tk.Tensor([1.0, 2.0], requires_grad=True)
    y = x * 1
    with tk.no_grad():
        view = y[:1]
    with pytest.raises(RuntimeError, match="taken under no_grad"):
        view *= 3
    assert y.tolist() == [1, 2]


@pytest.mark.parametrize(
    "keep",
    [tk.Tensor.numpy, tk.Tensor.detach, tk.Tensor.copy, lambda x: x[:900].numpy(), tk.Tensor],
)
def test_filling_never_changes_what_was_kept(keep):
    x = tk.zeros(1000)
    x[0] = 1
    kept = keep(x)
    x[1] = 2
    assert (kept[:2].tolist(), x[:2].tolist()) == ([1, 0], [1, 2])


def test_filling_item_by_item_takes_linear_memory():
    rate, steps, width = tk.Tensor(0.99, requires_grad=True), 300, 200
    tracemalloc.start()
    states = tk.ones(steps, width)
    for t in range(1, steps):
        previous = states[t - 1]
        states[t] = previous * rate
        states[t][0] += 0
    states[:, 1].sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(rate.grad.item(), sum(t * 0.99 ** (t - 1) for t in range(steps)))
    assert peak < 20 * steps * width * 8


def test_updates_through_data_keep_views_tied():
    base = tk.Tensor([1.0, 2.0, 3.0])
    view, data = base[1:], base.data
    for _ in range(2):
        view.data -= 1
        base.data *= 2
    data += 1
    assert base.tolist() == data.tolist() == [5, 3, 7]
    assert view.tolist() == [3, 7]


def mark_rows(x):
    x = x * 1
    row = x[np.argmax(x[:, 0])]
    row *= x[0, 1]
    x[:, np.argmin(x[0])][1:] = x[0, 0]
    x += 1
    return x * row


@pytest.mark.parametrize("transform", [lambda f: f, tk.jit], ids=["eager", "jit"])
def test_a_computed_integer_index_gives_a_view(transform):
    batch = np.random.default_rng(0).normal(size=(4, 3, 3))
    function = transform(mark_rows)
    for x in batch:
        assert_allclose(function(tk.Tensor(x)).numpy(), mark_rows(x))
    assert_allclose(transform(tk.vmap(mark_rows))(batch), [mark_rows(x) for x in batch])
    assert tk.gradcheck(mark_rows, batch[0]).status == "pass"


def test_an_integer_argument_of_a_compiled_function_gives_a_view():
    @tk.jit
    def marked(x, row):
        x = x * 1
        x[row][0] = 5
        return x

    for row in (0, 1, 2, np.int64(1), tk.arange(3).argmax()):
        assert marked(tk.zeros(3, 1), row)[row].item() == 5


def test_a_view_keeps_its_position_when_the_index_moves_on():
    x, position = tk.zeros(2, 2), tk.arange(2)[0].astype(np.int32)
    row = x[position]
    position.add_(1)
    row += 1
    assert x.tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[0, ::2].ravel(),
        lambda x: np.take(x, [0, 1], 1),
        lambda x: np.take(x, np.argmax(x[:, 0]), 0),
        lambda x: np.delete(x, 1, 1),
        lambda x: np.repeat(x, [1, 2, 1, 1], 1),
    ],
)
def test_copies_are_written_to_as_in_numpy(make):
    def write(x):
        result = make(x)
        result.reshape(-1)[0] = 99
        return x.tolist(), result.tolist()

    assert write(tk.arange(12.0).reshape(3, 4)) == write(np.arange(12.0).reshape(3, 4))


def travel(speed):
    start, places = speed, []
    place = speed * 1
    for _ in range(3):
        places.append(place)
        place += speed
        speed *= 2
    return sum(places) + start


def test_augmented_assignment_to_a_scalar_leaves_its_other_names_alone():
    assert tk.value_and_grad(travel)(1.0) == (travel(1.0), travel(1.0))
    assert tk.hessian(lambda x: travel(x) ** 2)(1.0) == 2 * travel(1.0) ** 2
    assert_array_equal(tk.vmap(travel)(np.array([1.0, 2.0])), [travel(1.0), travel(2.0)])
    assert tk.jit(lambda x: travel(x.sum()))(tk.ones(2)).item() == travel(2.0)
    seen = []
    for run in (tk.gradcheck, tk.draw):
        run(lambda x: seen.append(travel(x).detach().item()) or travel(x), 1.0)
        assert seen[0] == travel(1.0)
        seen.clear()


def test_arrays_without_axes_still_change_in_place():
    made, leaf, result = tk.ones(()), (tk.ones(()) * 1).requires_grad_(), tk.ones(()) * 1
    leaf.grad = tk.ones(()) * 1
    with tk.no_grad():
        for each in (made, leaf, leaf.grad):
            each *= 2
    result.mul_(2)
    assert made.item() == leaf.item() == leaf.grad.item() == result.item() == 2


def test_a_gradient_that_two_written_tensors_share_is_not_changed_by_either():
    def f(x):
        first, second = x * 2, x * 3
        first[0], second[1] = 0, 0
        total = first + second
        total[2] = 0
        return (total * np.arange(40.0)).sum()

    assert_array_equal(tk.grad(f)(np.ones(40)), [0, 2, 0, *range(15, 200, 5)])

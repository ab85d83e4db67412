"""State that compiled code updates in place, and gradients that it leaves as sparse rows."""

import _thread
import threading
import tracemalloc

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F
from tests.compiler import random_updates
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.runtime.pacing import Pacer
from tinygrad_ko.compiler.schedule import updates


@pytest.fixture(autouse=True)
def small_state_counts(monkeypatch):
    monkeypatch.setattr(threads, "chosen", 3)
    monkeypatch.setattr(updates, "_WORTH_A_SEGMENT_BYTES", 0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def address(tensor):
    return tensor.numpy().ctypes.data


def stays_in_place(tensors, call):
    before = list(map(address, tensors))
    call()
    return list(map(address, tensors)) == before


def training(make_optimizer, clips=False):
    tk.manual_seed(0)
    model = nn.Sequential(nn.Linear(101, 99), nn.Tanh(), nn.Linear(99, 103))
    optimizer = make_optimizer(model.parameters())

    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss

    return [model[0].weight, model[2].weight], optimizer, step


@pytest.mark.parametrize(
    ("make_optimizer", "clips"),
    [
        (lambda p: nn.optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True), False),
        (lambda p: nn.optim.AdamW(p, eps=1e-3, amsgrad=True), True),
    ],
)
def test_all_variants_train_the_same_memory(make_optimizer, clips):
    (expected, _, eager), (weights, optimizer, step) = (
        training(make_optimizer, clips) for _ in "ab"
    )
    step = tk.jit(step, defer=False)
    batches = [(normal(n, 101), np.arange(n)) for n in (20, 7)]
    for batch in batches * 2:
        np.testing.assert_allclose(step(*batch).item(), eager(*batch).item(), rtol=1e-5)
    for ours, theirs in zip(weights, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), atol=1e-6)
    state = [*weights, *[x for x in optimizer.state[weights[0]].values() if x.ndim]]
    for batch in batches:
        assert stays_in_place(state, lambda batch=batch: step(*batch))


def test_variants_share_their_workspace_and_gradients():
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)])
    optimizer = nn.optim.SGD(model.parameters(), 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()

    step, batches = tk.jit(step, defer=False), [normal(n, 512) for n in (256, 200, 100)]
    step(batches[0])
    tracemalloc.start()
    for x in batches * 2:
        step(x)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 0.5 * 4 * 512 * 512 * 4


KEEPERS = [
    lambda w: w.numpy(),
    lambda w: w.numpy()[3:].T,
    lambda w: w.detach(),
    lambda w: w.copy(),
    lambda w: memoryview(w.numpy()),
    lambda w: np.from_dlpack(w._array),
]


@pytest.mark.parametrize("partly", [False, True])
def test_what_a_caller_kept_never_changes(partly):
    w = tk.Tensor(normal(100, 100))

    @tk.jit
    def step():
        if partly:
            w[4] += 1
        else:
            w.data = w + 1

    step()
    for keep in KEEPERS:
        kept, expected = keep(w), w.numpy().copy()
        before = np.array(kept)
        step()
        expected[4 if partly else ...] += 1
        np.testing.assert_array_equal(np.array(kept), before)
        np.testing.assert_array_equal(w.numpy(), expected)
        del kept
        assert stays_in_place([w], step)


def test_a_graph_keeps_the_weights_that_it_saw():
    w, x = tk.Tensor(normal(100, 100)), tk.ones(100, requires_grad=True)
    step = tk.jit(lambda: setattr(w, "data", w * 2))
    step()
    expected, y = w.numpy().sum(0), (w @ x).sum()
    step()
    y.backward()
    np.testing.assert_allclose(x.grad.numpy(), expected, atol=1e-4)


def swap(a, b):
    a.data, b.data = b + 1, a + 2


def shift(a, b):
    a[1:] = a[:-1]
    b.data = tk.roll(b, 1) + a


def mirror(a, b):
    a.data, b.data = a.T + 1, b[::-1] * b


def old_after_new(a, b):
    old = a.copy()
    a += 1
    b.data = b + (a @ old) / 1000
    return (a - old).sum()


def by_own_sums(a, b):
    a.data, b.data = a - a.mean(0), tk.cumsum(b, 1) / 100 + b[0]


def rows_in_turn(a, b):
    seen = []
    for i in (3, 4, 3, 9):
        a[i] = a[i - 1] + b[i]
        seen.append(a[2:5].sum())
    b[:50][np.array([1, 1, 7])] = a[:3]
    return tk.stack(seen)


@pytest.mark.parametrize(
    "function", [swap, shift, mirror, old_after_new, by_own_sums, rows_in_turn]
)
@pytest.mark.parametrize("as_arguments", [False, True])
def test_old_values_are_read_before_they_are_lost(function, as_arguments):
    ours, theirs = ([tk.Tensor(normal(100, 100, seed=i)) for i in range(2)] for _ in "ab")
    compiled = tk.jit(function if as_arguments else lambda: function(*ours))
    for _ in range(3):
        found, expected = compiled(*ours * as_arguments), function(*theirs)
        for x, y in zip([*ours, found], [*theirs, expected], strict=True):
            if y is not None:
                np.testing.assert_allclose(np.asarray(x), np.asarray(y), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)])
def test_random_updates_agree_with_eager(seeds):
    assert sum(map(random_updates.check, seeds)) > len(seeds) / 3


def test_a_view_at_a_computed_position_does_not_outlive_its_trial():
    counts = tk.zeros((3, 2))

    @tk.jit
    def count(positions):
        counts[positions[0]] += 1
        counts[2] += 5

    count(np.array([1]))
    count(np.array([0]))
    assert counts.tolist() == [[1, 1], [1, 1], [10, 10]]


def test_a_failed_check_leaves_no_half_update():
    weights, _, step = training(nn.optim.Adam)
    step, x = tk.jit(step), normal(5, 101)
    step(x, np.arange(5))
    before = [w.numpy().copy() for w in weights]
    with pytest.raises(IndexError):
        step(x, np.arange(5) + 100)
    np.testing.assert_equal([w.numpy().copy() for w in weights], before)
    assert stays_in_place(weights, lambda: step(x, np.arange(5)))


def decoder(stacked):
    """Two layers, each of which writes its row of a cache and attends to the rows so far."""
    caches = tk.zeros((2, 3, 200, 16)) if stacked else [tk.zeros((3, 200, 16)) for _ in range(2)]

    def step(x, position, limit):
        for layer in range(2):
            caches[layer][:, position] = x
            visible = tk.arange(200) <= position
            x = tk.attention(x[:, None], caches[layer], caches[layer], visible)[:, 0] + 1
        return tk.require(x, x < limit, "too large")

    return [caches] if stacked else caches, step


@pytest.mark.parametrize("stacked", [False, True])
def test_a_cache_costs_by_its_rows_and_is_restored_on_failure(stacked):
    (expected, eager), (caches, step) = decoder(stacked), decoder(stacked)
    step, x = tk.jit(step), normal(9, 3, 16).astype(float)
    for position in range(8):
        found = step(x[position], position, np.array(99))
        np.testing.assert_allclose(found, eager(x[position], position, 99), atol=1e-12)
    before = [cache.numpy().copy() for cache in caches]
    np.testing.assert_allclose(before, [cache.numpy() for cache in expected], atol=1e-12)
    for position, limit, error in ((5, -99, ValueError), (200, 99, IndexError)):
        with pytest.raises(error):
            step(x[8], position, np.array(limit))
        np.testing.assert_equal([cache.numpy().copy() for cache in caches], before)
    assert stays_in_place(caches, lambda: step(x[8], 8, np.array(99)))
    assert max(loop_sizes(step, x[8], 9, np.array(99))) <= 200
    assert "attention" in str(step.profile(x[8], 9, np.array(99)))


def loop_sizes(compiled, *args):
    launches = compiled.explain(*args)._plan.code
    return [np.prod(x.kernel.shape) for x in launches if hasattr(x.kernel, "shape")]


def counting():
    large, rows, count = tk.zeros((300, 300)), tk.zeros((300, 300)), tk.zeros(())

    @tk.jit
    def step():
        large.data, count.data = large + 1, count + 1
        rows[7] += 1

    step()
    return (
        step,
        lambda: {*np.unique(large.numpy()), *np.unique(rows.numpy()[7]), count.item()},
        large,
    )


def test_ctrl_c_leaves_no_half_update(monkeypatch, ctrl_c_raises):
    (step, counts, _), interrupts = counting(), 0
    for delay in np.linspace(0, 0.004, 40):
        timer = threading.Timer(delay, _thread.interrupt_main)
        try:
            timer.start()
            for _ in range(10**4):
                step()
            timer.join()
        except KeyboardInterrupt:
            interrupts += 1
        assert len(counts()) == 1
    assert interrupts > 30  # Python drops one that lands in a callback of the garbage collector

    def interrupt(pacer, seconds, count=Pacer.count):
        if counts() != {before}:  # just after the writes in place
            raise KeyboardInterrupt

    (before,) = counts()
    monkeypatch.setattr(Pacer, "count", interrupt)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert counts() == {before + 1}


def test_another_thread_sees_only_whole_states():
    step, _, large = counting()
    stepping = threading.Thread(target=lambda: [step() for _ in range(1500)])
    stepping.start()
    while stepping.is_alive():
        snapshot = large.numpy()
        assert snapshot[0, 0] == snapshot.max() == snapshot.min() == snapshot[-1, -1]
        del snapshot
    assert large.numpy()[0, 0] == 1501


def embeddings(make_optimizer, tied=False):
    tk.manual_seed(0)
    table = nn.Embedding(3001, 13, padding_idx=2)
    optimizer = make_optimizer(table.parameters())

    def step(words, clears=True):
        if clears:
            optimizer.zero_grad()
        scores = (table(words[:, :1]) * table(words[:, 1:])).sum(-1)
        loss = (scores**2).mean() + (table.weight[:9].sum() if tied else 0)
        loss.backward()
        optimizer.step()

    return table.weight, optimizer, step


def by_hand(parameters):
    class Descent(nn.optim.SGD):
        def update(self, param, grad, lr, group):
            param -= lr * grad / 2

    return Descent(parameters, 0.1)


WORDS = np.random.default_rng(0).zipf(1.3, (4, 20, 4)) % 3001


@pytest.mark.parametrize(
    ("make_optimizer", "tied", "is_sparse"),
    [
        (lambda p: nn.optim.SGD(p, 0.1), False, True),
        (lambda p: nn.optim.SGD(p, 0.1, maximize=True), False, True),
        (by_hand, False, True),
        (lambda p: nn.optim.SGD(p, 0.1), True, False),
        (lambda p: nn.optim.SGD(p, 0.1, 0.9, weight_decay=0.1), False, False),
        (lambda p: nn.optim.Adam(p, eps=1e-3), False, False),
    ],
)
def test_sparse_rows_give_the_dense_result(make_optimizer, tied, is_sparse):
    (expected, _, eager), (weight, _, step) = (embeddings(make_optimizer, tied) for _ in "ab")
    step = tk.jit(step)
    for words in WORDS:
        step(words), eager(words)
    np.testing.assert_allclose(weight.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(weight.grad.numpy(), expected.grad.numpy(), rtol=1e-4, atol=1e-5)
    assert (max(loop_sizes(step, WORDS[0])) <= WORDS[0].size * 13) == is_sparse


def test_sparse_gradients_accumulate_and_outlive_their_inputs():
    runs = [embeddings(lambda p: nn.optim.SGD(p, 0.01)) for _ in "ab"]
    grads = []
    for (weight, _, eager), step in zip(runs, (runs[0][2], tk.jit(runs[1][2])), strict=True):
        words = WORDS[0].copy()
        step(words)
        words[:] = 0
        step(WORDS[1], clears=False)
        grads.append(weight.grad.numpy())
        step(WORDS[2])
        eager(WORDS[3], clears=False)
        grads.append(weight.grad.numpy())
    np.testing.assert_allclose(grads[:2], grads[2:], rtol=1e-4, atol=1e-5)


@pytest.mark.falls_back
def test_a_rate_of_nan_spoils_every_row():
    weight, optimizer, step = embeddings(lambda p: nn.optim.SGD(p, 0.1))
    step = tk.jit(step)
    step(WORDS[0])
    optimizer.param_groups[0]["lr"] = np.nan
    step(WORDS[0])
    assert np.isnan(weight.numpy()).all()


def test_rows_added_in_parallel_have_the_bits_of_one_thread():
    rng = np.random.default_rng(0)
    indices, values = rng.zipf(1.2, (300, 7)) % 20_000, normal(300, 7, 37)

    def function(table, indices, values):
        return table - 0.1 * tk.scatter_add(values, indices, shape=table.shape)

    arrays = normal(20_000, 37), indices - 10_000, values
    parallel = tk.jit(function)
    np.testing.assert_array_equal(parallel(*arrays), tk.jit(function, threads=1)(*arrays))
    np.testing.assert_allclose(parallel(*arrays), function(*arrays), atol=2e-5)
    stages = parallel.explain(*arrays)._plan.stages
    assert any(x.threads > 1 and x.launches[-1].statements[-1].kind == "scatter" for x in stages)

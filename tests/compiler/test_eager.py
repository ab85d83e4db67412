"""Large eager ops run as machine code, and agree with the NumPy path."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk
from nn import functional as F
from tinygrad_ko.compiler import eager
from tinygrad_ko.compiler.runtime import padded_routes, routes, single_ops


def running(channels):
    return tk.zeros(channels) + 0.1, tk.ones(channels) * 2


def recurrent(kind):
    layer = kind(3, 4, bidirectional=True).double().requires_grad_(False)
    return lambda x, weight: layer(x @ weight)[0]


def dropped(x, dropout=F.dropout):
    tk.manual_seed(0)
    return dropout(x, 0.3)


def attended(q, k):
    tk.manual_seed(0)
    mask = np.tri(q.shape[-2], k.shape[-2], 2, bool)
    return tk.attention(q, k, k * 2, mask, dropout=0.2) + tk.attention(q, q, q, causal=True)


#: A function, and the shapes of its arguments for a batch of `n`, a length `t` and a width `w`.
CASES = {
    "linear": (F.linear, lambda n, t, w: [(n, t, w), (w + 1, w), (w + 1,)]),
    "matmul": (tk.matmul, lambda n, t, w: [(n * t, w), (w, 5)]),
    "batched matmul": (lambda a, b: a @ b.mT, lambda n, t, w: [(n, 16, w), (1, 7, w)]),
    "stacks of odd lengths": (
        lambda q, k: tk.einsum("bhij,jbhd->bihd", q @ k.mT, k.transpose(2, 0, 1, 3)) / 50,
        lambda n, t, w: [(n, 2, 65 + t, w), (n, 2, 67 + 2 * t, w)],
    ),
    "activations": (
        lambda x: F.gelu(x) + F.silu(x) + F.elu(x) * F.softplus(x) + F.leaky_relu(x),
        lambda n, t, w: [(n, t, w)],
    ),
    "simple activations": (
        lambda x: tk.tanh(x) * tk.sigmoid(x.T).T + tk.relu(x[::-1]) + tk.erf(x[:1]),
        lambda n, t, w: [(n, t, w)],
    ),
    "formulas": (
        lambda x: sum(
            f(x * 3) for f in (F.hardswish, F.mish, F.selu, F.celu, F.softshrink, F.logsigmoid)
        ),
        lambda n, t, w: [(n, t, w)],
    ),
    "broadcast operands": (
        lambda x, w: F.prelu(x.mT, w) + F.prelu(x.mT, w[:1]) + dropped(x.mT, F.dropout1d),
        lambda n, t, w: [(n, t, w), (w,)],
    ),
    "elementwise losses": (
        lambda x, y: (
            F.mse_loss(x, y)
            + F.l1_loss(x, y, reduction="none")
            + F.huber_loss(x.T, y.T, "sum")
            + F.binary_cross_entropy(tk.tanh(x) * 0.4 + 0.5, tk.sigmoid(y))
            + F.binary_cross_entropy_with_logits(x, tk.sigmoid(y))
        ),
        lambda n, t, w: [(n, t, w)] * 2,
    ),
    "weighted cross_entropy": (
        lambda x, y, w: (
            F.cross_entropy(x, np.arange(len(x)) % 3, w * w, ignore_index=1, label_smoothing=0.1)
            + F.cross_entropy(x, tk.softmax(y), w * w, reduction="none")
        ),
        lambda n, t, w: [(n * t + 17, w), (n * t + 17, w), (w,)],
    ),
    "cosine": (
        lambda a, b: F.cosine_similarity(a, F.silu(b), -1),
        lambda n, t, w: [(n, t, 16), (t, 16)],
    ),
    "embedding": (
        lambda w: F.embedding(np.arange(11 * 35).reshape(11, 35) % len(w), w),
        lambda n, t, w: [(t, w)],
    ),
    "resampling": (
        lambda x: (
            F.adaptive_avg_pool2d(F.interpolate(x, None, 2.5, "bilinear"), 3)
            + F.adaptive_max_pool2d(F.pad(x, (1, 2, 1, 0), "reflect"), 3)
            + F.interpolate(F.pad(x, (1, 0) * 4, "circular"), 3)[1:, 1:]
        ),
        lambda n, t, w: [(n, 5, t, w)],
    ),
    "softmax": (lambda x: tk.softmax(x) + tk.log_softmax(x, 1), lambda n, t, w: [(n, t, w)]),
    "cross_entropy": (
        lambda x: F.cross_entropy(x, np.arange(len(x)) % 2),
        lambda n, t, w: [(n * t, w)],
    ),
    "dropout": (dropped, lambda n, t, w: [(n, t, w)]),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, w.shape, w, b) + F.rms_norm(x, w.shape, w),
        lambda n, t, w: [(n, t, w), (w,), (w,)],
    ),
    "batch_norm": (
        lambda x, w, b: sum(
            F.batch_norm(x, *running(len(w)), w, b, mode) for mode in (True, False)
        ),
        lambda n, t, w: [(n, w, t, 3), (w,), (w,)],
    ),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), lambda n, t, w: [(n, 4, t, w), (4,)]),
    "conv": (
        lambda x, w, b: F.max_pool2d(F.conv2d(x, w, b, (1, 2), 1), 2, 1),
        lambda n, t, w: [(n, w, t, 6), (5, w, 3, 3), (5,)],
    ),
    "sequence": (
        lambda x, w: (
            F.group_norm(F.max_pool1d(F.conv1d(x, w, None, 2, 3), 3, 2, 1), 2)
            + F.batch_norm(F.avg_pool1d(x, 2, 1), None, None, training=True).std()
        ),
        lambda n, t, w: [(n, w, t + 2), (4, w, 3)],
    ),
    "conv_transpose": (
        lambda x, w: F.avg_pool1d(F.conv_transpose1d(x, w, stride=2), 3),
        lambda n, t, w: [(n, w, t), (w, 3, 4)],
    ),
    "attention": (
        attended,
        lambda n, t, w: [(n, 2, t, w), (n, 1, t + 3, w)],
    ),
    "lstm": (recurrent(nn.LSTM), lambda n, t, w: [(t, n, w), (w, 3)]),
    "gru": (recurrent(nn.GRU), lambda n, t, w: [(t, n, w), (w, 3)]),
}


class Launches:
    """Counts native calls. Every op counts as large, and rows are split as finely as can be."""

    def __enter__(self):
        self.count, self._patch, run = 0, pytest.MonkeyPatch(), single_ops.Kernel.run

        def counted(kernel, *args):
            assert kernel.is_native and (results := run(kernel, *args))
            self.count += 1
            return results

        def routed(accelerator, *args, find=eager._Accelerator._route):
            route = find(accelerator, *args)
            assert route is not None
            return route

        self._patch.setattr(single_ops.Kernel, "run", counted)
        self._patch.setattr(eager._Accelerator, "_route", routed)
        self._patch.setattr(eager, "_routes", {})
        self._patch.setattr(eager, "LARGE", 1)
        self._patch.setattr(routes, "_CALL_ELEMENTS", 2)
        self._patch.setattr(routes, "_CALL_ROWS", 3)
        self._patch.setattr(routes, "_CALL_MULTIPLY_ADDS", 0)
        return self

    def __exit__(self, *exception):
        self._patch.undo()


def arguments(name, sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape) for shape in CASES[name][1](*sizes)]


def loss_of(name):
    return lambda *args: tk.sin(CASES[name][0](*args)).sum()


def first_order(name, args):
    return tk.value_and_grad(loss_of(name), tuple(range(len(args))))(*args)


def second_order(name, args):
    return tk.grad(lambda *xs: (tk.grad(loss_of(name))(*xs) ** 2).sum(), len(args) - 1)(*args)


def per_example(name, args):
    batch = np.stack([args[0], -args[0]])
    return tk.vmap(lambda x: tk.grad(loss_of(name))(x, *args[1:]))(batch)


def check(transform, name, args):
    with Launches() as launches:
        with tk.numpy_only():
            expected = transform(name, args)
        assert not launches.count
        got = transform(name, args)
    assert launches.count
    for a, b in zip(tk.trees.flatten(got)[0], tk.trees.flatten(expected)[0], strict=True):
        assert_allclose(a, b, rtol=1e-8, atol=1e-10 * max(np.abs(b).max(), 1))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("transform", [first_order, second_order, per_example])
def test_compiled_ops_agree_with_numpy(name, transform):
    check(transform, name, arguments(name, (17 if transform is first_order else 3, 7, 5)))


@pytest.mark.parametrize("name", CASES)
def test_a_result_is_contiguous_where_numpy_makes_it_so(name):
    function, args = CASES[name][0], list(map(tk.Tensor, arguments(name, (3, 7, 5))))
    with Launches():
        assert function(*args).is_contiguous() >= tk.numpy_only()(function)(*args).is_contiguous()


@pytest.mark.parametrize(
    "function",
    [
        lambda: F.embedding(np.zeros((7, 133), int), tk.ones(300, 320)),
        lambda: tk.ones(3, 97, 99) @ tk.ones(3, 99, 101),
        lambda: tk.attention(*tk.ones(3, 2, 99, 16)),
    ],
)
def test_a_write_to_a_reshape_reaches_a_result_that_was_padded(function):
    with Launches() as launches:
        result = function()
    result.reshape(-1)[-1] = -7
    assert launches.count and result[-1, -1, -1] == -7


@pytest.mark.parametrize("kind", [tk.tensor, np.array])
def test_an_array_among_the_settings_is_read_at_each_call(kind):
    x, p, width = tk.ones(11, 7, 23, 64), tk.tensor(2.0), kind([1]).reshape(())
    for norm, height in [(8, 25), (64, 27)]:
        assert (F.normalize(x, p, -1) == 1 / norm).all()
        assert F.pad(x, [width] * 4, "reflect").shape[2] == height
        p[...], width[...] = 1, 2


def test_a_recurrent_layer_compiles_where_nothing_is_padded():
    check(first_order, "lstm", arguments("lstm", (2, 2, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=6)
@given(st.tuples(st.integers(2, 21), st.integers(2, 40), st.integers(3, 16)), st.booleans())
def test_on_any_shape_and_layout(name, sizes, in_fortran_order):
    args = arguments(name, sizes)
    check(first_order, name, list(map(np.asfortranarray, args)) if in_fortran_order else args)


@given(st.integers(1, 10**6), st.sampled_from([0, 3, 48, 2**14]))
@settings(max_examples=300)
def test_pieces_are_few_powers_of_two_that_cover_the_rows(rows, call_cost):
    pieces = routes._pieces(rows, call_cost)
    assert sum(pieces[:-1]) < rows <= sum(pieces) < 2 * rows and len(pieces) <= 4
    assert all(n & (n - 1) == 0 for n in pieces)


def test_many_lengths_share_a_few_kernels():
    layer = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256))
    before = routes._kernel.cache_info().misses
    for length in range(40, 160):
        layer(np.ones((16, length, 64), np.float32)).sum().backward()
    assert 6 <= routes._kernel.cache_info().misses - before <= 45


@pytest.mark.parametrize(
    ("make", "shape_of", "sizes"),
    [
        (lambda: nn.Conv1d(16, 32, 3, 2), lambda n: (16, 16, n), range(97, 128)),
        (lambda: nn.BatchNorm1d(16), lambda n: (16, 16, n), range(97, 113)),
        (lambda: nn.MaxPool1d(3, 1, 1), lambda n: (16, 16, n), range(97, 113)),
        (lambda: nn.GRU(2, 8), lambda n: (n, 3, 2), range(97, 113)),
        (lambda: nn.Conv2d(4, 8, 3), lambda n: (n, 4, 16, 16), range(65, 72)),
    ],
)
def test_a_new_length_or_batch_size_takes_no_new_kernel(make, shape_of, sizes, monkeypatch):
    def step(size):
        x = tk.randn(*shape_of(size), requires_grad=True)
        tk.trees.flatten(layer(x))[0][0].sum().backward()

    layer, before = make(), padded_routes._compiled.cache_info().misses
    step(sizes[0]), step(sizes[1])
    assert padded_routes._compiled.cache_info().misses > before
    monkeypatch.delattr(single_ops.Kernel, "__init__")
    for size in sizes[2:]:
        step(size)


def test_a_recurrent_layer_keeps_its_steps_only_until_they_are_used():
    layer, x = nn.LSTM(8, 16), tk.randn(40, 6, 8)
    loss = layer(x)[0].sum()
    assert len(eager._kept) == 1
    first, again = (tk.gradients(loss, [*layer.parameters()]) for _ in range(2))
    assert not eager._kept
    for a, b in zip(first, again, strict=True):
        assert_allclose(a.numpy(), b.numpy(), 1e-4, 1e-5)
    assert_array_equal(layer(x)[0].numpy(), tk.no_grad(layer)(x)[0].numpy())
    assert not eager._kept


def test_inference_reuses_a_prepared_weight_until_it_changes():
    layer, x = nn.Conv2d(64, 64, 3), tk.randn(1, 64, 12, 12)
    optimizer, key = nn.optim.SGD(layer.parameters(), 0.1), id(layer.weight)
    for _ in range(3):
        expected = layer(x)
        with tk.no_grad():
            assert_array_equal(layer(x).numpy(), expected.numpy())
            prepared = single_ops._prepared[key]
            assert_array_equal(layer(x).numpy(), expected.numpy())
            assert single_ops._prepared[key] is prepared
        expected.mean().backward()
        optimizer.step()
    del layer, optimizer, expected
    gc.collect()
    assert key not in single_ops._prepared


def test_an_unused_infinity_and_a_wrong_shape_act_as_in_numpy():
    x, w = np.ones((200, 96), np.float32), tk.Tensor(np.ones((96, 96), np.float32), True)
    x[0] = np.inf
    (x @ w)[1:].sum().backward()
    assert (w.grad == 199).all()
    with pytest.raises(ValueError, match=r"matmul of \(200, 95\) and \(96, 96\)"):
        x[:, 1:] @ w


def test_a_plain_function_is_one_node_only_where_it_is_compiled():
    @tk.compiled_when_large(32, row_axes=0)
    def root(x, y, power):
        return tk.require(x, x >= 0, "{} is negative") ** power * y

    for size, name in [(8, "multiply"), (40_001, "root")]:
        x, y = tk.full((size,), 4.0, requires_grad=True), tk.Tensor(3.0, requires_grad=True)
        out = root(x, y, power=0.5)
        out.sum().backward()
        assert out.grad_fn.op.name == name and (out == 6).all()
        assert (x.grad == 0.75).all() and y.grad == 2 * size
        with pytest.raises(ValueError, match="-4.0 is negative"):
            root(-x, y, power=0.5)


@pytest.mark.parametrize(
    "layer",
    [
        *[nn.Hardswish(), nn.Hardsigmoid(), nn.CELU(), nn.PReLU(16), nn.Dropout2d()],
        *[nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.AdaptiveMaxPool2d(3)],
        lambda x: F.normalize(x, dim=-1),
        lambda x: F.l1_loss(x, -x),
        lambda x: F.cross_entropy(x.reshape(-1, 32), np.zeros(2**13, int), label_smoothing=0.1),
        lambda x: F.embedding(np.zeros(2**13, int), x.reshape(-1, 32)),
    ],
)
def test_a_large_layer_is_compiled_forward_and_backward(layer, monkeypatch):
    x, uses, find = tk.randn(16, 16, 32, 32, requires_grad=True), [], eager._Accelerator._run

    def noted(accelerator, needed, *args):
        assert (results := find(accelerator, needed, *args))
        uses.append("forward" if needed is None else "backward")
        return results

    monkeypatch.setattr(eager._Accelerator, "_run", noted)
    layer(x).sum().backward()
    assert uses == ["forward", "backward"]


def test_pictures_of_ever_new_sizes_are_resized_without_compiling():
    with Launches() as launches:
        F.pad(F.interpolate(tk.rand(1, 3, 301, 417), 224, mode="bilinear"), (4,) * 4, "reflect")
    assert not launches.count


def large_step(seed):
    x, w = (np.random.default_rng(seed).normal(size=(n, 96)).astype("f") for n in (300, 128))
    return tk.grad(lambda w: F.gelu(F.linear(x, w)).sum())(w)


def test_the_same_call_gives_the_same_bits_in_threads_and_after_a_fork():
    expected = list(map(large_step, range(8)))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(large_step, range(8))), expected)
    if hasattr(os, "fork"):
        context = multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        child = context.Process(target=lambda: results.put(large_step(0)))
        child.start()
        assert_array_equal(results.get(), expected[0])
        child.join()


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux's list of threads")
def test_sums_and_stacks_of_products_leave_the_threads_of_the_blas_asleep():
    script = """
import os, time, numpy as np
others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
import tinygrad_ko as tk
def switches():
    time.sleep(0.5)  # a thread that has worked goes back to sleep
    rows = [row for task in others for row in open(f"/proc/self/task/{task}/status")]
    return sum(int(row.split()[1]) for row in rows if row.startswith("voluntary"))
x, before = tk.Tensor(np.ones((8, 4, 197, 100)), True), switches()
scores = x @ x.mT + tk.einsum("bhid,bhjd->bhij", x, x)
(scores.mean(-1).sum() + (x.mT * 2 * x.mT).sum(0).sum()).backward()
print(len(others), switches() - before)
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    threads, woken = subprocess.check_output(
        [sys.executable, "-c", script], env=environment
    ).split()
    if threads == b"0":
        pytest.skip("this BLAS has no threads")
    assert woken == b"0"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_may_wait_for_llvm_while_jit_is_first_loaded():
    script = """
import os, threading, time, tinygrad_ko as tk
from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.threads import llvm_lock
def compile():
    with llvm_lock:
        started.set(), time.sleep(0.2), tk.jit(abs)
started = threading.Event()
threading.Thread(target=compile).start(), started.wait()
if not (child := os.fork()):
    os._exit(int(tk.jit(abs)(tk.tensor(-3.0))))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert done.stdout.split() == [b"3"] and b"lock" not in done.stderr.replace(b"deadlock", b"")


def test_small_ops_never_load_llvm_and_large_ones_do():
    script = """
import sys, numpy as np, nn
def step(width):
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
    model(np.ones((32, width), np.float32)).sum().backward()
    nn.optim.Adam(model.parameters()).step()
    print("llvmlite" in sys.modules)
step(48), step(256)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]


def test_a_rule_without_native_code_is_left_to_numpy_in_any_layout():
    doubled = tk.custom_op(lambda x: 2 * x)

    @tk.compiled_when_large(32)
    @tk.composite(lambda grad, out, x: grad * doubled(x), family=tk.Family.ELEMENTWISE)
    def squared(x):
        return x * x

    x = tk.full((200, 300), 3.0, requires_grad=True)
    squared(x.T).sum().backward()
    assert (x.grad == 6).all()

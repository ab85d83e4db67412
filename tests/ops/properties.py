"""What must hold for every example of every row in the table."""

import warnings

import numpy as np
import pytest

import tinygrad_ko as tk
from tests.ops.rows import lookup
from tinygrad_ko.autodiff.reverse import pull
from tinygrad_ko.core.node import ancestors

STEP = 1e-6
#: Allowed errors, as a share of the largest expected value, or of 1.
ROUNDING = {"d": 1e-12, "D": 1e-12, "f": 2e-5, "F": 2e-5, "e": 1e-2}
DIFFERENCING = 1e-6


def values(x):
    return np.asarray(x.numpy() if isinstance(x, tk.Tensor) else x)


def assert_same(got, expected, tolerance=None, scale=1.0):
    """Equal shapes, dtypes and values, in each of two lists of arrays."""
    for ours, theirs in zip(map(values, got), map(values, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind not in "fc":
            assert np.array_equal(ours, theirs), (ours, theirs)
            continue
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=scale)
        allowed = (tolerance or ROUNDING[ours.dtype.char]) * largest
        assert np.isclose(ours, theirs, 0, allowed, equal_nan=True).all(), (ours, theirs)


def tensors(arrays):
    return [tk.Tensor(x, requires_grad=x.dtype.kind in "fc") for x in arrays]


def pattern(like, seed=0):
    """Fixed weights, none near zero and no two equal."""
    steps = seed + 2.4 * np.arange(like.size).reshape(like.shape)
    return np.asarray(1.25 + np.sin(steps) + (1j * np.cos(steps) if like.dtype.kind == "c" else 0))


def in_precision(x, dtype):
    """`x` with the precision of the real `dtype`. Integers stay as they are."""
    kinds = {"f": dtype, "c": np.result_type(dtype, 1j)}
    return x.astype(kinds.get(x.dtype.kind, x.dtype))


def single(x):
    return in_precision(x, np.float32)


def float_results(results):
    return [y for y in results if y.dtype.kind in "fc"]


def weighted(results):
    return sum((y * pattern(y).astype(y.dtype)).sum().real for y in float_results(results))


class Function:
    """An example as a function of its float arrays, at a point where it is smooth."""

    def __init__(self, example):
        self.example, self.arrays = example, example.smooth_point()
        self.point = [self.arrays[i] for i in example.floats]
        self.direction = [pattern(x, seed=1 + i) - 1 for i, x in enumerate(self.point)]
        self.results = float_results(example.theirs(*self.arrays))
        # Differences lose digits in proportion to the size of the values.
        self.scale = max([1.0, *(np.abs(y).sum() / 100 for y in self.results)])

    def _all(self, floats):
        given = dict(zip(self.example.floats, floats, strict=True))
        return [given.get(i, x) for i, x in enumerate(self.arrays)]

    def ours(self, *floats):
        return float_results(self.example.ours(*self._all(floats)))

    def theirs(self, *floats):
        return float_results(self.example.theirs(*self._all(floats)))

    def slope(self, function):
        """The central difference of each result of `function` along `direction`."""
        pairs = list(zip(self.point, self.direction, strict=True))
        after, before = (
            function(*(np.asarray(x + h * v) for x, v in pairs)) for h in (STEP, -STEP)
        )
        return [(values(a) - values(b)) / (2 * STEP) for a, b in zip(after, before, strict=True)]


def gradients(loss, inputs, create_graph=False):
    if not (isinstance(loss, tk.Tensor) and loss.requires_grad):
        return [tk.zeros_like(x) for x in inputs]
    return tk.gradients(loss, inputs, create_graph)


def check_values(example):
    """NumPy's values, shapes and dtypes through every spelling, and an error where it has one."""
    row = example.row
    if not example.is_valid():
        with pytest.raises((ValueError, IndexError, ZeroDivisionError)):
            example.ours(*tensors(example.arrays))
        return
    expected = example.theirs(*example.arrays)
    assert_same(example.ours(*example.arrays), expected)
    spellings = [row.function]
    if example.arrays and row.reference is lookup(np, row.name) and row.name not in UNDISPATCHED:
        spellings.append(row.reference)
    if callable(getattr(np.empty(0), row.name, None)) and row.name not in UNLIKE and not row.via:
        spellings.append(getattr(tk.Tensor, row.name))
    for spelling in spellings:
        results = example.call(spelling, tensors(example.arrays))
        assert all(isinstance(y, tk.Tensor) for y in results)
        assert_same(results, expected)


#: NumPy offers other types no say in these.
UNDISPATCHED = {"array", "asarray", "full"}
#: The methods of these names write, take other arguments, or could have PyTorch's meaning.
UNLIKE = {"sort", "partition", "resize", "compress", "repeat"}


def check_dtypes(example):
    """float32 stays float32, and integers are promoted as in NumPy."""
    narrow = example.with_floats(single)
    assert_same(example.ours(*tensors(narrow)), example.theirs(*narrow), scale=10)
    if example.row.integers and not any(map(np.iscomplexobj, example.arrays)):
        whole = example.with_floats(lambda x: np.asarray(np.ceil(x), np.int64))
        with warnings.catch_warnings(action="ignore"):
            assert_same(example.ours(*tensors(whole)), example.theirs(*whole))


def check_writes(example):
    """A write to a result reaches the inputs exactly where it does in NumPy, or is refused."""
    arrays = [x.copy() for x in example.arrays]
    inputs = [tk.Tensor(x) for x in arrays]
    for ours, theirs in zip(example.ours(*inputs), example.theirs(*arrays), strict=True):
        if theirs.base is not None and 0 in theirs.strides and theirs.size:
            return  # a broadcast, which NumPy is making read-only
        if theirs.flags.writeable and theirs.size:
            ours[...] = theirs[...] = 7
            assert_same(inputs, arrays)


def by_each_rule(loss, inputs):
    """Reverse mode at its plainest, without the short cuts of the real sweep."""
    grads = {loss._node: np.ones((), loss.dtype)}
    for node in reversed(ancestors([loss._node])):
        if node.op is not None and node in grads:
            needed = [parent is not None for parent in node.inputs]
            for parent, grad in zip(
                node.inputs, pull(node, grads[node], needed, False), strict=True
            ):
                if grad is not None:
                    grads[parent] = grads.get(parent, 0) + grad
    return [grads.get(x._node, np.zeros(x.shape, x.dtype)) for x in inputs]


def check_reverse(f):
    """The gradient is that of central differences on the reference, in float32 too."""

    def of_one(index):
        return lambda x: weighted(f.theirs(*f.point[:index], x, *f.point[index + 1 :]))

    expected = [tk.numerical_gradient(of_one(i), x.copy(), STEP) for i, x in enumerate(f.point)]
    inputs = tensors(f.point)
    loss = weighted(f.ours(*inputs))
    assert_same(gradients(loss, inputs), expected, DIFFERENCING, f.scale)
    if loss.requires_grad:
        with np.errstate(all="ignore"):
            assert_same(by_each_rule(loss, inputs), expected, DIFFERENCING, f.scale)
    narrow = tensors(map(single, f.point))
    rounded = list(map(single, expected))
    assert_same(gradients(weighted(f.ours(*narrow)), narrow), rounded, 1e-4, f.scale)


def check_forward(f):
    assert_same(tk.jvp(f.ours, f.point, f.direction)[1], f.slope(f.theirs), DIFFERENCING, f.scale)


def check_second_order(f):
    """Reverse over reverse, and forward over reverse, match differences of the gradient."""

    def gradient(*floats):  # the outer square makes the incoming gradient vary too
        curved = lambda floats: weighted([y + y * y / 16 for y in f.ours(*floats)])  # noqa: E731
        return tk.grad(curved)(list(floats))

    def along(floats):
        return sum(np.vdot(g, v).real for g, v in zip(gradient(*floats), f.direction, strict=True))

    expected = f.slope(gradient)
    scale = max(f.scale, *(np.abs(g).max(initial=0) / 100 for g in gradient(*f.point)))
    assert_same(tk.grad(along)(f.point), expected, DIFFERENCING, scale)
    assert_same(tk.jvp(gradient, f.point, f.direction)[1], expected, DIFFERENCING, scale)


def results_and_gradients(example):
    def function(*arrays):
        results = example.ours(*arrays)
        if not (example.floats and float_results(results)):
            return results
        loss = lambda *arrays: weighted(example.ours(*arrays))  # noqa: E731
        return [*results, *tk.grad(loss, tuple(example.floats))(*arrays)]

    return function


def check_vmap(example):
    """vmap gives what a loop gives, with all the arrays batched and with only one."""
    function, count = results_and_gradients(example), len(example.arrays)
    first, second = example.nudged(), example.nudged(seed=1)
    second = [x if x.dtype.kind in "fc" else x.ravel()[::-1].reshape(x.shape) for x in second]
    for mapped in {(True,) * count, *(tuple(i == j for j in range(count)) for i in range(count))}:
        other = [b if m else a for m, a, b in zip(mapped, first, second, strict=True)]
        looped = zip(function(*tensors(first)), function(*tensors(other)), strict=True)
        batch = [np.stack([a, b]) if m else a for m, a, b in zip(mapped, first, other, strict=True)]
        got = tk.vmap(function, tuple(0 if m else None for m in mapped))(*batch)
        assert_same(got, [np.stack([values(a), values(b)]) for a, b in looped], 1e-10)


def check_compiled(example, dtype):
    """jit gives eager's results and gradients, also for values that it has not traced."""
    function = results_and_gradients(example)
    compiled = tk.jit(function)
    for arrays in (example.nudged(), example.nudged(seed=1), example.smooth_point()):
        inputs = [tk.Tensor(in_precision(x, dtype)) for x in arrays]
        assert_same(compiled(*inputs), function(*inputs), scale=10)


def check_unused_results(example):
    """No gradient comes from a result that is not used, whatever infinities and NaNs it met."""
    for poison in (np.nan, np.inf, 0.0):
        inputs = tensors(example.with_floats(lambda x, value=poison: np.full_like(x, value)))
        with warnings.catch_warnings(action="ignore"):
            try:
                results = float_results(example.ours(*inputs))
            except (ValueError, ZeroDivisionError):  # a singular matrix, or a slice of NaN
                continue
            loss = sum(tk.where(False, y, 0.0).sum().real for y in results)
        for gradient in gradients(loss, [x for x in inputs if x.requires_grad]):
            assert not values(gradient).any(), (poison, gradient)


def check_derivatives(example):
    f = Function(example)
    if f.point and f.results:
        check_reverse(f)
        check_forward(f)
        check_second_order(f)


def check_eager(example):
    check_values(example)
    if example.is_valid():
        check_dtypes(example)
        check_writes(example)
        check_derivatives(example)
        if example.arrays:
            check_vmap(example)


def check_bfloat16(example):
    """Values and gradients are those of float32, rounded where they are stored as bfloat16."""
    narrow = [
        x.astype(tk.bfloat16) if i in example.floats else x for i, x in enumerate(example.nudged())
    ]
    runs = []
    for arrays in (narrow, [x.astype(np.float32) if x.dtype == tk.bfloat16 else x for x in narrow]):
        inputs = [tk.Tensor(x, i in example.floats) for i, x in enumerate(arrays)]
        with np.errstate(all="ignore"):
            results = [tk.as_tensor(y) for y in example.ours(*(x.copy() for x in inputs))]
            for y in results:
                if y.requires_grad:
                    y.real.sum().backward(retain_graph=True)
        assert all(x.grad.dtype == x.dtype for x in inputs if x.grad is not None)
        runs.append([y.numpy() for y in (*results, *(x.grad for x in inputs)) if y is not None])
    for index, (found, expected) in enumerate(zip(*runs, strict=True)):
        is_rounded = found.dtype == tk.bfloat16
        assert is_rounded or found.dtype == expected.dtype, index
        size = np.abs(expected[np.isfinite(expected)].astype(complex)).max(initial=1)
        tolerance = size * (2**-6 if is_rounded else 1e-5)
        np.testing.assert_allclose(found.astype(complex), expected, rtol=0, atol=tolerance)

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nn
import tinygrad_ko as tk

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 5, 3, 4))
INDEX = RNG.integers(0, 3, (5, 4))


def assigning(x, y, index):
    out = tk.zeros((3, 4))
    out[1] = x[0, 0]
    out[:, ::2] += y[:, 1:3]
    out[index] = x[2] * np.arange(4.0)[:, None]
    return out


def straight_through(x, y, index):
    z = x * y
    z.data = z.data.round()
    with tk.no_grad():
        scale = x + y
    return z * z * scale + x.detach() * y


FUNCTIONS = [
    lambda x, y, index: x[0, 0] * y + y[:, :1] - 2,
    lambda x, y, index: (x @ y.T).T @ x[:, 0],
    lambda x, y, index: np.concatenate([x, y], -1).reshape(-1)[::-2].cumsum(),
    lambda x, y, index: tk.getitem(x, index) * y.max(axis=0) + y.mean(),
    lambda x, y, index: np.take_along_axis(x * y, index[None], 0),
    lambda x, y, index: tk.softmax(x + y, 0) * tk.logsumexp(y) * (x * y).argmax(),
    lambda x, y, index: np.sort(x * y, 0) + np.pad(y, 1)[2:, 2:],
    lambda x, y, index: np.linalg.solve(x @ x.T + np.eye(3), y),
    lambda x, y, index: tk.windows(x * y, size=(2,), stride=(1,), dilation=(2,)),
    lambda x, y, index: np.broadcast_to(x[0], (2, 4)) * np.diag(y).prod(),
    assigning,
    straight_through,
]


@pytest.mark.parametrize("f", FUNCTIONS)
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, 0), (None, None, 0)])
def test_values_and_gradients_match_a_loop(f, axes):
    def loop(*args):
        rows = [
            [a if axis is None else a[i] for a, axis in zip(args, axes, strict=True)]
            for i in range(5)
        ]
        return tk.stack([f(*row) for row in rows])

    x, y, index = (a[0] if axis is None else a for a, axis in zip((X, Y, INDEX), axes, strict=True))
    results = [
        tk.value_and_grad(lambda x, y, g=g: tk.sin(g(x, y, tk.Tensor(index))).sum(), (0, 1))(x, y)
        for g in (tk.vmap(f, axes), loop)
    ]
    for got, expected in zip(*(tk.trees.flatten(result)[0] for result in results), strict=True):
        assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("f", FUNCTIONS)
@pytest.mark.slow
def test_a_compiled_map_gives_the_same_gradients(f):
    slopes = tk.vmap(tk.grad(lambda *args: tk.sin(f(*args)).sum(), 1))
    compiled = tk.jit(slopes)
    for x, y in ((X, Y), (Y, X)):
        assert_allclose(compiled(x, y, INDEX), slopes(x, y, INDEX), atol=1e-10)


def test_an_example_may_write_to_what_it_made():
    def f(w, x):
        w *= 2
        w += x
        y = tk.checkpoint(tk.exp, w)
        y += x
        return y.sum()

    expected = [tk.grad(f)(Y[0, 0], x) for x in X[0]]
    mapped = tk.vmap(tk.grad(f), (None, 0))
    for run in (mapped, tk.jit(mapped)):
        assert_allclose(run(Y[0, 0], X[0]), expected)


def test_axes_trees_and_keywords():
    def f(pair, shared, *, extra, flag):
        return {"sum": pair["a"] + pair["b"] + extra, "constant": shared * flag, "none": None}

    mapped = tk.vmap(f, ({"b": None, "a": -1}, None), out_axes={"sum": 1, "constant": 0, "none": 0})
    result = mapped({"a": X[0], "b": X[1, :, 0]}, 2.0, extra=np.arange(4), flag=3)
    assert type(result["sum"]) is np.ndarray
    assert_allclose(result["sum"], X[0] + X[1, :, :1] + np.arange(4))
    assert_array_equal(result["constant"], [6] * 4)
    assert result["none"] is None


def test_nested_maps_give_an_outer_product():
    outer = tk.vmap(lambda a: tk.vmap(lambda b: a * b)(Y[0, 0]))
    assert_allclose(outer(X[0, :, 0]), np.outer(X[0, :, 0], Y[0, 0]))


def test_an_empty_batch_keeps_its_shapes():
    assert tk.vmap(lambda x: x @ Y[0].T)(X[:0]).shape == (0, 3, 3)
    assert tk.grad(lambda w: tk.vmap(lambda x: (x * w).sum())(X[:0]).sum())(2.0) == 0


def test_a_shared_value_is_used_as_it_was_at_the_time():
    def f(x):
        scale, shift = np.ones(4), tk.ones(4)
        y = x * scale + shift
        scale[:] = 5
        shift += 1
        return y + shift

    assert_allclose(tk.vmap(f)(X), X + 3)


def test_each_example_draws_its_own_numbers():
    draw = tk.vmap(tk.vmap(lambda x: tk.rand(2)))
    tk.manual_seed(0)
    first, second = draw(X), draw(X)
    assert len(np.unique([first, second])) == 2 * 5 * 3 * 2
    tk.manual_seed(0)
    assert_array_equal(draw(X), first)


@pytest.mark.parametrize(
    "read", [bool, float, tk.Tensor.item, np.asarray, repr, lambda x: x[x > 0]]
)
def test_reading_an_example_is_refused(read):
    with pytest.raises(RuntimeError, match="Inside vmap"):
        tk.vmap(read)(X[:, 0, 0])


def test_writing_an_example_to_shared_state_is_refused():
    total, w = tk.zeros(3, 4), tk.Tensor(1.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="all examples share"):
        tk.vmap(total.__iadd__)(X)
    with pytest.raises(RuntimeError, match="all examples share"):
        tk.vmap(lambda x: (w * x).sum().backward())(X)
    assert not total.numpy().any()
    assert w.grad is None


def test_checks_of_values_cover_every_example():
    logits, labels = X[:3, :1], np.array([[0], [1], [7]])
    with pytest.raises((IndexError, ValueError), match="7"):
        tk.vmap(nn.functional.cross_entropy)(logits, labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.vmap(np.add)(X, Y[:2]), r"args\[0\] has 5, args\[1\] has 2"),
        (lambda: tk.vmap(np.add)(X, 2.0), r"args\[1\], a float"),
        (lambda: tk.vmap(np.add, (0,))(X, Y), "in_axes in the form"),
        (lambda: tk.vmap(np.sin, None)(X), "nothing is mapped"),
        (lambda: tk.vmap(np.sin, 3)(X), "axis 3"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_composite_keeps_its_own_rule_and_a_hook_still_runs():
    @tk.composite(lambda grad, out, x: 7 * grad)
    def rounded(x):
        return tk.rint(x)

    def f(x):
        x.register_hook(lambda grad: -grad)
        y = rounded(x)
        y.register_hook(lambda grad: grad / tk.linalg.norm(grad))
        return y

    assert_allclose(tk.grad(lambda x: tk.vmap(f)(x).sum())(X[0]), np.full((3, 4), -3.5))


def test_per_example_gradients_of_a_module():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 3)
    )
    images, labels = X[:, None].astype(np.float32), INDEX[:, 0]

    def loss(model, image, label):
        return nn.functional.cross_entropy(model(image[None]), label[None])

    grads = tk.vmap(tk.grad(loss), (None, 0, 0))(model, images, labels)
    for i in range(5):
        model.zero_grad()
        loss(model, images[i], labels[i, ...]).backward()
        for name, parameter in model.named_parameters():
            assert_allclose(grads[name][i].numpy(), parameter.grad.numpy(), atol=1e-5)


def test_the_gradient_of_a_shared_weight_is_not_kept_per_example():
    layer, x = nn.Linear(200, 200), np.ones((300, 200), np.float32)
    tracemalloc.start()
    tk.vmap(layer)(x).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(layer.weight.grad.numpy(), 300)
    assert peak < 300 * 200 * 200 * 4 / 10


def test_an_example_may_write_to_an_array_that_it_made_a_tensor():
    def first(x):
        result = tk.as_tensor(np.zeros(2))
        result[0] = x
        return result

    assert tk.vmap(first)(np.array([1.0, 2.0])).tolist() == [[1, 0], [2, 0]]

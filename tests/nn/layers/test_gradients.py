"""Every layer's derivatives against central differences, and under each transform."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nn
import tinygrad_ko as tk
from tests.nn.layers.table import ROWS, leaves, scalar, tracked

every_row = pytest.mark.parametrize("row", ROWS, ids=str)
seeds = st.integers(0, 2**32)
STEP = 1e-6


def problem(row, rng):
    """A scalar function of no arguments, and the Tensors that it depends on."""
    layer, (inputs, call) = row.layer(rng), row.arguments(rng)
    inputs = tracked(inputs)
    variables = [x for x in leaves(inputs) if x.requires_grad] + list(layer.parameters())
    return (lambda: scalar(layer(*inputs, **call))), variables


def slope_along(directions, variables, function):
    """`tk.numerical_gradient` of `function()` as all the variables move along `directions`."""
    starts = [variable.numpy() for variable in variables]

    def moved(distance):
        for variable, start, direction in zip(variables, starts, directions, strict=True):
            variable.data = start + distance[0] * direction
        return function().item()

    slope = tk.numerical_gradient(moved, np.zeros(1), STEP)[0]
    moved([0])
    return slope


def dot(tensors, arrays):
    return sum((a * b).sum() for a, b in zip(tensors, arrays, strict=True))


def check_each_element(row, seed):
    function, variables = problem(row, np.random.default_rng(seed))
    for variable, grad in zip(variables, tk.gradients(function(), variables), strict=True):
        expected = tk.numerical_gradient(lambda _: function(), variable, STEP)
        np.testing.assert_allclose(grad.numpy(), expected, rtol=1e-5, atol=1e-7)


@every_row
@settings(max_examples=3)
@given(seeds)
def test_first_and_second_order_along_random_directions(row, seed):
    rng = np.random.default_rng(seed)
    function, variables = problem(row, rng)
    u, v = ([rng.normal(size=x.shape) for x in variables] for _ in range(2))

    def first_order():  # squared, so that the gradient that enters the layer varies too
        return dot(tk.gradients(function() ** 2, variables, create_graph=True), u)

    first, second = (
        dot(tk.gradients(function(), variables), u),
        tk.gradients(first_order(), variables),
    )
    assert first.item() == pytest.approx(slope_along(u, variables, function), 1e-6, 1e-7)
    assert dot(second, v).item() == pytest.approx(
        slope_along(v, variables, first_order), 1e-6, 1e-6
    )


@pytest.mark.slow
@every_row
@settings(max_examples=2)
@given(seeds)
def test_each_element_against_numerical_gradient(row, seed):
    check_each_element(row, seed)


def assert_close(actual, expected, tolerance):
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        a, b = tk.as_tensor(a).numpy(), tk.as_tensor(b).numpy()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def single_precision(inputs):
    return tk.trees.map_leaves(
        lambda x: x.astype(np.float32) if np.asarray(x).dtype.kind == "f" else x, inputs
    )


@every_row
def test_float32_stays_float32_in_every_op(row):
    rng = row.rng()
    layer, (inputs, call) = row.layer(rng).float(), row.arguments(rng)
    pending = [out.grad_fn for out in leaves(layer(*tracked(single_precision(inputs)), **call))]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node.op is not None and node not in seen:
            assert node.value.dtype == np.float32, node.op
            seen.add(node)
            pending += node.inputs


@every_row
def test_forward_mode_agrees_with_reverse(row):
    rng = row.rng()
    layer, (inputs, call) = row.layer(rng), row.arguments(rng)
    if isinstance(layer, nn.Embedding):
        first, function = (
            layer.weight.numpy(),
            lambda w: scalar(nn.functional.embedding(inputs[0], w)),
        )
    else:
        first, function = inputs[0], lambda x: scalar(layer(x, *inputs[1:], **call))
    direction = rng.normal(size=first.shape)
    slope = tk.jvp(function, (first,), (direction,))[1]
    assert slope.item() == pytest.approx((tk.grad(function)(first) * direction).sum().item(), 1e-9)


@every_row
def test_vmap_equals_a_loop(row):
    rng = row.rng()
    layer, call = row.layer(rng), row.arguments(rng)[1]
    if list(layer.buffers()):
        layer.eval()  # examples cannot each update the one running mean
    examples = [row.arguments(rng)[0] for _ in range(3)]

    def function(*inputs):
        out, wanted = scalar(layer(*inputs, **call)), list(layer.parameters())
        grads = tk.gradients(out, wanted) if wanted else []
        if inputs[0].dtype.kind == "f":
            grads.append(tk.grad(lambda x: scalar(layer(x, *inputs[1:], **call)))(inputs[0]))
        return [out, *grads]

    def stacked(trees):
        columns = zip(*map(leaves, trees), strict=True)
        return tk.trees.flatten(trees[0])[1].build(map(tk.stack, columns))

    expected = stacked([function(*example) for example in examples])
    assert_close(tk.vmap(function)(*stacked(examples)), expected, 1e-10)


def check_compiled(row, dtype, order):
    rng = row.rng()
    eager, call = row.layer(rng).to(dtype), row.arguments(rng)[1]
    twin = copy.deepcopy(eager)

    def step_of(layer):
        def step(*inputs):
            inputs = tracked(inputs)
            variables = [x for x in leaves(inputs) if x.requires_grad] + list(layer.parameters())
            out = layer(*inputs, **call)
            grads = tk.gradients(scalar(out, dtype) ** 2, variables, create_graph=order == 2)
            return out, tk.gradients(scalar(grads, dtype), variables) if order == 2 else grads

        return step

    compiled = tk.jit(step_of(twin))
    for _ in range(3):
        inputs = row.arguments(rng)[0]
        inputs = single_precision(inputs) if dtype == np.float32 else inputs
        tolerance = 2e-4 if dtype == np.float32 else 1e-9
        assert_close(compiled(*inputs), step_of(eager)(*inputs), tolerance)
        assert_close(twin.state_dict(), eager.state_dict(), tolerance)


COMMON = {"Conv2d-padding", "MaxPool2d", "BatchNorm2d", "Embedding", "LayerNorm", "LSTM"}


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=() if str(row) in COMMON else pytest.mark.slow) for row in ROWS],
    ids=str,
)
def test_compiled_equals_eager(row):
    check_compiled(row, np.float32, order=1)


@pytest.mark.slow
@every_row
def test_compiled_equals_eager_to_second_order(row):
    check_compiled(row, np.float64, order=2)

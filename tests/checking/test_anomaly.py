import gc
import pickle
import weakref

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko.core.node import ancestors


def leaf(*values):
    return tk.Tensor(np.array(values, float), requires_grad=True)


def caught(function):
    with pytest.raises(tk.AnomalyError) as raised, tk.detect_anomaly():
        function()
    error = raised.value
    assert error.node in ancestors([error.output.grad_fn]) and tk.draw(error).source
    return error


def test_the_first_op_is_named_with_its_line_and_input():
    def program():
        shifted = leaf(3, 0.5) - 1
        logs = tk.log(shifted)
        (logs * 2).sum().backward()
        pytest.fail("backward() went on")

    error = caught(program)
    assert isinstance(error, FloatingPointError) and isinstance(error, RuntimeError)
    assert error.op == "log" and error.output.grad_fn.op.name == "sum"
    for part in ("log made NaN in the forward", "logs = tk.log(shifted)", "at [1]", "-0.5 there"):
        assert part in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("program", "headline"),
    [
        (lambda: tk.log(tk.Tensor(-1.0)), "log made NaN in the forward"),
        (lambda: tk.sqrt(leaf(-1, 1)).argmax().item(), "sqrt made NaN in the forward"),
        (lambda: (tk.exp(leaf(1000)) * 0).sum().item(), "exp made inf in the forward"),
        (lambda: tk.log(leaf(0, 1)).sum().backward(), "log made -inf in the forward"),
        (lambda: (leaf(1, 2) / 0).sum(), "divide made inf in the forward"),
        (lambda: tk.sqrt(leaf(0, 1) * 2).sum().backward(), "sqrt made inf in the backward"),
        (lambda: tk.sqrt(leaf(0, 1)[:1]).backward(), "sqrt made inf in the backward"),
        (lambda: tk.grad(tk.sqrt)(0.0), "sqrt made inf in the backward"),
        (lambda: (leaf(0, 1) * np.array([-np.inf, 0])).sum(), "multiply made NaN in the forward"),
        (lambda: tk.tanh(leaf(1, 2) @ np.array([1, np.nan])), "was given NaN"),
        (lambda: (leaf(1, 2) * np.array([1, np.inf])).sum().backward(), "multiply was given inf"),
        (lambda: tk.jit(lambda x: tk.log(x).sum())(-np.ones(2)), "log made NaN"),
        (lambda: tk.vmap(tk.log)(leaf(1, -1)), "log made NaN"),
        (lambda: tk.checkpoint(tk.log, leaf(-1)).backward(), "log made NaN"),
    ],
)
def test_anomalies(program, headline):
    assert headline in caught(program).headline


def test_the_nan_that_survives_is_blamed_and_not_an_earlier_harmless_one():
    def program():
        x = leaf(4, -4, 0.5)
        roots = tk.sqrt(x)
        return tk.where(x > 0, tk.arccosh(roots), x).sum()

    assert caught(program).op == "arccosh"


@pytest.mark.parametrize("takes_tensors", [True, False])
def test_the_rule_of_a_custom_op(takes_tensors):
    @tk.custom_op
    def size(x):
        return abs(x)

    size.vjp(lambda grad, out, x: grad * (x if takes_tensors else np.asarray(x)) / out)
    assert "size made NaN in the backward" in caught(lambda: size(leaf(0)).backward()).headline


def test_a_graph_recorded_before_the_block():
    loss = tk.sqrt(leaf(0, 1)).sum()
    assert "loss = tk.sqrt" in str(caught(loss.backward))


def test_a_module_is_named_and_keeps_its_weights():
    class Log(nn.Module):
        def forward(self, x):
            return tk.log(-x * x)

    model = nn.Sequential(nn.Linear(2, 2), Log())
    optimizer, before = nn.optim.SGD(model.parameters(), lr=0.1), model[0].weight.tolist()

    @tk.jit
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    assert "Sequential.1" in str(caught(lambda: step(np.ones((1, 2), np.float32))))
    assert model[0].weight.tolist() == before and model[0].weight.grad is None


def overwritten(x):
    y = tk.log(x)
    y[x <= 0] = 0
    return y


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tk.where(x >= 0, x, tk.sqrt(-x)),
        lambda x: tk.where(x > 0, tk.log(x) * x, 0),
        lambda x: tk.where(x > 0, 1 / (1 + tk.exp(-x)), tk.exp(x) / (1 + tk.exp(x))),
        lambda x: tk.softmax(x + np.array([0, -np.inf, 0, 0])) * x,
        lambda x: tk.softmax(tk.where(x > 0, x, -np.inf)) * x,
        lambda x: tk.softmax(x + tk.log(tk.Tensor([1.0, 0, 1, 1]))) * x,
        lambda x: tk.log_softmax(x + np.array([0, -np.inf, 0, 0]))[0],
        lambda x: tk.log(x)[0],
        lambda x: tk.sqrt(tk.relu(x)),
        lambda x: tk.linalg.norm(x * 0) ** 2,
        overwritten,
    ],
)
def test_no_anomaly(f):
    x = leaf(4, -4, 0, 1000)
    with tk.detect_anomaly():
        loss = f(x).sum()
        loss.backward()
        assert np.isfinite([loss.item(), *x.grad.tolist()]).all()


def test_masked_scores_may_be_read_and_left_over():
    with tk.detect_anomaly():
        scores = leaf(1, 2) + np.array([0, -np.inf])
        assert (scores * 2).tolist() == [2, -np.inf]


def test_discarded_values_are_not_kept():
    with tk.detect_anomaly():
        x = tk.Tensor([1.0, -1])
        roots = tk.sqrt(x)
        tk.where(x > 0, roots, 0)
        references = weakref.ref(x._array), weakref.ref(roots._array)
        del x, roots
        gc.collect()
        assert [reference() for reference in references] == [None, None]

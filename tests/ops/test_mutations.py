"""The properties have teeth: they notice a small error in any rule of any op."""

import collections
import functools

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.nn.layers.table import ROWS as LAYERS
from tests.nn.layers.test_gradients import check_each_element, problem
from tests.ops import properties
from tests.ops.table import ROWS
from tinygrad_ko.core.node import ancestors
from tinygrad_ko.core.op import registry
from tinygrad_ko.ops.elementwise import is_flat
from tinygrad_ko.program.replay import replay
from tinygrad_ko.program.trace import with_data


def is_ours(op):
    """Other tests define ops too."""
    rule = op.joint_rule or next(filter(None, op.rules), None)
    return rule is not None and rule.__module__.split(".")[0] in ("tinygrad_ko", "nn")


OPS = list(filter(is_ours, registry))
FIRST_FLOAT = {"cond": [1], "while_loop": [1]}  # their condition comes first
RULES = [
    (op, i)
    for op in OPS
    for i in FIRST_FLOAT.get(op.name)
    or range(len(op.rules) or (1 if op.has_several_results else 2))
    if op.has_rule(i)
]


def ops_behind(loss, inputs):
    """The ops in the graph of `loss`, and in that of its gradients."""
    if not getattr(loss, "requires_grad", False):
        return set()
    outputs = [loss, *tk.gradients(loss, inputs, create_graph=True)]
    return {node.op for node in ancestors(y._node for y in outputs)}


@functools.cache
def checks_by_op():
    """For each op, the checks of the table of ops, and of that of layers, that come by it."""
    found = collections.defaultdict(list)
    examples = [example for row in ROWS for example in row.samples]
    examples += filter(None, [row.samples[0].in_complex_numbers() for row in ROWS])
    for example in examples:
        f = properties.Function(example)
        inputs = properties.tensors(map(properties.single, f.point))
        for op in ops_behind(properties.weighted(f.ours(*inputs)), inputs):
            found[op].append(functools.partial(properties.check_derivatives, example))
    for row in LAYERS:
        function, variables = problem(row, np.random.default_rng(0))
        for op in ops_behind(function(), variables):
            found[op].append(functools.partial(check_each_element, row, 0))
    for function in OTHERS:
        x = tk.Tensor([0.5, 1.5], requires_grad=True)
        for op in ops_behind(function(x), [x]):
            found[op].append(functools.partial(check_gradient, function, x))
    return found


def check_gradient(function, x):
    expected = tk.numerical_gradient(function, x, 1e-6)
    properties.assert_same(tk.gradients(function(x), x), [expected], 1e-6)


def dropped_out(x):
    tk.manual_seed(0)
    return nn.functional.dropout(x, 0.1).sum()


def replayed(function, x):
    """Loops and branches are ops only in a Program."""
    return replay(tk.jit(function).explain(x).program, [x])[0]


#: For the ops that neither table reaches.
OTHERS = [
    dropped_out,
    lambda x: with_data(x.detach(), x).sum(),
    lambda x: nn.functional.batch_norm(x[None] ** 2, x, x).sum(),
    lambda x: replayed(lambda x: tk.cond(x[0] > 0, tk.sin, tk.cos, x).sum(), x),
    lambda x: replayed(lambda x: tk.while_loop(lambda y: y.sum() < 9, tk.square, x).sum(), x),
    lambda x: replayed(lambda x: tk.scan(lambda total, y: (total * y, total), x[0], x)[0], x),
]


def spoilt(op, index):
    """The attribute to replace so that one input's gradient is off by 0.1%, and its new value."""
    if op.joint_rule:
        right = op.joint_rule
        return "joint_rule", lambda *args, **params: [
            grad * 1.001 if i == index and grad is not None else grad
            for i, grad in enumerate(right(*args, **params))
        ]
    rule = op.rules[index]

    def wrong(grad, *args, **params):
        return grad * 0.001 if rule is is_flat else rule(grad, *args, **params) * 1.001

    return "rules", (*op.rules[:index], wrong, *op.rules[index + 1 :])


@pytest.mark.parametrize(("op", "index"), RULES, ids=lambda item: getattr(item, "name", item))
def test_a_wrong_rule_fails_the_properties(op, index, monkeypatch):
    checks = checks_by_op()[op]
    monkeypatch.setattr(op, *spoilt(op, index))
    with pytest.raises(AssertionError):
        for check in checks:
            check()


@pytest.mark.parametrize("function", OTHERS)
def test_the_other_checks_pass_with_the_right_rules(function):
    check_gradient(function, tk.Tensor([0.5, 1.5], requires_grad=True))

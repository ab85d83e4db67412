"""The properties have teeth: they notice a small error in any rule of any op."""

import collections
import functools
import sys

import pytest

import tinygrad_ko as tk
from tests.ops import properties
from tests.ops.table import ROWS
from tinygrad_ko.core.node import ancestors
from tinygrad_ko.ops.elementwise import is_flat

OPS = dict.fromkeys(
    value
    for name, module in sorted(sys.modules.items())
    if name.startswith("tinygrad_ko.ops.")
    for value in vars(module).values()
    if isinstance(value, tk.Op)
)
RULES = [
    (op, i)
    for op in OPS
    for i in range(len(op.rules) or (1 if op.has_several_results else 2))
    if op.has_rule(i)
]


@functools.cache
def examples_by_op():
    """For each op, the examples whose graph, or whose gradient's graph, holds it."""
    found = collections.defaultdict(list)
    for example in (example for row in ROWS for example in row.samples):
        f = properties.Function(example)
        inputs = properties.tensors(x.astype("float32") for x in f.point)
        loss = properties.weighted(f.ours(*inputs))
        if getattr(loss, "requires_grad", False):
            outputs = [loss, *tk.gradients(loss, inputs, create_graph=True)]
            for op in {node.op for node in ancestors(y._node for y in outputs)}:
                found[op].append(example)
    return found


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
    examples = examples_by_op()[op]
    monkeypatch.setattr(op, *spoilt(op, index))
    with pytest.raises(AssertionError):
        for example in examples:
            properties.check_derivatives(example)

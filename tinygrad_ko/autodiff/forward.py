"""Forward mode: visit the nodes from the oldest to the newest, carrying tangents.

No op has a forward rule of its own. Each follows from the op's family and its reverse rules.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tinygrad_ko.autodiff.reverse import run_rules, saved_values, sweep
from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.node import Node, ResultNode, new_leaf
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, raw, wrap
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import astype, chain_either
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import broadcast
from tinygrad_ko.trees import map_leaves


def sweep_forward(
    seeds: dict[Node, Value],
    path: Sequence[Node],
    create_graph: bool,
    targets: Collection[object] | None = None,
) -> dict[Node, Value]:
    """Carry the tangents in `seeds` along `path` to `targets`, or all nodes. Zeros get no entry."""
    as_tensors = create_graph or bool(current_mode.get().observers)
    found = {node: seed if as_tensors else raw(seed) for node, seed in seeds.items()}
    last_user = {parent: node for node in path for parent in node.inputs}
    with using(records=create_graph), np.errstate(all="ignore"):
        for node in path:
            if node.op is None or node in seeds:
                continue
            tangents = [
                found.get(parent) if parent is not None and node.op.has_rule(index) else None
                for index, parent in enumerate(node.inputs)
            ]
            if any(tangent is not None for tangent in tangents):
                result = _push(node.op, node, tangents, as_tensors)
                if result is not None:
                    result = _like(result, node.value)
                    found[node] = as_tensor(result) if as_tensors else raw(result)
            for parent in node.inputs:
                if targets and parent and last_user[parent] is node and parent not in targets:
                    found.pop(parent, None)
    return found


def _push(op: Op, node: Node, tangents: list[Value], as_tensors: bool) -> Value:
    """The tangent of `node`, from those of its inputs."""
    out, args = saved_values(node, as_tensors)
    params = node.params
    given = [(index, tangent) for index, tangent in enumerate(tangents) if tangent is not None]

    def rule(index: int, grad: Value) -> Value:
        if op.joint_rule is None:
            return op.rules[index](grad, out, *args, **params)  # type: ignore[misc]
        needed = [other == index for other in range(len(args))]
        return list(op.joint_rule(needed, grad, out, *args, **params))[index]

    match op.family:
        case Family.ELEMENTWISE | Family.REDUCTION if _mixes_parts(op, out, args):
            pass
        case Family.ELEMENTWISE:  # the Jacobian is diagonal, so it is its own transpose
            return _total([rule(index, _like(tangent, out)) for index, tangent in given])
        case Family.LINEAR:
            for index, arg in enumerate(args):
                if tangents[index] is None:
                    tangents[index] = _zero(arg) if op.has_rule(index) else arg
            return op(*tangents, **params)
        case Family.BILINEAR:
            return _total(
                [op(*args[:i], tangent, *args[i + 1 :], **params) for i, tangent in given]
            )
        case Family.REDUCTION:
            terms = chain_either(tangents[0], rule(0, np.ones(out.shape, out.dtype)))
            return summed(terms, axis=params["axis"], keepdims=params["keepdims"])
    return _transposed_rule(node, tangents)


def _mixes_parts(op: Op, out: Value, args: Sequence[Value]) -> bool:
    """Whether `op` has complex numbers but no complex derivative, like `abs` and `conj`."""
    if hasattr(out, "dtype") and out.dtype.kind == "c":
        return not op.is_holomorphic
    return any(hasattr(arg, "dtype") and arg.dtype.kind == "c" for arg in args)


def _transposed_rule(node: Node, tangents: Sequence[Value]) -> Value:
    """A reverse rule is linear in the incoming gradient, so its own reverse is the forward rule."""
    assert node.op is not None
    create_graph = current_mode.get().records
    leaf = new_leaf()
    probe: Value = wrap(np.ones(node.value.shape, node.value.dtype), leaf)
    out, args = saved_values(node, True)
    if not create_graph:  # only the probe needs a gradient
        out, args = map_leaves(
            lambda x: wrap(x._array) if isinstance(x, Tensor) else x, (out, args)
        )
    if type(node) is ResultNode:
        probe = node.by_position({node: probe})
    needed = [tangent is not None for tangent in tangents]
    with using(records=True):
        grads = run_rules(node.op, needed, probe, out, args, node.params)
    leaf.requires_grad = False
    seeds = [
        (grad._node, as_tensor(tangent))
        for grad, tangent in zip(grads, tangents, strict=True)
        if isinstance(grad, Tensor) and grad._node is not None
    ]
    return sweep(add_up(seeds), {leaf}, create_graph).get(leaf)


def add_up(pairs: Iterable[tuple[Node, Value]]) -> dict[Node, Value]:
    """The sum of the values given for each node."""
    totals: dict[Node, Value] = {}
    for node, value in pairs:
        totals[node] = totals[node] + value if node in totals else value
    return totals


def _total(terms: list[Value]) -> Value:
    terms = [term for term in terms if term is not None]
    return functools.reduce(operator.add, terms) if terms else None


def _like(tangent: Value, out: Value) -> Value:
    tangent = astype(tangent, out.dtype, copy=False)
    return tangent if tangent.shape == out.shape else broadcast(tangent, shape=out.shape)


def _zero(arg: Value) -> Value:
    return np.zeros(arg.shape, arg.dtype) if hasattr(arg, "shape") else type(arg)(0)

"""The chain rule at one box: the local derivative, and the gradient that goes to each input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.autodiff.reverse import run_rules
from tinygrad_ko.core.node import Node, Released, ResultNode
from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import raw
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.diagrams import wording
from tinygrad_ko.diagrams.deadline import seconds_left
from tinygrad_ko.diagrams.gradients import may_run_users_code
from tinygrad_ko.diagrams.picture import Box, Picture
from tinygrad_ko.diagrams.statistics import Statistics
from tinygrad_ko.diagrams.steps import Kind, Record, Trace
from tinygrad_ko.program.ir import Var

_MAX_USES = 64  # of one value within one box, beyond which its share is not added up
_MOVED_BACK = "1, put back in its place"
#: The derivative of an op by each of its operands, which are {0}, {1} and so on.
_DERIVATIVES = {
    "multiply": ("{1}", "{0}"),
    "divide": ("1 / {1}", "−{0} / {1}²"),
    "power": ("{1} · {0}^({1} − 1)", "{0}^{1} · log({0})"),
    "square": ("2 · {0}",),
    "sqrt": ("1 / (2√{0})",),
    "exp": ("exp({0})",),
    "log": ("1 / {0}",),
    "sin": ("cos({0})",),
    "cos": ("−sin({0})",),
    "tanh": ("1 − tanh²({0})",),
    "sigmoid": ("σ({0}) (1 − σ({0}))",),
    "relu": ("({0} > 0)",),
    "matmul": ("{1}ᵀ, from the right", "{0}ᵀ, from the left"),
    "linear": ("{1}", "{0}, summed over the batch", "1, summed over the batch"),
    "sum": ("1 for each element",),
    "mean": ("1 / count for each element",),
}


class Use(NamedTuple):
    """`source` as an operand of `op`."""

    op: Record
    position: int  # among the operands, numbers included
    source: Record


def uses_of_inputs(trace: Trace, box: Box) -> dict[Record, list[Use]]:
    """The uses, by the ops of `box`, of each value from outside that gets a gradient from them."""
    ops, uses = box.step.ops, dict[Record, list[Use]]()
    for op in trace.ops[ops.start : ops.stop]:
        if op.grad is None:
            continue
        first = op.earlier[0] if op.earlier else op
        assert first.equation is not None
        positions = [i for i, x in enumerate(first.equation.operands) if type(x) is Var]
        for position, source in zip(positions, op.inputs, strict=True):
            flows = source.grad is not None and first.equation.op.has_rule(position)
            if flows and source.index < ops.start:
                uses.setdefault(source, []).append(Use(first, position, source))
    return uses


def share(uses: list[Use]) -> Statistics | None:
    """The part of a value's gradient that comes from `uses`, if it can still be had."""
    source = uses[0].source
    if len(uses) == source.uses and not (source.node and source.node.hooks):
        return source.grads
    if len(uses) > _MAX_USES:
        return None
    parts = [_apply(_pulled, use, use.op.grad) for use in uses]
    return None if any(x is None for x in parts) else Statistics(sum(parts[1:], parts[0]))


def _apply(function: Callable[[Node, int, Any], Any], use: Use, grad: Any) -> Any:
    """Run a gradient rule again. None if its values have been freed, or if it fails."""
    seconds_left()
    node = use.op.node
    if node is None or any(isinstance(x, Released) for x in (node.value, *node.args)):
        return None
    try:
        with np.errstate(all="ignore"):
            if not may_run_users_code(node):
                return function(node, use.position, grad)
            with dry_run():
                return raw(function(node, use.position, grad))
    except Exception:  # the picture is still worth having
        return None


def _pulled(node: Node, position: int, grad: Any) -> Any:
    assert node.op is not None
    out = node.value
    if type(node) is ResultNode:
        out = node.values
        grad = tuple([grad if index == node.index else None for index in range(len(out))])
    needed = [index == position for index in range(len(node.args))]
    return run_rules(node.op, needed, grad, out, node.args, node.params)[position]


def _slope(node: Node, position: int, ones: Any) -> Any:
    """The derivative as an array, where the Jacobian is a diagonal or a single row."""
    assert node.op is not None
    if node.op.family is Family.ELEMENTWISE and (
        rule := dict(enumerate(node.op.rules)).get(position)
    ):
        return rule(ones, node.value, *node.args, **node.params)
    return _pulled(node, position, ones) if ones.size == 1 else None


def local_derivative(use: Use, name_of: Callable[[Record], str]) -> str:
    """As a formula, as numbers, or both: `cos(x) = 0.54`."""
    op = use.op
    name, terms = wording.op_name(op), wording.terms(op, name_of)
    formulas = _DERIVATIVES.get(name, ())
    parts = []
    if use.position < len(formulas):
        parts.append(_filled_in(formulas[use.position], terms))
    slope = _apply(_slope, use, np.ones(op.grad.shape, op.grad.dtype))
    if slope is not None:
        parts.append(wording.in_one_line(Statistics(np.asarray(slope))))
    moves = name in wording.REARRANGING or name == "concatenate"
    return " = ".join(dict.fromkeys(parts)) or (_MOVED_BACK if moves else f"Jacobian of {name}")


def _filled_in(formula: str, terms: list[str]) -> str:
    """A term gets brackets, unless it is the whole formula or the whole argument of a call."""
    if formula in ("{0}", "{1}"):
        return formula.format(*terms)
    formula = formula.replace("({0})", "({argument})")
    return formula.format(*map(wording.bracketed, terms), argument=terms[0])


def _is_slice(box: Box) -> bool:
    """The share of a slice is the gradient on its own wire, padded with zeros."""
    record = box.step.record
    return record is not None and wording.op_name([*record.earlier, record][0]) == "index"


def add_shares(trace: Trace, picture: Picture) -> None:
    """Where a wire branches, write on each branch its share of the gradient."""
    for source, users in picture.users().items():
        record = source.step.record
        if record is None or source.step.repeats or not source.below or source.backward:
            continue
        drawn = [x for x in users if x.kind not in (Kind.OUTPUT, Kind.JOIN) and not _is_slice(x)]
        for user in drawn if record.uses > 1 else ():
            if any(group.repeated for group in user.groups):
                continue  # it stands for many rounds, each with a share of its own
            uses = uses_of_inputs(trace, user).get(record, [])
            if 0 < len(uses) < record.uses and (part := share(uses)):
                user.shares[source] = wording.contents(part, part)

"""From a Program to a `Trace`: the ops that a reader would call the computation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tinygrad_ko.core.origin import Scope
from tinygrad_ko.diagrams.recorder import Recorder
from tinygrad_ko.diagrams.steps import Call, Kind, Record, Trace
from tinygrad_ko.diagrams.wording import REARRANGING
from tinygrad_ko.program.ir import Equation, Var

#: Copies and checks, whose result is their first operand.
_PASSING = frozenset({"identity", "data", "require", "check_labels", "recompute"})
#: Ops that do nothing if they keep the shape and the dtype.
_CONVERTING = frozenset({"reshape", "broadcast_to", "astype"})
_CHAIN_RULE = frozenset({"chain", "chain_either"})


def select(
    recorder: Recorder, outputs: Sequence[tuple[str, Var]], internals: bool = False
) -> tuple[Trace, dict[Var, Record]]:
    """The ops that lead to `outputs`, and the record of each variable.

    Unless `internals` is set, copies and checks are left out, a random draw is a constant, and
    so is what gradient rules compute from constants alone. A chain of reshapes,
    transposes and slices inside a library function is one op.
    """
    records = _Records(recorder)
    ops: list[Record] = []
    for equation in recorder.program([var for _, var in outputs]).equations:
        inputs = [records[var] for var in equation.variables]
        if not internals and records.stand_in(equation, inputs):
            continue
        scope = equation.origin and equation.origin.scope
        if len(equation.results) > 1:
            scope = Call(equation.op.name, scope, is_op=True)
        for var in equation.results:
            record = records[var]
            record.kind, record.equation = Kind.OP, equation
            record.inputs, record.scope = inputs, scope
            ops.append(record)
    named = [(name, records[var]) for name, var in outputs]
    ends = [record for _, record in named]
    ops = _needed(ops, ends)
    if not internals:
        ops = _needed(_with_chains_joined(ops, ends), ends)
    for index, op in enumerate(ops):
        op.index = index
        for source in op.inputs:
            source.uses, source.last_use = source.uses + (op.grad is not None), index
    for record in ends:
        record.uses, record.last_use = record.uses + 1, len(ops)
    _drop_needless_calls(ops)
    return Trace(ops, [(name or x.name or "output", x) for name, x in named]), records


class _Records(dict[Var, Record]):
    """A variable is a leaf until an equation is found to compute it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._random: dict[Record, Equation] = {}  # draws, and the last op of each

    def __missing__(self, var: Var) -> Record:
        recorder = self._recorder
        node, kind = recorder.nodes.get(var), Kind.CONSTANT
        if var in recorder.data or (node is not None and node.op is not None):
            kind = Kind.INPUT
        elif node is not None and node.requires_grad:
            kind = Kind.PARAMETER
        name = recorder.name_of(var)
        record = self[var] = Record(kind, recorder.values[var], node, name, recorder.grads.get(var))
        record.blamed = node is not None and node is recorder.blamed
        return record

    def stand_in(self, equation: Equation, inputs: list[Record]) -> bool:
        """Give the result of `equation` a record that needs no op, if the op tells nothing."""
        if len(equation.results) > 1:
            return False
        own = self[equation.result]
        if own.blamed or (own.node is not None and own.node.hooks):
            return False
        if self._is_random(equation, inputs):
            own.kind, self._random[own] = Kind.CONSTANT, equation
            own.is_random = True
            return True
        if equation.result in self._recorder.from_rules and all(
            _is_anonymous(x) and x.value.shape == () for x in (own, *inputs)
        ):
            return True
        if (same := _unchanged(equation, inputs)) is None:
            return False
        self[equation.result], same.name = same, same.name or own.name
        return True

    def _is_random(self, equation: Equation, inputs: list[Record]) -> bool:
        """Whether `equation` starts a draw, or goes on with one within the same call."""
        if not self._recorder.random_states.isdisjoint(equation.variables):
            return True
        draws = [self._random[x] for x in inputs if x in self._random]
        if not draws or not all(x in self._random or _is_anonymous(x) for x in inputs):
            return False
        assert equation.origin is not None
        return all(x.origin is not None and x.origin[1:] == equation.origin[1:] for x in draws)


def _is_anonymous(record: Record) -> bool:
    return record.kind is Kind.CONSTANT and not record.name


def _unchanged(equation: Equation, inputs: list[Record]) -> Record | None:
    """The input that `equation` hands on as it is."""
    name, result = equation.op.name, equation.result
    if name in _PASSING and type(equation.operands[0]) is Var:
        return inputs[0]
    alike = [(x.shape, x.dtype) == (result.shape, result.dtype) for x in equation.variables]
    takes_all = name == "index" and all(x in (..., slice(None)) for x in equation.params["key"])
    if (name in _CONVERTING or takes_all) and alike == [True]:
        return inputs[0]
    if name in _CHAIN_RULE and len(inputs) == 2:  # a backward pass starts with a product by one
        for factor, other, fits in zip(inputs, inputs[::-1], alike[::-1], strict=True):
            if (
                fits
                and _is_anonymous(factor)
                and np.shape(factor.value) == ()
                and factor.value == 1
            ):
                return other
    return None


def _needed(ops: list[Record], ends: list[Record]) -> list[Record]:
    needed = set(ends)
    for op in reversed(ops):
        if op in needed:
            needed.update(op.inputs)
    return [op for op in ops if op in needed]


def _with_chains_joined(ops: list[Record], ends: list[Record]) -> list[Record]:
    chained = [x for x in ops if type(x.scope) is Call and _only_rearranges(x)]
    uses = Counter([source for op in ops for source in op.inputs] + ends if chained else ())
    for op in chained:
        (source,) = op.inputs
        if uses[source] == 1 and _outermost(source) is _outermost(op) and _only_rearranges(source):
            op.earlier, op.inputs = [*source.earlier, source], source.inputs
    return ops


def _outermost(record: Record) -> Scope | None:
    """The call of a library function, by the user or by a module, that computed `record`."""
    scope = record.scope
    while scope is not None and type(scope.parent) is Call:
        scope = scope.parent
    return scope


def _only_rearranges(record: Record) -> bool:
    equation = record.equation
    plain = len(record.inputs) == 1 and not record.blamed
    return plain and equation is not None and equation.op.name in REARRANGING


def _drop_needless_calls(ops: list[Record]) -> None:
    """Keep only the calls of library functions that are worth a box."""
    members: dict[Scope, list[Record]] = {}
    computing: Counter[Scope | None] = Counter()  # the ops of each call, and of each module itself
    for op in ops:
        scope, computes = op.scope, not _only_rearranges(op)
        while type(scope) is Call:
            members.setdefault(scope, []).append(op)
            computing[scope] += computes
            scope = scope.parent
        computing[scope] += computes
    callers = {x.parent for x in computing if x is not None and type(x) is not Call}

    def is_worth_a_box(call: Call) -> bool:
        first, last, count = members[call][0], members[call][-1], len(members[call])
        if call.is_op or first.equation is last.equation:
            return call.is_op and count > 1
        in_layer = call.parent is not None and type(call.parent) is not Call
        if in_layer and call.parent not in callers and computing[call] == computing[call.parent]:
            return False  # it is all that a layer does, so the layer's own box will do
        return last.index - first.index + 1 == count  # else it called the user's code in between

    def nearest_kept(scope: Scope | None) -> Scope | None:
        while type(scope) is Call and not is_worth_a_box(scope):
            scope = scope.parent
        return scope

    parents = {call: nearest_kept(call.parent) for call in members}
    for op in ops if members else ():
        op.scope = nearest_kept(op.scope)
    for call, parent in parents.items():
        call.parent = parent

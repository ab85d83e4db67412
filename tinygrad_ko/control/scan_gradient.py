"""The gradient of a traced scan: another scan, which runs the other way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.autodiff.batching import batch_spec
from tinygrad_ko.autodiff.forward import add_up
from tinygrad_ko.autodiff.reverse import sweep
from tinygrad_ko.core.modes import is_grad_enabled, using
from tinygrad_ko.core.node import new_leaf
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, needs_grad
from tinygrad_ko.core.types import INEXACT_KINDS, Value
from tinygrad_ko.ops.contraction import contract
from tinygrad_ko.ops.elementwise import add
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.program.abstract import AbstractTracer, placeholder
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.replay import replay

#: A sum over the steps is taken after the loop, as one large product, if the values to keep for
#: that are at most this many times as large as the sum.
_WORTH_KEEPING = 4


class Loop(NamedTuple):
    """`body` takes the carry, an item of each sequence, and what it closes over.

    It gives the next carry and its outputs. The results of the loop are the last carry, and then,
    stacked over the steps, the outputs and the values of the body's variables `kept`.
    """

    body: Program
    carries: int
    sequences: int
    length: int
    reverse: bool
    kept: tuple[Var, ...] = ()

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """One item for each operand, as those of the carry, the sequences and the rest."""
        middle = self.carries + self.sequences
        return [*items[: self.carries]], [*items[self.carries : middle]], [*items[middle:]]

    def step(self) -> Program:
        """The body, with the variables `kept` as further outputs."""
        body = self.body
        return Program(body.inputs, body.equations, [*body.outputs, *self.kept], body.constants)


def pull_through_scan(
    scanned: Op, needed: Sequence[bool], grads: Value, out: Value, *operands: Value, loop: Loop
) -> list[Value]:
    """The joint rule of `scanned`.

    It runs the forward loop again to keep the values that the backward steps need. The compiler
    sees that this is the same loop, and runs it only once.
    """
    step = _BackwardStep(loop, needed, grads)
    values = dict(zip(loop.body.inputs, operands, strict=True))
    if step.kept:
        stacks = scanned(*operands, **loop._replace(kept=step.kept)._asdict())
        values.update(zip(step.kept, stacks[-len(step.kept) :], strict=True))
    given = {
        var: values[original] for var, original in step.originals.items() if original in values
    }
    given.update(
        (var, grads[index]) for index, var in step.seeds.items() if grads[index] is not None
    )

    body, carries, sequences = step.body, len(step.carry), len(step.sequences)
    inputs = [given[var] if var in given else np.zeros(var.shape, var.dtype) for var in body.inputs]
    backward = Loop(body, carries, sequences, loop.length, not loop.reverse)
    results = scanned(*inputs, **backward._asdict())

    found = {index: results[place] for index, place in step.places.items()}
    given.update(zip(body.outputs[carries:], results[carries:], strict=True))
    for index, term in step.deferred:
        total = _over_all_steps(term, [given[var] for var in term.variables])
        found[index] = found[index] + total if index in found else total
    return [found.get(index) if need else None for index, need in enumerate(needed)]


def _over_all_steps(term: Equation, stacks: list[Value]) -> Value:
    if term.op is contract:
        spec = batch_spec(term.params["spec"], (True, True), summed=True)
        return contract(*stacks, **{**term.params, "spec": spec})
    axes = (0, *[axis + 1 for axis in term.params["axis"]])
    return summed(*stacks, axis=axes, keepdims=False).reshape(term.result.shape)


class _BackwardStep:
    """The body of the backward loop, traced from one forward step and its reverse sweep."""

    def __init__(self, loop: Loop, needed: Sequence[bool], grads: Sequence[Value]) -> None:
        self._tracer = tracer = AbstractTracer()
        #: The variable of the forward body that each of the tracer's stands for.
        self.originals: dict[Var, Var] = {}
        #: The gradient of each result of the forward loop, by the result's position.
        self.seeds: dict[int, Var] = {}
        #: For each operand, the position of its gradient among the results of the backward loop.
        self.places: dict[int, int] = {}
        #: Terms of the gradients of captured operands, to be summed over all steps at once.
        self.deferred: list[tuple[int, Equation]] = []
        shares = self._sweep(loop, needed, grads)
        self._makers = {equation.results[0]: equation for equation in tracer.equations}
        carry, items, captured = loop.split(list(tracer.inputs)[: len(needed)])
        saved = self._drop_forward_work({*carry, *items})
        self._stacked = {*carry, *items, *saved}
        self._stacked.update(var for index, var in self.seeds.items() if index >= loop.carries)

        self.carry, outputs = list[Var](), list[Var]()
        for index, var in enumerate(carry):
            if index in self.seeds:
                self.places[index] = len(outputs)
                self.carry.append(self.seeds[index])
                outputs.append(shares.get(index) or self._zeros(var))
        self._varying = self._stacked | {*self.carry}
        for equation in tracer.equations:
            if not self._varying.isdisjoint(equation.variables):
                self._varying.update(equation.results)
        inputs, extra = {*self._stacked}, list[Var]()
        totals = [(i, shares[i]) for i in range(len(carry + items), len(needed)) if i in shares]
        for index, share in sorted(totals, key=lambda total: -total[1].nbytes):
            terms = [term for term in self._terms(share) if not self._defer(index, term, extra)]
            if terms:
                self.places[index] = len(outputs)
                self.carry.append(total := tracer.new_var(share))
                for term in terms:
                    total = tracer.add(add, (total, term), {}, share, new_leaf())
                outputs.append(total)
        for index in range(len(carry), len(carry + items)):
            if index in shares:
                self.places[index] = len(outputs)
                outputs.append(shares[index])

        self.body = tracer.closed_program([*outputs, *extra], [*self.carry, *inputs, *captured])
        used = {x for equation in self.body.equations for x in equation.variables}
        used.update(self.body.outputs, *[term.variables for _, term in self.deferred])
        self.sequences = sorted(used & inputs, key=lambda var: var.number)
        self.body.inputs = [*self.carry, *self.sequences, *captured]
        self.kept = tuple([self.originals[x] for x in self.sequences if x in saved or x in carry])

    def _sweep(self, loop: Loop, needed: Sequence[bool], grads: Sequence[Value]) -> dict[int, Var]:
        """Trace a step and its gradients. Gives those by the position of their operand."""
        body, tracer, create_graph = loop.body, self._tracer, is_grad_enabled()
        inputs = [placeholder(var, True) for var in body.inputs]
        for x in inputs:
            tracer.add_input(x)
        variables = [*body.inputs, *[var for each in body.equations for var in each.results]]
        with using(observers=(tracer,), records=True), np.errstate(all="ignore"):
            everything = Program(body.inputs, body.equations, variables, body.constants)
            values = dict(zip(variables, replay(everything, inputs), strict=True))
            for original, value in reversed(values.items()):
                if isinstance(value, Tensor):
                    self.originals[tracer.var_of(value)] = original
            seeds = []
            for index, var in enumerate([*body.outputs, *loop.kept]):
                if grads[index] is not None or (
                    index < loop.carries and var.dtype.kind in INEXACT_KINDS
                ):
                    self.seeds[index] = tracer.add_input(seed := placeholder(var, create_graph))
                    if needs_grad(values.get(var)):
                        seeds.append((values[var]._node, seed))
            wanted = {
                x._node: index
                for index, x in enumerate(inputs)
                if x._node is not None and (needed[index] or index < loop.carries)
            }
            found = sweep(add_up(seeds), wanted, create_graph)
        return {wanted[node]: tracer.differentiable_var_of(grad) for node, grad in found.items()}

    def _drop_forward_work(self, varying: set[Var]) -> set[Var]:
        """Leave to the forward loop what differs from step to step, except for views."""
        saved, kept = set[Var](), []
        for equation in self._tracer.equations:
            varies = not varying.isdisjoint(equation.variables)
            varying.update(equation.results * varies)
            is_forward = all(var in self.originals for var in equation.results)
            if varies and is_forward and equation.op.write_back is None:
                saved.update(equation.results)
                self._makers.pop(equation.results[0])
            else:
                kept.append(equation)
        self._tracer.equations = kept
        return saved

    def _zeros(self, like: Var) -> Var:
        var = self._tracer.new_var(like)
        self._tracer.constants[var] = np.zeros(like.shape, like.dtype)
        return var

    def _terms(self, total: Var) -> list[Var]:
        """What `total` is the sum of."""
        terms, pending = [], [total]
        while pending:
            maker = self._makers.get(var := pending.pop())
            types = [(x.shape, x.dtype) for x in maker.variables] if maker else []
            if maker and maker.op is add and types == [(var.shape, var.dtype)] * 2:
                pending += maker.variables
            else:
                terms.append(var)
        return terms

    def _defer(self, index: int, term: Var, outputs: list[Var]) -> bool:
        """Whether to sum `term` after the loop. If so, what that needs is added to `outputs`."""
        maker = self._makers.get(term)
        if maker is None or maker.op not in (contract, summed):
            return False
        new = [var for var in dict.fromkeys(maker.variables) if var not in self._stacked]
        is_cheap = sum(var.nbytes for var in new) <= _WORTH_KEEPING * term.nbytes
        if not is_cheap or not self._varying.issuperset(maker.variables):
            return False
        self.deferred.append((index, maker))
        self._stacked.update(new)
        outputs += new
        return True

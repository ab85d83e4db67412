"""Makes the padded Program from the traces of one function at several lengths.

It is that of the longest trace. Only an op that mixes the elements along a padded axis changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.compiler.capture.guards import same_value
from tinygrad_ko.compiler.padding.layouts import Layout, compact, total, varies
from tinygrad_ko.compiler.padding.masking import Padded, either
from tinygrad_ko.compiler.padding.moves import Mover, Use
from tinygrad_ko.control.scan_gradient import Loop
from tinygrad_ko.control.scanning import scanned
from tinygrad_ko.core.op import Family, Op, registry
from tinygrad_ko.ops import complex_numbers, indexing, reductions, shapes, statistics
from tinygrad_ko.ops.attention import attend, attention_gradients
from tinygrad_ko.ops.contraction import contract, parse
from tinygrad_ko.ops.elementwise import requirement
from tinygrad_ko.ops.windows import windows
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.lengths import CannotVary, Fit


def outline(program: Program) -> tuple[Any, ...]:
    """What the traces of a function must have in common: all but lengths and numbers."""

    def of(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            [(x.number, len(x.shape), x.dtype) if type(x) is Var else type(x) for x in values]
        )

    equations = [
        (x.op.name, of(x.operands), of(x.results), *map(outline, x.bodies))
        for x in program.primitives()
    ]
    return of(program.inputs), of(program.outputs), of([*program.constants]), *equations


class Padder(Mover):
    """`run` gives the padded Program. Its inputs and outputs have their padding at the ends."""

    def __init__(self, traces: Sequence[Program], fit: Fit) -> None:
        super().__init__(traces[0], fit)
        self._traces = zip(*[x.primitives() for x in traces], strict=True)
        self._standing_for: dict[Var, Padded] = {}
        self._merged: dict[Any, Layout] = {}  # the latest layout of an axis, by its lengths
        self._loops: dict[Any, tuple[Program, dict[Var, Var], list[Var]]] = {}
        self._constants = {}
        for variables in zip(*[x.inputs for x in traces], strict=True):
            if len(set(variables)) > 1:
                self._standing_for[variables[0]] = Padded(variables[0], self._compact(variables))
        for var, *values in zip(
            traces[0].constants, *[x.constants.values() for x in traces], strict=True
        ):
            if not all(same_value(values[0], other) for other in values[1:]):
                self._constants[var] = values
        #: The variables whose values depend on a length.
        self.dependent = {*self._standing_for, *self._constants}

    def run(self) -> Program:
        program = super().run()
        program.inputs += self.derived
        if self.emitted and not program.equations:  # the outputs are constants
            program.equations, self.emitted = self.emitted, []
        return program

    def boundary(self, var: Var) -> Var:
        return self.compacted(self._padded(var)).var

    def _with_bodies_rewritten(self, equation: Equation) -> Equation:
        return equation

    def _compact(self, variables: Sequence[Var]) -> tuple[Layout, ...]:
        return self.checked(compact([var.shape for var in variables]))

    def _padded(self, var: Var) -> Padded:
        if var in self._constants:
            self._standing_for[var] = self.varying_constant(var, self._constants.pop(var))
        return self._standing_for.get(var) or Padded(
            var, compact([var.shape] * len(self.fit.sizes))
        )

    def _var(self, var: Var) -> Var:
        return self._padded(var).var if var in self._standing_for or var in self._constants else var

    def rewrite(self, equation: Equation) -> None:
        traces = next(self._traces)
        is_same = all(_is_same(equation, other) for other in traces[1:])
        if not is_same or not self.dependent.isdisjoint(equation.operands):
            self.dependent.update(equation.results)
        if is_same:  # so nothing in it is padded
            inputs = [self._var(x) if type(x) is Var else x for x in equation.operands]
            self.emitted.append(equation._replace(operands=tuple(inputs)))
            return
        op, results = equation.op, zip(*[x.results for x in traces], strict=True)
        try:
            self._standing_for.update((x[0], Padded(x[0], self._compact(x))) for x in results)
            operands = list(map(self._padded, equation.variables))
            use = Use(traces, operands, self._standing_for[equation.results[0]].layouts)
            rule = _RULES.get(op) or _FAMILY_RULES.get(op.family) if op in registry else None
            if rule is None:
                raise CannotVary("cannot run on padded arrays")
            original = equation.results[0]
            result = self._standing_for[original] = rule(self, use)
            if (result.var.shape, result.var.dtype) != (original.shape, original.dtype):
                raise CannotVary("would give another shape or dtype on padded arrays")
        except CannotVary as reason:
            raise CannotVary(f"its {op.name} {reason}") from None
        self._merged.update((total(x), x) for x in result.layouts if len(x) > 1)

    def elementwise(self, use: Use) -> Padded:
        equation, (operands, chosen) = use.longest, self.aligned(use.operands)
        layouts = [chosen.get(axis, x) for axis, x in enumerate(use.layouts, -len(use.layouts))]
        if equation.op is requirement and type(equation.operands[1]) is Var:
            operands[-1] = self.masked(operands[-1], range(len(operands[-1].layouts)), True)
        elif not all(same_value(equation.params, other.params) for other in use.traces[1:]):
            raise CannotVary("has a parameter that follows from a length")
        result = self.repeat(use, operands, layouts)
        emitted = self.emitted.pop()
        inputs, dtypes = list(emitted.operands), [x.var.dtype for x in operands]
        for i, values in enumerate(zip(*[x.operands for x in use.traces], strict=True)):
            if type(values[0]) is not Var and not same_value(values[1:], values[:-1]):
                inputs[i] = self.number(values, np.result_type(*dtypes, values[0]))
        self.emitted.append(emitted._replace(operands=tuple(inputs)))
        return result

    def by_parts(self, use: Use) -> Padded:
        """For the parts of complex numbers, which at most add or drop a last axis."""
        (x,) = use.operands
        return self.repeat(
            use, [x], (x.layouts + use.layouts[len(x.layouts) :])[: len(use.layouts)]
        )

    def broadcast(self, use: Use) -> Padded:
        """A repeated axis suits any layout, so it takes the one that it is likely to meet."""
        (x,) = use.operands
        own = dict(enumerate(x.layouts, -len(x.layouts)))
        layouts = [
            own[axis] if varies(*own.get(axis, ())) else self._merged.get(total(layout), layout)
            for axis, layout in enumerate(use.layouts, -len(use.layouts))
        ]
        return self.repeat(use, [x], layouts)

    def reduction(self, use: Use) -> Padded:
        (x,), params = use.operands, use.longest.params
        x = self.masked(x, params["axis"], _identity(use.longest.op, x.var.dtype))
        one = ((1,) * len(use.traces),)
        layouts = [one if i in params["axis"] else layout for i, layout in enumerate(x.layouts)]
        kept = [y for i, y in enumerate(layouts) if params["keepdims"] or i not in params["axis"]]
        return self.repeat(use, [x], kept)

    def accumulation(self, use: Use) -> Padded:
        x = self.compacted(use.operands[0], [use.longest.params["axis"]])
        return self.repeat(use, [x], x.layouts)

    def sorting(self, use: Use) -> Padded:
        """The order is stable, so padding with the last of all values stays at the end."""
        axes, dtype = [use.longest.params["axis"]], use.operands[0].var.dtype
        last = _identity(reductions.smallest, dtype) if dtype.kind in "biu" else math.nan
        x = self.masked(self.compacted(use.operands[0], axes), axes, last)
        return self.masked(self.repeat(use, [x], x.layouts), axes, 0)  # a NaN would set the alarm

    def contraction(self, use: Use) -> Padded:
        *labels, out = parse(use.longest.params["spec"])
        operands, chosen = self.aligned(use.operands, labels)
        for i in range(1 if use.longest.params.get("zero_wins") else 2):
            summed = [axis for axis, label in enumerate(labels[i]) if label not in out]
            operands[i] = self.masked(operands[i], summed, 0)
        return self.repeat(use, operands, [*map(chosen.get, out, use.layouts)])

    def attention(self, use: Use) -> Padded:
        """A further mask hides the padded keys, and padded queries get a gradient of zero."""
        if not all(x.params == use.longest.params for x in use.traces):
            raise CannotVary("has a parameter that follows from a length")
        operands, given = (
            list(map(self.compacted, use.operands)),
            2 * (use.longest.op is not attend),
        )
        for i in range(given):
            operands[i] = self.masked(operands[i], range(len(use.layouts) - 1), 0)
        *_, keys, features = operands[given + 1].layouts
        if varies(*features, *operands[given + 2].layouts[-1]):
            raise CannotVary("has features whose number varies")
        inputs = [x.var for x in operands]
        if varies(*keys):
            inputs.append(self.one(lambda x: x[(None,) * (len(use.layouts) - 1)], self.mask(keys)))
        self.emitted.append(use.longest._replace(operands=tuple(inputs), nodes=()))
        return Padded(use.longest.results[0], use.layouts)

    def scan(self, use: Use) -> Padded:
        """In a padded step, the carry stays as it is."""
        loop, steps = Loop(**use.longest.params), (tuple(use.param("length")),)
        key = loop.body, loop.carries, loop.sequences, steps
        if key not in self._loops:  # loops that share a body are lowered as one
            self._loops[key] = self._padded_body(use.param("body"), loop, varies(*steps))
        body, names, derived = self._loops[key]
        carry, sequences, captured = loop.split([self.compacted(x).var for x in use.operands])
        sequences += [self.mask(steps)] if varies(*steps) else []
        kept = tuple([names[var] for var in loop.kept])
        params = loop._replace(body=body, sequences=len(sequences), kept=kept)._asdict()
        operands = (*carry, *sequences, *captured, *derived)
        self.emitted.append(Equation(scanned, operands, params, use.longest.results))
        return Padded(use.longest.results[0], use.layouts)

    def _padded_body(
        self, bodies: Sequence[Program], loop: Loop, skips: bool
    ) -> tuple[Program, dict[Var, Var], list[Var]]:
        """The body; what stands for its variables; and the derived inputs that it takes last."""
        users = [x.params for x in self.program.primitives() if x.params.get("body") is loop.body]
        kept = [var for params in users for var in params["kept"]]
        traces = []
        for body in bodies:
            made = [var for equation in body.primitives() for var in equation.results]
            own = {var.number: var for var in (*body.inputs, *made)}
            ends = [*body.outputs, *[own[var.number] for var in kept]]
            traces.append(Program(body.inputs, body.equations, ends, body.constants))
        inner = Padder(traces, self.fit)
        padded = inner.run()
        equations, ends, inner.emitted = padded.primitives(), padded.outputs, []
        carry, items, captured = loop.split(padded.inputs)
        if skips:
            items.append(is_true := inner.new_var((), np.dtype(bool)))
            pairs = zip(ends, carry, strict=False)
            ends[: loop.carries] = [inner.one(either, is_true, new, old) for new, old in pairs]
        # What is both the next carry and an output stays one variable, and so is stored once.
        names = dict(zip(traces[0].outputs[::-1], ends[::-1], strict=True))
        names |= {var: var for var in loop.body.inputs}
        outputs = ends[: loop.carries] + [names[var] for var in loop.body.outputs[loop.carries :]]
        inputs, equations = [*carry, *items, *captured], equations + inner.emitted
        derived = list(map(self.derive, inner.derived.values()))
        return Program(inputs, equations, outputs, inner.constants), names, derived


def _is_same(a: Equation, b: Equation) -> bool:
    if a.op is not b.op or a.results != b.results:
        return False
    same_operands = a.operands == b.operands or same_value(a.operands, b.operands)
    return same_operands and (not a.params or same_value(a.params, b.params))


def _identity(op: Op, dtype: np.dtype[Any]) -> Any:
    """The value that leaves a reduction as it is."""
    if op in (reductions.summed, reductions.multiplied):
        return op is reductions.multiplied
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if op is reductions.largest else np.iinfo(dtype).max
    if dtype.kind == "b":
        return op is reductions.smallest
    return -math.inf if op is reductions.largest else math.inf


_Rule = Callable[[Padder, Use], Padded]
_FAMILY_RULES: dict[Family, _Rule] = {
    Family.ELEMENTWISE: Padder.elementwise,
    Family.REDUCTION: Padder.reduction,
}
_RULES: dict[Op, _Rule] = {
    shapes.reshaped: Padder.reshape,
    shapes.transposed: Padder.transpose,
    shapes.broadcast: Padder.broadcast,
    shapes.sliced: Padder.index,
    shapes.embed: Padder.embed,
    shapes.concatenated: Padder.concatenate,
    shapes.with_slice: Padder.assign,
    indexing.gather: Padder.gather,
    indexing.scatter_add: Padder.scatter_add,
    indexing.scatter: Padder.scatter,
    windows: Padder.windows,
    contract: Padder.contraction,
    attend: Padder.attention,
    attention_gradients: Padder.attention,
    scanned: Padder.scan,
    reductions.running_sum: Padder.accumulation,
    reductions.running_product: Padder.accumulation,
    statistics.order_of: Padder.sorting,
    statistics.ordered: Padder.sorting,
    complex_numbers.real_part: Padder.by_parts,
    complex_numbers.imaginary_part: Padder.by_parts,
    complex_numbers.as_pairs: Padder.by_parts,
    complex_numbers.from_pairs: Padder.by_parts,
}

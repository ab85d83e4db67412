"""Lowers `scan`, `while_loop` and `cond` to loops over statements.

A body is lowered once. It reads and writes *windows*: buffers that move along a sequence with
each step, or that alternate between two places, as a carry does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tinygrad_ko.compiler.ir import BOOL, MOVING, Buffer, Repeat, Statement, View, Window
from tinygrad_ko.compiler.lower.simplify import simplify
from tinygrad_ko.control.branches import chosen, repeated_while
from tinygrad_ko.control.scan_gradient import Loop
from tinygrad_ko.control.scanning import scanned
from tinygrad_ko.program.ir import Equation, Program, Var, needed_for

if TYPE_CHECKING:
    from tinygrad_ko.compiler.lower.primitives import Lowering


class _Body:
    """One loop while it is being lowered."""

    def __init__(self, outer: Lowering, program: Program, name: str) -> None:
        self.outer, self.program, self.name = outer, program, name
        self.views: dict[Var, View] = {}
        self.windows: list[Window] = []

    def read(self, var: Var, first: View, step: int, alternates: bool = False) -> None:
        """Have `var` be `first` at the first step, and `step` elements further at each next one."""
        self.views[var] = first
        if step and first.size:
            low, high = first.bounds()
            buffer = Buffer(first.dtype, high - low, external=MOVING)
            self.windows.append(Window(buffer, first.buffer, low, step, alternates))
            self.views[var] = first._replace(buffer=buffer, offset=first.offset - low)

    def lower(self, outputs: Sequence[Var], trips: int) -> None:
        """Make the statements that compute `outputs`."""
        moving = {window.buffer for window in self.windows}
        invariant = [var for var, view in self.views.items() if view.buffer not in moving]
        self.inner = self.outer.nested(self.program, self.views, outputs, invariant, trips)
        self._made = {x.buffer for statement in self.inner.statements for x in statement.targets}

    def order_of(self, var: Var) -> tuple[int, ...]:
        """The order of the axes in which `var` can be stored without a copy, if there is one."""
        return self.inner.view_of(var).order()

    def write(self, var: Var, first: View, step: int, alternates: bool = False) -> None:
        """Have each step leave `var` in a dense place, as `read` would find it."""
        if not first.size:
            return
        view, order = self.inner.view_of(var), first.order()
        fits = view.permuted(order).is_whole() and view.buffer in self._made
        if not fits or view.buffer.external is not None:
            view = self.inner.empty(view.shape, view.dtype, order)
            self.inner.write(view, self.inner.view_of(var))
        view.buffer.external = MOVING
        self.windows.append(Window(view.buffer, first.buffer, first.offset, step, alternates, True))

    def finish(self, trips: int, condition: Buffer | None = None, hoists: bool = True) -> None:
        """Add the loop to the enclosing statements, after the work that no step changes."""
        if hoists:
            self.inner.statements = self._hoist(self.inner.statements)
        alarm, statements = self.outer.alarm, simplify(self.inner)
        written = {x.buffer for statement in statements for x in statement.targets}
        own = written | {window.buffer for window in self.windows}
        read = [x.buffer for s in statements for x in s.sources if x.buffer.home()[0] not in own]
        read = [buffer for buffer in read if buffer not in own]
        read += [window.whole for window in self.windows if not window.writes]
        targets = [window.whole for window in self.windows if window.writes]
        targets += [alarm] * (alarm in written or not targets)
        first, *others = map(_whole, dict.fromkeys(targets))
        sources = tuple(map(_whole, dict.fromkeys(read)))
        repeat = Repeat(statements, self.windows, trips, condition)
        loop = Statement("loop", self.name, first, sources, self.outer.call, repeat, (*others,))
        self.outer.statements.append(loop)

    def _hoist(self, statements: list[Statement]) -> list[Statement]:
        varying, count = {self.outer.alarm, *[window.buffer for window in self.windows]}, -1
        while count != len(varying):  # a buffer with several writers varies if any of them does
            count = len(varying)
            for statement in statements:
                if any(x.buffer in varying for x in (*statement.sources, *statement.targets)):
                    varying.update(x.buffer for x in statement.targets)
        self.outer.statements += [s for s in statements if s.target.buffer not in varying]
        return [s for s in statements if s.target.buffer in varying]


def _whole(buffer: Buffer) -> View:
    return View.of(buffer, (buffer.size,))


def _stack(outer: Lowering, var: Var, length: int, order: Sequence[int] | None = None) -> View:
    axes = None if order is None else (0, *[axis + 1 for axis in order])
    return outer.empty((length, *var.shape), var.dtype, axes)


def _alternating(body: _Body, var: Var, first: View) -> View:
    """Two places for a carry, which each step reads and writes in turn."""
    places = _stack(body.outer, var, 2)
    body.outer.write(places.sliced((0,)), first)
    body.read(var, places.sliced((0,)), places.strides[0], alternates=True)
    return places


def stacked_variables(equation: Equation) -> list[Var]:
    """The variable of a scan's body behind each result that is stacked over the steps."""
    loop = Loop(**equation.params)
    return [*loop.body.outputs[loop.carries :], *loop.kept]


def lower_scan(outer: Lowering, equation: Equation, operands: list[View]) -> list[View | None]:
    """A loop that is run again only to keep more values is lowered once, with all of them."""
    loop = Loop(**equation.params)
    key = (loop.body, *operands, loop.carries, loop.sequences, loop.length, loop.reverse)
    if key not in outer.made:
        alike = [x for x in outer.equations if x.params.get("body") is loop.body]
        last = {i for x in alike for i in range(loop.carries) if outer.uses[x.results[i]]}
        pairs = [zip(x.results[loop.carries :], stacked_variables(x), strict=True) for x in alike]
        stacked = {var: None for each in pairs for result, var in each if outer.uses[result]}
        outer.made[key] = _scan(outer, loop, operands, last, list(stacked))
    last_carry, stacks = outer.made[key]
    return [
        *map(last_carry.get, range(loop.carries)),
        *map(stacks.get, stacked_variables(equation)),
    ]


def _live_carries(body: Program, carries: int, wanted: set[int], others: list[Var]) -> list[int]:
    """The positions in the carry that `wanted` ones, and the variables `others`, depend on."""
    primitives, live = body.primitives(), None
    while live != wanted:
        live = wanted
        ends = [*[body.outputs[i] for i in live], *others]
        used = {*ends, *[x for each in needed_for(ends, primitives, True) for x in each.variables]}
        wanted = live | {i for i in range(carries) if body.inputs[i] in used}
    return sorted(wanted)


def _scan(
    outer: Lowering, loop: Loop, operands: list[View], last: set[int], stacked: list[Var]
) -> tuple[dict[int, View], dict[Var, View]]:
    program, length, body = loop.body, loop.length, _Body(outer, loop.body, "scan")
    live = _live_carries(program, loop.carries, last, stacked)
    in_time = (slice(None, None, -1 if loop.reverse else 1),)
    stacks: dict[Var, View] = {}
    _, sequences, captured = loop.split(list(zip(program.inputs, operands, strict=True)))
    body.views.update(captured)
    for var, view in sequences:
        body.read(var, view.sliced(in_time).sliced((0,)), view.sliced(in_time).strides[0])
        stacks[var] = view

    places, last_carry = {}, {}
    for index in live:
        before, after = program.inputs[index], program.outputs[index]
        if before in stacked or after in stacked:  # one run of all its values serves each purpose
            history = _stack(outer, before, length + 1).sliced(in_time)
            outer.write(history.sliced((0,)), operands[index])
            body.read(before, history.sliced((0,)), history.strides[0])
            places[index] = history.sliced((1,)), history.strides[0], False
            stacks[before] = history.sliced((slice(-1),)).sliced(in_time)
            stacks.setdefault(after, history.sliced((slice(1, None),)).sliced(in_time))
            last_carry[index] = history.sliced((-1,))
        else:
            both = _alternating(body, before, operands[index])
            places[index] = both.sliced((1,)), -both.strides[0], True
            last_carry[index] = both.sliced((length % 2,))

    body.lower([*[program.outputs[index] for index in live], *stacked], length)
    for index in live:
        body.write(program.outputs[index], *places[index])
    for var in stacked:
        if var not in stacks:
            stacks[var] = _stack(outer, var, length, body.order_of(var))
            steps = stacks[var].sliced(in_time)
            body.write(var, steps.sliced((0,)), steps.strides[0])
    body.finish(length)
    return last_carry, stacks


def lower_while(outer: Lowering, equation: Equation, operands: list[View]) -> list[View | None]:
    program, condition = equation.params["body"], equation.params["condition"]
    body, count = _Body(outer, program, "while_loop"), len(program.outputs)
    body.views.update(zip(program.inputs[count:], operands[count:], strict=True))
    pairs = zip(program.inputs[:count], operands, strict=False)
    places = [_alternating(body, var, first) for var, first in pairs]
    body.lower(program.outputs, 2)
    for var, both in zip(program.outputs, places, strict=True):
        body.write(var, both.sliced((1,)), -both.strides[0], alternates=True)
    body.finish(2**62, body.views[program.inputs[condition]].buffer)
    # The last carry is in the place whose condition is false.
    is_second = places[condition].sliced((0,))
    return [
        outer.map("where", both.dtype, is_second, both.sliced((1,)), both.sliced((0,)))
        if both.size
        else both.sliced((0,))
        for both in places
    ]


def lower_cond(outer: Lowering, equation: Equation, operands: list[View]) -> list[View | None]:
    """Each branch is a loop of at most one step, and both write to the same places."""
    results = {
        i: outer.empty(x.shape, x.dtype) for i, x in enumerate(equation.results) if outer.uses[x]
    }
    for name, taken in (("if_true", True), ("if_false", False)):
        program = equation.params[name]
        body = _Body(outer, program, "cond")
        holds = outer.map(
            "where", BOOL, operands[0], outer.constant(taken), outer.constant(not taken)
        )
        body.windows.append(Window(Buffer(BOOL, 1, external=MOVING), holds.buffer, 0, 0, False))
        body.views.update(zip(program.inputs, operands[1:], strict=True))
        body.lower([program.outputs[index] for index in results], 1)
        for index, place in results.items():
            body.write(program.outputs[index], place, 0)
        body.finish(1, body.windows[0].buffer, hoists=False)
    return list(map(results.get, range(len(equation.results))))


LOOPS = {scanned: lower_scan, repeated_while: lower_while, chosen: lower_cond}

"""Runs a function twice. What both runs share is state; what differs cannot be compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture.guards import Guards, role_of, same_array, same_atom
from tinygrad_ko.compiler.capture.numbers import Number
from tinygrad_ko.compiler.capture.places import Place
from tinygrad_ko.compiler.capture.reads import Reads
from tinygrad_ko.compiler.capture.trace import JitError, MustRunEagerly, Source, Trace
from tinygrad_ko.core.modes import observing
from tinygrad_ko.core.node import ancestors
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array
from tinygrad_ko.program.ir import Equation, Program, Var, renamed
from tinygrad_ko.program.trace import without_values

_ADVICE = (
    "Compiled code repeats only the Tensor ops of one call. Draw random numbers with tk.random, "
    "pass what varies as an argument, and keep state in Tensors that exist before the call, "
    "changed by `t.data = ...`; do the rest outside the function."
)


class Call(NamedTuple):
    """A function with its arguments. Those at `varying`, and the values at `places`, are inputs."""

    function: Callable[..., Any]
    leaves: list[Any]
    structure: trees.Structure
    varying: list[int]
    places: list[Place]
    follows_live: bool

    def inputs(self) -> list[Any]:
        return [self.leaves[i] for i in self.varying] + [p.container[p.key] for p in self.places]


class Effect(NamedTuple):
    """What the function leaves behind in a Tensor, or in the input at a position."""

    kind: str  # "data", "in place" or "grad"
    holder: Tensor | int
    var: Var | None


@dataclass
class Outcome:
    """What one trial run did."""

    trace: Trace
    stand_ins: list[Tensor] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # variables, and values that are not Tensors
    structure: trees.Structure = trees.LEAF
    differentiable: dict[int, bool] = field(default_factory=dict)  # by result; False: refuses
    number_results: list[int] = field(default_factory=list)
    tracked_state: list[Tensor] = field(default_factory=list)


@dataclass
class Capture:
    """All that is needed to compile a call, and to know when the code applies again."""

    call: Call
    program: Program
    guards: Guards
    sources: list[Source]  # one for each of `program.inputs`
    grads_read: dict[Tensor | int, bool]  # whether each gradient was there
    peeked: dict[Tensor, Array]
    effects: list[Effect]
    results: list[Any]
    structure: trees.Structure
    differentiable: dict[int, bool]
    number_results: list[int]  # the positions of those that eager mode gives as Python numbers
    gives_arrays: bool

    def forget_arguments(self) -> None:
        """Let go of the traced call's arrays, which may be views of a whole data set."""
        self.call.leaves.clear()


def capture(attempts: Sequence[Call]) -> Capture:
    """Trace the first of `attempts` that can be traced, leaving all Tensors as they were.

    Each attempt treats fewer numbers as inputs, since a function may need one as a plain number.
    """
    for call in attempts[:-1]:
        trace = Trace(call.follows_live)
        try:
            return _capture(call, trace)
        except Exception:
            has_numbers = any(type(value) in (int, float) for value in call.inputs())
            if not (has_numbers or call.places or trace.numbers):
                raise
    return _capture(attempts[-1], Trace(attempts[-1].follows_live))


def _capture(call: Call, trace: Trace, may_retry: bool = True) -> Capture:
    second = Trace(call.follows_live, trace)
    try:
        return _compare_trials(call, trace, second, may_retry)
    except BaseException:
        for each in (trace, second):  # the function may have stored a placeholder somewhere
            with suppress(Exception), np.errstate(all="ignore"):
                each.evaluate()
        raise


def _compare_trials(call: Call, trace: Trace, second_trace: Trace, may_retry: bool) -> Capture:
    reads = Reads()
    with reads.watching():
        first = _trial(call, trace, [])
    lives = [Place(*source.holder) for source in first.trace.sources if source.kind == "live"]
    guards = Guards(reads, {place.identity for place in call.places + lives})
    guards.watch(call.function, getattr(call.function, "__name__", "the function"))
    for position, leaf in enumerate(call.leaves):
        if position not in call.varying:
            guards.watch(leaf, f"argument {position}")
    if trace.lacks_values(list(guards.tensors)):  # the first call filled a cache
        trace.evaluate()
    with np.errstate(all="ignore"):
        second = _trial(call, second_trace, lives)

    for tensor, array in trace.written.items():
        if trace.is_new(tensor) and tensor not in second.trace.written:
            tensor._array = array  # a table that the first call made and filled stays filled
            if tensor in guards.tensors and trace.lacks_values([tensor]):
                trace.evaluate()

    name = getattr(call.function, "__name__", type(call.function).__name__)
    if reads.used_threads:
        raise JitError(f"{name} hands work to another thread, where jit cannot see its ops.")
    if generator := guards.generator_used():
        raise JitError(f"{name} draws from {generator}, which jit would freeze. {_ADVICE}")
    if broken := guards.broken():
        raise JitError(f"{name} changes Python state: {broken[0].subject}. {_ADVICE}")
    if difference := _difference(first, second):
        if may_retry and _work(trace) == _work(second.trace):
            trace.evaluate()  # it may have filled a cache
            return _capture(call, Trace(call.follows_live), False)
        raise JitError(f"Two runs of {name} from the same state differ in {difference}. {_ADVICE}")
    return _combine(call, guards, first, second)


def _work(trace: Trace) -> tuple[int, list[str]]:
    """How many writes to older Tensors a run made, and the ops that depend on its arguments."""
    dependent = {source.var for source in trace.sources if source.kind == "argument"}
    names = []
    for equation in trace.primitives:
        if any(type(x) is Var and x in dependent for x in equation.operands):
            dependent.update(equation.results)
            names.append(equation.op.name)
    return sum(n for tensor, n in trace.write_counts.items() if not trace.is_new(tensor)), names


def _trial(call: Call, trace: Trace, lives: Sequence[Place]) -> Outcome:
    outcome, leaves = Outcome(trace), list(call.leaves)
    for position, value in enumerate(call.inputs()):
        stand_in = trace.stand_in(value, "argument", position)
        if isinstance(value, Tensor):
            stand_in.requires_grad_(value.requires_grad)._grad = value._grad
        outcome.stand_ins.append(stand_in)
    for index, stand_in in zip(call.varying, outcome.stand_ins, strict=False):
        leaves[index] = stand_in
    args, kwargs = call.structure.build(leaves)
    # A live number is replaced where it is kept, so that reading it directly cannot go stale.
    replacements = outcome.stand_ins[len(call.varying) :]
    replacements += [live for place in lives if (live := trace.live(*place)) is not None]
    originals = [(place, place.container[place.key]) for place in [*call.places, *lives]]
    try:
        for (place, _), replacement in zip(originals, replacements, strict=True):
            place.container[place.key] = replacement
        with observing(trace):
            _note_outcome(outcome, call.function(*args, **kwargs))
        for (place, _), replacement in zip(originals, replacements, strict=True):
            if place.container[place.key] is not replacement:
                raise JitError(f"The function assigns to {place.key!r}. {_ADVICE}")
    finally:
        trace.restore()
        for place, original in originals:
            place.container[place.key] = original
    return outcome


def _note_outcome(outcome: Outcome, result: Any) -> None:
    trace = outcome.trace
    positions: dict[Tensor, int] = {tensor: i for i, tensor in enumerate(outcome.stand_ins)}
    leaves, outcome.structure = trees.flatten(result)
    outcome.results = [trace.var_of(x) if isinstance(x, Tensor) else x for x in leaves]
    outcome.number_results = [i for i, x in enumerate(leaves) if type(x) is Number]
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and _has_whole_graph(leaf):
            assert leaf._node is not None
            nodes = ancestors([leaf._node])
            observed = any(node.op and (node.hooks or node.owner) for node in nodes)
            updated = any(node.owner and node.owner() in trace.written for node in nodes)
            outcome.differentiable[index] = not observed and not updated
    for tensor in list(trace.written):
        kind = "in place" if tensor in trace.written_in_place else "data"
        outcome.effects.append(Effect(kind, positions.get(tensor, tensor), trace.var_of(tensor)))
        if not tensor.is_leaf and _has_whole_graph(tensor):
            outcome.tracked_state.append(tensor)
    for tensor in list(trace.grads_touched):
        grad, read = tensor.grad, trace.grads_read.get(tensor, tensor)
        if grad is not read or (grad is not None and grad in trace.written):
            var = None if grad is None else trace.var_of(grad)
            outcome.effects.append(Effect("grad", positions.get(tensor, tensor), var))


def _has_whole_graph(tensor: Tensor) -> bool:
    if tensor._node is None or not tensor.requires_grad:
        return False
    return not any(node.released for node in ancestors([tensor._node]))


def _same_value(a: Any, b: Any) -> bool:
    """Whether two static parameters or results are alike, though perhaps made twice."""
    if a is b:
        return True
    if type(a) is type(b) is Program:
        return a.is_like(b)
    if type(a) is type(b) is Var:
        return a == b
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return same_array(a, b)
    if type(a) is type(b) and isinstance(a, dict):
        return list(a) == list(b) and all(_same_value(a[key], b[key]) for key in a)
    if type(a) is type(b) and isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same_value, a, b))
    return not isinstance(a, Tensor) and same_atom(a, b)


def _first_equation_difference(
    first: Sequence[Equation], second: Sequence[Equation], same: Any
) -> str:
    for a, b in zip(first, second, strict=False):
        operands = tuple([same.get(x, x) if type(x) is Var else x for x in a.operands])
        if a.op.name != b.op.name:
            return f"their ops: {a.op.name}, then {b.op.name}"
        if operands != b.operands and not _same_value(operands, b.operands):
            return f"the inputs of {a.op.name}"
        if not _same_value(a.params, b.params) and not any(map(callable, a.params.values())):
            return f"the parameters of {a.op.name}"
        same.update(zip(a.results, b.results, strict=False))
    return "" if len(first) == len(second) else "the number of their ops"


def _paired_sources(first: Outcome, second: Outcome) -> list[tuple[Source, Source]]:
    # The second run meets its live numbers at the start; apart from that, the order is the same.
    ordered = [sorted(run.trace.sources, key=lambda s: s.kind != "live") for run in (first, second)]
    return list(zip(*ordered, strict=False))


def _difference(first: Outcome, second: Outcome) -> str:
    pairs = _paired_sources(first, second)
    same = {a.var: b.var for a, b in pairs}
    if difference := _first_equation_difference(
        first.trace.primitives, second.trace.primitives, same
    ):
        return difference
    if len(first.trace.sources) != len(second.trace.sources):
        return "the Tensors that they use"
    for a, b in pairs:
        is_state = a.kind == "tensor" and a.holder is b.holder
        if a.kind != b.kind or not (is_state or _same_value(a.array, b.array)):
            return f"an array of shape {b.var.shape}"
    results = [same.get(x) if type(x) is Var else x for x in first.results]
    if first.structure != second.structure or not _same_value(results, second.results):
        return "their results, which may be Tensors and constants in lists, tuples and dicts"
    return ""


def _combine(call: Call, guards: Guards, first: Outcome, second: Outcome) -> Capture:
    trace = second.trace
    for position, value in enumerate(call.inputs()):
        in_a_graph = isinstance(value, Tensor) and role_of(value._node) not in ((), (True,))
        if in_a_graph and second.stand_ins[position] in trace.grads_touched:
            raise MustRunEagerly("its backward pass goes on into the graph of an argument")
    positions: dict[Tensor, int] = {tensor: i for i, tensor in enumerate(second.stand_ins)}
    earlier = {s.holder for s in first.trace.sources if s.kind == "tensor"}
    earlier.update(first.trace.written, first.trace.grads_touched)
    if any(tensor in earlier or tensor in positions for tensor in second.tracked_state):
        raise MustRunEagerly("it stores a value that is still to be differentiated in a Tensor")

    program, sources, aliases = Program([], [], []), [], dict[Var, Var]()
    for source in trace.sources:
        if source.kind == "array" or (source.kind == "tensor" and source.holder not in earlier):
            if source.twin is not None:
                aliases[source.var] = aliases.get(source.twin, source.twin)
            else:
                assert source.array is not None
                program.constants[source.var] = source.array
            continue
        if source.var in trace.tested:
            guards.keep_truth(Place(*source.holder))
        if source.kind == "tensor":
            program.state.append(source.var)
            guards.watch(source.holder, source.holder.name or "a Tensor")
        if source.kind == "grad":
            source = source._replace(holder=positions.get(source.holder, source.holder))
        sources.append(source._replace(array=None))
        program.inputs.append(source.var)

    guards.keep_dtypes(but={source.holder for source in sources if source.kind == "tensor"})
    effects = [e for e in second.effects if isinstance(e.holder, int) or e.holder in earlier]
    for tensor, (_, message) in trace.peeked.items():
        if tensor in earlier and tensor in trace.written:
            raise JitError(message)
    program.outputs = [x for x in second.results if type(x) is Var]
    program.outputs += [effect.var for effect in effects if effect.var is not None]
    program.outputs = [aliases.get(var, var) for var in program.outputs]
    program.equations = without_values(renamed(trace.equations, aliases), program.outputs)
    grads_read = {
        positions.get(tensor, tensor): grad is not None
        for tensor, grad in trace.grads_read.items()
        if tensor in positions or tensor in earlier
    }
    uses_tensors = trace.made_tensors or any(isinstance(leaf, Tensor) for leaf in call.leaves)
    return Capture(
        call,
        program,
        guards,
        sources,
        grads_read,
        {tensor: tensor._array for tensor in trace.peeked if tensor in earlier},
        effects,
        [aliases.get(x, x) if type(x) is Var else x for x in second.results],
        second.structure,
        second.differentiable,
        second.number_results,
        gives_arrays=not uses_tensors and not any(s.kind == "tensor" for s in sources),
    )

"""Runs a function twice. The Tensors that both trials use are state; the rest must be alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture.errors import JitError, MustRunEagerly, NeedsPlainValues
from tinygrad_ko.compiler.capture.guards import Guards, role_of, same_value
from tinygrad_ko.compiler.capture.measuring import MeasuringScript
from tinygrad_ko.compiler.capture.trace import Branch, Source, Trace
from tinygrad_ko.compiler.capture.trials import ADVICE, Call, Computed, Effect, Trial, trial_lock
from tinygrad_ko.control.branches import repeated_while
from tinygrad_ko.core.op import registry
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array
from tinygrad_ko.program.ir import Equation, Program, Var, renamed
from tinygrad_ko.program.lengths import CannotVary
from tinygrad_ko.program.trace import without_values

if TYPE_CHECKING:
    from tinygrad_ko.compiler.padding.program import PaddedProgram


@dataclass
class Capture:
    """All that is needed to compile a call, and to know when the code applies again."""

    call: Call
    #: Its outputs are the results that are variables, those of the effects, and of the branches.
    program: Program
    guards: Guards
    statements: list[str]  # the launcher's arithmetic on symbols, with the conditions on them
    symbolic_arrays: list[str]
    sources: list[Source]  # one for each of `program.inputs`
    grads_read: dict[Tensor | int, bool]  # whether each gradient was there
    concretized: dict[Tensor, Array]
    effects: list[Effect]
    branches: list[Branch]
    results: list[Any]
    structure: trees.Structure
    subclasses: dict[int, type[Tensor]]
    differentiable: dict[int, bool]
    finds_tensors: bool  # or makes them, apart from those among its arguments
    gives_arrays: bool
    #: The variables that depend on no input, and whose values Python saw.
    constants_read: set[Var]
    measuring: MeasuringScript | None
    padding: PaddedProgram | None = None
    #: For an output that is a gradient left as rows, the outputs with their values and indices.
    sparse_gradients: dict[int, list[int]] = field(default_factory=dict)

    @property
    def result_count(self) -> int:
        """How many of the Program's outputs are the function's results."""
        return sum(type(result) is Var for result in self.results)

    def effect_outputs(self) -> dict[int, Effect]:
        """The effects that store a value, by the position of that among the Program's outputs."""
        return dict(enumerate([x for x in self.effects if x.var is not None], self.result_count))

    def branch_outputs(self) -> dict[int, Branch]:
        """The branches, by the position of their conditions among the Program's outputs."""
        return dict(enumerate(self.branches, self.result_count + len(self.effect_outputs())))

    def forget_arguments(self) -> None:
        """Let go of the traced call's arrays, which may be views of a whole data set."""
        self.call.leaves.clear()
        self.sources = [source._replace(array=None) for source in self.sources]


#: Makes another Capture from one, with the help of a function that traces on other leaves.
Extension = Callable[[Capture, Callable[[list[Any]], Capture]], Capture]


def capture(attempts: Sequence[Call], extend: Extension | None = None) -> Capture:
    """Trace the first of `attempts` that can be traced, leaving all Tensors as they were.

    Each attempt has fewer stand-ins, since a function may need a plain value for one.
    """
    with trial_lock.held():
        for call in attempts[:-1]:
            try:
                return _capture(call, extend)
            except (Exception, NeedsPlainValues) as error:
                if type(error) is CannotVary:
                    raise
        try:
            return _capture(attempts[-1], extend)
        except NeedsPlainValues:
            raise MustRunEagerly("it uses a value that an earlier trace left behind") from None


def _capture(call: Call, extend: Extension | None) -> Capture:
    trials = [Trial(call, None)]
    try:
        trials[0].run()
        for may_retry in (True, False):
            first = trials[-1]
            trials.append(second := Trial(call, first))
            with np.errstate(all="ignore"):
                second.run()
            _keep_what_was_filled(first.trace, second.trace)
            _refuse_changes(first, second)
            if not (difference := _difference(first, second)):
                break
            if not may_retry or _work(first.trace) != _work(second.trace):  # else it filled a cache
                raise JitError(
                    f"Two runs of {call.name} from the same state differ in {difference}. {ADVICE}"
                )
        captured = _combine(first, second)
        if extend is not None:
            captured = extend(captured, functools.partial(_probe, first))
        for trial in trials:
            trial.trace.forget_values()
        return captured
    except BaseException:
        for trial in reversed(trials):
            _take_back(trial)
        raise


def _probe(first: Trial, leaves: list[Any]) -> Capture:
    trial = Trial(first.call._replace(leaves=leaves), first)
    try:
        with np.errstate(all="ignore"):
            trial.run()
        _refuse_changes(first, trial)
        if trial.guards.has_caches:
            _take_back(trial)
        return _combine(first, trial)
    except BaseException:
        _take_back(trial)
        raise
    finally:
        trial.trace.forget_values()


def _take_back(trial: Trial) -> None:
    trial.guards.undo()
    if trial.guards.has_caches:  # which cannot be undone, and may hold a placeholder
        with suppress(Exception), np.errstate(all="ignore"):
            trial.trace.evaluate()


def _keep_what_was_filled(first: Trace, second: Trace) -> None:
    """A table or a cache that the first call made and filled keeps its values."""
    for tensor, array in first.written.items():
        if first.is_new(tensor) and tensor not in second.written:
            tensor._array = array
    if first.lacks_values(list(second.guards.tensors)):
        first.evaluate()


def _refuse_changes(first: Trial, second: Trial) -> None:
    name = first.call.name
    if generator := first.guards.generator_used() or second.guards.generator_used():
        raise JitError(f"{name} draws from {generator}, which jit would freeze. {ADVICE}")
    if broken := second.guards.broken():
        raise JitError(f"{name} changes Python state: {broken[0].subject}. {ADVICE}")


def _work(trace: Trace) -> tuple[int, list[str]]:
    """How many writes to older Tensors a run made, and the ops that depend on its arguments."""
    dependent = {source.var for source in trace.sources if source.kind == "argument"}
    names = []
    for equation in trace.primitives:
        if any(type(x) is Var and x in dependent for x in equation.operands):
            dependent.update(equation.results)
            names.append(equation.op.name)
    return sum(n for tensor, n in trace.write_counts.items() if not trace.is_new(tensor)), names


def _first_equation_difference(
    first: Sequence[Equation], second: Sequence[Equation], same: dict[Var, Var]
) -> str:
    for a, b in zip(first, second, strict=False):
        operands = tuple([same.get(x, x) if type(x) is Var else x for x in a.operands])
        if a.op.name != b.op.name:
            return f"their ops: {a.op.name}, then {b.op.name}"
        if operands != b.operands and not same_value(operands, b.operands):
            return f"the inputs of {a.op.name}"
        if not same_value(a.params, b.params) and not any(map(callable, a.params.values())):
            return f"the parameters of {a.op.name}"
        same.update(zip(a.results, b.results, strict=False))
    return "" if len(first) == len(second) else "the number of their ops"


def _difference(first: Trial, second: Trial) -> str:
    # State is paired by identity: the run that makes it meets it earlier than the other does.
    found = [{s.holder for s in run.trace.sources if s.kind == "tensor"} for run in (first, second)]
    state = found[0] & found[1]

    def order(source: Source) -> tuple[str, int]:
        return source.kind, id(source.holder) if source.holder in state else 0

    ordered = [sorted(run.trace.sources, key=order) for run in (first, second)]
    pairs = list(zip(*ordered, strict=False))
    same = {a.var: b.var for a, b in pairs}
    if difference := _first_equation_difference(
        first.trace.primitives, second.trace.primitives, same
    ):
        return difference
    if len(first.trace.sources) != len(second.trace.sources):
        return "the Tensors that they use"
    for a, b in pairs:
        is_input = a.kind in ("argument", "grad") or (a.kind == "tensor" and a.holder is b.holder)
        if a.kind != b.kind or not (is_input or same_value(a.array, b.array)):
            return f"an array of shape {b.var.shape}"
    results = [[same.get(x) if type(x) is Var else x for x in first.results], second.results]
    results = [[None if type(x) is Computed else x for x in each] for each in results]
    if first.structure != second.structure or not same_value(*results):
        return "their results, which may be Tensors and constants in containers and objects"
    return ""


def _is_harmless(equation: Equation, may_be_on_wrong_path: bool) -> bool:
    """Whether `equation` has no effect, and ends whatever values a wrong path gives it."""
    bodies = [body for body in equation.params.values() if type(body) is Program]
    inner = [part for body in bodies for part in body.primitives()]
    if equation.op not in registry or (may_be_on_wrong_path and equation.op is repeated_while):
        return False
    return all(_is_harmless(part, may_be_on_wrong_path) for part in inner)


def _refuse_what_eager_mode_must_do(trial: Trial, earlier: set[Tensor]) -> None:
    trace = trial.trace
    for value, stand_in in zip(trial.call.inputs(), trial.stand_ins, strict=True):
        in_a_graph = isinstance(value, Tensor) and role_of(value._node) not in ((), (True,))
        if in_a_graph and stand_in in trace.grads_touched:
            raise MustRunEagerly("its backward pass goes on into the graph of an argument")
    if not (earlier | set(trial.stand_ins)).isdisjoint(trial.tracked_state):
        raise MustRunEagerly("it stores a value that is still to be differentiated in a Tensor")
    for equation in trace.primitives if trace.branches else ():
        is_later = equation.results[0].number > trace.branches[0].var.number
        if not _is_harmless(equation, is_later):
            raise MustRunEagerly(
                f"it branches on a computed value, and {equation.op.name} must not run on a path "
                "that turns out not to be taken"
            )
    for tensor, (_, message) in trace.concretized.items():
        if tensor in earlier and tensor in trace.written:
            raise JitError(message)


def _combine(first: Trial, second: Trial) -> Capture:
    call, trace, guards, positions = second.call, second.trace, second.guards, second.positions
    earlier = {s.holder for s in first.trace.sources if s.kind == "tensor"}
    earlier.update(first.trace.written, first.trace.grads_touched)
    _refuse_what_eager_mode_must_do(second, earlier)

    program, sources, aliases = Program([], [], []), [], dict[Var, Var]()
    for source in trace.sources:
        if source.kind == "array" or (source.kind == "tensor" and source.holder not in earlier):
            if source.alias is not None:
                aliases[source.var] = aliases.get(source.alias, source.alias)
            else:
                assert source.array is not None
                program.constants[source.var] = source.array
            continue
        if source.kind == "tensor":
            program.state.append(source.var)
        if source.kind == "grad":
            source = source._replace(holder=positions.get(source.holder, source.holder))
        sources.append(source._replace(array=None) if source.kind == "tensor" else source)
        program.inputs.append(source.var)

    guards.keep_dtypes(but={source.holder for source in sources if source.kind == "tensor"})
    effects = [e for e in second.effects if isinstance(e.holder, int) or e.holder in earlier]
    outputs = [x for x in second.results if type(x) is Var]
    outputs += [effect.var for effect in effects if effect.var is not None]
    outputs += [branch.var for branch in trace.branches]
    program.outputs = [aliases.get(var, var) for var in outputs]
    program.equations = without_values(renamed(trace.equations, aliases), program.outputs)
    grads_read = {
        positions.get(tensor, tensor): grad is not None
        for tensor, grad in trace.grads_read.items()
        if tensor in positions or tensor in earlier
    }
    finds_tensors = trace.made_tensors or bool(program.state or call.tensor_places)
    return Capture(
        call,
        program,
        guards,
        trace.script.lines,
        trace.script.arrays,
        sources,
        grads_read,
        {tensor: tensor._array for tensor in trace.concretized if tensor in earlier},
        effects,
        trace.branches,
        [aliases.get(x, x) if type(x) is Var else x for x in second.results],
        second.structure,
        second.subclasses,
        second.differentiable,
        finds_tensors,
        gives_arrays=not finds_tensors and not any(isinstance(x, Tensor) for x in call.leaves),
        constants_read=trace.constants_read,
        measuring=trace.script if isinstance(trace.script, MeasuringScript) else None,
    )

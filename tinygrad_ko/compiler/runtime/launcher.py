"""Writes the Python that stands between a call and its machine code.

A small step runs in a few microseconds, so this too is generated: straight-line code that tests
the guards, gathers the arrays, makes one native call and stores the results.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from sys import getrefcount
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.capture.errors import JitError
from tinygrad_ko.compiler.capture.guards import role_of
from tinygrad_ko.compiler.capture.trace import Source
from tinygrad_ko.compiler.capture.trials import Computed, Effect, Repeated, trial_lock
from tinygrad_ko.compiler.runtime.backward import Differentiator
from tinygrad_ko.compiler.runtime.executable import Executable
from tinygrad_ko.compiler.runtime.sessions import Arena, Sessions
from tinygrad_ko.compiler.runtime.sparse import SparseRows
from tinygrad_ko.compiler.runtime.updates import adopt
from tinygrad_ko.core import views
from tinygrad_ko.core.modes import no_grad
from tinygrad_ko.core.tensor import Tensor, is_scalar, wrap
from tinygrad_ko.core.types import Array
from tinygrad_ko.ops import inplace
from tinygrad_ko.program.ir import Var
from tinygrad_ko.torch_ops.integers import TorchIntegers


class Miss(NamedTuple):
    """What a launcher returns, having changed nothing, if it cannot give the call's result."""

    #: If the code fits the call, why eager mode must decide.
    reason: str | None = None
    #: If the call takes another path, the outcomes of its branches up to the one that differs.
    path: tuple[int, ...] = ()


MISS = Miss()
#: Another thread's trial overlapped the call.
INTERRUPTED = Miss()
_FAILED_CHECK = Miss("a check in the compiled code failed, as for a NaN in a matrix gradient")
_ALIASED = Miss("an argument is a Tensor or an array that the function also reaches another way")
_READ_ONLY = Miss("it writes to a read-only array")
#: `launcher(args, kwargs, whether gradients are being recorded)`
Launcher = Callable[[tuple[Any, ...], dict[str, Any], bool], Any]

_SMALL_RESULT = 256  # callers often keep these, such as losses, so each call makes new ones


class Turns:
    """Calls of one function that write to state take turns, so that no update is lost."""

    __slots__ = ("__weakref__", "arenas", "lock")
    _all: ClassVar[weakref.WeakSet[Turns]] = weakref.WeakSet()

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.arenas: list[Arena] = []  # those that no call is using
        self._all.add(self)

    @classmethod
    def renew_all(cls) -> None:
        """After a fork, as the threads that held the locks are not there."""
        for turns in cls._all:
            turns.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Turns.renew_all)


def _admit(array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    if array.shape != shape or array.dtype != dtype:
        raise LookupError
    return array if array.flags.c_contiguous else array.copy()


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _scalar(array: Array) -> Tensor:
    tensor = wrap(array)
    tensor._is_scalar = True
    return tensor


def _raw(grad: Tensor | Array) -> Array:
    return grad._array if isinstance(grad, Tensor) else np.asarray(grad)


def _store(target: Tensor | Array | np.generic, array: Array, in_place: bool) -> None:
    if isinstance(target, np.ndarray):
        target[...] = array
    elif isinstance(target, np.generic):
        pass  # immutable, so the function changed only its own variable
    elif in_place:
        with no_grad():
            inplace.write(target, wrap(array))
    else:
        target._array, target._view_of = array, None


def _owner(value: Any) -> int:
    """The identity of the Tensor or array that a write to `value` goes to."""
    while isinstance(value, Tensor) and value._view_of is not None:
        value = value._view_of.base
    return id(value)


def _overlaps(changed: tuple[Any, ...], others: Iterable[Any]) -> bool:
    owners = set(map(_owner, changed))
    return len(owners) < len(changed) or not owners.isdisjoint(map(_owner, others))


def _are_aliased(inputs: tuple[Any, ...], reached: set[int]) -> bool:
    identities = set(map(id, inputs))
    return len(identities) < len(inputs) or not identities.isdisjoint(reached)


def _departure(expected: tuple[int, ...], found: tuple[int, ...]) -> Miss:
    first = next(i for i, outcome in enumerate(found) if outcome != expected[i])
    return Miss(path=found[: first + 1])


def _refuse_shared(changed: Array, others: Iterable[Any]) -> None:
    if any(isinstance(x, np.ndarray) and np.shares_memory(changed, x) for x in others):
        raise JitError(
            "The function changes an ndarray in place and also reaches its memory another way, "
            "where jit would not see the change. Use Tensors, or pass a copy."
        )


class Variant:
    """The compiled code for one kind of call."""

    def __init__(
        self, capture: Capture, executable: Executable, records: bool, jit: Any, turns: Turns
    ) -> None:
        self.writes_state = any(isinstance(effect.holder, Tensor) for effect in capture.effects)
        self.path = tuple(branch.outcome for branch in capture.branches)
        writer = _LauncherWriter(capture, executable, jit, turns.arenas)
        exec(
            compile(
                writer.source(records, turns if self.writes_state else None),
                "<jit launcher>",
                "exec",
            ),
            writer.namespace,
        )
        self.capture = capture
        self.launch: Launcher = writer.namespace.pop("launch")
        self.sessions, self.session_bytes = writer.sessions.idle, writer.sessions.bytes_each
        for update in executable.plan.updates:
            if isinstance(holder := capture.sources[update.before].holder, Tensor):
                adopt(holder, update.after)


class _LauncherWriter:
    """In the source, `v0` is a varying input, `x0` an array passed in and `y0` one filled."""

    def __init__(
        self, capture: Capture, executable: Executable, jit: Any, arenas: list[Arena]
    ) -> None:
        self.capture, self.executable, self.jit, self.arenas = capture, executable, jit, arenas
        self.name, self.namespace = capture.guards.name, capture.guards.namespace
        self.namespace.update(
            MISS=MISS, INTERRUPTED=INTERRUPTED, Tensor=Tensor, empty=np.empty, wrap=wrap,
            array=np.array, admit=_admit, raw=_raw, store=_store, getrefcount=getrefcount,
            threads=threads, refresh=views.refresh, owner=_owner, overlaps=_overlaps,
            refuse_shared=_refuse_shared, scalar=_scalar, trials=trial_lock,
        )  # fmt: skip
        self.results = sum(type(result) is Var for result in capture.results)
        self.effects = [effect for effect in capture.effects if effect.var is not None]
        #: For each output that may be written over an input, the position of that input.
        self.updates = {x.after - len(capture.sources): x.before for x in executable.plan.updates}

    def source(self, records: bool, turns: Turns | None) -> str:
        # Arguments come first, as variants mostly differ in those.
        inputs: dict[bool, list[str]] = {True: [], False: []}
        for index, source in enumerate(self.capture.sources):
            inputs[source.kind == "argument"] += self._input(index, source)
        checks = [
            "trial = trials.count",
            "if trial & 1: return INTERRUPTED",
            f"if records is not {records} or threads.chosen != {threads.chosen}: return MISS",
            *self._arguments(),
            *inputs[True],
            *[f"if not ({test}): return MISS" for test in self._conditions()],
            *self.capture.statements,
            *inputs[False],
        ]
        lines = [
            "try:",
            *_indented(checks),
            "except Exception:  # if eager mode would raise too, the next trial does",
            "    return MISS",
            *self._aliasing(),
            *self._run(),
            *self._verify(),
            *self._commit(),
            *self._return(),
        ]
        if turns is not None:
            lines = [f"with {self.name(turns)}.lock:", *_indented(lines)]
        return "\n".join(["def launch(args, kwargs, records):", *_indented(lines)])

    # Before the call

    def _arguments(self) -> list[str]:
        call, lines, leaves = self.capture.call, [], []

        def unpack(name: str, structure: trees.Structure, checks_type: bool = True) -> None:
            if structure.kind is None:
                leaves.append(name)
                return
            if checks_type:
                lines.append(f"if type({name}) is not {self.name(structure.kind)}: return MISS")
            parts = [f"{name}_{i}" for i in range(len(structure.children))]
            is_dict = not issubclass(structure.kind, list | tuple)
            if not issubclass(structure.kind, list | tuple | dict):
                lines.append(f"{name} = {self.name(trees.members_of)}({name})")
            if not parts:
                lines.append(f"if {name}: return MISS")
                return
            if is_dict:
                lines.append(f"if tuple({name}) != {self.name(structure.keys)}: return MISS")
            lines.append(f"{', '.join(parts)}, = {name}{'.values()' * is_dict}")
            for part, child in zip(parts, structure.children, strict=True):
                unpack(part, child)

        unpack("args", call.structure.children[0], checks_type=False)
        unpack("kwargs", call.structure.children[1], checks_type=False)
        for index, (name, leaf) in enumerate(zip(leaves, call.leaves, strict=True)):
            if index in call.numbers:
                lines.append(f"a{index} = {name}")
            elif index not in call.arrays:
                known = self.name(leaf)
                lines.append(
                    f"if {name} is not {known} and not same_atom({name}, {known}): return MISS"
                )
        found = [leaves[index] for index in call.arrays]
        found += map(self.capture.guards.source_of, call.tensor_places)
        return lines + [f"v{position} = {source}" for position, source in enumerate(found)]

    def _holder(self, holder: Tensor | int) -> str:
        return f"v{holder}" if isinstance(holder, int) else self.name(holder)

    def _conditions(self) -> list[str]:
        capture = self.capture
        tests = [condition.expression for condition in capture.guards.conditions]
        tests += [
            f"{self.name(t)}._array is {self.name(array)}"
            for t, array in capture.concretized.items()
        ]
        for kind, holder, _ in capture.effects:
            if kind == "in place" and isinstance(holder, Tensor) and holder._view_of is not None:
                link = f"{self.name(holder)}._view_of"
                tests.append(f"{link}.base_array is {link}.base._array")
        inputs = capture.call.inputs()
        for holder, present in capture.grads_read.items():
            if not isinstance(holder, int) or isinstance(inputs[holder], Tensor):
                tests.append(f"{self._holder(holder)}._grad is {'not ' * present}None")
        return tests

    def _input(self, index: int, source: Source) -> list[str]:
        x, var = f"x{index}", source.var
        shape, dtype = self.name(var.shape), self.name(var.dtype)
        admit = f"admit({x}, {shape}, {dtype})"
        fits = f"{x}.shape == {shape} and {x}.dtype is {dtype} and {x}.flags.c_contiguous"
        if source.kind == "symbol":
            is_array = source.holder in self.capture.symbolic_arrays
            return [f"{x} = {source.holder}", f"{x} = {admit}"] * is_array or [
                f"{x} = array({source.holder}, {dtype})"
            ]
        if source.kind == "grad":
            return [f"{x} = raw({self._holder(source.holder)}._grad)", f"{x} = {admit}"]
        if source.kind == "tensor":
            return [f"{x} = {self.name(source.holder)}._array", f"if not ({fits}): {x} = {admit}"]
        v, value = f"v{source.holder}", self.capture.call.inputs()[source.holder]
        if isinstance(value, Tensor):
            role = f"role_of({v}._node) != {self.name(role_of(value._node))}"
            role = role if value.requires_grad else f"{v}._node is not None and {role}"
            lines = [f"if not isinstance({v}, Tensor) or {role}: return MISS", f"{x} = {v}._array"]
            if var.dtype.kind in "biu":  # the class says how they are promoted
                differs = "is not" if type(value) is TorchIntegers else "is"
                lines.append(f"if type({v}) {differs} {self.name(TorchIntegers)}: return MISS")
            if not var.shape:  # `+=` changes an array, but replaces a scalar
                lines.append(f"if {self.name(is_scalar)}({v}) != {is_scalar(value)}: return MISS")
        else:
            convert = "" if type(value) is np.ndarray else self.name(np.asarray)
            lines = [
                f"if type({v}) is not {self.name(type(value))}: return MISS",
                f"{x} = {convert}({v})",
            ]
            is_written = source.holder in {effect.holder for effect in self.capture.effects}
            if is_written and self.capture.differentiable:  # the gradient needs the old values
                lines.append(f"{x} = {x}.copy()")
        return [*lines, f"if not ({fits}): {x} = {admit}"]

    def _aliasing(self) -> list[str]:
        """The trace took each argument for a Tensor of its own, which matters if any is changed."""
        inputs = list(enumerate(self.capture.call.inputs()))
        holders = dict.fromkeys(effect.holder for effect in self.capture.effects)
        state = {holder: None for holder in holders if isinstance(holder, Tensor)}
        changed = "".join(f"v{i}, " for i, _ in inputs if i in holders)
        guards, symbols = (
            self.capture.guards,
            "".join(f"{s}, " for s in self.capture.symbolic_arrays),
        )
        lines, arrays, aliased = [], self.name(guards.arrays), self.name(_ALIASED)
        if guards.compares_identity:
            given = "".join(f"v{i}, " for i, _ in inputs) + symbols
            older = self.name(set(map(id, [*guards.tensors, *guards.arrays])))
            lines.append(f"if {self.name(_are_aliased)}(({given}), {older}): return {aliased}")
        for i, value in inputs:
            if i in holders and isinstance(value, np.ndarray):
                others = "".join(f"v{j}, " for j, _ in inputs if j != i)
                lines.append(f"refuse_shared(v{i}, ({others}{symbols}*{arrays},))")
                lines.append(f"if not v{i}.flags.writeable: return {self.name(_READ_ONLY)}")
        if changed:
            rest = "".join(f"v{i}, " for i, _ in inputs if i not in holders)
            graded = [holder for holder, present in self.capture.grads_read.items() if present]
            rest += "".join(f"{self._holder(holder)}._grad, " for holder in graded)
            reached = self.name(self.capture.guards.tensors)
            lines.append(f"if overlaps(({changed}), ({rest}*{reached},)): return {aliased}")
        changed_ids = self.name(set(map(id, state)))
        for i, value in inputs:
            if state and isinstance(value, Tensor):
                is_view = f"v{i}._view_of is not None and owner(v{i}) in {changed_ids}"
                lines.append(f"if v{i} in {self.name(state)} or {is_view}: return {aliased}")
        return lines

    def _run(self) -> list[str]:
        variables = self.capture.program.outputs
        numbered = list(enumerate(self.effects, self.results))
        grads = [
            i
            for i, effect in numbered
            if effect.kind == "grad" and effect.holder not in self.capture.grads_read
        ]
        grads += [
            i
            for first, *rest in self.capture.sparse_gradients.values()
            if first in grads
            for i in rest
        ]
        fresh = [i for i in range(self.results) if math.prod(variables[i].shape) <= _SMALL_RESULT]
        taken = {*grads, *fresh, *self.updates}
        state = [i for i in range(len(variables)) if i not in taken]
        parts = [[variables[i] for i in indices] for indices in (state, grads)]
        self.sessions = sessions = Sessions(self.executable, parts[0], parts[1], self.arenas)
        self.namespace.update(take=sessions.take, new=sessions.new, give_back=sessions.give_back)

        lines = ["try: session = take()", "except IndexError: session = new()"]
        lines += [f"y{i} = x{before}" for i, before in self.updates.items()]
        # A gradient that is overwritten unread can go now, which frees its array for this call.
        cleared = [
            effect for i, effect in numbered if i in grads and isinstance(effect.holder, Tensor)
        ]
        if not self.capture.branches:  # another path may need it
            lines += [f"{self._holder(effect.holder)}._grad = None" for effect in cleared]
        for outputs, indices in (("session.next_state", state), ("session.grads", grads)):
            if indices:
                lines += [
                    f"outputs = {outputs}",
                    "if sum(map(getrefcount, outputs.watched)) != outputs.idle: outputs.renew()",
                    f"{', '.join(f'y{i}' for i in indices)}, = outputs.arrays",
                ]
        lines += [
            f"y{i} = empty({self.name(variables[i].shape)}, {self.name(variables[i].dtype)})"
            for i in fresh
        ]
        arrays = [f"x{i}" for i in range(len(self.capture.sources))]
        arrays += [f"y{i}" for i in range(len(variables))]
        self.arrays = ", ".join(arrays)
        run = [f"failed = session.run((session.header, {self.arrays}))"]
        if self.capture.branches:  # a NumPy step may refuse the values of a path not taken
            run = ["try:", *_indented(run), "except Exception:", "    return MISS"]
        return [
            *lines,
            *run,
            "session.state, session.next_state = session.next_state, session.state",
            *["give_back(session)"] * (not self.updates),
        ]

    # After it

    def _verify(self) -> list[str]:
        """Whether the results count. Until the commit, nothing else sees their arrays."""
        branches, leave = self.capture.branches, "give_back(session); " * bool(self.updates)
        lines = [f"if trials.count != trial: {leave}return INTERRUPTED"]
        if branches:
            numbered = enumerate(branches, self.results + len(self.effects))
            found = "".join(f"{self.name(branch.convert)}(y{i}), " for i, branch in numbered)
            expected = self.name(tuple(branch.outcome for branch in branches))
            lines.append(f"path = ({found})")
            lines.append(
                f"if path != {expected}: {leave}return {self.name(_departure)}({expected}, path)"
            )
        return [*lines, f"if failed: {leave}return {self.name(_FAILED_CHECK)}"]

    def _commit(self) -> list[str]:
        """Plain assignments come first: Ctrl-C cannot strike between them."""
        numbers = {id(effect): i for i, effect in enumerate(self.effects, self.results)}
        plain, rest, sparse = [], [], []
        for effect in self.capture.effects:
            y = f"y{numbers[id(effect)]}" if effect.var is not None else "None"
            if effect.var and (rows := self.capture.sparse_gradients.get(numbers[id(effect)])):
                y, parts = f"rows_{y}", ", ".join(f"y{i}" for i in rows)
                sparse.append(f"{y} = {self.name(SparseRows)}({effect.var.shape}, {parts})")
            assignments, calls = self._effect(effect, y)
            plain += assignments
            rest += calls
        return sparse + (self._update(plain) if self.updates else plain) + rest

    def _update(self, assignments: list[str]) -> list[str]:
        """Run the stages that write in place. If they ran, so do `assignments`, come what may."""
        sources, outputs = self.capture.sources, ", ".join(f"y{i}" for i in self.updates)
        tensors = "".join(f"{self._holder(sources[i].holder)}, " for i in self.updates.values())
        return [
            f"arrays, updater = [{self.arrays}], session.updater",
            f"{outputs.replace(',', ' =')} = None",
            "failed = updater.begin()",
            f"try: updater.run(arrays, ({tensors}))",
            "finally:",
            "    failed = failed[0]",
            "    if failed: updater.run_natively((updater.undo_header, *arrays))",
            "    else:",
            *[f"        y{i} = arrays[{len(sources) + i}]" for i in self.updates],
            *_indented(_indented(assignments)),
            "give_back(session)",
            f"if failed: return {self.name(_FAILED_CHECK)}",
        ]

    def _effect(self, effect: Effect, y: str) -> tuple[list[str], list[str]]:
        holder = self._holder(effect.holder)
        if isinstance(effect.holder, int):
            if effect.kind != "grad":
                return [], [f"store({holder}, {y}, {effect.kind == 'in place'})"]
            is_tensor = isinstance(self.capture.call.inputs()[effect.holder], Tensor)
            return [f"{holder}._grad = {y}"] * is_tensor, []
        if effect.kind == "grad":
            return [f"{holder}._grad = {y}"], []
        is_view = effect.holder._view_of is not None
        if effect.kind == "data":
            return [f"{holder}._array = {y}"] + [f"{holder}._view_of = None"] * is_view, []
        if is_view:  # it is refreshed with its base
            return [], []
        assignments = [f"before_{y} = {holder}._array", f"{holder}._array = {y}"]
        return assignments, [f"if {holder}._views: refresh({holder}, before_{y})"]

    def _return(self) -> list[str]:
        capture = self.capture
        positions = [index for index, result in enumerate(capture.results) if type(result) is Var]
        arrays = {index: f"y{number}" for number, index in enumerate(positions)}
        # One result may have been computed from another, whose Tensor it then needs.
        positions.sort(key=lambda index: capture.results[index].number)
        positions += [index for index in range(len(capture.results)) if index not in arrays]
        lines = [f"r{index} = {self._result(index, arrays.get(index))}" for index in positions]
        if capture.structure.kind is None:
            return [f"return {lines[0].removeprefix('r0 = ')}"]
        values = ", ".join(f"r{index}" for index in range(len(capture.results)))
        return [*lines, f"return {self.name(capture.structure)}.build([{values}])"]

    def _result(self, index: int, y: str | None) -> str:
        capture, result = self.capture, self.capture.results[index]
        if type(result) is Computed:
            return result.variable
        if type(result) is Repeated:
            return f"r{result.position}" + ".copy()" * capture.gives_arrays
        if y is None:
            is_new = isinstance(result, np.ndarray) and id(result) not in map(
                id, capture.guards.arrays
            )
            return self.name(result) + ".copy()" * is_new
        if index in capture.differentiable:
            return self._differentiable(index, y)
        if capture.gives_arrays:
            return y + "[()]" * (not result.shape)
        return f"{'wrap' if result.shape else 'scalar'}({y})"

    def _differentiable(self, index: int, y: str) -> str:
        attach = Differentiator(self.capture, index, self.jit)
        holders = [
            self._holder(source.holder) if source.kind in ("argument", "tensor") else "None"
            for source in self.capture.sources
        ]
        arrays = [f"x{i}" for i in range(len(holders))]
        holders += [f"r{position}" for position in attach.earlier_results]
        arrays += [f"r{position}._array" for position in attach.earlier_results]
        return f"{self.name(attach)}({y}, [{', '.join(holders)}], [{', '.join(arrays)}])"

"""Writes the Python that stands between a call and its machine code.

General code here would outlast a small step, so this too is generated: straight-line code that
tests the guards, gathers the arrays, makes one native call and stores the results.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from sys import getrefcount
from typing import Any

import numpy as np

from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.capture.trace import as_instance_of
from tinygrad_ko.compiler.capture.trials import Computed, Effect, Repeated
from tinygrad_ko.compiler.padding.program import Extents
from tinygrad_ko.compiler.runtime.admission import FAILED_CHECK, AdmissionWriter, Miss, indented
from tinygrad_ko.compiler.runtime.backward import Differentiator
from tinygrad_ko.compiler.runtime.executable import Executable
from tinygrad_ko.compiler.runtime.sessions import Sessions, Shared
from tinygrad_ko.compiler.runtime.sparse import SparseRows
from tinygrad_ko.compiler.runtime.updates import adopt
from tinygrad_ko.core import views
from tinygrad_ko.core.modes import no_grad
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Array
from tinygrad_ko.ops import inplace
from tinygrad_ko.program.ir import Var

#: `launcher(args, kwargs, whether gradients are being recorded)`
Launcher = Callable[[tuple[Any, ...], dict[str, Any], bool], Any]

_SMALL_RESULT = 256  # callers often keep these, such as losses, so each call makes new ones


def _scalar(array: Array) -> Tensor:
    tensor = wrap(array)
    tensor._is_scalar = True
    return tensor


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


def _departure(expected: tuple[int, ...], found: tuple[int, ...]) -> Miss:
    """Outcomes after the first that differs come from a path not taken, and mean nothing."""
    first = next(i for i, outcome in enumerate(found) if outcome != expected[i])
    return Miss(path=found[: first + 1])


class Variant:
    """The compiled code for one kind of call."""

    def __init__(
        self,
        capture: Capture,
        executable: Executable,
        records: bool,
        jit: Any,
        shared: Shared,
        extents_of: Callable[..., Extents] | None = None,
    ) -> None:
        self.writes_state = any(isinstance(effect.holder, Tensor) for effect in capture.effects)
        self.path = tuple(branch.outcome for branch in capture.branches)
        writer = _LauncherWriter(capture, executable, jit, shared, extents_of)
        source = writer.source(records, takes_turns=self.writes_state)
        exec(compile(source, "<jit launcher>", "exec"), writer.namespace)
        self.capture = capture
        self.launch: Launcher = writer.namespace.pop("launch")
        self.sessions, self.session_bytes = writer.sessions.idle, writer.sessions.bytes_each
        for update in executable.plan.updates:
            if isinstance(holder := capture.sources[update.before].holder, Tensor):
                adopt(holder, update.after)


class _LauncherWriter(AdmissionWriter):
    """In the source, `y0` is an array that the code fills, and `r0` a result."""

    def __init__(
        self,
        capture: Capture,
        executable: Executable,
        jit: Any,
        shared: Shared,
        extents_of: Callable[..., Extents] | None,
    ) -> None:
        super().__init__(capture, extents_of)
        self.executable, self.jit, self.shared = executable, jit, shared
        self.namespace.update(
            empty=np.empty, wrap=wrap, scalar=_scalar, store=_store, getrefcount=getrefcount,
            refresh=views.refresh, shared=shared,
        )  # fmt: skip
        self.state: list[int] = []  # the outputs that alternate between two sets of arrays
        self.effects = capture.effect_outputs()
        #: For each output that may be written over an input, the position of that input.
        self.updates = {x.after - len(capture.sources): x.before for x in executable.plan.updates}

    def source(self, records: bool, takes_turns: bool) -> str:
        run, crops = self._run(), self.capture.padding.crops if self.capture.padding else ()
        lines = [
            *self._last_state(),
            *self._admission(records),
            *run,
            *self._verify(),
            "shared.runs += 1",
            *[f"y{i} = y{i}[crops[{i}]].copy()" for i in crops],
            *self._commit(),
            *self._return(),
        ]
        if takes_turns:
            lines = ["with shared.lock:", *indented(lines)]
        return "\n".join(["def launch(args, kwargs, records):", *indented(lines)])

    def _last_state(self) -> list[str]:
        """State mostly still has the arrays that the last call made, which need no checking."""
        found = {
            source.holder: source.var for source in self.capture.sources if source.kind == "tensor"
        }
        for i, (kind, holder, var) in self.effects.items():
            fits = holder in found and var is not None and found[holder][1:] == var[1:]
            if fits and kind != "grad" and isinstance(holder, Tensor) and i in self.state:
                self.last_outputs[holder] = f"last{i}"
        if not self.last_outputs:
            return []
        names, idle = [f"last{i}" for i in self.state], self.name(self.sessions.idle)
        return [
            f"try: {', '.join(names)}, = {idle}[-1].state.arrays",
            f"except IndexError: {' = '.join(names)} = None",
        ]

    def _run(self) -> list[str]:
        variables = self.capture.program.outputs
        numbered = self.effects.items()
        grads = [
            i
            for i, effect in numbered
            if effect.kind == "grad" and not self.capture.grads_read.get(effect.holder)
        ]
        grads += [
            i
            for first, *rest in self.capture.sparse_gradients.values()
            if first in grads
            for i in rest
        ]
        fresh = [
            i
            for i in range(self.capture.result_count)
            if math.prod(variables[i].shape) <= _SMALL_RESULT
        ]
        taken = {*grads, *fresh, *self.updates}
        self.state = state = [i for i in range(len(variables)) if i not in taken]
        parts = [[variables[i] for i in indices] for indices in (state, grads)]
        self.sessions = sessions = Sessions(self.executable, parts[0], parts[1], self.shared.arenas)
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
            run = ["try:", *indented(run), "except Exception:", "    return MISS"]
        elif self.capture.padding:  # or those of the padding
            run = ["try:", *indented(run), f"except Exception: return {self.name(FAILED_CHECK)}"]
        return [
            *lines,
            *run,
            "session.state, session.next_state = session.next_state, session.state",
            *["give_back(session)"] * (not self.updates),
        ]

    def _verify(self) -> list[str]:
        """Whether the results count. Until the commit, nothing else sees their arrays."""
        branches, leave = self.capture.branches, "give_back(session); " * bool(self.updates)
        lines = [f"if trials.count != trial: {leave}return INTERRUPTED"]
        if branches:
            numbered = self.capture.branch_outputs().items()
            found = "".join(f"{self.name(branch.convert)}(y{i}), " for i, branch in numbered)
            expected = self.name(tuple(branch.outcome for branch in branches))
            lines.append(f"path = ({found})")
            lines.append(
                f"if path != {expected}: {leave}return {self.name(_departure)}({expected}, path)"
            )
        return [*lines, f"if failed: {leave}return {self.name(FAILED_CHECK)}"]

    def _commit(self) -> list[str]:
        """Plain assignments come first: Ctrl-C cannot strike between them."""
        numbers = {id(effect): i for i, effect in self.effects.items()}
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
            *indented(indented(assignments)),
            "give_back(session)",
            f"if failed: return {self.name(FAILED_CHECK)}",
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
            older = map(id, capture.guards.arrays)
            is_new = isinstance(result, np.ndarray) and id(result) not in older
            return self.name(result) + ".copy()" * is_new
        if index in capture.differentiable:
            return self._differentiable(index, y)
        if capture.gives_arrays:
            return y + "[()]" * (not result.shape)
        tensor = f"{'wrap' if result.shape else 'scalar'}({y})"
        if kind := capture.subclasses.get(index):
            return f"{self.name(as_instance_of)}({self.name(kind)}, {tensor})"
        return tensor

    def _differentiable(self, index: int, y: str) -> str:
        differentiator = Differentiator(self.capture, index, self.jit)
        holders = [
            self._holder(source.holder) if source.kind in ("argument", "tensor") else "None"
            for source in self.capture.sources
        ]
        arrays = [f"x{i}" for i in range(len(holders))]
        holders += [f"r{position}" for position in differentiator.earlier_results]
        arrays += [f"r{position}._array" for position in differentiator.earlier_results]
        return f"{self.name(differentiator)}({y}, [{', '.join(holders)}], [{', '.join(arrays)}])"

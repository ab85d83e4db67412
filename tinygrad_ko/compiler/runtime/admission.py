"""Writes the first part of a launcher: the checks that a variant's code applies to a call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.capture.errors import JitError
from tinygrad_ko.compiler.capture.guards import role_of
from tinygrad_ko.compiler.capture.trace import Source
from tinygrad_ko.compiler.capture.trials import trial_lock
from tinygrad_ko.compiler.padding.program import Extents, resized
from tinygrad_ko.core.tensor import Tensor, is_scalar
from tinygrad_ko.core.types import Array


class Miss(NamedTuple):
    """What a launcher returns, having changed nothing, if it cannot give the call's result."""

    #: If the code fits the call, why eager mode must decide.
    reason: str | None = None
    #: If the call takes another path, the outcomes of its branches up to the one that differs.
    path: tuple[int, ...] = ()


MISS = Miss()
#: Another thread's trial overlapped the call.
INTERRUPTED = Miss()
FAILED_CHECK = Miss("a check in the compiled code failed, as for a NaN in a matrix gradient")
_ALIASED = Miss("an argument is a Tensor or an array that the function also reaches another way")
_READ_ONLY = Miss("it writes to a read-only array")
#: A launcher holds on to an unchanged array of up to this size, so as not to check it again.
_REMEMBERED_BYTES = 1 << 14


def _admit(array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    if array.shape != shape or array.dtype != dtype:
        raise LookupError
    return array if array.flags.c_contiguous else array.copy()


def _raw(grad: Tensor | Array) -> Array:
    return grad._array if isinstance(grad, Tensor) else np.asarray(grad)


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


def _refuse_shared(changed: Array, others: Iterable[Any]) -> None:
    if any(isinstance(x, np.ndarray) and np.shares_memory(changed, x) for x in others):
        raise JitError(
            "The function changes an ndarray in place and also reaches its memory another way, "
            "where jit would not see the change. Use Tensors, or pass a copy."
        )


class AdmissionWriter:
    """In the source, `v0` is a varying input, and `x0` an array that is passed to the code."""

    def __init__(self, capture: Capture, extents_of: Callable[..., Extents] | None) -> None:
        self.capture, self._extents_of = capture, extents_of
        self.name, self.namespace = capture.guards.name, capture.guards.namespace
        self.namespace.update(
            MISS=MISS, INTERRUPTED=INTERRUPTED, array=np.array, admit=_admit, raw=_raw,
            threads=threads, owner=_owner, overlaps=_overlaps, refuse_shared=_refuse_shared,
            trials=trial_lock,
        )  # fmt: skip
        self._written = {effect.holder for effect in capture.effects if effect.kind != "grad"}
        #: For state whose array the last call may have made, the variable that holds that one.
        self.last_outputs: dict[Tensor, str] = {}

    def _admission(self, records: bool) -> list[str]:
        # Arguments come first, as variants mostly differ in those.
        inputs: dict[bool, list[str]] = {True: [], False: []}
        for index, source in enumerate(self.capture.sources):
            inputs[source.kind == "argument"] += self._input(index, source)
        checks = [
            "trial = trials.count",
            "if trial & 1: return INTERRUPTED",
            f"if records is not {records} or threads.chosen != {threads.chosen}: return MISS",
            *self._arguments(),
            *self._extents(),
            *inputs[True],
            *[f"if not ({test}): return MISS" for test in self._conditions()],
            *self.capture.statements,
            *inputs[False],
        ]
        return [
            "try:",
            *indented(checks),
            "except Exception:  # if eager mode would raise too, the next trial does",
            "    return MISS",
            *self._aliasing(),
        ]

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

    def _extents(self) -> list[str]:
        if self.capture.padding is None:
            return []
        shapes = "".join(f"v{i}.shape, " for i in range(len(self.capture.call.arrays)))
        return [f"derived, crops, measured = {self.name(self._extents_of)}(({shapes}))"]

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
        if source.kind == "derived":
            return [f"{x} = derived[{source.holder}]"]
        if source.kind == "symbol":
            if source.holder in self.capture.symbolic_arrays:
                return [f"{x} = {source.holder}", f"{x} = {admit}"]
            return [f"{x} = array({source.holder}, {dtype})"]
        if source.kind == "grad":
            return [f"{x} = raw({self._holder(source.holder)}._grad)", f"{x} = {admit}"]
        if source.kind == "tensor":
            load = f"{x} = {self.name(source.holder)}._array"
            if last := self.last_outputs.get(source.holder):
                return [load, f"if {x} is not {last} and not ({fits}): {x} = {admit}"]
            if source.holder in self._written or var.nbytes > _REMEMBERED_BYTES:
                return [load, f"if not ({fits}): {x} = {admit}"]
            known = self.name([None])
            return [load, f"if {x} is not {known}[0]: {known}[0] = {x} = {admit}"]
        v, value = f"v{source.holder}", self.capture.call.inputs()[source.holder]
        if isinstance(value, Tensor):
            role = f"role_of({v}._node) != {self.name(role_of(value._node))}"
            role = role if value.requires_grad else f"{v}._node is not None and {role}"
            lines = [
                f"if type({v}) is not {self.name(type(value))} or {role}: return MISS",
                f"{x} = {v}._array",
            ]
            if not var.shape:  # `+=` changes an array, but replaces a scalar
                lines.append(f"if {self.name(is_scalar)}({v}) != {is_scalar(value)}: return MISS")
            if hasattr(value, "__dict__"):
                lines.append(f"if {v}.__dict__: return MISS")
        else:
            convert = "" if type(value) is np.ndarray else self.name(np.asarray)
            lines = [
                f"if type({v}) is not {self.name(type(value))}: return MISS",
                f"{x} = {convert}({v})",
            ]
            is_written = source.holder in {effect.holder for effect in self.capture.effects}
            if is_written and self.capture.differentiable:  # the gradient needs the old values
                lines.append(f"{x} = {x}.copy()")
        if self.capture.padding is not None and source.holder < len(self.capture.call.arrays):
            lines.append(f"{x} = {self.name(resized)}({x}, {shape})")
        return [*lines, f"if not ({fits}): {x} = {admit}"]

    def _aliasing(self) -> list[str]:
        """The trace took each argument for a Tensor of its own, which matters if any is changed."""
        inputs = list(enumerate(self.capture.call.inputs()))
        holders = dict.fromkeys(effect.holder for effect in self.capture.effects)
        state = {holder: None for holder in holders if isinstance(holder, Tensor)}
        changed = "".join(f"v{i}, " for i, _ in inputs if i in holders)
        guards = self.capture.guards
        symbols = "".join(f"{variable}, " for variable in self.capture.symbolic_arrays)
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
            if guards.keys and isinstance(value, Tensor):
                lines.append(f"if v{i} in {self.name(guards.keys)}: return {aliased}")
            if state and isinstance(value, Tensor):
                is_view = f"v{i}._view_of is not None and owner(v{i}) in {changed_ids}"
                lines.append(f"if v{i} in {self.name(state)} or {is_view}: return {aliased}")
        return lines


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]

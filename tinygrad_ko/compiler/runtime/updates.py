"""Updates state in its own memory, where nobody else can see that memory.

Such an array is a window on a `_Block`, and every view of it refers to the window. So two reference
counts tell whether anything but its Tensor holds that memory. If something does, the update goes
to a new block. The native call that writes holds the GIL, so no other thread and no Ctrl-C
can come between the count and the last write.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from sys import getrefcount
from time import perf_counter
from typing import Any

import numpy as np

from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.runtime.executable import Executable
from tinygrad_ko.compiler.runtime.pacing import Pacer
from tinygrad_ko.compiler.runtime.workspace import Workspace
from tinygrad_ko.compiler.schedule import preparation
from tinygrad_ko.compiler.schedule.memory import ALIGNMENT
from tinygrad_ko.compiler.schedule.updates import Roles, Update
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array

#: For less, keeping track costs more than a second copy.
_LEAST_BYTES = 32 << 10
#: To a window: the Tensor's, the launcher's variable and list, and here the call's. To its block:
#: the old window's and the new one's. To both: the watch list's, and that of the count itself.
_OWN_REFERENCES = [6, 4]


class _Block(np.ndarray[Any, Any]):
    start: int


def _new_array(like: Array, skew: int) -> Array:
    skew = ALIGNMENT * (skew * 5 % 64)  # spreads arrays of one size over the sets of the cache
    block = _Block(like.nbytes + ALIGNMENT + skew, np.uint8)
    block.start = -block.ctypes.data % ALIGNMENT + skew
    return np.ndarray(like.shape, like.dtype, block, block.start)


def roles_of(capture: Capture) -> Roles:
    """Which outputs are the next values of large Tensors, and which tell the path taken."""
    if capture.differentiable:  # the backward pass of a result needs the inputs as they were
        return Roles(steady=_steady_inputs(capture))
    inputs, given, positions = capture.program.inputs, capture.call.inputs(), {}
    for position, source in enumerate(capture.sources):
        tensor = given[source.holder] if source.kind == "argument" else source.holder
        is_whole = isinstance(tensor, Tensor) and tensor._view_of is None
        if is_whole and source.kind != "grad" and source.var.nbytes >= _LEAST_BYTES:
            positions[source.holder] = position
    replaces = {
        len(inputs) + output: positions[holder]
        for output, (kind, holder, var) in capture.effect_outputs().items()
        if kind != "grad" and holder in positions
        if var is not None and var[1:] == inputs[positions[holder]][1:]
    }
    inspects = [len(inputs) + output for output in capture.branch_outputs()]
    return Roles(replaces, inspects=inspects, steady=_steady_inputs(capture))


def _steady_inputs(capture: Capture) -> list[int]:
    """The Tensors that the function finds, and neither changes nor trains."""
    changed = {effect.holder for effect in capture.effects}
    trains = any(x.params.get("zero_wins") for x in capture.program.equations)  # as gradients do
    steady = {
        position: source.var.nbytes
        for position, source in enumerate(capture.sources)
        if source.kind == "tensor" and source.holder not in changed
        if not (trains and source.holder.requires_grad)
    }
    return list(steady) if sum(steady.values()) <= preparation.MOST_BYTES else []


def adopt(tensor: Tensor, skew: int) -> None:
    """Move `tensor` to a block now. Left to the first call, all state would be held twice."""
    if type(tensor._array.base) is not _Block and not tensor._views:
        array = _new_array(tensor._array, skew)
        array[...] = tensor._array
        tensor._array = array


def _place_for(update: Update, before: Array, tensor: Tensor | None) -> Array:
    """A new window on the block of `before`, if `tensor` has that; else new memory."""
    block = before.base
    if type(block) is _Block and tensor is not None and tensor._array is before:
        return np.ndarray(before.shape, before.dtype, block, block.start)
    array = _new_array(before, update.after)
    if update.is_partial:
        array[...] = before
    return array


class Updater:
    """Runs the late stages, which write in place. A launcher uses it so:

    failed = updater.begin()
    try: updater.run(arrays, tensors)
    finally: if failed[0]: updater.run_natively((updater.undo_header, *arrays)), or else commit
    """

    def __init__(self, executable: Executable, workspace: Workspace) -> None:
        self._updates, self._workspace = executable.plan.updates, workspace
        self._header, self.undo_header = workspace.late_header, workspace.undo_header
        self.run_natively = executable.pool.run_holding_gil
        self._pacer = Pacer(self.run_natively, functools.partial(workspace.share, late=True))

    def begin(self) -> memoryview:
        """The alarm's byte, set. Only a run that goes through to its end leaves it clear."""
        failed = self._workspace.memory.data
        failed[0] = 1
        return failed

    def run(self, arrays: list[Array], tensors: Sequence[Tensor]) -> None:
        """Put the updated outputs into `arrays`, in the memory of the inputs if that is free."""
        for update, tensor in zip(self._updates, tensors, strict=True):
            arrays[update.after] = _place_for(update, arrays[update.before], tensor)
        while True:
            shared = [x for x in self._updates if arrays[x.after].base is arrays[x.before].base]
            watched = [y for x in shared for y in (arrays[x.before], arrays[x.before].base)]
            call, free = (self._header, *arrays), _OWN_REFERENCES * len(shared)
            start = perf_counter()
            # Python switches threads only after calls and in loops: not from this count to the run.
            counts = [*map(getrefcount, watched)]
            if counts == free:
                self.run_natively(call)
                break
            for number, update in enumerate(shared):
                if counts[2 * number : 2 * number + 2] != _OWN_REFERENCES:
                    arrays[update.after] = _place_for(update, arrays[update.before], None)
        self._pacer.count(perf_counter() - start)

"""Arrays for a compiled function to write to.

A call never changes an array that anything else can see: it writes new ones, and then the Tensors
are pointed at them. So a failed call changes nothing, and what the caller kept stays as it was.
Arrays that nothing refers to any more are used again.
"""

from __future__ import annotations

from collections.abc import Sequence
from sys import getrefcount

import numpy as np

from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.core.types import Array
from tinygrad_ko.program.ir import Var

_WORTH_ALIGNING_BYTES = 4096


class Outputs:
    """All `arrays` are free if `sum(map(getrefcount, watched)) == idle`; else call `renew`."""

    __slots__ = ("_idle_counts", "_variables", "arrays", "idle", "watched")

    def __init__(self, variables: Sequence[Var]) -> None:
        self._variables = variables
        self._hold([_allocate(var) for var in variables])

    def _hold(self, arrays: list[Array]) -> None:
        self.arrays = tuple(arrays)
        # A view of an aligned array refers to the memory behind it, not to the array.
        self.watched = (*arrays, *[array.base for array in arrays if array.base is not None])
        arrays.clear()
        self._idle_counts = list(map(getrefcount, self.watched))
        self.idle = sum(self._idle_counts)

    def renew(self) -> None:
        """Replace the arrays that are still in use."""
        counts = list(map(getrefcount, self.watched))
        pairs = zip(map(id, self.watched), counts, self._idle_counts, strict=True)
        busy = {identity for identity, count, idle in pairs if count != idle}
        del pairs
        self._hold(
            [
                _allocate(var) if id(array) in busy or id(array.base) in busy else array
                for var, array in zip(self._variables, self.arrays, strict=True)
            ]
        )


def _allocate(var: Var) -> Array:
    if var.nbytes < _WORTH_ALIGNING_BYTES:
        return np.empty(var.shape, var.dtype)
    return aligned_empty(var.shape, var.dtype, skew=var.number * 5 % 64)  # spreads cache sets

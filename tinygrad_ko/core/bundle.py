"""Many small Tensors as one vector, so that an elementwise step takes one op for all of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.tensor import Tensor, raw


class Bundle(Tensor):
    """The values of its `members`, end to end and outside the graph. `spread` hands them back."""

    __slots__ = ("members",)

    members: Sequence[Tensor]

    @classmethod
    def of(cls, members: Sequence[Tensor]) -> Bundle | None:
        """None unless all are Tensors of one dtype, or if an observer must see each change."""
        arrays = [member._array for member in members if isinstance(member, Tensor)]
        is_uniform = len(arrays) == len(members) and len({array.dtype for array in arrays}) == 1
        if not is_uniform or current_mode.get().observers:
            return None
        bundle = object.__new__(cls)
        bundle.members, bundle._array = members, np.concatenate(arrays, axis=None)
        bundle._node = bundle._grad = bundle._view_of = bundle._views = None
        return bundle

    @classmethod
    def with_gradients(cls, tensors: Sequence[Tensor]) -> Bundle | None:
        """`of` those that have a `.grad`. The bundle's own `.grad` holds all of theirs."""
        members = [tensor for tensor in tensors if tensor._grad is not None]
        if (bundle := cls.of(members)) is not None:
            bundle._grad = np.concatenate([raw(member._grad) for member in members], axis=None)
        return bundle

    def spread(self) -> None:
        """Give each member its part, as an assignment to its `.data` would."""
        vector, end = self._array, 0
        for member in self.members:
            old = member._array
            start, end = end, end + old.size
            member._array, member._view_of = vector[start:end].reshape(old.shape).copy(), None

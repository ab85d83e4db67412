"""`Parameter` and `Buffer`, and the rule that keeps a Parameter from widening a float32 model."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import tinygrad_ko as tk

#: The parameters that are float64 only because their data was, which is NumPy's default.
adaptable: weakref.WeakValueDictionary[int, Parameter] = weakref.WeakValueDictionary()


class Parameter(tk.Tensor):
    """A Tensor that a Module learns: a copy of `data`, which by default requires a gradient.

    Arrays of floats keep their dtype, and the rest become float32. But float64 that was not asked
    for with `dtype=` becomes float32 once it shares a model with float32 parameters.

    >>> layer = nn.Linear(3, 3)
    >>> layer.gain = nn.Parameter(np.ones(3))
    >>> [(name, p.dtype.name) for name, p in layer.named_parameters()]
    [('weight', 'float32'), ('bias', 'float32'), ('gain', 'float32')]
    """

    def __init__(
        self,
        data: ArrayLike,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        own = getattr(data, "dtype", None)
        keeps_own = dtype is None and own is not None and np.dtype(own).kind not in "biu"
        super().__init__(data, requires_grad, own if keeps_own else dtype or np.float32, name)
        if keeps_own and self.dtype == np.float64:
            adaptable[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        restore, state, attributes = super().__reduce__()
        return restore, state, {**attributes, "_is_adaptable": id(self) in adaptable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("_is_adaptable", False):
            adaptable[id(self)] = self

    def detach(self) -> tk.Tensor:
        """The present values, outside the graph. A write to them changes this Parameter too."""
        return tk.snapshot(self)

    def cast_(self, dtype: DTypeLike) -> Self:
        adaptable.pop(id(self), None)
        return super().cast_(dtype)


class Buffer(tk.Tensor):
    """A copy of `data` that a Module registers as a buffer when it is assigned to an attribute."""

    persistent = True

    def __init__(self, data: ArrayLike, *, persistent: bool = True) -> None:
        super().__init__(data)
        if not persistent:
            self.persistent = False


def adapt(parameters: Iterable[Parameter]) -> None:
    """Cast the adaptable ones among a model's `parameters` to float32, if any other is."""
    members = list(parameters)
    if any(each.dtype == np.float32 for each in members):
        for each in members:
            if id(each) in adaptable:
                each.cast_(np.float32)

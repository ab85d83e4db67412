"""Running a function of batches, compiled where that is wanted and can be done."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import tinygrad_ko as tk
from nn.training.batches import Batch, are_plain_rows
from nn.training.budget import Budget, Kind
from nn.training.objective import Objective
from tinygrad_ko import Tensor, Value


def count_inputs(batch: Batch) -> int:
    return sum(math.prod(part.shape) for part in batch)


def maybe_compiled(
    function: Callable[..., Tensor],
    objective: Objective,
    budget: Budget | None,
    weight: float = 1,
    is_large: bool = False,
) -> Callable[..., Tensor]:
    """`function` of this rank's rows. `weight` is its work, as a share of a training step's.

    For a model that `is_large`, a short last batch is compiled along with the full ones. Compiled
    steps keep the memory of their gradients, so an eager one among them would take it twice.
    """
    if budget is None:
        return lambda *batch: function(*objective.own_rows(batch))

    @functools.partial(tk.jit, defer=False)
    def gathering(indices: Value, *arrays: Value) -> Tensor:  # all threads fetch the rows
        return function(*[tk.gather(array, indices) for array in arrays])

    @functools.cache
    def compiled(*pad: tuple[tuple[int, int], int]) -> Callable[..., Tensor]:
        return tk.jit(function, defer=False, pad=dict(pad))

    def kind_of(batch: Batch) -> Kind:
        shapes = [list(part.shape) for part in batch]
        # Ranks have rows of their own, and so might not agree on whether they can pad.
        pad = budget.padding(name, [*map(tuple, shapes)]) if objective.sharder is None else {}
        for (array, axis), multiple in pad.items():
            shapes[array][axis] += -shapes[array][axis] % multiple
        family = f"{[tuple(shape[1:]) for shape in shapes]}" if is_large and not pad else None
        return Kind(
            f"{name} {(*map(tuple, shapes),)}", family, count_inputs(batch), (*pad.items(),)
        )

    name, can_compile, latest = function.__name__, True, dict[Any, Kind]()

    def call(*batch: Any) -> Tensor:
        nonlocal can_compile, latest
        shapes = tuple([part.shape for part in batch])
        if shapes not in latest:
            latest = {shapes: kind_of(batch)}
        kind = latest[shapes]
        if can_compile and budget.admits(kind, weight):
            try:
                if objective.sharder is None and are_plain_rows(batch):
                    return gathering(batch[0].indices, *[rows.array for rows in batch])
                return compiled(*kind.pad)(*objective.own_rows(batch))
            except tk.JitError as error:  # raised while tracing, when no Tensor has changed yet
                if kind.pad:
                    budget.unpadded.append(name)
                    budget.compiled.pop(kind.name, None)
                    latest = {}
                else:
                    advice = "Pass compile=False to silence this."
                    message = f"Going on without compiling, which is slower. {error} {advice}"
                    warnings.warn(message, stacklevel=2)
                    can_compile = False
        return function(*objective.own_rows(batch))

    return call

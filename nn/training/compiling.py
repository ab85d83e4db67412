"""Running a function of batches, compiled where that is wanted and can be done."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import tinygrad_ko as tk
from nn.training.batches import Batch, are_plain_rows
from nn.training.budget import Budget
from nn.training.objective import Objective
from tinygrad_ko import Tensor, Value


def count_inputs(batch: Batch) -> int:
    return sum(math.prod(part.shape) for part in batch)


def maybe_compiled(
    function: Callable[..., Tensor],
    objective: Objective,
    compile: bool | Budget,
    weight: float = 1,
    is_large: bool = False,
) -> Callable[..., Tensor]:
    """`function` of this rank's rows. `weight` is its work, as a share of a training step's.

    For a model that `is_large`, a short last batch is compiled along with the full ones. Compiled
    steps keep the memory of their gradients, so an eager one among them would take it twice.
    """
    if compile is False:
        return lambda *batch: function(*objective.own_rows(batch))

    @functools.partial(tk.jit, defer=False)
    def gathering(indices: Value, *arrays: Value) -> Tensor:  # all threads fetch the rows
        return function(*[tk.gather(array, indices) for array in arrays])

    compiled = tk.jit(function, defer=False)
    kinds: dict[tuple[tk.Shape, ...], tuple[str, str | None, int]] = {}

    def is_compiled(batch: Batch) -> bool:
        if isinstance(compile, bool):
            return compile
        shapes = tuple([part.shape for part in batch])
        if shapes not in kinds:
            family = f"{[shape[1:] for shape in shapes]}" if is_large else None
            kinds[shapes] = f"{function.__name__} {shapes}", family, count_inputs(batch)
        return compile.admits(*kinds[shapes], weight)

    def call(*batch: Any) -> Tensor:
        nonlocal compile
        if is_compiled(batch):
            try:
                if objective.sharder is None and are_plain_rows(batch):
                    return gathering(batch[0].indices, *[rows.array for rows in batch])
                return compiled(*objective.own_rows(batch))
            except tk.JitError as error:  # raised while tracing, when no Tensor has changed yet
                advice = "Pass compile=False to silence this."
                warnings.warn(
                    f"Going on without compiling, which is slower. {error} {advice}", stacklevel=2
                )
                compile = False
        return function(*objective.own_rows(batch))

    return call

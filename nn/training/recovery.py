"""What `fit` does about a non-finite loss.

A snapshot before every step would cost more than a small step does. So one is taken now and then,
and after a failure the steps since are run again, this time watched closely.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import tinygrad_ko as tk
from nn.training.batches import Batch, Stretch
from nn.training.history import History
from nn.training.mpi import World
from nn.training.objective import Objective
from nn.training.stepping import Stepper


class NonFiniteLoss(FloatingPointError):
    """Training met a NaN or an infinity. `history` has the steps up to there."""

    history: History


class Leg(NamedTuple):
    """Consecutive steps, and the way back to before the first of them."""

    go_back: Callable[[], None]
    batches: Stretch
    steps_before: int


class _Step(NamedTuple):
    go_back: Callable[[], None]
    batch: Batch
    steps_before: int


def _steps(stepper: Stepper, legs: Sequence[Leg]) -> Iterator[_Step]:
    for leg in legs:
        leg.go_back()
        for number, batch in enumerate(leg.batches(), leg.steps_before):
            yield _Step(stepper.snapshot(), batch, number)


def recover(stepper: Stepper, legs: Sequence[Leg], history: History, ranks: World) -> NonFiniteLoss:
    """Leave the model with its last good weights, and explain what came after them."""
    earlier = step = None
    what, cause = "The loss", "It did not recur on running the steps again."
    for latest in _steps(stepper, legs):
        earlier, step = step, latest
        loss = stepper.step(*step.batch).item()
        if not (math.isfinite(loss) and stepper.has_finite_weights()):
            what = "A weight" if math.isfinite(loss) else "The loss"
            step.go_back()
            causes = ranks.gather(_explain(stepper.objective, step.batch))
            cause = next(filter(None, causes), _OVERFLOW)
            break
        if stepper.schedule is not None:
            stepper.schedule()
    assert step is not None
    step.go_back()
    kept = step
    if earlier is not None:  # weights that fail on a batch which was fine are themselves at fault
        with tk.no_grad():
            loss = stepper.objective(*stepper.objective.own_rows(earlier.batch)).item()
        kept = step if all(ranks.gather(math.isfinite(loss))) else earlier
        kept.go_back()
    del history.losses[kept.steps_before :]
    error = NonFiniteLoss(
        f"{what} stopped being finite at step {step.steps_before + 1}, so training stopped. The "
        f"model keeps its last good weights, from before step {kept.steps_before + 1}.\n{cause}"
    )
    error.history = history
    return error


_LOWER_THE_RATE = "If the loss had been rising, lower the learning rate."
_OVERFLOW = "The update itself overflowed. Lower the learning rate, or clip the gradients."


def _explain(objective: Objective, batch: Batch) -> str | None:
    parts = objective.own_rows(batch)
    advice = _LOWER_THE_RATE
    for index, part in enumerate(parts, 1):
        if not np.isfinite(part).all():
            what = "NaN" if np.isnan(part).any() else "infinity"
            kind = "targets" if index == len(parts) else "inputs"
            advice = f"That batch has {what} among its {kind}. Fill in or drop such values."
    try:
        with tk.detect_anomaly():
            *inputs, target = map(tk.Tensor, parts)
            objective.loss(objective.model(*inputs), target).backward()
    except tk.AnomalyError as anomaly:
        return f"{anomaly}\n{advice}"
    return None if advice is _LOWER_THE_RATE else advice

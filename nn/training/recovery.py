"""What `fit` does about a non-finite loss.

A snapshot before every step would cost more than a small step does. So one is taken now and then,
and after a failure the steps since are run again, this time watched closely. A large model
has no snapshots: its steps refuse a bad update, so only the last step is run again.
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
    what = "The loss or a gradient" if stepper.is_guarded else "The loss"
    cause = "It did not recur on running the steps again."
    for latest in _steps(stepper, legs):
        earlier, step = step, latest
        loss = stepper.step(*step.batch)
        if not (math.isfinite(loss) and stepper.has_finite_weights()):
            what = "A weight" if math.isfinite(loss) else what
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
    if not stepper.has_finite_weights() and stepper.is_guarded and history.losses:
        return overflow(history)
    return _error(
        f"{what} stopped being finite at step {step.steps_before + 1}, so training stopped. The "
        f"model keeps its last good weights, from before step {kept.steps_before + 1}.\n{cause}",
        history,
    )


def overflow(history: History) -> NonFiniteLoss:
    """For a guarded model whose update went wrong although its gradients were finite."""
    return _error(
        f"A weight stopped being finite by step {len(history.losses)}, so training stopped. The "
        f"model is too large to keep earlier weights of, so load a checkpoint.\n{_OVERFLOW}",
        history,
    )


def _error(message: str, history: History) -> NonFiniteLoss:
    error = NonFiniteLoss(message)
    error.history = history
    return error


_LOWER_THE_RATE = "If the loss had been rising, lower the learning rate."
_OVERFLOW = "The update itself overflowed. Lower the learning rate, or clip the gradients."


def _explain(objective: Objective, batch: Batch) -> str | None:
    parts = objective.rows_to_examine(batch)
    advice = _LOWER_THE_RATE
    for index, part in enumerate(parts):
        if not np.isfinite(part).all():
            what = "NaN" if np.isnan(part).any() else "infinity"
            kind = "targets" if objective.form.is_target(index) else "inputs"
            advice = f"That batch has {what} among its {kind}. Fill in or drop such values."
    try:
        with tk.detect_anomaly():
            objective.forward(*parts)[0].backward()
    except tk.AnomalyError as anomaly:
        return f"{anomaly}\n{advice}"
    return None if advice is _LOWER_THE_RATE else advice

"""One training step, and snapshots of all that it changes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import tinygrad_ko as tk
from nn.optim import Optimizer, clip_grad_norm_
from nn.optim.lr_scheduler import LRScheduler
from nn.optim.optimizer import parameters_of
from nn.training.distributed import DistributedOptimizer
from nn.training.objective import Objective
from tinygrad_ko import Tensor, Value


def _step_function(
    objective: Objective, optimizer: Optimizer, clip_norm: float | None
) -> Callable[..., Tensor]:
    """`tk.jit` watches all that the function can reach, so it is kept apart from data and logs."""

    def differentiate(*batch: Value) -> Tensor:
        optimizer.zero_grad()
        loss = objective(*batch)
        loss.backward()
        return loss.detach()

    def step(*batch: Value) -> Value:
        if isinstance(optimizer, DistributedOptimizer):  # the loss travels with the gradients
            return optimizer.step(lambda: differentiate(*batch))
        loss = differentiate(*batch)
        if clip_norm is not None:
            clip_grad_norm_(parameters_of(optimizer), clip_norm)
        optimizer.step()
        return loss

    return step


class Stepper:
    """`step(*batch)` updates the model and gives the loss; `schedule()` follows each step."""

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        clip_norm: float | None,
        compile: bool,
    ) -> None:
        self.objective, self.optimizer, self.scheduler = objective, optimizer, scheduler
        step = _step_function(objective, optimizer, clip_norm)
        self.step = objective.prepared(step, compile)
        self.schedule = None if scheduler is None else scheduler.step
        model = objective.model
        self._tensors = {*model.parameters(), *model.buffers(), *parameters_of(optimizer)}

    def has_finite_weights(self) -> bool:
        """Whether all the parameters that are being trained are finite."""
        trained = (param for param in parameters_of(self.optimizer) if param.requires_grad)
        return all(np.isfinite(param.numpy()).all() for param in trained)

    def snapshot(self) -> Callable[[], None]:
        """A function that goes back to the present. Nothing is copied: updates make new arrays."""
        values, random_state = [tensor.detach() for tensor in self._tensors], tk.get_rng_state()
        parts = [part for part in (self.optimizer, self.scheduler) if part is not None]
        states = [part.state_dict() for part in parts]

        def go_back() -> None:
            for tensor, value in zip(self._tensors, values, strict=True):
                tensor.data = value
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            tk.set_rng_state(random_state)
            self.optimizer.zero_grad()

        return go_back

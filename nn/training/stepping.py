"""One training step, and snapshots of all that it changes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.optim import Optimizer, clip_grad_norm_
from nn.optim.clipping import square_sum
from nn.optim.lr_scheduler import LRScheduler
from nn.optim.optimizer import parameters_of, real_pairs
from nn.training.budget import Budget, Unlimited, costs_of
from nn.training.compiling import count_inputs, maybe_compiled
from nn.training.distributed import DistributedOptimizer, unwrapped
from nn.training.mpi import World
from nn.training.objective import Objective
from tinygrad_ko import Tensor, Value

#: A model with more bytes of parameters is guarded, as snapshots would triple its memory.
_SNAPSHOT_BYTES = 2**21


class _UpdateRefused(FloatingPointError):
    pass


def _guarded(loss: Tensor, params: list[Tensor]) -> Tensor:
    """`loss`, if it is finite and the gradients' squares are."""
    total, limit = abs(loss).astype(np.float64).sum(), math.inf
    for param in params:
        if param.grad is not None:
            total = total + square_sum(real_pairs(param.grad))
            limit = min(limit, math.inf if param.dtype in (float, complex) else 3e38)
    checked: Tensor = tk.require(loss, (total < limit).reshape(loss.shape), "", _UpdateRefused)
    return checked


def _step_function(
    objective: Objective, optimizer: Optimizer, clip_norm: float | None, is_guarded: bool
) -> Callable[..., Tensor]:
    """`tk.jit` watches all that the function can reach, so it is kept apart from data and logs."""
    joiner = optimizer if isinstance(optimizer, DistributedOptimizer) else None
    rule = optimizer if joiner is None else joiner.optimizer

    def differentiate(batch: tuple[Value, ...], watch: Callable[[Tensor], None] | None) -> Tensor:
        rule.zero_grad()
        loss = objective(*batch)
        if watch is not None:
            watch(loss)
        loss.backward()
        loss = loss.detach()
        if joiner is not None:  # the loss travels with the gradients
            loss = joiner.join(loss)
        elif clip_norm is not None:
            clip_grad_norm_(parameters_of(rule), clip_norm)
        return _guarded(loss, parameters_of(rule)) if is_guarded else loss

    def step(*batch: Value, watch: Callable[[Tensor], None] | None = None) -> Tensor:
        loss = differentiate(batch, watch)
        rule.step()
        if is_guarded and clip_norm is not None:  # or the clipped gradients would be stored too
            rule.zero_grad()
        return loss

    def search(*batch: Value) -> Any:
        totals = []

        def closure() -> Tensor:
            loss = differentiate(batch, None)
            totals.append(objective.totals.detach())
            return loss

        loss = rule.step(closure)
        objective.totals.data = totals[0]  # the batch counts once
        return loss

    return search if rule.needs_closure else step


class Stepper:
    """`step(*batch)` updates the model and gives the loss; `schedule()` follows each step.

    A small model goes back from a bad step by a snapshot. A large one `is_guarded`: a step whose
    loss or gradients are not finite makes no update, and gives NaN.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        clip_norm: float | None,
        budget: Budget | None,
        ranks: World,
    ) -> None:
        self.objective, self.optimizer, self.scheduler = objective, optimizer, scheduler
        self.schedule = None if scheduler is None else scheduler.step
        self._ranks, trained = ranks, parameters_of(optimizer)
        searches = unwrapped(optimizer).needs_closure
        size = sum(param.size * param.dtype.itemsize for param in trained)
        self.is_guarded = size > _SNAPSHOT_BYTES and not searches
        budget = None if searches else budget  # a search branches on each loss
        self._budget = None if isinstance(budget, Unlimited) else budget
        self._function = _step_function(objective, optimizer, clip_norm, self.is_guarded)
        self._run = maybe_compiled(self._function, objective, budget, is_large=self.is_guarded)
        model = objective.model
        self._tensors = {tensor for _, tensor in model.named_buffers()}
        if not self.is_guarded:
            self._tensors |= {*model.parameters(), *trained}

    def step(self, *batch: Value) -> float:
        if self.is_guarded:  # a compiled step would keep the last gradients until it ends
            self.optimizer.zero_grad()
        try:
            if self._budget is not None and self._budget.costs is None:
                return float(self._estimate_costs(self._budget, batch).item())
            return float(self._run(*batch).item())
        except _UpdateRefused:
            return math.nan

    def _estimate_costs(self, budget: Budget, batch: tuple[Value, ...]) -> Tensor:
        def watch(loss: Tensor) -> None:  # all ranks must come to the same choices
            budget.costs = self._ranks.gather(costs_of(loss, count_inputs(batch)))[0]

        budget.padding(self._function.__name__, [part.shape for part in batch])
        return self._function(*self.objective.own_rows(batch), watch=watch)

    def has_finite_weights(self) -> bool:
        """Whether all the parameters that are being trained are finite."""
        trained = (param for param in parameters_of(self.optimizer) if param.requires_grad)
        return all(np.isfinite(param.numpy()).all() for param in trained)

    def snapshot(self) -> Callable[[], None]:
        """A function that goes back to the present; if `is_guarded`, only from a refused step.

        Nothing is copied here: an update leaves alone the arrays that are still referred to.
        """
        values, random_state = [tensor.detach() for tensor in self._tensors], tk.get_rng_state()
        parts: list[Any] = (
            [] if self.is_guarded else list(filter(None, (self.optimizer, self.scheduler)))
        )
        states = [part.state_dict() for part in parts]

        def go_back() -> None:
            for tensor, value in zip(self._tensors, values, strict=True):
                tensor.data = value
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            tk.set_rng_state(random_state)
            self.optimizer.zero_grad()

        return go_back

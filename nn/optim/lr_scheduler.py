"""Learning-rate schedules. Call `step()` after the optimizer's, outside any `tk.jit` function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from nn.optim.optimizer import Optimizer
from nn.optim.scheduler import LRScheduler

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


def _check_positive(name: str, value: float) -> None:
    if not value > 0:
        raise ValueError(f"{name} must be above 0, but is {value}.")


def _per_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} parameter groups.")
    return values


def _cosine(progress: float) -> float:
    """From 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(epoch)`; one function, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _per_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base_lr * factor(self.last_epoch) for base_lr, factor in pairs]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps.

    After t steps, lr = first_lr * gamma ** (t // step_size).

    >>> optimizer = nn.optim.SGD([nn.Parameter(0.0)], lr=1.0)
    >>> schedule = nn.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    >>> for epoch in range(4):
    ...     print(schedule.get_last_lr(), end=" ")
    ...     schedule.step()
    [1.0] [1.0] [0.5] [0.5]
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        _check_positive("step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def rate(self, lr: float, base_lr: float) -> float:
        return lr * self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else lr


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def rate(self, lr: float, base_lr: float) -> float:
        return lr * self.gamma ** self.milestones.count(self.last_epoch)


class LinearLR(LRScheduler):
    """Warm-up: a factor on the rate goes from `start_factor` to `end_factor` in a line.

    >>> optimizer = nn.optim.SGD([nn.Parameter(0.0)], lr=1.0)
    >>> schedule = nn.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.5, total_iters=2)
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.75]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _check_positive("start_factor", start_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters

    def rate(self, lr: float, base_lr: float) -> float:
        epoch = self.last_epoch
        if epoch == 0:
            return lr * self.start_factor
        return (
            lr if epoch > self.total_iters else lr * self._factor(epoch) / self._factor(epoch - 1)
        )


class ConstantLR(LinearLR):
    """Warm-up: the rate times `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, factor, 1.0, total_iters, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.start_factor if epoch < self.total_iters else 1.0


class CosineAnnealingLR(LRScheduler):
    """Half a cosine from the first rate down to `eta_min` in `T_max` steps.

    After t steps, lr = eta_min + (first_lr - eta_min) * (1 + cos(pi * t / T_max)) / 2.

    >>> optimizer = nn.optim.SGD([nn.Parameter(0.0)], lr=1.0)
    >>> schedule = nn.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=2)
    >>> schedule.step()
    >>> round(schedule.get_last_lr()[0], 6)
    0.5
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _check_positive("T_max", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def rate(self, lr: float, base_lr: float) -> float:
        if self.last_epoch == 0:
            return lr
        now, before = (_cosine((self.last_epoch - back) / self.T_max) for back in (0, 1))
        if before == 0:
            return self.eta_min + (base_lr - self.eta_min) * now
        return self.eta_min + (lr - self.eta_min) * now / before  # keeps others' changes to `lr`


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine descents, the first of `T_0` steps and each next one `T_mult` times as long."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        _check_positive("T_0", T_0)
        _check_positive("T_mult", int(T_mult))
        self.T_0, self.T_mult, self.eta_min = T_0, int(T_mult), eta_min
        super().__init__(optimizer, last_epoch)

    def rate(self, lr: float, base_lr: float) -> float:
        position, length = self.last_epoch, self.T_0
        while self.T_mult > 1 and position >= length:
            position, length = position - length, length * self.T_mult
        return self.eta_min + (base_lr - self.eta_min) * _cosine(position % length / length)


class OneCycleLR(LRScheduler):
    """Up to `max_lr` and far down again, while the momentum does the opposite. Step each batch.

    The rate starts at max_lr / div_factor, peaks after the share `pct_start` of `total_steps`, and
    ends at its start over `final_div_factor`.

    >>> optimizer = nn.optim.SGD([nn.Parameter(0.0)])
    >>> schedule = nn.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1.0, total_steps=100)
    >>> round(schedule.get_last_lr()[0], 6)
    0.04
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int = 0,
        steps_per_epoch: int = 0,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = total_steps or epochs * steps_per_epoch
        _check_positive("total_steps, or epochs times steps_per_epoch,", self.total_steps)
        if anneal_strategy not in ("cos", "linear") or not 0 <= pct_start <= 1:
            raise ValueError("Need anneal_strategy 'cos' or 'linear', and pct_start from 0 to 1.")
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.defaults):
            raise ValueError("This optimizer has no momentum. Pass cycle_momentum=False.")
        self.peak_step, self.anneal_strategy = pct_start * self.total_steps - 1, anneal_strategy
        self.three_phase = three_phase
        self.momenta = [max_momentum, base_momentum, max_momentum] if cycle_momentum else None
        self.factors = [1.0, div_factor, 1 / final_div_factor]
        peaks = _per_group(optimizer, "max_lr", max_lr)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["initial_lr"] = peak / div_factor
        super().__init__(optimizer, last_epoch)

    def _along(self, start: float, peak: float, end: float) -> float:
        step, top, last = self.last_epoch, self.peak_step, self.total_steps - 1
        if step <= top:
            progress, goal = (step / top if top else 1.0), peak
        elif self.three_phase and step <= 2 * top:
            progress, start, goal = step / top - 1, peak, start
        elif self.three_phase:
            progress, goal = (step - 2 * top) / (last - 2 * top or 1), end
        else:
            progress, start, goal = (step - top) / (last - top or 1), peak, end
        left = _cosine(progress) if self.anneal_strategy == "cos" else 1 - progress
        return goal + (start - goal) * left

    def rate(self, lr: float, base_lr: float) -> float:
        return base_lr * self._along(*self.factors)

    def _advance(self) -> None:
        if self.last_epoch >= self.total_steps:
            raise ValueError(f"This OneCycleLR has already made its {self.total_steps} steps.")
        super()._advance()
        self._set_momentum()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._set_momentum()

    def _set_momentum(self) -> None:
        if self.momenta is None:
            return
        momentum = self._along(*self.momenta)
        for group in self.optimizer.param_groups:
            if "betas" not in group:
                group["momentum"] = momentum
                continue
            if not isinstance(group["betas"], list):  # changed in place, so `tk.live` follows it
                group["betas"] = list(group["betas"])
            group["betas"][0] = momentum


class SequentialLR(LRScheduler):
    """One schedule after another, such as a warm-up and a cosine, changing at `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"{len(schedulers)} schedules need {len(schedulers) - 1} milestones.")
        for scheduler in schedulers:
            if scheduler.optimizer is not optimizer or isinstance(scheduler, ReduceLROnPlateau):
                raise ValueError("Each schedule must be of this optimizer, and need no metric.")
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        optimizer.replayed_schedules = [
            s for s in optimizer.replayed_schedules if s not in schedulers
        ]
        super().__init__(optimizer, last_epoch)

    def _advance(self) -> None:
        self.last_epoch += 1
        current = self.schedulers[sum(self.last_epoch >= start for start in self.milestones)]
        if self.last_epoch == 0 or self.last_epoch in self.milestones:
            self._set(current.base_lrs)
            current.last_epoch = -1
        current._advance()

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "parts": [part.settings() for part in self.schedulers]}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "parts": [part.state_dict() for part in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for part, state in zip(self.schedulers, vars(self).pop("parts"), strict=True):
            part.load_state_dict(state)

    def differences(self, state_dict: Mapping[str, Any]) -> list[str]:
        if (parts := len(state_dict.get("parts", ()))) != len(self.schedulers):
            return [f"it has {parts} parts, not {len(self.schedulers)}"]
        return super().differences(state_dict)


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has stalled for more than `patience` steps.

    >>> optimizer = nn.optim.SGD([nn.Parameter(0.0)], lr=1.0)
    >>> schedule = nn.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    >>> for loss in [0.5, 0.5, 0.5]:
    ...     schedule.step(loss)
    >>> schedule.get_last_lr()
    [0.1]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or not factor < 1:
            raise ValueError("Need mode 'min' or 'max', threshold_mode 'rel' or 'abs', factor < 1.")
        self.optimizer, self.last_epoch = optimizer, 0
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self.min_lr = min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        _per_group(optimizer, "min_lr", min_lr)
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Move on by one, given the latest value of the metric."""
        value, sign = float(metrics), 1 if self.mode == "max" else -1
        relative = self.threshold_mode == "rel"
        margin = sign * self.threshold
        bar = self.best * (1 + margin) if relative else self.best + margin
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if sign * value > sign * bar:
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            floors = _per_group(self.optimizer, "min_lr", self.min_lr)
            self._set(map(self._reduced, self.get_last_lr(), floors))

    def _reduced(self, lr: float, floor: float) -> float:
        reduced = max(lr * self.factor, floor)
        return reduced if lr - reduced > self.eps else lr

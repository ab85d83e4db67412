"""What all learning-rate schedules share: their position, its replay, and their state."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from nn.optim.optimizer import Optimizer

#: Attributes that refer to other objects, and so are not saved.
_LINKS = ("optimizer", "lr_lambdas", "schedulers")
#: Attributes that change as a schedule runs, and so are no settings.
_PROGRESS = ("last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter")


class LRScheduler:
    """The base of all schedules. A subclass defines `rate`, or `get_lr` for all groups at once.

    `last_epoch` counts the calls of `step`, be they once an epoch or once a batch. A schedule
    that is made with one sets the rates that it would have reached by `last_epoch + 1`.
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = optimizer, -1
        self.base_lrs: list[float] = []
        if last_epoch == -1:
            self._advance()
        else:
            self.replay(last_epoch + 1)

    def replay(self, epoch: int) -> None:
        """Go from the first rates to `epoch`. The present ones may include any part of the way.

        Other schedules of the optimizer that have just been taken there go along.
        """
        chain = [
            other
            for other in self.optimizer.replayed_schedules
            if other.last_epoch == epoch and other.settings() != self.settings()
        ]
        self.optimizer.replayed_schedules = chain = [*chain, self]
        for group in self.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        for schedule in chain:
            schedule.last_epoch = -1
        for _ in range(epoch + 1):
            for schedule in chain:
                schedule._advance()

    def rate(self, lr: float, base_lr: float) -> float:
        """A group's rate at `last_epoch`, given its present rate and its first."""
        raise NotImplementedError(f"{type(self).__name__} must define rate() or get_lr().")

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        return list(map(self.rate, self.get_last_lr(), self.base_lrs))

    def get_last_lr(self) -> list[float]:
        """Each group's present rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Move on by one."""
        self._advance()

    def _advance(self) -> None:
        self.last_epoch += 1
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:  # new to this schedule
            group.setdefault("initial_lr", group["lr"])
            self.base_lrs.append(group["initial_lr"])
        self._set(self.get_lr())

    def _set(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = float(rate)

    def settings(self) -> dict[str, Any]:
        """What the schedule was made with, as far as that is data."""
        found = {k: v for k, v in vars(self).items() if k not in (*_LINKS, *_PROGRESS)}
        return {"kind": type(self).__name__, **found}

    def state_dict(self) -> dict[str, Any]:
        """Position, settings and the present rates."""
        state = {k: v for k, v in vars(self).items() if k not in _LINKS}
        return copy.deepcopy({**state, "_last_lr": self.get_last_lr()})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`, and give the optimizer its rates."""
        if differences := self.differences(state_dict):
            raise ValueError(f"The schedule's state does not fit: {'; '.join(differences)}.")
        state = copy.deepcopy(dict(state_dict))
        self._set(state.pop("_last_lr", self.get_last_lr()))
        vars(self).update(state)

    def differences(self, state_dict: Mapping[str, Any]) -> list[str]:
        """What keeps `state_dict` from being loaded, in words."""
        rates = self.get_last_lr()
        if (groups := len(state_dict.get("_last_lr", rates))) != len(rates):
            return [f"it is for {groups} parameter groups, not {len(rates)}"]
        return []

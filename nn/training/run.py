"""A training run in progress: its place in the data, its epochs, and how it is saved."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from nn.training import checkpoints
from nn.training.batches import Source
from nn.training.budget import Budget, Costs
from nn.training.checkpoint_format import CheckpointFile
from nn.training.evaluation import Evaluator
from nn.training.history import History
from nn.training.mpi import World
from nn.training.recovery import Leg, overflow, recover
from nn.training.resuming import check_same, optimizer_settings
from nn.training.stepping import Stepper
from tinygrad_ko import Value

#: Snapshots, the progress bar and Ctrl-C are seen to between legs of about this long.
_LEG_SECONDS = 0.1
#: Part of the checkpoint format.
_SAVED_HISTORY = ("by_epoch", "sets", "epoch_ends", "best_epoch")


@dataclass
class Run:
    """The state of one call of `fit`, whose docstring describes the fields that it sets."""

    stepper: Stepper
    source: Source
    validation: dict[str, Source]
    evaluator: Evaluator
    scheduler: LRScheduler | None
    ranks: World
    epochs: float
    steps: float
    monitor: str
    sign: int  # makes smaller values of `monitor` the better ones
    patience: int | None
    checkpoint: Path | None
    checkpoint_every: int | None
    on_epoch: Callable[[History], object] | None
    budget: Budget
    settings: dict[str, Any]  # as the run began

    history: History = field(default_factory=History)
    best_weights: dict[str, Value] = field(default_factory=dict)
    _legs: list[Leg] = field(default_factory=list)
    _leg_length = 1
    _interrupted = False

    @property
    def _position(self) -> int:
        """The batches done in the present epoch."""
        ends = self.history.epoch_ends
        return len(self.history.losses) - (ends[-1] if ends else 0)

    def train(self, report: Callable[[], None]) -> None:
        """Run to the end."""
        history = self.history
        with self._deferring_interrupts(), np.errstate(all="ignore"):
            while len(history.epoch_ends) < self.epochs and not self._has_stalled():
                self.source.begin(len(history.epoch_ends), self._position)
                while len(history.losses) < self.steps and self._run_leg():
                    report()
                self._check_weights()
                if len(history.losses) >= self.steps:
                    self._save()  # with the epoch still open, so that a longer run can go on
                    if self._position:
                        self._close_epoch()
                    break
                self._close_epoch()
                self._step_schedule()
                self._save()
        if self.best_weights:
            self.stepper.objective.model.load_state_dict(self.best_weights)

    def _run_leg(self) -> bool:
        losses, stepper, every = self.history.losses, self.stepper, self.checkpoint_every
        done = len(losses)
        until_saving = every - done % every if every else math.inf
        batches = self.source.take(int(min(self._leg_length, self.steps - done, until_saving)))
        if batches is None:
            return False
        legs, step, schedule = self._legs, stepper.step, stepper.schedule
        if stepper.is_guarded:
            legs.clear()
        legs.append(Leg(stepper.snapshot(), batches, done))
        started = time.perf_counter()
        for batch in batches():
            loss = step(*batch)
            if not math.isfinite(loss):
                raise recover(stepper, legs, self.history, self.ranks)
            losses.append(loss)
            del legs[:-1]  # the leg before ended in weights that have now proved good
            if schedule is not None:
                schedule()
        if not stepper.is_guarded and not stepper.has_finite_weights():
            raise recover(stepper, legs, self.history, self.ranks)
        pace = (time.perf_counter() - started) / (len(losses) - done) / self.ranks.size
        pace, interrupted = self.ranks.sum(np.array([pace, self._interrupted]))
        if not stepper.is_guarded:
            self._leg_length = min(int(_LEG_SECONDS / (pace + 1e-6)) + 1, 16 * self._leg_length)
        if interrupted or (every and len(losses) % every == 0):
            self._check_weights()
            self._save()
        if interrupted:
            raise KeyboardInterrupt
        return True

    def _check_weights(self) -> None:
        """For a guarded model, which is spared a look at them after each leg."""
        if self.stepper.is_guarded and not self.stepper.has_finite_weights():
            raise overflow(self.history)

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C waits for the end of a leg, where no update is half done."""

        def note(*_: object) -> None:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True

        ours = threading.current_thread() is threading.main_thread()
        ours = ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if ours:
            signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._interrupted:
            raise KeyboardInterrupt

    def _close_epoch(self) -> None:
        history, objective = self.history, self.stepper.objective
        means = {"": objective.take_means(self.ranks)}
        self.ranks.broadcast([buffer for _, buffer in objective.model.named_buffers()])
        means |= {name: self.evaluator(source) for name, source in self.validation.items()}
        history.add_epoch(means)
        if self.patience is not None:
            values, best = history[self.monitor], history.best_epoch
            if self.sign * values[-1] < (math.inf if best is None else self.sign * values[best]):
                self._keep_as_best()
        if self.on_epoch is not None:
            self.on_epoch(history)

    def _keep_as_best(self) -> None:
        self.history.best_epoch = len(self.history.epoch_ends) - 1
        self.best_weights = dict(self.stepper.objective.model.state_dict())

    def _step_schedule(self) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(self.history[self.monitor][-1])
        elif self.scheduler is not None and self.stepper.schedule is None:
            self.scheduler.step()

    def _has_stalled(self) -> bool:
        best = -1 if self.history.best_epoch is None else self.history.best_epoch
        waited = len(self.history.epoch_ends) - 1 - best
        return self.patience is not None and waited >= self.patience

    def _save(self) -> None:
        if self.checkpoint is None:
            return
        history, objective = self.history, self.stepper.objective
        totals = self.ranks.sum(objective.totals.numpy())
        place = {
            "settings": self.settings,
            "present_settings": optimizer_settings(self.stepper.optimizer, self.scheduler),
            "seed": self.source.seed,
            "validation_seeds": {name: part.seed for name, part in self.validation.items()},
            "budget": asdict(self.budget),
            "random_states": self.ranks.gather(tk.get_rng_state().item()),
            "history": {name: getattr(history, name) for name in _SAVED_HISTORY},
        }
        if self.ranks.rank == 0:
            arrays = {f"best.{name}": value for name, value in self.best_weights.items()}
            checkpoints.save(
                self.checkpoint,
                objective.model,
                self.stepper.optimizer,
                self.scheduler,
                arrays={"step_loss": history.step_loss, "totals": totals, **arrays},
                metadata={"fit": place},
            )
        self.ranks.gather(None)  # no rank goes on, or ends the job, before the file is there

    def resume(self, path: Path) -> None:
        """Go on from where the run that saved `path` was."""
        with checkpoints.opened(path) as saved:
            self._resume(saved, path)

    def _resume(self, saved: CheckpointFile, path: Path) -> None:
        objective, arrays = self.stepper.objective, saved.arrays()
        if "fit" not in saved.metadata:
            raise ValueError(f"{path} was not written by fit. Use nn.load for its weights.")
        place = saved.metadata["fit"]
        check_same(path, self.settings, place["settings"], place.get("present_settings", {}))
        self.settings |= place["settings"]
        checkpoints.restore(saved, objective.model, self.stepper.optimizer, self.scheduler)
        for name in _SAVED_HISTORY:
            setattr(self.history, name, place["history"][name])
        self.history.losses.frombytes(arrays["step_loss"].tobytes())
        best = (name for name in arrays if name.startswith("best."))
        self.best_weights = {name.removeprefix("best."): arrays[name] for name in best}
        if self.patience is None:  # or the run would end by going back to them
            self.best_weights, self.history.best_epoch = {}, None
        elif not self.best_weights and self.history.epoch_ends:  # the waiting starts here
            self._keep_as_best()
        self.source.seed = place["seed"]
        for name, seed in place.get("validation_seeds", {}).items():
            self.validation[name].seed = seed
        vars(self.budget).update(place.get("budget", {}))
        self.budget.costs = self.budget.costs and Costs(*self.budget.costs)
        rank, states = self.ranks.rank, place["random_states"]
        tk.manual_seed(states[rank % len(states)] + rank // len(states))
        objective.totals.data = arrays["totals"] * (rank == 0)

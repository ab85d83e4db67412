"""What a resumed run must share with the saved one. Anything else would be overwritten unseen."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nn.module import Module
from nn.optim import Optimizer
from nn.optim.lr_scheduler import LRScheduler
from nn.optim.optimizer import settings_of
from nn.training.batches import Arrays, Source, checksum_of_targets
from nn.training.checkpoint_format import as_json
from nn.training.distributed import unwrapped
from nn.training.objective import Objective


def data_settings(
    source: Source, validation: Mapping[str, Source], objective: Objective
) -> dict[str, Any]:
    """Those on which the place in the data and the record of the run depend."""
    loss: Any = getattr(objective.loss, "func", objective.loss)
    name = getattr(loss, "__name__", type(loss).__name__)
    return {
        "data": source.summary,
        "checksum of targets": checksum_of_targets(source) if isinstance(source, Arrays) else 0,
        "checksums of inputs and targets": source.checksums(),
        "number of batches": source.length,
        "metrics": list(objective.metrics),
        "validation": list(validation),
        **{f"checksums of the set {name}": part.checksums() for name, part in validation.items()},
        "loss": f"{name}({loss.extra_repr()})" if isinstance(loss, Module) else name,
    }


def optimizer_settings(optimizer: Optimizer, scheduler: LRScheduler | None) -> dict[str, Any]:
    """Less what a schedule moves, which depends on how far the objects have been trained."""
    schedule = {"kind": None} if scheduler is None else scheduler.settings()
    found: dict[str, Any] = {"optimizer": type(unwrapped(optimizer)).__name__}
    found |= {f"schedule's {name}": value for name, value in schedule.items()}
    for number, group in enumerate(optimizer.param_groups):
        settings = settings_of(group)
        first_rate = settings.pop("initial_lr", None)
        if scheduler is not None:
            settings["lr"] = first_rate
        if schedule.get("momenta"):
            settings |= {"momentum": None, "betas": settings.get("betas", ())[1:]}
        place = f" of group {number}" * (len(optimizer.param_groups) > 1)
        found |= {name + place: value for name, value in settings.items()}
    return found


def check_same(path: Path, ours: Mapping[str, Any], *saved: Mapping[str, Any]) -> None:
    """Each of our settings must be as in one of `saved`, or in none of them, as in older files."""
    for name, value in json.loads(as_json(ours)).items():
        theirs = [settings[name] for settings in saved if name in settings]
        if theirs and value not in theirs:
            raise ValueError(
                f"The run in {path} had as its {name} {theirs[0]}, not {value}. Resume with the "
                "same. To go on differently, nn.load its weights and start a run with a new file."
            )

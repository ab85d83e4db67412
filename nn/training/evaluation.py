"""Measuring a model on a whole data set."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.training.batches import Data, Source, source_of, whole_epoch
from nn.training.measures import Measure, default_metrics
from nn.training.mpi import World
from nn.training.objective import Objective, default_loss, in_mode
from tinygrad_ko import Tensor, Value


class Evaluator:
    """Measures a model on whole data sets, in evaluation mode."""

    def __init__(self, objective: Objective, ranks: World, compile: bool) -> None:
        self._objective, self._ranks = objective, ranks

        def measure(*batch: Value) -> Tensor:
            with tk.no_grad():
                return objective(*batch)

        self._measure = objective.prepared(measure, compile)

    def __call__(self, source: Source) -> dict[str, float]:
        with in_mode(self._objective.model, training=False):
            for batch in whole_epoch(source):
                self._measure(*batch)
        means = self._objective.take_means(self._ranks)
        if np.isnan(means["loss"]):
            for number, batch in enumerate(whole_epoch(source), 1):
                if any(np.isnan(part[:]).any() for part in batch):
                    raise ValueError(
                        f"The data to be measured has NaN in batch {number}, so its loss is NaN. "
                        "Fill in or drop such values."
                    )
        return means


def evaluate(
    model: Module,
    data: Data,
    *,
    loss: Measure | None = None,
    metrics: Mapping[str, Measure] | None = None,
    batch_size: int = 256,
    compile: bool = False,
) -> dict[str, float]:
    """The mean loss and metrics of `model` over `data`. The arguments are those of `fit`."""
    source = source_of(data, model, batch_size, lazy=False)
    loss = default_loss(model, source) if loss is None else loss
    metrics = default_metrics(loss) if metrics is None else metrics
    return Evaluator(Objective(model, loss, metrics, None), World(), compile)(source)

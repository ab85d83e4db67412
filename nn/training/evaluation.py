"""Measuring a model on a whole data set."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.training.batches import Data, Source, options_for, source_of, whole_epoch
from nn.training.budget import Budget, Unlimited
from nn.training.compiling import maybe_compiled
from nn.training.forms import form_of
from nn.training.losses import default_loss
from nn.training.measures import Measure, default_metrics
from nn.training.mpi import World
from nn.training.objective import Objective, in_mode
from tinygrad_ko import Tensor, Value

#: Of a training step's work.
_FORWARD_SHARE = 0.4


class Evaluator:
    """Measures a model on whole data sets, in evaluation mode."""

    def __init__(self, objective: Objective, ranks: World, budget: Budget | None) -> None:
        self._objective, self._ranks = objective, ranks

        def measure(*batch: Value) -> Tensor:
            with tk.no_grad():
                return objective(*batch)

        self._measure = maybe_compiled(measure, objective, budget, _FORWARD_SHARE)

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
    target: str | bool = True,
    batch_size: int = 256,
    compile: bool = False,
) -> dict[str, float]:
    """The mean loss and metrics of `model` over `data`. The arguments are those of `fit`.

    The model runs in evaluation mode and without gradients.

    >>> logits, labels = np.array([[2.0, 0.0], [2.0, 0.0]]), np.array([0, 1])
    >>> nn.evaluate(nn.Identity(), (logits, labels))
    {'loss': 1.1269..., 'accuracy': 0.5}
    """
    source = source_of(
        data, lambda item: form_of(item, model, target), options_for(model, batch_size)
    )
    loss = default_loss(model, source) if loss is None else loss
    metrics = default_metrics(loss) if metrics is None else metrics
    objective = Objective(model, source.form, loss, metrics, None)
    return Evaluator(objective, World(), Unlimited() if compile else None)(source)

"""What is measured on a batch: the loss and the metrics, with their running totals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.training.batches import Batch, read_rows
from nn.training.distributed import Sharder, join_outputs
from nn.training.forms import Form, accepts
from nn.training.measures import (
    Measure,
    accuracy,
    counted_labels,
    is_over_classes,
    is_summed,
    label_weights,
)
from nn.training.mpi import World
from tinygrad_ko import Tensor, Value


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Switch `model` for a while. A part that was left to evaluate inside it stays so."""
    modes = [(module, module.training) for _, module in model.named_modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Objective:
    """Gives the loss of a batch, and adds it and the metrics to totals that `tk.jit` can keep."""

    def __init__(
        self,
        model: Module,
        form: Form,
        loss: Measure,
        metrics: Mapping[str, Measure],
        sharder: Sharder | None,
    ) -> None:
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            raise TypeError('metrics maps names other than "loss" to functions (output, target).')
        self.model, self.form, self.sharder = model, form, sharder
        self.loss, self.metrics = loss, dict(metrics)
        self.totals = Tensor(np.zeros(2 + 2 * len(metrics)))  # for each, a sum and its rows
        #: Without targets, a measure gets the output alone, or the model's input too if it asks.
        self._takes_output_alone = {
            name: form.target is None and accepts(measure, None)
            for name, measure in {"loss": loss, **metrics}.items()
        }

    def __call__(self, *batch: Value) -> Tensor:
        loss, output, target = self.forward(*batch)
        with tk.no_grad():
            sums = self._sums(loss, output, target, len(batch[0]))
            self.totals.data = self.totals + tk.stack(sums)
        return loss

    def forward(self, *batch: Value) -> tuple[Tensor, Any, Any]:
        """The loss, the model's output and the targets."""
        # Detached, so that a model that writes to its input does not reach the caller's data.
        parts = [tk.as_tensor(part).detach() for part in batch]
        originals = [part.detach() for part in parts] if self.form.target is None else None
        if self.sharder is not None and self.sharder.joins_outputs:
            places = parts.pop()
            output, _ = self.form.call(self.model, [tk.gather(part, places) for part in parts])
            output, target = join_outputs(output, places, len(parts[0])), self.form.targets(parts)
        else:
            output, target = self.form.call(self.model, parts)
        if originals is not None:
            target = self.form.first_input(originals)
        return tk.as_tensor(self._measure("loss", self.loss, output, target)), output, target

    def _measure(self, name: str, measure: Measure, output: Any, target: Any) -> Value:
        return measure(output) if self._takes_output_alone[name] else measure(output, target)

    def _sums(self, loss: Tensor, output: Any, target: Any, length: int) -> list[Value]:
        """Each mean times what it is a mean over, and that count, so that batches add up."""
        rows = loss_rows = float(length)
        if self.sharder is not None:
            weights = self.sharder.weights
            rows = tk.live(weights, "own_rows")
            loss_rows = tk.live(weights, "rows") * tk.live(weights, "share")
        ours = rows / length  # below 1 where all ranks take the same rows
        has_labels = is_over_classes(self.loss) and target.ndim < output.ndim
        if has_labels and not is_summed(self.loss):
            count = label_weights(self.loss, target).sum().astype(np.float64) * ours
            sums = [_number("loss", loss) * count, count]
        else:
            sums = [_number("loss", loss) * loss_rows, rows]
        for name, metric in self.metrics.items():
            truth, count = target, rows
            if metric is accuracy:
                truth = counted_labels(self.loss, target) if has_labels else target
                count = (truth >= 0).sum() * ours
            sums += [_number(name, self._measure(name, metric, output, truth)) * count, count]
        return sums

    def own_rows(self, batch: Batch) -> Batch:
        """This rank's part of `batch`, as arrays."""
        return read_rows(batch) if self.sharder is None else self.sharder(*batch)

    def rows_to_examine(self, batch: Batch) -> Batch:
        """What `forward` takes without waiting for other ranks, which may have stopped early."""
        parts = self.own_rows(batch)
        if self.sharder is not None and self.sharder.joins_outputs:
            return (*parts[:-1], np.arange(len(parts[0])))
        return parts

    def take_means(self, ranks: World) -> dict[str, float]:
        """The means over all rows since the last call."""
        sums, rows = ranks.sum(self.totals.numpy()).reshape(-1, 2).T
        self.totals.data = np.zeros(self.totals.shape)
        if not rows[0]:
            raise ValueError(
                "The data gave no batch, or only ignored labels. A generator lasts for one pass."
            )
        return dict(zip(["loss", *self.metrics], (sums / rows).tolist(), strict=True))


def _number(name: str, value: Value) -> Value:
    value = tk.as_array(value)
    if value.size != 1:
        raise ValueError(f"The {name} must be one number a batch, but has shape {value.shape}.")
    return value.astype(np.float64, copy=False).reshape(())

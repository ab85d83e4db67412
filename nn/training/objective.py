"""What is measured on a batch: the loss and the metrics, with their running totals."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn import functional as F
from nn.module import Module
from nn.training.batches import Batch, Source, are_plain_rows, read
from nn.training.distributed import Sharder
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
    modes = [(module, module.training) for module in model.modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _column_mse(output: Value, target: Value) -> Value:
    return F.mse_loss(output, target[..., None])


def default_loss(model: Module, source: Source) -> Measure:
    """Cross-entropy for labels and for rows of probabilities, else the mean squared error."""
    *inputs, target = source.sample()
    random_state = tk.get_rng_state()
    with tk.no_grad(), in_mode(model, training=False), np.errstate(all="ignore"):
        output = model(*map(Tensor, inputs))
    tk.set_rng_state(random_state)
    if not isinstance(output, Tensor):
        raise TypeError(f"The model gives a {type(output).__name__}, so pass loss= for that.")
    if output.shape == (*target.shape, 1):
        if target.dtype.kind == "f":
            return _column_mse
        raise ValueError(
            "One output and integer targets could be two classes or a quantity. Give the model "
            "an output for each class, or make the targets floats, or pass loss=."
        )
    if output.shape != target.shape:
        return F.cross_entropy
    several = target.ndim > 1 and target.shape[1] > 1
    are_probabilities = several and target.min() >= 0 and np.allclose(target.sum(1), 1, atol=1e-4)
    return F.cross_entropy if are_probabilities else F.mse_loss


class Objective:
    """Gives the loss of a batch, and adds it and the metrics to totals that `tk.jit` can keep."""

    def __init__(
        self, model: Module, loss: Measure, metrics: Mapping[str, Measure], sharder: Sharder | None
    ) -> None:
        if not isinstance(metrics, Mapping) or "loss" in metrics:
            raise TypeError('metrics maps names other than "loss" to functions (output, target).')
        self.model, self.loss, self.metrics, self.sharder = model, loss, dict(metrics), sharder
        self.totals = Tensor(np.zeros(2 + 2 * len(metrics)))  # for each, a sum and its rows

    def __call__(self, *batch: Value) -> Tensor:
        # Detached, so that a model that writes to its input does not reach the caller's data.
        *inputs, target = [tk.as_tensor(part).detach() for part in batch]
        output = self.model(*inputs)
        loss = tk.as_tensor(self.loss(output, target))
        with tk.no_grad():
            self.totals.data = self.totals + tk.stack(self._sums(loss, output, target))
        return loss

    def _sums(self, loss: Tensor, output: Tensor, target: Tensor) -> list[Value]:
        """Each mean times what it is a mean over, and that count, so that batches add up."""
        rows = loss_rows = float(len(target))
        if self.sharder is not None:
            weights = self.sharder.weights
            rows = tk.live(weights, "own_rows")
            loss_rows = tk.live(weights, "rows") * tk.live(weights, "share")
        ours = rows / len(target)  # below 1 where all ranks take the same rows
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
            sums += [_number(name, metric(output, truth)) * count, count]
        return sums

    def prepared(self, function: Callable[..., Tensor], compile: bool) -> Callable[..., Tensor]:
        """`function` of this rank's rows, compiled if that is asked for and can be done."""
        if not compile:
            return lambda *batch: function(*self.own_rows(batch))

        @tk.jit
        def gathering(indices: Value, *arrays: Value) -> Tensor:  # all threads fetch the rows
            return function(*[tk.gather(array, indices) for array in arrays])

        compiled = tk.jit(function)

        def call(*batch: Any) -> Tensor:
            nonlocal compile
            try:
                if compile and self.sharder is None and are_plain_rows(batch):
                    return gathering(batch[0].indices, *[rows.array for rows in batch])
                if compile:
                    return compiled(*self.own_rows(batch))
            except tk.JitError as error:  # raised while tracing, when no Tensor has changed yet
                advice = "Pass compile=False to silence this."
                warnings.warn(
                    f"Going on without compiling, which is slower. {error} {advice}", stacklevel=2
                )
                compile = False
            return function(*self.own_rows(batch))

        return call

    def own_rows(self, batch: Batch) -> Batch:
        """This rank's part of `batch`, as arrays."""
        return read(batch) if self.sharder is None else self.sharder(*batch)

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

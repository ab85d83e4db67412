"""What is measured on a batch: the loss and the metrics, with their running totals."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

import tinygrad_ko as tk
from nn import functional as F
from nn.layers import CrossEntropyLoss, NLLLoss
from nn.module import Module
from nn.training.batches import Data, Source, source_of, whole_epoch
from nn.training.distributed import Sharder
from nn.training.mpi import World
from tinygrad_ko import Tensor, Value

#: `measure(output, target)` gives one number, the mean over a batch.
Measure: TypeAlias = Callable[[Value, Value], Value]


def accuracy(output: Value, target: Value) -> Value:
    """The share of scores (N, C, ...) whose largest is at the label, or where a one-hot row's is.

    Negative labels, such as the -100 that the losses ignore, do not count.
    """
    output, target = tk.as_array(output), tk.as_array(target)
    labels = target.argmax(1) if target.shape == output.shape else target
    if labels.shape != output.shape[:1] + output.shape[2:]:
        raise ValueError(f"accuracy: scores of {output.shape} do not fit labels of {labels.shape}.")
    return (output.argmax(1) == labels).sum() / tk.maximum((labels >= 0).sum(), 1)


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


def default_metrics(loss: Measure) -> dict[str, Measure]:
    """Accuracy where `loss` is over classes."""
    functions = (F.cross_entropy, F.nll_loss, F.cross_entropy_error)
    classifies = getattr(loss, "func", loss) in functions
    classifies |= isinstance(loss, CrossEntropyLoss | NLLLoss)
    return {"accuracy": accuracy} if classifies else {}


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
        own_rows = loss_rows = float(len(target))
        if self.sharder is not None:
            weights = self.sharder.weights
            own_rows = tk.live(weights, "own_rows")
            loss_rows = tk.live(weights, "rows") * tk.live(weights, "share")
        with tk.no_grad():
            sums = [_number("loss", loss) * loss_rows, own_rows]
            for name, metric in self.metrics.items():
                rows = own_rows * (target >= 0).mean() if metric is accuracy else own_rows
                sums += [_number(name, metric(output, target)) * rows, rows]
            self.totals.data = self.totals + tk.stack(sums)
        return loss

    def prepared(self, function: Callable[..., Tensor], compile: bool) -> Callable[..., Tensor]:
        """`function` of this rank's rows, compiled if that is asked for and can be done."""
        return self.sharded(_compiled_if_possible(function) if compile else function)

    def sharded(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`function` of this rank's rows of a batch."""
        sharder = self.sharder
        return function if sharder is None else lambda *batch: function(*sharder(*batch))

    def take_means(self, ranks: World) -> dict[str, float]:
        """The means over all rows since the last call."""
        sums, rows = ranks.sum(self.totals.numpy()).reshape(-1, 2).T
        self.totals.data = np.zeros(self.totals.shape)
        if not rows[0]:
            raise ValueError("The data gave no batch. A generator lasts for one pass only.")
        return dict(zip(["loss", *self.metrics], (sums / rows).tolist(), strict=True))


def _compiled_if_possible(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    chosen: Callable[..., Tensor] = tk.jit(function)

    def call(*batch: Value) -> Tensor:
        nonlocal chosen
        try:
            return chosen(*batch)
        except tk.JitError as error:  # raised while tracing, when no Tensor has changed yet
            advice = "Pass compile=False to silence this."
            warnings.warn(
                f"Going on without compiling, which is slower. {error} {advice}", stacklevel=2
            )
            chosen = function
        return function(*batch)

    return call


def _number(name: str, value: Value) -> Value:
    value = tk.as_array(value)
    if value.size != 1:
        raise ValueError(f"The {name} must be one number a batch, but has shape {value.shape}.")
    return value.astype(np.float64, copy=False).reshape(())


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

"""The loss that `fit` uses when it is given none, where the data leaves only one reading."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

import tinygrad_ko as tk
from nn import functional as F
from nn.module import Module
from nn.training.batches import Source
from nn.training.measures import Measure, is_builtin_loss
from nn.training.objective import in_mode
from tinygrad_ko import Array, Tensor, Value


def _column_mse(output: Value, target: Value) -> Value:
    return F.mse_loss(output, target[..., None])


def own_loss(output: Any, target: Value = None) -> Any:
    """The loss that the model has computed: its output, or the `loss` in that."""
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


def _try_out(model: Module, source: Source, rows: slice = slice(None)) -> tuple[Any, Any]:
    """The output and the targets of a sample, without a trace in the model or the random stream."""
    parts = [Tensor(part[rows]) for part in source.sample()]
    with (
        tk.random.fork_rng(),
        tk.no_grad(),
        in_mode(model, training=False),
        np.errstate(all="ignore"),
    ):
        return source.form.call(model, parts)


def needs_all_rows(loss: Measure, model: Module, source: Source) -> bool:
    """Whether ranks should join their outputs: the loss may be no mean over rows, and they can."""
    if is_builtin_loss(loss) or loss is _column_mse:
        return False
    count = len(source.sample()[0])
    for rows in {count, max(count - 1, 1)}:  # two sizes, as another axis may be as long as one
        leaves = tk.trees.flatten(_try_out(model, source, slice(rows))[0], skip_none=True)[0]
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in leaves):
            return False
    return True


def default_loss(model: Module, source: Source) -> Measure:
    """The model's own; cross-entropy for labels and one-hot rows; else the mean squared error."""
    output, target = _try_out(model, source)
    if isinstance(loss := own_loss(output), Tensor) and not loss.ndim:
        return own_loss
    if target is None:
        raise ValueError(
            "The data has no targets, and the model gives no loss. Pass a tuple such as (x, t), or "
            "name a dict's targets with target=; or pass loss=, such as nn.MSELoss() to "
            "reconstruct the inputs."
        )
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        kind = type(target if isinstance(output, Tensor) else output).__name__
        raise TypeError(f"The model's output or the targets are a {kind}, so pass loss= for that.")
    targets = source.sample_targets()
    if output.shape == (*target.shape, 1):
        if targets.dtype.kind in "iub" or _are_bits(targets):
            _refuse_to_guess(
                "One output and whole-number targets could be two classes or a quantity",
                "nn.BCEWithLogitsLoss() or nn.MSELoss(), with targets shaped like the output",
            )
        return _column_mse
    if output.shape != target.shape:
        _check_class_axis(output.shape, target.shape)
    elif not _are_one_hot(targets):
        return F.mse_loss
    return F.cross_entropy


def _refuse_to_guess(doubt: str, choices: str) -> NoReturn:
    raise ValueError(f"{doubt}. Pass loss={choices}.")


def _are_bits(targets: Array) -> bool:
    return bool(((targets == 0) | (targets == 1)).all() and targets.any())


def _sums_to_one(values: Array, axis: int) -> bool:
    """As far as values that were rounded for a file can."""
    is_wide = values.ndim > 1 and values.shape[axis] > 1
    return bool(
        is_wide and values.min() >= 0 and np.allclose(values.sum(axis, float), 1, atol=0.02)
    )


def _are_one_hot(targets: Array) -> bool:
    """For targets shaped like the output. Those that could be more than one thing are refused."""
    axes = [axis for axis in {1, targets.ndim - 1} if _sums_to_one(targets, axis)]
    if _are_bits(targets):
        if axes == [1]:
            return True
        if axes:
            _refuse_class_axis(
                f"One-hot targets of {targets.shape[1:]} a row have their classes last"
            )
        _refuse_to_guess(
            "Targets of 0 and 1 could be answers of yes and no, or quantities",
            "nn.BCEWithLogitsLoss() or nn.MSELoss()",
        )
    if axes:
        _refuse_to_guess(
            "Targets that sum to 1 could be the probabilities of classes, or quantities",
            "nn.CrossEntropyLoss() or nn.MSELoss()",
        )
    return False


def _check_class_axis(output: tk.Shape, labels: tk.Shape) -> None:
    if len(output) > 2 and output[:-1] == labels:
        _refuse_class_axis(
            f"An output of {output} for labels of {labels} may have its classes last"
        )


def _refuse_class_axis(doubt: str) -> NoReturn:
    _refuse_to_guess(
        f"{doubt}, and cross-entropy takes them along axis 1",
        "nn.CrossEntropyLoss() once they are there, as by output.swapaxes(1, 2); or a function "
        "that first reshapes to (rows, classes)",
    )

"""Losses and metrics as `fit` sees them: functions that give a mean over a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import tinygrad_ko as tk
from nn import functional as F
from nn import layers
from nn.layers import CrossEntropyLoss, NLLLoss
from tinygrad_ko import Value

#: `measure(output, target)` gives one number, the mean over a batch.
Measure: TypeAlias = Callable[..., Value]


def accuracy(output: Value, target: Value) -> Value:
    """The share of scores (N, C, ...) whose largest is at the label, or where a one-hot row's is.

    Negative labels, such as the -100 that the losses ignore, do not count.
    """
    output, target = tk.as_array(output), tk.as_array(target)
    labels = target.argmax(1) if target.shape == output.shape else target
    if labels.shape != output.shape[:1] + output.shape[2:]:
        raise ValueError(f"accuracy: scores of {output.shape} do not fit labels of {labels.shape}.")
    return (output.argmax(1) == labels).sum() / tk.maximum((labels >= 0).sum(), 1)


def _settings(loss: Measure | None) -> Mapping[str, Any]:
    """Those of a loss module, or of a `functools.partial`."""
    return getattr(loss, "keywords", None) or getattr(loss, "__dict__", {})


def is_summed(loss: Measure | None) -> bool:
    return bool(_settings(loss).get("reduction") == "sum")


def is_over_classes(loss: Measure | None) -> bool:
    """Whether `loss` is one of ours that take labels."""
    functions = (F.cross_entropy, F.nll_loss, F.cross_entropy_error)
    return isinstance(loss, CrossEntropyLoss | NLLLoss) or getattr(loss, "func", loss) in functions


def is_builtin_loss(loss: Measure) -> bool:
    """Whether `loss` is one of `nn`'s, which are means or sums over rows."""
    function = getattr(loss, "func", loss)
    return any(x is function or x is type(loss) for x in (vars(F) | vars(layers)).values())


def default_metrics(loss: Measure) -> dict[str, Measure]:
    return {"accuracy": accuracy} if is_over_classes(loss) else {}


def counted_labels(loss: Measure | None, labels: Value) -> Value:
    """`labels`, negative where `loss` ignores them."""
    ignored = _settings(loss).get("ignore_index", -1)
    return labels if ignored < 0 else tk.where(labels == ignored, -1, labels.astype(np.int64))


def label_weights(loss: Measure | None, labels: Value) -> Value:
    """What each of `labels` adds to the number by which `loss` divides its sum."""
    counts, weight = counted_labels(loss, labels) >= 0, _settings(loss).get("weight")
    return counts if weight is None else counts * tk.take(weight, labels, mode="clip")

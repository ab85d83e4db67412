"""Losses over classes. Scores are (C,), (N, C) or (N, C, ...), with the classes on axis 1."""

from __future__ import annotations

import math

import numpy as np

import tinygrad_ko as tk
from nn.functional._shared import floating, shaped, with_shape
from nn.functional.losses import (
    applied_twice,
    check_reduction,
    in_dtype_of,
    reduced,
    refuse_output_of,
    weighed,
)
from tinygrad_ko import ArrayLike, Value

__all__ = ["cross_entropy", "cross_entropy_error", "nll_loss", "one_hot"]


class LabelError(IndexError, ValueError):
    """A label that names no class."""


@tk.composite(family=tk.Family.ELEMENTWISE, name="check_labels")
def _checked(labels: Value, classes: int, ignore_index: int | None = None) -> Value:
    """`labels` as int32, with -1 for those to ignore."""
    if _all_count(labels, classes, ignore_index):
        return labels.astype(np.int32)
    message = f"Label {{}} is out of range: with {classes} classes, labels are 0 to {classes - 1}."
    if labels.dtype.kind != "i":
        labels = tk.astype(labels, np.int64)
    valid = (labels >= 0) & (labels < classes)
    if ignore_index is None:
        return tk.astype(tk.require(labels, valid, message, LabelError), np.int32)
    ignored = labels == ignore_index
    labels = tk.require(labels, valid | ignored, message, LabelError)
    return tk.where(ignored, -1, tk.astype(labels, np.int32))


def _all_count(labels: Value, classes: int, ignore_index: int | None) -> bool:
    """Whether one look at the numbers shows that no label is wrong or to be ignored."""
    if isinstance(labels, tk.Tensor) and not tk.is_traced():
        labels = labels.numpy()
    if type(labels) is not np.ndarray or labels.dtype != np.int64:
        return False
    if ignore_index is not None and 0 <= ignore_index < classes:
        return False
    return bool(labels.size and labels.view(np.uint64).max() < classes)


def _hits(labels: Value, classes: int) -> Value:
    return labels[..., None] == np.arange(classes, dtype=np.int32)


def one_hot(tensor: ArrayLike, num_classes: int = -1) -> Value:
    """Labels (...) as rows (..., num_classes) of int64. By default, the largest label decides.

    >>> F.one_hot(tk.tensor([0, 2]), num_classes=3)
    Tensor([[1, 0, 0],
            [0, 0, 1]])
    """
    labels = tk.as_array(tensor)
    if labels.dtype.kind not in "biu":
        raise TypeError(f"one_hot takes integer labels, not {labels.dtype}.")
    classes = int(labels.max()) + 1 if num_classes == -1 else num_classes
    hits = _hits(_checked(labels, classes=classes), classes)
    return hits.long() if isinstance(hits, tk.Tensor) else hits.astype(np.int64)


def _as_rows(loss: str, x: Value, target: Value) -> tuple[Value, Value, tk.Shape]:
    """Scores as (rows, C), the target as (rows,) or (rows, C), and the shape of the losses."""
    target, axis = tk.as_array(target), min(x.ndim - 1, 1)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if x.ndim == 0 or target.shape not in (shape, x.shape):
        raise ValueError(
            f"{loss}: scores of shape {x.shape} have their classes on axis {axis}, so the target "
            f"is labels of shape {shape} or probabilities of shape {x.shape}, not {target.shape}."
        )
    if target.shape == shape and target.dtype.kind not in "biu":
        raise TypeError(f"{loss}: labels are integers, not {target.dtype}. Use .astype(int).")
    if x.ndim == 2:
        return x, target, shape
    count = math.prod(shape)

    def classes_last(scores: Value) -> Value:
        order = [*range(axis), *range(axis + 1, x.ndim), axis]
        return scores.transpose(order).reshape((count, x.shape[axis]))

    target = shaped(target, (count,)) if target.shape == shape else classes_last(target)
    return classes_last(x), target, shape


def _picked(x: Value, labels: Value) -> Value:
    return tk.gather(x, np.arange(len(x)), labels)


def _count(labels: Value, dtype: np.dtype[np.floating]) -> Value:
    return tk.maximum(tk.astype(labels >= 0, dtype).sum(), 1)


def _labelled_rule(
    grad: Value, out: Value, x: Value, labels: Value, reduction: str, ignoring: bool
) -> Value:
    if reduction == "mean":
        grad = grad / (_count(labels, x.dtype) if ignoring else len(x))
    if ignoring:
        grad = tk.where(labels >= 0, grad, 0)
    return tk.chain(grad[..., None], tk.softmax(x) - _hits(labels, x.shape[1]))


def _work(x: Value, *_: Value, **__: object) -> int:
    return int(64 * x.size * (len(x) != x.shape[1]))  # not the scores of all pairs


@tk.compiled_when_large(
    _work,
    pad=lambda x, labels, **_: dict.fromkeys(
        [(0, 0), (1, 0)], max(2**16 >> x.shape[1].bit_length(), 1)
    ),
)
@tk.composite(_labelled_rule, name="cross_entropy")
def _labelled(x: Value, labels: Value, reduction: str, ignoring: bool) -> Value:
    losses = -_picked(tk.log_softmax(x), labels)
    if ignoring:
        losses = tk.where(labels >= 0, losses, 0)
    if reduction == "mean":
        return losses.sum() / (_count(labels, x.dtype) if ignoring else len(x))
    return losses.sum() if reduction == "sum" else losses


def _soft_rule(grad: Value, out: Value, x: Value, target: Value) -> Value:
    return tk.chain(grad[:, None], tk.chain(target.sum(1, keepdims=True), tk.softmax(x)) - target)


@tk.composite(
    _soft_rule,
    lambda grad, out, x, target: tk.chain(-grad[:, None], tk.log_softmax(x)),
    name="cross_entropy",
)
def _soft(x: Value, target: Value) -> Value:
    return -weighed(target, tk.log_softmax(x)).sum(1)


@tk.compiled_when_large(_work, row_axes=1, row_inputs=2)
def _cross_entropy(x: Value, target: Value, weight: Value = None, *, smoothing: float) -> Value:
    classes, kept = x.shape[1], 1
    if target.ndim == 1:
        kept = _row_weights(target, None, x)[:, None]
        target = tk.astype(_hits(target, classes), x.dtype)
    if smoothing:
        target = target * (1 - smoothing) + kept * (smoothing / classes)
    return _soft(x, target if weight is None else target * weight)


def _class_weights(weight: Value, x: Value) -> Value:
    return with_shape(in_dtype_of(x, weight), x.shape[1:], "The class weights")


def _row_weights(labels: Value, weight: Value, x: Value) -> Value:
    if weight is None:
        return tk.astype(labels >= 0, x.dtype)
    return tk.where(labels >= 0, tk.gather(_class_weights(weight, x), labels), 0)


def _weighted_mean(losses: Value, row_weights: Value) -> Value:
    total = row_weights.sum()
    return losses.sum() / tk.where(total == 0, 1, total)


def _refuse_probabilities(x: Value) -> None:
    """With no graph to tell that `x`, (rows, C), comes from a softmax, its values have to."""
    if getattr(x, "requires_grad", False) or len(x) < 2 or not x.size or tk.is_traced():
        return
    values = x.numpy() if isinstance(x, tk.Tensor) else x
    if not 0 <= values.min() <= values.max() <= 1:
        return
    sum_to_one = abs(values.sum(1, dtype=float) - 1).max() < 8 * np.finfo(x.dtype).eps
    if sum_to_one and (values != values.round(3)).any():  # round numbers were typed, as logits
        raise applied_twice("softmax", "cross_entropy")


@tk.in_single_precision
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """Softmax, then the negative log-likelihood, of logits (N, C, ...).

    `target` is integer labels (N, ...), or one-hot rows or probabilities shaped like the logits.

    loss = -sum(target * log_softmax(input)) over the classes. `nn.CrossEntropyLoss` describes the
    options.

    >>> F.cross_entropy(tk.tensor([[0.0, np.log(3)]]), tk.tensor([0])).exp().round(6)
    Tensor(4.)
    """
    check_reduction(reduction)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing lies between 0 and 1, not at {label_smoothing}.")
    refuse_output_of("softmax", input, "cross_entropy")
    x, target, shape = _as_rows("cross_entropy", floating(input), target)
    _refuse_probabilities(x)
    if target.ndim == 2:
        target = in_dtype_of(x, target)
    elif ignoring := not _all_count(target, x.shape[1], ignore_index):
        target = _checked(target, classes=x.shape[1], ignore_index=ignore_index)
    if target.ndim == 1 and weight is None and not label_smoothing:
        losses = _labelled(x, target, reduction=reduction, ignoring=ignoring)
        return shaped(losses, shape) if reduction == "none" else losses
    weights = () if weight is None else (_class_weights(weight, x),)
    losses = _cross_entropy(x, target, *weights, smoothing=float(label_smoothing))
    if target.ndim == 1 and reduction == "mean":
        return _weighted_mean(losses, _row_weights(target, weight, x))
    return reduced(shaped(losses, shape), reduction)


@tk.in_single_precision
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Value:
    """The negative of each label's log-probability: (N, C, ...) with labels (N, ...).

    >>> F.nll_loss(tk.tensor([[-0.1, -2.3]]), tk.tensor([1]))
    Tensor(2.3)
    """
    x, target, shape = _as_rows("nll_loss", floating(input), target)
    if target.ndim != 1:
        raise ValueError(f"nll_loss takes labels of shape {shape}. For one-hot rows, use argmax.")
    labels = _checked(target, classes=x.shape[1], ignore_index=ignore_index)
    row_weights = _row_weights(labels, weight, x)
    losses = weighed(row_weights, -_picked(x, labels))
    if reduction == "mean":
        return _weighted_mean(losses, row_weights)
    return reduced(shaped(losses, shape), reduction)


@tk.in_single_precision
def cross_entropy_error(y: ArrayLike, t: ArrayLike) -> Value:
    """The batch mean of `-sum(t * log(y + 1e-7))`, as in *Deep Learning from Scratch*.

    `y` is probabilities, (N, C) or (C,); `t` is one-hot, soft, or integer labels.

    >>> print(f"{F.cross_entropy_error([0.1, 0.3, 0.6], [0, 0, 1]):.4f}")  # -log(0.6)
    0.5108
    """
    y, t = floating(y), tk.as_array(t)
    if y.ndim == 1 and t.shape == (1,) != y.shape:
        t = t.reshape(())
    y, t, _ = _as_rows("cross_entropy_error", y, t)
    message = "cross_entropy_error takes probabilities, but got {}. For logits, use cross_entropy."
    y = tk.require(y, ~(y < -1e-7), message)
    if t.ndim == 1:
        return -tk.log(_picked(y, _checked(t, classes=y.shape[1])) + 1e-7).sum() / len(y)
    return -(in_dtype_of(y, t) * tk.log(y + 1e-7)).sum() / len(y)

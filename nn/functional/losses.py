"""Losses that compare a prediction with a target of the same shape, element by element."""

from __future__ import annotations

import numpy as np

import tinygrad_ko as tk
from nn.functional._shared import floating, pointwise
from nn.functional.activations import softplus_op
from tinygrad_ko import ArrayLike, Value

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "kl_div", "l1_loss",
    "mse_loss", "smooth_l1_loss", "sum_squares_error",
]  # fmt: skip

ELEMENTWISE = tk.Family.ELEMENTWISE


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is "mean", "sum" or "none", not {reduction!r}.')


def reduced(losses: Value, reduction: str) -> Value:
    check_reduction(reduction)
    if reduction == "none":
        return losses
    return tk.mean(losses) if reduction == "mean" else tk.sum(losses)


def in_dtype_of(x: Value, other: Value) -> Value:
    """Targets and class weights follow the prediction, unless they are being learnt themselves."""
    other = tk.as_array(other)
    if other.dtype == x.dtype or getattr(other, "requires_grad", False):
        return other
    return tk.astype(other, x.dtype)


def weighed(weight: Value, loss: Value) -> Value:
    """`weight * loss`, where a weight of zero wins over an infinite loss."""
    with np.errstate(invalid="ignore"):
        return tk.chain(weight, loss)


def paired(loss: str, input: Value, target: Value) -> tuple[Value, Value]:
    """The prediction as floats, and a target of exactly its shape."""
    target = tk.as_array(target)
    x = floating(input, target)
    if x.shape != target.shape:
        raise ValueError(
            f"{loss}: the prediction has shape {x.shape}, but the target has shape {target.shape}. "
            "Give them the same shape: broadcasting would compare the wrong pairs."
        )
    return x, in_dtype_of(x, target)


def _weights(loss: str, weight: Value, x: Value) -> Value:
    weight = in_dtype_of(x, weight)
    pairs = zip(weight.shape[::-1], x.shape[::-1], strict=False)
    if weight.ndim > x.ndim or any(n not in (1, full) for n, full in pairs):
        raise ValueError(f"{loss}: weights of shape {weight.shape} do not fit losses of {x.shape}.")
    return weight


def _probabilities(x: Value, message: str) -> Value:
    return tk.require(x, ~((x < 0) | (x > 1)), message)


@pointwise
@tk.composite(
    lambda grad, out, x, target: tk.chain(grad * 2, x - target),
    lambda grad, out, x, target: tk.chain(grad * 2, target - x),
    family=ELEMENTWISE,
)
def _squared_error(x: Value, target: Value) -> Value:
    error = x - target
    return error * error


@tk.in_single_precision
def mse_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Value:
    """The mean of `(input - target) ** 2`.

    The two have one shape. `reduction` is "mean", "sum" or "none".

    >>> F.mse_loss(tk.tensor([1.0, 2.0]), tk.tensor([1.0, 4.0]), reduction="none")
    Tensor([0., 4.])
    """
    return reduced(_squared_error(*paired("mse_loss", input, target)), reduction)


@tk.in_single_precision
def sum_squares_error(y: ArrayLike, t: ArrayLike) -> Value:
    """Half the sum of `(y - t) ** 2`, as in *Deep Learning from Scratch*.

    >>> print(f"{F.sum_squares_error([0.1, 0.3, 0.6], [0, 0, 1]):.2f}")
    0.13
    """
    return 0.5 * tk.sum(_squared_error(*paired("sum_squares_error", y, t)))


@pointwise
def _absolute_error(x: Value, target: Value) -> Value:
    return abs(x - target)


def l1_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Value:
    """The mean of `abs(input - target)`."""
    return reduced(_absolute_error(*paired("l1_loss", input, target)), reduction)


@pointwise
@tk.composite(
    lambda grad, out, x, target, delta: tk.chain(grad, tk.clip(x - target, -delta, delta)),
    lambda grad, out, x, target, delta: tk.chain(grad, tk.clip(target - x, -delta, delta)),
    family=ELEMENTWISE,
)
def _huber(x: Value, target: Value, delta: float) -> Value:
    clipped = tk.clip(error := x - target, -delta, delta)
    return clipped * (error - 0.5 * clipped)


@tk.in_single_precision
def huber_loss(
    input: ArrayLike, target: ArrayLike, reduction: str = "mean", delta: float = 1.0
) -> Value:
    """Half the squared error up to `delta`, and growing linearly beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}.")
    return reduced(_huber(*paired("huber_loss", input, target), delta=float(delta)), reduction)


def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0
) -> Value:
    """`huber_loss` divided by its `delta`, here called `beta`: it tends to `l1_loss`."""
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction, beta) / float(beta)


def _bounded_log(x: Value) -> Value:
    """As in PyTorch, so that a certain and wrong prediction costs 100 rather than infinity."""
    return tk.maximum(tk.where(x == 0, -100, tk.log(tk.where(x == 0, 1, x))), -100)


def _binary_rule(grad: Value, out: Value, p: Value, target: Value) -> Value:
    least = 1e-12 if p.dtype != np.float16 else 1e-4  # its reciprocal must be finite
    return tk.chain(grad, (p - target) / tk.maximum(p * (1 - p), least))


@pointwise
@tk.composite(
    _binary_rule,
    lambda grad, out, p, target: tk.chain(grad, _bounded_log(1 - p) - _bounded_log(p)),
    family=ELEMENTWISE,
)
def _binary_cross_entropy(p: Value, target: Value) -> Value:
    return (target - 1) * _bounded_log(1 - p) - target * _bounded_log(p)


def _may_be_saturated(p: Value) -> bool:
    if not getattr(p, "requires_grad", False):
        return False
    return tk.is_traced() or bool((abs(p.detach().numpy() - 0.5) > 0.49).any())


def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Value:
    """`-t log p - (1 - t) log(1 - p)` for probabilities p.

    If the graph shows that p is a sigmoid's output, its logit gives the exact loss and gradient
    even where p has been rounded to 0 or 1. Otherwise such a p costs at most 100.
    """
    name = "binary_cross_entropy"
    p, target = paired(name, input, target)
    logit = tk.input_of(p, tk.sigmoid) if _may_be_saturated(p) else None
    p = _probabilities(p, f"{name} takes probabilities, but got {{}}. Use {name}_with_logits.")
    target = _probabilities(target, f"{name}: targets lie between 0 and 1, but one is {{}}.")
    losses = _binary_cross_entropy(p, target)
    if logit is not None:
        # The first two terms cancel. They keep `p` in the graph, for its hooks and its gradient.
        losses = losses - _binary_cross_entropy(tk.sigmoid(logit), target)
        losses = losses + _binary_cross_entropy_with_logits(logit, target)
    return reduced(losses if weight is None else losses * _weights(name, weight, p), reduction)


@pointwise
@tk.composite(
    lambda grad, out, x, target: tk.chain(grad, tk.sigmoid(x) - target),
    lambda grad, out, x, target: tk.chain(grad, -x),
    family=ELEMENTWISE,
)
def _binary_cross_entropy_with_logits(x: Value, target: Value) -> Value:
    return softplus_op(-abs(x)) + weighed(tk.where(x < 0, target, 1 - target), abs(x))


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Value:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for logits of any size.

    `target` has the shape of `input`. `pos_weight` scales the term of the positive class.

    >>> F.binary_cross_entropy_with_logits(tk.tensor([-800.0]), tk.tensor([1.0]))
    Tensor(800.)
    """
    name = "binary_cross_entropy_with_logits"
    x, target = paired(name, input, target)
    refuse_output_of("sigmoid", x, name)
    target = _probabilities(target, f"{name}: targets lie between 0 and 1, but one is {{}}.")
    if pos_weight is None:
        losses = _binary_cross_entropy_with_logits(x, target)
    else:
        positive = target * _weights(name, pos_weight, x)
        losses = weighed(positive, softplus_op(-x)) + weighed(1 - target, softplus_op(x))
    return reduced(losses if weight is None else losses * _weights(name, weight, x), reduction)


@tk.in_single_precision
def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Value:
    """`target * (log(target) - input)` for log-probabilities `input`.

    `reduction="batchmean"` gives the divergence per example; "mean" also averages over classes.
    """
    x, target = paired("kl_div", input, target)
    if log_target:
        p = tk.exp(target)
        losses = weighed(p, tk.where(p == 0, 0, target) - x)
    else:
        losses = weighed(target, tk.log(tk.where(target == 0, 1, target)) - x)
    if reduction == "batchmean":
        return tk.sum(losses) / (len(x) if x.ndim else 1)
    return reduced(losses, reduction)


def refuse_output_of(activation: str, x: Value, loss: str) -> None:
    """Catch an activation applied twice, which trains, but badly, and so goes unnoticed."""
    node = getattr(x, "grad_fn", None)
    while node is not None and node.op is not None:
        if node.op.name == activation:
            raise applied_twice(activation, loss)
        if node.op.name not in ("reshape", "transpose", "index", "astype"):
            return
        node = node.inputs[0]


def applied_twice(activation: str, loss: str) -> ValueError:
    return ValueError(
        f"{loss} applies {activation} itself, but was given the output of {activation}. "
        f"Pass the logits: remove the last {activation} from the model."
    )

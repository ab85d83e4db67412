"""`diagnose`: one forward and one backward pass, measured layer by layer."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn import functional
from nn.diagnosis.report import Diagnosis, LayerStatistics
from nn.diagnosis.verdict import Measured, judge
from nn.diagnosis.watching import RECURRENT, Use, Watcher
from nn.module import Module
from nn.training import TwoLayerNet
from tinygrad_ko import Array, Tensor

_RANGES = {
    "sigmoid": (0.0, 1.0),
    **dict.fromkeys(("tanh", "softsign", "rnn_tanh", "lstm", "gru"), (-1.0, 1.0)),
}
_SWITCHING_OFF = ("relu", "relu6", "rnn_relu", "maximum", "gelu", "silu", "mish", "softplus")


def diagnose(
    model: Module | TwoLayerNet,
    x: Any,
    t: Any = None,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
) -> Diagnosis:
    """Measure each layer of `model` on the batch `x`, and judge whether it can learn.

    `x` is an array, or a tuple of the model's arguments. The gradients are those of
    `loss(model(x), t)`: by default cross-entropy for integer `t`, and else the mean squared error.
    Without `t` they come from a random direction at the output. The model runs in its present
    mode; its gradients, buffers, attributes and the random state are left as they were.

    >>> model = nn.Sequential(nn.Linear(50, 50, weight_init="normal"), nn.Tanh(), nn.Linear(50, 2))
    >>> print(nn.diagnose(model, tk.randn(100, 50)).verdict)
    saturated
    """
    model = model.as_module() if isinstance(model, TwoLayerNet) else model
    if not isinstance(model, Module):
        raise TypeError(f"diagnose needs an nn.Module, not a {type(model).__name__}.")
    inputs = [_as_input(value) for value in (x if isinstance(x, tuple) else (x,))]
    input_size = _size_of_input(inputs)
    watcher = Watcher(dict(model.named_parameters()))
    with tk.dry_run(), tk.enable_grad(), np.errstate(all="ignore"):
        with _keeping_attributes(model), tk.observing(watcher):
            result = model(*inputs)
        output = next(
            (leaf for leaf in tk.trees.flatten(result)[0] if watcher.source_of(leaf)), None
        )
        if output is None:
            raise ValueError(
                f"The output of this {type(model).__name__} passes through no weight matrix, "
                "so there are no layers to diagnose."
            )
        path = watcher.source_of(output).path()  # type: ignore[union-attr]
        last_uses = {(use.name, use.product.shape[-1:]): use for use in watcher.uses}
        ends = _ends_of_trend(path, watcher.uses)
        uses = list(dict.fromkeys([*last_uses.values(), *ends]))
        if t is not None and loss is not None:
            objective = loss(result, t)
        else:
            objective = _objective(watcher.logits.get(id(output), output), output, t)
        parts = (part for use in uses for part in (use.product, use.output, use.weight))
        wanted = [part for part in parts if part.requires_grad]
        found = tk.gradients(objective, wanted)
        grads = {id(tensor): grad.numpy() for tensor, grad in zip(wanted, found, strict=True)}
        measured = {use: _measure(use, grads, use is path[-1]) for use in uses}
    layers = [measured[use] for use in last_uses.values()]
    verdict = judge(layers, measured[ends[0]], measured[ends[1]], input_size)
    return Diagnosis([each.layer for each in layers], *verdict)


def _ends_of_trend(path: list[Use], uses: list[Use]) -> tuple[Use, Use]:
    """The first and the last hidden layer. Gated recurrent layers start out half closed, which
    does no harm, so the trend is taken after them."""
    counts = Counter(use.name for use in uses)
    for place, use in reversed(list(enumerate(path[:-1]))):
        if use.activation in ("lstm", "gru") or (
            use.activation == "sigmoid" and counts[use.name] > 1
        ):
            path = path[place + 1 :]
            break
    hidden = [use for use in path if use.activation] or path[:-1] or path
    return hidden[0], hidden[-1]


def _as_input(value: Any) -> Any:
    """A copy, which the model may write to."""
    if isinstance(value, Tensor):
        return value.detach()
    return Tensor(np.asarray(value)) if hasattr(value, "__array__") else value


def _size_of_input(inputs: list[Any]) -> float:
    first = inputs[0] if inputs else None
    if not isinstance(first, Tensor):
        return 1.0
    if first.size == 0 or not np.isfinite(first.numpy()).all():
        raise ValueError("diagnose needs a batch of examples without NaN or infinity.")
    return _rms(first.numpy()) if first.dtype.kind == "f" else 1.0


@contextmanager
def _keeping_attributes(model: Module) -> Iterator[None]:
    attributes = [vars(module) for _, module in model.named_modules()]
    nested = [v for each in attributes for v in each.values() if isinstance(v, list | dict)]
    saved = [(container, copy.copy(container)) for container in attributes + nested]
    try:
        yield
    finally:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _objective(logits: Tensor, output: Tensor, t: Any) -> tk.Value:
    if t is None:
        direction = np.random.default_rng(0).standard_normal(output.shape) / output.size**0.5
        return (output * direction.astype(output.dtype)).sum()
    t = tk.as_tensor(t)
    if t.size == output.size:
        return functional.mse_loss(output, t.reshape(output.shape).astype(output.dtype))
    if t.shape == logits.shape[:-1]:  # such as (batch, time) for (batch, time, classes)
        logits, t = logits.reshape(-1, logits.shape[-1]), t.reshape(-1)
    return functional.cross_entropy(logits, t)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(abs(values), dtype=float))))


def _by_unit(values: Array, use: Use) -> Array:
    """(everything else, units). Convolutions have their channels first, other layers last."""
    axis = 1 if use.weight.ndim > 2 and values.ndim == use.weight.ndim else -1
    values = np.moveaxis(np.atleast_1d(values), axis, -1)
    return values.reshape(-1, values.shape[-1])


def _are_alike(by_unit: Array) -> bool:
    return bool(np.ptp(by_unit, axis=1).max() <= 1e-5 * abs(by_unit).max())


def _measure(use: Use, grads: dict[int, Array], is_last: bool) -> Measured:
    output, weight = _by_unit(use.output.numpy(), use), use.weight.numpy()
    product, gradient = (
        _by_unit(use.product.numpy(), use),
        _rms(_by_unit(grads[id(use.output)], use)),
    )
    saturated = dead = 0.0
    span = _RANGES.get(use.activation or "")
    if span is not None:
        saturated = float(np.mean(abs(output - np.mean(span)) > 0.475 * np.ptp(span)))
    elif use.activation in _SWITCHING_OFF:
        peak = abs(output).max(axis=0)
        tolerance = 0 if "relu" in use.activation else 1e-3 * min(_rms(product), 1)
        dead = float(np.mean(peak <= tolerance)) if product.any() else 0.0
    finite = output[np.isfinite(output)].astype(float)
    if span is None and finite.size:  # NumPy cannot divide a range that is all but a point
        margin = 1e-6 * abs(finite).max()
        span = finite.min() - margin * bool(finite.min()), finite.max() + margin
    layer = LayerStatistics(
        name=use.name,
        activation=use.activation,
        units=output.shape[1],
        mean=float(output.mean(dtype=float)),
        std=float(output.std(dtype=float)),
        saturated=saturated,
        dead=dead,
        gradient=gradient,
        weight_gradient=_rms(grads[id(use.weight)]) if use.weight.requires_grad else None,
        histogram=np.histogram(finite, 41, span),
    )
    # A last layer or a residual branch may start at zero: its gradients tell its units apart.
    is_symmetric = (
        product.shape[1] > 1
        and not is_last
        and _are_alike(product)
        and _are_alike(_by_unit(grads[id(use.product)], use))
        and any(not np.ptp(weight, axis=axis).any() for axis in (0, 1) if weight.shape[axis] > 1)
    )
    fan_in = weight.shape[1] if use.activation in RECURRENT else weight.size / product.shape[1]
    gain = _rms(weight) ** 2 * fan_in
    return Measured(layer, is_symmetric, _rms(output) * gradient * output.size, gain)

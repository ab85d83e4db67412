"""From the measurements of the layers to a verdict, its cause and a remedy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nn.diagnosis.report import LayerStatistics, Verdict

_SATURATED, _DEAD = 0.5, 0.8  # deep ReLU networks with He's weights have up to half their units off
_SMALL_STD, _LARGE_STD = 1e-3, 50.0
_STD_FACTOR = 10.0  # ten sound tanh layers lose a factor of 3
_INFLUENCE_LOSS, _INFLUENCE_GAIN = 100.0, 1000.0
_RECTIFIERS = (
    "relu", "relu6", "leaky_relu", "prelu", "maximum", "gelu", "silu", "mish", "softplus", "elu",
)  # fmt: skip


@dataclass(frozen=True)
class Measured:
    """A layer's statistics, and what only the verdict needs."""

    layer: LayerStatistics
    is_symmetric: bool
    #: The norm of the output times that of its gradient, which pooling and rescaling leave alone.
    influence: float
    #: The variance of the weights times their fan-in.
    weight_gain: float


def judge(
    layers: list[Measured], first: Measured, last: Measured, input_size: float
) -> tuple[Verdict, str, str]:
    """Faults of single layers, earliest first; then the trend from the `first` hidden layer to
    the `last`. `input_size` is the root mean square of the input."""
    start = layers[0].layer
    for measured in layers:
        layer, name = measured.layer, f"layer {measured.layer.name!r}"
        if measured.is_symmetric:
            cause = f"all units of {name} are alike and get the same gradient, so they stay alike."
            return "symmetric", cause, f"Use random weights: {_initializer(layer)[0]}."
        if layer.dead > _DEAD:
            cause = f"{layer.dead:.0%} of the units of {name} are off for every example."
            advice = f"Use {_initializer(layer)[0]} with zero biases, or LeakyReLU; "
            return "dead", cause, advice + "if training caused this, lower the learning rate."
        if layer.saturated > _SATURATED:
            cause = f"in {name}, {layer.saturated:.0%} of the outputs sit where the curve is flat."
            return "saturated", cause, _advice(measured, input_size)
        if not math.isfinite(layer.std):
            return "exploding", f"{name} gives infinity or NaN.", _advice(measured, input_size)
        if layer.std > _LARGE_STD or layer.std > _STD_FACTOR * max(start.std, 1):
            finite = (other.layer for other in layers if math.isfinite(other.layer.std))
            cause = _std_trend(start, max(finite, key=lambda other: other.std))
            return "exploding", cause, _advice(measured, input_size)
    if last.layer.std < max(_SMALL_STD, min(first.layer.std, 2) / _STD_FACTOR):
        return "vanishing", _std_trend(first.layer, last.layer), _advice(last, input_size)
    # A head that starts at zero passes no gradient at all, but only until its first update.
    # And between the time steps of one layer, a fading gradient is no fault of the weights.
    if last.influence > 0 and first.layer.name != last.layer.name:
        ratio = first.influence / last.influence
        way = f"on its way back from layer {last.layer.name!r} to {first.layer.name!r}."
        if ratio < 1 / _INFLUENCE_LOSS:
            cause = f"the gradient shrinks to {ratio:.2g} of its relative size {way}"
            return "vanishing", cause, _advice(last, input_size)
        if not ratio < _INFLUENCE_GAIN:
            cause = f"the gradient grows {ratio:.2g}-fold {way}"
            return "exploding", cause, _advice(last, input_size)
    return "healthy", "the signal and its gradient keep their scale through the layers.", ""


def _std_trend(first: LayerStatistics, last: LayerStatistics) -> str:
    end = f"{last.std:.2g} in layer {last.name!r}."
    if first.name == last.name:
        return f"the standard deviation is {end}"
    return f"the standard deviation goes from {first.std:.2g} in layer {first.name!r} to {end}"


def _initializer(layer: LayerStatistics) -> tuple[str, float]:
    """What suits the layer's activation, and the variance times fan-in that it gives."""
    if layer.activation in _RECTIFIERS:
        return "weight_init=nn.init.he_normal()", 2.0
    return "weight_init=nn.init.lecun_normal() or nn.init.xavier_normal()", 1.0


def _advice(measured: Measured, input_size: float) -> str:
    initializer, gain = _initializer(measured.layer)
    advice = []
    if not 0.02 < input_size < 5:
        advice.append(f"Standardise the input, whose values are around {input_size:.2g} in size.")
    if not np.isclose(measured.weight_gain, gain, rtol=0.3):
        advice.append(
            f"Use {initializer}: the weights have a variance of {measured.weight_gain:.3g}/fan_in, "
            f"where {measured.layer.activation or 'a linear layer'} needs {gain:g}/fan_in."
        )
    if measured.layer.activation == "sigmoid" and not advice:
        return "Sigmoid passes a quarter of the gradient at most: use tanh, or ReLU with he_normal."
    return " ".join(advice) or "The weights' scale is right: add LayerNorm or BatchNorm layers."

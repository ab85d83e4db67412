"""The result of `diagnose`: statistics for each layer, as text and as plots."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from tinygrad_ko import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Verdict = Literal["healthy", "vanishing", "saturated", "exploding", "dead", "symmetric"]

_MOST_HISTOGRAMS = 12


@dataclass(frozen=True)
class LayerStatistics:
    """One layer's output, after its activation if it has one."""

    name: str
    activation: str | None
    units: int
    mean: float
    std: float
    #: The share of outputs in the last 2.5% at either end of a bounded activation.
    saturated: float
    #: The share of units that are off for every example.
    dead: float
    #: Root mean squares of the gradients of the output, and of the weight unless that is frozen.
    gradient: float
    weight_gradient: float | None
    #: Counts and edges, as from `np.histogram`.
    histogram: tuple[Array, Array] = field(repr=False)

    def draw_histogram(self, axes: Axes) -> None:
        counts, edges = self.histogram
        axes.stairs(counts, edges, fill=True)
        axes.set_yticks([])
        axes.set_xticks([edges[0], edges[-1]], [f"{edge:.2g}" for edge in edges[[0, -1]]])
        axes.tick_params(labelsize=7)
        left, right = axes.get_xticklabels()
        left.set_horizontalalignment("left")
        right.set_horizontalalignment("right")


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Prints as a table. `cause` explains the verdict, and `advice` is empty if it is healthy."""

    layers: list[LayerStatistics]
    verdict: Verdict
    cause: str
    advice: str

    def __repr__(self) -> str:
        rows = [
            ["layer", "activation", "units", "mean", "std"]
            + ["saturated", "dead", "gradient", "weight gradient"]
        ]
        rows += [
            [layer.name, layer.activation or "-", str(layer.units)]
            + [f"{layer.mean:.3g}", f"{layer.std:.3g}", f"{layer.saturated:.0%}"]
            + [f"{layer.dead:.0%}", f"{layer.gradient:.2g}"]
            + ["frozen" if layer.weight_gradient is None else f"{layer.weight_gradient:.2g}"]
            for layer in self.layers
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(f"{cell:{'<' if n < 2 else '>'}{widths[n]}}" for n, cell in enumerate(row))
            for row in rows
        ]
        return "\n".join([*lines, f"{self.verdict}: {self.cause}", self.advice]).rstrip()

    def plot(self, to: str | os.PathLike[str] | None = None) -> Figure:
        """Means, deviations and gradients by layer, above histograms. `to` also writes a file."""
        from matplotlib.figure import Figure

        shown = self.histogram_layers()
        figure = Figure(figsize=(12, 5.5), layout="constrained")
        figure.suptitle(f"{self.verdict}: {self.cause}", fontsize=11, parse_math=False)
        upper, lower = figure.subfigures(2, height_ratios=[3, 2])
        means, deviations, gradients = upper.subplots(1, 3)
        self.draw_trend(means, "mean")
        self.draw_trend(deviations, "std")
        self.draw_trend(gradients, "gradient", "of the output")
        self.draw_trend(gradients, "weight_gradient", "of the weights")
        gradients.set_title("gradient (root mean square)", fontsize=10)
        gradients.legend(fontsize=8)
        row = lower.subplots(1, len(shown), squeeze=False)[0]
        for axes, (number, layer) in zip(row, shown, strict=True):
            layer.draw_histogram(axes)
            name = layer.name if len(layer.name) < 15 else "…" + layer.name[-13:]
            axes.set_title(f"layer {number}\n{name}", fontsize=8, parse_math=False)
        if to is not None:
            figure.savefig(to, dpi=110)
        return figure

    def histogram_layers(self) -> list[tuple[int, LayerStatistics]]:
        """As many layers as fit in a row, evenly spread from first to last, with their numbers."""
        count = len(self.layers)
        places = np.linspace(0, count - 1, min(count, _MOST_HISTOGRAMS)).round().astype(int)
        return [(place + 1, self.layers[place]) for place in places]

    def draw_trend(self, axes: Axes, statistic: str, label: str | None = None) -> None:
        """One field of `LayerStatistics` against the layer's number."""
        values = [getattr(layer, statistic) for layer in self.layers]
        axes.plot(range(1, len(values) + 1), values, marker="o", markersize=3, label=label)
        sizes = [value for value in values if value and math.isfinite(value)]
        if statistic != "mean" and sizes and (label or max(sizes) > 20 * min(sizes)):
            axes.set_yscale("log", nonpositive="mask")
        axes.set_title(statistic, fontsize=10)
        axes.set_xlabel("layer")
        axes.locator_params("x", integer=True)
        axes.grid(True, alpha=0.3)

"""The result of `diagnose`: statistics for each layer, as text and as plots."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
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

        figure = Figure(figsize=(12, 5.5), layout="constrained")
        figure.suptitle(f"{self.verdict}: {self.cause}", fontsize=11, parse_math=False)
        upper, lower = figure.subfigures(2, squeeze=False, height_ratios=[3, 2])[:, 0]
        means, deviations, gradients = upper.subplots(1, 3)
        self.draw_trend(means, "mean")
        self.draw_trend(deviations, "std")
        self.draw_trend(gradients, "gradient", "of the output")
        self.draw_trend(gradients, "weight_gradient", "of the weights")
        gradients.set_title("gradient (root mean square)", fontsize=10)
        gradients.legend(fontsize=8)
        row = lower.subplots(1, self.histogram_count, squeeze=False)[0]
        for axes, number in zip(row, self.draw_histograms(row), strict=True):
            name = self.layers[number - 1].name
            name = name if len(name) < 15 else "…" + name[-13:]
            axes.set_title(f"layer {number}\n{name}", fontsize=8, parse_math=False)
        if to is not None:
            figure.savefig(to, dpi=110)
        return figure

    @property
    def histogram_count(self) -> int:
        """How many fit in a row."""
        return min(len(self.layers), _MOST_HISTOGRAMS)

    def draw_histograms(self, row: Sequence[Axes]) -> list[int]:
        """Of layers spread evenly from the first to the last, whose numbers it returns."""
        numbers: list[int] = np.linspace(1, len(self.layers), len(row)).round().astype(int).tolist()
        histograms = [self.layers[number - 1].histogram for number in numbers]
        ends = np.array([edges[[0, -1]] for _, edges in histograms])
        # One scale for all shows the trend, unless it would leave most of them invisible.
        if np.ptp(ends) < 100 * np.ptp(ends, axis=1).min():
            ends[:] = ends.min(), ends.max()
        for axes, (counts, edges), (low, high) in zip(row, histograms, ends, strict=True):
            axes.stairs(counts, edges, fill=True, edgecolor="C0", linewidth=0.6)
            second, tallest = np.sort(counts)[-2:]
            if tallest > 3 * second > 0:  # ReLU's bar at zero runs off the top
                axes.set_ylim(0, 1.5 * second)
            axes.set_yticks([])
            axes.set_xlim(low - (high - low) / 20, high + (high - low) / 20)
            axes.set_xticks([low, high], [f"{low:.2g}", f"{high:.2g}"], fontsize=7)
            for label, side in zip(axes.get_xticklabels(), ("left", "right"), strict=True):
                label.set(horizontalalignment=side)
        return numbers

    def draw_trend(self, axes: Axes, statistic: str, label: str | None = None) -> None:
        """One field of `LayerStatistics` against the layer's number."""
        values = [getattr(layer, statistic) for layer in self.layers]
        axes.plot(range(1, len(values) + 1), values, marker="o", markersize=3, label=label)
        sizes = [value for value in values if value and math.isfinite(value)]
        if statistic == "mean":
            axes.update_datalim([(1, -0.1), (1, 0.1)])  # or noise around 0 would fill the plot
        elif sizes and (label or max(sizes) > 100 * min(sizes)):
            axes.set_yscale("log", nonpositive="mask")
        else:
            axes.update_datalim([(1, 0)])
        axes.set_title(statistic, fontsize=10)
        axes.set_xlabel("layer")
        axes.locator_params("x", integer=True)
        axes.grid(True, alpha=0.3)

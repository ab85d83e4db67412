"""`tinygrad-ko compare-inits`: what each initializer does to the signal in a deep network."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import nn
import tinygrad_ko as tk
from nn.diagnosis import Diagnosis
from nn.training import layout

_INITS = ["zeros", "0.01", "1", "lecun", "he"]
#: Lectures and books know both variances under one name.
_TITLES = {"lecun": "Xavier, 1/fan_in", "xavier": "Xavier, 2/(in+out)", "he": "He, 2/fan_in"}
_EXPERIMENT = [*((init, "tanh") for init in _INITS[:4]), ("lecun", "relu"), ("he", "relu")]


def compare_inits(
    init: Annotated[
        list[str] | None,
        typer.Option(help="he, xavier, lecun, ... or a standard deviation. Repeatable."),
    ] = None,
    activation: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(layout.ACTIVATIONS)}. Repeatable.")
    ] = None,
    depth: Annotated[int, typer.Option(min=1, max=1000, help="Layers.")] = 10,
    width: Annotated[int, typer.Option(min=1, max=20000, help="Units in each layer.")] = 500,
    examples: Annotated[int, typer.Option(min=2, help="Standard normal inputs.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Decides every draw.")] = 0,
    out: Annotated[Path, typer.Option(help="The folder for the plots.")] = Path("inits"),
) -> None:
    """Send random inputs through a deep network, for several initializers and activations."""
    cases = _EXPERIMENT
    if init or activation:
        cases = list(itertools.product(init or _INITS, activation or ["tanh", "relu"]))
    initializers = {name: layout.initializer(name) for name, _ in cases}
    activations = {kind: layout.activation(kind) for _, kind in cases}
    layout.check_size(depth * width**2)
    if nn.world().rank:
        return
    out.mkdir(parents=True, exist_ok=True)
    x = np.random.default_rng(seed).standard_normal((examples, width), np.float32)
    results = {}
    print(f"{'weights':<20}{'activation':<12}{'std, first layer':>16}{'last':>10}  verdict")
    for name, kind in cases:
        tk.manual_seed(seed)
        model = nn.Sequential()
        for number in range(1, depth + 1):
            linear = nn.Linear(width, width, bias=False, weight_init=initializers[name])
            model.add_module(str(number), linear)
            model.add_module(f"{kind}{number}", activations[kind]())
        name = _TITLES.get(name.lower(), name) if name[0].isalpha() else f"normal, std {name}"
        found = results[f"{name}; {kind}"] = nn.diagnose(model, x)
        first, last = found.layers[0].std, found.layers[-1].std
        print(f"{name:<20}{kind:<12}{first:>16.3g}{last:>10.3g}  {found.verdict}")
    for title, found in results.items():
        if found.advice:
            print(f"\n{title}: {found.cause}\n{found.advice}")
    _plot(results, out / "inits.png")
    print(f"\nWrote {out / 'inits.png'}")


def _plot(results: dict[str, Diagnosis], path: Path) -> None:
    """A row for each case: the mean and the deviation by layer, then histograms."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 1.9 * len(results)), layout="constrained")
    count = next(iter(results.values())).histogram_count
    grid = figure.subplots(
        len(results), 2 + count, squeeze=False, width_ratios=[2, 2] + [10 / count] * count
    )
    for row, (title, found) in zip(grid, results.items(), strict=True):
        row[0].set_ylabel(f"{title}\n{found.verdict}", fontweight="bold", fontsize=9)
        found.draw_trend(row[0], "mean")
        found.draw_trend(row[1], "std")
        for axes, number in zip(row[2:], found.draw_histograms(row[2:]), strict=True):
            axes.set_title(f"layer {number}", fontsize=9)
    figure.align_ylabels()
    figure.savefig(path, dpi=100)

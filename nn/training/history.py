"""The record of a training run, and its curves."""

from __future__ import annotations

import io
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nn.training.files import PathLike, write_atomically
from tinygrad_ko import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")  # Okabe and Ito's, for all kinds of eyes
_DRAWN_STEPS = 2000


class History(Mapping[str, list[float]]):
    """One value an epoch under each name, such as `history["val_accuracy"]`.

    `best_epoch` is the index of the epoch whose weights early stopping kept, or None.
    """

    def __init__(self) -> None:
        self.losses = array("d")
        self.by_epoch: dict[str, list[float]] = {}
        self.sets: dict[str, tuple[str, str]] = {}  # each name's data set and measure
        self.epoch_ends: list[int] = []
        self.best_epoch: int | None = None

    @property
    def step_loss(self) -> Array:
        """The loss of each step's batch."""
        return np.array(self.losses)

    @property
    def last(self) -> dict[str, float]:
        """The values of the latest epoch."""
        return {name: values[-1] for name, values in self.by_epoch.items()}

    def add_epoch(self, means: Mapping[str, Mapping[str, float]]) -> None:
        """Record the measures of each data set. The one named "" is the training batches."""
        self.epoch_ends.append(len(self.losses))
        for data_set, values in means.items():
            for measure, value in values.items():
                name = f"{data_set}_{measure}" if data_set else measure
                self.by_epoch.setdefault(name, []).append(value)
                self.sets[name] = data_set, measure

    def __getitem__(self, name: str) -> list[float]:
        if name not in self.by_epoch:
            raise KeyError(f"This history has {', '.join(self.by_epoch)}, and no {name}.")
        return self.by_epoch[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_epoch)

    def __len__(self) -> int:
        return len(self.by_epoch)

    def __repr__(self) -> str:
        last = "".join(f", {name}={value:.4g}" for name, value in self.last.items())
        return f"History(epochs={len(self.epoch_ends)}, steps={len(self.losses)}{last})"

    def plot(self, path: PathLike | None = None) -> Figure:
        """The loss by step and each metric by epoch. With a `path`, also written there."""
        from matplotlib.figure import Figure

        measures = dict.fromkeys(["loss", *(measure for _, measure in self.sets.values())])
        figure = Figure(figsize=(5 * len(measures), 3.8), dpi=120)
        margin = 0.14 / len(measures)
        figure.subplots_adjust(margin, 0.14, 1 - margin / 4, 0.91, wspace=0.18)
        for place, measure in enumerate(measures, 1):
            self._draw(figure.add_subplot(1, len(measures), place), measure)
        if path is not None:
            write_atomically({Path(path): _rendered(figure, Path(path).suffix[1:] or "png")})
        return figure

    def _draw(self, axes: Axes, measure: str) -> None:
        by_step = measure == "loss"
        places = np.array(self.epoch_ends if by_step else range(1, len(self.epoch_ends) + 1))
        names = {data_set: name for name, (data_set, m) in self.sets.items() if m == measure}
        if "train" in names:  # measured at each epoch's end, which beats the running mean
            names.pop("", None)
        if by_step:
            self._draw_steps(axes)
        for index, (data_set, name) in enumerate(names.items()):
            values = self.by_epoch[name]
            label = {"": "train", "val": "validation"}.get(data_set, data_set)
            shown = values[-1 if self.best_epoch is None else self.best_epoch]
            axes.plot(
                places[-len(values) :],
                values,
                ("-", "--")[index % 2] + ("o" if len(values) <= 30 else ""),
                color=_COLOURS[index % len(_COLOURS)],
                markersize=3,
                label=f"{label}: {shown:.4g}".replace("$", r"\$"),
            )
        if self.best_epoch is not None:
            axes.axvline(places[self.best_epoch], color="0.4", linestyle=":", label="weights kept")
        axes.set_title(measure, parse_math=False)
        axes.set_xlabel("step" if by_step else "epoch")
        axes.locator_params(axis="x", integer=True, nbins=6, min_n_ticks=1)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(edgecolor="none", framealpha=0.9, loc="upper right" if by_step else "best")

    def _draw_steps(self, axes: Axes) -> None:
        """A long run is drawn as the band that its losses span, so that no spike is lost."""
        losses = self.step_loss
        starts = np.arange(0, len(losses), len(losses) // _DRAWN_STEPS + 1)
        low, high = np.minimum.reduceat(losses, starts), np.maximum.reduceat(losses, starts)
        axes.fill_between(starts + 1, low, high, color="#B3D4E8", lw=0.6, label="each batch")
        if len(losses) and 0 < 100 * low.min() < high.max():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")

    def png(self) -> bytes:
        """The curves as a PNG image."""
        return _rendered(self.plot(), "png")

    _repr_png_ = png


def _rendered(figure: Figure, kind: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    return image.getvalue()

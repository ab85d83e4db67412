"""The column to predict: classes or a quantity, and how a network's output maps back to it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from nn.tables.cells import Note, TableError, listing, tidy
from nn.tables.labels import read_labels
from nn.tables.numbers import checked_numbers, is_meant_as_numbers, read_numbers
from nn.tables.preparing import centre_and_scale
from tinygrad_ko import Array


def read_target(
    column: pd.Series, task: str | None, marks: Collection[str], labels: Collection[str], note: Note
) -> pd.Series:
    """Labels (categorical) or numbers (float), with NaN where the target is missing.

    `task` is "classify", "regress" or None to tell from the values. `labels` are marks such as
    NA that name a class here.
    """
    if task not in (None, "classify", "regress"):
        raise TableError(f"The task is 'classify' or 'regress', not {task!r}.")
    reading = read_numbers(column, marks)
    numeric = is_meant_as_numbers(column, reading) and not np.isnan(reading.values).all()
    spelled = column
    if task is None and numeric and not labels:
        remedy = ", declare it a mark for missing with --missing, or pass --task classify"
        values = checked_numbers(column, reading, remedy)
        task = "classify" if reading.padded or _are_codes(values[~np.isnan(values)]) else "regress"
        if task == "classify" and not reading.padded:  # 1, +1 and 1.00 are one class
            spelled = column.groupby(values).transform("first")
        if (np.nan_to_num(values) % 1 == 0).all():
            kind, other = ("classes", "regress") if task == "classify" else ("amounts", "classify")
            note(f"Took the whole numbers in {column.name!r} for {kind}; --task {other} overrules.")
    if task == "regress":
        values = checked_numbers(
            column, reading, ", or declare it a mark for missing with --missing"
        )
        target = pd.Series(values, column.index, name=column.name)
        target.attrs["unit"] = reading.style
    else:
        target = _read_classes(spelled, marks, labels, task is None, note)
    absent = target.isna().to_numpy()
    if target.nunique() < 2:
        raise TableError(
            f"{column.name!r} has fewer than two different values: nothing to predict."
        )
    if absent.any():
        written = {tidy(cell) for cell in column[absent].dropna().unique()} - {""}
        note(
            f"Left out {absent.sum():,} of {len(column):,} rows, whose {column.name!r} is missing "
            f"(row {listing(column.index[absent])})."
            + (
                f" If {listing(sorted(written))} names a class, say so with --label."
                if written and task != "regress"
                else ""
            )
        )
    return target


def _are_codes(values: Array) -> bool:
    """Two values; or whole numbers that are few and recur, or are 0, 1, 2, ... in equal shares."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) <= 2:
        return True
    if (levels % 1 != 0).any() or counts.mean() < 3:
        return False
    numbered = levels[0] in (0, 1) and levels[-1] - levels[0] == len(levels) - 1
    return len(levels) <= 20 or bool(numbered and counts.max() <= 1.2 * counts.min())


def _read_classes(
    column: pd.Series, marks: Collection[str], keep: Collection[str], is_guess: bool, note: Note
) -> pd.Series:
    labels = read_labels(column, marks, keep)
    classes = sorted((name for name in labels.names if name is not None), key=_natural_order)
    if is_guess and len(classes) > max(20, len(column) / 2):
        raise TableError(
            f"{column.name!r} has {len(classes):,} different values in {len(column):,} rows, such "
            f"as {listing(classes, 3)}: too many for classes, and not all numbers. Check --target, "
            "or pass --task regress to find the cells that are not numbers."
        )
    if labels.merged:
        note(f"Counted {listing(labels.merged)} as another spelling of the same label.")
    places = {name: place for place, name in enumerate(classes)}
    codes = np.array([-1 if name is None else places[name] for name in labels.names])[labels.codes]
    return pd.Series(pd.Categorical.from_codes(codes, classes), column.index, name=column.name)


def _natural_order(label: str) -> tuple[float, str]:
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else np.inf, label.casefold()


@dataclass
class Target:
    """What was learnt about the target from the training rows. All of it is JSON."""

    name: str
    classes: list[str] = field(default_factory=list)  # none for a quantity
    centre: float = 0.0
    scale: float = 1.0
    unit: str = ""

    @classmethod
    def fit(cls, target: pd.Series) -> Target:
        """From the result of `read_target`, less its missing rows."""
        if isinstance(target.dtype, pd.CategoricalDtype):
            return cls(target.name, list(target.cat.remove_unused_categories().cat.categories))
        centre, scale = centre_and_scale(target.to_numpy()[:, None])
        return cls(target.name, [], centre.item(), scale.item(), target.attrs.get("unit", ""))

    def encode(self, target: pd.Series) -> Array:
        """Class numbers, (rows,), with -1 for an unknown class; or standard scores, (rows, 1)."""
        if self.classes:
            return np.asarray(target.cat.set_categories(self.classes).cat.codes, np.int64)
        return np.asarray((target.to_numpy()[:, None] - self.centre) / self.scale, np.float32)

    def decode(self, outputs: Array) -> Array:
        """The labels or amounts that a network's outputs stand for."""
        if self.classes:
            return np.asarray(np.array(self.classes, object)[outputs.argmax(axis=1)])
        return np.asarray(outputs[:, 0].astype(float) * self.scale + self.centre)

    def format(self, amount: float) -> str:
        """With the digits that float32 gives the network's output, and no more."""
        percent = self.unit == "%"
        amount, scale = (100 * amount, 100 * self.scale) if percent else (amount, self.scale)
        decimals = max(0, 4 - math.floor(math.log10(scale)))
        return f"{amount:.{decimals}f}" + "%" * percent

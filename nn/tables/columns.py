"""What becomes of one column: it is used as a number, a date or a category, or it is dropped."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from nn.tables.cells import Reading, checked, listing, tidy
from nn.tables.dates import DAYS_IN_YEAR, Known, holds_dates, read_dates
from nn.tables.labels import UNKNOWN, UNLISTED, match_labels, read_labels
from nn.tables.numbers import checked_numbers, is_meant_as_numbers, read_numbers
from tinygrad_ko import Array

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid)|index|unnamed: 0)|.*[a-z](Id|ID)|번호|순번|연번")
#: In days. A date is its distance in time and its place in each of these cycles.
_CYCLES = {"year": DAYS_IN_YEAR, "week": 7.0, "day": 1.0}
_NUMBER_REMEDY = (
    ", declare it a mark for missing with --missing, "
    "or name the column in --categorical or --drop when training"
)


@dataclass
class Column:
    """The decision about a column, with what is needed to read it again. All of it is JSON."""

    name: str
    kind: Literal["number", "date", "category", "dropped"]
    remark: str = ""
    style: str = ""  # as in `Reading`
    cycles: list[str] = field(default_factory=list)
    #: Each has an indicator; None stands for a missing cell, in numbers and dates too.
    categories: list[str | None] = field(default_factory=list)
    #: Whether rare categories were left without an indicator.
    pools_rare: bool = False
    #: Of dates: the first and last day in training, and whether years had two digits there.
    span: list[float] = field(default_factory=list)
    has_short_years: bool = False

    def measure_names(self) -> list[str]:
        """The features that are standardised."""
        if self.kind not in ("number", "date"):
            return []
        waves = [f"{self.name}: {wave} of {c}" for c in self.cycles for wave in ("sin", "cos")]
        return [self.name, *waves]

    def indicator_names(self) -> list[str]:
        return [f"{self.name}={'(missing)' if c is None else c}" for c in self.categories]

    def read(self, column: pd.Series, marks: Collection[str]) -> tuple[list[Array], Array]:
        """The measures, and each row's indicator: its number, UNLISTED or UNKNOWN."""
        if self.kind == "category":
            places = match_labels(column, self.categories, marks)
            return [], places if self.pools_rare else np.where(places < 0, UNKNOWN, places)
        if self.kind == "date":
            known = Known(self.style, self.span, self.has_short_years)
            values = checked(column, read_dates(column, marks, known), "a date")
        else:
            reading = read_numbers(column, marks, self.style)
            values = checked_numbers(column, reading, _NUMBER_REMEDY)
        angles = [2 * np.pi * (values / _CYCLES[cycle] % 1) for cycle in self.cycles]
        waves = [wave(angle).round(12) for angle in angles for wave in (np.sin, np.cos)]
        return [values, *waves], np.where(np.isnan(values), 0, UNLISTED).astype(np.int8)


def plan_column(
    column: pd.Series,
    marks: Collection[str],
    max_categories: int,
    wanted: Literal["number", "category"] | None,
    drop_constant: bool,
    is_alone: bool,
) -> Column:
    """How to use a column of training rows. `wanted` is the user's own choice."""
    name = column.name
    if isinstance(column.dtype, pd.CategoricalDtype) and wanted is None:
        return _as_category(column, marks, max_categories, False, drop_constant)
    if wanted == "category" or (wanted is None and _ID_NAME.fullmatch(name)):
        return _as_category(column, marks, max_categories, wanted is not None, drop_constant)
    if wanted is None and holds_dates(column):
        reading = read_dates(column, marks)
        values = checked(column, reading, "a date", ", or name the column in --drop")
        plan = Column(name, "date", style=reading.style, cycles=_cycles(values))
        if not np.isnan(values).all():
            plan.span = [float(np.nanmin(values)), float(np.nanmax(values))]
        plan.has_short_years = reading.has_short_years
        plan.remark = ", ".join(["standardised time", *(f"place in the {c}" for c in plan.cycles)])
    else:
        reading = read_numbers(column, marks)
        if wanted is None and (reason := _why_not_numbers(column, reading)) is not None:
            plan = _as_category(column, marks, max_categories, False, drop_constant)
            plan.remark += reason
            return plan
        values = checked_numbers(column, reading, _NUMBER_REMEDY)
        if wanted is None and not is_alone and _counts_rows(values):
            return Column(name, "dropped", "numbers the rows; --numeric keeps it")
        unit = f"in {reading.style}, " if reading.style else ""
        plan = Column(name, "number", unit + "standardised", reading.style)
    absent = int(np.isnan(values).sum())
    if absent == len(values):
        return Column(name, "dropped", "has no values")
    if drop_constant and not absent and values.min() == values.max():
        return Column(name, "dropped", "constant")
    if absent:
        plan.categories = [None]
        plan.remark += f"; {absent:,} missing, imputed and flagged"
    return plan


def _why_not_numbers(column: pd.Series, reading: Reading) -> str | None:
    """None for a column of numbers; else the end of a remark, if it could be taken for one."""
    if not is_meant_as_numbers(column, reading):
        if np.isnan(reading.values).all():
            return ""
        position = int(np.argmax(reading.stray))
        example = listing([tidy(column.iloc[position])])
        return f"; mixes numbers with text, such as {example} in row {column.index[position]}"
    if reading.padded and not (reading.values % 1 > 0).any():
        return "; leading zeros mark these as codes (--numeric overrides)"
    return None


def _counts_rows(values: Array) -> bool:
    """Whole numbers, each used once, with as few gaps as a split leaves; and not years."""
    if len(values) < 12 or not (values == np.round(values)).all():
        return False
    low, high = values.min(), values.max()
    if 1800 <= low <= high <= 2200 or high - low > len(values) * (2.5 if len(values) > 40 else 1.5):
        return False
    return len(pd.unique(values)) == len(values)


def _cycles(days: Array) -> list[str]:
    """Those cycles that the dates go through, at more than one place."""
    days = days[~np.isnan(days)]
    resolutions = {"year": 30, "week": 0.5, "day": 0.01}
    return [
        cycle
        for cycle, length in _CYCLES.items()
        if len(days) and np.ptp(days) > 0.9 * length and np.ptp(days % length) > resolutions[cycle]
    ]


def _as_category(
    column: pd.Series, marks: Collection[str], most: int, is_wanted: bool, drop_constant: bool
) -> Column:
    labels = read_labels(column, marks)
    counts = np.bincount(labels.codes)
    present = counts[[name is not None for name in labels.names]]
    if not len(present):
        return Column(column.name, "dropped", "has no values")
    if len(counts) == 1 and drop_constant:
        return Column(column.name, "dropped", "constant")
    all_differ = len(present) == present.sum() > 4
    if not is_wanted and (all_differ or len(present) > max(10, present.sum() / 2)):
        remark = f"identifier-like: {len(present):,} different values in {present.sum():,} cells"
        return Column(column.name, "dropped", remark)
    kept = [labels.names[place] for place in np.sort(np.argsort(-counts, kind="stable")[:most])]
    plan = Column(column.name, "category", categories=kept, pools_rare=len(counts) > most)
    plan.remark = f"one-hot: {listing([name for name in kept if name is not None], 5)}"
    if plan.pools_rare:
        plan.remark += f"; {len(counts) - most:,} rarer ones pooled"
    if absent := len(column) - present.sum():
        plan.remark += f"; {absent:,} missing, as a category"
    if labels.merged:
        plan.remark += f"; {listing(labels.merged, 3)} merged with another spelling"
    return plan

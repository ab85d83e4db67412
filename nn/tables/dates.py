"""Cells as dates."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from nn.tables.cells import Reading, cell_error, distinct_cells, is_missing_mark, tidy
from tinygrad_ko import Array

_TIME = r"(?:[ T]\d\d?:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"(\d{{4}}) ?[-/.년] ?(\d\d?) ?[-/.월] ?(\d\d?) ?[.일]?({_TIME})")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|(?<!\.)\d\d)({_TIME})")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_MONTH = re.compile(rf"(?:\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d\d(?:\d\d)?{_TIME}", re.I)


def read_dates(column: pd.Series, marks: Collection[str] = (), order: str = "") -> Reading:
    """Days since 1970. `order` serves where neither the cells nor the file settle it."""
    if column.dtype.kind == "M":
        return Reading(_days(column), np.zeros(len(column), bool))
    codes, cells = distinct_cells(column)
    texts = [tidy(cell) for cell in cells]
    present = np.array([not is_missing_mark(text, marks) for text in texts], bool)
    days = _parse_dates(texts, "day-first")
    doubt = None
    if any(map(_YEAR_LAST.fullmatch, texts)):
        readings = {"day-first": days, "month-first": _parse_dates(texts, "month-first")}
        lead = int(np.isfinite(days).sum() - np.isfinite(readings["month-first"]).sum())
        proven = "day-first" if lead > 0 else "month-first" if lead < 0 else ""
        order = column.attrs.get("dates") or proven or order
        differ = np.abs(days - readings["month-first"]) > 0
        if not order and differ.any():
            problem = "is unclear as a date. Pass --dates day-first or --dates month-first."
            doubt = cell_error(column, int(np.argmax(differ[codes])), problem)
        days = readings[order or "day-first"]
    return Reading(days[codes], (present & np.isnan(days))[codes], order, doubt=doubt)


def holds_dates(column: pd.Series) -> bool:
    """Whether most of the first values are dates."""
    if column.dtype.kind != "O":
        return bool(column.dtype.kind == "M")
    texts = (tidy(cell) for cell in column.dropna())
    first = list(itertools.islice(itertools.filterfalse(is_missing_mark, texts), 50))
    return 2 * sum(_with_year_first(text, "day-first") is not None for text in first) > len(first)


def _with_year_first(text: str, order: str) -> str | None:
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day, time = match.groups()
    elif match := _YEAR_LAST.fullmatch(text):
        day, separator, month, year, time = match.groups()
        if order == "month-first" and separator != ".":
            day, month = month, day
        year = year if len(year) == 4 else ("19" if year > "68" else "20") + year
    else:
        return text if _NAMED_MONTH.fullmatch(text) else None
    return f"{year}-{month:0>2}-{day:0>2}{time}" if int(month) <= 12 else ""


def _parse_dates(texts: list[str], order: str) -> Array:
    ordered = pd.Series([_with_year_first(text, order) for text in texts], dtype=object)
    days = _days(pd.to_datetime(ordered, format="ISO8601", errors="coerce", utc=True))
    others = np.isnan(days) & ordered.notna().to_numpy()  # month names and AM/PM: much slower
    days[others] = _days(pd.to_datetime(ordered[others], format="mixed", errors="coerce", utc=True))
    return days


def _days(times: pd.Series) -> Array:
    stamps = pd.to_datetime(times, utc=True).dt.tz_localize(None).to_numpy("datetime64[ms]")
    days: Array = (stamps - np.datetime64(0, "ms")) / np.timedelta64(1, "D")
    return days

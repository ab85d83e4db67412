"""Cells as dates."""

from __future__ import annotations

import datetime
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from nn.tables.cells import Reading, cell_error, distinct_cells, is_missing_mark, tidy
from tinygrad_ko import Array

ORDERS = ("day-first", "month-first", "year-first")

_TIME = r"(?:[ T]\d\d?:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"(\d{{4}}) ?[-/.년] ?(\d\d?) ?[-/.월] ?(\d\d?) ?[.일]?({_TIME})")
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(\d{{4}}|(?<!\.)\d\d)({_TIME})")
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_NAMED_MONTH = re.compile(
    rf"(?:(\d\d?)[ -]{_MONTH}|{_MONTH} (\d\d?)),?[ -](\d\d(?:\d\d)?)({_TIME})", re.I
)
DAYS_IN_YEAR = 365.2425


class Known(NamedTuple):
    """What the training rows have shown about a column."""

    order: str = ""
    span: Sequence[float] = ()  # the first and the last day
    has_short_years: bool = False


class _Fields(NamedTuple):
    year: str
    month: str
    day: str
    time: str


def read_dates(column: pd.Series, marks: Collection[str] = (), known: Known = Known()) -> Reading:  # noqa: B008
    """Days since 1970. `known` serves where neither the cells nor the file settle the reading."""
    if column.dtype.kind == "M":
        return Reading(_days(column), np.zeros(len(column), bool))
    codes, cells = distinct_cells(column)
    texts = [tidy(cell) for cell in cells]
    present = np.array([not is_missing_mark(text, marks) for text in texts], bool)
    numeric = [match for match in map(_YEAR_LAST.fullmatch, texts) if match]
    are_short = any(len(match[4]) == 2 for match in numeric)
    are_long = any(len(match[4]) == 4 for match in numeric)
    orders = ORDERS[: 2 if are_long else 3 if are_short else 1]
    asked = column.attrs.get("dates")
    if asked in orders or (asked == "year-first" and not numeric):
        orders = (asked,)
    earliest = column.attrs.get("earliest_year")
    if earliest is None and known.span:
        earliest = round(1970 + (known.span[0] + known.span[1]) / 2 / DAYS_IN_YEAR) - 50
    fields = {order: [_fields(text, order) for text in texts] for order in orders}
    starts = {order: earliest or _earliest_year(fields[order]) for order in orders}
    readings = {order: _parse(fields[order], starts[order] or 1969) for order in orders}
    order, *others = _likeliest(readings, fields, known, are_short)
    days, doubt = readings[order], None
    differ = np.any([np.abs(days - readings[other]) > 0 for other in others], axis=0)
    if differ.any():
        options = " or ".join(f"--dates {name}" for name in (order, *others))
        doubt = cell_error(
            column, int(np.argmax(differ[codes])), f"is unclear as a date. Pass {options}."
        )
    elif starts[order] is None:
        years = np.array([_short_year(each) for each in fields[order]])
        problem = (
            "could be in either century. Write its year with four digits, or name the first year "
            "that it could be, as with --earliest-year 1930."
        )
        doubt = cell_error(column, int(np.argmax(np.where(years < 69, years, -1)[codes])), problem)
    style = order if numeric and not others else known.order
    return Reading(
        days[codes],
        (present & np.isnan(days))[codes],
        style,
        doubt=doubt,
        has_short_years=are_short,
    )


def _likeliest(
    readings: dict[str, Array],
    fields: dict[str, list[_Fields | None]],
    known: Known,
    are_short: bool,
) -> list[str]:
    """The orders that are left by the cells, and then by the training rows."""
    counts = {order: np.isfinite(days).sum() for order, days in readings.items()}
    orders = [order for order in readings if counts[order] == max(counts.values())]
    orders = [order for order in orders if not _years_look_like_days(fields[order])] or orders
    if known.order in orders and (known.has_short_years or not (are_short and known.span)):
        return [known.order]
    if len(orders) > 1 and are_short and known.span:  # in another form than the training rows had
        first, last = known.span
        margin = max(last - first, 2 * DAYS_IN_YEAR)
        near = [
            order
            for order in orders
            if not ((readings[order] < first - margin) | (readings[order] > last + margin)).any()
            and (
                known.order in ("", order)
                or "year-first" in (order, known.order)
                or known.order not in orders
            )
        ]
        return near or orders
    return orders


def _short_year(fields: _Fields | None) -> int:
    return int(fields.year) if fields and len(fields.year) == 2 else -1


def _years_look_like_days(fields: list[_Fields | None]) -> bool:
    years = set(map(_short_year, fields)) - {-1}
    return len(years) >= 20 and min(years) >= 1 and max(years) in (30, 31)


def _earliest_year(fields: list[_Fields | None]) -> int | None:
    """The start of the hundred years that years of two digits lie in, if they show it."""
    years, now = set(map(_short_year, fields)) - {-1}, datetime.date.today().year - 2000
    future = {year for year in years if now < year < 69}  # or a hundred years before
    if not future or (max(future) <= now + 10 and min(years) <= now):
        return 1969
    if min(future) > now + 10 and max(years) >= 69:  # as with birthdays
        return 1900 + min(future)
    return None


def holds_dates(column: pd.Series) -> bool:
    """Whether most of the first values are dates."""
    if column.dtype.kind != "O":
        return bool(column.dtype.kind == "M")
    texts = (tidy(cell) for cell in column.dropna())
    first = list(itertools.islice(itertools.filterfalse(is_missing_mark, texts), 50))
    return 2 * sum(_fields(text, "day-first") is not None for text in first) > len(first)


def _fields(text: str, order: str) -> _Fields | None:
    if match := _YEAR_FIRST.fullmatch(text):
        return _Fields(*match.groups())
    if match := _YEAR_LAST.fullmatch(text):
        day, separator, month, year, time = match.groups()
        if order == "month-first" and separator != ".":
            day, month = month, day
    elif match := _NAMED_MONTH.fullmatch(text):
        day, name, year, time = match[1] or match[4], match[2] or match[3], match[5], match[6]
        month = str(_MONTHS.index(name.lower()) + 1)
    else:
        return None
    if order != "year-first" or len(year) == 4:
        return _Fields(year, month, day, time)
    return _Fields(day, month, year, time) if len(day) == 2 else None


def _parse(fields: list[_Fields | None], earliest: int) -> Array:
    def written(year: str, month: str, day: str, time: str) -> str | None:
        full = year if len(year) == 4 else earliest + (int(year) - earliest) % 100
        return (
            f"{full}-{month:0>2}-{day:0>2}{time}" if int(month) <= 12 and int(day) <= 31 else None
        )

    texts = pd.Series([each and written(*each) for each in fields], dtype=object)
    days = _days(pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True))
    others = np.isnan(days) & texts.notna().to_numpy()  # with AM or PM: much slower
    days[others] = _days(pd.to_datetime(texts[others], format="mixed", errors="coerce", utc=True))
    return days


def _days(times: pd.Series) -> Array:
    stamps = pd.to_datetime(times, utc=True).dt.tz_localize(None).to_numpy("datetime64[ms]")
    days: Array = (stamps - np.datetime64(0, "ms")) / np.timedelta64(1, "D")
    return days

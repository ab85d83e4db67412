"""`read_table`: the table in a text file or in the right sheet of a workbook."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from nn.tables.cells import Note, TableError, listing, name_key
from nn.tables.dates import ORDERS
from nn.tables.delimited import read_delimited
from nn.tables.framing import (
    columns_below,
    count_filled,
    named,
    without_footer,
    without_repeated_headers,
    without_units,
)
from nn.tables.numbers import decimal_marks
from nn.tables.summaries import without_summaries
from nn.tables.workbooks import read_workbook

_OTHER_FORMATS = (".xls", ".ods", ".numbers", ".parquet", ".json", ".gz", ".zip")


def read_table(
    path: str | os.PathLike[str],
    *,
    expect: Collection[str] = (),
    as_text: Collection[str] = (),
    encoding: str = "utf-8",
    sheet: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    earliest_year: int | None = None,
    note: Note = warnings.warn,
) -> pd.DataFrame:
    """The cells of a CSV, TSV or xlsx file, indexed by the row numbers that a spreadsheet shows.

    Cells stay as written, apart from plain decimal fractions outside the columns `as_text`:
    `TablePreparer` decides what they mean. The names in `expect` help to find the header and the
    sheet. `decimal` ("." or ","), `dates` ("day-first", "month-first" or "year-first") and
    `earliest_year`, the first that a year of two digits can stand for, settle what the file leaves
    open. Whatever is left out, other than blank lines, is told to `note`.
    """
    if decimal not in (None, ".", ","):
        raise TableError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    if dates not in (None, *ORDERS):
        raise TableError(f"The order of dates is one of {listing(ORDERS)}, not {dates!r}.")
    if earliest_year is not None and earliest_year not in range(1000, 9900):
        raise TableError(f"The earliest year has four digits, such as 1930; not {earliest_year}.")
    path, expected = Path(path), {name_key(name) for name in expect}
    if path.suffix.lower() in _OTHER_FORMATS:
        raise TableError(f"{path} is not CSV, TSV or xlsx. Unpack it or save it as one of these.")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        body, head, header = read_workbook(path, sheet, expected, note)
    elif sheet is not None:
        raise TableError(f"{path} is not an xlsx file, so it has no sheet {sheet!r}.")
    else:
        body, head, header = read_delimited(path, encoding, expected, as_text, note)
    if titles := [number + 1 for number in range(header) if count_filled(head[number])]:
        note(f"The header is row {header + 1}; skipped what is above it (row {listing(titles)}).")
    proven: set[str] = set()
    for cells in columns_below(head, header):
        if any(mark in "".join(cells) for mark in {".", ","} - proven):
            proven |= decimal_marks(cells)
    mark = decimal or (proven.pop() if len(proven) == 1 else None)
    body.attrs.update(source=str(path), decimal=mark, dates=dates, earliest_year=earliest_year)
    body = named(body, head[header])
    for without in (without_repeated_headers, without_footer, without_units, without_summaries):
        body = without(body, note)
    if body.empty:
        raise TableError(f"{path} has a header ({listing(body.columns)}) but no rows below it.")
    return body

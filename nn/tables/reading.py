"""`read_table`: the table in a text file or in the right sheet of a workbook."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from nn.tables.cells import Note, TableError, listing, name_key, tidy
from nn.tables.delimited import read_delimited
from nn.tables.framing import (
    HEAD_ROWS,
    Rows,
    columns_below,
    count_filled,
    count_matches,
    find_header,
    named,
    without_footer,
    without_repeated_headers,
)
from nn.tables.numbers import decimal_marks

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
    note: Note = warnings.warn,
) -> pd.DataFrame:
    """The cells of a CSV, TSV or xlsx file, indexed by the row numbers that a spreadsheet shows.

    Cells stay as written, apart from plain decimal fractions outside the columns `as_text`:
    `TablePreparer` decides what they mean. The names in `expect` help to find the header and the
    sheet. `decimal` ("." or ",") and `dates` ("day-first" or "month-first") settle what the file
    leaves open. Whatever is left out, other than blank lines, is told to `note`.
    """
    if decimal not in (None, ".", ","):
        raise TableError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    if dates not in (None, "day-first", "month-first"):
        raise TableError(f"Dates are 'day-first' or 'month-first', not {dates!r}.")
    path, expected = Path(path), {name_key(name) for name in expect}
    if path.suffix.lower() in _OTHER_FORMATS:
        raise TableError(f"{path} is not CSV, TSV or xlsx. Unpack it or save it as one of these.")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        body, head, header = _read_workbook(path, sheet, expected, note)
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
    body.attrs.update(source=str(path), decimal=mark, dates=dates)
    body = without_footer(without_repeated_headers(named(body, head[header]), note), note)
    if body.empty:
        raise TableError(f"{path} has a header ({listing(body.columns)}) but no rows below it.")
    return body


def _read_workbook(
    path: Path, sheet: str | None, expected: set[str], note: Note
) -> tuple[pd.DataFrame, Rows, int]:
    contents = io.BytesIO(path.read_bytes())
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles that openpyxl does not know
            sheets = pd.read_excel(
                contents, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
    except Exception as error:  # zipfile, XML and openpyxl each have their own
        raise TableError(f"{path} is not a readable xlsx file ({error}). Save it anew.") from None
    if sheet is not None and sheet not in sheets:
        raise TableError(f"{path} has no sheet {sheet!r}. Its sheets are {listing(sheets, 50)}.")
    heads = {
        name: [[tidy(cell) for cell in row] for row in cells.head(HEAD_ROWS).to_numpy()]
        for name, cells in sheets.items()
        if sheet in (None, name) and not cells.empty
    }
    if not heads:
        raise TableError(f"{path} is empty." if sheet is None else f"Sheet {sheet!r} is empty.")
    headers = {name: find_header(head, expected) for name, head in heads.items()}
    fits = {
        name: (count_matches(head[headers[name]], expected), count_filled(head[headers[name]]) > 1)
        for name, head in heads.items()
    }
    best, *ties = (name for name, fit in fits.items() if fit == max(fits.values()))
    if ties:
        raise TableError(f"{path} has the sheets {listing([best, *ties])}. Pick one with --sheet.")
    if len(heads) > 1:
        note(f"Read the sheet {best!r} of {listing(heads)}; --sheet picks another.")
    body = sheets[best].iloc[headers[best] + 1 :]
    body = body.map(lambda cell: cell if isinstance(cell, float) else str(cell))
    body.index += 1
    if body.shape[1] > 1:  # in a single column, an empty row is a missing value
        body = body[(body != "").any(axis=1)]
    # Only text can prove a decimal mark: the cells that hold numbers have none.
    texts = [
        [cell if isinstance(cell, str) else "" for cell in row]
        for row in body.head(HEAD_ROWS).to_numpy()
    ]
    return body, [*heads[best][: headers[best] + 1], *texts], headers[best]

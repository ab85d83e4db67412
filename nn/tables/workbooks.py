"""xlsx files: which sheet holds the table, and whether its formulas have been calculated."""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from contextlib import closing
from pathlib import Path

import openpyxl
import pandas as pd

from nn.tables.cells import Note, TableError, listing, tidy
from nn.tables.framing import HEAD_ROWS, Rows, count_filled, count_matches, find_header


def read_workbook(
    path: Path, sheet: str | None, expected: set[str], note: Note
) -> tuple[pd.DataFrame, Rows, int]:
    """The cells below the header, the first rows of the sheet, and the header's place in those."""
    contents = io.BytesIO(path.read_bytes())
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of styles that openpyxl does not know
            pd.ExcelFile(contents, engine="openpyxl") as book,
        ):
            states = {each.title: each.sheet_state for each in book.book.worksheets}
            names = [name for name in states if name == sheet or states[name] != "veryHidden"]
            sheets = book.parse(names, header=None, dtype=object, na_filter=False)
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
        for name in sheets if sheet is None else [sheet]:
            _check_formulas(path, contents, name)
        raise TableError(f"{path} is empty." if sheet is None else f"Sheet {sheet!r} is empty.")
    headers = {name: find_header(head, expected) for name, head in heads.items()}
    fits = {
        name: (
            count_matches(head[headers[name]], expected),
            count_filled(head[headers[name]]) > 1,
            states[name] == "visible",
        )
        for name, head in heads.items()
    }
    best, *ties = (name for name, fit in fits.items() if fit == max(fits.values()))
    if ties:
        raise TableError(f"{path} has the sheets {listing([best, *ties])}. Pick one with --sheet.")
    if len(heads) > 1:
        note(f"Read the sheet {best!r} of {listing(heads)}; --sheet picks another.")
    _check_formulas(path, contents, best)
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


def _check_formulas(path: Path, contents: io.BytesIO, sheet: str) -> None:
    """Libraries write a formula with no value, or with 0 and a request to calculate on opening."""
    with zipfile.ZipFile(contents) as archive:
        parts = [name for name in archive.namelist() if name.endswith(".xml")]
        if not any(re.search(rb"[<:]f[ >/]", archive.read(name)) for name in parts):
            return
        books = (archive.read(name) for name in parts if name.endswith("workbook.xml"))
        is_pending = any(re.search(rb'fullCalcOnLoad="(1|true)"', book) for book in books)
    with (
        warnings.catch_warnings(action="ignore"),
        closing(openpyxl.load_workbook(contents, read_only=True)) as written,
        closing(openpyxl.load_workbook(contents, read_only=True, data_only=True)) as calculated,
    ):
        for book in (written, calculated):
            book[sheet].reset_dimensions()
        results = [
            result
            for rows in zip(written[sheet].rows, calculated[sheet].rows, strict=True)
            for cell, result in zip(*rows, strict=True)
            if cell.data_type == "f"
        ]
    absent = [cell for cell in results if cell.value is None and cell.data_type != "str"]
    if is_pending and not any(cell.value for cell in results):
        absent = results
    if absent:
        raise TableError(
            f"{path}, sheet {sheet!r}: the formula in {listing(c.coordinate for c in absent)} has "
            "never been calculated. Open the file in a spreadsheet program, and save it again."
        )

"""Finding the table in a CSV, TSV or xlsx file: its separator or sheet, its header, its rows."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nn.tables.cells import Note, TableError, is_blank, listing, name_key, tidy
from nn.tables.numbers import decimal_marks, read_numbers

Rows = Sequence[Sequence[str]]

_HEAD_ROWS = 200  # the layout is judged from these
_SEPARATORS = "\t;,|"  # of those that fit equally well, the first
_REMARK = re.compile(r"[#*`(※]|\S+\s+\S")  # and not the first cell of a row that was cut off
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|합 ?계|총 ?계|총합|계):?", re.I)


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
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".parquet"):
        raise TableError(f"{path} is not CSV, TSV or xlsx. Save it as one of these.")
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        body, head, header = _read_workbook(path, sheet, expected, note)
    elif sheet is not None:
        raise TableError(f"{path} is not an xlsx file, so it has no sheet {sheet!r}.")
    else:
        body, head, header = _read_text(path, encoding, expected, as_text, note)
    if titles := [number + 1 for number in range(header) if _filled(head[number])]:
        note(f"The header is row {header + 1}; skipped what is above it (row {listing(titles)}).")
    proven: set[str] = set()
    for cells in _columns_below(head, header):
        if any(mark in "".join(cells) for mark in {".", ","} - proven):
            proven |= decimal_marks(cells)
    mark = decimal or (proven.pop() if len(proven) == 1 else None)
    body.attrs.update(source=str(path), decimal=mark, dates=dates)
    body = _without_footer(_named(body, head[header]), note)
    if body.empty:
        raise TableError(f"{path} has a header ({listing(body.columns)}) but no rows below it.")
    return body


def _columns_below(head: Rows, header: int) -> list[tuple[str, ...]]:
    return list(itertools.zip_longest(*head[header + 1 :], fillvalue=""))


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _matches(row: Sequence[str], expected: set[str]) -> int:
    return len(expected.intersection(map(name_key, row)))


def _find_header(head: Rows, expected: set[str]) -> int:
    """The first row that has the expected names and is about as full as the rows of the table."""
    filled = [_filled(row) for row in head]
    top = range(min(len(head), 50))
    matches = [_matches(head[number], expected) for number in top]
    rows = [number for number in top if filled[number] and matches[number] == max(matches)]
    if not any(matches):  # a row of numbers heads the table only if nothing is above it
        rows = rows[:1] + [n for n in rows[1:] if re.search(r"[^\W\d]", "".join(head[n]))]
    usual = Counter(filter(None, filled)).most_common(1)[0][0] if rows else 0
    for number in rows:
        # pandas leaves the names of its index columns blank.
        is_credible = any(matches) or _filled(head[number][-filled[number] :]) == filled[number]
        if filled[number] >= usual or (is_credible and 2 * filled[number] > usual):
            return number
    return rows[0] if rows else 0


def _records(data: bytes, separator: str, strict: bool = False) -> Any:
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8")
    return csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)


def _read_text(
    path: Path, encoding: str, expected: set[str], as_text: Collection[str], note: Note
) -> tuple[pd.DataFrame, Rows, int]:
    try:
        data = path.read_text(encoding).removeprefix("\ufeff").encode()
    except (UnicodeError, LookupError) as error:
        raise TableError(
            f"{path} cannot be read as {encoding} ({error}). Name its encoding with --encoding: "
            "cp949 for Korean Windows, cp1252 for Western, utf-16 for Excel's Unicode text."
        ) from None
    if not data.strip():
        raise TableError(f"{path} is empty.")
    try:
        layouts = [_layout(data, separator, expected) for separator in _SEPARATORS]
    except csv.Error as error:
        raise TableError(f"{path} is not a table ({error}). Is a quote left open?") from None
    _, separator, head, header = max(layouts, key=lambda layout: layout[0])
    names = head[header]
    if not _filled(names):
        raise TableError(f"{path} has no header in its first rows.")
    # Some programs end each row with a separator, or only the header.
    lengths = Counter(len(row) for row in head[header + 1 :] if _filled(row))
    width = lengths.most_common(1)[0][0] if lengths else len(names)
    if any(
        _filled(row[min(width, len(names)) :])
        for row in head[header:]
        if row is names or len(row) == width
    ):
        width = len(names)
    header_lines, rows = _check_rows(path, data, separator, header, width, note)
    if not rows:
        return pd.DataFrame(columns=range(width)), head, header
    # As text, a million distinct fractions take ten times the time and memory.
    columns = _columns_below(head, header)[:width]
    fractions = {mark: _columns_of_fractions(columns, mark) for mark in ".,"}
    mark = max(fractions, key=lambda mark: len(fractions[mark]))
    textual = set(map(name_key, as_text))
    converted = fractions[mark] - {n for n, name in enumerate(names) if name_key(name) in textual}
    stream = io.BytesIO(data)
    for _ in range(header_lines):
        stream.readline()
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        body = pd.read_csv(
            stream,
            sep=separator,
            names=range(width),
            usecols=range(width),
            index_col=False,
            nrows=rows[-1] + 1,
            dtype={place: object for place in range(width) if place not in converted},
            decimal=mark,
            na_values={place: [""] for place in converted},
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    body.index += header + 2
    body.attrs["separator"] = separator
    return body.iloc[rows] if len(rows) < len(body) else body, head, header


def _layout(data: bytes, separator: str, expected: set[str]) -> tuple[Any, str, Rows, int]:
    """How well `separator` fits, and with it the first rows and the place of the header."""
    head = list(itertools.islice(_records(data, separator), _HEAD_ROWS))
    header = _find_header(head, expected)
    width = len(head[header])
    rows = [row for row in head[header:] if _filled(row)]
    regular = sum(len(row) == width for row in rows) / max(len(rows), 1)
    return (_matches(head[header], expected), width > 1, regular), separator, head, header


def _columns_of_fractions(columns: Rows, mark: str) -> set[int]:
    plain = re.compile(rf"(-?\d+([{mark}]\d+)?([eE][-+]?\d+)?)?")
    return {
        place
        for place, cells in enumerate(columns)
        if all(map(plain.fullmatch, cells)) and any(decimal_marks([c]) for c in cells if mark in c)
    }


def _check_rows(
    path: Path, data: bytes, separator: str, header: int, width: int, note: Note
) -> tuple[int, list[int]]:
    """How many lines precede the data, and which records after them are rows of the table.

    pandas would pad a short row, and so hide that its cells may have shifted.
    """

    def ragged(place: int, length: int) -> TableError:
        return TableError(
            f"{path}, row {header + place + 2}: {length} cells where the header has {width}. "
            f"Give the row every cell, and put quotes around one that contains {separator!r}."
        )

    records = _records(data, separator, strict=True)
    rows: list[int] = []
    remarks: list[int] = []
    place = -1
    try:
        for _ in range(header + 1):
            next(records)
        header_lines = records.line_num
        for place, record in enumerate(records):
            if len(record) == width or (width == 1 and not record):
                if remarks:
                    raise ragged(remarks[0], 1)
                rows.append(place)
            elif len(record) == 1 and rows and _REMARK.match(record[0]):
                remarks.append(place)
            elif _filled(record):
                raise ragged(place, len(record))
    except csv.Error as error:
        raise TableError(
            f"{path}, row {header + place + 3}: the quotes do not pair up ({error}). "
            'A cell with a quote in it is written like "5"" disk".'
        ) from None
    if remarks:
        note(f"Skipped the text below the table (row {listing(header + n + 2 for n in remarks)}).")
    return header_lines, rows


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
        name: [[tidy(cell) for cell in row] for row in cells.head(_HEAD_ROWS).to_numpy()]
        for name, cells in sheets.items()
        if sheet in (None, name) and not cells.empty
    }
    if not heads:
        raise TableError(f"{path} is empty." if sheet is None else f"Sheet {sheet!r} is empty.")
    headers = {name: _find_header(head, expected) for name, head in heads.items()}
    fits = {
        name: (_matches(head[headers[name]], expected), _filled(head[headers[name]]) > 1)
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
        for row in body.head(_HEAD_ROWS).to_numpy()
    ]
    return body, [*heads[best][: headers[best] + 1], *texts], headers[best]


def _named(body: pd.DataFrame, header: Sequence[str]) -> pd.DataFrame:
    """With the header's names. A column that has neither a name nor a value is no column."""
    names = {}
    for place in body.columns:
        name = tidy(header[place]) if place < len(header) else ""
        if name or not all(map(is_blank, body[place])):
            names[place] = name or f"column {place + 1}"
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise TableError(
            f"{body.attrs['source']} has more than one column named {listing(repeated)}. "
            "Give each its own name in the header."
        )
    return body[list(names)].rename(columns=names)


def _without_footer(table: pd.DataFrame, note: Note) -> pd.DataFrame:
    """Less the empty rows, remarks and totals at the end."""

    def filled(position: int) -> list[bool]:
        return [not is_blank(cell) for cell in table.iloc[position]]

    end = len(table)
    occupied = np.zeros(end, bool)
    if end and not any(filled(-1)):  # a spreadsheet may leave a million of these
        for name in table:
            occupied |= (table[name].notna() & (table[name] != "")).to_numpy()
        end = len(np.trim_zeros(occupied, "b"))
    # Remarks stand in the first column, and after a gap.
    start = end
    while start > max(end - 20, 0) and table.shape[1] > 2 and not any(filled(start - 1)[1:]):
        start -= 1
    if 0 < start < end:
        gap = table.index[start] > table.index[start - 1] + 1 or not any(filled(start))
        if gap and any(
            not is_blank(cell) and " " in str(cell) for cell in table.iloc[start:end, 0]
        ):
            end = start
    if end > 2 and _ends_in_total(table.iloc[:end]):
        end -= 1
    if end < len(table):
        rows = listing(table.index[end:])
        note(f"Skipped the totals, remarks or empty cells below the table (row {rows}).")
    return table.iloc[:end]


def _ends_in_total(table: pd.DataFrame) -> bool:
    if not any(_TOTAL.fullmatch(tidy(cell)) for cell in table.iloc[-1]):
        return False
    columns = (read_numbers(table[name]).values for name in table)
    return any(v[-1] and np.isclose(v[-1], np.nansum(v[:-1]), rtol=1e-3, atol=0) for v in columns)

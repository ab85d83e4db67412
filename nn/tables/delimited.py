"""CSV and its kin: which separator a file has, and whether each row has all its cells."""

from __future__ import annotations

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from nn.tables.cells import Note, TableError, listing, name_key
from nn.tables.framing import (
    HEAD_ROWS,
    Rows,
    columns_below,
    count_filled,
    count_matches,
    find_header,
)
from nn.tables.numbers import decimal_marks

_SEPARATORS = "\t;,|"  # of those that fit equally well, the first
_REMARK = re.compile(r"[#*`(※]|\S+\s+\S")  # and not the first cell of a row that was cut off


def _records(data: bytes, separator: str, strict: bool = False) -> Any:
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8")
    return csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)


def read_delimited(
    path: Path, encoding: str, expected: set[str], as_text: Collection[str], note: Note
) -> tuple[pd.DataFrame, Rows, int]:
    """The cells below the header, the first rows of the file, and the header's place in those."""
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
    if not count_filled(names):
        raise TableError(f"{path} has no header in its first rows.")
    # Some programs end each row with a separator, or only the header.
    lengths = Counter(len(row) for row in head[header + 1 :] if count_filled(row))
    width = lengths.most_common(1)[0][0] if lengths else len(names)
    if any(
        count_filled(row[min(width, len(names)) :])
        for row in head[header:]
        if row is names or len(row) == width
    ):
        width = len(names)
    header_lines, rows = _check_rows(path, data, separator, header, width, note)
    if not rows:
        return pd.DataFrame(columns=range(width)), head, header
    # Fractions seldom recur, so as text they would take far more time and memory.
    columns = columns_below(head, header)[:width]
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
    head = list(itertools.islice(_records(data, separator), HEAD_ROWS))
    header = find_header(head, expected)
    width = len(head[header])
    rows = [row for row in head[header:] if count_filled(row)]
    regular = sum(len(row) == width for row in rows) / max(len(rows), 1)
    return (count_matches(head[header], expected), width > 1, regular), separator, head, header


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
            elif count_filled(record):
                raise ragged(place, len(record))
    except csv.Error as error:
        raise TableError(
            f"{path}, row {header + place + 3}: the quotes do not pair up ({error}). "
            'A cell with a quote in it is written like "5"" disk".'
        ) from None
    if remarks:
        note(f"Skipped the text below the table (row {listing(header + n + 2 for n in remarks)}).")
    return header_lines, rows

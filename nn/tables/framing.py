"""Telling a table from what surrounds it: titles above its header, units and remarks below."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nn.tables.cells import (
    Note,
    TableError,
    is_blank,
    is_missing_mark,
    listing,
    name_key,
    repeated_names,
    tidy,
)
from nn.tables.dates import holds_dates
from nn.tables.numbers import read_numbers

Rows = Sequence[Sequence[str]]

HEAD_ROWS = 200  # the layout is judged from these
_BRACKETED = re.compile(r"[(\[].*[)\]]")


def columns_below(head: Rows, header: int) -> list[tuple[str, ...]]:
    return list(itertools.zip_longest(*head[header + 1 :], fillvalue=""))


def count_filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def count_matches(row: Sequence[str], expected: set[str]) -> int:
    return len(expected.intersection(map(name_key, row)))


def find_header(head: Rows, expected: set[str]) -> int:
    """The first row that has the expected names and is about as full as the rows of the table."""
    filled = [count_filled(row) for row in head]
    top = range(min(len(head), 50))
    matches = [count_matches(head[number], expected) for number in top]
    rows = [number for number in top if filled[number] and matches[number] == max(matches)]
    if not any(matches):  # a row of numbers heads the table only if nothing is above it
        rows = rows[:1] + [n for n in rows[1:] if re.search(r"[^\W\d]", "".join(head[n]))]
    usual = Counter(filter(None, filled)).most_common(1)[0][0] if rows else 0
    for number in rows:
        # pandas leaves the names of its index columns blank.
        is_credible = (
            any(matches) or count_filled(head[number][-filled[number] :]) == filled[number]
        )
        if filled[number] >= usual or (is_credible and 2 * filled[number] > usual):
            return number
    return rows[0] if rows else 0


def named(body: pd.DataFrame, header: Sequence[str]) -> pd.DataFrame:
    """With the header's names. A column that has neither a name nor a value is no column."""
    names = {}
    for place in body.columns:
        name = tidy(header[place]) if place < len(header) else ""
        if name or not all(map(is_blank, body[place])):
            names[place] = name or f"column {place + 1}"
    if repeated := repeated_names(names.values()):
        raise TableError(
            f"{body.attrs['source']} has more than one column named {listing(repeated)}. "
            "Give each its own name in the header."
        )
    return body[list(names)].rename(columns=names)


def without_repeated_headers(table: pd.DataFrame, note: Note) -> pd.DataFrame:
    """Files that were joined end to end each bring their header, perhaps with a byte-order mark."""
    if table.shape[1] < 2:
        return table
    last = table.columns[-1]
    repeats = table[table[last] == last]
    for name in table:
        repeats = repeats.loc[[tidy(cell).strip('\ufeff"') == name for cell in repeats[name]]]
    if repeats.empty:
        return table
    note(f"Skipped the header where it stands again (row {listing(repeats.index)}).")
    return table.drop(repeats.index)


def without_footer(table: pd.DataFrame, note: Note) -> pd.DataFrame:
    """Less the empty rows and remarks at the end."""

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
    if end < len(table):
        rows = listing(table.index[end:])
        note(f"Skipped the remarks or empty cells below the table (row {rows}).")
    return table.iloc[:end]


def without_units(table: pd.DataFrame, note: Note) -> pd.DataFrame:
    """Less the rows under the header that give units or types: words above the numbers."""
    skipped = 0
    while skipped < 2 and _describes(table.iloc[skipped : skipped + 50]):
        skipped += 1
    if skipped:
        note(f"Skipped the units under the header (row {listing(table.index[:skipped])}).")
    return table.iloc[skipped:]


def _describes(head: pd.DataFrame) -> bool:
    """Whether the first row of `head` describes the columns, as opposed to being one more row."""
    above_numbers = bracketed = 0
    above_text: list[bool] = []  # whether the word stands out from a column of categories
    for name in head if len(head) > 1 else ():
        column = head[name]
        first = "" if is_blank(column.iloc[0]) else tidy(column.iloc[0])
        if is_missing_mark(first):
            continue
        reading = read_numbers(column)
        if np.isfinite(reading.values[0]) or holds_dates(column.iloc[:1]):
            return False
        below = [tidy(cell) for cell in column.iloc[1:]]
        is_bracketed = bool(_BRACKETED.fullmatch(first))
        if first in below or (
            re.search(r"(?<![^\s<>~≈])\d(?![/\d]*/)", first) and not is_bracketed
        ):
            return False  # as with "about 2" and "<5", but not "m2" and "1/s"
        bracketed += is_bracketed
        if np.isfinite(reading.values).sum() >= reading.stray.sum() or holds_dates(column.iloc[1:]):
            above_numbers += 1
        elif not is_bracketed:
            above_text.append(2 * len(set(below)) <= len(below))
    if above_text:
        return above_numbers > 2 or (above_numbers > 1 and all(above_text))
    return above_numbers > 0 and (head.shape[1] > 1 or bracketed > 0)

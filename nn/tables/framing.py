"""Telling a table from what surrounds it: titles above its header, totals and remarks below."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nn.tables.cells import Note, TableError, is_blank, listing, name_key, tidy
from nn.tables.numbers import read_numbers

Rows = Sequence[Sequence[str]]

HEAD_ROWS = 200  # the layout is judged from these
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|합 ?계|총 ?계|총합|계):?", re.I)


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
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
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

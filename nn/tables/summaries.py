"""Rows that hold the sums or the means of other rows, and so are no examples."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from nn.tables.cells import Note, is_blank, is_missing_mark, listing, tidy
from nn.tables.numbers import read_numbers
from tinygrad_ko import Array

_LABEL = re.compile(
    r"(grand |sub-?)?(totals?|sum|summe|gesamt|합 ?계|총 ?계|소 ?계|총합|계):?"
    r"|(average|avg|mean|평균):?",
    re.I,
)
_MOST_AT_THE_END = 3
Numbers = Callable[[str], Array]


def without_summaries(table: pd.DataFrame, note: Note) -> pd.DataFrame:
    """Less the totals and averages at either end, and the subtotals that are labelled so."""
    numbers = functools.cache(lambda name: read_numbers(table[name]).values)
    is_data = np.ones(len(table), bool)
    labels = _labelled_rows(table)
    labelled = sorted(labels)
    is_data[labelled] = False  # for now, so that no total counts towards another

    def summarises(row: int, start: int, stop: int) -> bool:
        if row not in labelled and len(table) > 1000 and _is_ordinary(table, row):
            return False
        others = np.flatnonzero(is_data[start:stop]) + start
        return _summarises(table, numbers, row, others[others != row], row in labelled)

    categories = {  # a label is one of these if any of its rows is no summary
        labels[row]
        for row, before in zip(labelled, [0, *labelled], strict=False)
        if not (summarises(row, before, row) or summarises(row, 0, len(table)))
    }
    labelled = [row for row in labelled if labels[row] not in categories]
    is_data[:] = True
    is_data[labelled] = False
    for count in range(min(_MOST_AT_THE_END, len(table)), 0, -1):
        last = [row for row in range(len(table) - count, len(table)) if is_data[row]]
        if last and all(summarises(row, 0, len(table) - count) for row in last):
            is_data[last] = False
            break
    if len(table) and is_data[0] and summarises(0, 0, len(table)):
        is_data[0] = False
    if is_data.all():
        return table
    rows = listing(table.index[~is_data])
    note(f"Skipped the totals or averages of other rows (row {rows}).")
    return table[is_data]


def _labelled_rows(table: pd.DataFrame) -> dict[int, str]:
    """Such labels stand in the first columns, or anywhere in the last row."""

    def is_label(cell: object) -> bool:
        return isinstance(cell, str) and bool(_LABEL.fullmatch(cell.strip()))

    rows = {len(table) - 1: cell for cell in table.tail(1).to_numpy().flat if is_label(cell)}
    for name in table.columns[:3]:
        column = table[name]
        if column.dtype.kind == "O" and (labels := list(filter(is_label, column.unique()))):
            places = np.flatnonzero(column.isin(labels))
            rows.update(zip(places.tolist(), column.iloc[places], strict=True))
    return rows if len(rows) <= 1000 else {}  # so many are a category of the data


def _is_ordinary(table: pd.DataFrame, row: int) -> bool:
    """Whether the row is full and too small for a sum. A sample spares reading long columns."""
    sample = table.iloc[[row, *range(100, 300)]]
    columns = (read_numbers(sample[name]).values for name in table)
    is_small = not any(v[0] >= np.nansum(v[1:]) > 0 or (v < 0).any() for v in columns)
    return is_small and not any(map(is_blank, table.iloc[row]))


def _summarises(
    table: pd.DataFrame, numbers: Numbers, row: int, others: Array, is_labelled: bool
) -> bool:
    """Without a label, the evidence must be more than an ordinary row gives by chance."""
    cells = {name: "" if is_blank(x) else tidy(x) for name, x in table.iloc[row].items()}
    filled = [name for name, text in cells.items() if not is_missing_mark(text)]
    sums = means = misses = words = 0
    for name in sorted(filled, key=lambda name: table[name].dtype.kind != "f"):  # quickest first
        if not re.search(r"\d", cells[name]) or np.isnan(value := numbers(name)[row]):
            words += 1
            continue
        values = numbers(name)[others]
        values = values[np.isfinite(values)]
        if np.count_nonzero(values) >= 2 - is_labelled and value and _is_about(value, values.sum()):
            sums += 1
        elif len(values) > 1 and np.ptp(values) and _is_about(value, values.mean(), cells[name]):
            means += 1
        elif value or values.any():
            misses += 1
        if misses > 1 and not is_labelled:
            return False
    if is_labelled:
        return sums > 0 or means > misses
    has_gaps = len(filled) < len(cells)
    if misses:  # as for a row number
        return sums >= 2 and len(others) >= 4
    if not sums:
        return means >= 3 and has_gaps and not words and len(others) >= 10
    return sums + has_gaps + (len(others) >= 4) + (len(others) >= 20) >= 3 or (
        sums > 1 and has_gaps
    )


def _is_about(value: float, exact: float, text: str = "") -> bool:
    """Within the rounding of the addends or, for a mean, of the digits of `text`."""
    decimals = re.search(r"[.,](\d+)\D*$", text)
    rounding = 0.5 * 10.0 ** -len(decimals[1]) if decimals and decimals[1].strip("0") else 0
    return bool(abs(value - exact) <= max(1e-3 * abs(exact), rounding))

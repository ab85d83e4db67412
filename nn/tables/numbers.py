"""Cells as numbers, with either decimal mark, grouped digits, and a unit."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from nn.tables.cells import Reading, cell_error, checked, distinct_cells, is_missing_mark, tidy
from tinygrad_ko import Array

_FACTORS = ("%", "k", "K", "M", "B", "천", "만", "억")
_CURRENCY = "[$€£¥₩₹]"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<before>{_CURRENCY}?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.])?)(?P<exponent>[eE][-+]?\d+)?"
    rf" ?(?P<after>(?:%|{_CURRENCY}|°?[^\W\d_]+[23]?(?:/[^\W\d_]+[23]?)?)?)(?P<closing>[-)]?)"
)
# A number whose decimal mark is the key: plain, or in groups of three (in India, of two).
_WITH_DECIMAL = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}([{other}' ])(?:(?:\d{{3}}\1)*|(?:\d\d\1)+)\d{{3}})(?:[{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}


class _Quantity(NamedTuple):
    by_mark: dict[str, float]  # its value under each decimal mark that it can have
    unit: str


def _quantity(text: str) -> _Quantity | None:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    match = _QUANTITY.fullmatch(text)
    if match is None or (match["sign"] == "(") != (match["closing"] == ")"):
        return None
    sign, before, inner_sign, digits, exponent, after, closing = match.groups("")
    minus = "-" if sign == "-" or inner_sign or closing else ""
    by_mark = {}
    for mark, pattern in _WITH_DECIMAL.items():
        if grouped := pattern.fullmatch(digits):
            plain = digits.replace(grouped[1], "") if grouped[1] else digits
            by_mark[mark] = float(minus + plain.replace(",", ".") + exponent)
    return _Quantity(by_mark, before + after) if by_mark else None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that a column proves, as 12,5 does and 1,234 does not."""
    texts = [text for text in map(tidy, cells) if not is_missing_mark(text)]
    numbers = [number for number in map(_quantity, texts) if number]
    return _proven_marks(numbers) if 2 * len(numbers) > len(texts) else set()


def _proven_marks(numbers: Iterable[_Quantity]) -> set[str]:
    return {mark for number in numbers if len(number.by_mark) == 1 for mark in number.by_mark}


def read_numbers(
    column: pd.Series, marks: Collection[str] = (), unit: str | None = None
) -> Reading:
    """Numbers, bare or with `unit`, which by default is the commonest one, if any."""
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind in "fiu":
        values = column.to_numpy(float, na_value=np.nan, copy=True)
        reading = Reading(values, np.zeros(len(column), bool), unit or "")
    else:
        reading = _read_written_numbers(column, marks, unit)
    for number in filter(None, map(_quantity, marks)):  # -999 also stands for -999.0
        reading.values[np.isin(reading.values, list(number.by_mark.values()))] = np.nan
    stray = reading.stray | np.isinf(reading.values)
    if reading.style in _FACTORS:
        # Beside 5k or 15%, a bare 15 may lack its unit or not. But a workbook stores 15% as 0.15.
        unclear = abs(reading.values) > (reading.style == "%")
        units = (unicodedata.normalize("NFKC", str(cell)) for cell in column[unclear])
        stray[unclear] |= np.array([reading.style not in text for text in units], bool)
    return reading._replace(stray=stray)


def _read_written_numbers(column: pd.Series, marks: Collection[str], unit: str | None) -> Reading:
    codes, cells = distinct_cells(column)
    values, stray = np.full(len(cells), np.nan), np.zeros(len(cells), bool)
    written: dict[int, _Quantity] = {}
    padded = False
    for place, cell in enumerate(cells):
        if isinstance(cell, float):
            values[place] = cell
        elif (text := tidy(cell)).isdecimal():
            values[place], padded = float(text), padded or (text[0] == "0" and len(text) > 1)
        elif not is_missing_mark(text, marks):
            if number := _quantity(text):
                written[place] = number
            else:
                stray[place] = True
    units = Counter(number.unit for number in written.values() if number.unit)
    bare = int(np.isfinite(values).sum()) + len(written) - units.total()
    if unit is None:
        unit = next((name for name, count in units.most_common(1) if count > max(bare, 1)), "")
    proven = _proven_marks(written.values())
    mark = proven.pop() if len(proven) == 1 else column.attrs.get("decimal")
    has_commas = any("," in str(cells[place]) for place in written)
    if mark is None and not has_commas and column.attrs.get("separator") != ";":
        mark = "."
    doubt = None
    for place, (by_mark, own_unit) in written.items():
        stray[place] = own_unit not in ("", unit)
        value = by_mark.get(mark or ".", next(iter(by_mark.values())))
        values[place] = np.nan if stray[place] else value / 100 if own_unit == "%" else value
        if mark is None and doubt is None and len(set(by_mark.values())) > 1:
            problem = (
                f"could be {by_mark['.']:.10g} or {by_mark[',']:.10g}. "
                "Name the decimal mark with --decimal . or --decimal ,"
            )
            doubt = cell_error(column, int(np.argmax(codes == place)), problem)
    return Reading(values[codes], stray[codes], unit, padded, doubt)


def checked_numbers(column: pd.Series, reading: Reading, remedy: str) -> Array:
    expected = f"a number in {reading.style}" if reading.style else "a number"
    return checked(column, reading, expected, remedy)


def is_meant_as_numbers(column: pd.Series, reading: Reading) -> bool:
    """Whether cells that are not numbers are slips, and not the sign of a column of codes."""
    if not reading.stray.any():
        return True
    numbers = reading.values[np.isfinite(reading.values)]
    strays, words = int(reading.stray.sum()), column[reading.stray].nunique()
    levels = len(pd.unique(numbers))
    if column.dtype.kind == "f" or strays <= max(0.02 * len(numbers), min(2, len(numbers) / 2)):
        return True
    if levels <= 12 and (numbers == np.round(numbers)).all():  # 0, 1, 2, "3+"
        return False
    fractional = (numbers != np.round(numbers)).any()
    return bool(words <= max(min(10, levels - 1), levels * (1 if fractional else 0.1)))

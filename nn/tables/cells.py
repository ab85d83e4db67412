"""What the readers of labels, numbers and dates share: names, marks for missing, and errors.

Each reader looks at a distinct value once. `read_table` leaves what it learnt about the file
(`source`, `decimal`, `dates`, `earliest_year`) in the DataFrame's `attrs`; columns inherit them.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tinygrad_ko import Array

#: Receives a sentence about something that was left out or decided.
Note = Callable[[str], object]

MISSING_MARKS = frozenset({
    "na", "n/a", "n.a.", "n.a", "nan", "-nan", "nat", "<na>", "null", "(null)", "\\n", "none",
    "nil", "missing", "?", ".", "-", "--", "---", "–", "—", "없음", "결측",
    "#n/a", "#na", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!",
})  # fmt: skip


class TableError(ValueError):
    """A table cannot be used as it is. The message says where, and what to do."""


def tidy(cell: Any) -> str:
    """The cell as text, with composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", str(cell)).split())


def name_key(name: Any) -> str:
    """The same for `Body Mass`, `body_mass` and ` BODY  MASS`."""
    return tidy(unicodedata.normalize("NFKC", str(name)).replace("_", " ")).casefold()


def repeated_names(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def require_columns(table: pd.DataFrame, wanted: Sequence[str]) -> list[Any]:
    """The table's own names for the `wanted` columns: the same, or else the only similar one."""
    exact = {tidy(name): name for name in table.columns}
    similar: dict[str, Any] = {}
    for name in table.columns:
        similar[name_key(name)] = None if name_key(name) in similar else name
    found = [
        name if name in table.columns else exact.get(tidy(name), similar.get(name_key(name)))
        for name in wanted
    ]
    if absent := [name for name, match in zip(wanted, found, strict=True) if match is None]:
        raise TableError(
            f"{table.attrs.get('source', 'The table')} has no column {listing(absent)}. "
            f"Its columns are {listing(table.columns, 100)}."
        )
    return found


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few items, quoted if they are text."""
    items = list(items)
    shown = [repr(item[:60]) if isinstance(item, str) else str(item) for item in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def cell_error(column: pd.Series, position: int, problem: str) -> TableError:
    """An error that names the file, row, column and content of one cell."""
    source = f"{column.attrs['source']}, row" if "source" in column.attrs else "Row"
    cell = listing([tidy(column.iloc[position])])
    return TableError(
        f"{source} {column.index[position]}, column {column.name!r}: {cell} {problem}"
    )


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else bool(pd.isna(cell))


def is_missing_mark(text: str, marks: Collection[str] = ()) -> bool:
    return not text or text.casefold() in MISSING_MARKS or text in marks


def distinct_cells(column: pd.Series) -> tuple[Array, list[Any]]:
    """Each cell's place among the distinct values, and those in order of appearance."""
    codes, values = pd.factorize(column, use_na_sentinel=False)
    pairs = zip(values.tolist(), pd.isna(values), strict=True)
    return codes, ["" if absent else value for value, absent in pairs]


class Reading(NamedTuple):
    """A column as numbers: NaN where a cell is missing, and where it is `stray`, not a number."""

    values: Array
    stray: Array
    style: str = ""  # the unit beside the numbers, or the order of day, month and year
    padded: bool = False  # whether some are written like 007
    doubt: TableError | None = None  # to raise if these values are to be used
    has_short_years: bool = False  # whether some dates are written like 04/03/22


def checked(column: pd.Series, reading: Reading, expected: str, remedy: str = "") -> Array:
    """The values of a reading in which every cell must be as `expected`, or missing."""
    if reading.stray.any():
        count = int(reading.stray.sum())
        raise cell_error(
            column,
            int(np.argmax(reading.stray)),
            f"is not {expected}{f' ({count:,} such cells)' if count > 1 else ''}. Correct or "
            f"empty the cell{remedy}.",
        )
    if reading.doubt:
        raise reading.doubt
    return reading.values

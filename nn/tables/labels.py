"""Cells as labels: categories of an input, or classes of the target."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nn.tables.cells import distinct_cells, is_missing_mark, tidy
from tinygrad_ko import Array

#: In place of a category's number: one that has no indicator, and a cell that nothing is known of.
UNLISTED, UNKNOWN = -1, -2


def spelling(cell: Any) -> str:
    """A label as it is shown: 1.0 is 1, but 007 stays 007."""
    text = tidy(cell)
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text) if text.endswith("0") else text


def label_key(label: str) -> str:
    """The same for `Male`, `MALE` and `male.`; in codes as short as `Aa`, case has a meaning."""
    label = unicodedata.normalize("NFKC", label)
    if label.endswith(".") and label[-2:-1].isalpha():
        label = label[:-1]
    folded = label.casefold()
    return folded if len(label) > 2 or folded in ("no", "ok") else label


def _loose_key(label: str) -> str | float:
    return float(label) if re.fullmatch(r"-?\d{1,15}(\.\d+)?", label) else label.casefold()


class Labels(NamedTuple):
    """A column as labels. `codes` index `names`, in which None stands for missing."""

    codes: Array
    names: list[str | None]
    merged: list[str]  # spellings that were counted as an earlier one


def read_labels(
    column: pd.Series, marks: Collection[str] = (), keep: Collection[str] = ()
) -> Labels:
    """The labels in order of appearance. A mark for missing is a label if it is in `keep`."""
    codes, cells = distinct_cells(column)
    texts = [spelling(cell) for cell in cells]
    keep = {*keep, *_marks_that_are_labels(texts)} - set(marks)
    places: dict[str | None, int] = {}
    names: list[str | None] = []
    merged, renumbered = [], []
    for text in texts:
        key = None if is_missing_mark(text, marks) and text not in keep else label_key(text)
        if key not in places:
            places[key] = len(names)
            names.append(None if key is None else text)
        elif key is not None and text != names[places[key]]:
            merged.append(text)
        renumbered.append(places[key])
    return Labels(np.array(renumbered, np.intp)[codes], names, merged)


def _marks_that_are_labels(texts: list[str]) -> list[str]:
    """`None` beside words, `NA` beside codes such as `EU`, and `-` beside `+`."""
    others = [text for text in texts if not is_missing_mark(text)]
    answers = {"yes", "no", "true", "false", "male", "female"}
    if not others or any(text.casefold() in answers or text[0].isdigit() for text in others):
        return []
    labels = ["None", "none", "NONE", "없음"]
    if all(re.fullmatch("[A-Z]{2,5}", text) for text in others):
        labels.append("NA")
    return [*labels, "-", "--"] if "+" in others else labels


def match_labels(column: pd.Series, known: Sequence[str | None], marks: Collection[str]) -> Array:
    """Each cell's place in `known`. Else UNLISTED for a label, and UNKNOWN for a missing cell."""
    exact = {label_key(name): place for place, name in enumerate(known) if name is not None}
    loose: dict[str | float, int] = {}
    for key, place in exact.items():  # a spreadsheet saves 007 as 7
        loose[_loose_key(key)] = UNLISTED if _loose_key(key) in loose else place
    missing = known.index(None) if None in known else UNKNOWN

    def place_of(text: str) -> int:
        if label_key(text) in exact:
            return exact[label_key(text)]
        return missing if is_missing_mark(text, marks) else loose.get(_loose_key(text), UNLISTED)

    codes, cells = distinct_cells(column)
    return np.array([place_of(spelling(cell)) for cell in cells], np.intp)[codes]

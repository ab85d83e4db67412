"""`predict` for tables."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nn.cli.table_options import PredictOptions

if TYPE_CHECKING:
    import pandas as pd

    from nn.tables.cells import Note

_FORMULA = re.compile(r"\s*(?![-+][\d.,]+([eE][-+]?\d+)?%?\Z)[-+=@].*\w", re.S)


def predict_table(checkpoint: Path, file: Path, table: PredictOptions) -> None:
    """Print a CSV row for each row of `file`. Remarks go to standard error."""
    from nn.tables import TableModel  # isort: skip  (checks for the extra)
    import pandas as pd

    from nn.tables.cells import name_key, require_columns

    def note(text: str) -> None:
        print(text, file=sys.stderr)

    model, keep = TableModel.load(checkpoint), table.keep or []
    if table.probabilities and not model.target.classes:
        raise ValueError(f"This model predicts the amount {model.target.name!r}, not classes.")
    used = [column for column in model.preparer.columns_ if column.kind != "dropped"]
    categories = [column.name for column in used if column.kind == "category"]
    cells = table.read(file, [column.name for column in used], categories + keep, note)
    kept = cells[require_columns(cells, keep)]
    result = model.predict(cells, note).iloc[:, : None if table.probabilities else 1]
    if not model.target.classes:
        result = result.map(model.target.format)
    elif table.probabilities:
        result = result.round(6)
    if name_key(model.target.name) in map(name_key, kept):  # or a reader would take the wrong one
        result = result.rename(columns={model.target.name: f"predicted_{model.target.name}"})
    result = pd.concat([kept, result], axis=1)
    if not table.verbatim:
        result = _without_formulas(result, note)
    sys.stdout.flush()
    result.to_csv(sys.stdout.buffer, index=False, lineterminator="\n")


def _without_formulas(result: pd.DataFrame, note: Note) -> pd.DataFrame:
    """A spreadsheet would run text such as `=A1`; after an apostrophe, it shows it."""
    changed = []

    def guarded(cell: Any) -> Any:
        if isinstance(cell, str) and _FORMULA.match(cell):
            changed.append(cell)
            return f"'{cell}"
        return cell

    result = result.map(guarded).rename(columns=guarded)
    if changed:
        note(f"Put ' before text that a spreadsheet would run, as {changed[0]!r}; see --verbatim.")
    return result

"""From a table as people save it to a trained model. Needs the `tables` extra."""

from importlib.util import find_spec

if not all(map(find_spec, ("pandas", "sklearn", "openpyxl"))):
    raise ImportError(
        "Tables need pandas, scikit-learn and openpyxl. "
        'In the project\'s folder, run: pip install ".[tables]"'
    )

from nn.tables.cells import TableError
from nn.tables.estimators import NetClassifier, NetRegressor
from nn.tables.model import TableModel
from nn.tables.preparing import TablePreparer
from nn.tables.reading import read_table

__all__ = [
    "NetClassifier",
    "NetRegressor",
    "TableError",
    "TableModel",
    "TablePreparer",
    "read_table",
]

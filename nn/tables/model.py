"""A network with all that it needs to go from a table's cells to labels or amounts."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tinygrad_ko as tk
from nn.module import Module
from nn.tables.cells import Note, TableError
from nn.tables.preparing import TablePreparer
from nn.tables.target import Target
from nn.training import read_checkpoint
from nn.training.layout import build_model
from tinygrad_ko import Array

_BATCH = 4096


def outputs_of(network: Module, features: Array) -> Array:
    """In batches, so that the hidden layers of a million rows are never in memory at once."""
    with tk.no_grad():
        batches = (features[start : start + _BATCH] for start in range(0, len(features), _BATCH))
        return np.concatenate([network(tk.Tensor(batch)).numpy() for batch in batches])


@dataclass
class TableModel:
    """What `tinygrad-ko train` makes of a table."""

    preparer: TablePreparer
    target: Target
    network: Module
    layout: dict[str, Any]

    def predict(self, table: pd.DataFrame, note: Note | None = None) -> pd.DataFrame:
        """A row for each row of `table`: the prediction, then each class's probability."""
        outputs = outputs_of(self.network.eval(), self.preparer.transform(table, note))
        result = pd.DataFrame({self.target.name: self.target.decode(outputs)}, table.index)
        if not self.target.classes:
            return result
        names = [f"probability_{label}" for label in self.target.classes]
        return pd.concat(
            [result, pd.DataFrame(tk.softmax(outputs.astype(float)), table.index, names)], axis=1
        )

    def state(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """The `arrays` and `metadata` to save beside the network's weights."""
        arrays, preparer = self.preparer.state()
        table = {"preparer": preparer, "target": dataclasses.asdict(self.target)}
        return arrays, {"network": self.layout, "table": table}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> TableModel:
        """From `model.safetensors`, or the folder that holds it."""
        file = Path(path, "model.safetensors") if Path(path).is_dir() else Path(path)
        checkpoint = read_checkpoint(file)
        if "table" not in checkpoint.metadata:
            raise TableError(f"{file} was not trained on a table.")
        table, layout = checkpoint.metadata["table"], checkpoint.metadata["network"]
        preparer = TablePreparer.from_state(checkpoint.arrays, table["preparer"])
        network = build_model(layout)
        network.load_state_dict(checkpoint.weights)
        return cls(preparer, Target(**table["target"]), network, layout)

"""`train` for tables."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

import nn
import tinygrad_ko as tk
from nn.cli.network import Settings, build_optimizer
from nn.cli.outputs import say, write_run
from nn.cli.table_options import TrainOptions
from nn.optim.lr_scheduler import CosineAnnealingLR
from nn.training.layout import build_model

if TYPE_CHECKING:
    import pandas as pd

    from nn.tables import TableModel, TablePreparer
    from nn.tables.cells import Note

_DEFAULTS = Settings(hidden=(128, 64), activation="relu", init="lecun", optimizer="adam", lr=0.003)
_TRIAL_STEPS = 3000
_TRIAL_ROWS = 150  # fewer held-out rows than this say little, so small tables get several trials
_EAGER_ROWS = 2000  # so few are trained on before compiling would have finished
_TEST_PARTS = 5  # without --folds, one row in five is held out


def train_table(path: Path, out: Path, seed: int, settings: Settings, table: TrainOptions) -> None:
    """Train on a table, score the model on rows that it has not seen, and write the run."""
    from nn.tables.scoring import scores, split_rows  # isort: skip  (checks for the extra)
    import pandas as pd

    notes: list[str] = []

    def note(text: str) -> None:
        notes.append(text)
        say(text)

    inputs, target = _read_examples(path, table, note)
    splits = split_rows(target, table.folds or _TEST_PARTS, seed)[: table.folds or 1]
    predictions, fold_scores = [], []
    for number, (training, test) in enumerate(splits, 1):
        model, history = _fit(inputs, target, training, test, table, settings, seed)
        predictions.append(model.predict(inputs.iloc[test]).iloc[:, 0])
        if table.folds:
            fold_scores.append(scores(target.iloc[test], predictions[-1]))
            say(f"Fold {number}: {_shown(fold_scores[-1])}")
    predicted = pd.concat(predictions)
    result = scores(target.loc[predicted.index], predicted)
    if table.folds:
        training = np.arange(len(target))
        model, history = _fit(inputs, target, training, test[:0], table, settings, seed)
    if unlearnt := model.target.classes and set(target.cat.categories) - set(model.target.classes):
        note(f"No training row has the class {sorted(unlearnt)[0]!r}. --folds trains on all rows.")
    say(f"On {len(predicted):,} held-out rows: {_shown(result)}")
    metrics = {
        **{f"test_{name}": value for name, value in result.items()},
        "target": target.name,
        "classes": model.target.classes or None,
        "train_rows": len(training),
        "test_rows": len(predicted),
        "folds": fold_scores or None,
        "columns": model.preparer.report().splitlines(),
        "notes": notes,
    }
    arrays, metadata = model.state()
    example = model.preparer.transform(inputs.head(2))
    write_run(out, model.network, example, history, metrics, metadata, arrays)


def _shown(scores: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in scores.items())


def _read_examples(path: Path, table: TrainOptions, note: Note) -> tuple[pd.DataFrame, pd.Series]:
    """The rows that have a target."""
    from nn.tables.cells import listing, name_key, require_columns
    from nn.tables.target import read_target

    wanted = [] if table.target is None else [table.target]
    as_text = [*(table.categorical or ()), *(wanted if table.task == "classify" else ())]
    cells = table.read(path, wanted, as_text, note)
    if not wanted:
        raise ValueError(f"Name the column to predict with --target: {listing(cells, 100)}.")
    (name,) = require_columns(cells, wanted)
    if name_key(name) in map(name_key, (table.categorical or []) + (table.numeric or [])):
        raise ValueError(f"{name!r} is the target. Say what it holds with --task.")
    if cells.shape[1] == 1:
        raise ValueError(f"{path} has only the column {name!r}, so there is nothing to learn from.")
    target = read_target(cells.pop(name), table.task, table.missing or (), table.label or (), note)
    # In order of name, so that the order of the file's columns changes nothing.
    return cells.loc[target.notna(), sorted(cells, key=name_key)], target.dropna()


def _preparer(table: TrainOptions) -> TablePreparer:
    from nn.tables import TablePreparer

    names = ("drop", "categorical", "numeric", "missing", "max_correlation", "pca", "whiten")
    given = {name: getattr(table, name) for name in names}
    return TablePreparer(**{name: value for name, value in given.items() if value is not None})


def _fit(
    inputs: pd.DataFrame,
    values: pd.Series,
    training: tk.Array,
    test: tk.Array,
    table: TrainOptions,
    given: Settings,
    seed: int,
) -> tuple[TableModel, nn.History]:
    """Everything is learnt from the `training` rows. The `test` rows only get a curve."""
    from nn.tables import TableModel
    from nn.tables.target import Target

    preparer = _preparer(table).fit(inputs.iloc[training])
    target = Target.fit(values.iloc[training])
    is_final = not (table.folds and len(test))
    if is_final:
        say(preparer.report())
    if target.classes:
        test = test[target.encode(values.iloc[test]) >= 0]
    (x, t), held_out = (
        (preparer.transform(inputs.iloc[rows]), target.encode(values.iloc[rows]))
        for rows in (training, test)
    )
    # A fixed prior on the weights, which counts for less as the rows become more.
    defaults = dataclasses.replace(
        _DEFAULTS, weight_decay=1 / len(x), batch_size=64 if len(x) < 20_000 else 256
    )
    settings = given.over(defaults)
    layout = settings.layout(x.shape[1], len(target.classes) or 1)
    batch_size = settings.batch_size or 1
    batches = math.ceil(len(x) / batch_size)

    def run(data: Any, epochs: int, anneal: bool, **options: Any) -> tuple[nn.Module, nn.History]:
        tk.manual_seed(seed)
        network = build_model(layout)
        optimizer = build_optimizer(network, settings)
        return network, nn.fit(
            network,
            data,
            loss=nn.functional.cross_entropy if target.classes else nn.functional.mse_loss,
            optimizer=optimizer,
            scheduler=CosineAnnealingLR(optimizer, epochs) if anneal else None,
            epochs=epochs,
            batch_size=batch_size,
            compile=len(x) > _EAGER_ROWS,
            progress=len(x) > _EAGER_ROWS,
            **options,
        )

    epochs = settings.epochs or math.ceil((settings.steps or _TRIAL_STEPS) / batches)
    if not (settings.epochs or settings.steps):
        epochs = _best_length(run, x, t, values.iloc[training], min(max(epochs, 20), 500), seed)
    curves = {"test": held_out} if is_final and len(test) else None
    network, history = run((x, t), epochs, anneal=True, steps=settings.steps, validation=curves)
    return TableModel(preparer, target, network.eval(), layout), history


def _best_length(
    run: Callable[..., Any], x: tk.Array, t: tk.Array, values: pd.Series, most: int, seed: int
) -> int:
    """In epochs, from trials that hold out a fifth of the rows and stop early."""
    from nn.tables.scoring import split_rows

    if len(x) < 5 * _TEST_PARTS:
        return most
    trials, lengths = math.ceil(_TRIAL_ROWS * _TEST_PARTS / len(x)), []
    for kept, held in split_rows(values, _TEST_PARTS, seed)[:trials]:
        stopping = {"validation": (x[held], t[held]), "patience": min(most // 4, 20)}
        _, trial = run((x[kept], t[kept]), most, anneal=False, **stopping)
        lengths.append(trial.best_epoch + 1)
    return math.ceil(1.5 * fmean(lengths))  # longer, because the real run lowers its rate

"""Holding rows out, and scoring the predictions for them."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import KFold, StratifiedKFold

from nn.tables.cells import TableError
from tinygrad_ko import Array


def split_rows(target: pd.Series, folds: int, seed: int) -> list[tuple[Array, Array]]:
    """The positions of the training and test rows of each fold, with classes in equal shares."""
    if len(target) < 2 * folds:
        raise TableError(f"{len(target)} rows are too few to hold out one part in {folds}.")
    codes = target.cat.codes.to_numpy() if target.dtype == "category" else None
    kind = KFold if codes is None or np.bincount(codes).max() < folds else StratifiedKFold
    with warnings.catch_warnings(action="ignore"):  # of classes with fewer rows than folds
        return list(kind(folds, shuffle=True, random_state=seed % 2**32).split(target, codes))


def scores(truth: pd.Series, predicted: pd.Series) -> dict[str, float]:
    """The first is the main one: accuracy for classes, R² for amounts."""
    if truth.dtype == "category":
        right = predicted.to_numpy(object) == truth.to_numpy(object)
        recalls = pd.Series(right).groupby(truth.cat.codes.to_numpy()).mean()
        return {"accuracy": float(right.mean()), "balanced_accuracy": float(recalls.mean())}
    return {
        "r2": float(metrics.r2_score(truth, predicted)),
        "rmse": float(metrics.root_mean_squared_error(truth, predicted)),
        "mae": float(metrics.mean_absolute_error(truth, predicted)),
    }

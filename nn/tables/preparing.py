"""From a DataFrame to a matrix of features. scikit-learn fits; what it learns is kept as arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from nn.tables.cells import (
    Note,
    TableError,
    cell_error,
    is_blank,
    listing,
    repeated_names,
    require_columns,
)
from nn.tables.columns import Column, plan_column
from nn.tables.labels import UNKNOWN
from tinygrad_ko import Array

_FORMAT = 2  # format 1 had no `span` and `has_short_years` in its columns


def centre_and_scale(values: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation; for a constant one, its value and 1."""
    low, high = values.min(axis=0), values.max(axis=0)
    # Powers of two divide exactly, and keep the squares of 1e-200 and 1e200 in range.
    size = np.ldexp(1.0, np.frexp(np.maximum(-low, high))[1] - 1)
    scaler = StandardScaler().fit(values / size)
    constant = low == high
    return np.where(constant, low, scaler.mean_ * size), np.where(constant, 1, scaler.scale_ * size)


class TablePreparer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns a DataFrame into float32 features, (rows, features). Fit it on training rows alone.

    Numbers and dates are imputed and standardised, and text becomes centred one-hot columns.
    Constant and identifier-like columns are dropped. `report()` says what became of each.

    `drop`, `categorical` and `numeric` name columns, to overrule that. `missing` lists more marks
    for a missing value. Of two number columns that correlate beyond `max_correlation`, the later
    is dropped. `pca` is a number of components, or below 1 the share of variance to keep, and
    `whiten` gives the components unit variance.
    """

    def __init__(
        self,
        *,
        drop: Sequence[str] = (),
        categorical: Sequence[str] = (),
        numeric: Sequence[str] = (),
        missing: Sequence[str] = (),
        impute: Literal["median", "mean", "most_frequent"] = "median",
        max_categories: int = 100,
        drop_constant: bool = True,
        max_correlation: float | None = None,
        pca: float | None = None,
        whiten: bool = False,
    ) -> None:
        self.drop = drop
        self.categorical = categorical
        self.numeric = numeric
        self.missing = missing
        self.impute = impute
        self.max_categories = max_categories
        self.drop_constant = drop_constant
        self.max_correlation = max_correlation
        self.pca = pca
        self.whiten = whiten

    def fit(self, table: Any, y: Any = None) -> Self:
        """Decide about each column, and learn its statistics. `y` is not looked at."""
        table = _as_table(table)
        if table.empty:
            raise TableError(f"There is nothing to learn from a table of shape {table.shape}.")
        self.marks_ = [str(mark).strip() for mark in _as_list(self.missing)]
        self.columns_ = self._decide(table)
        if self.max_correlation is not None:
            self._drop_correlated(table, self.max_correlation)
        if not self._used():
            raise TableError(f"No column is left to learn from.\n{self.report()}")
        self.arrays_ = self._statistics(table, self._used())
        if self.pca is not None or self.whiten:
            self.arrays_["projection"] = self._projection(self.transform(table))
        return self

    def _decide(self, table: pd.DataFrame) -> list[Column]:
        dropped = require_columns(table, _as_list(self.drop))
        wanted: dict[str, Literal["number", "category"]] = {
            **dict.fromkeys(require_columns(table, _as_list(self.numeric)), "number"),
            **dict.fromkeys(require_columns(table, _as_list(self.categorical)), "category"),
        }
        is_alone = table.shape[1] - len(dropped) == 1
        settings = self.marks_, self.max_categories
        return [
            Column(name, "dropped", "as asked")
            if name in dropped
            else plan_column(table[name], *settings, wanted.get(name), self.drop_constant, is_alone)
            for name in table
        ]

    def _used(self) -> list[Column]:
        return [column for column in self.columns_ if column.kind != "dropped"]

    def _statistics(self, table: pd.DataFrame, columns: list[Column]) -> dict[str, Array]:
        count = sum(len(column.measure_names()) for column in columns)
        measures, shares = np.empty((len(table), count), order="F"), []
        place = 0
        for column in columns:
            values, indicators = column.read(table[column.name], self.marks_)
            for measure in values:
                measures[:, place] = measure
                place += 1
            counts = np.bincount(indicators[indicators >= 0], minlength=len(column.categories))
            shares.append(counts / len(table))
        fill, centre, scale = np.empty((3, count))
        step = max(1, 2**21 // len(table))  # scikit-learn makes several copies of what it is given
        for part in (slice(start, start + step) for start in range(0, count, step)):
            imputer = SimpleImputer(strategy=self.impute)
            centre[part], scale[part] = centre_and_scale(imputer.fit_transform(measures[:, part]))
            fill[part] = imputer.statistics_
        return {"fill": fill, "centre": centre, "scale": scale, "share": np.concatenate(shares)}

    def _drop_correlated(self, table: pd.DataFrame, limit: float) -> None:
        if not 0 < limit <= 1:
            raise TableError(f"The limit on correlation lies between 0 and 1, not at {limit}.")
        numbers = [column for column in self.columns_ if column.kind == "number"]
        if not numbers:
            return
        features = self._features(table, numbers, self._statistics(table, numbers))
        standard = features[:, : len(numbers)].astype(float)
        correlations = standard.T @ standard / len(table)
        kept = [0]
        for place, column in enumerate(numbers[1:], 1):
            twin = kept[int(np.argmax(abs(correlations[place, kept])))]
            if abs(correlations[place, twin]) < limit - 1e-6:
                kept.append(place)
                continue
            remark = f"correlation of {correlations[place, twin]:.3f} with {numbers[twin].name!r}"
            self.columns_[self.columns_.index(column)] = Column(column.name, "dropped", remark)

    def _projection(self, features: Array) -> Array:
        """A matrix alone will do, because the features are centred."""
        most = min(features.shape)
        wanted = most if self.pca is None else self.pca
        if not (0 < wanted < 1 or (wanted == int(wanted) and 1 <= wanted <= most)):
            raise TableError(f"PCA takes a share below 1, or 1 to {most} components, not {wanted}.")
        solver = "covariance_eigh" if len(features) > features.shape[1] else "full"
        pca = PCA(wanted if wanted < 1 else int(wanted), svd_solver=solver)
        variances = pca.fit(features.astype(float)).explained_variance_
        real = variances > 1e-10 * variances[0]  # one-hot columns leave directions of pure rounding
        projection: Array = pca.components_[real].T
        return projection / np.sqrt(variances[real]) if self.whiten else projection

    def transform(self, table: Any, note: Note | None = None) -> Array:
        """The features of `table`, whose columns are found by name. Others are ignored.

        A category that training did not have counts as the average one, and is told to `note`.
        """
        check_is_fitted(self)
        features = self._features(_as_table(table), self._used(), self.arrays_, note)
        if "projection" in self.arrays_:
            return features @ self.arrays_["projection"].astype(np.float32)
        return features

    def _features(
        self,
        table: pd.DataFrame,
        columns: list[Column],
        arrays: Mapping[str, Array],
        note: Note | None = None,
    ) -> Array:
        """All measures, then all indicators."""
        names = require_columns(table, [column.name for column in columns])
        fill, centre, scale, share = (arrays[key] for key in ("fill", "centre", "scale", "share"))
        features = np.empty((len(table), len(fill) + len(share)), np.float32)
        indicators = features[:, len(fill) :]
        indicators[:] = -share
        place = start = 0
        empty = np.ones(len(table), bool)
        for column, name in zip(columns, names, strict=True):
            measures, chosen = column.read(table[name], self.marks_)
            if note and empty.any():
                empty[empty] = [is_blank(cell) for cell in table[name][empty]]
            for values in measures:
                values = np.where(np.isnan(values), fill[place], values)
                standard = (values - centre[place]) / scale[place]
                if (huge := abs(standard) > 1e15).any():
                    problem = "is too far from the training values to compute with. Correct it."
                    raise cell_error(table[name], int(np.argmax(huge)), problem)
                features[:, place] = standard
                place += 1
            if width := len(column.categories):
                rows, unknown = np.flatnonzero(chosen >= 0), chosen == UNKNOWN
                indicators[rows, start + chosen[rows].astype(np.intp)] += 1
                indicators[unknown, start : start + width] = 0
                start += width
                if note and unknown.any():
                    examples = listing(table[name][unknown].fillna("").unique(), 5)
                    note(
                        f"{name!r} has values that training had not, taken as average: {examples}."
                    )
        if note and empty.any():
            note(f"Row {listing(table.index[empty])}: no values at all, so all are imputed.")
        return features

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """The name of each feature, such as `island=Biscoe`."""
        check_is_fitted(self)
        if "projection" in self.arrays_:
            names = [f"pca{place}" for place in range(self.arrays_["projection"].shape[1])]
        else:
            names = [name for column in self.columns_ for name in column.measure_names()]
            names += [name for column in self.columns_ for name in column.indicator_names()]
        return np.array(names, object)

    def report(self) -> str:
        """A line for each column: how it is used, or why it is not."""
        lines = [f"{column.name}: {column.kind} ({column.remark})" for column in self.columns_]
        if "projection" in getattr(self, "arrays_", ()):
            before, after = self.arrays_["projection"].shape
            lines.append(f"PCA: {before} features to {after}" + (", whitened" * self.whiten))
        return "\n".join(lines)

    def state(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """All that `fit` has learnt, as arrays and as JSON data."""
        check_is_fitted(self)
        columns = [dataclasses.asdict(column) for column in self.columns_]
        data = {"format": _FORMAT, "columns": columns, "marks": self.marks_, "whiten": self.whiten}
        return dict(self.arrays_), data

    @classmethod
    def from_state(cls, arrays: Mapping[str, Array], data: Mapping[str, Any]) -> Self:
        """A fitted preparer, from the result of `state`."""
        if data["format"] > _FORMAT:
            raise TableError("This table model comes from a newer release. Upgrade tinygrad_ko.")
        preparer = cls(missing=data["marks"], whiten=data["whiten"])
        preparer.arrays_, preparer.marks_ = dict(arrays), data["marks"]
        preparer.columns_ = [Column(**column) for column in data["columns"]]
        return preparer


def _as_list(items: Any) -> list[str]:
    return [items] if isinstance(items, str) else [str(item) for item in items]


def _as_table(table: Any) -> pd.DataFrame:
    table = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
    names = [str(name) for name in table.columns]
    if repeated := repeated_names(names):
        raise TableError(f"More than one column is named {listing(repeated)}. Rename them.")
    return table.set_axis(names, axis=1)

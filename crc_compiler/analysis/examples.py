"""Rows with their targets, as a fit takes them: for training, scoring and splitting into folds."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import model_selection

from crc_compiler.arrays import Array, filled
from crc_compiler.data import inputs
from crc_compiler.errors import DataError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.training.measurement.error_bars import row_values
from crc_compiler.training.new_rows import read_new

Fold = tuple[Array, Array]  # the rows that are kept for training, and those that are held out


@dataclass(frozen=True)
class Examples:
    """X holds the features alone. A value of `per_row` that is the same for all rows may be given once."""

    X: Any
    y: Any
    weights: Any = None
    per_row: dict[str, Any] = field(default_factory=dict)
    groups: Any = None

    @classmethod
    def of(cls, model: Any, X: Any, y: Any, weights: Any, per_row: dict[str, Any], groups: Any) -> Examples:
        """A caller's rows for a fitted model, with the per-row values that X or the estimator holds."""
        fitted, (X, per_row) = Fitted(model), read_new(model, X, per_row)
        rows = X.shape[0]
        if groups is not None and np.shape(groups) != (rows,):
            raise DataError(f"groups must have one entry for each of the {rows} rows")
        if hasattr(model, "feature_names_in_"):
            X = pd.DataFrame(filled(X), columns=model.feature_names_in_, copy=False)
        by_row = row_values(fitted.spec, fitted.values(**per_row), rows)
        for name, values in by_row.items():
            if hasattr(values, "iloc"):  # X has lost its index
                by_row[name] = values.reset_index(drop=True)
        return cls(
            X,
            inputs.read_target(y, fitted.regression),
            None if weights is None else inputs.read_weights(weights, rows),
            per_row | by_row,
            None if groups is None else np.asarray(groups),
        )

    def __len__(self) -> int:
        return self.X.shape[0]

    def __getitem__(self, rows: Array) -> Examples:
        def taken(values: Any) -> Any:
            if np.shape(values)[:1] != (len(self),):
                return values
            if hasattr(values, "iloc"):
                return values.iloc[rows]
            return (values.tocsr() if sparse.issparse(values) else np.asarray(values))[rows]

        per_row = {name: taken(values) for name, values in self.per_row.items()}
        return Examples(taken(self.X), taken(self.y), taken(self.weights), per_row, taken(self.groups))

    def train(self, estimator: Any) -> Any:
        return estimator.fit(self.X, self.y, self.weights, **self.per_row)

    def disturbed(self, noise: Array) -> Examples:
        """A row that is observed at x truly lies at x − δ."""
        return replace(self, X=(self.X.toarray() if sparse.issparse(self.X) else self.X) - noise)

    def against(self, training: Array) -> Examples:
        """Of a precomputed kernel, only the columns of these rows."""
        return replace(self, X=self.X.iloc[:, training] if hasattr(self.X, "iloc") else self.X[:, training])

    @property
    def has_gaps(self) -> bool:
        return not sparse.issparse(self.X) and bool(np.isnan(np.asarray(self.X)).any())

    def without_gaps(self, training: Examples) -> Examples:
        """Each missing feature filled in with its mean in training, or with 0 if it has none."""
        if not self.has_gaps:
            return self
        known = np.ma.masked_invalid(np.asarray(training.X))
        means = np.ma.filled(np.ma.average(known, axis=0, weights=training.weights), 0)
        X = np.where(np.isnan(self.X), means, self.X)
        return replace(self, X=pd.DataFrame(X, columns=self.X.columns) if hasattr(self.X, "iloc") else X)

    def most_folds(self, by_class: bool, among: Array | None = None) -> tuple[int, str]:
        """How many folds these rows allow, and what runs short."""
        rows = self._counted(among)
        sizes = [(len(rows), "rows")]
        if self.groups is not None:
            sizes.append((len(set(self.groups[rows])), "groups"))
        if by_class:
            counts = np.unique(self.y[rows], return_counts=True)[1]
            sizes.append((int(min(counts, default=0)), "rows in the smallest class"))
        return min(sizes, key=lambda size: size[0])

    def folds(self, count: int, seed: int, by_class: bool, among: Array | None = None) -> list[Fold]:
        """Shuffled folds that keep groups whole and classes in proportion, without the rows of weight 0."""
        most, what = self.most_folds(by_class, among)
        if most < count:
            fix = "lower --cv" if most > 1 else "that is too few to hold any out"
            where = "the table" if among is None else "a training fold"
            raise DataError(f"{count} folds need {count} {what}, and {where} has {most}; {fix}")
        rows = self._counted(among)
        groups = None if self.groups is None else self.groups[rows]
        kind = "Stratified" * by_class + "Group" * (groups is not None) + "KFold"
        splitter = getattr(model_selection, kind)(count, shuffle=True, random_state=seed % 2**32)
        return [(rows[kept], rows[held]) for kept, held in splitter.split(rows, self.y[rows], groups)]

    def _counted(self, among: Array | None) -> Array:
        rows = np.arange(len(self)) if among is None else among
        return rows if self.weights is None else rows[self.weights[rows] > 0]

"""A caller's rows, checked: what a fit, a prediction and an analysis take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.data import inputs
from crc_compiler.data.inputs import Features
from crc_compiler.data.limit_cells import split_limits
from crc_compiler.data.order import require_same_rows
from crc_compiler.data.per_row import without_parameters
from crc_compiler.errors import DataError, by_interface
from crc_compiler.language.checked import CheckedSpec

# Keys among a block's values, which no parameter can have.
LIMITS = {"x": "limits of x", "y": "limits of y"}
POOLED_VARIANCE = "pooled variance of y"
RISK_GROUP = "group of the risk"


@dataclass(frozen=True)
class Replicates:
    """What repeated readings show of the errors, beyond their bars."""

    correlations: Array  # among the features and then the target
    target_variances: Array  # of shape (rows, 1)


@dataclass(frozen=True)
class Dataset:
    """Rows in memory or on Dask. Those on Dask are checked as their chunks are read."""

    X: Any  # the features alone, as float64: an array, a CSR matrix or a Dask array
    features: Features
    y: Any = None
    weights: Any = None
    per_row: dict[str, Any] = field(default_factory=dict)  # one that all rows share may be given once
    groups: Any = None  # rows of one group stay in one fold
    limits: dict[str, Any] = field(default_factory=dict)  # of "x" and "y": −1 for a cell such as <4, 1 for >4
    replicates: Replicates | None = None
    risk_groups: Any = None  # the labels of those that a risk is over

    @classmethod
    def read(
        cls, spec: CheckedSpec, values: Mapping[str, Any], X: Any, y: Any, weights: Any,
        per_row: dict[str, Any], like: Features | None = None,
    ) -> Dataset:  # fmt: skip
        """The arguments of a call. `values` are the parameters' other values, and `like` a fit's features."""
        require_same_rows({"X": X, "y": y, "sample_weight": weights} | per_row)
        X, per_row, risk_groups = _without_risk_groups(spec, X, per_row)
        X, per_row = without_parameters(spec, values, X, per_row, like)
        sides = {}
        if "x" in spec.with_limits:
            X, sides["x"] = split_limits(X)
        if "y" in spec.with_limits:
            y, sides["y"] = split_limits(y)
        limits = {subject: found for subject, found in sides.items() if found is not None}
        X, features = inputs.read_features(X, like, gaps="x" in spec.measured)
        rows = X.shape[0]
        if risk_groups is not None:
            risk_groups = np.asarray(inputs.in_memory(risk_groups), dtype=object)
            if risk_groups.shape != (rows,):
                raise DataError(f"groups must have one label for each of the {rows} rows")
        if inputs.is_dask(X):
            return cls(X, features, y, weights, per_row, limits=limits, risk_groups=risk_groups)
        if y is not None and len(y := inputs.read_target(y, spec.regression)) != rows:
            raise DataError(f"X has {rows} rows but y has {len(y)}: found inconsistent numbers of samples")
        if weights is not None:
            weights = inputs.read_weights(weights, rows)
        return cls(X, features, y, weights, per_row, limits=limits, risk_groups=risk_groups)

    def group_positions(self, spec: CheckedSpec) -> Array:
        """Each row's place among the groups of a risk."""
        import pandas as pd

        if self.risk_groups is None:
            how = by_interface("pass groups=…", "give --group COLUMN")
            if spec.group_column:
                how = f"give the rows the column {spec.group_column!r}"
            raise DataError(f"the risk is over groups, and these rows name none; {how}")
        positions = pd.factorize(inputs.in_memory(self.risk_groups))[0]
        if (positions < 0).any():
            raise DataError(
                f"row {positions.argmin()} (counting from 0) has no group; name it, or drop the row"
            )
        return positions

    @property
    def of_measurement(self) -> dict[str, Any]:
        """What goes with each row for `measured`, beside its parameters."""
        found = {LIMITS[subject]: sides for subject, sides in self.limits.items()}
        return found | ({POOLED_VARIANCE: self.replicates.target_variances} if self.replicates else {})

    def __len__(self) -> int:
        return int(self.X.shape[0])

    @property
    def is_distributed(self) -> bool:
        return inputs.is_dask(self.X)

    def __getitem__(self, rows: Array) -> Dataset:
        """Some of the rows, which must be in memory."""

        def taken(values: Any) -> Any:
            if np.shape(values)[:1] != (len(self),):
                return values
            if hasattr(values, "iloc"):
                return values.iloc[rows]
            return (values.tocsr() if sparse.issparse(values) else np.asarray(values))[rows]

        per_row = {name: taken(values) for name, values in self.per_row.items()}
        limits = {subject: sides[rows] for subject, sides in self.limits.items()}
        X, y, weights, groups = map(taken, (self.X, self.y, self.weights, self.groups))
        if replicates := self.replicates:
            replicates = replace(replicates, target_variances=replicates.target_variances[rows])
        return Dataset(
            X, self.features, y, weights, per_row, groups, limits, replicates, taken(self.risk_groups)
        )

    def with_groups(self, groups: Any) -> Dataset:
        if groups is None:
            return self
        if np.shape(groups) != (len(self),):
            raise DataError(f"groups must have one entry for each of the {len(self)} rows")
        return replace(self, groups=np.asarray(groups))

    @property
    def has_gaps(self) -> bool:
        return not sparse.issparse(self.X) and bool(np.isnan(self.X).any())


def _without_risk_groups(
    spec: CheckedSpec, X: Any, keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any], Any]:
    """The keyword `groups` goes before the column that the spec names, which is no feature."""
    if spec.over != "groups":
        return X, keywords, None
    groups, columns = keywords.get("groups"), list(getattr(X, "columns", ()))
    if spec.group_column in columns:
        groups = X[spec.group_column] if groups is None else groups
        X = X[[column for column in columns if column != spec.group_column]]
    return X, {name: value for name, value in keywords.items() if name != "groups"}, groups

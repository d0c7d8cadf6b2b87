"""What a fitted model keeps of `measured`, and the posterior of new rows' true values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crc_compiler.arrays import Array, filled
from crc_compiler.data.inputs import Features
from crc_compiler.data.per_row import columns_for
from crc_compiler.errors import DataError, by_interface
from crc_compiler.language.binding import Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.resources import require_memory
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.errors_of_rows import Pooling, StatedErrors, as_estimated
from crc_compiler.training.measurement.mixture import Mixture
from crc_compiler.training.measurement.scatter import Scatter

MOST_FEATURES = 2000
_COVARIANCE_COPIES = 6  # of row.cov, at the peak of taking its roots
_MOST_NAMED = 3  # columns in a message


@dataclass(frozen=True)
class Measurement:
    """What a fitted model keeps of its `measured` statements."""

    population: Population | Mixture | None  # None without `measured x`
    statistics: Values  # data.* of the observed rows, as far as the errors use them
    needs: list[str]  # the parameters that new rows must bring
    scatter: Scatter | None = None
    pooling: dict[str, Pooling] = field(default_factory=dict)  # of "x" and "y", where bars follow the values
    correlations: Array | None = None  # of the errors, as the dataset gave them
    expanded_at: Array | None = None  # (w, b) for each score, about which a logistic likelihood was expanded
    gap_offsets: Array | None = None  # for each score: one for each feature, and then one for all rows
    standardised: bool = False  # whether the default penalty was

    def readings(self, X: Array, V: Array, limits: Array | None) -> Readings:
        """The features, with the errors that the estimate takes them to have."""
        return as_estimated(Readings(X, V, limits), self.pooling.get("x"), self.correlations)


@dataclass(frozen=True)
class Posterior:
    """Of the true rows. Without a population they are the observed ones, and certain."""

    means: Any
    population: Population | Mixture | None = None
    readings: Readings | None = None

    @classmethod
    def of(
        cls, measurement: Measurement, errors: StatedErrors, X: Any, bars: Mapping[str, Array], first: int
    ) -> Posterior:
        """For a chunk of rows, with its own `bars` and the number of its `first` row."""
        if not X.shape[0]:
            return cls(X)
        X, population = filled(X), measurement.population
        assert population
        readings = measurement.readings(X, *errors.of(X, bars, first + np.arange(len(X))))
        with serial():
            return cls(population.means(readings), population, readings)

    def score_variances(self, coefficients: Array) -> Array:
        """wᵀSw for each row, with a column for each w."""
        if self.population is None or self.readings is None:
            return np.zeros((1, len(coefficients)))
        with serial():
            products = [self.population.times(self.readings, w) @ w for w in coefficients]
        return np.maximum(np.column_stack(products), 0)

    def covariances(self) -> Array:
        """row.cov."""
        assert self.population and self.readings
        return covariances(self.population, self.readings)


def covariances(population: Population | Mixture, readings: Readings) -> Array:
    """Each row's, if they fit in memory."""
    rows, width = readings.X.shape
    what = f"row.cov, a matrix of {width:,} × {width:,} for each of {rows:,} rows,"
    require_memory(_COVARIANCE_COPIES * 8 * rows * width**2, what, "use a discount on the error bars instead")
    return population.covariances(readings)


def require_bars(spec: CheckedSpec, needs: list[str], per_row: Mapping[str, Any], features: Features) -> None:
    """New rows must bring the error bars that the fit's rows had."""
    lacking = [name for name in needs if name not in per_row]
    if not lacking:
        return
    name, parameter = lacking[0], spec.parameters[lacking[0]]
    how, aside = by_interface(f"pass {name}=…", f"--set {name}=…"), ""
    if not parameter.columns:
        aside = ". Searches and scorers pass no keywords: for them, put the bars into X with 'per row from'"
    elif features.names is not None:
        columns = [repr(column) for column in columns_for(parameter, features.labels)]
        if len(columns) > _MOST_NAMED:
            columns[_MOST_NAMED:] = ["…"]
        how = f"give X the columns {', '.join(columns)}, or {how}"
    raise DataError(
        f"the model was fitted with the error bars or limits '{name}', and new rows must bring their own; "
        f"{how}, with {name}=0 if the rows are exact{aside}"
    )

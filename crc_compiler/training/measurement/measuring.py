"""The stage that `measured` puts before the solver: observed rows become the true rows' estimates."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from crc_compiler.arrays import Array, filled
from crc_compiler.data.inputs import column_name
from crc_compiler.data.rows import Block, Rows
from crc_compiler.derivation.derivations import Model
from crc_compiler.errors import CRCWarning, DataError
from crc_compiler.language.binding import Values
from crc_compiler.resources import require_memory
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.measurement.column_statistics import ColumnStatistics, sampled
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.error_bars import Given, Variance
from crc_compiler.training.measurement.population import Iteration, Scales
from crc_compiler.training.measurement.scatter import Scatter

MOST_FEATURES = 2000
_COVARIANCE_COPIES = 6  # of row.cov, at the peak of taking its roots
_MOST_NAMED = 5  # columns in one warning
_OBSERVED = "observed x"  # the keys of a block's values, which no parameter can have
_VARIANCE = {"x": "variance of x", "y": "variance of y"}


@dataclass(frozen=True)
class Measurement:
    """What a fitted model keeps of the stage."""

    population: Population | None  # None without `measured x`
    statistics: Values  # data.* of the observed rows, as far as the errors use them
    needs: list[str]  # the parameters that new rows must bring
    scatter: Scatter | None = None


@dataclass(frozen=True)
class Effort:
    """When the search for the population must end, and a like fit that it may start from."""

    deadline: float = np.inf
    like: Measurement | None = None


@dataclass(frozen=True)
class MeasurementStage:
    """The stage on some rows. A block keeps its readings among its values."""

    measurement: Measurement
    shared: Values  # the errors' variance, by subject, where all rows have the same
    count: float  # the rows' number, with repeats
    share: float  # of the rows, on which iterations run
    rows: int  # that have any weight
    whole_weights: bool

    def readings(self, block: Block) -> Readings:
        return Readings(block.values[_OBSERVED], self._variance("x", block))

    def covariances(self, block: Block) -> Array:
        """row.cov."""
        assert self.measurement.population
        return covariances(self.measurement.population, self.readings(block))

    def target_variances(self, block: Block) -> Array:
        return self._variance("y", block)[:, 0] + np.zeros(len(block))

    def known_variances(self, block: Block, w: Array) -> Array:
        """The variance that the errors give each row's residual."""
        found, population = self.target_variances(block), self.measurement.population
        if population is None:
            return found
        return found + population.score_variances(self.readings(block), w[None])[:, 0]

    def conditioned(self, block: Block) -> Block:
        assert self.measurement.population
        return replace(block, X=self.measurement.population.means(self.readings(block)))

    def _variance(self, subject: str, block: Block) -> Array:
        return block.values.get(_VARIANCE[subject], self.shared.get(subject, np.zeros((1, 1))))


def covariances(population: Population, readings: Readings) -> Array:
    """Each row's, if they fit in memory."""
    rows, width = readings.X.shape
    what = f"row.cov, a matrix of {width:,} × {width:,} for each of {rows:,} rows,"
    require_memory(_COVARIANCE_COPIES * 8 * rows * width**2, what, "hedge over the error bars instead")
    return population.covariances(readings)


def measure(
    model: Model, rows: Rows, given: Given, fitted: Measurement | None, effort: Effort
) -> tuple[Rows, MeasurementStage]:
    """The true rows. Their population is estimated from these rows, unless one was `fitted` before."""
    if "x" in model.measured:
        if rows.features > MOST_FEATURES:
            raise DataError(
                f"'measured x' takes {MOST_FEATURES:,} features at most, and X has {rows.features:,}; "
                "use fewer, or hedge over their errors with a discount"
            )
        rows = rows.changed(_with_observed)
    survey, statistics = (
        ColumnStatistics(rows, "x" in model.measured),
        dict(fitted.statistics if fitted else {}),
    )

    def statistic(name: str) -> Array:
        if name not in statistics:
            statistics[name] = survey.statistic(name)
        return statistics[name]

    variances = {
        subject: Variance.bind(
            model, subject, None if rows.distributed else rows.whole.X, given, statistic, rows.features
        )
        for subject in model.measured
    }
    shared = {}
    for subject, variance in variances.items():
        if variance.by_row:
            rows = rows.changed(partial(_with_variance, subject, variance))
        else:
            shared[subject] = variance.of(np.zeros((1, rows.features)), {}, np.zeros(1, dtype=int))
    needs = variances["x"].from_rows if "x" in variances else []
    like = replace(effort.like, needs=needs, statistics=statistics) if effort.like else None
    measured = MeasurementStage(
        fitted or like or Measurement(None, statistics, needs),
        shared,
        survey.count,
        survey.share,
        survey.weighted_rows,
        survey.has_whole_weights,
    )
    if "x" not in model.measured:
        return rows, measured
    with serial():
        if fitted is None:
            _mention_stray_bars(variances["x"], given.names)
            population = _population(rows, survey, measured, given.names, effort.deadline)
            measured = replace(measured, measurement=replace(measured.measurement, population=population))
        return rows.changed(measured.conditioned), measured


def _with_observed(block: Block) -> Block:
    X = filled(block.X, "leave out 'measured x', whose estimates are not sparse")
    return replace(block, X=X, values=block.values | {_OBSERVED: X})


def _with_variance(subject: str, variance: Variance, block: Block) -> Block:
    found = variance.of(block.X, block.values, block.index)
    bars = {s.name: block.values[s.name] for s in variance.by_chunk if s.name in block.values}
    checked = {name: np.nan_to_num(value, posinf=np.inf) for name, value in bars.items()}  # for any hedge
    return replace(block, values=block.values | checked | {_VARIANCE[subject]: found})


def _population(
    rows: Rows, survey: ColumnStatistics, measured: MeasurementStage, names: Any, deadline: float
) -> Population:
    for column in np.flatnonzero(survey.present == 0)[:1]:
        raise DataError(
            f"X is missing in every row of {column_name(names, column)}, so that column holds no "
            "information; leave it out"
        )
    sample = sampled(rows, measured.share)
    readings = measured.readings(sample)
    scales = Scales(*survey.centres_and_spreads).refined(readings, sample.weight)
    _mention_noise(scales.uninformative(readings, sample.weight, measured.share * measured.count), names)

    def over_all(moments: Callable[[Readings, Array], Any]) -> Any:
        return rows.total(lambda block: moments(measured.readings(block), block.weight))

    estimate = Iteration(scales, measured.count, deadline).estimate(
        readings, sample.weight, over_all if measured.share < 1 else None, measured.measurement.population
    )
    if estimate.unsettled:
        advice = (
            "raise max_time"
            if time.monotonic() >= deadline
            else "leave out columns that are nearly all noise or gaps"
        )
        warnings.warn(
            f"the true rows' covariance has not settled: a step still moves it by {estimate.unsettled:.1e}; "
            + advice,
            ConvergenceWarning,
            stacklevel=2,
        )
    return estimate.population


def _mention_noise(columns: Array, names: Any) -> None:
    if len(columns):
        named = ", ".join(column_name(names, column) for column in columns[:_MOST_NAMED])
        more = f" and {len(columns) - _MOST_NAMED} more" * (len(columns) > _MOST_NAMED)
        warnings.warn(
            f"the error bars of {named}{more} are as large as the column's whole spread, so it holds no "
            "information; its coefficient means little, and may distort the others. Check the bars' units, "
            "or leave the column out",
            CRCWarning,
            stacklevel=2,
        )


def _mention_stray_bars(variance: Variance, names: Any) -> None:
    for name, cells in [(name, cells) for name, cells in variance.stray if len(cells)][:1]:
        (row, column), more = cells[0], f", and in {len(cells) - 1:,} more cells" * (len(cells) > 1)
        warnings.warn(
            f"'{name}' has an error bar with no value in row {row}, {column_name(names, column)} "
            f"(counting from 0){more}; such a value counts as missing",
            CRCWarning,
            stacklevel=2,
        )

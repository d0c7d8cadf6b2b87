"""The reduction for `measured`: observed rows become the posterior means of the true rows."""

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
from crc_compiler.errors import CRCWarning, DataError, option
from crc_compiler.language.binding import DataFields, Values
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.measurement.column_statistics import ColumnStatistics, sampled
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.population import Iteration, Scales
from crc_compiler.training.measurement.posterior import MOST_FEATURES, Measurement, covariances
from crc_compiler.training.measurement.variances import Given, Variance
from crc_compiler.training.plan import Plan, Reduction

_MOST_NAMED = 5  # columns in one warning
_OBSERVED = "observed x"  # the keys of a block's values, which no parameter can have
_VARIANCE = {"x": "variance of x", "y": "variance of y"}


@dataclass(frozen=True)
class Conditioning(Reduction):
    """A block keeps its readings among its values."""

    measurement: Measurement
    shared: Values  # the errors' variance, by subject, where all rows have the same
    count: float  # the rows' number, with repeats
    share: float  # of the rows, on which iterations run
    rows: int  # that have any weight
    whole_weights: bool

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        return bool(plan.spec.measured)

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        """The population is estimated from these rows, unless the plan has a fixed one."""
        of_features = "x" in plan.spec.measured
        rows = _with_observed_rows(plan.rows) if of_features else plan.rows
        fixed, near = (model.measurement if model else None for model in (plan.fixed, plan.near))
        columns, statistics = ColumnStatistics(rows, of_features), dict(fixed.statistics if fixed else {})
        variances = _variances(
            plan, rows, DataFields(statistics, lambda name: {name: columns.statistic(name)})
        )
        shared = {}
        for subject, variance in variances.items():
            if variance.by_row:
                rows = rows.changed(partial(_with_variance, subject, variance))
            else:
                shared[subject] = variance.of(np.zeros((1, rows.features)), {}, np.zeros(1, dtype=int))
        needs = variances["x"].from_rows if of_features else []
        start = (
            replace(near, needs=needs, statistics=statistics)
            if near
            else Measurement(None, statistics, needs)
        )
        counts = columns.count, columns.share, columns.weighted_rows, columns.has_whole_weights
        stage = cls(fixed or start, shared, *counts)
        if not of_features:
            return plan.reduced(stage, rows=rows)
        with serial():
            if not fixed:
                names, halfway = plan.dataset.features.names, (time.monotonic() + plan.deadline) / 2
                _mention_stray_bars(variances["x"], names)
                population = _population(rows, columns, stage, names, halfway)
                stage = replace(stage, measurement=replace(start, population=population))
            rows = rows.changed(stage.conditioned)
        return plan.reduced(stage, rows=rows, row_fields={**plan.row_fields, "row.cov": stage.covariances})

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        """New rows will be conditioned on the same population. A regression has its scatter by now."""
        return model if model.measurement else replace(model, measurement=self.measurement)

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


def _variances(plan: Plan, rows: Rows, fields: DataFields) -> dict[str, Variance]:
    dataset, X = plan.dataset, None if rows.distributed else rows.whole.X
    given = Given(plan.given, frozenset(dataset.per_row), plan.in_chunks, dataset.features.names)
    return {
        subject: Variance.bind(plan.spec, subject, X, given, fields, rows.features)
        for subject in plan.spec.measured
    }


def _with_observed_rows(rows: Rows) -> Rows:
    if rows.features > MOST_FEATURES:
        raise DataError(
            f"'measured x' takes {MOST_FEATURES:,} features at most, and X has {rows.features:,}; "
            "use fewer, or cover their errors with a discount"
        )
    return rows.changed(_with_observed)


def _with_observed(block: Block) -> Block:
    X = filled(block.X, "leave out 'measured x', whose estimates are not sparse")
    return replace(block, X=X, values=block.values | {_OBSERVED: X})


def _with_variance(subject: str, variance: Variance, block: Block) -> Block:
    found = variance.of(block.X, block.values, block.index)
    bars = {s.name: block.values[s.name] for s in variance.by_chunk if s.name in block.values}
    checked = {name: np.nan_to_num(value, posinf=np.inf) for name, value in bars.items()}  # for any discount
    return replace(block, values=block.values | checked | {_VARIANCE[subject]: found})


def _population(
    rows: Rows, columns: ColumnStatistics, measured: Conditioning, names: Any, deadline: float
) -> Population:
    if not columns.present.all():
        column = int(np.flatnonzero(columns.present == 0)[0])
        raise DataError(
            f"X is missing in every row of {column_name(names, column)}, so that column holds no "
            "information; leave it out"
        )
    sample = sampled(rows, measured.share)
    readings = measured.readings(sample)
    scales = Scales(*columns.centres_and_spreads).refined(readings, sample.weight)
    _mention_noise(scales.uninformative(readings, sample.weight, measured.share * measured.count), names)

    def over_all(moments: Callable[[Readings, Array], Any]) -> Any:
        return rows.total(lambda block: moments(measured.readings(block), block.weight))

    estimate = Iteration(scales, measured.count, deadline).estimate(
        readings, sample.weight, over_all if measured.share < 1 else None, measured.measurement.population
    )
    if estimate.unsettled:
        advice = (
            f"raise {option('max_time')}"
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
        more = f" and {len(columns) - _MOST_NAMED} more" if len(columns) > _MOST_NAMED else ""
        warnings.warn(
            f"the error bars of {named}{more} are as large as the column's whole spread, so it holds no "
            "information; its coefficient means little, and may distort the others. Check the bars' units, "
            "or leave the column out",
            CRCWarning,
            stacklevel=2,
        )


def _mention_stray_bars(variance: Variance, names: Any) -> None:
    if stray := [(name, cells) for name, cells in variance.stray if len(cells)]:
        name, cells = stray[0]
        (row, column), more = cells[0], f", and in {len(cells) - 1:,} more cells" if len(cells) > 1 else ""
        warnings.warn(
            f"'{name}' has an error bar with no value in row {row}, {column_name(names, column)} "
            f"(counting from 0){more}; such a value counts as missing",
            CRCWarning,
            stacklevel=2,
        )

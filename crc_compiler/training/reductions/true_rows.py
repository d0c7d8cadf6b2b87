"""The first reduction for `measured`: observed rows become the posterior means of the true rows.

The population is estimated jointly with the outcome, so gaps and limits may depend on that. Rows are then
conditioned on their features alone, as new rows will be.
"""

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
from crc_compiler.data.dataset import LIMITS, POOLED_VARIANCE
from crc_compiler.data.inputs import column_name
from crc_compiler.data.rows import Block, Rows
from crc_compiler.errors import BadValue, Cell, CRCWarning, DataError, option
from crc_compiler.language.binding import DataFields, Values
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.measurement.column_statistics import ColumnStatistics, sampled
from crc_compiler.training.measurement.components import as_mixture
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.errors_of_rows import (
    Pooling,
    StatedErrors,
    as_estimated,
    following_columns,
    joined,
)
from crc_compiler.training.measurement.mixture import Mixture
from crc_compiler.training.measurement.population import Scales
from crc_compiler.training.measurement.posterior import MOST_FEATURES, Measurement, covariances
from crc_compiler.training.measurement.selection import JointSample, predicts_clearly_better, shrinkage_of
from crc_compiler.training.measurement.significance import exceeds_chance
from crc_compiler.training.measurement.variances import Given, RowTerm
from crc_compiler.training.plan import Plan, Reduction

_MOST_NAMED = 5  # columns in one warning
_OBSERVED, _CORRELATIONS = "observed x", "correlations with y"  # keys of a block's values; no parameter's
_VARIANCE = {"x": "variance of x", "y": "variance of y"}
_SEMIDEFINITE = 1 + 1e-6  # the most that squared correlations may add up to
# The rows for each column, below which shrinkage is tried. A model with no penalty asks for unbiased slopes.
_WIDE, _WIDE_WITHOUT_PENALTY = 20, 2


@dataclass(frozen=True)
class Conditioning(Reduction):
    """A block keeps its readings among its values."""

    measurement: Measurement
    shared: Values  # those of the errors' values that all rows have alike
    count: float  # the rows' number, with repeats
    share: float  # of the rows, on which iterations run
    rows: int  # that have any weight
    whole_weights: bool
    has_gaps: bool

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        return bool(plan.spec.measured)

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        """The population is estimated from these rows, unless the plan has a fixed one."""
        spec, dataset, of_features = plan.spec, plan.dataset, "x" in plan.spec.measured
        rows = _with_observed_rows(plan.rows) if of_features else plan.rows
        fixed = plan.fixed and plan.fixed.measurement
        columns, statistics = ColumnStatistics(rows, of_features), dict(fixed.statistics if fixed else {})
        fields = DataFields(statistics, lambda name: {name: columns.statistic(name)})
        given = Given(plan.given, frozenset(dataset.per_row), plan.in_chunks, dataset.features, fields)
        X = None if rows.distributed else rows.whole.X
        stated = {s: StatedErrors.bind(spec, s, X, given, dataset) for s in spec.measured}
        shared = {}
        for subject, errors in stated.items():
            rows = rows.changed(partial(_with_errors, subject, errors))
            if not errors.variance.by_row:
                one_row = np.zeros((1, rows.features))
                shared[_VARIANCE[subject]] = errors.variance.variances(one_row, {}, np.zeros(1, dtype=int))
        measurement = fixed or Measurement(
            None, statistics, stated["x"].from_rows if of_features else [],
            correlations=_correlations(plan), standardised=spec.standardises_penalty,
        )  # fmt: skip
        if dataset.replicates and measurement.correlations is not None and spec.measured.get("y", 0) == 0:
            rows = rows.changed(_with_pooled_variance)  # without it, the errors could have no covariance
        has_gaps = of_features and bool(columns.present.min() < columns.weighted_rows)
        counts = columns.count, columns.share, columns.weighted_rows, columns.has_whole_weights
        stage = cls(measurement, shared, *counts, has_gaps)
        if (covariance := spec.clauses.get("y", {}).get("covariance")) is not None:
            rows = rows.changed(
                partial(stage._with_correlations, RowTerm.bind(spec, covariance, "x", X, given))
            )
        with serial():
            if not fixed:
                stage = stage._estimated(plan, rows, columns, stated)
            if not of_features:
                return plan.reduced(stage, rows=rows)
            rows = rows.changed(stage.conditioned)
        return plan.reduced(stage, rows=rows, row_fields={**plan.row_fields, "row.cov": stage.covariances})

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        """New rows will be conditioned on the same population. A likelihood has added to it by now."""
        return model if model.measurement else replace(model, measurement=self.measurement)

    # A block's readings

    def readings(self, block: Block) -> Readings:
        """Of the features."""
        limits = block.values.get(LIMITS["x"])
        return self.measurement.readings(block.values[_OBSERVED], self._variance("x", block), limits)

    def targets(self, block: Block) -> Readings:
        found = Readings(block.offset[:, None], self._variance("y", block), block.values.get(LIMITS["y"]))
        return as_estimated(found, self.measurement.pooling.get("y"), None)

    def correlations(self, block: Block) -> Array | None:
        """Of each feature's error with the target's, for each row."""
        if _CORRELATIONS in block.values:
            return block.values[_CORRELATIONS]
        shown = self.measurement.correlations
        if shown is None or not shown[-1, :-1].any():
            return None
        return np.broadcast_to(shown[-1, :-1], block.X.shape)

    def gaps(self, block: Block) -> Array:
        return np.isnan(block.values[_OBSERVED])

    def covariances(self, block: Block) -> Array:
        """row.cov."""
        assert self.measurement.population
        return covariances(self.measurement.population, self.readings(block))

    def conditioned(self, block: Block) -> Block:
        assert self.measurement.population
        return replace(block, X=self.measurement.population.means(self.readings(block)))

    def _variance(self, subject: str, block: Block) -> Array:
        return block.values.get(_VARIANCE[subject], self.shared.get(_VARIANCE[subject], np.zeros((1, 1))))

    def _with_correlations(self, covariance: RowTerm, block: Block) -> Block:
        features = Readings(block.X, self._variance("x", block))
        found = covariance.entries(block.X, block.values, block.index, block.values.get(LIMITS["x"]))
        sizes = np.sqrt(features.variances * self._variance("y", block))
        with np.errstate(divide="ignore", invalid="ignore"):
            found = np.where(found == 0, 0.0, found / sizes)
        explained = (found**2).sum(axis=1) if features.V.ndim == 2 else (found**2).max(axis=1)
        if not (explained <= _SEMIDEFINITE).all():
            cell = Cell(
                (" in row ", " (counting from 0)"), int(block.index[np.argmin(explained <= _SEMIDEFINITE)])
            )
            advice = (
                "; the squares of the correlations must add up to 1 at most, so write it as rho * sd * sy"
            )
            raise BadValue("the 'covariance' is larger than the error bars allow", advice, cell)
        return replace(block, values=block.values | {_CORRELATIONS: found})

    def _joint(self, classes: Array | None, block: Block) -> Readings:
        """The features beside the target, or beside the indicators of these classes."""
        if classes is None:
            return joined(self.readings(block), self.targets(block), self.correlations(block))
        indicators = (block.label[:, None] == classes).astype(float)
        return joined(self.readings(block), Readings(indicators, np.zeros((1, len(classes)))), None)

    # The estimate

    def _estimated(
        self, plan: Plan, rows: Rows, columns: ColumnStatistics, stated: dict[str, StatedErrors]
    ) -> Conditioning:
        stage, block, names = self, sampled(rows, self.share), plan.dataset.features.names
        near = plan.near.measurement if plan.near else None
        _require_measured_targets(self.targets(block), block.weight)
        if "y" in stated:
            stage = stage._pooled("y", Conditioning.targets, rows, block, near)
        if "x" not in stated:
            return stage
        _mention_stray_bars(stated["x"].variance, names)
        _require_values(columns, self.readings(block), names)
        classes = None if plan.classes is None else plan.counted[1:]
        sample, deadline = stage._sample(classes, block, columns), (time.monotonic() + plan.deadline) / 2
        wide = _WIDE_WITHOUT_PENALTY if plan.spec.penalty.term == 0 else _WIDE
        iteration, start = sample.iteration(self.count, 0.0, deadline), None
        if self.count < wide * rows.features:
            shrinkage, start = shrinkage_of(sample, iteration)
            iteration = replace(iteration, shrinkage=shrinkage)
        if (pooled := stage._pooled("x", Conditioning.readings, rows, block, near)) is not stage:
            other = replace(sample, readings=pooled._joint(classes, block))
            if near or not predicts_clearly_better(sample, other, iteration):
                stage, sample = pooled, pooled._sample(classes, block, columns)
                iteration = sample.iteration(self.count, iteration.shrinkage, deadline)
        noise = sample.scales.uninformative(sample.readings, block.weight, self.share * self.count)
        _mention_noise(noise[noise < rows.features], names)

        def over_all(moments: Callable[[Readings, Array], Any]) -> Any:
            return rows.total(lambda block: moments(stage._joint(classes, block), block.weight))

        estimate = iteration.estimate(
            sample.readings, block.weight, over_all if self.share < 1 else None, start
        )
        _mention_unsettled(estimate.unsettled, deadline)
        single = estimate.population.first(rows.features)
        population: Population | Mixture = single
        # Only the logistic likelihood rests on the law's shape. A mixture is biased by gaps that tell.
        if plan.spec.link == "logit" and plan.spec.is_linear and not _gaps_tell(sample):
            count = min(self.count, self.rows) * self.share
            population = as_mixture(single, stage.readings(block), block, count, self.share < 1, deadline)
        return replace(stage, measurement=replace(stage.measurement, population=population))

    def _sample(self, classes: Array | None, block: Block, columns: ColumnStatistics) -> JointSample:
        readings, (centre, spread) = self._joint(classes, block), columns.centres_and_spreads
        outcome = ColumnStatistics(Rows(replace(block, X=readings.X[:, len(centre) :])), True)
        scales = Scales(*map(np.append, (centre, spread), outcome.centres_and_spreads))
        return JointSample(
            readings, block.weight, block.index, len(centre), scales.refined(readings, block.weight)
        )

    def _pooled(
        self, subject: str, read: Callable[[Conditioning, Block], Readings], rows: Rows, sample: Block,
        near: Measurement | None,
    ) -> Conditioning:  # fmt: skip
        """With the columns pooled whose bars follow their values; a fit on like rows says which those are."""
        if near:
            columns = (
                near.pooling[subject].variances > 0 if subject in near.pooling else np.zeros(1, dtype=bool)
            )
        else:
            columns = following_columns(read(self, sample), sample.weight)
        if not columns.any():
            return self
        pooling = Pooling.of(
            columns, *rows.total(lambda block: Pooling.sums(read(self, block), block.weight))
        )
        poolings = self.measurement.pooling | {subject: pooling}
        return replace(self, measurement=replace(self.measurement, pooling=poolings))


def _gaps_tell(sample: JointSample) -> bool:
    """Whether the gaps of any feature go with any label."""
    weights, (gaps, labels) = sample.weights, np.split(sample.readings.X, [sample.width], axis=1)
    gaps, labels = (part - np.average(part, axis=0, weights=weights) for part in (np.isnan(gaps), labels))
    return bool(exceeds_chance((gaps.T * weights) @ labels, (gaps.T * weights) ** 2 @ labels**2).any())


def _correlations(plan: Plan) -> Array | None:
    """Those that replicates show, if the features have errors."""
    replicates = plan.dataset.replicates
    if replicates is None or plan.spec.measured.get("x", 0) == 0:
        return None
    return replicates.correlations if np.triu(replicates.correlations, 1).any() else None


def _with_pooled_variance(block: Block) -> Block:
    return replace(block, values=block.values | {_VARIANCE["y"]: block.values[POOLED_VARIANCE]})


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


def _with_errors(subject: str, errors: StatedErrors, block: Block) -> Block:
    V, limits = errors.of(block.X, block.values, block.index)
    bars = {s.name: block.values[s.name] for s in errors.variance.by_chunk if s.name in block.values}
    found = {name: np.nan_to_num(value, posinf=np.inf) for name, value in bars.items()}  # for any discount
    if errors.variance.by_row:
        found[_VARIANCE[subject]] = V
    if limits is not None:
        found[LIMITS[subject]] = limits
    return replace(block, values=block.values | found)


def _require_values(columns: ColumnStatistics, sample: Readings, names: Any) -> None:
    if not columns.present.all():
        column = int(np.flatnonzero(columns.present == 0)[0])
        raise DataError(
            f"X is missing in every row of {column_name(names, column)}, so that column holds no "
            "information; leave it out"
        )
    if sample.limits is not None and len(only := np.flatnonzero(sample.measured.missing.all(axis=0))):
        raise DataError(
            f"every value of {column_name(names, only[0])} is a limit, so nothing shows how that column "
            "varies; it needs some measured values"
        )


def _require_measured_targets(targets: Readings, weights: Array) -> None:
    if targets.limits is not None and targets.limits[weights > 0].all():
        raise DataError(
            "every target is a limit, so nothing shows where the line lies; it needs some measured ones"
        )


def _mention_unsettled(step: float, deadline: float) -> None:
    if step:
        advice = "leave out columns that are nearly all noise or gaps"
        if time.monotonic() >= deadline:
            advice = f"raise {option('max_time')}"
        message = f"the true rows' covariance has not settled: a step still moves it by {step:.1e}; {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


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


def _mention_stray_bars(variance: RowTerm, names: Any) -> None:
    if stray := [(name, cells) for name, cells in variance.stray if len(cells)]:
        name, cells = stray[0]
        (row, column), more = cells[0], f", and in {len(cells) - 1:,} more cells" if len(cells) > 1 else ""
        warnings.warn(
            f"'{name}' has an error bar with no value in row {row}, {column_name(names, column)} "
            f"(counting from 0){more}; such a value counts as missing",
            CRCWarning,
            stacklevel=2,
        )

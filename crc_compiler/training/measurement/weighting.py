"""A measured regression alternates its convex fit with the scatter, and scales each residual by its size."""

from __future__ import annotations

import time
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows, moments
from crc_compiler.derivation.derivations import SCALE
from crc_compiler.errors import CRCWarning
from crc_compiler.solvers.choice import Options
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.measurement.column_statistics import sampled
from crc_compiler.training.measurement.measuring import MOST_FEATURES, MeasurementStage
from crc_compiler.training.measurement.scatter import (
    Forecast,
    Scatter,
    Weighting,
    inverse_root,
    scatter_variance,
)
from crc_compiler.training.plan import Plan
from crc_compiler.training.subproblem import Fit, train

_KNOWN = "known variance"  # the key of a block's values, which no parameter can have
_MOST_ROUNDS = 10
_SETTLED = 1e-3  # the relative change in any row's scale at which the rounds end
_SETTLED_ON_A_SAMPLE = 2e-2  # which is about the sample's own error
_MOST_OVERSTATED = 0.7  # the χ² for each degree of freedom below which the bars are doubted
_CHANCE = 1e-3  # of such a χ² from true bars


def weighted(plan: Plan, options: Options) -> Plan:
    """The plan with its residuals scaled: as in an earlier fit, or as the rounds on its rows settle."""
    measured = plan.prepared.measured
    assert measured
    task = plan.task
    task = replace(
        task, values=task.values | {SCALE.name: np.ones((1, 1))}, per=task.per | {SCALE.name: "row"}
    )
    earlier = measured.measurement.scatter
    weighting = earlier.weighting if earlier else _settled(task, _sample(plan), measured, options)
    with serial():
        rows = plan.rows.changed(partial(_reweighted, measured, weighting))
    return replace(plan, task=task, rows=rows, weighting=weighting)


def _sample(plan: Plan) -> Block:
    """Its weights add up to about those of all rows, so that the penalty counts the same."""
    assert plan.prepared.measured
    share = plan.prepared.measured.share
    block = sampled(plan.prepared.rows, share)
    return replace(block, weight=block.weight / share)


def _scaled(block: Block, scales: Array) -> Block:
    return replace(block, values=block.values | {SCALE.name: scales[:, None]})


def _reweighted(measured: MeasurementStage, weighting: Weighting, block: Block) -> Block:
    known = measured.known_variances(block, weighting.w)
    return _scaled(replace(block, values=block.values | {_KNOWN: known}), weighting.scales(known))


def _residuals(block: Block, fit: Fit) -> Array:
    return block.offset - block.scores(np.append(fit.w, fit.b))


def _settled(task: Task, block: Block, measured: MeasurementStage, options: Options) -> Weighting:
    """Any weighting gives a valid fit, and a settled one the most precise; so the rounds may end early."""
    scales, start = np.ones(len(block)), None
    tolerance = _SETTLED if measured.share == 1 else _SETTLED_ON_A_SAMPLE
    for _ in range(_MOST_ROUNDS):
        fit = train(task, Rows(_scaled(block, scales)), options, start)
        with serial():
            known = measured.known_variances(block, fit.w)
        weighting = Weighting.of(fit.w, fit.b, _residuals(block, fit), known, block.weight)
        before, scales, start = scales, weighting.scales(known), (fit.w, fit.b)
        if np.abs(scales / before - 1).max() <= tolerance or time.monotonic() > options.deadline:
            break
    return weighting


def scatter_of(plan: Plan, fit: Fit) -> Scatter:
    """The scatter about the fitted model."""
    measured, block = plan.prepared.measured, _sample(plan)
    assert measured and plan.weighting
    with serial():
        residuals, known = _residuals(block, fit), measured.known_variances(block, fit.w)
        final = Weighting.of(fit.w, fit.b, residuals, known, block.weight)
        count = _effective_rows(plan, block)
        if not final.variance:
            _mention_overstated_bars(residuals, known, block.weight, count * measured.share, plan)
        variance = _scored(plan, fit, final, block, known) if measured.share < 1 else final.variance

        def forecast_for(observations: float) -> Forecast | None:
            found = _forecast(plan, block, residuals, known, final, observations)
            return found and replace(found, variance=max(found.variance + variance - final.variance, 0.0))

        forecast, by_counts = forecast_for(count), None
        if measured.whole_weights:
            by_counts = forecast if measured.count == count else forecast_for(measured.count)
    return Scatter(variance, plan.weighting, forecast, by_counts)


def _effective_rows(plan: Plan, sample: Block) -> float:
    """Kish's effective sample size, (Σw)²/Σw²: so many rows of equal weight give a mean as precise."""
    assert plan.prepared.measured
    weights = sample.weight / sample.weight.max()
    return float(plan.prepared.measured.rows * (weights.mean() ** 2 / np.mean(weights**2)))


def _mention_overstated_bars(
    residuals: Array, known: Array, weights: Array, count: float, plan: Plan
) -> None:
    """By a χ² test. Bars on the features that are too large make the slopes too steep."""
    used = known > 0
    count *= weights[used].sum() / weights.sum()
    if (freedom := count - plan.rows.features - 1) < 1:
        return
    ratio = np.average(residuals[used] ** 2 / known[used], weights=weights[used]) * count / freedom
    if ratio < _MOST_OVERSTATED and special.chdtr(freedom, ratio * freedom) < _CHANCE:
        warnings.warn(
            f"the residuals are only {np.sqrt(ratio):.2g} times as large as the error bars imply, so the "
            "bars are overstated, or the errors of x and y are correlated; the slopes and intervals may be "
            "far off. Check that each bar is one standard deviation",
            CRCWarning,
            stacklevel=2,
        )


def _scored(plan: Plan, fit: Fit, final: Weighting, sample: Block, known: Array) -> float:
    """τ² by one step of Fisher's scoring on all rows, from the sample's.

    The rows hold their known variances at the weighting's w, and the sample shows what the last w changed.
    """
    assert plan.prepared.measured and plan.weighting

    def sums(block: Block) -> tuple[float, float]:
        weights = block.weight * final.scales(block.values[_KNOWN]) ** 4
        return weights @ (_residuals(block, fit) ** 2 - block.values[_KNOWN]), weights.sum()

    excess, total = plan.rows.total(sums)
    before = plan.prepared.measured.known_variances(sample, plan.weighting.w)
    change = np.average(known - before, weights=sample.weight * final.scales(before) ** 4)
    return float(max(excess / total - change, 0.0))


def _forecast(
    plan: Plan, block: Block, residuals: Array, known: Array, final: Weighting, count: float
) -> Forecast | None:
    """None if the rows are too few to leave any residuals, or the features too many."""
    intercept = plan.task.model.intercept
    if plan.rows.features > MOST_FEATURES:
        return None
    weights = block.weight * count / block.weight.sum() * final.scales(known) ** 2
    total, centre, products = moments(Rows(replace(block, weight=weights)), full=True)
    root = inverse_root(products if intercept else products + np.outer(centre, centre))
    if (freedom := count - root.shape[1] - intercept) < 1:
        return None
    variance = scatter_variance(residuals**2 * count / freedom, known, block.weight)
    of_mean = (final.typical + variance - final.variance) / total
    return Forecast(variance, freedom, centre * intercept, root * np.sqrt(of_mean), of_mean * intercept)

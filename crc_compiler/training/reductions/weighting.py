"""A measured regression alternates its convex fit with the scatter, and scales each residual by its size."""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows, moments
from crc_compiler.derivation.derivations import SCALE
from crc_compiler.errors import CRCWarning
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.solvers.choice import Options
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.measurement.column_statistics import sampled
from crc_compiler.training.measurement.posterior import MOST_FEATURES
from crc_compiler.training.measurement.scatter import (
    Forecast,
    Scatter,
    Weighting,
    inverse_root,
    scatter_variance,
)
from crc_compiler.training.plan import Plan, Reduction
from crc_compiler.training.reductions.true_rows import Conditioning
from crc_compiler.training.subproblem import Fit, train

_KNOWN = "known variance"  # the key of a block's values, which no parameter can have
_MOST_ROUNDS = 10
_SHARES_OF_TIME = 8  # as one of so many subproblems, the rounds may take half the time
_SETTLED = 1e-3  # the relative change in any row's scale at which the rounds end
_SETTLED_ON_A_SAMPLE = 2e-2  # which is about the sample's own error
_MOST_OVERSTATED = 0.7  # the χ² for each degree of freedom below which the bars are doubted
_CHANCE = 1e-3  # of such a χ² from true bars


@dataclass(frozen=True)
class ResidualWeighting(Reduction):
    """The weighting of an earlier fit, or the one at which the rounds on these rows settle."""

    weighting: Weighting
    measured: Conditioning
    sample: Block  # its weights add up to about those of all rows, so that the penalty counts the same

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        return bool(plan.spec.measured) and plan.spec.regression and plan.spec.is_linear

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        measured, task = plan.find(Conditioning), plan.task
        assert measured
        task = replace(
            task, values=task.values | {SCALE.name: np.ones((1, 1))}, per=task.per | {SCALE.name: "row"}
        )
        sample = sampled(plan.rows, measured.share)
        sample = replace(sample, weight=sample.weight / measured.share)
        if earlier := measured.measurement.scatter:
            weighting = earlier.weighting
        else:
            with blaming_values():
                weighting = _settled(task, sample, measured, plan.solver_options(_SHARES_OF_TIME))
        with serial():
            rows = plan.rows.changed(partial(_reweighted, measured, weighting))
        starts = [(weighting.w, weighting.b)]
        return plan.reduced(cls(weighting, measured, sample), task=task, rows=rows, starts=starts)

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        """The model gains the scatter about it."""
        measured, block, fit = self.measured, self.sample, model.fits[0]
        with serial():
            residuals, known = _residuals(block, fit), measured.known_variances(block, fit.w)
            final = Weighting.of(fit.w, fit.b, residuals, known, block.weight)
            count, variance = _effective_rows(measured.rows, block), final.variance
            if not final.variance:
                _mention_overstated_bars(residuals, known, block.weight, count * measured.share, plan)
            if measured.share < 1:
                variance = self._by_scoring(plan.rows, fit, final, known)

            def forecast_for(observations: float) -> Forecast | None:
                found = _forecast(plan, block, residuals, known, final, observations)
                return found and replace(found, variance=max(found.variance + variance - final.variance, 0.0))

            forecast, by_counts = forecast_for(count), None
            if measured.whole_weights:
                by_counts = forecast if measured.count == count else forecast_for(measured.count)
        scatter = Scatter(variance, self.weighting, forecast, by_counts)
        return replace(model, measurement=replace(measured.measurement, scatter=scatter))

    def _by_scoring(self, rows: Rows, fit: Fit, final: Weighting, known: Array) -> float:
        """τ² by one step of Fisher's scoring on all rows, from the sample's.

        The rows hold their known variances at the weighting's w, and the sample shows the change since.
        """

        def sums(block: Block) -> tuple[float, float]:
            weights = block.weight * final.scales(block.values[_KNOWN]) ** 4
            return weights @ (_residuals(block, fit) ** 2 - block.values[_KNOWN]), weights.sum()

        excess, total = rows.total(sums)
        before = self.measured.known_variances(self.sample, self.weighting.w)
        change = np.average(known - before, weights=self.sample.weight * final.scales(before) ** 4)
        return float(max(excess / total - change, 0.0))


def _scaled(block: Block, scales: Array) -> Block:
    return replace(block, values=block.values | {SCALE.name: scales[:, None]})


def _reweighted(measured: Conditioning, weighting: Weighting, block: Block) -> Block:
    known = measured.known_variances(block, weighting.w)
    return _scaled(replace(block, values=block.values | {_KNOWN: known}), weighting.scales(known))


def _residuals(block: Block, fit: Fit) -> Array:
    return block.offset - (block.X @ fit.w + fit.b)


def _settled(task: Task, block: Block, measured: Conditioning, options: Options) -> Weighting:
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


def _effective_rows(rows: int, sample: Block) -> float:
    """Kish's effective sample size, (Σw)²/Σw²: so many rows of equal weight give a mean as precise."""
    weights = sample.weight / sample.weight.max()
    return float(rows * (weights.mean() ** 2 / np.mean(weights**2)))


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


def _forecast(
    plan: Plan, block: Block, residuals: Array, known: Array, final: Weighting, count: float
) -> Forecast | None:
    """None if the rows are too few to leave any residuals, or the features too many."""
    intercept = plan.spec.intercept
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

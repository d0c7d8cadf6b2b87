"""The second reduction for `measured`: the outcome's likelihood, as a sequence of convex fits.

Each round expands the likelihood about the last model (see `expansions`), and fits the spec's own loss,
penalty and discount to the rows that this gives. The rounds run on a sample first. The certificate is that of
the last convex fit.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows, moments
from crc_compiler.derivation.derivations import SCALE
from crc_compiler.errors import CRCWarning, SolveError, option
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.solvers.choice import Options
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, joined, scores_of
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.measurement.column_statistics import sampled
from crc_compiler.training.measurement.fixed_point import Anderson, Metric
from crc_compiler.training.measurement.gaps import gap_offsets
from crc_compiler.training.measurement.posterior import MOST_FEATURES
from crc_compiler.training.measurement.scatter import Forecast, Residuals, Scatter, Weighting, inverse_root
from crc_compiler.training.plan import Plan, Reduction, signed
from crc_compiler.training.reductions import expansions
from crc_compiler.training.reductions.true_rows import Conditioning
from crc_compiler.training.subproblem import train

_MOST_ROUNDS = 60
_MOST_REWEIGHTINGS = 10  # where any weighting gives a consistent fit
_SHARES_OF_TIME = 8  # as one of so many subproblems, the rounds may take half the time
_SETTLED = 3e-4  # the change in the scores at which the rounds end, relative to the outcome's noise
_SETTLED_ON_A_SAMPLE = 1e-2  # or on a resample, whose own error is larger
_ROUGH = 1e-2  # a change that is still far below the standard errors of a small table
_LEAST_NOISE = 1e-4  # of the scores' spread
_MOST_OVERSTATED = 0.7  # the χ² for each degree of freedom below which the bars are doubted
_CHANCE = 1e-3  # of such a χ² from true bars


@dataclass(frozen=True)
class _InScores(Metric):
    """A change of (w, b) by what it does to the scores of some rows."""

    block: Block
    unit: float

    def scaled(self, change: Array) -> Array:
        return (
            scores_of(self.block, change)[:, 0]
            * np.sqrt(self.block.weight / self.block.weight.sum())
            / self.unit
        )

    def size(self, change: Array) -> float:
        return float(np.linalg.norm(self.scaled(change)))


def _sample(plan: Plan, measured: Conditioning) -> Block:
    """Its weights add up to about those of all rows, so that the penalty counts the same."""
    sample = sampled(plan.rows, measured.share)
    return replace(sample, weight=sample.weight / measured.share)


def _scaled(task: Task) -> Task:
    return replace(
        task, values=task.values | {SCALE.name: np.ones((1, 1))}, per=task.per | {SCALE.name: "row"}
    )


def _fitted(task: Task, rows: Rows, options: Options, start: Array | None = None) -> Array:
    if options.method == "auto" and start is not None and not rows.distributed:
        options = replace(options, method="newton")  # which gains most from a start
    with blaming_values():
        fit = train(task, rows, options, None if start is None else (start[WEIGHTS], float(start[INTERCEPT])))
    return joined(fit.w, fit.b)


def _near(plan: Plan, place: int) -> Array | None:
    if plan.near is None or plan.near.coef is None:
        return None
    return joined(plan.near.coef[place], plan.near.intercept[place])


def _mention_unsettled(change: float, options: Options, advice: str) -> None:
    if change > _ROUGH:
        advice = f"raise {option('max_time')}" if time.monotonic() > options.deadline else advice
        message = f"the likelihood's maximum was not reached: a round still moves the scores by {change:.1e}"
        warnings.warn(f"{message}; {advice}", ConvergenceWarning, stacklevel=2)


@dataclass(frozen=True)
class LogisticLikelihood(Reduction):
    """A Gauss–Newton round converges so fast that one on all rows is enough, after those on the sample."""

    measured: Conditioning
    points: Array  # (w, b) for each subproblem

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        spec, fixed = plan.spec, plan.fixed and plan.fixed.measurement
        if fixed:  # a model of file format 2 was fitted to the rows' means alone
            return fixed.expanded_at is not None
        return "x" in spec.measured and spec.is_linear and spec.link == "logit"

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        measured, task = plan.find(Conditioning), _scaled(plan.task)
        assert measured
        if (points := measured.measurement.expanded_at) is not None:
            points = points[plan.places]
        else:
            sample, options = _sample(plan, measured), plan.solver_options(_SHARES_OF_TIME)
            pairs = zip(plan.positives, plan.places, strict=True)
            points = np.array([
                _logistic_maximum(task, signed(positive, sample), measured, options, _near(plan, place))
                for positive, place in pairs
            ])  # fmt: skip
        changes = {
            k: partial(expansions.of_logistic, measured, at)
            for k, at in zip(plan.positives, points, strict=True)
        }
        starts = [(point[WEIGHTS], float(point[INTERCEPT])) for point in points]
        return plan.reduced(cls(measured, points), task=task, expansions=changes, starts=starts)

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        """The model gains the offsets of gaps that tell."""
        measured, offsets = self.measured, []
        for positive, fit in zip(plan.positives, model.fits, strict=True):
            if measured.has_gaps:
                rows = plan.rows.changed(partial(signed, positive))
                rows = rows.changed(partial(expansions.with_score_variances, measured, fit.w))
                scoring = partial(expansions.logistic_scoring, joined(fit.w, fit.b))
                offsets.append(gap_offsets(rows, measured.gaps, scoring, with_constant=True))
        found = replace(
            measured.measurement,
            expanded_at=plan.by_output(self.points),
            gap_offsets=plan.by_output(offsets) if np.any(offsets) else None,
        )
        return replace(model, measurement=found)


def _logistic_maximum(
    task: Task, sample: Block, measured: Conditioning, options: Options, start: Array | None
) -> Array:
    def step(point: Array) -> Array:
        expanded = expansions.of_logistic(measured, point, sample)
        return _fitted(task, Rows(expanded), options, point if point.any() else None)

    def metric_at(point: Array) -> Metric:
        return _InScores(sample, max(_InScores(sample, 1.0).size(point), 1.0))

    tolerance = _SETTLED if measured.share == 1 and start is None else _SETTLED_ON_A_SAMPLE
    start = step(np.zeros(sample.X.shape[1] + 1)) if start is None else start
    point, change = Anderson(metric_at, tolerance, _MOST_ROUNDS, options.deadline).solve(step, start)
    if change > _ROUGH and task.spec.penalty.term == 0 and time.monotonic() < options.deadline:
        raise SolveError(
            "the likelihood has no maximum: the errors explain all of the classes' overlap, so it rises as w "
            "grows; check that each bar is one standard deviation, or remove the line 'penalty r(w) = 0'"
        )
    _mention_unsettled(change, options, "lower C")
    return point


@dataclass(frozen=True)
class GaussianLikelihood(Reduction):
    """That of a regression's residuals, which gives their weights and the scatter."""

    measured: Conditioning
    weighting: Weighting
    sample: Block

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        return plan.spec.has_scatter

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        measured, task = plan.find(Conditioning), _scaled(plan.task)
        assert measured
        sample = _sample(plan, measured)
        if earlier := measured.measurement.scatter:
            weighting = earlier.weighting
            rows = plan.rows.changed(partial(expansions.with_variances, measured, weighting.w))
        else:
            weighting, rows = _gaussian_maximum(plan, task, sample, measured)
        changes: dict[int | None, Callable[[Block], Block]] = {
            None: partial(expansions.of_gaussian, weighting)
        }
        stage, starts = cls(measured, weighting, sample), [(weighting.w, weighting.b)]
        return plan.reduced(stage, task=task, rows=rows, expansions=changes, starts=starts)

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        """The model gains the scatter about it, and the offsets of gaps that tell."""
        measured, fit = self.measured, model.fits[0]
        block = expansions.with_variances(measured, fit.w, self.sample)
        residuals = expansions.residuals(block, fit.w, fit.b)
        final = Weighting.of(fit.w, fit.b, residuals)
        count, variance = _effective_rows(measured.rows, block), final.variance
        if not final.variance and not residuals.limits.any():
            _mention_overstated_bars(self._with_own_bars(fit.w, fit.b), count * measured.share, plan)
        if measured.share < 1:
            variance = self._by_scoring(plan.rows, final, residuals.known)

        def forecast_for(observations: float) -> Forecast | None:
            found = _forecast(plan, block, residuals, final, observations)
            return found and replace(found, variance=max(found.variance + variance - final.variance, 0.0))

        forecast, by_counts = forecast_for(count), None
        if measured.whole_weights:
            by_counts = forecast if measured.count == count else forecast_for(measured.count)
        found = replace(measured.measurement, scatter=Scatter(variance, self.weighting, forecast, by_counts))
        if measured.has_gaps and final.typical:
            mean = np.average(
                residuals.moments(final.variance)[0],
                weights=block.weight * final.scales(residuals.known) ** 2,
            )
            scoring = partial(expansions.gaussian_scoring, replace(final, b=final.b + mean))
            offsets = gap_offsets(plan.rows, measured.gaps, scoring, with_constant=False)
            found = replace(found, gap_offsets=offsets[None] if offsets.any() else None)
        return replace(model, measurement=found)

    def _with_own_bars(self, w: Array, b: float) -> Residuals:
        """The sample's residuals, with nothing pooled."""
        own = replace(self.measured, measurement=replace(self.measured.measurement, pooling={}))
        block = own.conditioned(self.sample) if own.measurement.population else self.sample
        return expansions.residuals(expansions.with_variances(own, w, block), w, b)

    def _by_scoring(self, rows: Rows, final: Weighting, known: Array) -> float:
        """τ² by one step of Fisher's scoring on all rows, from the sample's.

        The rows hold their known variances at the weighting's w, and the sample shows the change since.
        """

        def sums(block: Block) -> tuple[float, float]:
            own = expansions.residuals(block, final.w, final.b)
            weights = block.weight * final.scales(own.known) ** 4
            return weights @ (own.moments(final.variance)[1] - own.known), weights.sum()

        excess, total = rows.total(sums)
        before = expansions.with_variances(self.measured, self.weighting.w, self.sample)
        before_known = expansions.residuals(before, final.w, final.b).known
        weights = self.sample.weight * final.scales(before_known) ** 4
        return float(max(excess / total - np.average(known - before_known, weights=weights), 0.0))


def _gaussian_maximum(
    plan: Plan, task: Task, sample: Block, measured: Conditioning
) -> tuple[Weighting, Rows]:
    """The weighting at which the rounds settle, and all rows with their variances under it."""
    options = plan.solver_options(_SHARES_OF_TIME)

    def expanded(rows: Rows, point: Array) -> tuple[Weighting, Rows]:
        w, b = point[WEIGHTS], float(point[INTERCEPT])
        few = expansions.with_variances(measured, w, sample)
        is_more = rows is plan.rows and measured.share < 1
        rows = rows.changed(partial(expansions.with_variances, measured, w)) if is_more else Rows(few)
        return expansions.tilted(Weighting.of(w, b, expansions.residuals(few, w, b)), rows), rows

    def step(rows: Rows, point: Array) -> Array:
        weighting, rows = expanded(rows, point)
        return _fitted(task, rows.changed(partial(expansions.of_gaussian, weighting)), options, point)

    point = _near(plan, 0)
    point = _fitted(plan.task, Rows(sample), options) if point is None else point
    scores, has_limits = scores_of(sample, point)[:, 0], measured.targets(sample).limits is not None
    noise = float(np.quantile(np.abs(sample.offset - scores), 0.7)) + _LEAST_NOISE * scores.std()
    metric = _InScores(sample, noise or 1.0)
    rounds = Anderson(
        lambda _: metric,
        _SETTLED_ON_A_SAMPLE if plan.near else _SETTLED,
        _MOST_ROUNDS if has_limits else _MOST_REWEIGHTINGS,
        options.deadline,
    )
    if measured.share < 1:
        point, _ = replace(rounds, tolerance=_SETTLED_ON_A_SAMPLE).solve(partial(step, Rows(sample)), point)
        # A round on all rows takes the sample's error out, all at once unless targets are limits.
        rounds = replace(rounds, most_steps=_MOST_ROUNDS if has_limits else 1)
    point, change = rounds.solve(partial(step, plan.rows), point)
    if has_limits:
        _mention_unsettled(change, options, "add rows whose targets were measured, or a penalty")
    weighting, rows = expanded(plan.rows, point)
    if plan.rows.distributed:
        rows = plan.rows.changed(partial(expansions.with_variances, measured, weighting.w))
    return weighting, rows


def _effective_rows(rows: int, sample: Block) -> float:
    """Kish's effective sample size, (Σw)²/Σw²: so many rows of equal weight give a mean as precise."""
    weights = sample.weight / sample.weight.max()
    return float(rows * (weights.mean() ** 2 / np.mean(weights**2)))


def _mention_overstated_bars(residuals: Residuals, count: float, plan: Plan) -> None:
    """By a χ² test. Bars on the features that are too large make the slopes too steep."""
    known, weights = residuals.known, residuals.weights
    used = known > 0
    count *= weights[used].sum() / weights.sum()
    if (freedom := count - plan.rows.features - 1) < 1:
        return
    ratio = np.average(residuals.values[used] ** 2 / known[used], weights=weights[used]) * count / freedom
    if ratio < _MOST_OVERSTATED and special.chdtr(freedom, ratio * freedom) < _CHANCE:
        warnings.warn(
            f"the residuals are only {np.sqrt(ratio):.2g} times as large as the error bars imply, so the "
            "bars are overstated, or the errors of x and y are correlated; the slopes and intervals may be "
            "far off. Check that each bar is one standard deviation",
            CRCWarning,
            stacklevel=2,
        )


def _forecast(
    plan: Plan, block: Block, residuals: Residuals, final: Weighting, count: float
) -> Forecast | None:
    """None if the rows are too few to leave any residuals, or the features too many."""
    intercept = plan.spec.intercept
    if plan.rows.features > MOST_FEATURES:
        return None
    means, squares = residuals.moments(final.variance)
    totals = np.maximum(final.variance + residuals.known, 1e-300)
    informative = np.clip(1 - (squares - means**2) / totals, 0, 1)  # a limit's share of a value's information
    weights = block.weight * count / block.weight.sum() * final.scales(residuals.known) ** 2 * informative
    total, centre, products = moments(Rows(replace(block, weight=weights)), full=True)
    root = inverse_root(products if intercept else products + np.outer(centre, centre))
    if (freedom := count - root.shape[1] - intercept) < 1:
        return None
    variance = residuals.predictive_variance(freedom, count)
    of_mean = (final.typical + variance - final.variance) / total
    # The population's own error turns and stretches w, by the share of a row that stays unknown.
    unknown = expansions.mean_gradient(block, weights) @ root
    of_slopes = of_mean + unknown @ unknown / count
    spread = np.hstack([root * np.sqrt(of_slopes), root @ unknown[:, None] / np.sqrt(count)])
    return Forecast(variance, freedom, centre * intercept, spread, of_mean * intercept)

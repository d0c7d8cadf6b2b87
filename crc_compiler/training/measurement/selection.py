"""Two choices about the population, made on a sample: pooling and shrinkage."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.training.measurement.column_statistics import evenly_spread
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.population import Iteration, Scales
from crc_compiler.training.measurement.significance import standard_score

_ROUGH = 3e-3  # the tolerance of an estimate that is only compared with another
_CLEAR = 2.0  # standard errors
_LEAST_GAIN = 0.05  # the share of the squared error by which a column's own bars must predict better
_SHRINKAGES = (2.0, 0.5, 0.125, 0.0)  # rows for each column
_HELD_OUT = 0.25


@dataclass(frozen=True)
class JointSample:
    """Rows whose first `width` columns are features, and the others their outcome."""

    readings: Readings
    weights: Array
    index: Array
    width: int
    scales: Scales

    def iteration(self, count: float, shrinkage: float, deadline: float) -> Iteration:
        correlations = self.scales.correlations(self.readings, self.weights)
        return Iteration(self.scales, count, correlations, shrinkage, deadline)

    def squared_errors(self, iteration: Iteration) -> Array:
        """Of the outcome's least squares fit on the features' posterior means."""
        joint = iteration.estimate(self.readings, self.weights, tolerance=_ROUGH).population
        means = joint.first(self.width).means(self.readings.first(self.width))
        design = np.column_stack([(means - means[0]) / self.scales.units[: self.width], np.ones(len(means))])
        outcome, roots = self.readings.X[:, self.width :], np.sqrt(self.weights)[:, None]
        fitted = design @ np.linalg.lstsq(roots * design, roots * outcome)[0]
        return ((outcome - fitted) ** 2).sum(axis=1)


def predicts_clearly_better(own: JointSample, pooled: JointSample, iteration: Iteration) -> bool:
    """Whether the bars tell so much of the errors that their bias is the lesser evil."""
    errors = pooled.squared_errors(iteration)
    gains, weights = errors - own.squared_errors(iteration), own.weights
    return standard_score(gains, weights) > _CLEAR and bool(weights @ gains > _LEAST_GAIN * weights @ errors)


def shrinkage_of(sample: JointSample, iteration: Iteration) -> tuple[float, Population]:
    """The prior's rows with a diagonal covariance, by held-out likelihood; and a start for the estimate."""
    is_held = evenly_spread(sample.index, _HELD_OUT)
    if not (sample.weights[is_held].any() and sample.weights[~is_held].any()):
        is_held = np.ones(len(is_held), dtype=bool)
    kept = np.flatnonzero(~is_held if not is_held.all() else is_held)
    training, held = sample.readings[kept], sample.readings[np.flatnonzero(is_held)]
    count = iteration.count * sample.weights[kept].sum() / sample.weights.sum()
    correlations = sample.scales.correlations(training, sample.weights[kept])
    best: tuple[float, Population] | None = None
    highest = -np.inf
    for rows in len(sample.scales.centre) * np.array(_SHRINKAGES):
        trial = replace(iteration, count=count, correlations=correlations, shrinkage=rows)
        found = trial.estimate(training, sample.weights[kept], None, best and best[1], _ROUGH).population
        likelihood = sample.weights[is_held] @ found.likelihoods(held)[1]
        if best and not likelihood > highest:
            break
        best, highest = (float(rows), found), likelihood
    assert best
    return best

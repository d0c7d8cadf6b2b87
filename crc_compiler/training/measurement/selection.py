"""Three choices about the population, made on a sample: pooling, shrinkage, and a mixture's components."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from crc_compiler.arrays import Array
from crc_compiler.training.measurement.column_statistics import evenly_spread
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.mixture import Mixture
from crc_compiler.training.measurement.population import Iteration, Scales
from crc_compiler.training.measurement.significance import is_significant, standard_score

_ROUGH = 3e-3  # the tolerance of an estimate that is only compared with another
_CLEAR = 2.0  # standard errors
_MOST_LOST = 0.02  # the share by which a mixture may raise the labels' log loss
_NEARLY_FREE = 100.0  # C, which only keeps separable classes finite
_LEAST_GAIN = 0.05  # the share of the squared error by which a column's own bars must predict better
_SHRINKAGES = (2.0, 0.5, 0.125, 0.0)  # rows for each column
_HELD_OUT = 0.25
_MOST_COMPONENTS = 4
_MIXTURE_STEPS = 300
_MIXTURE_TOLERANCE = 0.02  # of the log-likelihood, in a step
_COMPONENT_PRIOR = 1.0  # rows, with the whole population's covariance
_SPLIT = 0.6  # deviations, by which a component's two halves start from its mean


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


def as_mixture(
    single: Population, readings: Readings, labels: Array, weights: Array, count: float, deadline: float
) -> Population | Mixture:
    """Components are added along a skewed feature, while Akaike's criterion gains and the labels agree."""
    if (column := _most_skewed(single, readings, weights)) is None or labels.min() == labels.max():
        return single
    weights, width = weights * count / weights.sum(), np.count_nonzero(single.covariance.diagonal())
    price = (width + 1) * (width + 2) / 2  # a component's parameters
    best, likelihood = Mixture(np.ones(1), (single,)), weights @ single.likelihoods(readings)[1]
    losses = _log_losses(single.means(readings), labels, weights)
    while len(best.shares) < _MOST_COMPONENTS and count > len(best.shares) * price:
        found, higher = fitted_mixture(_split(best, column), single, readings, weights, deadline)
        if not higher > likelihood + price:
            break
        if (
            weights @ _log_losses(found.means(readings), labels, weights)
            > (1 + _MOST_LOST) * weights @ losses
        ):
            break
        best, likelihood = found, higher
    return best if len(best.shares) > 1 else single


def _most_skewed(population: Population, readings: Readings, weights: Array) -> int | None:
    """Of the columns that have errors, gaps or limits; None unless one is skewed beyond chance."""
    means = population.means(readings)
    offsets = means - np.average(means, axis=0, weights=weights)
    cubes = offsets**3 - 3 * offsets * np.average(offsets**2, axis=0, weights=weights)
    terms = weights[:, None] * cubes * readings.measured.uncertain.any(axis=0)
    if not is_significant(terms).any():
        return None
    return int(np.argmax(np.abs(terms.sum(axis=0)) / np.maximum(np.linalg.norm(terms, axis=0), 1e-300)))


def _log_losses(means: Array, labels: Array, weights: Array) -> Array:
    """Each row's, under a logistic regression on these means."""
    model = LogisticRegression(C=_NEARLY_FREE, solver="newton-cholesky")
    chances = model.fit(standardised := StandardScaler().fit_transform(means), labels, weights).predict_proba(
        standardised
    )
    return -np.log(chances[np.arange(len(labels)), np.searchsorted(model.classes_, labels)] + 1e-300)


def _split(mixture: Mixture, column: int) -> Mixture:
    """With two halves in place of the component that holds most of a column's variance."""
    widest = int(np.argmax(mixture.shares * [c.covariance[column, column] for c in mixture.components]))
    others, whole = list(mixture.components), mixture.components[widest]
    step = _SPLIT * whole.covariance[column] / np.sqrt(whole.covariance[column, column])
    halves = [
        Population(whole.mean + sign * step, whole.covariance - np.outer(step, step)) for sign in (-1, 1)
    ]
    del others[widest]
    shares = np.append(np.delete(mixture.shares, widest), [mixture.shares[widest] / 2] * 2)
    return Mixture(shares, (*others, *halves))


def fitted_mixture(
    mixture: Mixture, single: Population, readings: Readings, weights: Array, deadline: float
) -> tuple[Mixture, float]:
    """By expectation maximisation, with its log-likelihood. The weights count rows."""
    before = -np.inf
    for _ in range(_MIXTURE_STEPS):
        logs = mixture.log_joint(readings)[0]
        totals = special.logsumexp(logs, axis=0)
        likelihood = float(weights @ totals)
        if likelihood - before < _MIXTURE_TOLERANCE or time.monotonic() > deadline:
            break
        before, shares = likelihood, weights * np.exp(logs - totals)
        pairs = zip(mixture.components, shares, strict=True)
        components = tuple(_maximised(component, single, readings, own) for component, own in pairs)
        counts = shares.sum(axis=1) + _COMPONENT_PRIOR
        mixture = Mixture(counts / counts.sum(), components)
    return mixture, likelihood


def _maximised(component: Population, single: Population, readings: Readings, weights: Array) -> Population:
    means, unknown = component.expected(readings, weights)
    count = weights.sum() + _COMPONENT_PRIOR
    mean = component.mean + weights @ (means - component.mean) / count
    T = (
        ((means - mean).T * weights) @ (means - mean) + unknown + _COMPONENT_PRIOR * single.covariance
    ) / count
    varying = single.covariance.diagonal() > 0
    return Population(mean, (T + T.T) / 2 * np.outer(varying, varying))

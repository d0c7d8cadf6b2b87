"""Whether a mixture of Gaussians should take the place of one, and its estimate.

Expectation maximisation is slow where errors blur the components, so it is accelerated by Varadhan and
Roland's squared extrapolation. Two steps from θ₀ give θ₁ and θ₂, and with r = θ₁ − θ₀ and v = θ₂ − 2θ₁ + θ₀,

    θ = θ₀ + 2α·r + α²·v,      α = ‖r‖/‖v‖,

where α falls towards 1, which gives θ₂, until θ is a mixture whose likelihood has not fallen.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.training.measurement.column_statistics import evenly_spread
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.mixture import Mixture
from crc_compiler.training.measurement.significance import is_significant

_MOST_COMPONENTS = 4
_MOST_CYCLES = 60
_TOLERANCE = 0.03  # of the log-likelihood in a cycle, for each parameter of a component
_MOST_STRETCH = 20.0  # α
_MOST_WORK, _FEWEST_ROWS = 250_000, 2000  # rows × (features² + 20), beyond which a sample gives the shape
_COMPONENT_PRIOR = 1.0  # rows, with the whole population's covariance
_SPLIT = 0.6  # deviations, by which a component's two halves start from its mean
_MOST_LOST = 0.02  # the share by which a mixture may raise the labels' log loss
_LEAST_EFFECT = 0.01  # the share by which a component must move the slopes to be worth its time
_NEARLY_FREE = 100.0  # C, which only keeps separable classes finite


def as_mixture(
    single: Population, readings: Readings, block: Block, count: float, is_sample: bool, deadline: float
) -> Population | Mixture:
    """Components are added along a skewed feature, while Akaike's criterion gains and the labels agree."""
    share = min(max(_MOST_WORK / (len(single.mean) ** 2 + 20), _FEWEST_ROWS) / len(block), 1.0)
    rows = np.flatnonzero(evenly_spread(np.arange(len(block)), share))
    readings, labels = readings[rows], block.label[rows]
    weights = block.weight[rows] * count / block.weight.sum()
    if len(np.unique(labels[weights > 0])) < 2 or (column := _most_skewed(single, readings, weights)) is None:
        return single
    price, units = _parameters(single), _units(single)
    best, likelihood = Mixture(np.ones(1), (single,)), weights @ single.likelihoods(readings)[1]
    features = (single.means(readings) - single.mean) / units
    slopes, first_loss = _calibrated(features, labels, weights)
    while len(best.shares) < _MOST_COMPONENTS and weights.sum() > len(best.shares) * price:
        found, higher = _fitted(_split(best, column), single, readings, weights, deadline)
        moved, loss = _calibrated((found.means(readings) - single.mean) / units, labels, weights)
        matters = np.linalg.norm(features @ (moved - slopes)) > _LEAST_EFFECT * np.linalg.norm(
            features @ slopes
        )
        if not (matters and higher > likelihood + price and loss < (1 + _MOST_LOST) * first_loss):
            break
        best, likelihood, slopes = found, higher, moved
    if len(best.shares) == 1:
        return single
    return best.matched(single) if is_sample or share < 1 else best


def _most_skewed(population: Population, readings: Readings, weights: Array) -> int | None:
    """Of the columns that have errors, gaps or limits; None unless one is skewed beyond chance."""
    means = population.means(readings)
    offsets = means - np.average(means, axis=0, weights=weights)
    cubes = offsets**3 - 3 * offsets * np.average(offsets**2, axis=0, weights=weights)
    terms = weights[:, None] * cubes * readings.measured.uncertain.any(axis=0)
    if not is_significant(terms).any():
        return None
    return int(np.argmax(np.abs(terms.sum(axis=0)) / np.maximum(np.linalg.norm(terms, axis=0), 1e-300)))


def _calibrated(means: Array, labels: Array, weights: Array) -> tuple[Array, float]:
    """Regression calibration: the slopes of a logistic regression on these means, and its log loss."""
    model = LogisticRegression(C=_NEARLY_FREE, solver="newton-cholesky").fit(means, labels, weights)
    chances = model.predict_proba(means)[labels[:, None] == model.classes_]
    return model.coef_.T, -float(weights @ np.log(chances + 1e-300))


def _parameters(component: Population) -> float:
    width = int(np.count_nonzero(component.covariance.diagonal()))
    return (width + 1) * (width + 2) / 2


def _units(population: Population) -> Array:
    deviations = np.sqrt(population.covariance.diagonal())
    return np.where(deviations > 0, deviations, 1)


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


def _fitted(
    mixture: Mixture, single: Population, readings: Readings, weights: Array, deadline: float
) -> tuple[Mixture, float]:
    """With its log-likelihood. The weights count rows."""

    def step(start: Mixture) -> tuple[Mixture, float]:
        """The next mixture, and this one's log-likelihood."""
        logs = start.log_joint(readings)[0]
        totals = special.logsumexp(logs, axis=0)
        shares = weights * np.exp(logs - totals)
        pairs = zip(start.components, shares, strict=True)
        components = tuple(_maximised(component, single, readings, own) for component, own in pairs)
        counts = shares.sum(axis=1) + _COMPONENT_PRIOR
        return Mixture(counts / counts.sum(), components), float(weights @ totals)

    before = -np.inf
    for _ in range(_MOST_CYCLES):
        mixture, likelihood = _cycle(step, mixture, _units(single))
        if likelihood - before < _TOLERANCE * _parameters(single) or time.monotonic() > deadline:
            break
        before = likelihood
    return mixture, likelihood


def _cycle(
    step: Callable[[Mixture], tuple[Mixture, float]], start: Mixture, units: Array
) -> tuple[Mixture, float]:
    first = step(start)[0]
    second, least = step(first)
    points = [_point(mixture, units) for mixture in (start, first, second)]
    r, v = points[1] - points[0], points[2] - 2 * points[1] + points[0]
    stretch = min(float(np.linalg.norm(r) / (np.linalg.norm(v) + 1e-300)), _MOST_STRETCH)
    while stretch > 1:
        trial = _mixture(points[0] + 2 * stretch * r + stretch**2 * v, units)
        if trial.is_valid and (found := step(trial))[1] >= least:
            return found
        stretch /= 3
    return second, least


def _point(mixture: Mixture, units: Array) -> Array:
    """For each component, its share, mean and covariance in one row, standardised."""
    rows = (np.append(c.mean / units, c.covariance / np.outer(units, units)) for c in mixture.components)
    return np.column_stack([mixture.shares, np.array(list(rows))])


def _mixture(point: Array, units: Array) -> Mixture:
    tables = point[:, 1:].reshape(len(point), -1, len(units))
    return Mixture(
        point[:, 0], tuple(Population(t[0] * units, t[1:] * np.outer(units, units)) for t in tables)
    )


def _maximised(component: Population, single: Population, readings: Readings, weights: Array) -> Population:
    means, unknown = component.expected(readings, weights)
    count = weights.sum() + _COMPONENT_PRIOR
    mean = component.mean + weights @ (means - component.mean) / count
    T = (
        ((means - mean).T * weights) @ (means - mean) + unknown + _COMPONENT_PRIOR * single.covariance
    ) / count
    varying = single.covariance.diagonal() > 0
    return Population(mean, (T + T.T) / 2 * np.outer(varying, varying))

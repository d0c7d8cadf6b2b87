"""The true rows' mean μ and covariance T, by expectation maximisation.

With each row's m and S from `conditioning`, one step is

    μ ← μ + T(T − mean(S))⁻¹(mean(m) − μ),      T ← (1 − ρ)·(cov(m) + mean(S)) + ρ·diag(spread²).

The first is the weighted least squares mean, which μ ← mean(m) would only approach. The shrinkage ρ is that
of a prior worth a fraction of a row for each feature. It keeps T definite, and keeps a slope from growing
without limit where the errors hide nearly all of a direction. Steps are sped up by Anderson's method. On many
rows they run on a sample, and one pass over all rows corrects them:

    step(θ) = step on the sample(θ) + step on all rows(θ₀) − step on the sample(θ₀).
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from crc_compiler.arrays import Array
from crc_compiler.training.measurement.conditioning import Population, Readings

_PRIOR_ROWS = 0.5  # for each feature, which about cancels the slopes' bias in small samples
_TOLERANCE = 1e-7  # of a step, in units of T
_ROUGH_TOLERANCE = 2e-4  # on a sample, whose own error is a hundred times that
_MOST_STEPS = 500
_MEMORY = 10  # steps that Anderson's method combines
_MOST_GROWTH = 3.0  # of a step's length over the shortest so far, before the method starts again
_SPREAD_ROUNDS = 8
_LEAST_INFORMATION = 1e-8  # as a share of T, below which T − mean(S) is rounding error
_LEAST_SIGNAL = 2.0  # standard errors by which a column's true variance must exceed 0

Moments = tuple[float, Array, Array, Array]  # weighted sums of 1, m, mmᵀ and S, standardised


@dataclass(frozen=True)
class Scales:
    """Each column's centre and spread, which are the units of the iteration. A constant has the spread 0."""

    centre: Array
    spread: Array

    def refined(self, readings: Readings, weights: Array) -> Scales:
        """Without the influence of values whose error bars dwarf the others."""
        centre, variance = self.centre, self.spread**2
        for _ in range(_SPREAD_ROUNDS):
            shares = _precisions(readings, variance) * weights[:, None]
            shares /= np.maximum(shares.sum(axis=0), 1e-300)
            offsets = np.where(readings.missing, 0, readings.X - centre)
            shift = (shares * offsets).sum(axis=0)
            found = (shares * (offsets - shift) ** 2).sum(axis=0)
            usable = found > 1e-12 * variance  # a sample may miss a column's few odd values
            centre, variance = centre + shift * usable, np.where(usable, found, variance)
        return Scales(centre, np.sqrt(variance) * (self.spread > 0))

    def uninformative(self, readings: Readings, weights: Array, count: float) -> Array:
        """The columns that vary no more than their error bars explain, by a score test on `count` rows."""
        shares = _precisions(readings, self.spread**2) ** 2
        weights = weights * count / weights.sum()
        errors = shares * readings.variances
        excess = weights @ (shares * np.where(readings.missing, 0, readings.X - self.centre) ** 2 - errors)
        noise = np.sqrt(2 * weights @ errors**2)
        return np.flatnonzero((excess < _LEAST_SIGNAL * noise) & (excess < weights @ errors))


def _precisions(readings: Readings, variance: Array) -> Array:
    """Of each value as a reading of its column's mean, from 0 to 1."""
    return ~readings.missing / (1 + readings.variances / np.where(variance > 0, variance, np.inf))


@dataclass(frozen=True)
class Estimate:
    """A population, and how far a further step would still move it; 0 if that is within the tolerance."""

    population: Population
    unsettled: float


@dataclass(frozen=True)
class Iteration:
    """The steps for one table of `count` rows. A point θ is μ above T, both standardised."""

    scales: Scales
    count: float
    deadline: float = np.inf

    def estimate(
        self,
        sample: Readings,
        weights: Array,
        over_all: Callable[[Callable[[Readings, Array], Moments]], Moments] | None = None,
        start: Population | None = None,
    ) -> Estimate:
        """The population. `over_all` adds up a function over all rows, if `sample` is only part of them."""

        def on_sample(point: Array) -> Array:
            return self._maximised(point, self._expectation(point)(sample, weights))

        def on_all(point: Array) -> Array:
            assert over_all
            return self._maximised(point, over_all(self._expectation(point)))

        width = len(self.scales.centre)
        first = self._point(start) if start else np.eye(width + 1, width, -1)
        point, unsettled = self._fixed_point(on_sample, first, _ROUGH_TOLERANCE if over_all else _TOLERANCE)
        if over_all and time.monotonic() < self.deadline:
            whole = on_all(point)
            correction = whole - on_sample(point)
            point, unsettled = self._fixed_point(
                lambda at: on_sample(at) + correction, point, _ROUGH_TOLERANCE
            )
            if unsettled:  # the sample is unlike the rest
                point, unsettled = self._fixed_point(on_all, whole, _ROUGH_TOLERANCE)
        return Estimate(self._population(point), unsettled)

    def _population(self, point: Array) -> Population:
        centre, spread = self.scales.centre, self.scales.spread
        return Population(centre + spread * point[0], point[1:] * np.outer(spread, spread))

    def _point(self, population: Population) -> Array:
        units, constant = self._units, self.scales.spread == 0
        T = population.covariance / np.outer(units, units)
        return np.vstack(
            [(population.mean - self.scales.centre) / units, T + np.diag(constant | ~T.any(axis=0))]
        )

    @property
    def _units(self) -> Array:
        return np.where(self.scales.spread > 0, self.scales.spread, np.inf)

    def _expectation(self, point: Array) -> Callable[[Readings, Array], Moments]:
        population, centre, units = self._population(point), self.scales.centre, self._units

        def moments(readings: Readings, weights: Array) -> Moments:
            means, unknown = population.expected(readings, weights)
            means = (means - centre) / units
            products = (means.T * weights) @ means
            return float(weights.sum()), weights @ means, products, unknown / np.outer(units, units)

        return moments

    def _maximised(self, point: Array, moments: Moments) -> Array:
        mean, products, unknown = (total / moments[0] for total in moments[1:])
        mu, T = point[0], point[1:]
        mu = mu + T @ np.linalg.solve((1 + _LEAST_INFORMATION) * T - unknown, mean - mu)
        prior = _PRIOR_ROWS * len(mean)
        shrinkage = prior / (self.count + prior)
        T = (1 - shrinkage) * (products - np.outer(mean, mean) + unknown) + shrinkage * np.eye(len(mean))
        return np.vstack([mu, (T + T.T) / 2])

    def _fixed_point(
        self, step: Callable[[Array], Array], point: Array, tolerance: float
    ) -> tuple[Array, float]:
        """Anderson's method: the mixture of the last steps' results whose steps would cancel best."""
        history: list[tuple[Array, Array]] = []
        shortest, previous, best = np.inf, np.inf, point
        for _ in range(_MOST_STEPS):
            result = step(point)
            if (root := _root(result)) is None:
                return best, shortest
            length = float(np.abs(_whitened(root, result - point)).max())
            if length <= tolerance:
                return result, 0.0
            if length < shortest:
                shortest, best = length, result
            if time.monotonic() > self.deadline:
                break
            if len(history) > 1 and length > _MOST_GROWTH * previous:
                point, history = history[-1][0], []
                continue
            previous = length
            history = [*history[-_MEMORY:], (result, result - point)]
            point = _mixture(history, root)
        return best, shortest


def _root(point: Array) -> Array | None:
    """The Cholesky factor of T, if T is definite."""
    root, failed = linalg.lapack.dpotrf(point[1:], lower=1, clean=1)
    return None if failed else root


def _whitened(root: Array, change: Array) -> Array:
    """A change of θ in units of T."""
    half = linalg.solve_triangular(root, change.T, lower=True, check_finite=False).T
    return np.vstack([half[0], linalg.solve_triangular(root, half[1:], lower=True, check_finite=False)])


def _mixture(history: list[tuple[Array, Array]], root: Array) -> Any:
    results = np.array([result for result, _ in history])
    steps = np.array([_whitened(root, step).ravel() for _, step in history])
    shares = np.linalg.lstsq(np.diff(steps, axis=0).T, steps[-1], rcond=1e-10)[0]
    jump = -np.tensordot(shares, np.diff(results, axis=0), 1)
    # No variance may fall to less than a third, nor triple, which keeps T definite.
    changes = np.linalg.eigvalsh(_whitened(root, jump)[1:])
    return results[-1] + jump / max(1, -1.5 * changes[0], changes[-1] / 2)

"""The true rows' mean μ and covariance T, by expectation maximisation.

With each row's m and S from `conditioning`, one step on N rows is

    μ ← μ + T(T − mean(S))⁻¹(mean(m) − μ),      T ← (N·(cov(m) + mean(S)) + Ψ)/(N + ν).

The first is the weighted least squares mean, which μ ← mean(m) would only approach. The change in T is
lengthened by the same factor, T(T − mean(S))⁻¹, and made symmetric. Ψ is a prior worth ν rows: a tenth of a
row with the observed covariance, which keeps T definite, and for wide tables some rows with its diagonal.

On many rows the steps run on a sample, and one pass over all rows corrects them:

    step(θ) = step on the sample(θ) + step on all rows(θ₀) − step on the sample(θ₀).
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from crc_compiler.arrays import Array
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.fixed_point import Anderson, Metric

PRIOR_ROWS = 0.1
_RIDGE = 1e-3  # in the prior's correlations, which collinear columns would leave singular
_TOLERANCE = 1e-6  # of a step, in units of T
ROUGH_TOLERANCE = 2e-4  # on a sample, whose own error is a hundred times that
_MOST_STEPS = 500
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

    @property
    def units(self) -> Array:
        return np.where(self.spread > 0, self.spread, np.inf)

    def correlations(self, readings: Readings, weights: Array) -> Array:
        """Of the readings, made definite. Gaps and values with huge error bars count for little."""
        values = np.where(readings.missing, 0, readings.X - self.centre) / self.units
        values *= _precisions(readings, self.spread**2)
        products = (values.T * weights) @ values
        sizes = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), np.inf))
        found = (1 - _RIDGE) * products / np.outer(sizes, sizes)
        np.fill_diagonal(found, 1)
        return found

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
    correlations: Array  # the prior's
    shrinkage: float = 0.0  # the rows that the prior's diagonal is worth
    deadline: float = np.inf

    def estimate(
        self,
        sample: Readings,
        weights: Array,
        over_all: Callable[[Callable[[Readings, Array], Moments]], Moments] | None = None,
        start: Population | None = None,
        tolerance: float = _TOLERANCE,
    ) -> Estimate:
        """The population. `over_all` adds up a function over all rows, if `sample` is only part of them."""

        def on_sample(point: Array) -> Array:
            return self._maximised(point, self._expectation(point)(sample, weights))

        def on_all(point: Array) -> Array:
            assert over_all
            return self._maximised(point, over_all(self._expectation(point)))

        width = len(self.scales.centre)
        first = self._point(start) if start else np.eye(width + 1, width, -1)
        point, unsettled = self._fixed_point(on_sample, first, ROUGH_TOLERANCE if over_all else tolerance)
        if over_all and time.monotonic() < self.deadline:
            whole = on_all(point)
            correction = whole - on_sample(point)
            point, unsettled = self._fixed_point(
                lambda at: on_sample(at) + correction, point, ROUGH_TOLERANCE
            )
            if unsettled:  # the sample is unlike the rest
                point, unsettled = self._fixed_point(on_all, whole, ROUGH_TOLERANCE)
        return Estimate(self._population(point), unsettled)

    def _population(self, point: Array) -> Population:
        centre, spread = self.scales.centre, self.scales.spread
        return Population(centre + spread * point[0], point[1:] * np.outer(spread, spread))

    def _point(self, population: Population) -> Array:
        units, constant = self.scales.units, self.scales.spread == 0
        T = population.covariance / np.outer(units, units)
        return np.vstack(
            [(population.mean - self.scales.centre) / units, T + np.diag(constant | ~T.any(axis=0))]
        )

    def _expectation(self, point: Array) -> Callable[[Readings, Array], Moments]:
        population, centre, units = self._population(point), self.scales.centre, self.scales.units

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
        share = self.count / (self.count + PRIOR_ROWS + self.shrinkage)
        prior = (PRIOR_ROWS * self.correlations + self.shrinkage * np.eye(len(mean))) / self.count
        change = share * (products - np.outer(mean, mean) + unknown + prior) - T
        change = T @ np.linalg.solve(T - share * unknown, change)
        change = np.vstack([mu, change + change.T]) / 2
        if metric := _InUnitsOfT.at(point):
            T = T + metric.allowed(change) * change[1:]
        return np.vstack([mu, (T + T.T) / 2])

    def _fixed_point(
        self, step: Callable[[Array], Array], point: Array, tolerance: float
    ) -> tuple[Array, float]:
        return Anderson(_InUnitsOfT.at, tolerance, _MOST_STEPS, self.deadline).solve(step, point)


@dataclass(frozen=True)
class _InUnitsOfT(Metric):
    root: Array  # Cholesky's factor

    @classmethod
    def at(cls, point: Array) -> Metric | None:
        """None unless T is definite."""
        root, failed = linalg.lapack.dpotrf(point[1:], lower=1, clean=1)
        return None if failed else cls(root)

    def scaled(self, change: Array) -> Array:
        half = linalg.solve_triangular(self.root, change.T, lower=True, check_finite=False).T
        return np.vstack(
            [half[0], linalg.solve_triangular(self.root, half[1:], lower=True, check_finite=False)]
        )

    def allowed(self, jump: Array) -> float:
        """No variance may fall to less than a third, nor triple, which keeps T definite."""
        changes = np.linalg.eigvalsh(self.scaled(jump)[1:])
        return 1 / max(1, -1.5 * changes[0], changes[-1] / 2)

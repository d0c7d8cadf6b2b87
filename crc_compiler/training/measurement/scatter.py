"""A regression's scatter τ, the weights of its residuals, and its prediction intervals.

A residual r has the variance σ² = τ² + v, of which the errors give v. The scatter maximises the likelihood:

    Σ weight·(E[r²] − σ²)/σ⁴ = 0,      τ² ≥ 0,

where E[r²] is r², unless the target is a limit. A new row's true target lies within

    t·√(τ'² + wᵀSw + the variance of the fitted score),

where t is Student's quantile for N rows less p coefficients. τ' allows for the error of τ: t·τ' is the
half-width of the 95% predictive interval under Jeffreys's prior. For exact values that is the interval of
least squares.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import optimize, special

from crc_compiler.arrays import Array, spectrum
from crc_compiler.training.measurement.limits import residual_moments

_LEAST_SHARE = 1e-6  # of σ̄², so that an exact row among no scatter has a finite weight
_NEGLIGIBLE = 1e-12  # a τ² below this share of a typical r² + v is 0
_SCAN = 4.0  # the factor between the values of τ² that are tried for a bracket
_LEVEL = 0.95
_GRID = np.sinh(np.linspace(-7, 7, 281))  # about the estimate, in its standard errors


def _median(values: Array, weights: Array) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


@dataclass(frozen=True)
class Residuals:
    """Those of some rows about a line, with the variances v that the errors give them."""

    values: Array
    known: Array
    weights: Array
    limits: Array  # the side on which the residual lies from its value, or 0

    def moments(self, variance: float) -> tuple[Array, Array]:
        """E[r] and E[r²] at this τ²."""
        return residual_moments(self.values, variance + self.known, self.limits)

    def scatter(self) -> float:
        """τ²: the largest root, or 0 if the known variances explain the residuals."""
        squares = self.values**2
        unit = _median(squares + self.known, self.weights) or float(squares.max())
        if not unit:
            return 0.0

        def excess(variance: float) -> float:
            total = self.known / unit + variance
            return float(self.weights @ ((self.moments(unit * variance)[1] / unit - total) / total**2))

        high = _SCAN * float(squares.max()) / unit
        while 0 < high < 1 / _NEGLIGIBLE and excess(high) > 0:  # as when nearly all targets are limits
            high *= _SCAN
        while high > _NEGLIGIBLE:
            if excess(low := high / _SCAN) > 0 >= excess(high):
                return unit * optimize.brentq(excess, low, high, xtol=_NEGLIGIBLE * low)
            high = low
        return 0.0

    def predictive_variance(self, freedom: float, count: float) -> float:
        """τ'², if these are `count` rows that leave so many degrees of freedom."""
        inflated = replace(self, values=self.values * np.sqrt(count / freedom))
        estimate, known = inflated.scatter(), self.known
        if not known.any() and not self.limits.any():
            return estimate
        # The posterior is summed over log(τ² + floor), in which it is about Gaussian.
        floor = _median(known, self.weights) or _LEAST_SHARE * (estimate + known.max())
        totals = (estimate + floor) * np.exp(np.clip(_GRID * np.sqrt(2 / freedom) / 8, -30, 30))
        totals = np.unique(np.maximum(totals, floor * (1 + _LEAST_SHARE)))
        weights = self.weights * freedom / self.weights.sum()
        logs = np.array([inflated._log_posterior(total - floor, weights) for total in totals])
        chances = np.exp(logs - logs.max()) * np.gradient(totals)
        chances, deviations = chances / chances.sum(), np.sqrt(totals - floor)

        def coverage(half: float) -> float:
            return float(chances @ special.erf(half / deviations / np.sqrt(2))) - _LEVEL

        half = optimize.brentq(coverage, 0, 2 * deviations.max(), xtol=1e-9 * deviations.min())
        return float(half / special.stdtrit(freedom, (1 + _LEVEL) / 2)) ** 2

    def _log_posterior(self, variance: float, weights: Array) -> float:
        total = variance + self.known
        scores = self.values / np.sqrt(total)
        logs = -(scores**2 + np.log(total)) / 2
        rows = np.flatnonzero(self.limits)
        logs[rows] = special.log_ndtr(-self.limits[rows] * scores[rows])
        return float(weights @ logs + np.log(weights @ total**-2) / 2)


@dataclass(frozen=True)
class Weighting:
    """The line at which the likelihood is expanded, its τ², the median σ², and the γ of `expansions`."""

    w: Array
    b: float
    variance: float
    typical: float
    tilt: Array | None = None

    @classmethod
    def of(cls, w: Array, b: float, residuals: Residuals) -> Weighting:
        variance = residuals.scatter()
        return cls(w, b, variance, _median(variance + residuals.known, residuals.weights))

    def scales(self, known: Array) -> Array:
        """σ̄/σ for each row."""
        if not self.typical:  # most rows lie exactly on the fit
            return np.ones(len(known))
        return 1 / np.sqrt(np.maximum((self.variance + known) / self.typical, _LEAST_SHARE))


@dataclass(frozen=True)
class Forecast:
    """At a row m, the fitted score has the variance ‖(m − centre)·root‖² + at_centre."""

    variance: float  # τ'²
    freedom: float
    centre: Array
    root: Array
    at_centre: float

    def half_width(self, means: Any, score_variances: Array, level: float) -> Array:
        of_fit = ((means @ self.root - self.centre @ self.root) ** 2).sum(axis=1) + self.at_centre
        return special.stdtrit(self.freedom, (1 + level) / 2) * np.sqrt(
            self.variance + score_variances + of_fit
        )


def inverse_root(products: Array) -> Array:
    """R with RRᵀ a generalised inverse of a semidefinite matrix; it has a column for each unit of rank."""
    (units,), (values,), (vectors,) = spectrum(products[None])
    return vectors[:, values > 0] / np.sqrt(values[values > 0]) / units[:, None]


@dataclass(frozen=True)
class Scatter:
    """τ² at the fitted model, the weighting of its last convex fit, and its intervals if it has any."""

    variance: float
    weighting: Weighting
    forecast: Forecast | None
    forecast_by_counts: Forecast | None  # if the weights count observations, which only whole ones can

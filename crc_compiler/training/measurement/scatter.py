"""A regression's scatter τ, the weights of its residuals, and its prediction intervals.

A residual r has the variance σ² = τ² + v, of which v = sy² + wᵀSw is known. The scatter solves

    Σ weight·(r² − σ²)/σ⁴ = 0,      τ² ≥ 0,

and the loss is taken at r·σ̄/σ, where σ̄ is the median σ. A new row's true target lies within

    t·√(τ'² + wᵀSw + the variance of the fitted score),

where t is Student's quantile for N rows less p coefficients, and τ' solves the same equation with
r²·N/(N − p). For exact values that is the interval of least squares.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

from crc_compiler.arrays import Array, spectrum

_LEAST_SHARE = 1e-6  # of σ̄², so that an exact row among no scatter has a finite weight
_NEGLIGIBLE = 1e-12  # a τ² below this share of a typical r² + v is 0
_SCAN = 4.0  # the factor between the values of τ² that are tried for a bracket


def _median(values: Array, weights: Array) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def scatter_variance(squares: Array, known: Array, weights: Array) -> float:
    """τ², from the squared residuals: the largest root, or 0 if the known variances explain them."""
    unit = _median(squares + known, weights) or float(squares.max())
    if not unit:
        return 0.0

    def excess(variance: float) -> float:
        total = known / unit + variance
        return float(weights @ ((squares / unit - total) / total**2))

    high = _SCAN * float(squares.max()) / unit
    while high > _NEGLIGIBLE:
        if excess(low := high / _SCAN) > 0:
            return unit * optimize.brentq(excess, low, high, xtol=_NEGLIGIBLE * low)
        high = low
    return 0.0


@dataclass(frozen=True)
class Weighting:
    """The model from which the residuals' variances were taken, its τ², and σ̄²."""

    w: Array
    b: float
    variance: float
    typical: float

    @classmethod
    def of(cls, w: Array, b: float, residuals: Array, known: Array, weights: Array) -> Weighting:
        variance = scatter_variance(residuals**2, known, weights)
        return cls(w, b, variance, _median(variance + known, weights))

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

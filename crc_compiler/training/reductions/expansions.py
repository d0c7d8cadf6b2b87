"""Rows whose loss has the gradient of the outcome's likelihood, at a model (w₀, b₀).

Given a row's readings, its score has the mean z = w·m + b and the variance s² = wᵀSw.

**Logistic.** The label has the log odds η(z, s²) of `probabilities`. Gauss and Newton's method takes η as
linear in (w, b). That is the logistic loss of a scaled and shifted score, at the features m + κ·S·w₀.

**Gaussian.** The residual r has the variance σ² = τ² + v(w), and its log-likelihood has the gradient

    Σ r·m/σ²  +  t,      t = Σ (r²/σ² − 1)·∇v/(2σ²).

The first part is that of the squared loss at r·σ̄/σ. The second is what gaps that depend on the target add. It
comes in by moving each row to m + r₀·γ, with γ = t/Σ(r₀²/σ²), and its target along with it. A target that is
a limit takes its conditional mean, as in Buckley and James's method.

If the features' errors have the covariance c with the target's, and k = T⁻¹c, then r loses k·(m − μ), and
v = (w + k)ᵀS(w + k) + var(y) − (2w + k)·c.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.derivation.derivations import SCALE
from crc_compiler.solvers.linalg import serial
from crc_compiler.solvers.objective.unknowns import WEIGHTS, scores_of
from crc_compiler.training.measurement.conditioning import Population
from crc_compiler.training.measurement.errors_of_rows import covariances_with_target
from crc_compiler.training.measurement.probabilities import log_odds
from crc_compiler.training.measurement.scatter import Residuals, Weighting
from crc_compiler.training.reductions.true_rows import Conditioning

# Keys of a block's values, which no parameter can have.
_KNOWN, _GRADIENT, _TARGET, _SIDE = "known variance", "half its gradient", "corrected y", "side of y"


def _times(measured: Conditioning, block: Block, w: Array) -> Array:
    assert measured.measurement.population
    with serial():
        return measured.measurement.population.times(measured.readings(block), w)


def of_logistic(measured: Conditioning, point: Array, block: Block) -> Block:
    w = point[WEIGHTS]
    products, scores = _times(measured, block, w), scores_of(block, point)[:, 0]
    variances = np.maximum(products @ w, 0)
    odds, rate, kappa = log_odds(scores, variances)
    shift = odds / rate - scores - kappa * variances
    values = block.values | {SCALE.name: rate[:, None]}
    return replace(block, X=block.X + kappa[:, None] * products, offset=-block.sign * shift, values=values)


def with_score_variances(measured: Conditioning, w: Array, block: Block) -> Block:
    return replace(block, values=block.values | {_KNOWN: np.maximum(_times(measured, block, w) @ w, 0)})


def logistic_scoring(point: Array, block: Block, offsets: Array) -> tuple[Array, Array]:
    """Each row's score statistic and information in an offset."""
    odds, rate, _ = log_odds(scores_of(block, point)[:, 0] + offsets, block.values[_KNOWN])
    chances = special.expit(odds)
    return rate * ((block.sign > 0) - chances), rate**2 * chances * (1 - chances)


def with_variances(measured: Conditioning, w: Array, block: Block) -> Block:
    """With what `residuals` needs: v and ∇v/2 at this w, and the targets."""
    targets, population = measured.targets(block), measured.measurement.population
    sides = np.zeros(len(block)) if targets.limits is None else targets.limits[:, 0]
    found = {_KNOWN: targets.variances[:, 0], _TARGET: block.offset, _SIDE: sides}
    if isinstance(population, Population):
        c = k = np.zeros((1, len(w)))
        if (correlations := measured.correlations(block)) is not None:
            c = covariances_with_target(measured.readings(block), targets, correlations)
            k = c @ population.precision
            found[_TARGET] = block.offset - _dot(k, block.X - population.mean)
        products = _times(measured, block, w + k)
        found[_KNOWN] = np.maximum(found[_KNOWN] + _dot(products, w + k) - _dot(2 * w + k, c), 0)
        found[_GRADIENT] = products - c
    return replace(block, values=block.values | found)


def _dot(left: Array, right: Array) -> Array:
    return np.einsum("rn,rn->r", *np.broadcast_arrays(left, right))


def residuals(block: Block, w: Array, b: float) -> Residuals:
    values = block.values
    return Residuals(values[_TARGET] - (block.X @ w + b), values[_KNOWN], block.weight, values[_SIDE])


def mean_gradient(block: Block, weights: Array) -> Array:
    """Of v/2."""
    if _GRADIENT not in block.values:
        return np.zeros(block.X.shape[1])
    return weights @ block.values[_GRADIENT] / weights.sum()


def tilted(weighting: Weighting, rows: Rows) -> Weighting:
    """With γ. In t, the 1 gives way to the mean of r²/σ², so that an error of τ² makes no difference."""

    def sums(block: Block) -> tuple[Any, ...] | None:
        if _GRADIENT not in block.values:
            return None
        own = residuals(block, weighting.w, weighting.b)
        (means, squares), precisions = own.moments(weighting.variance), weighting.scales(own.known) ** 2
        weights = block.weight * precisions * np.array([squares * precisions, np.ones(len(block))])
        return weights @ block.values[_GRADIENT], weights.sum(axis=1), weights[1] @ means**2

    if not weighting.typical or (found := rows.total(sums)) is None or not found[2]:
        return weighting
    gradients, totals, size = found
    tilt = (gradients[0] - totals[0] / totals[1] * gradients[1]) / (weighting.typical * size)
    return replace(weighting, tilt=tilt)


def of_gaussian(weighting: Weighting, block: Block) -> Block:
    own, X = residuals(block, weighting.w, weighting.b), block.X
    means = own.moments(weighting.variance)[0]
    targets = block.values[_TARGET] + (means - own.values)
    if weighting.tilt is not None:
        X, targets = X + means[:, None] * weighting.tilt, targets + means * (weighting.tilt @ weighting.w)
    values = {name: value for name, value in block.values.items() if name != _GRADIENT}
    return replace(
        block, X=X, offset=targets, values=values | {SCALE.name: weighting.scales(own.known)[:, None]}
    )


def gaussian_scoring(weighting: Weighting, block: Block, offsets: Array) -> tuple[Array, Array]:
    """Each row's score statistic and information in an offset."""
    own = residuals(block, weighting.w, weighting.b)
    means = replace(own, values=own.values - offsets).moments(weighting.variance)[0]
    precisions = weighting.scales(own.known) ** 2 / weighting.typical
    return means * precisions, precisions

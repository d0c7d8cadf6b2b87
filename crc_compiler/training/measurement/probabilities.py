"""The logistic function σ, averaged over a Gaussian score, and its derivatives in the score's mean z.

    F(z, s)  =  E σ(z + s·ε)  =  E Φ((z − λ)/s),      for a standard normal ε and a standard logistic λ.

For a small s the left form is smooth, and Gauss–Hermite quadrature takes it. For a large s it is nearly a
step, and the trapezoid rule takes the right form. Either is within 1e-9.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from crc_compiler.arrays import Array

_SMALL = 1.3
_TAIL = (12.0, 4.0)  # the score from which F is under 1e-5, and the deviations that add to it
_NORMAL_NODES, _NORMAL_WEIGHTS = special.roots_hermitenorm(32)
_LOGISTIC_NODES = 0.75 * np.arange(-40, 41)
_LOGISTIC_WEIGHTS = special.expit(_LOGISTIC_NODES) * special.expit(-_LOGISTIC_NODES)


def mean_logistic(scores: Array, deviations: Array) -> Array:
    """F, by entry."""
    return with_derivatives(scores, deviations)[0]


def with_derivatives(scores: Array, deviations: Array) -> Array:
    """F, ∂F/∂z and ∂²F/∂z², along a new first axis."""
    found, deviations = _logistic(scores), np.broadcast_to(deviations, scores.shape)
    small, large = (deviations > 0) & (deviations <= _SMALL), deviations > _SMALL
    z, s = scores[small], deviations[small]
    pairs = zip(_NORMAL_NODES, _NORMAL_WEIGHTS / _NORMAL_WEIGHTS.sum(), strict=True)
    found[:, small] = sum(weight * _logistic(z + s * node) for node, weight in pairs)
    z, s = scores[large], deviations[large]
    pairs = zip(_LOGISTIC_NODES, _LOGISTIC_WEIGHTS / _LOGISTIC_WEIGHTS.sum(), strict=True)
    found[:, large] = sum(weight * _normal((z - node) / s) for node, weight in pairs)
    found[1:, large] /= [s, s**2]
    return found


def _logistic(x: Array) -> Array:
    value = special.expit(x)
    slope = value * (1 - value)
    return np.array([value, slope, slope * (1 - 2 * value)])


def _normal(x: Array) -> Array:
    density = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    return np.array([special.ndtr(x), density, -x * density])


def log_odds(scores: Array, variances: Array) -> tuple[Array, Array, Array]:
    """η = logit F, ∂η/∂z, and 2·(∂η/∂s²)/(∂η/∂z). Far in a tail, η goes on as a line."""
    deviations = np.sqrt(variances)
    near = np.minimum(np.abs(scores), _TAIL[0] + _TAIL[1] * deviations)
    value, slope, curvature = with_derivatives(-near, deviations)  # where F keeps its digits
    rate, sign = slope / (value * (1 - value)), np.where(scores < 0, -1.0, 1.0)
    # By the heat equation, 2·∂F/∂s² = ∂²F/∂z².
    return sign * (rate * (np.abs(scores) - near) - special.logit(value)), rate, -sign * curvature / slope

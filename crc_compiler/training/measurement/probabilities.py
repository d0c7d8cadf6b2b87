"""The logistic function σ, averaged over a Gaussian score.

    E σ(z + s·ε)  =  E Φ((z − λ)/s),      for a standard normal ε and a standard logistic λ.

For a small s the left side is smooth, and Gauss–Hermite quadrature takes it. For a large s it is nearly a
step, and the trapezoid rule takes the right side. Either is within 1e-9.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from crc_compiler.arrays import Array

_SMALL = 1.3
_NORMAL_NODES, _NORMAL_WEIGHTS = special.roots_hermitenorm(32)
_LOGISTIC_NODES = 0.75 * np.arange(-40, 41)
_LOGISTIC_WEIGHTS = special.expit(_LOGISTIC_NODES) * special.expit(-_LOGISTIC_NODES)


def mean_logistic(scores: Array, deviations: Array) -> Array:
    """E σ(score + deviation·ε), by entry."""
    found, deviations = special.expit(scores), np.broadcast_to(deviations, scores.shape)
    small, large = (deviations > 0) & (deviations <= _SMALL), deviations > _SMALL
    z, s = scores[small], deviations[small]
    pairs = zip(_NORMAL_NODES, _NORMAL_WEIGHTS / _NORMAL_WEIGHTS.sum(), strict=True)
    found[small] = sum(weight * special.expit(z + s * node) for node, weight in pairs)
    z, s = scores[large], deviations[large]
    pairs = zip(_LOGISTIC_NODES, _LOGISTIC_WEIGHTS / _LOGISTIC_WEIGHTS.sum(), strict=True)
    found[large] = sum(weight * special.ndtr((z - node) / s) for node, weight in pairs)
    return found

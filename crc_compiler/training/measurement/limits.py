"""A limit says on which side of a value a reading lies. The posterior takes the moments of that truncation.

Let the reading of entry j have the mean mⱼ and the variance σ² = Sⱼⱼ + Vⱼⱼ, and let e be −1 for an upper
limit and 1 for a lower one. With u = e·(mⱼ − limit)/σ and the inverse Mills ratio h = φ(u)/Φ(u),

    m ← m + e·h·S[:, j]/σ,      S ← S − h·(h + u)·S[:, j]·S[j, :]/σ².

That is exact for one limit in a row. Several are taken in turn, as in assumed density filtering.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from crc_compiler.arrays import Array

_FAR = 1e3  # deviations, beyond which h + u has no digits left


def mills_ratio(u: Array) -> Array:
    """φ(u)/Φ(u)."""
    return np.sqrt(2 / np.pi) / special.erfcx(-u / np.sqrt(2))


def truncated(
    m: Array, S: Array, values: Array, variances: Array, sides: Array
) -> tuple[Array, Array, Array]:
    """Each row's m and S given its limits too, and the logarithm of the limits' probability."""
    m, S, log_chances = m.copy(), S.copy(), np.zeros(len(m))
    for j in np.flatnonzero(sides.any(axis=0)):
        total = S[:, j, j] + variances[:, j]
        rows = np.flatnonzero((sides[:, j] != 0) & (total > 0))
        side, deviation = sides[rows, j], np.sqrt(total[rows])
        u = np.clip(side * (m[rows, j] - values[rows, j]) / deviation, -_FAR, _FAR)
        h, gain = mills_ratio(u), S[rows, j] / deviation[:, None]
        m[rows] += (side * h)[:, None] * gain
        S[rows] -= (h * (h + u))[:, None, None] * gain[:, :, None] * gain[:, None, :]
        log_chances[rows] += special.log_ndtr(u)
    return m, S, log_chances


def residual_moments(residuals: Array, variances: Array, sides: Array) -> tuple[Array, Array]:
    """E[r] and E[r²] of Gaussian residuals, where one with a side is only known to lie beyond its value."""
    rows = np.flatnonzero((sides != 0) & (variances > 0))
    side, deviation = sides[rows], np.sqrt(variances[rows])
    u = np.clip(-side * residuals[rows] / deviation, -_FAR, _FAR)
    means, squares, h = residuals.copy(), residuals**2, mills_ratio(u)
    means[rows], squares[rows] = side * h * deviation, (1 - h * u) * variances[rows]
    return means, squares

"""Score tests, by which the estimate takes a refinement only where the rows call for it."""

from __future__ import annotations

import numpy as np
from scipy import special

from crc_compiler.arrays import Array

_CHANCE = 0.002  # that any of the columns is significant by chance


def is_significant(terms: Array) -> Array:
    """Whether each column's sum differs from 0, by its sandwich standard error."""
    return exceeds_chance(terms.sum(axis=0), (terms**2).sum(axis=0))


def exceeds_chance(sums: Array, variances: Array) -> Array:
    """The same from the sums and their variances, with Bonferroni's correction."""
    least = -special.ndtri(_CHANCE / 2 / max(int(np.count_nonzero(variances)), 1))
    return np.abs(sums) > least * np.sqrt(variances)


def standard_score(gains: Array, weights: Array) -> float:
    """The rows' mean gain, in standard errors."""
    mean = np.average(gains, weights=weights)
    error = np.linalg.norm(weights * (gains - mean)) / weights.sum()
    return float(mean / error) if error else 0.0

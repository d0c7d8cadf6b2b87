"""BFGS with a weak Wolfe line search by bisection, which needs no finite value outside the domain.

    H ← (I − ρ·s·yᵀ)·H·(I − ρ·y·sᵀ) + ρ·s·sᵀ,    ρ = 1/(yᵀs),

for the step s and the change y of the gradient. scipy's line search interpolates, and fails at an ∞.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from crc_compiler.arrays import Array

Function = Callable[[Array], tuple[float, Array]]  # a point to its value and gradient

_ARMIJO, _WOLFE = 1e-4, 0.9
_ROUNDING = 1e-14  # of a value; near the minimum only the slope still shows progress
_TRIALS = 60
_STEPS, _STEPS_AN_UNKNOWN = 150, 10
_SETTLED = 1e-20  # the relative decrement at which to stop


def bfgs(function: Function, x: Array, farthest: float) -> tuple[Array, Array]:
    """A proposal for the minimiser from a feasible x, and the estimate H of the inverse Hessian there."""
    value, gradient = function(x)
    inverse = np.eye(len(x))
    for _ in range(_STEPS + _STEPS_AN_UNKNOWN * len(x)):
        direction = -inverse @ gradient
        slope = float(gradient @ direction)
        if not _SETTLED * (1 + abs(value)) < -slope < np.inf or np.abs(x).max() > farthest:
            break
        length = _line_search(function, x, direction, value, slope)
        step = length * direction
        x, before = x + step, gradient
        value, gradient = function(x)
        change = gradient - before
        if not change @ step > 0:
            break
        projection = np.eye(len(x)) - np.outer(step, change) / (change @ step)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (change @ step)
    return x, inverse


def _line_search(function: Function, x: Array, direction: Array, value: float, slope: float) -> float:
    """A length that meets the weak Wolfe conditions, or else the longest that is known to descend."""
    low, high, length = 0.0, np.inf, 1.0
    for _ in range(_TRIALS):
        height, gradient = function(x + length * direction)
        if not height <= value + _ARMIJO * length * slope + _ROUNDING * abs(value):
            high = length
        elif gradient @ direction < _WOLFE * slope:
            low = length
        else:
            return length
        length = 2 * low if high == np.inf else (low + high) / 2
    return low

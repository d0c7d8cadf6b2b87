"""A line search for convex functions that may be infinite, to the strong Wolfe condition |φ′(t)| ≤ c·|φ′(0)|.

Between two trials, φ′ is taken to be constant, then to rise linearly, then to be constant again, with the
rise centred where the two tangents cross. That is exact for a parabola and for a kink.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
CURVATURE = 0.5  # Wolfe's c
_GROWTH = 4.0
_BACKTRACK = 0.2  # from a trial outside the domain
_TRIALS = 60
_ROUNDING = 1e-13  # of the value


@dataclass(frozen=True)
class Trial(Generic[T]):
    """The function at one step length."""

    length: float
    value: float
    slope: float
    state: T


def _between(low: Trial, high: Trial) -> float:
    span, rise = high.length - low.length, high.slope - low.slope
    if not np.isfinite(high.value + high.slope):
        return low.length + _BACKTRACK * span
    crossing = (low.value - high.value + high.slope * span) / rise if rise > 0 else 0.0
    if not 0 < crossing < span:  # rounding error has swamped the values
        crossing = span / 2
    half = min(crossing, span - crossing)
    return low.length + crossing - half + 2 * half * (-low.slope / rise if rise > 0 else 0.5)


def line_search(trial_at: Callable[[float], Trial[T]], start: Trial[T]) -> Trial[T]:
    """A trial that meets the condition, or else the furthest at which the function still fell."""
    low, high, length = start, None, 1.0
    ceiling, flat = start.value + _ROUNDING * abs(start.value), CURVATURE * abs(start.slope)
    short: list[bool] = []  # whether each trial fell short of the minimum
    for _ in range(_TRIALS):
        trial = trial_at(length)
        finite = np.isfinite(trial.value + trial.slope)
        if finite and abs(trial.slope) <= flat and trial.value <= ceiling:
            return trial
        short.append(bool(finite and trial.slope < 0))
        low, high = (trial, high) if short[-1] else (low, trial)
        if high is None:
            length *= _GROWTH
            continue
        # Interpolation that keeps moving the same end is creeping, so bisect, in the logarithm if possible.
        middle = np.sqrt(low.length * high.length) or _BACKTRACK * high.length
        length = _between(low, high)
        if short[-2:] == [short[-1]] * 2:
            length = min(length, middle) if low is start else middle
        if not low.length < length < high.length:
            length = middle
        if not low.length < length < high.length:
            break
    return low

"""Anderson's acceleration of an iteration x ← step(x).

The next point is the affine combination of the last results whose residuals, step(x) − x, cancel best.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crc_compiler.arrays import Array

_MEMORY = 10  # steps that are combined
_MOST_GROWTH = 3.0  # of a residual over the one before, from which the method starts again


class Metric:
    """How changes are measured at a point, and how far it may be extrapolated."""

    def scaled(self, change: Array) -> Array:
        """In units in which its entries count alike."""
        return change

    def size(self, change: Array) -> float:
        return float(np.abs(self.scaled(change)).max())

    def allowed(self, jump: Array) -> float:
        """The share of a jump that may be taken."""
        return 1.0


@dataclass(frozen=True)
class Anderson:
    """`metric_at` gives None for a point from which the iteration cannot go on."""

    metric_at: Callable[[Array], Metric | None]
    tolerance: float
    most_steps: int
    deadline: float = np.inf

    def solve(self, step: Callable[[Array], Array], point: Array) -> tuple[Array, float]:
        """The best point, and the size of its residual; 0 if that is within the tolerance."""
        history: list[tuple[Array, Array]] = []
        shortest, previous, best = np.inf, np.inf, point
        for _ in range(self.most_steps):
            result = step(point)
            if (metric := self.metric_at(result)) is None:
                break
            length = metric.size(result - point)
            if length <= self.tolerance:
                return result, 0.0
            if length < shortest:
                shortest, best = length, result
            if time.monotonic() > self.deadline:
                break
            if len(history) > 1 and length > _MOST_GROWTH * previous:
                point, history = history[-1][0], []
                continue
            previous = length
            # Each residual keeps its own point's metric. In a fixed one, a variance of 0 would be a root.
            history = [*history[-_MEMORY:], (result, metric.scaled(result - point).ravel())]
            point = _extrapolated(history, metric)
        return best, shortest


def _extrapolated(history: list[tuple[Array, Array]], metric: Metric) -> Array:
    results, residuals = map(np.array, zip(*history, strict=True))
    shares = np.linalg.lstsq(np.diff(residuals, axis=0).T, residuals[-1], rcond=1e-10)[0]
    jump = -np.tensordot(shares, np.diff(results, axis=0), 1)
    return results[-1] + metric.allowed(jump) * jump

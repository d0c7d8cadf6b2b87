"""The maximum of a few values hₖ, smoothed by the method of multipliers (Bertsekas's, for minimax problems).

With the dual variables θ̄ of the last outer iteration and a smoothing μ, its augmented Lagrangian is

    max over θ in the simplex of  Σ θₖ·hₖ − μ/2·‖θ − θ̄‖²,    so  θ = project(θ̄ + h/μ).

With A the values whose θₖ is positive, the smoothing adds (1/μ)·Σ over A of (∇hₖ − mean)(∇hₖ − mean)ᵀ
to the Hessian. Whatever θ is, the same mixture of tangents lies under the exact maximum.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.arrays import Array

_WHOLE: Array = np.ones((1, 1, 1))  # the dual variable of a single branch


def project_on_simplex(y: Array) -> Array:
    """The projection along the first axis (Michelot's algorithm)."""
    y = y - y.max(axis=0)
    count = y[0].size
    candidates = np.flatnonzero(y > -1)
    values, columns = y.ravel()[candidates], candidates % count
    while True:
        with np.errstate(divide="ignore"):  # a column of NaN has no candidate
            level = (np.bincount(columns, values, count) - 1) / np.bincount(columns, minlength=count)
        if (remaining := values > level[columns]).all():
            y -= level.reshape(y.shape[1:])
            return np.maximum(y, 0, out=y)
        values, columns = values[remaining], columns[remaining]


class SmoothedMaximum:
    """The augmented Lagrangian of the maximum of `values` along their first axis."""

    def __init__(self, values: Array, before: Array | None, smoothing: Any):
        self.values, self.smoothing = values, smoothing
        if len(values) == 1:
            self.duals, self.value = _WHOLE, values[0]
            return
        if len(values) == 2:  # so that a tiny θ₂ keeps its digits
            start = 0.5 if before is None else before[1]
            self.duals, lead = np.empty(values.shape), values[1] - values[0]
            second = np.minimum(np.maximum(start + lead * (0.5 / smoothing), 0), 1, out=self.duals[1])
            np.subtract(1, second, out=self.duals[0])
            self.value = values[0] + second * lead - smoothing * (second - start) ** 2
            return
        start = 1 / len(values) if before is None else before
        self.duals = project_on_simplex(start + values / smoothing)
        self.value = (self.duals * values - smoothing / 2 * (self.duals - start) ** 2).sum(axis=0)

    def mix(self, parts: Any) -> Any:
        """Σ θₖ·partsₖ."""
        if len(parts) == 1:
            return parts[0]
        total = None
        for k, part in enumerate(parts):
            if not (isinstance(part, float) and part == 0):
                total = self.duals[k] * part if total is None else total + self.duals[k] * part
        return np.zeros(self.duals.shape[1:]) if total is None else total

    def curvature(self, one: list[Any], other: list[Any]) -> Any:
        """The second derivative that the smoothing adds, from the values' slopes in two directions."""
        if len(one) == 1:
            return 0.0
        active = self.duals > 0
        if len(one) == 2:
            return (active[0] & active[1]) * (
                (one[1] - one[0]) * (other[1] - other[0]) / (2 * self.smoothing)
            )
        first, second = stacked(one, active.shape[1:]), stacked(other, active.shape[1:])
        count = active.sum(axis=0)
        first, second = (slopes - (active * slopes).sum(axis=0) / count for slopes in (first, second))
        return (active * first * second).sum(axis=0) / self.smoothing

    @cached_property
    def exact(self) -> Array:
        return self.values.max(axis=0)

    @cached_property
    def slack(self) -> Array:
        """How far the mixture of tangents lies under the maximum."""
        return self.mix(self.exact - self.values)

    @property
    def margin(self) -> Array:
        """By how much the largest value exceeds the next, in smoothings. Under 1, the kink is smoothed."""
        if len(self.values) == 1:
            return np.full(self.values.shape[1:], np.inf)
        first, second = self.values[0], -np.inf
        for value in self.values[1:]:
            first, second = np.maximum(first, value), np.maximum(second, np.minimum(first, value))
        return (first - second) / self.smoothing


def stacked(parts: list[Any], shape: tuple[int, ...]) -> Array:
    """Arrays or numbers, along a new first axis."""
    found = np.empty((len(parts), *shape))
    for row, part in zip(found, parts, strict=True):
        row[...] = part
    return found

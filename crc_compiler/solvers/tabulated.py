"""A function of one number that has no pieces, such as a risk's regularizer along a ray, as a table."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers.pieces import Oracle
from crc_compiler.solvers.scalar import Smoothed

_TABLE = np.exp(5e-5 * np.sinh(np.linspace(-13, 13, 401)))  # from 1e-5 to 6e4, and densest at 1


@dataclass(frozen=True)
class Tabulated:
    """A rising function of t ≥ 0 that is dear to evaluate. Slopes are interpolated, densely near a centre.

    The centre is its multiplier: each round moves it to the last argument.
    """

    oracle: Oracle
    size: float
    _tables: dict[float, tuple[Array, ...]] = field(default_factory=dict)
    high, slopes, kinks, largest_jump = np.inf, (-np.inf, np.inf), (), 0.0

    def split(self) -> tuple[Tabulated, None]:
        return self, None

    def table(self, centre: float) -> tuple[Array, ...]:
        """Points, and the values, slopes and tangents' intercepts there."""
        if centre not in self._tables:
            points = np.append(0, centre * _TABLE)
            values, slopes = (np.broadcast_to(a[:, 0], len(points)) for a in self.oracle(points[:, None]))
            finite = np.isfinite(values) & np.isfinite(slopes)
            points, values, slopes = points[finite], values[finite], slopes[finite]
            rising = np.maximum.accumulate(slopes)
            areas = np.append(0, np.cumsum(np.diff(points) * (rising[1:] + rising[:-1]) / 2))
            middle = np.abs(points - centre).argmin()
            self._tables.clear()
            self._tables[centre] = (
                points,
                areas - areas[middle] + values[middle],
                rising,
                values - slopes * points,
            )
        return self._tables[centre]

    def smooth(self, t: Array, multipliers: Any, stiffness: Any, band: Any) -> Smoothed:
        points, values, slopes, intercepts = self.table(multipliers or self.size)
        i = np.clip(np.searchsorted(points, t) - 1, 0, len(points) - 2)
        slope = np.interp(t, points, slopes)
        value = values[i] + (t - points[i]) * (slopes[i] + slope) / 2
        intercept = np.interp(t, points, intercepts)  # a mixture of two tangents
        return _Interpolated(
            value=np.where(t > points[-1], np.inf, value),
            slope=slope,
            intercept=intercept,
            curvature=(slopes[i + 1] - slopes[i]) / (points[i + 1] - points[i]),
            slack=np.abs(value - intercept - slope * t),
            multipliers=float(t.max()) or self.size,
            margin=np.full(t.shape, np.inf),
            snapped=t,
        )

    def conjugate(self, y: Array) -> Array:
        """An upper bound, from the tangents at hand."""
        _, _, slopes, intercepts = self.table(next(iter(self._tables), self.size))
        return np.interp(y, slopes, -intercepts, right=np.inf)


@dataclass
class _Interpolated:
    value: Array
    slope: Array
    intercept: Array
    curvature: Array
    slack: Array
    multipliers: Any
    margin: Array
    snapped: Array

"""A function of one number that has no pieces and is costly to evaluate, such as a risk along a ray.

Its tangents are kept in a table, between whose points the slope is interpolated. Each round adds a few points
around the last argument, which is its multiplier. A mixture of two tangents lies under the exact function.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.resources import check_time
from crc_compiler.solvers.functions.branches import Oracle
from crc_compiler.solvers.functions.scalar import Smoothed

_FIRST_POINTS = np.array([0, 1e-3, 0.03, 0.3, 1, 3, 10, 1e2, 1e3, 1e5])  # in sizes of the argument
_BOUNDARY_TEST = 1e3
_SPACINGS = (1e-8, 0.3)  # the least and the most, relative to the centre


class TangentTable(NamedTuple):
    points: Array
    values: Array  # of the interpolant
    slopes: Array
    intercepts: Array  # of the tangents


@dataclass
class Tabulated:
    """A rising convex function of t ≥ 0."""

    oracle: Oracle
    size: float
    known: dict[float, tuple[float, float]] = field(default_factory=dict)  # each point's value and slope
    last: tuple[float, TangentTable] | None = None  # the centre and its table
    high, slopes, kinks, largest_jump = np.inf, (-np.inf, np.inf), (), 0.0
    is_steep = False

    def split(self) -> tuple[Tabulated, None]:
        return self, None

    @property
    def is_finite(self) -> bool:
        """Whether it has no boundary as far as the table reaches. A table cannot find one."""
        return bool(np.isfinite(self.oracle(np.full((1, 1), self.size * _BOUNDARY_TEST))[0]).all())

    def table(self, centre: float) -> TangentTable:
        """The table, with points around this centre that are about as far apart as it has moved."""
        if self.last is None:
            self._learn(np.append(self.size * _FIRST_POINTS, centre))
        elif self.last[0] == centre:
            return self.last[1]
        else:
            spacing = np.clip(abs(centre - self.last[0]) / centre / 4, *_SPACINGS)
            self._learn(centre * np.array([1 - spacing, 1, 1 + spacing]))
        points = np.array(sorted(self.known))
        values, slopes = np.array([self.known[point] for point in points]).T
        finite = np.isfinite(values) & np.isfinite(slopes)
        points, values, slopes = points[finite], values[finite], slopes[finite]
        rising = np.maximum.accumulate(slopes)
        areas = np.append(0, np.cumsum(np.diff(points) * (rising[1:] + rising[:-1]) / 2))
        middle = np.abs(points - centre).argmin()
        self.last = (
            centre,
            TangentTable(points, areas - areas[middle] + values[middle], rising, values - slopes * points),
        )
        return self.last[1]

    def _learn(self, points: Array) -> None:
        check_time()
        if len(points := np.setdiff1d(points, list(self.known))):
            values, slopes = (np.broadcast_to(a[:, 0], len(points)) for a in self.oracle(points[:, None]))
            self.known |= zip(points.tolist(), zip(values, slopes, strict=True), strict=True)

    def smooth(self, t: Array, multipliers: Any, stiffness: Any, band: Any) -> Smoothed:
        points, values, slopes, intercepts = self.table(multipliers or self.size)
        i = np.clip(np.searchsorted(points, t) - 1, 0, len(points) - 2)
        slope, intercept = np.interp(t, points, slopes), np.interp(t, points, intercepts)
        value = values[i] + (t - points[i]) * (slopes[i] + slope) / 2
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
        table = self.table(self.last[0] if self.last else self.size)
        return np.interp(y, table.slopes, -table.intercepts, right=np.inf)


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

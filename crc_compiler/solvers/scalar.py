"""Convex functions of one number, and their smoothing by the method of multipliers.

A function with finitely many kinks is the maximum of its *branches* hₖ: each stretch between two kinks,
continued by its end tangents. With shares θ̄ from the round before and a smoothing μ, the augmented
Lagrangian of that maximum is (Bertsekas's method of multipliers for minimax problems)

    max over θ in the simplex of  Σ θₖ·hₖ(t) − μ/2·‖θ − θ̄‖²,    so  θ = project(θ̄ + h(t)/μ).

A *wall*, where the domain [low, high] ends, has a multiplier λ̄ and a stiffness σ:

    λ = σ·(q − clip(q, low, high))  with  q = t + λ̄/σ,    and the value  (λ² − λ̄²)/2σ.

Whatever θ and λ are, the same mixture of tangents lies under the exact function. All arrays have the shape
(rows, entries), or broadcast to it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from crc_compiler.arrays import Array, multiply

Oracle = Callable[[Array], tuple[Array, Array]]  # points to their values and slopes
_DIFFERENCE = 1e-6  # the relative step over which an oracle's curvature is measured
_SMOOTH = 1e-10  # a relative jump in slope that is only rounding
_FAR = 1e9  # in sizes of the argument: where a slope is taken to have reached its limit
_WHOLE = np.ones((1, 1, 1))  # the share of a single branch
_TABLE = np.exp(5e-5 * np.sinh(np.linspace(-13, 13, 401)))  # from 1e-5 to 6e4, and densest at 1


class Tangent(NamedTuple):
    """A function's value at t, and the line intercept + slope·t that touches it there."""

    value: Any
    slope: Any
    intercept: Any


@dataclass(frozen=True)
class Piece:
    """A smooth function on [low, high]: c₀ + c₁t + c₂t², or else an oracle."""

    low: Any
    high: Any
    coefficients: tuple[Any, Any, Any] = (0.0, 0.0, 0.0)
    oracle: Oracle | None = None
    size: Any = 1.0  # of a typical argument

    @cached_property
    def degree(self) -> float:
        """Of the polynomial; ∞ for an oracle."""
        _, linear, square = self.coefficients
        return np.inf if self.oracle else 2 if np.any(square) else int(np.any(linear))

    def tangent(self, t: Array) -> Tangent:
        if self.oracle:
            value, slope = self.oracle(t)
            return Tangent(value, slope, value - multiply(slope, t))
        constant, linear, square = self.coefficients
        if self.degree == 2:
            rise = square * t
            slope = linear + rise
            return Tangent(constant + slope * t, slope + rise, constant - rise * t)
        return (
            Tangent(constant + linear * t, linear, constant)
            if self.degree
            else Tangent(constant, 0.0, constant)
        )

    def curvature(self, t: Array, slope: Array) -> Any:
        if not self.oracle:
            return 2 * self.coefficients[2]
        # Step toward 0, since the domain may end just ahead.
        step = -np.copysign(_DIFFERENCE * (self.size + np.abs(t)), t)
        found = (self.oracle(t + step)[1] - slope) / step
        return np.where((found > 0) & (found < np.inf), found, 0.0)

    def at(self, end: Any) -> Tangent:
        """The tangent at an end, or far out where the piece has none."""
        return self.tangent(np.atleast_2d(np.where(np.isinf(end), np.sign(end) * _FAR * self.size, end)))

    def continuation(self, end: Any, low: Any, high: Any) -> Piece:
        """The tangent at an end as a piece of its own; ∞ if the function is infinitely steep there."""
        with np.errstate(all="ignore"):
            _, slope, intercept = self.at(end)
        if np.isfinite(slope + intercept).all():
            return Piece(low, high, (intercept, slope, 0.0))
        return Piece(low, high, (np.inf, 0.0, 0.0))


@dataclass(frozen=True)
class Branch:
    """A differentiable convex function on the whole line."""

    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, pieces: list[Piece]) -> Branch:
        """Pieces that join smoothly, continued by their end tangents."""
        first, last = pieces[0], pieces[-1]
        if first is last and first.degree < 2:
            return cls((first,))
        if np.isfinite(first.low).any():
            pieces = [first.continuation(first.low, -np.inf, first.low), *pieces]
        if np.isfinite(last.high).any():
            pieces = [*pieces, last.continuation(last.high, last.high, np.inf)]
        return cls(tuple(pieces))

    @cached_property
    def degree(self) -> float:
        return max(piece.degree for piece in self.pieces)

    @cached_property
    def slopes(self) -> tuple[Any, Any]:
        """The slopes far to the left and far to the right."""
        with np.errstate(all="ignore"):
            return self.pieces[0].at(-np.inf).slope, self.pieces[-1].at(np.inf).slope

    def tangent(self, t: Array) -> Tangent:
        found = self.pieces[0].tangent(t)
        for piece in self.pieces[1:]:
            inside = t >= piece.low
            found = Tangent(*map(np.where, [inside] * 3, piece.tangent(t), found))
        return found

    def curvature(self, t: Array, slope: Array) -> Any:
        found = self.pieces[0].curvature(t, slope)
        for piece in self.pieces[1:]:
            found = np.where(t >= piece.low, piece.curvature(t, slope), found)
        return found


def project_on_simplex(y: Array) -> Array:
    """The nearest shares, along the first axis (Michelot's algorithm)."""
    y = y - y.max(axis=0)
    active = y > -1
    while True:
        level = (np.where(active, y, 0).sum(axis=0) - 1) / active.sum(axis=0)
        remaining = active & (y > level)
        if np.count_nonzero(remaining) == np.count_nonzero(active):
            return np.maximum(y - level, 0)
        active = remaining


class SoftMaximum:
    """The augmented Lagrangian of the maximum of `values` along their first axis."""

    def __init__(self, values: Array, before: Array | None, smoothing: Any):
        self.values, self.smoothing = values, smoothing
        if len(values) == 1:
            self.shares, self.value = _WHOLE, values[0]
            return
        if len(values) == 2:  # so that a tiny share of the second keeps its digits
            start = 0.5 if before is None else before[1]
            self.shares, lead = np.empty(values.shape), values[1] - values[0]
            second = np.minimum(np.maximum(start + lead * (0.5 / smoothing), 0), 1, out=self.shares[1])
            np.subtract(1, second, out=self.shares[0])
            self.value = values[0] + second * lead - smoothing * (second - start) ** 2
            return
        start = 1 / len(values) if before is None else before
        self.shares = project_on_simplex(start + values / smoothing)
        self.value = (self.shares * values - smoothing / 2 * (self.shares - start) ** 2).sum(axis=0)

    def mix(self, parts: Any) -> Any:
        """Σ θₖ·partsₖ."""
        if len(parts) == 1:
            return parts[0]
        total = None
        for k, part in enumerate(parts):
            if not (isinstance(part, float) and part == 0):
                total = self.shares[k] * part if total is None else total + self.shares[k] * part
        return np.zeros(self.shares.shape[1:]) if total is None else total

    def bending(self, one: list[Any], other: list[Any]) -> Any:
        """The second derivative that the rounding adds, from the values' slopes in two directions."""
        if len(one) == 1:
            return 0.0
        active = self.shares > 0
        if len(one) == 2:
            return (active[0] & active[1]) * ((one[1] - one[0]) * (other[1] - other[0]) / (2 * self.smoothing))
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
        """By how much the largest value exceeds the next, in smoothings. Under 1, the kink is rounded."""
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


class Smoothed(Protocol):
    """A function of one number near t. The line intercept + slope·t lies under the exact function."""

    value: Array
    slope: Array

    @property
    def intercept(self) -> Array: ...

    @property
    def curvature(self) -> Array: ...

    @property
    def slack(self) -> Array:
        """What the line falls short by at t."""

    @property
    def multipliers(self) -> Any:
        """Those of the next round."""

    @property
    def margin(self) -> Array:
        """The distance to a kink or a wall, as a multiple of the width that is rounded."""

    @property
    def snapped(self) -> Array:
        """t, moved onto a kink or a wall that holds it."""


@dataclass(frozen=True)
class Piecewise:
    """Adjoining smooth pieces, and ∞ outside [low, high]. `oracle_conjugate` serves if any is an oracle."""

    pieces: tuple[Piece, ...]
    low: Any = -np.inf
    high: Any = np.inf
    oracle_conjugate: Callable[[Array], Array] | None = None

    @cached_property
    def jumps(self) -> list[Any]:
        """Of the slope, between each piece and the next."""
        found = []
        for left, right in pairwise(self.pieces):
            before, after = left.at(left.high).slope, right.at(right.low).slope
            jump = np.asarray(after - before)
            found.append(np.where(jump > _SMOOTH * (np.abs(before) + np.abs(after)) + 1e-15, jump, 0.0))
        return found

    @cached_property
    def kinks(self) -> list[Any]:
        return [piece.high for piece, jump in zip(self.pieces, self.jumps, strict=False) if jump.any()]

    @cached_property
    def branches(self) -> list[Branch]:
        runs = [[self.pieces[0]]]
        for piece, jump in zip(self.pieces[1:], self.jumps, strict=True):
            if jump.any():
                runs.append([])
            runs[-1].append(piece)
        return [Branch.of(run) for run in runs]

    @cached_property
    def largest_jump(self) -> Any:
        jump = reduce(np.maximum, self.jumps, np.zeros((1, 1)))
        return np.where(jump > 0, jump, 1.0)

    @cached_property
    def modulus(self) -> Any:
        """Of strong convexity."""
        return 2 * reduce(np.minimum, (piece.coefficients[2] for piece in self.pieces))

    @cached_property
    def has_walls(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def split(self) -> tuple[Piecewise, Piecewise | None]:
        """The function continued past its walls, and the indicator of its domain if it has any."""
        if not self.has_walls:
            return self, None
        indicator = Piecewise((Piece(self.low, self.high),), self.low, self.high)
        return replace(self, low=-np.inf, high=np.inf), indicator

    def smooth(self, t: Array, multipliers: Any, stiffness: Any, band: Any) -> SmoothedPieces:
        """`stiffness` is the curvature of a rounded kink or wall; `band` counts as near a wall."""
        return SmoothedPieces(self, t, multipliers or (None, 0.0), stiffness, band)

    @cached_property
    def slopes(self) -> tuple[Any, Any]:
        """The ends of the conjugate's domain."""
        ends = []
        for piece, end, sign in ((self.pieces[0], self.low, -1), (self.pieces[-1], self.high, 1)):
            with np.errstate(all="ignore"):
                slope = piece.at(sign * np.inf).slope
            endless = np.isfinite(end) | (np.asarray(piece.coefficients[2]) > 0) | np.isnan(slope)
            ends.append(np.where(endless, sign * np.inf, slope))
        return ends[0], ends[1]

    def conjugate(self, y: Array) -> Array:
        """sup y·t − h(t), which on each quadratic piece is at the vertex or an end."""
        if self.oracle_conjugate:
            return self.oracle_conjugate(y)
        found = []
        for piece in self.pieces:
            constant, linear, square = piece.coefficients
            tilt = y - linear
            with np.errstate(divide="ignore", invalid="ignore"):
                t = np.clip(np.where(tilt == 0, 0.0, tilt / (2 * square + 0.0)), piece.low, piece.high)
                found.append(np.where(np.isinf(t), np.inf, (tilt - square * t) * t - constant))
        return reduce(np.maximum, found)


class SmoothedPieces:
    """The `Smoothed` of a piecewise function."""

    def __init__(self, function: Piecewise, t: Array, multipliers: Any, stiffness: Any, band: Any):
        shares, force = multipliers
        self.function, self.t, self.stiffness, self.band = function, t, stiffness, band
        self.tangents = [branch.tangent(t) for branch in function.branches]
        values = [tangent.value for tangent in self.tangents]
        shape = np.broadcast(t, *values[:31]).shape
        smoothing = function.largest_jump**2 / (2 * stiffness) if len(values) > 1 else 1.0
        self.maximum = SoftMaximum(stacked(values, shape), shares, smoothing)
        self.value = self.maximum.value
        self.slope = self.maximum.mix([tangent.slope for tangent in self.tangents])
        if np.shape(self.slope) != shape:
            self.slope = self.slope + np.zeros(shape)
        self.force, self.inside = 0.0, t
        if function.has_walls:
            pushed = t + force / stiffness
            self.inside = np.clip(pushed, function.low, function.high)
            self.force = np.where(self.inside == pushed, 0.0, force + stiffness * (t - self.inside))
            self.value = self.value + (self.force**2 - force**2) / (2 * stiffness)
            self.slope = self.slope + self.force

    @property
    def intercept(self) -> Array:
        return self.maximum.mix([tangent.intercept for tangent in self.tangents]) - self.force * self.inside

    @property
    def curvature(self) -> Array:
        pairs = zip(self.function.branches, self.tangents, strict=True)
        found = self.maximum.mix([branch.curvature(self.t, tangent.slope) for branch, tangent in pairs])
        slopes = [tangent.slope for tangent in self.tangents]
        found = found + self.maximum.bending(slopes, slopes)
        if self.function.has_walls:
            found = found + self.stiffness * (self.force != 0)
        return found + np.zeros(self.value.shape)

    @property
    def slack(self) -> Array:
        if not self.function.has_walls:
            return self.maximum.slack
        return self.maximum.slack + np.abs(self.force * (self.t - self.inside))

    @property
    def multipliers(self) -> Any:
        return self.maximum.shares, self.force

    @property
    def margin(self) -> Array:
        room = np.minimum(self.t - self.function.low, self.function.high - self.t)
        return np.minimum(self.maximum.margin, np.maximum(room, 0) / self.band)

    def stopped(self, step: Array) -> Array:
        """The step, cut short in each entry where it would first reach a kink or a wall that is not yet felt."""
        felt = (self.force != 0) | (np.count_nonzero(self.maximum.shares, axis=0) > 1)
        end = self.t + step
        for place in (*self.function.kinks, self.function.low, self.function.high):
            end = np.where(((self.t - place) * (end - place) < 0) & ~felt, place, end)
        return end - self.t

    @property
    def snapped(self) -> Array:
        t, active = np.where(self.force != 0, self.inside, self.t), self.maximum.shares > 0
        for k, kink in enumerate(self.function.kinks):
            t = np.where(active[k] & active[k + 1], kink, t)
        return np.clip(t, self.function.low, self.function.high)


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


@dataclass(frozen=True)
class _Interpolated:
    value: Array
    slope: Array
    intercept: Array
    curvature: Array
    slack: Array
    multipliers: Any
    margin: Array
    snapped: Array

"""Convex functions of one number, and their smoothing by the method of multipliers.

A function with finitely many kinks is the maximum of its branches (see `branches` and `maximum`). A boundary,
where the domain [low, high] ends, has a multiplier λ̄ and a stiffness σ:

    λ = σ·(q − clip(q, low, high))  with  q = t + λ̄/σ,    and the value  (λ² − λ̄²)/2σ.

All arrays have the shape (rows, entries), or broadcast to it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.branches import Branch, NumericPiece
from crc_compiler.solvers.functions.maximum import SmoothedMaximum, stacked

_SMOOTH = 1e-10  # a relative jump in slope that is only rounding error


class Smoothed(Protocol):
    """A function of one number near t. intercept + slope·t is a minorant of the exact function."""

    value: Array
    slope: Array

    @property
    def intercept(self) -> Array: ...

    @property
    def curvature(self) -> Array: ...

    @property
    def slack(self) -> Array:
        """What the minorant falls short by at t."""

    @property
    def multipliers(self) -> Any:
        """Those of the next round."""

    @property
    def margin(self) -> Array:
        """The distance to a kink or a domain boundary, as a multiple of the smoothing."""

    @property
    def snapped(self) -> Array:
        """t, moved onto a kink or a domain boundary that holds it."""


@dataclass(frozen=True)
class Piecewise:
    """Adjoining smooth pieces, and ∞ outside [low, high]. `oracle_conjugate` serves if any is an oracle."""

    pieces: tuple[NumericPiece, ...]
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
    def has_boundary(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @cached_property
    def is_steep(self) -> bool:
        """Whether its slope is infinite at a domain boundary, so that no tangent continues it there."""
        return any(
            np.isinf(piece.coefficients[0]).any() for branch in self.branches for piece in branch.pieces
        )

    def split(self) -> tuple[Piecewise, Piecewise | None]:
        """The function continued past its boundaries, and the indicator of its domain if it has any."""
        if not self.has_boundary:
            return self, None
        indicator = Piecewise((NumericPiece(self.low, self.high),), self.low, self.high)
        return replace(self, low=-np.inf, high=np.inf), indicator

    def smooth(self, t: Array, multipliers: Any, stiffness: Any, band: Any) -> SmoothedPieces:
        """`stiffness` is the curvature of a smoothed kink or boundary; `band` counts as near a boundary."""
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
        duals, boundary_dual = multipliers
        self.function, self.t, self.stiffness, self.band = function, t, stiffness, band
        self.tangents = [branch.tangent(t) for branch in function.branches]
        values = [tangent.value for tangent in self.tangents]
        shape = np.broadcast(t, *values[:31]).shape
        smoothing = function.largest_jump**2 / (2 * stiffness) if len(values) > 1 else 1.0
        self.maximum = SmoothedMaximum(stacked(values, shape), duals, smoothing)
        self.value = self.maximum.value
        self.slope = self.maximum.mix([tangent.slope for tangent in self.tangents])
        if np.shape(self.slope) != shape:
            self.slope = self.slope + np.zeros(shape)
        self.boundary_dual: Any = 0.0
        self.inside = t
        if function.has_boundary:
            shifted = t + boundary_dual / stiffness
            self.inside = np.clip(shifted, function.low, function.high)
            self.boundary_dual = np.where(
                self.inside == shifted, 0.0, boundary_dual + stiffness * (t - self.inside)
            )
            self.value = self.value + (self.boundary_dual**2 - boundary_dual**2) / (2 * stiffness)
            self.slope = self.slope + self.boundary_dual

    @property
    def intercept(self) -> Array:
        return (
            self.maximum.mix([tangent.intercept for tangent in self.tangents])
            - self.boundary_dual * self.inside
        )

    @property
    def curvature(self) -> Array:
        pairs = zip(self.function.branches, self.tangents, strict=True)
        found = self.maximum.mix([branch.curvature(self.t, tangent.slope) for branch, tangent in pairs])
        slopes = [tangent.slope for tangent in self.tangents]
        found = found + self.maximum.curvature(slopes, slopes)
        if self.function.has_boundary:
            found = found + self.stiffness * (self.boundary_dual != 0)
        return found + np.zeros(self.value.shape)

    @property
    def slack(self) -> Array:
        if not self.function.has_boundary:
            return self.maximum.slack
        return self.maximum.slack + np.abs(self.boundary_dual * (self.t - self.inside))

    @property
    def multipliers(self) -> Any:
        return self.maximum.duals, self.boundary_dual

    @property
    def margin(self) -> Array:
        room = np.minimum(self.t - self.function.low, self.function.high - self.t)
        return np.minimum(self.maximum.margin, np.maximum(room, 0) / self.band)

    def stopped(self, step: Array) -> Array:
        """The step, cut short in each entry at the first kink or boundary that is not yet felt."""
        felt = (self.boundary_dual != 0) | (np.count_nonzero(self.maximum.duals, axis=0) > 1)
        end = self.t + step
        for place in (*self.function.kinks, self.function.low, self.function.high):
            end = np.where(((self.t - place) * (end - place) < 0) & ~felt, place, end)
        return end - self.t

    @property
    def snapped(self) -> Array:
        t, active = np.where(self.boundary_dual != 0, self.inside, self.t), self.maximum.duals > 0
        for k, kink in enumerate(self.function.kinks):
            t = np.where(active[k] & active[k + 1], kink, t)
        return np.clip(t, self.function.low, self.function.high)

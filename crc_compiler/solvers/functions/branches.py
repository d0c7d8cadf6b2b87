"""Smooth pieces of a convex function of one number, and its *branches*.

A branch is a stretch between two kinks, continued by its end tangents. The function is their maximum.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array, multiply

Oracle = Callable[[Array], tuple[Array, Array]]  # points to their values and slopes
_DIFFERENCE = 1e-6  # the relative step over which an oracle's curvature is measured
_FAR = 1e9  # in sizes of the argument: where a slope is taken to have reached its limit


class Tangent(NamedTuple):
    """A function's value at t, and the line intercept + slope·t that touches it there."""

    value: Any
    slope: Any
    intercept: Any


@dataclass(frozen=True)
class NumericPiece:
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
        if self.oracle:
            return np.inf
        return 2 if np.any(square) else int(np.any(linear))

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

    def continuation(self, end: Any, low: Any, high: Any) -> NumericPiece:
        """The tangent at an end as a piece of its own; ∞ if the function is infinitely steep there."""
        with np.errstate(all="ignore"):
            _, slope, intercept = self.at(end)
        if np.isfinite(slope).all() and np.isfinite(intercept).all():
            return NumericPiece(low, high, (intercept, slope, 0.0))
        return NumericPiece(low, high, (np.inf, 0.0, 0.0))


@dataclass(frozen=True)
class Branch:
    """A differentiable convex function on the whole line."""

    pieces: tuple[NumericPiece, ...]

    @classmethod
    def of(cls, pieces: list[NumericPiece]) -> Branch:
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

"""A row's worst loss on its interval.

With the error e and the regularizer's values g₊ and g₋, the ends are t₊ = e + g₊ and t₋ = e − g₋, and the
row pays max(L(t₊), L(t₋)). That is the maximum of L's rising branches at t₊ and its falling ones at t₋, so
it is smoothed as any other maximum (see `maximum`).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.functions.branches import Branch, Tangent
from crc_compiler.solvers.functions.function import Formula
from crc_compiler.solvers.functions.maximum import SmoothedMaximum, stacked
from crc_compiler.solvers.functions.scalar import Piecewise

_ROUNDING = 1e-12


@dataclass(frozen=True)
class EndBranch:
    """A branch at one end. Where a branch that turns slopes the other way, it is held at `floor`."""

    branch: Branch
    side: int
    floor: float | None = None

    def tangent(self, t: Array) -> Tangent:
        found = self.branch.tangent(t)
        if self.floor is None:
            return found
        return Tangent(
            *map(np.where, [self.side * found.slope > 0] * 3, found, (self.floor, 0.0, self.floor))
        )

    def curvature(self, t: Array, slope: Array) -> Any:
        found = self.branch.curvature(t, slope)
        return found if self.floor is None else found * (slope != 0)


@dataclass(frozen=True)
class Loss:
    """L as a function of a row's error. `formula` and `pieces` make it from a block's own parameters."""

    formula: Callable[[Block], Formula]
    pieces: Callable[[Block], Piecewise] | None  # None if they are unknown, or L has a domain boundary
    sides: tuple[int, ...]  # the ends of the interval that can be the worse one
    floor: float  # the infimum
    attained: bool
    height: float  # what a typical error costs

    def value(self, block: Block, ends: list[Array]) -> Array:
        """Each row's worst loss, from the formula as the user wrote it."""
        formula = self.formula(block)
        worst = np.max([formula.value(end[:, None])[:, 0] for end in ends], axis=0)
        return np.where(np.isfinite(sum(ends)), worst, np.inf)

    def branches(self, block: Block) -> list[EndBranch]:
        assert self.pieces
        branches = self.pieces(block).branches
        if len(self.sides) == 1:
            return [EndBranch(branch, self.sides[0]) for branch in branches[:: self.sides[0]]]
        found = []
        for branch in branches:
            falls, rises = np.any(branch.slopes[0] < 0), np.any(branch.slopes[1] > 0)
            if falls and rises:
                found += [EndBranch(branch, side, self.floor) for side in self.sides]
            else:
                found.append(EndBranch(branch, -1 if falls else 1))
        return found


@dataclass(frozen=True)
class LossMinorant:
    """Each row's weighted loss is at least intercept + Σ slopes[side]·t[side], and at least its floor."""

    intercept: Array
    slopes: dict[int, Array]

    @property
    def in_error(self) -> Array:
        """The slope in e."""
        return sum(self.slopes.values())  # type: ignore[return-value]

    @property
    def in_regularizer(self) -> dict[int, Array]:
        """The slope in each side's g."""
        return {side: slope if side > 0 else -slope for side, slope in self.slopes.items()}

    def scaled(self, shares: Array, floors: Array) -> LossMinorant:
        """Its mixture with the floor."""
        slopes = {side: shares * slope for side, slope in self.slopes.items()}
        return LossMinorant(shares * self.intercept + (1 - shares) * floors, slopes)


class CurvatureFactors(NamedTuple):
    """The loss's Hessian as Σ aaᵀ, where each a = Σ coefficients[side]·∇t[side] belongs to one of `rows`."""

    rows: Array
    coefficients: dict[int, Array]

    def among(self, counted: Array) -> CurvatureFactors:
        """Those of the rows that are counted."""
        chosen = counted[self.rows]
        return CurvatureFactors(
            self.rows[chosen], {side: own[chosen] for side, own in self.coefficients.items()}
        )


class SmoothedLoss:
    """The rows' weighted losses near their ends."""

    def __init__(
        self,
        branches: list[EndBranch],
        ends: dict[int, Array],
        weight: Array,
        shares: Array | None,
        smoothing: Any,
    ):
        self.branches, self.weight = branches, weight
        self.ends = {side: end[:, None] for side, end in ends.items()}
        self.tangents = [branch.tangent(self.ends[branch.side]) for branch in branches]
        values = stacked([tangent.value for tangent in self.tangents], (len(weight), 1))
        self.maximum = SmoothedMaximum(values, shares, smoothing)
        self.value = self._total(self.maximum.value)
        slopes = [tangent.slope for tangent in self.tangents]
        self.slopes = {side: self._weighted(self._at(side, slopes)) for side in ends}

    @cached_property
    def minorant(self) -> LossMinorant:
        return LossMinorant(self._weighted([tangent.intercept for tangent in self.tangents]), self.slopes)

    @cached_property
    def exact(self) -> float:
        return self._total(self.maximum.exact)

    @cached_property
    def slack(self) -> float:
        return self._total(self.maximum.slack)

    @property
    def margin(self) -> Array:
        """Each row's distance from a kink, as a multiple of the width that is rounded."""
        margin = self.maximum.margin[:, 0]
        if (
            len(self.branches) == 2 and self.branches[0].floor is not None
        ):  # both ends may lie on a flat stretch
            return np.where(self.maximum.exact[:, 0] > self.branches[0].floor, margin, np.inf)
        return margin

    def curvature_factors(self) -> CurvatureFactors:
        """Each row's Hessian in its one or two ends, by its Cholesky factor."""
        sides = list(self.ends)
        top = self._hessian(sides[0], sides[0])
        first = np.flatnonzero(top > 0)
        root = np.sqrt(top[first])
        if len(sides) == 1:
            return CurvatureFactors(first, {sides[0]: root})
        below, bottom = self._hessian(*sides)[first] / root, self._hessian(sides[1], sides[1])
        rest = bottom - np.bincount(first, below**2, len(bottom))
        second = np.flatnonzero(rest > _ROUNDING * bottom)
        columns = np.append(root, np.zeros(len(second))), np.append(below, np.sqrt(rest[second]))
        return CurvatureFactors(np.append(first, second), dict(zip(sides, columns, strict=True)))

    def _hessian(self, one: int, other: int) -> Array:
        """Each row's second derivative in two of its ends."""
        slopes = [tangent.slope for tangent in self.tangents]
        found = self.maximum.curvature(self._at(one, slopes), self._at(other, slopes))
        if one == other and any(end.branch.degree > 1 for end in self.branches):
            pairs = zip(self.branches, slopes, strict=True)
            own = [branch.curvature(self.ends[branch.side], slope) for branch, slope in pairs]
            found = found + self.maximum.mix(self._at(one, own))
        return self.weight * np.ravel(found)

    def _at(self, side: int, parts: list[Any]) -> list[Any]:
        return [
            part if branch.side == side else 0.0 for branch, part in zip(self.branches, parts, strict=True)
        ]

    def _weighted(self, parts: list[Any]) -> Array:
        return self.weight * np.ravel(self.maximum.mix(parts))

    def _total(self, entries: Array) -> float:
        return float(self.weight @ entries[:, 0])

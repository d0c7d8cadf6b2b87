"""A datafit's augmented Lagrangian: each row's loss is a maximum of branches, smoothed as any other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.maximum import SmoothedMaximum, stacked
from crc_compiler.solvers.objective.aggregator import Aggregate, Coupling
from crc_compiler.solvers.objective.datafit import EndBranch

_ROUNDING = 1e-12


@dataclass(frozen=True)
class LossMinorant:
    """Each row's weighted loss is at least intercept + Σ slopes[side]·t[side], and at least its floor."""

    intercept: Array
    slopes: dict[int, Array]

    @property
    def in_regularizer(self) -> dict[int, Array]:
        """The slope in each side's g."""
        return {side: slope if side > 0 else -slope for side, slope in self.slopes.items()}

    def scaled(self, shares: Array, floors: Array) -> LossMinorant:
        """Its convex combination with the floor."""
        slopes = {side: shares * slope for side, slope in self.slopes.items()}
        return LossMinorant(shares * self.intercept + (1 - shares) * floors, slopes)


class CurvatureFactors(NamedTuple):
    """The loss's Hessian as Σ aaᵀ, where each a = Σ coefficients[side]·∇t[side] belongs to one of `rows`.

    Under a risk the last ones are the gradients of rows' losses, and its `coupling` combines them.
    """

    rows: Array
    coefficients: dict[int, Array]
    coupling: Coupling | None = None

    @property
    def coupled(self) -> slice:
        return slice(len(self.rows) - (len(self.coupling.rows) if self.coupling else 0), None)

    def among(self, counted: Array) -> CurvatureFactors:
        """Those of the rows that are counted."""
        return self.part(counted[self.rows])

    def part(self, chosen: Any) -> CurvatureFactors:
        return CurvatureFactors(
            self.rows[chosen], {side: own[chosen] for side, own in self.coefficients.items()}
        )


class SmoothedLoss:
    """The rows' weighted losses near their ends."""

    def __init__(
        self,
        branches: list[EndBranch],
        ends: dict[int, Array],
        aggregate: Callable[[Array], Aggregate],
        duals: Array | None,
        smoothing: Any,
    ):
        self.branches, self.ends = branches, ends
        self.tangents = [branch.tangent(self.ends[branch.side]) for branch in branches]
        values = stacked([tangent.value for tangent in self.tangents], next(iter(ends.values())).shape)
        self.maximum = SmoothedMaximum(values, duals, smoothing)
        self.aggregate = aggregate(self.maximum.value[:, 0])
        self.value, self.weight = self.aggregate.value, self.aggregate.minorant.slopes
        slopes = [tangent.slope for tangent in self.tangents]
        self.slopes = {side: self._weighted(self._at(side, slopes)) for side in ends}

    @cached_property
    def minorant(self) -> LossMinorant:
        return LossMinorant(self._weighted([tangent.intercept for tangent in self.tangents]), self.slopes)

    @cached_property
    def exact(self) -> float:
        return self._total(self.maximum.exact) - self.aggregate.minorant.cost + self.aggregate.slack

    @cached_property
    def slack(self) -> float:
        return self._total(self.maximum.slack) + self.aggregate.slack

    @property
    def margin(self) -> Array:
        """Each row's distance from a kink, as a multiple of the smoothing."""
        margin = self.maximum.margin[:, 0]
        if (
            len(self.branches) == 2 and self.branches[0].floor is not None
        ):  # both ends may lie on a flat stretch
            return np.where(self.maximum.exact[:, 0] > self.branches[0].floor, margin, np.inf)
        return margin

    def curvature_factors(self) -> CurvatureFactors:
        own = self._own_factors()
        if (coupling := self.aggregate.coupling()) is None:
            return own
        slopes, coefficients = [tangent.slope for tangent in self.tangents], {}
        for side in self.ends:
            gradients = np.ravel(self.maximum.mix(self._at(side, slopes))) + np.zeros(len(self.weight))
            coefficients[side] = np.append(own.coefficients[side], coupling.scales * gradients[coupling.rows])
        return CurvatureFactors(np.append(own.rows, coupling.rows), coefficients, coupling)

    def _own_factors(self) -> CurvatureFactors:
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

"""A dual point: an affine minorant of each part of the objective.

Row i's weighted loss is at least αᵢ + Σ aᵢ·t over its ends t, and each value of g or r is at least
β + δ·w. For the tightest minorants, α = −c·L*(a/c) and β = −f(δ), with the conjugates L* and f = g*.
Together they give one affine minorant of the whole objective, and one pass adds it up.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.functions.function import Function, Minorant
from crc_compiler.solvers.objective.basis import Basis
from crc_compiler.solvers.objective.datafit import Datafit
from crc_compiler.solvers.objective.problem import Objective
from crc_compiler.solvers.objective.regularizer import Terms
from crc_compiler.solvers.objective.smoothed_loss import LossMinorant
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, adjoint, design


@dataclass(frozen=True)
class AffineMinorant:
    """value + in_unknowns·x + in_weights·w + in_hoisted·v, a minorant. `floor` is a constant one."""

    value: float
    floor: float
    in_unknowns: Any = 0.0
    in_weights: Any = 0.0
    in_hoisted: Any = 0.0

    def __add__(self, other: AffineMinorant) -> AffineMinorant:
        return AffineMinorant(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def at(self, x: Array, model: Array) -> float:
        """Its value, but for the hoisted terms."""
        return float(self.value + np.sum(self.in_unknowns * x) + np.sum(self.in_weights * model[WEIGHTS]))

    def scaled(self, share: float) -> AffineMinorant:
        """Its convex combination with the floor."""
        slopes = (share * slope for slope in (self.in_unknowns, self.in_weights, self.in_hoisted))
        return AffineMinorant(self.floor + share * (self.value - self.floor), self.floor, *slopes)


# Of the rows whose loss falls with the score, of the other rows, and of the domains' indicators.
RowMinorants = tuple[AffineMinorant, AffineMinorant, AffineMinorant]


class RowSlopes(NamedTuple):
    """The minorants of the `rows` that have a multiplier, one by one. Slopes are in the flat unknowns."""

    rows: Array
    through_scores: Array
    slopes: Array
    heights: Array  # above the floor


@dataclass(frozen=True)
class RowDual:
    """The minorants of a block's losses, of its rows' own terms, and of their domains' indicators."""

    datafit: Datafit
    block: Block
    terms: Terms
    floors: Array  # of each row's weighted loss
    loss: LossMinorant
    own: list[Minorant]
    boundaries: list[Minorant]

    @property
    def in_scores(self) -> Array:
        return self.datafit.in_scores(self.block, self.loss.slopes)

    @property
    def at_zero(self) -> Array:
        """Each row's minorant, where the scores and the regularizer are 0."""
        return self.loss.intercept + self.datafit.at_zero(self.block, self.loss.slopes)

    def scaled(self, shares: Array) -> RowDual:
        return replace(self, loss=self.loss.scaled(shares, self.floors))

    def by_row(self, basis: Basis, x: Array, hoisted: list[Minorant]) -> RowSlopes:
        """With their heights at x."""
        rows = np.flatnonzero(np.any([slope != 0 for slope in self.loss.slopes.values()], axis=0))
        scores, in_regularizer = (
            self.in_scores[rows] * design(self.block.dense(rows)),
            self.loss.in_regularizer,
        )
        values = (self.at_zero - self.floors)[rows] + scores @ x
        if not self.terms.mixes:
            return RowSlopes(rows, scores, scores, values)
        in_model = np.zeros(scores.shape)
        for mixes, minorant in zip(self.terms.mixes, [*hoisted, *self.own], strict=True):
            for side, mix in mixes.items():
                in_model[WEIGHTS] += in_regularizer[side][rows, None] * mix.times(minorant.jacobian, rows)
                values += (in_regularizer[side] * mix.apply(minorant.intercept))[rows]
        slopes = scores + basis.slope_in_unknowns(in_model)
        return RowSlopes(rows, scores, slopes, values + in_model @ basis.model(x))

    def minorants(self) -> RowMinorants:
        """The sums. They are kept apart by the sign of the slope in the score, for dual rescaling."""
        in_scores, in_regularizer, intercepts = self.in_scores, self.loss.in_regularizer, self.at_zero
        up, found = (in_scores[:, 0] < 0).astype(float), []
        for group in (up, 1 - up):
            weights = self.terms.weights({side: group * slopes for side, slopes in in_regularizer.items()})
            hoisted, own = weights[: len(self.terms.hoisted)], weights[len(self.terms.hoisted) :]
            slope = adjoint(self.block, group[:, None] * in_scores)
            of_losses = AffineMinorant(
                group @ intercepts, group @ self.floors, slope, 0.0, np.concatenate([[], *hoisted])
            )
            found.append(sum(map(weighted, self.own, own), of_losses))
        boundaries = sum(
            (weighted(boundary, np.ones(len(boundary.intercept))) for boundary in self.boundaries),
            AffineMinorant(0.0, 0.0),
        )
        return found[0], found[1], boundaries


def weighted(minorant: Minorant, weights: Array) -> AffineMinorant:
    """The weighted sum of a function's minorants, in the weights."""
    return AffineMinorant(
        float((weights * minorant.intercept).sum()), 0.0, in_weights=minorant.jacobian.adjoint(weights)
    )


@dataclass(frozen=True)
class Dual:
    """A dual point, and the unknowns x near which its minorants are tight.

    `total` adds up some work over the `RowDual` of every block. `allowance` is subtracted from any bound.
    """

    x: Array
    minorants: RowMinorants
    total: Callable[[Callable[[Any], Any]], Any]
    hoisted: list[Minorant]
    additive: list[tuple[Function, Minorant]]  # the penalties, and the boundaries of hoisted terms
    allowance: float = 0.0
    row_weights: Array | None = None  # the aggregator's slopes, where the rows are in one block

    @property
    def rows(self) -> AffineMinorant:
        return sum(self.minorants[1:], self.minorants[0])

    def balanced(self) -> AffineMinorant:
        """The rows' minorant with some dual variables scaled down, until it has no slope in the intercept."""
        up, down, boundaries = self.minorants
        upward, downward = -up.in_unknowns[INTERCEPT], down.in_unknowns[INTERCEPT]
        if upward > downward:
            up = up.scaled(downward / upward)
        elif downward > upward:
            down = down.scaled(upward / downward)
        total = up + down + boundaries
        total.in_unknowns[INTERCEPT] = 0.0  # it is so but for rounding error
        return total


@dataclass(frozen=True)
class Part:
    """A function with its weights in the objective, and its minorant: value + slope·model."""

    function: Function
    weights: Array
    value: float
    slope: Array
    additive: bool

    @classmethod
    def of(cls, function: Function, minorant: Minorant, weights: Array | None, shape: Any) -> Part:
        own = np.ones(len(minorant.intercept)) if weights is None else np.maximum(weights, 0)
        total, slope = weighted(minorant, own), np.zeros(shape)
        slope[..., function.columns] = total.in_weights
        return cls(function, own, total.value, slope, weights is None)

    @property
    def floor(self) -> float:
        """A penalty's counts once for each class of a joint model, and a hoisted part's with the rows'."""
        return self.function.floor * len(np.atleast_2d(self.slope)) if self.additive else 0.0

    @property
    def minorant(self) -> AffineMinorant:
        """In the weights alone."""
        return AffineMinorant(self.value, self.floor, in_weights=self.slope[WEIGHTS])

    def at(self, model: Array) -> float:
        return float(self.value + np.vdot(self.slope, model))


def parts_of(dual: Dual, objective: Objective, rows: AffineMinorant) -> list[Part]:
    """The additive parts, and then the hoisted ones with the weights that the rows put on them."""
    shape, regularizer = (*objective.shape[:-1], len(objective.basis.fixed)), objective.regularizer
    weights = regularizer.separate(rows.in_hoisted + np.zeros(regularizer.count))
    additive = [Part.of(function, minorant, None, shape) for function, minorant in dual.additive]
    hoisted = zip(regularizer.hoisted, dual.hoisted, weights, strict=True)
    return additive + [Part.of(term.function, minorant, own, shape) for term, minorant, own in hoisted]


def estimate(dual: Dual, objective: Objective) -> float:
    """The affine function at the dual point's own x. No bound from this point can be much higher."""
    rows, model = dual.rows, objective.basis.model(dual.x)
    return (
        rows.at(dual.x, model)
        + sum(part.at(model) for part in parts_of(dual, objective, rows))
        - dual.allowance
    )

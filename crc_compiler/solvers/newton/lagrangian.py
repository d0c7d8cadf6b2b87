"""The augmented Lagrangian of a whole problem: each part's smoothing, joined by the chain rule.

The regularizer's smoothed values go into the ends of each row's interval, and those into the smoothed loss.
That stays convex, because the loss rises with g. The domain of g binds even a row that has no loss, so
boundaries are taken out of g and added to the objective.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.certificate.dual_point import Dual, RowDual
from crc_compiler.solvers.functions.function import Curvature, Expansion, Function, Minorant
from crc_compiler.solvers.objective.problem import Objective, Quadratic
from crc_compiler.solvers.objective.smoothed_loss import SmoothedLoss

Multipliers = dict[Any, Any]  # by part: "loss", "risk", or a kind of function and its number


def _expanded(
    kind: str, functions: list[Function], arguments: Array, multipliers: Multipliers, mu: float
) -> list[Expansion]:
    """A function that has no multipliers yet gets its first ones, which are kept."""
    found = []
    for i, function in enumerate(functions):
        w = arguments[function.columns]
        if (kind, i) not in multipliers:
            multipliers[kind, i] = function.first_multipliers(w)
        found.append(function.expand(w, multipliers[kind, i], mu))
    return found


def _split(functions: list[Function]) -> tuple[list[Function], list[Function]]:
    pairs = [function.split() for function in functions]
    return [finite for finite, _ in pairs], [boundary for _, boundary in pairs if boundary]


class RowLagrangian:
    """The part of one block: its losses, its rows' own terms and their boundaries."""

    def __init__(self, objective: Objective, block: Block):
        self.objective, self.block = objective, block
        self.terms = objective.terms(block)
        self.own, self.boundaries = _split([function for function, _ in self.terms.own])
        self.branches = objective.datafit.branches(block)


class RowState:
    """A block's part at given scores, arguments of the functions, and hoisted values."""

    def __init__(
        self, part: RowLagrangian, scores: Array, arguments: Array, hoisted: list[Array],
        multipliers: Multipliers, mu: float,
    ):  # fmt: skip
        self.part, self.block, self.scores, objective = part, part.block, scores, part.objective
        self.own = _expanded("own", part.own, arguments, multipliers, mu)
        self.boundaries = _expanded("boundary", part.boundaries, arguments, multipliers, mu)
        ends = objective.ends(self.block, scores, part.terms, [*hoisted, *(own.value for own in self.own)])
        smoothing = mu * objective.datafit.height
        aggregate = partial(
            objective.aggregator.expand, self.block, multipliers=multipliers.get("risk"), mu=mu
        )
        self.loss = SmoothedLoss(part.branches, ends, aggregate, multipliers.get("loss"), smoothing)

    @cached_property
    def in_scores(self) -> Array:
        """The slope in each score of each row."""
        return self.part.objective.datafit.in_scores(self.block, self.loss.slopes)

    @property
    def margin(self) -> Array:
        """Each row's distance from any kink or boundary of its own, as a multiple of the smoothing."""
        margin = self.loss.margin
        for expansion in (*self.own, *self.boundaries):
            margin = np.minimum(margin, expansion.margin)
        return margin

    def weights(self, counted: Any = None) -> list[Array]:
        """The slope in each value of the hoisted terms, and then of the rows' own."""
        slopes = self.loss.slopes.items()
        return self.part.terms.weights(
            {side: s * (side if counted is None else side * counted) for side, s in slopes}
        )

    def dual(self, counted: Array | None = None) -> RowDual:
        """The minorants of all rows, or of those that are `counted`."""
        objective = self.part.objective
        floors, loss = objective.datafit.floor * self.loss.weight, self.loss.minorant
        boundaries = [boundary.minorant for boundary in self.boundaries]
        if counted is not None:
            floors, loss = floors * counted, loss.scaled(counted, np.zeros(1))
            boundaries = [
                Minorant(
                    boundary.intercept * counted,
                    replace(boundary.jacobian, left=boundary.jacobian.left * counted),
                )
                for boundary in boundaries
            ]
        return RowDual(
            objective.datafit,
            self.block,
            self.part.terms,
            floors,
            loss,
            [own.minorant for own in self.own],
            boundaries,
        )


class Lagrangian:
    """The whole of it, on rows in memory."""

    def __init__(self, objective: Objective, block: Block, background: Quadratic | None = None):
        self.objective, self.background = objective, background
        self.rows = RowLagrangian(objective, block)
        self.hoisted, boundaries = _split([term.function for term in objective.regularizer.hoisted])
        self.additive = [*objective.penalties, *boundaries]


@dataclass(frozen=True)
class WeightedExpansion:
    """A function's expansion, with the slope of the objective in each of its values."""

    function: Function
    expansion: Expansion
    weights: Array

    @property
    def curvature(self) -> Curvature:
        return self.expansion.curvature(np.maximum(self.weights, 0))

    @property
    def slack(self) -> float:
        return float((np.abs(self.weights) * self.expansion.slack).sum())


class State:
    """The augmented Lagrangian at the unknowns x, whose scores and functions' arguments are given."""

    def __init__(
        self,
        lagrangian: Lagrangian,
        x: Array,
        scores: Array,
        arguments: Array,
        multipliers: Multipliers,
        mu: float,
    ):
        self.lagrangian, self.x, self.scores, self.arguments = lagrangian, x, scores, arguments
        self.before, self.mu = multipliers, mu
        self.hoisted = _expanded("hoisted", lagrangian.hoisted, arguments, multipliers, mu)
        self.additive = _expanded("additive", lagrangian.additive, arguments, multipliers, mu)
        self.hoisted_values = [expansion.value for expansion in self.hoisted]
        self.rows = rows = RowState(lagrangian.rows, scores, arguments, self.hoisted_values, multipliers, mu)
        self.value = rows.loss.value + sum(
            float(part.value.sum()) for part in (*self.additive, *rows.boundaries)
        )
        self.in_unknowns: Any = 0.0  # the background's slope
        weights = rows.weights()
        if lagrangian.background:
            value, gradient = lagrangian.background.tangent(np.concatenate([x, *self.hoisted_values]))
            self.value += value
            self.in_unknowns, in_hoisted = lagrangian.objective.split(gradient)
            for i, slope in enumerate(in_hoisted):
                weights[i] = weights[i] + slope
        expansions = [*self.hoisted, *rows.own, *rows.boundaries, *self.additive]
        weights += [np.ones(len(expansion.value)) for expansion in expansions[len(weights) :]]
        functions = [
            *lagrangian.hoisted,
            *lagrangian.rows.own,
            *lagrangian.rows.boundaries,
            *lagrangian.additive,
        ]
        self.parts = list(map(WeightedExpansion, functions, expansions, weights))
        self.in_arguments = np.zeros(len(arguments))
        for part in self.parts:
            self.in_arguments[part.function.columns] += part.expansion.jacobian.adjoint(part.weights)

    @cached_property
    def size(self) -> float:
        """Of the objective. The value itself may lie far below it until the multipliers settle."""
        return abs(self.value - self.rows.loss.value + self.rows.loss.exact)

    @property
    def loss_slack(self) -> float:
        return self.rows.loss.slack

    @cached_property
    def slack(self) -> float:
        """The complementarity: how far the minorants of the dual point lie under the objective here."""
        return self.rough_slack + sum(part.slack for part in self.parts if not part.function.has_prox)

    @cached_property
    def rough_slack(self) -> float:
        """The same, without the functions that would have to be evaluated."""
        return self.loss_slack + sum(part.slack for part in self.parts if part.function.has_prox)

    @property
    def multipliers(self) -> Multipliers:
        """Those of the next outer iteration."""
        kinds = {
            "hoisted": self.hoisted,
            "additive": self.additive,
            "own": self.rows.own,
            "boundary": self.rows.boundaries,
        }
        found: Multipliers = {
            (kind, i): expansion.multipliers
            for kind, parts in kinds.items()
            for i, expansion in enumerate(parts)
        }
        return found | {"loss": self.rows.loss.maximum.duals, "risk": self.rows.loss.aggregate.multipliers}

    @property
    def snapped(self) -> Array:
        """The arguments, moved onto the kinks and inside the boundaries that hold them."""
        arguments = self.arguments.copy()
        for part in self.parts:
            if part.weights.any():
                arguments[part.function.columns] = part.expansion.snap(arguments[part.function.columns])
        return arguments

    def dual(self, x: Array, rows: RowDual) -> Dual:
        """The dual point with these minorants of the rows."""
        additive = [
            (f, part.minorant) for f, part in zip(self.lagrangian.additive, self.additive, strict=True)
        ]
        hoisted, (weights, cost) = [part.minorant for part in self.hoisted], self.rows.loss.aggregate.minorant
        return Dual(x, rows.minorants(), lambda work: work(rows), hoisted, additive, cost, weights)

"""One pass over the rows: those near a kink are kept, and the rest become a quadratic function.

A pass is a sum over blocks and keeps no state, so it runs on Dask as it does in memory.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, added
from crc_compiler.solvers import linalg
from crc_compiler.solvers.certificate.dual_point import RowDual, RowMinorants
from crc_compiler.solvers.functions.function import Jacobian
from crc_compiler.solvers.newton.hessian import WorkingColumns, hessian_root
from crc_compiler.solvers.newton.lagrangian import RowLagrangian, RowState
from crc_compiler.solvers.objective.problem import Objective, Point, Quadratic
from crc_compiler.solvers.objective.smoothed_loss import CurvatureFactors
from crc_compiler.solvers.objective.unknowns import scores_of


@dataclass(frozen=True)
class Position:
    """Where a pass is made: the unknowns, the hoisted values and the smoothing."""

    x: Array
    hoisted: list[Array]
    mu: float

    def state(self, objective: Objective, block: Block) -> RowState:
        part, arguments = RowLagrangian(objective, block), objective.basis.model(self.x)
        with np.errstate(all="ignore"):
            return RowState(part, scores_of(block, self.x), arguments, self.hoisted, {}, self.mu)


@dataclass(frozen=True)
class Screen:
    """Which rows to keep: those `kept` before, and those within `radius` of a kink.

    So is a row that `step` would move onto a kink: an outlier moves much further than a typical row.
    """

    radius: float
    kept: Array  # their positions, in order
    step: Array | None = None  # in typical errors

    def __call__(self, state: RowState, mu: float) -> Array:
        near = among(state.block.index, self.kept)
        if not self.radius:
            return near
        moves = 0.0 if self.step is None else np.abs(scores_of(state.block, self.step)).max(axis=1)
        return near | (state.margin * mu < np.maximum(self.radius, moves))


def among(index: Array, ordered: Array) -> Array:
    """Which of these positions occur in an ordered list."""
    if not len(ordered) or not len(index):
        return np.zeros(len(index), dtype=bool)
    first, last = np.searchsorted(ordered, [index.min(), index.max() + 1])
    return np.isin(index, ordered[first:last], kind="table")


@dataclass(frozen=True)
class PassResult:
    """What a pass finds."""

    losses: float  # at the model that is offered
    merit: float  # the rows' part of the objective at the position, with boundaries softened
    slack: float  # the doubt in the merit
    near: list[Block]
    rest: Quadratic
    minorants: RowMinorants  # of the rest

    def __add__(self, other: PassResult) -> PassResult:
        return PassResult(*map(added, vars(self).values(), vars(other).values()))


def screen_block(
    objective: Objective, at: Position, point: Point | None, screen: Screen, block: Block
) -> PassResult:
    """One block's part of a pass."""
    state = at.state(objective, block)
    with np.errstate(all="ignore"):
        near = screen(state, at.mu)
        minorants = state.dual(~near if near.any() else None).minorants()
        scores = state.scores if point and np.array_equal(point.x, at.x) else None
        losses = np.inf
        if point:
            losses = state.loss.weight @ objective.losses(block, point, state.part.terms, scores)
        own_weights = state.weights()[len(at.hoisted) :] if state.own else []
        own_slack = sum(float(w @ own.slack) for w, own in zip(own_weights, state.own, strict=True))
        return PassResult(
            losses=float(losses),
            merit=state.loss.exact + sum(float(boundary.value.sum()) for boundary in state.boundaries),
            slack=state.loss.slack + own_slack,
            near=[block[np.flatnonzero(near)]],
            rest=quadratic(state, at, ~near, minorants),
            minorants=minorants,
        )


def on_rest(
    objective: Objective, at: Position, kept: Array, work: Callable[[RowDual], Any], block: Block
) -> Any:
    """Some work on the tangents of the rows that are not kept."""
    return work(at.state(objective, block).dual(~among(block.index, kept)))


def root(state: RowState, at: Position, factors: CurvatureFactors) -> list[Array]:
    """The factors in (x, v): their columns for x, and then those for each hoisted term."""
    columns = WorkingColumns.of(state.part.objective.basis, state.block, np.ones(len(at.x), dtype=bool))
    jacobians = [None] * len(at.hoisted) + [own.jacobian for own in state.own]
    A = [hessian_root(state, factors, columns, jacobians)]
    for mixes, v in zip(state.part.terms.hoisted, at.hoisted, strict=True):
        identity = Jacobian(np.ones(len(v)))
        by_side = [
            side * factors.coefficients[side][:, None] * mix.times(identity, factors.rows)
            for side, mix in mixes.items()
        ]
        A.append(np.sum(by_side, axis=0))
    return A


def quadratic(state: RowState, at: Position, counted: Array, minorants: RowMinorants) -> Quadratic:
    """The counted rows, whose tangents are `minorants`, to second order in (x, v)."""
    objective, size = state.part.objective, len(at.x)
    columns = WorkingColumns.of(objective.basis, state.block, np.ones(size, dtype=bool))
    weights = slice(0, size - 1)

    tangent = sum(minorants[1:], minorants[0])
    in_unknowns = tangent.in_unknowns + columns.chained(tangent.in_weights + np.zeros(size - 1), weights)
    gradient = np.concatenate([in_unknowns, tangent.in_hoisted])

    hessian = linalg.gram_of_columns(root(state, at, state.loss.curvature_factors().among(counted)))
    if state.own:
        slopes = [*state.weights(counted)[len(at.hoisted) :], *[counted * 1.0] * len(state.boundaries)]
        for expansion, slope in zip([*state.own, *state.boundaries], slopes, strict=True):
            hessian[:size, :size] += columns.matrix(expansion.curvature(slope), weights)

    value = (state.loss.weight * counted) @ state.loss.maximum.exact[:, 0]
    return Quadratic(np.concatenate([at.x, *at.hoisted]), float(value), gradient, hessian)

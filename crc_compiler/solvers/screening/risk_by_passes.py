"""The method of multipliers for a risk over rows on Dask (see `gathered_risk`).

No row is kept. At each point, a pass turns all of them into the quadratic background of a problem that has
none. The rows' kinks have no multipliers then, so the smoothing alone closes their part of the gap.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.solvers.certificate.dual_point import Dual, RowMinorants
from crc_compiler.solvers.newton.lagrangian import Lagrangian, Multipliers, State
from crc_compiler.solvers.newton.multipliers import NewtonStep
from crc_compiler.solvers.newton.primal import ExplicitFeatures
from crc_compiler.solvers.objective.gathered_risk import GatheredRisk, as_sum
from crc_compiler.solvers.objective.problem import Objective, Problem, Quadratic
from crc_compiler.solvers.objective.smoothed_loss import CurvatureFactors
from crc_compiler.solvers.screening import passes
from crc_compiler.solvers.screening.passes import Position
from crc_compiler.solvers.screening.screened import MOST_FEATURES
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Start

_NO_ROWS = np.zeros(0, dtype=int)


class RiskByPasses(IterativeSolver):
    name = "newton"

    def accepts(self, problem: Problem) -> bool:
        objective, rows = problem.objective, problem.rows
        applies = rows.distributed and not objective.aggregator.is_sum and objective.scores == 1
        return applies and problem.expands and problem.features <= MOST_FEATURES

    def cost(self, problem: Problem) -> float:
        return 0.0  # no other solver applies

    def iterates(self, problem: Problem, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        return _Passes(problem).iterates(start, accuracy)


def _losses(objective: Objective, at: Position, block: Block) -> Array:
    return at.state(objective, block).loss.maximum.value[:, 0]


def _sums(objective: Objective, at: Position, block: Block) -> tuple[Quadratic, RowMinorants, float]:
    """The block to second order, its minorants, and their slack."""
    state = at.state(objective, block)
    minorants, weights = state.dual().minorants(), state.weights()[len(at.hoisted) :]
    found = passes.quadratic(state, at, np.ones(len(block), dtype=bool), minorants)
    value = state.loss.value + sum(float(boundary.value.sum()) for boundary in state.boundaries)
    slack = state.loss.slack + sum(float(w @ own.slack) for w, own in zip(weights, state.own, strict=True))
    slack += sum(float(boundary.slack.sum()) for boundary in state.boundaries)
    return replace(found, value=value), minorants, slack


def _gradients(objective: Objective, at: Position, block: Block, rows: Array) -> Array:
    state = at.state(objective, replace(block, weight=np.ones(len(block))))
    slopes = {side: own[rows] for side, own in state.loss.slopes.items()}
    return np.hstack(passes.root(state, at, CurvatureFactors(rows, slopes)))


class _State(State):
    """`bare` is the state without any row."""

    def __init__(self, problem: Problem, bare: State):
        objective, self.at = bare.lagrangian.objective, Position(bare.x, bare.hoisted_values, bare.mu)
        self.risk = GatheredRisk(
            problem, partial(_losses, objective, self.at), bare.before.get("risk"), bare.mu
        )
        self.rest, self.minorants, slack = self.risk.rows.total(partial(_sums, objective, self.at))
        self.rows_slack = slack + self.risk.aggregate.slack
        rest = replace(self.rest, value=self.rest.value + self.risk.offset)
        lagrangian = Lagrangian(objective, bare.rows.block, rest)
        super().__init__(lagrangian, bare.x, bare.scores, bare.arguments, bare.before, bare.mu)

    @property
    def loss_slack(self) -> float:
        return self.rows_slack

    @property
    def multipliers(self) -> Multipliers:
        return super().multipliers | {"risk": self.risk.aggregate.multipliers}


class _Passes(ExplicitFeatures):
    def __init__(self, problem: Problem):
        super().__init__(replace(problem, objective=as_sum(problem.objective)).on(problem.rows.sample(1)[:0]))
        self.whole, self.dead_zone = problem, None

    def _state(self, x: Array, scores: Array, multipliers: Multipliers, mu: float) -> State:
        return _State(self.whole, super()._state(x, scores, multipliers, mu))

    def newton_step(self, state: Any) -> NewtonStep:
        of_risk = state.risk.hessian(partial(_gradients, self.problem.objective, state.at))
        lagrangian = state.lagrangian
        lagrangian.background = replace(lagrangian.background, hessian=state.rest.hessian + of_risk)
        return super().newton_step(state)

    def _dual(self, state: Any, working: Array) -> Dual:
        on_block = partial(passes.on_rest, self.problem.objective, state.at, _NO_ROWS)
        slopes, cost = state.risk.aggregate.minorant
        return replace(
            super()._dual(state, working),
            minorants=state.minorants,
            total=lambda work: state.risk.rows.total(partial(on_block, work)),
            allowance=cost,
            row_weights=slopes,
        )

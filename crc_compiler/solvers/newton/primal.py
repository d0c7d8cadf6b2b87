"""The method of multipliers on explicit features.

Where the penalty holds weights at exactly 0, as the 1-norm does, a round works on a *working set* of columns:
those in use, and those whose gradient lies furthest outside the penalty's subgradients at 0. It at most
doubles each round. The certificate still sees every column.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers import linalg
from crc_compiler.solvers.certificate.dual_point import Dual
from crc_compiler.solvers.functions.function import Jacobian, Minorant
from crc_compiler.solvers.newton.hessian import Hessian, WorkingColumns
from crc_compiler.solvers.newton.joint import JointSpace
from crc_compiler.solvers.newton.lagrangian import Lagrangian, Multipliers, State
from crc_compiler.solvers.newton.line_search import Trial
from crc_compiler.solvers.newton.multipliers import NewtonStep, Space, damping_for, residual_of
from crc_compiler.solvers.objective.joint import JointProblem
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, adjoint, joined, scores_of
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Start

_ARMIJO = 0.01
_FIRST_COLUMNS = 100
_SPARE = 0.8  # of the dead zone
_PROGRESS = 1e-3  # of the objective, between two rounds in which columns leave
_MANY_UNKNOWNS, _GENTLE_DIVISOR = 150, 2.0
_TYPICAL_STEPS = 35
_UNSUITED = 1000  # how much slower it may be, where cones would describe a function better


class Newton(IterativeSolver):
    """Semismooth Newton steps on all rows, which must be in memory unless the problem is joint."""

    name = "newton"

    def accepts(self, problem: Problem) -> bool:
        if problem.rows.distributed and isinstance(problem, JointProblem):
            terms = [*problem.shared_functions[len(problem.objective.penalties) :], *problem.own_functions]
            return problem.expands and all(function.has_prox for function in terms)
        return problem.rows.explicit and not problem.rows.distributed and problem.expands

    def cost(self, problem: Problem) -> float:
        rows = problem.rows
        step = 10 * linalg.CALL + linalg.CELL * (10 * rows.cells + 200 * rows.count)
        return _TYPICAL_STEPS * step * problem.objective.scores * (1 if self.suits(problem) else _UNSUITED)

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Whether no function would be known better by its cones."""
        shared = all(f.smooths_well(by_row=False) for f in problem.shared_functions)
        return problem.expands and shared and all(f.smooths_well(by_row=True) for f in problem.own_functions)

    def may_follow(self, problem: Problem, affordable: float) -> bool:
        return True  # it gives up by itself once it gains nothing

    def iterates(self, problem: Problem, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        if isinstance(problem, JointProblem):
            return JointSpace(problem).iterates(start, accuracy)
        return ExplicitFeatures(problem).iterates(start, accuracy)


class ExplicitFeatures(Space[State]):
    """Unknowns with a column of the table each."""

    def __init__(self, problem: Problem):
        super().__init__(problem)
        objective = problem.objective
        self.basis, self.block = objective.basis, problem.rows.whole
        self.lagrangian = Lagrangian(objective, self.block, problem.background)
        self.free = self.basis.sizes > 0
        self.columns = WorkingColumns.of(self.basis, self.block, self.free)
        first = objective.penalties[0]
        sparing = self.basis.keeps_weights and problem.features > _FIRST_COLUMNS
        self.dead_zone = first.dead_zone if sparing else None
        self.modulus = objective.modulus
        functions = [*problem.shared_functions, *(function for function, _ in self.lagrangian.rows.terms.own)]
        self.has_kinks = any(function.kinks_by_entry for function in functions)
        self.pruned_at = np.inf  # the objective when columns last left the working set
        self.iterating = True  # whether plain conjugate gradients have served so far
        self._gradient: tuple[State, Array] | None = None
        self._last_needed_slope: tuple[State, Array] | None = None

    def _state(self, x: Array, scores: Array, multipliers: Multipliers, mu: float) -> State:
        return State(self.lagrangian, x, scores, self.basis.model(x), multipliers, mu)

    def begin(self, x: Array, multipliers: Multipliers, mu: float) -> State:
        state = self._state(x * self.free, scores_of(self.block, x * self.free), multipliers, mu)
        if self.dead_zone is not None:
            self.columns = replace(self.columns, index=joined(np.flatnonzero(state.x[WEIGHTS]), len(x) - 1))
            self._choose_columns(state, state.x != 0)
        return state

    def mu_divisor(self, steps: int) -> float:
        """With many unknowns a step is costly, and a sudden fall of μ costs more of them than it spares."""
        return _GENTLE_DIVISOR if len(self.columns.index) > _MANY_UNKNOWNS else super().mu_divisor(steps)

    def gradient(self, state: State) -> Array:
        if self._gradient is None or self._gradient[0] is not state:
            rest = self.basis.slope_in_unknowns(state.in_arguments) + state.in_unknowns
            gradient = adjoint(self.columns.block, state.rows.in_scores) + rest[self.columns.index]
            gradient[INTERCEPT] *= self.free[INTERCEPT]
            self._gradient = state, gradient
        return self._gradient[1]

    def residual(self, state: State) -> float:
        index = self.columns.index
        return residual_of(self.gradient(state), self.basis.sizes[index], self.modulus[index])

    def mismatch(self, state: State) -> float:
        lacking = np.zeros(len(self.free))
        for part in (part for part in state.parts if not part.function.has_prox):
            own, minorant = part.expansion.jacobian, part.expansion.minorant.jacobian
            lacking[part.function.columns] += own.adjoint(part.weights) - minorant.adjoint(part.weights)
        convex = self.modulus > 0
        return float(lacking[convex] ** 2 @ (0.5 / self.modulus[convex]))

    def newton_step(self, state: State) -> NewtonStep:
        gradient = self.gradient(state)
        if (damping := damping_for(gradient, self.basis.sizes[self.columns.index])) is None:
            return NewtonStep(gradient, gradient, 0.0)
        step, self.iterating = Hessian(state, self.columns, damping).solve(-gradient, self.iterating)
        return NewtonStep(
            self.columns.embedded(step), scores_of(self.columns.block, step), float(gradient @ step)
        )

    def trial(self, state: State, step: NewtonStep, length: float) -> Trial[State]:
        there = self._state(
            state.x + length * step.x, state.scores + length * step.scores, state.before, state.mu
        )
        slope = np.vdot(there.rows.in_scores, step.scores) + there.in_arguments @ self.basis.step(step.x)
        return Trial(length, there.value, float(slope + (there.in_unknowns * step.x).sum()), there)

    def search(self, state: State, step: NewtonStep) -> Trial[State]:
        """First try the step with each weight stopped at its next kink, which lets many reach one at once."""
        if not self.basis.keeps_weights or not self.has_kinks:
            return super().search(state, step)
        stopped = step.x.copy()
        for part in state.parts:
            stopped[part.function.columns] = part.expansion.stopped(stopped[part.function.columns])
        if np.count_nonzero(np.abs(stopped - step.x) > 1e-6 * np.abs(step.x)) > 1:
            own = stopped[self.columns.index]
            curved = NewtonStep(
                stopped, scores_of(self.columns.block, own), float(self.gradient(state) @ own)
            )
            found = self.trial(state, curved, 1.0)
            if found.value < state.value + _ARMIJO * step.slope and np.isfinite(found.slope):
                return found
        return super().search(state, step)

    def pending(self, state: State) -> float:
        if self.dead_zone is None:
            return 0.0
        return np.count_nonzero(self._excess(state)) / len(self.columns.index)

    def advance(self, state: State, mu: float) -> State:
        x, scores = state.x, state.scores
        if self.pending(state):
            used = np.zeros(len(x), dtype=bool)
            used[self.columns.index] = True
            # A column leaves once the penalty holds it at 0 with room to spare. That must stop, or it cycles.
            if state.size < (1 - _PROGRESS) * self.pruned_at:
                pressing = self._beyond_dead_zone(self._needed_slope(state) / _SPARE) > 0
                used[WEIGHTS] &= (state.snapped[WEIGHTS] != 0) | pressing
                self.pruned_at = state.size
            self._choose_columns(state, used)
            x = x * used
            scores = scores_of(self.columns.block, x[self.columns.index])
        return self._state(x, scores, state.multipliers, mu)

    def iterate(self, state: State, error: float) -> Iterate:
        model = self.basis.with_scores_of(state.snapped, state.x)
        shared = {key: value for key, value in state.multipliers.items() if key[0] in ("hoisted", "additive")}
        dual = partial(self._dual, state, self.columns.index[WEIGHTS])
        return Iterate(state.x, model, state.hoisted_values, error, dual, shared)

    def _dual(self, state: State, working: Array) -> Dual:
        dual = state.dual(state.x, state.rows.dual())
        if self.dead_zone is not None:  # in a column that is left out, any subgradient at 0 gives a minorant
            penalty, minorant = dual.additive[0]
            slope = np.clip(self._needed_slope(state), *self.dead_zone)
            slope[working] = minorant.jacobian.adjoint(np.ones(1))[working]
            dual.additive[0] = penalty, Minorant(minorant.intercept, Jacobian.of(slope[None], by_entry=False))
        return dual

    # The working set of columns

    def _needed_slope(self, state: State) -> Array:
        """The slope that the penalty would need in each weight, to cancel that of all else."""
        if self._last_needed_slope is None or self._last_needed_slope[0] is not state:
            gradient = adjoint(self.block, state.rows.in_scores) + state.in_arguments + state.in_unknowns
            self._last_needed_slope = (
                state,
                state.additive[0].jacobian.adjoint(np.ones(1)) - gradient[WEIGHTS],
            )
        return self._last_needed_slope[1]

    def _beyond_dead_zone(self, slopes: Array) -> Array:
        assert self.dead_zone
        return np.abs(slopes - np.clip(slopes, *self.dead_zone))

    def _excess(self, state: State) -> Array:
        """For each column that is left out, by how much the penalty fails to hold its weight at 0."""
        excess = self._beyond_dead_zone(self._needed_slope(state)) * self.basis.sizes[WEIGHTS]
        excess[self.columns.index[WEIGHTS]] = 0
        return excess

    def _choose_columns(self, state: State, used: Array) -> None:
        excess = self._excess(state)
        count = min(max(np.count_nonzero(used), _FIRST_COLUMNS), np.count_nonzero(excess))
        chosen = used.copy()
        chosen[np.argsort(-excess)[:count]] = True
        self.columns, self._gradient = WorkingColumns.of(self.basis, self.block, chosen), None

"""The method of multipliers on a joint problem.

Every quantity is a sum over blocks. In memory there is one, which keeps its state and its multipliers. On
Dask, each sum is a pass that keeps nothing, so the smoothing alone closes the gap there.

A Newton system is solved by conjugate gradients for as long as a factor of it would take. They are
preconditioned by the last factor, or before there is one by the diagonal.

The loss is flat where all classes move alike. Under a penalty such as the 1-norm, only its kinks hold those
directions, so they are smoothed more widely, and a cold start begins at a much larger μ.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block
from crc_compiler.resources import require_memory, usable_memory
from crc_compiler.solvers import linalg
from crc_compiler.solvers.certificate.joint_dual import JointDual
from crc_compiler.solvers.functions.stacks import Each
from crc_compiler.solvers.newton.joint_lagrangian import JointRowLagrangian, JointRowState, chained
from crc_compiler.solvers.newton.line_search import Trial
from crc_compiler.solvers.newton.multipliers import NewtonStep, Space, damping_for, residual_of
from crc_compiler.solvers.objective.gathered_risk import GatheredRisk, as_sum
from crc_compiler.solvers.objective.joint import JointObjective, JointProblem
from crc_compiler.solvers.objective.unknowns import WEIGHTS
from crc_compiler.solvers.solver import Iterate

_FEWEST_ITERATIONS, _MOST_ITERATIONS = 4, 1000
_BYTES_A_CELL = 48  # of the Hessian, at the peak of forming and factoring it
_PASS = 0.05  # seconds of overhead, on Dask
_SOFTER, _KINKED_MU = 100.0, 1e4
_ARMIJO = 1e-4
_BACKTRACKING = 0.25 ** np.arange(6)  # lengths of a step that stops at kinks


def _on_block(
    objective: JointObjective, x: Array, mu: float, work: Callable[[JointRowState], Any], block: Block
) -> Any:
    with np.errstate(all="ignore"):
        return work(JointRowState(JointRowLagrangian(objective, block), x, {}, mu))


def _gradients(objective: JointObjective, x: Array, mu: float, block: Block, rows: Array) -> Array:
    return _on_block(objective, x, mu, methodcaller("row_gradients", rows), block)


def _on_dual(work: Callable[[Any], Any], rows: JointRowState) -> Any:
    return work(rows.dual)


class JointState:
    """The augmented Lagrangian at the unknowns x."""

    def __init__(self, space: JointSpace, x: Array, multipliers: dict[Any, Any], mu: float):
        self.problem, self.x, self.before, self.mu = space.problem, x, multipliers, mu
        self.objective = objective = space.objective
        self.model, in_model = objective.basis.model(x), np.zeros(x.shape)
        self.penalties = []
        for i, penalty in enumerate(objective.penalties):
            own_mu = mu * _SOFTER if penalty.kinks_by_entry else mu
            stack = Each(penalty, self.model[:, penalty.columns], multipliers.get(("penalty", i)), own_mu)
            multipliers["penalty", i] = stack.before
            in_model[:, penalty.columns] += stack.jacobians.adjoint(np.ones(stack.value.shape))
            self.penalties.append((penalty, stack))
        self.rows = space.lagrangian and JointRowState(space.lagrangian, x, multipliers, mu)
        self.risk = None
        if not self.rows and not objective.aggregator.is_sum:
            self.objective = as_sum(objective)
            losses = partial(_on_block, self.objective, x, mu, attrgetter("loss.value"))
            self.risk = GatheredRisk(self.problem, losses, multipliers.get("risk"), mu)
        value, exact, self.loss_slack, gradient = self.total(JointRowState.sums)
        if self.risk:
            value, exact = value + self.risk.offset, exact + self.risk.offset
            self.loss_slack += self.risk.aggregate.slack
        of_penalties = sum(float(stack.value.sum()) for _, stack in self.penalties)
        self.value, self.size = value + of_penalties, abs(exact + of_penalties)
        self.gradient = (gradient + objective.basis.slope_in_unknowns(in_model)) * space.free

    def total(self, work: Callable[[JointRowState], Any]) -> Any:
        """The sum of some work over the blocks' states."""
        if self.rows:
            return work(self.rows)
        return (self.risk or self.problem).rows.total(
            partial(_on_block, self.objective, self.x, self.mu, work)
        )

    def _slack(self, with_prox: bool) -> float:
        found = sum(float(stack.slack.sum()) for r, stack in self.penalties if r.has_prox == with_prox)
        return found + (self.total(methodcaller("slack", with_prox)) if self.objective.is_robust else 0.0)

    @cached_property
    def rough_slack(self) -> float:
        return self.loss_slack + self._slack(with_prox=True)

    @cached_property
    def slack(self) -> float:
        return self.rough_slack + self._slack(with_prox=False)

    @property
    def multipliers(self) -> dict[Any, Any]:
        found: dict[Any, Any] = {
            ("penalty", i): stack.multipliers for i, (_, stack) in enumerate(self.penalties)
        }
        if self.risk:
            found["risk"] = self.risk.aggregate.multipliers
        return found | (self.rows.multipliers if self.rows else {})

    def dual(self) -> JointDual:
        minorant = owner.aggregate.minorant if (owner := self.rows or self.risk) else None
        return JointDual.of(
            self.x,
            lambda work: self.total(partial(_on_dual, work)),
            [(penalty, stack.minorants) for penalty, stack in self.penalties],
            allowance=minorant.cost if minorant else 0.0,
            row_weights=minorant.slopes if minorant else None,
        )

    # The Hessian

    @cached_property
    def _curvatures(self) -> list[tuple[Any, Any]]:
        return [(r, stack.curvatures(np.ones(stack.value.shape))) for r, stack in self.penalties]

    def times(self, step: Array) -> Array:
        basis = self.objective.basis
        moves, in_model = basis.step(step), np.zeros(step.shape)
        for penalty, curvature in self._curvatures:
            in_model[:, penalty.columns] += curvature.times(moves[:, penalty.columns])
        return self.total(methodcaller("times", step)) + basis.slope_in_unknowns(in_model)

    def diagonal(self) -> Array:
        found = self.total(JointRowState.diagonal)
        for penalty, curvature in self._curvatures:
            found[:, penalty.columns] += curvature.diagonal
        return found

    def matrix(self) -> Array:
        matrix, every = self.total(JointRowState.matrix), np.arange(len(self.x))
        if self.risk:
            matrix += self.risk.hessian(partial(_gradients, self.objective, self.x, self.mu))
        for penalty, curvature in self._curvatures:
            blocks = chained(self.objective.basis, curvature.matrices(), penalty)
            matrix.reshape(self.x.shape * 2)[every, :, every] += blocks
        return matrix


class JointSpace(Space[JointState]):
    """Unknowns with a row for each class, all of which are in the working set."""

    def __init__(self, problem: JointProblem):
        super().__init__(problem)
        self.objective = objective = problem.objective
        self.lagrangian = (
            None if problem.rows.distributed else JointRowLagrangian(objective, problem.rows.whole)
        )
        self.sizes = np.broadcast_to(objective.basis.sizes, objective.shape)
        self.free, self.modulus = self.sizes > 0, objective.modulus
        if any(penalty.kinks_by_entry for penalty in objective.penalties):
            self.cold_mu = _KINKED_MU
        self.factor: linalg.Operator | None = None
        self.iterating = True  # whether conjugate gradients served for the last step, or may do so now

    def begin(self, x: Array, multipliers: dict[Any, Any], mu: float) -> JointState:
        return JointState(self, x * self.free, multipliers, mu)

    def advance(self, state: JointState, mu: float) -> JointState:
        return JointState(self, state.x, state.multipliers, mu)

    def pending(self, state: JointState) -> float:
        return 0.0

    def residual(self, state: JointState) -> float:
        used = self.objective.basis.sizes > 0
        used[-1] = True
        return residual_of(state.gradient[:, used], self.objective.basis.sizes[used], self.modulus[used])

    def mismatch(self, state: JointState) -> float:
        lacking = np.zeros(state.x.shape)
        if state.rows:
            lacking[WEIGHTS] = state.rows.lacking()
        for penalty, stack in ((r, stack) for r, stack in state.penalties if not r.has_prox):
            weights, cuts = np.ones(stack.value.shape), stack.minorants.jacobians
            lacking[:, penalty.columns] += stack.jacobians.adjoint(weights) - cuts.adjoint(weights)
        convex = self.modulus > 0
        return float((lacking[:, convex] ** 2 / (2 * self.modulus[convex])).sum())

    def newton_step(self, state: JointState) -> NewtonStep:
        gradient = state.gradient.ravel()
        if (damping := damping_for(gradient, self.sizes.ravel())) is None:
            return NewtonStep(state.gradient, np.zeros(0), 0.0)
        step = self._solve(state, -gradient, damping)
        return NewtonStep(step.reshape(state.x.shape), np.zeros(0), float(gradient @ step))

    def _solve(self, state: JointState, b: Array, damping: Array) -> Array:
        free, limit = self.free.ravel(), self._affordable_iterations(state)
        must_iterate = limit == _MOST_ITERATIONS
        if must_iterate or (self.iterating and limit >= _FEWEST_ITERATIONS):

            def product(step: Array) -> Array:
                return state.times((step * free).reshape(state.x.shape)).ravel() * free + damping * step

            diagonal = state.diagonal().ravel() + damping
            step, reached = linalg.conjugate_gradients(
                product, b, diagonal, linalg.FORCING, limit, self.factor
            )
            if reached or must_iterate:
                return step
            self.iterating = self.factor is None  # a factor that fails once is out of date at each step
        matrix = state.matrix()
        matrix[~free] = matrix[:, ~free] = 0
        matrix.flat[:: len(b) + 1] += damping
        self.factor = linalg.inverse(matrix)
        return self.factor(b)

    def _affordable_iterations(self, state: JointState) -> int:
        """How many take as long as a factor."""
        rows, classes, size, own = self.problem.rows, len(state.x), state.x.size, state.rows
        if state.risk:  # whose curvature is known only as a matrix
            require_memory(
                _BYTES_A_CELL * size**2, f"a risk over Dask rows, with {size:,} weights,", "use fewer"
            )
            return 0
        if _BYTES_A_CELL * size**2 > usable_memory():
            return _MOST_ITERATIONS
        a_cell = linalg.CELL if own and sparse.issparse(rows.whole.X) else 2 * linalg.FLOP
        iteration = classes * (2 * rows.cells * a_cell + 8 * rows.count * linalg.CELL)
        if own and own.curved_entries:
            iteration = 5 * linalg.CELL * len(own.curved_entries[0]) * (rows.cells / rows.count + 5)
        iteration += linalg.CALL * (1 + len(own.parts)) if own else _PASS + iteration
        iteration += linalg.CELL * size**2 * (self.factor is not None)
        curved = own.curved_rows() if own else rows.count
        return int(min(linalg.factoring_seconds(size, curved) / iteration, _MOST_ITERATIONS))

    def trial(self, state: JointState, step: NewtonStep, length: float) -> Trial[JointState]:
        there = JointState(self, state.x + length * step.x, state.before, state.mu)
        return Trial(length, there.value, float(np.vdot(there.gradient, step.x)), there)

    def search(self, state: JointState, step: NewtonStep) -> Trial[JointState]:
        """First try steps with each weight stopped at its next kink, which lets many reach one at once."""
        basis = self.objective.basis
        kinked = [(penalty, stack) for penalty, stack in state.penalties if penalty.kinks_by_entry]
        for length in _BACKTRACKING if kinked else ():
            stopped = (whole := basis.step(length * step.x)).copy()
            for penalty, stack in kinked:
                own = zip(stack.expansions, stopped[:, penalty.columns], strict=True)
                stopped[:, penalty.columns] = [expansion.stopped(moves) for expansion, moves in own]
            if np.count_nonzero(np.abs(stopped - whole) > 1e-6 * np.abs(whole)) <= 1:
                break
            model = basis.with_scores_of(state.model + stopped, state.x + length * step.x)
            found = JointState(self, basis.unknowns(model) * self.free, state.before, state.mu)
            if found.value < state.value + _ARMIJO * length * step.slope:
                return Trial(length, found.value, 0.0, found)
        return super().search(state, step)

    def iterate(self, state: JointState, error: float) -> Iterate:
        basis, model = self.objective.basis, state.model.copy()
        for penalty, stack in state.penalties:
            own = zip(stack.expansions, model[:, penalty.columns], strict=True)
            model[:, penalty.columns] = [expansion.snap(w) for expansion, w in own]
        return Iterate(state.x, basis.with_scores_of(model, state.x), [], error, state.dual)

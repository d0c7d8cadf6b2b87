"""The method of multipliers for a kernel model w = Σ αᵢ·φ(xᵢ), on a working set of support rows.

The regularizer and the penalty see only u = ‖w‖ = √(αᵀKα). Let p be the slopes in the scores, F the
objective's dependence on u, κ = F′/u and n = w/u. The gradient in w is Φᵀγ with γ = p + κα, and

    H = κ·I + (F″ − κ)·nnᵀ + Σ over curved rows of (σᵢφᵢ + τᵢn)(σᵢφᵢ + τᵢn)ᵀ.

By Woodbury's identity a Newton step takes one factor of I + σKσ/κ on the curved rows, and three equations for
the intercept, the change ν in u, and the multiplier η along n. Rows of K are computed when first needed, and
serve every class.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.solvers import linalg
from crc_compiler.solvers.certificate.dual_point import Dual, RowDual
from crc_compiler.solvers.newton.lagrangian import Lagrangian, Multipliers, RowLagrangian, RowState, State
from crc_compiler.solvers.newton.line_search import Trial
from crc_compiler.solvers.newton.multipliers import NewtonStep, Space
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.objective.smoothed_loss import LossMinorant
from crc_compiler.solvers.objective.span import KernelMatrix
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, joined
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Start

_FIRST_ROWS = 200
_GROWTH = 0.5  # entering rows for each support row
_DAMPING = 1e-2  # of the slope in b; so no step in b is longer than 100 typical errors
_LEAST_CURVATURE = 1e-12  # of the problem's height


class KernelNewton(IterativeSolver):
    """Semismooth Newton steps in the span of the support rows."""

    name = "kernel"

    def accepts(self, problem: Problem) -> bool:
        radial = not problem.objective.regularizer.by_row and all(
            f.has_prox for f in problem.shared_functions
        )
        return (
            not problem.rows.explicit and radial and problem.expands and problem.objective.aggregator.is_sum
        )

    def cost(self, problem: Problem) -> float:
        return 50 * linalg.factoring_seconds(problem.rows.count // 8)

    def iterates(self, problem: Problem, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        return SupportRows(problem).iterates(start, accuracy)


class SupportRows(Space[State]):
    """A state's x is (α, Kα, b). Carrying Kα along, a step reads only the rows of K whose slopes change."""

    cold_mu = 0.15  # a larger μ would give most support rows a curvature, and they must be factored

    def __init__(self, problem: Problem):
        super().__init__(problem)
        self.objective, self.block = problem.objective, problem.rows.whole
        self.K: KernelMatrix = self.block.X
        self.count, self.free = len(self.block), self.objective.basis.has_intercept
        self.light = replace(self.block, X=np.zeros((self.count, 0)))  # which can be indexed
        self.all = RowLagrangian(self.objective, self.light)
        self.rows = np.zeros(0, dtype=int)  # the working set
        self.slopes: Array = np.zeros(self.count)  # p at the last gradient
        self.slopes_image = np.zeros(self.count)  # Kp
        self._outside: tuple[State, Array] | None = None

    def mu_divisor(self, steps: int) -> float:
        """Quicker than with features, since a small μ leaves fewer rows to factor."""
        return 2 * super().mu_divisor(steps)

    def _choose(self, rows: Array) -> None:
        self.rows, self.lagrangian = rows, Lagrangian(self.objective, self.light[rows])

    def _parts(self, x: Array) -> tuple[Array, Array, float]:
        alpha, image = x[WEIGHTS].reshape(2, self.count)
        return alpha, image, float(x[INTERCEPT])

    def _state(self, x: Array, multipliers: Multipliers, mu: float) -> State:
        alpha, image, intercept = self._parts(x)
        arguments = np.array([np.sqrt(max(alpha @ image, 0)), intercept + self.objective.basis.level])
        return State(self.lagrangian, x, image[self.rows, None] + intercept, arguments, multipliers, mu)

    def begin(self, x: Array, multipliers: Multipliers, mu: float) -> State:
        random, sign = np.random.default_rng(0), self.block.sign
        classes = (np.flatnonzero(sign > 0), np.flatnonzero(sign < 0))
        first = [random.permutation(rows)[: _FIRST_ROWS // 2] for rows in classes]
        alpha = x[WEIGHTS]
        self._choose(np.flatnonzero(alpha) if alpha.any() else np.sort(np.concatenate(first)))
        return self._state(joined(np.concatenate([alpha, self.K @ alpha]), x[INTERCEPT]), {}, mu)

    def _curvatures(self, state: State) -> tuple[float, float, float]:
        """κ, F″, and the penalty's curvature in b."""
        own = np.zeros(2)
        for part in state.parts:
            own[part.function.columns] += part.curvature.times(np.ones(1))
        norm, least = state.arguments[0], _LEAST_CURVATURE * self.problem.height / self.objective.unit**2
        return max(state.in_arguments[0] / norm if norm else own[0], least), own[0], own[1] + least

    def _gradient(self, state: State) -> tuple[Array, Array, float]:
        """γ, Kγ, and the slope in b."""
        (alpha, image, _), norm = self._parts(state.x), state.arguments[0]
        slopes = np.bincount(self.rows, state.rows.in_scores[:, 0], self.count)
        self.slopes_image += self.K.times(slopes - self.slopes)
        self.slopes, kappa = slopes, state.in_arguments[0] / norm if norm else 0.0
        in_intercept = (slopes.sum() + state.in_arguments[1]) * self.free
        return slopes + kappa * alpha, self.slopes_image + kappa * image, in_intercept

    def residual(self, state: State) -> float:
        modulus = np.sum(self.objective.penalties[0].modulus)
        if not modulus:
            return np.inf
        gamma, products, in_intercept = self._gradient(state)
        return float(gamma @ products + in_intercept**2) / modulus + abs(in_intercept) * self.objective.unit

    def _curvature_factors(self, state: State) -> tuple[Array, Array, Array]:
        """The curved rows, and their σ and τ."""
        factors = state.rows.loss.curvature_factors()
        curved = self.rows[factors.rows]
        (sigma,) = self.objective.datafit.in_scores(self.block, factors.coefficients, curved).T
        tau = np.zeros(len(curved))
        for mixes, expansion in zip(state.rows.part.terms.hoisted, state.hoisted, strict=True):
            rises = expansion.jacobian.apply(np.ones(1))
            for side, mix in mixes.items():
                tau += side * factors.coefficients[side] * mix.apply_to(factors.rows, rises)
        return curved, sigma, tau

    def newton_step(self, state: State) -> NewtonStep:
        gamma, products, in_intercept = self._gradient(state)
        kappa, along, in_b = self._curvatures(state)
        curved, sigma, tau = self._curvature_factors(state)
        norm = state.arguments[0]
        normal, image = (part / (norm or np.inf) for part in self._parts(state.x)[:2])  # n and Kn

        # The curved rows' responses r = (1, η, Δb, ν)·R, from (I + σKσ/κ)·r = σ·(Δb − (Kγ + η·Kn)/κ) + τ·ν.
        right = np.array([-sigma * products[curved] / kappa, -sigma * image[curved] / kappa, sigma, tau])
        R = self._responses(curved, sigma / np.sqrt(kappa), right)
        in_b += _DAMPING * abs(in_intercept) / self.objective.unit
        equations = np.array([
            R @ tau + [0, -1, 0, (along - kappa) * bool(norm)],  # η = τ·r + (F″ − κ)·ν
            R @ sigma + [in_intercept, 0, in_b, 0] if self.free else [0, 0, 1, 0],  # no slope is left in b
            R @ (sigma * image[curved]) + [image @ gamma, 1, 0, kappa],  # ν = n·Δw
        ])  # fmt: skip
        try:
            eta, intercept, growth = np.linalg.solve(equations[:, 1:], -equations[:, 0])
        except np.linalg.LinAlgError:
            return NewtonStep(gamma, gamma, 0.0)

        change = np.bincount(curved, sigma * (np.array([1, eta, intercept, growth]) @ R), self.count)
        step = -(gamma + eta * normal + change) / kappa
        moved = -(products + eta * image + self.K.times(change)) / kappa  # K·step
        slope = gamma @ moved + in_intercept * intercept
        return NewtonStep(
            np.concatenate([step, moved, [intercept]]), moved[self.rows, None] + intercept, float(slope)
        )

    def _responses(self, rows: Array, scale: Array, right: Array) -> Array:
        """Solve (I + scale·K·scale)·r = b on these rows, for each row b of `right`."""
        if not len(rows):
            return right
        system = self.K.part(rows)
        system[np.diag_indices_from(system)] += scale**-2
        solve = linalg.inverse(system)
        return np.array([solve(b / scale) / scale if b.any() else b for b in right])

    def trial(self, state: State, step: NewtonStep, length: float) -> Trial[State]:
        there = self._state(state.x + length * step.x, state.before, state.mu)
        growth = self._parts(there.x)[0] @ self._parts(step.x)[1] / (there.arguments[0] or np.inf)
        slope = np.vdot(there.rows.in_scores, step.scores) + there.in_arguments @ [growth, step.x[INTERCEPT]]
        return Trial(length, there.value, float(slope), there)

    def _violations(self, state: State) -> Array:
        """The weighted loss of each row outside the working set."""
        if self._outside is None or self._outside[0] is not state:
            _, image, intercept = self._parts(state.x)
            every = RowState(
                self.all, image[:, None] + intercept, state.arguments, state.hoisted_values, {}, state.mu
            )
            losses = every.loss.maximum.exact[:, 0] - self.objective.datafit.floor
            losses[self.rows] = 0
            self._outside = state, np.maximum(losses, 0) * every.loss.weight
        return self._outside[1]

    def pending(self, state: State) -> float:
        return np.count_nonzero(self._violations(state)) / len(self.rows)

    @staticmethod
    def _supporting(state: State) -> Array:
        return np.any([slope != 0 for slope in state.rows.loss.slopes.values()], axis=0)

    def advance(self, state: State, mu: float) -> State:
        multipliers, violations = state.multipliers, self._violations(state)
        if violations.any():
            room = max(int(_GROWTH * np.count_nonzero(self._supporting(state))), _FIRST_ROWS)
            count = min(room, int(np.count_nonzero(violations)))
            entering = np.argsort(-violations)[:count]
            # A row enters with the dual variables of one that has no loss.
            duals = multipliers["loss"]
            resting = np.zeros((len(duals), count, 1))
            resting[np.argmin([branch.branch.degree for branch in self.all.branches])] = 1
            multipliers["loss"] = np.concatenate([duals, resting], axis=1) if len(duals) > 1 else duals
            self._choose(np.append(self.rows, entering))
        return self._state(state.x, multipliers, mu)

    def iterate(self, state: State, error: float) -> Iterate:
        (alpha, _, intercept), rows = self._parts(state.x), self.rows
        shrinkage = state.snapped[0] / (state.arguments[0] or 1)
        kept = shrinkage * np.bincount(rows, self._supporting(state), self.count)
        model, x = self.objective.basis.model(joined(alpha * kept, intercept)), joined(alpha, intercept)
        return Iterate(x, model, state.hoisted_values, error, lambda: self._dual(state, x, rows))

    def _dual(self, state: State, x: Array, rows: Array) -> Dual:
        """Each row outside the working set has its floor as its minorant."""
        weights = self.objective.aggregator.expand(
            self.block, np.zeros(self.count), None, state.mu
        ).minorant.slopes
        own, floors = state.rows.loss.minorant, self.objective.datafit.floor * weights
        intercept = floors.copy()
        intercept[rows] = own.intercept
        slopes = {side: np.bincount(rows, slope, self.count) for side, slope in own.slopes.items()}
        minorant = LossMinorant(intercept, slopes)
        return state.dual(
            x, RowDual(self.objective.datafit, self.block, self.all.terms, floors, minorant, [], [])
        )

"""The method of multipliers for a kernel model w = Σ αᵢ·φ(xᵢ), on a working set of support rows.

The regularizer and the penalty see only u = ‖w‖ = √(αᵀKα). Let p be the slopes in the scores, F the
objective's dependence on u, κ = F′/u and n = w/u. The gradient in w is Φᵀγ with γ = p + κα, and

    H = κ·I + (F″ − κ)·nnᵀ + Σ over bent rows of (σᵢφᵢ + τᵢn)(σᵢφᵢ + τᵢn)ᵀ.

By Woodbury's identity a Newton step takes one factor of I + σKσ/κ on the bent rows, and three equations for
the intercept, the change ν in u, and the force η along n. Rows of K are computed when first needed, and
serve every class.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.resources import check_time
from crc_compiler.solvers import linear
from crc_compiler.solvers.basis import Basis
from crc_compiler.solvers.dual import Dual, RowDual
from crc_compiler.solvers.lagrangian import Lagrangian, Multipliers, RowLagrangian, RowState, State
from crc_compiler.solvers.line_search import Trial
from crc_compiler.solvers.loss import LossMinorant
from crc_compiler.solvers.multipliers import COLD_WIDTH, Space, Step, method_of_multipliers
from crc_compiler.solvers.problem import Problem
from crc_compiler.solvers.rows import Block, Rows
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Start

_CELLS_AT_ONCE = 1 << 19
_FIRST_ROWS = 200
_NEAR = 0.05  # typical errors: a row this near a kink stays in the working set
_LEAST_CURVATURE = 1e-12  # of the problem's height


class KernelMatrix:
    """K, as the features of a block: `K @ α` gives the scores, and `p @ K` is Σ pᵢφᵢ as coefficients."""

    __array_ufunc__ = None  # so that `array @ K` comes here

    def __init__(self, compute: Callable[[Array], Array], count: int):
        self.compute, self.shape = compute, (count, count)
        self.stored = np.empty((count, count))  # only the pages that are written take memory
        self.slots, self.used = np.full(count, -1), 0
        self._last = np.zeros(count), np.zeros(count)

    def _require(self, rows: Array) -> None:
        missing = rows[self.slots[rows] < 0]
        size = max(_CELLS_AT_ONCE // self.shape[0], 1)
        for start in range(0, len(missing), size):
            check_time()
            part = missing[start : start + size]
            self.stored[self.used : self.used + len(part)] = self.compute(part)
            self.slots[part] = self.used + np.arange(len(part))
            self.used += len(part)

    def part(self, rows: Array) -> Array:
        """K on these rows and columns."""
        self._require(rows)
        return submatrix(self.stored, self.slots[rows], rows)

    def __matmul__(self, alpha: Array) -> Array:
        if not np.array_equal(alpha, self._last[0]):
            rows = np.flatnonzero(alpha)
            self._require(rows)
            if 4 * len(rows) < self.used:
                product = alpha[rows] @ self.stored[self.slots[rows]]
            else:
                product = np.bincount(self.slots[rows], alpha[rows], self.used) @ self.stored[: self.used]
            self._last = alpha.copy(), product
        return self._last[1]

    def __rmatmul__(self, slopes: Array) -> Array:
        return slopes

    @cached_property
    def typical(self) -> float:
        """The squared length of a typical row's features."""
        return float(np.median(self.part(np.arange(min(self.shape[0], 16))).diagonal())) or 1.0

    def norm(self, alpha: Array) -> float:
        return float(np.sqrt(max(alpha @ (self @ alpha), 0)))


def submatrix(matrix: Array, rows: Array, columns: Array) -> Array:
    """matrix[rows][:, columns], by parts that stay in the cache."""
    found = np.empty((len(rows), len(columns)))
    size = max(_CELLS_AT_ONCE // 8 // matrix.shape[1], 1)
    for start in range(0, len(rows), size):
        np.take(
            matrix[rows[start : start + size]], columns, axis=1, out=found[start : start + size], mode="clip"
        )
    return found


class KernelRows(Rows):
    """Rows whose features are a `KernelMatrix`. They are never cut into blocks, or sampled."""

    explicit = False

    @cached_property
    def _blocks(self) -> list[Block]:
        return [self.whole]

    @property
    def enough(self) -> int:
        return self.count

    def sample(self, count: int) -> Block:
        return self.whole

    def changed(self, change: Callable[[Block], Block]) -> Rows:
        return KernelRows(change(self.whole))

    def canonical(self) -> Rows:
        return self


@dataclass(frozen=True)
class KernelBasis(Basis):
    """The unknowns and the model are (α, b), and the functions' arguments (‖w‖, b)."""

    matrix_of_rows: Any = None

    @property
    def fixed(self) -> Array:
        return np.array([False, not self.sizes[-1]])

    @property
    def argument_sizes(self) -> Array:
        return np.array([self.model_sizes[0] * np.sqrt(self.matrix_of_rows.typical), self.model_sizes[-1]])

    def arguments(self, model: Array) -> Array:
        return np.array([self.matrix_of_rows.norm(model[:-1]), model[-1]])

    def slope_in_model(self, y: Array) -> Array:
        """By Cauchy and Schwarz, a slope y in w is no worse than −‖y‖ in ‖w‖."""
        return np.array([-self.matrix_of_rows.norm(y[:-1]), y[-1]])


def in_span(rows: Rows, level: float | None, unit: float) -> tuple[Rows, Basis]:
    """The basis for a kernel's rows. `level` is None without an intercept."""
    K = rows.whole.X
    sizes = np.append(np.full(rows.count, unit / K.typical), unit)
    basis = KernelBasis(np.append(sizes[:-1], unit * (level is not None)), sizes, (), level or 0.0, None, K)
    return rows.changed(lambda block: replace(block, offset=block.offset - basis.level)), basis


class KernelNewton(IterativeSolver):
    """Semismooth Newton steps in the span of the support rows."""

    name = "kernel"

    def accepts(self, problem: Problem) -> bool:
        radial = not problem.objective.hedge.by_row and all(f.has_prox for f in problem.functions)
        return not problem.rows.explicit and radial and problem.expands

    def cost(self, problem: Problem) -> float:
        return 50 * linear.factoring_seconds(problem.rows.count // 8)

    def iterates(self, problem: Problem, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        start = start or Start(np.zeros(problem.features + 1), COLD_WIDTH)
        return method_of_multipliers(Support(problem), start.x, {}, min(start.distance, COLD_WIDTH), accuracy)


class Support(Space):
    """The coefficients of the working rows, and the intercept."""

    def __init__(self, problem: Problem):
        super().__init__(problem)
        self.objective, self.block = problem.objective, problem.rows.whole
        self.K: KernelMatrix = self.block.X
        self.light = replace(self.block, X=np.zeros((len(self.block), 0)))  # which can be indexed
        self.all = RowLagrangian(self.objective, self.light)
        self.free = bool(self.objective.basis.sizes[-1])
        # A row outside the working set rests on the lowest branch.
        levels = [
            np.inf if np.any(b.branch.slopes[0]) or np.any(b.branch.slopes[1]) else 0
            for b in self.all.branches
        ]
        self.resting = np.zeros((len(levels), len(self.block), 1))
        self.resting[np.argmin(levels)] = 1
        self.rows = np.zeros(0, dtype=int)
        self._outside: tuple[State, RowState] | None = None

    def _choose(self, rows: Array) -> None:
        if not np.array_equal(rows, self.rows):
            self.rows, self.matrix = rows, self.K.part(rows)
            self.lagrangian = Lagrangian(self.objective, self.light[rows])

    def _state(self, x: Array, scores: Array, multipliers: Multipliers, width: float) -> State:
        norm = np.sqrt(max(x[:-1] @ (scores - x[-1]), 0))
        return State(
            self.lagrangian,
            x,
            scores,
            np.array([norm, x[-1] + self.objective.basis.level]),
            multipliers,
            width,
        )

    def _start(self, x: Array, multipliers: Multipliers, width: float) -> State:
        own = np.append(x[self.rows], x[-1])
        return self._state(own, self.matrix @ own[:-1] + own[-1], multipliers, width)

    def _whole(self, x: Array) -> Array:
        return np.append(np.bincount(self.rows, x[:-1], len(self.block)), x[-1])

    def begin(self, x: Array, multipliers: Multipliers, width: float) -> State:
        random, sign = np.random.default_rng(0), self.block.sign
        classes = (np.flatnonzero(sign > 0), np.flatnonzero(sign < 0))
        first = [random.permutation(rows)[: _FIRST_ROWS // 2] for rows in classes]
        self._choose(np.flatnonzero(x[:-1]) if x[:-1].any() else np.sort(np.concatenate(first)))
        return self._start(x, {"loss": self.resting[:, self.rows]}, width)

    def _curvatures(self, state: State) -> tuple[float, float, float]:
        """κ, F″, and the penalty's curvature in b."""
        own = np.zeros(2)
        for part in state.parts:
            own[part.function.columns] += part.curvature.times(np.ones(1))
        norm, least = state.arguments[0], _LEAST_CURVATURE * self.problem.height / self.objective.unit**2
        return max(state.in_arguments[0] / norm if norm else own[0], least), own[0], own[1] + least

    def _gradient(self, state: State) -> tuple[Array, float]:
        norm, slopes = state.arguments[0], state.rows.in_score
        in_weights = slopes + (state.in_arguments[0] / norm if norm else 0) * state.x[:-1]
        return in_weights, (slopes.sum() + state.in_arguments[1]) * self.free

    def residual(self, state: State) -> float:
        modulus = np.sum(self.objective.penalties[0].modulus)
        gamma, in_intercept = self._gradient(state)
        if not modulus:
            return np.inf
        return (
            float(gamma @ self.matrix @ gamma + in_intercept**2) / modulus
            + abs(in_intercept) * self.objective.unit
        )

    def newton_step(self, state: State) -> Step:
        (gamma, in_intercept), (kappa, along, in_b) = self._gradient(state), self._curvatures(state)
        norm, bends, rows = state.arguments[0], state.rows.loss.bends(), state.rows
        normal = state.x[:-1] / norm if norm else 0 * gamma
        products, image = self.matrix @ gamma, (state.scores - state.x[-1]) / (norm or np.inf)
        sigma = -rows.block.sign[bends.rows] * sum(bends.coefficients.values())
        tau = np.zeros(len(sigma))
        for mixes, expansion in zip(rows.part.terms.hoisted, state.hoisted, strict=True):
            for side, mix in mixes.items():
                tau += (
                    side
                    * bends.coefficients[side]
                    * mix.apply_to(bends.rows, expansion.jacobian.push(np.ones(1)))
                )
        # The bends' responses r = R·(1, η, Δb, ν), from (I + σKσ/κ)·r = σ·(Δb − (Kγ + η·Kn)/κ) + τ·ν.
        right = np.array(
            [-sigma * products[bends.rows] / kappa, -sigma * image[bends.rows] / kappa, sigma, tau]
        )
        R = self._responses(bends.rows, sigma / np.sqrt(kappa), right)
        equations = np.array([
            R @ tau + [0, -1, 0, (along - kappa) * bool(norm)],
            R @ sigma + [in_intercept, 0, in_b + 1e-4 * abs(in_intercept) / self.objective.unit, 0] if self.free else [0, 0, 1, 0],
            R @ (sigma * image[bends.rows]) + [image @ gamma, 1, 0, kappa],
        ])  # fmt: skip
        try:
            force, intercept, _ = found = np.linalg.solve(equations[:, 1:], -equations[:, 0])
        except np.linalg.LinAlgError:
            return Step(gamma, gamma, 0.0)
        pushed = np.bincount(bends.rows, sigma * (np.append(1, found) @ R), len(gamma))
        step = -(gamma + force * normal + pushed) / kappa
        slope = products @ step + in_intercept * intercept
        return Step(np.append(step, intercept), self.matrix @ step + intercept, float(slope))

    def _responses(self, rows: Array, scale: Array, right: Array) -> Array:
        """Solve (I + scale·K·scale)·r = b on these rows, for each row b of `right`."""
        if not len(rows):
            return right
        system = submatrix(self.matrix, rows, rows)
        system *= scale
        system *= scale[:, None]
        system[np.diag_indices_from(system)] += 1
        solve = linear.inverse(system)
        return np.array([solve(b) for b in right])

    def trial(self, state: State, step: Step, length: float) -> Trial[State]:
        there = self._state(
            state.x + length * step.x, state.scores + length * step.scores, state.before, state.width
        )
        growth = there.x[:-1] @ (step.scores - step.x[-1]) / (there.arguments[0] or np.inf)
        slope = there.rows.in_score @ step.scores + there.in_arguments @ [growth, step.x[-1]]
        return Trial(length, there.value, float(slope), there)

    def _everywhere(self, state: State) -> RowState:
        """All rows at this point, as if none had a multiplier."""
        if self._outside is None or self._outside[0] is not state:
            scores = self.block.scores(self._whole(state.x))
            found = RowState(
                self.all, scores, state.arguments, state.hoisted_values, {"loss": self.resting}, state.width
            )
            self._outside = state, found
        return self._outside[1]

    def _violations(self, state: State) -> Array:
        """The loss of each row outside the working set."""
        losses = self._everywhere(state).loss.maximum.exact[:, 0] - self.objective.loss.floor
        losses[self.rows] = 0
        return np.maximum(losses, 0) * self.block.weight

    def pending(self, state: State) -> float:
        return np.count_nonzero(self._violations(state)) / len(self.rows)

    def _supporting(self, state: State) -> Array:
        return np.any([slope != 0 for slope in state.rows.loss.slopes.values()], axis=0)

    def advance(self, state: State, width: float) -> State:
        multipliers, x = state.multipliers, self._whole(state.x)
        if self.pending(state):
            shares, violations = self.resting.copy(), self._violations(state)
            shares[:, self.rows] = multipliers["loss"]
            near = np.flatnonzero(self._everywhere(state).margin * state.width < min(_NEAR, 3 * state.width))
            supporting = self.rows[self._supporting(state)]
            count = min(max(len(supporting), _FIRST_ROWS), np.count_nonzero(violations))
            entering = np.argsort(-violations)[:count]
            if count < np.count_nonzero(violations):
                near = np.intersect1d(near, self.rows)
            self._choose(np.unique(np.concatenate([supporting, near, entering])))
            multipliers["loss"] = shares[:, self.rows]
        return self._start(x, multipliers, width)

    def iterate(self, state: State, error: float) -> Iterate:
        x, rows = self._whole(state.x), self.rows
        alpha = state.x[:-1] * self._supporting(state)
        norm = np.sqrt(max(alpha @ self.matrix @ alpha, 0))
        snapped = state.snapped[0]
        model = self.objective.basis.model(
            self._whole(np.append(alpha * (snapped / norm if norm else 0), x[-1]))
        )
        return Iterate(x, model, state.hoisted_values, error, lambda: self._dual(state, x, rows))

    def _dual(self, state: State, x: Array, rows: Array) -> Dual:
        """Each row outside the working set has its floor as its line."""
        own, count = state.rows.loss.minorant, len(self.block)
        floors = self.objective.loss.floor * self.block.weight
        intercept = floors.copy()
        intercept[rows] = own.intercept
        loss = LossMinorant(
            intercept, {side: np.bincount(rows, slope, count) for side, slope in own.slopes.items()}
        )
        return state.dual(x, RowDual(self.block, self.all.terms, floors, loss, [], []))

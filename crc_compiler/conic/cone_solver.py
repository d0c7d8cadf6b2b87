"""Solving a cone program, and judging the solution by its residuals."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.conic.affine import Affine, side_by_side
from crc_compiler.conic.backends import Outcome, by_clarabel, by_cvxpy, run
from crc_compiler.conic.cones import ConeBlock
from crc_compiler.conic.program import ConeProgram
from crc_compiler.resources import seconds_left

_RAY_LENGTH = 1e6  # a ray must rule out every solution up to this size
_NO_RAYS = {"tol_infeas_rel": 1e-40, "reduced_tol_infeas_rel": 1e-40}
# What to vary when Clarabel stalls.
_RETRIES: list[dict[str, Any]] = [
    {},
    {"max_step_fraction": 0.8, "static_regularization_constant": 1e-11, "iterative_refinement_max_iter": 30},
    {"max_step_fraction": 0.6, "equilibrate_enable": False, "min_switch_step_length": 1e-3},
]


@dataclass
class Solution:
    outcome: Outcome
    x: np.ndarray
    value: float = np.inf
    bound: float = -np.inf  # the dual objective, where the dual point is feasible
    multipliers: np.ndarray | None = None  # for the blocks' entries, in order; a ray if it is infeasible
    slack_worth: float = np.inf  # what x's distance from the cones is worth at the multipliers
    has_ray: bool = False  # whether a ray bears out INFEASIBLE or UNBOUNDED


@dataclass(frozen=True)
class ConeSolver:
    """Clarabel, or any solver that cvxpy knows by this name, at a relative tolerance."""

    name: str = "CLARABEL"
    tolerance: float = 1e-9
    stops_at_rays: bool = True  # a ray may show only that every solution is larger than about 1e8

    def solve(self, program: ConeProgram, scale: float = 1.0, retry: bool = True) -> Solution:
        """Solve with the tangents found so far. `scale` is the expected size of the objective."""
        data = _StandardForm(program.with_tangents(), scale)
        if self.name.upper() != "CLARABEL":
            return data.judge(*run(by_cvxpy, data, self.name.upper(), self.tolerance))
        solutions = []
        attempts = _RETRIES if retry else _RETRIES[:1]
        for settings in attempts:
            started = time.monotonic()
            settings = settings if self.stops_at_rays else settings | _NO_RAYS
            solutions.append(last := data.judge(*run(by_clarabel, data, settings, self.tolerance)))
            if last.outcome is not Outcome.STALLED:
                return last
            if last.value - last.bound < 100 * self.tolerance * scale or _no_time_for_another(started):
                break
        return max(solutions, key=lambda solution: (solution.bound, -solution.value))

    def solve_with_cuts(self, program: ConeProgram, scale: float = 1.0, rounds: int = 60) -> Solution:
        """Solve, adding tangents until the curves are met."""
        values = [-np.inf] * 3
        for _ in range(rounds):
            started = time.monotonic()
            values.append((solution := self.solve(program, scale)).value)
            if solution.outcome in (Outcome.INFEASIBLE, Outcome.UNBOUNDED) or _no_time_for_another(started):
                break
            stuck = len(values) > 15 and values[-1] - values[-4] < self.tolerance * scale
            if not refine(program, solution, 10 * self.tolerance) or stuck:
                break
        return solution


def _no_time_for_another(started: float) -> bool:
    """A solve that the deadline cuts off would lose the one before it too."""
    return seconds_left() < time.monotonic() - started


def refine(program: ConeProgram, solution: Solution, tolerance: float) -> bool:
    """Add tangents wherever the solution lies under a curve; say whether any was added."""
    added = [
        tangents.refine(argument.at(solution.x), above.at(solution.x), tolerance)
        for tangents, above, argument in program.curves
    ]
    return any(added)


class _StandardForm:
    """Minimise ½xᵀPx + qᵀx + offset with b − Ax in the cones; the objective is divided by `scale`."""

    def __init__(self, program: ConeProgram, scale: float):
        n, self.scale = program.unknowns, scale
        self.blocks: list[ConeBlock] = program.blocks
        entries = _flat([block.entries for block in self.blocks])
        self.A = sparse.csc_array((-entries.weights, (entries.cells, entries.columns)), (entries.shape[1], n))
        self.A.eliminate_zeros()
        self.b = entries.constant[0]
        linear, squares = _flat(program.linear), _flat(program.squares)
        root = squares.matrix(n)
        self.P = sparse.csc_array(root.T @ root * (2 / scale))
        if program.hessian is not None:
            padded = sparse.csc_array(program.hessian / scale)
            padded.resize((n, n))
            self.P = self.P + padded
        self.q = (np.bincount(linear.columns, linear.weights, n) + 2 * (root.T @ squares.constant[0])) / scale
        self.offset = linear.constant.sum() + (squares.constant**2).sum()
        self.sizes: Any = 1.0  # of the unknowns
        self.divisors: Any = 1.0  # of the rows
        if program.sizes is not None:
            self._rescale(program.sizes)

    def _rescale(self, sizes: np.ndarray) -> None:
        """Make the unknowns and each cone's entries about 1. A solver's own equilibration sees only A."""
        columns = sparse.diags_array(sizes)
        A = self.A @ columns
        largest = np.maximum(abs(A).max(axis=1).toarray().ravel(), np.abs(self.b))
        ends = np.cumsum([block.entries.constant.size for block in self.blocks])
        by_cone = [
            np.repeat(rows.reshape(block.entries.shape).max(axis=1), block.entries.shape[1])
            for block, rows in zip(self.blocks, np.split(largest, ends[:-1]), strict=True)
        ]
        self.sizes, self.divisors = sizes, np.maximum(np.concatenate(by_cone), np.finfo(float).tiny)
        self.A, self.b = sparse.csc_array(sparse.diags_array(1 / self.divisors) @ A), self.b / self.divisors
        self.P, self.q = sparse.csc_array(columns @ self.P @ columns), self.q * sizes

    @np.errstate(over="ignore", invalid="ignore")  # a stalled solver may return numbers of any size
    def judge(self, outcome: Outcome, x: np.ndarray, z: np.ndarray, s: np.ndarray | None = None) -> Solution:
        """`z` and `s` lie in the dual and the primal cones; `s` stands for b − Ax."""
        if outcome is Outcome.INFEASIBLE:  # Farkas: Aᵀz = 0 and bᵀz < 0
            return Solution(
                outcome, x, multipliers=z / self.divisors, has_ray=_is_ray(-self.b @ z, self.A.T @ z)
            )
        if outcome is Outcome.UNBOUNDED:
            return Solution(outcome, x, has_ray=s is not None and _is_ray(-self.q @ x, self.A @ x + s))
        if not np.isfinite(x).all() or not np.isfinite(z).all():
            return Solution(Outcome.STALLED, np.zeros(len(x)))
        curved = self.P @ x
        residual = np.abs(curved + self.q + self.A.T @ z)
        terms = np.abs(curved) + np.abs(self.q) + abs(self.A).T @ np.abs(z)
        # With a residual, the dual objective is a bound only up to the residual's worth at the solution.
        dual = -x @ curved / 2 - self.b @ z - residual @ np.abs(x)
        feasible = residual.max(initial=0) <= 1e-6 * max(terms.max(initial=0), 1e-2)
        value = (x @ curved / 2 + self.q @ x) * self.scale + self.offset
        bound = dual * self.scale + self.offset if feasible else -np.inf
        worth = np.inf if s is None else np.abs(z) @ np.abs(self.A @ x + s - self.b) * self.scale
        return Solution(outcome, x * self.sizes, value, bound, z * self.scale / self.divisors, worth)


def _is_ray(gain: float, residual: np.ndarray) -> bool:
    return bool(gain > _RAY_LENGTH * np.abs(residual).max(initial=0))


def _flat(parts: list[Affine]) -> Affine:
    return side_by_side([Affine.of(np.zeros((1, 0))), *(part.reshape(1, -1) for part in parts)])

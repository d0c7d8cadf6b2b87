"""Solving a cone program, with a lower bound on its optimum that can be trusted."""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.errors import SolveError
from crc_compiler.programs.affine import Affine, side_by_side
from crc_compiler.programs.program import Block, Kind, Program

_SETTINGS = {"verbose": False, "equilibrate_min_scaling": 1e-9, "equilibrate_max_scaling": 1e9}
_RAY_LENGTH = 1e6  # a ray must rule out every solution up to this size
# What to vary when Clarabel stalls.
_RETRIES: list[dict[str, Any]] = [
    {},
    {"max_step_fraction": 0.8, "static_regularization_constant": 1e-11, "iterative_refinement_max_iter": 30},
    {"max_step_fraction": 0.6, "equilibrate_enable": False, "min_switch_step_length": 1e-3},
]


class Outcome(Enum):
    SOLVED = "solved"
    STALLED = "stalled"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"


@dataclass
class Solution:
    outcome: Outcome
    x: np.ndarray
    value: float = np.inf
    bound: float = -np.inf  # the dual objective, where the dual point is feasible
    multipliers: np.ndarray | None = None  # for the blocks' entries, in order
    slack_worth: float = np.inf  # what x's distance from the cones is worth at the multipliers
    has_ray: bool = False  # whether a ray bears out INFEASIBLE or UNBOUNDED


@dataclass(frozen=True)
class Solver:
    name: str = "CLARABEL"
    tolerance: float = 1e-9
    deadline: float = np.inf  # of time.monotonic

    def solve(self, program: Program, scale: float = 1.0, retry: bool = True) -> Solution:
        """Solve with the tangents found so far. `scale` is the expected size of the objective."""
        data = _StandardForm(program.with_tangents(), scale)
        if self.name.upper() != "CLARABEL":
            return data.judge(*self._by_cvxpy(data))
        solutions = []
        for settings in _RETRIES if retry else _RETRIES[:1]:
            solutions.append(last := data.judge(*self._by_clarabel(data, settings)))
            if last.outcome is not Outcome.STALLED or time.monotonic() > self.deadline:
                return last
            if last.value - last.bound < 100 * self.tolerance * scale:
                break
        return max(solutions, key=lambda solution: solution.bound)

    def solve_with_cuts(self, program: Program, scale: float = 1.0, rounds: int = 60) -> Solution:
        """Solve, adding tangents until the curves are met."""
        values = [-np.inf] * 3
        for _ in range(rounds):
            values.append((solution := self.solve(program, scale)).value)
            if (
                solution.outcome in (Outcome.INFEASIBLE, Outcome.UNBOUNDED)
                or time.monotonic() > self.deadline
            ):
                break
            stuck = len(values) > 15 and values[-1] - values[-4] < self.tolerance * scale
            if not refine(program, solution, 10 * self.tolerance) or stuck:
                break
        return solution

    def _by_clarabel(self, data: _StandardForm, extra: dict[str, Any]) -> tuple[Outcome, Any, Any, Any]:
        import clarabel

        settings = clarabel.DefaultSettings()
        tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), self.tolerance)
        limit = max(self.deadline - time.monotonic(), 1e-3)
        own = {"time_limit": limit, "direct_solve_method": "qdldl" if data.factors_lightly() else "auto"}
        for name, value in (_SETTINGS | tolerances | own | extra).items():
            setattr(settings, name, value)
        cones: list[Any] = []
        for block in data.blocks:
            count, width = block.entries.shape
            match block.kind:
                case Kind.ZERO:
                    cones.append(clarabel.ZeroConeT(count))
                case Kind.NONNEGATIVE:
                    cones.append(clarabel.NonnegativeConeT(count))
                case Kind.NORM:
                    cones += [clarabel.SecondOrderConeT(width)] * count
                case Kind.EXPONENTIAL:
                    cones += [clarabel.ExponentialConeT()] * count
                case Kind.POWER:
                    cones += map(clarabel.PowerConeT, block.alpha)  # type: ignore[arg-type]
        solver = clarabel.DefaultSolver(
            sparse.triu(data.P, format="csc"), data.q, data.A, data.b, cones, settings
        )
        result = _interruptibly(solver, data.A.nnz)
        status = str(result.status)
        outcome = (
            Outcome.INFEASIBLE if "PrimalInfeasible" in status
            else Outcome.UNBOUNDED if "DualInfeasible" in status
            else Outcome.SOLVED if status == "Solved"
            else Outcome.STALLED
        )  # fmt: skip
        return outcome, np.array(result.x), np.array(result.z), np.array(result.s)

    def _by_cvxpy(self, data: _StandardForm) -> tuple[Outcome, Any, Any]:
        import cvxpy as cp

        from crc_compiler.programs.to_cvxpy import constraint, multipliers

        x = cp.Variable(len(data.q))
        constraints = [constraint(block, x) for block in data.blocks]
        quadratic = cp.quad_form(x, data.P, assume_PSD=True) / 2 if data.P.nnz else 0
        problem = cp.Problem(cp.Minimize(data.q @ x + quadratic), constraints)
        accuracy = {"eps_abs": self.tolerance, "eps_rel": self.tolerance}
        options = accuracy if self.name.upper() in ("SCS", "OSQP") else {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the certificate says how accurate the result is
                problem.solve(solver=self.name.upper(), **options)
        except cp.SolverError as error:
            raise SolveError(
                f"the solver {self.name!r} failed ({error}); leave `solver` at its default, or choose one of "
                f"{', '.join(cp.installed_solvers())} that takes this program's cones"
            ) from None
        if x.value is None:
            outcome = Outcome.UNBOUNDED if "unbounded" in problem.status else Outcome.INFEASIBLE
            return outcome, np.zeros(x.size), np.zeros(len(data.b))
        duals = [multipliers(block, c) for block, c in zip(data.blocks, constraints, strict=True)]
        outcome = Outcome.SOLVED if problem.status == cp.OPTIMAL else Outcome.STALLED
        return outcome, x.value, np.concatenate([np.zeros(0), *duals])


def refine(program: Program, solution: Solution, tolerance: float) -> bool:
    """Add tangents wherever the solution lies under a curve; say whether any was added."""
    added = [
        tangents.refine(argument.at(solution.x), above.at(solution.x), tolerance)
        for tangents, above, argument in program.curves
    ]
    return any(added)


def _interruptibly(solver: Any, size: int) -> Any:
    """Python sees Ctrl-C only while it runs, so a long solve calls back between its steps."""
    if size < 200_000:
        return solver.solve()
    import signal
    import threading

    if threading.current_thread() is not threading.main_thread():
        return solver.solve()
    caught: list[Any] = []
    before = signal.signal(signal.SIGINT, lambda *_: caught.append(True))
    try:
        solver.set_termination_callback(lambda info: bool(caught))
        result = solver.solve()
    finally:
        signal.signal(signal.SIGINT, before)
    if caught:
        raise KeyboardInterrupt
    return result


class _StandardForm:
    """Minimise ½xᵀPx + qᵀx + offset with b − Ax in the cones; the objective is divided by `scale`."""

    def __init__(self, program: Program, scale: float):
        n, self.scale = program.unknowns, scale
        self.blocks: list[Block] = program.blocks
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

    def factors_lightly(self) -> bool:
        """Whether the factor's dense core is small. Clarabel's supernodal solver only loses time on those."""
        rows = np.sum(np.bincount(self.A.indices) > 4) + np.sum(np.diff(self.P.indptr) > 4)
        columns = np.sum(np.diff(self.A.indptr) + np.diff(self.P.indptr) > 4)
        return bool(min(rows, columns) <= 300 and self.A.nnz <= 300_000)

    def judge(self, outcome: Outcome, x: np.ndarray, z: np.ndarray, s: np.ndarray | None = None) -> Solution:
        """`z` and `s` lie in the dual and the primal cones; `s` stands for b − Ax."""
        if outcome is Outcome.INFEASIBLE:  # Farkas: Aᵀz = 0 and bᵀz < 0
            return Solution(outcome, x, has_ray=_is_ray(-self.b @ z, self.A.T @ z))
        if outcome is Outcome.UNBOUNDED:
            return Solution(outcome, x, has_ray=s is not None and _is_ray(-self.q @ x, self.A @ x + s))
        if not np.isfinite(x).all() or not np.isfinite(z).all():
            return Solution(Outcome.STALLED, np.zeros_like(x))
        curved = self.P @ x
        residual = np.abs(curved + self.q + self.A.T @ z)
        terms = np.abs(curved) + np.abs(self.q) + abs(self.A).T @ np.abs(z)
        # With a residual, the dual objective is a bound only up to the residual's worth at the solution.
        dual = -x @ curved / 2 - self.b @ z - residual @ np.abs(x)
        feasible = residual.max(initial=0) <= 1e-6 * max(terms.max(initial=0), 1e-2)
        value = (x @ curved / 2 + self.q @ x) * self.scale + self.offset
        bound = dual * self.scale + self.offset if feasible else -np.inf
        worth = np.inf if s is None else np.abs(z) @ np.abs(self.A @ x + s - self.b) * self.scale
        return Solution(outcome, x, value, bound, z * self.scale, worth)


def _is_ray(gain: float, residual: np.ndarray) -> bool:
    return bool(gain > _RAY_LENGTH * np.abs(residual).max(initial=0))


def _flat(parts: list[Affine]) -> Affine:
    return side_by_side([Affine.of(np.zeros((1, 0))), *(part.reshape(1, -1) for part in parts)])

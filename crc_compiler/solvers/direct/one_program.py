"""All rows in one cone program (see `cone_program`): it takes every problem that fits in memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.conic.cone_solver import ConeSolver, Outcome, Solution
from crc_compiler.conic.program import ConeProgram
from crc_compiler.errors import SolveError
from crc_compiler.resources import require_memory, seconds_left
from crc_compiler.solvers import linalg
from crc_compiler.solvers.direct.cone_program import ConeModel
from crc_compiler.solvers.direct.joint_program import JointConeModel
from crc_compiler.solvers.objective.joint import JointProblem
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Start

_ATTEMPTS = 3  # each is centred and scaled by the one before, and gains digits
_TOLERANCES, _TIGHTENING = (1e-12, 1e-8), 30
_BYTES_A_COEFFICIENT = 400  # at the peak of assembling and factoring
_ITERATIONS = 25  # of an interior-point method, typically


@dataclass(frozen=True)
class Direct(IterativeSolver):
    """An interior-point method, or the cvxpy solver that is named, on the whole cone program."""

    backend: str = "CLARABEL"
    name = "direct"

    def accepts(self, problem: Problem) -> bool:
        return problem.rows.explicit and not problem.rows.distributed

    @property
    def is_default(self) -> bool:
        """Whether the user left the choice of a cone solver to us."""
        return self.backend.upper() == "CLARABEL"

    def cost(self, problem: Problem) -> float:
        scores = problem.objective.scores
        core = min(problem.rows.count, problem.features) * scores**2  # of the factor, where it is dense
        if problem.own_functions:
            core *= np.sqrt(problem.features)
        reads = self.coefficients(problem) * (300 + 3 * core) + 1000 * problem.rows.count * scores
        return _ITERATIONS * (6 * linalg.CALL + reads * linalg.CELL)

    @staticmethod
    def coefficients(problem: Problem) -> float:
        """About how many the program has."""
        shared = sum(f.rows * f.formula.cells for f in problem.shared_functions)
        own = problem.rows.count * sum(f.formula.cells for f in problem.own_functions)
        scores = problem.objective.scores
        return scores * (problem.rows.cells + shared * scores + own)

    def iterates(self, problem: Problem, start: Start | None, accuracy: float) -> Iterator[Iterate]:
        require_memory(
            _BYTES_A_COEFFICIENT * self.coefficients(problem),
            f"one cone program of all {problem.rows.count:,} rows",
            "use method='auto' with a loss and a discount that are finite everywhere, or fewer rows",
        )
        objective = problem.objective
        x = start.x if start else np.zeros(objective.shape)
        point = objective.point(objective.basis.model(x))
        hoisted = point.hoisted
        scale = problem.value(point) + (problem.background.value if problem.background else 0)
        scale = abs(scale) if np.isfinite(scale) and scale else problem.height
        tolerance = float(np.clip(accuracy * 1e-3, *_TOLERANCES))
        for attempt in range(_ATTEMPTS):
            model = _cone_model(problem, x, hoisted, tied=True)
            if problem.rows.count:
                model.add_rows(problem.rows.whole)
            solver = ConeSolver(self.backend, tolerance / _TIGHTENING**attempt)
            solution = solver.solve_with_cuts(model.program, scale)
            if not problem.background and not attempt:
                _require_solvable(solution, model.program, problem)
            if solution.value == np.inf:
                return
            x, hoisted = model.unknowns_at(solution.x)
            x = x * (objective.basis.sizes > 0)
            scale = max(abs(solution.value), 1e-6 * scale)
            error = min(abs(solution.value - solution.bound) / scale, 1)
            yield Iterate(x, objective.basis.model(x), hoisted, error, partial(model.dual, solution))
            if seconds_left() < 0:
                return

    def interior(self, problem: Problem) -> Array | None:
        """A model inside every domain: with nothing to minimise, the solver finds their middle."""
        model = _cone_model(replace(problem, background=None), problem.zero.x, problem.zero.hoisted)
        if problem.objective.datafit.pieces is None and not problem.rows.distributed:
            model.add_rows(problem.rows.whole)
        model.program.linear, model.program.squares = [], []
        solution = ConeSolver().solve_with_cuts(model.program)
        _require_solvable(solution, model.program, problem)
        if solution.value == np.inf:
            return None
        x, _ = model.unknowns_at(solution.x)
        return problem.objective.basis.model(x)


def _cone_model(
    problem: Problem, x: Array, hoisted: list[Array], tied: bool = False
) -> ConeModel | JointConeModel:
    if isinstance(problem, JointProblem):
        return JointConeModel(problem, x, tied)
    return ConeModel.around(problem, x, hoisted, tied)


def _require_solvable(solution: Solution, program: ConeProgram, problem: Problem) -> None:
    """Believe the solver's ray only where nothing known contradicts it."""
    if solution.outcome is Outcome.INFEASIBLE and problem.value(problem.zero) == np.inf:
        raise SolveError(
            "no model meets the constraints of the penalty, the regularizer and the loss together; "
            "loosen one of them"
        )
    if solution.outcome is Outcome.UNBOUNDED and not program.curves and problem.floor == -np.inf:
        raise falls_without_limit()


def falls_without_limit() -> SolveError:
    return SolveError(
        "the problem has no optimum: the objective falls without limit; "
        "use a penalty that is bounded below, such as norm(w)^2 / 2"
    )

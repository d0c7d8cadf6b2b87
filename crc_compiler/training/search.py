"""The state of one fit: the best model so far, the best lower bound, and the gap between them."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from crc_compiler.errors import SolveError
from crc_compiler.programs.solve import Outcome, Solution, Solver
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.problem import Point, Problem

_SHARE = 1e-6  # of the objective at w = 0: below it, the gap is measured against this


@dataclass(frozen=True)
class Progress:
    passes: int
    rows_kept: int
    gap: float


@dataclass
class Search:
    problem: Problem
    tol: float
    solver: Solver
    report: Callable[[Progress], None] | None = None
    best: Point | None = None
    upper: float = np.inf
    lower: float = -np.inf
    rounds: int = 0
    rows_kept: int = 0
    at_zero: float = field(init=False)

    def __post_init__(self) -> None:
        problem = self.problem
        at_zero = problem.sampled.objective(problem.zero)
        self.at_zero = abs(at_zero) if np.isfinite(at_zero) and at_zero else problem.total_weight
        if problem.sampled is problem:
            self.offer(problem.zero, at_zero)
        if problem.penalty.term.is_extended_nonnegative and problem.scorer.loss.floor == 0:
            self.lower = 0.0

    @property
    def scale(self) -> float:
        return max(abs(self.upper), _SHARE * self.at_zero) if self.upper < np.inf else self.at_zero

    @property
    def gap(self) -> float:
        return max(self.upper - self.lower, 0.0) / self.scale if self.upper < np.inf else np.inf

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.solver.deadline

    @property
    def finished(self) -> bool:
        return self.gap <= self.tol or self.out_of_time

    def offer(self, point: Point | None, objective: float) -> None:
        if objective < self.upper:
            self.best, self.upper = point, objective
        if self.lower > self.upper + 1e-7 * abs(self.upper) + 1e-13 * self.at_zero:
            self.lower = -np.inf  # it was no bound after all

    def bound(self, lower: float) -> None:
        if lower <= self.upper + 1e-7 * self.scale:
            self.lower = max(self.lower, lower)
        self.tell()

    def tell(self) -> None:
        if self.report:
            self.report(Progress(self.problem.passes, self.rows_kept, self.gap))

    def try_near(self, vector: Array) -> Point | None:
        point, objective = self.problem.settle(vector)
        self.offer(point, objective)
        return point

    def polish(self) -> None:
        """With a large C, margins that the solver missed by a rounding cost much; a slight stretch
        meets them.
        """
        if self.best is not None and self.tol < self.gap < 0.1:
            vector = self.best.vector
            for stretch in (1e-10, 1e-9, 1e-8, 1e-7):
                if self.gap > self.tol:
                    self.try_near(vector * (1 + stretch))


def require_feasible(solution: Solution, complete: bool) -> None:
    """`complete` says that the program held every row and no tangent, so that it is the problem itself."""
    if solution.outcome is Outcome.INFEASIBLE:
        raise SolveError(
            "no model meets the constraints of the penalty, "
            "the regularizer and the loss together; loosen one of them"
        )
    if solution.outcome is Outcome.UNBOUNDED and complete:
        raise SolveError(
            "the problem has no optimum: the objective falls without limit; "
            "use a penalty that is bounded below, such as norm(w)^2 / 2"
        )

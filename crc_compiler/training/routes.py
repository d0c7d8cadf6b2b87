"""Choosing a route, following it, and saying what the result means."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from crc_compiler import atoms
from crc_compiler.convex.probing import is_explicit, sample
from crc_compiler.errors import DataError, SolveError
from crc_compiler.programs.solve import Outcome, Solution, Solver
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow, Grouped
from crc_compiler.training.problem import Point, Problem
from crc_compiler.training.radial import Radial
from crc_compiler.training.rows import Rows
from crc_compiler.training.screened import solve_screened
from crc_compiler.training.search import Progress, Search, require_feasible
from crc_compiler.training.setup import Task, build
from crc_compiler.training.wide import solve_wide

METHODS = ("auto", "direct", "screened")
_MANY_FEATURES = 150
_CHEAP_FACTORING = 1e7  # operations, for each step of the cone solver
_MOST_SCREENED = 2000  # features; a Newton step holds their square


@dataclass(frozen=True)
class Options:
    tol: float = 1e-6
    method: str = "auto"
    solver: str = "CLARABEL"
    deadline: float = np.inf
    report: Callable[[Progress], None] | None = None


@dataclass(frozen=True)
class Fit:
    w: Array
    b: float
    objective: float
    gap: float
    route: str
    passes: int
    rounds: int
    constant_because: str | None = None


def train(task: Task, rows: Rows, options: Options, start: tuple[Array, float] | None = None) -> Fit:
    rows = rows.canonical()
    search, route = _solve(task, problem := build(task, rows), options, start)
    if search.best is None:
        advice = (
            "raise max_time"
            if search.out_of_time
            else "rescale the data with standardize=True, or loosen a constraint"
        )
        raise SolveError(f"the solver found no model with a finite objective; {advice}")
    _require_optimum(search)
    cause = _why_constant(task, rows, search, options) if _made_constant(search) else None
    best = search.best
    return Fit(
        best.w, problem.intercept(best), search.upper, search.gap, route, problem.passes, search.rounds, cause
    )


def solve_direct(search: Search) -> None:
    """All rows in one program. A second solve, centred and scaled by the first, gains the last digits."""
    problem = search.problem
    search.rows_kept = problem.rows.count
    for attempt in range(3):
        before = search.gap
        program, unknowns = problem.program(search.best if search.best and before < 0.5 else problem.zero)
        problem.add_rows(program, unknowns, problem.rows.whole)
        solver = replace(search.solver, tolerance=search.solver.tolerance / 30**attempt)
        solution = solver.solve_with_cuts(program, search.scale)
        require_feasible(solution, complete=not program.curves)
        search.rounds += 1
        if solution.value < np.inf:
            search.try_near(unknowns.at(solution.x))
            search.bound(solution.bound)
            search.polish()
        if search.finished or (attempt and search.gap > before / 2):
            return


def _solve(
    task: Task, problem: Problem, options: Options, start: tuple[Array, float] | None
) -> tuple[Search, str]:
    solver = Solver(options.solver, float(np.clip(options.tol * 1e-3, 1e-12, 1e-8)), options.deadline)
    search = Search(problem, options.tol, solver, options.report)
    vector = None if start is None else problem.vector(start[0] * np.isfinite(problem.spread), start[1])
    first = None if vector is None else next(problem.nearby(vector), None)
    used = "direct"
    for route, follow in _routes(search, options.method, first):
        if not search.finished or (used == "direct" and search.rounds == 0):
            follow()
            used = route
    hedge = problem.scorer.hedge
    if not search.finished and isinstance(hedge, Grouped) and not problem.cuts and _smooth_enough(problem):
        # The cone solver stalled on g's cones; its tangents need none.
        cuts = replace(
            problem,
            scorer=replace(problem.scorer, hedge=replace(hedge, form=task.regularizer()[0].as_one_curve)),
        )
        if not hedge.term.has(atoms.Indicator) or hedge.term.has(atoms.Centred):
            search.problem = cuts
            solve_screened(search, search.best)
            search.problem, problem.passes, used = problem, cuts.passes, "cuts"
    if search.gap > options.tol:  # a fit that was cut short must be no worse than none
        search.offer(problem.zero, problem.objective(problem.zero))
    return search, used


def _smooth_enough(problem: Problem) -> bool:
    """Whether Newton steps can work: the loss's pieces are known, and no single row bounds w."""
    hedge = problem.scorer.hedge
    walls = isinstance(hedge, ByRow) and (
        hedge.term.has(atoms.Indicator, atoms.Conjugate) or not is_explicit(hedge.term)
    )
    return problem.scorer.loss.ramps is not None and not walls


def _most_direct_rows(problem: Problem) -> float:
    """Where the two routes were measured to take equally long."""
    n, loss = problem.features, problem.scorer.loss
    if isinstance(problem.scorer.hedge, ByRow):
        return 2 * n + 400
    return len(loss.sides) * n / 2 + 40 if loss.curved else 2.5 * n + 150 + 6000 / n


def _routes(search: Search, method: str, start: Point | None) -> list[tuple[str, Callable[[], None]]]:
    """The routes to try, in order."""
    problem = search.problem
    rows, n, hedge = problem.rows, problem.features, problem.scorer.hedge
    direct = ("direct", lambda: solve_direct(search))
    screened = ("screened", lambda: solve_screened(search, start))
    if rows.distributed:
        if method == "direct" or not _smooth_enough(problem):
            raise DataError(
                "this fit needs all rows in one program, which Dask data cannot give; "
                "use method='auto' with a "
                "piecewise loss and a regularizer that is finite for every row, or load the data into memory"
            )
        return [screened]
    if not _smooth_enough(problem):
        return [direct]
    by_tangents = problem.by_tangents
    if method == "direct":
        return [("direct", lambda: solve_screened(search, start, keep_all=True)) if by_tangents else direct]
    small = rows.count <= _most_direct_rows(problem)
    fallback = [direct] if rows.count * n < 2_000_000 and not by_tangents else []
    if (
        n > _MANY_FEATURES
        and not isinstance(hedge, ByRow)
        and (radial := Radial.of(problem))
        and radial.ridge.all()
    ):
        wide = ("wide", lambda: solve_wide(search, radial, start))
        cheap = rows.count * n * min(rows.count, n) < _CHEAP_FACTORING and not problem.scorer.loss.curved
        if method == "auto" and cheap:
            return [*fallback, wide]
        return [wide, *([screened] if n <= _MOST_SCREENED and not small else []), *fallback]
    if method == "auto" and not by_tangents and (small or n > _MOST_SCREENED):
        return [direct, *([screened] if n <= _MANY_FEATURES else [])]
    return [screened, *fallback]


def _require_optimum(search: Search) -> None:
    """Look far along the best model's ray: there, a problem without an optimum is no worse."""
    problem, best = search.problem, search.best
    loss = problem.scorer.loss
    if best is None or not best.w.any() or (loss.attained and search.gap <= search.tol):
        return
    far = problem.point(best.w * 1e3, best.c * 1e3)
    objective = problem.objective(far)
    if objective < search.upper - 100 * search.scale:
        require_feasible(Solution(Outcome.UNBOUNDED, best.w), complete=True)
    left = search.upper - best.penalty - problem.floor
    if not loss.attained and objective <= search.upper and left < 1e-3 * search.at_zero:
        raise SolveError(
            "the problem has no optimum: the classes are separable, so this loss keeps falling as w grows; "
            "use a penalty that grows with w, such as norm(w)^2 / 2"
        )


def _made_constant(search: Search) -> bool:
    """If w = 0 is as good, take it: the solver's last digits must not decide the predictions."""
    problem, best = search.problem, search.best
    assert best is not None
    if search.gap > max(search.tol, 1e-4) or (flat := problem.flattened(best)) is None:
        return False
    objective = problem.objective(flat) if best.w.any() else search.upper
    if (
        objective > search.upper + 1e-8 * search.scale
        or objective - search.lower > max(search.tol, search.gap) * search.scale
    ):
        return False
    search.best, search.upper = flat, objective
    return True


def _why_constant(task: Task, rows: Rows, search: Search, options: Options) -> str:
    problem = search.problem
    probes = [
        problem.point(1e-7 * problem.unit * d / problem.spread, problem.zero.c)
        for d in sample(problem.features, 12, 0.1)[1:9]
    ]
    hedge, threshold = problem.scorer.hedge, 1e-11 * problem.unit
    # A part that is flat at w = 0 cannot be what holds w there.
    if (
        hedge.active
        and (not isinstance(hedge, Grouped) or any((p.v > threshold).any() for p in probes))
        and time.monotonic() < options.deadline
    ):
        plain = _solve(
            task, build(task, rows, plain=True), replace(options, method="auto", report=None), None
        )[0]
        if plain.best is not None and not _made_constant(plain):
            return (
                "the discount is so strict that any weight costs more than it gains; "
                "assume less noise, or discount it more steeply"
            )
    if any(p.penalty - problem.zero.penalty > 1e-11 * search.scale for p in probes) and not _is_ridge(
        problem
    ):
        return (
            "the penalty is so strong that any weight costs more than it gains; raise C, "
            "or weaken the penalty"
        )
    if task.model.regression:
        return (
            "no line fits the target better than a constant does; try other features, "
            "standardize=True, or a kernel"
        )
    return (
        "no line separates the classes better than the commonest label does; "
        "try class_weight='balanced', standardize=True, or a kernel"
    )


def _is_ridge(problem: Problem) -> bool:
    return not problem.penalty.form.cones and not problem.penalty.form.curves

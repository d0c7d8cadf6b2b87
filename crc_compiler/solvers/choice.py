"""Choosing a solver, running the next if it leaves the gap open, and saying what the result means."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from crc_compiler.errors import DataError, SolveError, option
from crc_compiler.resources import OutOfTime, check_time, until
from crc_compiler.solvers.certificate.duality_gap import Certificate, Progress
from crc_compiler.solvers.direct.one_program import Direct, falls_without_limit
from crc_compiler.solvers.linalg import serial
from crc_compiler.solvers.newton.kernel_span import KernelNewton
from crc_compiler.solvers.newton.primal import Newton
from crc_compiler.solvers.objective.joint import JointProblem
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.screening.risk_by_passes import RiskByPasses
from crc_compiler.solvers.screening.screened import MOST_FEATURES, Screened
from crc_compiler.solvers.solver import Solver, Start

METHODS = ("auto", "direct", "screened", "newton")
_MOST_FALLBACK_SECONDS = 60.0  # by its own estimate
_MOST_FALLBACK_RATIO = 30
_RESTART_DISTANCE = 0.1
_FAR = 1e3


class NoSolver(SolveError):
    """No solver accepts the problem."""


@dataclass(frozen=True)
class Options:
    """`method` names the solver to try first, and `backend` the cvxpy solver of any cone program."""

    tol: float = 1e-6
    method: str = "auto"
    backend: str = "CLARABEL"
    deadline: float = np.inf
    report: Callable[[Progress], None] | None = None


@dataclass(frozen=True)
class Result:
    """The certificate, the last solver that ran, and whether the model is a constant."""

    certificate: Certificate
    solver: str
    constant: bool


def solvers_for(problem: Problem, options: Options) -> list[Solver]:
    """Those that accept the problem: the one that was asked for, and then the cheapest first."""
    direct = Direct(options.backend)
    known: list[Solver] = [direct, Screened(direct)]
    if direct.is_default or options.method == "newton":  # a cone solver that was named is meant to be used
        known += [KernelNewton(), Newton(), RiskByPasses()]
    found = [solver for solver in known if solver.accepts(problem)]
    if problem.rows.distributed and (not found or options.method not in ("auto", "screened", found[0].name)):
        raise DataError(f"this fit needs all rows at once, which Dask data cannot give; {_for_dask(problem)}")
    if not found:
        raise NoSolver("no solver takes this model without explicit features")
    return sorted(found, key=lambda solver: (solver.name != options.method, solver.cost(problem)))


def _for_dask(problem: Problem) -> str:
    if not problem.objective.aggregator.expands:
        return "use a risk such as cvar, entropic or a divergence ball, or load the data into memory"
    if isinstance(problem, JointProblem):
        return (
            "use method='auto' with a regularizer that goes by entry or is a function of one 2-norm, "
            "add 'per class' to the classify statement, or load the data into memory"
        )
    return (
        f"use method='auto' with at most {MOST_FEATURES:,} features, a loss that is finite everywhere, and a "
        "per-row regularizer that is finite or a function of one norm, or load the data into memory"
    )


def solve(problem: Problem, options: Options, start: Start | None = None) -> Result:
    """Solve a problem and certify the result.

    Raises
    ------
    SolveError
        If it has no optimum, or no model with a finite objective was found.
    """
    first, *others = solvers_for(problem, options)
    certificate = Certificate(problem, options.tol, options.report)
    last = first.name
    affordable = max(_MOST_FALLBACK_SECONDS, _MOST_FALLBACK_RATIO * first.cost(problem))
    with until(options.deadline), serial(), suppress(OutOfTime):
        check_time()
        if not certificate.allows_zero and problem.rows.explicit:
            certificate.interior = Direct().interior(problem)
        first.solve(problem, certificate, start)
        for solver in others:
            _require_bounded(certificate)
            if not certificate.finished and solver.may_follow(problem, affordable):
                last = solver.name
                best = certificate.best if certificate.gap < _RESTART_DISTANCE else None
                solver.solve(problem, certificate, Start(best.x, _RESTART_DISTANCE) if best else None)
    if certificate.gap > options.tol and problem.sampled is not problem:  # no worse than no fit at all
        certificate.record(problem.zero, problem.value(problem.zero))
    if certificate.best is None:
        advice = (
            f"raise {option('max_time')}"
            if time.monotonic() > options.deadline
            else "rescale the data, or loosen a constraint"
        )
        raise SolveError(f"the solver found no model with a finite objective; {advice}")
    _require_bounded(certificate)
    _require_attained(certificate)
    certificate.prefer_zeros()
    certificate.prefer_centred()
    return Result(certificate, last, certificate.prefer_constant())


def _far_value(certificate: Certificate) -> float:
    """The objective far along the best model's ray."""
    assert certificate.best
    problem = certificate.problem
    return problem.value(problem.objective.point(_FAR * certificate.best.model))


def _require_bounded(certificate: Certificate) -> None:
    if certificate.lower > -np.inf or certificate.best is None or not certificate.best.w.any():
        return
    if _far_value(certificate) < certificate.upper - 100 * certificate.scale:
        raise falls_without_limit()


def _require_attained(certificate: Certificate) -> None:
    problem, best = certificate.problem, certificate.best
    assert best
    if problem.objective.datafit.attained or not best.w.any():
        return
    if isinstance(problem, JointProblem) and certificate.gap > certificate.tol:
        is_free = problem.objective.point(_FAR * best.model).penalty <= best.penalty
        if is_free and problem.falls_apart(best):
            raise _separable("some classes are separable from the others")
    left = (
        certificate.upper - best.penalty - problem.objective.datafit.floor * problem.objective.aggregator.mass
    )
    if left < 1e-3 * certificate.at_zero and _far_value(certificate) <= certificate.upper:
        raise _separable("the classes are separable")


def _separable(cause: str) -> SolveError:
    return SolveError(
        f"the problem has no optimum: {cause}, so this loss keeps falling as w grows; "
        "use a penalty that grows with w, such as norm(w)^2 / 2"
    )

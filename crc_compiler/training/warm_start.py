"""From a sample, to all rows, to the rows near a kink: the order in which Newton steps are taken."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.training.hedge import ByRow, Hedge
from crc_compiler.training.newton import Newton
from crc_compiler.training.problem import Point
from crc_compiler.training.radial import Radial
from crc_compiler.training.search import Search, require_feasible


def warm_start(search: Search, start: Point | None) -> Newton:
    """A point so near the optimum that few rows can still change sides of a kink."""
    problem, n = search.problem, search.problem.features + 1
    first = start or search.best or next(problem.nearby(np.append(problem.zero.w, problem.zero.c)), None)
    if first is None or search.best is None:
        program, unknowns = problem.program(problem.zero)
        program.hessian = np.eye(n)
        require_feasible(solution := search.solver.solve_with_cuts(program), complete=False)
        first = search.try_near(unknowns.at(solution.x)) or problem.zero
    count, by_row = problem.rows.count, isinstance(problem.scorer.hedge, ByRow)
    sample_size, near_size = (
        max(60 * n, 3000, min(count // 50, 20_000)),
        max(150 * n, min(count // 16, 60_000)),
    )
    newton = Newton(search, problem, first, problem.unit * (0.02 if start else 2.0), Radial.of(problem))
    if start is None:
        small = problem.on(problem.rows.sample(sample_size)) if count > 2 * sample_size else problem
        if problem.scorer.hedge.active and not first.w.any():  # g may have a kink at w = 0, so leave it first
            plain = replace(small, scorer=replace(small.scorer, hedge=Hedge()))
            (away := Newton(search, plain, plain.zero, newton.width, Radial.of(plain))).converge(1e-1)
            point = problem.point(away.point.w, away.point.c)
            newton.point = point if by_row or small.objective(point) < small.objective(first) else first
        if small is not problem:
            newton.problem = small
            newton.narrow(sample_size / 10, 1e-4)
            newton.problem = problem
    if (
        count > 3 * near_size
        and (start or (newton.last and newton.last.band))
        and newton.rounds_anything
        and not by_row
        and not newton.crowded
    ):
        newton.trust = 2e-3
        if start is None:
            newton.converge(1e-5)
        newton.trust, band = 0.0, newton.last.band if newton.last else 1
        if 0 < band < 5 * near_size:
            wide_width = newton.width
            newton.width *= min(1, near_size / 3 / max(band, 1))
            near, background = newton.nearest(near_size)
            newton.problem, newton.background, before = problem.on(near), background, newton.point
            newton.narrow(3 * n, search.tol * 1e-2)
            # The background holds only while its rows stay on their side of every kink.
            if not newton.stayed_near(before, near):
                newton.problem, newton.background, newton.point, newton.width = (
                    problem,
                    None,
                    before,
                    wide_width,
                )
    if newton.crowded and newton.background is None:
        newton.converge(search.tol)
    elif newton.background is None:
        # Without kinks, a step squares the error, and the next pass checks it in any case.
        newton.trust = (
            0.0 if by_row or problem.cuts or (newton.last and newton.last.band) else 0.1 * np.sqrt(search.tol)
        )
        newton.narrow(3 * n, search.tol * 1e-2)
    newton.problem, newton.background = problem, None
    return newton

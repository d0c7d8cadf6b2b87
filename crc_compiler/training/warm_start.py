"""From a sample, to all rows, to the rows near a kink: the order in which Newton steps are taken."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.training.hedge import ByRow, Hedge
from crc_compiler.training.newton import Newton
from crc_compiler.training.passes import View
from crc_compiler.training.problem import Point
from crc_compiler.training.radial import Radial
from crc_compiler.training.search import Search, require_feasible


def warm_start(search: Search, start: Point | None) -> Newton:
    """Steps to a point so near the optimum that few rows can still change sides of a kink.

    They may end on the rows near a kink, with a background that lies under the loss of all others.
    """
    problem = search.problem
    first = start or search.best or _allowed_point(search)
    newton = Newton(search, problem, first, problem.unit * (0.02 if start else 2.0), Radial.of(problem))
    if start is None:
        newton = _on_sample(newton)
    if near := _on_near_rows(newton, fresh=start is None):
        return near
    if newton.crowded:
        return newton
    if isinstance(problem.scorer.hedge, ByRow) or problem.cuts or (newton.last and newton.last.band):
        newton.narrow(3 * (problem.features + 1), search.tol * 1e-2)
    else:  # without kinks a step squares the error, and the next pass checks it in any case
        newton.move(newton.narrow(3 * (problem.features + 1), 0.1 * np.sqrt(search.tol)))
    return newton


def _allowed_point(search: Search) -> Point:
    problem = search.problem
    if problem.zero.allowed:
        return problem.zero
    program, unknowns = problem.program(problem.zero)
    program.hessian = np.eye(problem.features + 1)
    require_feasible(solution := search.solver.solve_with_cuts(program), complete=False)
    return search.try_near(unknowns.at(solution.x)) or problem.zero


def _on_sample(newton: Newton) -> Newton:
    problem, small = newton.problem, newton.problem.sampled
    # g may have a kink at w = 0, so leave it first.
    if problem.scorer.hedge.active and not newton.point.w.any():
        plain = replace(small, scorer=replace(small.scorer, hedge=Hedge()))
        away = Newton(newton.search, plain, plain.zero, newton.width, Radial.of(plain))
        away.converge(1e-1)
        guess = problem.point(away.point.w, away.point.c)
        if small.objective(guess) < small.objective(newton.point):
            newton.point = guess
    if small is not problem:
        newton = newton.on(small)
        newton.narrow(problem.rows.enough / 10, 1e-4)
    return newton.on(problem)


def _on_near_rows(newton: Newton, fresh: bool) -> Newton | None:
    """Finish on the rows near a kink, where a step costs little; None if they cannot stand for all."""
    problem, loss = newton.problem, newton.problem.scorer.loss
    count = max(150 * (problem.features + 1), min(problem.rows.count // 16, 60_000))
    if problem.rows.count <= 3 * count or isinstance(problem.scorer.hedge, ByRow) or newton.crowded:
        return None
    summarise = View.summary if loss.curved else View.minorant
    # A fresh point needs steps on all rows first, and a given start only if it proves too far off.
    for slack in (3.0, 0.1) if fresh else (None, 1.0):
        if not 0 < (radius := _radius(newton, count)) < np.inf or newton.search.out_of_time:
            return None
        if slack:  # the step that is taken on trust moves a typical row by √(slack / 3) of the width
            newton.width = min(newton.width, radius)
            newton.move(newton.converge(1e-5, slack))
        rows, background, whole = newton.split(summarise, 2 * count, radius=radius)
        if not len(rows):
            return None
        near = newton.on(problem.on(rows), background)
        near.width, near.last = min(newton.width, radius / 3), whole
        near.narrow(3 * (problem.features + 1), newton.search.tol * 1e-2)
        if _stayed_near(near, newton.point):
            return near.on(problem) if loss.curved else near
    return None


def _radius(newton: Newton, count: int) -> float:
    """The distance from a kink within which about `count` rows lie."""
    problem, sample = newton.problem, newton.problem.sampled.rows.whole
    distance = View(problem.scorer, sample, newton.point, newton.rounding).distance()
    order, share = np.argsort(distance), count / problem.rows.count
    shares = np.cumsum(sample.weight[order]) / problem.total_weight
    # The sample cannot resolve a tiny share, but near a kink the rows are spread evenly.
    rank = min(max(np.searchsorted(shares, share), 200), len(order) - 1)
    return float(distance[order[rank]] * min(share / shares[rank], 1))


def _stayed_near(near: Newton, start: Point) -> bool:
    """The background holds only while its rows stay on their side of every kink."""
    problem = near.problem
    before, after = (
        View(problem.scorer, problem.rows.whole, at, near.rounding) for at in (start, near.point)
    )
    moved = np.abs(np.subtract(before.arguments, after.arguments))
    return bool(np.quantile(moved, 0.99) < before.distance().max())

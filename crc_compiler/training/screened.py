"""Rows near a kink enter a small program exactly, and tangents stand for the rest.

Tangents lie under the loss, so the small program's dual value bounds the optimum from below. One pass
then gives the true objective, and names the rows that are to blame if the gap is still open.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from crc_compiler.cones.form import Kind
from crc_compiler.cones.solve import Outcome
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow
from crc_compiler.training.newton import Newton, add_summary
from crc_compiler.training.passes import Ranked, Summary, View
from crc_compiler.training.problem import Point
from crc_compiler.training.rows import Block, join, merged
from crc_compiler.training.search import Search, require_feasible
from crc_compiler.training.warm_start import warm_start

_ROUNDS, _ROUNDS_WITH_CUTS = 10, 150
_MOST_SINGLE_ENTRIES = 20_000_000


def solve_screened(search: Search, start: Point | None = None, keep_all: bool = False) -> None:
    problem = search.problem
    newton = warm_start(search, start)
    wanted = problem.rows.count if keep_all else 5 * (problem.features + 1) + 20
    singles = problem.rows.whole if keep_all else None
    oracle = problem.by_tangents
    bends = (
        oracle
        or isinstance(problem.scorer.hedge, ByRow)
        or any(ramp.curved for ramp in problem.scorer.loss.ramps or ())
    )
    for search.rounds in range(1, 1 + (_ROUNDS_WITH_CUTS if oracle or problem.cuts else _ROUNDS)):
        if search.out_of_time:
            search.try_near(newton.point.vector)
            return
        singles, rest = _split(newton, singles, wanted)
        if oracle or isinstance(problem.scorer.hedge, ByRow) or (bends and search.rounds > 1):
            _improve(newton, singles)
            singles, rest = _split(newton, singles, wanted if bends else 0)
        blamed = _bound(newton, singles, rest, wanted // 2)
        if blamed is not None and not len(blamed) and not problem.cuts:
            search.polish()
        if search.finished:
            return
        singles = singles if blamed is None else join([singles, blamed])
        if newton.crowded:  # the crowd was only near the kink, so look closer
            newton.width /= 5
            newton.narrow(wanted / 2, search.tol * 1e-2)
        if (blamed is None or len(blamed) or not problem.cuts) and not (oracle and search.rounds % 8):
            wanted = min(2 * wanted, _MOST_SINGLE_ENTRIES // problem.features)


def _split(newton: Newton, kept: Block | None, count: int) -> tuple[Block, Summary]:
    """`kept` and the `count` rows nearest a kink; and the minorant of all other rows."""
    problem, point, rounding = newton.problem, newton.point, newton.rounding
    scorer = problem.scorer

    def work(block: Block) -> tuple[Ranked, Summary]:
        view = View(scorer, block, point, rounding)
        return Ranked.least(block, view.distance(), count), view.minorant()

    problem.passes += 1
    ranked, summaries = zip(*problem.rows.map(work), strict=True)
    singles, whole = Ranked.merged(list(ranked), count), reduce(add, summaries)
    newton.search.offer(point, whole.exact + point.penalty + scorer.loss.floor * problem.total_weight)
    if kept is not None:
        singles = join([kept, singles[~np.isin(singles.index, kept.index)]])
    rest = whole.plus(View(scorer, singles, point, rounding).minorant(), -1) if len(singles) else whole
    if len(singles) == problem.rows.count:
        rest = whole.plus(whole, -1)
    return singles, rest


def _improve(newton: Newton, singles: Block) -> None:
    """One Newton step in which the single rows are exact."""
    search, scorer = newton.search, newton.problem.scorer
    newton.last = summary = newton.survey(newton.point, newton.rounding)
    if len(singles):
        summary = summary.plus(View(scorer, singles, newton.point, newton.rounding).summary(), -1)
    if (found := newton.step(summary, merged(singles))) is None:
        return
    before = newton.problem.objective(newton.point)
    for share in (1, 0.3):
        point, objective = newton.problem.settle(
            newton.point.vector + share * (found[0] - newton.point.vector)
        )
        search.offer(point, objective)
        if point is not None and objective <= before + 1e-10 * search.scale:
            newton.move(point)
            return
    newton.reach = max(newton.reach / 2, 1e-6)
    return


def _bound(newton: Newton, singles: Block, rest: Summary, count: int) -> Block | None:
    """Solve the small program and check it on all rows. Return the rows to blame, or None if it failed."""
    search, problem, anchor, rounding = newton.search, newton.problem, newton.point, newton.rounding
    scorer, floor = problem.scorer, problem.scorer.loss.floor * (problem.total_weight - singles.weight.sum())
    program, unknowns = problem.program(anchor)
    curved = any(ramp.curved for ramp in scorer.loss.ramps or ())
    add_summary(program, unknowns, replace(rest, value=rest.value + floor, hessian=rest.hessian * curved))
    if not curved:  # no loss is below its floor, which keeps the program bounded
        others = program.variable() * search.scale
        program.require(Kind.NONNEGATIVE, others - program.linear.pop())
        program.require(Kind.NONNEGATIVE, others - floor)
        program.linear.append(others)
    problem.add_rows(program, unknowns, merged(singles))
    search.rows_kept = len(singles)
    oracle = problem.by_tangents
    solution = search.solver.solve_with_cuts(program, search.scale, rounds=1 if oracle else 40)
    require_feasible(solution, complete=len(singles) == problem.rows.count and not program.curves)
    if solution.outcome is Outcome.UNBOUNDED or solution.value == np.inf:
        return None
    step = unknowns.at(solution.x) - anchor.vector
    bound = solution.bound - curved * step @ rest.hessian @ step / 2
    if not curved:
        search.bound(bound)
        if search.gap <= search.tol * 1e-2:
            return singles[:0]
    candidate, kept = next(problem.nearby(anchor.vector + step), anchor), singles.index

    def work(block: Block) -> tuple[float, bool, Ranked]:
        losses = scorer.losses(block, candidate)
        below, overbent = View(scorer, block, anchor, rounding).shortfall(step)
        single = np.isin(block.index, kept)
        blame: Array = np.where(single, 0, block.weight * (losses - below))
        scores = np.where(overbent & ~single, -np.inf, np.where(blame > least, -blame, np.inf))
        return block.weight @ losses, bool((overbent & ~single).any()), Ranked.least(block, scores, count)

    least = np.inf if curved else 1e-3 * search.tol * search.scale / count
    problem.passes += 1
    totals, overbent, ranked = zip(*problem.rows.map(work), strict=True)
    search.offer(candidate, candidate.penalty + sum(totals))
    if not any(overbent):
        search.bound(bound)
    return Ranked.merged(list(ranked), count)

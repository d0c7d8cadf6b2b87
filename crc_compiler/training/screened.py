"""Rows near a kink enter a small program exactly, and tangents or groups stand for the rest.

Those lie under the loss, so the small program's dual value bounds the optimum from below. One pass
then gives the true objective, and names the rows that are to blame if the gap is still open.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from crc_compiler.cones.form import Kind
from crc_compiler.programs.affine import side_by_side
from crc_compiler.programs.program import Program
from crc_compiler.programs.solve import Outcome
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow
from crc_compiler.training.newton import Newton
from crc_compiler.training.passes import Summary, View
from crc_compiler.training.problem import Point, Problem, Unknowns
from crc_compiler.training.rows import Block, Ranked, join, merged
from crc_compiler.training.search import Search, require_feasible
from crc_compiler.training.steps import add_summary
from crc_compiler.training.warm_start import warm_start

_ROUNDS, _ROUNDS_WITH_CUTS = 10, 150
_MOST_SINGLE_ENTRIES = 20_000_000
_CUT_SPACING = 1e-2  # relative to w; closer cuts would all lie on one face of a g of samples


@dataclass(frozen=True)
class _Relaxation:
    """All rows, as parts that lie under their loss."""

    singles: Block
    tangents: Summary
    groups: tuple[Array, Array] | None = None  # as `View.groups` gives them


def solve_screened(search: Search, start: Point | None = None, keep_all: bool = False) -> None:
    problem = search.problem
    newton = warm_start(search, start)
    wanted = problem.rows.count if keep_all else 3 * (problem.features + 1) + 20
    singles = problem.rows.whole if keep_all else problem.sampled.rows.whole[:0]
    oracle, by_row = problem.by_tangents, isinstance(problem.scorer.hedge, ByRow)
    curved = problem.scorer.loss.curved
    newton.reach = max(newton.reach, _CUT_SPACING * oracle)
    for search.rounds in range(1, 1 + (_ROUNDS_WITH_CUTS if oracle or problem.cuts else _ROUNDS)):
        if search.out_of_time:
            search.try_near(newton.point.vector)
            return
        if newton.crowded and not (curved or keep_all):
            newton.move(newton.converge(search.tol))
            relaxation = _grouped(newton, singles, wanted)
        else:
            if newton.at_tip:  # it is so stiff that a large slope promises little
                newton.move(newton.converge(search.tol * 1e-5))
            elif oracle or by_row or (curved and search.rounds > 1):
                newton = newton.on(problem)
                singles = _improve(newton, singles, wanted)
            relaxation = _Relaxation(*newton.split(View.minorant, wanted, singles)[:2])
        newton, singles = newton.on(problem), relaxation.singles
        blamed = _bound(newton, relaxation, wanted // 2)
        if blamed is not None and not len(blamed) and not problem.cuts:
            search.polish()
        if search.finished:
            return
        singles = singles if blamed is None else join([singles, blamed])
        if newton.crowded:  # the crowd was only near the kink, so look closer
            newton.narrow(wanted / 2, search.tol * 1e-2)
        elif newton.at_tip:
            newton.width = min(newton.width, 0.01 * problem.unit) / 5
        if (blamed is None or len(blamed) or not problem.cuts) and not (oracle and search.rounds % 8):
            wanted = min(2 * wanted, _MOST_SINGLE_ENTRIES // problem.features)


def _grouped(newton: Newton, singles: Block, count: int) -> _Relaxation:
    """A crowd on a kink is too large to keep single, and its tangents would leave the program no freedom.

    So rows of like multipliers form `count` groups, whose mean rows have no greater loss (Jensen).
    """
    view = partial(View, newton.problem.scorer, point=newton.point, rounding=newton.tangents)
    some, kept = view(newton.problem.sampled.rows.whole), singles.index
    edges = np.quantile(np.append(some.multipliers[some.rounded], 0), np.linspace(0, 1, count))

    def work(block: Block) -> tuple[Summary, tuple[Array, Array]]:
        rows, others = view(block), ~np.isin(block.index, kept)
        return rows.only(others & ~rows.rounded).minorant(), rows.only(others & rows.rounded).groups(edges)

    newton.problem.passes += 1
    tangents, (weights, lines) = newton.problem.rows.total(work)
    used = weights > 0
    groups = (weights[used], lines[:, used]) if used.any() else None
    return _Relaxation(singles, newton.with_background(tangents), groups)


def _add_groups(problem: Problem, program: Program, unknowns: Unknowns, weights: Array, lines: Array) -> None:
    e, *moved = (
        unknowns.all.transform(mean[:, None, :-1]) + mean[:, -1:] for mean in lines / weights[:, None]
    )
    if isinstance(problem.scorer.hedge, ByRow):  # g is never negative, though its tangent may be
        for i, tangent in enumerate(moved):
            moved[i] = g = program.variable(len(weights)) * problem.unit
            program.require(Kind.NONNEGATIVE, side_by_side([g, g - tangent]))
    problem.add_losses(program, e, moved, weights, {})


def _improve(newton: Newton, kept: Block, count: int) -> Block:
    """One Newton step in which `kept` and the `count` rows nearest a kink are exact. Return those rows."""
    search, problem = newton.search, newton.problem
    singles, rest, newton.last = newton.split(partial(View.summary, steps=newton.differences()), count, kept)
    if (found := newton.step(rest, merged(singles))) is None:
        return singles
    before = newton.last.exact + newton.point.penalty + problem.floor
    for share in (1, 0.3):
        point, objective = problem.settle(newton.point.vector + share * (found[0] - newton.point.vector))
        search.offer(point, objective)
        if point is not None and objective <= before + 1e-10 * search.scale:
            newton.move(point)
            return singles
    newton.reach = max(newton.reach / 2, 1e-6)
    return singles


def _small_program(search: Search, anchor: Point, relaxation: _Relaxation) -> tuple[Program, Unknowns]:
    problem, loss, rest = search.problem, search.problem.scorer.loss, relaxation.tangents
    exact_weight = relaxation.singles.weight.sum() + (relaxation.groups[0].sum() if relaxation.groups else 0)
    floor = loss.floor * (problem.total_weight - exact_weight)
    program, unknowns = problem.program(anchor)
    add_summary(
        program, unknowns, replace(rest, value=rest.value + floor, hessian=rest.hessian * loss.curved)
    )
    if not loss.curved:  # no loss is below its floor, which keeps the program bounded
        others = program.variable() * search.scale
        program.require(Kind.NONNEGATIVE, others - program.linear.pop())
        program.require(Kind.NONNEGATIVE, others - floor)
        program.linear.append(others)
    problem.add_rows(program, unknowns, merged(relaxation.singles))
    if relaxation.groups:
        _add_groups(problem, program, unknowns, *relaxation.groups)
    return program, unknowns


def _bound(newton: Newton, relaxation: _Relaxation, count: int) -> Block | None:
    """Solve the small program and check it on all rows. Return the rows to blame, or None if it failed."""
    search, problem, anchor, rounding = newton.search, newton.problem, newton.point, newton.tangents
    scorer, singles, curved = problem.scorer, relaxation.singles, problem.scorer.loss.curved
    program, unknowns = _small_program(search, anchor, relaxation)
    search.rows_kept = len(singles)
    # Cuts around the anchor do more than cuts at the solution, unless the anchor is the tip of g.
    rounds = 1 if problem.by_tangents and not problem.is_flat(anchor) else 40
    solution = search.solver.solve_with_cuts(program, search.scale, rounds)
    require_feasible(solution, complete=len(singles) == problem.rows.count and not program.curves)
    if solution.outcome is Outcome.UNBOUNDED or solution.value == np.inf:
        return None
    step = unknowns.at(solution.x) - anchor.vector
    bound = solution.bound - curved * step @ relaxation.tangents.hessian @ step / 2
    candidate, kept = next(problem.nearby(anchor.vector + step), anchor), singles.index
    if not curved:  # then the bound needs no check, and a closed gap no one to blame
        search.bound(bound)
    for point in (problem.flattened(candidate), problem.flattened(anchor) if curved else candidate):
        if point and search.gap > search.tol * 1e-2:
            search.offer(point, problem.objective(point))
    if search.finished:
        search.tell()
        return singles[:0]

    def work(block: Block) -> tuple[float, int, Ranked]:
        losses = scorer.losses(block, candidate)
        below, overbent = View(scorer, block, anchor, rounding).shortfall(step)
        single = np.isin(block.index, kept)
        blame: Array = np.where(single, 0, block.weight * (losses - below))
        scores = np.where(overbent & ~single, -np.inf, np.where(blame > least, -blame, np.inf))
        return block.weight @ losses, int(np.sum(overbent & ~single)), Ranked.of(block, scores, count)

    least = np.inf if curved else 1e-3 * search.tol * search.scale / count
    problem.passes += 1
    total, overbent, ranked = problem.rows.total(work)
    search.offer(candidate, candidate.penalty + total)
    if not overbent:
        search.bound(bound)
    return ranked.rows

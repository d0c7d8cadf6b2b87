"""The warm start: Newton steps on the rounded loss, each a tiny cone program with the exact g and penalty."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from crc_compiler.cones.program import Program
from crc_compiler.cones.solve import Outcome, Solution, Solver, refine
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow, Grouped, Hedge
from crc_compiler.training.passes import Ranked, Rounding, Summary, View
from crc_compiler.training.problem import Point, Problem, Unknowns
from crc_compiler.training.rows import Block
from crc_compiler.training.search import Search, require_feasible

_SHRINK = 5.0


def add_summary(program: Program, unknowns: Unknowns, summary: Summary) -> None:
    """Add a summary that was taken at the unknowns' origin."""
    program.linear.append(((unknowns.all - unknowns.origin) * summary.gradient).sum() + summary.value)
    if summary.hessian.any():
        program.hessian = summary.hessian * np.outer(unknowns.steps, unknowns.steps)


def nonnegative_part(matrix: Array, steps: Array) -> Array:
    """The nearest positive semidefinite matrix, in the unknowns' own units."""
    scale = np.where(steps > 0, steps, 1)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2 * np.outer(scale, scale))
    return (vectors * np.maximum(values, 0)) @ vectors.T / np.outer(scale, scale)


@dataclass
class Newton:
    """Works on `problem`, which may be a sample of the search's rows, or those near a kink plus a `background`."""

    search: Search
    problem: Problem
    point: Point
    width: float
    background: Summary | None = None
    reach: float = 0.1  # the size of recent steps, relative to w
    last: Summary | None = None

    @property
    def rounding(self) -> Rounding:
        typical = self.last.hedge / self.problem.total_weight if self.last else 0.0
        return Rounding(self.width, 0.5 * self.width / max(typical, self.width))

    def differences(self) -> Array:
        """Steps in w over which to measure g's curvature."""
        spread = self.problem.spread
        size = np.linalg.norm(self.point.w * np.where(np.isinf(spread), 0, spread)) / np.sqrt(len(spread))
        return self.reach * max(size, 1e-3 * self.problem.unit) / spread

    def survey(self, point: Point, rounding: Rounding) -> Summary:
        scorer, steps = self.problem.scorer, self.differences()
        self.problem.passes += 1
        summary = reduce(
            add, self.problem.rows.map(lambda block: View(scorer, block, point, rounding).summary(steps))
        )
        return summary + self.background.moved(point.vector) if self.background else summary

    def step(self, summary: Summary, singles: Block | None = None) -> tuple[Array, float] | None:
        """The least point of the model, and the decrease that the model promises."""
        problem, n = self.problem, self.problem.features
        program, unknowns = problem.program(self.point)
        hessian = summary.hessian.copy()
        hessian[:n, :n] += self._oracle_curvature(program, summary)
        if isinstance(problem.scorer.hedge, ByRow) or program.curves:
            hessian = nonnegative_part(hessian, unknowns.steps)
        # A little damping keeps the step finite where no row bends the loss.
        damping = 1e-9 * np.trace(hessian * unknowns.steps**2) / n + 1e-6 * np.linalg.norm(
            summary.gradient[: n + 1] * unknowns.steps[: n + 1]
        ) * (singles is None)
        add_summary(program, unknowns, replace(summary, hessian=hessian))
        program.hessian = (0 if program.hessian is None else program.hessian) + damping * np.eye(len(hessian))
        if singles is not None:
            problem.add_rows(program, unknowns, singles)
        scale = (
            max(abs(summary.value + self.point.penalty), 1e-9 * self.search.at_zero)
            if singles is None
            else self.search.scale
        )
        solution = self._solve(program, scale)
        require_feasible(solution, complete=False)
        if solution.outcome is Outcome.UNBOUNDED or solution.value == np.inf:
            return None
        return unknowns.at(solution.x), summary.value + self.point.penalty - solution.value

    def _solve(self, program: Program, scale: float) -> Solution:
        solver = Solver(tolerance=1e-10, deadline=self.search.solver.deadline)
        for _ in range(4 if any(tangents.by_entry for tangents, *_ in program.curves) else 1):
            solution = solver.solve(program, scale, retry=False)
            if solution.value == np.inf or not refine(program, solution, 1e-9):
                break
        return solution

    def _oracle_curvature(self, program: Program, summary: Summary) -> Array | float:
        """For a g known by its tangents alone: add some around w, whose slopes also show its curvature."""
        problem, total = self.problem, 0.0
        n, hedge, w = problem.features, problem.scorer.hedge, self.point.w
        stencil = np.vstack([0 * w, np.diag(steps := self.differences()), -np.diag(steps)])
        for tangents, above, argument in program.curves:
            if tangents.by_entry or argument.shape[1] != n:
                continue
            is_hedge = isinstance(hedge, Grouped) and tangents.curve.body == hedge.term
            factor = hedge.directions if is_hedge else problem.penalty.units[None]  # type: ignore[attr-defined]
            pulls = (
                np.maximum(self.last.gradient[n + 1 :] if self.last else summary.gradient[n + 1 :], 0)
                if is_hedge
                else np.ones(1)
            )
            slopes = tangents.touch(factor[None] * (w + stencil)[:, None, :]) * factor
            bends = np.einsum("jgk,g->jk", slopes[1 : n + 1] - slopes[n + 1 :], pulls)
            total = total + bends / np.where(steps > 0, 2 * steps, 1)[:, None]
        return total

    def converge(self, accuracy: float, most: int = 30) -> None:
        """Take steps at this width until they promise less than `accuracy` of the objective."""
        rounding = self.rounding
        self.last = summary = self.survey(self.point, rounding)
        misses = 0
        for _ in range(most):
            value = summary.value + self.point.penalty
            if self.search.out_of_time or (found := self.step(summary)) is None:
                return
            target, promise = found
            if promise <= accuracy * max(abs(value), 1e-9 * self.search.at_zero):
                return
            share, direction = 1.0, target - self.point.vector
            for _ in range(12):
                point = next(self.problem.nearby(self.point.vector + share * direction), None)
                trial = point and self.survey(point, rounding)
                change = trial.value + point.penalty - value if point and trial else np.inf
                if change <= -1e-3 * share * promise:
                    break
                slope = 2 * promise * share
                share *= (
                    float(np.clip(slope / (2 * (change + slope)), 0.05, 0.6)) if np.isfinite(change) else 0.1
                )
            else:
                misses += 1
                if misses > 2 * bool(self.problem.cuts):  # new tangents may mend the model
                    return
                continue
            assert point and trial
            self.move(point)
            self.last = summary = trial
            self.search.tell()

    def move(self, point: Point) -> None:
        spread = np.where(np.isinf(self.problem.spread), 0, self.problem.spread)
        moved = np.linalg.norm((point.w - self.point.w) * spread) / (
            np.linalg.norm(point.w * spread) + 1e-300
        )
        least = 1e-2 if isinstance(self.problem.scorer.hedge, ByRow) else 1e-5
        self.point, self.reach = point, float(np.clip(max(moved, self.reach / 5), least, 0.1))

    def narrow(self, rows: float, accuracy: float) -> None:
        """Shrink the rounding until it touches few rows, or until shrinking no longer thins them out."""
        while not self.search.out_of_time:
            before = self.last.band if self.last else np.inf
            relative = self.width / self.problem.unit
            self.converge(max(accuracy, 3e-3 * relative**2 if self.rounds_anything else 0))
            assert self.last
            stuck = self.last.band > 0.7 * before and relative < 1e-2
            if self.last.band <= rows or stuck or relative < 1e-6:
                return
            self.width /= min(_SHRINK, max(2, 1.5 * self.last.band / rows))

    @property
    def rounds_anything(self) -> bool:
        ramps = self.problem.scorer.loss.ramps or ()
        return len(ramps) > 1 or any(ramp.kinks for ramp in ramps)

    def nearest(self, count: int) -> tuple[Block, Summary]:
        """The rows nearest a kink, and the summary of all others."""
        scorer, point, rounding, steps = self.problem.scorer, self.point, self.rounding, self.differences()

        def work(block: Block) -> tuple[Ranked, Summary]:
            view = View(scorer, block, point, rounding)
            share = min(count, int(4 * count * len(block) / total) + 50)
            return Ranked.least(block, view.distance(), share), view.summary(steps)

        total = self.problem.rows.count
        self.problem.passes += 1
        ranked, summaries = zip(*self.problem.rows.map(work), strict=True)
        near, whole = Ranked.merged(list(ranked), count), reduce(add, summaries)
        return near, whole.plus(View(scorer, near, point, rounding).summary(steps), -1) if len(
            near
        ) else whole


def warm_start(search: Search, start: Point | None) -> Newton:
    """A point so near the optimum that few rows can still change sides of a kink."""
    problem, n = search.problem, search.problem.features + 1
    first = start or search.best or next(problem.nearby(np.append(problem.zero.w, problem.zero.c)), None)
    if first is None or search.best is None:
        program, unknowns = problem.program(problem.zero)
        program.hessian = np.eye(n)
        require_feasible(solution := search.solver.solve_with_cuts(program), complete=False)
        first = search.try_near(unknowns.at(solution.x)) or problem.zero
    sample_size, near_size = max(60 * n, 3000), max(150 * n, 6000)
    newton = Newton(search, problem, first, problem.unit * (0.05 if start else 2.0))
    if start is None:
        small = (
            problem.on(problem.rows.sample(sample_size)) if problem.rows.count > 2 * sample_size else problem
        )
        if isinstance(problem.scorer.hedge, ByRow):  # a per-row g has its kink at w = 0, so leave it first
            plain = replace(small, scorer=replace(small.scorer, hedge=Hedge()))
            (away := Newton(search, plain, first, newton.width)).converge(1e-1)
            newton.point = away.point
        if small is not problem:
            newton.problem = small
            newton.narrow(sample_size / 12, 1e-4)
            newton.problem, newton.last = problem, newton.last and replace(newton.last, band=np.inf)
    accuracy = search.tol * 1e-2
    if problem.rows.count > 3 * near_size and newton.rounds_anything:
        newton.narrow(near_size / 2.5, 1e-5)
        if newton.last and newton.last.band < near_size and not isinstance(problem.scorer.hedge, ByRow):
            near, background = newton.nearest(near_size)
            newton.problem, newton.background = problem.on(near), background
    newton.narrow(3 * n, accuracy)
    newton.problem, newton.background = problem, None
    return newton

"""Newton steps on the rounded loss. Where g or the penalty has a kink, a step is a tiny cone program."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from crc_compiler.cones.program import Program
from crc_compiler.cones.solve import Outcome, Solution, Solver, refine
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow, Grouped
from crc_compiler.training.passes import Ranked, Rounding, Summary, View
from crc_compiler.training.problem import Point, Problem, Unknowns
from crc_compiler.training.radial import Quadratic, Radial, ridge_of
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
    """Works on `problem`, which may be a sample of the search's rows, or those near a kink plus a
    `background`.
    """

    search: Search
    problem: Problem
    point: Point
    width: float
    radial: Radial | None
    background: Summary | None = None
    reach: float = 0.1  # the size of recent steps, relative to w
    last: Summary | None = None
    trust: float = 0.0
    bends: tuple[Array, Array] | None = None  # a point, and g's curvature there
    rough: bool = False  # g has shown kinks, so steps need its tangents
    damping: float = 0.0  # curvature that recent line searches met and the model lacked
    crowded: bool = False  # many rows sit on a kink, as when the best model is a constant

    @property
    def rounding(self) -> Rounding:
        typical = self.last.hedge / self.problem.total_weight if self.last else 0.0
        return Rounding(self.width, 0.5 * self.width / max(typical, self.width), 2e-3 * self.problem.unit)

    def differences(self, reach: float = 0.0) -> Array:
        """Steps in w over which to measure g's curvature."""
        spread = self.problem.spread
        size = np.linalg.norm(self.point.w * np.where(np.isinf(spread), 0, spread)) / np.sqrt(len(spread))
        return (reach or self.reach) * max(size, 1e-3 * self.problem.unit) / spread

    def survey(self, point: Point, rounding: Rounding) -> Summary:
        scorer, steps = self.problem.scorer, self.differences()
        self.problem.passes += 1
        summary = reduce(
            add, self.problem.rows.map(lambda block: View(scorer, block, point, rounding).summary(steps))
        )
        return summary + self.background.moved(point.vector) if self.background else summary

    def step(self, summary: Summary, singles: Block | None = None) -> tuple[Array, float] | None:
        """The least point of the model, and the decrease that the model promises."""
        problem, n, steps = self.problem, self.problem.features, self.problem.steps
        hessian = summary.hessian.copy()
        if isinstance(problem.scorer.hedge, ByRow):
            hessian = nonnegative_part(hessian, steps)
        # A little damping keeps the step finite where no row bends the loss.
        pull = np.linalg.norm((summary.gradient * steps)[: n + 1]) * (singles is None)
        damping = 1e-11 * np.trace(hessian * steps**2) / n + 1e-6 * pull + self.damping * (singles is None)
        hessian += np.diag(damping / np.where(steps > 0, steps, np.inf) ** 2)
        if singles is None and (found := self._smooth_step(summary.gradient, hessian)):
            return self.point.vector + found[0], found[1]
        program, unknowns = problem.program(self.point)
        if np.any(bend := self._oracle_curvature(program, summary)):
            hessian[:n, :n] += nonnegative_part(np.asarray(bend), steps[:n])
        add_summary(program, unknowns, replace(summary, hessian=hessian))
        if singles is not None:
            problem.add_rows(program, unknowns, singles)
        value = summary.value + self.point.penalty
        solution = self._solve(
            program, max(abs(value), 1e-9 * self.search.at_zero) if singles is None else self.search.scale
        )
        require_feasible(solution, complete=False)
        if solution.outcome is Outcome.UNBOUNDED or solution.value == np.inf:
            return None
        return unknowns.at(solution.x), value - solution.value

    def _smooth_step(self, gradient: Array, hessian: Array) -> tuple[Array, float] | None:
        """A step by linear algebra alone, where the penalty is a ridge and g looks smooth."""
        problem, hedge, w = self.problem, self.problem.scorer.hedge, self.point.w
        if (ridge := ridge_of(problem)) is None:
            return None
        model = Quadratic(w, gradient, hessian, ridge, problem.steps)
        if self.radial:
            return self.radial.step(model)
        if self.rough or not isinstance(hedge, Grouped) or not problem.by_tangents or not w.any():
            return None
        slopes = hedge.slopes(w[None])[0]
        # Measuring the curvature takes n evaluations of g, so it is kept while w stays close.
        if self.bends is None or np.linalg.norm(w - self.bends[0]) > 0.3 * np.linalg.norm(w):
            steps = self.differences(0.1)
            self.bends = w, (hedge.slopes(w + np.diag(steps)) - slopes) / steps[:, None, None]
        bend = np.einsum("jgk,g->jk", self.bends[1], np.maximum(gradient[len(w) + 1 :], 0))
        return (
            model.step(slopes, nonnegative_part(bend, problem.steps[: len(w)]))
            if np.isfinite(bend).all()
            else None
        )

    def _solve(self, program: Program, scale: float) -> Solution:
        solver = Solver(tolerance=self.search.solver.tolerance, deadline=self.search.solver.deadline)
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
        for tangents, _above, argument in program.curves:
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

    def converge(self, accuracy: float, guess: Array | None = None) -> None:
        """Take steps at this width until they promise less than `accuracy` of the objective."""
        rounding = self.rounding
        self.last = self.survey(self.point, rounding)
        if guess is not None and (point := next(self.problem.nearby(guess), None)):
            trial = self.survey(point, rounding)
            if trial.value + point.penalty < self.last.value + self.point.penalty:
                self.point, self.last = point, trial
        # Below this, a g of many samples is no longer smooth, and the tangents of the rounds take over.
        misses, accuracy = 0, max(accuracy, 1e-6 * self.problem.by_tangents)
        for _ in range(30):
            size = max(abs(self.last.value + self.point.penalty), 1e-9 * self.search.at_zero)
            if self.search.out_of_time or (found := self.step(self.last)) is None:
                return
            target, promise = found
            if promise <= accuracy * size:
                if not self.damping:
                    return
                self.damping = 0.0  # it may have hidden what is left to gain
                continue
            if (
                promise <= self.trust * size and not self.damping
            ):  # so short a step needs no pass to confirm it
                self.move(next(self.problem.nearby(target), self.point))
                return
            misses += not self._search_line(target - self.point.vector, promise, rounding)
            if misses > 2 * bool(self.problem.cuts):  # new tangents may mend the model
                return
            self.search.tell()
        return

    def _search_line(self, direction: Array, promise: float, rounding: Rounding) -> bool:
        """Move along the step, to where the slope has mostly died down.

        Say whether that lowered the objective.
        """
        assert self.last
        origin, start = self.point.vector, self.last.value + self.point.penalty
        low, high, share = (0.0, 0.0, -2 * promise), None, 1.0  # each end is (share, change, slope)
        best: tuple[float, Point, Summary] | None = None
        for attempt in range(10):
            point = next(self.problem.nearby(origin + share * direction), self.point)
            trial = self.survey(point, rounding)
            change = trial.value + point.penalty - start
            if change < (best[0] if best else 0):
                best = change, point, trial
            if share == 1 and change <= -0.25 * promise:
                break
            behind = next(self.problem.nearby(origin + share * (1 - 1e-4) * direction), self.point)
            slope = (trial.gradient @ (point.vector - behind.vector) + point.penalty - behind.penalty) / (
                1e-4 * share
            )
            if change < 0 and (abs(slope) < promise or (slope < 0 and high is None)):
                break
            low, high = (
                ((share, change, slope), high) if change < 0 and slope < 0 else (low, (share, change, slope))
            )
            assert high
            with np.errstate(all="ignore"):  # where the tangents cross is where a steep wall begins
                width = high[0] - low[0]
                crossing = np.float64(low[1] - high[1] + high[2] * width) / (high[2] - low[2])
                secant = np.float64(-low[2]) * width / (high[2] - low[2])
            step = secant if attempt % 3 == 2 else crossing
            share = low[0] + (step if 0 < step < width else width / 10)
        steps = self.problem.steps
        taken = np.linalg.norm(
            ((best[1].vector - origin) if best else share * direction)[steps > 0] / steps[steps > 0]
        )
        whole = np.linalg.norm(direction[steps > 0] / steps[steps > 0])
        self.damping = promise / whole / max(taken, 1e-6 * whole) if taken < 0.2 * whole else self.damping / 8
        self.rough |= (
            taken < 0.2 * whole and promise > 1e-4 * abs(start) and self.width < 0.02 * self.problem.unit
        )
        if best:
            self.move(best[1])
            self.last = best[2]
        return best is not None

    def move(self, point: Point) -> None:
        spread = np.where(np.isinf(self.problem.spread), 0, self.problem.spread)
        moved = np.linalg.norm((point.w - self.point.w) * spread) / (
            np.linalg.norm(point.w * spread) + 1e-300
        )
        least = 1e-2 if isinstance(self.problem.scorer.hedge, ByRow) else 1e-5
        self.point, self.reach = point, float(np.clip(max(moved, self.reach / 5), least, 0.1))

    def narrow(self, rows: float, accuracy: float) -> None:
        """Shrink the rounding until it touches few rows, or until shrinking no longer thins them out."""
        before, earlier, guess = np.inf, None, None
        while not self.search.out_of_time:
            relative = self.width / self.problem.unit
            self.converge(max(accuracy, min(3e-3 * relative**2, 1e-2) if self.rounds_anything else 0), guess)
            assert self.last
            band = self.last.band
            self.crowded = band > max(rows, 0.7 * before) and relative < 0.1
            if band <= rows or self.crowded or relative < 1e-6:
                return
            width = self.width / min(_SHRINK, max(2, 1.5 * band / rows))
            # While the same rows stay rounded, the optimum moves in proportion to the width.
            guess = None
            if earlier is not None and band > 0.4 * before:
                guess = self.point.vector + (self.point.vector - earlier[1]) * (width - self.width) / (
                    self.width - earlier[0]
                )
            before, earlier, self.width = band, (self.width, self.point.vector), width

    @property
    def rounds_anything(self) -> bool:
        ramps = self.problem.scorer.loss.ramps or ()
        return len(ramps) > 1 or any(ramp.kinks for ramp in ramps)

    def stayed_near(self, before: Point, near: Block) -> bool:
        """Whether typical rows moved less than the distance that set `near` apart."""
        views = [View(self.problem.scorer, near, point, self.rounding) for point in (before, self.point)]
        moved = np.abs(np.subtract(views[0].arguments, views[1].arguments))
        return bool(len(near) and np.quantile(moved, 0.99) < views[0].distance().max())

    def nearest(self, count: int) -> tuple[Block, Summary]:
        """The rows nearest a kink, and the summary of all others."""
        scorer, point, rounding, steps = self.problem.scorer, self.point, self.rounding, self.differences()

        def work(block: Block) -> tuple[Ranked, Summary]:
            view = View(scorer, block, point, rounding)
            share = min(count, int(1.4 * count * len(block) / total) + 50)
            return Ranked.least(block, view.distance(), share), view.summary(steps)

        total = self.problem.rows.count
        self.problem.passes += 1
        ranked, summaries = zip(*self.problem.rows.map(work), strict=True)
        near, whole = Ranked.merged(list(ranked), count), reduce(add, summaries)
        return near, whole.plus(View(scorer, near, point, rounding).summary(steps), -1) if len(
            near
        ) else whole

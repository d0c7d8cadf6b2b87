"""Newton steps on the rounded loss. Where g or the penalty has a kink, a step is a tiny cone program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from crc_compiler.cones.program import Program
from crc_compiler.cones.solve import Outcome, Solution, Solver, refine
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow, Grouped
from crc_compiler.training.passes import Rounding, Summary, View
from crc_compiler.training.problem import Point, Problem, Unknowns
from crc_compiler.training.radial import Quadratic, Radial, ridge_of
from crc_compiler.training.rows import Block, Ranked, join
from crc_compiler.training.search import Search, require_feasible

_SHRINK = 5.0
_SLACK = 0.1
_NUDGE = 1e-7
_TIP = 2e-4  # of the score's unit; the bound loses its square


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
    typical_hedge: float = 0.0
    at_tip: bool = False  # w is so near 0 that the kink there of a per-row g is rounded too
    bends: tuple[Array, Array] | None = None  # a point, and g's curvature there
    rough: bool = False  # g has shown kinks, so steps need its tangents
    damping: float = 0.0  # curvature that recent line searches met and the model lacked
    crowded: bool = False  # many rows sit on a kink, as when the best model is a constant

    def on(self, problem: Problem, background: Summary | None = None) -> Newton:
        return replace(self, problem=problem, background=background)

    @property
    def rounding(self) -> Rounding:
        return self._rounding(self.width)

    @property
    def tangents(self) -> Rounding:
        """The rounding whose tangents lie under the loss."""
        return replace(self.rounding, lift=0.0)

    def _rounding(self, width: float) -> Rounding:
        blend, unit = 0.5 * width / max(self.typical_hedge, width), self.problem.unit
        tip = min(1e-2 * width, _TIP * unit) * self.at_tip
        return Rounding(width, blend, 2e-3 * unit, tip, tip / 2)

    def differences(self, reach: float = 0.0) -> Array:
        """Steps in w over which to measure g's curvature."""
        size = np.linalg.norm(self.problem.sizes(self.point.w)) / np.sqrt(self.problem.features)
        least = self.rounding.tip or 1e-3 * self.problem.unit
        return (reach or self.reach) * max(size, least) / self.problem.spread

    def survey(self, point: Point, rounding: Rounding) -> Summary:
        scorer, steps = self.problem.scorer, self.differences()
        summary = self.problem.rows.total(lambda block: View(scorer, block, point, rounding).summary(steps))
        return self.record(point, summary)

    def record(self, point: Point, summary: Summary) -> Summary:
        """Count a pass, offer its point if it saw every row, and add the background."""
        problem = self.problem
        problem.passes += 1
        if problem is self.search.problem and not self.at_tip:
            self.search.offer(point, summary.exact + point.penalty + problem.floor)
        return summary + self.background.moved(point.vector) if self.background else summary

    def split(
        self,
        summarise: Callable[[View], Summary],
        count: int,
        kept: Block | None = None,
        radius: float = np.inf,
    ) -> tuple[Block, Summary, Summary]:
        """`kept` and the `count` rows nearest a kink, within `radius`; the rest's summary; and all rows'."""
        scorer, point, rounding = self.problem.scorer, self.point, self.tangents

        def work(block: Block) -> tuple[Ranked, Summary]:
            distance = (view := View(scorer, block, point, rounding)).distance()
            return Ranked.of(block, np.where(distance <= radius, distance, np.inf), count), summarise(view)

        ranked, whole = self.problem.rows.total(work)
        near, whole = ranked.rows, self.record(point, whole)
        near = near if kept is None else join([kept, near[~np.isin(near.index, kept.index)]])
        if len(near) == self.search.problem.rows.count:  # then rounding errors would be all that is left
            return near, whole.plus(whole, -1), whole
        return (
            near,
            whole.plus(summarise(View(scorer, near, point, rounding)), -1) if len(near) else whole,
            whole,
        )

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

    def converge(self, accuracy: float, slack: float = 0.0, guess: Point | None = None) -> Point | None:
        """Take steps at this width, from `guess` if it is no worse than the last point was.

        Stop when a step promises less than `accuracy` of the objective, or less than `slack` times what the
        rounding adds to it. Return the end of that step, which no pass has confirmed.
        """
        if self.last:
            self.typical_hedge = self.last.hedge / self.problem.total_weight
        if isinstance(self.problem.scorer.hedge, ByRow):
            from_tip = np.linalg.norm(self.problem.sizes((guess or self.point).w))
            self.at_tip = bool(from_tip < min(self.width, 0.1 * self.problem.unit))
        rounding, trial = self.rounding, None
        if guess and self.last:
            trial = self.survey(guess, rounding)
            if trial.value + guess.penalty <= self.last.value + self.point.penalty:
                self.move(guess)
        self.last = trial if trial and self.point is guess else self.survey(self.point, rounding)
        # Below this, a g of many samples is no longer smooth, and the tangents of the rounds take over.
        misses, accuracy = 0, max(accuracy, 1e-6 * self.problem.by_tangents)
        for _ in range(30):
            self.search.tell()
            if self.search.out_of_time or (found := self.step(self.last)) is None:
                return None
            target, promise = found
            size = max(abs(self.last.value + self.point.penalty), 1e-9 * self.search.at_zero)
            if promise <= max(accuracy * size, slack * (self.last.value - self.last.exact)):
                if not self.damping:
                    return next(self.problem.nearby(target), None)
                self.damping = 0.0  # it may have hidden what is left to gain
                continue
            misses += not self._search_line(target - self.point.vector, promise, rounding)
            if misses > 2 * bool(self.problem.cuts):  # new tangents may mend the model
                return None
            if self.damping and self.problem.by_tangents and self.problem.is_flat(self.point):
                return None  # at the tip of g only cuts help, and those need no passes
        return None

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
            bend = direction @ trial.hessian @ direction if high[0] == share else 0.0
            with np.errstate(all="ignore"):  # where the tangents cross is where a steep wall begins
                width = high[0] - low[0]
                crossing = np.float64(low[1] - high[1] + high[2] * width) / (high[2] - low[2])
                secant = np.float64(-low[2]) * width / (high[2] - low[2])
                back = width - np.float64(high[2]) / bend  # Newton's method, from inside the wall
            step = back if 0 < back < width else secant if attempt % 3 == 2 else crossing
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

    def move(self, point: Point | None) -> None:
        if point is None:
            return
        moved, size = (np.linalg.norm(self.problem.sizes(w)) for w in (point.w - self.point.w, point.w))
        least = 1e-2 if isinstance(self.problem.scorer.hedge, ByRow) else 1e-5
        self.point, self.reach = (
            point,
            float(np.clip(max(moved / (size + 1e-300), self.reach / 5), least, 0.1)),
        )

    def narrow(self, rows: float, accuracy: float) -> Point | None:
        """Shrink the rounding until it touches few rows, or until shrinking no longer thins them out.

        Return the end of the last step, as `converge` does.
        """
        before, guess, known_crowd = float(self.problem.rows.count), None, self.crowded
        while not self.search.out_of_time:
            guess = self.converge(accuracy, _SLACK, guess)
            assert self.last
            band, relative = self.last.band, self.width / self.problem.unit
            stuck = band > 0.7 * before and relative < 0.1
            self.crowded = stuck and band > 2 * rows
            if band <= rows or (stuck and not known_crowd) or relative < 1e-6:
                return guess
            factor = min(_SHRINK, max(2, 1.5 * band / rows))
            guess = self._predicted(self.last, factor) if known_crowd or band > 0.4 * before else guess
            self.width, before, known_crowd = self.width / factor, band, False
        return None

    def _predicted(self, here: Summary, factor: float) -> Point | None:
        """The optimum for a narrower rounding, if the same rows stay rounded: it is linear in the width.

        Without it, a crowd would drop out of the band, and leave the next steps blind.
        """
        nudged = self.survey(self.point, self._rounding(self.width * (1 - _NUDGE)))
        drift = (nudged.gradient - here.gradient) / _NUDGE * (1 - 1 / factor)
        found = self.step(replace(here, gradient=here.gradient + drift))
        return found and next(self.problem.nearby(found[0]), None)

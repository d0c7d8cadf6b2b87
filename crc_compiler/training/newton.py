"""Newton's method on a loss whose kinks are rounded, less and less."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow
from crc_compiler.training.passes import Rounding, Summary, View
from crc_compiler.training.problem import Point, Problem
from crc_compiler.training.rows import Block, Ranked, join
from crc_compiler.training.steps import Stepper

_SHRINK = 5.0
_SLACK = 0.1  # of what the rounding adds to the objective; finer work is undone by the next width
_NUDGE = 1e-7  # of the width; a rare class holds the other's rows that near the rounding's edge


@dataclass
class Newton(Stepper):
    """`problem` may be a sample of the search's rows, or those near a kink plus a `background`."""

    background: Summary | None = None
    crowded: bool = False  # many rows sit on a kink, as when the best model is a constant

    def on(self, problem: Problem, background: Summary | None = None) -> Newton:
        return replace(self, problem=problem, background=background)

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
        return self.with_background(summary)

    def with_background(self, summary: Summary) -> Summary:
        return summary + self.background.moved(summary.at) if self.background else summary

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
        rest = whole.plus(summarise(View(scorer, near, point, rounding)), -1) if len(near) else whole
        return near, rest, whole

    def converge(self, accuracy: float, slack: float = 0.0, guess: Point | None = None) -> Point | None:
        """Take steps at this width, from `guess` if it is no worse than the last point was.

        Stop when a step promises less than `accuracy` of the objective, or less than `slack` times what the
        rounding adds to it. Return the end of that step, which no pass has confirmed.
        """
        if self.last:
            self.typical_hedge = self.last.hedge / self.problem.total_weight
        if isinstance(self.problem.scorer.hedge, ByRow):
            from_tip = self.problem.size((guess or self.point).w)
            self.at_tip = from_tip < min(self.width, 0.1 * self.problem.unit)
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

"""Many rows, in a few passes: sequential quadratic programming with a working set of rows.

At the optimum few rows sit on a kink of the loss, and the rest matter only through their slopes. So each pass
keeps the rows nearest a kink as they are, once they fit a budget. It smooths the losses of all others, and
adds them up into one quadratic function of (x, v) (see `passes`).

Another solver then solves that *reduced problem*, with the exact g and r. The smoothing μ falls as the steps
shorten; once every smoothed row is kept, the reduced problem agrees with the whole one near the optimum.

The optimum is *degenerate* if too many rows sit on a kink to be kept, as when the best model is a constant.
A sample then gives the model, and Newton steps at one small μ give those rows' dual variables.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import added, join
from crc_compiler.resources import seconds_left
from crc_compiler.solvers.certificate.dual_point import Dual, RowDual, RowMinorants
from crc_compiler.solvers.certificate.duality_gap import FLAT, Certificate, nearby
from crc_compiler.solvers.direct.one_program import Direct
from crc_compiler.solvers.newton.primal import Newton
from crc_compiler.solvers.objective.problem import Problem
from crc_compiler.solvers.objective.unknowns import WEIGHTS, scores_of, without_weights
from crc_compiler.solvers.screening import passes
from crc_compiler.solvers.screening.passes import PassResult, Position, Screen
from crc_compiler.solvers.solver import Iterate, IterativeSolver, Solver, Start

MOST_FEATURES = 2000  # the quadratic function holds their square
_PASSES = 40
_MOST_KEPT_CELLS = 20_000_000
_ROUGH = 5e-3  # the accuracy of the solution on a sample
_DEGENERATE_SHARE = 0.15  # the share of rows on a kink from which an optimum is degenerate
_DEGENERATE_MU = 1e-4
_DEGENERATE_STEPS = 6  # at one μ, before that falls
_SETTLING_STEPS = 3
_PROXIMAL = 1e-7  # of the problem's height; it keeps the reduced problem bounded
_LEAST_MU = 1e-9
_STANDSTILL = 1e-14  # typical errors
_PATIENCE = 3  # steps that should have been the last, before costlier bounds are tried
_SHORT = 3.0  # radii
_NONE = np.zeros(0, dtype=int)


@dataclass(frozen=True)
class Screened(Solver):
    """Passes over rows in memory or on Dask, around a solver for the reduced problems."""

    direct: Direct
    name = "screened"

    def accepts(self, problem: Problem) -> bool:
        in_pieces = problem.objective.datafit.pieces is not None and all(
            f.expands for f in problem.own_functions
        )
        too_wide = problem.rows.distributed and problem.features > MOST_FEATURES
        is_sum = problem.objective.aggregator.is_sum and problem.objective.scores == 1
        return problem.rows.explicit and in_pieces and not too_wide and is_sum

    def inner(self, problem: Problem) -> IterativeSolver:
        """The solver of the reduced problems."""
        return Newton() if self.direct.is_default and Newton.suits(problem) else self.direct

    def budget(self, problem: Problem) -> int:
        """How many rows to keep at first."""
        size = problem.features + 1
        if self.inner(problem) is self.direct:
            return 6 * size + 100
        return max(80 * size, min(problem.rows.count // 16, 60_000), 1000)

    def keeps_all(self, problem: Problem) -> bool:
        rows = problem.rows
        return not rows.distributed and (
            rows.count <= 3 * self.budget(problem) or problem.features > MOST_FEATURES
        )

    def cost(self, problem: Problem) -> float:
        if problem.rows.distributed:
            return 0.0  # no other solver applies
        if not all(f.smooths_well(by_row=True) for f in problem.own_functions):
            return 2 * self.direct.cost(problem)  # a quadratic function is a poor model of such rows
        share = 1.01 if self.keeps_all(problem) else 3 * self.budget(problem) / problem.rows.count
        return share * self.inner(problem).cost(problem)

    def may_follow(self, problem: Problem, affordable: float) -> bool:
        return not self.keeps_all(problem) and super().may_follow(problem, affordable)

    def solve(self, problem: Problem, certificate: Certificate, start: Start | None) -> None:
        inner = self.inner(problem)
        if self.keeps_all(problem):
            inner.solve(problem, certificate, start)
            return
        run = _Run(problem, inner, self.budget(problem), certificate.tol)
        run.begin(start)
        for _ in range(_PASSES):
            result = run.screening_pass(certificate)
            if certificate.finished or not run.step(result):
                break
            run.offer_if_exact(certificate, result)
            if certificate.finished:
                break


class _Run:
    """The state of one solve."""

    def __init__(self, problem: Problem, inner: IterativeSolver, budget: int, tol: float):
        self.problem, self.objective = problem, problem.objective
        self.inner, self.budget, self.tol = inner, budget, tol
        self.memory: dict[Any, Any] = {}  # the inner solver's
        self.accepted: Position | None = None  # the last position that was no worse than those before
        self.ceiling = np.inf  # its merit, with the doubt added
        self.harmed = False  # whether the last step went above that
        self.exact_steps = 0
        self.degenerate_steps = 0
        self.starts_optimal = False  # whether the start is likely to be the best model

    def move_to(self, x: Array, mu: float) -> None:
        """Go to a point that has no dual point."""
        self.model = self.objective.basis.model(x)
        hoisted = [np.nan_to_num(v, posinf=0.0) for v in self.objective.point(self.model).hoisted]
        self.at = self.before = Position(x, hoisted, mu)
        self.iterate: Iterate | None = None  # the last reduced problem's solution, if the run is at it
        self.kept = _NONE

    # The start

    def begin(self, start: Start | None) -> None:
        """Start from the solution on a sample, unless a start is given."""
        problem = self.problem
        if start:
            self.move_to(start.x, start.distance)
            if not self.is_degenerate(start.distance / 2):
                return
        by_newton = isinstance(self.inner, Newton)
        sample = problem.sampled if by_newton else problem.on(problem.rows.sample(2 * self.budget))
        mu = 2 * np.sqrt((problem.features + 1) / sample.rows.count)  # about the sampling error
        self.move_to(problem.zero.x, 1.0)
        for found in self.inner.iterates(sample, None, self.tol / 100):
            self.move_to(found.x, mu)
            self.model, self.memory = found.model, found.memory
            if found.error <= _ROUGH and not self.is_degenerate(
                np.clip(100 * found.error, _DEGENERATE_MU / 10, 0.05)
            ):
                return
            if found.error <= self.tol / 4 and self.is_degenerate(_DEGENERATE_MU / 10):
                break
        if self.is_degenerate(_DEGENERATE_MU / 10):
            self.settle_on_sample()

    def settle_on_sample(self) -> None:
        """Find the degenerate rows' dual variables on the sample, where a pass costs little."""
        run = _Run(self.problem.sampled, self.inner, 0, self.tol)
        x = self.at.x
        if self.problem.score_size(x) < FLAT:  # beside the apex of a norm, and not in it, Newton steps wander
            x = without_weights(x)
        run.move_to(x, _DEGENERATE_MU)
        for _ in range(_SETTLING_STEPS):
            if not run.step(run.screening_pass(None)) or run.distance(run.before.x) < 0.05 * _DEGENERATE_MU:
                break
        self.at, self.memory, self.starts_optimal = replace(run.at, mu=_DEGENERATE_MU), run.memory, True

    # What the sample says of all rows

    def kink_distances(self) -> tuple[Array, Array]:
        """The sample's distances from a kink, in order, and the share of all rows within each."""
        sample = self.problem.sampled.rows.whole
        distances = self.at.state(self.objective, sample).margin * self.at.mu
        order = np.argsort(distances)
        return distances[order], np.cumsum(sample.weight[order]) / sample.weight.sum()

    def is_degenerate(self, mu: float) -> bool:
        sample = self.problem.sampled.rows.whole
        within = replace(self.at, mu=mu).state(self.objective, sample).margin < 1
        return bool(sample.weight @ within > _DEGENERATE_SHARE * sample.weight.sum())

    def radius(self) -> float:
        """Within what distance of a kink to keep rows; 0 if the smoothed rows would exceed the budget."""
        wanted = self.budget / self.problem.rows.count
        if not 0 < wanted < 1:
            return np.inf if wanted else 0.0
        distances, shares = self.kink_distances()
        # The sample cannot resolve a tiny share, but near a kink the rows are spread evenly.
        rank = min(max(int(np.searchsorted(shares, wanted)), 100), len(shares) - 1)
        radius = distances[rank] * min(wanted / shares[rank], 1)
        return float(radius) if radius >= self.at.mu else 0.0

    def distance(self, x: Array) -> float:
        """How far a typical row's score has moved since x, in typical errors."""
        moves = scores_of(self.problem.sampled.rows.whole, self.at.x - x)
        return float(np.quantile(np.abs(moves), 0.7)) / self.objective.unit

    # Passes and offers

    def screen(self) -> Screen:
        """After a short step with kept rows, outliers are found by that step, stretched to the radius."""
        radius, moved = self.radius(), self.distance(self.before.x) if len(self.kept) else 0.0
        if not 0 < moved < _SHORT * radius < np.inf:
            return Screen(radius, self.kept)
        step = (self.at.x - self.before.x) / self.objective.unit
        return Screen(radius, self.kept, step * max(radius / moved, 1))

    def screening_pass(self, certificate: Certificate | None) -> PassResult:
        """One pass, whose model and dual point are offered."""
        point = None
        # A start has no dual point, so its objective matters only if the run may be cut short.
        if certificate and (self.iterate or self.accepted or self.starts_optimal or seconds_left() < np.inf):
            point = next(nearby(self.objective, self.model, certificate.interior), None)
        if point and np.allclose(
            point.x, self.at.x, rtol=_STANDSTILL, atol=0
        ):  # then they share their scores
            self.at = replace(self.at, x=point.x)
        result = self.problem.rows.total(
            partial(passes.screen_block, self.objective, self.at, point, self.screen())
        )
        if not certificate:
            return result
        if point:
            certificate.record(point, point.penalty + result.losses)
        else:
            certificate.passes += 1
        if self.iterate:
            near = join(result.near)
            newly_near = self.at.state(self.objective, near).dual(~passes.among(near.index, self.kept))
            minorants = added(result.minorants, newly_near.minorants()) if len(near) else result.minorants
            certificate.offer_dual(self.dual(self.at, minorants), thorough=self.exact_steps > _PATIENCE)
            if self.exact_steps >= _PATIENCE and certificate.gap < 1e3 * self.tol:
                certificate.polish()
        return result

    def offer_if_exact(self, certificate: Certificate, result: PassResult) -> None:
        """If the rest had no curvature, its old tangents complete the dual point without a pass."""
        certificate.rows_kept = len(self.kept)
        if self.iterate and not result.rest.hessian.any() and not self.problem.rows.distributed:
            certificate.offer_model(self.model)
            certificate.offer_dual(self.dual(self.before, result.minorants))

    def dual(self, at: Position, minorants: RowMinorants) -> Dual:
        """The reduced problem's dual point, with the tangents of the other rows at some position."""
        assert self.iterate
        reduced, on_rest = self.iterate.dual(), partial(passes.on_rest, self.objective, at, self.kept)

        def total(work: Callable[[RowDual], Any]) -> Any:
            return added(reduced.total(work), self.problem.rows.total(partial(on_rest, work)))

        return replace(reduced, minorants=added(reduced.minorants, minorants), total=total)

    # Steps

    def step(self, result: PassResult) -> bool:
        """Solve the reduced problem, or go back if the last step did harm. Say whether to go on."""
        if not self.accept(result):
            return self.backtrack()
        at, reduced = self.at, self.reduced(result)
        near = reduced.rows.whole
        accuracy = self.tol / 4 if len(near) else max(self.tol / 10, 0.1 * min(at.mu, 0.1) ** 2)
        found = self.inner.solution(reduced, Start(at.x, at.mu, self.memory), accuracy)
        if found is None:
            return self.backtrack()
        self.before, self.at = at, Position(found.x, found.hoisted, at.mu)
        self.iterate, self.model, self.memory = found, found.model, found.memory
        self.kept = np.sort(near.index)
        moved = self.distance(at.x)
        # Degenerate rows' dual variables converge only at a fixed μ.
        degenerate = at.mu <= _DEGENERATE_MU and not len(near) and self.is_degenerate(at.mu)
        self.degenerate_steps += degenerate
        if degenerate and self.degenerate_steps % _DEGENERATE_STEPS:
            return True
        self.at = replace(self.at, mu=float(np.clip(moved / 4, max(at.mu / 10, _LEAST_MU), at.mu)))
        self.exact_steps += _PATIENCE if degenerate else bool(len(near)) or at.mu <= _DEGENERATE_MU
        if self.exact_steps >= _PATIENCE:
            self.raise_budget()
        return moved > _STANDSTILL or self.exact_steps < 2 * _PATIENCE

    def accept(self, result: PassResult) -> bool:
        """Whether to step on from here.

        A short step that did harm is mended by keeping more rows, unless curvature may be at fault.
        """
        model = self.iterate.model if self.iterate else self.objective.basis.model(self.at.x)
        penalty = self.objective.point(model).penalty
        merit = result.merit + (penalty if penalty < np.inf else 0.0)
        if merit - result.slack <= self.ceiling + 1e-9 * abs(merit):
            self.accepted, self.harmed = self.at, False
            self.ceiling = merit + result.slack if penalty < np.inf else np.inf
            return True
        again, self.harmed = self.harmed and result.rest.hessian.any(), True
        more_kept = sum(map(len, result.near)) > len(self.kept) > 0
        return bool(more_kept and not again and self.distance(self.before.x) < 1)

    def reduced(self, result: PassResult) -> Problem:
        sizes = self.objective.basis.sizes
        proximal = _PROXIMAL * self.problem.height / np.where(sizes > 0, sizes, np.inf) ** 2
        if any(map(len, result.near)):  # then it would spoil what may be the last dual point
            proximal[WEIGHTS] *= not np.all(self.objective.penalties[0].modulus)
        hessian = result.rest.hessian + np.diag(np.pad(proximal, (0, len(result.rest.at) - len(sizes))))
        return self.problem.on(join(result.near), replace(result.rest, hessian=hessian))

    def backtrack(self) -> bool:
        """Go most of the way back to the accepted position, with a larger μ."""
        if (accepted := self.accepted) is None:
            return False
        moved = self.distance(accepted.x)
        share = min(0.3, 1 / max(moved, _STANDSTILL))
        mu = float(np.clip(share * moved, accepted.mu, 1))
        self.move_to(accepted.x + share * (self.at.x - accepted.x), mu)
        self.raise_budget()
        return True

    def raise_budget(self) -> None:
        self.budget = min(2 * self.budget, _MOST_KEPT_CELLS // (self.problem.features + 1))
        if len(self.kept) > 2 * self.budget:
            self.iterate, self.kept = None, _NONE

"""One Newton step on the rounded loss. Where g or the penalty has a kink, it is a tiny cone program."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from crc_compiler.programs.program import Program
from crc_compiler.programs.solve import Outcome, Solution, Solver, refine
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow, Grouped
from crc_compiler.training.passes import Rounding, Summary
from crc_compiler.training.problem import Point, Problem, Unknowns
from crc_compiler.training.radial import Quadratic, Radial, ridge_of
from crc_compiler.training.rows import Block
from crc_compiler.training.search import Search, require_feasible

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
class Stepper:
    """A point, and what the steps that led there have shown of the problem."""

    search: Search
    problem: Problem
    point: Point
    width: float
    radial: Radial | None
    reach: float = 0.1  # the size of recent steps, relative to w
    last: Summary | None = None
    typical_hedge: float = 0.0
    at_tip: bool = False  # w is so near 0 that the kink there of a per-row g is rounded too
    bends: tuple[Array, Array] | None = None  # a point, and g's curvature there
    rough: bool = False  # g has shown kinks, so steps need its tangents
    damping: float = 0.0  # curvature that recent line searches met and the model lacked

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
        size = self.problem.size(self.point.w) / np.sqrt(self.problem.features)
        least = self.rounding.tip or 1e-3 * self.problem.unit
        return (reach or self.reach) * max(size, least) / self.problem.spread

    def move(self, point: Point | None) -> None:
        if point is None:
            return
        moved = self.problem.size(point.w - self.point.w) / (self.problem.size(point.w) + 1e-300)
        least = 1e-2 if isinstance(self.problem.scorer.hedge, ByRow) else 1e-5
        self.point, self.reach = point, float(np.clip(max(moved, self.reach / 5), least, 0.1))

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

"""One training problem near its optimum. Rows near a kink go into the cone program; the rest are smooth."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.analysis.optimality import Optimum, Unsettled
from crc_compiler.cones.form import Kind
from crc_compiler.errors import SolveError
from crc_compiler.programs.affine import Affine
from crc_compiler.programs.solve import Solver
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow
from crc_compiler.training.passes import Rounding, View
from crc_compiler.training.problem import Point, Problem

_NEAR = 3e-3  # of the score's unit: about how far a fit within its gap may be from the optimum
_REMEDY = "a strictly convex penalty, such as r(w, b) = norm(w)^2 / 2 + b^2 / 1000"


class Linearised:
    """Changes are in (w, c), where the score is (x − centre)·w + c."""

    def __init__(self, problem: Problem, start: Point):
        # A step of 1 in an unknown must be no larger than the weights, or a cone would look like its tip.
        finite = problem.spread[np.isfinite(problem.spread)]
        step = max(np.abs(start.w).max(), problem.unit / finite.max(initial=1e-300))
        self.problem = problem = replace(problem, spread=np.maximum(problem.spread, problem.unit / step))
        self.block, self.size = problem.rows.whole, problem.features + 1
        self.smooth_rows = problem.scorer.loss.ramps is not None and not isinstance(
            problem.scorer.hedge, ByRow
        )
        losses = problem.scorer.losses(self.block, problem.zero) - problem.scorer.loss.floor
        usual = self.block.weight.mean() * (np.median(losses[losses > 0]) if (losses > 0).any() else 1.0)
        self.scale = float(np.clip(problem.objective(start) / len(self.block), 1e-6 * usual, usual))

        exact, count = np.full(len(self.block), not self.smooth_rows), 3 * self.size + 100
        for attempt in range(8):
            if self.smooth_rows:
                distance = _distance(self._view(start.vector), corners=False)
                nearest = np.argsort(distance)[: count * 3**attempt]
                exact[nearest[distance[nearest] < _NEAR * problem.unit * 5**attempt]] = True
            with suppress(Unsettled):
                self._solve(start, exact, 1e-10 if attempt else 1e-8)
                missed = self._missed(start.vector) & ~exact
                if not missed.any():
                    break
                exact |= missed & (missed.sum() < count)
                continue
            if attempt > 2 * self.smooth_rows:
                raise _unsettled()
            # Smooth rows entered to second order only, so a better start helps.
            found, objective = problem.settle(self.vector)
            start = found if found and objective < problem.objective(start) else start
        else:
            raise _unsettled()
        if not self.optimum.is_unique(self.size):
            raise SolveError(
                f"the best w or b is not unique, or barely so, and has no influence function; use {_REMEDY}"
            )

    def _solve(self, start: Point, exact: Array, tolerance: float) -> None:
        problem, self.exact, self.vector = self.problem, exact.copy(), start.vector
        program, self.unknowns = problem.program(start)
        if exact.any():
            problem.add_rows(program, self.unknowns, self.block[exact])
        n, steps = program.unknowns, self.unknowns.steps
        self.exact_losses = program.linear[-1].matrix(n) if exact.any() else sparse.csr_array((0, n))
        linear = sum(part.matrix(n).sum(axis=0) for part in program.linear)
        root = sparse.vstack([sparse.csr_array((0, n)), *(part.matrix(n) for part in program.squares)])
        linear = linear + 2 * root.T @ np.concatenate(
            [np.zeros(0), *(p.constant.ravel() for p in program.squares)]
        )
        objective = partial(self._objective, linear, sparse.csr_array(2 * root.T @ root))

        x, z = np.zeros(n), np.zeros(sum(block.entries.constant.size for block in program.blocks))
        if program.curves or any(block.kind is not Kind.ZERO for block in program.blocks):
            gradient, hessian = self._smooth_part(x)
            model = program.copy()
            model.linear.append(Affine.from_matrix(gradient[None], np.zeros((1, 1))))
            # The small multiple of the identity keeps a program with few rows bounded.
            model.hessian = hessian + 1e-8 * self.scale * np.eye(len(steps))
            solution = Solver(tolerance=tolerance).solve_with_cuts(model, self.scale)
            if solution.multipliers is None:
                raise Unsettled
            x, z = solution.x, solution.multipliers / self.scale
            self.vector = self.unknowns.at(x)
        self.optimum = Optimum(program, objective, x, z, len(steps))
        self.vector = self.unknowns.at(self.optimum.x)

    def _view(self, vector: Array, rows: Any = slice(None)) -> View:
        point = Point(vector[: self.size - 1], vector[self.size - 1], vector[self.size :], 0.0)
        return View(self.problem.scorer, self.block[rows], point, Rounding(1e-200, 0.0))

    def _smooth_part(self, x: Array) -> tuple[Array, Array]:
        steps = self.unknowns.steps
        if self.exact.all():
            return 0 * steps, np.zeros((len(steps),) * 2)
        summary = self._view(self.unknowns.at(x), ~self.exact).summary()
        return summary.gradient * steps, summary.hessian * np.outer(steps, steps)

    def _objective(self, linear: Array, quadratic: Any, x: Array) -> tuple[Array, Any]:
        gradient, hessian = self._smooth_part(x)
        (hessian := sparse.csr_array(hessian)).resize(quadratic.shape)
        gradient = linear + quadratic @ x + np.pad(gradient, (0, len(x) - len(gradient)))
        return gradient / self.scale, (quadratic + hessian) / self.scale

    def _missed(self, start: Array) -> Array:
        """Rows that crossed a kink on the way, or ended on a kink or a corner."""
        if not self.smooth_rows:
            return np.zeros(len(self.block), dtype=bool)
        before, after = self._view(start), self._view(self.vector)
        missed = _distance(after, corners=True) < 1e-7 * self.problem.unit
        for i, ramp in enumerate(after.ramps):
            kinks = [at for at, _ in ramp.kinks]
            piece = [
                (view.loss.shares[i] > 0) * (np.searchsorted(kinks, view.arguments[i]) + self._pays(view))
                for view in (before, after)
            ]
            missed |= piece[0] != piece[1]
        return missed

    @staticmethod
    def _pays(view: View) -> Array | int:
        """Marks which of two sides is the worse one, where that matters."""
        return (view.loss.exact > 0) * 100 if len(view.sides) > 1 else 0

    def row_gradients(self) -> Any:
        """The gradient of each row's weighted loss, in the program's unknowns."""
        n, parts = len(self.optimum.x), [self.exact_losses]
        if not self.exact.all():
            view = self._view(self.vector, ~self.exact)
            block, slopes = view.block, [view.block.weight * slope for slope in view.loss.slopes]
            pull = -block.sign * sum(side * slope for side, slope in zip(view.sides, slopes, strict=True))
            gradients = np.zeros((len(block), len(self.vector)))
            gradients[:, : self.size] = pull[:, None] * self.design(block.dense() + self.problem.shift)
            for slope, (_, tilt) in zip(slopes, view.hedges, strict=True):
                gradients[:, self.size :] += 0 if tilt is None else slope[:, None] * tilt
            parts.append(sparse.csr_array(gradients * self.unknowns.steps))
            parts[-1].resize((len(block), n))
        order = np.argsort(np.argsort(~self.exact, kind="stable"))
        return sparse.vstack(parts, format="csr")[order] / self.scale

    def design(self, features: Array) -> Array:
        """The rows whose product with (w, c) is the score."""
        centred = features - self.problem.shift - self.problem.scorer.centre
        return np.column_stack([centred, np.ones(len(features))])

    def removals(self) -> Array:
        """For each row, the change per share of its weight that is taken away."""
        return (
            self.optimum.responses(-self.row_gradients())[:, : self.size] * self.unknowns.steps[: self.size]
        )

    def replacement(self, gradient_at: Any) -> Array:
        """The change per share of all weight that moves to other rows, given their subgradient at a point.

        They may sit on kinks of their own, so subgradients are gathered just ahead until the answer stays.
        """
        steps, leaving = self.unknowns.steps[: self.size], self.row_gradients().sum(axis=0)
        forces, move = [], np.zeros(self.size)
        for _ in range(200):
            ahead = self.vector[: self.size] + 1e-7 * steps * move / (np.abs(move).max() or 1)
            point = self.problem.settle(ahead)[0]
            if point is None:
                break
            forces.append(
                np.pad(gradient_at(point) * steps / self.scale, (0, len(leaving) - self.size)) - leaving
            )
            before, move = move, self.optimum.response(np.array(forces))[: self.size]
            if len(forces) > 1 and np.abs(move - before).max() <= 1e-5 * np.abs(move).max() + 1e-8:
                return move * steps
        raise _unsettled()


def _distance(view: View, corners: bool) -> Array:
    """From each row to the nearest kink on either side, or also to a jump in curvature."""
    own = (ramp.distance(t, not corners) for ramp, t in zip(view.ramps, view.arguments, strict=True))
    return np.min([view.distance(), *own], axis=0)


def _unsettled() -> SolveError:
    return SolveError(
        "the influence cannot be computed reliably: the optimum is degenerate or not unique, or "
        "a function with no cone form has a kink there or is no function of one number; "
        f"change C slightly, try standardize=True, or use {_REMEDY}"
    )

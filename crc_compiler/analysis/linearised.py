"""One training problem near its optimum. Rows near a kink go into the cone program; the rest are smooth."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.analysis.optimality import KKTPoint, Unsettled
from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.cone_solver import ConeSolver
from crc_compiler.conic.program import Kind
from crc_compiler.errors import SolveError, option
from crc_compiler.solvers.certificate.duality_gap import nearby
from crc_compiler.solvers.direct.cone_program import ConeModel
from crc_compiler.solvers.functions.function import Jacobian
from crc_compiler.solvers.newton.lagrangian import RowState
from crc_compiler.solvers.objective.problem import Point, Problem
from crc_compiler.solvers.objective.unknowns import INTERCEPT, WEIGHTS, design, joined
from crc_compiler.solvers.screening.passes import Position, quadratic

_SHARP = 1e-100  # a μ at which no kink is smoothed
_NEAR = 3e-3  # typical errors: about how far a fit within its gap may be from the optimum
_ON_A_KINK = 1e-7
_REMEDY = "a strictly convex penalty, such as r(w, b) = norm(w)^2 / 2 + b^2 / 1000"


class Linearised:
    """Changes are in the problem's unknowns x, whose product with a row of `design` is its score."""

    def __init__(self, problem: Problem, start: Point):
        self.problem, self.objective = problem, problem.objective
        self.block, self.size = problem.rows.whole, problem.features + 1
        # A step of 1 in an unknown must be no larger than the weights, or a cone would look like its apex.
        sizes = self.objective.basis.sizes
        largest = max(np.abs(start.x[WEIGHTS]).max(), sizes[WEIGHTS][sizes[WEIGHTS] > 0].min(initial=1e300))
        hoisted = np.full(self.objective.regularizer.count, self.objective.unit)
        self.steps = np.concatenate([joined(np.minimum(sizes[WEIGHTS], largest), sizes[INTERCEPT]), hoisted])
        self.smooth_rows = self.objective.datafit.pieces is not None and not self.objective.regularizer.by_row
        losses = self.objective.losses(self.block, problem.zero) - self.objective.datafit.floor
        usual = (
            self.objective.aggregator.mass
            / len(self.block)
            * (np.median(losses[losses > 0]) if (losses > 0).any() else 1.0)
        )
        self.scale = float(np.clip(problem.value(start) / len(self.block), 1e-6 * usual, usual))

        exact, count = np.full(len(self.block), not self.smooth_rows), 3 * self.size + 100
        for attempt in range(8):
            origin = np.concatenate([start.x, *start.hoisted])
            if self.smooth_rows:
                distance = self._state(origin).margin * _SHARP
                nearest = np.argsort(distance)[: count * 3**attempt]
                exact[nearest[distance[nearest] < _NEAR * 5**attempt]] = True
            with suppress(Unsettled):
                self._solve(origin, exact, 1e-10 if attempt else 1e-8)
                missed = self._missed(origin) & ~exact
                if not missed.any():
                    break
                exact |= missed & (missed.sum() < count)
                continue
            if attempt > 2 * self.smooth_rows:
                raise unsettled()
            # Smooth rows entered to second order only, so a better start helps.
            found = self._point(self.vector[: self.size])
            start = found if found and problem.value(found) < problem.value(start) else start
        else:
            raise unsettled()
        if not self.optimum.is_unique(self.size):
            raise not_unique()

    def _point(self, x: Array) -> Point | None:
        points = nearby(self.objective, self.objective.basis.model(x))
        return next((point for point in points if self.problem.value(point) < np.inf), None)

    def _solve(self, origin: Array, exact: Array, tolerance: float) -> None:
        self.exact, self.vector = exact.copy(), origin
        self.unknowns = ConeModel(self.problem, origin, self.steps)
        if exact.any():
            self.unknowns.add_rows(self.block[exact])
        program = self.unknowns.program
        n, steps = program.unknowns, self.steps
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
            solution = ConeSolver(tolerance=tolerance).solve_with_cuts(model, self.scale)
            if solution.multipliers is None:
                raise Unsettled
            x, z = solution.x, solution.multipliers / self.scale
            self.vector = self.unknowns.at(x)
        self.optimum = KKTPoint(program, objective, x, z, len(steps))
        self.vector = self.unknowns.at(self.optimum.x)

    def _position(self, vector: Array) -> Position:
        return Position(*self.objective.split(vector), _SHARP)

    def _state(self, vector: Array, rows: Any = slice(None)) -> RowState:
        return self._position(vector).state(self.objective, self.block[rows])

    def _smooth_part(self, x: Array) -> tuple[Array, Array]:
        steps, vector = self.steps, self.unknowns.at(x)
        if self.exact.all():
            return 0 * steps, np.zeros((len(steps),) * 2)
        state = self._state(vector, ~self.exact)
        found = quadratic(
            state, self._position(vector), np.ones(len(state.block), dtype=bool), state.dual().minorants()
        )
        return found.gradient * steps, found.hessian * np.outer(steps, steps)

    def _objective(self, linear: Array, quadratic: Any, x: Array) -> tuple[Array, Any]:
        gradient, hessian = self._smooth_part(x)
        (hessian := sparse.csr_array(hessian)).resize(quadratic.shape)
        gradient = linear + quadratic @ x + np.pad(gradient, (0, len(x) - len(gradient)))
        return gradient / self.scale, (quadratic + hessian) / self.scale

    def _missed(self, start: Array) -> Array:
        """Rows that crossed a kink on the way, or ended on a kink or a corner."""
        if not self.smooth_rows:
            return np.zeros(len(self.block), dtype=bool)
        before, after = self._state(start).loss, self._state(self.vector).loss
        missed = after.margin * _SHARP < _ON_A_KINK
        missed |= before.maximum.values.argmax(axis=0)[:, 0] != after.maximum.values.argmax(axis=0)[:, 0]
        for branch in after.branches:
            for piece in branch.branch.pieces[1:]:
                missed |= np.abs(after.ends[branch.side] - piece.low)[:, 0] < _ON_A_KINK * self.objective.unit
        return missed

    def row_gradients(self) -> Any:
        """The gradient of each row's weighted loss, in the program's unknowns."""
        n, parts = len(self.optimum.x), [self.exact_losses]
        if not self.exact.all():
            state = self._state(self.vector, ~self.exact)
            block, slopes, rows = state.block, state.loss.minorant.in_regularizer, np.arange(len(state.block))
            gradients = [state.in_scores * design(block.dense())]
            for term, mixes in zip(self.objective.regularizer.hoisted, state.part.terms.hoisted, strict=True):
                identity = Jacobian(np.ones(term.count))
                gradients.append(
                    sum(slopes[side][:, None] * mix.times(identity, rows) for side, mix in mixes.items())
                )
            parts.append(sparse.csr_array(np.hstack(gradients) * self.steps))
            parts[-1].resize((len(block), n))
        order = np.argsort(np.argsort(~self.exact, kind="stable"))
        return sparse.vstack(parts, format="csr")[order] / self.scale

    def design(self, features: Array) -> Array:
        """The rows whose product with x is the score, less the targets' level."""
        return design(self.objective.basis.columns(features))

    def removals(self) -> Array:
        """For each row, the change per share of its weight that is taken away."""
        return self.optimum.responses(-self.row_gradients())[:, : self.size] * self.steps[: self.size]

    def replacement(self, gradient_at: Any) -> Array:
        """The change per share of all weight that moves to other rows, given their subgradient at a point.

        They may sit on kinks of their own, so subgradients are gathered just ahead until the answer stays.
        """
        steps, leaving = self.steps[: self.size], self.row_gradients().sum(axis=0)
        gradients, move = [], np.zeros(self.size)
        for _ in range(200):
            ahead = self.vector[: self.size] + 1e-7 * steps * move / (np.abs(move).max() or 1)
            point = self._point(ahead)
            if point is None:
                break
            gradients.append(
                np.pad(gradient_at(point) * steps / self.scale, (0, len(leaving) - self.size)) - leaving
            )
            before, move = move, self.optimum.response(np.array(gradients))[: self.size]
            if len(gradients) > 1 and np.abs(move - before).max() <= 1e-5 * np.abs(move).max() + 1e-8:
                return move * steps
        raise unsettled()


def not_unique() -> SolveError:
    return SolveError(
        f"the best w or b is not unique, or barely so, and has no influence function; use {_REMEDY}"
    )


def unsettled() -> SolveError:
    return SolveError(
        "the influence cannot be computed reliably: the optimum is degenerate or not unique, or "
        "a function with no cone form has a kink there or is no function of one number; "
        f"change C slightly, try {option('standardize', True)}, or use {_REMEDY}"
    )

"""Many features: Newton steps with no n × n matrix, and a lower bound in closed form.

It serves a quadratic penalty with a regularizer that is a profile of a 2-norm, which covers kernel models.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import sympy as sp
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from crc_compiler.convex import structure
from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.pieces import Pieces
from crc_compiler.terms import arrays
from crc_compiler.terms import heads as h
from crc_compiler.terms.evaluate import Array
from crc_compiler.terms.symbols import split_factor, variables
from crc_compiler.training.hedge import Grouped
from crc_compiler.training.problem import Point, Problem
from crc_compiler.training.search import Search
from crc_compiler.training.smoothing import Kinked, Local, RowLoss, Tabulated, worse

_MOST_FACTORED = 6000


@dataclass(frozen=True)
class Radial:
    """The penalty Σ ridge·w² / 2, and the regularizer profile(‖factor·w‖)."""

    ridge: Array
    factor: Array
    profile: Kinked | Tabulated | None

    @classmethod
    def of(cls, problem: Problem) -> Radial | None:
        r, hedge = problem.penalty, problem.scorer.hedge
        scale, rest = split_factor(r.term, variables(r.term))
        if rest != h.Norm(r.w, 2) ** 2 or problem.scorer.loss.ramps is None or np.isinf(problem.spread).any():
            return None
        ridge = 2 * r.evaluator.value(scale).item() * r.units**2
        if not hedge.active:
            return cls(ridge, np.zeros((1, 1)), None)
        if not isinstance(hedge, Grouped) or len(hedge.directions) > 1 or hedge.s is None:
            return None
        found = structure.as_profile(hedge.term, hedge.s, sums_too=True)
        if found is None or not (isinstance(found.gauge, h.QuadNorm) or found.gauge.args[1] == 2):
            return None
        weights, core = split_factor(found.gauge.args[0], frozenset([hedge.s]))
        if core != hedge.s:
            return None
        factor = hedge.groups.value(weights)
        if isinstance(found.gauge, h.QuadNorm):
            factor = arrays.multiply(
                *arrays.aligned(hedge.groups.matrix(h.Root(found.gauge.args[1])), factor)
            )
        profile: Kinked | Tabulated = Tabulated(found.profile, found.r, hedge.groups)
        with suppress(Undecided):
            if not found.profile.has(h.Binder):
                profile = Kinked.of(
                    Pieces.of(found.profile, found.r, Assumptions(hedge.parameters), sp.S.Zero), hedge.groups
                )
        return cls(ridge, factor, profile)

    def metric(self, x: Array) -> Array:
        return arrays.apply(arrays.transpose(self.factor), arrays.apply(self.factor, x[None]))[0]


class _State:
    """The rounded objective at one point."""

    def __init__(self, route: _Wide, w: Array, c: float, scores: Array):
        self.w, self.c, self.scores = w, c, scores
        radial, block, width = route.radial, route.block, route.width
        self.pulled = radial.metric(w)
        self.u = float(np.sqrt(w @ self.pulled + (1e-2 * width) ** 2))
        zero = np.zeros(1)
        self.g = (
            radial.profile.near(np.array([self.u]), width)
            if radial.profile
            else Local(zero, zero, zero, zero, zero)
        )
        e = block.offset - block.sign * (scores + c)
        sides = [ramp.near(side * e + self.g.smooth, width) for side, ramp in route.sides]
        self.loss: RowLoss = worse(sides, route.blend)
        self.value = radial.ridge @ w**2 / 2 + block.weight @ self.loss.smooth


class _Wide:
    def __init__(self, search: Search, radial: Radial):
        problem, loss = search.problem, search.problem.scorer.loss
        self.search, self.radial, self.block = search, radial, problem.rows.whole
        self.sides = list(zip(loss.sides, loss.ramps or (), strict=True))
        self.centre, self.free = problem.scorer.centre, problem.level is not None
        self.width, self.blend = 2 * problem.unit, 0.5

    def scores(self, w: Array) -> Array:
        return self.block.X @ w - self.centre @ w

    def gradient(self, state: _State, slopes: list[Array]) -> tuple[Array, float, float]:
        """Of the rows' part, in w and in c; and the total pull on g."""
        pull = self.block.sign * sum(
            -side * slope for (side, _), slope in zip(self.sides, slopes, strict=True)
        )
        total = float(sum(slope.sum() for slope in slopes))
        self.search.problem.passes += 1
        return (
            pull @ self.block.X - pull.sum() * self.centre + total * state.g.slope * state.pulled / state.u,
            pull.sum(),
            total,
        )

    def direction(self, state: _State, accuracy: float) -> tuple[Array, float]:
        block, radial, loss, n = self.block, self.radial, state.loss, len(state.w)
        in_w, in_c, total = self.gradient(state, [block.weight * slope for slope in loss.slopes])
        gradient = np.append(in_w + radial.ridge * state.w, in_c * self.free)
        # Each row's curvature, as a form in (its score, g).
        zz, zg, gg = np.zeros((3, len(block)))
        mixes = [
            (slice(None), share * side.bend, np.eye(len(self.sides))[i])
            for i, (share, side) in enumerate(zip(loss.shares, loss.sides, strict=True))
        ]
        for rows, bend, mix in mixes + ([loss.seam] if loss.seam else []):  # type: ignore[operator]
            along = block.sign[rows] * sum(
                -side * part for (side, _), part in zip(self.sides, mix, strict=True)
            )
            weight = block.weight[rows] * bend
            zz[rows] += weight * along**2
            zg[rows] += weight * along * sum(mix)
            gg[rows] += weight * sum(mix) ** 2
        band = np.flatnonzero(gg)
        X, zz, zg, on_g = block.X[band], zz[band], zg[band], gg.sum()
        normal, slope, bend = state.pulled / state.u, state.g.slope.item(), state.g.bend.item()
        damping = 1e-7 * np.linalg.norm(gradient) / self.search.problem.unit + 1e-14 * zz.sum()

        def product(step: Array) -> Array:
            w, c = step[:n], step[n] * self.free
            scores, du = X @ w - self.centre @ w + c, normal @ w
            pull = zz * scores + zg * slope * du
            through_g = slope * (zg @ scores + on_g * slope * du) + total * (bend - slope / state.u) * du
            in_w = (
                pull @ X
                - pull.sum() * self.centre
                + radial.ridge * w
                + through_g * normal
                + total * slope / state.u * radial.metric(w)
            )
            return np.append(in_w, pull.sum() * self.free + (damping + (not self.free)) * step[n])

        squares = (radial.factor[0] ** 2).sum(axis=0) if radial.factor.ndim == 3 else radial.factor[0] ** 2
        inverse = _preconditioner(
            X, self.centre, zz, radial.ridge + total * slope / state.u * squares, self.free
        )
        size = (n + 1, n + 1)
        step = cg(
            LinearOperator(size, product),
            -gradient,
            rtol=accuracy,
            maxiter=2000,
            M=LinearOperator(size, inverse),
        )[0]
        return step, -float(gradient @ step)

    def converge(self, state: _State, accuracy: float) -> _State:
        for _ in range(40):
            step, promise = self.direction(state, 1e-3)
            if promise <= accuracy * state.value or self.search.out_of_time:
                break
            moved = self.scores(step[:-1])

            def at(share: float, origin: _State = state, step: Array = step, moved: Array = moved) -> _State:
                return _State(
                    self,
                    origin.w + share * step[:-1],
                    origin.c + share * step[-1],
                    origin.scores + share * moved,
                )

            # A trial costs no pass, so search the line well.
            best, share = at(1.0), 1.0
            while share > 1e-12 and (
                (shorter := at(share * 0.7)).value < best.value or not best.value < state.value
            ):
                best, share = shorter, share * 0.7
            if not best.value < state.value:
                break
            state = best
        return state

    def certify(self, state: _State) -> None:
        problem, block, loss = self.search.problem, self.block, state.loss.as_lower_bound()
        w, limit = (
            state.w,
            self.radial.profile and [at for at, jump in self.radial.profile.kinks if jump == np.inf],
        )
        shrink = min(1, limit[0] / state.u) if limit else 1
        self.search.try_near(np.append(w * shrink, state.c))
        # The bound needs a slope of exactly 0 in c, so mix the heavier side's tangents with the loss's floor.
        pull = (
            block.weight
            * block.sign
            * sum(-side * slope for (side, _), slope in zip(self.sides, loss.slopes, strict=True))
        )
        heavier = pull * pull.sum() > 0
        weight = block.weight * np.where(heavier & self.free, 1 - pull.sum() / (pull[heavier].sum() or 1), 1)
        in_w, _, total = self.gradient(state, [weight * slope for slope in loss.slopes])
        g_at_w = state.g.tangent + state.g.slope * (state.pulled @ w / state.u - state.u)
        value = weight @ loss.tangent + total * (g_at_w - state.g.smooth).item() - in_w @ w
        self.search.rows_kept = int(np.count_nonzero(pull))
        self.search.bound(
            value - in_w**2 @ (0.5 / self.radial.ridge) + problem.scorer.loss.floor * problem.total_weight
        )


def _preconditioner(
    X: Array, centre: Array, bends: Array, diagonal: Array, free: bool
) -> Callable[[Array], Array]:
    """An inverse of diagonal + the bending rows' part, through the smaller of their two Gram matrices."""
    rows, n = X.shape
    diagonal = np.append(diagonal, diagonal.mean() if rows else 1.0)
    if not 0 < min(rows, n) <= _MOST_FACTORED or (sparse.issparse(X) and rows > 1000):
        return lambda x: x / diagonal
    a = (
        sparse.hstack([X, np.full((rows, 1), free)]).tocsr()
        if sparse.issparse(X)
        else np.column_stack([X - centre, np.full(rows, free)])
    )
    a = a * np.sqrt(bends)[:, None] * diagonal**-0.5
    a = a.tocsr() if sparse.issparse(a) else a
    gram = a @ a.T if rows <= n else a.T @ a
    gram = gram.toarray() if sparse.issparse(gram) else gram
    gram[np.diag_indices_from(gram)] += 1 + 1e-14 * gram.diagonal().max()
    factor = linalg.cho_factor(gram, overwrite_a=True, check_finite=False)

    def inverse(x: Array) -> Array:
        y = x / np.sqrt(diagonal)
        y = (
            y - linalg.cho_solve(factor, a @ y, check_finite=False) @ a
            if rows <= n
            else linalg.cho_solve(factor, y, check_finite=False)
        )
        return y / np.sqrt(diagonal)

    return inverse


def solve_wide(search: Search, radial: Radial, start: Point | None = None) -> None:
    route, point = _Wide(search, radial), start or search.problem.zero
    route.width /= 20 if start else 1
    w, c = point.w, point.c
    while not search.finished and route.width > 1e-11 * search.problem.unit:
        search.rounds += 1
        if isinstance(radial.profile, Tabulated):
            radial.profile.centre_on(float(np.sqrt(w @ radial.metric(w))) or search.problem.unit)
        state = _State(route, w, c, route.scores(w))
        route.blend = 0.5 * route.width / max(state.g.smooth.item(), route.width)
        relative = route.width / search.problem.unit
        state = route.converge(
            _State(route, w, c, state.scores), 1e-3 * min(relative, 1) * min(search.gap, 1e-1) + 1e-15
        )
        route.certify(state)
        w, c = state.w, state.c
        route.width /= 6

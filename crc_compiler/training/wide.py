"""Many features: Newton steps with no n × n matrix, and a lower bound in closed form.

It serves a quadratic penalty with a regularizer that is a profile of a 2-norm, which covers kernel models.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas
from scipy.sparse.linalg import LinearOperator, cg

from crc_compiler.terms.evaluate import Array
from crc_compiler.training.problem import Point
from crc_compiler.training.radial import Radial
from crc_compiler.training.search import Search
from crc_compiler.training.smoothing import Local, RowLoss, Tabulated, worse

_MOST_FACTORED = 2000  # rows or features, whichever are fewer
_MOST_DENSE = 20_000_000
_SHRINK = 5.0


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
        self.width, self.blend = 1.25 * problem.unit, 0.5
        self.gram = _Gram(self.block.X, self.centre, self.free)
        self._forget()

    def _forget(self) -> None:
        self._pull, self._pulled = np.zeros(len(self.block)), np.zeros(self.block.X.shape[1])

    def scores(self, w: Array) -> Array:
        return self.block.X @ w - self.centre @ w

    def _weighted_sum(self, pull: Array) -> Array:
        """pull @ X. Between steps only the rows near a kink change their pull, so only those are read."""
        changed = np.flatnonzero(pull != self._pull)
        if len(changed) > len(pull) / 4:
            self._pulled = pull @ self.block.X
        else:  # in parts, whose copies stay in the cache
            for rows in np.array_split(changed, 1 + self.block.X.size * len(changed) // len(pull) // 100_000):
                self._pulled = self._pulled + (pull - self._pull)[rows] @ self.block.X[rows]
        self._pull = pull
        return self._pulled

    def gradient(self, state: _State, slopes: list[Array]) -> tuple[Array, float, float]:
        """Of the rows' part, in w and in c; and the total pull on g."""
        pull = self.block.sign * sum(
            -side * slope for (side, _), slope in zip(self.sides, slopes, strict=True)
        )
        total = float(sum(slope.sum() for slope in slopes))
        self.search.problem.passes += 1
        return (
            self._weighted_sum(pull)
            - pull.sum() * self.centre
            + total * state.g.slope * state.pulled / state.u,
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
        for rows, bend, mix in mixes + ([loss.seam] if loss.seam else []):
            along = block.sign[rows] * sum(
                -side * part for (side, _), part in zip(self.sides, mix, strict=True)
            )
            weight = block.weight[rows] * bend
            zz[rows] += weight * along**2
            zg[rows] += weight * along * sum(mix)
            gg[rows] += weight * sum(mix) ** 2
        band = np.flatnonzero(gg)
        X, zz, zg, on_g = block.X if len(band) == len(block) else block.X[band], zz[band], zg[band], gg.sum()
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
        inverse = self.gram.inverse(band, X, zz, radial.ridge + total * slope / state.u * squares)
        size = (n + 1, n + 1)
        operator, approximate = (LinearOperator(size, matvec, dtype=float) for matvec in (product, inverse))
        step = cg(operator, -gradient, rtol=accuracy, maxiter=500, M=approximate)[0]
        return step, -float(gradient @ step)

    def along(self, state: _State, step: Array) -> _State:
        """The best point on a step. A trial costs no pass, so the line is searched well."""
        moved = self.scores(step[:-1])

        def at(share: float) -> _State:
            return _State(
                self, state.w + share * step[:-1], state.c + share * step[-1], state.scores + share * moved
            )

        best, share = at(1.0), 1.0
        while share > 1e-9 and (
            (shorter := at(share * 0.75)).value < best.value or not best.value < state.value
        ):
            best, share = shorter, share * (0.75 if share > 0.01 else 0.3)
        return best if best.value < state.value else state

    def converge(self, state: _State, accuracy: float) -> _State:
        for _ in range(40):
            step, promise = self.direction(state, 1e-2)
            state, before = self.along(state, step), state
            if promise <= accuracy * state.value or state is before or self.search.out_of_time:
                break
        return state

    def offer(self, vector: Array) -> None:
        """Offer a model, shrunk into g's domain if it lies outside."""
        w, profile = vector[:-1], self.radial.profile
        walls = [at for at, jump in profile.kinks if jump == np.inf] if profile else []
        size = self.radial.size(w)
        self.search.try_near(np.append(w * (walls[0] / size if walls and size > walls[0] else 1), vector[-1]))

    def certify(self, state: _State) -> None:
        problem, block, loss, w = self.search.problem, self.block, state.loss.as_lower_bound(), state.w
        self.offer(np.append(w, state.c))
        # The bound needs a slope of exactly 0 in c, so mix the heavier side's tangents with the loss's floor.
        pull = (
            block.weight
            * block.sign
            * sum(-side * slope for (side, _), slope in zip(self.sides, loss.slopes, strict=True))
        )
        heavier = pull * pull.sum() > 0
        weight = block.weight * np.where(heavier & self.free, 1 - pull.sum() / (pull[heavier].sum() or 1), 1)
        self._forget()  # the bound must not inherit the rounding errors of earlier sums
        in_w, _, total = self.gradient(state, [weight * slope for slope in loss.slopes])
        g_at_w = state.g.tangent + state.g.slope * (state.pulled @ w / state.u - state.u)
        value = weight @ loss.tangent + total * (g_at_w - state.g.smooth).item() - in_w @ w
        self.search.rows_kept = int(np.count_nonzero(pull))
        self.search.bound(value - in_w**2 @ (0.5 / self.radial.ridge) + problem.floor)


class _Gram:
    """Inner products of the rows that have bent so far. Successive steps bend nearly the same rows."""

    def __init__(self, X: Array, centre: Array, free: bool):
        self.X, self.centre, self.free = X, centre, free
        self.metric: Array | None = None

    def _scaled(self, rows: Array) -> Array:
        assert self.metric is not None
        part = self.X[rows]
        part = part.toarray() if sparse.issparse(part) else part
        part -= self.centre
        part *= self.metric**-0.5
        return part

    def inverse(self, band: Array, rows: Any, bends: Array, diagonal: Array) -> Callable[[Array], Array]:
        """About the inverse of diagonal + Σ bend·aaᵀ, where a is each of `rows` with a 1 for the
        intercept.
        """
        count, n = rows.shape
        mean = float(diagonal.mean())
        full = np.append(diagonal, mean)
        if not 0 < min(count, n) <= _MOST_FACTORED or (sparse.issparse(rows) and count * n > _MOST_DENSE):
            return lambda x: x / full
        if count > n:
            a = np.column_stack(
                [(rows.toarray() if sparse.issparse(rows) else rows) - self.centre, np.full(count, self.free)]
            )
            return _solver((a.T * bends) @ a, full)
        if self.metric is None or np.abs(np.log(diagonal / mean / self.metric)).max() > 0.1:
            self.metric, self.known, self.products = diagonal / mean, band[:0], np.zeros((0, 0))
        kept, new = np.isin(self.known, band), np.setdiff1d(band, self.known)
        if len(new):
            if len(kept) and kept.mean() < 0.7:
                self.known, self.products = self.known[kept], self.products[np.ix_(kept, kept)]
            added = self._scaled(new)
            across = (added * self.metric**-0.5) @ self.X[self.known].T - (
                added @ (self.centre * self.metric**-0.5)
            )[:, None]
            self.products = np.block([[self.products, across.T], [across, added @ added.T]])
            self.known = np.append(self.known, new)
        order = np.argsort(self.known)
        places = order[np.searchsorted(self.known, band, sorter=order)]
        solve = _solver((self.products[np.ix_(places, places)] + self.free) / mean, 1 / (bends + 1e-300))
        full = np.append(self.metric, 1) * mean

        def by_woodbury(x: Array) -> Array:
            y = x / full
            pull = solve(rows @ y[:n] - self.centre @ y[:n] + self.free * y[n])
            return y - np.append(pull @ rows - pull.sum() * self.centre, pull.sum() * self.free) / full

        return by_woodbury


def _solver(gram: Array, diagonal: Array) -> Callable[[Array], Array]:
    """The inverse of gram + diagonal. scipy's threads would fight numpy's, so it gets only serial work."""
    gram[np.diag_indices_from(gram)] += diagonal + 1e-13 * gram.diagonal()
    upper = np.linalg.cholesky(gram).T
    return lambda x: blas.dtrsv(upper, blas.dtrsv(upper, x, trans=1))


def solve_wide(search: Search, radial: Radial, start: Point | None = None) -> None:
    route, point = _Wide(search, radial), start or search.problem.zero
    route.width /= 20 if start else 1
    here, drift = np.append(point.w, point.c), None
    while not search.finished and route.width > 1e-11 * search.problem.unit:
        search.rounds += 1
        if isinstance(radial.profile, Tabulated):
            radial.profile.centre_on(radial.size(here[:-1]) or search.problem.unit)
        scores = route.scores(here[:-1])
        route.blend = (
            0.5 * route.width / max(_State(route, here[:-1], here[-1], scores).g.smooth.item(), route.width)
        )
        state = _State(route, here[:-1], here[-1], scores)
        # While the same rows stay rounded, the optimum moves in proportion to the width.
        state = state if drift is None else route.along(state, drift / _SHRINK)
        state = route.converge(
            state, 1e-2 * min(route.width / search.problem.unit, 1) * min(search.gap, 1e-1) + 1e-15
        )
        there = np.append(state.w, state.c)
        here, drift = there, there - here if search.rounds > 1 else None
        if drift is not None:
            route.offer(here + drift / (_SHRINK - 1))
        route.certify(state)
        route.width /= _SHRINK

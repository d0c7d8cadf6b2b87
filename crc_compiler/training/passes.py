"""The passes of the fast route. Each is a sum over blocks, and keeps no state between calls."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.terms.evaluate import Array
from crc_compiler.training.hedge import ByRow
from crc_compiler.training.problem import Point, Scorer
from crc_compiler.training.rows import Block
from crc_compiler.training.smoothing import Kinked, RowLoss, worse


@dataclass(frozen=True)
class Rounding:
    width: float  # of each kink, in units of the score
    blend: float  # of the seam between a row's two sides
    margin: float = 0.0  # how far a row must be from a piece's end for its curvature to be relied on
    tip: float = 0.0  # of a per-row g, which is rounded where it is less than this
    lift: float = 0.0  # from g's tangent at the tip, up to the parabola that has its slope


@dataclass(frozen=True)
class Summary:
    """Many rows as one quadratic function of (w, c, v), around the point where it was taken."""

    at: Array
    exact: float
    value: float
    gradient: Array
    hessian: Array
    band: float = 0  # rows that the rounding touches
    hedge: float = 0  # Σ weight·g

    def __add__(self, other: Summary) -> Summary:
        return self.plus(other, 1)

    def plus(self, other: Summary, sign: int) -> Summary:
        names = ("exact", "value", "gradient", "hessian", "band", "hedge")
        return Summary(self.at, *(getattr(self, name) + sign * getattr(other, name) for name in names))

    def moved(self, to: Array) -> Summary:
        step = to - self.at
        rise = self.gradient @ step + step @ self.hessian @ step / 2
        return replace(
            self,
            at=to,
            exact=self.exact + rise,
            value=self.value + rise,
            gradient=self.gradient + self.hessian @ step,
            band=0,
        )


class View:
    """A block at one point."""

    def __init__(self, scorer: Scorer, block: Block, point: Point, rounding: Rounding):
        self.scorer, self.block, self.point, self.rounding = scorer, block, point, rounding
        self.sides, hedge = scorer.loss.sides, scorer.hedge
        self.ramps: tuple[Kinked, ...] = scorer.loss.ramps or ()
        self.e = scorer.errors(block, point)
        first = self._hedge(self.sides[0])
        self.hedges = [
            first if hedge.even or i == 0 else self._hedge(side) for i, side in enumerate(self.sides)
        ]
        self.arguments = [
            (self.e if side > 0 else -self.e) + g
            for side, (g, _) in zip(self.sides, self.hedges, strict=True)
        ]
        self.loss: RowLoss = worse(
            [r.near(t, rounding.width) for r, t in zip(self.ramps, self.arguments, strict=True)],
            rounding.blend,
        )
        n = len(point.w)
        self.columns = (
            slice(0, n) if isinstance(hedge, ByRow) else slice(n + 1, None)
        )  # where g's gradient goes

    def _hedge(self, side: int) -> tuple[Any, Array | None]:
        hedge, point = self.scorer.hedge, self.point
        if not isinstance(hedge, ByRow):
            return hedge.at(self.block, side, point.w, point.v, slopes=True)
        g, tilt, share = hedge.blunted(self.block, side, point.w, self.rounding.tip)
        return g + self.rounding.lift * (1 - share**2), tilt

    def summary(self, steps: Array | None = None) -> Summary:
        """The rounded loss. `steps` are those over which a per-row g's curvature is measured."""
        loss, weight = self.loss, self.block.weight
        bends = [share * side.bend for share, side in zip(loss.shares, loss.sides, strict=True)]
        hessian = self._hessian(bends)
        if loss.seam is not None:
            hessian += self._outer(*loss.seam)
        if steps is not None and isinstance(hedge := self.scorer.hedge, ByRow):
            for side, slope in zip(self.sides, loss.slopes, strict=True):
                hessian[self.columns, self.columns] += hedge.curvature(
                    self.block, side, self.point.w, weight * slope, steps, self.rounding.tip
                )
        hedged = float(np.sum(weight * self.hedges[0][0]))
        return Summary(
            self.point.vector,
            weight @ loss.exact,
            weight @ loss.smooth,
            self._gradient(loss),
            hessian,
            int(np.count_nonzero(self.rounded)),
            hedged,
        )

    def minorant(self) -> Summary:
        """Tangents, with half the pieces' curvature; `shortfall` checks that this stayed below the loss."""
        loss, weight = self.loss.as_lower_bound(), self.block.weight
        bends = [share * bend for share, bend in zip(loss.shares, self._safe_bends(), strict=True)]
        return Summary(
            self.point.vector,
            weight @ loss.exact,
            weight @ loss.tangent,
            self._gradient(loss),
            self._hessian(bends),
        )

    @property
    def multipliers(self) -> Array:
        """The slope of each row's rounded loss in its error."""
        return np.sum(
            [side * slope for side, slope in zip(self.sides, self.loss.slopes, strict=True)], axis=0
        )

    @property
    def rounded(self) -> Array:
        return self.loss.smooth != self.loss.exact

    def only(self, rows: Array) -> View:
        """The same view, in which all other rows have no weight."""
        view = copy(self)
        view.block = replace(self.block, weight=self.block.weight * rows)
        return view

    def groups(self, edges: Array) -> tuple[Array, Array]:
        """Sums over the rows by class, and by the `edges` between which their multipliers lie.

        They are each group's weight; and its weighted e, then each side's g, as coefficients on (w, c, v, 1).
        """
        block, at, n = self.block, self.point.vector, len(self.point.w)
        group = 2 * np.searchsorted(edges, self.multipliers) + (block.sign > 0)
        shape = (2 * len(edges) + 2, len(block))
        sums = sparse.csr_array((block.weight, (group, np.arange(len(block)))), shape)
        signed = sums * -block.sign
        errors, *hedges = lines = np.zeros((1 + len(self.sides), shape[0], len(at) + 1))
        errors[:, n], errors[:, -1] = signed.sum(axis=1), sums @ block.offset
        errors[:, :n] = signed @ block.X - np.outer(errors[:, n], self.scorer.centre)
        for own, (g, tilt) in zip(hedges, self.hedges, strict=True):
            if tilt is not None:
                own[:, :-1][:, self.columns] = sums @ tilt
            if isinstance(self.scorer.hedge, ByRow):  # its tangent has a constant
                own[:, -1] = sums @ g - own[:, :-1] @ at
        return sums.sum(axis=1), lines

    def distance(self) -> Array:
        """From each row to the nearest kink of its loss."""
        found = [r.distance(t) for r, t in zip(self.ramps, self.arguments, strict=True)]
        if len(found) == 1:
            return found[0]
        up, down = self.loss.sides
        with np.errstate(divide="ignore", invalid="ignore"):
            seam = np.abs(up.smooth - down.smooth) / (up.slope + down.slope)
        seam = np.where((up.smooth > 0) & (down.smooth > 0), np.nan_to_num(seam, nan=np.inf), np.inf)
        return reduce(
            np.minimum,
            [np.where(share > 0, d, np.inf) for share, d in zip(self.loss.shares, found, strict=True)],
            seam,
        )

    def shortfall(self, step: Array) -> tuple[Array, Array]:
        """After a step: each row's minorant, and whether its curvature there was too much."""
        n, block, loss = len(self.point.w), self.block, self.loss.as_lower_bound()
        moved = -block.sign * (block.X @ step[:n] + (step[n] - self.scorer.centre @ step[:n]))
        below, overbent = loss.tangent + self.scorer.loss.floor, np.zeros(len(block), dtype=bool)
        for i, (side, ramp, t, bend) in enumerate(
            zip(self.sides, self.ramps, self.arguments, self._safe_bends(), strict=True)
        ):
            tilt = self.hedges[i][1]
            change = side * moved + (0 if tilt is None else tilt @ step[self.columns])
            below = below + loss.slopes[i] * change
            if ramp.curved:
                before, after = ramp.pieces(t)[1], ramp.pieces(t + change)[1]
                room = 1e-13 * (np.abs(before) + 1e-3) * np.abs(change)
                overbent |= (loss.shares[i] * bend > 0) & (
                    (after - before) * change < bend * change**2 - room
                )
        return below, overbent

    def _safe_bends(self) -> list[Array]:
        """Half of each piece's curvature, and none near the piece's ends."""
        return [
            side.own_bend / 2 * (ramp.distance(t, kinks_only=False) > self.rounding.margin)
            if ramp.curved
            else 0 * t
            for ramp, t, side in zip(self.ramps, self.arguments, self.loss.sides, strict=True)
        ]

    def _gradient(self, loss: RowLoss) -> Array:
        block, slopes = self.block, [self.block.weight * slope for slope in loss.slopes]
        pull = block.sign * sum(-side * slope for side, slope in zip(self.sides, slopes, strict=True))
        gradient = np.concatenate(
            [pull @ block.X - pull.sum() * self.scorer.centre, [pull.sum()], 0 * self.point.v]
        )
        for slope, (_, tilt) in zip(slopes, self.hedges, strict=True):
            if tilt is not None:
                gradient[self.columns] += (
                    slope.sum()
                    if tilt.strides[0] == 0 and tilt.shape[1] == 1 and len(self.point.v)
                    else slope @ tilt
                )
        return gradient

    def _hessian(self, bends: list[Array]) -> Array:
        total = np.zeros((len(self.point.vector),) * 2)
        for i, bend in enumerate(bends):
            rows = np.flatnonzero(bend)
            total += self._outer(rows, bend[rows], [float(i == k) for k in range(len(bends))])
        return total

    def _outer(self, rows: Array, bend: Array, mix: list[Any]) -> Array:
        """Σ weight·bend·aaᵀ over these rows, where a mixes the gradients of the two sides' arguments."""
        block, n = self.block, len(self.point.w)
        root = np.sqrt(block.weight[rows] * bend)
        along = (
            root * block.sign[rows] * sum(-side * part for side, part in zip(self.sides, mix, strict=True))
        )
        a = np.zeros((len(rows), len(self.point.vector)))
        X = block.X if len(rows) == len(block) and not sparse.issparse(block.X) else block.dense(rows)
        np.subtract(X, self.scorer.centre, out=a[:, :n])
        a[:, n] = 1
        a *= along[:, None]
        for part, (_, tilt) in zip(mix, self.hedges, strict=True):
            if tilt is not None and np.any(part):
                a[:, self.columns] += (root * part)[:, None] * tilt[rows]
        return a.T @ a

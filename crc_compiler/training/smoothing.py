"""Losses as smooth pieces and kinks. This one description drives the fast route for every loss."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import sympy as sp

from crc_compiler.atoms.symbols import Term, Var
from crc_compiler.convex.equations import derivative
from crc_compiler.convex.pieces import Pieces
from crc_compiler.terms.evaluate import Array, Evaluator
from crc_compiler.terms.recognise import recognise


@dataclass
class Local:
    """A function near some points, with its kinks rounded."""

    exact: Array
    smooth: Array
    slope: Array
    bend: Array  # the curvature of the rounded function
    tangent: Array  # the value of the line with that slope that lies under the exact function
    own_bend: Array | float = 0.0  # the curvature of the piece alone
    foot: float = 0.0  # the slope with which the function leaves its floor, if all its pieces are straight


@lru_cache(maxsize=256)
def _as_polynomial(term: Term, x: Var) -> tuple[Term, ...] | Term:
    """The three coefficients of a polynomial of degree 2 at most; any other term, ready to evaluate."""
    if not (term.is_polynomial(x) and sp.degree(term, x) <= 2):
        return recognise(term)
    slope = derivative(term, x)
    return tuple(part.xreplace({x: sp.S.Zero}) for part in (term, slope, slope.diff(x) / 2))


@dataclass(frozen=True)
class Kinked:
    """A convex function of one number: `body` is a polynomial's three coefficients, or a term in x."""

    x: Var
    evaluator: Evaluator
    bodies: tuple[tuple[float, float, float] | Term, ...]
    breaks: tuple[float, ...] = ()
    jumps: tuple[float, ...] = ()  # of the slope, at each break; ∞ ends the domain
    mirrored: bool = False  # the terms are in −x
    floor: float = 0.0  # subtracted from every value

    @classmethod
    def of(cls, pieces: Pieces, evaluator: Evaluator) -> Kinked:
        def number(term: Term) -> float:
            return float(evaluator.value(term).item())

        def body(term: Term) -> tuple[float, float, float] | Term:
            found = _as_polynomial(term, pieces.x)
            return (
                (number(found[0]), number(found[1]), number(found[2])) if isinstance(found, tuple) else found
            )

        parts = pieces.parts
        breaks = [number(piece.high) for piece in parts[:-1]]
        jumps = [number(pieces.slope(b, 0) - pieces.slope(a, 1)) for a, b in itertools.pairwise(parts)]
        bodies = [body(piece.body) for piece in parts]
        if not parts[-1].high.is_infinite:
            breaks, jumps, bodies = [*breaks, number(parts[-1].high)], [*jumps, np.inf], [*bodies, bodies[-1]]
        return cls(
            pieces.x, evaluator, tuple(bodies), tuple(breaks), tuple(j if j > 1e-12 else 0.0 for j in jumps)
        )

    @property
    def kinks(self) -> list[tuple[float, float]]:
        return [(at, jump) for at, jump in zip(self.breaks, self.jumps, strict=True) if jump]

    @property
    def curved(self) -> bool:
        return any(not isinstance(body, tuple) or body[2] for body in self.bodies)

    def mirror(self) -> Kinked:
        bodies = tuple((b[0], -b[1], b[2]) if isinstance(b, tuple) else b for b in self.bodies[::-1])
        breaks = tuple(-at for at in self.breaks[::-1])
        return replace(self, bodies=bodies, breaks=breaks, jumps=self.jumps[::-1], mirrored=not self.mirrored)

    def rising_from(self, lowest: float) -> Kinked:
        """Flat up to the minimiser `lowest`, and unchanged after it."""
        near = [at for at in self.breaks if abs(at - lowest) <= 1e-9 * (1 + abs(at))]
        lowest = max(near, default=lowest)
        first = int(np.searchsorted(self.breaks, lowest, "right"))
        jump = float(self.pieces(np.array([lowest]))[1][0])
        bodies = ((self.floor, 0.0, 0.0), *self.bodies[first:])
        jumps = (jump if near and jump > 1e-12 else 0.0, *self.jumps[first:])
        return replace(self, bodies=bodies, breaks=(lowest, *self.breaks[first:]), jumps=jumps)

    def pieces(self, t: Array, bend: bool = False) -> tuple[Array, Array, Array]:
        """The exact value and slope, and the curvature within a piece."""
        which = np.zeros(len(t), dtype=np.intp)
        for at in self.breaks:
            which += t >= at
        table = np.array(
            [body if isinstance(body, tuple) else (0, 0, 0) for body in self.bodies], dtype=float
        ).T
        slope = table[1].take(which)
        if not self.curved:
            return (table[0] - self.floor).take(which) + slope * t, slope, np.zeros(len(t))
        half = table[2].take(which)
        value, slope, curvature = (
            table[0].take(which) + (slope + half * t) * t,
            slope + 2 * half * t,
            2 * half,
        )
        for i, body in enumerate(self.bodies):
            if not isinstance(body, tuple):
                rows = slice(None) if len(self.bodies) == 1 else np.flatnonzero(which == i)
                value[rows], slope[rows] = self._probe(body, t[rows])
                if bend:
                    step = 1e-6 * (1 + np.abs(t[rows]))
                    curvature[rows] = np.nan_to_num(
                        (self._probe(body, t[rows] + step)[1] - slope[rows]) / step
                    ).clip(0, 1e12)
        return value - self.floor, slope, curvature

    def _probe(self, body: Term, t: Array) -> tuple[Array, Array]:
        sign = -1 if self.mirrored else 1
        value, slope = self.evaluator.gradient(body, {self.x: sign * t[:, None]}, self.x)
        return value[:, 0], sign * slope[:, 0]

    def near(self, t: Array, width: float) -> Local:
        """Each kink becomes a parabola from `width` before it to `width` after."""
        exact, slope, bend = self.pieces(t, bend=True)
        smooth, tangent, own_bend = (part.copy() if self.kinks else part for part in (exact, exact, bend))
        for at, jump in self.kinks if width else ():
            wall = np.isinf(jump)  # then the parabola goes on for ever
            band = np.flatnonzero(t > at - width if wall else np.abs(t - at) < width)
            past, size = t[band] - at, 1.0 if wall else jump
            share, sharp = (past + width) / (2 * width), (past >= 0) * (not wall)
            smooth[band] += size * (width * share**2 - sharp * past)
            tangent[band] += size * (share - sharp) * past
            slope[band] += size * (share - sharp)
            bend[band] += size / (2 * width)
        foot = 0.0 if self.curved or not self.kinks else self.kinks[0][1]
        return Local(exact, smooth, slope, bend, tangent, own_bend, foot)

    def distance(self, t: Array, kinks_only: bool = True) -> Array:
        places = [at for at, _ in self.kinks] if kinks_only else self.breaks
        return np.min([np.abs(t - at) for at in places], axis=0) if len(places) else np.full(len(t), np.inf)


@dataclass
class Tabulated:
    """A rising function of r ≥ 0 that is dear to evaluate: slopes are interpolated, densely near a centre."""

    term: Term
    r: Var
    evaluator: Evaluator
    kinks = ()

    def centre_on(self, centre: float) -> None:
        points = np.append(0, centre * np.exp(np.sinh(np.linspace(-13, 13, 401)) * 5e-5))
        values, slopes = (
            np.broadcast_to(a[:, 0], len(points))
            for a in self.evaluator.gradient(self.term, {self.r: points[:, None]}, self.r)
        )
        finite = np.isfinite(values) & np.isfinite(slopes)
        self.points, self.slopes = points[finite], np.maximum.accumulate(slopes[finite])
        self.intercepts = (values - slopes * points)[finite]
        rises = np.append(0, np.cumsum(np.diff(self.points) * (self.slopes[1:] + self.slopes[:-1]) / 2))
        middle = np.abs(self.points - centre).argmin()
        self.values = rises - rises[middle] + values[finite][middle]

    def near(self, t: Array, width: float) -> Local:
        i = np.clip(np.searchsorted(self.points, t) - 1, 0, len(self.points) - 2)
        slope, past = np.interp(t, self.points, self.slopes), t - self.points[i]
        value = self.values[i] + past * (self.slopes[i] + slope) / 2
        bend = (self.slopes[i + 1] - self.slopes[i]) / (self.points[i + 1] - self.points[i])
        # A mixture of two tangents lies under the function too.
        return Local(value, value, slope, bend, np.interp(t, self.points, self.intercepts) + slope * t)


@dataclass
class RowLoss:
    """The worse of a row's one or two sides, rounded.

    Slopes and bends are with respect to each side's argument.
    """

    exact: Array
    smooth: Array
    sides: list[Local]
    shares: list[Array | float]
    seam: tuple[Array, Array, list[Array]] | None = None  # rows, bend and direction where the two sides cross

    def as_lower_bound(self) -> RowLoss:
        """Shares that mix the sides' tangents into one under the loss. On the seam they add up to over 1.

        A tangent in the rounded foot of a side is itself a mixture with the floor, so it counts for less.
        """
        if len(self.sides) == 1:
            return self
        used = (np.minimum(side.slope / side.foot, 1) if side.foot else 1 for side in self.sides)
        whole = np.maximum(sum(share * part for share, part in zip(self.shares, used, strict=True)), 1)
        return replace(self, shares=[share / whole for share in self.shares], seam=None)

    @property
    def tangent(self) -> Array:
        return sum(share * side.tangent for share, side in zip(self.shares, self.sides, strict=True))  # type: ignore[return-value]

    @property
    def slopes(self) -> list[Array]:
        return [share * side.slope for share, side in zip(self.shares, self.sides, strict=True)]


def worse(sides: list[Local], blend: float) -> RowLoss:
    """The maximum is rounded where the sides differ by less than `blend` of their sum, so 0 rounds
    nothing.
    """
    if len(sides) == 1:
        return RowLoss(sides[0].exact, sides[0].smooth, sides, [1.0])
    up, down = sides
    gap, reach = up.smooth - down.smooth, blend * (up.smooth + down.smooth)
    smooth, share = np.maximum(up.smooth, down.smooth), (gap > 0).astype(float)
    shares = [share, 1 - share]
    band = np.flatnonzero(np.abs(gap) < reach)
    ratio, reach = gap[band] / reach[band], reach[band]
    smooth[band] += reach * (1 - np.abs(ratio)) ** 2 / 4
    for sign, own in zip((1, -1), shares, strict=True):
        own[band] = (1 + sign * ratio) / 2 + blend * (1 - ratio**2) / 4
    across = [(sign - blend * ratio) * side.slope[band] for sign, side in zip((1, -1), sides, strict=True)]
    return RowLoss(
        np.maximum(up.exact, down.exact), smooth, sides, list(shares), (band, 1 / (2 * reach), across)
    )

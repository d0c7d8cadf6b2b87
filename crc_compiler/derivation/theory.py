"""What can be said of a spec before any data: its discount's profile t, t⁻¹, and the slopes of its loss."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, split_factor, symbols
from crc_compiler.symbolic.calculus.assumptions import Assumptions, Undecided
from crc_compiler.symbolic.calculus.equations import derivative, elementary, grid, solutions
from crc_compiler.symbolic.calculus.patterns import Profile, as_profile
from crc_compiler.symbolic.calculus.pieces import Piece, Pieces
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation.evaluator import Array, Evaluator


def ellipsoidal_profile(term: Term, x: Var) -> Profile | None:
    """The term as t(‖x‖), if the norm's ball is an ellipsoid: the form that Theorems 2 and 3 need."""
    found = as_profile(term, x, sums_too=True)
    if found is None or split_factor(found.gauge.args[0], frozenset([x]))[1] != x:
        return None
    return found if isinstance(found.gauge, atoms.Ellipsoidal) or found.gauge.args[1] == 2 else None


def inverse_formula(t: Profile, size: Var, assume: Assumptions) -> Term:
    """t⁻¹(size) = sup {r : t(r) ≤ size}. Raises Undecided where there is no formula."""
    if t.profile.has(atoms.Binder, atoms.Opaque, atoms.Generated):
        raise Undecided
    pieces = Pieces.of(t.profile, t.r, assume, sp.S.Zero)
    last = pieces.parts[-1]
    rising = [piece for piece in pieces.parts if t.r in symbols(piece.body)]
    if not rising:
        return last.high
    inverse = _inverted(last, t.r, size, assume)
    if not last.high.is_infinite and (top := pieces.value(last, 1)) != sp.oo:
        linear = pieces.is_linear(last)
        inverse = (
            atoms.Min(inverse, last.high) if linear else atoms.If(atoms.AtMost(size, top), inverse, last.high)
        )
    for piece in reversed(rising[:-1]):
        inverse = atoms.If(
            atoms.AtMost(size, pieces.value(piece, 1)), _inverted(piece, t.r, size, assume), inverse
        )
    return inverse


def _inverted(piece: Piece, r: Var, size: Var, assume: Assumptions) -> Term:
    low, high = assume.number(piece.low), assume.number(piece.high)
    points = low + min(high - low, 3.0) * np.array([0.03, 0.3, 0.9])
    heights = assume.along(piece.body, r, points)
    for candidate in solutions(piece.body, r, size):
        if np.allclose(assume.along(candidate, size, heights), points, rtol=1e-6):
            return candidate
    raise Undecided


def inverse_values(t: Profile, sizes: Array, evaluator: Evaluator) -> Array:
    """t⁻¹ by bisection, from below, so that it needs no formula. `sizes` is a column."""
    low, high = np.full((1, 1), -80.0), np.full((1, 1), 80.0)  # logarithms
    for _ in range(52):
        middle = (low + high) / 2
        within = evaluator.value(t.profile, {t.r: np.exp(middle)}) <= sizes
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return np.where(low > -79, np.exp(low), 0.0)


@dataclass(frozen=True)
class Slopes:
    left: Term  # as the argument goes to −∞
    right: Term
    lipschitz: Term
    curvature: Term | None  # κ₂, the largest second derivative within a piece, if it is known
    kinked: bool
    pinball: bool  # two straight pieces, one falling and one rising

    @classmethod
    def of(cls, loss: Convex, assume: Assumptions) -> Slopes:
        """Raises Undecided where the loss's pieces are unknown."""
        pieces = Pieces.of(loss.term, loss.x, assume)
        first, last = pieces.parts[0], pieces.parts[-1]
        left = pieces.slope(first, 0) if first.low.is_infinite else -sp.oo
        right = pieces.slope(last, 1) if last.high.is_infinite else sp.oo
        jumps = (
            assume.compare(pieces.slope(a, 1), pieces.slope(b, 0))
            for a, b in zip(pieces.parts, pieces.parts[1:], strict=False)
        )
        curvatures = [_largest_curvature(pieces, piece) for piece in pieces.parts]
        curvature = None if None in curvatures else _larger(*curvatures)
        lipschitz = _larger(-left, right)
        pinball = len(curvatures) == 2 and curvature == 0 and 0 not in (left, right) and lipschitz != sp.oo
        return cls(left, right, lipschitz, curvature, any(jumps), pinball)


def _larger(*terms: Term) -> Term:
    """The largest of terms that are not negative."""
    return sp.oo if sp.oo in terms else atoms.Max(*({t for t in terms if t != 0} or {sp.S.Zero}))


def _largest_curvature(pieces: Pieces, piece: Piece) -> Term | None:
    """Numbers suggest where the second derivative peaks, and the formula is taken there."""
    x, assume = pieces.x, pieces.assume
    curvature = derivative(derivative(elementary(piece.body), x), x)
    if x not in symbols(curvature):
        return curvature
    low, high = assume.number(piece.low), assume.number(piece.high)
    peak = np.nanmax(
        assume.along(curvature, x, grid(low, high, 2000).clip(max(low, -12), min(high, 12))), initial=0
    )
    for place in (p for p in (sp.S.Zero, sp.S.One, piece.low, piece.high) if p.is_finite):
        value = curvature.xreplace({x: place})
        if low <= assume.number(place) <= high and assume.number(value) >= peak * (1 - 1e-5):
            return sp.simplify(value) if value.is_number else value
    return None

"""A convex term in one number, as the pieces that solvers know."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.solvers.functions.branches import NumericPiece
from crc_compiler.solvers.functions.scalar import Piecewise
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import FEATURES, Term, Var, shape, symbols, variable
from crc_compiler.symbolic.calculus.assumptions import Assumptions, Condition, Undecided
from crc_compiler.symbolic.calculus.equations import derivative
from crc_compiler.symbolic.calculus.pieces import Pieces
from crc_compiler.symbolic.evaluation.evaluator import Evaluator, Unbracketed
from crc_compiler.symbolic.expressions.recognise import recognise

_KEPT_CASES = 8


@dataclass(frozen=True)
class PieceLayout:
    """A term's pieces. Each is its ends, and a polynomial's three coefficients or else a term."""

    term: Term
    x: Var
    parts: tuple[tuple[Term, Term, Any], ...]
    rising: bool  # it is a function of x ≥ 0, and 0 is no boundary

    @property
    def has_boundary(self) -> bool:
        return not (self.parts[-1][1].is_infinite and (self.rising or self.parts[0][0].is_infinite))

    def in_numbers(self, evaluator: Evaluator, size: Any = 1.0) -> Piecewise:
        """The pieces at these values, for arguments of about this size."""
        pieces = []
        for low, high, body in self.parts:
            ends = evaluator.value(low), evaluator.value(high)
            if isinstance(body, tuple):
                constant, linear, square = map(evaluator.value, body)
                pieces.append(NumericPiece(*ends, (constant, linear, square), size=size))
            else:
                pieces.append(NumericPiece(*ends, oracle=partial(oracle, evaluator, body, self.x), size=size))
        conjugate = partial(_conjugate, evaluator, self) if any(piece.oracle for piece in pieces) else None
        return Piecewise(tuple(pieces), -np.inf if self.rising else pieces[0].low, pieces[-1].high, conjugate)


def _by_entry(evaluator: Evaluator, term: Term, t: Array) -> Array:
    """t, with an entry for each of the term's own."""
    return t + np.zeros((1, evaluator.length(shape(term)[0]))) if shape(term) else t


def oracle(evaluator: Evaluator, term: Term, x: Var, t: Array) -> tuple[Array, Array]:
    """Values and slopes."""
    return evaluator.gradient(term, {x: _by_entry(evaluator, term, t)}, x)


@lru_cache(maxsize=256)
def _conjugate_term(term: Term, x: Var, rising: bool, by_entry: bool) -> tuple[Term, Var]:
    y = variable("y", shape(term) or (FEATURES,) if by_entry else ())
    return atoms.conjugate_at(y, term + atoms.Indicator(atoms.AtMost(0, x)) if rising else term, x), y


def _conjugate(evaluator: Evaluator, layout: PieceLayout, y: Array) -> Array:
    """By a search for each entry."""
    term, slope = _conjugate_term(layout.term, layout.x, layout.rising, y.shape[1] > 1)
    try:
        found = evaluator.value(term, {slope: y})
    except (Unbracketed, atoms.NotNumeric):
        return np.full(y.shape, np.inf)
    return np.where(np.isnan(found), np.inf, found)


def _body(term: Term, x: Var) -> Any:
    if not (term.is_polynomial(x) and sp.degree(term, x) <= 2):
        return recognise(term)
    slope = derivative(term, x)
    return tuple(part.xreplace({x: sp.S.Zero}) for part in (term, slope, slope.diff(x) / 2))


@lru_cache(maxsize=256)
def _cases(term: Term, x: Var, rising: bool) -> list[tuple[list[Condition], PieceLayout | None]]:
    """The layouts found so far, each with the conditions under which it holds."""
    return []


def layout_of(term: Term, x: Var, evaluator: Evaluator, rising: bool = False) -> PieceLayout | None:
    """The pieces of a convex term at these values; None if they cannot be found."""
    if term.has(atoms.Binder, atoms.Opaque):
        return None
    if x not in symbols(term):
        return PieceLayout(term, x, ((-sp.oo, sp.oo, (term, sp.S.Zero, sp.S.Zero)),), rising)
    known = _cases(term, x, rising)
    for conditions, layout in known:
        if all(condition.holds(evaluator) for condition in conditions):
            return layout
    assume = Assumptions(evaluator.parameters)
    with suppress(Undecided):
        pieces = Pieces.of(term, x, assume, sp.S.Zero if rising else -sp.oo)
        layout = PieceLayout(term, x, tuple((p.low, p.high, _body(p.body, x)) for p in pieces.parts), rising)
        known[:] = [*known[-_KEPT_CASES:], (list(assume.conditions), layout)]
        return layout
    return None

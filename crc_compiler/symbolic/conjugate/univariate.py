"""The conjugate of a function of one number: kinks become linear stretches, and derivatives are inverted."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, symbols
from crc_compiler.symbolic.calculus.assumptions import Undecided
from crc_compiler.symbolic.calculus.equations import derivative, roots
from crc_compiler.symbolic.calculus.pieces import Piece, Pieces
from crc_compiler.symbolic.conjugate.stationary import stationary
from crc_compiler.symbolic.printing.steps import StepLog

_MOST_STEPS = 12  # of one kind that an explanation spells out


def conjugate_pieces(f: Pieces, s: Var, log: StepLog, least_slope: Term = -sp.oo) -> Pieces:
    """f* for slopes from `least_slope` up."""
    x, assume = f.x, f.assume
    parts: list[Piece] = []
    reached = least_slope

    def corner(at: Term, value: Term, slope: Term) -> None:
        nonlocal reached
        if assume.compare(slope, reached) > 0:
            parts.append(Piece(reached, slope, at * s - value))
            if len(parts) <= _MOST_STEPS:
                sentence = "For {} the supremum is at {}, a kink or an end"
                log.add(sentence, _range(parts[-1], s), log.equation(x, at), gives=parts[-1].body)
            elif len(parts) == _MOST_STEPS + 1:
                log.add("The other kinks follow likewise.")
            reached = slope

    for piece in (part for whole in f.parts for part in _one_signed(f, whole)):
        if piece.low == piece.high:
            break
        first, last = f.slope(piece, 0), f.slope(piece, 1)
        if piece.low.is_infinite:
            reached = first
        else:
            corner(piece.low, f.value(piece, 0), first)
        if not f.is_linear(piece):
            if assume.compare(last, first) <= 0:
                raise Undecided
            best, body = stationary(piece, x, (first, last), s, assume)
            parts.append(Piece(first, last, body))
            slope = log.equation(s, derivative(piece.body, x))
            log.add(
                "For {}, solving {} gives {}", _range(parts[-1], s), slope, log.equation(x, best), gives=body
            )
            reached = last
    end = f.parts[-1]
    if not end.high.is_infinite:
        corner(end.high, end.body if end.low == end.high else f.value(end, 1), sp.oo)
    elif not reached.is_infinite:
        log.add("The slope never exceeds {}, so beyond it the supremum is infinite.", reached)
    if not parts:  # f is affine
        parts.append(Piece(reached, reached, -end.body.xreplace({x: sp.S.Zero})))
    return Pieces(s, tuple(parts), assume)


def _one_signed(f: Pieces, piece: Piece) -> list[Piece]:
    """An odd power has a different inverse on each side of 0, so cut the piece there."""
    slope = derivative(piece.body, f.x)
    if not any(power.exp.is_odd and power.exp > 1 and f.x in symbols(power) for power in slope.atoms(sp.Pow)):
        return [piece]
    ends = [piece.low, *roots(slope, f.x, piece.low, piece.high, f.assume), piece.high]
    return [replace(piece, low=low, high=high) for low, high in pairwise(ends)]


def _range(piece: Piece, s: Var) -> Term:
    bounds = atoms.Both(atoms.AtMost(piece.low, s), atoms.AtMost(s, piece.high))
    return sp.Symbol(f"all {s.name}") if bounds == atoms.TRUE else bounds

"""Conditions on the parameters under which a function with no cone form is convex.

On each smooth piece of a curve (see `verify.convexity`), f″ ≥ 0 comes down to the sign of the factors that
hold parameters. Their product is least at an end of the piece or at a stationary point, and far out it takes
the sign of its leading coefficient. Each gives a necessary condition; `validity` keeps those that decide.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.intervals import Undefined
from crc_compiler.symbolic.atoms.symbols import Term, Var, symbols
from crc_compiler.symbolic.calculus.assumptions import Assumptions, Condition, Undecided
from crc_compiler.symbolic.calculus.convexity_proof import curvatures, like_parts
from crc_compiler.symbolic.calculus.equations import derivative, limit, roots
from crc_compiler.symbolic.calculus.pieces import Piece, smooth_pieces, value_inside
from crc_compiler.symbolic.calculus.signs import FAR, Axis, sign_of
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.symbolic.expressions.algebra import has_infinity
from crc_compiler.symbolic.verify.convexity import Evidence, curves_of


@dataclass(frozen=True)
class Curved(Condition):
    """That left − right has this sign or is 0, as convexity needs."""

    def holds(self, evaluator: Evaluator) -> bool:
        return any(Condition(self.left, self.right, sign).holds(evaluator) for sign in (self.sign, 0))

    def term(self) -> Term:
        sign, factors = self.unsigned_factors()
        parts = sp.Add.make_args(sp.expand_mul(sign * sp.Mul(*factors)))
        lesser = [-part for part in parts if part.could_extract_minus_sign()]
        greater = [part for part in parts if not part.could_extract_minus_sign()]
        return atoms.AtMost(sp.Add(*lesser), sp.Add(*greater), evaluate=False)


def convexity_conditions(function: Convex) -> list[Condition]:
    """Candidates that hold at the function's own values."""
    if function.evidence in (None, Evidence.CONE_FORM):
        return []
    assume, found = Assumptions(function.assume.values), []
    for curve in curves_of(function.term, function.x, assume) or ():
        with suppress(Undecided):
            for piece in smooth_pieces(curve.body, curve.x, assume):
                found += [Curved(least, sp.S.Zero, 1) for least in _least_curvatures(piece, curve.x, assume)]
    open_ones = (c for c in found if symbols(c.left) and c.essence() and c.holds(assume.actual))
    return list(dict.fromkeys(open_ones))


def _least_curvatures(piece: Piece, x: Var, assume: Assumptions) -> Iterator[Term]:
    """Terms in the parameters that must not be negative."""
    factors = sp.Mul.make_args(curvatures(piece.body, x)[0])
    is_open = [bool(symbols(f) - {x}) and not (f.is_nonnegative or f.is_nonpositive) for f in factors]
    signed = sp.Mul(*(factor for factor, unknown in zip(factors, is_open, strict=True) if not unknown))
    sign = np.sign(value_inside(signed, x, piece.low, piece.high, assume))
    if not any(is_open) or sign not in (-1, 1):
        return
    bases = (f.as_base_exp() for f, unknown in zip(factors, is_open, strict=True) if unknown)
    product = int(sign) * sp.Mul(*(base for base, power in bases if power.is_odd))
    if x not in symbols(product):
        yield product
        return
    for end, side in ((piece.low, 1), (piece.high, -1)):
        with suppress(Undecided, Undefined, atoms.NotNumeric):
            if end.is_infinite:
                yield _leading_coefficient(product, x, -side * FAR, assume)
            elif not has_infinity(value := limit(product, x, end, side, assume)):
                yield value
    with suppress(Undecided):
        for point in roots(derivative(product, x), x, piece.low, piece.high, assume):
            yield product.xreplace({x: point})


def _leading_coefficient(term: Term, x: Var, far: float, assume: Assumptions) -> Term:
    """That of the part which is largest at a remote point."""
    by_function = like_parts(sp.expand(term, power_exp=False, log=False), x)
    sizes = {function: Axis(x, assume.probe).enclose(function, far) for function in by_function}
    leading = max(sizes, key=lambda function: abs(sizes[function]).b)
    return by_function[leading] * (sign_of(sizes[leading]) or 0)

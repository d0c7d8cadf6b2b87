"""Factoring, with whatever is no rational function held as one unknown."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import sympy as sp
from sympy.polys.fields import FracField

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term

_MOST_NODES = 70  # of a term that is factored
_HIGHEST_POWER = 4


def factored(term: Term) -> Term:
    return sp.Mul(*factors_of(term))


@lru_cache(maxsize=8192)
def factors_of(term: Term) -> tuple[Term, ...]:
    """Its irreducible factors, each with its power. They are apart, so a number cannot spread over a sum."""
    names: dict[Term, Term] = {}

    def hide(node: Term) -> Term:
        if isinstance(node, atoms.Group):
            return hide(node.args[0])
        if (
            node.is_Add
            or node.is_Mul
            or (node.is_Pow and node.exp.is_Integer and abs(node.exp) <= _HIGHEST_POWER)
        ):
            return node.func(*map(hide, node.args))
        if isinstance(node, sp.exp) and (k := node.args[0].as_coeff_Mul()[0]).is_Integer and k != 1:
            return hide(sp.exp(node.args[0] / k)) ** k if abs(k) <= _HIGHEST_POWER else name(node)
        return node if node.is_Rational else name(node)

    def name(node: Term) -> Term:
        return names.setdefault(node, sp.Symbol(f"x{len(names)}"))

    if term.has(sp.oo, -sp.oo, sp.zoo, sp.nan):
        return sp.Mul.make_args(term)
    hidden = hide(term)
    if (
        not hidden.has(sp.Add)
        or hidden.has(sp.zoo)
        or sum(1 for _ in sp.preorder_traversal(hidden)) > _MOST_NODES
    ):
        return sp.Mul.make_args(term)
    meanings = {symbol: node for node, symbol in names.items()}
    return tuple(base.xreplace(meanings) ** k for base, k in _irreducible(hidden, tuple(meanings)))


@lru_cache(maxsize=8192)
def _irreducible(term: Term, unknowns: tuple[Term, ...]) -> list[tuple[Term, int]]:
    fraction = _field(unknowns).from_expr(term)
    if not fraction:
        return [(sp.S.Zero, 1)]
    number, found = sp.S.One, []
    for polynomial, side in ((fraction.numer, 1), (fraction.denom, -1)):
        content, factors = _polynomial_factors(polynomial)
        number *= sp.Integer(int(content)) ** side
        found += [(factor.as_expr(), side * k) for factor, k in factors]
    return found if number == 1 else [(number, 1), *found]


@lru_cache(maxsize=64)
def _field(unknowns: tuple[Term, ...]) -> Any:
    return FracField(unknowns, sp.ZZ)


def _polynomial_factors(polynomial: Any) -> tuple[Any, list[tuple[Any, int]]]:
    ring = polynomial.ring
    lowest = tuple(map(min, zip(*polynomial.monoms(), strict=True)))
    found = [(unknown, k) for unknown, k in zip(ring.gens, lowest, strict=True) if k]
    content, rest = polynomial.quo_term((lowest, ring.domain.one)).primitive()
    if rest.LC < 0:
        content, rest = -content, -rest
    if rest.is_ground:
        return content, found
    # An unknown that stands once, to the first power, shows at no cost that nothing more comes apart.
    if any(sum(powers) == 1 for powers in zip(*rest.monoms(), strict=True)):
        return content, [*found, (rest, 1)]
    number, factors = rest.factor_list()
    return content * number, found + factors

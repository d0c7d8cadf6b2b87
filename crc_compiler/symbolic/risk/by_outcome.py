"""Divergences that go by outcome: E[φ(Q)], or the ball E[φ(Q)] ≤ 0. Either may also bound Q itself."""

from __future__ import annotations

from typing import NamedTuple

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import OUTCOMES, Term, Var, split_factor, symbols, variable
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.expressions.algebra import leaves, summands
from crc_compiler.symbolic.risk.measures import without_densities


class ByOutcome(NamedTuple):
    phi: Convex  # of one number, and infinite below 0
    is_ball: bool


def by_outcome(alpha: Convex) -> ByOutcome | None:
    """None for any other divergence."""
    q, bounds, balls, prices = alpha.x, [], [], []
    for part in summands(without_densities(alpha.term, q).xreplace({atoms.total(q): sp.S.One})):
        condition = part.args[0] if isinstance(part, atoms.Indicator) else None
        if isinstance(condition, atoms.Every) and leaves(condition.args[0]) == [q]:
            bounds.append(atoms.Indicator(condition.args[0]))
        elif isinstance(condition, atoms.AtMost):
            balls.append(_integrand(_excess(condition.args[0], condition.args[1], q), q))
        else:
            prices.append(_integrand(part, q))
    prices = [price for price in prices if price != 0]
    if None in (*balls, *prices) or len(balls) > 1 or (balls and prices):
        return None
    term = sp.Add(*bounds, *balls, *prices, atoms.Indicator(atoms.AtMost(0, q)))
    x = variable("q")
    return ByOutcome(Convex(term.xreplace({q: x}), x, alpha.assume), bool(balls))


def _excess(left: Term, right: Term, q: Var) -> Term:
    """What is at most 0 where left ≤ right. A bound on a norm is one on its power."""
    factor, core = split_factor(left, frozenset([q]))
    if (
        isinstance(core, atoms.Norm)
        and core.args[1].is_finite
        and factor.is_positive
        and q not in symbols(right)
    ):
        return core ** core.args[1] - (right / factor) ** core.args[1]
    return left - right


def _integrand(term: Term, q: Var) -> Term | None:
    """φ, if the term is E[φ(Q)]."""
    if q not in symbols(term):
        return term
    if term.is_Add:
        parts = [_integrand(part, q) for part in term.args]
        return None if None in parts else sp.Add(*parts)
    factor, core = split_factor(term, frozenset([q]))
    if core != term:
        return None if (inner := _integrand(core, q)) is None else factor * inner
    base, power = term.as_base_exp()
    if isinstance(term, atoms.Sum) and term.args[1] == OUTCOMES:
        found = term.args[0]
    elif isinstance(base, atoms.Norm) and base.args[1] == power:
        found = base.args[0] ** power if power.is_even else atoms.Abs(base.args[0]) ** power
    else:
        return None
    return found if leaves(found) == [q] else None

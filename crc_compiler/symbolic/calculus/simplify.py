"""Leaving out what a term's own constraints make needless. The result has the same value everywhere."""

from __future__ import annotations

from collections.abc import Callable

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import (
    OUTCOMES,
    Term,
    is_random,
    shape,
    split_factor,
    symbols,
    variables,
)
from crc_compiler.symbolic.expressions.algebra import rewrite, summands
from crc_compiler.symbolic.expressions.complexity import ordered, simplest
from crc_compiler.symbolic.expressions.domains import Facts, excess_of, limits_of
from crc_compiler.symbolic.expressions.rational import factors_of
from crc_compiler.symbolic.expressions.recognise import isolated

_MOST_LIMITS = 12  # that are compared with each other
_NO_FACTS = Facts()


def simplify(term: Term, facts: Facts = _NO_FACTS) -> Term:
    if not variables(term) or not term.args or isinstance(term, atoms.Conjugate | atoms.Opaque):
        return term
    if limits_of(term):
        return _constrained(term, facts)
    if isinstance(term, atoms.Minimize):
        return _minimum(term, facts)
    if isinstance(term, atoms.If):
        holds = _decided(term.args[0], facts)
        if holds is not None:
            return simplify(term.args[1 if holds else 2], facts)
    term = term.func(*(simplify(part, facts) for part in term.args))
    if isinstance(term, atoms.Largest):
        return largest(term.args[0], facts.sign)
    if isinstance(term, atoms.LogSumExp):
        shift = sp.Add(*(part for part in summands(term.args[0]) if not shape(part) and not variables(part)))
        return (
            atoms.LogSumExp(sp.Add(*summands(term.args[0])) - shift, term.args[1]) + shift
            if shift != 0
            else term
        )
    if isinstance(term, atoms.Abs):
        return next((x for x in (term.args[0], -term.args[0]) if facts.nonnegative(x)), term)
    if isinstance(term, atoms.Max) and len(term.args) == 2 and facts.known:
        a, b = term.args
        larger = (
            x for x, y in ((a, b), (b, a)) if facts.nonnegative(x - y) and len(shape(x)) == len(shape(term))
        )
        return next(larger, term)
    return term


def largest(term: Term, sign_of: Callable[[Term], int]) -> Term:
    """The largest entry, with the numbers that shift and scale all entries taken out."""
    vector = sp.Add(*(part for part in summands(term) if shape(part)))
    scale = sp.Mul(*(factor for factor in factors_of(vector) if not shape(factor)))
    if vector == 0 or variables(scale) or not (sign := sign_of(scale)):
        return atoms.Largest(term)
    rest = sp.Mul(*(factor for factor in factors_of(vector) if shape(factor)))
    return sign * scale * atoms.Largest(sign * rest) + sp.Add(
        *(part for part in summands(term) if not shape(part))
    )


def _decided(condition: Term, facts: Facts) -> bool | None:
    if isinstance(condition, atoms.AtMost) and facts.nonnegative(-excess_of(condition)):
        return True
    if isinstance(condition, atoms.Below) and facts.nonnegative(excess_of(condition)):
        return False
    return None


def _minimum(term: atoms.Minimize, facts: Facts) -> Term:
    """Constraints that do not involve the unknown stand outside."""
    parts = sp.Add.make_args(simplify(term.args[0], facts))
    outer = [part for part in parts if isinstance(part, atoms.Indicator) and term.bound not in symbols(part)]
    return sp.Add(*outer) + atoms.Minimize(sp.Add(*(part for part in parts if part not in outer)), term.bound)


def _constrained(term: Term, facts: Facts) -> Term:
    parts = [part for whole in sp.Add.make_args(term) for part in _spread(whole)]
    limits = [
        _restated(part, isolated(part.comparison, facts))
        for part in parts
        if isinstance(part, atoms.Indicator)
    ]
    limits = [limit for limit in sp.Add.make_args(sp.Add(*limits)) if limit != 0]
    rest = sp.Add(*(part for part in parts if not isinstance(part, atoms.Indicator)))
    if not all(isinstance(limit, atoms.Indicator) for limit in limits):  # one never holds, or stands twice
        return rest + sp.Add(*(limit.as_coeff_Mul()[1] if limit != sp.oo else limit for limit in limits))

    for equation in [limit for limit in limits if _fixes_a_sum(limit.comparison)]:
        whole, value = equation.comparison.args
        rest = simplest(
            *(_with_total(form, whole, value) for form in (rest, rewrite(rest, _unscaled_entropy)))
        )
        moved = (limit if limit == equation else _with_total(limit, whole, value) for limit in limits)
        limits = [limit for limit in moved if limit != 0]
    limits = (
        [limit for limit in limits if isinstance(limit, atoms.Indicator)] if sp.oo not in limits else [sp.oo]
    )
    if limits == [sp.oo]:
        return sp.oo

    if len(limits) <= _MOST_LIMITS:
        limits = _without_redundant(limits, facts)
    known = facts.given(limit.comparison for limit in limits if isinstance(limit, atoms.Indicator))
    return simplify(rest, known) + sp.Add(*dict.fromkeys(limits))


def _without_redundant(limits: list[Term], facts: Facts) -> list[Term]:
    """A constraint may lean on the others, but then they may not lean on it."""
    limits = list(limits)
    for limit in sorted(ordered(limits), key=sp.count_ops, reverse=True):
        others = facts.given(other.comparison for other in limits if other != limit)
        limits.remove(limit)
        if not _decided(limit.comparison, others):
            plainer = limit.comparison.func(*(simplify(side, others) for side in limit.comparison.args))
            limits += [p for p in sp.Add.make_args(_restated(limit, isolated(plainer, facts))) if p != 0]
    return limits


def _spread(part: Term) -> list[Term]:
    """A multiple of a sum that holds constraints, as those constraints and the multiple of the rest."""
    if not limits_of(split_factor(part, variables(part))[1]):
        return [part]
    return [
        p if not isinstance(core := split_factor(p, variables(p))[1], atoms.Indicator) else core
        for p in summands(part)
    ]


def _restated(limit: Term, comparison: Term) -> Term:
    if shape(limit):
        return atoms.Indicator(comparison)
    if isinstance(comparison, atoms.AtMost) and not variables(bound := comparison.args[1]):
        # A bound on the largest entry is one on each.
        top = comparison.args[0]
        if isinstance(top, atoms.Max) and top.ramp is not None and bound.is_extended_nonnegative:
            return _restated(limit, isolated(atoms.AtMost(top.ramp, bound), _NO_FACTS))
        is_size = isinstance(top, atoms.Norm) and top.args[1] == sp.oo
        if is_size and isinstance(top.args[0], atoms.Stack):
            return sp.Add(
                *(atoms.Indicator(atoms.AtMost(atoms.Abs(entry), bound)) for entry in top.args[0].args)
            )
        if isinstance(top, atoms.Largest) or (is_size and is_random(top.args[0])):
            comparison = isolated(
                atoms.AtMost(atoms.Abs(top.args[0]) if is_size else top.args[0], bound), _NO_FACTS
            )
    return atoms.Indicator(atoms.Every(comparison))


def _fixes_a_sum(comparison: Term) -> bool:
    if not isinstance(comparison, atoms.Equal) or variables(comparison.args[1]):
        return False
    return isinstance(whole := comparison.args[0], atoms.Sum) and whole.args[0].is_Symbol


def _unscaled_entropy(term: Term) -> Term:
    """xlogx(c·x) is c·xlogx(x) + c·log(c)·x, for c > 0."""
    if not isinstance(term, atoms.XLogX):
        return term
    c, x = split_factor(term.args[0], variables(term))
    return c * atoms.XLogX(x) + c * sp.expand_log(sp.log(c)) * x if c.is_positive and not shape(c) else term


def _with_total(term: Term, whole: atoms.Sum, value: Term) -> Term:
    """The term where Σx has this value: sums give up their multiples of x."""
    x, length = whole.args

    def rule(node: Term) -> Term:
        if not isinstance(node, atoms.Sum) or node.args[1] != length:
            return node
        parts = summands(node.args[0])
        linear = [
            part
            for part in parts
            if x in symbols(part) and not shape(part / x) and x not in symbols(part / x)
        ]
        if not linear:
            return node
        fixed = [part for part in parts if not shape(part) and (length == OUTCOMES or len(parts) == 2)]
        others = sp.Add(*(part for part in parts if part not in linear + fixed))
        return (
            atoms.Sum(others, length)
            + atoms.Sum(sp.Add(*fixed), length)
            + value * sp.Add(*(p / x for p in linear))
        )

    return rewrite(term, rule)

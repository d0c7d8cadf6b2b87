"""Structure that the user's spelling hides: it would overflow, or break the rules of convexity."""

from __future__ import annotations

import numpy as np
import sympy as sp

from crc_compiler.terms import heads as h
from crc_compiler.terms.algebra import is_affine, rewrite, summands
from crc_compiler.terms.symbols import Literal, Term, shape, split_factor, symbols, variables


def recognise(term: Term) -> Term:
    return rewrite(term, _rule)


def _rule(term: Term) -> Term:
    if not variables(term):
        return sp.oo if term is sp.zoo else term
    if isinstance(term, sp.Abs):
        return h.Abs(term.args[0])
    if isinstance(term, sp.log):
        return _logarithm(term.args[0]) or term
    if term.is_Add:
        return _quadratic_form(term) or term
    if term.is_Mul:
        return _product(term)
    if term.is_Pow and term.exp.is_number and not term.exp.is_Integer:
        return _root(term) or term
    if isinstance(term, h.Sum):
        return _sum(term)
    if isinstance(term, h.Comparison):
        return _vanishing(_isolated(term))
    if isinstance(term, h.Minimize):
        return _supremum(term) or term
    return term


def _sum(term: h.Sum) -> Term:
    factor, rest = split_factor(term.args[0], variables(term))
    for product in (f for f in rest.args if isinstance(f, h.Product) and rest == f * f.args[1]):
        if factor == 1:
            return h.QuadNorm(product.args[1], product.args[0]) ** 2
    found = _as_power(term.args[0])
    plain = found and (found[1] == 1 or (found[1] == 2 and factor == 1))
    return (plain and as_power_of_norm(term)) or term


def _quadratic_form(term: Term) -> Term | None:
    """Squares and products of entries, with plain coefficients, as one quad(…) if that is convex."""
    factors = {part: part.as_coeff_Mul()[1].as_powers_dict() for part in term.args}
    quadratic = {
        p: f
        for p, f in factors.items()
        if all(isinstance(e, h.Entry) for e in f) and sorted(f.values(), key=str) in ([2], [1, 1])
    }
    if not any(len(powers) == 2 for powers in quadratic.values()):
        return None
    entries = sorted({entry for powers in quadratic.values() for entry in powers}, key=sp.default_sort_key)
    matrix = np.zeros((len(entries),) * 2)
    for part, powers in quadratic.items():
        places = [entries.index(entry) for entry in powers]
        matrix[places[0], places[-1]] += float(part.as_coeff_Mul()[0]) / 2
    if np.linalg.eigvalsh(matrix := matrix + matrix.T).min() < -1e-15 * np.abs(matrix).max():
        return None
    return term - sp.Add(*quadratic) + h.QuadNorm(h.Stack(*entries), Literal(matrix)) ** 2


def _exponent(term: Term) -> Term | None:
    """a, if the term is exp(a)."""
    factor, rest = split_factor(term, variables(term))
    if factor.is_positive and (rest == 1 or isinstance(rest, sp.exp)):
        return sp.log(factor) + (0 if rest == 1 else rest.args[0])
    return None


def _logarithm(x: Term) -> Term | None:
    factor, rest = split_factor(x, variables(x))
    if not factor.is_positive:
        return None
    if isinstance(rest, sp.cosh):
        return h.LogAddExp(rest.args[0], -rest.args[0]) + sp.log(factor / 2)
    if isinstance(rest, h.Sum):
        weights, inner = split_factor(rest.args[0], variables(rest))
        if isinstance(inner, sp.exp) and weights.is_positive:
            return h.LogSumExp(inner.args[0], weights) + sp.log(factor)
    if rest.is_Add and None not in (exponents := [_exponent(part) for part in summands(rest)]):
        if all(isinstance(exponent, h.Entry) for exponent in exponents):
            return h.LogSumExp(h.Stack(*sorted(exponents, key=sp.default_sort_key)), 1) + sp.log(factor)
        return h.LogAddExp(*exponents) + sp.log(factor)
    return None


def _product(term: Term) -> Term:
    factor, rest = split_factor(term, variables(term))
    if factor.has(sp.oo) and not factor.is_extended_negative:  # the limit of an ever larger factor
        if is_affine(rest):
            return term
        return h.Indicator(_vanishing(h.AtMost(rest, 0)))
    if isinstance(rest, h.Indicator):
        return h.times(factor, rest)
    for logarithm in (f for f in rest.args if isinstance(f, sp.log)):
        ratio = sp.factor_terms(rest / logarithm) / sp.factor_terms(logarithm.args[0])
        if not variables(
            ratio := ratio if not variables(ratio) or sp.count_ops(ratio) > 12 else sp.factor(ratio)
        ):
            return factor * ratio * h.XLogX(logarithm.args[0])
    return term


def _isolated(condition: h.Comparison) -> Term:
    """a·x + b ≤ c as x ≤ (c − b) / a, for plain numbers."""

    def opened(node: Term) -> Term:
        affine_sum = isinstance(node, h.Sum) and is_affine(node)
        return sp.Add(*(h.Sum(part, node.args[1]) for part in summands(node.args[0]))) if affine_sum else node

    parts = summands(sp.Add(*summands(rewrite(condition.args[0] - condition.args[1], opened))))
    varying = [part for part in parts if variables(part)]
    if len(varying) != 1 or not (factor := split_factor(varying[0], variables(condition))[0]).is_Rational:
        return condition
    sides = varying[0] / factor, sp.expand_mul((varying[0] - sp.Add(*parts)) / factor)
    return condition.func(*(sides if factor > 0 or isinstance(condition, h.Equal) else sides[::-1]))


def _vanishing(condition: Term) -> Term:
    """Say plainly what it means that something non-negative is at most 0."""
    if not isinstance(condition, h.AtMost) or condition.args[1] != 0:
        return condition
    x = condition.args[0]
    if x.is_Pow and x.exp.is_positive and (x.base.is_extended_nonnegative or x.exp.is_even):
        return _vanishing(h.AtMost(h.Abs(x.base), 0))
    if isinstance(x, h.Max):
        return h.Both(*(h.AtMost(part, 0) for part in x.args))
    if isinstance(x, h.Sum | h.Norm) and (isinstance(x, h.Norm) or x.args[0].is_extended_nonnegative):
        return h.Every(_vanishing(h.AtMost(h.Abs(x.args[0]), 0)))
    return condition


def _as_power(term: Term) -> tuple[Term, Term] | None:
    """(a, k), if the term is |a|^k."""
    factor, rest = split_factor(term, variables(term))
    base, k = rest.as_base_exp()
    if factor.is_positive and (base.is_extended_nonnegative or k.is_even) and k.is_number and k >= 1:
        return factor ** (1 / k) * (base.args[0] if isinstance(base, h.Abs) else base), k
    return None


def as_power_of_norm(term: Term) -> Term | None:
    """A sum of like powers, as that power of a norm."""
    if isinstance(term, h.Sum):
        found = _as_power(term.args[0])
        return (
            h.Norm(*found) ** found[1]
            if found and (is_affine(found[0]) or (found[1] > 1 and found[0].is_extended_nonnegative))
            else None
        )
    parts = [_as_power(part) for part in summands(term) if variables(part) or not part.is_positive]
    if shape(term) or len(parts) != len(summands(term)) or None in parts:
        return None
    bases, powers = zip(*sorted(parts, key=sp.default_sort_key), strict=True)
    return h.Norm(h.Stack(*bases), powers[0]) ** powers[0] if len(set(powers)) == 1 < len(bases) else None


def _root(term: Term) -> Term | None:
    power = as_power_of_norm(term.base) if term.base.is_Add or isinstance(term.base, h.Sum) else None
    return power and power**term.exp


def _supremum(term: h.Minimize) -> Term | None:
    """min f(t) − s·t is −f*(s)."""
    t, outer = term.bound, variables(term)
    coupled = [part for part in summands(term.args[0]) if symbols(part) & outer]
    if len(coupled) != 1:
        return None
    factor, pairing = split_factor(coupled[0], variables(coupled[0]))
    by_entry = not isinstance(pairing, h.Sum)
    slope = (pairing if by_entry else pairing.args[0]) / t
    if t in symbols(slope) or by_entry == bool(shape(t)):
        return None
    rest = sp.Add(*(part for part in summands(term.args[0]) if part not in coupled))
    free = type(t)(t.name, t.dims, t.serial)
    domain = h.Indicator(h.AtMost(0, free)) if t.is_positive else 0
    return -h.Conjugate(rest.xreplace({t: free}) + domain, free, -factor * slope)

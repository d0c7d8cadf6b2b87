"""Products of powers and logarithms, taken apart into positive factors so that like ones can cancel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import sympy as sp

from crc_compiler.symbolic.atoms.symbols import Term
from crc_compiler.symbolic.expressions.algebra import rewrite
from crc_compiler.symbolic.expressions.rational import factored, factors_of

Sign = Callable[[Term], int]  # of a factor, all over the region in question


def positive_factors(term: Term, sign: Sign) -> list[tuple[Term, Term]]:
    """A positive term as a product of powers, each with a positive base."""
    found = []
    for factor in factors_of(term):
        base, k = factor.as_base_exp()
        if factor.is_Rational:
            found += [(sp.S(prime), sp.S(m)) for prime, m in sp.factorrat(abs(factor), limit=100).items()]
        elif base.is_Mul or (base.is_Rational and base.q != 1):
            found += [(inner, m * k) for inner, m in positive_factors(base, sign)]
        else:
            found.append((base * (sign(base) or 1), k))
    return found


def merged_powers(term: Term, sign: Sign) -> Term:
    """Each product with one power for each irreducible base."""

    def rule(node: Term) -> Term:
        factors = sp.Mul.make_args(node)
        if not any(f.is_Pow and not f.exp.is_Integer for f in factors):
            return node
        exponents: dict[Term, Term] = defaultdict(lambda: sp.S.Zero)
        whole = []
        for factor in factors:
            if factor.is_Pow and not factor.exp.is_Integer:
                for base, k in positive_factors(factor.base, sign):
                    exponents[base] += k * factor.exp
            else:
                whole.append(factor)
        result = sp.S.One
        for factor in factors_of(sp.Mul(*whole)):
            base, k = factor.as_base_exp()
            flip = next((flip for flip in (1, -1) if flip * base in exponents and not base.is_number), 0)
            if flip:
                exponents[flip * base] += k
            result *= flip**k if flip else factor
        return result * sp.Mul(*(base ** factored(k) for base, k in exponents.items()))

    return rewrite(term, rule)


def split_logs(term: Term, sign: Sign) -> Term:
    """Each logarithm as a sum of those of its positive factors."""

    def rule(node: Term) -> Term:
        if not isinstance(node, sp.log):
            return node
        return sp.Add(*(k * sp.log(base) for base, k in positive_factors(node.args[0], sign)))

    return rewrite(term, rule)

"""What the composition rules of disciplined convex programming show of a term, whatever its values are."""

from __future__ import annotations

from functools import lru_cache

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.base import Slope
from crc_compiler.symbolic.atoms.symbols import Term, split_factor, subterms, variables
from crc_compiler.symbolic.expressions.algebra import is_affine

_MOST_BRANCHES = 8  # of a maximum, whose pairs are watched


@lru_cache(maxsize=20_000)
def is_convex(term: Term, sign: int = 1) -> bool:
    """Whether the rules show that sign·term is convex."""
    if is_affine(term):
        return True
    if term.is_Add or isinstance(term, atoms.Sum | atoms.Entry | atoms.Slice | atoms.Stack | atoms.Group):
        return all(is_convex(part, sign) for part in term.args)
    if term.is_Mul:
        factor, rest = split_factor(term, variables(term))
        is_signed = factor.is_extended_nonnegative or factor.is_extended_nonpositive
        if rest.is_Mul or not is_signed:
            return False
        return is_convex(rest, sign if factor.is_extended_nonnegative else -sign)
    if term.is_Pow:
        return _is_convex_power(term.base, term.exp, sign)
    if isinstance(term, atoms.Minimize):
        return sign > 0 and is_convex(term.args[0])
    if isinstance(term, atoms.Indicator):
        return sign > 0 and _is_convex_set(term.comparison)
    atom = atoms.atom_of(term)
    if atom.curvature() != sign:
        return False
    slopes = (*atom.slopes, *atom.slopes[-1:] * len(term.args))
    return all(_keeps_curvature(part, slope, sign) for part, slope in zip(term.args, slopes, strict=False))


def _keeps_curvature(argument: Term, slope: Slope, sign: int) -> bool:
    if slope is Slope.RISING or (slope is Slope.WITH_SIZE and argument.is_extended_nonnegative):
        return is_convex(argument, sign)
    return is_convex(argument, -sign) if slope is Slope.FALLING else is_affine(argument)


def _is_convex_power(base: Term, k: Term, sign: int) -> bool:
    if variables(k):
        return False
    if sign < 0:
        return bool(k.is_positive and (1 - k).is_positive) and is_convex(base, -1)
    if k.is_negative:
        return bool(base.is_extended_nonnegative or k.is_integer is False) and is_convex(base, -1)
    is_even_or_halved = k.is_even or k.is_integer is False or base.is_extended_nonnegative
    return bool((k - 1).is_positive and is_even_or_halved) and _keeps_curvature(base, Slope.WITH_SIZE, 1)


def _is_convex_set(condition: Term) -> bool:
    if not isinstance(condition, atoms.Comparison):
        return False
    excess = condition.args[0] - condition.args[1]
    return is_affine(excess) if isinstance(condition, atoms.Equal) else is_convex(excess)


@lru_cache(maxsize=4096)
def rival_switches(term: Term) -> tuple[Term, ...]:
    """The terms that are 0 on its kinks, if the chain rule can fail where two of those meet; else none.

    At a tie each atom picks a branch on its own. That gives a subgradient if all kinks are convex, but
    otherwise the picks must be those of one nearby point.
    """
    found: list[Term] = []
    for node in subterms(term):
        if isinstance(node, atoms.If):
            tests = node.args[0].atoms(atoms.Comparison)
            found += sorted((test.args[0] - test.args[1] for test in tests), key=sp.default_sort_key)
        elif isinstance(node, atoms.Extreme):
            found += [a - b for i, a in enumerate(node.args[:_MOST_BRANCHES]) for b in node.args[:i]]
        elif isinstance(node, atoms.Abs):
            found.append(node.args[0])
        elif isinstance(node, atoms.Gauge):
            found.append(node)
    free = [s for s in dict.fromkeys(found) if variables(s) and variables(s) <= variables(term)]
    cheap = tuple(switch for switch in free if not switch.has(atoms.Binder))
    return cheap if len(found) > 1 and not is_convex(term) else ()

"""How complex a term is. The rules rank their results by this, and never by how a term prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import sympy as sp

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, shape, variables

_ROOT, _CALL = 2, 3  # what a fractional power and a function count, in arithmetic operations
_NAMING = 3  # the same, for computing a part once and naming it
_ARITHMETIC = {sp.Pow: 0, sp.Mul: 1, sp.Add: 2}


def simplest(*terms: Term) -> Term:
    """Of equal terms, the first that is least complex."""
    return min(terms, key=complexity)


def ordered(terms: Iterable[Term]) -> list[Term]:
    """The terms in order of their structure. Names decide only between terms that differ in nothing else."""
    return sorted(terms, key=lambda term: (_structure(term), sp.default_sort_key(term)))


def complexity(term: Term) -> tuple[int, int]:
    """A key that ranks terms by their operations, and then by how often symbols occur in them."""
    return operations(term), _occurrences(term)


@lru_cache(maxsize=50_000)
def operations(term: Term) -> int:
    """The operation count, if the repeated part that saves most is computed once."""
    counts = Counter(part for part in sp.preorder_traversal(term) if part.args)
    savings = [(count - 1) * _written_out(part) - _NAMING for part, count in counts.items()]
    return _written_out(term) - max([0, *savings])


@lru_cache(maxsize=50_000)
def _written_out(term: Term) -> int:
    if term.is_Add:
        return len(term.args) - 1 + sum(map(_unsigned, term.args))
    if term.is_Mul and term.args[0] == -1:
        return 1 + _unsigned(term)
    return _unsigned(term)


@lru_cache(maxsize=50_000)
def _unsigned(term: Term) -> int:
    """The operations but for a leading minus, which a sum takes in by subtracting."""
    if term.is_Mul or _is_divisor(term) or (term.is_Rational and not term.is_Integer):
        return _as_fraction(term)
    inner = sum(map(_written_out, term.args))
    if not term.args or isinstance(term, atoms.Group):
        return inner
    if term.is_Pow:
        return _written_out(term.base) + _ROOT if term.exp.is_Rational and term.exp.q > 1 else inner + 1
    return inner + _CALL


def _is_divisor(term: Term) -> bool:
    return bool(term.is_Pow and term.exp.is_Number and term.exp.is_negative)


def _as_fraction(term: Term) -> int:
    above, below = [], []
    for factor in sp.Mul.make_args(term):
        if factor.is_Rational:
            above.append(sp.Integer(abs(factor.p)))
            below.append(sp.Integer(factor.q))
        elif _is_divisor(factor):
            below.append(factor.base**-factor.exp)
        else:
            above.append(factor)
    above, below = ([factor for factor in side if factor != 1] for side in (above, below))
    return max(len(above) - 1, 0) + len(below) + sum(map(_written_out, above + below))


@lru_cache(maxsize=50_000)
def _occurrences(term: Term) -> int:
    return 1 if term.is_Symbol else sum(map(_occurrences, term.args))


@lru_cache(maxsize=50_000)
def _structure(term: Term) -> tuple[Any, ...]:
    """Numbers come first, then symbols, arithmetic, and other operations."""
    if term.is_Number:
        return 0, float(term)
    if term.is_Symbol:
        return 1, bool(variables(term)), len(shape(term))
    parts = [_structure(part) for part in term.args]
    if term.is_Add or term.is_Mul or isinstance(term, atoms.Extreme):  # sympy sorts their parts by name
        parts.sort()
    return 2, _ARITHMETIC.get(type(term), len(_ARITHMETIC)), type(term).__name__, len(parts), tuple(parts)

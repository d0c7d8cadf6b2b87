"""Where a term is finite, and what follows from being there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, split_factor, symbols, variable, variables
from crc_compiler.symbolic.expressions.algebra import degree, summands

_FEW_PARTS = 5


class Violation(atoms.Max):
    """The largest of the excesses that are defined. One may be undefined where another is positive."""

    @classmethod
    def eval(cls, *parts: Term) -> Term:
        return None

    @classmethod
    def value(cls, *x: Any) -> Array:
        return reduce(np.maximum, (np.where(np.isfinite(part), part, -np.inf) for part in x))


def excess_of(comparison: Term) -> Term:
    """Left less right, cleared of positive variables in denominators, so that it stays convex in them."""
    excess = comparison.args[0] - comparison.args[1]
    for t in variables(excess):
        if t.is_positive and any(1 / t in sp.Mul.make_args(part) for part in summands(excess)):
            excess = sp.Add(*(part * t for part in summands(excess)))
    return excess


@lru_cache(maxsize=4096)
def excesses(term: Term) -> tuple[Term, ...]:
    """Terms that are at most 0, in every entry, wherever this one is finite."""
    if not variables(term) or isinstance(term, atoms.If | atoms.Conjugate | atoms.Opaque):
        return ()
    if isinstance(term, atoms.Minimize):
        t = term.bound
        found = [e for e in excesses(term.args[0]) if t not in symbols(e)]
        if not shape(t) and len(found) < len(excesses(term.args[0])) and not term.has(atoms.Equal):
            found.append(atoms.Minimize(atoms.Max(violation(term.args[0]), 0), t))
        return tuple(found)
    found = [inner for part in term.args for inner in excesses(part)]
    if isinstance(term, atoms.Comparison):
        found.append(excess_of(term))
    if isinstance(term, atoms.Equal):
        found.append(-excess_of(term))
    for size in atoms.atom_of(term).domain(*term.args):
        if variables(size) and not size.is_extended_nonnegative:
            found.append(-_of_same_sign(size))
    return tuple(dict.fromkeys(found))


def _of_same_sign(term: Term) -> Term:
    """The term with a divisor as a factor, and less its positive factors, which makes a quotient linear."""
    factors = (
        f.base if f.is_Pow and f.exp.is_odd else f for f in sp.Mul.make_args(term) if not f.is_positive
    )
    return -excess_of(atoms.AtMost(0, sp.Mul(*factors), evaluate=False))


@lru_cache(maxsize=1024)
def violation(term: Term) -> Term:
    """How far a point lies outside the term's domain, in the term's shape; None if no bound is stated."""
    parts = [e if shape(term) else atoms.Largest(e) for e in excesses(term)]
    return Violation(*parts) if parts else None


def linear_parts(excess: Term) -> list[Term]:
    """Terms that are all at most 0 exactly when this one is, with sizes and maxima taken apart."""
    parts = summands(excess)
    if len(parts) >= _FEW_PARTS:
        return [excess]
    for part in parts:
        factor, core = split_factor(part, variables(part))
        is_size = isinstance(core, atoms.Abs) or (isinstance(core, atoms.Norm) and core.args[1] == sp.oo)
        if factor.is_positive and (is_size or (isinstance(core, atoms.Max) and len(core.args) < _FEW_PARTS)):
            if shape(core.args[0]) and not shape(core) and shape(excess):
                continue
            branches = (core.args[0], -core.args[0]) if is_size else core.args
            return [e for branch in branches for e in linear_parts(sp.Add(*parts) - part + factor * branch)]
    return [excess]


def limits_of(term: Term) -> list[Term]:
    return [part for part in summands(term) if isinstance(part, atoms.Indicator)]


def without_limits(term: Term) -> Term:
    return sp.Add(*(part for part in sp.Add.make_args(term) if not isinstance(part, atoms.Indicator)))


@dataclass(frozen=True)
class Facts:
    """Terms that are known not to be negative, in any entry. Signs follow from them by simple rules."""

    known: tuple[Term, ...] = ()

    @classmethod
    def of(cls, term: Term) -> Facts:
        """What the constraints among a sum's parts state."""
        return cls().under(term)

    @classmethod
    def where_finite(cls, term: Term) -> Facts:
        """What holds wherever the term is finite."""
        return cls(tuple(-excess for excess in excesses(term)))

    def under(self, term: Term) -> Facts:
        """These facts, and what the constraints among a sum's parts state."""
        return self.given(limit.comparison for limit in limits_of(term))

    def given(self, comparisons: Iterable[Term]) -> Facts:
        found = list(self.known)
        for comparison in (c for c in comparisons if isinstance(c, atoms.Comparison)):
            rooms = [-excess_of(comparison)]
            rooms += (
                [-rooms[0]] if isinstance(comparison, atoms.Equal) else [-e for e in linear_parts(-rooms[0])]
            )
            found += dict.fromkeys(sp.Add(*summands(room)) for room in rooms)
        return Facts(tuple(found))

    @lru_cache(maxsize=20_000)  # noqa: B019 (facts are small, and equal ones share the answers)
    def nonnegative(self, term: Term) -> bool:
        if term.is_extended_nonnegative:
            return True
        if not symbols(term):
            return False
        return self._stated(term) or self._by_structure(term)

    def sign(self, term: Term) -> int:
        """1 if the term is never negative, −1 if it is never positive, and 0 if that is not known."""
        if term.is_Mul:
            return math.prod(map(self.sign, term.args))
        if isinstance(term, atoms.Sum) or (term.is_Pow and term.exp.is_odd):
            return self.sign(term.args[0])
        if self.nonnegative(term):
            return 1
        return -1 if self._stated(-term) else 0

    def _stated(self, term: Term) -> bool:
        return bool(term.is_extended_nonnegative) or any(self._follows(term, room) for room in self.known)

    def _follows(self, term: Term, room: Term) -> bool:
        """Whether the term is a multiple of `room`, plus something that is plainly not negative."""
        varying = variables(room) or symbols(room)
        factors = dict(
            split_factor(part, varying)[::-1] for part in summands(room) if symbols(part) & varying
        )
        for factor, core in (split_factor(part, varying) for part in summands(term)):
            if core in factors and (ratio := factor / factors[core]).is_extended_nonnegative:
                rest = sp.Add(*summands(term), *(-ratio * part for part in summands(room)))
                if rest.is_extended_nonnegative or rest in self.known:
                    return True
        return False

    def _by_structure(self, term: Term) -> bool:
        if term.is_Add or isinstance(term, atoms.Min):
            return all(map(self.nonnegative, term.args))
        if term.is_Mul or (term.is_Pow and term.exp.is_odd):
            return self.sign(term) > 0
        if isinstance(term, atoms.Max):
            return any(map(self.nonnegative, term.args))
        keeps_sign = (
            atoms.Sum,
            atoms.Entry,
            atoms.Slice,
            atoms.Largest,
            atoms.GeoMean,
            atoms.SumLargest,
            sp.Pow,
        )
        return isinstance(term, keeps_sign) and self.nonnegative(term.args[0])

    def without(self, leaf: Term) -> Facts:
        """The facts that still hold when everything is divided by `leaf`."""
        return Facts(tuple(r for r in self.known if not r.has(leaf) and degree(r, variables(r)) == 1))

    def bounds_on(self, leaf: Term, x: Var) -> Term:
        """The known bounds that involve `leaf` alone, by entry, as constraints on x."""
        entry = variable("entry", shape(leaf))  # a number in its place would hide a sum over it
        moved = (room.xreplace({leaf: entry}) for room in self.known)
        own = [room for room in moved if variables(room) == {entry} and not room.has(atoms.Atom)]
        return sp.Add(*(atoms.Indicator(atoms.AtMost(0, room.xreplace({entry: x}))) for room in own))


@lru_cache(maxsize=1024)
def unguarded_exponents(term: Term, facts: Facts) -> frozenset[Var]:
    """The parameters in exponents of what may be negative."""
    if not variables(term):
        return frozenset()
    if term.is_Add:
        facts = facts.under(term)
    if isinstance(term, atoms.If) and isinstance(test := term.args[0], atoms.AtMost | atoms.Below):
        branches = zip(term.args[1:], (test, atoms.AtMost(*test.args[::-1])), strict=True)
        return frozenset().union(
            *(unguarded_exponents(part, facts.given([known])) for part, known in branches)
        )
    found = frozenset().union(*(unguarded_exponents(part, facts) for part in term.args))
    if term.is_Pow and variables(term.base) and not facts.nonnegative(term.base):
        return found | (symbols(term.exp) - variables(term.exp))
    return found

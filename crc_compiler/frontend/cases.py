"""One derivation serves all values that meet its conditions.

Edge values are substituted and derived again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
import sympy as sp

from crc_compiler.convex.assumptions import Assumptions, Undecided
from crc_compiler.convex.checks import Refusal
from crc_compiler.convex.implicit import Solving
from crc_compiler.frontend.parameters import Values
from crc_compiler.terms import heads as h
from crc_compiler.terms.evaluate import Array, Evaluator
from crc_compiler.terms.recognise import recognise
from crc_compiler.terms.symbols import (
    DIMENSION,
    OUTCOMES,
    Literal,
    Term,
    Var,
    exact,
    shape,
    symbols,
    variables,
)

T = TypeVar("T")
_KEPT = 32


class Case(Assumptions):
    """Assumptions, and the substitution that makes a spec's terms specific to them."""

    def __init__(self, substitution: dict[Var, Term], values: Values):
        self.substitution, self.complete = substitution, True
        super().__init__(self.point(values))

    def point(self, values: Values) -> dict[Var, Array]:
        named = {s: values[s.name] for s in self.substitution.values() if s.is_Symbol}
        return named | {
            Var(name, positive=True): v for name, v in values.items() if name.startswith(("len(", "data.f"))
        }

    def forget_rows(self) -> None:
        """A cached derivation must not keep a data set alive."""
        self.complete = all(len(value) <= 64 for value in self.values.values())
        self.values |= {symbol: value[:64].copy() for symbol, value in self.values.items() if len(value) > 64}
        self.actual = Evaluator(self.values)

    def specific(self, term: Term) -> Term:
        settled = recognise(self._settled(term.xreplace(self.substitution)))
        if settled.has(sp.nan, sp.I):
            raise Refusal("is undefined at these values")
        return settled

    def _settled(self, term: Term) -> Term:
        """Take the branches that depend on parameters alone."""
        if isinstance(term, h.Comparison) and not variables(term) and not shape(term):
            try:
                return h.TRUE if self.compare(*term.args) in term.holds else h.FALSE
            except Undecided:
                return term
        if isinstance(term, h.If) and (holds := self._settled(term.args[0])) in (h.TRUE, h.FALSE):
            return self._settled(term.args[1 if holds == h.TRUE else 2])
        return term.func(*map(self._settled, term.args)) if term.has(h.Comparison) else term


@dataclass(frozen=True)
class Bound(Generic[T]):
    """A derivation, with the values at which it is used."""

    derived: T
    case: Case
    values: Values

    def evaluator(self, replaced: Values | None = None) -> Solving:
        return Solving(self.case.point(self.values | (replaced or {})))


@dataclass
class Cases(Generic[T]):
    """The derivations of one statement. `recheck` tests a derivation at new values."""

    terms: Iterable[Term]
    derive: Callable[[Case], T]
    recheck: Callable[[T, Solving], bool]
    _known: list[tuple[Case, T]] = field(default_factory=list)
    _lock: Any = field(default_factory=threading.RLock)

    def __post_init__(self) -> None:
        found = {
            s for term in self.terms for s in symbols(term) if not s.serial and not isinstance(s, Literal)
        }
        self.inputs = sorted((s for s in found if s not in (OUTCOMES, DIMENSION)), key=lambda s: s.name)

        # d^p is defined for negative d only when p is whole, so no one formula serves all values of p.
        powers = (p for term in self.terms for p in term.atoms(sp.Pow) if variables(p.base))
        self._exponents = {s for p in powers if not p.base.is_extended_nonnegative for s in symbols(p.exp)}

    def at(self, values: Values, need: Callable[[T], Any] = id) -> Bound[T]:
        """`need` touches the lazy parts that the caller will use, since those add conditions too."""
        substitution = {
            symbol: _stand_in(symbol, values[symbol.name], symbol in self._exponents)
            for symbol in self.inputs
        }
        with self._lock:
            for case, derived in self._known:
                if case.substitution == substitution and self._serves(
                    bound := Bound(derived, case, values), need
                ):
                    return bound
            derived = self.derive(case := Case(substitution, values))
            need(derived)
            case.forget_rows()
            self._known = [*self._known[-_KEPT:], (case, derived)]
            return Bound(derived, case, values)

    def _serves(self, bound: Bound[T], need: Callable[[T], Any]) -> bool:
        need(bound.derived)
        evaluator = bound.evaluator()
        if not all(condition.holds(evaluator) for condition in bound.case.conditions):
            return False
        before = bound.case.values
        same = bound.case.complete and all(
            s in before and np.array_equal(before[s], v) for s, v in evaluator.parameters.items()
        )
        return same or self.recheck(bound.derived, evaluator)


def _stand_in(symbol: Var, value: Array, is_exponent: bool) -> Term:
    if value.size == 1 and not symbol.dims and (is_exponent or not 0 < value.item() < np.inf):
        return exact(value.item())
    if is_exponent:
        raise Refusal(
            f"takes a power of what may be negative, so '{symbol.name}' must be one number; use abs(…)"
        )
    # An array with zeros counts as positive: the formulas hold in the limit.
    return (
        Var(symbol.name, symbol.dims, positive=True) if len(symbol.dims) < 2 and value.min() >= 0 else symbol
    )

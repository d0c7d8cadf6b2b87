"""divergence ⇄ risk → regularizer ⇄ discount, from whichever end the spec states."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from crc_compiler.convex import checks
from crc_compiler.convex.assumptions import Assumptions
from crc_compiler.convex.function import Convex
from crc_compiler.convex.implicit import Solving
from crc_compiler.risk import measures
from crc_compiler.risk.laws import Law
from crc_compiler.risk.regularizer import UnderLaw
from crc_compiler.terms import heads as h
from crc_compiler.terms.presentation import free_name
from crc_compiler.terms.symbols import FEATURES, Term, Var, symbols, variable


@dataclass
class Chain:
    keyword: str
    stated: Convex
    regularizer: Convex
    under_law: UnderLaw | None = None
    monotone: bool = True

    def __post_init__(self) -> None:
        # Lowering adds conditions of its own, which say nothing about the formulas.
        self.conditions = list(self.stated.assume.conditions)

    @classmethod
    def derive(cls, keyword: str, term: Term, x: Var, law: Law | None, assume: Assumptions) -> Chain:
        stated = Convex(measures.on_densities(term, x) if keyword == "divergence" else term, x, assume)
        if law is None:
            stated.require_convex()
            if keyword in ("discount", "regularizer"):
                checks.require_least_at_zero(term, x, Solving(assume.values))
            return cls(keyword, stated, stated if keyword == "regularizer" else stated.conjugate)
        monotone = require_measure(keyword, stated)
        under_law = UnderLaw(stated.conjugate if keyword == "divergence" else stated, law)
        s = variable(free_name("s", (p.name for p in assume.values)), (FEATURES,))
        regularizer = Convex(under_law.regularizer(s), s, assume, under_law.log)
        if term.has(h.Quantile):
            regularizer.require_convex()
            checks.require_least_at_zero(regularizer.term, s, Solving(assume.values))
        return cls(keyword, stated, regularizer, under_law, monotone)

    @property
    def discount(self) -> Convex:
        return self.regularizer.conjugate

    @property
    def risk(self) -> Convex:
        assert self.under_law is not None
        return self.under_law.rho

    @property
    def divergence(self) -> Convex:
        return self.stated if self.keyword == "divergence" else self.risk.conjugate

    def recheck(self, evaluator: Solving) -> bool:
        """Whether the derivation holds at other values; raises if the statement is invalid there."""
        if self.under_law:
            self.under_law.require_finite(evaluator)
            return recheck_measure(self.keyword, self.stated, evaluator)
        if self.keyword in ("discount", "regularizer"):
            checks.require_least_at_zero(self.stated.term, self.stated.x, evaluator)
        return recheck_function(self.stated, evaluator)


def require_measure(keyword: str, stated: Convex) -> bool:
    """Refuse an invalid risk or divergence, and say whether the risk is monotone."""
    if keyword == "risk":
        return measures.require_risk(stated)
    measures.require_divergence(stated)
    return True


def recheck_measure(keyword: str, stated: Convex, evaluator: Solving) -> bool:
    own = symbols(stated.term) & evaluator.parameters.keys()
    if not all(np.array_equal(evaluator.parameters[s], stated.assume.values[s]) for s in own):
        moved = Convex(stated.term, stated.x, Assumptions(evaluator.parameters))
        moved.exact_form = stated.exact_form
        require_measure(keyword, moved)
    return True


def recheck_function(function: Convex, evaluator: Solving) -> bool:
    probe = Solving(Assumptions(evaluator.parameters).probe.parameters)
    if not function.proved:
        checks.require_convex(function.term, function.x, probe)
    derived = function.__dict__.get("conjugate")
    return derived is None or not derived.has_formula or derived.agrees(probe.parameters)

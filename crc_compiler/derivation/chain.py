"""divergence ⇄ risk → regularizer ⇄ discount, from whichever end the spec states."""

from __future__ import annotations

from dataclasses import dataclass

from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import FEATURES, Term, Var, variable
from crc_compiler.symbolic.calculus.assumptions import Assumptions
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.printing.presentation import free_name
from crc_compiler.symbolic.risk.laws import Law
from crc_compiler.symbolic.risk.measures import Measure
from crc_compiler.symbolic.risk.under_law import UnderLaw
from crc_compiler.symbolic.verify import checks


@dataclass
class DualityChain:
    keyword: str
    stated: Convex
    under_law: UnderLaw | None = None
    measure: Measure | None = None
    from_law: Convex | None = None  # the regularizer that the law gives

    @classmethod
    def derive(cls, keyword: str, term: Term, x: Var, law: Law | None, assume: Assumptions) -> DualityChain:
        stated = Convex(term, x, assume)
        if law is None:
            stated.require_convex()
            if keyword in ("discount", "regularizer"):
                checks.require_least_at_zero(term, x, ConicEvaluator(assume.values))
            if keyword == "discount":
                _ = stated.conjugate  # now, while the case still holds all the rows' values
            return cls(keyword, stated)
        measure = Measure.of(keyword, stated)
        under_law = UnderLaw(measure.primal, law)
        regularizer = under_law.regularizer(
            variable(free_name("s", (p.name for p in assume.values)), (FEATURES,))
        )
        if term.has(atoms.Quantile):
            regularizer.require_convex()
            checks.require_least_at_zero(regularizer.term, regularizer.x, ConicEvaluator(assume.values))
        return cls(keyword, measure.stated, under_law, measure, regularizer)

    @property
    def regularizer(self) -> Convex:
        if self.from_law is not None:
            return self.from_law
        return self.stated if self.keyword == "regularizer" else self.stated.conjugate

    @property
    def discount(self) -> Convex:
        is_stated = self.from_law is None and self.keyword != "regularizer"
        return self.stated if is_stated else self.regularizer.conjugate

    def recheck(self, evaluator: ConicEvaluator) -> bool:
        """Whether the derivation holds at other values; raises if the statement is invalid there."""
        if self.under_law and self.measure:
            self.under_law.require_finite(evaluator)
            return self.measure.recheck(evaluator)
        if self.keyword in ("discount", "regularizer"):
            checks.require_least_at_zero(self.stated.term, self.stated.x, evaluator)
        return recheck_function(self.stated, evaluator)


def recheck_function(function: Convex, evaluator: ConicEvaluator) -> bool:
    function.require_convex(evaluator.parameters)
    return function.conjugate_agrees(evaluator.parameters)

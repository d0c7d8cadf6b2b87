"""A derivation as data: one record serves text, LaTeX and JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

import sympy as sp

from crc_compiler.symbolic.atoms.symbols import Term
from crc_compiler.symbolic.printing.forms import Defines


@dataclass(frozen=True)
class Step:
    """A sentence with `{}` for each term, and the formula that it leads to."""

    sentence: str
    terms: tuple[Term, ...] = ()
    gives: Term = None
    depth: int = 0


@dataclass
class StepLog:
    steps: list[Step] = field(default_factory=list)
    depth: int = 0

    def add(self, sentence: str, *terms: Term, gives: Term = None) -> None:
        self.steps.append(Step(sentence, terms, gives, self.depth))

    def nested(self) -> StepLog:
        """A log for a rule's inner steps, which count only if the rule succeeds."""
        return StepLog(depth=self.depth + 1)

    def conclude(self, inner: StepLog, sentence: str, *terms: Term, gives: Term) -> Term:
        self.add(sentence, *terms, gives=gives)
        self.steps += inner.steps
        return gives

    @staticmethod
    def equation(left: Term, right: Term) -> Term:
        return Defines(sp.S(left), sp.S(right))

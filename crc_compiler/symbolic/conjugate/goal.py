"""What a rule of conjugation is asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from crc_compiler.symbolic.atoms.symbols import Term, Var, shape, variable
from crc_compiler.symbolic.calculus.assumptions import Assumptions
from crc_compiler.symbolic.canonical.lowering import lower
from crc_compiler.symbolic.expressions.algebra import summands
from crc_compiler.symbolic.expressions.complexity import ordered
from crc_compiler.symbolic.printing.steps import StepLog
from crc_compiler.symbolic.verify.checks import Refusal
from crc_compiler.symbolic.verify.convexity import require_convex


@dataclass(frozen=True)
class Goal:
    """The conjugate of `f`, a function of x, at the variable y."""

    f: Term
    x: Var
    y: Var
    assume: Assumptions
    log: StepLog
    solve: Callable[[Goal], Term]  # applies the rules
    counter: Iterator[int] = field(default_factory=count)  # of goals, shared by a whole derivation

    @property
    def parts(self) -> list[Term]:
        return ordered(summands(self.f))

    def is_convex(self, part: Term) -> bool:
        """A part of a convex sum need not be convex itself."""
        try:
            if lower(part, self.assume) is None:
                require_convex(part, self.x, self.assume.probe.parameters)
        except Refusal:
            return False
        return True

    def of(self, f: Term, log: StepLog, x: Var | None = None, at: Term = None) -> Term:
        """The conjugate of another function, perhaps of another variable, perhaps at another point."""
        x = self.x if x is None else x
        y = self.y if shape(x) == shape(self.y) else variable("v", shape(x))
        result = self.solve(replace(self, f=f, x=x, y=y, log=log))
        return result if at is None else result.xreplace({y: at})

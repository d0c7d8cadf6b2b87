"""A convex function together with its conjugate, and its way into a program."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

from crc_compiler.cones.form import ConeForm, Curve
from crc_compiler.convex import checks, rules
from crc_compiler.convex.assumptions import Assumptions
from crc_compiler.convex.implicit import Solving
from crc_compiler.convex.lowering import lower
from crc_compiler.convex.steps import Log
from crc_compiler.errors import SolveError
from crc_compiler.terms import heads as h
from crc_compiler.terms.evaluate import NotNumeric, Point
from crc_compiler.terms.presentation import free_name
from crc_compiler.terms.symbols import Term, Var, symbols, variable

_DUAL_NAMES = {"d": "s", "s": "d", "X": "Q", "Q": "X"}


class Route(Enum):
    CLOSED_FORM = "closed form"
    DUALITY = "conic duality"
    CUTS = "cuts"


@dataclass(eq=False)
class Convex:
    term: Term
    x: Var
    assume: Assumptions
    log: Log = field(default_factory=Log)  # how it was derived
    source: Convex | None = None  # the function whose conjugate it is

    @cached_property
    def conjugate(self) -> Convex:
        if self.source:
            return self.source
        taken = [symbol.name for symbol in symbols(self.term)] + [p.name for p in self.assume.values]
        y = variable(free_name([_DUAL_NAMES.get(self.x.name, "s")], taken), self.x.dims)
        goal = rules.Goal(self.term, self.x, y, self.assume, Log())
        derived = Convex(rules.conjugate(goal), y, self.assume, goal.log, self)
        if not derived.agrees(self.assume.probe.parameters):
            goal.log.steps.clear()
            derived.term = rules.by_definition(goal)
        return derived

    def agrees(self, parameters: Point) -> bool:
        """Whether the derived formula meets the definition of the conjugate, at these values."""
        if self.source is None or (isinstance(self.term, h.Conjugate) and self.term.args[2] == self.x):
            return True
        try:
            return checks.are_conjugate(
                self.source.term, self.source.x, self.term, self.x, Solving(parameters)
            )
        except (NotNumeric, SolveError):
            return False

    @cached_property
    def exact_form(self) -> ConeForm | None:
        return lower(self.term, self.assume)

    @property
    def proved(self) -> bool:
        """Whether convexity follows from rules, and not from sampling."""
        return self.exact_form is not None or (self.source is not None and self.source.proved)

    def require_convex(self) -> None:
        if not self.proved:
            checks.require_convex(self.term, self.x, Solving(self.assume.probe.parameters))

    @property
    def has_formula(self) -> bool:
        return not self.term.has(h.Conjugate, h.Opaque) and checks.is_explicit(self.term)

    @cached_property
    def lowered(self) -> tuple[Route, ConeForm]:
        if self.exact_form is not None:
            return Route.CLOSED_FORM if self.has_formula else Route.DUALITY, self.exact_form
        if self.source is not None and self.source.exact_form is not None:
            return Route.DUALITY, self.source.exact_form.dual(self.source.x, self.x)
        return Route.CUTS, lower(self.term, self.assume, tangents=True) or self.as_one_curve

    @cached_property
    def as_one_curve(self) -> ConeForm:
        """The function known by its values and subgradients alone."""
        t = variable("t")
        return ConeForm(t, (t,), curves=(Curve(t, self.x, self.term, self.x),))

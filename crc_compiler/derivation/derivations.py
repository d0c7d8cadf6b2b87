"""A checked spec, and its derivations at any values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.derivation import example_values, feature_space
from crc_compiler.derivation.cases import Bound, Case, Cases
from crc_compiler.derivation.chain import DualityChain, recheck_function
from crc_compiler.errors import BadValue, DataError, SpecError
from crc_compiler.language.binding import ParameterBinder, Setting, Values, mapping_parameters
from crc_compiler.language.checked import Statements
from crc_compiler.language.declarations import Declarations, prelude
from crc_compiler.language.elaborate import ROW_FIELDS
from crc_compiler.language.preconditions import Unmet
from crc_compiler.language.syntax import limits
from crc_compiler.language.syntax.parser import parse_spec
from crc_compiler.symbolic.atoms.symbols import (
    Term,
    Var,
    is_length,
    symbols,
)
from crc_compiler.symbolic.calculus.budget import within_time
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.risk.laws import Law
from crc_compiler.symbolic.risk.measures import Measure, on_densities
from crc_compiler.symbolic.verify import checks
from crc_compiler.symbolic.verify.checks import Refusal

SCALE = Var("row.scale")  # the factor on a row's residual that evens out the rows' variances
_ATTEMPTS = 30  # at invented values that make a valid spec


@lru_cache(maxsize=128)
def compile_model(text: str, file: str = "<spec>") -> Model:
    """The model of a spec's text. Equal texts share one, so a search over parameters derives it once."""
    try:
        return Model(text, Declarations.of(parse_spec(text, file), prelude()), file).checked()
    except RecursionError:
        raise SpecError("the spec nests too deeply; simplify it", text=text, file=file) from None


class Model(Statements):
    def __init__(self, text: str, declarations: Declarations, file: str, bare: bool = False):
        super().__init__(text, declarations, file, bare)
        noise = self.law.arguments if self.law else ()
        by_law = noise if self.uncertainty.keyword in ("risk", "divergence") else ()
        self._stated = stated = self.uncertainty.term
        if self.uncertainty.keyword == "divergence":
            self._stated = stated = on_densities(
                stated, self.uncertainty.x, self.uncertainty.x in self.elaborator.signed
            )
        self.chains = Cases([stated, *by_law], self._chain, DualityChain.recheck)
        self.measures = Cases([stated], self._measure, Measure.recheck)
        self.ranges = {
            name: example_values.range_of(p, self.elaborator.preconditions)
            for name, p in self.parameters.items()
        }
        self.losses, self.scaled_losses = (
            Cases([term], partial(self._convex_loss, term), recheck_function)
            for term in (self.loss.term, self.loss.term.xreplace({self.loss.x: SCALE * self.loss.x}))
        )
        self.error_inputs = {
            subject: Cases([variance], id, lambda *_: True).inputs
            for subject, variance in self.measured.items()
        }
        self.error_names = {
            subject: declarations.names_used(declarations.statements[f"measured {subject}"])
            for subject in self.measured
        }
        self.penalties = Cases([self.penalty.term], self._convex_penalty, recheck_function)
        self.laws = Cases(noise, self._specific_law, lambda *_: True)
        self.kernel_inputs = Cases(
            self.kernel.arguments.values() if self.kernel else (), id, lambda *_: True
        ).inputs
        self.lifts = {
            scaled: Cases(
                [*self.chains.terms, *self.kernel_inputs, *[feature_space.UNITS] * scaled],
                partial(self._lift, scaled),
                lambda *_: True,
            )
            for scaled in (False, True)
        }

    # Derivations

    def _specific_law(self, case: Case) -> Law | None:
        return self.law and type(self.law)(tuple(map(case.specific, self.law.arguments)))

    def _chain(self, case: Case) -> DualityChain:
        law = self._specific_law(case) if self.uncertainty.keyword in ("risk", "divergence") else None
        chain = DualityChain.derive(
            self.uncertainty.keyword, case.specific(self._stated), self.uncertainty.x, law, case
        )
        if self.kernel and self.kernel.in_feature_space:
            self._require_radial(chain.regularizer)
        return chain

    def _measure(self, case: Case) -> Measure:
        """The stated risk or divergence, apart from any law."""
        return Measure.of(
            self.uncertainty.keyword, Convex(case.specific(self._stated), self.uncertainty.x, case)
        )

    def _lift(self, scaled: bool, case: Case) -> feature_space.Lifted:
        assert self.kernel
        gamma, units = (
            case.specific(self.kernel.arguments["gamma"]),
            case.specific(feature_space.UNITS if scaled else sp.S.One),
        )
        return feature_space.lift(self._chain(case).regularizer, self.kernel.name, gamma, units)

    def _convex_loss(self, term: Term, case: Case) -> Convex:
        loss = Convex(case.specific(term), self.loss.x, case)
        loss.require_convex()
        far = case.along(loss.term, loss.x, np.array([-1e12, -1e9, -1e6, 1e6, 1e9, 1e12]))
        if far[0] < far[1] - 1e-3 or far[-1] < far[-2] - 1e-3:
            raise Refusal("falls without limit, so no model would be best; cut it off, as pos(…) does")
        return loss

    def _convex_penalty(self, case: Case) -> Convex:
        penalty = Convex(case.specific(self.penalty.term), self.penalty.x, case)
        penalty.require_convex()
        if self.kernel:
            self._require_radial(penalty)
        return penalty

    def _require_radial(self, function: Convex) -> None:
        if not feature_space.is_radial(function.term, function.x) or any(
            s.dims for s in symbols(function.term) if not s.serial
        ):
            raise Refusal("may use a vector in feature space only through its 2-norm, norm(…)")

    @property
    def lifts_discount(self) -> bool:
        kernel = self.kernel
        return bool(
            kernel
            and kernel.name in ("rbf", "laplacian")
            and not kernel.in_feature_space
            and self.uncertainty.term != 0
        )

    def derive(self, cases: Cases[Any], values: Values, need: Callable[[Any], Any] = id) -> Bound[Any]:
        """One statement's derivation at these values. Raises Unmet where it has none."""
        formula = self.penalty if cases is self.penalties else self.uncertainty
        if cases is self.losses or cases is self.scaled_losses:
            formula = self.loss
        try:
            bound = within_time(lambda: cases.at(values, need), limits.SECONDS_FOR_A_STATEMENT)
        except Refusal as refusal:
            raise Unmet(f"the {formula.keyword.split()[-1]} {refusal}", formula.place, refusal.cell) from None
        if bound is None:
            raise formula.place.error(
                f"this took more than {limits.SECONDS_FOR_A_STATEMENT} s to check and derive; simplify it, "
                "for example by writing many like parts as one vector or matrix"
            )
        return bound

    # Values

    def binder(self, given: Mapping[str, Any], setting: Setting, invent: Any = None) -> ParameterBinder:
        return ParameterBinder(
            self.parameters | mapping_parameters(self.elaborator), self.elaborator, given, setting, invent
        )

    @property
    def inputs(self) -> list[Var]:
        """The symbols that training needs."""
        parts = (self.chains, self.losses, self.penalties)
        ranged = [
            s
            for term, _ in self.elaborator.preconditions.ranges
            for s in symbols(term)
            if s.name in self.parameters
        ]
        found = [Var("C"), *(s for cases in parts for s in cases.inputs), *self.kernel_inputs]
        elsewhere = [*self.laws.inputs, *(s for inputs in self.error_inputs.values() for s in inputs)]
        return list(dict.fromkeys(found + [s for s in ranged if s not in elsewhere]))

    @property
    def varying(self) -> set[str]:
        """The names whose values may differ by row or by class."""
        return {name for name, parameter in self.parameters.items() if parameter.per} | set(ROW_FIELDS)

    @cached_property
    def of_errors_alone(self) -> set[str]:
        """The names that only the `measured` statements use."""
        statements = self.declarations.statements.items()
        others = [self.declarations.names_used(s) for key, s in statements if not key.startswith("measured")]
        return set().union(*self.error_names.values()).difference(*others)

    @property
    def noise_statistics(self) -> list[str]:
        """The `data.*` that a fit keeps for guarantees and stress tests, should only the noise law
        use them.
        """
        noise = self.declarations.statements.get("noise")
        used = self.declarations.names_used(noise) if noise else set()
        return [name for name in ("data.rows", "data.std", "data.cov") if name in used]

    def example(self, given: Mapping[str, Any], attempt: int = 0) -> Values:
        """Values for showing and checking the spec without data: the defaults, and invented ones
        for the rest.
        """

        def bind(numbers: example_values.Numbers, assumptions: bool = False) -> Values:
            binder = self.binder(given, Setting(), lambda parameter: numbers[parameter.name])
            binder.invented_data = data
            return binder.bind(self.named, assumptions)

        numbers, data = example_values.invented(self.ranges, attempt), {}
        if self.elaborator.preconditions.assumed:
            numbers = example_values.meeting(self.elaborator.preconditions, self.ranges, numbers, bind)
        values = bind(numbers)
        if data := example_values.data_in_domain(self.uncertainty.term, self.uncertainty.x, values):
            values = bind(numbers)
        try:
            return bind(numbers, assumptions=True) if self.elaborator.preconditions.assumed else values
        except Unmet as fault:
            if given or all(p.default is not None for p in self.parameters.values()):
                raise
            ranges = ", ".join(f"{name}: {kind}" for name, kind in self.ranges.items() if name != "C")
            raise Unmet(
                f"no values were found that meet the assumptions within the types ({ranges}); correct the "
                "assumption, or widen a type, as types= and --type do for an expression",
                fault.place,
            ) from None

    @property
    def named(self) -> list[Var]:
        """Every symbol that the spec declares or uses."""
        return [
            *(parameter.symbol for parameter in self.parameters.values()),
            *self.inputs,
            *self.laws.inputs,
            *(symbol for inputs in self.error_inputs.values() for symbol in inputs),
        ]

    def derivable(self, given: Mapping[str, Any]) -> Values:
        """Example values at which every statement derives. Invented ones get several tries."""
        faults = []
        parts: list[Cases[Any]] = [self.chains, self.losses, self.penalties]
        if self.bare:
            parts = [self.measures if self.uncertainty.keyword in ("risk", "divergence") else self.chains]
        parts += [self.lifts[False]] * self.lifts_discount
        open_ended = any(p.default is None and p.name not in given for p in self.parameters.values())
        attempts = range(_ATTEMPTS if open_ended else 1)
        # Values at which a bare function is nowhere finite say nothing of it, so they are the last resort.
        for attempt, choosy in [
            *((n, self.bare and open_ended) for n in attempts),
            *[(0, False)] * self.bare,
        ]:
            try:
                values = self.example(given, attempt)
                if choosy and self.seems_improper(values):
                    continue
                for cases in parts:
                    self.derive(cases, values)
                return values
            except Unmet as fault:
                faults.append(fault)
        raise faults[0]

    def seems_improper(self, values: Values) -> bool:
        lengths = {Var(name, positive=True): v for name, v in values.items() if is_length(name)}
        point = {symbol: values[symbol.name] for symbol in self.chains.inputs} | lengths
        return checks.seems_improper(self.uncertainty.term, self.uncertainty.x, ConicEvaluator(point))

    def generic(self, given: Mapping[str, Any]) -> Values:
        """Like `derivable`, but a default of 0 or inf gives way to an ordinary number, so that its
        symbol shows.
        """
        values = self.derivable(given)
        scalars = (
            s.name
            for s in self.chains.inputs
            if not s.dims and s.name in self.parameters and s.name not in given
        )
        if edges := {
            name: 0.7 for name in scalars if values[name].size == 1 and values[name].item() in (0, np.inf)
        }:
            with suppress(Unmet):
                return self.derivable({**given, **edges})
        return values

    def checked(self) -> Model:
        for symbol in (s for s in (*self.penalties.inputs, *self.kernel_inputs) if s.name in self.varying):
            place = (
                self.penalty.place
                if symbol in self.penalties.inputs
                else self.declarations.statements["kernel"].place
            )
            raise place.error(
                f"this is one for all rows, so it cannot use '{symbol.name}', which differs by row"
            )
        for parameter in (p for p in self.parameters.values() if p.per == "class" and self.regression):
            raise (parameter.place or self._start).error("a regression has no classes; write 'per row'")
        for subject, inputs in self.error_inputs.items():
            for name in (s.name for s in inputs if s.name in self.parameters):
                if self.parameters[name].per == "class":
                    raise self.declarations.statements[f"measured {subject}"].place.error(
                        f"a new row's class is unknown, so its errors cannot use '{name}'; write 'per row'"
                    )
        try:
            self.derivable({})
        except Unmet as fault:
            raise (fault.place or self._start).error(str(fault)) from None
        return self


@contextmanager
def blaming_values() -> Iterator[None]:
    """The spec has passed its checks, so what fails now is due to the values given."""
    try:
        yield
    except Unmet as fault:
        where = fault.place and f" ({fault.place.source.file}, line {fault.place.line})"
        message, cell = f"{fault}{where or ''}", fault.cell
        if cell is None:
            raise DataError(message) from None
        raise BadValue(message, message.replace(cell.phrase, ""), cell.name, cell.row, cell.entry) from None

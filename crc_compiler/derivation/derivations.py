"""What can be derived from a checked spec. Each part is derived when it is first asked for."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, overload

import numpy as np
import sympy as sp

from crc_compiler.derivation import feature_space
from crc_compiler.derivation.cases import Case, Cases
from crc_compiler.derivation.chain import DualityChain, recheck_function
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.stated import CheckedFunction, StatedFunction
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, Var, symbols
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.risk.laws import Law
from crc_compiler.symbolic.risk.measures import Measure, on_densities
from crc_compiler.symbolic.verify.checks import Refusal

SCALE = Var("row.scale")  # the factor on a row's residual that evens out the rows' variances


class Derivations:
    """Those of one stated function: its `chains` of duals, and a risk's `measures` apart from any law."""

    def __init__(self, checked: CheckedFunction, law_arguments: tuple[Term, ...] = ()):
        self._stated = stated = checked.uncertainty
        self._term = _whole_term(checked, stated)
        self.chains = Cases(stated, [self._term, *law_arguments], self._chain, DualityChain.recheck)
        self.measures = Cases(stated, [self._term], partial(_measure, stated, self._term), Measure.recheck)

    @property
    def required(self) -> list[Cases[Any]]:
        """Those that must succeed for the text to be valid."""
        return [self.measures if self._stated.is_random else self.chains]

    def _chain(self, case: Case, law: Law | None = None) -> DualityChain:
        return DualityChain.derive(self._stated.keyword, case.specific(self._term), self._stated.x, law, case)


class SpecDerivations(Derivations):
    """Also those of a spec's other statements. `lifts` goes by whether the features are standardised."""

    def __init__(self, spec: CheckedSpec):
        super().__init__(spec, spec.risk_law_arguments)
        self._spec, loss = spec, spec.loss
        self.losses, self.scaled_losses = (
            Cases(loss, [term], partial(self._loss, term), recheck_function)
            for term in (loss.term, loss.term.xreplace({loss.x: SCALE * loss.x}))
        )
        self.penalties = Cases(spec.penalty, [spec.penalty.term], self._penalty, recheck_function)
        self.laws = Cases(spec.uncertainty, spec.law.arguments if spec.law else (), self._law, _always)
        self.risks_over: Cases[Measure] | None = None
        if stated := spec.risk_over:
            term = _whole_term(spec, stated)
            self.risks_over = Cases(stated, [term], partial(_monotone_measure, stated, term), Measure.recheck)
        self.lifts = {
            scaled: Cases(
                spec.uncertainty,
                [*self.chains.terms, *spec.kernel_inputs, units],
                partial(self._lift, units),
                _always,
            )
            for scaled, units in ((False, sp.S.One), (True, feature_space.UNITS))
        }

    @property
    def required(self) -> list[Cases[Any]]:
        required: list[Cases[Any]] = [self.chains, self.losses, self.penalties]
        if self._spec.lifts_discount:
            required.append(self.lifts[False])
        return required + ([self.risks_over] if self.risks_over else [])

    def _law(self, case: Case) -> Law | None:
        law = self._spec.law
        return law and type(law)(tuple(map(case.specific, law.arguments)))

    def _chain(self, case: Case, law: Law | None = None) -> DualityChain:
        chain = super()._chain(case, self._law(case) if self._stated.is_random else None)
        if self._spec.in_feature_space:
            stated = chain.stated
            if not feature_space.is_basis_free(stated.term, stated.x):
                raise Refusal(
                    "must not depend on the basis of the feature space; build it from norm, dot, quad and "
                    "mahalanobis of its argument, row.x and data.cov"
                )
        elif self._spec.kernel and self._spec.kernel.in_feature_space:
            _require_radial(chain.regularizer)
        return chain

    def _lift(self, units: Term, case: Case) -> feature_space.Lifted:
        kernel = self._spec.kernel
        assert kernel
        gamma, units = case.specific(kernel.arguments["gamma"]), case.specific(units)
        return feature_space.lift(self._chain(case).regularizer, kernel.name, gamma, units)

    def _loss(self, term: Term, case: Case) -> Convex:
        loss = Convex(case.specific(term), self._spec.loss.x, case)
        loss.require_convex()
        far = case.along(loss.term, loss.x, np.array([-1e12, -1e9, -1e6, 1e6, 1e9, 1e12]))
        if far[0] < far[1] - 1e-3 or far[-1] < far[-2] - 1e-3:
            raise Refusal("falls without limit, so no model would be best; cut it off, as pos(…) does")
        return loss

    def _penalty(self, case: Case) -> Convex:
        penalty = Convex(case.specific(self._spec.penalty.term), self._spec.penalty.x, case)
        penalty.require_convex()
        if self._spec.kernel:
            _require_radial(penalty)
        return penalty


@overload
def derive(checked: CheckedSpec) -> SpecDerivations: ...
@overload
def derive(checked: CheckedFunction) -> Derivations: ...
def derive(checked: CheckedFunction) -> Derivations:
    """The derivations, which all users of this text share. So a search over parameters derives once."""
    return _shared(checked)


@lru_cache(maxsize=256)
def _shared(checked: CheckedFunction) -> Derivations:
    return SpecDerivations(checked) if isinstance(checked, CheckedSpec) else Derivations(checked)


def _whole_term(checked: CheckedFunction, stated: StatedFunction) -> Term:
    """A divergence gains the constraints of a density."""
    if stated.keyword != "divergence":
        return stated.term
    return on_densities(stated.term, stated.x, stated.x in checked.elaborator.signed)


def _measure(stated: StatedFunction, term: Term, case: Case) -> Measure:
    return Measure.of(stated.keyword, Convex(case.specific(term), stated.x, case))


def _monotone_measure(stated: StatedFunction, term: Term, case: Case) -> Measure:
    if term.has(atoms.Quantile):
        raise Refusal("holds a quantile, which is not convex, so no fit could be certified; use cvar")
    if not (measure := _measure(stated, term, case)).monotone:
        raise Refusal(
            "is not monotone: it can rise when a loss falls, so the fit would not be convex; use a monotone "
            "one, such as cvar, or for the mean plus a deviation the ball indicator(stdev(Q) <= r)"
        )
    return measure


def _always(*_: Any) -> bool:
    return True


def _require_radial(function: Convex) -> None:
    has_vectors = any(symbol.dims for symbol in symbols(function.term) if not symbol.serial)
    if has_vectors or not feature_space.is_radial(function.term, function.x):
        raise Refusal("may use a vector in feature space only through its 2-norm, norm(…)")

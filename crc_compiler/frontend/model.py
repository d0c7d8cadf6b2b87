"""A checked spec: its statements as terms, and their derivations at any values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.convex import checks
from crc_compiler.convex.checks import Refusal
from crc_compiler.convex.function import Convex
from crc_compiler.errors import DataError, SpecError, did_you_mean
from crc_compiler.frontend import kernels
from crc_compiler.frontend.cases import Bound, Case, Cases
from crc_compiler.frontend.chain import Chain, recheck_function, recheck_measure, require_measure
from crc_compiler.frontend.declarations import Declarations, prelude
from crc_compiler.frontend.demands import Unmet
from crc_compiler.frontend.elaborate import DATA, Elaborator, parameter_symbol
from crc_compiler.frontend.parameters import Binder, Parameter, Setting, Values, mapping_parameters
from crc_compiler.risk.laws import LAWS, Law
from crc_compiler.risk.measures import on_densities
from crc_compiler.syntax import tree
from crc_compiler.syntax.parser import parse_spec
from crc_compiler.terms import heads as h
from crc_compiler.terms.symbols import (
    FEATURES,
    OUTCOMES,
    Term,
    Var,
    is_random,
    shape,
    subterms,
    symbols,
    variable,
)


@dataclass(frozen=True)
class Formula:
    keyword: str
    term: Term
    x: Var
    place: tree.Place


@lru_cache(maxsize=128)
def compile_model(text: str, file: str = "<spec>") -> Model:
    """The model of a spec's text. Equal texts share one, so a search over parameters derives it once."""
    try:
        return Model(text, Declarations.of(parse_spec(text, file), prelude()), file).checked()
    except RecursionError:
        raise SpecError("the spec nests too deeply; simplify it", text=text, file=file) from None


class Model:
    def __init__(self, text: str, declarations: Declarations, file: str):
        self.text, self.file, self.declarations = text, file, declarations
        self._start = tree.Place(tree.Source(text, file), 1, 1)
        self.elaborator = Elaborator(declarations)
        statements: dict[str, Any] = declarations.statements
        self.law = self._law(statements["noise"]) if "noise" in statements else None
        self.fear = self._fear(statements.get("fear"))
        self.regression = "classify" in statements and statements["classify"].keyword == "regress"
        self.loss = self._loss(statements.get("classify"))
        self.b = variable("b")
        self.penalty = self._penalty(statements.get("penalty"))
        self.intercept = self._switch(statements["intercept"]) if "intercept" in statements else True
        self.kernel = self._kernel(statements["kernel"]) if "kernel" in statements else None
        self.parameters = {"C": Parameter(Var("C"), "positive", None, tree.Number(self._start, Fraction(1)))}
        for name, param in declarations.params.items():
            kind = param.type.name if param.type else "real"
            self.parameters[name] = Parameter(
                parameter_symbol(name, kind), kind, param.per and param.per.name, param.default, param.place
            )

        noise = self.law.arguments if self.law else ()
        by_law = noise if self.fear.keyword in ("risk", "divergence") else ()
        self.chains = Cases([self.fear.term, *by_law], self._chain, Chain.recheck)
        self.measures = Cases([self.fear.term], self._measure, partial(recheck_measure, self.fear.keyword))
        self.losses = Cases([self.loss.term], self._convex_loss, recheck_function)
        self.penalties = Cases(
            [self.penalty.term], self._convex_penalty, lambda r, at: r.proved or self._sampled(r, at)
        )
        self.laws = Cases(noise, self._specific_law, lambda *_: True)
        self.kernel_inputs = Cases(
            self.kernel.arguments.values() if self.kernel else (), id, lambda *_: True
        ).inputs
        self.lifts = {
            scaled: Cases(
                [*self.chains.terms, *self.kernel_inputs, *[kernels.UNITS] * scaled],
                partial(self._lift, scaled),
                lambda *_: True,
            )
            for scaled in (False, True)
        }

    # Statements

    def _fear(self, statement: tree.Definition | None) -> Formula:
        if statement is None:
            return Formula("regularizer", sp.S.Zero, variable("s", (FEATURES,)), self._start)
        random = statement.keyword in ("risk", "divergence")
        if random and not self.law:
            raise statement.place.error(
                f"a {statement.keyword} needs a noise law; add a line such as 'noise ~ gaussian(Sigma)'"
            )
        x = variable(
            statement.arguments[0],
            () if statement.keyword == "scalar function" else (OUTCOMES if random else FEATURES,),
        )
        return self._formula(statement.keyword, statement.body, {x.name: x}, statement.body.place)

    def _formula(
        self, keyword: str, body: tree.Node, arguments: dict[str, Var], place: tree.Place
    ) -> Formula:
        term = self.elaborator.term(body, arguments)
        if shape(term):
            wrap = "E[…]" if is_random(term) else "sum(…) or norm(…)"
            raise place.error(
                f"the {keyword} must be one number, but this has one for each entry; wrap it in {wrap}"
            )
        x = next(iter(arguments.values()))
        if not x.dims and any(shape(part) and x in symbols(part) for part in subterms(term)):
            raise place.error(f"'{x.name}' is one number here, so it cannot be combined with a vector")
        return Formula(keyword, term, x, place)

    def _loss(self, statement: tree.Choice | None) -> Formula:
        body = statement.body if statement else tree.Name(self._start, "hinge")
        if not isinstance(body, tree.Name | tree.Call):
            raise body.place.error("name a loss here, such as 'hinge', or define your own with 'let'")
        name, declarations = body.name, self.declarations
        if name not in declarations.lets and statement:
            other = (
                ("absolute", "squared", "eps_insensitive", "pinball", "huber")
                if not self.regression
                else ("hinge", "squared_hinge")
            )
            if name in other:
                raise body.place.error(
                    f"'{name}' is a loss for '{'classify' if self.regression else 'regress'}'"
                )
            if self.regression and f"{name}_regression" in prelude().lets:
                name += "_regression"
        x = variable("r" if self.regression else "m")
        extra = body.arguments if isinstance(body, tree.Call) else ()
        owner = declarations.owner(name)
        if owner and name in owner.lets and len(wanted := owner.lets[name].arguments[1:]) != len(extra):
            raise body.place.error(
                f"write this loss as {body.name}" + f"({', '.join(wanted)})" * bool(wanted)
            )
        call = tree.Call(body.place, name, (tree.Name(body.place, "loss argument"), *extra))
        (declarations if statement else prelude()).check_names(call, frozenset(["loss argument"]))
        if not statement:
            return Formula("loss", Elaborator(prelude()).term(call, {"loss argument": x}), x, body.place)
        return self._formula("loss", call, {"loss argument": x}, body.place)

    def _penalty(self, statement: tree.Definition | None) -> Formula:
        w = variable("w", (FEATURES,))
        if statement is None:
            return Formula("penalty", h.Norm(w, 2) ** 2 / 2, w, self._start)
        return self._formula(
            "penalty",
            statement.body,
            dict(zip(statement.arguments, (w, self.b), strict=False)),
            statement.body.place,
        )

    def _switch(self, statement: tree.Choice) -> bool:
        if not isinstance(statement.body, tree.Name) or statement.body.name.lower() not in ("true", "false"):
            raise statement.body.place.error("write 'intercept true' or 'intercept false'")
        return statement.body.name.lower() == "true"

    def _option(
        self, body: tree.Node, what: str, known: Mapping[str, Any]
    ) -> tuple[str, tuple[tree.Node, ...]]:
        name = body.name if isinstance(body, tree.Name | tree.Call) else ""
        if name not in known:
            raise body.place.error(
                f"unknown {what} '{name}'"
                + (did_you_mean(name, known) or f"; choose from {', '.join(known)}")
            )
        return name, body.arguments if isinstance(body, tree.Call) else ()

    def _arguments(self, nodes: Sequence[tree.Node], kinds: Sequence[str]) -> tuple[Term, ...]:
        for node in nodes:
            self.declarations.check_names(node)
        terms = tuple(
            self.elaborator.expect(self.elaborator.term(n), k, n.place)
            for n, k in zip(nodes, kinds, strict=False)
        )
        for term, node, kind in zip(terms, nodes, kinds, strict=False):
            if kind in ("positive", "nonnegative"):
                self.elaborator.expect(term, "number", node.place)
            elif shape(term):
                self.elaborator.agree(
                    [shape(term)[-1], shape(terms[0])[0] if kind == "probabilities" else FEATURES], node.place
                )
        return terms

    def _law(self, statement: tree.Choice) -> Law:
        name, nodes = self._option(statement.body, "noise law", LAWS)
        kinds = LAWS[name].signature
        if not len(kinds) - (name == "samples") <= len(nodes) <= len(kinds):
            form = {"student": "nu, Sigma", "samples": "D) or samples(D, p"}.get(
                name, "Sigma" if kinds[0] == "covariance" else "h"
            )
            raise statement.body.place.error(f"write this law as {name}({form})")
        return LAWS[name](self._arguments(nodes, kinds))

    def _kernel(self, statement: tree.Choice) -> kernels.Kernel:
        name, nodes = self._option(statement.body, "kernel", kernels.KERNELS)
        slots = kernels.KERNELS[name]
        if len(nodes) > len(slots):
            raise statement.body.place.error(
                f"write this kernel as {name}" + f"({', '.join(s[0] for s in slots)})" * bool(slots)
            )
        given = self._arguments(nodes, [kind for _, kind, _ in slots])
        arguments = {slot[0]: given[i] if i < len(given) else slot[2] for i, slot in enumerate(slots)}
        if name in ("polynomial", "precomputed") and not statement.in_feature_space and self.fear.term != 0:
            raise statement.place.error(
                f"no discount in input space can be carried through a {name} kernel; "
                "add 'in feature space', or use rbf or laplacian"
            )
        return kernels.Kernel(name, arguments, statement.in_feature_space)

    # Derivations

    def _specific_law(self, case: Case) -> Law | None:
        return self.law and type(self.law)(tuple(map(case.specific, self.law.arguments)))

    def _chain(self, case: Case) -> Chain:
        law = self._specific_law(case) if self.fear.keyword in ("risk", "divergence") else None
        chain = Chain.derive(self.fear.keyword, case.specific(self.fear.term), self.fear.x, law, case)
        if self.kernel and self.kernel.in_feature_space:
            self._require_radial(chain.regularizer)
        return chain

    def _measure(self, case: Case) -> Convex:
        """The stated risk or divergence, apart from any law."""
        term, x = case.specific(self.fear.term), self.fear.x
        stated = Convex(on_densities(term, x) if self.fear.keyword == "divergence" else term, x, case)
        require_measure(self.fear.keyword, stated)
        return stated

    def _lift(self, scaled: bool, case: Case) -> kernels.Lifted:
        assert self.kernel
        gamma, units = (
            case.specific(self.kernel.arguments["gamma"]),
            case.specific(kernels.UNITS if scaled else sp.S.One),
        )
        return kernels.lift(self._chain(case).regularizer, self.kernel.name, gamma, units)

    def _convex_loss(self, case: Case) -> Convex:
        loss = Convex(case.specific(self.loss.term), self.loss.x, case)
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

    def _sampled(self, function: Convex, evaluator: Any) -> bool:
        checks.require_convex(function.term, function.x, evaluator)
        return True

    def _require_radial(self, function: Convex) -> None:
        if not kernels.is_radial(function.term, function.x) or any(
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
            and self.fear.term != 0
        )

    def derive(self, cases: Cases[Any], values: Values, need: Callable[[Any], Any] = id) -> Bound[Any]:
        """One statement's derivation at these values. Raises Unmet where it has none."""
        formula = (
            self.loss if cases is self.losses else self.penalty if cases is self.penalties else self.fear
        )
        try:
            return cases.at(values, need)
        except Refusal as refusal:
            raise Unmet(f"the {formula.keyword.split()[-1]} {refusal}", formula.place) from None

    # Values

    def binder(self, given: Mapping[str, Any], setting: Setting, invent: Any = None) -> Binder:
        return Binder(
            self.parameters | mapping_parameters(self.elaborator), self.elaborator, given, setting, invent
        )

    @property
    def inputs(self) -> list[Var]:
        """The symbols that training needs."""
        parts = (self.chains, self.losses, self.penalties)
        ranged = [
            s
            for term, _ in self.elaborator.demands.ranges
            for s in symbols(term)
            if s.name in self.parameters
        ]
        found = [Var("C"), *(s for cases in parts for s in cases.inputs), *self.kernel_inputs]
        return list(dict.fromkeys(found + [s for s in ranged if s not in self.laws.inputs]))

    @property
    def noise_statistics(self) -> list[str]:
        """The `data.*` that a fit keeps for guarantees and stress tests, should only the noise law use them."""
        fields = (name for name in ("data.rows", "data.std", "data.cov") if name in self.text)
        return list(fields) if self.law else []

    def example(self, given: Mapping[str, Any], attempt: int = 0) -> Values:
        """Values for showing and checking the spec without data: the defaults, and invented ones for the rest."""
        order = list(self.parameters)

        def invent(parameter: Parameter) -> float:
            rank = order.index(parameter.name) * (1, -1)[attempt % 2] % len(order)
            if (
                parameter.type == "probability"
                or (parameter.symbol, "probability") in self.elaborator.demands.ranges
            ):
                return 0.95 - 0.4 / (2 + rank)
            return (2.3 + 0.37 * rank) * (1, 0.1, 10)[attempt // 2]

        declared = [parameter.symbol for parameter in self.parameters.values()]
        return self.binder(given, Setting(), invent).bind([*declared, *self.inputs, *self.laws.inputs])

    def derivable(self, given: Mapping[str, Any]) -> Values:
        """Example values at which every statement derives. Invented ones get several tries."""
        faults = []
        open_ended = any(p.default is None and p.name not in given for p in self.parameters.values())
        for attempt in range(6 if open_ended else 1):
            try:
                values = self.example(given, attempt)
                for cases in (
                    self.chains,
                    self.losses,
                    self.penalties,
                    *[self.lifts[False]] * self.lifts_discount,
                ):
                    self.derive(cases, values)
                return values
            except Unmet as fault:
                faults.append(fault)
        raise faults[0]

    def generic(self, given: Mapping[str, Any]) -> Values:
        """Like `derivable`, but a default of 0 or inf gives way to an ordinary number, so that its symbol shows."""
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
        varying = {name for name, p in self.parameters.items() if p.per} | {DATA["x"].name}
        for symbol in (s for s in (*self.penalties.inputs, *self.kernel_inputs) if s.name in varying):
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
        raise DataError(f"{fault}{where or ''}") from None

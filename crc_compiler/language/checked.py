"""A spec's statements as terms, with the defaults for those that it leaves out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy as sp

from crc_compiler.derivation import feature_space
from crc_compiler.errors import did_you_mean
from crc_compiler.language.binding import Parameter
from crc_compiler.language.declarations import Declarations, prelude
from crc_compiler.language.elaborate import Elaborator, parameter_symbol
from crc_compiler.language.syntax import tree
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import (
    DIMENSION,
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
from crc_compiler.symbolic.risk.laws import LAWS, Law

_MEASURED = ("measured x", "measured y")


@dataclass(frozen=True)
class StatedFunction:
    keyword: str
    term: Term
    x: Var
    place: tree.Place


class Statements:
    """`measured` holds the variance of the errors of "x" and of "y", as far as they are stated."""

    def __init__(self, text: str, declarations: Declarations, file: str, bare: bool = False):
        """`bare` marks one expression on its own, which states no model to train."""
        self.text, self.file, self.declarations, self.bare = text, file, declarations, bare
        self._start = tree.Place(tree.Source(text, file), 1, 1)
        self.elaborator = Elaborator(declarations)
        statements: dict[str, Any] = declarations.statements
        self.law = self._law(statements["noise"]) if "noise" in statements else None
        self._in_kernel = "kernel" in statements and statements["kernel"]
        self.uncertainty = self._uncertainty(statements.get("uncertainty"))
        self.regression = "classify" in statements and statements["classify"].keyword == "regress"
        self.loss = self._loss(statements.get("classify"))
        self.b = variable("b")
        self.penalty = self._penalty(statements.get("penalty"))
        self.intercept = self._switch(statements["intercept"]) if "intercept" in statements else True
        self.kernel = self._kernel(statements["kernel"]) if "kernel" in statements else None
        self.measured = {key[-1]: self._variance(statements[key]) for key in _MEASURED if key in statements}
        self.parameters = {"C": Parameter(Var("C"), "positive", None, tree.Number(self._start, Fraction(1)))}
        for name, param in declarations.params.items():
            kind = param.type.name if param.type else "real"
            self.parameters[name] = Parameter(
                parameter_symbol(name, kind),
                kind,
                param.per.name if param.per else None,
                param.default,
                param.place,
                param.inferred,
                param.columns,
            )

    def _uncertainty(self, statement: tree.Definition | None) -> StatedFunction:
        if statement is None:
            return StatedFunction("regularizer", sp.S.Zero, variable("s", (FEATURES,)), self._start)
        random = statement.keyword in ("risk", "divergence")
        length = DIMENSION if self._in_kernel and self._in_kernel.in_feature_space else FEATURES
        if random and not self.law and not self.bare:
            raise statement.place.error(
                f"a {statement.keyword} needs a noise law; add a line such as 'noise ~ gaussian(Sigma)'"
            )
        x = variable(
            statement.arguments[0],
            () if statement.keyword == "scalar function" else (OUTCOMES if random else length,),
        )
        return self._formula(statement.keyword, statement.body, {x.name: x}, statement.body.place)

    def _formula(
        self, keyword: str, body: tree.Node, arguments: dict[str, Var], place: tree.Place
    ) -> StatedFunction:
        term = self.elaborator.term(body, arguments)
        if shape(term):
            wrap = "E[…]" if is_random(term) else "sum(…) or norm(…)"
            raise place.error(
                f"the {keyword} must be one number, but this has one for each entry; wrap it in {wrap}"
            )
        x = next(iter(arguments.values()))
        if x in self.elaborator.signed and keyword != "divergence":
            raise self.elaborator.signed[x].error(f"'{x.name}' may be negative already; remove this")
        if not x.dims and any(shape(part) and x in symbols(part) for part in subterms(term)):
            raise place.error(f"'{x.name}' is one number here, so it cannot be combined with a vector")
        return StatedFunction(keyword, term, x, place)

    def _loss(self, statement: tree.Choice | None) -> StatedFunction:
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
            return StatedFunction(
                "loss", Elaborator(prelude()).term(call, {"loss argument": x}), x, body.place
            )
        return self._formula("loss", call, {"loss argument": x}, body.place)

    def _penalty(self, statement: tree.Definition | None) -> StatedFunction:
        w = variable("w", (DIMENSION if self._in_kernel else FEATURES,))
        if statement is None:
            return StatedFunction("penalty", atoms.Norm(w, 2) ** 2 / 2, w, self._start)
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

    @property
    def is_linear(self) -> bool:
        """Whether the score is linear in the features."""
        return self.kernel is None or self.kernel.name == "linear"

    def _variance(self, statement: tree.Measured) -> Term:
        error, of_target = statement.place.error, statement.keyword == "measured y"
        if of_target and not self.regression:
            raise error("a label has no error bar; remove this, or add a line such as 'regress squared'")
        if of_target and not self.is_linear:
            raise error(
                "a kernel's residuals do not show the scatter, so it cannot take 'measured y'; "
                "remove this, and weight the rows instead"
            )
        if self.kernel and self.kernel.name == "precomputed":
            raise error("a precomputed kernel has no features to estimate; remove this, or name the kernel")
        if (law := statement.body) is None:
            return sp.S.Zero
        if not (isinstance(law, tree.Call) and law.name == "gaussian" and len(law.arguments) == 1):
            raise law.place.error(
                f"write this as '{statement.keyword} ~ gaussian(sd^2)'; only the errors' variance counts"
            )
        if "row.cov" in self.declarations.names_used(law):
            raise law.place.error("row.cov follows from the errors, so they cannot depend on it")
        (variance,) = self._arguments(law.arguments, ["covariance"])
        if of_target and shape(variance):
            raise law.place.error("a target has one variance; declare its error bar 'nonnegative per row'")
        return variance

    def _kernel(self, statement: tree.Choice) -> feature_space.Kernel:
        name, nodes = self._option(statement.body, "kernel", feature_space.KERNELS)
        slots = feature_space.KERNELS[name]
        if len(nodes) > len(slots):
            raise statement.body.place.error(
                f"write this kernel as {name}" + f"({', '.join(s[0] for s in slots)})" * bool(slots)
            )
        given = self._arguments(nodes, [kind for _, kind, _ in slots])
        arguments = {slot[0]: given[i] if i < len(given) else slot[2] for i, slot in enumerate(slots)}
        if (
            name in ("polynomial", "precomputed")
            and not statement.in_feature_space
            and self.uncertainty.term != 0
        ):
            raise statement.place.error(
                f"no discount in input space can be carried through a {name} kernel; "
                "add 'in feature space', or use rbf or laplacian"
            )
        return feature_space.Kernel(name, arguments, statement.in_feature_space)

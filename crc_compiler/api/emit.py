"""A spec as a Python module that needs only numpy, scipy and cvxpy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler.api import bundle
from crc_compiler.api.standalone import rising_sides
from crc_compiler.atoms.symbols import FEATURES, Literal, Term, Var, shape, symbols, variable
from crc_compiler.cones.form import ConeForm
from crc_compiler.cones.to_source import Printer, Unprintable, numbers, string
from crc_compiler.convex.function import Convex
from crc_compiler.convex.lowering import lower
from crc_compiler.errors import DataError, SolveError
from crc_compiler.frontend.cases import Bound
from crc_compiler.frontend.demands import Demands
from crc_compiler.frontend.elaborate import DATA, Elaborator
from crc_compiler.frontend.model import Model, compile_model
from crc_compiler.frontend.parameters import Parameter, Values, mapping_parameters
from crc_compiler.problem.task import is_even
from crc_compiler.risk.laws import Student
from crc_compiler.syntax import tree
from crc_compiler.syntax.parser import parse_expression
from crc_compiler.terms.evaluate import Evaluator
from crc_compiler.terms.printing import text

_HEADER = '''"""A model emitted by crc-compiler. It needs only numpy, scipy and cvxpy.

    regularizer(s, **params) -> (expression, constraints)         g(s), for any cvxpy model
    build(X, y, sample_weight=None, **params) -> (problem, w, b)  the training program
    fit(X, y, sample_weight=None, **params)                       has w, b, objective and predict(X)

The formulas hold under the conditions that each function states first; other values raise ValueError.
Every array has a leading axis by row, of length 1 where all rows share it.
"""'''
_INSTEAD = "so it cannot be written as a stand-alone program; use spec.estimator().fit or crc fit"


def emit(spec: Model, given: Mapping[str, Any]) -> str:
    if spec.measured:
        raise SolveError(f"'measured' estimates the true rows before any program is posed, {_INSTEAD}")
    # A cached model also holds the conditions of whatever else was derived from it.
    model = compile_model.__wrapped__(spec.text, spec.file)
    try:
        functions, ending = _Writer(model, given).module()
    except Unprintable as fault:
        raise SolveError(f"{text(fault.args[0])} takes a numerical search, {_INSTEAD}") from None
    helpers = bundle.helpers(functions + "\n" + ending)
    rule = "# " + "-" * 40
    start = "\n\n".join([_HEADER, _comment(model.text.strip()), bundle.imports(functions + "\n" + helpers)])
    parts = [start, functions, f"{rule} Helpers", helpers, f"{rule} Parameters and entry points", ending]
    return "\n\n\n".join(parts) + "\n"


def _comment(words: str) -> str:
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in words.splitlines())
    return "\n".join(f"# {line}".rstrip() for line in lines)


def _function(head: str, formula: str, body: Iterable[str]) -> str:
    return "\n    ".join([f"def {head}:", *_comment(formula).splitlines(), *body])


def _require(holds: str, condition: str) -> str:
    return f"require({holds}, {string(condition)})"


@dataclass
class _Writer:
    model: Model
    given: Mapping[str, Any]
    lengths: dict[Var, Term] = field(default_factory=dict)
    names: dict[Var, str] = field(default_factory=dict)
    unchecked: dict[tuple[Term, str], Any] = field(default_factory=dict)

    def module(self) -> tuple[str, str]:
        model, values = self.model, self._values()
        self._resolve_lengths()
        self.unchecked = dict(model.elaborator.demands.ranges)
        g, regularizer = self._regularizer(values)
        loss = model.derive(model.losses, values)
        functions = [regularizer, self._penalty(values), self._loss(loss)]
        by_row = [s.name for s in model.chains.inputs if self._varies(s)]
        options = {
            "sides": self._sides(loss),
            "by_row": f"[{', '.join(map(string, by_row))}]",
            "even": is_even(g),
            "regression": model.regression,
            "intercept": model.intercept,
        }
        if model.kernel and model.kernel.name != "linear":
            arguments = "".join(f", {self._printer().constant(a)}" for a in model.kernel.arguments.values())
            options["kernel"] = f"lambda A, B, p: {model.kernel.name}(A, B{arguments})"
        table = [f"    {string(p.name)}: {self._parameter(p)}," for p in self._parameters().values()]
        ending = [
            "PARAMETERS = {", *table, "}",
            "MODEL = Model(", "    PARAMETERS, regularizer_cones, loss_cones, penalty_cones,",
            *(f"    {name}={value}," for name, value in options.items()), ")",
            "regularizer, build, fit = MODEL.regularizer, MODEL.build, MODEL.fit",
        ]  # fmt: skip
        return "\n\n\n".join(functions), "\n".join(ending)

    def _parameters(self) -> dict[str, Parameter]:
        return self.model.parameters | mapping_parameters(self.model.elaborator)

    def _varies(self, symbol: Var) -> bool:
        parameter = self.model.parameters.get(symbol.name)
        return symbol == DATA["row.x"] or bool(parameter and parameter.per)

    def _values(self) -> Values:
        """Values that choose the case. What differs by row gets the widest case, not that of one row."""
        values = dict(self.model.derivable(self.given))
        for symbol in filter(self._varies, self.model.inputs):
            if symbol == DATA["row.x"]:
                values[symbol.name] = values[symbol.name] * np.resize([-1, 1], values[symbol.name].shape)
            elif not symbol.dims and values[symbol.name].item() == 0:
                values[symbol.name] = np.full((1, 1), 0.7)
        return values

    def _resolve_lengths(self) -> None:
        """Write each length in terms of the number of features, or of the array that sets it."""
        pairs = [pair for both in self.model.elaborator.demands.equal for pair in (both, both[::-1])]
        arrays = sorted(self._parameters().values(), key=lambda p: p.type != "matrix")
        owners = {
            dim: f"p[{string(p.name)}].shape[{axis}]"
            for p in arrays
            for axis, dim in reversed(list(enumerate(p.symbol.dims, 1)))
        }
        local = [s for pair in pairs for s in symbols(pair[0])]
        for dim in (FEATURES, *owners, *local):
            self.lengths.setdefault(dim, dim if dim in owners else FEATURES)
            for _ in pairs:
                for one, other in pairs:
                    if one.is_Symbol and symbols(other) <= self.lengths.keys():
                        self.lengths.setdefault(one, other.xreplace(self.lengths))
        free = {dim: f"np.full((1, 1), {source}, float)" for dim, source in owners.items() if dim != FEATURES}
        for dim, length in self.lengths.items():
            source = Printer(dict(free)).constant(length)
            self.names[dim] = source if length.is_Symbol else f"np.full((1, 1), {source}, float)"

    def _printer(self, arguments: Mapping[Var, str] | None = None) -> Printer:
        widths = {dim: "p.features" for dim, length in self.lengths.items() if length == FEATURES}
        # An argument tells its own length, which in feature space is the width of the kernel's factor.
        widths |= {x.dims[0]: f"{name}.shape[1]" for x, name in (arguments or {}).items() if x.dims}
        return Printer(self.names | dict(arguments or {}), widths)

    # The three functions

    def _regularizer(self, values: Values) -> tuple[Convex, str]:
        model = self.model
        bound: Bound[Any] = model.derive(model.chains, values)
        chain, g = bound.derived, bound.derived.regularizer
        if model.lifts_discount:
            bound = model.derive(model.lifts[False], values)
            g = bound.derived.discount.conjugate
        form = self._exact(g.lowered[1], "regularizer", g)
        checks = [*self._conditions(bound, model.chains.inputs), *self._length_checks(model.chains.inputs)]
        if chain.under_law and isinstance(law := chain.under_law.law, Student):
            least = numbers(max(chain.under_law.growth, 1))
            checks.append(
                _require(f"{self._printer().constant(law.order)} > {least}", f"{text(law.order)} > {least}")
            )
        if not chain.under_law:
            checks += self._zero_checks(chain.regularizer)
        body = [*checks, *self._printer({g.x: "s"}).form(form, "s.shape[0]")]
        return g, _function("regularizer_cones(s, p)", f"g({g.x.name}) = {text(g.term)}", body)

    def _loss(self, bound: Bound[Convex]) -> str:
        loss, name = bound.derived, "r" if self.model.regression else "m"
        form = self._exact(loss.exact_form, "loss", loss)
        # The loss is always built, so it also checks what belongs to no single statement.
        checks = self._conditions(bound, self.model.losses.inputs)
        checks += self._ranges(self.model.inputs) + self._length_checks(
            self.model.inputs, self.model.chains.inputs
        )
        body = [*checks, *self._printer({loss.x: name}).form(form, f"{name}.shape[0]")]
        return _function(f"loss_cones({name}, p)", f"L({name}) = {text(loss.term)}", body)

    def _penalty(self, values: Values) -> str:
        bound = self.model.derive(self.model.penalties, values)
        r = bound.derived
        form = self._exact(lower(r.term, r.assume, squares=True), "penalty", r)
        checks = self._conditions(bound, self.model.penalties.inputs)
        body = [*checks, *self._printer({r.x: "w", self.model.b: "b"}).form(form, "1")]
        return _function("penalty_cones(w, b, p)", f"r({r.x.name}, b) = {text(r.term)}", body)

    def _exact(self, form: ConeForm | None, role: str, function: Convex) -> ConeForm:
        if form is None or form.curves:
            raise SolveError(f"the {role} {text(function.term)} has no cone form and needs cuts, {_INSTEAD}")
        return form

    def _sides(self, bound: Bound[Convex]) -> str:
        loss = bound.derived
        if self.model.losses.inputs:
            return f"lambda p: rising_sides(lambda x: {self._printer({loss.x: 'x'}).constant(loss.term)})"
        evaluator = bound.evaluator()
        return f"lambda p: {rising_sides(lambda x: evaluator.value(loss.term, {loss.x: x.T}).T)}"

    # What the derivation took for granted

    def _conditions(self, bound: Bound[Any], inputs: list[Var]) -> list[str]:
        printer, lines = self._printer(), self._ranges(inputs)
        for symbol, stand_in in bound.case.substitution.items():
            name, source = symbol.name, printer.matrix(symbol)
            if symbol in self.lengths or symbol in (DATA["data.rows"], DATA["data.std"]):
                continue
            if stand_in.is_number:
                lines.append(_require(f"{source} == {numbers(stand_in)}", f"{name} = {float(stand_in):g}"))
            elif stand_in.is_negative:
                lines.append(_require(f"(-np.inf < {source}) & ({source} < 0)", f"-inf < {name} < 0"))
            elif stand_in.is_positive:
                sign = "<=" if symbol.dims or self._varies(symbol) else "<"
                lines.append(_require(f"(0 {sign} {source}) & ({source} < np.inf)", f"0 {sign} {name} < inf"))
        for condition in self.model.elaborator.demands.assumed:
            if self._settled_by(inputs, condition):
                lines.append(_require(printer.constant(condition), text(condition)))
        for condition in bound.case.conditions:
            sides = (condition.left, -condition.right)
            parts = [printer.constant(part) for side in sides for part in sp.Add.make_args(side) if part != 0]
            lines.append(
                _require(f"sign_of_sum({', '.join(parts)}) == {condition.sign}", text(condition.term()))
            )
        return list(dict.fromkeys(lines))

    def _ranges(self, inputs: list[Var]) -> list[str]:
        """The ranges that these symbols settle, unless a type or an earlier check covers them."""
        lines, parameters = [], self._parameters()
        for term, kind in [key for key in self.unchecked if self._settled_by(inputs, key[0])]:
            del self.unchecked[term, kind]
            typed = term.is_Symbol and term.name in parameters and parameters[term.name].type == kind
            if not typed and not all(isinstance(s, Literal) for s in symbols(term)):
                lines.append(
                    f"in_range({self._printer().matrix(term)}, {string(kind)}, {string(text(term))})"
                )
        return lines

    def _settled_by(self, inputs: list[Var], term: Term) -> bool:
        needed = {s for part in symbols(term) for s in symbols(self.lengths.get(part, part))}
        known = {FEATURES, *inputs, *(dim for s in inputs for dim in s.dims)}
        return all(isinstance(s, Literal) or s in known for s in needed)

    def _length_checks(self, inputs: list[Var], done: list[Var] | None = None) -> list[str]:
        demands, printer, lines = self.model.elaborator.demands, self._printer(), []
        for sign, pairs in (("==", demands.equal), (">=", demands.at_least)):
            for pair in pairs:
                one, other = (length.xreplace(self.lengths) for length in pair)
                whole = sp.Tuple(one, other)
                fresh = done is None or not self._settled_by(done, whole)
                if one != other and symbols(whole) and fresh and self._settled_by(inputs, whole):
                    holds = f"{printer.constant(one)} {sign} {printer.constant(other)}"
                    lines.append(_require(holds, f"{text(one)} {sign} {text(other)}"))
        return list(dict.fromkeys(lines))

    def _zero_checks(self, g: Convex) -> Iterator[str]:
        """f(0) = 0 and g(0) = 0, which is inf f = 0, where each is a formula in the parameters."""
        origin = variable("origin", (FEATURES,))
        for letter, function in (("f", g.source), ("g", g)):
            if function and symbols(function.term.xreplace({function.x: sp.S.Zero})):
                with suppress(Unprintable):
                    printer = self._printer({origin: "np.zeros(s.shape)"})
                    value = printer.constant(function.term.xreplace({function.x: origin}))
                    yield _require(f"np.abs({value}) <= 1e-9", f"{letter}(0) = 0")

    # Parameters

    def _parameter(self, parameter: Parameter) -> str:
        fields = [string(parameter.type), *([f"per={string(parameter.per)}"] if parameter.per else [])]
        raw = self.given.get(parameter.name)
        raw = parameter.default if raw is None else raw
        raw = parse_expression(raw, f"<value of {parameter.name}>") if isinstance(raw, str) else raw
        if isinstance(raw, tree.Node) and not isinstance(raw, tree.Mapping | tree.Number):
            fields.append(f"formula=lambda p: {self._formula(raw, parameter)}")
        elif raw is not None:
            fields.append(f"default={self._plain(raw, parameter)}")
        if dims := parameter.symbol.dims:
            own = [dim != FEATURES and self.lengths[dim] == dim for dim in dims]
            sizes = [
                "None" if free else self._printer().length(dim) for dim, free in zip(dims, own, strict=True)
            ]
            if dims[1:] and own[1] != own[0] and self.lengths[dims[0]] == self.lengths[dims[1]]:
                sizes = ["None", "None"]  # square, which the products then demand
            fields.append(f"lengths=lambda p: [{', '.join(sizes)}]")
        return f"Parameter({', '.join(fields)})"

    def _term(self, node: tree.Node) -> tuple[Term, Elaborator]:
        own = Elaborator(self.model.declarations, Demands())
        return own.term(node), own

    def _formula(self, node: tree.Node, parameter: Parameter) -> str:
        term, own = self._term(node)
        if own.mappings:
            raise DataError(
                f"emit cannot compute with a mapping in the default of '{parameter.name}'; give a list"
            )
        printer = self._printer()
        source = printer.matrix(term) if parameter.type == "covariance" else printer.constant(term)
        checks = [
            f"in_range({printer.matrix(ranged)}, {string(kind)}, {string(text(ranged))})"
            for ranged, kind in own.demands.ranges
            if symbols(ranged)
        ]
        return f"({', '.join([*checks, source])})[-1]" if checks else source

    def _plain(self, raw: Any, parameter: Parameter) -> str:
        """Numbers, lists and mappings, as a caller would write them."""
        raw = raw.entries if isinstance(raw, tree.Mapping) else raw
        if hasattr(raw, "columns"):
            raise DataError(
                f"give '{parameter.name}' to the emitted module, which matches its columns by name"
            )
        if hasattr(raw, "keys"):
            pairs = (f"{string(str(key))}: {self._plain(raw[key], parameter)}" for key in list(raw.keys()))
            return f"{{{', '.join(pairs)}}}"
        if isinstance(raw, tree.Node | str):
            term = self._term(parse_expression(raw, "<value>") if isinstance(raw, str) else raw)[0]
            if not all(isinstance(s, Literal) for s in symbols(term)):
                raise DataError(f"emit takes only numbers inside the mapping of '{parameter.name}'")
            value = Evaluator({}).value(term)
            raw = value[0] if shape(term) else value.item()
        return numbers(np.asarray(raw, dtype=float))

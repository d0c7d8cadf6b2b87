"""A spec as a Python module that needs only numpy, scipy and cvxpy."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import derive
from crc_compiler.derivation.example_values import derivable
from crc_compiler.errors import SolveError, option
from crc_compiler.language.binding import Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.modelling.emit import bundling
from crc_compiler.modelling.emit.assumed import require
from crc_compiler.modelling.emit.constants import Unprintable
from crc_compiler.modelling.emit.guards import Checks
from crc_compiler.modelling.emit.parameter_table import ParameterTable
from crc_compiler.modelling.emit.script import VALUES, Script
from crc_compiler.modelling.emit.source import PythonSource, comment, source
from crc_compiler.modelling.native import Spelled, Use, spelled
from crc_compiler.modelling.quantity import Quantity
from crc_compiler.modelling.translation import translate
from crc_compiler.modelling.worst_loss import RegularizerAt, TrainingTerms, no_cone_form, sides_of
from crc_compiler.symbolic.atoms.symbols import DIMENSION, Var, symbols
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.printing import text
from crc_compiler.symbolic.risk import measures
from crc_compiler.symbolic.risk.laws import Student
from crc_compiler.training.formulation.task import Task, is_even

_DOCSTRING = '"""Emitted by crc-compiler from the spec below. It needs only numpy, scipy and cvxpy."""'
_READ = "values = read_rows(PARAMETERS, params, X, y, sample_weight)"
_OUTCOMES = Var("len(outcomes')", positive=True)
_CHANCES = Var("risk.probabilities", (_OUTCOMES,), positive=True)
_GROUPS = {"rows": "np.arange(len(y))", "classes": "y", "groups": "labels_of(groups, values.kept)"}
_PREDICTIONS = {
    "margin": "lambda X: fit.classes[1 * (score(X) > 0)]",
    "residual": "score",
    "score": "lambda X: np.exp(score(X))",
}
_ORDINARY = 0.7  # stands for a per-row value whose default is 0


def emit(spec: CheckedSpec, given: Mapping[str, Any], joint: bool = False) -> str:
    """The module's source. `given` holds its defaults, which also choose the case of the derivation."""
    if joint and not spec.joint_loss:
        raise SolveError(
            "this spec has no joint loss, so there is no one program for many classes; "
            f"leave out {option('many_classes', True)}, and fit each class against the rest"
        )
    if spec.measured:
        raise SolveError(
            "'measured' estimates the true rows before any program is posed, so it cannot be written as a "
            "stand-alone program; fit it, and emit the model"
        )
    if spec.in_feature_space and not spec.is_linear:
        raise SolveError(
            f"the discount reads {spec.in_feature_space[0]} in feature space, which a stand-alone program "
            f"does not; use spec.program, or fit it and emit the model"
        )
    # Shared derivations also hold the conditions of whatever else was derived from them.
    spec = spec.with_statements(spec.declarations.statements)
    try:
        return _Module(spec, given, joint).source()
    except Unprintable as fault:
        raise SolveError(
            f"{text(fault.args[0])} has no formula in numpy, so it cannot be written as a stand-alone "
            "program; use spec.estimator().fit or crc fit"
        ) from None


class _Module:
    def __init__(self, spec: CheckedSpec, given: Mapping[str, Any], joint: bool):
        self.spec, self.table, self.joint = spec, ParameterTable(spec, given), joint
        self.values = self._widest(dict(derivable(spec, given)))
        task = Task(spec, self.values, {}, lifted=spec.lifts_discount)
        self.g, self.of_g = task.regularizer(id)
        self.by_row = any(symbol.name in self.table.by_row for symbol in symbols(self.g.term))
        self.takes_rows = self.by_row and not (spec.regression or joint or is_even(self.g))  # of g's argument
        self.spelled_g = self._spelled("regularizer", self.g, self.of_g, self.by_row)
        self.checks = Checks(self.table)

    def _widest(self, values: Values) -> Values:
        """What differs by row gets the widest case, not that of one row."""
        for symbol in (s for s in self.spec.inputs if s.name in self.spec.varying):
            if symbol.name == "row.x":
                values[symbol.name] = values[symbol.name] * np.resize([-1, 1], values[symbol.name].shape)
            elif not symbol.dims and values[symbol.name].item() == 0:
                values[symbol.name] = np.full((1, 1), _ORDINARY)
        return values

    def source(self) -> str:
        g, is_constrained = self._g()
        functions = [
            g,
            self._build(is_constrained),
            *self._embedding(),
            self._regularizer(is_constrained),
            self._fit(),
        ]
        return bundling.assembled(_DOCSTRING, self.spec.text, "\n\n\n".join(functions), self.table.source())

    def _script(self, rows: PythonSource, width: PythonSource, *taken: str) -> Script:
        def length_of(symbol: Var) -> PythonSource | None:
            if symbol == _OUTCOMES:
                return PythonSource("means.shape[0]")
            return width if symbol == DIMENSION else self.table.length_of(symbol)

        return Script(length_of, self.table.by_row, rows, [*taken, *["r"] * self.joint])

    def _spelled(self, role: str, function: Convex, bound: Bound[Any], by_row: bool) -> Spelled:
        use = Use(self.table.by_row, by_row, other_values=True)
        if (found := spelled(function, bound.evaluator(), use)) is None:
            raise no_cone_form(role, function)
        return found

    # The functions

    def _g(self) -> tuple[str, bool]:
        """Its source, and whether it has constraints."""
        g, s, spec = self.g, PythonSource("s"), self.spec
        script, found = self._script(PythonSource("rows"), s.shape[-1]), self.spelled_g
        value = translate(found, {g.x: Quantity(s, 1, self.takes_rows)}, script, self.by_row)
        chain = derive(spec).chains.at(self.values).derived
        checks = list(self.checks.of_case(script.printer, self.of_g, found, spec.regularizer_inputs))
        if not chain.under_law:
            checks += self.checks.at_zero(script, chain.regularizer)
        elif isinstance(law := chain.under_law.law, Student):
            least = max(chain.under_law.growth, 1)
            checks.append(require(script.printer(law.order).code > least, f"{text(law.order)} > {least:g}"))
        summary = "The regularizer: how far a disturbance can push a score"
        if self.by_row:
            summary += ", for each row"
        head = "g(s, values, constraints)" if script.is_constrained else "g(s, values)"
        opening = comment(f"g({g.x.name}) = {text(g.term)}")
        if re.search(r"\brows\b", " ".join([*script.lines, str(value.code)])):
            opening.append("rows = np.count_nonzero(values.kept)")
        written = script.function(head, summary + ".", opening, checks, source(value.code))
        return written, script.is_constrained

    def _build(self, is_constrained: bool) -> str:
        spec, (X, y, weight) = self.spec, map(PythonSource, ("X", "y", "weight"))
        script = self._script(PythonSource("len(y)"), X.shape[1])
        losses, penalties = derive(spec).losses.at(self.values), derive(spec).penalties.at(self.values)
        of_loss = self._spelled("loss", losses.derived, losses, True)
        of_penalty = self._spelled("penalty", penalties.derived, penalties, False)

        def regularizer_at(w: PythonSource, signs: PythonSource | None) -> PythonSource:
            s = w if signs is None else signs[:, None] @ w[None]
            return _call_of_g(s, is_constrained)

        def loss(x: PythonSource) -> Any:
            function = losses.derived
            where = "" if self.g.term == 0 else ", at the worse end"
            script.remark(f"L({function.x.name}) = {text(function.term)}{where}")
            return translate(of_loss, {function.x: Quantity(x, 0, True)}, script, True).code

        def penalty(w: PythonSource, b: PythonSource, script: Script = script) -> Any:
            function = penalties.derived
            script.remark(f"r({function.x.name}, {spec.b.name}) = {text(function.term)}")
            point = {function.x: Quantity(w, 1), spec.b: Quantity(b)}
            return translate(of_penalty, point, script, False).code

        of_risk: list[str] = []

        def risk(row_losses: PythonSource) -> Any:
            cases = derive(spec).risks_over
            assert cases
            bound = cases.at(self.values)
            if measures.is_signed(bound.derived.dual):
                raise SolveError(
                    "whether this risk is monotone depends on the data; use spec.program or crc fit"
                )
            rho = measures.on_any_outcomes(bound.derived.primal, bound.evaluator().parameters, _CHANCES)
            use = Use(frozenset(), False, other_values=True)
            if (found := spelled(rho, ConicEvaluator(rho.assume.values), use)) is None:
                raise no_cone_form("risk", bound.derived.primal)
            script.remark(f"rho({rho.x.name}) = {text(bound.derived.primal.term)}, over {spec.over}")
            above = script.variable("outcomes", (script.length(_OUTCOMES),))
            script.require(PythonSource("means") @ row_losses <= above)
            of_risk.extend(self.checks.of_case(script.printer, bound, found, spec.risk_inputs))
            return translate(found, {rho.x: Quantity(above, 1)}, script, False).code

        sides = sides_of(losses.derived, losses.evaluator())
        is_robust = self.g.term != 0 or spec.regularizer_inputs  # a g of 0 still checks that it is 0
        robust = RegularizerAt(regularizer_at, is_even(self.g), self.by_row, sides) if is_robust else None
        training = TrainingTerms(
            script, spec.loss_argument, spec.intercept, robust, loss, penalty, risk if spec.over else None
        )
        written = []
        if self.joint:
            own = self._script(PythonSource("1"), PythonSource("w").shape[0], "w", "b")
            value = source(penalty(PythonSource("w"), PythonSource("b"), own))
            written.append(
                own.function("r(w, b, values, constraints)", "One class's penalty.", [], [], value)
            )
            result = self._joint_program(training, is_constrained)
        else:
            result = training.program(X, y, weight, VALUES["C"])
        checks = [
            *of_risk,
            *self.checks.of_case(script.printer, penalties, of_penalty, derive(spec).penalties.inputs),
            *self.checks.of_case(script.printer, losses, of_loss, spec.inputs),
            *(self.checks.of_sides(script, losses.derived, sides) if self.g.term != 0 else ()),
        ]
        labels = "targets" if spec.regression else "positions" if self.joint else "signs"
        features = "embed(values)(values.X)" if not spec.is_linear else "values.X"
        opening = [
            *self._without_bars(),
            _READ,
            f"X, y, weight, constraints = {features}, {labels}(values.y), values.weight, []",
        ]
        if spec.over:
            opening.append(f"means, {VALUES[_CHANCES.name]} = outcomes_of({_GROUPS[spec.over]}, weight)")
        summary = "The cvxpy problem, w and b."
        if not spec.is_linear:
            summary += " Here w multiplies a factor of K."
        head = "build(X, y, sample_weight=None, **params)"
        written.append(script.function(head, summary, opening, checks, ", ".join(map(str, result))))
        return "\n\n\n".join(written)

    def _joint_program(self, training: TrainingTerms, is_constrained: bool) -> tuple[Any, Any, Any]:
        of_rows = f"OnRows(values, {source(sorted(self.table.by_row))}, rows)" if self.by_row else "values"
        g = f"lambda s, rows: g(s, {of_rows}{', constraints' * is_constrained})"

        def losses_of(w: PythonSource, b: PythonSource) -> PythonSource:
            return PythonSource(f"joint_losses({self.spec.joint_loss!r}, X, y, {w}, {b}, {g}, constraints)")

        def penalty(w: PythonSource, b: PythonSource) -> PythonSource:
            return PythonSource(f"sum(r({w}[k], {b}[k], values, constraints) for k in range({b}.size))")

        size = PythonSource("y.max() + 1"), PythonSource("X.shape[1]")
        return replace(training, penalty=penalty).joint_program(
            size, losses_of, PythonSource("weight"), VALUES["C"]
        )

    def _without_bars(self) -> list[str]:
        patterns = self.table.patterns
        fixed = {
            name: self.table.value_of(name) for name in patterns if self.table.given.get(name) is not None
        }
        params = f"{source(fixed)} | params" if fixed else "params"
        lines = [f"X, params = without_bars(X, {params}, {source(patterns)})"] if patterns else []
        if self.spec.over == "groups":
            lines.insert(
                0, f"X, params, groups = without_groups(X, params, {source(self.spec.group_column)})"
            )
        return lines

    def _embedding(self) -> list[str]:
        if self.spec.is_linear or not (kernel := self.spec.kernel):
            return []
        script = self._script(PythonSource("1"), VALUES.features)
        arguments = [script.printer(term).code for term in kernel.arguments.values()]
        A, B = PythonSource("rows"), PythonSource("X")
        call = (
            PythonSource(kernel.name)(A, VALUES.kept)
            if kernel.name == "precomputed"
            else PythonSource(kernel.name)(A, B, *arguments)
        )
        result = f"embedding(lambda rows, X: {call}, values.X)"
        return [
            script.function("embed(values)", "The map from rows to the kernel's features.", [], [], result)
        ]

    def _regularizer(self, is_constrained: bool) -> str:
        value = _call_of_g(PythonSource("s[None]" if self.takes_rows else "s"), is_constrained)
        tie = ["constraints.append(s == (s := cp.Variable(s.size)))"] if self.spelled_g.needs_variable else []
        value = PythonSource("cp").sum(value) if self.by_row or self.g.term == 0 else value
        return "\n    ".join([
            "def regularizer(s, /, **params):",
            '"""An expression and constraints whose least value is g at the affine cvxpy vector s."""',
            's = s if isinstance(s, cp.Expression) else cp.Constant(floats(s, "s"))',
            'check(s.is_affine() and s.size == max(s.shape, default=1), "s must be an affine vector")',
            's, values, constraints = cp.vec(s, order="C"), Values(PARAMETERS, params, features=s.size), []',
            *tie,
            f"return {value}, constraints",
        ])  # fmt: skip

    def _fit(self) -> str:
        spec, rows = self.spec, "read_features(X, values.names)"
        predict = _PREDICTIONS[spec.loss_argument]
        w, b = "fit.w", "float(b.value)" if spec.intercept else "0.0"
        if self.joint:
            w, b, predict = "fit.w.T", "b.value", "lambda X: fit.classes[score(X).argmax(axis=1)]"
        fields = f"w=w.value, b={b}, objective=problem.value"
        return "\n    ".join([
            'def fit(X, y, sample_weight=None, solver="CLARABEL", **params):',
            "problem, w, b = build(X, y, sample_weight, **params)",
            "problem.solve(solver=solver)",
            "if problem.status != cp.OPTIMAL:",
            '    raise RuntimeError(f"the solver ended as {problem.status}; try scaling the features")',
            *self._without_bars(),
            _READ,
            *([] if spec.is_linear else ["features = embed(values)"]),
            f"fit = SimpleNamespace({fields}, "
            f"classes={'None' if spec.regression else 'np.unique(values.y)'})",
            f"score = lambda X: {rows if spec.is_linear else f'features({rows})'} @ {w} + fit.b",
            f"fit.decision_function, fit.predict = score, {predict}",
            "return fit",
        ])  # fmt: skip


def _call_of_g(s: PythonSource, is_constrained: bool) -> PythonSource:
    g = PythonSource("g")
    return g(s, VALUES, PythonSource("constraints")) if is_constrained else g(s, VALUES)

"""A fitted model as a Python module that needs only numpy."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from crc_compiler.arrays import filled
from crc_compiler.errors import DataError, SolveError
from crc_compiler.modelling.emit import bundling
from crc_compiler.modelling.emit.constants import Unprintable
from crc_compiler.modelling.emit.parameter_table import ParameterTable
from crc_compiler.modelling.emit.source import source
from crc_compiler.symbolic.printing import text
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.measurement.posterior import Measurement

MOST_NUMBERS = 2_000_000
_DOCSTRING = '"""A model that crc-compiler fitted with the spec below. It needs only numpy."""'
_WIDTH = 110


def predictor_source(model: FittedModel) -> str:
    try:
        return _PredictorModule(model).source()
    except Unprintable as fault:
        raise SolveError(f"{text(fault.args[0])} has no formula in numpy; use crc predict") from None


def _function(head: str, summary: str, *body: str) -> str:
    return "\n    ".join([f"def {head}:", f'"""{summary}"""', *body])


def _literal(value: Any) -> str:
    """Arrays of numbers are filled into lines. Text is not, since a line could end inside it."""
    if not isinstance(value, np.ndarray):
        return str(source(value))
    if value.dtype.kind != "f":
        return f"np.array({source(value)}{', dtype=object' if value.dtype == object else ''})"
    lines = textwrap.fill(
        str(source(value))[1:-1],
        _WIDTH,
        initial_indent="    ",
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    if not value.size:
        return f"np.zeros({value.shape})"
    return f"np.array([\n{lines}\n])" if len(lines) > _WIDTH - 30 else f"np.array([{lines.strip()}])"


class _PredictorModule:
    def __init__(self, model: FittedModel):
        self.model = model
        self.spec, self.measurement = model.spec, model.measurement
        self.population = self.measurement.population if self.measurement else None
        self.numbers: dict[str, Any] = {
            "FEATURES": [] if model.features.names is None else list(map(str, model.features.names)),
            "WIDTH": model.features.count,
        }
        self.arguments = "X, **params" if self.population else "X"
        self.tables: list[str] = []

    def source(self) -> str:
        functions = [*self._public(), self._scores(), self._rows()]
        if (
            count := sum(np.prod(np.shape(value), dtype=int) for value in self.numbers.values())
        ) > MOST_NUMBERS:
            raise DataError(
                f"this model holds {count:,} numbers, and a module takes {MOST_NUMBERS:,} at most; fit it "
                "with fewer features or n_components, or use crc predict"
            )
        numbers = "\n".join(f"{name} = {_literal(filled(value))}" for name, value in self.numbers.items())
        tables = "\n\n".join([*self.tables, numbers])
        return bundling.assembled(_DOCSTRING, self.spec.text, "\n\n\n".join(functions), tables)

    def _public(self) -> list[str]:
        arguments, model = self.arguments, self.model
        scores = f"scores_of(rows_of({arguments}))"
        found = []
        if (classes := model.classes) is None:
            target = f"np.exp({scores}[:, 0])" if self.spec.link else f"{scores}[:, 0]"
            found.append(_function(f"predict({arguments})", "Each row's target.", f"return {target}"))
            found += self._interval()
        else:
            if classes.dtype.kind not in "biufUO":
                raise DataError(
                    f"labels of type {classes.dtype} cannot be written out; fit with text or numbers"
                )
            self.numbers["CLASSES"], is_binary = classes, len(classes) == 2
            pick = (
                f"1 * (decision_function({arguments}) > 0)"
                if is_binary
                else f"decision_function({arguments}).argmax(axis=1)"
            )
            summary = (
                "Scores, which are positive for CLASSES[1]."
                if is_binary
                else "Scores, with a column a class."
            )
            found.append(_function(f"predict({arguments})", "Each row's label.", f"return CLASSES[{pick}]"))
            found.append(
                _function(
                    f"decision_function({arguments})",
                    summary,
                    f"return {scores}{'[:, 0]' if is_binary else ''}",
                )
            )
        if self.spec.link == "logit":
            body = [f"rows = rows_of({arguments})", "return probabilities(scores_of(rows), rows.unknown)"]
            body = [f"return softmax({scores})"] if model.is_joint else body
            found.append(_function(f"predict_proba({arguments})", "Each class's probability.", *body))
        if self.population:
            found.append(
                _function(
                    f"true_values({arguments})", "Each true row's mean.", f"return rows_of({arguments}).means"
                )
            )
        return found

    def _interval(self) -> list[str]:
        if not (
            self.measurement and self.measurement.scatter and (forecast := self.measurement.scatter.forecast)
        ):
            return []
        self.numbers |= {"CENTRE": forecast.centre, "SPREAD": forecast.root}
        return [
            _function(
                f"predict_interval(X, level=0.95{', **params' if self.population else ''})",
                "The lower and the upper ends of an interval for each row's true target.",
                f"rows = rows_of({self.arguments})",
                "of_fit = ((rows.means @ SPREAD - CENTRE @ SPREAD) ** 2).sum(axis=1) + "
                f"{source(float(forecast.at_centre))}",
                f"variance = {source(float(forecast.variance))} + rows.unknown[:, 0] + of_fit",
                f"half = student_width(level, {source(float(forecast.freedom))}) * np.sqrt(variance)",
                "return scores_of(rows)[:, 0] - half, scores_of(rows)[:, 0] + half",
            )
        ]

    def _scores(self) -> str:
        model, lines = self.model, []
        kernel, expansion = model.gram, model.expansion
        self.numbers["INTERCEPT"] = model.intercept
        self.numbers["COEF"] = expansion.coefficients if kernel and expansion else model.coef
        features, offsets = "rows.means", "INTERCEPT"
        if expansion and kernel and kernel.name == "precomputed":
            self.numbers["SUPPORT"], features = expansion.support, "rows.means[:, SUPPORT]"
        elif expansion and kernel:
            self.numbers["SUPPORT_VECTORS"], lines = (
                expansion.vectors,
                ['A, B = floats(rows.means, "X"), SUPPORT_VECTORS'],
            )
            if kernel.scaling:
                self.numbers |= {"ORIGIN": kernel.scaling[0], "UNITS": kernel.scaling[1]}
                lines.append("A, B = (A - ORIGIN) / UNITS, (B - ORIGIN) / UNITS")
            features = (
                f"{kernel.name}(A, B, {', '.join(f'{k}={source(v)}' for k, v in kernel.arguments.items())})"
            )
        if self.measurement and (by_gap := self.measurement.gap_offsets) is not None:
            self.numbers |= {"GAP_OFFSETS": by_gap[:, :-1], "OFFSET": by_gap[:, -1]}
            offsets += " + rows.gaps @ GAP_OFFSETS.T + OFFSET"
        return _function(
            "scores_of(rows)",
            "A column for each of a row's scores.",
            *lines,
            f"return {features} @ COEF.T + {offsets}",
        )

    def _rows(self) -> str:
        summary = "The rows to score, and the variance that their errors give each score."
        if not (self.measurement and (population := self.population)):
            body = (
                "rows = of_width(read_features(X, FEATURES), WIDTH)",
                "return SimpleNamespace(means=rows, unknown=np.zeros((rows.shape[0], 1)))",
            )
            return _function("rows_of(X)", summary, *body)
        self.numbers |= {
            "SHARES": population.shares,
            "TRUE_MEANS": np.array([component.mean for component in population.components]),
            "TRUE_COVARIANCES": np.array([component.covariance for component in population.components]),
        }
        statistics = {
            name: f"{'covariance' if name != 'data.rows' else 'number'}, {source(value[0])}"
            for name, value in self.measurement.statistics.items()
        }
        statistics["row.x"] = "lambda value, name, values: np.nan_to_num(value), lambda values: values.X"
        table = ParameterTable(self.spec, self.model.given(), statistics, self.measurement.needs)
        errors, sides = self._errors(table, self.measurement), self._sides(table)
        names = [
            name
            for name in table.parameters
            if name in self.spec.error_names["x"] or name not in self.spec.parameters
        ]
        self.tables.append(table.source(names))
        patterns = {
            n: p for n, p in table.patterns.items() if n in names and self.model.given().get(n) is None
        }
        return _function(
            "rows_of(X, **params)",
            summary,
            *([f"params = bars_in(X, params, {source(patterns)}, FEATURES)"] if patterns else []),
            "values = readings(PARAMETERS, params, X, FEATURES, WIDTH)",
            *errors,
            f"sides = {sides}",
            f"weights = {'np.zeros((1, WIDTH))' if self.model.gram else 'COEF'}",
            "return conditioned(values.X, errors, sides, SHARES, TRUE_MEANS, TRUE_COVARIANCES, weights)",
        )

    def _errors(self, table: ParameterTable, measurement: Measurement) -> list[str]:
        variance = table.printer.compact(self.spec.measured["x"])
        lines = [
            f"variances = {variance.code if variance.by_row else f'[{variance.code}] * len(values.X)'}",
            "errors = as_matrices(values.X, variances)",
        ]
        if pooling := measurement.pooling.get("x"):
            self.numbers |= {"POOLED_VARIANCES": pooling.variances, "WITH_ZEROS": pooling.with_zeros}
            lines.append("errors = pooled(values.X, errors, POOLED_VARIANCES, WITH_ZEROS)")
        if measurement.correlations is not None:
            self.numbers["CORRELATIONS"] = measurement.correlations[:-1, :-1]
            lines.append("errors = correlated(errors, CORRELATIONS)")
        return lines

    def _sides(self, table: ParameterTable) -> str:
        arguments = ["values.X"]
        for words, term in self.spec.clauses["x"].items():
            flag = table.printer.compact(term)
            code = f"np.reshape({flag.code}, (len(values.X), -1))" if flag.by_row else flag.code
            arguments.append(f"{words.split()[0]}={code}")
        return f"sides_of({', '.join(arguments)})"

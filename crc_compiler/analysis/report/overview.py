"""What the report opens with: the question, the held-out score, where the errors lie, and the formula."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics import confusion_matrix

from crc_compiler.analysis import comparison, validation
from crc_compiler.analysis.comparison import ScoreComparison
from crc_compiler.analysis.examples import Examples
from crc_compiler.analysis.fit_plot import plot_residuals
from crc_compiler.analysis.report.parts import ReportSection, number
from crc_compiler.analysis.scoring import LOSS, baseline, default_scoring, quantile_level
from crc_compiler.arrays import Array
from crc_compiler.errors import DataError
from crc_compiler.estimators.fitted import Fitted

_MOST_NAMED, _MOST_TERMS, _MOST_FORMULAS = 6, 12, 6
_TUNED = (
    "If the parameters were tuned on these rows, the score is a little optimistic; "
    "one on a separate test table is not."
)


def question(model: Any, target: str, features: list[str]) -> str:
    fitted = Fitted(model)
    source = _joined(features, "and") if len(features) <= _MOST_NAMED else f"{len(features):,} features"
    if fitted.regression:
        return f"How well can {target} be predicted from {source}?"
    classes = fitted.class_names
    choice = _joined(classes, "or") if len(classes) <= _MOST_NAMED else f"{len(classes):,} classes"
    return f"How well can {target} ({choice}) be told from {source}?"


def _joined(names: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def held_out(
    part: ReportSection, model: Any, rows: Examples, trained_here: bool, test: Examples | None, target: str
) -> None:
    """Fill in the scores, and the confusion matrix or the residuals of the same predictions."""
    fitted = Fitted(model)
    name = default_scoring(fitted.regression)
    found, scored, part.lead = _compared(model, rows, trained_here, test, name)
    constant = comparison.constant_described(model, baseline(model, rows, name))
    measure = "mean loss (lower is better)" if name == LOSS else name
    table = [["", measure, "this model's difference"], ["this model", found.model.spelled(), ""]]
    for who, other in (("plain model", found.plain), ("baseline", found.baseline)):
        table += [[who, other.spelled(), (found.model - other).spelled("+")]] if other else []
    part.tables.append(table)
    part.finding = f"The model's {'mean ' * (name == LOSS)}{name} is {found.model.spelled()}. {found.verdict}"
    assert found.rows is not None and found.predictions is not None
    observed = scored.y[found.rows]
    if fitted.regression:
        part.draw("The residuals", plot_residuals, observed, found.predictions, target)
        weights = None if scored.weights is None else scored.weights[found.rows]
        if level := quantile_level(model, rows):
            below = np.average(observed <= found.predictions, weights=weights)
            part.finding += (
                f" {below:.1%} of targets are at or below their prediction; the loss aims at {level:.1%}."
            )
        else:
            typical = np.sqrt(np.average((observed - found.predictions) ** 2, weights=weights))
            part.finding += f" Its root mean square error is {number(typical)}, in the units of {target}."
    else:
        part.tables.append(_confusion(model, observed, found.predictions))
    part.notes.append("After ± stands the standard error; that of a difference is paired.")
    part.notes.append(f"The baseline ignores the features: {constant}.")
    if found.plain:
        gaps = ", with each gap filled by its column's mean" * rows.has_gaps
        part.notes.append(
            f"The plain model has the same loss and penalty, but takes the data as they are{gaps}."
        )
    elif fitted.spec.uncertainty.term == 0 and not fitted.spec.measured:
        part.notes.append("The spec says nothing of noise, so this model is the plain one.")
    part.notes += [_TUNED] * (trained_here and test is None)


def _compared(
    model: Any, rows: Examples, trained_here: bool, test: Examples | None, name: str
) -> tuple[ScoreComparison, Examples, str]:
    """The comparison, the rows that it is on, and how it was made."""
    if not trained_here:
        scored = test or rows
        how = (
            f"Scored on {len(scored):,} rows, which are held out only if the fit saw none of them. Without "
            "the training table there is no plain model, and the baseline is the best for the table given."
        )
        return comparison.on_test(model, None, rows, scored, name), scored, how
    if test is not None:
        found = comparison.on_test(model, comparison.plain_model(model), rows, test, name)
        return found, test, f"Scored on the {len(test):,} rows of the test table."
    by_class = not Fitted(model).regression
    most, scarce = rows.most_folds(by_class)
    if most < 2:
        raise DataError(f"there are too few {scarce} to hold any out")
    folds = rows.folds(min(most, validation.FOLDS), 0, by_class)
    if validation.is_small(model, rows):
        how = f"Cross-validated in {len(folds)} folds: each row is predicted by a fit that did not see it."
        return comparison.by_folds(model, rows, folds, name), rows, how
    kept, held = validation.FoldTrial(model, rows, folds[0], [name]).sets()
    found = comparison.on_test(kept.train(clone(model)), comparison.plain_model(model), kept, held, name)
    return found, held, f"Scored on {len(held):,} rows that were held out from a new fit on the others."


def _confusion(model: Any, observed: Array, predicted: Array) -> list[list[str]]:
    names, counts = Fitted(model).class_names, confusion_matrix(observed, predicted, labels=model.classes_)
    rows = ([f"is {name}", *(f"{count:,}" for count in row)] for name, row in zip(names, counts, strict=True))
    return [["rows", *(f"predicted {name}" for name in names)], *rows]


def formulas(model: Any, target: str, features: list[str], order: Array | None) -> tuple[list[str], str]:
    """The fitted model written out, and how to read it. `order` has the features that matter most first."""
    fitted = Fitted(model)
    heads, reading = [target], ""
    if not fitted.regression and len(classes := fitted.class_names) == 2:
        heads, reading = ["score"], f"A positive score means {classes[1]}; otherwise it is {classes[0]}."
    elif not fitted.regression:
        heads, reading = (
            [f"score of {name}" for name in classes],
            "The class with the highest score is chosen.",
        )
    if "x" in fitted.spec.measured:
        reading += " Each feature stands for its true value, as estimated from the row and its error bars."
    lines, features = [], [f"(column {name})" if name.isdigit() else name for name in features]
    for k, (head, b) in enumerate(zip(heads[:_MOST_FORMULAS], np.atleast_1d(model.intercept_), strict=False)):
        if order is None:
            terms = f" + Σ αᵢ·K(x, xᵢ), over {len(model.support_):,} training rows"
        else:
            w = np.atleast_2d(model.coef_)[k]
            used = order[w[order] != 0]
            terms = "".join(
                f" {'−' if w[j] < 0 else '+'}\u00a0{number(abs(w[j]))}·{features[j]}"
                for j in np.sort(used[:_MOST_TERMS])
            )
            terms += f" + … ({len(used) - _MOST_TERMS:,} more terms)" * (len(used) > _MOST_TERMS)
        lines.append(f"{head} = {number(b).replace('-', '−', 1)}{terms}")
    return [*lines, *["…"] * (len(heads) > _MOST_FORMULAS)], reading.strip()

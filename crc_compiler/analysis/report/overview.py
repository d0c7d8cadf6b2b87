"""What the report opens with: the question, the held-out score, where the errors lie, and the formula."""

from __future__ import annotations

import numpy as np
from sklearn.metrics import confusion_matrix

from crc_compiler.analysis import comparison, validation
from crc_compiler.analysis.comparison import ScoreComparison
from crc_compiler.analysis.fit_plot import plot_residuals
from crc_compiler.analysis.folds import folds_of, most_folds
from crc_compiler.analysis.report.parts import ReportSection, number
from crc_compiler.analysis.scoring import LOSS, baseline, default_scoring, quantile_level
from crc_compiler.arrays import Array
from crc_compiler.data.dataset import Dataset
from crc_compiler.errors import DataError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.fit import fit
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import FittedModel

_MOST_NAMED, _MOST_TERMS, _MOST_FORMULAS = 6, 12, 6
_TUNED = (
    "If the parameters were tuned on these rows, the score is a little optimistic; "
    "one on a separate test table is not."
)


def question(model: FittedModel, target: str, features: list[str]) -> str:
    source = _joined(features, "and") if len(features) <= _MOST_NAMED else f"{len(features):,} features"
    if model.spec.regression:
        return f"How well can {target} be predicted from {source}?"
    classes = model.class_names
    choice = _joined(classes, "or") if len(classes) <= _MOST_NAMED else f"{len(classes):,} classes"
    return f"How well can {target} ({choice}) be told from {source}?"


def _joined(names: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def held_out(
    part: ReportSection,
    model: FittedModel,
    rows: Dataset,
    trained_here: bool,
    test: Dataset | None,
    target: str,
) -> None:
    """Fill in the scores, and the confusion matrix or the residuals of the same predictions."""
    name = default_scoring(model.spec.regression)
    found, scored, part.lead = _compared(model, rows, trained_here, test, name)
    constant = comparison.constant_described(model, baseline(model, rows, name))
    measure = "mean loss (lower is better)" if name == LOSS else name
    table = [["", measure, "this model's difference"], ["this model", found.model.spelled(), ""]]
    for who, other in (("plain model", found.plain), ("baseline", found.baseline)):
        if other:
            table.append([who, other.spelled(), (found.model - other).spelled("+")])
    part.tables.append(table)
    label = f"mean {name}" if name == LOSS else name
    part.finding = f"The model's {label} is {found.model.spelled()}. {found.verdict}"
    assert found.rows is not None and found.predictions is not None
    observed = scored.y[found.rows]
    if model.spec.regression:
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
        gaps = ", with each gap filled by its column's mean" if rows.has_gaps else ""
        part.notes.append(
            f"The plain model has the same loss and penalty, but takes the data as they are{gaps}."
        )
    elif model.spec.is_plain:
        part.notes.append("The spec says nothing of noise, so this model is the plain one.")
    if trained_here and test is None:
        part.notes.append(_TUNED)


def _compared(
    model: FittedModel, rows: Dataset, trained_here: bool, test: Dataset | None, name: str
) -> tuple[ScoreComparison, Dataset, str]:
    """The comparison, the rows that it is on, and how it was made."""
    if not trained_here:
        scored = test or rows
        how = (
            f"Scored on {len(scored):,} rows, which are held out only if the fit saw none of them. Without "
            "the training table there is no plain model, and the baseline is the best for the table given."
        )
        return comparison.on_test(model, None, rows, scored, name), scored, how
    if test is not None:
        found = comparison.on_test(model, _plain(model), rows, test, name)
        return found, test, f"Scored on the {len(test):,} rows of the test table."
    by_class = not model.spec.regression
    most, scarce = most_folds(rows, by_class)
    if most < 2:
        raise DataError(f"there are too few {scarce} to hold any out")
    folds = folds_of(rows, min(most, validation.FOLDS), 0, by_class)
    if validation.is_small(model, rows):
        how = f"Cross-validated in {len(folds)} folds: each row is predicted by a fit that did not see it."
        return comparison.by_folds(model, rows, folds, name), rows, how
    kept, held = validation.FoldTrial(model.spec, rows, model.options, folds[0], [name]).sets()
    found = comparison.on_test(fit(model.spec, kept, model.options), _plain(model), kept, held, name)
    return found, held, f"Scored on {len(held):,} rows that were held out from a new fit on the others."


def _plain(model: FittedModel) -> tuple[CheckedSpec, FitOptions] | None:
    spec = comparison.plain_spec(model.spec)
    return (spec, model.options) if spec else None


def _confusion(model: FittedModel, observed: Array, predicted: Array) -> list[list[str]]:
    names, counts = model.class_names, confusion_matrix(observed, predicted, labels=model.classes)
    rows = ([f"is {name}", *(f"{count:,}" for count in row)] for name, row in zip(names, counts, strict=True))
    return [["rows", *(f"predicted {name}" for name in names)], *rows]


def formulas(
    model: FittedModel, target: str, features: list[str], order: Array | None
) -> tuple[list[str], str]:
    """The fitted model written out, and how to read it. `order` has the features that matter most first."""
    heads, reading = [target], ""
    if not model.spec.regression and len(classes := model.class_names) == 2:
        heads, reading = ["score"], f"A positive score means {classes[1]}; otherwise it is {classes[0]}."
    elif not model.spec.regression:
        heads, reading = (
            [f"score of {name}" for name in classes],
            "The class with the highest score is chosen.",
        )
    if "x" in model.spec.measured:
        reading += " Each feature stands for its true value, as estimated from the row and its error bars."
    lines, features = [], [f"(column {name})" if name.isdigit() else name for name in features]
    for k, (head, b) in enumerate(zip(heads[:_MOST_FORMULAS], model.intercept, strict=False)):
        if order is None or model.coef is None:
            assert model.expansion
            terms = f" + Σ αᵢ·K(x, xᵢ), over {len(model.expansion.support):,} training rows"
        else:
            w = model.coef[k]
            used = order[w[order] != 0]
            terms = "".join(
                f" {'−' if w[j] < 0 else '+'}\u00a0{number(abs(w[j]))}·{features[j]}"
                for j in np.sort(used[:_MOST_TERMS])
            )
            if len(used) > _MOST_TERMS:
                terms += f" + … ({len(used) - _MOST_TERMS:,} more terms)"
        lines.append(f"{head} = {number(b).replace('-', '−', 1)}{terms}")
    if len(heads) > _MOST_FORMULAS:
        lines.append("…")
    return lines, reading.strip()

"""What the report opens with: the question, the held-out score, where the errors lie, and the formula."""

from __future__ import annotations

import numpy as np
from sklearn.metrics import confusion_matrix

from crc_compiler.analysis import comparison, validation
from crc_compiler.analysis.comparison import ScoreComparison
from crc_compiler.analysis.fit_plot import plot_calibration, plot_residuals
from crc_compiler.analysis.folds import folds_of, most_folds
from crc_compiler.analysis.report.parts import ReportSection, number
from crc_compiler.analysis.row_losses import group_losses
from crc_compiler.analysis.scoring import AUC, LOSS, baseline, label_of, quantile_level, scorings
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
    names = scorings(model.spec, rows, test)
    every, scored, part.lead = _compared(model, rows, trained_here, test, names)
    found = every[0]
    part.tables += map(_table, every)
    part.finding, part.lead = _finding(found), " ".join([*map(_finding, every[1:]), part.lead])
    assert found.rows is not None and found.predictions is not None
    held = scored[found.rows]
    if model.spec.regression:
        sides = held.limits["y"][:, 0] if "y" in held.limits else np.zeros(len(held))
        part.draw("The residuals", plot_residuals, held.y, found.predictions, sides, target)
        part.finding += "" if sides.any() else _typical_error(model, held, found.predictions, target)
    else:
        part.tables.append(_confusion(model, held.y, found.predictions))
    if table := _by_group(model, held, found):
        part.tables.append(table)
    if found.probabilities is not None:
        part.draw("The calibration of the probabilities", plot_calibration, model, held, found.probabilities)
    part.notes.append("After ± stands the standard error; that of a difference is paired.")
    part.notes += comparison.notes_on_scores(model, baseline(model, rows, names[0]), names)
    if found.plain:
        gaps = ", with each gap filled by its column's mean" if rows.has_gaps else ""
        gaps += ", and limits for values" if rows.limits else ""
        mean = " It minimises the mean loss." * bool(model.spec.over)
        part.notes.append(
            f"The plain model has the same loss and penalty, but takes the data as they are{gaps}.{mean}"
        )
    elif model.spec.is_plain:
        part.notes.append("The spec says nothing of noise, so this model is the plain one.")
    if trained_here and test is None:
        part.notes.append(_TUNED)


def _measure(name: str) -> str:
    return "mean loss" if name == LOSS else label_of(name)


def _table(found: ScoreComparison) -> list[list[str]]:
    measure = _measure(found.model.name)
    table = [["", measure, "this model's difference"], ["this model", found.model.spelled(), ""]]
    for who, other in (("plain model", found.plain), ("baseline", found.baseline)):
        if other:
            table.append([who, other.spelled(), (found.model - other).spelled("+")])
    return table


def _by_group(model: FittedModel, rows: Dataset, found: ScoreComparison) -> list[list[str]]:
    means = [group_losses(model, rows, losses) for losses in found.losses if losses is not None]
    if not (means and means[0]):
        return []
    head = ["mean loss in", "this model", "plain model"][: len(means) + 1]
    return [head, *([name, *(number(own[name]) for own in means)] for name in means[0])]


def _finding(found: ScoreComparison) -> str:
    score = f"The model's {_measure(found.model.name)} is {found.model.spelled()}."
    return score if found.model.name == AUC else f"{score} {found.verdict}"


def _typical_error(model: FittedModel, rows: Dataset, predictions: Array, target: str) -> str:
    if level := quantile_level(model, rows):
        below = np.average(rows.y <= predictions, weights=rows.weights)
        return f" {below:.1%} of targets are at or below their prediction; the loss aims at {level:.1%}."
    typical = np.sqrt(np.average((rows.y - predictions) ** 2, weights=rows.weights))
    return f" Its root mean square error is {number(typical)}, in the units of {target}."


def _compared(
    model: FittedModel, rows: Dataset, trained_here: bool, test: Dataset | None, names: list[str]
) -> tuple[list[ScoreComparison], Dataset, str]:
    """A comparison by each score, the rows that they are on, and how they were made."""
    if not trained_here:
        scored = test or rows
        how = (
            f"Scored on {len(scored):,} rows, which are held out only if the fit saw none of them. Without "
            "the training table there is no plain model, and the baseline is the best for the table given."
        )
        return comparison.on_test(model, None, rows, scored, names), scored, how
    if test is not None:
        found = comparison.on_test(model, _plain(model), rows, test, names)
        return found, test, f"Scored on the {len(test):,} rows of the test table."
    by_class = not model.spec.regression
    most, scarce = most_folds(rows, by_class)
    if most < 2:
        raise DataError(f"there are too few {scarce} to hold any out")
    folds = folds_of(rows, min(most, validation.FOLDS), 0, by_class)
    if validation.is_small(model, rows):
        how = f"Cross-validated in {len(folds)} folds: each row is predicted by a fit that did not see it."
        return comparison.by_folds(model, rows, folds, names), rows, how
    kept, held = validation.FoldTrial(model.spec, rows, model.options, folds[0], names).sets()
    found = comparison.on_test(fit(model.spec, kept, model.options), _plain(model), kept, held, names)
    return found, held, f"Scored on {len(held):,} rows that were held out from a new fit on the others."


def _plain(model: FittedModel) -> tuple[CheckedSpec, FitOptions] | None:
    spec = comparison.plain_spec(model.spec)
    return (spec, comparison.plain_options(model.spec, model.options)) if spec else None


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
    elif model.spec.link:
        heads = [f"log(mean of {target})"]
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

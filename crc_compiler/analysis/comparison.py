"""A model beside the plain model and the baseline, on rows that none of them saw.

A score comes with its value on each of k parts of the rows: the folds, or batches of a test table. Two scores
on the same parts have the paired difference d, with the standard error sd(d)/√k. A difference is clear when
it exceeds that by the factor of Student's law with k − 1 degrees of freedom, at 95%.

A few folds can agree by chance on a small count of rows. So where a score counts labels, the error is at
least McNemar's for n rows that all disagree one way, √(|d|/n).
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from crc_compiler.analysis import validation
from crc_compiler.analysis.folds import Fold, folds_of, imputed, most_folds
from crc_compiler.analysis.row_losses import row_losses
from crc_compiler.analysis.scoring import (
    AUC,
    CERTIFIED,
    COVERAGE,
    LOG_LOSS,
    LOSS,
    LOWER_IS_BETTER,
    RISK,
    baseline,
    judged,
    merit,
    score,
)
from crc_compiler.arrays import Array
from crc_compiler.data.dataset import Dataset
from crc_compiler.derivation.compiler import require_derivable
from crc_compiler.errors import CRCWarning, SolveError, SpecError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.fit import fit
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import FittedModel

_OF_LABELS = ("accuracy", CERTIFIED, "balanced_accuracy", "f1", "precision", "recall", "jaccard", "matthews")
_MEANS = ("accuracy", CERTIFIED, LOSS)
_BATCHES = 20
_SOLVER_ERROR = 1e-4  # the relative difference in a score that two solves of one problem may show


@dataclass(frozen=True)
class Score:
    """A failed score is NaN, and one on fewer than two parts has a standard error of NaN."""

    name: str
    value: float
    parts: Array
    rows: int
    least_error: float = 0.0

    @classmethod
    def mean_of(cls, name: str, parts: Sequence[float], rows: int) -> Score:
        with np.errstate(invalid="ignore"):
            return cls(name, float(np.mean(parts)), np.array(parts), rows)

    @classmethod
    def by_folds(cls, name: str, folds: Iterable[Mapping[str, float]], rows: int) -> Score:
        return cls.mean_of(name, [scores.get(name, math.nan) for scores in folds], rows)

    @property
    def error(self) -> float:
        if len(self.parts) < 2:
            return math.nan
        with np.errstate(invalid="ignore"):
            return float(np.maximum(self.parts.std(ddof=1) / np.sqrt(len(self.parts)), self.least_error))

    def __sub__(self, other: Score) -> Score:
        difference = self.value - other.value
        least = math.sqrt(abs(difference) / self.rows) if self.name.startswith(_OF_LABELS) else 0.0
        with np.errstate(invalid="ignore"):
            return Score(self.name, difference, self.parts - other.parts, self.rows, least)

    def lead_over(self, other: Score) -> int:
        """1 if this score is clearly better, -1 if it is clearly worse, and 0 if that is within the noise."""
        difference = self - other
        noise = special.stdtrit(len(self.parts) - 1, 0.975) * difference.error
        is_clear = abs(difference.value) > noise and abs(difference.value) > _SOLVER_ERROR * abs(other.value)
        return int(np.sign(merit(self.name, difference.value))) if is_clear else 0

    def spelled(self, sign: str = "") -> str:
        if math.isnan(self.value):
            return "failed"
        digits, error_digits = (
            (".2%", ".2%")
            if self.name in ("accuracy", CERTIFIED, COVERAGE)
            else (".3g" if sign else "#.5g", ".2g")
        )
        error = "" if math.isnan(self.error) else f" ± {self.error:{error_digits}}"
        return f"{self.value + 0.0:{sign}{digits}}{error}"


@dataclass(frozen=True)
class ScoreComparison:
    model: Score
    baseline: Score
    plain: Score | None = None
    rows: Array | None = None  # that were scored
    predictions: Array | None = None  # the model's, for those rows
    probabilities: Array | None = None
    losses: tuple[Array | None, Array | None] = (
        None,
        None,
    )  # beside a risk: the model's, and the plain one's

    @property
    def verdict(self) -> str:
        """In whole sentences."""
        rivals = {"the baseline": self.baseline, "the plain model": self.plain}
        return " ".join(_against(self.model, rival, who) for who, rival in rivals.items() if rival)


def _against(own: Score, other: Score, who: str) -> str:
    difference = own - other
    if math.isnan(difference.error):
        return f"The difference from {who} has no standard error, so it cannot be judged."
    if lead := own.lead_over(other):
        return f"It is {'better' if lead > 0 else 'worse'} than {who}, by more than chance explains."
    kind = "gain over" if merit(own.name, difference.value) > 0 else "difference from"
    return f"The {kind} {who} is within the noise."


def plain_spec(spec: CheckedSpec) -> CheckedSpec | None:
    """The spec that takes the data as they are: with no discount, risk, `over` or `measured`.

    None if the spec is such a one already, or if its loss rests on those statements.
    """
    if spec.is_plain:
        return None
    try:
        require_derivable(spec.plain)
    except SpecError as error:
        warnings.warn(f"this spec has no plain model: {error.message}", CRCWarning, stacklevel=2)
        return None
    return spec.plain


def plain_options(spec: CheckedSpec, options: FitOptions) -> FitOptions:
    """Those that give the plain model the same penalty."""
    return replace(options, standardize=True) if spec.standardises_penalty else options


def by_folds(
    model: FittedModel, rows: Dataset, folds: Sequence[Fold], names: list[str]
) -> list[ScoreComparison]:
    """The model and the plain one are fitted anew without each fold, and scored on it by each name."""
    trials = [validation.FoldTrial(model.spec, rows, model.options, f, names, in_full=True) for f in folds]
    if plain := plain_spec(model.spec):
        options = plain_options(model.spec, model.options)
        trials += [
            validation.FoldTrial(plain, rows, options, fold, names, judged_by=model.spec) for fold in folds
        ]
    outcomes = validation.run(trials, jobs=1)
    own, others = outcomes[: len(folds)], outcomes[len(folds) :]
    validation.pass_on_remarks(own, "in cross-validation")
    validation.pass_on_remarks(others, "in the plain model")
    predictions = [outcome.predictions for outcome in own if outcome.predictions is not None]
    probabilities = [outcome.probabilities for outcome in own if outcome.probabilities is not None]
    if len(predictions) < len(folds):
        raise SolveError("the model could not be fitted without one of the folds")
    return [
        ScoreComparison(
            Score.by_folds(name, (outcome.scores for outcome in own), len(rows)),
            Score.by_folds(name, (outcome.baselines for outcome in own), len(rows)),
            Score.by_folds(name, (outcome.scores for outcome in others), len(rows)) if others else None,
            np.concatenate([held for _, held in folds]),
            np.concatenate(predictions),
            np.concatenate(probabilities) if probabilities else None,
            (validation.held_out_losses(own), validation.held_out_losses(others)),
        )
        for name in names
    ]


def on_test(
    model: FittedModel,
    plain: tuple[CheckedSpec, FitOptions] | None,
    training: Dataset,
    test: Dataset,
    names: list[str],
    scored_at: Mapping[str, Any] | None = None,
) -> list[ScoreComparison]:
    """`model` was fitted on `training`. The `plain` model, unless it is None, is fitted here.

    `scored_at` holds parameter values for the loss.
    """
    model = model.with_values(scored_at or {})
    by_class = not model.spec.regression
    count = min(_BATCHES, most_folds(test, by_class)[0])
    batches = folds_of(test, count, 0, by_class) if count > 1 else []

    def scored(name: str, fitted: FittedModel, rows: Dataset, constant: Any = None) -> Score:
        whole = score(fitted, rows, name, constant)
        if name in _MEANS:
            parts = [score(fitted, rows[held], name, constant) for _, held in batches]
        else:  # R² and the like go wild on a few rows, so these are the jackknife's pseudo-values
            with warnings.catch_warnings(action="ignore"):  # they were given for the whole
                others = [score(fitted, rows[kept], name, constant) for kept, _ in batches]
            parts = [count * whole - (count - 1) * other for other in others]
        return Score(name, whole, np.array(parts), len(rows))

    own, of_plain = {name: scored(name, model, test) for name in names}, {}
    losses: tuple[Array | None, Array | None] = row_losses(model, test) if RISK in names else None, None
    if plain is not None:
        spec, options = plain
        kept, held = imputed(spec, training, training), imputed(spec, test, training)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            rival = fit(spec, kept, options).with_values(scored_at or {})
            of_plain = {name: scored(name, judged(rival, name, model.spec, kept), held) for name in names}
            losses = losses[0], row_losses(rival, held) if RISK in names else None
        validation.pass_on_remarks(
            [validation.FoldOutcome({}, [str(w.message) for w in caught])], "in the plain model"
        )
    trivial = {name: scored(name, model, test, baseline(model, training, name)) for name in names}
    found = np.arange(len(test)), model.predict(test), model.probabilities(test) if AUC in names else None
    return [ScoreComparison(own[name], trivial[name], of_plain.get(name), *found, losses) for name in names]


def notes_on_scores(model: FittedModel, constant: Any, names: Sequence[str]) -> list[str]:
    """What the baseline predicts by the first of these scores, and how to read them."""
    value = constant.predict([[0]])[0]
    if names[0] == RISK:
        always = "the constant that does best by that score"
    elif model.classes is None:
        always = f"{value + 0.0:.5g}"
    else:
        always = model.class_names[np.searchsorted(model.classes, value)]
    rates = ", or the classes' shares as probabilities" if AUC in names and names[0] != RISK else ""
    direction = " A lower loss is better." if set(LOWER_IS_BETTER) & set(names) else ""
    notes = [f"The baseline ignores the features: always {always}{rates}.{direction}"]
    if RISK in names:
        notes.append(
            f"The risk is the spec's, over {model.spec.over}, and the loss is the mean; neither is disturbed."
        )
    if CERTIFIED in names:
        notes.append(
            "A row is certified if it keeps its right label under every disturbance, net of its discount."
        )
    if names[0] == LOG_LOSS:
        notes.append(
            "Some targets are limits, so the loss is the negative log-likelihood of censored residuals."
        )
    return notes

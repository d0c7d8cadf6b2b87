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
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from sklearn.base import clone

from crc_compiler.analysis import validation
from crc_compiler.analysis.examples import Examples, Fold
from crc_compiler.analysis.scoring import COVERAGE, LOSS, baseline, merit, score
from crc_compiler.arrays import Array
from crc_compiler.derivation.derivations import compile_model
from crc_compiler.errors import CRCWarning, SolveError, SpecError
from crc_compiler.estimators.fitted import Fitted

_ON_NOISE = ("uncertainty", "noise", "measured x", "measured y")
_OF_LABELS = ("accuracy", "balanced_accuracy", "f1", "precision", "recall", "jaccard", "matthews")
_MEANS = ("accuracy", LOSS)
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
            (".2%", ".2%") if self.name in ("accuracy", COVERAGE) else (".3g" if sign else "#.5g", ".2g")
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


def plain_model(estimator: Any) -> Any:
    """An unfitted copy that takes the data as they are: no discount, risk or `measured`.

    None if the estimator is such a one already, or if its loss rests on those statements.
    """
    spec = Fitted(estimator).spec
    declared = spec.declarations
    dropped = [statement.place for slot, statement in declared.statements.items() if slot in _ON_NOISE]
    if spec.uncertainty.term == 0 and not spec.measured:
        return None
    every = (*declared.params.values(), *declared.lets.values(), *declared.statements.values())
    lines = dropped[0].source.text.split("\n")
    for place in dropped:
        end = min((s.place.line for s in every if s.place.line > place.line), default=len(lines) + 1)
        lines[place.line - 1 : end - 1] = [""] * (end - place.line)
    try:
        return clone(estimator).set_params(spec=compile_model("\n".join(lines)).text)
    except SpecError as error:
        warnings.warn(f"this spec has no plain model: {error.message}", CRCWarning, stacklevel=2)
        return None


def by_folds(estimator: Any, rows: Examples, folds: Sequence[Fold], name: str) -> ScoreComparison:
    """Each model is fitted anew without each fold, and scored on it."""
    plain = plain_model(estimator)
    trials = [validation.FoldTrial(estimator, rows, fold, [name], in_full=True) for fold in folds]
    trials += [validation.FoldTrial(plain, rows, fold, [name]) for fold in folds if plain is not None]
    outcomes = validation.run(trials, jobs=1)
    own, others = outcomes[: len(folds)], outcomes[len(folds) :]
    validation.pass_on_remarks(own, "in cross-validation")
    validation.pass_on_remarks(others, "in the plain model")
    predictions = [outcome.predictions for outcome in own if outcome.predictions is not None]
    if len(predictions) < len(folds):
        raise SolveError("the model could not be fitted without one of the folds")
    return ScoreComparison(
        Score.mean_of(name, [outcome.scores[name] for outcome in own], len(rows)),
        Score.mean_of(name, [outcome.baseline for outcome in own], len(rows)),
        Score.mean_of(name, [outcome.scores[name] for outcome in others], len(rows)) if others else None,
        np.concatenate([held for _, held in folds]),
        np.concatenate(predictions),
    )


def on_test(
    model: Any,
    plain: Any,
    training: Examples,
    test: Examples,
    name: str,
    scored_at: Mapping[str, Any] | None = None,
) -> ScoreComparison:
    """`model` was fitted on `training`. The `plain` estimator, unless it is None, is fitted here.

    `scored_at` holds parameter values for the loss.
    """
    model = copy(model).set_params(**scored_at or {})
    by_class = not Fitted(model).regression
    count = min(_BATCHES, test.most_folds(by_class)[0])
    batches = test.folds(count, 0, by_class) if count > 1 else []

    def scored(fitted: Any, rows: Examples, constant: Any = None) -> Score:
        whole = score(fitted, rows, name, constant)
        if name in _MEANS:
            parts = [score(fitted, rows[held], name, constant) for _, held in batches]
        else:  # R² and the like go wild on a few rows, so these are the jackknife's pseudo-values
            with warnings.catch_warnings(action="ignore"):  # they were given for the whole
                others = [score(fitted, rows[kept], name, constant) for kept, _ in batches]
            parts = [count * whole - (count - 1) * other for other in others]
        return Score(name, whole, np.array(parts), len(rows))

    own, of_plain = scored(model, test), None
    if plain is not None:
        kept, held = validation.prepared(plain, training, test)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            of_plain = scored(kept.train(clone(plain)).set_params(**scored_at or {}), held)
        validation.pass_on_remarks(
            [validation.FoldOutcome({}, [str(w.message) for w in caught])], "in the plain model"
        )
    trivial = scored(model, test, baseline(model, training, name))
    return ScoreComparison(
        own, trivial, of_plain, np.arange(len(test)), model.predict(test.X, **test.per_row)
    )


def constant_described(model: Any, constant: Any) -> str:
    """What a baseline predicts."""
    value = constant.predict([[0]])[0]
    if Fitted(model).regression:
        return f"always {value + 0.0:.5g}"
    return f"always {Fitted(model).class_names[np.searchsorted(model.classes_, value)]}"

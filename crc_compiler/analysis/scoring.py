"""How good a fitted model is on some rows, and how good a constant is.

A target that is a limit has no residual, and a loss at the limit would favour a fit that takes limits for
values. Such rows are scored by the log loss of a censored Gaussian, at the deviation σ that suits the
residuals best:

    −log(φ(r/σ)/σ) for a value,      −log Φ(−side·r/σ) for a limit.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy import optimize, stats
from sklearn import metrics
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils.metaestimators import available_if

from crc_compiler.analysis.certification import largest_leads, with_statistics
from crc_compiler.analysis.row_losses import best_constant, bound_loss, row_losses, stated_risk
from crc_compiler.analysis.sample import Sample
from crc_compiler.arrays import Array
from crc_compiler.data.dataset import Dataset
from crc_compiler.errors import DataError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.elaborate import ROW_FIELDS
from crc_compiler.language.stated import inputs_of
from crc_compiler.training.fitted import FittedModel

# The names that are not scikit-learn's.
LOSS, RISK, LOG_LOSS = LOWER_IS_BETTER = "loss", "risk", "log_loss"
COVERAGE, AUC, CERTIFIED = "coverage", "auc", "certified_accuracy"
_OF_ONE_CLASS = ("f1", "precision", "recall", "jaccard", "average_precision")
_BY_MEAN_OR_MEDIAN = (
    "r2", "explained_variance", "neg_mean_squared_error", "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
)  # fmt: skip
_PRECISION = 1e-12  # of the best constant, relative to its bracket
_MOST_DOUBLINGS = 100  # of that bracket
_BEYOND_LIMITS = 10  # ranges of the targets
_LOG_RANGE = 20  # of σ, about the largest residual


def scorings(spec: CheckedSpec, *scored: Dataset | None) -> list[str]:
    """The default score for these tables, and then those that are shown beside it."""
    of_risk = [RISK, LOSS] if spec.over else []
    if not spec.regression:
        names = [*of_risk, "accuracy", *[LOG_LOSS, AUC] * (spec.link == "logit")]
        return names + [CERTIFIED] * all(_can_certify(spec, rows) for rows in (None, *scored))
    return of_risk or [LOG_LOSS if any(rows is not None and "y" in rows.limits for rows in scored) else LOSS]


def _can_certify(spec: CheckedSpec, rows: Dataset | None) -> bool:
    """A test table may lack the error bars that a discount uses."""
    if not spec.is_linear or spec.uncertainty.term == 0:
        return False
    needed = {name for name in spec.by_row if spec.parameters[name].default is None}
    return rows is None or (not rows.is_distributed and needed - spec.of_errors_alone <= rows.per_row.keys())


def merit(name: str, value: float) -> float:
    """A score with the sign that makes higher better."""
    return -value if name in LOWER_IS_BETTER else value


def label_of(name: str) -> str:
    """A score's name in a sentence."""
    return {LOG_LOSS: "log loss", AUC: "AUC", CERTIFIED: "certified accuracy"}.get(name, name)


def _mean(by_row: Array, weights: Any) -> float:
    """A row of weight 0 plays no part, even if its value is infinite."""
    if weights is None:
        return float(np.mean(by_row))
    weights = np.asarray(weights)
    return float(np.average(np.where(weights > 0, by_row, 0), weights=weights))


def quantile_level(model: FittedModel, rows: Dataset) -> float | None:
    """τ, if the loss is a pinball loss with one τ for all rows, however the spec spells it."""
    spec = model.spec
    by_row = any(s.name in (*rows.per_row, *ROW_FIELDS) for s in inputs_of(spec.loss.term))
    if not spec.regression or by_row or "y" in rows.limits:
        return None
    (loss, evaluator), residuals = bound_loss(model, rows), np.array([-1e6, -1e-6, 0, 1e-6, 1e6])
    far_below, below, zero, above, far_above = evaluator.value(loss.term, {loss.x: residuals[:, None]})[:, 0]
    is_pinball = zero == 0 < min(below, above) and np.allclose([far_below / below, far_above / above], 1e12)
    return float(above / (above + below)) if is_pinball else None


class _Predictor(BaseEstimator):
    """A model as scikit-learn's scorers take it, with a `Dataset` for X."""

    def __init__(self, model: FittedModel):
        self.model, self.classes_ = model, model.classes

    def __sklearn_tags__(self) -> Any:
        kind = "regressor" if self.model.spec.regression else "classifier"
        return replace(super().__sklearn_tags__(), estimator_type=kind)

    def predict(self, rows: Dataset) -> Any:
        return self.model.predict(rows)

    @available_if(lambda self: not self.model.spec.regression)
    def decision_function(self, rows: Dataset) -> Any:
        scores = self.model.scores(rows)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @available_if(lambda self: self.model.spec.link == "logit")
    def predict_proba(self, rows: Dataset) -> Any:
        return self.model.probabilities(rows)


def judged(model: FittedModel, name: str, judge: CheckedSpec, training: Dataset) -> FittedModel:
    """A plain model, with the discount or risk of its rival's spec, if the score needs it."""
    if name == RISK:
        return replace(model, spec=judge)
    if name != CERTIFIED or model.spec.uncertainty.term != 0:
        return model
    return with_statistics(replace(model, spec=judge), training)


def score(model: FittedModel, rows: Dataset, name: str, constant: Any = None) -> float:
    """The model's score, or that of a `constant` by the model's loss."""
    predictor: Any = _Predictor(model)
    X: Any = rows
    if constant is not None:
        predictor, X = constant, np.zeros((len(rows), 1))
    if name == CERTIFIED and constant is None:
        return _mean(largest_leads(Sample(model, rows))[0] < 0, rows.weights)
    name = "accuracy" if name == CERTIFIED else name  # no disturbance moves a constant
    if model.spec.regression and name == LOG_LOSS:
        return _censored_log_loss(np.asarray(rows.y - predictor.predict(X)), rows)
    if "y" in rows.limits:
        raise DataError(f"targets that are limits cannot be scored by {name}; use --scoring {LOG_LOSS}")
    if name in (LOG_LOSS, AUC):
        return _of_probabilities(name, predictor.predict_proba(X), model, rows)
    if name == COVERAGE:  # the fit passes through some rows, and rounding must not decide their side
        residuals = np.asarray(rows.y - predictor.predict(X))
        return _mean(residuals <= 1e-7 * residuals.std(), rows.weights)
    if name in (LOSS, RISK):
        losses = row_losses(model, rows, None if constant is None else constant.constant_[0])
        return stated_risk(model, rows, losses) if name == RISK else _mean(losses, rows.weights)
    scorer = metrics.get_scorer(name)
    if name in _OF_ONE_CLASS and model.classes is not None:  # scikit-learn would look for the label 1
        method = ("decision_function", "predict_proba") if name == "average_precision" else "predict"
        function = getattr(metrics, f"{name}_score")
        scorer = metrics.make_scorer(function, response_method=method, pos_label=model.classes[-1])
    weights = {} if rows.weights is None else {"sample_weight": rows.weights}
    try:
        with warnings.catch_warnings(action=None if constant is None else "ignore"):
            return float(scorer(predictor, X, rows.y, **weights))
    except DataError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(
            f"cannot score this model by {name}: {str(error).rstrip('.')}; choose another --scoring"
        ) from None


def _of_probabilities(name: str, probabilities: Any, model: FittedModel, rows: Dataset) -> float:
    """The AUC is the mean over the classes that are there, each against the rest; NaN if only one is."""
    probabilities, is_of = np.asarray(probabilities), np.asarray(rows.y)[:, None] == model.classes
    if name == LOG_LOSS:
        return float(metrics.log_loss(is_of, probabilities, sample_weight=rows.weights))
    present = np.flatnonzero(
        (is_of.T * (1 if rows.weights is None else np.asarray(rows.weights))).any(axis=1)
    )
    if len(present) < 2:
        return np.nan
    return float(
        metrics.roc_auc_score(is_of[:, present], probabilities[:, present], sample_weight=rows.weights)
    )


def _censored_log_loss(residuals: Array, rows: Dataset) -> float:
    sides = np.asarray(rows.limits["y"])[:, 0] if "y" in rows.limits else 0
    start = np.log(np.abs(residuals).max() or 1.0)

    def mean_loss(log_deviation: float) -> float:
        z = residuals / np.exp(log_deviation)
        logs = np.where(sides, stats.norm.logcdf(-sides * z), stats.norm.logpdf(z) - log_deviation)
        return -_mean(logs, rows.weights)

    return float(optimize.minimize_scalar(mean_loss, bounds=(start - _LOG_RANGE, start + _LOG_RANGE)).fun)


def baseline(model: FittedModel, training: Dataset, name: str) -> Any:
    """The predictor that ignores the features and does best on the training rows, by this score."""
    y, weights = (
        np.asarray(training.y),
        np.asarray(np.ones(len(training)) if training.weights is None else training.weights),
    )
    training = replace(training, y=y, weights=None if training.weights is None else weights)
    if name == RISK or (name == LOSS and model.classes is not None):
        return _constant(best_constant(model, training, name == RISK))
    if (classes := model.classes) is not None:
        shares = np.bincount(np.searchsorted(classes, y), weights, len(classes))
        # Scores such as F1 do best with the positive class, however rare.
        others = [] if name in ("accuracy", CERTIFIED, LOG_LOSS, AUC) or len(classes) > 2 else list(np.eye(2))
        candidates = [DummyClassifier().fit(classes[:, None], classes, each) for each in (shares, *others)]
    else:
        values = [np.average(y, weights=weights), np.quantile(y, 0.5, weights=weights, method="inverted_cdf")]
        if name == LOSS and not model.spec.link:
            values += _least_loss(model, training)
        elif name not in _BY_MEAN_OR_MEDIAN:
            values.append(_best_among_targets(model, training, name))
        candidates = [_constant(value) for value in values]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda constant: merit(name, score(model, training, name, constant)))


def _constant(value: Any) -> Any:
    return DummyRegressor().fit([[0]], [value])


def _best_among_targets(model: FittedModel, training: Dataset, name: str) -> float:
    """scikit-learn's errors grow with a residual's size, so their best constant lies among the targets.

    That of limits may lie beyond them.
    """
    low, span = training.y.min(), np.ptp(training.y)
    beyond = _BEYOND_LIMITS * ("y" in training.limits)

    def error(share: float) -> float:
        return -score(model, training, name, _constant(low + share * span))

    found = optimize.minimize_scalar(error, bounds=(-beyond, 1 + beyond), options={"xatol": 1e-9})
    return float(low + span * found.x)


def _least_loss(model: FittedModel, training: Dataset) -> list[float]:
    """Where the slope of the mean loss changes its sign, and to either side, in case its domain ends there.

    A loss may be least at any residual, so the bracket grows beyond the targets as far as it must.
    """
    (loss, evaluator), y = bound_loss(model, training), training.y
    counted = np.ones(len(y), dtype=bool) if training.weights is None else training.weights > 0

    @cache
    def predictions() -> Array:
        return np.asarray(model.predict(training))

    def slope(constant: float) -> float:
        losses, slopes = evaluator.gradient(loss.term, {loss.x: (y - constant)[:, None]}, loss.x)
        outside = counted & ~(np.isfinite(losses) & np.isfinite(slopes))[:, 0]
        if outside.any():  # a row's loss is finite at the model's prediction, which shows the way back
            return float(np.sign(constant - predictions()[outside.argmax()]))
        return float(np.sign(_mean(-slopes[:, 0], training.weights)))

    low, high = float(y.min()), float(y.max())
    for _ in range(_MOST_DOUBLINGS):
        width = (high - low) or abs(low) or 1.0
        if slope(low) > 0:
            low -= width
        elif slope(high) < 0:
            high += width
        else:
            step = _PRECISION * width + np.spacing(abs(low) + abs(high))
            root = optimize.bisect(slope, low, high, xtol=step)
            return [root, root - 4 * step, root + 4 * step]
    return [low, high]  # the loss falls for ever, toward one of them

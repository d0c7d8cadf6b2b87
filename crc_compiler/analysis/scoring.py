"""How good a fitted model is on some rows, and how good a constant is."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import optimize
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

from crc_compiler.analysis.examples import Examples
from crc_compiler.arrays import Array, filled
from crc_compiler.derivation.derivations import blaming_values
from crc_compiler.errors import DataError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.language.binding import Setting
from crc_compiler.language.elaborate import ROW_FIELDS
from crc_compiler.symbolic.evaluation.evaluator import Evaluator

LOSS, COVERAGE = "loss", "coverage"  # the names that are not scikit-learn's
_OF_ONE_CLASS = ("f1", "precision", "recall", "jaccard", "average_precision")
_BY_MEAN_OR_MEDIAN = (
    "r2", "explained_variance", "neg_mean_squared_error", "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
)  # fmt: skip
_PRECISION = 1e-12  # of the best constant, relative to its bracket
_MOST_DOUBLINGS = 100  # of that bracket


def default_scoring(regression: bool) -> str:
    return LOSS if regression else "accuracy"


def merit(name: str, value: float) -> float:
    """A score with the sign that makes higher better."""
    return -value if name == LOSS else value


def loss_function(model: Any, rows: Examples) -> Callable[[Array], Array]:
    """The spec's own loss at each row's residual, with no disturbance."""
    loss, evaluator = _bound_loss(model, rows)
    return lambda residuals: evaluator.value(loss.term, {loss.x: residuals[:, None]})[:, 0]


def _bound_loss(model: Any, rows: Examples) -> tuple[Any, Evaluator]:
    fitted = Fitted(model)
    spec, values = fitted.spec, fitted.values(**rows.per_row)

    def statistic(name: str) -> Any:
        if name not in ROW_FIELDS:
            return fitted.statistics[name]
        true_rows = fitted.rows(rows.X, rows.per_row)[0]
        return filled(true_rows.X) if name == "row.x" else true_rows.covariances()

    names = getattr(model, "feature_names_in_", None)
    setting = Setting(rows.X.shape[1], names, len(rows), None, statistic)
    with blaming_values():
        bound = spec.derive(spec.losses, spec.binder(values, setting).bind(spec.losses.inputs))
    return bound.derived, bound.evaluator()


def _mean(by_row: Array, weights: Any) -> float:
    """A row of weight 0 plays no part, even if its value is infinite."""
    if weights is None:
        return float(np.mean(by_row))
    weights = np.asarray(weights)
    return float(np.average(np.where(weights > 0, by_row, 0), weights=weights))


def quantile_level(model: Any, rows: Examples) -> float | None:
    """τ, if the loss is a pinball loss with one τ for all rows, however the spec spells it."""
    spec = Fitted(model).spec
    if not spec.regression or any(s.name in (*rows.per_row, *ROW_FIELDS) for s in spec.losses.inputs):
        return None
    far_below, below, zero, above, far_above = loss_function(model, rows)(
        np.array([-1e6, -1e-6, 0, 1e-6, 1e6])
    )
    is_pinball = zero == 0 < min(below, above) and np.allclose([far_below / below, far_above / above], 1e12)
    return float(above / (above + below)) if is_pinball else None


def score(model: Any, rows: Examples, name: str, constant: Any = None) -> float:
    """The model's score, or that of a `constant` by the model's loss."""
    predictor, X = Fitted(model).with_bars(rows.per_row), rows.X
    if constant is not None:
        predictor, X = constant, np.zeros((len(rows), 1))
    if name in (LOSS, COVERAGE):
        residuals = np.asarray(rows.y - predictor.predict(X))
        # The fit passes through some rows, and rounding must not decide their side.
        by_row = (
            loss_function(model, rows)(residuals) if name == LOSS else residuals <= 1e-7 * residuals.std()
        )
        return _mean(by_row, rows.weights)
    scorer = metrics.get_scorer(name)
    if name in _OF_ONE_CLASS and hasattr(model, "classes_"):  # scikit-learn would look for the label 1
        method = ("decision_function", "predict_proba") if name == "average_precision" else "predict"
        function = getattr(metrics, f"{name}_score")
        scorer = metrics.make_scorer(function, response_method=method, pos_label=model.classes_[-1])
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


def baseline(model: Any, training: Examples, name: str) -> Any:
    """The predictor that ignores the features and does best on the training rows, by this score."""
    y, weights = (
        np.asarray(training.y),
        np.asarray(np.ones(len(training)) if training.weights is None else training.weights),
    )
    training = Examples(training.X, y, None if training.weights is None else weights, training.per_row)
    if not Fitted(model).regression:
        classes = model.classes_
        shares = np.bincount(np.searchsorted(classes, y), weights, len(classes))
        # Scores such as F1 do best with the positive class, however rare.
        others = [] if name == "accuracy" or len(classes) > 2 else list(np.eye(2))
        candidates = [DummyClassifier().fit(classes[:, None], classes, each) for each in (shares, *others)]
    else:
        values = [np.average(y, weights=weights), np.quantile(y, 0.5, weights=weights, method="inverted_cdf")]
        if name == LOSS:
            values += _least_loss(model, training)
        elif name not in _BY_MEAN_OR_MEDIAN:
            values.append(_best_among_targets(model, training, name))
        candidates = [_constant(value) for value in values]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda constant: merit(name, score(model, training, name, constant)))


def _constant(value: float) -> Any:
    return DummyRegressor().fit([[0]], [value])


def _best_among_targets(model: Any, training: Examples, name: str) -> float:
    """scikit-learn's errors grow with a residual's size, so their best constant lies among the targets."""
    low, span = training.y.min(), np.ptp(training.y)

    def error(share: float) -> float:
        return -score(model, training, name, _constant(low + share * span))

    return low + span * optimize.minimize_scalar(error, bounds=(0, 1), options={"xatol": 1e-9}).x


def _least_loss(model: Any, training: Examples) -> list[float]:
    """Where the slope of the mean loss changes its sign, and to either side, in case its domain ends there.

    A loss may be least at any residual, so the bracket grows beyond the targets as far as it must.
    """
    (loss, evaluator), y = _bound_loss(model, training), training.y
    counted = np.ones(len(y), dtype=bool) if training.weights is None else training.weights > 0

    @cache
    def predictions() -> Array:
        return np.asarray(model.predict(training.X, **training.per_row))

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

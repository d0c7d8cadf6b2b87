"""How good a fitted model is on some rows, and how good a constant is."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

from crc_compiler.analysis.examples import Examples
from crc_compiler.arrays import Array, filled
from crc_compiler.errors import DataError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.frontend.elaborate import ROW_FIELDS
from crc_compiler.frontend.model import blaming_values
from crc_compiler.frontend.parameters import Setting

LOSS, COVERAGE = "loss", "coverage"  # the names that are not scikit-learn's
_OF_ONE_CLASS = ("f1", "precision", "recall", "jaccard", "average_precision")


def default_scoring(regression: bool) -> str:
    return LOSS if regression else "accuracy"


def merit(name: str, value: float) -> float:
    """A score with the sign that makes higher better."""
    return -value if name == LOSS else value


def loss_function(model: Any, rows: Examples) -> Callable[[Array], Array]:
    """The spec's own loss at each row's residual, with no disturbance."""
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
    loss, evaluator = bound.derived, bound.evaluator()
    return lambda residuals: evaluator.value(loss.term, {loss.x: residuals[:, None]})[:, 0]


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
        return float(np.average(by_row, weights=rows.weights))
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
        values += [_least_loss(model, training)] if name == LOSS else []
        candidates = [DummyRegressor().fit([[0]], [value]) for value in values]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda constant: merit(name, score(model, training, name, constant)))


def _least_loss(model: Any, training: Examples) -> float:
    loss, low, span = loss_function(model, training), training.y.min(), np.ptp(training.y)

    def mean_loss(share: float) -> float:
        return np.average(loss(training.y - low - share * span), weights=training.weights)

    with np.errstate(invalid="ignore"):  # a loss may be infinite
        return low + span * minimize_scalar(mean_loss, bounds=(-1, 2), options={"xatol": 1e-9}).x

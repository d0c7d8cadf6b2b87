"""How good a fitted model is on some rows."""

from typing import Any

import numpy as np
from sklearn import metrics

from crc_compiler.cli.data import by_line, features, for_rows
from crc_compiler.cli.options import WrongCall
from crc_compiler.errors import DataError, did_you_mean
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.frontend.elaborate import ROW_FIELDS
from crc_compiler.frontend.model import blaming_values
from crc_compiler.frontend.parameters import Setting
from crc_compiler.tables import Dataset

_OF_ONE_CLASS = ("f1", "precision", "recall", "jaccard", "average_precision")


def scoring_name(chosen: str | None, regression: bool) -> str:
    default = "loss" if regression else "accuracy"
    known = [default, *metrics.get_scorer_names()]
    if chosen and chosen not in known:
        hint = did_you_mean(chosen, known) or f"; use {default}, or a scikit-learn scorer"
        raise WrongCall(f"--scoring: unknown name '{chosen}'{hint}")
    return chosen or default


def losses(model: Any, data: Dataset, residuals: np.ndarray) -> np.ndarray:
    """The spec's own loss at each row's residual, with no disturbance."""
    fitted = Fitted(model)
    spec, values = fitted.spec, fitted.values(**data.per_row)

    def statistic(name: str) -> Any:
        if name not in ROW_FIELDS:
            return fitted.statistics[name]
        if "x" not in spec.measured:
            return data.X
        rows = fitted.rows(features(data, model), data.per_row)[0]
        return rows.X if name == "row.x" else rows.covariances()

    setting = Setting(data.X.shape[1], data.feature_names, len(residuals), None, statistic)
    with blaming_values():
        bound = spec.derive(spec.losses, spec.binder(values, setting).bind(spec.losses.inputs))
    return bound.evaluator().value(bound.derived.term, {bound.derived.x: residuals[:, None]})[:, 0]


def quantile_level(model: Any, data: Dataset) -> float | None:
    """τ, if the loss is a pinball loss with one τ for all rows, however the spec spells it."""
    spec = Fitted(model).spec
    if not spec.regression or any(s.name in (*data.per_row, *ROW_FIELDS) for s in spec.losses.inputs):
        return None
    far_below, below, zero, above, far_above = losses(model, data, np.array([-1e6, -1e-6, 0, 1e-6, 1e6]))
    is_pinball = zero == 0 < min(below, above) and np.allclose([far_below / below, far_above / above], 1e12)
    return float(above / (above + below)) if is_pinball else None


def score(model: Any, data: Dataset, name: str) -> float:
    with by_line(data):
        return _score(for_rows(model, data), data, name)


def _score(model: Any, data: Dataset, name: str) -> float:
    X, weights = features(data, model), data.weights
    if name in ("loss", "coverage"):
        residuals = np.asarray(data.y - model.predict(X))
        # The fit passes through some rows, and rounding must not decide their side.
        by_row = losses(model, data, residuals) if name == "loss" else residuals <= 1e-7 * residuals.std()
        return float(np.average(by_row, weights=weights))
    scorer = metrics.get_scorer(name)
    if name in _OF_ONE_CLASS and hasattr(model, "classes_"):  # scikit-learn would look for the label 1
        method = "decision_function" if name == "average_precision" else "predict"
        function = getattr(metrics, f"{name}_score")
        scorer = metrics.make_scorer(function, response_method=method, pos_label=model.classes_[-1])
    try:
        return float(scorer(model, X, data.y, **{} if weights is None else {"sample_weight": weights}))
    except DataError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(
            f"cannot score this model by {name}: {str(error).rstrip('.')}; choose another --scoring"
        ) from None

"""How good a fitted model is on some rows, and on held-out folds."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import metrics, model_selection
from sklearn.base import clone

from crc_compiler.cli.data import features, train
from crc_compiler.cli.options import WrongCall
from crc_compiler.errors import CRCWarning, DataError, SolveError, did_you_mean
from crc_compiler.frontend.model import blaming_values
from crc_compiler.frontend.parameters import Setting
from crc_compiler.tables import Dataset

Fold = tuple[np.ndarray, np.ndarray]
_OF_ONE_CLASS = ("f1", "precision", "recall", "jaccard", "average_precision")


def default_scoring(regression: bool) -> str:
    return "loss" if regression else "accuracy"


def check_scoring(name: str, regression: bool) -> None:
    known = [*["loss", "coverage"] * regression, *metrics.get_scorer_names()]
    if name not in known:
        hint = did_you_mean(name, known) or f"; use {default_scoring(regression)}, or a scikit-learn scorer"
        raise WrongCall(f"--scoring: unknown name '{name}'{hint}")


def losses(model: Any, data: Dataset, residuals: np.ndarray) -> np.ndarray:
    """The spec's own loss at each row's residual, with no disturbance."""
    spec, values = model._model, {k: v for k, v in model._values.items() if v is not None} | data.per_row
    known = model._statistics | {"row.x": data.X}
    setting = Setting(data.X.shape[1], data.feature_names, len(residuals), None, known.__getitem__)
    with blaming_values():
        bound = spec.derive(spec.losses, spec.binder(values, setting).bind(spec.losses.inputs))
    return bound.evaluator().value(bound.derived.term, {bound.derived.x: residuals[:, None]})[:, 0]


def quantile_level(model: Any, data: Dataset) -> float | None:
    """τ, if the loss is a pinball loss with one τ for all rows, however the spec spells it."""
    spec = model._model
    if not spec.regression or any(s.name in data.per_row or s.name == "row.x" for s in spec.losses.inputs):
        return None
    far_below, below, zero, above, far_above = losses(model, data, np.array([-1e6, -1e-6, 0, 1e-6, 1e6]))
    is_pinball = zero == 0 < min(below, above) and np.allclose([far_below / below, far_above / above], 1e12)
    return float(above / (above + below)) if is_pinball else None


def score(model: Any, data: Dataset, name: str) -> float:
    X, weights = features(data, model), data.weights
    if name in ("accuracy", "loss", "coverage") and (name == "accuracy") != model._model.regression:
        predicted = np.asarray(model.predict(X))
        if name == "loss":
            return float(np.average(losses(model, data, data.y - predicted), weights=weights))
        return float(
            np.average(data.y == predicted if name == "accuracy" else data.y <= predicted, weights=weights)
        )
    scorer = metrics.get_scorer(name)
    if name in _OF_ONE_CLASS and hasattr(model, "classes_"):  # scikit-learn would look for the label 1
        method = "decision_function" if name == "average_precision" else "predict"
        function = getattr(metrics, f"{name}_score")
        scorer = metrics.make_scorer(function, response_method=method, pos_label=model.classes_[-1])
    try:
        return float(scorer(model, X, data.y, **{} if weights is None else {"sample_weight": weights}))
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(f"cannot score this model by {name}: {error}; choose another --scoring") from None


def folds(data: Dataset, count: int, seed: int) -> list[Fold]:
    """Shuffled folds that keep groups whole and classes in proportion, without the rows of weight 0."""
    rows = np.arange(len(data.y)) if data.weights is None else np.flatnonzero(data.weights)
    y, groups = data.y[rows], None if data.groups is None else data.groups[rows]
    by_class = data.layout["labels"] is not None
    sizes = {"rows": len(rows)} | ({} if groups is None else {"groups": len(set(groups))})
    if by_class:
        sizes["rows in the smallest class"] = np.unique(y, return_counts=True)[1].min()
    for what in (what for what, size in sizes.items() if size < count):
        raise DataError(f"{count} folds need {count} {what}, and the table has {sizes[what]}; lower --cv")
    splitter = getattr(model_selection, "Stratified" * by_class + "Group" * (groups is not None) + "KFold")
    splits = splitter(count, shuffle=True, random_state=seed).split(rows, y, groups)
    return [(rows[kept], rows[held]) for kept, held in splits]


@dataclass
class Outcome:
    """One fold's result, with its warnings, which a worker process cannot show."""

    scores: dict[str, float]  # NaN when the solve failed
    remarks: list[str]


def try_fold(estimator: Any, data: Dataset, fold: Fold, names: list[str], noise: Any = None) -> Outcome:
    kept, held = (_subset(data, rows) for rows in fold)
    if noise is not None:
        held.X = (held.X.toarray() if sparse.issparse(held.X) else held.X) + noise[fold[1]]
    if (kernel := estimator._model.kernel) and kernel.name == "precomputed":
        for part in (kept, held):
            part.X, part.feature_names = part.X[:, fold[0]], [data.feature_names[j] for j in fold[0]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            model = train(clone(estimator).set_params(verbose=False), kept)
        except SolveError as error:
            return Outcome(dict.fromkeys(names, np.nan), [str(error)])
        return Outcome({name: score(model, held, name) for name in names}, [str(w.message) for w in caught])


def _subset(data: Dataset, rows: np.ndarray) -> Dataset:
    weights = None if data.weights is None else data.weights[rows]
    per_row = {name: values[rows] for name, values in data.per_row.items()}
    return replace(data, X=data.X[rows], y=data.y[rows], weights=weights, per_row=per_row)


def summary(outcomes: list[Outcome], name: str) -> tuple[float, float]:
    """The mean over the folds, and its standard error."""
    scores = np.array([outcome.scores[name] for outcome in outcomes])
    with np.errstate(invalid="ignore"):
        return float(scores.mean()), float(scores.std(ddof=1) / np.sqrt(len(scores)))


def pass_on_remarks(outcomes: Iterable[Outcome], where: str) -> None:
    alike = {re.sub(r"\d[-+.\de]*", "", remark): remark for outcome in outcomes for remark in outcome.remarks}
    for remark in alike.values():
        warnings.warn(f"{where}: {remark}", CRCWarning, stacklevel=1)

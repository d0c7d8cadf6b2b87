"""Rows beside a fitted model, with the spec's values for them and `data.*` as the fit saw them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.arrays import filled
from crc_compiler.data import inputs
from crc_compiler.derivation.derivations import Model, blaming_values
from crc_compiler.errors import DataError, did_you_mean
from crc_compiler.estimators.estimator import CRCEstimator
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.language.binding import Setting, Values
from crc_compiler.language.elaborate import ROW_FIELDS
from crc_compiler.language.preconditions import Unmet
from crc_compiler.symbolic.atoms.symbols import Var
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.new_rows import TrueRows


def require_fitted(model: Any) -> None:
    if not isinstance(model, CRCEstimator):
        raise DataError(
            f"the model must be a CRCClassifier or a CRCRegressor, but is a {type(model).__name__}; "
            "of a search, pass best_estimator_"
        )
    if not hasattr(model, "objective_"):
        raise DataError("the model is not fitted yet; call fit first")


def read_rows(model: Any, X: Any, per_row: dict[str, Any]) -> tuple[TrueRows, dict[str, Any]]:
    require_fitted(model)
    if inputs.is_dask(X):
        raise DataError("an analysis needs its rows in memory; call .compute() on X, or on a part of it")
    own = [name for name, parameter in Fitted(model).spec.parameters.items() if parameter.per == "row"]
    for name in (name for name in per_row if name not in own):
        hint = did_you_mean(name, own) or f"; the spec has {', '.join(own) or 'none'}"
        raise DataError(f"'{name}' is neither an option nor a per-row parameter{hint}")
    return Fitted(model).rows(X, per_row)


@dataclass(frozen=True)
class Sample:
    model: Any
    rows: TrueRows
    y: Array  # the target, or the position of the label among the classes
    weight: Array
    given: dict[str, Any]
    scale: Array | float = 1.0  # on a measured regression's residuals, where the loss is the fit's own

    @classmethod
    def read(cls, model: Any, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any]) -> Sample:
        """Without y, each row has the label or target that the model predicts."""
        require_fitted(model)
        fitted = Fitted(model)
        fitted.require_rows_in_order({"X": X, "y": y, "sample_weight": sample_weight}, per_row)
        rows, per_row = read_rows(model, X, per_row)
        X = rows.X
        for name in fitted.given_by_row:
            if name not in fitted.spec.of_errors_alone and per_row.get(name) is None:
                raise DataError(
                    f"the model was fitted with a value of '{name}' for each row, and these rows must bring "
                    f"their own; pass {name}=…, which may be one value for all"
                )
        if y is None:
            y = decided(model, fitted.scores(X))
        elif len(y := inputs.read_target(y, fitted.regression)) != X.shape[0]:
            raise DataError(f"X has {X.shape[0]} rows but y has {len(y)}; give one target a row")
        elif not fitted.regression:
            positions = {label: k for k, label in enumerate(model.classes_.tolist())}
            for label in (label for label in y.tolist() if label not in positions):
                raise DataError(f"y holds {label!r}, but the model's classes are {list(positions)}")
            y = np.array([positions[label] for label in y.tolist()])
        weight = inputs.read_weights(sample_weight, len(y))
        if not weight.any():
            raise DataError("all sample weights are zero; give at least one row a positive weight")
        return cls(model, rows, y, weight, fitted.values(**per_row))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def X(self) -> Any:
        """Under `measured x`, the true rows' means."""
        return self.rows.X

    @property
    def fitted(self) -> Fitted:
        return Fitted(self.model)

    @property
    def spec(self) -> Model:
        return self.fitted.spec

    @cached_property
    def scores(self) -> Array:
        """One column for each binary problem."""
        return self.fitted.scores(self.X)

    @cached_property
    def signs(self) -> Array:
        """Each row's label, ±1, in each binary problem; 1 in a regression."""
        if self.fitted.regression:
            return np.ones((len(self), 1))
        classes = len(self.model.classes_)
        return np.where(self.y[:, None] == (1 if classes == 2 else np.arange(classes)), 1.0, -1.0)

    def bind(self, needed: Sequence[Var], spec: Model | None = None) -> Values:
        """Values with one row for all, or one for each of these rows."""
        model = self.model

        def statistic(name: str) -> Array:
            if name in ROW_FIELDS:
                return filled(self.X) if name == "row.x" else self.rows.covariances()
            if (value := self.fitted.statistics.get(name)) is None:
                raise Unmet(f"the fit did not record {name}; write the noise with numbers in its place", None)
            return value

        classes = None if self.fitted.regression else model.classes_.tolist()
        names = getattr(model, "feature_names_in_", None)
        setting = Setting(model.n_features_in_, names, len(self), classes, statistic)
        binder = (spec or self.spec).binder(self.given, setting)
        with blaming_values():
            values = binder.bind(needed)
        return {name: v[self.y] if binder.per.get(name) == "class" else v for name, v in values.items()}

    @cached_property
    def values(self) -> Values:
        return self.bind(self.spec.inputs)

    def hedge(self, w: Array, direction: Array, task: Task | None = None) -> tuple[Array, Array]:
        """Each row's g(±w), and a subgradient there: the worst disturbance. A kernel's g needs the task."""
        task = replace(task, values=task.values | self.values) if task else Task(self.spec, self.values, {})
        with blaming_values():
            g, bound = task.regularizer()
        value, slope = np.zeros(len(self)), np.zeros((len(self), len(w)))
        for sign in np.unique(direction):
            found = bound.evaluator().gradient(g.term, {g.x: sign * w[None]}, g.x)
            value = np.where(direction == sign, found[0][:, 0], value)
            np.copyto(slope, found[1], where=(direction == sign)[:, None])
        return value, slope

    def loss(self, scores: Array, k: int = 0) -> tuple[Array, Array]:
        """Each row's loss in problem k, and its slope in the score."""
        with blaming_values():
            bound = self.spec.derive(self.spec.losses, self.values)
        loss, regression = bound.derived, self.fitted.regression
        argument = self.scale * (self.y - scores) if regression else self.signs[:, k] * scores
        value, slope = bound.evaluator().gradient(loss.term, {loss.x: argument[:, None]}, loss.x)
        return value[:, 0], slope[:, 0] * (-self.scale if regression else self.signs[:, k])

    def worst(self, scores: Array, w: Array, k: int = 0, task: Task | None = None) -> tuple[Array, ...]:
        """At the worse end of each row's interval: the loss, its slope, and the disturbance behind it."""
        ends = []
        for direction in (self.signs[:, k], -self.signs[:, k]):
            g, disturbance = self.hedge(w, direction, task)
            with np.errstate(invalid="ignore"):
                ends.append((*self.loss(scores - direction * np.minimum(g, 1e150), k), disturbance, g))
        other = ends[1][0] > ends[0][0]
        loss, slope, disturbance, g = (np.where(other, b.T, a.T).T for a, b in zip(*ends, strict=True))
        return np.where(np.isfinite(g), loss, np.inf), slope, disturbance


def decided(model: Any, scores: Array) -> Array:
    """Predictions in the form of `Sample.y`."""
    if Fitted(model).regression:
        return scores[:, 0]
    return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)

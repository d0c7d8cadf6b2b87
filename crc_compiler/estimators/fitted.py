"""What the analyses and the command line may know of a model, beyond scikit-learn's attributes.

It is an object of its own because an estimator's attribute could take the name of a spec's parameter.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.dataset import Data
from crc_compiler.data.order import by_feature
from crc_compiler.data.per_row import feature_labels, require_rows_in_order
from crc_compiler.derivation.derivations import Model, blaming_values
from crc_compiler.language.binding import Setting, Values
from crc_compiler.solvers.choice import Options
from crc_compiler.training.kernels.gram import Gram
from crc_compiler.training.measurement.error_bars import without_void_bars
from crc_compiler.training.measurement.measuring import Effort, Measurement
from crc_compiler.training.new_rows import TrueRows, read_new, true_rows
from crc_compiler.training.plan import Plan
from crc_compiler.training.subproblem import Fit, train


@dataclass(frozen=True)
class Fitted:
    """The public face of a `CRCClassifier` or a `CRCRegressor`. `spec` and `values` need no fit."""

    estimator: Any

    @property
    def spec(self) -> Model:
        """The checked spec."""
        return self.estimator._model

    @property
    def regression(self) -> bool:
        return self.estimator._regression

    @property
    def statistics(self) -> Values:
        """`data.std` and the like, as the fit saw them."""
        return self.estimator._statistics

    @property
    def given_by_row(self) -> Sequence[str]:
        """The parameters that the fit was given for each row."""
        return self.estimator._given_by_row

    @property
    def kernel(self) -> Gram | None:
        """None for a linear model."""
        return self.estimator._gram

    @property
    def measurement(self) -> Measurement | None:
        """None for a spec without `measured`."""
        return self.estimator._measurement

    @property
    def needs(self) -> Sequence[str]:
        """The error bars that new rows must bring."""
        return self.measurement.needs if self.measurement else ()

    @property
    def class_names(self) -> list[str]:
        """The classes as their table spelled them."""
        labels = getattr(self.estimator, "layout_", {}).get("labels") or {}
        spellings = {label: spelling for spelling, label in labels.items()}
        return [str(spellings.get(label, label)) for label in self.estimator.classes_.tolist()]

    def numbers(self) -> dict[str, float]:
        """The fit's value of C, and of each other parameter that is one number for all rows."""
        spec, names = self.spec, getattr(self.estimator, "feature_names_in_", None)
        shared = [s for s in spec.inputs if s.name in spec.parameters.keys() - spec.varying and not s.dims]
        setting = Setting(self.estimator.n_features_in_, names, statistic=self.statistics.__getitem__)
        with blaming_values():
            values = spec.binder(self.values(), setting).bind(shared, assumptions=False)
        return {symbol.name: float(values[symbol.name].item()) for symbol in shared}

    def with_bars(self, per_row: dict[str, Any]) -> Any:
        """A copy of the estimator that predicts with these values, for callers that can pass no keywords."""
        other = copy.copy(self.estimator)
        other._bars = per_row
        return other

    def rows(self, X: Any, per_row: dict[str, Any]) -> tuple[TrueRows, dict[str, Any]]:
        """Rows in memory as the model scores them, and their per-row values, from keywords or from X."""
        X, per_row = read_new(self.estimator, X, per_row)
        return true_rows(self.estimator, X, per_row), without_void_bars(self.spec, per_row)

    def by_feature(self, value: Any, what: str) -> Any:
        """A series or a frame in the order of the features that it names."""
        return by_feature(value, feature_labels(self.estimator), what)

    def require_rows_in_order(self, beside: dict[str, Any], per_row: dict[str, Any]) -> None:
        """Refuse indexes that show the same rows in different orders."""
        require_rows_in_order(self.estimator, beside, per_row)

    def data(self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any]) -> Data:
        """These rows and targets, read with the fit's population."""
        return self.estimator._read(X, y, sample_weight, per_row, refit=False)

    def values(self, **per_row: Any) -> dict[str, Any]:
        """The parameters that were given a value, with these per-row ones."""
        return self.estimator._given(per_row)

    def scores(self, X: Any) -> Array:
        """One column for each binary problem, for the features that `rows` gives."""
        return self.estimator._score_block(X)

    def plan(self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any], refit: bool = False) -> Plan:
        """The problems on these rows, with explicit features. `data.*` are the fit's, unless `refit`."""
        data = self.estimator._read(X, y, sample_weight, per_row, refit)
        return self.estimator._plan(data).explicit

    def refits(self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any]) -> dict[int, Fit]:
        """A linear model's problems, solved anew on like rows, by their places among its scores.

        A regression keeps its weighting.
        """
        other, started = copy.copy(self.estimator), time.monotonic()
        plan = other._plan(other._read(X, y, sample_weight, per_row, effort=Effort(like=self.measurement)))
        method = "newton" if other.method == "auto" else other.method  # which gains most from a start
        options = Options(other.tol, method, other.solver, other._deadline(started))
        coef, intercepts = np.atleast_2d(other.coef_), np.atleast_1d(other.intercept_)
        with blaming_values():
            return {
                k: train(plan.task, plan.rows_for(positive), options, (coef[k], intercepts[k]))
                for k, positive in zip(plan.places.tolist(), plan.positives, strict=True)
            }

    def without_discount(self, plan: Plan) -> Any:
        """A new estimator: the same loss, penalty and kernel, fitted on a plan's rows with no discount."""
        plain = replace(plan, task=replace(plan.task, robust=False))
        return copy.copy(self.estimator)._fit(plain, time.monotonic(), None)

"""What the analyses and the command line may know of a model, beyond scikit-learn's attributes.

It is an object of its own because an estimator's attribute could take the name of a spec's parameter.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from crc_compiler.arrays import Array
from crc_compiler.estimators.features import Gram
from crc_compiler.estimators.plan import Plan
from crc_compiler.frontend.model import Model
from crc_compiler.frontend.parameters import Values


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

    def values(self, **per_row: Any) -> dict[str, Any]:
        """The parameters that were given a value, with these per-row ones."""
        return self.estimator._given(per_row)

    def scores(self, X: Any) -> Array:
        """One column for each binary problem, for an array or a sparse matrix that has been checked."""
        return self.estimator._score_block(X, checked=True)

    def plan(self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any], refit: bool = False) -> Plan:
        """The problems on these rows, with explicit features. `data.*` are the fit's, unless `refit`."""
        data = self.estimator._read(X, y, sample_weight, per_row, refit)
        return self.estimator._plan(data, per_row).explicit

    def without_discount(self, plan: Plan) -> Any:
        """A new estimator: the same loss, penalty and kernel, fitted on a plan's rows with no discount."""
        plain = replace(plan, task=replace(plan.task, hedged=False))
        return copy.copy(self.estimator)._fit(plain, time.monotonic(), None)

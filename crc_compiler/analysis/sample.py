"""Rows beside a fitted model, with the spec's values for them and `data.*` as the fit saw them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.data import inputs
from crc_compiler.data.blocks import class_positions
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.per_row import require_rows_in_order
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import CRCError, DataError, did_you_mean
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.language.binding import Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.measurement.posterior import Posterior


def observed(
    model: FittedModel, X: Any, y: Any, weights: Any, per_row: dict[str, Any], **beside: Any
) -> Dataset:
    """A caller's rows for an analysis, unless X is a `Dataset` already. More may go `beside` them."""
    if isinstance(X, Dataset):
        return X
    if inputs.is_dask(X):
        raise DataError("an analysis needs its rows in memory; call .compute() on X, or on a part of it")
    spec = model.spec
    if unknown := [name for name in per_row if name not in spec.by_row]:
        hint = did_you_mean(unknown[0], spec.by_row) or f"; the spec has {', '.join(spec.by_row) or 'none'}"
        raise DataError(f"'{unknown[0]}' is neither an option nor a per-row parameter{hint}")
    rows = {"X": X, "y": y, "sample_weight": weights} | beside | per_row
    require_rows_in_order(spec, model.options.values, rows)
    return model.read(
        X, y, weights, per_row | ({"groups": beside.get("groups")} if spec.takes_groups else {})
    )


@dataclass(frozen=True)
class Sample:
    """A model on a dataset in memory. Without targets, each row has the one that the model predicts."""

    model: FittedModel
    dataset: Dataset
    scale: Array | float = 1.0  # on the loss's argument, in the expansion of a likelihood

    @classmethod
    def read(cls, model: Any, X: Any, y: Any, weights: Any, per_row: dict[str, Any], **beside: Any) -> Sample:
        """The arguments of a public analysis."""
        model = fitted_model(model)
        sample = cls(model, observed(model, X, y, weights, per_row, **beside))
        _ = sample.posterior, sample.y  # which check the error bars and the labels
        for name in model.given_by_row:
            if name not in model.spec.of_errors_alone and name not in sample.dataset.per_row:
                raise DataError(
                    f"the model was fitted with a value of '{name}' for each row, and these rows must bring "
                    f"their own; pass {name}=…, which may be one value for all"
                )
        if not sample.weight.any():
            raise DataError("all sample weights are zero; give at least one row a positive weight")
        return sample

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def spec(self) -> CheckedSpec:
        return self.model.spec

    @property
    def coef(self) -> Array:
        """Of a linear model."""
        assert self.model.coef is not None
        return self.model.coef

    @cached_property
    def posterior(self) -> Posterior:
        return self.model.posterior(self.dataset)

    @property
    def X(self) -> Any:
        """Under `measured x`, the true rows' means."""
        return self.posterior.means

    @cached_property
    def y(self) -> Array:
        """The target, or the position of the label among the classes."""
        y, classes = self.dataset.y, self.model.classes
        if y is None:
            return self.model.decisions(self.scores)
        return y if classes is None else class_positions(y, classes)

    @cached_property
    def weight(self) -> Array:
        return inputs.read_weights(self.dataset.weights, len(self))

    @cached_property
    def scores(self) -> Array:
        """One column for each binary subproblem."""
        return self.model.scores_of(self.posterior)

    @cached_property
    def signs(self) -> Array:
        """Each row's label, ±1, in each binary subproblem; 1 in a regression."""
        if self.model.classes is None:
            return np.ones((len(self), 1))
        classes = len(self.model.classes)
        return np.where(self.y[:, None] == (1 if classes == 2 else np.arange(classes)), 1.0, -1.0)

    @cached_property
    def values(self) -> Values:
        dataset = replace(self.dataset, y=self.y) if self.spec.regression else self.dataset
        return self.model.bind(self.spec.inputs, dataset, self.y)

    def regularizer_at(self, w: Array, direction: Array, task: Task | None = None) -> tuple[Array, Array]:
        """Each row's g(±w), and a subgradient there: the worst disturbance. A kernel's g needs the task."""
        if self.spec.in_feature_space and not self.spec.is_linear:
            name = self.spec.in_feature_space[0]
            raise CRCError(f"the discount reads {name} in feature space, so it has no value for other rows")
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
            bound = derive(self.spec).losses.at(self.values)
        loss, of_residual = bound.derived, self.spec.loss_argument == "residual"
        argument = self.scale * (self.y - scores if of_residual else self.signs[:, k] * scores)
        value, slope = bound.evaluator().gradient(loss.term, {loss.x: argument[:, None]}, loss.x)
        return value[:, 0], slope[:, 0] * self.scale * (-1 if of_residual else self.signs[:, k])

    def worst(self, scores: Array, w: Array, k: int = 0, task: Task | None = None) -> tuple[Array, ...]:
        """At the worse end of each row's interval: the loss, its slope, and the disturbance behind it."""
        ends = []
        for direction in (self.signs[:, k], -self.signs[:, k]):
            g, disturbance = self.regularizer_at(w, direction, task)
            with np.errstate(invalid="ignore"):
                ends.append((*self.loss(scores - direction * np.minimum(g, 1e150), k), disturbance, g))
        other = ends[1][0] > ends[0][0]
        loss, slope, disturbance, g = (np.where(other, b.T, a.T).T for a, b in zip(*ends, strict=True))
        return np.where(np.isfinite(g), loss, np.inf), slope, disturbance

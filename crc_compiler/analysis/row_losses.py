"""Each row's loss with no disturbance, their stated risk, and each group's mean."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from crc_compiler.arrays import Array
from crc_compiler.data.blocks import class_positions
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.inputs import read_weights
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import DataError
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.solvers.objective.joint_losses import JOINT_LOSSES
from crc_compiler.solvers.objective.risk import Outcomes
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.training.fit import plan_of
from crc_compiler.training.fitted import NEVER, FittedModel
from crc_compiler.training.formulation.aggregators import risk_of
from crc_compiler.training.subproblem import train

_MOST_MARGIN = 30.0  # of a constant classifier


def bound_loss(model: FittedModel, rows: Dataset) -> tuple[Any, Evaluator]:
    """The spec's loss, and its values for these rows."""
    losses = derive(model.spec).losses
    labels = None if model.classes is None else class_positions(rows.y, model.classes)
    with blaming_values():
        bound = losses.at(model.bind(losses.inputs, rows, labels))
    return bound.derived, bound.evaluator()


def row_losses(model: FittedModel, rows: Dataset, constant: Any = None) -> Array:
    """A `constant` is a prediction, or a classifier's scores."""
    if len(model.intercept) > 1:
        return _joint_losses(model, rows, constant)
    y, (loss, evaluator) = np.asarray(rows.y), bound_loss(model, rows)
    scores = np.asarray(model.scores(rows))[:, 0] if constant is None else np.full(len(y), constant)
    if model.classes is not None:
        arguments = np.where(y == model.classes[1], scores, -scores)
    elif not model.spec.link:
        arguments = y - scores
    else:
        arguments = scores if constant is None else np.log(np.maximum(scores, np.finfo(float).tiny))
    return evaluator.value(loss.term, {loss.x: arguments[:, None]})[:, 0]


def _joint_losses(model: FittedModel, rows: Dataset, constant: Any) -> Array:
    if not model.is_joint or model.classes is None:
        raise DataError(
            "this model sets each class against the rest, so a row has no one loss; choose another --scoring"
        )
    scores = np.asarray(model.scores(rows)).T if constant is None else np.outer(constant, np.ones(len(rows)))
    own = class_positions(rows.y, model.classes), np.arange(len(rows))
    return JOINT_LOSSES[str(model.spec.joint_loss)].value(scores - scores[own], own)


def stated_risk(model: FittedModel, rows: Dataset, losses: Array) -> float:
    """That of the spec's `over` statement."""
    spec, weights = model.spec, read_weights(rows.weights, len(rows))
    counted, groups = weights > 0, _groups(model, rows)
    outcomes = Outcomes.of(weights[counted], None if groups is None else pd.factorize(groups[counted])[0])
    height = float(np.abs(losses[counted & np.isfinite(losses)]).mean()) or 1.0
    with blaming_values():
        risk = risk_of(spec, model.bind_without_rows(spec.risk_inputs, {}), outcomes, height)
    return risk.risk(losses[counted])


def group_losses(model: FittedModel, rows: Dataset, losses: Array) -> dict[str, float]:
    """Empty unless the risk is over groups or classes."""
    if (groups := _groups(model, rows)) is None:
        return {}
    weights = read_weights(rows.weights, len(rows))
    sums = (
        pd.DataFrame({"loss": weights * losses, "weight": weights})[weights > 0]
        .groupby(groups[weights > 0])
        .sum()
    )
    return {str(name): float(mean) for name, mean in (sums.loss / sums.weight).items()}


def _groups(model: FittedModel, rows: Dataset) -> Array | None:
    if model.spec.over == "groups":
        rows.group_positions(model.spec)  # which checks them
        return np.asarray(rows.risk_groups)
    if model.spec.over == "classes" and model.classes is not None:
        return np.array(model.class_names)[class_positions(rows.y, model.classes)]
    return None


def best_constant(model: FittedModel, training: Dataset, by_risk: bool) -> Any:
    """By the stated risk or the mean, either of which is convex in a score."""
    if model.is_joint:
        plan = plan_of(model, training)
        blind = plan.rows.changed(lambda block: replace(block, X=block.X * 0))
        with blaming_values():
            fit = train(replace(plan.task, robust=False, averse=by_risk), blind, plan.solver_options())
        return plan.by_output(fit.b, NEVER)
    weights = read_weights(training.weights, len(training))

    def objective(constant: float) -> float:
        losses = row_losses(model, training, constant)
        return (
            stated_risk(model, training, losses) if by_risk else float(weights @ np.where(weights, losses, 0))
        )

    low, high = (
        (training.y.min(), training.y.max()) if model.classes is None else (-_MOST_MARGIN, _MOST_MARGIN)
    )
    return float(
        optimize.minimize_scalar(objective, bounds=(low, high), options={"xatol": 1e-6 * (high - low)}).x
    )

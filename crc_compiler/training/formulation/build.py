"""A task and its rows, made into a problem in numbers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.data.dataset import RISK_GROUP
from crc_compiler.data.rows import Block, Rows
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.solvers.objective.basis import conditioned
from crc_compiler.solvers.objective.joint import FORWARD, JointObjective, JointProblem
from crc_compiler.solvers.objective.joint_losses import JOINT_LOSSES
from crc_compiler.solvers.objective.problem import Objective, Problem
from crc_compiler.solvers.objective.regularizer import Regularizer
from crc_compiler.solvers.objective.span import in_span
from crc_compiler.solvers.objective.unknowns import WEIGHTS
from crc_compiler.symbolic.atoms.symbols import symbols
from crc_compiler.training.formulation.aggregators import aggregator_of
from crc_compiler.training.formulation.losses import loss_of
from crc_compiler.training.formulation.penalties import largest_weights, penalties_of
from crc_compiler.training.formulation.regularizers import RegularizerBuilder
from crc_compiler.training.formulation.task import Task

_SAMPLED_ROWS = 2000


def build(task: Task, rows: Rows, *, own_cones: bool = False) -> Problem:
    """The problem that a task poses on these rows.

    Parameters
    ----------
    own_cones : bool
        Describe g by its cones, even where cuts would be quicker.
    """
    spec = task.spec
    sample = rows.sample(_SAMPLED_ROWS) if rows.distributed else rows.whole
    level, unit = _level_and_unit(spec, sample)

    features = rows.features if rows.explicit else 1
    rows, builder = RegularizerBuilder.of(task, rows, features)
    datafit = loss_of(task, unit, -(level or 0) * (spec.loss_argument == "score"), robust=builder is not None)
    aggregator = aggregator_of(task, rows.outline(RISK_GROUP) if spec.over else sample, datafit.height)
    height = datafit.height * aggregator.mass
    if rows.explicit:
        fixed = builder.fixed if builder else np.zeros(features, dtype=bool)
        rows, basis = conditioned(rows, level, unit, fixed)
        sizes = np.maximum(basis.sizes, basis.model_sizes)[WEIGHTS]
        basis = basis.within(largest_weights(task, sizes, height))
    else:
        rows, basis = in_span(rows, level, unit)
    if spec.b in symbols(spec.penalty.term):
        basis = replace(basis, origin=task.scaling[0] if task.scaling else np.zeros(rows.features))

    sizes, regularizer = basis.argument_sizes, Regularizer()
    objective = Objective(datafit, aggregator, regularizer, penalties_of(task, sizes, height), basis, unit)
    if task.joint_classes:
        return _joint(task, rows, objective, builder, own_cones)
    if builder:
        rows, regularizer = builder.build(rows, datafit.sides, sizes[WEIGHTS], unit, exact=own_cones)
    return Problem(replace(objective, regularizer=regularizer), rows)


def _joint(
    task: Task, rows: Rows, objective: Objective, builder: RegularizerBuilder | None, own_cones: bool
) -> JointProblem:
    """Each class gets its own regularizer, unless all rows share g's values."""
    labels, by_class = task.joint_classes, [Regularizer()]
    if builder:
        sizes, by_class = objective.basis.argument_sizes[WEIGHTS], []
        for label in labels if builder.per else [None]:
            rows, regularizer = builder.build(rows, (FORWARD,), sizes, objective.unit, own_cones, label)
            by_class.append(regularizer)
    loss = JOINT_LOSSES[str(task.spec.joint_loss)]
    regularizers = tuple(by_class * (len(labels) // len(by_class)))
    return JointProblem(
        JointObjective(**vars(objective), loss=loss, classes=np.array(labels), by_class=regularizers), rows
    )


def _level_and_unit(spec: CheckedSpec, sample: Block) -> tuple[float | None, float]:
    """A typical score, or None without an intercept; and a typical error."""
    if spec.loss_argument == "score" and "row.y" in sample.values:
        mean = np.average(sample.values["row.y"][:, 0], weights=sample.weight)
        return (float(np.log(mean)) if mean > 0 else 0.0) if spec.intercept else None, 1.0
    targets = sample.offset[:: max(len(sample) // _SAMPLED_ROWS, 1)] if spec.regression else np.zeros(1)
    level = float(np.median(targets)) if spec.intercept else None
    deviations = np.abs(targets - (level or 0))
    return level, float(np.median(deviations[deviations > 0])) if deviations.any() else 1.0

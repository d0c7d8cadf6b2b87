"""Fitting goes one way: a plan is reduced, its subproblems are solved, and the reductions are inverted."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from crc_compiler.data.dataset import Dataset
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.training import remarks
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import NEVER, FittedModel
from crc_compiler.training.plan import Plan, Reduction, Starts
from crc_compiler.training.progress import progress
from crc_compiler.training.reductions.feature_map import FeatureMap
from crc_compiler.training.reductions.likelihood import GaussianLikelihood, LogisticLikelihood
from crc_compiler.training.reductions.row_values import Binding, numbering_rows
from crc_compiler.training.reductions.scaling import Standardisation
from crc_compiler.training.reductions.true_rows import Conditioning
from crc_compiler.training.subproblem import Fit, train

REDUCTIONS: tuple[type[Reduction], ...] = (
    Conditioning,
    Standardisation,
    Binding,
    FeatureMap,
    GaussianLikelihood,
    LogisticLikelihood,
)


def fit(
    spec: CheckedSpec, dataset: Dataset, options: FitOptions, last: FittedModel | None = None
) -> FittedModel:
    """Train a model. With `warm_start`, the solvers start from the `last` one."""
    options = options.checked()
    deadline, starts = deadline_for(options), _starts_of(last) if last and options.warm_start else None
    return solve(reduce(replace(Plan.of(spec, dataset, options), deadline=deadline, starts=starts)))


def fit_path(
    spec: CheckedSpec, dataset: Dataset, options: FitOptions, name: str, values: Sequence[Any]
) -> list[FittedModel]:
    """One model for each value of a parameter that is not per row, each started from those before."""
    options, models = options.checked(), list[FittedModel]()
    for value in values:
        own, deadline = options.with_values({name: value}), deadline_for(options)
        if not models:
            plan = Plan.of(spec, dataset, own)
        elif spec.measured:  # the value may change the true rows
            plan = replace(plan, statistics={}, memo={})
        starts = _extrapolated(models[-2:], values[: len(models) + 1])
        models.append(solve(reduce(replace(plan, options=own, deadline=deadline, starts=starts))))
    return models


def reduce(plan: Plan) -> Plan:
    """The plan after each reduction that it needs."""
    for reduction in REDUCTIONS:
        if reduction.accepts(plan):
            plan = reduction.apply(plan)
    return plan


def explicit(plan: Plan) -> Plan:
    """A reduced plan, with explicit features in place of a kernel matrix."""
    feature_map = plan.find(FeatureMap)
    return feature_map.factored(plan) if feature_map else plan


def plan_of(model: FittedModel, dataset: Dataset) -> Plan:
    """The reduced plan on these rows, with the model's own classes, `data.*` and population."""
    return reduce(Plan.of(model.spec, dataset, model.options, fixed=model))


def conditioned(model: FittedModel, dataset: Dataset) -> Plan:
    """The same, reduced only as far as the true rows."""
    plan = Plan.of(model.spec, dataset, model.options, fixed=model)
    return Conditioning.apply(plan) if Conditioning.accepts(plan) else plan


def solve(plan: Plan) -> FittedModel:
    """The model of a reduced plan."""
    with numbering_rows(plan.rows, plan.task.values), blaming_values():
        fits, out_of_time = _solutions(plan)
        remarks.require_accurate_risk(plan, fits)
        coef = plan.by_output(np.vstack([fit.w for fit in fits]))
        intercept = plan.by_output(np.hstack([fit.b for fit in fits]), NEVER)
        dataset = plan.dataset
        model = FittedModel(
            plan.spec, plan.options, dataset.features, plan.classes, coef, intercept, dict(plan.statistics),
            list(dataset.per_row),
        ).with_fits(fits)  # fmt: skip
        if fits[0].density is not None:
            model = replace(
                model, row_weights=np.bincount(plan.rows.outline().index, fits[0].density, len(dataset))
            )
        for reduction in reversed(plan.reductions):
            model = reduction.invert(plan, model)
    remarks.warn(plan, model, out_of_time)
    return model


def _solutions(plan: Plan) -> tuple[list[Fit], bool]:
    """Each subproblem's, and whether the time ran out in any."""
    positives, starts, feature_map = plan.positives, plan.starts, plan.find(FeatureMap)
    shape = (len(plan.places), plan.rows.features) if plan.task.joint_classes else (plan.rows.features,)
    if starts and (len(starts) != len(positives) or starts[0][0].shape != shape):
        starts = None
    fits, out_of_time = [], False
    with progress(plan.options.verbose) as report:
        for i, positive in enumerate(positives):
            options = replace(plan.solver_options(len(positives) - i), report=report)
            start = starts[i] if starts else None
            if feature_map and not plan.rows.explicit:
                fits.append(feature_map.train_in_span(plan, positive, options, start))
            else:
                fits.append(train(plan.task, plan.rows_for(positive), options, start))
            out_of_time |= not fits[-1].gap <= options.tol and time.monotonic() >= options.deadline
    return fits, out_of_time


def refit(model: FittedModel, dataset: Dataset) -> list[Fit]:
    """A linear model's subproblems, solved anew on like rows."""
    assert model.coef is not None
    options = model.options
    if options.method == "auto":
        options = replace(options, method="newton")  # which gains most from a start
    deadline = deadline_for(options)
    plan = reduce(replace(Plan.of(model.spec, dataset, options), near=model, deadline=deadline))
    with blaming_values():
        return [
            train(plan.task, plan.rows_for(positive), plan.solver_options(), start)
            for positive, start in zip(
                plan.positives, plan.by_problem(model.coef, model.intercept), strict=True
            )
        ]


def deadline_for(options: FitOptions) -> float:
    """That of a fit which starts now."""
    return time.monotonic() + (options.max_time or np.inf)


def _starts_of(model: FittedModel) -> Starts:
    return [(fit.w, fit.b) for fit in model.fits]


def _extrapolated(models: list[FittedModel], values: Sequence[Any]) -> Starts | None:
    """Where the last two models of a path point to, for the last of its values."""
    earlier = [_starts_of(model) for model in models]
    if len(earlier) < 2 or not all(isinstance(v, Real) for v in values[-3:]):
        return earlier[-1] if earlier else None
    with np.errstate(all="ignore"):  # no further than the last step went, which suits a geometric grid
        before, ahead = np.diff(np.array(values[-3:], dtype=float))
        share = float(np.clip(np.nan_to_num(ahead / before), 0, 1))
    return [
        (w + share * (w - old_w), b + share * (b - old_b)) if w.shape == old_w.shape else (w, b)
        for (old_w, old_b), (w, b) in zip(*earlier, strict=True)
    ]

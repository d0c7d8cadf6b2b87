"""The Bouligand influence function, and the training rows ranked by it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from crc_compiler.analysis.certification import rival_leads
from crc_compiler.analysis.joint_linearised import JointLinearised
from crc_compiler.analysis.linearised import Linearised
from crc_compiler.analysis.sample import Sample, observed
from crc_compiler.arrays import filled
from crc_compiler.derivation.derivations import SCALE
from crc_compiler.errors import CRCError, CRCWarning, DataError, SolveError, by_interface
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.resources import require_memory
from crc_compiler.solvers.certificate.duality_gap import nearby
from crc_compiler.solvers.objective.joint import JointProblem
from crc_compiler.solvers.objective.problem import Point, Problem
from crc_compiler.solvers.objective.unknowns import joined
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.training.fit import plan_of, reduce
from crc_compiler.training.formulation.build import build
from crc_compiler.training.plan import Plan
from crc_compiler.training.reductions.feature_map import FeatureMap

_HESSIAN_COPIES = 4


@dataclass(frozen=True)
class SolvedProblems:
    """The problems that a fit solved, and its answers to them."""

    sample: Sample
    plan: Plan
    solved: list[tuple[Problem, Point]]

    @classmethod
    def of(cls, sample: Sample, extra: Any = None) -> SolvedProblems:
        """Raises DataError for any rows but the fit's own. A kernel's features also span the `extra` rows."""
        model = sample.model
        if sample.dataset.y is None:
            raise DataError("this analysis needs the targets of the training rows; pass y")
        plan, coef = plan_of(model, sample.dataset), model.coef
        if feature_map := plan.find(FeatureMap):
            plan = feature_map.factored(plan) if extra is None else feature_map.spanning(plan, extra)
        if coef is None:
            block, expansion = plan.rows.whole, model.expansion
            assert expansion
            if not np.isin(expansion.support, block.index).all():
                raise OtherRows
            coef = expansion.coefficients @ block.X[np.searchsorted(block.index, expansion.support)]
        solved, total = [], 0.0
        for k, (w, b) in zip(plan.positives, plan.by_problem(coef, model.intercept), strict=True):
            with blaming_values():
                problem = build(plan.task, plan.rows_for(k), own_cones=True)
            points = nearby(problem.objective, problem.objective.basis.model_of(w, b))
            scored = ((point, problem.value(point)) for point in points)
            point, objective = next((pair for pair in scored if pair[1] < np.inf), (None, np.inf))
            if point is None:
                raise OtherRows
            solved.append((problem, point))
            total += objective
        room = 1e-6 * abs(model.objective) + 1e-9 * problem.objective.aggregator.mass
        if not abs(total - model.objective) <= room:
            raise OtherRows
        return cls(sample, plan, solved)

    def linearised(self) -> Iterator[Any]:
        if over := self.plan.spec.over:
            raise CRCError(f"influence is for a sum of losses, and this spec has a risk over {over}")
        size = self.plan.rows.features * self.solved[0][0].objective.scores
        require_memory(
            _HESSIAN_COPIES * 8 * size**2, f"the influence for {size:,} weights", "use fewer features"
        )
        for problem, point in self.solved:
            yield (
                JointLinearised(problem, point)
                if isinstance(problem, JointProblem)
                else Linearised(problem, point)
            )

    def features(self, X: Any) -> Array:
        feature_map = self.plan.find(FeatureMap)
        return feature_map.features(X) if feature_map else filled(X)

    def features_at(self, X: Any) -> Array:
        """Those of a caller's rows."""
        model = self.sample.model
        return self.features(model.posterior(observed(model, X, None, None, {})).means)


class OtherRows(DataError):
    def __str__(self) -> str:
        rows = by_interface(
            "the same X, y, sample_weight and per-row values as to fit",
            "its training table, with any --weight",
        )
        return (
            f"these are not the rows that the model was fitted on: they give another objective; pass {rows}"
        )


def influence(
    model: Any, X: Any, y: Any, toward: Any, at: Any = None, sample_weight: Any = None, **per_row: Any
) -> Array:
    r"""d score / d ε at the rows `at`, as the training rows P become (1 − ε)P + εQ.

    C and `data.*` stay. Under `measured`, the population and the likelihood's expansion stay too.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        As they were given to `fit`.
    toward : tuple
        Q: (Xq, yq) for a point or a sample, or (Xq, yq, {…}) with its own `sample_weight` and per-row values.
    at : array or data frame of shape (n_rows, n_features), default=None
        The rows whose scores are followed. By default, X.

    Returns
    -------
    ndarray of shape (n_rows,) or (n_rows, n_classes)
        Shaped like `decision_function`, or a regression's y.

    Raises
    ------
    DataError
        If the model is not fitted, the rows are not the fit's, or `toward` or `at` is faulty.
    SolveError
        If there is no derivative, as when the model is not unique or Q has an infinite loss; also at a
        degenerate optimum, and for a g of a whole vector that has no cone form.
    CRCError
        If the kernel is precomputed.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import influence
    >>> X, y = [[0], [1], [2], [3]], [1, 3, 5, 7]
    >>> model = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit(X, y)
    >>> influence(model, X, y, toward=([[1.5]], [6])).round(2).tolist()  # a point 2 above the line's middle
    [2.0, 2.0, 2.0, 2.0]
    """
    target = _read_toward(model, toward, per_row)
    training = SolvedProblems.of(Sample.read(model, X, y, sample_weight, per_row), target.X)
    sample, block = training.sample, training.plan.rows.whole
    weight = target.weight / target.weight.sum() * sample.weight.sum() * sample.values["C"].item()
    if (classes := sample.model.classes) is not None:  # a class's weight is part of its loss
        if len(absent := np.setdiff1d(target.y[weight > 0], training.plan.counted)):
            raise SolveError(
                f"toward holds the class {classes[absent[0]]}, which had no weight in the fit, so "
                "there is no derivative; refit with those rows"
            )
        totals = [
            np.bincount(block.label, w, len(classes)) for w in (block.weight, sample.weight[block.index])
        ]
        weight = weight * (totals[0] / np.maximum(totals[1], 1e-300))[target.y]
    features = training.features(sample.X) if at is None else training.features_at(at)
    columns, plan = [], training.plan
    if plan.task.joint_classes:
        (joint,) = training.linearised()
        change = joint.replacement(_joint_gradient(target, joint, weight))
        return plan.by_output(change @ joint.design(features).T).T
    for k, local, (own, X, shift) in zip(
        plan.places, training.linearised(), _expanded(target, plan), strict=True
    ):
        design = local.design(training.features(X))
        change = local.replacement(partial(_gradient, own, local, design, shift, weight, k, plan))
        columns.append(local.design(features) @ change)
    return columns[0] if training.plan.outputs == 1 else training.plan.by_output(columns).T


def _expanded(target: Sample, training: Plan) -> Iterator[tuple[Sample, Array, Any]]:
    """Q as each subproblem takes it, with its features and the shift of its scores."""
    if not training.expansions:
        yield from [(target, target.X, 0.0)] * len(training.positives)
        return
    model = target.model
    plan = Plan.of(model.spec, replace(target.dataset, weights=None), model.options, fixed=model)
    plan = reduce(replace(plan, counted=training.counted, class_factors=np.ones(len(plan.class_factors))))
    for block in (plan.rows_for(positive).whole for positive in plan.positives):
        shift = target.y - block.offset if model.spec.regression else -block.sign * block.offset
        yield replace(target, scale=block.values[SCALE.name][:, 0]), block.X, shift


def _gradient(
    target: Sample,
    local: Linearised,
    design: Array,
    shift: Any,
    weight: Array,
    k: int,
    plan: Plan,
    point: Point,
) -> Array:
    """A subgradient of Q's weighted loss in the unknowns."""
    basis = local.objective.basis
    loss, slope, disturbance = target.worst(design @ point.x + basis.level + shift, point.w, k, plan.task)
    _require_finite(loss, weight)
    counted = weight > 0
    moved = design - basis.slope_in_unknowns(np.pad(disturbance, ((0, 0), (0, 1))))
    return (weight * slope)[counted] @ moved[counted]


def _joint_gradient(target: Sample, local: JointLinearised, weight: Array) -> Array:
    """The same for a joint loss."""
    objective, pairs = local.objective, list(rival_leads(target))
    leads = np.full((len(target.model.intercept), len(target)), -np.inf)
    leads[own := (target.y, np.arange(len(target)))] = 0
    for rows, rival, lead, _ in pairs:
        leads[rival, rows] = lead
    _require_finite(leads.max(axis=0), weight)
    slopes = weight * objective.loss.subgradient(np.where(weight > 0, leads, 0), own)
    design, gradient = local.design(filled(target.X)), np.zeros((len(leads), objective.shape[1]))
    for rows, rival, _, disturbance in pairs:
        moved = design[rows] - objective.basis.slope_in_unknowns(joined(disturbance, 0))
        in_difference = -slopes[rival, rows] @ np.where(weight[rows, None] > 0, moved, 0)
        gradient[target.y[rows[0]]] += in_difference
        gradient[rival] -= in_difference
    return gradient[objective.classes]


def _require_finite(loss: Array, weight: Array) -> None:
    if (is_infinite := np.isinf(loss) & (weight > 0)).any():
        raise SolveError(
            f"row {is_infinite.argmax()} of toward has an infinite loss, so any weight on it makes the model "
            "jump, with no derivative; give it smaller error bars, or refit with it"
        )


def _read_toward(model: Any, toward: Any, per_row: dict[str, Any]) -> Sample:
    parts: Any = [*toward, {}][:3] if isinstance(toward, tuple | list) and len(toward) in (2, 3) else None
    if parts is None or parts[1] is None or not isinstance(parts[2], Mapping):
        raise DataError("toward must be (Xq, yq), or (Xq, yq, {name: values}) with Q's own per-row values")
    X, y, own = parts[0], parts[1], dict(parts[2])
    for name in (name for name in per_row if name not in own and per_row[name] is not None):
        raise DataError(f"the rows of toward need their own '{name}'; pass toward=(Xq, yq, {{'{name}': …}})")
    if np.ndim(X) == 1:
        X = X.to_frame().T if hasattr(X, "to_frame") else [X]
    weights = own.pop("sample_weight", None)
    target = Sample.read(model, X, [y] if np.ndim(y) == 0 else y, weights, own)
    if target.spec.is_precomputed:
        raise CRCError(
            "a precomputed kernel does not give the new rows' products with each other; "
            "name the kernel in the spec, or use influential_rows"
        )
    return target


def read_ids(ids: Any, rows: int) -> Array | None:
    if ids is not None and (ids := np.asarray(ids, dtype=object)).shape != (rows,):
        raise DataError(f"ids must have one entry for each of the {rows} rows, but has shape {ids.shape}")
    return ids


def influential_rows(
    model: Any, X: Any, y: Any, ids: Any = None, sample_weight: Any = None, *, at: Any = None, **per_row: Any
) -> pd.DataFrame:
    r"""The training rows, most influential first.

    A row's influence is the root mean square change in the scores, per share of its weight that is taken
    away: a first-order estimate of deleting it.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        As they were given to `fit`.
    ids : array of shape (n_samples,), default=None
        An identifier for each row.
    at : array or data frame of shape (n_rows, n_features), default=None
        The rows over which the mean is taken. By default, the weighted training rows.

    Returns
    -------
    pandas.DataFrame
        The columns `row` (from 0), `id` if `ids` is given, and `influence`.

    Warns
    -----
    CRCWarning
        If every influence is 0.

    Raises
    ------
    DataError
        If the model is not fitted, the rows are not the fit's, or `ids` or `at` is faulty.
    SolveError
        As for `influence`.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import influential_rows
    >>> X, y = [[0], [1], [2], [3]], [0, 1, 2, 7]
    >>> model = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit(X, y)
    >>> influential_rows(model, X, y).head(2).round(2)
       row  influence
    0    3       0.50
    1    2       0.44
    """
    training = SolvedProblems.of(Sample.read(model, X, y, sample_weight, per_row, ids=ids))
    sample, block = training.sample, training.plan.rows.whole
    ids = read_ids(ids, len(sample))
    features = block.dense() if at is None else training.features_at(at)
    share = sample.weight[block.index] if at is None else np.ones(len(features))
    squares = np.zeros(len(sample))
    for local in training.linearised():
        root: Any = np.linalg.qr(local.design(features) * np.sqrt(share / share.sum())[:, None], mode="r")
        moves = (local.removals() @ root.T).reshape(len(block), -1)
        squares[block.index] += (moves**2).sum(axis=1) / len(training.plan.places)
    size = np.sqrt(squares)
    size[size < 1e-9 * max(size.max(), 1e-3 * local.objective.unit)] = 0  # rounding must not rank rows
    if not size.any():
        warnings.warn(
            "no row has any influence: kinks hold the model against a small change in any one weight, though "
            "deleting a whole row may move it; a smaller C or a smooth loss gives a ranking",
            CRCWarning,
            stacklevel=2,
        )
    columns = {"row": np.arange(len(sample))} | ({} if ids is None else {"id": ids}) | {"influence": size}
    table = pd.DataFrame(columns).infer_objects()
    return table.sort_values("influence", ascending=False, kind="stable", ignore_index=True)

"""The reduction for a kernel: a linear model in feature space, whose w is then expanded as Σ αᵢ·φ(xᵢ).

The features are the kernel matrix K itself, for the solver that works in the span of the rows, or else the
rows of a factor L with K = LLᵀ (Theorem 5).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg, sparse

from crc_compiler.arrays import Array, filled
from crc_compiler.data.rows import Block, Rows, moments
from crc_compiler.derivation.feature_space import UNITS
from crc_compiler.errors import DataError, option
from crc_compiler.resources import OutOfTime, seconds_left, until
from crc_compiler.solvers.certificate.duality_gap import Certificate
from crc_compiler.solvers.choice import NoSolver, Options
from crc_compiler.solvers.objective.span import KernelRows
from crc_compiler.symbolic.atoms.symbols import DIMENSION, FEATURES
from crc_compiler.symbolic.evaluation.evaluator import Evaluator
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.formulation.build import build
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.gram import Factor, FeatureSpace, Gram, KernelExpansion, factorise
from crc_compiler.training.plan import Plan, Reduction
from crc_compiler.training.subproblem import Fit, train

_NUDGE = 1e-3  # typical errors
_MOST_FACTORED_AGAIN = 4000  # rows, for a second try after an open gap
_MOST_DENSE_CELLS = 20_000_000  # of sparse support vectors that are stored as an array


@dataclass(frozen=True)
class FeatureMap(Reduction):
    """A linear kernel has no `space`: its rows stay as they are, and only its expansion is added."""

    inputs: Block
    space: FeatureSpace | None = None
    factor: Factor | None = None

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        return plan.spec.kernel is not None and not (plan.spec.is_linear and plan.rows.distributed)

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        if plan.rows.distributed:
            raise DataError(
                "a kernel model needs its rows in memory; call .compute() on the data, "
                f"and set {option('n_components')} if they are many"
            )
        block, task, options = plan.rows.whole, plan.task, plan.options
        if plan.spec.is_linear:
            return plan.reduced(cls(block))
        feature_map = cls(block, space := _space(plan))
        units = {UNITS.name: task.scaling[1][None]} if task.scaling else {}
        task = replace(task, values=task.values | units, scaling=None, lifted=plan.spec.lifts_discount)
        by_cones = options.method == "direct" or options.solver.upper() != "CLARABEL"
        with until(plan.deadline):
            if by_cones or plan.spec.in_feature_space or (options.n_components or np.inf) < len(block):
                return feature_map.factored(replace(plan, task=task))
            rows = KernelRows(replace(block, X=space.matrix))
        return plan.reduced(feature_map, task=_with_dimension(task, 1), rows=rows)

    def factored(self, plan: Plan) -> Plan:
        """The plan with the rows of L as its features, unless it has explicit ones."""
        if self.space is None or self.factor:
            return plan
        try:
            factor = self.space.factor
        except OutOfTime:  # no solver will run now, and one component holds the constant model
            with until(np.inf):
                factor = replace(self.space, components=1).factor
        return self._on(plan, factor)

    def spanning(self, plan: Plan, X: Any) -> Plan:
        """The plan with explicit features that also span these rows. A Nyström model's stay as they are."""
        if self.space is None or (self.space.components or np.inf) < len(self.inputs):
            return self.factored(plan)
        space = replace(self.space, X=np.vstack([self.inputs.dense(), filled(X)]), components=None)
        return replace(self, space=space)._on(plan, factorise(space.gram, space.X, None, None))

    def _on(self, plan: Plan, factor: Factor) -> Plan:
        rows = Rows(replace(self.inputs, X=factor.L[: len(self.inputs)]))
        task = _with_dimension(plan.task, rows.features)
        if names := plan.spec.in_feature_space:
            task, rows = _read_in_feature_space(names, task, rows, plan.class_factors)
        return plan.reduced(replace(self, factor=factor), task=task, rows=rows)

    def features(self, X: Any) -> Array:
        """The explicit features of new rows."""
        if self.space is None or self.factor is None:
            return filled(X)
        gram, pivots = self.space.gram, self.factor.pivots
        if gram.name == "precomputed":
            columns = filled(X[:, self.inputs.index[pivots]])
        else:
            columns = gram(X, self.space.X[pivots])
        return linalg.solve_triangular(self.factor.L[pivots], columns.T, lower=True).T

    def train_in_span(
        self, plan: Plan, positive: int | None, options: Options, start: tuple[Array, float] | None
    ) -> Fit:
        """The fit's `w` is α. Where the solver in the span falls short, the factor gives a linear problem."""
        try:
            found = [train(plan.task, plan.rows_for(positive), options, start)]
            if found[0].gap <= options.tol or found[0].contradicted or plan.rows.count > _MOST_FACTORED_AGAIN:
                return found[0]
        except NoSolver:
            found = []
        with until(options.deadline):
            if found and seconds_left() < 0:
                return found[0]
            explicit = self.factored(plan)
        fit = train(explicit.task, explicit.rows_for(positive), options)
        alpha, fit = _expanded(explicit, positive, fit)
        return min([replace(fit, w=alpha), *found], key=lambda fit: (fit.gap, fit.objective))

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        pairs = [
            _expanded(plan, positive, fit) if plan.rows.explicit else (fit.w, fit)
            for positive, fit in zip(plan.positives, model.fits, strict=True)
        ]
        coefficients = plan.by_output([alpha for alpha, _ in pairs])
        used = np.flatnonzero(coefficients.any(axis=0)) if coefficients.any() else np.zeros(1, dtype=int)
        vectors: Any = np.zeros((0, 0)) if plan.spec.is_precomputed else self.inputs.X[used]
        if sparse.issparse(vectors) and np.prod(vectors.shape) <= _MOST_DENSE_CELLS:
            vectors = vectors.toarray()
        gram = self.space.gram if self.space else None
        expansion = KernelExpansion(gram, self.inputs.index[used], vectors, coefficients[:, used])
        model = model.with_fits([fit for _, fit in pairs])
        return replace(model, expansion=expansion, coef=None if gram else model.coef)


def _space(plan: Plan) -> FeatureSpace:
    """The kernel on the plan's rows. The next point of a path reuses it, if its arguments stay."""
    spec, block, values = plan.spec, plan.rows.whole, plan.task.values
    assert spec.kernel
    evaluator = Evaluator({symbol: values[symbol.name] for symbol in (*spec.kernel_inputs, FEATURES)})
    arguments = {name: evaluator.value(term).item() for name, term in spec.kernel.arguments.items()}
    space = plan.memo.get(FeatureSpace)
    if space is None or space.gram.arguments != arguments:
        gram = Gram(spec.kernel.name, arguments, plan.task.scaling)
        X = block.X[:, block.index] if spec.is_precomputed else block.X
        space = plan.memo[FeatureSpace] = FeatureSpace(
            gram, X, plan.options.n_components, plan.options.random_state
        )
    return space


def _with_dimension(task: Task, dimension: int) -> Task:
    return replace(task, values=task.values | {DIMENSION.name: np.full((1, 1), float(dimension))})


def _read_in_feature_space(
    names: list[str], task: Task, rows: Rows, class_factors: Array
) -> tuple[Task, Rows]:
    """With row.x and data.cov of the factor's rows. Class weights play no part in `data.*`."""
    block, values = rows.whole, {FEATURES.name: task.values[DIMENSION.name]}
    if "data.cov" in names:
        weights = block.weight / class_factors[block.label]
        values["data.cov"] = moments(Rows(replace(block, weight=weights)), full=True)[2][None]
    if "row.x" in names:
        values["row.x"] = block.X
        rows = Rows(replace(block, values=block.values | {"row.x": block.X}))
    return replace(task, values=task.values | values), rows


def _expanded(plan: Plan, positive: int | None, fit: Fit) -> tuple[Array, Fit]:
    """α for every row, and the fit as scored again for the model that α gives."""
    feature_map, tol = plan.find(FeatureMap), plan.options.tol
    factor = feature_map.factor if feature_map else None
    problem, block = build(plan.task, plan.rows_for(positive)), plan.rows.whole
    objective, alpha = problem.objective, np.zeros(len(block))
    # A row bears on w if it has a loss, or is about to.
    nudged = (objective.basis.model_of(fit.w, fit.b + k * _NUDGE * objective.unit) for k in (-1, 1))
    losses = np.max(
        [objective.losses(problem.rows.whole, objective.point(model)) for model in nudged], axis=0
    )
    bearing = np.flatnonzero(losses > objective.datafit.floor)
    if factor is None:  # a linear kernel predicts from w itself
        vectors = block.X[bearing]
        used = np.flatnonzero(abs(vectors).sum(axis=0))
        vectors = filled(vectors[:, used], "leave out the line `kernel linear`, which gives the same model")
        alpha[bearing] = np.linalg.lstsq(vectors.T, fit.w[used])[0]
        return alpha, fit
    for rows in [bearing, None] if 0 < len(bearing) < len(factor.pivots) else [None]:
        chosen, values = factor.expansion(fit.w, rows)
        w = values @ block.X[chosen]
        scorer = Certificate(problem, tol)
        scorer.best, scorer.upper = None, np.inf
        scorer.offer_model(objective.basis.model_of(w, fit.b))
        gap = fit.gap + (scorer.upper - fit.objective) / max(abs(fit.objective), 1e-300)
        if gap <= max(tol, fit.gap):
            break
    assert scorer.best is not None
    alpha[chosen] = values * (np.linalg.norm(scorer.best.w) / (np.linalg.norm(w) or 1))
    return alpha, replace(fit, objective=scorer.upper, gap=max(gap, 0.0))

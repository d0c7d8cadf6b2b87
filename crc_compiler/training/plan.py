"""From an estimator and data to the binary or regression problems that make up its fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crc_compiler.data.rows import Rows
from crc_compiler.derivation.derivations import Model
from crc_compiler.derivation.feature_space import UNITS
from crc_compiler.errors import DataError
from crc_compiler.resources import OutOfTime, until
from crc_compiler.solvers.objective.span import KernelRows
from crc_compiler.symbolic.atoms.symbols import DIMENSION, FEATURES
from crc_compiler.symbolic.evaluation.evaluator import Array, Evaluator
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.kernels.gram import Factor, FeatureSpace, Gram
from crc_compiler.training.measurement.scatter import Weighting
from crc_compiler.training.row_values import Prepared


@dataclass(frozen=True)
class Plan:
    task: Task
    prepared: Prepared
    rows: Rows  # for a kernel, those of K's factor, or of K itself
    space: FeatureSpace | None = None
    factor: Factor | None = None
    weighting: Weighting | None = None  # by which a measured regression's residuals are scaled

    @property
    def gram(self) -> Gram | None:
        return self.space.gram if self.space else None

    @property
    def explicit(self) -> Plan:
        """The same plan, with K's factor as the features if it has none."""
        return _factored(self.task, self.prepared, self.space) if self.space and not self.factor else self

    @property
    def positives(self) -> list[int | None]:
        """The class that each problem sets against the rest; None for a regression.

        A class of weight 0 has no problem: its score would fall without limit.
        """
        classes = self.prepared.classes
        if classes is None:
            return [None]
        if len(classes) == 2:
            return [1]
        return self.prepared.counted.tolist()

    @property
    def outputs(self) -> int:
        """The number of scores that the model gives a row."""
        classes = self.prepared.classes
        return 1 if classes is None or len(classes) == 2 else len(classes)

    @property
    def places(self) -> Array:
        """Each problem's place among those scores."""
        return np.zeros(1, dtype=int) if self.outputs == 1 else self.prepared.counted

    def by_output(self, by_problem: Any, fill: float = 0.0) -> Array:
        """One entry for each score, with `fill` for the classes that have no problem."""
        found = np.full((self.outputs, *np.shape(by_problem)[1:]), fill)
        found[self.places] = by_problem
        return found

    def rows_for(self, positive: int | None) -> Rows:
        if positive is None:
            return self.rows
        return self.rows.changed(
            lambda block: replace(block, sign=np.where(block.kind == positive, 1.0, -1.0))
        )


def make_plan(estimator: Any, model: Model, prepared: Prepared, earlier: Plan | None = None) -> Plan:
    scaling, rows, kernel = None, prepared.rows, model.kernel
    if estimator.standardize:
        mean, deviation = (prepared.statistics[name][0] for name in ("data.mean", "data.std"))
        scaling = (mean * model.intercept, np.where(deviation > 0, deviation, 1.0))
    if kernel is None or kernel.name == "linear":
        return Plan(Task(model, prepared.values, prepared.per, scaling), prepared, rows)
    if rows.distributed:
        raise DataError(
            "a kernel model needs its rows in memory; call .compute() on the data, "
            "and set n_components if they are many"
        )
    if kernel.name == "precomputed" and estimator.standardize:
        raise DataError(
            "a precomputed kernel cannot be standardised; standardise the features before you compute it"
        )
    evaluator = Evaluator({s: prepared.values[s.name] for s in (*model.kernel_inputs, FEATURES)})
    gram = Gram(
        kernel.name, {name: evaluator.value(term).item() for name, term in kernel.arguments.items()}, scaling
    )
    values = prepared.values | ({UNITS.name: scaling[1][None]} if scaling else {})
    task = Task(model, values, prepared.per, None, bool(scaling) if model.lifts_discount else None)
    block, components = rows.whole, estimator.n_components
    space = earlier.space if earlier and earlier.gram and earlier.gram.arguments == gram.arguments else None
    X: Array = block.X[:, block.index] if kernel.name == "precomputed" else block.X
    space = space or FeatureSpace(gram, X, components, estimator._seed)
    by_cones = estimator.method == "direct" or estimator.solver.upper() != "CLARABEL"
    if by_cones or (components or np.inf) < rows.count:
        return _factored(task, prepared, space)
    in_span = KernelRows(replace(block, X=space.matrix))
    return Plan(_with_dimension(task, 1), prepared, in_span, space)


def _with_dimension(task: Task, dimension: int) -> Task:
    return replace(task, values=task.values | {DIMENSION.name: np.full((1, 1), float(dimension))})


def _factored(task: Task, prepared: Prepared, space: FeatureSpace) -> Plan:
    try:
        factor = space.factor
    except OutOfTime:  # no solver will run now, and one component holds the constant model
        with until(np.inf):
            factor = replace(space, components=1).factor
    rows = Rows(replace(prepared.rows.whole, X=factor.L))
    return Plan(_with_dimension(task, rows.features), prepared, rows, space, factor)

"""From an estimator and data to the binary or regression problems that make up its fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crc_compiler.atoms.symbols import DIMENSION, FEATURES
from crc_compiler.errors import DataError
from crc_compiler.estimators import features
from crc_compiler.estimators.binding import Prepared
from crc_compiler.frontend.kernels import UNITS
from crc_compiler.frontend.model import Model
from crc_compiler.terms.evaluate import Array, Evaluator
from crc_compiler.training.rows import Rows
from crc_compiler.training.setup import Task


@dataclass(frozen=True)
class Plan:
    task: Task
    prepared: Prepared
    rows: Rows  # in feature space, for a kernel
    gram: features.Gram | None = None
    factor: features.Factor | None = None

    @property
    def positives(self) -> list[int | None]:
        """The class that each problem sets against the rest; None for a regression."""
        classes = self.prepared.classes
        return [None] if classes is None else [1] if len(classes) == 2 else list(range(len(classes)))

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
    gram = features.Gram(
        kernel.name, {name: evaluator.value(term).item() for name, term in kernel.arguments.items()}, scaling
    )
    block = rows.whole
    X: Array = block.X[:, block.index] if kernel.name == "precomputed" else block.X
    factor = earlier.factor if earlier and earlier.gram and earlier.gram.arguments == gram.arguments else None
    factor = factor or features.factorise(gram, X, estimator.n_components, estimator.random_state)
    values = prepared.values | ({UNITS.name: scaling[1][None]} if scaling else {})
    values[DIMENSION.name] = np.full((1, 1), float(factor.L.shape[1]))
    task = Task(model, values, prepared.per, None, bool(scaling) if model.lifts_discount else None)
    return Plan(task, prepared, Rows(replace(block, X=factor.L)), gram, factor)

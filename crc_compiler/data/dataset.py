"""Features, targets and weights, laid out as rows in memory or in Dask chunks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.class_weight import compute_class_weight

from crc_compiler.data import inputs
from crc_compiler.data.order import require_same_rows
from crc_compiler.data.rows import Block, DaskRows, Ranked, Rows, moments
from crc_compiler.derivation.derivations import Model
from crc_compiler.errors import DataError
from crc_compiler.language.binding import Values, stays_sparse
from crc_compiler.resources import require_memory
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.training.measurement.error_bars import Given, row_values
from crc_compiler.training.measurement.measuring import Effort, MeasurementStage, measure

STAND_INS = 64
_COVARIANCE_COPIES = 6  # at the peak of taking its root


@dataclass(frozen=True)
class Data:
    """Rows whose `kind` is their class and whose `offset` is their target.

    Their weights leave out those of the classes, which are part of the loss and so play no part in `data.*`.
    """

    rows: Rows
    classes: Array | None
    class_factors: Array
    counted: Array  # the positions of the classes that have any weight
    names: Any
    stand_ins: Values  # for each per-row Dask column: a few rows and its extremes, enough to derive with
    statistics: Values  # data.std and the like, as far as they were needed
    measured: MeasurementStage | None = None  # then the rows are the true ones, as estimated
    per_row: dict[str, Any] = field(default_factory=dict)  # as given, or as found in the frame

    @property
    def row_fields(self) -> dict[str, Callable[[Block], Array]]:
        """row.x and row.cov, for any block."""
        return {"row.x": Block.dense} | ({"row.cov": self.measured.covariances} if self.measured else {})

    def statistic(self, name: str) -> Array:
        rows, known = self.rows, self.statistics
        if name == "row.x" and not rows.distributed and stays_sparse(rows.whole.X):
            return sparse.csr_array(rows.whole.X)
        if of_block := self.row_fields.get(name):
            if rows.distributed:
                return _repeated(of_block(rows.total(_first_rows).rows), STAND_INS)
            return of_block(rows.whole)
        if name == "data.rows" and name not in known:
            known[name] = np.full((1, 1), rows.total(lambda block: block.weight.sum()))
        if name == "data.cov" and name not in known:
            what = f"data.cov, a matrix of {rows.features:,} × {rows.features:,},"
            require_memory(_COVARIANCE_COPIES * 8 * rows.features**2, what, "use its diagonal, data.std^2")
        if name not in known:
            _, mean, second = moments(rows.canonical(), name == "data.cov")
            found = {name: second} if second.ndim == 2 else {"data.mean": mean, "data.std": np.sqrt(second)}
            known |= {key: value[None] for key, value in found.items()}
        return known[name]


def read_data(
    estimator: Any, X: Any, y: Any, weights: Any, per_row: dict[str, Any], refit: bool, effort: Effort
) -> Data:
    """Without `refit`, the features' names, the classes, `data.*` and the population are the last fit's."""
    X = inputs.read_features(estimator, X, reset=refit)
    model, given = estimator._model, estimator._given(per_row)
    # Such as noise samples and their probabilities. Values that name the features are in order by now.
    require_same_rows({name: value for name, value in given.items() if name not in model.varying})
    if model.kernel and model.kernel.name == "precomputed" and refit and X.shape[0] != X.shape[1]:
        raise DataError(f"a precomputed kernel must be a square matrix, but X is {X.shape[0]} × {X.shape[1]}")
    names, lazy = getattr(estimator, "feature_names_in_", None), {}
    if inputs.is_dask(X):
        lazy = row_values(model, given, X.shape[0])
        rows, classes, totals = _in_chunks(X, y, weights, model, names, lazy)
    else:
        known = None if refit or model.regression else estimator.classes_
        rows, classes, totals = _in_memory(X, y, weights, model.regression, known)

    factors = np.ones(1) if classes is None else _class_factors(estimator.class_weight, classes, totals)
    if not (totals * factors).any():
        raise DataError("all sample weights are zero; give at least one row a positive weight")
    if classes is not None and refit and np.count_nonzero(totals * factors) < 2:
        only = classes[np.argmax(totals * factors)]
        raise DataError(
            f"y has only one class ({only}) among the rows that count, "
            "and a classifier needs 2 classes or more"
        )
    measured = None
    if model.measured:
        fitted = None if refit else estimator._measurement
        rows, measured = measure(model, rows, Given(given, frozenset(per_row), lazy, names), fitted, effort)
    stand_ins = _stand_ins(rows, list(lazy)) if lazy else {}
    statistics = {} if refit else dict(estimator._statistics)
    return Data(
        rows, classes, factors, np.flatnonzero(totals * factors), names, stand_ins, statistics, measured
    )


def _block(X: Any, y: Array, weights: Array, first: int, classes: Array | None, own: dict[str, Any]) -> Block:
    count = X.shape[0]
    kind = np.zeros(count, dtype=np.intp) if classes is None else np.searchsorted(classes, y)
    offset = y if classes is None else np.zeros(count)
    values = {
        name: np.asarray(value, dtype=float).reshape(count, *value.shape[1:] or (1,))
        for name, value in own.items()
    }
    return Block(X, np.ones(count), offset, weights, kind, np.arange(first, first + count), values)


def _in_memory(
    X: Any, y: Any, weights: Any, regression: bool, classes: Array | None
) -> tuple[Rows, Array | None, Array]:
    """The rows, the classes, and each class's total weight."""
    y = inputs.read_target(y, regression)
    if len(y) != X.shape[0]:
        raise DataError(f"X has {X.shape[0]} rows but y has {len(y)}: found inconsistent numbers of samples")
    if classes is not None and not np.isin(y, classes).all():
        raise DataError(
            f"y holds {y[~np.isin(y, classes)][0]!r}, but the model's classes are {classes.tolist()}"
        )
    if classes is None and not regression:
        classes = inputs.sorted_labels(y)
    block = _block(X, y, inputs.read_weights(weights, len(y)), 0, classes, {})
    return Rows(block), classes, np.bincount(block.kind, block.weight, 1 if classes is None else len(classes))


def _in_chunks(
    X: Any, y: Any, weights: Any, model: Model, names: Any, own: dict[str, Any]
) -> tuple[Rows, Array | None, Array]:
    """The same for Dask data. This reads the targets and weights once, and the features not at all."""
    import dask
    import dask.array as da

    regression = model.regression

    def by_chunk(work: Callable[..., Any], *columns: Any) -> list[Any]:
        """One task for each chunk, given its first row's number, fused with the tasks that read it."""
        firsts = da.from_array(np.cumsum((0, *X.chunks[0][:-1])), chunks=1)
        axes = [tuple(range(column.ndim)) for column in (firsts, *columns)]
        pairs = (part for pair in zip((firsts, *columns), axes, strict=True) for part in pair)
        meta = np.empty((0,) * len(max(axes)))
        return list(da.blockwise(work, max(axes), *pairs, align_arrays=False, meta=meta).to_delayed().ravel())

    if not X.shape[0]:
        raise DataError("X has no rows; check the data's source and filters")
    if np.isscalar(weights := 1.0 if weights is None else weights):
        weights = da.full(X.shape[:1], weights, chunks=X.chunks[:1])
    y = inputs.aligned(y if inputs.is_dask(y) else inputs.read_target(y, regression), X, "y", not regression)
    weights = inputs.aligned(weights, X, "sample_weight")
    totals: Counter[Any] = Counter()
    parts = dask.compute(*by_chunk(partial(_class_totals, regression), y, weights))
    for labels, sums in parts:
        totals.update(dict(zip(labels, sums, strict=True)))
    # Repeats keep scikit-learn from taking a few distinct labels for a regression's targets.
    found = inputs.sorted_labels(np.concatenate([labels for labels, _ in parts] * 3))
    classes = None if regression else found
    columns = [inputs.aligned(value, X, f"'{name}'") for name, value in own.items()]
    chunks = by_chunk(
        partial(_chunk, classes, names, "x" in model.measured, list(own)), X, y, weights, *columns
    )
    return DaskRows(chunks, *X.shape), classes, np.array([totals[label] for label in found])


def _class_totals(regression: bool, first: Array, y: Any, weights: Any) -> tuple[Array, Array]:
    y = inputs.read_target(y, regression, first.item())
    labels = np.zeros(1, dtype=int) if regression else inputs.sorted_labels(y) if len(y) else y
    kind = np.zeros(len(y), dtype=np.intp) if regression else np.searchsorted(labels, y)
    return labels, np.bincount(kind, inputs.read_weights(weights, len(y), first.item()), len(labels))


def _chunk(
    classes: Array | None,
    names: Any,
    gaps: bool,
    own: list[str],
    first: Array,
    X: Any,
    y: Any,
    weights: Any,
    *values: Any,
) -> Block:
    inputs.require_finite(X, names, first.item(), gaps)
    y, weights = inputs.read_target(y, classes is None), inputs.read_weights(weights, len(y))
    return _block(X, y, weights, first.item(), classes, dict(zip(own, values, strict=True)))


def _class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        present, factors = np.flatnonzero(totals), np.zeros(len(classes))
        if len(present):  # each class stands in as one row, with the weight of all its rows
            factors[present] = compute_class_weight(
                "balanced", classes=present, y=present, sample_weight=totals[present]
            )
        return factors
    if not isinstance(class_weight, Mapping):
        raise DataError(
            f"class_weight must be None, 'balanced' or a mapping by label, but is {class_weight!r}"
        )
    labels = classes.tolist()
    if set(class_weight) - set(labels) and set(labels) - set(class_weight):
        raise DataError(f"class_weight names {list(class_weight)}, but the classes are {labels}")
    return inputs.read_weights([class_weight.get(label, 1.0) for label in labels], len(labels))


def _first_rows(block: Block) -> Ranked:
    return Ranked.of(block, block.index, STAND_INS)


def _repeated(rows: Array, count: int) -> Array:
    return rows[np.arange(count) % len(rows)]


def _stand_ins(rows: Rows, names: list[str]) -> Values:
    def work(block: Block) -> tuple[Ranked, list[dict[str, Any]]]:
        own = {name: block.values[name] for name in names}
        ends = {name: [v.min(axis=0), v.max(axis=0)] if v.ndim == 2 else v[:1] for name, v in own.items()}
        return _first_rows(block), [ends]

    first, ends = rows.total(work)
    found = {}
    for name in names:
        some = first.rows.values[name]
        seen = np.concatenate([part[name] for part in ends])
        extremes = [seen.min(axis=0), seen.max(axis=0)] if some.ndim == 2 else _repeated(seen, 2)
        found[name] = np.concatenate([_repeated(some, STAND_INS - 2), extremes])
    return found
